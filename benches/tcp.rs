//! NVMe/TCP on loopback: the initiator on the last allowed core, and the target on the first, with
//! a null disk behind it. Each name gives the size of a request and then the depth. In the
//! group `zero-copy`, the target receives as it does for a PCIe drive.

use std::cell::LazyCell;
use std::io;
use std::net::SocketAddr;

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use millrace::Disk;
use millrace::bdev::{Bdev, BdevInfo, Channel, NullDisk};
use millrace::reactor::{CoreSet, Options, Placement, Reactor, Runtime};
use millrace_benches::{IO_SIZE, RANDREAD, RANDWRITE, open, pin_to, time_engine};
use nvmf_target::{SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;

const NQN: &str = "nqn.2026-12.local.millrace:bench";

pub(crate) fn all(criterion: &mut Criterion) {
    let cores: Vec<usize> = CoreSet::allowed().iter().collect();
    let placement = Placement::Preferred(CoreSet::from_iter([cores[0]]));
    let runtime = Runtime::start(&placement, &Options::new()).expect("a reactor starts");
    let [usual, zero_copy] = [false, true].map(|zero_copy| {
        runtime.reactors()[0]
            .spawn(move || async move { serve(zero_copy) })
            .wait()
            .expect("it listens")
    });

    let _pinned = pin_to(cores[cores.len() - 1]);
    let reactor = Reactor::new(&Options::new()).expect("a reactor starts");

    for (name, address, options) in
        [("plain", usual, ""), ("digests", usual, "?digests=both"), ("zero-copy", zero_copy, "")]
    {
        let disk = LazyCell::new(|| open(&reactor, &format!("tcp://{address}/{NQN}{options}")));
        let mut group = criterion.benchmark_group(format!("tcp/{name}"));
        group.throughput(Throughput::Elements(1)).sampling_mode(SamplingMode::Flat);
        for (name, pattern) in [("randread", RANDREAD), ("randwrite", RANDWRITE)] {
            for shape @ (size, depth) in
                [(IO_SIZE, 1), (IO_SIZE, 32), (IO_SIZE, 128), (128 << 10, 8)]
            {
                let id = BenchmarkId::new(format!("{name}/{}k", size >> 10), depth);
                group.bench_function(id, |bencher| {
                    // Keeps the I/O queue connected from one sample to the next.
                    let _channel = reactor.enter(|| disk.channel()).expect("a channel opens");
                    bencher.iter_custom(|n| time_engine(&reactor, &disk, pattern, shape, n));
                });
            }
        }
        group.finish();
    }
}

/// A null disk that asks for zero copy.
struct LikeADrive(NullDisk);

impl Bdev for LikeADrive {
    fn info(&self) -> BdevInfo {
        let mut info = self.0.info();
        info.zero_copy = true;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        self.0.open_channel()
    }
}

fn serve(zero_copy: bool) -> SocketAddr {
    let target = Target::new(&[millrace::reactor::Handle::current()]);
    let null = NullDisk::new(IO_SIZE as u32, 1 << 20);
    let disk =
        if zero_copy { Disk::new("null", LikeADrive(null)) } else { Disk::new("null", null) };
    let disk = disk.expect("the size is valid");
    let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new()).expect("the name is valid");
    subsystem.add_namespace(&disk).expect("the subsystem is empty");
    subsystem.allow_any_host(true);
    let listener = nvmf_tcp::listen(&target, ([127, 0, 0, 1], 0).into(), &ListenOptions::new());
    let listener = listener.expect("loopback has a free port");
    subsystem.add_listener(&listener).expect("the listener is open");
    listener.address()
}
