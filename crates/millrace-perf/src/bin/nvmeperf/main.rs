//! `nvmeperf`: measures NVMe controllers through the driver alone.

#![forbid(unsafe_code)]

mod args;
mod controllers;

use std::process::ExitCode;

use anyhow::Result;
use millrace::reactor::{Handle, Options, Runtime};
use millrace_control::internal::logging;
use millrace_perf::internal::{
    Ended, Namespace, Stop, Workload, arguments, exit_code, get_ready, interrupted, measure,
    placement, plan_at_full_depth, stop_on_signal, unless_stopped,
};

use crate::args::Args;
use crate::controllers::Controllers;

fn main() -> ExitCode {
    logging::init(logging::Format::Text);
    exit_code(nvmeperf(&arguments()))
}

fn nvmeperf(args: &Args) -> Result<()> {
    let (placement, cores) = placement(args.cpumask.clone(), &args.disks);
    let workload = args.workload();
    let options = Options::new().pool(args.pool(&workload, cores.iter().len()));
    let stop = stop_on_signal()?;
    let runtime = Runtime::start(&placement, &options)?;
    let reactors: Vec<_> = cores.iter().zip(runtime.reactors()).collect();

    let mut controllers = Controllers::new(reactors[0].1);
    let guarded = workload.pattern.writes() && !args.flags.force;
    let outcome = controllers.connect(args, guarded, &stop).and_then(|found| match found {
        Some(namespaces) => run(args, &workload, &reactors, &namespaces, guarded, &stop),
        None => interrupted(),
    });
    outcome.and(controllers.shut_down())
}

/// If it is `guarded`, no namespace is written until every one has been probed.
fn run(
    args: &Args,
    workload: &Workload,
    reactors: &[(usize, &Handle)],
    namespaces: &[Namespace],
    guarded: bool,
    stop: &Stop,
) -> Result<()> {
    let plan = plan_at_full_depth(namespaces, reactors.len(), workload)?;
    args.flags.buffers(workload, plan.iter().flatten().count()).map_err(anyhow::Error::msg)?;
    let start = |((_, reactor), jobs): (&(usize, &Handle), _)| {
        let ready =
            move || async move { get_ready(jobs, guarded).await.map(|()| Ended::current()) };
        let stop = stop.clone();
        reactor.spawn(move || unless_stopped(stop, ready()))
    };
    let mut counters = Vec::new();
    for ready in Vec::from_iter(reactors.iter().zip(plan.clone()).map(start)) {
        let Some(ready) = ready.wait()? else { return interrupted() };
        counters.push(ready?);
    }
    let requests = || counters.iter().map(|ended| ended.get()).sum();
    measure(&args.flags, workload, reactors, plan, requests, stop)
}
