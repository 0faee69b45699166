//! A polled NVMe driver in user space. The drive reads and writes the caller's own buffers.
//!
//! The drive must be bound to `vfio-pci`, which `tgt pci bind` does. On a reactor, [`attach`] gives
//! a [`Controller`] whose namespaces are disks:
//!
//! ```no_run
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let controller = nvme_pcie::attach("0000:01:00.0", &nvme_pcie::Options::new()).await?;
//! let disk = bdev_core::Disk::new("ssd", controller.namespace(1)?)?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Drive`] is the same driver for a program with a loop of its own. It needs no reactor and
//! starts no thread. The example `bare_driver` keeps several reads in flight.
//!
//! ```
//! use nvme_pcie::{Op, Pool};
//!
//! # let model = nvme_model::Model::builder().namespace(512, 2048).build();
//! # let _running = model.run_in_thread();
//! # let drive = nvme_pcie::internal::open_function(model.function(), &Default::default())?;
//! // `drive` is from `Drive::open("0000:01:00.0", &Options::new())`.
//! let block_size = drive.controller().namespace_info(1)?.block_size as usize;
//! let (queue, pool) = (drive.queue_pair()?, Pool::new(1 << 20));
//! let mut io = queue.io(Op::Read, 0, 8);
//! io.push_buf(pool.try_alloc(8 * block_size)?);
//! let (result, io) = drive.wait(queue.run(1, io));
//! result?;
//! assert_eq!(io.data_len(), 8 * block_size);
//! drive.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A late command is aborted. If that fails, or the controller reports a fatal error, it is reset
//! and the unfinished requests are repeated. A drive that is unplugged or breaks the protocol is
//! given up, and [`Controller::failure`] says why. No buffer comes back to its owner while the
//! drive can still reach it.

mod device;
mod doorbells;
mod drive;
mod link;
mod pointers;
mod revocable;
mod rings;
mod sentry;
mod transport;

use std::sync::Arc;

pub use bdev_core::{Io, IoError, Op};
pub use dma_buffer::{Buf, Pool};
use nvme_host::internal::error;
pub use nvme_host::{Controller, Error, ErrorKind, Options, QueuePair};
use vfio_pci::{Address, Function};

pub use self::drive::Drive;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::queue_memory;
    pub use crate::drive::open_function;
    pub use crate::transport::attach_function;
}

/// Takes the drive at a PCI address such as `0000:01:00.0`, resets it and learns its namespaces.
///
/// The current reactor runs the admin queue from then on, and the disks are lost when it is dropped.
/// Of the options, those about names and keep-alive do not apply.
///
/// # Panics
///
/// Outside a reactor.
pub async fn attach(address: &str, options: &Options) -> Result<Controller, Error> {
    let address = address.to_owned();
    let function = reactor_runtime::spawn_blocking(move || open(&address)).await;
    let function = function.map_err(|cause| error(ErrorKind::Unreachable, cause.to_string()))?;
    transport::attach_function(function?, options).await
}

fn open(address: &str) -> Result<Arc<dyn Function>, Error> {
    let address: Address =
        address.parse().map_err(|cause| error(ErrorKind::InvalidInput, format!("{cause}")))?;
    vfio_pci::open(address).map_err(|cause| error(ErrorKind::Unreachable, cause.to_string()))
}
