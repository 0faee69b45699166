//! Development tasks, run as `cargo xtask TASK`.

#![forbid(unsafe_code)]

mod api;
mod avx512;
mod compare;
mod dist;
mod fio;
mod instructions;
mod lab;
mod package;
mod process;
mod report;
mod spdk_client;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks for Millrace.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compare the crates' public items with docs/api, or with MILLRACE_BLESS=1 rewrite it
    Api,
    /// Test the E810 driver's AVX-512 path, under Bochs if need be (which needs root and Debian 12)
    Avx512(avx512::Options),
    /// Measure Millrace beside SPDK, fio, bare sockets and the kernel
    Compare(compare::Options),
    /// Build the tarball and the Debian package in target/dist, and print their paths
    Dist(dist::Options),
    /// Build the fio plug-in for this machine's fio, and print its path
    FioPlugin(fio::Options),
    /// Count the instructions that an operation takes, against its budget (needs Valgrind)
    Instructions(instructions::Options),
    /// Test the programs against Linux in an emulated guest (needs root and Debian 12)
    Lab(lab::Options),
    /// Pack each library and program as a .crate file, and build it from that
    Package(package::Options),
    /// Run the published workloads, and draw the results on one HTML page
    Report(report::Options),
    /// Build, change, save and reload a target with SPDK's own client (needs Python 3)
    SpdkClient(spdk_client::Options),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Api => api::run(),
        Task::Avx512(options) => avx512::run(&options),
        Task::Compare(options) => compare::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::FioPlugin(options) => fio::run(&options),
        Task::Instructions(options) => instructions::run(&options),
        Task::Lab(options) => lab::run(&options),
        Task::Package(options) => package::run(&options),
        Task::Report(options) => report::run(&options),
        Task::SpdkClient(options) => spdk_client::run(&options),
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
