//! The driver with no reactor.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake};
use std::thread;
use std::time::{Duration, Instant};

use bdev_core::{IoError, Op, Ticket};
use dma_buffer::Pool;
use futures_lite::FutureExt;
use futures_lite::future::{block_on, poll_once};
use nvme_host::{ErrorKind, Options, QueuePair, RawCommand};
use nvme_model::{Event, Fault, Model};
use nvme_pcie::Drive;
use nvme_pcie::internal::{open_function, queue_memory};
use nvme_spec::Nsid;
use safety_rig::{assert_panics, panic_when_logged};

use crate::rig::{BLOCK, drive, pattern};

/// The model has a thread only while the drive opens.
fn open(model: &Model) -> Drive {
    let _running = model.run_in_thread();
    open_function(model.function(), &Options::new()).unwrap()
}

fn start(queue: &QueuePair, op: Op, lba: u64, data: &[u8]) -> Ticket {
    let mut buf = Pool::new(4 << 20).try_alloc(data.len()).unwrap();
    buf.copy_from_slice(data);
    let mut io = queue.io(op, lba, (data.len() / BLOCK) as u64);
    io.push_buf(buf);
    queue.run(1, io)
}

#[test]
fn requests_of_every_kind_are_checked_split_and_carried_out() {
    let model = drive().seed(1).build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    let (queue, data) = (drive.queue_pair().unwrap(), pattern(1, (1 << 20) + BLOCK));
    drive.wait(start(&queue, Op::Write, 1, &data)).0.unwrap();
    let (result, io) = drive.wait(start(&queue, Op::Read, 1, &vec![0; data.len()]));
    assert!(result.is_ok() && io.segments().eq([&data[..]]));

    let bare = |nsid, op, lba, blocks| drive.wait(queue.run(nsid, queue.io(op, lba, blocks))).0;
    assert_eq!(bare(1, Op::WriteZeroes, 2, 1), Ok(()));
    assert_eq!(bare(1, Op::Flush, 0, 0), Ok(()));
    assert_eq!(bare(1, Op::Read, 0, 1), Err(IoError::InvalidLength));
    assert_eq!(bare(1, Op::Unmap, 0, 0), Err(IoError::InvalidLength));
    assert_eq!(bare(1, Op::Unmap, u64::MAX, 2), Err(IoError::OutOfRange));
    assert_eq!(bare(9, Op::Flush, 0, 0), Err(IoError::Removed));
    let read = RawCommand::new(2, 1).dword(10, 1).dword(12, 1).data(vec![0; 2 * BLOCK]);
    assert!(
        drive.wait(queue.command(read)).unwrap().data == [&data[..BLOCK], &[0; BLOCK]].concat()
    );

    drive.close().unwrap();
    assert!(model.is_released() && model.history().contains(&Event::ShutdownComplete));
    assert_eq!(model.violations(), [""; 0]);
}

#[test]
fn queues_pin_nearly_what_is_set_aside_for_them_and_no_more() {
    let model = drive().mdts(0).build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    let queues = [(); 3].map(|()| drive.queue_pair().unwrap());
    for queue in &queues {
        drive.wait(queue.run(1, queue.io(Op::Unmap, 0, 8))).0.unwrap();
    }
    let (pinned, allowed) = (model.iommu().mapped_bytes() as u64, queue_memory(&Options::new(), 3));
    assert!((allowed * 9 / 10..=allowed).contains(&pinned), "{pinned} bytes of {allowed}");
}

#[test]
fn buffers_that_the_drive_cannot_take_are_refused() {
    let model = drive().build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    let (queue, pool) = (drive.queue_pair().unwrap(), Pool::new(1 << 20));
    let mut io = queue.io(Op::Read, 0, 2);
    (0..2).for_each(|_| io.push_buf(pool.try_alloc(BLOCK).unwrap()));
    assert_eq!(drive.wait(queue.run(1, io)).0, Err(IoError::InvalidLength));
    drive.wait(start(&queue, Op::Read, 0, &[0; BLOCK])).0.unwrap();
    assert_eq!((model.counters().io_commands, model.violations()), (1, vec![]));
}

#[test]
fn a_view_is_read_exactly_or_refused_wherever_it_starts() {
    let model = drive().build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    let (queue, pool, data) = (drive.queue_pair().unwrap(), Pool::new(8192), pattern(1, BLOCK));
    model.write(Nsid(1), 0, &data);
    // The first has the pool mapped, which opens the quick way to the others.
    for start in [0, 1, 2, 4, 4094, 4092] {
        let (mut parent, mut buf) = (queue.io(Op::Read, 0, 16), pool.try_alloc(8192).unwrap());
        buf.fill(0);
        parent.push_buf(buf);
        let (ticket, mut fan) = (parent.ticket(), parent.fan_out());
        queue.submit(1, fan.child(start..start + BLOCK, 0, 1));
        fan.finish();
        let (result, parent) = drive.wait(ticket);
        let mut expected = vec![0; 8192];
        match start % 4 {
            0 => expected[start..][..BLOCK].copy_from_slice(&data),
            // A drive may ignore the low bits of an address, and so write to a sibling's bytes.
            _ => assert_eq!(result, Err(IoError::InvalidLength)),
        }
        assert!(parent.segments().eq([&expected[..]]), "at {start}: {result:?}");
    }
    assert_eq!(model.violations(), [""; 0]);
}

