//! The block layer.
//!
//! A [`Disk`] is shared by all threads. Each reactor opens its own [`DiskChannel`] to it, and
//! submits [`Io`]s there, with no lock and no allocation:
//!
//! ```
//! use bdev_core::{Disk, MallocDisk};
//! use reactor_runtime::{Options, Reactor};
//!
//! let disk = Disk::new("ram0", MallocDisk::new(4096, 256)?)?;
//! Reactor::new(&Options::new())?.block_on(async {
//!     let channel = disk.channel()?;
//!     let mut buf = reactor_runtime::pool().alloc(4096).await?;
//!     buf.fill(7);
//!     let (result, mut buf) = channel.write(3, buf).await;
//!     result?;
//!     buf.fill(0);
//!     let (result, buf) = channel.read(3, buf).await;
//!     result?;
//!     assert_eq!(*buf, [7; 4096]);
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A new kind of disk, or a layer on top of other disks, implements [`Bdev`] and [`Channel`] and
//! needs no `unsafe`. The core checks each request, and splits, bounces or emulates whatever the
//! disk's [`BdevInfo`] says that it cannot take.

mod bdev;
mod channel;
mod disk;
mod error;
mod file;
mod gate;
mod info;
mod io;
mod malloc;
mod null;
mod probe;
mod registry;

pub use bdev::{Bdev, BoxFuture, Channel};
pub use channel::DiskChannel;
pub use disk::{
    Access, Claim, Disk, DiskEvent, DiskOptions, Latency, Notifier, OpStats, RangeLock, RateLimits,
    Stats, Watch,
};
pub use error::{DiskError, IoError};
pub use file::{FileDisk, FileEngine, FileOptions};
pub use info::{BdevInfo, Identity};
pub use io::{FanOut, Hook, Io, Op, Ticket};
pub use malloc::MallocDisk;
pub use null::NullDisk;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::disk::{Sponsor, ask_sponsor, backing_identity, set_sponsor};
    pub use crate::file::survive_file_size_limit;
    pub use crate::gate::Gate;
    pub use crate::io::{Slots, free_spare_slots, into_buf, pass_on, plain_segment, raw_segments};
    pub use crate::probe::{Found, probe, probe_through};
    pub use crate::registry::Registry;
}
