//! What happens to a port without its user's asking.

use std::fmt;

use packet_core::Link;

/// The side of a port that a queue is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// Receiving.
    Rx,
    /// Sending.
    Tx,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rx => "Rx",
            Self::Tx => "Tx",
        })
    }
}

/// From [`Port::next_event`](crate::Port::next_event). Each is also logged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The link has changed to this state.
    Link(Link),
    /// The device refused a descriptor or a doorbell. A [`Reset`](Self::Reset) follows.
    #[non_exhaustive]
    MaliciousDriver {
        /// Which side the queue is on.
        direction: Direction,
        /// Unknown if the adapter's one record is taken by another function.
        queue: Option<u16>,
        /// The datasheet's `MAL_TYPE`, if known.
        code: Option<u8>,
    },
    /// The queues move nothing until [`Recovered`](Self::Recovered). Packets in the rings are lost.
    #[non_exhaustive]
    Reset {
        /// Why, for people to read.
        cause: String,
    },
    /// The port is as it was before the reset, and its queues' handles work again.
    Recovered,
    /// The device has vanished.
    Removed,
    /// The kernel asked for the device, and has been given it.
    Released,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Link(link) => write!(f, "the link is {link}"),
            Self::MaliciousDriver { direction, queue: Some(queue), code: Some(code) } => {
                write!(f, "malicious-driver event {code} on {direction} queue {queue}")
            }
            Self::MaliciousDriver { direction, .. } => {
                write!(f, "malicious-driver event on one of the {direction} queues")
            }
            Self::Reset { cause } => write!(f, "starting afresh, because {cause}"),
            Self::Recovered => f.write_str("recovered from the reset"),
            Self::Removed => f.write_str("the device has vanished"),
            Self::Released => f.write_str("the kernel asked for the device, and has it back"),
        }
    }
}
