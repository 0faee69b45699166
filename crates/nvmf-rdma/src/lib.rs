//! NVMe over RDMA, for both ends: [`listen`] gives an `nvmf-target` a listener, and [`connector`]
//! gives `nvme-host` the way to one. It serves RoCE, iWARP and InfiniBand, by IP address.
//!
//! ```
//! # // The test runs on a simulated device.
//! # mod nvmf_rdma {
//! #     pub use ::nvmf_rdma::{HostOptions, ListenOptions};
//! #     use ::nvmf_rdma::internal::{Profile, Sim, connector_on, listen_on};
//! #     use nvmf_target::{Listener, Target};
//! #     use std::{io::Result, net::SocketAddr};
//! #     thread_local!(static SIM: Sim = Sim::new([192, 0, 2, 1].into(), Profile::roce()));
//! #     pub fn listen(target: &Target, at: SocketAddr, options: &ListenOptions) -> Result<Listener> {
//! #         listen_on(SIM.with(Sim::clone), target, at, options)
//! #     }
//! #     pub fn connector(at: SocketAddr, options: &HostOptions) -> Result<nvme_host::Connector> {
//! #         Ok(connector_on(SIM.with(Sim::clone), at, options))
//! #     }
//! # }
//! use bdev_core::{Disk, MallocDisk};
//! use nvme_host::Controller;
//! use nvmf_rdma::{HostOptions, ListenOptions};
//! use nvmf_target::{SubsystemOptions, Target};
//! use reactor_runtime::{Handle, Options, Reactor};
//!
//! const NQN: &str = "nqn.2026-12.com.example:one";
//!
//! Reactor::new(&Options::new())?.block_on(async {
//!     let target = Target::new(&[Handle::current()]);
//!     let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new())?;
//!     subsystem.add_namespace(&Disk::new("ram0", MallocDisk::new(4096, 256)?)?)?;
//!     subsystem.allow_any_host(true);
//!     // An address of this machine's RDMA device.
//!     let listener = nvmf_rdma::listen(&target, "192.0.2.1:4420".parse()?, &ListenOptions::new())?;
//!     subsystem.add_listener(&listener)?;
//!
//!     let connector = nvmf_rdma::connector(listener.address(), &HostOptions::new())?;
//!     let controller = Controller::connect(connector, NQN, &nvme_host::Options::new()).await?;
//!     let remote = Disk::new("remote0", controller.namespace(1)?)?;
//!     remote.channel()?.read(0, reactor_runtime::pool().alloc(4096).await?).await.0?;
//!     controller.shutdown().await;
//!     Ok::<(), Box<dyn std::error::Error>>(target.shutdown().await?)
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Building
//!
//! Real devices need the feature `rdma`. Without it both functions fail, and say so. On Debian 12:
//!
//! ```sh
//! apt-get install pkg-config libclang-14-dev libibverbs-dev librdmacm-dev ibverbs-providers
//! LIBCLANG_PATH=/usr/lib/llvm-14/lib cargo build --features nvmf-rdma/rdma
//! ```
//!
//! `LIBCLANG_PATH` matters where a newer libclang is installed too: `rdma-sys` does not build with it.

mod arena;
mod device;
mod group;
mod host;
mod memory;
mod pair;
mod peer;
mod receives;
mod sim;
mod target;
mod verbs;

use std::io;
use std::net::SocketAddr;

use nvme_host::Connector;
use nvmf_target::{Listener, Target};

pub use host::{HostOptions, MemoryKeys};
pub use target::ListenOptions;

#[cfg(feature = "rdma")]
fn system() -> io::Result<verbs::system::System> {
    Ok(verbs::system::System)
}

/// The type is only for the callers to compile with.
#[cfg(not(feature = "rdma"))]
fn system() -> io::Result<sim::Sim> {
    Err(io::Error::new(io::ErrorKind::Unsupported, nvme_spec::Fabric::RDMA_NOT_BUILT))
}

/// Makes `target` listen on `address`, accepting on the current reactor. The unspecified address
/// stands for every RDMA device, also one that comes later.
///
/// No connection is accepted before the caller next yields, so subsystems that are given the
/// listener before that are never seen without it.
///
/// # Panics
///
/// If it is not called on a reactor.
pub fn listen(
    target: &Target,
    address: SocketAddr,
    options: &ListenOptions,
) -> io::Result<Listener> {
    target::listen_on(system()?, target, address, options)
}

/// The way to the NVMe/RDMA target at `address`, for [`nvme_host::Controller::connect`] and
/// [`nvme_host::discover`]. Nothing is sent yet, and it fails only in a build without the feature.
pub fn connector(address: SocketAddr, options: &HostOptions) -> io::Result<Connector> {
    Ok(host::connector_on(system()?, address, options))
}

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::host::connector_on;
    pub use crate::peer::{Peer, PeerListener, Refusal};
    pub use crate::sim::{Census, Hold, Profile, Sim, Tally};
    pub use crate::target::listen_on;
    #[cfg(feature = "rdma")]
    pub use crate::verbs::system::System;
    pub use crate::verbs::{Capabilities, Failure, Remote, Terms, Verbs, Windows};

    /// Whether this build can use real devices.
    pub const BUILT: bool = cfg!(feature = "rdma");
}
