//! Requests that become several.

use std::io;

use bdev_core::internal::Gate;
use bdev_core::{Bdev, BdevInfo, Channel, Disk, DiskChannel, Io, IoError, Op};

use crate::rig::{BLOCK, Core, gated, ram, reactor, read, request, settle};

struct Mirror([Disk; 2]);
struct MirrorChannel([DiskChannel; 2]);

impl Bdev for Mirror {
    fn info(&self) -> BdevInfo {
        self.0[0].info()
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(MirrorChannel(self.0.each_ref().map(|disk| disk.channel().unwrap()))))
    }
}

impl Channel for MirrorChannel {
    fn submit(&self, io: Io) {
        if io.op() == Op::Read {
            return self.0[0].submit(io);
        }
        let (len, lba, blocks) = (io.data_len(), io.lba(), io.blocks());
        let mut fan = io.fan_out();
        self.0.iter().for_each(|leg| leg.submit(fan.child(0..len, lba, blocks)));
        fan.finish();
    }
}

fn mirror() -> ([Gate; 2], [Disk; 2], Core) {
    let [(left_gate, left), (right_gate, right)] = [(); 2].map(|()| gated(ram(), |_| {}));
    let disk = Disk::new("mirror", Mirror([left.clone(), right.clone()])).unwrap();
    ([left_gate, right_gate], [left, right], Core::new(&disk))
}

#[test]
fn a_mirrored_write_lands_on_both_legs_and_completes_after_the_slower() {
    let (gates, legs, core) = mirror();
    gates[1].hold(true);
    core.submit(Op::Write, 3, 2, 7);
    settle(&[&core.reactor]);
    assert_eq!(core.log.take(), []);
    gates[1].release();
    settle(&[&core.reactor]);
    assert_eq!(core.log.take(), [(7, Ok(()))]);
    for leg in legs {
        let stored = core.reactor.block_on(async { read(&leg.channel().unwrap(), 3, 2).await });
        assert_eq!(stored, [7; 2 * BLOCK]);
    }
}

#[test]
fn the_first_failure_wins_but_only_once_every_child_is_back() {
    let (gates, _, core) = mirror();
    gates[0].fail_next(IoError::NoSpace);
    gates[1].fail_next(IoError::TimedOut);
    core.submit(Op::Write, 0, 1, 1);
    gates[0].fail_next(IoError::Nvme(0x280));
    gates[1].hold(true);
    core.submit(Op::Write, 0, 1, 2);
    settle(&[&core.reactor]);
    assert_eq!(core.log.take(), [(1, Err(IoError::NoSpace))]);
    gates[1].release();
    settle(&[&core.reactor]);
    assert_eq!(core.log.take(), [(2, Err(IoError::Nvme(0x280)))]);
}

#[test]
fn a_dropped_child_or_an_unfinished_fan_out_aborts_the_parent() {
    reactor().block_on(async {
        let channel = ram().channel().unwrap();
        for drop_child in [true, false] {
            let mut io = request(&channel, Op::Write, 0, 1, 1);
            let ticket = io.ticket();
            let mut fan = io.fan_out();
            let child = fan.child(0..BLOCK, 0, 1);
            if drop_child {
                drop(child);
                fan.finish();
            } else {
                channel.submit(child);
                drop(fan);
            }
            assert_eq!(ticket.await.0, Err(IoError::Aborted));
        }
    });
}

fn with_children(op: Op, misuse: impl FnOnce(Io)) {
    reactor().enter(|| {
        let mut fan = request(&ram().channel().unwrap(), op, 0, 1, 1).fan_out();
        let _first = fan.child(0..BLOCK, 0, 1);
        misuse(fan.child(0..BLOCK, 0, 1));
    });
}

#[test]
#[should_panic = "a read's children overlap"]
fn two_reads_cannot_share_bytes() {
    with_children(Op::Read, drop);
}

#[test]
#[should_panic = "only a read's data may be changed"]
fn a_child_cannot_change_bytes_that_it_shares() {
    with_children(Op::Write, |mut child| child.copy_from(0, &[0]));
}

#[test]
#[should_panic = "only a request's originator"]
fn a_child_cannot_turn_into_a_read() {
    with_children(Op::Write, |mut child| child.reuse(Op::Read, 0, 1));
}
