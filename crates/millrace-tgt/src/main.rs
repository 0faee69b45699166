//! `tgt`: serves disks over NVMe/TCP.

#![forbid(unsafe_code)]

mod args;
mod banner;
mod plan;
mod server;

use std::io::{self, IsTerminal, Write};
use std::process::{self, ExitCode};
use std::time::Duration;

use anyhow::Context;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::args::Args;
use crate::plan::Plan;
use crate::server::Server;

/// What is left of five seconds for the disks, once a signal has come.
const STOP_TIMEOUT: Duration = Duration::from_millis(4500);

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let logs =
        tracing_subscriber::fmt().with_env_filter(filter.from_env_lossy()).with_target(false);
    logs.with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .init();

    // A target that has lost one reactor would hang that reactor's hosts. Without the process,
    // they reconnect or fail over.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));

    let usage =
        |error| Args::command().error(ErrorKind::ValueValidation, format!("{error:#}")).exit();
    match serve(Plan::new(Args::parse()).unwrap_or_else(usage)).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(plan: Plan) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut server = Server::new(&plan)?;
    let serving = async {
        let listening = server.start(&plan).await?;
        // Nobody need be reading: the target serves all the same.
        let _ = io::stdout().write_all(banner::text(&plan, &listening).as_bytes());
        std::future::pending().await
    };
    let served: anyhow::Result<()> = tokio::select! {
        failure = serving => failure,
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
    };
    let Ok(stopped) = tokio::time::timeout(STOP_TIMEOUT, server.stop()).await else {
        // Dropping it would wait for those disks again.
        std::mem::forget(server);
        return served
            .and(None.context("a disk did not finish its I/O in time, so it may not be flushed"));
    };
    served.and(stopped)
}
