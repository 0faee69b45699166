//! What the core does with one request: checks, flags, completion and counts.

use bdev_core::{Disk, DiskOptions, IoError, MallocDisk, NullDisk, Op};

use crate::rig::{BLOCK, BLOCKS, Core, filled, gated, ram, reactor, read, request, settle};

#[test]
fn a_bad_request_is_refused_and_never_reaches_the_disk() {
    let (gate, disk) = gated(ram(), |info| info.unmap = false);
    reactor().block_on(async {
        let channel = disk.channel().unwrap();
        for (op, lba, blocks, bytes, error) in [
            (Op::Write, BLOCKS, 1, BLOCK, IoError::OutOfRange),
            (Op::Write, BLOCKS - 1, 2, 2 * BLOCK, IoError::OutOfRange),
            (Op::Read, u64::MAX, 2, 2 * BLOCK, IoError::OutOfRange),
            (Op::WriteZeroes, 1, u64::MAX, 0, IoError::OutOfRange),
            (Op::Write, 0, 1 << 55, 0, IoError::OutOfRange),
            (Op::Write, 0, 0, 0, IoError::InvalidLength),
            (Op::WriteZeroes, 0, 0, 0, IoError::InvalidLength),
            (Op::Write, 0, 1, BLOCK + 1, IoError::InvalidLength),
            (Op::Compare, 0, 2, BLOCK, IoError::InvalidLength),
            (Op::Unmap, 0, 1, 0, IoError::Unsupported),
        ] {
            let mut io = channel.io(op, lba, blocks);
            io.push_buf(filled(bytes, 1));
            let (result, io) = channel.run(io).await;
            assert_eq!((result, io.data_len()), (Err(error), bytes), "{io:?}");
        }
        assert_eq!(gate.take_seen(), []);
        assert!(read(&channel, 0, BLOCKS).await.iter().all(|&byte| byte == 0));
    });
}

#[test]
fn a_read_only_disk_refuses_every_change() {
    let options = DiskOptions::new().read_only(true);
    let disk = Disk::with_options("ro", MallocDisk::new(512, 8).unwrap(), &options).unwrap();
    reactor().block_on(async {
        let channel = disk.channel().unwrap();
        for op in [Op::Write, Op::Unmap, Op::WriteZeroes] {
            assert_eq!(channel.run(request(&channel, op, 0, 1, 1)).await.0, Err(IoError::ReadOnly));
        }
        assert_eq!(channel.compare(0, filled(BLOCK, 0)).await.0, Ok(()));
        assert_eq!(channel.flush().await, Ok(()));
    });
}

#[test]
fn a_completion_never_runs_inside_submit() {
    let core = Core::new(&ram());
    core.submit(Op::Write, 0, 1, 1);
    core.submit(Op::Write, BLOCKS, 1, 2);
    assert_eq!(core.log.take(), []);
    settle(&[&core.reactor]);
    assert_eq!(core.log.take(), [(1, Ok(())), (2, Err(IoError::OutOfRange))]);
}

#[test]
fn fua_is_a_flush_after_the_last_piece_unless_the_disk_needs_none() {
    let pieces = [(Op::Write, 0, 2), (Op::Write, 2, 1)];
    for (volatile_cache, fua, flushed) in
        [(true, false, true), (true, true, false), (false, false, false)]
    {
        let (gate, disk) = gated(ram(), |info| {
            (info.volatile_cache, info.fua, info.max_transfer_blocks) = (volatile_cache, fua, 2);
        });
        let core = Core::new(&disk);
        gate.hold(true);
        core.reactor.enter(|| {
            let mut io = request(&core.channel, Op::Write, 0, 3, 1);
            io.set_fua(true);
            core.log.submit(&core.channel, io, 1);
        });
        settle(&[&core.reactor]);
        assert_eq!(gate.take_seen(), pieces);
        gate.fail_next(IoError::TimedOut);
        gate.release();
        settle(&[&core.reactor]);
        assert_eq!(gate.take_seen(), Vec::from_iter(flushed.then_some((Op::Flush, 0, 0))));
        assert_eq!(core.log.take(), [(1, if flushed { Err(IoError::TimedOut) } else { Ok(()) })]);
    }
}

#[test]
fn a_null_read_gives_zeroes_unless_waived_and_always_through_a_layer() {
    let null = Disk::new("null", NullDisk::new(512, 8)).unwrap();
    let (_, layered) = gated(null.clone(), |_| {});
    let (_, split) = gated(null.clone(), |info| info.max_transfer_blocks = 1);
    reactor().block_on(async {
        for (disk, waived, expected) in
            [(&null, false, 0), (&null, true, 9), (&layered, true, 0), (&split, true, 0)]
        {
            let channel = disk.channel().unwrap();
            let mut io = request(&channel, Op::Read, 0, 2, 9);
            if waived {
                io.waive_fill();
            }
            let (result, mut io) = channel.run(io).await;
            assert_eq!(result, Ok(()));
            assert!(io.segments().flatten().all(|&byte| byte == expected));

            io.reuse(Op::Read, 0, 2);
            let (_, io) = channel.run(io).await;
            assert!(io.segments().flatten().all(|&byte| byte == 0), "the waiver was reused");
        }
    });
}

#[test]
fn statistics_add_up_over_open_and_closed_channels_and_count_a_split_request_once() {
    let (_, disk) = gated(ram(), |info| info.max_transfer_blocks = 1);
    let (a, b) = (Core::new(&disk), Core::new(&disk));
    a.submit(Op::Write, 0, 3, 1);
    b.submit(Op::Write, 8, 2, 2);
    b.submit(Op::Write, BLOCKS, 1, 3);
    b.submit(Op::Compare, 8, 1, 4);
    a.submit(Op::Flush, 0, 0, 5);
    settle(&[&a.reactor, &b.reactor]);
    let counts = |op| {
        let stats = disk.stats().of(op);
        [stats.requests, stats.blocks, stats.errors]
    };
    let all = || [Op::Write, Op::Compare, Op::Flush, Op::Read].map(counts);
    let expected = [[2, 5, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0]];
    assert_eq!(all(), expected);
    drop(b);
    assert_eq!(all(), expected);
}
