//! Why a port cannot be opened or used.

use std::{fmt, io};

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or an argument is wrong, in itself or for this device.
    InvalidInput,
    /// The queue has a handle already.
    InUse,
    /// The system will not hand over the device, or memory for it.
    System,
    /// The device is no E810, or its firmware is not one that this driver can use.
    Unsupported,
    /// The DDP package is missing, damaged or not for this device.
    Package,
    /// The firmware refused a command.
    Rejected,
    /// The firmware's answer makes no sense.
    Protocol,
    /// The device did not answer in time.
    TimedOut,
    /// The device is being reset. [`Port::maintain`](crate::Port::maintain) brings the port back.
    Resetting,
    /// The device has vanished, or has been given back to the kernel.
    Removed,
}

/// Why a port cannot be opened or used. The message names it, the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[cold]
pub(crate) fn error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Error { kind, message: message.into() }
}

pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    error(ErrorKind::InvalidInput, message.to_string())
}

pub(crate) fn system(cause: impl fmt::Display) -> Error {
    error(ErrorKind::System, cause.to_string())
}

/// The firmware said `what`, which cannot be so.
pub(crate) fn nonsense(what: impl fmt::Display) -> Error {
    let remedy = "restart the machine, and update the adapter's NVM if that does not help";
    error(ErrorKind::Protocol, format!("the firmware reports {what}; {remedy}"))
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
            ErrorKind::System | ErrorKind::Rejected => io::ErrorKind::Other,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::Package | ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::InUse | ErrorKind::Resetting => io::ErrorKind::ResourceBusy,
            ErrorKind::Removed => io::ErrorKind::NotConnected,
        };
        Self::new(kind, error)
    }
}
