//! Connect, and the queue that it makes.

use nvmf_tcp::ListenOptions;

use crate::support::command::{CC, ENABLED, IN_CAPSULE};
use crate::support::*;

/// In a refusal's result: the offset is in the data, not in the command.
const IN_DATA: u64 = 1 << 16;
const HOSTID: u64 = IN_DATA;
const CNTLID: u64 = IN_DATA | 16;
const SUBNQN: u64 = IN_DATA | 256;
const HOSTNQN: u64 = IN_DATA | 512;
const QID: u64 = 42;
const SQSIZE: u64 = 44;

fn outcome(conn: &mut Conn, command: Cmd) -> (u16, u64) {
    let reply = conn.run(command);
    (reply.status, reply.result)
}

#[test]
fn a_bad_parameter_is_refused_for_good_with_its_offset() {
    let rig = Rig::new();
    let (first, unterminated) = (rig.admin(), "n".repeat(256));
    let (admin, io) = (Connect::ADMIN, Connect::ADMIN.io(first.cntlid, 1));
    let mut conn = rig.open(Format::PLAIN);
    for (connect, offset) in [
        (Connect { sqsize: 0, ..admin }, SQSIZE),
        (Connect { sqsize: 256, ..admin }, SQSIZE),
        (Connect { sqsize: 0, ..io }, SQSIZE),
        (Connect { sqsize: 1024, ..io }, SQSIZE),
        (Connect { sqsize: 0xffff, ..io }, SQSIZE),
        (Connect { cntlid: first.cntlid, ..admin }, CNTLID),
        (Connect { cntlid: 0xfffe, ..admin }, CNTLID),
        (Connect { subsystem: "", ..admin }, SUBNQN),
        (Connect { subsystem: &unterminated, ..admin }, SUBNQN),
        (Connect { host: &unterminated, ..admin }, HOSTNQN),
        (Connect { subsystem: DISCOVERY, ..io }, QID),
        (Connect { host_id: [8; 16], ..io }, HOSTID),
    ] {
        let expected = (INVALID_PARAMETERS | DNR, offset);
        assert_eq!(outcome(&mut conn, connect.command()), expected, "{connect:?}");
    }
    assert_eq!(conn.run(admin.command().field(40, 2, 1)).status, INCOMPATIBLE_FORMAT | DNR);
    assert_eq!(conn.run(admin.command().sgl(IN_CAPSULE, 0, 1020)).status, SGL_LENGTH | DNR);
    assert_eq!(conn.run(admin.command().by_r2t().room(512)).status, SGL_LENGTH | DNR);
    assert_eq!(rig.subsystem.controller_count(), 1);
    conn.ok(Connect { sqsize: 1023, host_id: [0; 16], ..io }.command());
}

#[test]
fn a_refusal_that_time_may_cure_lets_the_host_retry() {
    let rig = Rig::new();
    let mut admin = rig.connect(Format::PLAIN, Connect::ADMIN);
    let (io, mut conn) = (Connect::ADMIN.io(admin.cntlid, 1), rig.open(Format::PLAIN));
    assert_eq!(conn.run(io.command()).status, SEQUENCE_ERROR, "before EN");
    admin.ok(Cmd::set(CC, ENABLED));
    admin.ok(Cmd::set_feature(7, 0x1_0001));
    for (connect, offset) in [
        (Connect { subsystem: "nqn.2026-12.com.example:later", ..Connect::ADMIN }, SUBNQN),
        (Connect { cntlid: admin.cntlid + 1, ..io }, CNTLID),
        (Connect { cntlid: 0xffff, ..io }, CNTLID),
        (Connect { host: OTHER_HOST, ..io }, CNTLID),
        (Connect { qid: 3, ..io }, QID),
    ] {
        let expected = (INVALID_PARAMETERS, offset);
        assert_eq!(outcome(&mut conn, connect.command()), expected, "{connect:?}");
    }
    conn.ok(Connect { qid: 2, ..io }.command());
}

#[test]
fn a_subsystem_is_reached_only_through_its_listeners() {
    let rig = Rig::new();
    let (listener, site) = rig.listen(&ListenOptions::new());
    let mut conn = site.open(Format::PLAIN);
    assert_eq!(outcome(&mut conn, Connect::ADMIN.command()), (INVALID_PARAMETERS, SUBNQN));
    rig.subsystem.add_listener(&listener).unwrap();
    let elsewhere = rig.admin();
    let io = Connect::ADMIN.io(elsewhere.cntlid, 1);
    assert_eq!(outcome(&mut conn, io.command()), (INVALID_PARAMETERS, QID));
    assert_ne!(conn.ok(Connect::ADMIN.command()).result, elsewhere.cntlid.into());
}

#[test]
fn only_listed_hosts_get_in() {
    let rig = Rig::new();
    rig.subsystem.allow_any_host(false);
    rig.subsystem.allow_host(OTHER_HOST).unwrap();
    let mut conn = rig.open(Format::PLAIN);
    assert_eq!(conn.run(Connect::ADMIN.command()).status, INVALID_HOST | DNR);
    conn.ok(Connect { host: OTHER_HOST, ..Connect::ADMIN }.command());
}

