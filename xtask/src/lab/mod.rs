//! The lab: scenarios that run the programs against a real Linux kernel under QEMU, and the long
//! runs that need no guest.

pub(crate) mod debian;
mod e810;
mod fuzz;
mod guest;
mod install;
pub(crate) mod kernel;
mod kit;
mod load;
mod loom;
mod platform;
mod report;
mod sanitizer;
mod scenario;
mod selection;
mod share;
mod simulation;
mod suites;
mod trials;
mod workbench;

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use self::guest::Guest;
use self::kernel::Kernel;
use self::kit::Kit;
use self::platform::Platform;
use self::report::{Outcome, Report};
use self::scenario::{Extra, Scale, Scenario};
use self::selection::Selection;
use self::share::Share;
use self::suites::Blktests;
use crate::workspace;

/// The command line of `cargo xtask lab`.
#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Scenarios and long runs [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// List them and run nothing
    #[arg(long)]
    list: bool,
    /// Use the small counts that CI uses, and leave out long runs that are not named
    #[arg(long)]
    quick: bool,
    /// Install, fetch and build what the scenarios need, and run nothing
    #[arg(long)]
    prepare: bool,
    /// How many guests may run at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..))]
    guests: u8,
    /// Take the programs from this directory instead of building them
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// Run the RDMA scenarios on Soft-iWARP, given its module built for the guest's kernel
    #[arg(long, value_name = "SIW.KO")]
    soft_iwarp: Option<PathBuf>,
    #[command(flatten)]
    platform: Platform,
    #[command(flatten)]
    blktests: Blktests,
}

impl Options {
    /// What the scenario needs and this run lacks.
    fn lack(&self, scenario: &Scenario) -> Option<String> {
        let unmet = scenario.needs.iter().find(|need| !self.platform.meets(need));
        unmet.map(ToString::to_string).or_else(|| {
            (scenario.uses(Extra::Blktests) && !self.blktests.is_given())
                .then(|| "--blktests DIR, a checkout of blktests".into())
        })
    }
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let scripts = workspace::root().join("xtask/lab");
    let scale = if options.quick { Scale::Quick } else { Scale::Full };
    let Selection { scenarios, trials } =
        Selection::new(scenario::load(&scripts)?, &options.names, scale)?;
    if options.list {
        let scenarios = scenarios.iter().map(|scenario| (&*scenario.name, &*scenario.about));
        for (name, about) in scenarios.chain(trials.iter().map(|trial| (trial.name, trial.about))) {
            println!("{name:<18} {about}");
        }
        return Ok(ExitCode::SUCCESS);
    }
    options.platform.check()?;
    options.blktests.check()?;
    let report = Report::default();
    let scenarios = set_aside(scenarios, options, &report)?;
    if !scenarios.is_empty() {
        run_guests(scenarios, &scripts, scale, options, &report)?;
    }
    if options.prepare {
        return Ok(ExitCode::SUCCESS);
    }
    trials.iter().for_each(|trial| trial.run(scale, &report));
    println!("{report}");
    Ok(if report.all_passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Gives the scenarios that can run, and reports the others. To have named one of those is an error.
fn set_aside(
    scenarios: Vec<Scenario>,
    options: &Options,
    report: &Report,
) -> Result<Vec<Scenario>> {
    let mut possible = Vec::new();
    for scenario in scenarios {
        let Some(lack) = options.lack(&scenario) else {
            possible.push(scenario);
            continue;
        };
        ensure!(options.names.is_empty(), "{} cannot run: it needs {lack}", scenario.name);
        report.record_not_run(&scenario.name, &lack);
    }
    Ok(possible)
}

fn run_guests(
    mut scenarios: Vec<Scenario>,
    scripts: &Path,
    scale: Scale,
    options: &Options,
    report: &Report,
) -> Result<()> {
    ensure!(
        fs::metadata("/proc/self")?.uid() == 0,
        "the lab installs packages and makes a network namespace; run it as root"
    );

    let kit = Kit::gather(&scenarios, options)?;
    if options.prepare {
        return Ok(());
    }

    scenarios.sort_by(|a, b| a.machine.cmp(&b.machine));
    // Most scenarios want the plain machine, and one boot for them all would leave a guest idle.
    let most = scenarios.len().div_ceil(options.guests.into());
    let machines = scenarios.chunk_by(|a, b| a.machine == b.machine);
    let mut boots = Vec::from_iter(machines.flat_map(|alike| alike.chunks(most)));
    boots.sort_by_key(|boot| Reverse(boot.len()));
    let (guests, boots) = (boots.len().min(options.guests.into()), Mutex::new(boots.into_iter()));
    let work = |number: usize| -> Result<Share> {
        let share = kit.share(number, scripts, &options.blktests)?;
        let next = || boots.lock().expect("taking a boot does not panic").next();
        while let Some(boot) = next() {
            run_scenarios(boot, scale, options.platform, kit.kernel(), &share, report)?;
        }
        Ok(share)
    };
    let shares = thread::scope(|scope| {
        let workers = Vec::from_iter((0..guests).map(|number| scope.spawn(move || work(number))));
        let outcomes = workers.into_iter().map(|worker| worker.join().expect("it does not panic"));
        outcomes.collect::<Result<Vec<_>>>()
    })?;
    for share in shares {
        match report.all_passed() {
            true => share.remove()?,
            false => println!("logs are in {}", share.dir().display()),
        }
    }
    Ok(())
}

/// The scenarios want the same machine, and share a boot. A failure ends its guest, which may be left
/// with a stuck device, so that one fault never fails the scenarios after it.
fn run_scenarios(
    mut pending: &[Scenario],
    scale: Scale,
    platform: Platform,
    kernel: &Kernel,
    share: &Share,
    report: &Report,
) -> Result<()> {
    while let Some(first) = pending.first() {
        share.write_plan(pending, scale)?;
        share.load_scratch(pending)?;
        let Some(guest) = Guest::boot(platform, kernel, share, &first.machine)? else {
            for scenario in pending {
                report.record(&scenario.name, Outcome::NoBoot, Duration::ZERO, share);
            }
            break;
        };
        while let Some(scenario) = pending.split_off_first() {
            let start = Instant::now();
            let outcome = guest.next_outcome(scenario.deadline(scale));
            report.record(&scenario.name, outcome, start.elapsed(), share);
            if outcome != Outcome::Passed {
                break;
            }
        }
    }
    Ok(())
}
