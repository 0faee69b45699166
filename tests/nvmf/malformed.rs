//! Breaches of NVMe/TCP, each of which costs its connection and nothing else.

use crate::support::command::IN_CAPSULE_LEN;
use crate::support::pdu::{self, R2t};
use crate::support::*;

// Fatal error statuses.
const FIELD: u64 = 1;
const SEQUENCE: u64 = 2;
const DIGEST: u64 = 3;
const RANGE: u64 = 4;
const LIMIT: u64 = 5;
const UNSUPPORTED: u64 = 6;

/// `pdu` with one field replaced, under a header digest that is right.
fn edited(format: Format, mut pdu: Vec<u8>, offset: usize, len: usize, value: u64) -> Vec<u8> {
    let hlen = pdu[2].into();
    put(&mut pdu, offset, len, value);
    format.seal(&mut pdu, hlen);
    pdu
}

fn capsule(format: Format, command: Cmd) -> Vec<u8> {
    format.encode(pdu::CAPSULE, 0, &command.sqe, &command.in_capsule)
}

#[test]
fn a_bad_handshake_is_terminated() {
    let (rig, plain) = (Rig::new(), Format::PLAIN);
    let edit = |offset, len, value| edited(plain, plain.ic_req(), offset, len, value);
    for (what, bytes, expected) in [
        ("PFV", edit(8, 2, 1), (UNSUPPORTED, 8)),
        ("HPDA", edit(10, 1, 32), (FIELD, 10)),
        ("HLEN", edit(2, 1, 127), (FIELD, 2)),
        ("a short PLEN", edit(4, 4, 127), (FIELD, 4)),
        ("a long PLEN", edit(4, 4, 132), (FIELD, 4)),
        ("a command", capsule(plain, Connect::ADMIN.command()), (SEQUENCE, 0)),
        ("another protocol", b"GET / HTTP/1.1\r\n\r\n".to_vec(), (FIELD, 0)),
    ] {
        let mut conn = rig.dial(plain);
        conn.send(&bytes);
        let termination = conn.expect_termination();
        assert_eq!((termination.fes, termination.fei), expected, "{what}");
        assert!(conn.ic_resp.is_none(), "{what}");
    }
}

/// Bad PDUs for a connection on which `r2t` has asked for 1,024 bytes, with their FES and FEI.
fn breaches(format: Format, r2t: R2t) -> Vec<(&'static str, Vec<u8>, (u64, u64))> {
    let write = capsule(format, Cmd::write(0, &[1; BLOCK]));
    let edit = |offset, len, value| edited(format, write.clone(), offset, len, value);
    let data = |r2t, offset, len| format.h2c_data(r2t, offset, &vec![1; len]);
    let edit_data = |offset, len, value| edited(format, data(r2t, 0, 512), offset, len, value);
    let (flags, pdo) = (u64::from(write[1]), u64::from(write[3]));
    let oversized = Cmd::write(0, &[1; BLOCK]).inline(&[1; IN_CAPSULE_LEN + 4]);
    let mut all = vec![
        ("an unknown type", edit(0, 1, 0x0b), (FIELD, 0)),
        ("a controller's type", format.encode(pdu::R2T, 0, &[0; 16], &[]), (FIELD, 0)),
        ("a second ICReq", format.ic_req(), (SEQUENCE, 0)),
        ("HDGSTF", edit(1, 1, flags ^ 1), (FIELD, 1)),
        ("DDGSTF", edit(1, 1, flags ^ 2), (FIELD, 1)),
        ("HLEN", edit(2, 1, 24), (FIELD, 2)),
        ("PDO inside the header", edit(3, 1, pdo - 4), (FIELD, 3)),
        ("PLEN zero", edit(4, 4, 0), (FIELD, 4)),
        ("PLEN before PDO", edited(format, edit(3, 1, 200), 4, 4, 100), (FIELD, 4)),
        ("PLEN of 4 GiB", edit(4, 4, u32::MAX.into()), (LIMIT, 0)),
        ("more than IOCCSZ", capsule(format, oversized), (LIMIT, 0)),
        ("another CCCID", data(R2t { cid: r2t.cid ^ 0x8000, ..r2t }, 0, 512), (FIELD, 8)),
        ("an unknown TTAG", data(R2t { tag: 0xffff, ..r2t }, 0, 512), (FIELD, 10)),
        ("data out of order", data(r2t, 512, 512), (FIELD, 12)),
        ("DATAL against PLEN", edit_data(16, 4, 256), (FIELD, 16)),
        ("no data", data(r2t, 0, 0), (FIELD, 16)),
        ("an early LAST_PDU", edit_data(1, 1, flags | u64::from(pdu::LAST)), (FIELD, 1)),
        ("more than was asked for", data(r2t, 0, 1028), (RANGE, 0)),
        ("DATAO near 4 GiB", edit_data(12, 4, 0xffff_fe00), (RANGE, 0)),
    ];
    if format.header_digest {
        for mut damaged in [write.clone(), data(r2t, 0, 1024)] {
            damaged[20] ^= 1;
            let received = le(&damaged, damaged[2].into(), 4);
            all.push(("a damaged header", damaged, (DIGEST, received)));
        }
    }
    all
}

