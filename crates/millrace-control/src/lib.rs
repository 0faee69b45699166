//! The control plane of a target: one table of methods, which SPDK's JSON-RPC, configuration files
//! and saved state all go through. It runs on tokio, away from the reactors.
//!
//! # Embedding a target
//!
//! A [`Control`] is a whole NVMe-oF target. Start it from a [`Config`], and change it with the
//! methods that `docs/rpc.md` lists:
//!
//! ```
//! use millrace::reactor::{self, Placement, Runtime};
//! use millrace_control::{Config, Control, Options};
//! use serde_json::json;
//!
//! #[tokio::main(flavor = "current_thread")]
//! async fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let runtime = Runtime::start(&Placement::Unpinned(1), &reactor::Options::new())?;
//!     let control = Control::new(runtime, &Options::new());
//!     control.start(&Config::new()).await?;
//!
//!     let ram = json!({"num_blocks": 256, "block_size": 4096});
//!     let disk = control.call("bdev_malloc_create", ram).await?;
//!     assert_eq!(disk, "Malloc0");
//!
//!     let nqn = "nqn.2026-12.com.example:one";
//!     let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": 0});
//!     for (method, params) in [
//!         ("nvmf_create_transport", json!({"trtype": "tcp"})),
//!         ("nvmf_create_subsystem", json!({"nqn": nqn, "allow_any_host": true})),
//!         ("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": {"bdev_name": disk}})),
//!         ("nvmf_subsystem_add_listener", json!({"nqn": nqn, "listen_address": address})),
//!     ] {
//!         control.call(method, params).await?;
//!     }
//!     // Hosts can connect now.
//!     Ok(control.shutdown().await?)
//! }
//! ```
//!
//! [`Options::state_dir`] keeps every change over a restart. An [`RpcServer`] offers the methods to
//! SPDK's tools and to `tgt rpc`, and a [`MetricsServer`] offers Prometheus's metrics.
//!
//! # Disks of your own
//!
//! Implement [`Bdev`](bdev_core::Bdev) and [`Channel`](bdev_core::Channel), describe the methods that
//! make and delete your disk as a [`DiskKind`], and give that to [`Options::disk_kind`].
//! `examples/stacked_disk.rs` does so for a window on another disk, and serves it.

#![forbid(unsafe_code)]

mod config;
mod control;
mod error;
mod json;
mod kind;
mod layers;
#[cfg(test)]
mod listed;
mod logging;
mod mend;
mod methods;
mod metrics;
mod outline;
mod params;
mod record;
mod rpc;
mod start;
mod state;
mod status;
mod store;

pub use config::Config;
pub use control::{Control, Options};
pub use error::Error;
pub use kind::{DiskKind, Opening};
pub use metrics::MetricsServer;
pub use rpc::RpcServer;
pub use start::check;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub mod logging {
        pub use crate::logging::{Format, init, printable, printable_json};
    }
    pub use crate::config::{config_calls, parse_config};
    pub use crate::control::find_disk;
    pub use crate::json::parse_json;
    pub use crate::outline::{Outline, SubsystemOutline, disks_only, outline};
    pub use crate::rpc::{Client, echo};
    pub use crate::status::Status;
    pub use crate::store::{decode_state, encode_state};

    /// The parts of a [`Status`].
    pub mod status {
        pub use crate::status::*;
    }
}
