//! `pktfwd`: forwards packets between ports, and measures how fast.

#![forbid(unsafe_code)]

mod args;
mod forward;
mod live;
mod ports;
mod report;
mod rfc2544;
mod signals;
mod spec;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::{Context, Result};
use millrace_cli::internal::exit_code;
use millrace_pktfwd::internal::pin;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::args::Args;
use crate::forward::Moved;
use crate::ports::Ports;
use crate::report::Report;
use crate::signals::Stop;

fn main() -> ExitCode {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    exit_code(pktfwd(&Args::from_command_line()))
}

fn pktfwd(args: &Args) -> Result<()> {
    let stop = Stop::on_signal()?;
    // Each core is tried before any device is touched, and the main one last.
    args.forwarding_cores().into_iter().chain([args.main_core()]).flatten().try_for_each(pin)?;
    if args.no_huge {
        dma_buffer::internal::forgo_reserved_hugepages();
    }
    let mut ports = Ports::open(args)?;
    ports.wait_for_links(&stop)?;

    let (mut moved, mut throughputs) = (Moved::default(), Vec::new());
    let outcome = if args.rfc2544 {
        rfc2544::run(args, &mut ports, &stop, &mut moved, &mut throughputs)
    } else {
        forward::run(args, &mut ports, &stop, &mut moved)
    };
    if outcome.is_err() && moved.time.is_zero() {
        return outcome;
    }
    let report = Report::new(args, &mut ports, moved, throughputs, stop.is_requested());
    let printed = match report.and_then(|report| report.print(args.format)) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot write the report"),
    };
    ports.ask_models().and(outcome).and(printed)
}
