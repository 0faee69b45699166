//! Why a change to a target was refused.

use bdev_core::{DiskError, IoError};
use nvme_spec::{Nqn, NqnError};

/// Why a change to a target was refused. The target is as it was before, except after
/// [`Target::shutdown`](crate::Target::shutdown).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{value:?} is not a valid {what}: {reason}")]
    #[non_exhaustive]
    Invalid { what: &'static str, value: String, reason: String },
    #[error("{what} already exists")]
    #[non_exhaustive]
    Exists { what: String },
    #[error("there is no {what}")]
    #[non_exhaustive]
    NotFound { what: String },
    #[error("the limit of {limit} {what} has been reached")]
    #[non_exhaustive]
    Limit { what: &'static str, limit: usize },
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("disk {disk:?} could not be flushed: {cause}")]
    #[non_exhaustive]
    Flush { disk: String, cause: IoError },
}

impl Error {
    pub(crate) fn invalid(what: &'static str, value: impl ToString, reason: impl ToString) -> Self {
        Self::Invalid { what, value: value.to_string(), reason: reason.to_string() }
    }
}

/// A name that a user gave, where `parse` sets how strict to be.
pub(crate) fn nqn(text: &str, parse: fn(&str) -> Result<Nqn, NqnError>) -> Result<Nqn, Error> {
    parse(text).map_err(|reason| Error::invalid("NQN", text, reason))
}
