//! What Millrace's programs share.
//!
//! This library is internal: nothing in it is covered by the compatibility promise.

#![forbid(unsafe_code)]

mod args;
mod exit;
mod generate;

#[doc(hidden)]
pub mod internal {
    pub use clap_complete::Shell;

    pub use crate::args::{Format, parse, wrong_usage};
    pub use crate::exit::{GRACE, exit_code, on_signal};
    pub use crate::generate::completions;
}
