//! Plain requests allocate nothing, and arrays work on real threads.

use std::cell::RefCell;
use std::rc::Rc;

use bdev_core::{Disk, Hook, Io, IoError, MallocDisk, Op};
use bdev_raid::{Array, CreateOptions, Level, Scrub};
use futures_lite::future::block_on;
use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{Options, Placement, Runtime};

use crate::rig::{BLOCK, OFFSET, options, write_request};

fn ram(count: usize, rows: u64) -> Vec<Disk> {
    let ram = || MallocDisk::new(BLOCK as u32, OFFSET + rows).unwrap();
    (0..count).map(|index| Disk::new(format!("ram{index}"), ram()).unwrap()).collect()
}

#[derive(Default)]
struct Collector(RefCell<Vec<Io>>);

impl Hook for Collector {
    fn completed(self: Rc<Self>, io: Io, _: u64, result: Result<(), IoError>) {
        result.unwrap();
        self.0.borrow_mut().push(io);
    }
}

#[test]
fn plain_requests_allocate_nothing() {
    let cases = [
        (Level::Stripe, &[Op::Read, Op::Write][..]),
        (Level::Concat, &[Op::Read, Op::Write]),
        (Level::Mirror, &[Op::Read, Op::Write]),
        (Level::Parity(1), &[Op::Read]),
        (Level::Parity(1), &[Op::Write]),
    ];
    for (level, ops) in cases {
        let reactor = with_virtual_clock(&Options::new(), &VirtualClock::default()).unwrap();
        let settle = || while reactor.step() {};
        // Of a parity array's writes, only those of full stripes are plain.
        let (options, places) = match ops {
            [Op::Write] => (CreateOptions::new(level).strip_size(8 * BLOCK as u64), [0, 16, 32]),
            // The last lies across two strips.
            _ => (CreateOptions::new(level), [0, 32, 120]),
        };
        let create = async move { Array::create("a", &ram(3, 256), &options).await };
        let task = reactor.enter(|| reactor_runtime::spawn(create));
        settle();
        assert!(task.is_finished());
        let array = block_on(task).unwrap();
        let channel = reactor.enter(|| array.disk().channel().unwrap());
        let collector = Rc::<Collector>::default();
        let request = |_| reactor.enter(|| write_request(&channel, 0..16, 1, 1 << 20));
        let mut ios: Vec<Io> = (0..3).map(request).collect();
        let mut rounds = |count| {
            for &op in ops.iter().cycle().take(count) {
                for (mut io, lba) in ios.drain(..).zip(places) {
                    io.reuse(op, lba, 16);
                    io.on_completion(collector.clone(), 0);
                    reactor.enter(|| channel.submit(io));
                }
                settle();
                ios.append(&mut collector.0.borrow_mut());
                assert_eq!(ios.len(), 3);
            }
        };
        rounds(100);
        assert_eq!(allocation_counter::measure(|| rounds(100)).count_total, 0, "{level:?}");
    }
}

#[test]
fn threads_that_write_the_same_blocks_during_a_rebuild_leave_the_members_alike() {
    let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new()).unwrap();
    for (level, members) in [(Level::Mirror, 3), (Level::Parity(2), 5)] {
        let disks = ram(members, 32);
        let first = disks[0].clone();
        let create = async move || Array::create("a", &disks, &options(level)).await;
        let array = runtime.reactors()[0].spawn(create).wait().unwrap().unwrap();
        let writers = [0, 1].map(|core| {
            let disk = array.disk().clone();
            runtime.reactors()[core].spawn(async move || {
                let (channel, mut rng) =
                    (disk.channel().unwrap(), fastrand::Rng::with_seed(core as u64));
                for stamp in 1..150 {
                    let lba = rng.u64(..16);
                    let io = write_request(
                        &channel,
                        lba..lba + rng.u64(1..16),
                        2 * stamp + core as u64,
                        1 << 20,
                    );
                    channel.run(io).await.0.unwrap();
                }
            })
        });
        block_on(async {
            array.remove(&first).await.unwrap();
            array.add(&first).await.unwrap();
            for writer in writers {
                writer.await.unwrap();
            }
            array.start_scrub(Scrub::Check).unwrap();
            array.idle().await.unwrap();
            let scrub = array.status().scrub.unwrap();
            assert_eq!((scrub.mismatched_blocks, scrub.progress.done), (0, scrub.progress.total));
            array.disk().remove().await;
        });
    }
}
