//! Packet buffers, their pool, and ports that move them in bursts.
//!
//! A [`Packet`] owns its buffer, and gives it back to its [`Pool`] when dropped. A [`Port`] hands
//! out queues, each for one core, which fill and empty a [`Burst`]. This forwards from one port to
//! another:
//!
//! ```
//! use packet_core::{Burst, NullOptions, NullPort, Pool, PoolOptions, Port};
//!
//! let pool = Pool::new(4096, &PoolOptions::new())?;
//! let mut from = NullPort::new(&pool, &NullOptions::new())?;
//! let mut to = NullPort::new(&pool, &NullOptions::new())?;
//! let (mut rx, mut tx) = (from.rx_queue(0)?, to.tx_queue(0)?);
//! let mut burst = Burst::new(32);
//! for _ in 0..100 {
//!     rx.receive(&mut burst);
//!     for packet in &mut burst {
//!         packet.data_mut()[..6].copy_from_slice(&[2, 0, 0, 0, 0, 1]);
//!     }
//!     tx.send(&mut burst);
//!     burst.clear(); // whatever the queue had no room for
//! }
//! assert_eq!(to.stats()?.tx_packets, 3200);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An [`XdpPort`], on any Linux interface, takes the place of a null port there, and so does the
//! E810 port of `ice-pmd`.

mod buffer;
mod burst;
mod null;
mod offload;
mod packet;
mod pool;
mod port;
mod xdp;

pub use burst::Burst;
pub use null::{NullOptions, NullPort};
pub use offload::{Checksum, Network, PacketType, Requests, Transport};
pub use packet::{NoRoom, Packet};
pub use pool::{Pool, PoolOptions};
pub use port::{Link, Port, RxQueue, Stats, TxQueue};
pub use xdp::{XdpMode, XdpOptions, XdpPort};

/// For Millrace's own drivers. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::buffer::{Buffer, DATA_OFFSET, HEADER_LEN, Metadata, status};
    pub use crate::burst::{assume_filled, forget_front, spare};
    pub use crate::offload::{packet_type_bits, packet_type_from_bits};
    pub use crate::pool::{give, memory, stride, take};
}
