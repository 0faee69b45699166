//! The control plane, with real hosts on loopback.

mod ceph;
mod drives;
mod layers;
mod live;
mod multipath;
mod releases;
mod replay;
mod saved;
mod sockets;
mod support;
