//! What can go wrong with a store or a volume.

use bdev_core::{DiskError, IoError};

/// Why a store could not be made, opened or changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("disk {disk:?} holds no volume store")]
    #[non_exhaustive]
    NotAStore { disk: String },
    #[error("the volume store on disk {disk:?} cannot be opened: {reason}")]
    #[non_exhaustive]
    Unusable { disk: String, reason: String },
    #[error("disk {disk:?} holds {what}, which is overwritten only if that is forced")]
    #[non_exhaustive]
    Occupied { disk: String, what: String },
    /// A name, a size or an option is not allowed.
    #[error("{0}")]
    Invalid(String),
    #[error("volume {volume:?} already exists")]
    #[non_exhaustive]
    Exists { volume: String },
    #[error("volume {volume:?} has been deleted")]
    #[non_exhaustive]
    Deleted { volume: String },
    #[error("volume {volume:?} is offline: {reason}")]
    #[non_exhaustive]
    Offline { volume: String, reason: String },
    /// The store or the volume cannot be changed, for this reason.
    #[error("{0}")]
    ReadOnly(String),
    #[error("the store has too little free space")]
    NoSpace,
    #[error("the store has been closed, or its disk has gone")]
    Closed,
    #[error("the store's disk failed: {0}")]
    Io(#[from] IoError),
    #[error(transparent)]
    Disk(#[from] DiskError),
}

impl Error {
    /// The status for a request that needed the change.
    pub(crate) fn status(&self) -> IoError {
        match self {
            Self::NoSpace => IoError::NoSpace,
            Self::ReadOnly(_) => IoError::ReadOnly,
            Self::Io(error) => *error,
            _ => IoError::Removed,
        }
    }
}
