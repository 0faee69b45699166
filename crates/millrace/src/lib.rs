//! Opens any disk from its spelling: memory, a file, a block device, an NVMe drive through VFIO, a
//! namespace over TCP or RDMA, or a Ceph image. [`DiskSpec`] has the grammar. This crate re-exports
//! all that is needed to use one.
//!
//! Disks are addressed in blocks, and data moves in [`Buf`]s. A request takes its buffer and hands
//! it back with the result, so dropping a future can never free memory that a device still uses.
//!
//! # From tokio, or any other executor
//!
//! A [`Storage`] runs a reactor in the background, and its [`AsyncDisk`]s work on every thread:
//!
//! ```
//! use millrace::Storage;
//!
//! #[tokio::main]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let disk = Storage::start()?.open("malloc:64M").await?;
//!
//!     // With a pooled buffer, nothing is copied on the way.
//!     let mut buf = disk.alloc(4096).await?;
//!     buf.fill(7);
//!     let (result, _buf) = disk.write(3, buf).await;
//!     result?;
//!
//!     // Vectors and slices cost one copy.
//!     let reader = disk.clone();
//!     let data = tokio::spawn(async move { reader.read_to_vec(3, 4096).await }).await??;
//!     assert_eq!(data, [7; 4096]);
//!
//!     Ok(disk.close().await?)
//! }
//! ```
//!
//! # On a reactor
//!
//! The fastest way is to run on the reactor itself, where no request crosses a thread. [`open`]
//! gives a [`Disk`] that all reactors share, and each takes its own [`DiskChannel`] to it:
//!
//! ```
//! use millrace::reactor::{self, Options, Reactor};
//!
//! Reactor::new(&Options::new())?.block_on(async {
//!     let disk = millrace::open(&"malloc:64M?block_size=512".parse()?).await?;
//!     let channel = disk.channel()?;
//!
//!     // A request starts when it is made, so these eight are in flight together.
//!     let mut writes = Vec::new();
//!     for lba in 0..8 {
//!         let mut buf = reactor::pool().alloc(512).await?;
//!         buf.fill(lba as u8);
//!         writes.push(channel.write(lba, buf));
//!     }
//!     for write in writes {
//!         write.await.0?;
//!     }
//!
//!     let (result, buf) = channel.read(5, reactor::pool().alloc(512).await?).await;
//!     result?;
//!     assert_eq!(*buf, [5; 512]);
//!
//!     channel.flush().await?;
//!     disk.remove().await;
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `lvol` | yes | the module `lvol`: thin volumes, snapshots and clones on any disk |
//! | `pcie` | yes | `pcie://` disks |
//! | `raid` | yes | the module `raid`: stripes, mirrors and parity arrays of any disks |
//! | `rbd` | no | `rbd://` disks. The first that is opened loads librbd, of Ceph 16 or later |
//! | `rdma` | no | `rdma://` disks. The crate `nvmf-rdma` says what it takes to build |
//! | `tcp` | yes | `tcp://` disks |

#![forbid(unsafe_code)]

mod error;
mod open;
#[cfg_attr(not(feature = "pcie"), path = "pci/absent.rs")]
mod pci;
mod spec;
mod storage;

/// The block layer, for vectored I/O, locks and disks of your own.
pub use bdev_core as bdev;
pub use bdev_core::{BdevInfo, Disk, DiskChannel, DiskError, IoError};
/// Thin volumes, snapshots and clones.
#[cfg(feature = "lvol")]
pub use bdev_lvol as lvol;
/// Stripes, concatenations, mirrors and Reed-Solomon parity.
#[cfg(feature = "raid")]
pub use bdev_raid as raid;
pub use dma_buffer::{AllocError, Buf, Pool};
pub use error::{OpenError, ParseSpecError};
pub use open::open;
/// The thread-per-core executor.
pub use reactor_runtime as reactor;
pub use spec::DiskSpec;
pub use storage::{AsyncDisk, Storage};
pub use uuid::Uuid;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use bdev_core::internal::{Found, probe, probe_through, survive_file_size_limit};
    pub use dma_buffer::internal::forgo_reserved_hugepages;

    pub use crate::open::{HostTuning, open_as, open_tuned};
    #[cfg(any(feature = "pcie", feature = "rdma", feature = "tcp"))]
    pub use crate::open::{Several, connect};
    pub use crate::spec::edit::{
        absolute, block_size, file_size, is_read_only, lasting, path, stand_in, uses_aio,
        with_option,
    };
    pub use crate::spec::{
        Kind, ListenerSpec, check_arguments, escape, fabric, kind, nsid, numa_node, parse_size,
        unescape,
    };

    /// Ceph images.
    pub mod rbd {
        pub use bdev_rbd::{
            Address, Cluster, anchor_setting, check_build, check_setting, reach, sim,
        };

        pub use crate::spec::rbd::{image, spell, user_id};
    }

    /// NVMe drives on the PCI bus.
    #[cfg(feature = "pcie")]
    pub mod pci {
        pub use crate::pci::{
            Address, QUEUE_MEMORY, attach, forbid, lock_limit, most_queue_memory, numa_node, scan,
            set_bus,
        };
        pub use crate::spec::edit::drive;
    }
}
