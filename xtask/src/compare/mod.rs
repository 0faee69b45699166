//! Millrace beside its peers, in interleaved pairs of runs.

mod bare;
mod cases;
mod chart;
mod cpu;
mod disks;
mod fio;
mod idle;
mod kernel;
mod rig;
mod stacks;
mod summary;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use self::cases::Case;
use self::rig::Rig;
use self::summary::{Outcome, Row};

/// The command line of `cargo xtask compare`.
#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// Cases to run, by name or by its beginning [default: all]
    #[arg(value_name = "CASE")]
    cases: Vec<String>,
    /// List the cases and run nothing
    #[arg(long)]
    list: bool,
    /// A built SPDK tree
    #[arg(long, value_name = "DIR")]
    spdk: Option<PathBuf>,
    /// Pairs of runs for each case
    #[arg(long, value_name = "N", default_value_t = 7, value_parser = clap::value_parser!(u32).range(1..))]
    pairs: u32,
    /// The length of a run
    #[arg(long, value_name = "SECONDS", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=100))]
    seconds: u32,
    /// The target's core and the initiator's [default: the first and the last allowed]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cores: Vec<usize>,
    /// Where the file cases make their file [default: Cargo's target directory]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The size of the RAM disks and of that file
    #[arg(long, value_name = "MIB", default_value_t = 512, value_parser = clap::value_parser!(u64).range(16..=65_536))]
    size: u64,
    /// Take the programs and the fio plug-in from this directory instead of building them
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// Also write every run's figures here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the ratios to SPDK here, as SVG
    #[arg(long, value_name = "FILE", requires = "spdk")]
    chart: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let mut cases = cases::all();
    for name in &options.cases {
        let exists = cases.iter().any(|case| case.name.starts_with(name));
        ensure!(exists, "there is no case {name:?}; --list shows them");
    }
    cases.retain(|case| {
        options.cases.is_empty() || options.cases.iter().any(|name| case.name.starts_with(name))
    });
    if options.list {
        cases.iter().for_each(|case| println!("{:<18} {}", case.name, case.about));
        return Ok(ExitCode::SUCCESS);
    }

    let (rig, mut rows) = (Rig::new(options, &cases)?, Vec::new());
    for case in &cases {
        let obstacle = rig.obstacle(&case.ours).or_else(|| rig.obstacle(&case.theirs));
        let outcome = match obstacle {
            Some(reason) => Outcome::NotRun(reason),
            None => measure(&rig, case, options.pairs)
                .unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))),
        };
        ensure!(!rig.is_interrupted(), "interrupted");
        rows.push(Row { case, outcome });
    }
    println!("{}\n\n{}", rig.describe(), summary::table(&rows));
    if let Some(path) = &options.json {
        let json = summary::json(&rig.describe(), &rows);
        fs::write(path, format!("{json:#}\n")).with_context(|| format!("cannot write {path:?}"))?;
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(&rows)).with_context(|| format!("cannot write {path:?}"))?;
    }
    let failed = rows.iter().any(|row| matches!(row.outcome, Outcome::Failed(_)));
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The sides take turns to go first, so that a drift in the machine's speed favours neither.
fn measure(rig: &Rig, case: &Case, pairs: u32) -> Result<Outcome> {
    let pair = |index: u32| {
        let (ours, theirs) = if index.is_multiple_of(2) {
            (rig.run(&case.ours, &case.work)?, rig.run(&case.theirs, &case.work)?)
        } else {
            let theirs = rig.run(&case.theirs, &case.work)?;
            (rig.run(&case.ours, &case.work)?, theirs)
        };
        eprintln!(
            "{} {}/{pairs}: {:.0} against {:.0}",
            case.name,
            index + 1,
            ours.iops,
            theirs.iops
        );
        Ok([ours, theirs])
    };
    (0..pairs).map(pair).collect::<Result<_>>().map(Outcome::Measured)
}
