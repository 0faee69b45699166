//! A port on any Linux Ethernet interface, through AF_XDP.
//!
//! The pool's memory is the sockets' UMEM, so the kernel or the adapter writes straight into
//! packets' buffers. A buffer's header lies in headroom that the kernel is told to leave alone.

mod interface;
mod lent;
mod options;
mod program;
mod ring;
mod rx;
mod socket;
mod tx;

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, io};

use rustix::io::Errno;

use self::interface::Interface;
pub use self::options::XdpOptions;
use self::program::Program;
use self::rx::Rx;
use self::socket::Socket;
use self::tx::Tx;
use crate::port::{in_use, invalid, no_such_queue};
use crate::{Burst, Link, Pool, Port, RxQueue, Stats, TxQueue};

/// An Ethernet header and two VLAN tags.
const FRAME_OVERHEAD: usize = 14 + 2 * 4;

/// How frames get from an interface to an [`XdpPort`]. The port takes the first that works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// The adapter reads and writes the pool's buffers.
    ZeroCopy,
    /// The interface's driver runs the XDP program, and the kernel copies each frame.
    Copy,
    /// The network stack runs the program, after it has made a socket buffer of each frame.
    Generic,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ZeroCopy => "zero-copy",
            Self::Copy => "copy",
            Self::Generic => "generic",
        })
    }
}

/// A port that takes over the first queues of a Linux interface. **The kernel's network stack gets
/// none of their frames** until the port is dropped or the process ends, however it ends.
///
/// It needs Linux 5.11, and root or `CAP_NET_RAW`, `CAP_NET_ADMIN` and `CAP_BPF`. It has no offloads.
/// A packet that is chained, or of another pool, is copied as it is sent.
///
/// ```no_run
/// use packet_core::{Burst, Pool, PoolOptions, Port, XdpOptions, XdpPort};
///
/// let pool = Pool::new(4096, &PoolOptions::new().page_aligned(true))?;
/// let mut port = XdpPort::open("veth0", &pool, &XdpOptions::new())?;
/// let mut burst = Burst::new(32);
/// port.rx_queue(0)?.receive(&mut burst);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct XdpPort {
    // Dropped first, so that frames go back to the network stack before the sockets close.
    _program: Program,
    _promiscuous: Option<OwnedFd>,
    queues: Vec<Queue>,
    interface: Interface,
    mode: XdpMode,
    /// The kernel reports this only once.
    gone: bool,
}

/// The port never locks a half. It only keeps it while nobody has its handle.
struct Queue {
    rx: Arc<Mutex<Rx>>,
    tx: Arc<Mutex<Tx>>,
    socket: Arc<Socket>,
}

impl XdpPort {
    /// Opens `interface`, in the calling thread's network namespace, to receive into `pool`.
    ///
    /// The pool must be [`page_aligned`](crate::PoolOptions::page_aligned), with buffers that hold
    /// 150 bytes more than the interface's MTU, and at most 3,904 with pages of 4 KiB.
    pub fn open(interface: &str, pool: &Pool, options: &XdpOptions) -> io::Result<Self> {
        Self::new(interface, pool, options).map_err(|cause| about(interface, cause))
    }

    fn new(name: &str, pool: &Pool, options: &XdpOptions) -> io::Result<Self> {
        options.check()?;
        socket::check_pool(pool)?;
        let interface = Interface::find(name)?;
        let max_frame = interface.mtu()? + FRAME_OVERHEAD;
        rx::check_room(pool, max_frame)?;
        if let Some(count) =
            interface.duplex_queues().filter(|&count| count < options.queues.into())
        {
            return Err(invalid(format!(
                "{} queues were asked for, and it has {count} that both receive and send; ask for \
                 fewer, or add some with `ethtool -L`",
                options.queues
            )));
        }

        let program = Program::attach(interface.index(), options.queues)?;
        let mut queues: Vec<Queue> = Vec::new();
        for index in 0..options.queues {
            let first = queues.first().map(|queue| &*queue.socket);
            let (socket, rings) =
                Socket::bind(interface.index(), index, pool, options, program.is_generic(), first)?;
            let socket = Arc::new(socket);
            let tx = Tx::new(rings.tx, rings.completion, max_frame, socket.clone())?;
            let rx = Rx::new(rings.fill, rings.rx, socket.clone())?;
            program.steer(index, socket.fd())?;
            queues.push(Queue { rx: Arc::new(rx.into()), tx: Arc::new(tx.into()), socket });
        }
        let mode = match (program.is_generic(), queues[0].socket.is_zero_copy()?) {
            (true, _) => XdpMode::Generic,
            (false, true) => XdpMode::ZeroCopy,
            (false, false) => XdpMode::Copy,
        };
        let _promiscuous = options.promiscuous.then(|| interface.promiscuous()).transpose()?;
        Ok(Self { _program: program, _promiscuous, queues, interface, mode, gone: false })
    }

