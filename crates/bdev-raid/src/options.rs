//! What a user chooses about an array.

use std::fmt;

use uuid::Uuid;

/// How an array spreads its blocks over its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Strips go to the members in turn: RAID 0.
    Stripe,
    /// The members follow each other.
    Concat,
    /// Every member holds everything: RAID 1.
    Mirror,
    /// Reed-Solomon, which survives the loss of this many members: RAID 5 for one, RAID 6 for two.
    Parity(u8),
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stripe => "stripe",
            Self::Concat => "concatenation",
            Self::Mirror => "mirror",
            Self::Parity(_) => "parity array",
        })
    }
}

/// How to [create](crate::Array::create) an array.
#[derive(Clone, Debug)]
#[must_use]
pub struct CreateOptions {
    pub(crate) level: Level,
    pub(crate) strip_size: Option<u64>,
    pub(crate) region_size: u64,
    pub(crate) superblock: bool,
    pub(crate) uuid: Option<Uuid>,
    pub(crate) force: bool,
    pub(crate) pace: Pace,
}

impl CreateOptions {
    /// An array with a superblock and a random UUID.
    pub fn new(level: Level) -> Self {
        let (strip_size, uuid, force, pace) = Default::default();
        Self { level, strip_size, region_size: 64 << 20, superblock: true, uuid, force, pace }
    }

    /// The bytes in a strip, 64 KiB by default: a power of two from one block to 1 GiB, or to 1 MiB
    /// with parity. A mirror has no strips.
    pub fn strip_size(self, bytes: u64) -> Self {
        Self { strip_size: Some(bytes), ..self }
    }

    /// The least bytes of each member that a bit of the write-intent bitmap stands for, 64 MiB by
    /// default. Smaller regions are quicker to resynchronise, and more writes wait for their bit.
    pub fn region_size(self, bytes: u64) -> Self {
        Self { region_size: bytes, ..self }
    }

    /// Without a superblock nothing is stored about the array, its members keep their contents, and
    /// it is brought back by creating it again in the same way, with [`force`](Self::force) if
    /// Millrace's metadata has since been stored on it. Parity needs one.
    pub fn superblock(self, superblock: bool) -> Self {
        Self { superblock, ..self }
    }

    /// The UUID of the array and of its disk.
    pub fn uuid(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Uses the members whatever they hold.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// The pace of its background work from the start.
    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }
}

/// How to [assemble](crate::Array::assemble) an array.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AssembleOptions {
    pub(crate) degraded: bool,
    pub(crate) pace: Pace,
}

impl AssembleOptions {
    /// Every member that was in sync must be there.
    pub fn new() -> Self {
        Self::default()
    }

    /// Goes on without missing members, if enough are left, and records them as dropped. Only the
    /// missing ones could tell that those given are all out of date, so wait for them first.
    pub fn degraded(self, degraded: bool) -> Self {
        Self { degraded, ..self }
    }

    /// The pace of its background work from the start.
    pub fn pace(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }
}

/// How fast an array rebuilds, resynchronises and scrubs. Bytes are those of one member.
///
/// Whatever the pace, that work takes at most half the time while the array has requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Pace {
    pub(crate) window: u64,
    pub(crate) bytes_per_second: u64,
}

impl Pace {
    /// 1 MiB at a time, without a limit.
    pub fn new() -> Self {
        Self { window: 1 << 20, bytes_per_second: 0 }
    }

    /// How much is in flight at once: at least a strip, and at most 64 MiB.
    pub fn window(self, bytes: u64) -> Self {
        Self { window: bytes.min(64 << 20), ..self }
    }

    /// The limit, or 0 for none.
    pub fn bytes_per_second(self, bytes_per_second: u64) -> Self {
        Self { bytes_per_second, ..self }
    }
}

impl Default for Pace {
    fn default() -> Self {
        Self::new()
    }
}

/// What a scrub does about copies or parity that differ. It always rewrites the unreadable blocks
/// that it can work out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scrub {
    /// Counts them.
    Check,
    /// Also rewrites them: parity from the data, and a mirror from its first member in sync.
    Repair,
    /// Repairs, and also gives up the blocks that can be neither read nor worked out, which would
    /// stop a rebuild: it zeroes them, and logs each. First bring back any member that has them.
    ZeroLost,
}
