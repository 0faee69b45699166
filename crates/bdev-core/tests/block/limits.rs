//! Rate limits, on two reactors in virtual time.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use bdev_core::{Disk, DiskChannel, Hook, Io, IoError, NullDisk, Op, RangeLock, RateLimits};
use reactor_runtime::internal::VirtualClock;

use crate::rig::{BLOCK, Core, limit, now, request, settle};

const MS: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Submits each request again as soon as it is back.
struct Load {
    channel: DiskChannel,
    done: Cell<u64>,
}

impl Hook for Load {
    fn completed(self: Rc<Self>, mut io: Io, _: u64, result: Result<(), IoError>) {
        result.unwrap();
        self.done.set(self.done.get() + 1);
        io.on_completion(self.clone(), 0);
        self.channel.submit(io);
    }
}

struct Pair {
    clock: VirtualClock,
    disk: Disk,
    a: Core,
    b: Core,
}

impl Pair {
    fn new(edit: impl FnOnce(&mut RateLimits)) -> Self {
        let disk = Disk::new("null", NullDisk::new(BLOCK as u32, 1 << 20)).unwrap();
        limit(&disk, edit);
        let clock = VirtualClock::default();
        let [a, b] = [(); 2].map(|()| Core::with_clock(&disk, &clock));
        Self { clock, disk, a, b }
    }

    fn settle(&self) {
        settle(&[&self.a.reactor, &self.b.reactor]);
    }

    /// How long both reactors may sleep.
    fn next_timer(&self) -> Option<Duration> {
        self.settle();
        [&self.a, &self.b].into_iter().filter_map(|core| core.reactor.prepare_to_wait()).min()
    }

    /// Runs the reactors only when they have asked for it.
    fn pass(&self, mut time: Duration) {
        while !time.is_zero() {
            let step = self.next_timer().map_or(time, |timer| timer.min(time));
            self.clock.advance(step);
            time -= step;
        }
        self.settle();
    }

    /// How many requests each load finishes in `time`.
    fn count<const N: usize>(&self, loads: [&Rc<Load>; N], time: Duration) -> [u64; N] {
        loads.iter().for_each(|load| load.done.set(0));
        self.pass(time);
        loads.map(|load| load.done.get())
    }

    fn quiesce(&self) -> RangeLock {
        let mut quiescing = pin!(self.disk.quiesce());
        assert!(now(&mut quiescing).is_none());
        self.settle();
        now(quiescing).expect("it waits for nothing").unwrap()
    }
}

fn load(core: &Core, op: Op, blocks: u64, depth: usize) -> Rc<Load> {
    let load = Rc::new(Load { channel: core.channel.clone(), done: 0.into() });
    for _ in 0..depth {
        core.reactor.enter(|| {
            let mut io = request(&core.channel, op, 0, blocks, 0);
            io.on_completion(load.clone(), 0);
            core.channel.submit(io);
        });
    }
    load
}

/// The tags of the requests that have finished, all of which succeeded.
fn finished(core: &Core) -> Vec<u64> {
    core.log.take().into_iter().map(|(tag, result)| result.map(|()| tag).unwrap()).collect()
}

/// Within 1%, or two requests.
#[track_caller]
fn assert_near(count: u64, expected: u64) {
    assert!(count.abs_diff(expected) <= (expected / 100).max(2), "{count} for {expected}");
}

#[test]
fn two_cores_share_a_limit_of_any_size_equally_whatever_their_depths() {
    for (rate, millis) in [(1, 300_000), (7, 50_000), (1001, 1000), (33_333, 300), (2_000_000, 200)]
    {
        let pair = Pair::new(|limits| limits.ios = rate);
        let (deep, shallow) = (load(&pair.a, Op::Read, 1, 64), load(&pair.b, Op::Write, 1, 1));
        let [deep, shallow] = pair.count([&deep, &shallow], MS * millis);
        let expected = rate * u64::from(millis) / 1000;
        assert_near(deep + shallow, expected);
        assert_near(shallow, expected / 2);
    }
}

#[test]
fn each_of_the_six_limits_holds_its_own_direction() {
    type Edit = fn(&mut RateLimits);
    const BYTES: u64 = 4 * BLOCK as u64;
    let cases: [(Edit, [u64; 2]); 5] = [
        (|l| (l.read_ios, l.write_bytes) = (300, 500 * BYTES), [300, 500]),
        (|l| (l.read_bytes, l.write_ios) = (700 * BYTES, 200), [700, 200]),
        (|l| (l.ios, l.read_ios) = (1000, 100), [100, 900]),
        (|l| (l.bytes, l.ios, l.write_ios) = (1000 * BYTES, 5000, 50), [950, 50]),
        (|l| (l.bytes, l.ios) = (5000 * BYTES, 800), [400, 400]),
    ];
    for (edit, expected) in cases {
        for one_core in [false, true] {
            let pair = Pair::new(edit);
            let reads = load(&pair.a, Op::Read, 4, 8);
            let writes = load(if one_core { &pair.a } else { &pair.b }, Op::Write, 4, 8);
            pair.pass(MS * 100);
            let counts = pair.count([&reads, &writes], SECOND);
            counts.into_iter().zip(expected).for_each(|(count, wanted)| assert_near(count, wanted));
        }
    }
}

