//! Fused Compare and Write.

use bdev_core::{IoError, Op};

use crate::support::rig::{BLOCKS, TestDisk};
use crate::support::*;

fn compare(byte: u8) -> Cmd {
    Cmd::compare(5, &[byte; BLOCK]).fuse(1)
}

fn write(byte: u8) -> Cmd {
    Cmd::write(5, &[byte; BLOCK]).fuse(2)
}

fn run_pair(io: &mut Conn, pair: [Cmd; 2]) -> [u16; 2] {
    pair.map(|half| io.submit(half)).map(|cid| io.reply(cid).status)
}

#[test]
fn the_write_happens_only_if_the_compare_matches() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    assert_eq!(run_pair(&mut io, [compare(0), write(1)]), [SUCCESS; 2]);
    assert_eq!(run_pair(&mut io, [compare(1).by_r2t(), write(2).by_r2t()]), [SUCCESS; 2]);
    let refused = [COMPARE_FAILURE | DNR, FAILED_FUSED];
    assert_eq!(run_pair(&mut io, [compare(1), write(3)]), refused);
    rig.gate.fail_next(IoError::Os(5));
    assert_eq!(run_pair(&mut io, [compare(2), write(3)]), [READ_ERROR, FAILED_FUSED]);
    assert_eq!(rig.stored(5, BLOCK), [2; BLOCK]);
}

#[test]
fn a_pair_stays_together_when_another_writes_data_overtakes_its_own() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    for (lba, statuses, byte) in
        [(6, [SUCCESS; 2], 1), (5, [COMPARE_FAILURE | DNR, FAILED_FUSED], 9)]
    {
        io.ok(Cmd::write_zeroes(5, BLOCK));
        let other = io.solicit(Cmd::write(lba, &[9; BLOCK]).by_r2t());
        let (first, second) = (io.submit(compare(0)), io.solicit(write(1).by_r2t()));
        io.answer(other);
        assert_eq!(io.reply(other.cid).status, SUCCESS);
        assert!(!io.has_reply(first));
        io.answer(second);
        assert_eq!([first, second.cid].map(|cid| io.reply(cid).status), statuses);
        assert_eq!(rig.stored(5, BLOCK), [byte; BLOCK]);
    }
}

#[test]
fn the_second_halfs_data_may_come_first() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let [first, second] = [compare(0), write(1)].map(|half| io.solicit(half.by_r2t()));
    io.answer(second);
    io.answer(first);
    assert_eq!([first, second].map(|r2t| io.reply(r2t.cid).status), [SUCCESS; 2]);
    assert_eq!(rig.stored(5, BLOCK), [1; BLOCK]);
}

#[test]
fn a_write_from_another_reactor_cannot_land_between_the_halves() {
    let rig = Rig::new();
    let ((_admin, mut io), (_other_admin, mut other)) = (rig.host(HOST), rig.host(OTHER_HOST));
    rig.gate.hold(true);
    let pair = [compare(0), write(1)].map(|half| io.submit(half));
    rig.until(|| rig.gate.held() == 1);
    rig.gate.hold(false);
    let plain = other.submit(Cmd::write(5, &[2; BLOCK]));
    other.ok(Cmd::write(6, &[2; BLOCK]));
    assert_eq!(rig.gate.take_seen(), [(Op::Read, 5, 1), (Op::Write, 6, 1)]);
    rig.gate.release();
    assert_eq!(pair.map(|cid| io.reply(cid).status), [SUCCESS; 2]);
    assert_eq!(other.reply(plain).status, SUCCESS);
    assert_eq!(rig.stored(5, BLOCK), [2; BLOCK]);
}

#[test]
fn an_unpaired_half_fails_under_its_own_id() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let missing = MISSING_FUSED | DNR;
    assert_eq!(io.run(write(1)).status, missing);
    assert_eq!(run_pair(&mut io, [compare(0), Cmd::flush()]), [missing, SUCCESS]);
    assert_eq!(run_pair(&mut io, [compare(0).by_r2t(), Cmd::flush()]), [missing, SUCCESS]);
    assert_eq!(io.run(write(1)).status, missing, "its first half has gone");
    assert_eq!(rig.stored(5, BLOCK), [0; BLOCK]);

    let superseded = io.submit(compare(7));
    assert_eq!(run_pair(&mut io, [compare(0), write(1)]), [SUCCESS; 2]);
    assert_eq!(io.reply(superseded).status, missing);
}

#[test]
fn a_first_half_waits_30_seconds_for_its_second() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let ((_, flush), (cid, half)) = (io.capsule(Cmd::flush()), io.capsule(compare(0)));
    io.send(&[flush, half].concat());
    io.until(|io| !io.replies.is_empty());
    rig.pass(secs(29));
    io.poll();
    assert!(!io.has_reply(cid));
    rig.pass(secs(1));
    assert_eq!(io.reply(cid).status, MISSING_FUSED | DNR);
    io.ok(Cmd::flush());
}

#[test]
fn a_wrong_pair_fails_whole_and_never_reaches_the_disk() {
    let (rig, shared) = (Rig::new(), TestDisk::new(|info| info.shared = true));
    rig.subsystem.add_namespace(&shared.disk).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    assert_eq!(le(&admin.ok(Cmd::identify(1, 0)).data, 522, 2), 0, "FUSES, with a shared disk");
    let at = |command: Cmd, lba| command.field(40, 8, lba);
    let long = [Cmd::compare(5, &[0; 1024]).fuse(1), Cmd::write(5, &[1; 1024]).fuse(2)];
    for (what, pair, statuses) in [
        ("different blocks", [compare(0), at(write(1), 6)], [INVALID_FIELD; 2]),
        ("two writes", [write(1).fuse(1), write(1)], [INVALID_FIELD, FAILED_FUSED]),
        ("two compares", [compare(0), compare(0).fuse(2)], [FAILED_FUSED, INVALID_FIELD]),
        ("no namespace", [compare(0), write(1).nsid(3)], [FAILED_FUSED, INVALID_NAMESPACE]),
        ("short data", [compare(0).inline(&[0; 4]), write(1)], [SGL_LENGTH, FAILED_FUSED]),
        ("past the end", [at(compare(0), BLOCKS), at(write(1), u64::MAX)], [LBA_OUT_OF_RANGE; 2]),
        ("more than ACWU", long, [ATOMIC_UNIT_EXCEEDED; 2]),
        ("a shared disk", [compare(0).nsid(2), write(1).nsid(2)], [INVALID_FIELD; 2]),
    ] {
        let at_fault = |status| if status == FAILED_FUSED { status } else { status | DNR };
        assert_eq!(run_pair(&mut io, pair), statuses.map(at_fault), "{what}");
    }
    assert_eq!((rig.gate.take_seen(), shared.gate.take_seen()), (vec![], vec![]));
}

#[test]
fn a_pair_with_a_damaged_half_may_be_retried_whole() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.associate(Format::DIGESTS, Connect::ADMIN);
    let (first, (second, mut damaged)) = (io.submit(compare(0)), io.capsule(write(1)));
    damaged[100] ^= 1;
    io.send(&damaged);
    assert_eq!(
        [first, second].map(|cid| io.reply(cid).status),
        [FAILED_FUSED, TRANSIENT_TRANSPORT]
    );
    assert_eq!(run_pair(&mut io, [compare(0), write(1)]), [SUCCESS; 2]);
}
