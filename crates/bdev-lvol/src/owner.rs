//! The one task that changes a store. It does one job at a time, so a job sees no other half done.

mod admin;
mod commit;
mod fill;
mod remap;

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use bdev_core::{Claim, Disk, DiskEvent, IoError};
use futures_channel::mpsc;
use futures_lite::{FutureExt, StreamExt};

pub(crate) use self::fill::Goal;
pub(crate) use self::remap::{Remap, Request};
use crate::base::{Base, finish};
use crate::error::Error;
use crate::format::{Pointer, Record, Superblock};
use crate::info::StoreInfo;
use crate::load::{Found, Loaded};
use crate::space::Space;
use crate::store::{Catalog, Shared, Store};
use crate::view::{Access, Retired, Version, Window, lock};

/// How many clusters an idle owner discards before it looks for jobs again.
const DISCARD_STEP: usize = 256;
/// A store warns as it passes each of these percentages, and again after it was this much emptier.
const WARNINGS: [u64; 4] = [80, 90, 95, 100];
const WARNING_SLACK: u64 = 5;

pub(crate) type Call =
    Box<dyn for<'a> FnOnce(&'a mut Owner) -> Pin<Box<dyn Future<Output = ()> + 'a>> + Send>;

pub(crate) enum Job {
    Remap(Request),
    Call(Call),
}

/// A volume as it was last committed.
struct Slot {
    /// To its record.
    pointer: Pointer,
    version: Version,
    window: Arc<Window>,
}

impl Slot {
    /// Whether it may use space that its map does not show.
    fn is_opaque(&self) -> bool {
        self.window.fault.is_some() || self.version.record.preamble.unwritable().is_some()
    }
}

/// Why a store is read-only after `error`.
fn unwritten(error: IoError) -> String {
    format!("its superblock could not be written ({error})")
}

pub(crate) struct Owner {
    base: Base,
    /// Until the store closes.
    claim: Option<Claim>,
    superblock: Superblock,
    space: Space,
    slots: BTreeMap<usize, Slot>,
    retired: Retired,
    /// Why nothing may change.
    frozen: Option<String>,
    catalog: Arc<Mutex<Catalog>>,
    /// The last of `WARNINGS` that was given.
    warned: u64,
}

