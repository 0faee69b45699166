//! The command line.

use clap::{ArgAction, Parser};
use millrace::internal::{HostTuning, Kind, kind};
use millrace::reactor::CoreSet;
use millrace::{DiskSpec, Pool};
use millrace_cli::internal::wrong_usage;
use millrace_perf::internal::{Flags, Workload};

const EXAMPLES: &str = "\
Examples:
  Every namespace of a running tgt, found by discovery, with latency percentiles:
    nvmeperf -r tcp://127.0.0.1:4420 -q 128 -w randread -L
  The same in SPDK's spelling, from two cores with two connections each:
    nvmeperf -r 'trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:4420' -c 0x3 --connections 2
  One namespace of a drive that `tgt pci bind` has taken from the kernel:
    nvmeperf -r 'pcie://0000:01:00.0?nsid=1' -q 192 -o 4096 -w randread -t 10 --format json

A controller is pcie://ADDRESS, tcp://HOST[:PORT][/NQN], rdma:// likewise, or SPDK's trtype:...
Options follow a ?, joined by &, such as nsid, digests, hostnqn and key_file. Without nsid every
namespace is measured, and without an NQN every subsystem that discovery lists; writing to several
of those takes --force.

Exit status: 0, 1 if a controller or a request failed or data did not match, 2 for wrong usage.
SIGINT and SIGTERM end the run early, with a report. RUST_LOG filters the logs.";

/// Measures NVMe drives and remote subsystems through Millrace's driver, with no block layer
#[derive(Debug, Parser)]
#[command(name = "nvmeperf", version, arg_required_else_help = true, after_help = EXAMPLES)]
// The aliases, here and below, are the long flags of `spdk_nvme_perf`.
#[command(
    mut_arg("depth", |arg| arg.alias("io-depth").help("Requests in flight on each namespace, from each core that uses it")),
    mut_arg("workload", |arg| arg.alias("io-pattern")),
    mut_arg("read_percent", |arg| arg.alias("rwmixread")),
    mut_arg("ramp", |arg| arg.short('a').alias("warmup-time")),
    mut_arg("connections", |arg| arg.short('P').alias("num-qpairs").help("I/O queues to a controller from each core that uses it [default: 1]"))
)]
pub(crate) struct Args {
    /// A controller to measure; repeat it for several
    #[arg(short = 'r', long = "disk", alias = "transport", value_name = "TRANSPORT_ID")]
    #[arg(required = true, value_parser = controller)]
    pub(crate) disks: Vec<DiskSpec>,

    #[command(flatten)]
    pub(crate) flags: Flags,

    /// Time each request, for percentiles and a histogram
    #[arg(short = 'L', long, alias = "enable-sw-latency-tracking", action = ArgAction::Count)]
    latency: u8,

    /// The cores to use, as 0x3 or [0,2-3] [default: the last allowed one, near the first drive]
    #[arg(short = 'c', long, alias = "core-mask", value_name = "MASK")]
    pub(crate) cpumask: Option<CoreSet>,
}

fn controller(text: &str) -> Result<DiskSpec, String> {
    let spec = text.parse().map_err(|error| format!("{error}"))?;
    match kind(&spec) {
        Kind::Drive | Kind::Remote => Ok(spec),
        _ => Err("it is no NVMe controller; write pcie://ADDRESS or tcp://HOST:PORT/NQN, or \
                 measure this disk with bdevperf"
            .into()),
    }
}

impl Args {
    pub(crate) fn workload(&self) -> Workload {
        self.flags.workload(self.latency > 0)
    }

    /// Exits with status 2 if even one job's buffers do not fit.
    pub(crate) fn pool(&self, workload: &Workload, cores: usize) -> Pool {
        // How many namespaces there are is known only once the controllers are connected.
        let pool = self.flags.pool(workload, &self.disks[..1], true, cores, self.tuning());
        pool.unwrap_or_else(|why| wrong_usage::<Self>(why))
    }

    /// Asks for the deepest queues. Each queue pair then takes what its jobs need of that.
    pub(crate) fn tuning(&self) -> HostTuning {
        HostTuning { connections: self.flags.connections, queue_depth: Some(u16::MAX) }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_as_listed() {
        listing::check("nvmeperf", listing::command_line(super::Args::command()));
    }
}
