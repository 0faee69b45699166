//! NVMe over TCP, for both ends: [`listen`] gives an `nvmf-target` a listener, and [`connector`]
//! gives `nvme-host` the way to one.
//!
//! ```
//! use bdev_core::{Disk, MallocDisk};
//! use nvme_host::Controller;
//! use nvmf_target::{SubsystemOptions, Target};
//! use nvmf_tcp::{HostOptions, ListenOptions};
//! use reactor_runtime::{Handle, Options, Reactor};
//!
//! const NQN: &str = "nqn.2026-12.com.example:one";
//!
//! Reactor::new(&Options::new())?.block_on(async {
//!     let target = Target::new(&[Handle::current()]);
//!     let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new())?;
//!     subsystem.add_namespace(&Disk::new("ram0", MallocDisk::new(4096, 256)?)?)?;
//!     subsystem.allow_any_host(true);
//!     let listener = nvmf_tcp::listen(&target, "127.0.0.1:0".parse()?, &ListenOptions::new())?;
//!     subsystem.add_listener(&listener)?;
//!
//!     let connector = nvmf_tcp::connector(listener.address(), &HostOptions::new().data_digest(true));
//!     let controller = Controller::connect(connector, NQN, &nvme_host::Options::new()).await?;
//!     let remote = Disk::new("remote0", controller.namespace(1)?)?;
//!     let (result, buf) = remote.channel()?.read(0, reactor_runtime::pool().alloc(4096).await?).await;
//!     result?;
//!     assert_eq!(*buf, [0; 4096]);
//!
//!     controller.shutdown().await;
//!     target.shutdown().await?;
//!     Ok::<(), Box<dyn std::error::Error>>(())
//! })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod foreign;
mod host;
mod sockets;
mod target;
mod wire;

pub use host::{HostOptions, connector};
pub use sockets::SocketOptions;
pub use target::{ListenOptions, listen};

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::foreign::{Stream, link_over, serve_over};
}
