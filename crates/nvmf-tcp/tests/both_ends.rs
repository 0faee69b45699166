//! The host against the target, on real threads over loopback.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bdev_core::{Bdev, BdevInfo, BoxFuture, Channel, Disk, DiskChannel, IoError, MallocDisk, Op};
use dma_buffer::Buf;
use fastrand::Rng;
use futures_lite::future::block_on;
use nvme_host::{Controller, Error, ErrorKind, Options};
use nvmf_target::{Listener, NamespaceOptions, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::{HostOptions, ListenOptions};
use reactor_runtime::{Placement, Runtime};

const SUBSYSTEM: &str = "nqn.2026-01.com.example:both";
const HOST: &str = "nqn.2026-01.com.example:host";
const STRANGER: &str = "nqn.2026-01.com.example:stranger";

const BLOCK: usize = 512;
/// The blocks that one job has in each row.
const EXTENT: usize = 512;
const JOBS: usize = 6;
/// The disk starts as one row, and grows by one each round.
const ROW: u64 = (JOBS * EXTENT) as u64;
const ROUNDS: u64 = 3;
/// The steps that every job takes between two disturbances.
const STRIDE: u64 = 12;

fn two_reactors() -> Runtime {
    Runtime::start(&Placement::Unpinned(2), &reactor_runtime::Options::new()).unwrap()
}

/// For conditions that raise no event. Only a hang reaches the deadline.
#[track_caller]
fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A RAM disk that shows more of its blocks when it is grown.
struct Growing {
    ram: MallocDisk,
    blocks: AtomicU64,
}

impl Bdev for Growing {
    fn info(&self) -> BdevInfo {
        let mut info = self.ram.info();
        info.blocks = self.blocks.load(Ordering::Relaxed);
        // Without a cache the host would answer flushes itself.
        info.volatile_cache = true;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        self.ram.open_channel()
    }

    fn grow(&self, blocks: u64) -> BoxFuture<'_, io::Result<()>> {
        self.blocks.store(blocks, Ordering::Relaxed);
        Box::pin(async { Ok(()) })
    }
}

struct Ends {
    ram: Disk,
    subsystem: Subsystem,
    listener: Listener,
    target: Target,
    host: Runtime,
    server: Runtime,
}

impl Ends {
    fn start(ip: IpAddr) -> Self {
        let server = two_reactors();
        let target = Target::new(server.reactors());
        let listening = target.clone();
        let listener = server.reactors()[0].spawn(move || async move {
            nvmf_tcp::listen(&listening, SocketAddr::new(ip, 0), &ListenOptions::new())
        });
        let listener = listener.wait().unwrap().unwrap();
        let ram = MallocDisk::new(BLOCK as u32, (1 + ROUNDS) * ROW).unwrap();
        let ram = Disk::new("ram", Growing { ram, blocks: ROW.into() }).unwrap();
        let subsystem = target.add_subsystem(SUBSYSTEM, &SubsystemOptions::new()).unwrap();
        subsystem.add_namespace_with(&ram, &NamespaceOptions::new().nsid(1)).unwrap();
        subsystem.allow_host(HOST).unwrap();
        subsystem.add_listener(&listener).unwrap();
        Self { ram, subsystem, listener, target, host: two_reactors(), server }
    }

    fn connect(&self, host: &str, digests: bool) -> Result<Controller, Error> {
        let tcp = HostOptions::new().header_digest(digests).data_digest(digests);
        let connector = nvmf_tcp::connector(self.listener.address(), &tcp);
        let options = Options::new().host_nqn(host).connections(2);
        let connect = || async move { Controller::connect(connector, SUBSYSTEM, &options).await };
        self.host.reactors()[0].spawn(connect).wait().unwrap()
    }

    /// Both ends' reactors still run, so whatever goes was closed on purpose.
    #[track_caller]
    fn wait_until_deserted(&self) {
        wait_until(|| {
            (self.subsystem.controller_count(), self.target.connection_count()) == (0, 0)
        });
    }
}

#[derive(Default)]
struct Progress {
    steps: [AtomicU64; JOBS],
    stop: AtomicBool,
    job_ended: AtomicBool,
}

