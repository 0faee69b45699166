//! `tgt`: serves disks over NVMe/TCP and NVMe/RDMA.

#![forbid(unsafe_code)]

mod access;
mod adq;
mod args;
mod banner;
mod check;
mod copy;
mod output;
mod pci;
mod plan;
mod rpc;
mod server;
mod signals;
mod status;
mod subsystem;
mod top;
mod words;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory};
use millrace_cli::internal::{Format, completions, parse, wrong_usage};
use millrace_control::internal::logging::{self, printable};

use crate::args::{Args, Command, Socket};
use crate::plan::Plan;

fn main() -> ExitCode {
    // tokio panics if it needs a thread for a blocking call, has none, and cannot start one. So a
    // target starts one at once, and it stays.
    let mut builder = tokio::runtime::Builder::new_current_thread();
    match builder.enable_all().thread_keep_alive(Duration::MAX).build() {
        Ok(runtime) => runtime.block_on(run()),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: cannot start: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> ExitCode {
    millrace::internal::survive_file_size_limit();
    millrace::internal::check_arguments().unwrap_or_else(|cause| wrong_usage::<Args>(cause));
    let (mut args, matches) = parse::<Args>(std::env::args_os());
    refuse_stray_flags(&matches);
    let log_format = args.process.log_format;
    logging::init(match log_format {
        Format::Text => logging::Format::Text,
        Format::Json => logging::Format::Json,
    });

    let socket = |own: Socket| own.rpc_socket.or(args.rpc_socket.clone());
    let outcome = match args.command.take() {
        None => {
            let usage = |error| wrong_usage::<Args>(format!("{error:#}"));
            server::serve(Plan::new(args).unwrap_or_else(usage)).await
        }
        Some(Command::Rpc { method, params, socket: own }) => {
            rpc::run(socket(own).as_deref(), &method, params.unwrap_or_default()).await
        }
        Some(Command::Status { format, socket: own }) => {
            status::run(socket(own).as_deref(), format).await
        }
        Some(Command::Top(own)) => top::run(socket(own).as_deref()).await,
        Some(Command::Check { file }) => check::run(&file).await,
        Some(Command::Copy(command)) => copy::run(*command).await,
        Some(Command::Pci(command)) => pci::run(command),
        Some(Command::Adq(command)) => adq::run(&command),
        Some(Command::Doctor(doctor)) => pci::doctor(&doctor),
        Some(Command::Completions { shell }) => output::print(&completions::<Args>(shell)),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    match log_format {
        Format::Text => {
            let lines = Vec::from_iter(format!("{error:#}").lines().map(printable));
            let _ = writeln!(io::stderr(), "error: {}", lines.join("\n"));
        }
        Format::Json => tracing::error!("{error:#}"),
    }
    ExitCode::FAILURE
}

/// Flags before a subcommand would be ignored, except for the socket of one that calls a target.
fn refuse_stray_flags(matches: &ArgMatches) {
    let Some(subcommand) = matches.subcommand_name() else { return };
    let calls_a_target = matches!(subcommand, "rpc" | "status" | "top");
    for arg in Args::command().get_arguments() {
        let id = arg.get_id().as_str();
        let applies = id == "rpc_socket" && calls_a_target;
        if !applies && matches.value_source(id) == Some(ValueSource::CommandLine) {
            let flag = arg.get_long().unwrap_or_default();
            wrong_usage::<Args>(format!(
                "--{flag} starts a target, and cannot be used with {subcommand}"
            ));
        }
    }
}
