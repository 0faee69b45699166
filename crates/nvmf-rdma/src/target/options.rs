//! What a listener offers.

use std::net::IpAddr;

use nvme_spec::Command;
use nvme_spec::fabrics::ConnectData;
use nvmf_target::internal::{Buffers, Limits};

use crate::group::Sharing;

/// Settings for [`listen`](crate::listen). A limit that the target or the device cannot offer
/// becomes the nearest that it can.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenOptions {
    pub(super) advertised: Option<IpAddr>,
    pub(super) limits: Limits,
    pub(super) shared_receives: u32,
    pub(super) backlog: u16,
}

impl Default for ListenOptions {
    fn default() -> Self {
        let limits = Limits {
            queue_depth: 128,
            admin_queue_depth: 128,
            in_capsule_len: 4096,
            ..Limits::MOST
        };
        Self { advertised: None, limits, shared_receives: 4096, backlog: 1024 }
    }
}

impl ListenOptions {
    /// Discovery gives the listener's own address, or for a wildcard the one that the host reached.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has discovery give `address` instead.
    pub fn advertise(self, address: IpAddr) -> Self {
        Self { advertised: Some(address), ..self }
    }

    /// The most entries in an I/O queue, from 2 to 1,024. The default is 128.
    pub fn max_queue_depth(self, queue_depth: u16) -> Self {
        Self { limits: Limits { queue_depth, ..self.limits }, ..self }
    }

    /// The most entries in an admin queue, from 32 to 256. The default is 128.
    pub fn max_admin_queue_depth(self, admin_queue_depth: u16) -> Self {
        Self { limits: Limits { admin_queue_depth, ..self.limits }, ..self }
    }

    /// The most I/O queues of a controller, from 1 to the default of 128.
    pub fn max_io_queues(self, io_queues: u16) -> Self {
        Self { limits: Limits { io_queues, ..self.limits }, ..self }
    }

    /// The most bytes that a command moves: a power of two, from 8 KiB to the default of 4 MiB. A
    /// small pool lowers it further.
    pub fn max_transfer(self, transfer: usize) -> Self {
        Self { limits: Limits { transfer, ..self.limits }, ..self }
    }

    /// The largest write that comes with its command: a multiple of 16 bytes, up to 128 KiB and the
    /// largest transfer. Every receive buffer has room for it. The default is 4 KiB.
    pub fn in_capsule_len(self, in_capsule_len: usize) -> Self {
        Self { limits: Limits { in_capsule_len, ..self.limits }, ..self }
    }

    /// The entries of the receive queue that a reactor's connections share on each device that has
    /// such queues, up to 65,536. With zero, each connection has its own. The default is 4,096.
    pub fn shared_receive_queue(self, entries: u32) -> Self {
        Self { shared_receives: entries.min(1 << 16), ..self }
    }

    /// Lets commands hold at most `count` buffers of `unit` bytes from the reactors' pool, over all
    /// listeners with the same figures. The count is divided among the reactors, of which none gets
    /// fewer than `per_reactor`. By default only the pool's budget bounds them.
    // For SPDK's transport options.
    #[doc(hidden)]
    pub fn data_buffers(self, count: u32, unit: u32, per_reactor: u32) -> Self {
        let buffers = Some(Buffers { unit, count, per_reactor });
        Self { limits: Limits { buffers, ..self.limits }, ..self }
    }

    /// How many requests for a connection may wait for an answer. The default is 1,024.
    pub fn backlog(self, requests: u16) -> Self {
        Self { backlog: requests.max(1), ..self }
    }

    /// There is always room for Connect's data, and so for a list of descriptors too.
    pub(super) fn capsule_len(&self) -> u32 {
        (Command::SIZE + self.limits.in_capsule_len.max(ConnectData::SIZE)) as u32
    }

    pub(super) fn sharing(&self) -> Option<Sharing> {
        let (slots, slot_len) = (self.shared_receives, self.capsule_len());
        (slots > 0).then_some(Sharing { slots, slot_len })
    }
}