    /// How frames reach it.
    pub fn mode(&self) -> XdpMode {
        self.mode
    }

    /// How many receive queues the interface has, if its driver says. Frames that arrive on those
    /// which the port has not taken go to the network stack.
    pub fn interface_queues(&self) -> Option<u32> {
        self.interface.queues()
    }

    fn claim<T>(
        &self,
        kind: &str,
        index: u16,
        half: fn(&Queue) -> &Arc<Mutex<T>>,
    ) -> io::Result<Box<Handle<T>>> {
        let count = self.queues.len();
        match self.queues.get(usize::from(index)).map(half) {
            Some(half) if Arc::strong_count(half) == 1 => Ok(Box::new(Handle(half.clone()))),
            Some(_) => Err(in_use(self, kind, index)),
            None => Err(no_such_queue(self, kind, index, count)),
        }
    }
}

impl Port for XdpPort {
    fn rx_queue(&mut self, index: u16) -> io::Result<Box<dyn RxQueue>> {
        Ok(self.claim("Rx", index, |queue| &queue.rx)?)
    }

    fn tx_queue(&mut self, index: u16) -> io::Result<Box<dyn TxQueue>> {
        Ok(self.claim("Tx", index, |queue| &queue.tx)?)
    }

    fn stats(&mut self) -> io::Result<Stats> {
        let mut stats = Stats::default();
        for queue in &self.queues {
            queue.socket.add_to(&mut stats).map_err(|cause| about(self.interface.name(), cause))?;
        }
        Ok(stats)
    }

    fn rx_queues(&self) -> u16 {
        self.queues.len() as u16
    }

    fn tx_queues(&self) -> u16 {
        self.queues.len() as u16
    }

    fn mac_address(&self) -> Option<[u8; 6]> {
        Some(self.interface.mac_address())
    }

    fn link(&mut self) -> Link {
        self.interface.link()
    }

    fn maintain(&mut self) -> io::Result<()> {
        self.gone |= self.queues[0].socket.is_unbound();
        if self.gone {
            let text = format!("{self}: the interface has gone; open it again once it is back");
            return Err(io::Error::new(io::ErrorKind::NotConnected, text));
        }
        Ok(())
    }
}

impl fmt::Display for XdpPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "xdp://{}", self.interface.name().escape_debug())
    }
}

impl fmt::Debug for XdpPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut port = f.debug_struct("XdpPort");
        port.field("interface", &self.interface.name()).field("mode", &self.mode);
        port.finish_non_exhaustive()
    }
}

/// The only one to its half of a queue, so its lock is never contended.
struct Handle<T>(Arc<Mutex<T>>);

impl RxQueue for Handle<Rx> {
    fn receive(&mut self, burst: &mut Burst) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).receive(burst)
    }
}

impl TxQueue for Handle<Tx> {
    fn send(&mut self, burst: &mut Burst) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).send(burst)
    }

    fn reclaim(&mut self) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).flush();
    }
}

fn about(interface: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("xdp://{}: {cause}", interface.escape_debug()))
}

/// Says what the kernel would not do, with the remedy where the reason is a general one.
fn cannot(what: impl fmt::Display) -> impl FnOnce(Errno) -> io::Error {
    move |errno| {
        let remedy = match errno {
            Errno::PERM | Errno::ACCESS => {
                "; run as root, or with CAP_NET_RAW, CAP_NET_ADMIN and CAP_BPF"
            }
            Errno::AFNOSUPPORT | Errno::NOSYS => {
                "; it takes Linux 5.11 or later, built with CONFIG_XDP_SOCKETS"
            }
            _ => "",
        };
        io::Error::new(errno.kind(), format!("cannot {what}: {errno}{remedy}"))
    }
}

/// The outcome of a call that returns -1 and sets `errno`.
fn outcome(returned: impl Into<i64>) -> Result<i64, Errno> {
    match returned.into() {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}
