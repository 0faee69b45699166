//! The control plane, with real hosts on loopback.

mod live;
mod saved;
mod support;
