//! The commands of an I/O queue.

use std::sync::{Arc, Mutex};

use bdev_core::{Bdev, BdevInfo, Channel, Disk, Io, IoError, Op};
use reactor_runtime::{Backend, Options};

use crate::support::command::{CC, IN_CAPSULE};
use crate::support::rig::{BLOCKS, TestDisk};
use crate::support::*;

#[test]
fn every_size_is_stored_and_read_back_on_either_backend() {
    for options in [Options::new(), Options::new().backend(Backend::Epoll)] {
        let rig = Rig::with_options(2, 16 * MIB, options);
        let (_admin, mut io) = rig.host(HOST);
        for len in [512, 1536, 4096, 16 * KIB, 16 * KIB + 512, 128 * KIB, MIB + 512, 4 * MIB] {
            let (lba, data) = (BLOCKS - (len / BLOCK) as u64, pattern(len as u64, len));
            io.ok(Cmd::write(lba, &data));
            assert!(rig.stored(lba, len) == data, "{len} bytes");
            assert!(io.ok(Cmd::read(lba, len)).data == data, "{len} bytes");
        }
    }
}

#[test]
fn compare_finds_one_wrong_bit_and_changes_nothing() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    for len in [BLOCK, 64 * KIB] {
        let mut data = pattern(1, len);
        io.ok(Cmd::write(3, &data));
        io.ok(Cmd::compare(3, &data));
        data[len - 1] ^= 1;
        assert_eq!(io.run(Cmd::compare(3, &data)).status, COMPARE_FAILURE | DNR);
        assert!(rig.stored(3, len) == pattern(1, len));
    }
}

#[test]
fn erasing_touches_exactly_the_blocks_named() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let many: Vec<_> = (0..256).map(|index| (2 * index, 1)).collect();
    let few = vec![(1, 2), (9, 0), (40, 17)];
    for (command, ranges) in [
        (Cmd::write_zeroes(5, 3 * BLOCK), vec![(5, 3)]),
        (Cmd::write_zeroes(5, 30 * BLOCK).field(51, 1, 2), vec![(5, 30)]),
        (Cmd::deallocate(&few), few.clone()),
        (Cmd::deallocate(&few).by_r2t(), few.clone()),
        (Cmd::deallocate(&few).sgl(IN_CAPSULE, 0, 48), few.clone()),
        (Cmd::deallocate(&many), many),
        // Hints, without the Deallocate attribute.
        (Cmd::deallocate(&few).cdw(11, 0b11), vec![]),
    ] {
        let mut expected = pattern(1, 512 * BLOCK);
        io.ok(Cmd::write(0, &expected));
        io.ok(command);
        for &(lba, blocks) in &ranges {
            expected[lba as usize * BLOCK..][..blocks as usize * BLOCK].fill(0);
        }
        assert!(rig.stored(0, expected.len()) == expected, "{ranges:?}");
    }
}

#[test]
fn deallocate_is_only_advice_to_a_disk_that_cannot_unmap() {
    let (rig, plain) = (Rig::new(), TestDisk::new(|info| info.unmap = false));
    rig.subsystem.add_namespace(&plain.disk).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    io.ok(Cmd::deallocate(&[(0, 8)]).nsid(2));
    assert_eq!(plain.gate.take_seen(), []);
    let dlfeat = [1, 2].map(|nsid| admin.ok(Cmd::identify(0, nsid)).data[33]);
    assert_eq!(dlfeat, [0b1001, 0], "only a disk that unmaps may promise zeroes");
}