#[test]
fn a_bad_pdu_gets_one_termination_request_and_costs_only_its_connection() {
    let rig = Rig::new();
    let (mut admin, mut sibling) = rig.host(HOST);
    for (format, cut) in [(Format::PLAIN, 0), (Format::DIGESTS, 0), (Format::DIGESTS, 9)] {
        for index in 0.. {
            let mut io = rig.connect(format, Connect::ADMIN.io(admin.cntlid, 2));
            let r2t = io.solicit(Cmd::write(0, &[1; 1024]).by_r2t());
            let Some((what, bytes, expected)) = breaches(format, r2t).into_iter().nth(index) else {
                break;
            };
            io.send(&bytes[..cut]);
            rig.settle();
            io.send(&bytes[cut..]);
            let termination = io.expect_termination();
            assert_eq!((termination.fes, termination.fei), expected, "{what}");
            let quoted = termination.quoted;
            assert!(quoted.len() >= 8 && bytes.starts_with(&quoted), "{what}");
            assert!(quoted.len() <= 72 || bytes[0] == pdu::IC_REQ, "{what} had its data quoted");
        }
    }
    assert_eq!(rig.gate.take_seen(), []);
    sibling.ok(Cmd::read(0, BLOCK));
    admin.ok(Cmd::keep_alive());
}

#[test]
fn data_for_a_finished_transfer_is_terminated() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    let r2t = io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    io.answer(r2t);
    assert_eq!(io.reply(r2t.cid).status, SUCCESS);
    io.send(&io.format.h2c_data(r2t, 0, &[2; BLOCK]));
    assert_eq!(io.expect_termination().fei, 10);
    assert_eq!(rig.stored(0, BLOCK), [1; BLOCK]);
}

#[test]
fn an_admin_capsule_holds_8_kib_and_no_more() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    admin.ok(Cmd::keep_alive().data(&[0; 8192]));
    admin.submit(Cmd::keep_alive().data(&[0; 8196]));
    assert_eq!(admin.expect_termination().fes, LIMIT);
}

#[test]
fn a_terminated_host_that_stays_silent_is_cut_off_and_its_buffers_freed() {
    let rig = Rig::with(1, 64 * MIB);
    let (_admin, mut io) = rig.host(HOST);
    io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    // The termination request will be stuck behind these.
    rig.clog(&mut io);
    io.send(&[0xff; 8]);
    rig.until(|| rig.target.connection_count() == 1);
    rig.pass(secs(2));
    rig.take_pool();
    io.until(|io| io.closed);
}

