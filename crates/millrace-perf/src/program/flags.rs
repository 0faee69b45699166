//! The flags that both programs take.

use std::time::Duration;

use clap::{ValueEnum, value_parser};
use millrace::internal::{HostTuning, Kind, kind, numa_node, parse_size, pci};
use millrace::reactor::{CoreSet, Placement};
use millrace::{DiskSpec, Pool};
use millrace_cli::internal::Format;
use reactor_runtime::internal::cores_near;
use serde::Serialize;

use crate::workload::{Length, Pattern, Workload};

const MAX_IO_SIZE: u64 = 1 << 30;
const MIB: usize = 1 << 20;

/// The flags that describe a workload and its report.
#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Requests in flight on each disk
    #[arg(short = 'q', long, default_value_t = 32, value_parser = value_parser!(u32).range(1..=65_536))]
    pub depth: u32,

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

    /// I/O connections to a remote disk from each core that uses it [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub connections: Option<u16>,

    /// The most memory that requests' buffers may take [default: 512M, less on a small machine]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Write even to a disk that holds a partition table, a file system or other metadata
    #[arg(long)]
    pub force: bool,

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

/// Where the reactors go, and their cores: those `named`, or else the last allowed one on the NUMA
/// node of the first drive among `disks`.
pub fn placement(named: Option<CoreSet>, disks: &[DiskSpec]) -> (Placement, CoreSet) {
    let near = || cores_near(disks.iter().find_map(numa_node));
    let set = named.clone().unwrap_or_else(|| near().iter().rev().take(1).collect());
    (named.map_or(Placement::Preferred(set.clone()), Placement::Pinned), set)
}

impl Flags {
    /// The workload that they describe.
    pub fn workload(&self, histogram: bool) -> Workload {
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
            histogram,
        }
    }

    /// A pool with room for the workload's buffers on `disks`, or on as many as are allowed if
    /// there `may_be_more`, and the usual budget beside them for drivers. It leaves locked memory
    /// for the queues that so many `cores` open with `tuning`.
    pub fn pool(
        &self,
        workload: &Workload,
        disks: &[DiskSpec],
        may_be_more: bool,
        cores: usize,
        tuning: HostTuning,
    ) -> Result<Pool, String> {
        let needed = self.buffers(workload, disks.len())?;
        let room = if may_be_more { self.memory_limit() } else { needed };
        let wanted = room.saturating_add(Pool::default().usage().budget);
        // A drive refuses a pool that could not all be locked, and needs no spare.
        let has_drive = disks.iter().any(|spec| kind(spec) == Kind::Drive);
        let could_fit = |limit: u64| limit.saturating_sub(pci::QUEUE_MEMORY) >= room as u64;
        let lockable = pci::lock_limit()
            .filter(|&limit| has_drive || may_be_more && could_fit(limit))
            .map(|limit| limit.saturating_sub(pci::most_queue_memory(cores, tuning)) as usize);
        Ok(Pool::new(lockable.map_or(wanted, |most| most.clamp(room, wanted))))
    }

    fn memory_limit(&self) -> usize {
        self.memory.map_or_else(|| Pool::default().usage().budget, |limit| limit as usize)
    }

    /// The bytes that the workload's buffers take on so many disks, or why they do not fit.
    pub fn buffers(&self, workload: &Workload, disks: usize) -> Result<usize, String> {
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
}
