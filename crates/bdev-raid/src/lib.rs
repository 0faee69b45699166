//! Arrays of disks: stripes, concatenations, mirrors, and Reed-Solomon parity.
//!
//! An [`Array`] claims its members and provides a [`Disk`](bdev_core::Disk) like any other:
//!
//! ```
//! use bdev_core::{Disk, MallocDisk};
//! use bdev_raid::{Array, CreateOptions, Health, Level};
//! use reactor_runtime::{Options, Reactor};
//!
//! let ram = |index| Disk::new(format!("ram{index}"), MallocDisk::new(4096, 512).unwrap());
//! let members = (0..6).map(ram).collect::<Result<Vec<_>, _>>()?;
//! Reactor::new(&Options::new())?.block_on(async {
//!     let array = Array::create("pool", &members, &CreateOptions::new(Level::Parity(2))).await?;
//!     let channel = array.disk().channel()?;
//!     let mut buf = reactor_runtime::pool().alloc(4096).await?;
//!     buf.fill(7);
//!     let (result, buf) = channel.write(3, buf).await;
//!     result?;
//!
//!     array.remove(&members[0]).await?;
//!     array.remove(&members[4]).await?;
//!     assert_eq!(array.status().health, Health::Degraded);
//!     channel.compare(3, buf).await.0?;
//!     array.disk().remove().await;
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A member that fails a write or a flush is dropped, and the superblocks say so before anything
//! that it missed is acknowledged. Blocks that fail to read are worked out and rewritten. The stored
//! format, and what a crash can do, are in `docs/raid-format.md`.

#![deny(unsafe_code)]

mod array;
mod band;
mod code;
mod error;
mod examine;
mod format;
mod gf;
mod intent;
mod layout;
mod linear;
mod lock;
mod lost;
mod metadata;
mod mirror;
mod options;
mod parity;
mod port;
mod set;
mod shared;
mod status;
mod view;
mod worker;

pub use array::Array;
pub use error::Error;
pub use examine::{Membership, erase_superblock, examine};
pub use options::{AssembleOptions, CreateOptions, Level, Pace, Scrub};
pub use status::{Health, Progress, ScrubStatus, SlotState, SlotStatus, Status};

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::code::{decode, encode};
}
