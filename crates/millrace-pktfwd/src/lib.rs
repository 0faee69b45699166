//! The forwarding engine of `pktfwd`, for it and for Millrace's benchmarks.
//!
//! This library is internal to Millrace. Its items are hidden and may change in any release.
//!
//! ```
//! use millrace_pktfwd::internal::{Plan, Totals};
//! use packet_core::{NullOptions, NullPort, Pool, PoolOptions, Port};
//!
//! let pool = Pool::new(1024, &PoolOptions::new())?;
//! let null = || NullPort::new(&pool, &NullOptions::new());
//! let mut ports: [&mut dyn Port; 2] = [&mut null()?, &mut null()?];
//! for mut stream in Plan::default().streams(&mut ports, &pool)? {
//!     stream.turn();
//!     assert_eq!(stream.totals(), Totals { received: 32, sent: 32, dropped: 0 });
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod frame;
mod model;
mod plan;
mod search;
mod stream;
mod tester;
mod workers;

/// Compiles the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../manual.md")]
struct Manual;

#[doc(hidden)]
pub mod internal {
    pub use crate::frame::{CRC_LEN, Mac};
    pub use crate::model::ModelPort;
    pub use crate::plan::{Mode, Plan, Topology};
    pub use crate::search::{Search, line_rate};
    pub use crate::stream::{Stream, Totals};
    pub use crate::tester::Offer;
    pub use crate::workers::{Workers, pin};
}
