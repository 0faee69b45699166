//! An NVMe 2.0 over Fabrics target.
//!
//! A [`Target`] has [`Subsystem`]s, which serve disks as namespaces to the hosts that they allow,
//! through the [`Listener`]s that they are given. A transport crate, such as `nvmf-tcp`, makes the
//! listeners. Everything can be changed from any thread, under load.
//!
//! ```
//! use bdev_core::{Disk, NullDisk};
//! use nvmf_target::{SubsystemOptions, Target};
//! use reactor_runtime::{Options, Placement, Runtime};
//!
//! let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new())?;
//! let target = Target::new(runtime.reactors());
//! let subsystem = target.add_subsystem("nqn.2026-12.com.example:one", &SubsystemOptions::new())?;
//! let nsid = subsystem.add_namespace(&Disk::new("null0", NullDisk::new(4096, 1000))?)?;
//! assert_eq!(nsid, 1);
//! subsystem.allow_host("nqn.2026-12.com.example:client")?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod admin;
mod ana;
mod connection;
mod controller;
mod error;
mod keys;
mod limits;
mod listener;
mod namespace;
mod observe;
mod queue;
mod referral;
mod reservation;
mod signal;
mod subsystem;
mod sync;
mod target;

pub use ana::AnaState;
pub use error::Error;
pub use listener::Listener;
pub use namespace::NamespaceOptions;
pub use referral::Referral;
pub use subsystem::{Subsystem, SubsystemOptions};
pub use target::Target;

/// Keys and algorithms for DH-HMAC-CHAP; see [`Subsystem::allow_host_with_keys`].
pub mod auth {
    pub use nvme_auth::{Algorithms, Group, Hash, Key, KeyError, Keys};
}

/// For Millrace's transports. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::ana::AnaSetting;
    pub use crate::connection::Admission;
    pub use crate::keys::{Guard, allow_guarded_host};
    pub use crate::limits::{
        Buffers, Limits, MAX_KEYED_DESCRIPTORS, MAX_NSID, MAX_TRANSFER, STALL_TIMEOUT,
    };
    pub use crate::listener::{Acceptor, Port};
    pub use crate::namespace::keep_reservations_in;
    pub use crate::observe::{
        CloseReason, InFlight, Incident, IncidentKind, Latency, NamespaceReport, Operation,
        QueueReport, ReactorReport, RecentError, RefusalCause, Report, ReservationReport,
        SubsystemReport, Survey, Traffic, Wait, queues, report, survey, uptime,
    };
    pub use crate::queue::{Data, Overrun, Payload, Queue, Tag, Work};
    pub use crate::subsystem::{add_listener_with, host_drained};
    pub use crate::target::add_lenient_subsystem;
}
