//! `bdevperf`: measures disks through the block layer.

#![forbid(unsafe_code)]

mod args;
mod beneath;
mod configured;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use millrace::bdev::Op;
use millrace::internal::{HostTuning, Kind, kind, open_tuned};
use millrace::reactor::{self, Handle, Options, Runtime};
use millrace::{Disk, DiskSpec};
use millrace_control::internal::logging;
use millrace_perf::internal::{
    Opened, Pattern, Stop, Workload, arguments, check_unused, exit_code, interrupted, measure,
    plan, populate, stop_on_signal, unless_stopped, unlimited,
};

use crate::args::Args;
use crate::configured::Configured;

fn main() -> ExitCode {
    logging::init(logging::Format::Text);
    exit_code(bdevperf(&arguments()))
}

fn bdevperf(args: &Args) -> Result<()> {
    let (workload, (placement, cores)) = (args.workload(), args.cores());
    let options = Options::new().pool(args.pool(&workload, cores.len()));
    if args.flags.connections.is_some() && !args.disks.iter().any(|spec| kind(spec) == Kind::Remote)
    {
        tracing::warn!("--connections is ignored: no --disk is remote");
    }
    let stop = stop_on_signal()?;
    let runtime = Arc::new(Runtime::start(&placement, &options)?);
    let reactors: Vec<_> =
        cores.iter().map(|&(index, core)| (core, &runtime.reactors()[index])).collect();
    let Some(file) = &args.config else {
        return open_and_measure(args, &workload, &reactors, Vec::new(), &stop);
    };

    let configured = Configured::new(runtime.clone())?;
    let outcome = configured.open(file, reactors[0].1, &stop).and_then(|disks| match disks {
        Some(disks) => open_and_measure(args, &workload, &reactors, disks, &stop),
        None => interrupted(),
    });
    outcome.and(configured.close())
}

/// Measures the disks of `--disk` together with `configured`.
fn open_and_measure(
    args: &Args,
    workload: &Workload,
    reactors: &[(usize, &Handle)],
    configured: Vec<Opened>,
    stop: &Stop,
) -> Result<()> {
    args.flags
        .buffers(workload, configured.len() + args.disks.len())
        .map_err(anyhow::Error::msg)?;
    let (main, borrowed) = (reactors[0].1, configured.len());
    let (specs, tuning, signalled) = (args.disks.clone(), args.tuning(), stop.clone());
    let (pattern, force) = (workload.pattern, args.flags.force);
    let opened = main.spawn(move || {
        unless_stopped(signalled, async move {
            open_all(configured, &specs, tuning, pattern, force).await
        })
    });
    let Some(mut disks) = opened.wait()?.transpose()? else { return interrupted() };
    let outcome = plan(&disks, reactors.len(), workload)
        .map_err(Into::into)
        .and_then(|plan| measure(&args.flags, workload, reactors, plan, || requests(&disks), stop));
    let own = disks.split_off(borrowed);
    main.spawn(|| close_all(own)).wait()?;
    outcome
}

/// The configured disks and then those of `specs`, ready for the run. A disk that holds something
/// is refused before any lasting disk is written.
async fn open_all(
    configured: Vec<Opened>,
    specs: &[DiskSpec],
    tuning: HostTuning,
    pattern: Pattern,
    force: bool,
) -> Result<Vec<Disk>> {
    let mut disks = Vec::new();
    let opened = async {
        for opened in &configured {
            prepare(opened, pattern, force).await?;
        }
        for spec in specs {
            let disk = open_tuned(spec, tuning).await?;
            disks.push(disk.clone());
            prepare(&Opened { disk, in_ram: kind(spec) == Kind::Ram }, pattern, force).await?;
        }
        Ok(())
    };
    match opened.await {
        Ok(()) => Ok(configured.into_iter().map(|opened| opened.disk).chain(disks).collect()),
        Err(error) => {
            close_all(disks).await;
            Err(error)
        }
    }
}

async fn prepare(Opened { disk, in_ram }: &Opened, pattern: Pattern, force: bool) -> Result<()> {
    let steps = async {
        if pattern.writes() && !force {
            check_unused(disk, &disk.channel()?).await?;
        }
        if *in_ram && pattern.has_data() {
            populate(disk).await?;
        }
        Ok(())
    };
    unlimited(disk, steps).await
}

async fn close_all(disks: Vec<Disk>) {
    let closing = |disk: Disk| reactor::spawn(async move { disk.remove().await });
    for task in Vec::from_iter(disks.into_iter().map(closing)) {
        task.await;
    }
}

fn requests(disks: &[Disk]) -> u64 {
    let ops = [Op::Read, Op::Write, Op::Unmap, Op::Flush];
    disks.iter().map(Disk::stats).flat_map(|stats| ops.map(|op| stats.of(op).requests)).sum()
}