#[test]
fn wrong_commands_get_the_specifications_status_and_never_reach_the_disk() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let (write, read) = (|lba| Cmd::write(lba, &[1; 2 * BLOCK]), |lba| Cmd::read(lba, 2 * BLOCK));
    let mut cases = vec![
        ("Write Uncorrectable", Cmd::new(0x04).nsid(1), INVALID_OPCODE),
        ("a vendor's command", Cmd::new(0x81).nsid(1).data(&[1; BLOCK]), INVALID_OPCODE),
        ("Property Get", Cmd::get(CC), INVALID_OPCODE),
        ("a PRP", write(0).field(1, 1, 0), INVALID_FIELD),
        ("a reserved FUSE", write(0).fuse(3), INVALID_FIELD),
        ("more than MDTS", Cmd::read(0, 4 * MIB + BLOCK), INVALID_FIELD),
        ("65,536 blocks", Cmd::read(0, 32 * MIB), INVALID_FIELD),
        ("too little data", write(0).inline(&[1; BLOCK]), SGL_LENGTH),
        ("too much data", write(0).inline(&[1; 3 * BLOCK]), SGL_LENGTH),
        ("too little to fetch", write(0).by_r2t().room(BLOCK), SGL_LENGTH),
        ("too little room", read(0).room(BLOCK), SGL_LENGTH),
        ("an empty capsule", write(0).by_r2t().sgl(IN_CAPSULE, 0, 2 * BLOCK), SGL_LENGTH),
        ("an SGL that overhangs", write(0).sgl(IN_CAPSULE, 4, 2 * BLOCK), SGL_LENGTH),
        ("an offset outside", write(0).sgl(IN_CAPSULE, u64::MAX, 2 * BLOCK), SGL_OFFSET),
        ("data that its SGL denies", write(0).room(2 * BLOCK), SGL_TYPE),
        ("a read with data", read(0).data(&[1; 2 * BLOCK]), SGL_TYPE),
        ("a host address", read(0).sgl(0x00, 0, 2 * BLOCK), SGL_TYPE),
        ("a keyed SGL", read(0).sgl(0x40, 0, 2 * BLOCK), SGL_TYPE),
        ("too few ranges", Cmd::deallocate(&[(0, 1); 2]).sgl(IN_CAPSULE, 0, 16), SGL_LENGTH),
        ("too few to fetch", Cmd::deallocate(&[(0, 1); 2]).by_r2t().room(16), SGL_LENGTH),
        ("a flush of no namespace", Cmd::flush().nsid(2), INVALID_NAMESPACE),
    ];
    let all = |lba| {
        let (zeroes, compare) = (Cmd::write_zeroes(lba, 1024), Cmd::compare(lba, &[0; 1024]));
        let deallocate = Cmd::deallocate(&[(0, 8), (lba, 2)]);
        [read(lba), write(lba), write(lba).by_r2t(), zeroes, compare, deallocate]
    };
    for lba in [BLOCKS - 1, BLOCKS, 1 << 55, u64::MAX] {
        cases.extend(all(lba).map(|command| ("past the end", command, LBA_OUT_OF_RANGE)));
    }
    for nsid in [0, 2, 1025, u32::MAX] {
        cases.extend(all(0).map(|command| ("no namespace", command.nsid(nsid), INVALID_NAMESPACE)));
    }
    for (index, (what, command, status)) in cases.into_iter().enumerate() {
        assert_eq!(io.run(command).status, status | DNR, "case {index}: {what}");
    }
    assert_eq!(rig.gate.take_seen(), []);
    assert!(io.ok(read(0)).data == [0; 2 * BLOCK]);
}

#[test]
fn a_read_only_namespace_refuses_every_change() {
    let (rig, fixed) = (Rig::new(), TestDisk::new(|info| info.read_only = true));
    rig.subsystem.add_namespace(&fixed.disk).unwrap();
    let (_admin, mut io) = rig.host(HOST);
    for command in
        [Cmd::write(0, &[1; BLOCK]), Cmd::write_zeroes(0, BLOCK), Cmd::deallocate(&[(0, 1)])]
    {
        assert_eq!(io.run(command.nsid(2)).status, WRITE_PROTECTED | DNR);
    }
    assert_eq!(fixed.gate.take_seen(), []);
    io.ok(Cmd::read(0, BLOCK).nsid(2));
    io.ok(Cmd::flush().nsid(2));
}