impl Owner {
    /// Makes the current reactor the owner of a store.
    pub(crate) async fn start(base: Base, claim: Claim, loaded: Loaded) -> Store {
        let Loaded { superblock, stale, space, volumes } = loaded;
        let disk = base.channel.disk().clone();
        let frozen = disk.info().read_only.then(|| "its disk is read-only".into());
        let mut frozen = superblock.preamble.unwritable().or(frozen);
        if frozen.is_none() {
            // After a kill, what was just read may not be durable yet.
            let mut result = base.channel.flush().await;
            if result.is_ok() {
                result = base.write_superblocks(stale, &superblock.encode()).await;
            }
            frozen = result.err().map(unwritten);
        }
        if let Some(reason) = &frozen {
            tracing::warn!("store {:?} is read-only: {reason}", superblock.preamble.name());
        }
        let info = StoreInfo::new(&superblock, space.available(), frozen.clone());
        let catalog = Arc::new(Mutex::new(Catalog { info, volumes: BTreeMap::new() }));
        let (jobs, inbox) = mpsc::unbounded();
        let cluster_shift = superblock.cluster_shift();
        let blocks_shift = cluster_shift - superblock.block_size.get().ilog2();
        let shared = Shared { base: disk, cluster_shift, blocks_shift, jobs, catalog };
        let mut owner = Self {
            base,
            claim: Some(claim),
            superblock,
            space,
            slots: BTreeMap::new(),
            retired: Retired::default(),
            frozen,
            catalog: shared.catalog.clone(),
            warned: 0,
        };
        for Found { slot, pointer, version, fault } in volumes {
            if let Some(reason) = &fault {
                let (store, volume) = (owner.name(), version.record.name());
                tracing::error!("volume {volume:?} of store {store:?} is offline: {reason}");
            }
            owner.install(slot, pointer, version, fault);
        }
        owner.report();
        reactor_runtime::spawn(owner.run(inbox)).detach();
        Store(Arc::new(shared))
    }

    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Job>) {
        enum Event {
            Job(Job),
            Drained,
            Ended,
        }
        let (mut watch, mut next) = (self.base.channel.disk().watch(), None);
        while self.claim.is_some() {
            let job = async {
                let job = if next.is_some() { next.take() } else { inbox.next().await };
                job.map_or(Event::Ended, Event::Job)
            };
            let lost = async {
                while watch.next().await != DiskEvent::Removed {}
                Event::Ended
            };
            let drained = poll_fn(|cx| {
                _ = self.retired.poll_drain(cx);
                if self.retired.drained.is_empty() {
                    Poll::Pending
                } else {
                    Poll::Ready(Event::Drained)
                }
            });
            match job.or(lost).or(drained).await {
                Event::Job(Job::Call(call)) => call(&mut self).await,
                Event::Job(Job::Remap(first)) => next = self.remap(first, &mut inbox).await,
                Event::Drained => self.reclaim(DISCARD_STEP).await,
                Event::Ended => _ = self.close().await,
            }
            // A queue of jobs that never empties must not keep ended views on the list.
            poll_fn(|cx| Poll::Ready(_ = self.retired.poll_drain(cx))).await;
        }
    }

    fn name(&self) -> &str {
        self.superblock.preamble.name()
    }

    fn access(&self, record: &Record) -> Access {
        let read_only = record.has(Record::READ_ONLY) || record.preamble.unwritable().is_some();
        if read_only || self.frozen.is_some() { Access::ReadOnly } else { Access::Writable }
    }

    fn install(&mut self, slot: usize, pointer: Pointer, version: Version, fault: Option<String>) {
        let access = self.access(&version.record);
        let window = Arc::new(Window::new(slot, version.clone(), access, fault));
        lock(&self.catalog).volumes.insert(slot, window.clone());
        self.slots.insert(slot, Slot { pointer, version, window });
    }

    fn publish(&mut self, slot: usize) {
        let Slot { version, window, .. } = &self.slots[&slot];
        window.publish(version.clone(), self.access(&version.record), &mut self.retired);
    }

    /// The volume behind `window`, if it is still there.
    fn slot(&self, window: &Arc<Window>) -> Result<&Slot, Error> {
        let slot = self.slots.get(&window.slot).filter(|slot| Arc::ptr_eq(&slot.window, window));
        slot.ok_or_else(|| Error::Deleted { volume: window.version().record.name().into() })
    }

    fn check_writable(&self) -> Result<(), Error> {
        self.frozen.as_ref().map_or(Ok(()), |reason| {
            Err(Error::ReadOnly(format!("store {:?} is read-only: {reason}", self.name())))
        })
    }

    /// The volume behind `window`, if its record and map may be changed.
    fn editable(&self, window: &Arc<Window>) -> Result<Version, Error> {
        let version = &self.slot(window)?.version;
        let volume = version.record.name();
        self.check_writable()?;
        match (window.fault.clone(), version.record.preamble.unwritable()) {
            (Some(reason), _) => Err(Error::Offline { volume: volume.into(), reason }),
            (_, Some(why)) => Err(Error::ReadOnly(format!("volume {volume:?}: {why}"))),
            _ => Ok(version.clone()),
        }
    }

    /// The volume behind `window`, if its contents may be changed too.
    fn writable(&self, window: &Arc<Window>) -> Result<Version, Error> {
        let version = self.editable(window)?;
        if version.record.has(Record::READ_ONLY) {
            let volume = version.record.name();
            return Err(Error::ReadOnly(format!("volume {volume:?} is read-only")));
        }
        Ok(version)
    }

    /// Discards and frees up to `most` of the clusters that have drained.
    async fn reclaim(&mut self, most: usize) {
        let drained = &mut self.retired.drained;
        let mut clusters = drained.split_off(drained.len().saturating_sub(most));
        clusters.sort_unstable();
        if self.frozen.is_none() && self.base.channel.disk().info().unmap {
            let shift = self.superblock.cluster_shift();
            let discard =
                |run: &[u64]| self.base.discard(run[0] << shift, (run.len() as u64) << shift);
            let runs = clusters.chunk_by(|left, right| left + 1 == *right);
            // Nothing depends on it, since a cluster is written in full before its next use.
            _ = finish(runs.map(discard).collect()).await;
        }
        clusters.into_iter().for_each(|cluster| self.space.reclaim(cluster));
    }

    /// Waits for retired clusters if a change could otherwise run short of `clusters`.
    async fn make_room(&mut self, clusters: u64) {
        let wanted = self.space.cost(clusters).min(self.space.available());
        while self.space.ready() < wanted {
            if self.retired.drained.is_empty() {
                self.retired.drain().await;
            }
            self.reclaim(DISCARD_STEP).await;
        }
    }

    /// Updates what queries see, and warns if the store is filling up.
    fn report(&mut self) {
        let info = StoreInfo::new(&self.superblock, self.space.available(), self.frozen.clone());
        let used = 100 - (100 * info.free_clusters).div_ceil(info.data_clusters);
        let passed = |used| WARNINGS.into_iter().rfind(|&level| level <= used).unwrap_or(0);
        if passed(used) > self.warned {
            let (store, left) = (self.name(), info.free_clusters * u64::from(info.cluster_size));
            tracing::warn!("volume store {store:?} is {used}% full, with {left} bytes left");
        }
        self.warned = self.warned.clamp(passed(used), passed(used + WARNING_SLACK));
        lock(&self.catalog).info = info;
    }

    /// Ends all requests, flushes, and gives up the disk. Returns the volumes' disks.
    pub(crate) async fn close(&mut self) -> (Result<(), Error>, Vec<Disk>) {
        let disks = self.withdraw_all();
        self.retired.drain().await;
        let flushed = self.base.channel.flush().await;
        self.claim = None;
        (flushed.map_err(Error::Io), disks)
    }

    fn withdraw_all(&mut self) -> Vec<Disk> {
        let mut catalog = lock(&self.catalog);
        catalog.volumes.clear();
        catalog.info.closed = true;
        drop(catalog);
        let slots = std::mem::take(&mut self.slots).into_values();
        slots.filter_map(|slot| slot.window.withdraw(&mut self.retired)).collect()
    }
}

impl Drop for Owner {
    /// If the store is still open, its reactor is going.
    fn drop(&mut self) {
        self.withdraw_all();
    }
}
