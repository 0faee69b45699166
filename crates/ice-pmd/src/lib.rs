//! A poll-mode driver for Intel E810 network adapters, on VFIO.
//!
//! **No physical card has run it.** It is tested on a strict model of the device.
//!
//! A [`Port`] is opened at its PCI address, once `tgt pci bind` has given that to `vfio-pci`:
//!
//! ```no_run
//! use ice_pmd::{Options, Port};
//! use packet_core::{Pool, PoolOptions};
//!
//! let pool = Pool::new(4096, &PoolOptions::new())?;
//! let port = Port::open("0000:01:00.0", &pool, &Options::new().promiscuous(true))?;
//! println!("{port}: receiving with {}", port.rx_path());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Its queues are those of `packet-core`. This sends frames back out of the port that they came in
//! by:
//!
//! ```
//! use packet_core::{Burst, RxQueue, TxQueue};
//!
//! # let directory = tempfile::tempdir()?;
//! # std::fs::write(directory.path().join("ice.pkg"), ice_model::package())?;
//! # let model = ice_model::Model::builder().link_delay(0).build();
//! # let pool = packet_core::Pool::new(4096, &packet_core::PoolOptions::new())?;
//! # let options = ice_pmd::Options::new().package(directory.path());
//! # let mut port = ice_pmd::internal::open_function(model.function(), &pool, &options)?;
//! # let frame = [&model.mac()[..], &[2; 6], &[0x88, 0xB5], &[7; 46]].concat();
//! # model.inject(&frame);
//! # model.step();
//! let (mut rx, mut tx) = (port.rx_queue(0)?, port.tx_queue(0)?);
//! let mut burst = Burst::new(32);
//! for _ in 0..1000 {
//!     rx.receive(&mut burst);
//!     tx.send(&mut burst); // what finds no room stays for the next turn
//! }
//!
//! port.maintain()?;
//! while let Some(event) = port.next_event() {
//!     println!("{port}: {event}");
//! }
//! # model.step();
//! # assert_eq!(model.collect(), [frame]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A real program sends its queues to the cores that forward, and calls [`Port::maintain`] from
//! another thread about ten times a second. `examples/forward.rs` does that.

#[cfg(target_endian = "big")]
compile_error!("ice-pmd lays out the device's structures for a little-endian processor");

mod admin;
mod clock;
mod descriptor;
mod device;
mod error;
mod event;
mod info;
mod options;
mod package;
mod path;
mod port;
mod registers;
mod ring;
mod rx;
mod setup;
mod simd;
mod tx;

pub use error::{Error, ErrorKind};
pub use event::{Direction, Event};
pub use info::PortInfo;
pub use options::Options;
pub use path::{Path, PathChoice};
pub use port::Port;
pub use ring::QueueStats;
pub use rx::RxQueue;
pub use tx::{Refusal, TxQueue};

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::clock::Clock;
    pub use crate::package::package_downloads;
    pub use crate::path::Offloads;
    pub use crate::port::{open_function, open_with_clock};
    pub use crate::ring::{MappedPool, Ring, RingError, RingSetup, Side, Thresholds};
    pub use crate::rx::RxRing;
    pub use crate::tx::TxRing;
}
