//! The command line.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{ArgGroup, Parser, Subcommand, ValueEnum};
use millrace::DiskSpec;
use millrace::internal::{ListenerSpec, parse_size};
use millrace_cli::internal::{Format, Shell};
use millrace_control::internal::parse_json;
use nvme_spec::fabrics::CNTLID_MAX;
use nvme_spec::{Nqn, ascii};
use reactor_runtime::CoreSet;
use serde_json::Value;

use crate::access::AllowedHost;
use crate::{adq, copy, pci};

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

  Check a configuration of SPDK's or nvmetcli's, then serve it:
    tgt check tgt.json && tgt -c tgt.json

  Start with nothing, and keep every change across restarts:
    tgt --empty --state-dir /var/lib/millrace
    tgt rpc bdev_aio_create '{\"name\": \"Aio0\", \"filename\": \"/srv/disk.img\"}'

  Take an NVMe drive from the kernel, and see what else it needs:
    sudo tgt pci bind 0000:01:00.0 --user \"$USER\" && tgt doctor

  Watch it:
    tgt top

Logs go to standard error, filtered by RUST_LOG. SIGINT and SIGTERM drain I/O, flush and exit.";

/// Serves disks over NVMe/TCP and NVMe/RDMA
#[derive(Debug, Parser)]
#[command(name = "tgt", version, after_help = EXAMPLES)]
#[command(override_usage = "tgt [OPTIONS]\n       tgt <COMMAND>")]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Option<Command>,

    /// The JSON-RPC socket [default: /var/tmp/spdk.sock, or a private path if that is taken]
    #[arg(short, long, value_name = "PATH")]
    pub(crate) rpc_socket: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) process: Process,

    #[command(flatten)]
    pub(crate) subsystem: Subsystem,

    #[command(flatten)]
    pub(crate) spdk: Spdk,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Call a JSON-RPC method of a running target, and print its result
    Rpc {
        /// The method; rpc_get_methods lists them
        method: String,
        /// Its parameters, as an object
        #[arg(value_name = "JSON", value_parser = parameters)]
        params: Option<Value>,
        #[command(flatten)]
        socket: Socket,
    },
    /// Print what a running target serves, and what is wrong with it
    Status {
        /// How to print it
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
        #[command(flatten)]
        socket: Socket,
    },
    /// Watch a running target's reactors, disks and hosts
    Top(Socket),
    /// Find the mistakes in a configuration file, without opening a disk or a socket
    Check {
        /// SPDK's or nvmetcli's JSON
        file: PathBuf,
    },
    /// Copy one disk to another, without its zeroes, and verify the copy
    Copy(Box<copy::Command>),
    /// Move NVMe drives and E810 ports between the kernel's drivers and Millrace's
    #[command(subcommand)]
    Pci(pci::Command),
    /// Name what keeps this user from driving PCI devices on this machine, and each remedy
    Doctor(pci::Doctor),
    /// Give NVMe/TCP its own queues on an E810 that the kernel drives
    #[command(subcommand)]
    Adq(adq::Command),
    /// Print the script with which a shell completes tgt's flags
    Completions {
        /// The shell that will read it
        shell: Shell,
    },
}

#[derive(Debug, clap::Args)]
pub(crate) struct Socket {
    /// The target's JSON-RPC socket [default: where tgt puts it]
    #[arg(short, long, value_name = "PATH")]
    pub(crate) rpc_socket: Option<PathBuf>,
}

/// The flags that describe one subsystem. A file or a script describes its own, and a host list
/// that did not apply to those would be a trap, so the two are never mixed.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "One subsystem, without -c or --empty")]
pub(crate) struct Subsystem {
    /// A namespace, numbered from 1: malloc:SIZE, null:SIZE, a file, a block device, pcie://ADDRESS,
    /// tcp://HOST/NQN, rdma://HOST/NQN or rbd://POOL/IMAGE, with options after a ? [default: malloc:1G]
    #[arg(long = "disk", value_name = "DISK")]
    pub(crate) disks: Vec<DiskSpec>,

    /// Where to listen: tcp://HOST:PORT or rdma://HOST:PORT, with IPv6 in brackets
    /// [default: tcp://127.0.0.1:4420]
    #[arg(long = "listen", value_name = "URL")]
    pub(crate) listeners: Vec<ListenerSpec>,

    /// Give each RDMA connection its own receive queue, and not a share in its core's
    #[arg(long)]
    pub(crate) no_srq: bool,

    /// Give each of the adapter's queues to one core, poll it, and send at socket priority 1; see
    /// tgt adq plan
    #[arg(long)]
    pub(crate) adq: bool,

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

    /// The controller ids to give out, within 1-65519. Targets that serve one subsystem together
    /// need the same --nqn and ranges that do not overlap
    #[arg(long, value_name = "FIRST-LAST", value_parser = cntlid_range)]
    pub(crate) cntlid_range: Option<RangeInclusive<u16>>,

    /// Admit this host (see its /etc/nvme/hostnqn), and no host that is not listed. With
    /// NQN?key_file=PATH it must authenticate, and with &ctrlr_key_file=PATH it can ask tgt to
    #[arg(long = "allow-host", value_name = "NQN")]
    pub(crate) hosts: Vec<AllowedHost>,

