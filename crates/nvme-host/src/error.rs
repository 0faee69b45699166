//! Why a controller or a namespace cannot be used.

use std::{fmt, io};

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name or an option is wrong in itself.
    InvalidInput,
    /// Nothing listens at the address, or there is no way to it. For a drive: it cannot be opened.
    Unreachable,
    /// What listens there is not an NVMe target.
    NotNvme,
    /// The target has no such subsystem.
    UnknownSubsystem,
    /// The subsystem does not admit this host.
    HostRefused,
    /// This host lacks a key, or one end has not accepted the other's proof.
    Authentication,
    /// The subsystem no longer has the controller that a queue was to join.
    UnknownController,
    /// The controller has no such namespace.
    UnknownNamespace,
    /// The controller or the namespace needs something that this host lacks.
    Unsupported,
    /// The controller failed a command.
    Rejected,
    /// The target broke the protocol, or says that this host did.
    Protocol,
    /// The target did not answer in time.
    TimedOut,
    /// The connection broke, or the controller has been shut down.
    Disconnected,
    /// The drive has been unplugged, or the kernel has asked for it back.
    Removed,
}

/// Why a controller or a namespace cannot be used. The message names it and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// An error that reads as `message`.
#[cold]
pub fn error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error { kind, message: message.into() }
}

impl Error {
    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn about(self, object: impl fmt::Display) -> Self {
        error(self.kind, format!("{object}: {self}"))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Unreachable | ErrorKind::Disconnected | ErrorKind::Removed => {
                io::ErrorKind::NotConnected
            }
            ErrorKind::NotNvme | ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::UnknownSubsystem
            | ErrorKind::UnknownController
            | ErrorKind::UnknownNamespace => io::ErrorKind::NotFound,
            ErrorKind::HostRefused | ErrorKind::Authentication => io::ErrorKind::PermissionDenied,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Rejected => io::ErrorKind::Other,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
        };
        Self::new(kind, error)
    }
}
