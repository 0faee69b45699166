//! NVMe over TCP.

#![forbid(unsafe_code)]

mod wire;
