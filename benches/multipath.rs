//! A host with two paths to a null disk over loopback TCP: what the second costs 4 KiB reads at depth
//! 128, and how long requests wait when the target resets the connections of the path in use.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::sync::Once;
use std::time::{Duration, Instant};

use criterion::Criterion;
use millrace::Disk;
use millrace::bdev::{DiskChannel, NullDisk};
use millrace::reactor::{
    CoreSet, Options, Placement, Reactor, Runtime, pool, spawn, time, yield_now,
};
use millrace_benches::{IO_SIZE, RANDREAD, is_trial, paired_ratio, pin_to, time_engine};
use nvme_host::{Controller, Multipath, Policy};
use nvmf_target::{Listener, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::{HostOptions, ListenOptions};

const NQN: &str = "nqn.2026-12.local.millrace:bench";
/// As many read as write, each at a block of its own.
const STREAMS: u64 = 32;
/// Time for queues to open and for streams to get going.
const SETTLING: Duration = Duration::from_millis(2);

struct Rig {
    subsystem: Subsystem,
    listeners: [Listener; 2],
    paths: Multipath,
    first: Controller,
    channel: DiskChannel,
}

pub(crate) fn all(criterion: &mut Criterion) {
    let cores: Vec<usize> = CoreSet::allowed().iter().collect();
    let placement = Placement::Preferred(CoreSet::from_iter([cores[0]]));
    let runtime = Runtime::start(&placement, &Options::new()).expect("a reactor starts");
    let served = runtime.reactors()[0].spawn(|| async { serve() }).wait().expect("it listens");
    let _pinned = pin_to(cores[cores.len() - 1]);
    let reactor = Reactor::new(&Options::new()).expect("a reactor starts");
    let rig = reactor.block_on(Rig::new(served));

    // The second path is there only while it is timed, since even an idle one may cost something.
    let time = |has_second: bool, requests| {
        let second = has_second.then(|| reactor.block_on(rig.add_second()));
        reactor.block_on(async { time::sleep(SETTLING).await });
        let elapsed = time_engine(&reactor, rig.channel.disk(), RANDREAD, (IO_SIZE, 128), requests);
        second.into_iter().for_each(|second| reactor.block_on(rig.remove(second)));
        elapsed
    };
    for (name, policy) in [
        ("failover", Policy::Failover),
        ("round-robin", Policy::RoundRobin(NonZeroU32::MIN)),
        ("least-queue", Policy::LeastQueue),
    ] {
        let (name, once) = (format!("multipath/{name}"), Once::new());
        rig.paths.set_policy(1, policy);
        criterion.bench_function(&name, |bencher| {
            once.call_once(|| {
                let [low, median, high] = paired_ratio(time);
                println!("\n{name}: IOPS with two paths are {median:.3} of those with one (quartiles {low:.3} and {high:.3})");
                if policy == Policy::Failover {
                    reactor.block_on(rig.report_resets());
                }
            });
            bencher.iter_custom(|requests| time(true, requests));
        });
    }
}

fn serve() -> (Subsystem, [Listener; 2]) {
    let target = Target::new(&[millrace::reactor::Handle::current()]);
    let disk =
        Disk::new("null", NullDisk::new(IO_SIZE as u32, 1 << 20)).expect("the size is valid");
    let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new()).expect("the name is valid");
    subsystem.add_namespace(&disk).expect("the subsystem is empty");
    subsystem.allow_any_host(true);
    let listeners = [(); 2].map(|()| {
        let listener = nvmf_tcp::listen(&target, ([127, 0, 0, 1], 0).into(), &ListenOptions::new());
        let listener = listener.expect("loopback has a free port");
        subsystem.add_listener(&listener).expect("the listener is open");
        listener
    });
    (subsystem, listeners)
}

async fn connect(listener: &Listener) -> Controller {
    let connector = nvmf_tcp::connector(listener.address(), &HostOptions::new());
    Controller::connect(connector, NQN, &nvme_host::Options::new()).await.expect("it is served")
}

/// Makes one request after another until `stop`, and returns the longest that one took.
async fn stream(channel: DiskChannel, lba: u64, writes: bool, stop: Rc<Cell<bool>>) -> Duration {
    let mut buf = pool().alloc(IO_SIZE).await.expect("the pool has room");
    let mut longest = Duration::ZERO;
    loop {
        let start = Instant::now();
        let outcome =
            if writes { channel.write(lba, buf).await } else { channel.read(lba, buf).await };
        outcome.0.expect("no request fails");
        (buf, longest) = (outcome.1, longest.max(start.elapsed()));
        if stop.get() {
            return longest;
        }
    }
}

impl Rig {
    async fn new((subsystem, listeners): (Subsystem, [Listener; 2])) -> Self {
        let (paths, first) = (Multipath::new(Policy::Failover), connect(&listeners[0]).await);
        paths.add(&first).expect("it is the first");
        let disk = Disk::new("remote", paths.namespace(1).expect("it is served"));
        let channel = disk.expect("it is valid").channel().expect("a channel opens");
        Self { subsystem, listeners, paths, first, channel }
    }

    async fn add_second(&self) -> Controller {
        let second = connect(&self.listeners[1]).await;
        self.paths.add(&second).expect("it leads to the same disk");
        second
    }

    async fn remove(&self, second: Controller) {
        self.paths.remove(&second).expect("it was added");
        second.shutdown().await;
    }

    async fn report_resets(&self) {
        let (second, mut rounds) = (self.add_second().await, Vec::new());
        for _ in 0..if is_trial() { 1 } else { 31 } {
            rounds.push(self.reset().await);
        }
        self.remove(second).await;
        let names =
            ["the slowest read", "a new write", "the writes in doubt, which await a reconnection"];
        for (place, what) in names.into_iter().enumerate() {
            rounds.sort_by_key(|round| round[place]);
            let (median, worst) =
                (rounds[rounds.len() / 2][place], rounds[rounds.len() - 1][place]);
            println!("multipath/reset: {what}: median {median:.1?}, worst {worst:.1?}");
        }
    }

    /// The longest that a read took, the time from the reset until a write made after it had ended,
    /// and the longest that a write which met the reset took.
    async fn reset(&self) -> [Duration; 3] {
        while !self.paths.paths(1)[0].in_use {
            time::sleep(SETTLING).await;
        }
        let stop = Rc::new(Cell::new(false));
        let start = |lba, writes| spawn(stream(self.channel.clone(), lba, writes, stop.clone()));
        let streams = Vec::from_iter((0..STREAMS).map(|lba| start(lba, lba % 2 == 1)));
        time::sleep(SETTLING).await;

        let reset_at = Instant::now();
        self.subsystem.remove_listener(&self.listeners[0]);
        while self.first.is_connected() {
            yield_now().await;
        }
        stop.set(true);
        start(STREAMS, true).await;
        let mut times = [Duration::ZERO, reset_at.elapsed(), Duration::ZERO];
        self.subsystem.add_listener(&self.listeners[0]).expect("the listener is open");
        for (lba, stream) in streams.into_iter().enumerate() {
            times[lba % 2 * 2] = times[lba % 2 * 2].max(stream.await);
        }
        times
    }
}
