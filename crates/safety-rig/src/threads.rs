//! What may cross threads. A wrong answer fails the build of the tests.

use static_assertions::{assert_impl_all, assert_not_impl_any};

macro_rules! each {
    ($assert:ident $traits:tt: $($type:ty),+ $(,)?) => { $(each!(@ $assert $traits $type);)+ };
    (@ $assert:ident ($($trait:path),+) $type:ty) => { $assert!($type: $($trait),+); };
}

// These belong to one reactor. A view of a request's data exists only inside an `Io`.
each! { assert_not_impl_any(Send, Sync):
    bdev_core::DiskChannel,
    bdev_core::FanOut,
    bdev_core::Io,
    bdev_core::Ticket,
    bdev_core::internal::Slots,
    Box<dyn bdev_core::Channel>,
    nvme_host::QueuePair,
    nvme_pcie::Drive,
    reactor_runtime::internal::File,
    reactor_runtime::PollerGuard,
    reactor_runtime::Reactor,
    reactor_runtime::Task<()>,
    reactor_runtime::net::TcpListener,
    reactor_runtime::net::TcpStream,
}

// A thread that has entered a cache reaches it by a bare pointer.
assert_not_impl_any!(dma_buffer::internal::LocalCache: Sync);

// Each is the only way to some memory or ring.
each! { assert_not_impl_any(Clone):
    bdev_core::FanOut,
    bdev_core::Io,
    bdev_core::Ticket,
    dma_buffer::Alloc,
    dma_buffer::Buf,
    ice_pmd::RxQueue,
    ice_pmd::TxQueue,
    packet_core::Burst,
    packet_core::Packet,
}

each! { assert_impl_all(Send, Sync):
    bdev_core::Disk,
    dma_buffer::Buf,
    dma_buffer::Pool,
    nvme_host::Controller,
    packet_core::Burst,
    packet_core::Packet,
    packet_core::Pool,
    reactor_runtime::Handle,
}

each! { assert_impl_all(Send):
    dma_buffer::Alloc,
    ice_pmd::Port,
    ice_pmd::RxQueue,
    ice_pmd::TxQueue,
    packet_core::XdpPort,
}
