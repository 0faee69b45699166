//! The workload engine behind `bdevperf`, `nvmeperf` and Millrace's benchmarks.
//!
//! This library is internal: nothing in it is covered by the compatibility promise.

#![forbid(unsafe_code)]

mod bare;
mod disks;
mod guard;
mod job;
mod measure;
mod plan;
mod program;
mod stop;
mod subject;
mod traffic;
mod verify;
mod workload;

#[doc(hidden)]
pub mod internal {
    pub use millrace_cli::internal::exit_code;

    pub use crate::bare::{Ended, Namespace};
    pub use crate::disks::{Opened, open_configured, populate, unlimited};
    pub use crate::guard::{check_unused, get_ready};
    pub use crate::job::run;
    pub use crate::measure::{Measured, Totals};
    pub use crate::plan::{Job, SetupError, plan, plan_at_full_depth};
    pub use crate::program::flags::{Flags, placement};
    pub use crate::program::{arguments, interrupted, measure, stop_on_signal, unless_stopped};
    pub use crate::stop::Stop;
    pub use crate::subject::{Channel, Subject};
    pub use crate::workload::{Length, Pattern, Workload};
}
