//! Requests at depth 192 to arrays with superblocks, on disks that do nothing.
//!
//! The block layer's work for the array and its members is counted too, as in `bdev-core`'s
//! `read-through-layer`. Each request has 4 KiB, but for the full stripes of 4 strips of 4 KiB.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::hint::black_box;
use std::io;
use std::rc::Rc;

use bdev_core::{Bdev, BdevInfo, Channel, Disk, Hook, Io, IoError, Op};
use bdev_raid::{Array, CreateOptions, Level};
use instruction_count::{Case, uncounted};
use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{Options, spawn};

const DEPTH: u64 = 192;
const BLOCK: usize = 4096;
/// Those of a member, which are few so that the first synchronisation is short.
const BLOCKS: u64 = 1024;

fn main() {
    let case = |name, run| Case::new(name, run).without("*Collector*completed");
    instruction_count::main(&[
        case("stripe-read", |count| run(Level::Stripe, 4, Op::Read, 1, count)).budget(380),
        case("mirror-read", |count| run(Level::Mirror, 2, Op::Read, 1, count)).budget(620),
        case("mirror-write", |count| run(Level::Mirror, 2, Op::Write, 1, count)).budget(1450),
        case("parity-read", |count| run(Level::Parity(1), 5, Op::Read, 1, count)).budget(560),
        case("parity-write", |count| run(Level::Parity(1), 5, Op::Write, 4, count)).budget(11_000),
    ]);
}

fn run(level: Level, members: usize, op: Op, blocks: u64, count: u64) -> u64 {
    let clock = VirtualClock::default();
    let reactor = with_virtual_clock(&Options::new(), &clock).expect("a reactor starts");
    let made = reactor.enter(|| spawn(create(level, members)));
    while !made.is_finished() {
        reactor.step();
    }
    let array = reactor.block_on(made);
    let (disk, places) = (array.disk(), array.disk().info().blocks / blocks);
    let channel = reactor.enter(|| disk.channel()).expect("a channel opens");
    let request = |_| {
        let (mut io, len) = (channel.io(op, 0, 0), blocks as usize * BLOCK);
        io.push_buf(reactor_runtime::pool().try_alloc(len).expect("the pool has room"));
        io
    };
    let mut ios: Vec<_> = reactor.enter(|| (0..DEPTH).map(request).collect());
    let (collector, rounds) = (Rc::<Collector>::default(), count / DEPTH);
    for round in 0..rounds {
        uncounted(|| {
            for (index, io) in (round * DEPTH..).zip(&mut ios) {
                io.reuse(op, index * 7919 % places * blocks, blocks);
                io.on_completion(collector.clone(), 0);
            }
        });
        reactor.enter(|| ios.drain(..).for_each(|io| channel.submit(io)));
        while collector.0.borrow().len() < DEPTH as usize {
            reactor.step();
        }
        std::mem::swap(&mut ios, &mut collector.0.borrow_mut());
    }
    assert_eq!(disk.stats().of(op).requests, rounds * DEPTH);
    rounds * DEPTH
}

async fn create(level: Level, members: usize) -> Array {
    let member = |slot| Disk::new(format!("member{slot}"), Immediate).expect("it is valid");
    let members = Vec::from_iter((0..members).map(member));
    let options = CreateOptions::new(level).force(true);
    let options = if level == Level::Mirror { options } else { options.strip_size(BLOCK as u64) };
    let array = Array::create("array", &members, &options).await.expect("the array is made");
    array.idle().await.expect("the array settles");
    array
}

#[derive(Default)]
struct Collector(RefCell<Vec<Io>>);

impl Hook for Collector {
    #[inline(never)]
    fn completed(self: Rc<Self>, io: Io, tag: u64, result: Result<(), IoError>) {
        black_box((tag, result)).1.expect("the request succeeds");
        self.0.borrow_mut().push(io);
    }
}

struct Immediate;

impl Bdev for Immediate {
    fn info(&self) -> BdevInfo {
        let mut info = BdevInfo::new(BLOCK as u32, BLOCKS);
        info.write_zeroes = true;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Self))
    }
}

impl Channel for Immediate {
    fn submit(&self, io: Io) {
        io.complete(Ok(()));
    }
}
