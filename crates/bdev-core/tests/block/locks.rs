//! Range locks and quiescing, with reactors that race for the same blocks.

use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;

use bdev_core::internal::Gate;
use bdev_core::{Disk, IoError, Op, RangeLock};
use reactor_runtime::{Options, Placement, Runtime, spawn};

use crate::rig::{BLOCK, Core, Log, filled, gated, now, ram, reactor, read, request, settle};

type Locking<'a> = Pin<Box<dyn Future<Output = Result<RangeLock, IoError>> + 'a>>;

struct Pair {
    gate: Gate,
    disk: Disk,
    a: Core,
    b: Core,
}

impl Pair {
    fn new() -> Self {
        let (gate, disk) = gated(ram(), |_| {});
        Self { a: Core::new(&disk), b: Core::new(&disk), gate, disk }
    }

    fn settle(&self) {
        settle(&[&self.a.reactor, &self.b.reactor]);
    }

    fn ask(&self, blocks: Range<u64>) -> Locking<'_> {
        let mut locking: Locking<'_> = Box::pin(self.disk.lock(blocks));
        assert!(now(&mut locking).is_none(), "granted before the channels answered");
        locking
    }

    fn granted(&self, locking: &mut Locking<'_>) -> Option<RangeLock> {
        self.settle();
        now(locking).map(Result::unwrap)
    }

    fn lock(&self, blocks: Range<u64>) -> RangeLock {
        self.granted(&mut self.ask(blocks)).unwrap()
    }
}

#[test]
fn a_lock_waits_for_overlapping_requests_on_every_channel_and_for_no_others() {
    let pair = Pair::new();
    pair.gate.hold(true);
    pair.b.submit(Op::Write, 4, 2, 1);
    drop((pair.lock(0..4), pair.lock(6..9)));
    let mut locking = pair.ask(5..6);
    assert!(pair.granted(&mut locking).is_none());
    pair.gate.release();
    assert!(pair.granted(&mut locking).is_some());
    assert_eq!(pair.b.log.take(), [(1, Ok(()))]);
}

#[test]
fn a_lock_holds_back_overlapping_requests_in_order_but_not_its_holders() {
    let pair = Pair::new();
    let lock = pair.lock(4..6);
    let late = Core::new(&pair.disk);
    late.submit(Op::Read, 4, 1, 6);
    for (op, lba, blocks, tag) in
        [(Op::Write, 3, 2, 1), (Op::Write, 4, 1, 2), (Op::Write, 6, 1, 3), (Op::Flush, 0, 0, 4)]
    {
        pair.b.submit(op, lba, blocks, tag);
    }
    let own = pair.a.reactor.block_on(async {
        let mut io = request(&pair.a.channel, Op::Write, 4, 1, 5);
        let ticket = io.ticket();
        pair.a.channel.submit_locked(io, &lock);
        ticket.await.0
    });
    settle(&[&pair.b.reactor, &late.reactor]);
    assert_eq!((own, late.log.take()), (Ok(()), vec![]));
    assert_eq!(pair.b.log.take(), [(3, Ok(())), (4, Ok(()))]);
    drop(lock);
    settle(&[&pair.b.reactor, &late.reactor]);
    assert_eq!(pair.b.log.take(), [(1, Ok(())), (2, Ok(()))]);
    assert_eq!(late.log.take(), [(6, Ok(()))]);
    assert_eq!(pair.b.reactor.block_on(read(&pair.b.channel, 4, 1)), [2; BLOCK]);
}

#[test]
fn a_quiesce_waits_for_flushes_and_holds_them_back() {
    let pair = Pair::new();
    pair.gate.hold(true);
    pair.a.submit(Op::Flush, 0, 0, 1);
    let mut quiescing: Locking<'_> = Box::pin(pair.disk.quiesce());
    assert!(now(&mut quiescing).is_none() && pair.granted(&mut quiescing).is_none());
    pair.gate.release();
    let quiet = pair.granted(&mut quiescing).unwrap();
    pair.b.submit(Op::Flush, 0, 0, 2);
    pair.settle();
    assert_eq!((pair.a.log.take(), pair.b.log.take()), (vec![(1, Ok(()))], vec![]));
    drop(quiet);
    pair.settle();
    assert_eq!(pair.b.log.take(), [(2, Ok(()))]);
}

#[test]
fn overlapping_locks_are_granted_in_order_after_what_the_last_one_held_back() {
    let pair = Pair::new();
    let first = pair.lock(0..2);
    // The third overlaps only the second, and must still not overtake it.
    let (mut second, mut third) = (pair.ask(1..4), pair.ask(3..5));
    pair.b.submit(Op::Write, 1, 1, 1);
    assert!(pair.granted(&mut third).is_none() && pair.granted(&mut second).is_none());
    drop(first);
    let second = pair.granted(&mut second).unwrap();
    assert_eq!(pair.b.log.take(), [(1, Ok(()))]);
    assert!(pair.granted(&mut third).is_none());
    drop(second);
    assert!(pair.granted(&mut third).is_some());
}

#[test]
fn locks_that_take_turns_on_its_blocks_do_not_starve_a_request() {
    let pair = Pair::new();
    let left = pair.lock(0..1);
    pair.b.submit(Op::Write, 0, 2, 1);
    let mut right = pair.ask(1..2);
    assert!(pair.granted(&mut right).is_none());
    drop(left);
    assert!(pair.granted(&mut right).is_some());
    assert_eq!(pair.b.log.take(), [(1, Ok(()))]);
}

