//! An NVMe host: it connects to a controller, keeps the connection up, and offers the controller's
//! namespaces as disks.
//!
//! A transport's crate makes the [`Connector`]. The rest is the same for all of them:
//!
//! ```
//! use bdev_core::Disk;
//! use nvme_host::{Connector, Controller, Options};
//!
//! async fn first_disk(connector: Connector) -> Result<Disk, Box<dyn std::error::Error>> {
//!     let options = Options::new();
//!     let records = nvme_host::discover(&connector, &options).await?;
//!     let subsystem = &records.first().ok_or("the target offers nothing")?.nqn;
//!     let controller = Controller::connect(connector, subsystem, &options).await?;
//!     Ok(Disk::new("remote0", controller.namespace(1)?)?)
//! }
//! # reactor_runtime::Reactor::new(&Default::default())?.block_on(async {
//! # let target = nvmf_target::Target::new(&[reactor_runtime::Handle::current()]);
//! # let subsystem = target.add_subsystem("nqn.2026-12.com.example:one", &Default::default())?;
//! # subsystem.add_namespace(&Disk::new("ram0", bdev_core::MallocDisk::new(4096, 256)?)?)?;
//! # subsystem.allow_any_host(true);
//! # let listener = nvmf_tcp::listen(&target, "127.0.0.1:0".parse()?, &Default::default())?;
//! # subsystem.add_listener(&listener)?;
//! # let address = listener.address();
//!
//! // On a reactor:
//! let disk = first_disk(nvmf_tcp::connector(address, &nvmf_tcp::HostOptions::new())).await?;
//! let (result, _buf) = disk.channel()?.read(0, reactor_runtime::pool().alloc(4096).await?).await;
//! result?;
//! disk.remove().await;
//! # Ok::<(), Box<dyn std::error::Error>>(target.shutdown().await?)
//! # })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! When a connection breaks or a command times out, the host closes all of the controller's
//! connections, connects again, and repeats what was unfinished. Requests wait meanwhile. A PCIe
//! drive, whose [`Controller`] comes from `nvme-pcie`, is first asked to abort a late command, and
//! is then reset in the same way. A [`Multipath`] joins several controllers of one subsystem, so that
//! requests go on through another.

#![forbid(unsafe_code)]

mod authenticate;
mod bring_up;
mod control;
mod controller;
mod describe;
mod discovery;
mod error;
mod host_name;
mod machine;
mod multipath;
mod namespace;
mod options;
mod port;
mod queue;
mod queue_pair;
mod queue_set;
mod raw;
mod request;
mod shared;
mod tracked;
mod transport;

pub use controller::health::{Event, Health};
pub use controller::{Controller, ControllerInfo};
pub use discovery::{DiscoveryRecord, discover};
pub use error::{Error, ErrorKind};
pub use multipath::{AnaState, Multipath, PathInfo, Policy};
pub use namespace::Namespace;
pub use options::Options;
pub use queue_pair::QueuePair;
pub use raw::{RawCommand, RawReply};
pub use transport::Connector;

/// Keys and algorithms for DH-HMAC-CHAP; see [`Options::keys`].
pub mod auth {
    pub use nvme_auth::{Algorithms, Group, Hash, Key, KeyError, Keys};
}

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::controller::health::health;
    pub use crate::controller::sharing::{WeakController, is_open, release};
    pub use crate::controller::{PassiveAdmin, attach, identify, is_shut_down};
    pub use crate::error::error;
    pub use crate::multipath::{add_path, check_path};
    pub use crate::options::drive_queues;
    pub use crate::queue::{Queue, Tag};
    pub use crate::queue_pair::{queue_limit, sized_queue_pair};
    pub use crate::raw::fused;
    pub use crate::request::{Data, Transfer};
    pub use crate::transport::{
        Link, Local, LocalLimits, Opening, QueueSpec, Transport, Wake, connector,
    };
}