#[test]
fn a_core_that_asks_for_little_leaves_the_rest_to_the_other() {
    let pair = Pair::new(|limits| limits.ios = 50_000);
    let busy = load(&pair.a, Op::Read, 1, 16);
    for tag in 0..100 {
        pair.b.submit(Op::Read, 0, 1, tag);
        pair.pass(MS * 5);
        assert_eq!(finished(&pair.b), [tag]);
    }
    assert_near(busy.done.get() + 100, 25_000);
}

#[test]
fn a_reactor_that_runs_late_loses_nothing() {
    let pair = Pair::new(|limits| limits.ios = 5000);
    let load = load(&pair.a, Op::Read, 1, 4);
    for _ in 0..100 {
        pair.clock.advance(MS * 15);
        pair.settle();
    }
    assert_near(load.done.get(), 7500);
}

#[test]
fn a_limit_is_raised_and_lowered_at_once_under_load() {
    let pair = Pair::new(|limits| limits.ios = 1);
    let loads = [&load(&pair.a, Op::Read, 1, 32), &load(&pair.b, Op::Read, 1, 32)];
    for (rate, millis) in [(100_000, 200), (1, 10_000), (5000, 500), (40, 1000)] {
        pair.pass(MS * 3);
        limit(&pair.disk, |limits| limits.ios = rate);
        assert_near(pair.count(loads, MS * millis).iter().sum(), rate * u64::from(millis) / 1000);
    }
}

#[test]
fn changing_one_limit_forgives_nothing_of_another() {
    let pair = Pair::new(|limits| limits.ios = 10);
    let load = load(&pair.a, Op::Read, 1, 4);
    for round in 0..1000 {
        limit(&pair.disk, |limits| (limits.ios, limits.write_ios) = (10, round % 2));
        pair.pass(MS);
    }
    assert_near(load.done.get(), 10);
}

#[test]
fn requests_wait_in_order_and_all_go_when_the_limit_is_cleared() {
    let pair = Pair::new(|limits| limits.ios = 10);
    for tag in 0..9 {
        pair.a.submit(if tag % 3 == 0 { Op::Write } else { Op::Read }, 0, 1, tag);
    }
    pair.pass(MS * 450);
    assert_eq!(finished(&pair.a), [0, 1, 2, 3, 4]);
    limit(&pair.disk, |_| {});
    pair.a.submit(Op::Write, 0, 1, 9);
    assert_eq!(pair.next_timer(), None);
    assert_eq!(finished(&pair.a), [5, 6, 7, 8, 9]);
}

#[test]
fn a_request_larger_than_a_seconds_allowance_goes_and_is_paid_for() {
    let pair = Pair::new(|limits| limits.bytes = BLOCK as u64);
    pair.a.submit(Op::Write, 0, 60, 1);
    pair.b.submit(Op::Write, 0, 1, 2);
    pair.pass(SECOND * 60 - MS);
    assert_eq!((finished(&pair.a), finished(&pair.b)), (vec![1], vec![]));
    pair.pass(MS);
    assert_eq!(finished(&pair.b), [2]);
}

#[test]
fn an_idle_disk_keeps_no_timer_and_saves_up_only_20_ms() {
    let pair = Pair::new(|limits| limits.ios = 10_000);
    (0..50).for_each(|tag| pair.a.submit(Op::Read, 0, 1, tag));
    assert_eq!(pair.next_timer(), Some(MS));
    pair.pass(MS * 4);
    assert_eq!((finished(&pair.a).len(), pair.next_timer()), (50, None));
    pair.pass(SECOND * 3600);
    let load = load(&pair.b, Op::Read, 1, 8);
    pair.settle();
    assert_eq!(load.done.get(), 210);
}

