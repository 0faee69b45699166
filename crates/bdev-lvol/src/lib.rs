//! Thin volumes, snapshots and clones on any [`Disk`](bdev_core::Disk).
//!
//! ```
//! use bdev_core::{Disk, MallocDisk};
//! use bdev_lvol::{Store, StoreOptions};
//! use reactor_runtime::{Options, Reactor};
//!
//! let disk = Disk::new("ram0", MallocDisk::new(4096, 4096)?)?;
//! Reactor::new(&Options::new())?.block_on(async {
//!     let store = Store::create(&disk, "pool", &StoreOptions::new()).await?;
//!     let volume = store.create_thin("db", 1 << 40).await?;
//!     let before = volume.snapshot("before").await?;
//!
//!     let mut buf = reactor_runtime::pool().alloc(4096).await?;
//!     buf.fill(7);
//!     let (result, buf) = volume.disk()?.channel()?.write(3, buf).await;
//!     result?;
//!     let (result, buf) = before.disk()?.channel()?.read(3, buf).await;
//!     result?;
//!     assert_eq!(*buf, [0; 4096]);
//!     Ok::<(), Box<dyn std::error::Error>>(store.close().await?)
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each volume has a map from its clusters to the store's: a tree that is never changed in place,
//! in memory or on the disk. A snapshot shares the whole tree, so it takes constant time, reads are
//! as fast after any number of them, and volumes can be deleted in any order.
//!
//! A read, or a write to a cluster that the volume has to itself, is looked up and forwarded on the
//! core that submits it, with no lock, allocation or shared atomic write. Any other write first asks
//! the store's owner, one task that commits all waiting changes together and then publishes the new
//! maps. `docs/volume-format.md` has the stored format, and why it survives a crash.

#![forbid(unsafe_code)]

mod base;
mod channel;
mod error;
mod format;
mod info;
mod load;
mod map;
mod owner;
mod space;
mod store;
mod view;
mod volume;

pub use error::Error;
pub use info::{StoreInfo, VolumeInfo};
pub use store::{Store, StoreOptions};
pub use volume::Volume;