/// A drive that nothing stops, with a raw command and then a read of the pool's only buffer hung.
fn unstoppable() -> (Model, Drive, Rc<QueuePair>, Pool, impl Future + Unpin) {
    let (model, pool) = (drive().build(), Pool::new(4096));
    let drive = open(&model);
    let queue = drive.queue_pair().unwrap();
    let hang = |count| {
        model.inject(Fault::Hang { abortable: false });
        while model.counters().hung < count {
            model.step();
            drive.poll(Instant::now());
        }
    };
    let raw = Box::pin(queue.command(RawCommand::new(2, 1).data(vec![0; BLOCK])));
    hang(1);
    let mut io = queue.io(Op::Read, 0, 1);
    io.push_buf(pool.try_alloc(BLOCK).unwrap());
    queue.submit(1, io);
    hang(2);
    let faults = [Fault::StuckReady, Fault::BusMasterFails, Fault::ResetFails];
    faults.into_iter().for_each(|fault| model.inject(fault));
    (model, drive, queue, pool, raw)
}

#[test]
fn what_a_drive_can_still_reach_is_not_freed_when_the_logger_panics() {
    let (model, _drive, queue, pool, _raw) = unstoppable();
    let mapped = model.iommu().mapped_bytes();
    panic_when_logged("cannot be stopped", || drop(queue));
    assert_eq!((pool.usage().in_use, model.iommu().mapped_bytes()), (4096, mapped));
}

#[test]
fn what_a_drive_can_still_reach_is_not_freed_when_a_waker_panics() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("a waker has failed");
        }
    }
    let (_model, _drive, queue, pool, mut raw) = unstoppable();
    assert!(raw.poll(&mut Context::from_waker(&Arc::new(Panics).into())).is_pending());
    assert_panics(|| drop(queue));
    assert_eq!(pool.usage().in_use, 4096);
}

#[test]
fn recovery_runs_on_the_callers_polls_and_clock() {
    let model = drive().ready_after(3).build();
    let drive = open(&model);
    let queue = drive.queue_pair().unwrap();
    model.write(Nsid(1), 0, &pattern(1, BLOCK));
    model.inject(Fault::Hang { abortable: false });
    let mut read = start(&queue, Op::Read, 0, &[0; BLOCK]);
    let times = (0..2000).map(|turn| Instant::now() + Duration::from_millis(50) * turn);
    let ended = times.map(|now| (model.step(), drive.poll(now))).position(|(_, ended)| ended == 1);
    assert!(ended.is_some_and(|turns| turns > 1000), "{ended:?}");
    let (result, io) = block_on(poll_once(&mut read)).unwrap();
    assert!(result.is_ok() && io.segments().eq([&pattern(1, BLOCK)[..]]));
    assert_eq!((model.counters().resets, model.violations()), (1, vec![]));
}

#[test]
fn other_threads_poll_queue_pairs_of_their_own_through_resets() {
    let model = drive().seed(2).build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    let work = |lba: u64| {
        let controller = drive.controller().clone();
        thread::spawn(move || {
            let queue = QueuePair::new(&controller).unwrap();
            for round in 0..20 {
                let write = start(&queue, Op::Write, lba + round, &pattern(lba + round, BLOCK));
                while queue.poll(Instant::now()) == 0 {
                    thread::yield_now();
                }
                block_on(write).0.unwrap();
            }
        })
    };
    let threads = [work(0), work(20)];
    for _ in 0..3 {
        drive.wait(drive.controller().reset()).unwrap();
    }
    while !threads.iter().all(|thread| thread.is_finished()) {
        drive.poll(Instant::now());
        thread::yield_now();
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
    let mut stored = vec![0; 40 * BLOCK];
    model.read(Nsid(1), 0, &mut stored);
    assert!(stored == Vec::from_iter((0..40).flat_map(|lba| pattern(lba, BLOCK))));
    assert_eq!(model.violations(), [""; 0]);
}

#[test]
fn dropping_the_drive_stops_dma_and_releases_it_although_a_queue_pair_is_forgotten() {
    let model = drive().build();
    let drive = open(&model);
    let queue = drive.queue_pair().unwrap();
    model.inject(Fault::Hang { abortable: false });
    let _read = start(&queue, Op::Read, 0, &[0; BLOCK]);
    while model.counters().hung == 0 {
        model.step();
        drive.poll(Instant::now());
    }
    std::mem::forget(queue);
    drop(drive);
    assert!(model.is_released() && model.history().contains(&Event::Disabled));
    assert_eq!(model.violations(), [""; 0]);
}

#[test]
fn closing_fails_if_the_drive_has_not_saved_its_cache() {
    let model = drive().build();
    let (drive, _running) = (open(&model), model.run_in_thread());
    model.inject(Fault::Fatal);
    let error = drive.close().unwrap_err();
    assert!(error.to_string().contains("a power cut may lose"), "{error}");
    assert!(model.is_released());
}

#[test]
fn a_wrong_address_is_named() {
    let error = Drive::open("ssd0", &Options::new()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidInput && error.to_string().contains("ssd0"),
        "{error}"
    );
}
