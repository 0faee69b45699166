//! The changes to maps that requests need. All that are waiting share one commit.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bdev_core::IoError;
use futures_channel::{mpsc, oneshot};
use futures_lite::StreamExt;
use futures_lite::future::poll_once;

use super::commit::Change;
use super::{Job, Owner};
use crate::error::Error;
use crate::format::Record;
use crate::map::Entry;
use crate::space::Margin;
use crate::view::{Version, Window};

/// The most clusters that one commit zeroes or copies, and the most requests that it serves.
pub(super) const BATCH_CLUSTERS: usize = 64;
const BATCH_REQUESTS: usize = 512;

#[derive(Clone)]
pub(crate) enum Remap {
    /// Make this cluster of the volume writable in place.
    Claim(u64),
    /// Give back these clusters, which lie in one page of the map, unless the volume keeps them.
    Release(Range<u64>),
}

pub(crate) struct Request {
    pub(crate) window: Arc<Window>,
    pub(crate) remap: Remap,
    pub(crate) reply: oneshot::Sender<Result<(), IoError>>,
}

impl Owner {
    /// Serves `first` and the requests right behind it. Returns the job that ended the run, if any.
    pub(super) async fn remap(
        &mut self,
        first: Request,
        inbox: &mut mpsc::UnboundedReceiver<Job>,
    ) -> Option<Job> {
        let (mut change, mut replies, mut releases) = (Change::default(), Vec::new(), false);
        let mut next = Some(Job::Remap(first));
        while let Some(Job::Remap(Request { window, remap, reply })) =
            next.take_if(|job| matches!(job, Job::Remap(_)))
        {
            self.make_room(1 + change.pages()).await;
            match self.plan(&mut change, &window, remap.clone()) {
                Ok(()) => {
                    releases |= matches!(remap, Remap::Release(_));
                    replies.push(reply);
                }
                // What this commit frees can be had only by the next.
                Err(Error::NoSpace) if releases => {
                    next = Some(Job::Remap(Request { window, remap, reply }));
                    break;
                }
                Err(error) => _ = reply.send(Err(error.status())),
            }
            if change.clusters.len() < BATCH_CLUSTERS && replies.len() < BATCH_REQUESTS {
                next = poll_once(inbox.next()).await.flatten();
            }
        }
        let result = self.commit(change).await.map(drop).map_err(|error| error.status());
        replies.into_iter().for_each(|reply| _ = reply.send(result));
        next
    }

    fn plan(
        &mut self,
        change: &mut Change,
        window: &Arc<Window>,
        remap: Remap,
    ) -> Result<(), Error> {
        let committed = self.writable(window)?;
        let keeps = committed.record.has(Record::THICK) || window.inflating.load(Ordering::Relaxed);
        match remap {
            Remap::Claim(index) => self.claim(change, window.slot, index),
            Remap::Release(_) if keeps => Ok(()),
            Remap::Release(clusters) => self.release(change, window.slot, &committed, clusters),
        }
    }

    /// Adds to `change` that `clusters`, which lie in one page of the map, are holes.
    pub(super) fn release(
        &mut self,
        change: &mut Change,
        slot: usize,
        committed: &Version,
        clusters: Range<u64>,
    ) -> Result<(), Error> {
        self.space.reserve_pages(change.pages(), Margin::Unmap)?;
        for index in clusters {
            if change.version(slot, committed).map.get(index).cluster().is_some() {
                change.set(slot, committed, index, Entry::HOLE);
            }
        }
        Ok(())
    }
}
