//! What can go wrong with an array.

use bdev_core::{Disk, DiskError, IoError};

/// Why an array could not be made, assembled or changed. Each message names the array or the disk.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("array {array:?}: {reason}")]
    #[non_exhaustive]
    Invalid { array: String, reason: String },
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("disk {disk:?} {reason}")]
    #[non_exhaustive]
    Unsuitable { disk: String, reason: String },
    #[error("disk {disk:?} holds {what}, which is overwritten only if that is forced")]
    #[non_exhaustive]
    Occupied { disk: String, what: String },
    #[error("disk {disk:?} has a damaged array superblock: {reason}")]
    #[non_exhaustive]
    Damaged { disk: String, reason: String },
    #[error("disk {disk:?} needs a newer Millrace: its array superblock has {what}")]
    #[non_exhaustive]
    Newer { disk: String, what: String },
    #[error("disk {disk:?}: {cause}")]
    #[non_exhaustive]
    Io { disk: String, cause: IoError },
    #[error("array {array:?} lacks the members in slots {slots:?}, but can be assembled degraded")]
    #[non_exhaustive]
    Incomplete { array: String, slots: Vec<usize> },
    #[error("array {array:?} needs {needed} members in sync, and has {present}{detail}")]
    #[non_exhaustive]
    TooFew { array: String, needed: usize, present: usize, detail: String },
    #[error(
        "array {array:?}: disks {one:?} and {other:?} have been in use apart; assemble it without \
         the one whose changes are to be lost"
    )]
    #[non_exhaustive]
    Diverged { array: String, one: String, other: String },
    #[error("array {array:?} has no free slot")]
    #[non_exhaustive]
    Full { array: String },
    #[error("array {array:?} cannot do without disk {disk:?}")]
    #[non_exhaustive]
    Needed { array: String, disk: String },
    #[error("array {array:?} is offline: {reason}")]
    #[non_exhaustive]
    Offline { array: String, reason: String },
}

impl Error {
    /// `reason` follows the disk's name.
    pub(crate) fn unsuitable(disk: &Disk, reason: impl Into<String>) -> Self {
        Self::Unsuitable { disk: disk.name().into(), reason: reason.into() }
    }
}
