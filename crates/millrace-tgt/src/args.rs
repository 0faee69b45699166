//! The command line.

use clap::{Parser, ValueEnum};
use millrace::DiskSpec;
use millrace::internal::{ListenerSpec, parse_size};
use nvme_spec::{Nqn, ascii};
use reactor_runtime::CoreSet;

const MIN_MEMORY: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  Serve a 1 GiB RAM disk on this machine:
    tgt

  Serve a file, which is created if it is missing:
    tgt --disk 'file:disk.img?size=10G'

  Serve two drives to one host, on four cores:
    tgt --disk /dev/sdb --disk /dev/sdc --listen tcp://0.0.0.0:4420 -m '[0-3]' \\
        --allow-host nqn.2026-12.com.example:client

Logs go to standard error, filtered by RUST_LOG. SIGINT and SIGTERM drain I/O, flush and exit.";

/// Serves disks over NVMe/TCP.
#[derive(Debug, Parser)]
#[command(name = "tgt", version, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A namespace, numbered from 1: malloc:SIZE, null:SIZE, a file, a block device or
    /// tcp://HOST/NQN, with options after a ?
    #[arg(long = "disk", value_name = "DISK", default_value = "malloc:1G")]
    pub(crate) disks: Vec<DiskSpec>,

    /// Where to listen; an IPv6 address goes in brackets
    #[arg(long = "listen", value_name = "URL", default_value = "tcp://127.0.0.1:4420")]
    pub(crate) listeners: Vec<ListenerSpec>,

    /// The subsystem's name [default: nqn.2026-12.local.millrace:disk0, and off loopback a suffix
    /// that is particular to this machine]
    #[arg(long, value_parser = subsystem_name)]
    pub(crate) nqn: Option<Nqn>,

    /// The serial number that hosts see, of up to 20 characters
    #[arg(long, value_parser = label::<20>)]
    pub(crate) serial: Option<String>,

    /// The model that hosts see, of up to 40 characters [default: Millrace]
    #[arg(long, value_parser = label::<40>)]
    pub(crate) model: Option<String>,

    /// The address that discovery gives hosts [default: the listener's, or for a wildcard the one
    /// that the host reached]
    #[arg(long, value_name = "HOST")]
    pub(crate) advertise: Option<String>,

    /// Admit this host (see its /etc/nvme/hostnqn), and no host that is not listed
    #[arg(long = "allow-host", value_name = "NQN")]
    pub(crate) hosts: Vec<Nqn>,

    /// Admit whoever can reach a listener
    #[arg(long, conflicts_with = "hosts")]
    pub(crate) allow_any_host: bool,

    /// The cores to run on: 0x3 or [0,2-3] [default: the first allowed core]
    #[arg(short = 'm', long, value_name = "MASK")]
    pub(crate) cpumask: Option<CoreSet>,

    /// The budget for I/O buffers [default: 512M, or a quarter of the memory limit if that is less]
    #[arg(long, value_name = "SIZE", value_parser = budget)]
    pub(crate) memory: Option<usize>,

    /// Whether an idle core sleeps
    #[arg(long, value_enum, default_value_t = Polling::Adaptive)]
    pub(crate) poll: Polling,

    /// The most connections at once; each queue of each host is one
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(2..))]
    pub(crate) max_connections: u32,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Polling {
    /// Sleep after 200 µs without work
    Adaptive,
    /// Spin all the time
    Always,
}

fn subsystem_name(text: &str) -> anyhow::Result<Nqn> {
    let name: Nqn = text.parse()?;
    anyhow::ensure!(!name.is_discovery(), "that name is the discovery service's; choose another");
    Ok(name)
}

fn label<const LEN: usize>(text: &str) -> anyhow::Result<String> {
    let fits = ascii::fits(text, LEN) && !text.trim().is_empty();
    anyhow::ensure!(fits, "it must be from 1 to {LEN} printable ASCII characters");
    Ok(text.into())
}

fn budget(text: &str) -> anyhow::Result<usize> {
    let bytes = parse_size(text)?;
    anyhow::ensure!(bytes >= MIN_MEMORY, "the budget must be at least 1M");
    Ok(bytes.try_into()?)
}