impl Progress {
    /// Afterwards no earlier request is left, so none meets enough faults to run out of retries.
    #[track_caller]
    fn stride(&self) {
        let goals = self.steps.each_ref().map(|steps| steps.load(Ordering::Relaxed) + STRIDE);
        for (steps, goal) in self.steps.iter().zip(goals) {
            wait_until(|| {
                assert!(!self.job_ended.load(Ordering::Relaxed), "a job has failed");
                steps.load(Ordering::Relaxed) >= goal
            });
        }
    }
}

/// Keeps the test from waiting for a job that has panicked.
struct Ended<'a>(&'a AtomicBool);

impl Drop for Ended<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

async fn buffer(bytes: &[u8]) -> Buf {
    let mut buf = reactor_runtime::pool().alloc(bytes.len()).await.unwrap();
    buf.copy_from_slice(bytes);
    buf
}

async fn read(channel: &DiskChannel, lba: u64, len: usize) -> Buf {
    let (result, buf) = channel.read(lba, buffer(&vec![0xee; len]).await).await;
    assert_eq!(result, Ok(()), "reading {len} bytes at {lba}");
    buf
}

/// What one job's extents must hold, by row.
struct Model {
    job: usize,
    rows: Vec<Vec<u8>>,
}

impl Model {
    fn lba(&self, row: usize) -> u64 {
        row as u64 * ROW + (self.job * EXTENT) as u64
    }

    async fn step(&mut self, channel: &DiskChannel, rng: &mut Rng) {
        let rows = (channel.disk().info().blocks / ROW) as usize;
        self.rows.resize_with(rows, || vec![0; EXTENT * BLOCK]);
        // Small writes travel in their capsule, and the others wait for an R2T.
        let most = [4, 40, EXTENT][rng.usize(..3)];
        let (row, count) = (rng.usize(..rows), rng.usize(1..=most));
        let first = rng.usize(..=EXTENT - count);
        let (lba, blocks) = (self.lba(row) + first as u64, count as u64);
        let bytes = &mut self.rows[row][first * BLOCK..][..count * BLOCK];
        match rng.u8(..10) {
            0..3 => assert!(*read(channel, lba, bytes.len()).await == *bytes, "read at {lba}"),
            3..6 => {
                rng.fill(bytes);
                let mut io = channel.io(Op::Write, lba, blocks);
                io.set_fua(rng.bool());
                let (head, tail) = bytes.split_at(rng.usize(..count) * BLOCK);
                for piece in [head, tail].into_iter().filter(|piece| !piece.is_empty()) {
                    io.push_buf(buffer(piece).await);
                }
                assert_eq!(channel.run(io).await.0, Ok(()), "write at {lba}");
            }
            6 => {
                let (mut buf, differs) = (buffer(bytes).await, rng.bool());
                buf[rng.usize(..bytes.len())] ^= u8::from(differs);
                let expected = if differs { Err(IoError::Miscompare) } else { Ok(()) };
                assert_eq!(channel.compare(lba, buf).await.0, expected, "compare at {lba}");
            }
            7 => {
                bytes.fill(0);
                assert_eq!(channel.write_zeroes(lba, blocks).await, Ok(()), "zeroes at {lba}");
            }
            8 => {
                // A RAM disk reads as zeroes afterwards.
                bytes.fill(0);
                assert_eq!(channel.unmap(lba, blocks).await, Ok(()), "unmap at {lba}");
            }
            _ => assert_eq!(channel.flush().await, Ok(())),
        }
    }

    async fn verify(&self, disk: &Disk) {
        let channel = disk.channel().unwrap();
        for (row, bytes) in self.rows.iter().enumerate() {
            let found = read(&channel, self.lba(row), bytes.len()).await;
            assert!(*found == **bytes, "job {}, row {row} of {}", self.job, disk.name());
        }
    }
}

async fn run_job(job: usize, seed: u64, disk: Disk, progress: Arc<Progress>) -> Model {
    let _ended = Ended(&progress.job_ended);
    let (channel, mut model) = (disk.channel().unwrap(), Model { job, rows: Vec::new() });
    let mut rng = Rng::with_seed(seed * JOBS as u64 + job as u64);
    while !progress.stop.load(Ordering::Relaxed) {
        model.step(&channel, &mut rng).await;
        progress.steps[job].fetch_add(1, Ordering::Relaxed);
    }
    model.verify(&disk).await;
    model
}

