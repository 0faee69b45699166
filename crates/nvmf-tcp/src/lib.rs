//! NVMe over TCP.

#![forbid(unsafe_code)]

mod host;
mod target;
mod wire;

pub use host::{HostOptions, connector};

pub use target::{ListenOptions, listen};
