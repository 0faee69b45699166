//! Histograms of how long requests took.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::stats::add;

/// Bucket `n` ends at 2^n µs. One more holds whatever took longer.
const BOUNDED: usize = 26;

/// How long the successful requests of one kind took, from submission to completion. That includes
/// any wait for a [rate limit](crate::RateLimits) or a lock.
///
/// A reactor times every request up to 640 in 10 ms, over all its disks. Beyond that it times one
/// in each 32, chosen at random, and counts it 32 times. So the counts and the total are unbiased
/// estimates, and the extremes are those of the requests that were timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    buckets: [u64; BOUNDED + 1],
    total: Duration,
    min: Option<Duration>,
    max: Duration,
}

impl Latency {
    /// How many requests it covers, with any that took longer than the last bucket's bound.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// The sum of their times.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// The shortest time, or zero if there is none.
    pub fn min(&self) -> Duration {
        self.min.unwrap_or_default()
    }

    /// The longest time, or zero if there is none.
    pub fn max(&self) -> Duration {
        self.max
    }

    /// Each bucket's inclusive upper bound, and how many requests fell in that bucket alone. The
    /// bounds double from 1 µs to about 34 s.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> + use<> {
        (0..BOUNDED).map(|index| Duration::from_micros(1 << index)).zip(self.buckets)
    }
}

/// One channel's part of a [`Latency`], in nanoseconds. Only that channel writes it.
pub(super) struct Histogram {
    buckets: [AtomicU64; BOUNDED + 1],
    /// An `f64`, since 10,000 requests that are always waiting would fill a `u64` in three weeks.
    total: AtomicU64,
    min: AtomicU64,
    max: AtomicU64,
}

impl Default for Histogram {
    fn default() -> Self {
        let (buckets, total, max) = Default::default();
        Self { buckets, total, min: u64::MAX.into(), max }
    }
}

impl Histogram {
    pub(super) fn record(&self, latency: Duration, weight: u32) {
        let nanos = latency.as_nanos() as u64;
        let index = nanos.div_ceil(1000).next_power_of_two().ilog2() as usize;
        add(&self.buckets[index.min(BOUNDED)], weight.into());
        let total = f64::from_bits(self.total.load(Relaxed)) + nanos as f64 * f64::from(weight);
        self.total.store(total.to_bits(), Relaxed);
        self.min.store(self.min.load(Relaxed).min(nanos), Relaxed);
        self.max.store(self.max.load(Relaxed).max(nanos), Relaxed);
    }

    pub(super) fn add_to(&self, sum: &mut Latency) {
        let min = self.min.load(Relaxed);
        if min == u64::MAX {
            return;
        }
        for (sum, bucket) in sum.buckets.iter_mut().zip(&self.buckets) {
            *sum += bucket.load(Relaxed);
        }
        sum.total += Duration::from_nanos_u128(f64::from_bits(self.total.load(Relaxed)) as u128);
        sum.min = sum.min.into_iter().chain([Duration::from_nanos(min)]).min();
        sum.max = sum.max.max(Duration::from_nanos(self.max.load(Relaxed)));
    }
}