#[test]
fn only_what_a_limit_covers_waits_for_it() {
    use Op::{Compare, Flush, Read, Unmap, Write, WriteZeroes};
    type Edit = fn(&mut RateLimits);
    let ops = [Read, Compare, Write, Unmap, WriteZeroes, Flush];
    let cases: [(Edit, &[Op]); 4] = [
        (|l| l.read_ios = 1, &[Write, Unmap, WriteZeroes, Flush]),
        (|l| l.write_ios = 1, &[Read, Compare, Flush]),
        (|l| l.ios = 1, &[Flush]),
        (|l| l.bytes = 1, &[Unmap, WriteZeroes, Flush]),
    ];
    for (edit, free) in cases {
        for op in ops {
            let pair = Pair::new(edit);
            [Read, Write].into_iter().for_each(|op| pair.b.submit(op, 0, 1, 0));
            pair.a.submit(op, 0, 1, 0);
            pair.settle();
            assert_eq!(pair.a.log.take().len(), usize::from(free.contains(&op)), "{op:?}");
        }
    }
}

#[test]
fn waiting_reads_hold_up_no_write_no_flush_and_no_refusal() {
    let pair = Pair::new(|limits| limits.read_ios = 1);
    for (tag, op) in (0..).zip([Op::Read, Op::Read, Op::Write, Op::Flush]) {
        pair.a.submit(op, 0, 1, tag);
    }
    pair.a.submit(Op::Read, 1 << 20, 1, 4);
    pair.settle();
    let expected = [(0, Ok(())), (2, Ok(())), (3, Ok(())), (4, Err(IoError::OutOfRange))];
    assert_eq!(pair.a.log.take(), expected);
}

#[test]
fn a_quiesce_does_not_wait_for_throttled_requests_and_holds_them_back() {
    let pair = Pair::new(|limits| limits.ios = 1);
    (0..5).for_each(|tag| pair.a.submit(Op::Write, 0, 1, tag));
    let quiesce = pair.quiesce();
    pair.pass(SECOND * 2);
    assert_eq!(finished(&pair.a), [0]);
    drop(quiesce);
    pair.pass(SECOND);
    assert_eq!(finished(&pair.a), [1, 2, 3]);
    let quiesce = pair.quiesce();
    limit(&pair.disk, |_| {});
    pair.settle();
    assert_eq!(finished(&pair.a), []);
    drop(quiesce);
    pair.settle();
    assert_eq!(finished(&pair.a), [4]);
}

fn submit_locked(core: &Core, lock: &RangeLock, tag: u64) {
    core.reactor.enter(|| {
        let mut io = request(&core.channel, Op::Write, 0, 1, 0);
        io.on_completion(core.log.clone(), tag);
        core.channel.submit_locked(io, lock);
    });
}

#[test]
fn a_lock_holders_request_is_limited_but_passes_the_backlog_and_precedes_the_next_lock() {
    let pair = Pair::new(|limits| limits.ios = 1);
    (0..50).for_each(|tag| pair.a.submit(Op::Write, 0, 1, tag));
    submit_locked(&pair.a, &pair.quiesce(), 99);
    let mut next = pin!(pair.disk.lock(0..1));
    assert!(now(&mut next).is_none());
    pair.pass(SECOND * 2 - MS);
    assert!(now(&mut next).is_none());
    assert_eq!(finished(&pair.a), [0]);
    pair.pass(MS);
    assert!(now(&mut next).is_some());
    assert_eq!(finished(&pair.a), [99]);
}

#[test]
fn removal_fails_each_throttled_request_once_without_waiting() {
    let pair = Pair::new(|limits| limits.ios = 1);
    pair.a.submit(Op::Write, 0, 1, 0);
    let quiesce = pair.quiesce();
    assert_eq!(finished(&pair.a), [0]);
    for core in [&pair.a, &pair.b] {
        core.submit(Op::Read, 0, 1, 1);
        submit_locked(core, &quiesce, 2);
        core.submit(Op::Write, 0, 1, 3);
    }
    let mut removal = pin!(pair.disk.remove());
    assert!(now(&mut removal).is_none());
    assert_eq!(pair.next_timer(), None);
    assert!(now(removal).is_some());
    assert_eq!([Op::Read, Op::Write].map(|op| pair.disk.stats().of(op).errors), [2, 4]);
    for core in [&pair.a, &pair.b] {
        core.submit(Op::Read, 0, 1, 4);
        pair.pass(SECOND * 10);
        assert_eq!(core.log.take(), [1, 2, 3, 4].map(|tag| (tag, Err(IoError::Removed))));
    }
}

#[test]
fn throttled_requests_outlive_their_channel_but_not_their_reactor() {
    let Pair { clock, disk, a, b } = Pair::new(|limits| limits.ios = 1);
    (0..3).for_each(|tag| a.submit(Op::Write, 0, 1, tag));
    drop((a.channel, b));
    clock.advance(SECOND);
    settle(&[&a.reactor]);
    assert_eq!(a.log.take(), [(0, Ok(())), (1, Ok(()))]);
    drop(a.reactor);
    assert!(now(disk.remove()).is_some());
}
