//! `bdevperf`: measures disks through the block layer.

#![forbid(unsafe_code)]

mod args;
mod configured;
mod progress;
mod report;
mod signals;

use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use clap::Parser;
use futures_lite::future::or;
use millrace::bdev::RateLimits;
use millrace::internal::{HostTuning, Kind, kind, open_tuned, probe};
use millrace::reactor::{self, Handle, Options, Runtime};
use millrace::{Disk, DiskSpec};
use millrace_control::internal::logging;
use millrace_perf::internal::{Measured, Pattern, Stop, Workload, plan, run};

use crate::args::Args;
use crate::configured::Configured;
use crate::report::Report;

fn main() -> ExitCode {
    logging::init(logging::Format::Text);
    match bdevperf(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn bdevperf(args: &Args) -> Result<()> {
    let (workload, (placement, cores)) = (args.workload(), args.cores());
    let options = Options::new().pool(args.pool(&workload));
    if args.connections.is_some() && !args.disks.iter().any(|spec| kind(spec) == Kind::Remote) {
        tracing::warn!("--connections is ignored: no --disk is remote");
    }
    let stop = Stop::default();
    signals::watch(stop.clone()).context("cannot handle signals")?;
    let runtime = Arc::new(Runtime::start(&placement, &options)?);
    let reactors: Vec<_> =
        cores.iter().map(|&(index, core)| (core, &runtime.reactors()[index])).collect();
    let Some(file) = &args.config else {
        return open_and_measure(args, &workload, &reactors, Vec::new(), &stop);
    };

    let configured = Configured::new(runtime.clone())?;
    let outcome = configured.open(file, &stop).and_then(|disks| match disks {
        Some(disks) => open_and_measure(args, &workload, &reactors, disks, &stop),
        None => interrupted(),
    });
    outcome.and(configured.close())
}

fn interrupted() -> Result<()> {
    tracing::info!("interrupted before the run began");
    Ok(())
}

/// An open disk.
struct Opened {
    disk: Disk,
    in_ram: bool,
}

/// Measures the disks of `--disk` together with `configured`.
fn open_and_measure(
    args: &Args,
    workload: &Workload,
    reactors: &[(usize, &Handle)],
    configured: Vec<Opened>,
    stop: &Stop,
) -> Result<()> {
    args.buffers(workload, configured.len() + args.disks.len()).map_err(anyhow::Error::msg)?;
    let (main, borrowed) = (reactors[0].1, configured.len());
    let (specs, tuning, signalled) = (args.disks.clone(), args.tuning(), stop.clone());
    let (pattern, force) = (workload.pattern, args.force);
    let opened = main.spawn(move || async move {
        let signal = async {
            signalled.requested().await;
            None
        };
        or(async { Some(open_all(configured, &specs, tuning, pattern, force).await) }, signal).await
    });
    let Some(mut disks) = opened.wait()?.transpose()? else { return interrupted() };
    let outcome = measure(args, workload, reactors, &disks, stop);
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
    // The limits are for the run, which would otherwise begin late and in debt.
    let limits = disk.rate_limits();
    disk.set_rate_limits(RateLimits::default());
    if pattern.writes() && !force {
        check_unused(disk).await?;
    }
    if *in_ram && pattern.has_data() {
        populate(disk).await?;
    }
    disk.set_rate_limits(limits);
    Ok(())
}

async fn check_unused(disk: &Disk) -> Result<()> {
    let name = disk.name();
    match probe(&disk.channel()?).await {
        Ok(None) => Ok(()),
        Ok(Some(found)) => bail!(
            "disk {name:?} holds {found}, and this workload would destroy it; \
             add --force to do that, or choose -w randread"
        ),
        Err(error) => bail!(
            "cannot read disk {name:?} to see what it holds: {error}; add --force to write anyway"
        ),
    }
}

/// A RAM disk takes its memory as it is written. Without this, a run would measure page faults, and
/// reads of the one page of zeroes that the kernel shares.
async fn populate(disk: &Disk) -> Result<()> {
    const STEP: u64 = 1 << 20;
    let (channel, info) = (disk.channel()?, disk.info());
    if info.read_only {
        return Ok(());
    }
    let mut buf = reactor::pool().alloc(STEP as usize).await?;
    buf.fill(0);
    for offset in (0..info.size()).step_by(STEP as usize) {
        buf.set_len(STEP.min(info.size() - offset) as usize);
        let result;
        (result, buf) = channel.write(offset / u64::from(info.block_size), buf).await;
        result.with_context(|| format!("cannot fill disk {:?}", disk.name()))?;
    }
    Ok(())
}

async fn close_all(disks: Vec<Disk>) {
    let closing = |disk: Disk| reactor::spawn(async move { disk.remove().await });
    for task in Vec::from_iter(disks.into_iter().map(closing)) {
        task.await;
    }
}

/// Runs the workload and prints the report. `reactors` pairs each with its core.
fn measure(
    args: &Args,
    workload: &Workload,
    reactors: &[(usize, &Handle)],
    disks: &[Disk],
    stop: &Stop,
) -> Result<()> {
    let plan = plan(disks, reactors.len(), workload)?;
    if plan.len() < reactors.len() {
        tracing::warn!("there is work for only {} of the {} cores", plan.len(), reactors.len());
    }
    let start = |(&(core, reactor), jobs): (&(usize, &Handle), _)| {
        let (workload, stop) = (*workload, stop.clone());
        (core, reactor.spawn(move || run(jobs, workload, stop)))
    };
    let running: Vec<_> = reactors.iter().zip(plan).map(start).collect();
    tracing::debug!("the jobs have been started");
    let finished: Vec<_> = progress::show(disks, args.ramp, args.time, || {
        running.into_iter().map(|(core, jobs)| (core, jobs.wait())).collect()
    });
    let mut jobs: Vec<(usize, Measured)> = Vec::new();
    for (core, measured) in finished {
        jobs.extend(measured??.into_iter().map(|job| (core, job)));
    }

    let errors = jobs.iter().filter_map(|(_, job)| Some((job.first_error.as_ref()?, &job.disk)));
    let first_error = errors.min();
    let interrupted = stop.is_requested() && first_error.is_none();
    let printed = Report::new(args.workload, workload, &jobs, interrupted).print(args.format);
    match (first_error, printed) {
        (Some(((_, what), disk)), _) => bail!("disk {disk:?}: {what}"),
        (None, Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        (None, printed) => printed.context("cannot write the report"),
    }
}
