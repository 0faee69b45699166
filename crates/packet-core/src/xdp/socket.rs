//! One queue's socket: binding it, and closing it so that its buffers can be used again.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use dma_buffer::internal::Mapping;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::xdp::{
    self, SocketAddrXdp, SocketAddrXdpFlags as Flags, SocketAddrXdpWithSharedUmem, XdpDesc,
    XdpOptionsFlags, XdpUmemReg, XdpUmemRegFlags,
};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};
use rustix::param::page_size;

use super::ring::Ring;
use super::{XdpOptions, cannot, invalid};
use crate::buffer::{Buffer, DATA_OFFSET, HEADER_LEN};
use crate::{Pool, Stats, pool};

const MIN_CHUNK: usize = 2048;
/// The kernel frees a queue some milliseconds after its last socket has closed.
const RELEASE_TIME: Duration = Duration::from_secs(2);

pub(super) struct Rings {
    pub(super) fill: Ring<u64>,
    pub(super) rx: Ring<XdpDesc>,
    pub(super) tx: Ring<XdpDesc>,
    pub(super) completion: Ring<u64>,
}

/// Written by one half of a queue, and on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Counters {
    pub(super) packets: Counter,
    pub(super) bytes: Counter,
    pub(super) errors: Counter,
    /// When receiving, times that the pool was short. When sending, packets that were refused.
    pub(super) setbacks: Counter,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub(super) struct Socket {
    /// Closed before `leftovers` is dropped. So are the rings, each of which keeps the socket open.
    fd: OwnedFd,
    leftovers: Leftovers,
    pub(super) received: Counters,
    pub(super) sent: Counters,
}

/// The kernel cuts a UMEM into chunks whose size is a power of two, up to a page.
pub(super) fn check_pool(pool: &Pool) -> io::Result<()> {
    let stride = pool::stride(pool);
    if stride.is_power_of_two() && (MIN_CHUNK..=page_size()).contains(&stride) {
        return Ok(());
    }
    Err(invalid(format!(
        "the kernel cannot use this pool's buffers; make it with `page_aligned(true)` and a \
         `buffer_len` from {} to {}",
        MIN_CHUNK / 2 + 1 - usize::from(DATA_OFFSET),
        page_size() - usize::from(DATA_OFFSET)
    )))
}

impl Socket {
    /// `first` is a socket of the same port, whose registration of the pool this one shares.
    pub(super) fn bind(
        interface: u32,
        queue: u16,
        pool: &Pool,
        options: &XdpOptions,
        must_copy: bool,
        first: Option<&Self>,
    ) -> io::Result<(Self, Rings)> {
        let fd = new_socket(options.rx_descriptors, options.tx_descriptors)?;
        let rings = map_rings(fd.as_fd(), options).map_err(cannot("map a socket's rings"))?;
        let witness = Witness::new(interface, queue)?;
        let address = |flags| SocketAddrXdp::new(flags, interface, queue.into());
        let bound = if let Some(first) = first {
            let addr = address(Flags::XDP_SHARED_UMEM);
            bind_when_free(&fd, &SocketAddrXdpWithSharedUmem { addr, shared_umem_fd: first.fd() })
        } else {
            let stride = pool::stride(pool);
            register(&fd, pool::memory(pool), stride)?;
            let copy = if must_copy { Flags::XDP_COPY } else { Flags::empty() };
            bind_when_free(&fd, &address(Flags::XDP_USE_NEED_WAKEUP | copy))
        };
        bound.map_err(|errno| match errno {
            Errno::BUSY => io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!("queue {queue} has another AF_XDP socket; stop whatever opened that"),
            ),
            Errno::INVAL if queue > 0 => {
                invalid(format!("it has no queue {queue} for a socket; ask for fewer queues"))
            }
            _ => cannot(format_args!("bind a socket to queue {queue}"))(errno),
        })?;
        let leftovers = Leftovers { pool: pool.clone(), buffers: Mutex::default(), witness };
        let (received, sent) = Default::default();
        Ok((Self { fd, leftovers, received, sent }, rings))
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.leftovers.pool
    }

    pub(super) fn is_zero_copy(&self) -> io::Result<bool> {
        let options = sockopt::xdp_options(&self.fd).map_err(cannot("ask for a socket's mode"))?;
        Ok(options.contains(XdpOptionsFlags::XDP_OPTIONS_ZEROCOPY))
    }

    /// True once, after the interface has been deleted or has left the namespace.
    pub(super) fn is_unbound(&self) -> bool {
        sockopt::socket_error(&self.fd) == Ok(Err(Errno::NETDOWN))
    }

    pub(super) fn add_to(&self, stats: &mut Stats) -> io::Result<()> {
        let kernel = sockopt::xdp_statistics(&self.fd).map_err(cannot("read its counters"))?;
        stats.rx_packets += self.received.packets.get();
        stats.rx_bytes += self.received.bytes.get();
        stats.rx_missed += kernel.rx_dropped + kernel.rx_ring_full.unwrap_or(0);
        stats.rx_errors += self.received.errors.get();
        stats.rx_no_buffer += self.received.setbacks.get();
        stats.tx_packets += self.sent.packets.get();
        stats.tx_bytes += self.sent.bytes.get();
        stats.tx_refused += self.sent.setbacks.get();
        stats.tx_errors += self.sent.errors.get() + kernel.tx_invalid_descs;
        Ok(())
    }

    /// Takes over buffers that the kernel still has, to free them once it has let go.
    ///
    /// # Safety
    /// The caller owns them, and they are of the socket's pool.
    pub(super) unsafe fn adopt(&self, buffers: impl Iterator<Item = Buffer>) {
        self.leftovers.buffers.lock().unwrap_or_else(PoisonError::into_inner).extend(buffers);
    }
}

