//! No host can keep the target waiting for ever.

use std::time::Duration;

use crate::support::command::CC;
use crate::support::*;

const WITH_KEEP_ALIVE: Connect<'_> = Connect { kato_ms: 5000, ..Connect::ADMIN };
/// The target looks for a stall this often, so it may notice one as much later.
const STALL_CHECK: u64 = 1;

/// Moves the clock a second at a time until a connection goes, and returns how far.
fn seconds_until_a_close(rig: &Rig) -> Option<u64> {
    let before = rig.target.connection_count();
    (1..=300).find(|_| {
        rig.pass(secs(1));
        rig.target.connection_count() < before
    })
}

#[test]
fn a_connection_has_10_seconds_to_connect_however_it_spends_them() {
    let rig = Rig::new();
    let mut silent = rig.dial(Format::PLAIN);
    rig.until(|| rig.target.connection_count() == 1);
    assert_eq!(seconds_until_a_close(&rig), Some(10));
    silent.expect_close();

    let mut refused = rig.open(Format::PLAIN);
    rig.pass(secs(6));
    assert_ne!(refused.run(Connect { sqsize: 0, ..Connect::ADMIN }.command()).status, SUCCESS);
    assert_eq!(seconds_until_a_close(&rig), Some(4));
    refused.expect_close();
}

#[test]
fn a_silent_host_is_removed_after_its_timeout_and_some_grace() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.associate(Format::PLAIN, WITH_KEEP_ALIVE);
    for _ in 0..10 {
        rig.pass(Duration::from_millis(9999));
        admin.ok(Cmd::keep_alive());
    }
    io.ok(Cmd::flush());
    assert_eq!(seconds_until_a_close(&rig), Some(10));
    admin.expect_close();
    io.expect_close();
    assert_eq!(rig.subsystem.controller_count(), 0);
}

#[test]
fn the_keep_alive_timeout_can_be_changed_and_turned_off() {
    let rig = Rig::new();
    for (ms, closes_after) in [(60_000, Some(65)), (0, None)] {
        let mut admin = rig.enable(Format::PLAIN, WITH_KEEP_ALIVE);
        assert_eq!(admin.ok(Cmd::get_feature(0x0f, 0)).result, 5000);
        admin.ok(Cmd::set_feature(0x0f, ms));
        assert_eq!(seconds_until_a_close(&rig), closes_after);
    }
}

#[test]
fn without_keep_alive_a_controller_that_serves_no_io_lasts_two_minutes() {
    let rig = Rig::new();
    let mut discovery =
        rig.enable(Format::PLAIN, Connect { subsystem: DISCOVERY, ..Connect::ADMIN });
    rig.pass(secs(100));
    discovery.ok(Cmd::log(0x70, 0, 20));
    assert_eq!(seconds_until_a_close(&rig), Some(120));

    let _never_enabled = rig.connect(Format::PLAIN, Connect::ADMIN);
    assert_eq!(seconds_until_a_close(&rig), Some(120));
    let mut reset = rig.admin();
    reset.ok(Cmd::set(CC, 0));
    assert_eq!(seconds_until_a_close(&rig), Some(120));
}

#[test]
fn neither_an_idle_queue_nor_a_slow_disk_is_a_stall() {
    let rig = Rig::new();
    let (admin, _idle) = rig.host(HOST);
    let mut io = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 2));
    rig.gate.hold(true);
    let cid = io.submit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    io.until(|_| rig.gate.held() == 1);
    assert_eq!(seconds_until_a_close(&rig), None);
    rig.gate.release();
    assert_eq!(io.reply(cid).status, SUCCESS);
}

#[test]
fn an_unanswered_r2t_ends_its_connection_however_busy_that_is() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    let closed_after = (1..100).find(|_| {
        rig.pass(secs(1));
        let cid = io.submit(Cmd::read(0, BLOCK));
        io.try_reply(cid).is_none()
    });
    assert!((30..=30 + STALL_CHECK).contains(&closed_after.unwrap()), "{closed_after:?}");
    admin.ok(Cmd::keep_alive());
}

#[test]
fn half_a_pdu_ends_its_connection() {
    let rig = Rig::new();
    // In the common header, the rest of the header, its digest, the data and its digest.
    for cut in [3, 40, 74, 300, 590] {
        let (admin, mut io) = rig.associate(Format::DIGESTS, Connect::ADMIN);
        let (cid, flush) = io.capsule(Cmd::flush());
        let (_, write) = io.capsule(Cmd::write(0, &[1; BLOCK]));
        io.send(&[&flush, &write[..cut]].concat());
        io.reply(cid);
        let seconds = seconds_until_a_close(&rig).unwrap();
        assert!((30..=30 + STALL_CHECK).contains(&seconds), "{seconds} s, cut at {cut}");
        drop(admin);
        rig.until(|| rig.target.connection_count() == 0);
    }
    assert_eq!(rig.stored(0, BLOCK), [0; BLOCK]);
}

#[test]
fn a_stream_that_always_pauses_inside_a_pdu_is_not_stalled() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let (cids, capsules): (Vec<_>, Vec<_>) = (0..20).map(|_| io.capsule(Cmd::flush())).unzip();
    let stream = capsules.concat();
    io.send(&stream[..10]);
    for (cid, piece) in cids.into_iter().zip(stream[10..].chunks(72)) {
        rig.pass(secs(5));
        io.send(piece);
        assert_eq!(io.reply(cid).status, SUCCESS);
    }
}

#[test]
fn a_host_that_stops_reading_loses_its_connection_and_its_buffers() {
    let rig = Rig::with(1, 64 * MIB);
    let (_admin, mut io) = rig.host(HOST);
    rig.clog(&mut io);
    assert!(seconds_until_a_close(&rig).unwrap() >= 30);
    rig.take_pool();
}
