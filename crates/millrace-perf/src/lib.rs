//! The workload engine behind `bdevperf` and Millrace's benchmarks.
//!
//! This library is internal: nothing in it is covered by the compatibility promise.

#![forbid(unsafe_code)]

mod job;
mod measure;
mod plan;
mod stop;
mod traffic;
mod verify;
mod workload;

#[doc(hidden)]
pub mod internal {
    pub use crate::job::run;
    pub use crate::measure::{Measured, Totals};
    pub use crate::plan::{Job, SetupError, plan};
    pub use crate::stop::Stop;
    pub use crate::workload::{Length, Pattern, Workload};
}
