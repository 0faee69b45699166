//! A steady-state request allocates nothing.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use bdev_core::{
    Bdev, BdevInfo, Channel, Disk, DiskChannel, FileEngine, FileOptions, Hook, Io, IoError,
    NullDisk, Op,
};
use reactor_runtime::Reactor;

use crate::rig::{BLOCK, Scratch, epoll_reactor, filled, limit, ram, reactor, request};

const DEPTH: u64 = 4;

/// A layer that takes 4 KiB at a time, and watches each completion.
struct Narrow(Disk);
struct NarrowChannel(DiskChannel, Rc<PassOn>);
struct PassOn;

impl Bdev for Narrow {
    fn info(&self) -> BdevInfo {
        let mut info = self.0.info();
        info.max_transfer_blocks = 4096 / u64::from(info.block_size);
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(NarrowChannel(self.0.channel().unwrap(), Rc::new(PassOn))))
    }
}

impl Channel for NarrowChannel {
    fn submit(&self, mut io: Io) {
        io.on_completion(self.1.clone(), 0);
        self.0.submit(io);
    }
}

impl Hook for PassOn {
    fn completed(self: Rc<Self>, io: Io, _: u64, result: Result<(), IoError>) {
        io.complete(result);
    }
}

/// Keeps each request for the next round.
#[derive(Default)]
struct Collector {
    back: RefCell<Vec<Io>>,
    count: Cell<u64>,
}

impl Hook for Collector {
    fn completed(self: Rc<Self>, io: Io, _: u64, result: Result<(), IoError>) {
        result.unwrap();
        self.count.set(self.count.get() + 1);
        self.back.borrow_mut().push(io);
    }
}

/// Reads, writes and flushes by future and by hook, as they are and split.
///
/// Recycled slots and queues grow until each has met its largest use, which depends on the order
/// of completions. So this looks for a long run without an allocation, not at a fixed one.
fn assert_allocates_nothing(reactor: &Reactor, lower: &Disk) {
    for disk in [lower.clone(), Disk::new("narrow", Narrow(lower.clone())).unwrap()] {
        let channel = reactor.enter(|| disk.channel().unwrap());
        let blocks = 8192 / u64::from(channel.block_size());
        let collector = Rc::<Collector>::default();
        let make = |_| reactor.enter(|| request(&channel, Op::Read, 0, blocks, 1));
        collector.back.replace((0..DEPTH).map(make).collect());
        let round = async || {
            let target = collector.count.get() + DEPTH;
            for (index, mut io) in (0..).zip(collector.back.borrow_mut().drain(..)) {
                io.reuse([Op::Read, Op::Write][index as usize % 2], index * blocks, blocks);
                io.on_completion(collector.clone(), 0);
                channel.submit(io);
            }
            let (result, buf) = channel.write(0, filled(8192, 2)).await;
            result.and(channel.read(0, buf).await.0).and(channel.flush().await).unwrap();
            while collector.count.get() < target {
                reactor_runtime::yield_now().await;
            }
        };
        let run = || {
            reactor.block_on(async {
                for _ in 0..20 {
                    round().await;
                }
            });
        };
        let quiet = (0..20).any(|_| allocation_counter::measure(run).count_total == 0);
        assert!(quiet, "{disk:?} on {lower:?} keeps allocating");
    }
}

#[test]
fn a_steady_state_io_allocates_nothing_in_memory() {
    for disk in [Disk::new("null", NullDisk::new(BLOCK as u32, 64)).unwrap(), ram()] {
        assert_allocates_nothing(&reactor(), &disk);
    }
}

#[test]
fn a_timed_io_within_its_limits_allocates_nothing() {
    let disk = ram();
    disk.measure_latency(true);
    limit(&disk, |limits| (limits.ios, limits.write_bytes) = (u64::MAX, u64::MAX));
    assert_allocates_nothing(&reactor(), &disk);
}

#[test]
fn a_steady_state_io_allocates_nothing_on_a_direct_file() {
    let options = FileOptions::new().block_size(4096).size(1 << 20);
    for (reactor, options) in [
        (reactor(), options.clone()),
        (reactor(), options.clone().engine(FileEngine::Aio)),
        (epoll_reactor(), options),
    ] {
        let scratch = Scratch::new();
        let disk = scratch.open(&options);
        if disk.info().alignment == 1 {
            return crate::rig::say_unchecked("the target directory has no direct I/O");
        }
        assert_allocates_nothing(&reactor, &disk);
    }
}
