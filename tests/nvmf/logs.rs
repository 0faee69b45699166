//! The log pages of an I/O controller.

use bdev_core::IoError;

use crate::support::rig::null_disk;
use crate::support::*;

/// The indices of the 4-byte entries that have any bit of `mask`.
fn entries_with(mask: u64, table: &[u8]) -> Vec<u8> {
    (0..=255).filter(|&index| le(table, 4 * usize::from(index), 4) & mask != 0).collect()
}

#[test]
fn the_logs_features_and_commands_that_are_listed_are_those_that_work() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    let working = |conn: &mut Conn, command: &dyn Fn(u8) -> Cmd, unknown: u16| -> Vec<u8> {
        (0..=255).filter(|&id| conn.run(command(id)).status != unknown | DNR).collect()
    };
    let logs = entries_with(1, &admin.ok(Cmd::log(0x00, 0, 1024)).data);
    assert_eq!(logs, [0x00, 0x01, 0x02, 0x03, 0x04, 0x05, 0x0c, 0x12, 0x80]);
    assert_eq!(working(&mut admin, &|id| Cmd::log(id, 0, 512), INVALID_LOG), logs);

    let features = entries_with(1, &admin.ok(Cmd::log(0x12, 0, 1024)).data);
    assert_eq!(working(&mut admin, &|id| Cmd::get_feature(id.into(), 3), INVALID_FIELD), features);

    // Fabrics commands are not listed, so their opcode gets a type that does not exist.
    let command = |opcode| Cmd::new(opcode).field(4, 1, 0x7f);
    let effects = admin.ok(Cmd::log(0x05, 0, 4096)).data;
    assert_eq!(working(&mut io, &command, INVALID_OPCODE), entries_with(1, &effects[1024..]));
    assert_eq!(entries_with(2, &effects[1024..]), [0x01, 0x08, 0x09], "those that change blocks");
    // An event request is answered only if there is an event.
    admin.ok(Cmd::set_feature(0x0b, 1 << 8));
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    assert_eq!(working(&mut admin, &command, INVALID_OPCODE), entries_with(1, &effects));
}

#[test]
fn health_counts_commands_and_thousands_of_sectors_rounded_up() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    io.ok(Cmd::write(0, &vec![1; 1000 * BLOCK]));
    io.ok(Cmd::write(0, &[1; BLOCK]).nsid(2));
    (0..3).for_each(|_| drop(io.ok(Cmd::read(0, 1000 * BLOCK).nsid(2))));
    for (nsid, expected) in [(1, [0, 1, 0, 1]), (2, [3, 1, 3, 1]), (u32::MAX, [3, 2, 3, 2])] {
        let log = admin.ok(Cmd::log(0x02, 0, 512).nsid(nsid)).data;
        // Data units read and written, and then commands.
        assert_eq!([32, 48, 64, 80].map(|offset| le(&log, offset, 8)), expected, "NSID {nsid}");
        assert_eq!((log[0], log[3]), (0, 100), "no warning, and all spare capacity");
    }
}

#[test]
fn the_error_log_keeps_the_latest_64_newest_first() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    for lba in 1..=70 {
        rig.gate.fail_next(IoError::Os(5));
        assert_eq!(io.run(Cmd::read(lba, BLOCK)).status, READ_ERROR);
    }
    let log = admin.ok(Cmd::log(0x01, 0, 65 * 64)).data;
    assert!(log.chunks(64).map(|entry| le(entry, 0, 8)).eq((7..=70).rev().chain([0])));
    let health = admin.ok(Cmd::log(0x02, 0, 512)).data;
    assert_eq!([160, 176].map(|offset| le(&health, offset, 8)), [70; 2]);
}

#[test]
fn a_log_is_read_from_its_offset_and_padded_with_zeroes() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    let revision = admin.ok(Cmd::identify(1, 0)).data[64..72].to_vec();
    let log = admin.ok(Cmd::log(0x03, 8, 8192)).data;
    assert!(log[..8] == revision && log[8..] == [0; 8184]);
    for (what, command, status) in [
        ("an unaligned offset", Cmd::log(0x03, 2, 4), INVALID_FIELD),
        ("an offset past the end", Cmd::log(0x03, 516, 4), INVALID_FIELD),
        ("an index", Cmd::log(0x03, 0, 4).cdw(14, 1 << 23), INVALID_FIELD),
        ("more than MDTS", Cmd::log(0x03, 0, 4 * MIB + 4), INVALID_FIELD),
        ("16 GiB", Cmd::log(0x03, 0, 4).field(42, 4, u32::MAX.into()), INVALID_FIELD),
        ("too little room", Cmd::log(0x03, 0, 512).room(508), SGL_LENGTH),
        ("the health of no namespace", Cmd::log(0x02, 0, 512).nsid(2), INVALID_NAMESPACE),
    ] {
        assert_eq!(admin.run(command).status, status | DNR, "{what}");
    }
}

#[test]
fn a_host_cannot_fill_the_heap_with_long_logs_that_it_does_not_read() {
    let rig = Rig::new();
    let connect = Connect { subsystem: DISCOVERY, sqsize: 255, ..Connect::ADMIN };
    let mut conn = rig.enable(Format::PLAIN, connect);
    let long = Cmd::log(0x70, 0, 4 * MIB);
    let (cids, capsules): (Vec<_>, Vec<_>) = (0..64).map(|_| conn.capsule(long.clone())).unzip();
    conn.send(&capsules.concat());
    let statuses: Vec<_> = cids.into_iter().map(|cid| conn.reply(cid).status).collect();
    assert_eq!((&statuses[..4], &statuses[4..]), (&[SUCCESS; 4][..], &[INTERRUPTED; 60][..]));
    conn.ok(long);
}