#[test]
fn connect_comes_first_and_only_once() {
    let rig = Rig::new();
    let mut conn = rig.open(Format::PLAIN);
    for command in [Cmd::get(CC), Cmd::identify(1, 0), Cmd::write(0, &[1; BLOCK])] {
        assert_eq!(conn.run(command).status, SEQUENCE_ERROR | DNR);
    }
    let (mut admin, mut io) = rig.host(HOST);
    let again = Connect::ADMIN.io(admin.cntlid, 2);
    assert_eq!(admin.run(Connect::ADMIN.command()).status, SEQUENCE_ERROR | DNR);
    assert_eq!(io.run(again.command()).status, SEQUENCE_ERROR | DNR);
    assert_eq!((rig.subsystem.controller_count(), rig.gate.take_seen()), (1, vec![]));
}

#[test]
fn connect_data_may_come_by_r2t() {
    let rig = Rig::new();
    let mut conn = rig.open(Format::DIGESTS);
    conn.ok(Connect::ADMIN.command().by_r2t());
    assert_eq!((conn.csts(), rig.subsystem.controller_count()), (0, 1));
}

#[test]
fn a_queue_id_is_refused_while_in_use_and_free_once_closed() {
    let rig = Rig::new();
    let (admin, mut first) = rig.host(HOST);
    let (again, mut second) = (Connect::ADMIN.io(admin.cntlid, 1), rig.open(Format::PLAIN));
    let cid = second.submit(again.command());
    second.sync();
    rig.pass(secs(5));
    assert_eq!(second.reply(cid).status, SEQUENCE_ERROR);
    first.ok(Cmd::flush());

    let cid = second.submit(again.command());
    second.sync();
    drop(first);
    assert_eq!(second.reply(cid).status, SUCCESS);
}

#[test]
fn a_dead_controllers_id_is_not_reused_at_once() {
    let rig = Rig::new();
    let first = rig.admin().cntlid;
    rig.until(|| rig.subsystem.controller_count() == 0);
    assert_ne!(rig.admin().cntlid, first);
}

#[test]
fn with_flow_control_sqhd_follows_each_command_and_wraps() {
    let rig = Rig::new();
    let admin = rig.admin();
    let mut io = rig.open(Format::PLAIN);
    let connect = Connect { sqsize: 4, ..Connect::ADMIN.io(admin.cntlid, 9) };
    assert_eq!(io.ok(connect.command()).queue, Some((1, 9)));
    let commands = [Cmd::read(0, BLOCK), Cmd::new(0x7e), Cmd::write(0, &[1; BLOCK]).by_r2t()];
    for (count, command) in (2..14).zip(commands.into_iter().cycle()) {
        assert_eq!(io.run(command).queue, Some((count % 5, 9)));
    }
}

#[test]
fn without_flow_control_the_success_flag_replaces_a_reads_response() {
    let rig = Rig::new();
    let connect = Connect { flow_control: false, ..Connect::ADMIN };
    assert_eq!(rig.open(Format::PLAIN).ok(connect.command()).queue, Some((0xffff, 0)));
    let (_admin, mut io) = rig.associate(Format::DIGESTS, connect);
    assert_eq!(io.ok(Cmd::write(0, &pattern(1, 4096))).queue, Some((0xffff, 1)));
    // More than the queue holds, so each must have given its place back.
    for _ in 0..140 {
        let reply = io.ok(Cmd::read(0, 4096));
        assert!(reply.queue.is_none() && reply.data == pattern(1, 4096));
    }
    assert_eq!(io.run(Cmd::read(1 << 40, BLOCK)).status, LBA_OUT_OF_RANGE | DNR);
}

#[test]
fn all_16_bits_of_a_command_id_are_echoed() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    for cid in [0, 1, 0x0fff, 0x1000, 0xa5a5, 0xffff] {
        for command in [Cmd::read(0, BLOCK), Cmd::write(0, &[1; BLOCK]).by_r2t()] {
            io.next_cid = cid;
            assert_eq!(io.ok(command).cid, cid);
        }
    }
}

#[test]
fn a_full_queue_is_served_and_an_overrun_one_is_terminated() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    for (count, fits) in [(128, true), (128, true), (140, false)] {
        rig.gate.hold(true);
        let cids: Vec<_> = (0..count).map(|lba| io.submit(Cmd::read(lba, BLOCK))).collect();
        if fits {
            io.until(|_| rig.gate.held() == 128);
            rig.gate.release();
            cids.into_iter().for_each(|cid| assert_eq!(io.reply(cid).status, SUCCESS));
        } else {
            assert_eq!(io.expect_termination().fes, 2);
            rig.gate.release();
        }
    }
    admin.ok(Cmd::keep_alive());
}

#[test]
fn a_host_without_a_name_gets_in_only_where_any_host_may() {
    let (rig, unnamed) = (Rig::new(), Connect { host: "", ..Connect::ADMIN });
    rig.open(Format::PLAIN).ok(unnamed.command());
    rig.subsystem.allow_any_host(false);
    assert_eq!(rig.open(Format::PLAIN).run(unnamed.command()).status, INVALID_HOST | DNR);
}
