//! The host's side: a transport for `nvme-host`, with one connection a queue.

mod commands;
mod connection;

use std::fmt;
use std::net::SocketAddr;

use nvme_host::Connector;
use nvme_host::internal::{Link, Opening, QueueSpec, Transport};

use self::connection::Connection;
use crate::verbs::Verbs;

/// What the keys that a host gives its target can reach. None ever covers a buffer pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKeys {
    /// Windows if the device has them and holds a peer to their bounds, and otherwise an arena.
    #[default]
    Automatic,
    /// A memory window on each command's own buffer, which is closed before the command ends.
    Windows,
    /// Memory of the connection's own, for as long as that lasts. Data is copied through it.
    Arena,
}

/// What a host asks of each connection.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostOptions {
    keys: MemoryKeys,
}

impl HostOptions {
    /// Automatic keys.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses what the target's keys reach.
    pub fn memory_keys(mut self, keys: MemoryKeys) -> Self {
        self.keys = keys;
        self
    }
}

/// As [`connector`](crate::connector), on the devices of `verbs`.
pub fn connector_on<V: Verbs>(verbs: V, address: SocketAddr, options: &HostOptions) -> Connector {
    nvme_host::internal::connector(Rdma { verbs, address, keys: options.keys })
}

struct Rdma<V> {
    verbs: V,
    address: SocketAddr,
    keys: MemoryKeys,
}

impl<V: Verbs> Transport for Rdma<V> {
    fn open(&self, spec: QueueSpec) -> Opening {
        let (verbs, address, keys) = (self.verbs.clone(), self.address, self.keys);
        Box::pin(async move {
            Ok(Box::new(Connection::open(&verbs, address, keys, spec).await?) as Box<dyn Link>)
        })
    }
}

impl<V> fmt::Display for Rdma<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rdma://{}", self.address)
    }
}