/// Closing a socket does not stop an adapter's DMA: the kernel does that later, from a worker. The
/// buffers that it still had are freed when it is known to have done so, and are otherwise leaked.
struct Leftovers {
    pool: Pool,
    buffers: Mutex<Vec<Buffer>>,
    witness: Witness,
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        let buffers = self.buffers.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !buffers.is_empty() && self.witness.sees_queue_free() {
            // SAFETY: they were adopted, and nothing writes to them any more.
            unsafe { pool::give(&self.pool, buffers) };
        }
    }
}

/// A spare socket. It can be bound to a queue only when the kernel has wholly let go of the queue's
/// last one. It is made beforehand, to be of the same network namespace.
struct Witness {
    fd: OwnedFd,
    address: SocketAddrXdp,
    _memory: Mapping,
}

impl Witness {
    fn new(interface: u32, queue: u16) -> io::Result<Self> {
        let (fd, memory) = (new_socket(1, 1)?, Mapping::lazy(page_size())?);
        register(&fd, memory.bytes(), MIN_CHUNK)?;
        let address = SocketAddrXdp::new(Flags::XDP_COPY, interface, queue.into());
        Ok(Self { fd, address, _memory: memory })
    }

    fn sees_queue_free(&self) -> bool {
        // An interface unbinds its sockets as it goes.
        matches!(bind_when_free(&self.fd, &self.address), Ok(()) | Err(Errno::NODEV))
    }
}

fn new_socket(rx_size: usize, tx_size: usize) -> io::Result<OwnedFd> {
    let fd = socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .map_err(cannot("make an AF_XDP socket"))?;
    sockopt::set_xdp_umem_fill_ring_size(&fd, rx_size as u32)
        .and_then(|()| sockopt::set_xdp_rx_ring_size(&fd, rx_size as u32))
        .and_then(|()| sockopt::set_xdp_tx_ring_size(&fd, tx_size as u32))
        .and_then(|()| sockopt::set_xdp_umem_completion_ring_size(&fd, tx_size as u32))
        .map_err(cannot("make a socket's rings"))?;
    Ok(fd)
}

fn map_rings(fd: BorrowedFd<'_>, options: &XdpOptions) -> Result<Rings, Errno> {
    let layout = sockopt::xdp_mmap_offsets(fd)?;
    let (rx_size, tx_size) = (options.rx_descriptors, options.tx_descriptors);
    // SAFETY: `new_socket` made them with these sizes, and each has its own layout and entries.
    unsafe {
        Ok(Rings {
            fill: Ring::map(fd, xdp::XDP_UMEM_PGOFF_FILL_RING, layout.fr, rx_size)?,
            rx: Ring::map(fd, xdp::XDP_PGOFF_RX_RING, layout.rx, rx_size)?,
            tx: Ring::map(fd, xdp::XDP_PGOFF_TX_RING, layout.tx, tx_size)?,
            completion: Ring::map(fd, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, tx_size)?,
        })
    }
}

/// The kernel pins the memory, and touches only those chunks that the rings name.
fn register(fd: &OwnedFd, memory: NonNull<[u8]>, chunk: usize) -> io::Result<()> {
    let umem = XdpUmemReg {
        addr: memory.as_ptr().expose_provenance() as u64,
        len: memory.len() as u64,
        chunk_size: chunk as u32,
        headroom: HEADER_LEN.into(),
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(fd, umem).map_err(|errno| match errno {
        Errno::NOBUFS => io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!(
                "another {} KiB would pass the limit on locked memory; raise `ulimit -l`, or run \
                 with CAP_IPC_LOCK",
                memory.len() >> 10
            ),
        ),
        _ => cannot("register the pool's memory")(errno),
    })
}

fn bind_when_free(fd: &OwnedFd, address: &impl SocketAddrArg) -> Result<(), Errno> {
    let deadline = Instant::now() + RELEASE_TIME;
    loop {
        let late = Instant::now() >= deadline;
        match bind(fd, address) {
            Err(Errno::BUSY) if !late => thread::sleep(Duration::from_millis(2)),
            outcome => return outcome,
        }
    }
}
