//! Reset, shutdown and reconnection, with I/O still running.

use std::net::Shutdown;

use bdev_core::{IoError, Op};

use crate::support::command::{CC, DISABLED, ENABLED, SHUT_DOWN};
use crate::support::*;

// CSTS.
const READY: u64 = 1;
const FATAL: u64 = 1 << 1;
const SHUTTING_DOWN: u64 = 1 << 2;
const SHUTDOWN_COMPLETE: u64 = 2 << 2;

/// A host whose write of ones to block 0 the disk is sitting on. Later requests pass it.
fn with_a_held_write(rig: &Rig) -> (Conn, Conn) {
    let (admin, mut io) = rig.host(HOST);
    rig.gate.hold(true);
    io.submit(Cmd::write(0, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);
    rig.gate.hold(false);
    (admin, io)
}

fn settled_csts(admin: &mut Conn) -> u64 {
    admin.sync();
    admin.csts()
}

#[test]
fn a_reset_is_complete_only_when_its_writes_have_ended() {
    let rig = Rig::new();
    let (mut admin, mut io) = with_a_held_write(&rig);
    admin.ok(Cmd::set(CC, DISABLED));
    io.expect_close();
    rig.pass(secs(60));
    assert_eq!(settled_csts(&mut admin), READY);
    rig.gate.release();
    assert_eq!(settled_csts(&mut admin), 0);

    admin.ok(Cmd::set(CC, ENABLED));
    let mut io = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 1));
    assert_eq!(io.ok(Cmd::read(0, BLOCK)).data, [1; BLOCK]);
}

#[test]
fn a_reset_forgets_event_requests_without_answering_them() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    // More in all than the queue holds.
    for _ in 0..12 {
        (0..4).for_each(|_| _ = admin.submit(Cmd::event_request()));
        admin.ok(Cmd::set(CC, DISABLED));
        admin.ok(Cmd::set(CC, ENABLED));
    }
    assert!(admin.replies.is_empty());
}

#[test]
fn a_shutdown_is_complete_only_after_its_writes_and_then_a_flush() {
    let rig = Rig::new();
    let (mut admin, mut io) = with_a_held_write(&rig);
    admin.ok(Cmd::set(CC, SHUT_DOWN));
    io.expect_close();
    assert_eq!(settled_csts(&mut admin), READY | SHUTTING_DOWN);
    assert_eq!(rig.gate.take_seen(), [(Op::Write, 0, 1)]);

    rig.gate.release();
    rig.gate.hold(true);
    assert_eq!(settled_csts(&mut admin), READY | SHUTTING_DOWN);
    assert_eq!(rig.gate.take_seen(), [(Op::Flush, 0, 0)]);
    rig.gate.release();
    assert_eq!(settled_csts(&mut admin), READY | SHUTDOWN_COMPLETE);

    let (mut late, connect) = (rig.open(Format::PLAIN), Connect::ADMIN.io(admin.cntlid, 1));
    assert_eq!(late.run(connect.command()).status, SEQUENCE_ERROR);
    admin.ok(Cmd::keep_alive());
    admin.ok(Cmd::set(CC, DISABLED));
    admin.ok(Cmd::set(CC, ENABLED));
    assert_eq!(admin.csts(), READY);
    late.ok(connect.command());
}

#[test]
fn a_shutdown_whose_flush_fails_is_fatal_and_never_complete() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    rig.gate.fail_next(IoError::Os(5));
    admin.ok(Cmd::set(CC, SHUT_DOWN));
    assert_eq!(settled_csts(&mut admin), READY | FATAL | SHUTTING_DOWN);
    admin.ok(Cmd::set(CC, DISABLED));
    assert_eq!(admin.csts(), 0);
}

#[test]
fn a_shutdown_that_a_reset_overtook_does_not_stop_the_controller_later() {
    let rig = Rig::new();
    let (mut admin, _io) = with_a_held_write(&rig);
    for cc in [SHUT_DOWN, DISABLED, ENABLED] {
        admin.ok(Cmd::set(CC, cc));
    }
    rig.gate.release();
    assert_eq!(settled_csts(&mut admin), READY);
}

