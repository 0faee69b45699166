//! What `bdevperf` and `nvmeperf` have in common as programs.

pub(crate) mod flags;
mod progress;
mod report;

use std::io;

use anyhow::{Context, Result, bail};
use futures_lite::future::or;
use millrace::reactor::Handle;
use millrace_cli::internal::{on_signal, parse, wrong_usage};

use self::flags::Flags;
use self::report::Report;
use crate::job::run;
use crate::measure::Measured;
use crate::plan::Job;
use crate::stop::Stop;
use crate::subject::Subject;
use crate::workload::Workload;

/// Prepares the process, and gives the command line or exits for wrong usage.
pub fn arguments<A: clap::Parser>() -> A {
    millrace::internal::survive_file_size_limit();
    millrace::internal::check_arguments().unwrap_or_else(|cause| wrong_usage::<A>(cause));
    parse(std::env::args_os()).0
}

/// A switch that SIGINT and SIGTERM throw.
pub fn stop_on_signal() -> Result<Stop> {
    let stop = Stop::default();
    let own = stop.clone();
    on_signal(move || own.request(), "a disk has not finished; writes may be lost")?;
    Ok(stop)
}

/// `None` if `stop` is requested first.
pub async fn unless_stopped<T>(stop: Stop, work: impl Future<Output = T>) -> Option<T> {
    let stopped = async {
        stop.requested().await;
        None
    };
    or(async { Some(work.await) }, stopped).await
}

/// The outcome of a program that was stopped while it opened its disks.
pub fn interrupted() -> Result<()> {
    tracing::info!("interrupted before the run began");
    Ok(())
}

/// Runs `plan` and prints the report. `reactors` pairs each with its core, and `requests` counts
/// those that have ended, for the progress bar.
pub fn measure<S: Subject>(
    flags: &Flags,
    workload: &Workload,
    reactors: &[(usize, &Handle)],
    plan: Vec<Vec<Job<S>>>,
    requests: impl Fn() -> u64 + Send,
    stop: &Stop,
) -> Result<()> {
    if plan.len() < reactors.len() {
        tracing::warn!("there is work for only {} of the {} cores", plan.len(), reactors.len());
    }
    let start = |(&(core, reactor), jobs): (&(usize, &Handle), _)| {
        let (workload, stop) = (*workload, stop.clone());
        (core, reactor.spawn(move || run(jobs, workload, stop)))
    };
    let running: Vec<_> = reactors.iter().zip(plan).map(start).collect();
    tracing::debug!("the jobs have been started");
    let finished: Vec<_> = progress::show(requests, flags.ramp, flags.time, || {
        running.into_iter().map(|(core, jobs)| (core, jobs.wait())).collect()
    });
    let mut jobs: Vec<(usize, Measured)> = Vec::new();
    for (core, measured) in finished {
        jobs.extend(measured??.into_iter().map(|job| (core, job)));
    }

    let errors = jobs.iter().filter_map(|(_, job)| Some((job.first_error.as_ref()?, &job.disk)));
    let first_error = errors.min();
    let interrupted = stop.is_requested() && first_error.is_none();
    let printed = Report::new(flags.workload, workload, &jobs, interrupted).print(flags.format);
    match (first_error, printed) {
        (Some(((_, what), disk)), _) => bail!("disk {disk:?}: {what}"),
        (None, Err(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        (None, printed) => printed.context("cannot write the report"),
    }
}