#[test]
fn a_hosts_termination_request_is_never_answered() {
    let rig = Rig::new();
    let request = |quoted: usize| {
        let pdu = Format::PLAIN.encode(pdu::H2C_TERM, 0, &[1; 16], &vec![5; quoted]);
        edited(Format::PLAIN, pdu, 3, 1, 0)
    };
    let short = edited(Format::PLAIN, request(0), 4, 4, 8);
    for bytes in [request(0), request(24), request(128), request(132), short] {
        for mut conn in [rig.dial(Format::PLAIN), rig.enable(Format::DIGESTS, Connect::ADMIN)] {
            conn.send(&bytes);
            conn.expect_close();
        }
    }
}

/// The bytes are not a conversation that the test host could follow, so no answer is read.
#[test]
fn mutated_streams_never_panic_or_leak_or_disturb_another_host() {
    let (rig, mut rng) = (Rig::with(2, MIB), fastrand::Rng::with_seed(0x5eed));
    let private = "nqn.2026-12.com.example:private";
    rig.add_subsystem(private).add_namespace(&rig::TestDisk::new(|_| ()).disk).unwrap();
    let (_admin, mut bystander) =
        rig.associate(Format::PLAIN, Connect { subsystem: private, ..Connect::ADMIN });
    bystander.ok(Cmd::write(0, &pattern(1, 4096)));
    let io_commands = [
        Cmd::write(0, &[1; BLOCK]),
        Cmd::write(0, &[1; BLOCK]).by_r2t(),
        Cmd::read(0, 4096),
        Cmd::compare(0, &[1; BLOCK]).fuse(1),
        Cmd::compare(0, &[1; BLOCK]).fuse(1).by_r2t(),
        Cmd::write(0, &[1; BLOCK]).fuse(2),
        Cmd::write(0, &[1; BLOCK]).fuse(2).by_r2t(),
        Cmd::write_zeroes(0, BLOCK),
        Cmd::deallocate(&[(0, 1)]).inline(&[0; 32]),
        Cmd::flush(),
    ];
    let admin_commands = [
        Connect::ADMIN.command(),
        Connect::ADMIN.command().by_r2t(),
        Cmd::set(command::CC, command::ENABLED),
        Cmd::set(command::CC, command::SHUT_DOWN),
        Cmd::set(command::CC, 0),
        Cmd::identify(0, 1),
        Cmd::log(0x02, 0, 512),
        Cmd::log(0x70, 0, 2048),
        Cmd::set_feature(7, 0),
        Cmd::get_feature(0x0b, 0),
        Cmd::event_request(),
        Cmd::abort(0, 0),
    ];
    for round in 0..800 {
        let format = Format::digests(rng.u8(..4));
        let (admin, io) = rig.associate(format, Connect::ADMIN);
        let discovery = Connect { subsystem: DISCOVERY, ..Connect::ADMIN };
        let (mut victim, commands, _other) = match round % 8 {
            0 => (rig.open(format), &admin_commands[..], io),
            1 => (rig.enable(format, discovery), &admin_commands[..], io),
            2 | 3 => (admin, &admin_commands[..], io),
            _ => (io, &io_commands[..], admin),
        };
        for _ in 0..12 {
            let mut command = rng.choice(commands).unwrap().clone();
            for _ in 0..rng.u8(..3) {
                let any = rng.u8(..);
                command.sqe[rng.usize(..64)] = rng.choice([0, 1, 0xff, any]).unwrap();
            }
            let r2t = R2t { cid: 0, tag: rng.u16(..2), offset: 0, len: BLOCK };
            let mut bytes = match rng.u8(..12) {
                0 => format.h2c_data(r2t, 0, &[1; BLOCK]),
                _ => capsule(format, command),
            };
            if rng.u8(..12) == 0 {
                bytes = edited(format, bytes, rng.usize(..24), 1, rng.u64(..256));
            }
            victim.send(&bytes);
            if rng.bool() {
                rig.settle();
            }
        }
        rig.settle();
        victim.reset();
    }
    rig.until(|| rig.target.connection_count() == 2);
    assert!(bystander.ok(Cmd::read(0, 4096)).data == pattern(1, 4096));
}