#[test]
fn random_locks_and_requests_exclude_each_other_and_all_finish() {
    for seed in 0..10 {
        let (pair, mut rng) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let mut waiting: Vec<(Range<u64>, Locking<'_>)> = Vec::new();
        let mut held: Vec<(Range<u64>, RangeLock)> = Vec::new();
        let mut submitted = 0;
        for round in 0..3000 {
            let (core, start) = ([&pair.a, &pair.b][rng.usize(..2)], rng.u64(..12));
            let blocks = start..start + rng.u64(1..5);
            let busy = round < 1500;
            match rng.u8(..5) {
                0 if busy && waiting.len() < 6 => waiting.push((blocks.clone(), pair.ask(blocks))),
                1 if busy => {
                    core.submit(Op::WriteZeroes, start, blocks.end - start, 0);
                    submitted += 1;
                }
                2 if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
                _ => drop(core.reactor.step()),
            }
            let is_free = |held: &[(Range<u64>, _)], blocks: &Range<u64>| {
                held.iter().all(|(lock, _)| lock.end <= blocks.start || blocks.end <= lock.start)
            };
            for (_, lba, count) in pair.gate.take_seen() {
                assert!(is_free(&held, &(lba..lba + count)), "seed {seed}: a request got in");
            }
            waiting.retain_mut(|(blocks, locking)| {
                let Some(lock) = now(locking) else { return true };
                assert!(is_free(&held, blocks), "seed {seed}: two locks overlap");
                held.push((blocks.clone(), lock.unwrap()));
                false
            });
        }
        let finished = pair.a.log.take().len() + pair.b.log.take().len();
        assert_eq!((waiting.len(), finished), (0, submitted), "seed {seed}");
    }
}

#[test]
fn a_dropped_lock_future_frees_the_requests_and_locks_behind_it() {
    let pair = Pair::new();
    pair.gate.hold(true);
    pair.a.submit(Op::Write, 0, 1, 1);
    pair.gate.hold(false);
    let (stuck, mut behind) = (pair.ask(0..4), pair.ask(3..4));
    pair.settle();
    pair.b.submit(Op::Write, 2, 1, 2);
    assert!(pair.granted(&mut behind).is_none() && pair.b.log.take().is_empty());
    drop(stuck);
    assert!(pair.granted(&mut behind).is_some());
    assert_eq!(pair.b.log.take(), [(2, Ok(()))]);
}

#[test]
fn a_held_request_outlives_the_last_handle_to_its_channel() {
    let (disk, reactor, log) = (ram(), reactor(), Rc::<Log>::default());
    let lock = now(disk.quiesce()).unwrap().unwrap();
    reactor.enter(|| {
        let channel = disk.channel().unwrap();
        log.submit(&channel, request(&channel, Op::Write, 0, 1, 1), 1);
    });
    drop(lock);
    settle(&[&reactor]);
    assert_eq!(log.take(), [(1, Ok(()))]);
}

#[test]
fn a_locked_request_for_the_last_possible_address_is_refused_like_any_other() {
    let disk = ram();
    reactor().block_on(async {
        let (channel, lba) = (disk.channel().unwrap(), u64::MAX - 1);
        let lock = disk.lock(lba..u64::MAX).await.unwrap();
        let mut io = request(&channel, Op::Compare, lba, 1, 0);
        let ticket = io.ticket();
        channel.submit_locked(io, &lock);
        assert_eq!(ticket.await.0, Err(IoError::OutOfRange));
    });
}

/// Adds one to blocks 0 and 1 in turn, so that anyone who gets in between sees them differ.
async fn increment(disk: &Disk, quiesce: bool) {
    let channel = disk.channel().unwrap();
    let lock = if quiesce { disk.quiesce().await } else { disk.lock(0..2).await }.unwrap();
    let locked = async |op, lba, byte| {
        let mut io = request(&channel, op, lba, 1, byte);
        let ticket = io.ticket();
        channel.submit_locked(io, &lock);
        let (result, io) = ticket.await;
        result.unwrap();
        io.segments().next().unwrap()[0]
    };
    let count = locked(Op::Read, 0, 0).await;
    locked(Op::Write, 0, count + 1).await;
    locked(Op::Write, 1, count + 1).await;
}

#[test]
fn threads_that_update_the_same_blocks_under_locks_lose_nothing_and_show_no_halves() {
    let disk = ram();
    let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new()).unwrap();
    let race = |reactor: &reactor_runtime::Handle| {
        let disk = disk.clone();
        reactor.spawn(move || async move {
            let channel = disk.channel().unwrap();
            let reader = spawn(async move {
                loop {
                    let (result, buf) = channel.read(0, filled(2 * BLOCK, 0)).await;
                    assert_eq!((result, buf[0]), (Ok(()), buf[BLOCK]));
                    if buf[0] == 240 {
                        break;
                    }
                }
            });
            for round in 0..120 {
                increment(&disk, round % 4 == 0).await;
            }
            reactor_runtime::time::timeout(std::time::Duration::from_secs(60), reader).await
        })
    };
    let racers: Vec<_> = runtime.reactors().iter().map(race).collect();
    racers.into_iter().for_each(|racer| racer.wait().unwrap().expect("an update was lost"));
}
