//! Asking the reactors what only they know.

use std::cmp::Reverse;
use std::pin::{Pin, pin};
use std::time::Duration;

use dma_buffer::Usage;
use futures_lite::future::or;
use nvme_spec::Command;
use reactor_runtime::Handle;

use super::QueueReport;
use crate::sync::lock;
use crate::target::Target;

/// What a command waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Its data, or the other half of a fused pair.
    Host,
    /// Memory from the pool.
    Buffer,
    /// A disk, or a rate limit or lock on one.
    Disk,
}

/// An I/O command that has not been answered.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct InFlight {
    pub command: Command,
    pub age: Duration,
    pub waits_for: Wait,
}

/// The reactors' answers.
#[derive(Debug, Default)]
pub struct Survey {
    /// The oldest commands, in that order.
    pub oldest: Vec<(QueueReport, InFlight)>,
    /// The reactors that did not answer in time, by index.
    pub stalled: Vec<usize>,
    /// The pool of the first reactor that did.
    pub pool: Option<Usage>,
}

/// Finds the `limit` oldest commands in flight, waiting for answers until `deadline` completes.
/// Queues that are idle are not disturbed.
pub async fn survey(target: &Target, limit: usize, deadline: impl Future<Output = ()>) -> Survey {
    let ask = |reactor: &Handle| reactor.spawn(|| async { reactor_runtime::pool() });
    let pools = Vec::from_iter(target.0.reactors.iter().map(ask));
    let entries = lock(&target.0.ledger).queues.clone();
    let busy = entries.iter().map(|(_, entry)| entry).filter(|own| own.counters.in_flight() > 0);
    let inquiries = Vec::from_iter(busy.map(|entry| (entry, entry.signal.inquire(limit))));

    let deadline = pin!(deadline);
    let (mut survey, mut patience) = (Survey::default(), Patience(Some(deadline)));
    for (index, pool) in pools.into_iter().enumerate() {
        match patience.wait(pool).await {
            Some(Ok(pool)) => drop(survey.pool.get_or_insert_with(|| pool.usage())),
            _ => survey.stalled.push(index),
        }
    }
    let mut oldest = Vec::new();
    for (entry, inquiry) in inquiries {
        // One that has just gone has no commands.
        let commands = patience.wait(inquiry).await.and_then(Result::ok).unwrap_or_default();
        oldest.extend(commands.into_iter().map(|command| (entry, command)));
    }
    oldest.sort_by_key(|(_, command)| Reverse(command.age));
    survey.oldest =
        oldest.into_iter().take(limit).map(|(entry, command)| (entry.report(), command)).collect();
    survey
}

/// A deadline that several waits share. `None` once it has passed.
struct Patience<'a, D>(Option<Pin<&'a mut D>>);

impl<D: Future<Output = ()>> Patience<'_, D> {
    /// An answer that is already there is taken even after the deadline.
    async fn wait<T>(&mut self, answer: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            if let Some(deadline) = &mut self.0 {
                deadline.await;
            }
            self.0 = None;
            None
        };
        or(async { Some(answer.await) }, expiry).await
    }
}