fn check_model(ip: IpAddr, digests: bool, seed: u64) {
    let ends = Ends::start(ip);
    let controller = ends.connect(HOST, digests).unwrap();
    let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
    assert_eq!(disk.identity(), ends.ram.identity());
    let progress = Arc::new(Progress::default());
    let start = |job: usize| {
        let (disk, progress) = (disk.clone(), progress.clone());
        ends.host.reactors()[job % 2].spawn(move || run_job(job, seed, disk, progress))
    };
    let jobs: Vec<_> = (0..JOBS).map(start).collect();

    for rows in 2..2 + ROUNDS {
        progress.stride();
        block_on(ends.ram.grow(rows * ROW)).unwrap();
        wait_until(|| disk.info().blocks == rows * ROW);

        progress.stride();
        assert!(ends.subsystem.remove_listener(&ends.listener));
        wait_until(|| ends.subsystem.controller_count() == 0);
        assert_eq!(ends.connect(HOST, digests).unwrap_err().kind(), ErrorKind::UnknownSubsystem);
        ends.subsystem.add_listener(&ends.listener).unwrap();

        progress.stride();
        block_on(ends.subsystem.remove_namespace(1)).unwrap();
        wait_until(|| controller.namespaces().is_empty());
        ends.subsystem.add_namespace_with(&ends.ram, &NamespaceOptions::new().nsid(1)).unwrap();
    }
    progress.stride();
    progress.stop.store(true, Ordering::Relaxed);

    for job in jobs {
        let (model, ram) = (job.wait().unwrap(), ends.ram.clone());
        assert_eq!(model.rows.len() as u64, 1 + ROUNDS);
        ends.server.reactors()[0].spawn(|| async move { model.verify(&ram).await }).wait().unwrap();
    }
    for op in [Op::Read, Op::Write, Op::Compare, Op::WriteZeroes, Op::Unmap, Op::Flush] {
        assert_ne!(ends.ram.stats().of(op), Default::default(), "no {op:?} reached the target");
    }
    // The admin queue, and two I/O queues for each reactor.
    wait_until(|| (ends.subsystem.controller_count(), ends.target.connection_count()) == (1, 5));
    block_on(controller.shutdown());
    assert!(disk.is_removed());
    ends.wait_until_deserted();
    block_on(ends.target.shutdown()).unwrap();
}

#[test]
fn data_follows_the_model_through_growth_and_outages() {
    check_model(Ipv4Addr::LOCALHOST.into(), false, 1);
}

#[test]
fn data_follows_the_model_with_digests() {
    check_model(Ipv4Addr::LOCALHOST.into(), true, 2);
}

#[test]
fn data_follows_the_model_over_ipv6() {
    if let Err(cause) = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)) {
        // The harness would hide what `eprintln!` prints.
        writeln!(io::stderr(), "IPv6 is not tested: cannot listen on ::1: {cause}").unwrap();
        return;
    }
    check_model(Ipv6Addr::LOCALHOST.into(), false, 3);
    check_model(Ipv6Addr::LOCALHOST.into(), true, 4);
}

#[test]
fn a_refused_host_is_told_what_to_allow_and_leaves_nothing_behind() {
    let ends = Ends::start(Ipv4Addr::LOCALHOST.into());
    let error = ends.connect(STRANGER, false).unwrap_err();
    let expected = format!(
        "{SUBSYSTEM} at tcp://{}: the subsystem refuses host {STRANGER}; allow that NQN on the target",
        ends.listener.address()
    );
    assert_eq!((error.kind(), error.to_string()), (ErrorKind::HostRefused, expected));
    ends.wait_until_deserted();

    ends.subsystem.allow_host(STRANGER).unwrap();
    let controller = ends.connect(STRANGER, false).unwrap();
    assert_eq!((ends.subsystem.controller_count(), ends.target.connection_count()), (1, 1));
    drop(controller);
    ends.wait_until_deserted();
}
