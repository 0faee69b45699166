//! What may be chosen about a ring, and what is refused.

use std::io;

use crate::event::Direction;
use crate::simd::ARM_GROUP;

/// How much work a queue saves up before it does it. Each counts descriptors, and is 32 by default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Thresholds {
    /// Used Rx descriptors get new buffers this many at a time: a multiple of 8, up to half the ring.
    pub rx_rearm: u16,
    /// The device reports on sent descriptors once in this many: from 1 to half the ring.
    pub tx_report: u16,
    /// Sending looks for those reports once this many are in flight, or the ring is full: from 1 to
    /// the ring's size.
    pub tx_reclaim: u16,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { rx_rearm: 32, tx_report: 32, tx_reclaim: 32 }
    }
}

/// Why a ring could not be made, started or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RingError {
    /// The device has no ring of this size.
    #[error("{direction} ring: {descriptors} descriptors; choose a multiple of 32 from 64 to 4096")]
    #[non_exhaustive]
    Size {
        /// The side that it is on.
        direction: Direction,
        /// The size that was asked for.
        descriptors: usize,
    },
    /// One of the [`Thresholds`] does not suit the ring.
    #[error(
        "threshold {name}: {value} does not suit the ring; choose from {step} to {max}, in steps of {step}"
    )]
    #[non_exhaustive]
    Threshold {
        /// The field's name.
        name: &'static str,
        /// What it was set to.
        value: u16,
        /// What it must be a multiple of.
        step: usize,
        /// The most that it may be.
        max: usize,
    },
    /// No path has this width.
    #[error("SIMD width: no path has {bits} bits; choose 64, 128, 256 or 512")]
    #[non_exhaustive]
    SimdWidth {
        /// The width that was asked for.
        bits: u16,
    },
    /// The pool's buffers are too small for the device.
    #[error(
        "packet pool: buffers of {len} bytes are too small for an E810; give them at least 1024"
    )]
    #[non_exhaustive]
    BufferLen {
        /// The pool's buffer length.
        len: usize,
    },
    /// The pool cannot fill an Rx ring.
    #[error(
        "Rx ring: it needs {needed} buffers, and this thread cannot get so many of the {available} that are free; make the pool larger or the rings smaller"
    )]
    #[non_exhaustive]
    PoolShort {
        /// The ring's size.
        needed: usize,
        /// The buffers that are free, in any thread's cache or in none.
        available: usize,
    },
    /// Memory could not be allocated, or mapped for the device.
    #[error("{what}: cannot map it for the device: {cause}")]
    #[non_exhaustive]
    Memory {
        /// What the memory was for.
        what: &'static str,
        /// What the kernel said, and the remedy.
        cause: io::Error,
    },
    /// The queue's thread is stopped in the middle of a burst.
    #[error("{direction} queue: its thread has not come out of a burst; let it run, and try again")]
    #[non_exhaustive]
    InBurst {
        /// The side that it is on.
        direction: Direction,
    },
    /// The ring was not taken back from the device.
    #[error("{direction} ring: the device has not let go of it; close the port and open it again")]
    #[non_exhaustive]
    StillLent {
        /// The side that it is on.
        direction: Direction,
    },
}

/// Refuses a size that the device lacks, or thresholds with which the ring could stall.
pub(crate) fn check_ring(
    direction: Direction,
    descriptors: usize,
    thresholds: Thresholds,
) -> Result<(), RingError> {
    if !(64..=4096).contains(&descriptors) || !descriptors.is_multiple_of(32) {
        return Err(RingError::Size { direction, descriptors });
    }
    let check = |name, value: u16, step, max| {
        let fits = (step..=max).contains(&value.into()) && usize::from(value).is_multiple_of(step);
        if fits { Ok(()) } else { Err(RingError::Threshold { name, value, step, max }) }
    };
    if direction == Direction::Rx {
        return check("rx_rearm", thresholds.rx_rearm, ARM_GROUP, descriptors / 2);
    }
    check("tx_report", thresholds.tx_report, 1, descriptors / 2)?;
    check("tx_reclaim", thresholds.tx_reclaim, 1, descriptors)
}
