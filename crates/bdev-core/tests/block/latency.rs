//! Latency statistics, in virtual time.

use std::io;
use std::time::Duration;

use bdev_core::{Bdev, BdevInfo, Channel, Disk, Io, IoError, Latency, Op};
use reactor_runtime::internal::VirtualClock;

use crate::rig::{BLOCK, Core, limit, now, settle};

const US: Duration = Duration::from_micros(1);

thread_local! {
    static CLOCK: VirtualClock = VirtualClock::default();
}

/// Finishes a request inside `submit`, after as many microseconds as its address. A write fails.
struct Slow;

impl Bdev for Slow {
    fn info(&self) -> BdevInfo {
        BdevInfo::new(BLOCK as u32, 1 << 40)
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Self))
    }
}

impl Channel for Slow {
    fn submit(&self, io: Io) {
        CLOCK.with(|clock| clock.advance(Duration::from_micros(io.lba())));
        let result = if io.op() == Op::Write { Err(IoError::NoSpace) } else { Ok(()) };
        io.complete(result);
    }
}

fn timed() -> (Disk, [Core; 2]) {
    let disk = Disk::new("slow", Slow).unwrap();
    disk.measure_latency(true);
    let cores = [(); 2].map(|()| CLOCK.with(|clock| Core::with_clock(&disk, clock)));
    (disk, cores)
}

fn run(core: &Core, op: Op, micros: u64) {
    core.submit(op, micros, 1, 0);
    settle(&[&core.reactor]);
}

/// The bounds, in microseconds, and the counts of the buckets that are in use.
fn used(latency: Latency) -> Vec<(u128, u64)> {
    latency.buckets().filter(|bucket| bucket.1 > 0).map(|(to, n)| (to.as_micros(), n)).collect()
}

#[test]
fn successes_on_every_channel_fall_in_buckets_with_inclusive_bounds() {
    let (disk, [a, b]) = timed();
    [1, 4, 5].into_iter().for_each(|micros| run(&a, Op::Read, micros));
    [8, 9, 40_000_000].into_iter().for_each(|micros| run(&b, Op::Read, micros));
    run(&a, Op::Write, 3);
    drop(b);
    let reads = disk.stats().latency(Op::Read);
    assert_eq!(used(reads), [(1, 1), (4, 1), (8, 2), (16, 1)]);
    assert_eq!((reads.count(), reads.total()), (6, US * 40_000_027));
    assert_eq!((reads.min(), reads.max()), (US, US * 40_000_000));
    assert_eq!(disk.stats().latency(Op::Write), Latency::default());
}

#[test]
fn a_request_that_begins_and_ends_within_one_turn_has_its_own_time() {
    let (disk, [a, _]) = timed();
    let channel = a.channel.clone();
    let task = a.reactor.enter(|| {
        reactor_runtime::spawn(async move {
            CLOCK.with(|clock| clock.advance(US * 1000));
            channel.read(7, crate::rig::filled(BLOCK, 0)).await.0
        })
    });
    a.reactor.step();
    assert_eq!(now(task), Some(Ok(())));
    assert_eq!(disk.stats().latency(Op::Read).total(), US * 7);
}

#[test]
fn nothing_is_timed_while_measuring_is_off() {
    let (disk, [a, _]) = timed();
    for measure in [false, true, false] {
        disk.measure_latency(measure);
        settle(&[&a.reactor]);
        run(&a, Op::Read, 2);
    }
    assert_eq!(
        (disk.stats().of(Op::Read).requests, disk.stats().latency(Op::Read).count()),
        (3, 1)
    );
}

#[test]
fn the_time_includes_waits_for_a_limit_and_for_a_lock() {
    let (disk, [a, b]) = timed();
    let pass = |micros| {
        CLOCK.with(|clock| clock.advance(US * micros));
        settle(&[&a.reactor, &b.reactor]);
    };
    limit(&disk, |limits| limits.ios = 100);
    pass(0);
    run(&a, Op::Read, 0);
    run(&a, Op::Read, 0);
    pass(10_000);
    assert_eq!(disk.stats().latency(Op::Read).max(), US * 10_000);
    run(&a, Op::Read, 0);
    let mut quiescing = Box::pin(disk.quiesce());
    assert!(now(&mut quiescing).is_none());
    pass(10_000);
    pass(5000);
    drop(quiescing);
    pass(0);
    assert_eq!(disk.stats().latency(Op::Read).max(), US * 15_000);
}

#[test]
fn sampling_a_fast_load_is_not_fooled_by_a_pattern_as_long_as_its_groups() {
    const REQUESTS: u64 = 96_000;
    fastrand::seed(1);
    let (disk, [a, _]) = timed();
    (0..REQUESTS).for_each(|index| run(&a, Op::Read, if index % 32 < 8 { 4 } else { 0 }));
    let reads = disk.stats().latency(Op::Read);
    assert!(reads.count().abs_diff(REQUESTS) < 32, "{reads:?}");
    let slow = used(reads)[1].1;
    assert_ne!(slow, REQUESTS / 4, "every request was timed");
    assert!(slow.abs_diff(REQUESTS / 4) < REQUESTS / 40, "{reads:?}");
    assert_eq!(reads.total(), US * 4 * slow as u32);
}
