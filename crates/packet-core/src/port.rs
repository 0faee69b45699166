//! Ports and their queues.

use std::fmt::{self, Display};
use std::io;

use crate::burst::Burst;

/// A network interface. It stays with whoever controls it, while its queues go to the cores.
///
/// Anyone may implement this trait and those of the queues, which grow only by default methods. A
/// queue needs no `unsafe`: it takes packets from a [`Pool`](crate::Pool), and drops them once they
/// have left.
pub trait Port: Display + Send {
    /// The receive queue with this index.
    ///
    /// It fails with `InvalidInput` if there is none, and `ResourceBusy` if it is in use.
    fn rx_queue(&mut self, index: u16) -> io::Result<Box<dyn RxQueue>>;

    /// The transmit queue with this index. It fails as [`rx_queue`](Self::rx_queue) does.
    fn tx_queue(&mut self, index: u16) -> io::Result<Box<dyn TxQueue>>;

    /// What all its queues have done so far.
    fn stats(&mut self) -> io::Result<Stats>;

    /// How many receive queues it has.
    fn rx_queues(&self) -> u16 {
        1
    }

    /// How many transmit queues it has.
    fn tx_queues(&self) -> u16 {
        1
    }

    /// Its own Ethernet address.
    fn mac_address(&self) -> Option<[u8; 6]> {
        None
    }

    /// The NUMA node that is nearest to it.
    fn numa_node(&self) -> Option<u32> {
        None
    }

    /// The state of its link.
    fn link(&mut self) -> Link {
        Link::Unknown
    }

    /// Handles the device's events, and recovers from its faults. It may block, so call it away
    /// from the forwarding cores, about ten times a second.
    fn maintain(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One core's source of packets.
pub trait RxQueue: Send {
    /// Adds packets that have arrived to the end of `burst`, as far as it has room, and returns
    /// how many. It never waits.
    fn receive(&mut self, burst: &mut Burst) -> usize;
}

/// One core's way out for packets.
pub trait TxQueue: Send {
    /// Takes packets from the front of `burst`, and returns how many of them it will send. It never
    /// waits: those for which it has no room stay in the burst.
    ///
    /// A packet that it could never send is freed, and counted in [`Stats::tx_refused`].
    fn send(&mut self, burst: &mut Burst) -> usize;

    /// Frees the buffers of packets that have left. Sending does so too, so this is only for a
    /// queue that has fallen idle.
    ///
    /// A device that reports in batches keeps the last, incomplete one until more is sent or the
    /// port stops. On an E810 that is fewer buffers than its `tx_report_threshold`.
    fn reclaim(&mut self) {}
}

/// The state of a port's link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// The port cannot tell.
    Unknown,
    /// No frame passes.
    Down,
    /// Frames pass. A port makes this with [`Link::up`].
    #[non_exhaustive]
    Up {
        /// The speed, in megabits a second.
        mbps: Option<u32>,
    },
}

impl Link {
    /// A link that is up, at so many megabits a second if that is known.
    pub const fn up(mbps: Option<u32>) -> Self {
        Self::Up { mbps }
    }
}

impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Unknown => f.write_str("unknown"),
            Self::Down => f.write_str("down"),
            Self::Up { mbps: None } => f.write_str("up"),
            Self::Up { mbps: Some(mbps @ ..1000) } => write!(f, "up at {mbps} Mb/s"),
            Self::Up { mbps: Some(mbps) } => write!(f, "up at {} Gb/s", f64::from(mbps) / 1000.0),
        }
    }
}

/// A port's counters. Bytes do not include the frame check sequence.
///
/// A port starts from [`Stats::default`], and sets those that it keeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Packets received.
    pub rx_packets: u64,
    /// Bytes received.
    pub rx_bytes: u64,
    /// Frames lost because a receive queue was full.
    pub rx_missed: u64,
    /// Frames dropped as damaged.
    pub rx_errors: u64,
    /// Times that a receive queue wanted buffers and the pool had too few.
    pub rx_no_buffer: u64,
    /// Packets sent.
    pub tx_packets: u64,
    /// Bytes sent.
    pub tx_bytes: u64,
    /// Packets that the port could never send, such as those that are too long.
    pub tx_refused: u64,
    /// Packets that the device failed to send.
    pub tx_errors: u64,
}

pub(crate) fn invalid(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, text)
}

pub(crate) fn no_such_queue(port: &dyn Port, kind: &str, index: u16, count: usize) -> io::Error {
    invalid(format!("{port}: there is no {kind} queue {index}; it was opened with {count}"))
}

pub(crate) fn in_use(port: &dyn Port, kind: &str, index: u16) -> io::Error {
    let text = format!("{port}: {kind} queue {index} is in use; drop its handle first");
    io::Error::new(io::ErrorKind::ResourceBusy, text)
}