    /// Admit whoever can reach a listener
    #[arg(long, conflicts_with = "hosts")]
    pub(crate) allow_any_host: bool,
}

impl Subsystem {
    pub(crate) fn is_described(&self) -> bool {
        !(self.disks.is_empty() && self.listeners.is_empty() && self.hosts.is_empty())
            || self.nqn.is_some()
            || self.serial.is_some()
            || self.model.is_some()
            || self.cntlid_range.is_some()
            || self.allow_any_host
            || self.no_srq
            || self.adq
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "The target", group = ArgGroup::new("source"))]
pub(crate) struct Process {
    /// Serve what this file describes, in SPDK's or nvmetcli's JSON
    #[arg(short, long, visible_alias = "json", value_name = "FILE", group = "source")]
    pub(crate) config: Option<PathBuf>,

    /// Start with nothing, to be configured over RPC
    #[arg(long, group = "source")]
    pub(crate) empty: bool,

    /// Keep every change here, and restore it at start. Saved state wins over -c and --disk
    #[arg(long, value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,

    /// Serve Prometheus metrics at http://HOST:PORT/metrics
    #[arg(long, value_name = "HOST:PORT", value_parser = socket_address)]
    pub(crate) metrics: Option<SocketAddr>,

    /// How to write logs
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "text")]
    pub(crate) log_format: Format,

    /// The address that discovery gives hosts [default: the listener's, or for a wildcard the one
    /// that the host reached]
    #[arg(long, value_name = "HOST")]
    pub(crate) advertise: Option<String>,

    /// The cores to run on: 0x3 or [0,2-3] [default: the first allowed core, on the first PCIe
    /// drive's NUMA node if there is one]
    #[arg(short = 'm', long, value_name = "MASK")]
    pub(crate) cpumask: Option<CoreSet>,

    /// The budget for I/O buffers [default: 512M, or a quarter of the memory limit if that is less]
    #[arg(long, value_name = "SIZE", value_parser = budget)]
    pub(crate) memory: Option<usize>,

    /// Whether an idle core sleeps
    #[arg(long, value_enum, value_name = "MODE", default_value_t = Polling::Adaptive)]
    pub(crate) poll: Polling,

    /// The most connections at once; each queue of each host is one
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(2..))]
    pub(crate) max_connections: u32,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "For SPDK's start scripts")]
pub(crate) struct Spdk {
    /// Serve nothing until framework_start_init is called, and make no default disk
    #[arg(long)]
    pub(crate) wait_for_rpc: bool,

    /// Lower the default of --memory to this many MiB, or a size with a suffix. Nothing is
    /// reserved, and RAM disks do not count
    #[arg(short = 's', long, value_name = "MIB", value_parser = mebibytes)]
    pub(crate) mem_size: Option<u64>,

    /// Leave reserved hugepages alone; otherwise buffers go on any that are free
    #[arg(long)]
    pub(crate) no_huge: bool,

    /// Open no PCIe drive, and look for none
    #[arg(short = 'u', long)]
    pub(crate) no_pci: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Polling {
    /// Sleep after 200 µs without work
    Adaptive,
    /// Spin all the time
    Always,
}

fn cntlid_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let id = |text: &str| text.parse().ok().filter(|id| (1..=CNTLID_MAX).contains(id));
    let range = text.split_once('-').and_then(|(first, last)| Some(id(first)?..=id(last)?));
    range.filter(|range| !range.is_empty()).ok_or_else(|| {
        format!("write two ascending numbers from 1 to {CNTLID_MAX}, such as 1000-1999")
    })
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

pub(crate) fn budget(text: &str) -> anyhow::Result<usize> {
    let bytes = parse_size(text)?;
    anyhow::ensure!(bytes >= MIN_MEMORY, "the budget must be at least 1M");
    Ok(bytes.try_into()?)
}

fn mebibytes(text: &str) -> anyhow::Result<u64> {
    let bytes = match text.parse::<u64>() {
        Ok(count) => count.saturating_mul(1 << 20),
        Err(_) => parse_size(text)?,
    };
    // To SPDK, 0 means no limit.
    Ok(if bytes == 0 { u64::MAX } else { bytes.max(MIN_MEMORY) })
}

fn socket_address(text: &str) -> anyhow::Result<SocketAddr> {
    const REMEDY: &str = "write a host and a port, such as 127.0.0.1:9420";
    // A listener's port is optional, and this one's is not.
    anyhow::ensure!(
        text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok()),
        REMEDY
    );
    Ok(format!("tcp://{text}").parse::<ListenerSpec>()?.resolve()?)
}

fn parameters(text: &str) -> anyhow::Result<Value> {
    let params = parse_json(text)?;
    anyhow::ensure!(
        params.is_object() || params.is_null(),
        r#"write an object, such as '{{"name": "Disk1"}}'"#
    );
    Ok(params)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_and_json_fields_are_as_listed() {
        let Some(Command::Copy(copy)) = Args::parse_from(["tgt", "copy", "a", "b"]).command else {
            panic!("that is a copy");
        };
        let fields = [copy::tests::listed_fields(&copy), pci::tests::listed_fields()].concat();
        listing::check("tgt", [listing::command_line(Args::command()), fields].concat());
    }
}
