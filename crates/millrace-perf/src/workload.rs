//! What to do to a disk, and for how long.

use std::time::Duration;

use millrace::Buf;

/// The size of a pool's largest buffer. A larger request has several.
const MAX_BUF: usize = 4 << 20;

/// Which requests are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Reads and writes.
    Transfer {
        /// At uniformly random offsets, or else in sequence.
        random: bool,
        /// How many in a hundred are reads.
        read_percent: u8,
    },
    /// Writes, each of which is read back and checked.
    Verify,
    /// Unmaps, in sequence.
    Unmap,
    /// Flushes.
    Flush,
}

impl Pattern {
    /// Whether its requests have buffers.
    pub fn has_data(self) -> bool {
        matches!(self, Self::Transfer { .. } | Self::Verify)
    }

    /// Whether it destroys what the disk holds.
    pub fn writes(self) -> bool {
        !matches!(self, Self::Transfer { read_percent: 100, .. } | Self::Flush)
    }
}

/// When a job stops making requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// After `ramp`, which is not measured, and then `time`.
    Timed {
        /// The warm-up.
        ramp: Duration,
        /// The measured part.
        time: Duration,
    },
    /// After this many, not counting the reads that verify.
    Requests(u64),
}

/// A closed loop: each completion starts the next request.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// Which requests.
    pub pattern: Pattern,
    /// How many are in flight on each disk.
    pub depth: usize,
    /// The bytes that each covers.
    pub io_size: usize,
    /// When to stop.
    pub length: Length,
    /// Whether to time each one, for a histogram.
    pub histogram: bool,
}

impl Workload {
    /// The lengths of one request's buffers.
    pub(crate) fn buffers(&self) -> impl Iterator<Item = usize> + use<> {
        let len = if self.pattern.has_data() { self.io_size } else { 0 };
        (0..len).step_by(MAX_BUF).map(move |start| MAX_BUF.min(len - start))
    }

    /// What it takes from the pool for each disk, in bytes.
    pub fn memory(&self) -> usize {
        let request: usize =
            self.buffers().map(|len| len.next_power_of_two().max(Buf::ALIGN)).sum();
        request.saturating_mul(self.depth)
    }
}
