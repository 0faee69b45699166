//! What the benchmarks share. In each of them an iteration is one request, so criterion's elements
//! a second are IOPS.

#![forbid(unsafe_code)]

pub mod published;

use std::env;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use criterion::Criterion;
use millrace::Disk;
use millrace::reactor::Reactor;
use millrace_perf::internal::{Length, Pattern, Stop, Totals, Workload, plan, run};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::NamedTempFile;

/// The size of a request, unless a benchmark's name gives another.
pub const IO_SIZE: usize = 4096;
/// Random reads.
pub const RANDREAD: Pattern = Pattern::Transfer { random: true, read_percent: 100 };
/// Random writes.
pub const RANDWRITE: Pattern = Pattern::Transfer { random: true, read_percent: 0 };

/// Short runs. `--warm-up-time`, `--measurement-time` and `--sample-size` lengthen them.
pub fn criterion(target: &Path) -> Criterion {
    Criterion::default()
        .output_directory(&target.join("criterion"))
        .nresamples(10_000)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(800))
        .sample_size(10)
        .configure_from_args()
}

/// Whether this is criterion's test mode, in which each benchmark is only tried.
pub fn is_trial() -> bool {
    let given = |flag| env::args_os().any(|argument| argument == flag);
    !given("--bench") || given("--test")
}

/// The size of the RAM disks and the files.
pub fn disk_size() -> usize {
    if is_trial() { 4 << 20 } else { 256 << 20 }
}

/// A file in `dir` with every block written and on the device, since reading a hole does no I/O.
pub fn written_file(dir: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new_in(dir).expect("the target directory is writable");
    let mut chunk = vec![0; 1 << 20];
    for _ in 0..disk_size() / chunk.len() {
        fastrand::fill(&mut chunk);
        file.write_all(&chunk).expect("the target directory has room");
    }
    file.as_file().sync_all().expect("the file reaches its device");
    file
}

/// Gives the thread its former cores back when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct Pinned(CpuSet);

impl Drop for Pinned {
    fn drop(&mut self) {
        sched_setaffinity(None, &self.0).expect("it had those cores");
    }
}

/// Keeps the calling thread on `core`.
pub fn pin_to(core: usize) -> Pinned {
    let (before, mut set) = (sched_getaffinity(None).expect("a thread has cores"), CpuSet::new());
    set.set(core);
    sched_setaffinity(None, &set).expect("an allowed core can be used");
    Pinned(before)
}

/// Opens a disk on `reactor`.
pub fn open(reactor: &Reactor, spelling: &str) -> Disk {
    let spec = spelling.parse().unwrap_or_else(|error| panic!("{spelling}: {error}"));
    reactor.block_on(millrace::open(&spec)).unwrap_or_else(|error| panic!("{error}"))
}

/// How long `bdevperf`'s engine takes over `requests`, without its set-up and its final flush.
pub fn time_engine(
    reactor: &Reactor,
    disk: &Disk,
    pattern: Pattern,
    (io_size, depth): (usize, usize),
    requests: u64,
) -> Duration {
    let length = Length::Requests(requests);
    let workload = Workload { pattern, depth, io_size, length, histogram: false };
    let jobs = plan(std::slice::from_ref(disk), 1, &workload).expect("the workload fits").concat();
    let jobs = reactor.block_on(run(jobs, workload, Stop::default())).expect("the jobs start");
    assert_eq!(jobs[0].first_error, None);
    Totals::of(&jobs).elapsed
}

/// The quartiles of the IOPS with some feature over those without. `time` is told which, and how many
/// requests to make. Whole runs differ by more than a small cost, so this takes many short pairs.
pub fn paired_ratio(time: impl Fn(bool, u64) -> Duration) -> [f64; 3] {
    const RUN: Duration = Duration::from_millis(50);
    // A slow machine makes fewer requests, and takes no longer.
    let requests = (RUN.div_duration_f64(time(false, 5000)) * 5000.0) as u64 + 1;
    let pairs = if is_trial() { 2 } else { 151 };
    let ratio = |pair: usize| {
        let on_first = pair.is_multiple_of(2);
        let [first, second] = [on_first, !on_first].map(|on| time(on, requests).as_secs_f64());
        if on_first { second / first } else { first / second }
    };
    let mut ratios: Vec<f64> = (0..pairs).map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quartile| ratios[pairs * quartile / 4])
}

/// The part of `requests` that falls to one of `depth` tasks.
pub fn share(requests: u64, depth: usize, task: usize) -> u64 {
    (requests + task as u64) / depth as u64
}
