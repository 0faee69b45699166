//! Long runs that need no guest.

use std::time::Instant;

use anyhow::Result;

use super::report::Report;
use super::scenario::Scale;

pub(super) struct Trial {
    pub(super) name: &'static str,
    pub(super) about: &'static str,
    /// Shows its progress and findings as it goes.
    run: fn(Scale) -> Result<()>,
}

pub(super) const TRIALS: &[Trial] = &[
    Trial {
        name: "simulation",
        about: "100,000 seeds of faults and changes lose no data, command or buffer",
        run: super::simulation::run,
    },
    Trial {
        name: "planted-bugs",
        about: "The simulation catches each of ten bugs that are planted in a copy of the tree",
        run: super::simulation::plant_bugs,
    },
    Trial {
        name: "loom",
        about: "Cross-core code is right in every order, and its models catch weakened code",
        run: super::loom::run,
    },
    Trial {
        name: "sanitizer",
        about: "The tests of the crates that have `unsafe` pass under AddressSanitizer",
        run: super::sanitizer::run,
    },
    Trial {
        name: "limits",
        about: "Each limit holds at its value and one past it, under caps on memory and time",
        run: super::load::limits,
    },
    Trial {
        name: "soak",
        about: "30 minutes of kills, resets and live changes lose no write and leak nothing",
        run: super::load::soak,
    },
    Trial {
        name: "install",
        about: "The programs and crates move data when taken by Git URL and as packaged files",
        run: super::install::run,
    },
    Trial { name: "fuzz", about: "Each parser is fuzzed for ten minutes", run: super::fuzz::run },
];

impl Trial {
    pub(super) fn run(&self, scale: Scale, report: &Report) {
        let start = Instant::now();
        let result = (self.run)(scale);
        report.record_trial(self.name, &result, start.elapsed());
    }
}
