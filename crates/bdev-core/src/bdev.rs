//! The traits that a kind of disk implements.

use std::future::ready;
use std::io;
use std::pin::Pin;

use crate::disk::Notifier;
use crate::info::{BdevInfo, Identity};
use crate::io::Io;

/// The future of a control operation, which any executor may drive.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The part of a disk that all cores share. [`Disk::new`](crate::Disk::new) puts it to use.
pub trait Bdev: Send + Sync + 'static {
    /// Its size, limits and abilities, as they are now.
    fn info(&self) -> BdevInfo;

    /// Opens the current reactor's way in. A reactor has one at a time.
    fn open_channel(&self) -> io::Result<Box<dyn Channel>>;

    /// An identity that no other disk has, and that is the same after a restart. A disk without
    /// one gets a random one.
    fn identity(&self) -> Option<Identity> {
        None
    }

    /// Called once, before any channel opens, with the means to announce changes.
    fn attach(&self, _notifier: Notifier) {}

    /// Grows the disk to `blocks`.
    fn grow(&self, _blocks: u64) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(ready(Err(io::Error::new(io::ErrorKind::Unsupported, "it cannot grow"))))
    }

    /// Looks at the size of whatever is beneath the disk, so that [`info`](Self::info) shows any
    /// growth. If that has shrunk, it fails and keeps its size.
    fn rescan(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(ready(Ok(())))
    }

    /// Called by [`Disk::remove`](crate::Disk::remove) after the last channel has gone. A disk
    /// that is only dropped gets no such call.
    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(ready(()))
    }
}

/// One reactor's way into a disk.
pub trait Channel {
    /// Starts a request that is in range and within the limits in [`BdevInfo`], without blocking.
    /// Sooner or later it must be [completed](Io::complete), forwarded or dropped.
    ///
    /// A flush must cover the writes that have completed on every channel.
    fn submit(&self, io: Io);

    /// The disk is being removed: stop waiting and retrying, and complete what is outstanding as
    /// soon as its buffers are free. The channel is dropped after that.
    fn shut_down(&self) {}
}
