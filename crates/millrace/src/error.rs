//! Why a spelling was not understood, and why a disk did not open.

use std::io;

/// A wrong spelling. The message gives the cause and the remedy, and leaves quoting the whole text
/// to the caller.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseSpecError(pub(crate) String);

/// Returns a [`ParseSpecError`] with this message.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::ParseSpecError(format!($($message)*)))
    };
}
pub(crate) use refuse;

impl From<ParseSpecError> for io::Error {
    fn from(error: ParseSpecError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

/// Why a disk did not open. The message names the disk and the cause.
#[derive(Debug, thiserror::Error)]
#[error("cannot open disk {disk:?}: {cause}")]
pub struct OpenError {
    disk: String,
    cause: io::Error,
}

impl OpenError {
    pub(crate) fn new(disk: impl ToString, cause: impl Into<io::Error>) -> Self {
        let mut disk = disk.to_string();
        if let Some(secret) = disk.find(nvme_spec::auth::KEY_PREFIX) {
            disk.replace_range(secret.., "...");
        }
        Self { disk, cause: cause.into() }
    }

    /// The class of the cause. A wrong spelling is [`InvalidInput`](io::ErrorKind::InvalidInput).
    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }
}

impl From<OpenError> for io::Error {
    fn from(error: OpenError) -> Self {
        Self::new(error.kind(), error)
    }
}
