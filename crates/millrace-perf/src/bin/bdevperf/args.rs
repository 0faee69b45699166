//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum, value_parser};
use millrace::internal::{HostTuning, parse_size};
use millrace::reactor::{CoreSet, Placement};
use millrace::{DiskSpec, Pool};
use millrace_perf::internal::{Length, Pattern, Workload};
use serde::Serialize;

const MAX_IO_SIZE: u64 = 1 << 30;
const MAX_REMOTE_DEPTH: usize = 1024;
const MIB: usize = 1 << 20;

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

Disks:
  malloc:SIZE, null:SIZE, a file or block device, or tcp://HOST[:PORT][/NQN]. Options follow a ?,
  joined by &: block_size, size, shared, engine, digests, hostnqn, nsid, uuid, nguid, read_only.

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

    /// Requests in flight on each disk
    #[arg(short = 'q', long, default_value_t = 32, value_parser = value_parser!(u32).range(1..=65_536))]
    depth: u32,

    /// The size of a request, such as 4096 or 128k
    #[arg(short = 'o', long, value_name = "BYTES", default_value = "4096", value_parser = io_size)]
    io_size: usize,

    /// The requests to make; all but read, randread and flush destroy data
    #[arg(short, long, value_enum, default_value = "randread")]
    pub(crate) workload: Name,

    /// The share of reads in rw and randrw [default: 50]
    #[arg(short = 'M', long, value_name = "PERCENT", value_parser = value_parser!(u8).range(..=100))]
    read_percent: Option<u8>,

    /// How long to measure
    #[arg(short, long, value_name = "SECONDS", default_value = "5", value_parser = positive_seconds)]
    pub(crate) time: Duration,

    /// How long to run before measuring
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub(crate) ramp: Duration,

    /// Time each request, for percentiles and a histogram
    #[arg(short, long)]
    latency: bool,

    /// The cores to use, as 0x3 or [0,2-3] [default: the last allowed one]
    #[arg(short = 'm', long, value_name = "MASK")]
    cpumask: Option<CoreSet>,

    /// The core that takes the first disk; without -m, the only core
    #[arg(short = 'p', long, value_name = "CORE")]
    main_core: Option<usize>,

    /// I/O connections to a remote disk from each core that uses it [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub(crate) connections: Option<u16>,

    /// The most memory that requests' buffers may take [default: 512M, less on a small machine]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Write even to a disk that holds a partition table, a file system or other metadata
    #[arg(long)]
    pub(crate) force: bool,

    /// How to print the results
    #[arg(long, value_enum, default_value = "text")]
    pub(crate) format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Name {
    Read,
    Write,
    Randread,
    Randwrite,
    Rw,
    Randrw,
    Verify,
    Unmap,
    Flush,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

fn io_size(text: &str) -> Result<usize, String> {
    match parse_size(text).map_err(|error| error.to_string())? {
        size @ 1..=MAX_IO_SIZE if size.is_multiple_of(512) => Ok(size as usize),
        _ => Err("a request is a multiple of 512 bytes, from 512 to 1G".into()),
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|&seconds| seconds <= f64::from(u32::MAX));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| "write a number of seconds, such as 10 or 0.5".into())
}

fn positive_seconds(text: &str) -> Result<Duration, String> {
    Some(seconds(text)?).filter(|time| !time.is_zero()).ok_or_else(|| "it must be above 0".into())
}

/// Exits with status 2.
fn wrong_usage(message: String) -> ! {
    Args::command().error(ErrorKind::ValueValidation, message).exit()
}

impl Args {
    pub(crate) fn workload(&self) -> Workload {
        let transfer = |random, read_percent| Pattern::Transfer { random, read_percent };
        let mix = self.read_percent.unwrap_or(50);
        let pattern = match self.workload {
            Name::Read => transfer(false, 100),
            Name::Write => transfer(false, 0),
            Name::Randread => transfer(true, 100),
            Name::Randwrite => transfer(true, 0),
            Name::Rw => transfer(false, mix),
            Name::Randrw => transfer(true, mix),
            Name::Verify => Pattern::Verify,
            Name::Unmap => Pattern::Unmap,
            Name::Flush => Pattern::Flush,
        };
        if self.read_percent.is_some() && !matches!(self.workload, Name::Rw | Name::Randrw) {
            tracing::warn!("-M is ignored: it applies only to -w rw and -w randrw");
        }
        Workload {
            pattern,
            depth: self.depth as usize,
            io_size: self.io_size,
            length: Length::Timed { ramp: self.ramp, time: self.time },
            histogram: self.latency,
        }
    }

    /// Where the reactors go, and each one's index and core, starting with the main core's.
    pub(crate) fn cores(&self) -> (Placement, Vec<(usize, usize)>) {
        let named = self.cpumask.clone().or(self.main_core.map(|core| CoreSet::from_iter([core])));
        let set =
            named.clone().unwrap_or_else(|| CoreSet::allowed().iter().rev().take(1).collect());
        let mut order: Vec<_> = set.iter().enumerate().collect();
        if let Some(main) = self.main_core {
            match order.iter().position(|&(_, core)| core == main) {
                Some(index) => order.rotate_left(index),
                None => wrong_usage(format!("-p {main} is not one of the cores of -m, {set}")),
            }
        }
        (named.map_or(Placement::Preferred(set), Placement::Pinned), order)
    }

    /// A pool with room for the workload's buffers, and the usual budget beside them for drivers.
    pub(crate) fn pool(&self, workload: &Workload) -> Pool {
        let needed =
            self.buffers(workload, self.disks.len()).unwrap_or_else(|why| wrong_usage(why));
        // How many disks a file has is known only once they are open.
        let room = if self.config.is_some() { self.memory_limit() } else { needed };
        Pool::new(room.saturating_add(Pool::default().usage().budget))
    }

    fn memory_limit(&self) -> usize {
        self.memory.map_or_else(|| Pool::default().usage().budget, |limit| limit as usize)
    }

    /// The bytes that the workload's buffers take on so many disks, or why they do not fit.
    pub(crate) fn buffers(&self, workload: &Workload, disks: usize) -> Result<usize, String> {
        let (needed, limit) = (workload.memory().saturating_mul(disks), self.memory_limit());
        let system = rustix::system::sysinfo();
        let ram = system.totalram as usize * system.mem_unit as usize;
        let mib = needed.div_ceil(MIB);
        let need = format!("-q times -o, for all disks, needs {mib} MiB of buffers");
        if needed > ram {
            Err(format!("{need}, and this machine has {} MiB; lower either", ram / MIB))
        } else if needed > limit {
            Err(format!(
                "{need}, and the memory budget is {} MiB; lower either, or add --memory {mib}M",
                limit / MIB
            ))
        } else {
            Ok(needed)
        }
    }

    pub(crate) fn tuning(&self) -> HostTuning {
        let each = (self.depth as usize).div_ceil(self.connections.unwrap_or(1).into());
        HostTuning {
            connections: self.connections,
            queue_depth: Some(each.min(MAX_REMOTE_DEPTH) as u16),
        }
    }
}