#[test]
fn an_old_write_never_lands_on_one_from_the_reconnected_host() {
    let endings: [fn(&mut Conn, &mut Conn); 4] = [
        |admin, _| drop(admin.ok(Cmd::set(CC, DISABLED))),
        |admin, _| drop(admin.ok(Cmd::set(CC, SHUT_DOWN))),
        |admin, _| admin.socket().shutdown(Shutdown::Both).unwrap(),
        |_, io| io.send(&[0xff; 8]),
    ];
    for end in endings {
        let rig = Rig::new();
        let (mut old_admin, mut old_io) = with_a_held_write(&rig);
        end(&mut old_admin, &mut old_io);
        old_io.until(|io| io.closed);

        let (admin, mut io) = (rig.admin(), rig.open(Format::PLAIN));
        let connect = io.submit(Connect::ADMIN.io(admin.cntlid, 1).command());
        io.sync();
        assert!(!io.has_reply(connect));
        rig.gate.release();
        assert_eq!(io.reply(connect).status, SUCCESS);
        io.ok(Cmd::write(0, &[2; BLOCK]));
        assert_eq!(rig.stored(0, BLOCK), [2; BLOCK]);
    }
}

#[test]
fn a_reconnecting_host_waits_for_a_stalled_reactor_that_has_its_old_write_unread() {
    let rig = Rig::new();
    // This takes the first reactor's turn, so the host's connections go to the second.
    let _other = rig.open(Format::PLAIN);
    let (old_admin, mut old_io) = rig.host(HOST);
    rig.stalled.set(1);
    old_io.submit(Cmd::write(0, &[1; BLOCK]));
    drop((old_admin, old_io));

    let mut admin = rig.open(Format::PLAIN);
    let connect = admin.submit(Connect::ADMIN.command());
    admin.sync();
    assert!(!admin.has_reply(connect));
    rig.stalled.set(0);
    let cntlid = admin.reply(connect).result as u16;
    admin.ok(Cmd::set(CC, ENABLED));
    rig.connect(Format::PLAIN, Connect::ADMIN.io(cntlid, 1)).ok(Cmd::write(0, &[2; BLOCK]));
    assert_eq!((rig.stored(0, BLOCK), rig.subsystem.controller_count()), (vec![2; BLOCK], 1));
}

#[test]
fn while_a_disk_keeps_its_old_write_a_host_is_told_to_retry_and_others_are_served() {
    let rig = Rig::new();
    let (old_admin, mut old_io) = with_a_held_write(&rig);
    drop(old_admin);
    old_io.expect_close();
    let (admin, mut io) = (rig.admin(), rig.open(Format::PLAIN));
    let connect = io.submit(Connect::ADMIN.io(admin.cntlid, 1).command());
    io.sync();
    rig.pass(secs(5));
    assert_eq!(io.reply(connect).status, CONTROLLER_BUSY);
    let (_other_admin, mut other) = rig.host(OTHER_HOST);
    other.ok(Cmd::write(1, &[3; BLOCK]));
    rig.gate.release();
}

#[test]
fn a_buffer_outlives_its_socket_for_as_long_as_the_disk_has_it() {
    let rig = Rig::with(2, MIB);
    let (admin, mut io) = rig.associate(Format::DIGESTS, Connect::ADMIN);
    let data = pattern(1, 36 * KIB);
    rig.gate.hold(true);
    io.submit(Cmd::write(0, &data[..4096]));
    io.submit(Cmd::write(8, &data[4096..]));
    io.submit(Cmd::read(0, 4096));
    io.until(|_| rig.gate.held() == 3);
    io.reset();
    admin.reset();
    rig.until(|| rig.target.connection_count() == 1);
    rig.poison_free_buffers();
    assert_eq!(rig.subsystem.controller_count(), 1);
    rig.gate.release();
    rig.until(|| rig.subsystem.controller_count() == 0);
    assert!(rig.stored(0, data.len()) == data);
}

#[test]
fn commands_that_had_not_started_die_with_their_connection() {
    let rig = Rig::with(2, MIB);
    let (admin, mut io) = rig.host(HOST);
    let pool = rig.take_pool();
    // Enough that the target stops reading the socket.
    (0..40).for_each(|_| _ = io.submit(Cmd::write(0, &[1; 16 * KIB])));
    io.until(|_| rig.pool.usage().waiters == 1);
    drop(admin);
    rig.until(|| rig.target.connection_count() == 0);
    drop(pool);
    rig.settle();
    assert_eq!(rig.gate.take_seen(), []);
}
