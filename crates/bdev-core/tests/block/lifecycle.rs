//! Growing and removing a disk that is in use.

use std::sync::mpsc;

use bdev_core::{Disk, DiskEvent, FileOptions, IoError, NullDisk, Op};
use futures_lite::future::{block_on, zip};
use reactor_runtime::{Options, Placement, Runtime};

use crate::rig::{BLOCK, Core, Scratch, filled, gated, now, ram, request, settle};

#[test]
fn growth_reaches_every_channel_and_watcher_while_requests_are_in_flight() {
    let (gate, disk) = gated(Disk::new("null", NullDisk::new(512, 8)).unwrap(), |_| {});
    let (a, b, mut watch) = (Core::new(&disk), Core::new(&disk), disk.watch());
    gate.hold(true);
    a.submit(Op::Write, 7, 1, 1);
    a.submit(Op::Write, 8, 1, 2);
    assert_eq!(now(watch.next()), None);
    block_on(disk.grow(16)).unwrap();
    b.submit(Op::Write, 15, 1, 3);
    b.submit(Op::Write, 16, 1, 4);
    gate.release();
    settle(&[&a.reactor, &b.reactor]);
    assert_eq!(a.log.take(), [(2, Err(IoError::OutOfRange)), (1, Ok(()))]);
    assert_eq!(b.log.take(), [(4, Err(IoError::OutOfRange)), (3, Ok(()))]);
    assert_eq!(now(watch.next()), Some(DiskEvent::Resized(16)));
    assert!(block_on(disk.grow(15)).unwrap_err().to_string().contains("would lose data"));
    assert_eq!(disk.info().blocks, 16);
}

#[test]
fn removal_waits_for_every_channel_and_each_request_completes_once() {
    for lost in [false, true] {
        let (gate, disk) = gated(ram(), |info| info.max_transfer_blocks = 1);
        let (a, b, mut watch) = (Core::new(&disk), Core::new(&disk), disk.watch());
        let settle = || settle(&[&a.reactor, &b.reactor]);
        let mut lock = Box::pin(disk.lock(20..21));
        assert!(now(&mut lock).is_none());
        settle();
        let _lock = now(lock).unwrap().unwrap();
        gate.hold(true);
        a.submit(Op::Write, 0, 3, 1);
        b.submit(Op::Read, 0, 1, 2);
        b.submit(Op::Write, 20, 1, 3);

        let (mut first, mut second) = (Box::pin(disk.remove()), Box::pin(disk.remove()));
        if lost {
            gate.lose()
        } else {
            assert!(now(&mut first).is_none())
        }
        settle();
        a.submit(Op::Flush, 0, 0, 4);
        settle();
        assert_eq!(now(watch.next()), Some(DiskEvent::Removed));
        assert_eq!(a.log.take(), [(4, Err(IoError::Removed))]);
        assert_eq!(b.log.take(), [(3, Err(IoError::Removed))]);

        gate.release();
        crate::rig::settle(&[&a.reactor]);
        assert_eq!((now(&mut first), now(&mut second)), (None, None));
        settle();
        assert_eq!((now(second), now(first)), (Some(()), Some(())));
        assert_eq!((a.log.take(), b.log.take()), (vec![(1, Ok(()))], vec![(2, Ok(()))]));
        assert!(a.reactor.enter(|| disk.channel()).is_err());
        assert_eq!(now(disk.lock(0..1)).unwrap().unwrap_err(), IoError::Removed);
    }
}

#[test]
fn a_channel_that_outlives_its_reactor_does_not_hold_up_removal() {
    let (gate, disk) = gated(ram(), |_| {});
    let core = Core::new(&disk);
    gate.hold(true);
    core.submit(Op::Write, 0, 1, 1);
    drop(core.reactor);
    assert_eq!(now(disk.remove()), Some(()));
    drop(core.channel);
}

#[test]
fn a_file_grows_and_goes_under_load_from_two_threads_and_is_then_free() {
    let scratch = Scratch::new();
    let disk = scratch.open(&FileOptions::new().size(64 * BLOCK as u64));
    let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new()).unwrap();
    let (report, reports) = mpsc::channel();
    let load = |reactor: &reactor_runtime::Handle| {
        let (disk, report) = (disk.clone(), report.clone());
        reactor.spawn(move || async move {
            let channel = disk.channel().unwrap();
            let (mut written, mut largest) = (0, 0);
            loop {
                let blocks = disk.info().blocks;
                let write = |back| channel.run(request(&channel, Op::Write, blocks - back, 1, 7));
                for ticket in (1..=16).map(write).collect::<Vec<_>>() {
                    match ticket.await.0 {
                        Ok(()) => written += 1,
                        error => assert_eq!(error, Err(IoError::Removed)),
                    }
                }
                if std::mem::replace(&mut largest, blocks) != blocks {
                    report.send(blocks).unwrap();
                }
                if channel.read(0, filled(BLOCK, 0)).await.0 == Err(IoError::Removed) {
                    return written;
                }
            }
        })
    };
    let loads: Vec<_> = runtime.reactors().iter().map(load).collect();
    for blocks in [64, 128, 256] {
        block_on(disk.grow(blocks)).unwrap();
        assert_eq!([reports.recv(), reports.recv()], [Ok(blocks); 2]);
    }
    block_on(zip(disk.remove(), disk.remove()));
    assert_eq!(scratch.open(&FileOptions::new()).info().blocks, 256);
    let written: u64 = loads.into_iter().map(|load| load.wait().unwrap()).sum();
    assert_eq!(disk.stats().of(Op::Write).requests, written);
    assert!(std::fs::read(scratch.path()).unwrap().ends_with(&[7; 16 * BLOCK]));
}

#[test]
fn a_disk_names_its_owner_for_as_long_as_the_claim_lasts() {
    let disk = ram();
    let claim = disk.claim("array0").unwrap();
    assert_eq!(disk.claimed_by().as_deref(), Some("array0"));
    drop(claim);
    assert_eq!(disk.claimed_by(), None);
}
