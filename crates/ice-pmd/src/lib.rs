//! A poll-mode driver for Intel E810 network adapters, on VFIO.
//!
//! **No physical card has run it.** It is tested on a strict model of the device.
//!
//! This sends every frame back out of the port that it came in by:
//!
//! ```no_run
//! use ice_pmd::{Options, Port};
//! use packet_core::{Burst, Pool, PoolOptions, RxQueue, TxQueue};
//!
//! let pool = Pool::new(8192, &PoolOptions::new())?;
//! let mut port = Port::open("0000:01:00.0", &pool, &Options::new().promiscuous(true))?;
//! println!("{port}: receiving with {}", port.rx_path());
//!
//! let (mut rx, mut tx) = (port.rx_queue(0)?, port.tx_queue(0)?);
//! std::thread::spawn(move || {
//!     let mut burst = Burst::new(32);
//!     loop {
//!         rx.receive(&mut burst);
//!         tx.send(&mut burst);
//!     }
//! });
//! for _ in 0..100 {
//!     std::thread::sleep(std::time::Duration::from_millis(100));
//!     port.maintain()?;
//!     while let Some(event) = port.next_event() {
//!         println!("{port}: {event}");
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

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
