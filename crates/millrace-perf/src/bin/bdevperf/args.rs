//! The command line.

use std::path::PathBuf;

use clap::Parser;
use millrace::internal::HostTuning;
use millrace::reactor::{CoreSet, Placement};
use millrace::{DiskSpec, Pool};
use millrace_cli::internal::wrong_usage;
use millrace_perf::internal::{Flags, Workload, placement};

const MAX_REMOTE_DEPTH: usize = 1024;

const EXAMPLES: &str = "\
Examples:
  The block layer alone:
    bdevperf --disk null:10G -q 192 -o 4096 -w randread -t 5
  A running tgt, with latency percentiles:
    bdevperf --disk tcp://127.0.0.1:4420 -q 128 -w randrw -M 70 -l
  Check that a new file keeps what is written to it, on two cores:
    bdevperf --disk 'scratch.img?size=1G' -w verify -o 64k -m 0x3 --format json
  The disks of an SPDK configuration:
    bdevperf -c bdev.json -q 192 -o 4096 -w randrw -M 70 -t 300 -m 0 -p 0

A disk is malloc:SIZE, null:SIZE, a file or block device, pcie://ADDRESS, tcp://HOST[:PORT][/NQN],
rdma:// likewise, or rbd://POOL/IMAGE. Options follow a ?, joined by &, such as block_size, size,
nsid, read_only, digests, hostnqn and key_file.

Exit status: 0, 1 if a disk or a request failed or data did not match, 2 for wrong usage.
SIGINT and SIGTERM end the run early, with a report. RUST_LOG filters the logs.";

/// Measures disks through Millrace's block layer
#[derive(Debug, Parser)]
#[command(name = "bdevperf", version, arg_required_else_help = true, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// A disk to measure; repeat it for several
    #[arg(long = "disk", value_name = "DISK", required_unless_present = "config")]
    pub(crate) disks: Vec<DiskSpec>,

    /// Measure the disks of this SPDK configuration, under its rate limits; nothing is served
    #[arg(short, long, visible_alias = "json", value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,

    #[command(flatten)]
    pub(crate) flags: Flags,

    /// Time each request, for percentiles and a histogram
    #[arg(short, long)]
    latency: bool,

    /// The cores to use, as 0x3 or [0,2-3] [default: the last allowed one, near the first drive]
    #[arg(short = 'm', long, value_name = "MASK")]
    cpumask: Option<CoreSet>,

    /// The core that takes the first disk; without -m, the only core
    #[arg(short = 'p', long, value_name = "CORE")]
    main_core: Option<usize>,
}

impl Args {
    pub(crate) fn workload(&self) -> Workload {
        self.flags.workload(self.latency)
    }

    /// Where the reactors go, and each one's index and core, starting with the main core's.
    pub(crate) fn cores(&self) -> (Placement, Vec<(usize, usize)>) {
        let named = self.cpumask.clone().or(self.main_core.map(|core| CoreSet::from_iter([core])));
        let (placement, set) = placement(named, &self.disks);
        let mut order: Vec<_> = set.iter().enumerate().collect();
        if let Some(main) = self.main_core {
            match order.iter().position(|&(_, core)| core == main) {
                Some(index) => order.rotate_left(index),
                None => {
                    wrong_usage::<Self>(format!("-p {main} is not one of the cores of -m, {set}"))
                }
            }
        }
        (placement, order)
    }

    pub(crate) fn pool(&self, workload: &Workload, cores: usize) -> Pool {
        // How many disks a file has is known only once they are open.
        let pool =
            self.flags.pool(workload, &self.disks, self.config.is_some(), cores, self.tuning());
        pool.unwrap_or_else(|why| wrong_usage::<Self>(why))
    }

    pub(crate) fn tuning(&self) -> HostTuning {
        let each = (self.flags.depth as usize).div_ceil(self.flags.connections.unwrap_or(1).into());
        HostTuning {
            connections: self.flags.connections,
            queue_depth: Some(each.min(MAX_REMOTE_DEPTH) as u16),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_flags_are_as_listed() {
        listing::check("bdevperf", listing::command_line(super::Args::command()));
    }
}