#[test]
fn a_flush_reaches_one_disk_or_all_and_reports_their_failure() {
    let (rig, second) = (Rig::new(), TestDisk::new(|_| ()));
    rig.subsystem.add_namespace(&second.disk).unwrap();
    let (_admin, mut io) = rig.host(HOST);
    let seen = || [&rig.gate, &second.gate].map(|gate| gate.take_seen());
    io.ok(Cmd::flush().nsid(2));
    assert_eq!(seen(), [vec![], vec![(Op::Flush, 0, 0)]]);
    io.ok(Cmd::flush().nsid(u32::MAX));
    assert_eq!(seen(), [[(Op::Flush, 0, 0)]; 2]);
    for nsid in [2, u32::MAX] {
        second.gate.fail_next(IoError::Os(5));
        assert_eq!(io.run(Cmd::flush().nsid(nsid)).status, WRITE_FAULT);
    }
}

/// Honours FUA itself, and notes whether each change asked for it.
#[derive(Clone, Default)]
struct FuaDisk(Arc<Mutex<Vec<bool>>>);

impl Bdev for FuaDisk {
    fn info(&self) -> BdevInfo {
        let mut info = BdevInfo::new(BLOCK as u32, BLOCKS);
        (info.fua, info.compare) = (true, true);
        info
    }

    fn open_channel(&self) -> std::io::Result<Box<dyn Channel>> {
        Ok(Box::new(self.clone()))
    }
}

impl Channel for FuaDisk {
    fn submit(&self, io: Io) {
        self.0.lock().unwrap().extend((io.op() == Op::Write).then(|| io.fua()));
        io.complete(Ok(()));
    }
}

#[test]
fn fua_reaches_the_disk_as_a_flag_or_as_a_flush() {
    let (rig, native) = (Rig::new(), FuaDisk::default());
    rig.subsystem.add_namespace(&Disk::new("fua", native.clone()).unwrap()).unwrap();
    let (_admin, mut io) = rig.host(HOST);
    let write = || Cmd::write(4, &[1; BLOCK]);
    io.ok(write().nsid(2));
    io.ok(write().nsid(2).fua());
    io.ok(write().nsid(2).fua().by_r2t());
    io.submit(Cmd::compare(4, &[0; BLOCK]).nsid(2).fuse(1));
    io.ok(write().nsid(2).fua().fuse(2));
    assert_eq!(*native.0.lock().unwrap(), [false, true, true, true]);

    for (command, op) in [(write(), Op::Write), (Cmd::write_zeroes(4, BLOCK), Op::WriteZeroes)] {
        io.ok(command.clone());
        assert_eq!(rig.gate.take_seen(), [(op, 4, 1)]);
        io.ok(command.fua());
        assert_eq!(rig.gate.take_seen(), [(op, 4, 1), (Op::Flush, 0, 0)]);
    }
}

#[test]
fn a_disks_failure_fails_one_command_and_enters_the_error_log() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    let write = |lba| Cmd::write(lba, &[1; BLOCK]);
    let cases = [
        (Cmd::read(1, BLOCK), IoError::Os(5), READ_ERROR),
        (write(2), IoError::Os(5), WRITE_FAULT),
        (Cmd::compare(3, &[0; BLOCK]), IoError::Os(5), READ_ERROR),
        (write(4), IoError::NoSpace, CAPACITY_EXCEEDED | DNR),
        (write(5), IoError::TimedOut, INTERNAL_ERROR),
        (Cmd::read(6, BLOCK), IoError::Nvme(0x282), 0x282),
    ];
    for (count, (command, error, status)) in (1..).zip(cases) {
        rig.gate.fail_next(error);
        let reply = io.run(command);
        assert_eq!(reply.status, status, "{error}");
        let entry = admin.ok(Cmd::log(0x01, 0, 64)).data;
        let fields = [(0, 8), (8, 2), (10, 2), (12, 2), (16, 8), (24, 4)];
        let expected = [count, 1, reply.cid.into(), u64::from(status) << 1, count, 1];
        assert_eq!(fields.map(|(offset, len)| le(&entry, offset, len)), expected);
    }
    rig.gate.fail_next(IoError::Os(5));
    assert_eq!(io.run(Cmd::deallocate(&[(0, 1), (8, 1)])).status, WRITE_FAULT);
    assert!(io.ok(Cmd::read(0, 4096)).data == [0; 4096]);
}
