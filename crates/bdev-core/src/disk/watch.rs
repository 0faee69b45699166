//! Announcing that a disk has changed size or gone, and hearing of it.

use std::sync::{Arc, Weak};

use super::{Control, Disk, Shared};

/// How a [`Bdev`](crate::Bdev) tells the core what has happened to it. It works from any thread.
#[derive(Clone, Debug)]
pub struct Notifier(Weak<Shared>);

impl Notifier {
    pub(super) fn new(disk: &Disk) -> Self {
        Self(Arc::downgrade(&disk.0))
    }

    pub(crate) fn identity_is_random(&self) -> bool {
        self.0.upgrade().is_some_and(|shared| shared.identity_is_random)
    }

    /// The disk now has this many blocks.
    pub fn resized(&self, blocks: u64) {
        if let Some(shared) = self.0.upgrade() {
            shared.resize(|_| blocks);
        }
    }

    /// The disk has gone for good. Requests fail from now on, and its channels are shut down.
    pub fn lost(&self) {
        if let Some(shared) = self.0.upgrade() {
            shared.begin_removal();
        }
    }
}

/// A change to a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskEvent {
    /// It has this many blocks now.
    Resized(u64),
    /// It has been removed or lost.
    Removed,
}

/// The changes to a disk since [`Disk::watch`].
#[derive(Debug)]
pub struct Watch {
    disk: Disk,
    blocks: u64,
}

impl Disk {
    /// Starts to listen for changes.
    pub fn watch(&self) -> Watch {
        Watch { disk: self.clone(), blocks: self.info().blocks }
    }
}

impl Watch {
    /// The next change. Resizes may be merged, and removal is repeated for ever. Dropping the future
    /// loses nothing.
    pub async fn next(&mut self) -> DiskEvent {
        let (shared, seen) = (&self.disk.0, &mut self.blocks);
        let change = |control: &mut Control| match control.info.blocks {
            _ if control.is_removed() => Some(DiskEvent::Removed),
            blocks => {
                (std::mem::replace(seen, blocks) != blocks).then_some(DiskEvent::Resized(blocks))
            }
        };
        shared.until(&shared.changes, change).await
    }
}
