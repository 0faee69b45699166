//! The NVMe over Fabrics target, as a host sees it over TCP.

mod bring_up;
mod connect;
mod fused;
mod malformed;
mod nvm;
mod support;
mod transport;
