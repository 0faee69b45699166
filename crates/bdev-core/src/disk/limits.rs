//! Rate limits, and the token buckets that all of a disk's channels draw on.
//!
//! A bucket is one number: the time until which its tokens are spoken for. A channel that needs
//! tokens moves that time on, and may spend them once the time that it found has come. So channels
//! are served in the order in which they asked, nothing refills a bucket, and no core wakes another.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Disk;

const NANOS: u64 = 1_000_000_000;
/// A channel takes at least this fraction of a second's tokens at a time.
const BATCHES_A_SECOND: u64 = 1000;
/// How long unused tokens last, which is how late a reactor may run without the disk losing any.
const BURST_NANOS: u64 = 20_000_000;

/// The most that a disk does in a second, over all its channels. Zero is no limit.
///
/// A request must fit every limit that applies to it. A compare counts as a read. An unmap or a
/// write zeroes counts as a write of no bytes. A flush is never limited.
///
/// ```
/// # use bdev_core::{Disk, NullDisk, RateLimits};
/// # let disk = Disk::new("null0", NullDisk::new(4096, 256))?;
/// let mut limits = RateLimits::default();
/// limits.ios = 20_000;
/// limits.write_bytes = 50 << 20;
/// disk.set_rate_limits(limits);
/// # Ok::<(), bdev_core::DiskError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RateLimits {
    /// Reads and writes together.
    pub ios: u64,
    /// Reads.
    pub read_ios: u64,
    /// Writes.
    pub write_ios: u64,
    /// Bytes read and written together.
    pub bytes: u64,
    /// Bytes read.
    pub read_bytes: u64,
    /// Bytes written.
    pub write_bytes: u64,
}

impl Disk {
    /// Replaces its limits. Each reactor follows at its next turn, also for requests that are
    /// already waiting. A limit that changes starts afresh, with no debt and nothing saved up.
    pub fn set_rate_limits(&self, limits: RateLimits) {
        let mut control = self.0.control();
        let Buckets { total, read, write } = &mut control.buckets;
        set(total, [limits.ios, limits.bytes]);
        set(read, [limits.read_ios, limits.read_bytes]);
        set(write, [limits.write_ios, limits.write_bytes]);
        drop(control);
        self.0.orders.notify(usize::MAX);
    }

    /// Its limits.
    pub fn rate_limits(&self) -> RateLimits {
        let Buckets { total, read, write } = &self.0.control().buckets;
        let [[ios, bytes], [read_ios, read_bytes], [write_ios, write_bytes]] =
            [total, read, write].map(rates);
        RateLimits { ios, read_ios, write_ios, bytes, read_bytes, write_bytes }
    }
}

/// The buckets for requests and for bytes, where there is a limit.
pub(crate) type Pair = [Option<Arc<Bucket>>; 2];

fn rates(pair: &Pair) -> [u64; 2] {
    pair.each_ref().map(|bucket| bucket.as_ref().map_or(0, |bucket| bucket.rate))
}

fn set(pair: &mut Pair, new: [u64; 2]) {
    let old = rates(pair);
    for ((bucket, old), rate) in pair.iter_mut().zip(old).zip(new) {
        if rate != old {
            *bucket = (rate > 0).then(|| Arc::new(Bucket { rate, ..Bucket::default() }));
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Buckets {
    pub(crate) total: Pair,
    pub(crate) read: Pair,
    pub(crate) write: Pair,
}

/// One limit. Its rate never changes: a new limit gets a new bucket.
#[derive(Default)]
pub(crate) struct Bucket {
    rate: u64,
    /// When it was first drawn on.
    epoch: OnceLock<Instant>,
    /// Nanoseconds from the epoch.
    spoken_for: AtomicU64,
}

impl Bucket {
    /// Takes at least `needed` tokens, and says how many and from when they may be spent. That time
    /// does not depend on their number: whoever comes next waits for them.
    pub(crate) fn take(&self, needed: u64, now: Instant) -> (u64, Instant) {
        let tokens = needed.max(self.rate.div_ceil(BATCHES_A_SECOND));
        let price = (u128::from(tokens) * u128::from(NANOS)).div_ceil(self.rate.into());
        let price = u64::try_from(price).unwrap_or(u64::MAX);
        let epoch = *self.epoch.get_or_init(|| now);
        let age = now.saturating_duration_since(epoch).as_nanos() as u64;
        let oldest = age.saturating_sub(BURST_NANOS);
        let pay = |until: u64| until.max(oldest).saturating_add(price);
        (tokens, epoch + Duration::from_nanos(self.spoken_for.update(Relaxed, Relaxed, pay)))
    }
}

impl PartialEq for Bucket {
    /// Two buckets with one rate still have different tokens.
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}
