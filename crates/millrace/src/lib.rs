//! Opens any disk from its spelling.

#![forbid(unsafe_code)]

mod error;
mod open;
mod spec;

pub use error::{OpenError, ParseError};
pub use open::open;
pub use spec::DiskSpec;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::open::{HostTuning, open_tuned};
    pub use crate::spec::{Kind, ListenerSpec, kind, nsid, parse_size};
}
