//! Counts of finished requests.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::latency::{Histogram, Latency};
use crate::io::Op;

/// The counts for one kind of request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpStats {
    /// Requests that succeeded.
    pub requests: u64,
    /// The blocks that those covered.
    pub blocks: u64,
    /// Requests that failed, including those that were refused.
    pub errors: u64,
}

/// What a disk has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    counts: [OpStats; Op::COUNT],
    latencies: [Latency; Op::COUNT],
}

impl Stats {
    /// The counts for `op`.
    pub fn of(&self, op: Op) -> OpStats {
        self.counts[op as usize]
    }

    /// How long its requests took, while [`measure_latency`](crate::Disk::measure_latency) was on.
    pub fn latency(&self, op: Op) -> Latency {
        self.latencies[op as usize]
    }
}

/// One channel's counts. Only that channel writes them, so it needs no atomic addition, and the
/// alignment keeps other cores' off its cache lines.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Counters {
    counts: [OpCounters; Op::COUNT],
    latencies: [Histogram; Op::COUNT],
}

#[derive(Default)]
struct OpCounters {
    requests: AtomicU64,
    blocks: AtomicU64,
    errors: AtomicU64,
}

#[inline]
pub(super) fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counters {
    #[inline]
    pub(crate) fn count(&self, op: Op, blocks: u64, succeeded: bool) {
        let counters = &self.counts[op as usize];
        if succeeded {
            add(&counters.requests, 1);
            add(&counters.blocks, blocks);
        } else {
            add(&counters.errors, 1);
        }
    }

    pub(crate) fn time(&self, op: Op, latency: Duration, weight: u32) {
        self.latencies[op as usize].record(latency, weight);
    }

    pub(crate) fn add_to(&self, stats: &mut Stats) {
        for (sum, counters) in stats.counts.iter_mut().zip(&self.counts) {
            sum.requests += counters.requests.load(Relaxed);
            sum.blocks = sum.blocks.wrapping_add(counters.blocks.load(Relaxed));
            sum.errors += counters.errors.load(Relaxed);
        }
        for (sum, histogram) in stats.latencies.iter_mut().zip(&self.latencies) {
            histogram.add_to(sum);
        }
    }
}
