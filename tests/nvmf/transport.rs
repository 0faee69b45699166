//! The legal forms of NVMe/TCP, and damage that costs only a command.

use std::net::Shutdown;

use crate::support::command::{IN_CAPSULE, IN_CAPSULE_LEN};
use crate::support::*;

#[test]
fn the_handshake_grants_exactly_the_digests_asked_for() {
    let rig = Rig::new();
    for bits in 0..4 {
        let (admin, mut io) = rig.associate(Format::digests(bits), Connect::ADMIN);
        let response = admin.ic_resp.as_ref().unwrap();
        assert_eq!(response[8..12], [0, 0, 0, bits], "PFV, CPDA and DGST");
        let maxh2cdata = le(response, 12, 4);
        assert!(maxh2cdata >= 4096 && maxh2cdata.is_multiple_of(4));
        for len in [BLOCK, IN_CAPSULE_LEN, 300 * KIB] {
            let data = pattern(bits.into(), len);
            io.ok(Cmd::write(0, &data));
            assert!(io.ok(Cmd::read(0, len)).data == data);
        }
    }
}

/// The test host checks PDO and the padding of every PDU.
#[test]
fn data_is_aligned_to_any_hpda() {
    let rig = Rig::new();
    for (hpda, bits) in (0..32).flat_map(|hpda| [(hpda, 0), (hpda, 3)]) {
        let format = Format { hpda, ..Format::digests(bits) };
        let (mut admin, mut io) = rig.associate(format, Connect::ADMIN);
        let data = pattern(hpda.into(), BLOCK);
        io.ok(Cmd::write(0, &data).by_r2t());
        assert_eq!(io.ok(Cmd::read(0, BLOCK)).data, data);
        assert_eq!(text(&admin.ok(Cmd::identify(1, 0)).data, 768, 256), SUBSYSTEM);
    }
}

#[test]
fn the_hosts_data_may_start_at_any_pdo() {
    let rig = Rig::new();
    for format in [Format::PLAIN, Format::DIGESTS] {
        let (_admin, mut io) = rig.associate(format, Connect::ADMIN);
        for padding in (0..=176).step_by(4) {
            io.format.padding = padding;
            let data = pattern(padding as u64, 2 * BLOCK);
            io.ok(Cmd::write(0, &data[..BLOCK]));
            io.ok(Cmd::write(1, &data[BLOCK..]).by_r2t());
            assert!(io.ok(Cmd::read(0, 2 * BLOCK)).data == data, "{padding} bytes of padding");
        }
    }
}

#[test]
fn in_capsule_data_is_taken_from_the_sgls_offset() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.associate(Format::DIGESTS, Connect::ADMIN);
    let capsule = pattern(1, IN_CAPSULE_LEN);
    for offset in [0, 4, 1000, IN_CAPSULE_LEN - 1024] {
        io.ok(Cmd::write(0, &[0; 1024]).inline(&capsule).sgl(IN_CAPSULE, offset as u64, 1024));
        assert!(rig.stored(0, 1024) == capsule[offset..][..1024], "offset {offset}");
    }
}

#[test]
fn an_r2t_may_be_answered_in_any_pieces_between_other_commands() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(1));
    for (round, most) in [4, 64, 4096, 40 * KIB, 128 * KIB].into_iter().cycle().take(10).enumerate()
    {
        let (_admin, mut io) = rig.associate(Format::digests(round as u8 % 4), Connect::ADMIN);
        let len = (most * 128).min(128 * KIB);
        let data = pattern(round as u64, 3 * len);
        let mut writes: Vec<_> = (0..3)
            .map(|index| (index * len / BLOCK, &data[index * len..][..len]))
            .map(|(lba, part)| (io.solicit(Cmd::write(lba as u64, part).by_r2t()), part, 0))
            .collect();
        while !writes.is_empty() {
            let index = rng.usize(..writes.len());
            let (r2t, part, done) = &mut writes[index];
            let piece = (4 * rng.usize(1..=most / 4)).min(len - *done);
            io.send(&io.format.h2c_data(*r2t, *done, &part[*done..][..piece]));
            *done += piece;
            if *done == len {
                assert_eq!(io.reply(writes.remove(index).0.cid).status, SUCCESS);
            } else if rng.u8(..8) == 0 {
                io.ok(Cmd::read(0, BLOCK));
            }
        }
        assert!(rig.stored(0, 3 * len) == data, "round {round}");
    }
}

#[test]
fn the_stream_may_be_cut_at_every_byte() {
    let (rig, format) = (Rig::with(1, MIB), Format { padding: 4, ..Format::DIGESTS });
    let admin = rig.admin();
    let mut io = rig.dial(format);
    let trickle = |io: &mut Conn, bytes: &[u8]| {
        for byte in bytes {
            io.send(&[*byte]);
            rig.settle();
        }
    };
    trickle(&mut io, &format.ic_req());
    let (cid, connect) = io.capsule(Connect::ADMIN.io(admin.cntlid, 1).command());
    trickle(&mut io, &connect);
    assert_eq!(io.reply(cid).status, SUCCESS);

    for cut in 1.. {
        let data = pattern(cut as u64, 2 * BLOCK);
        let r2t = io.solicit(Cmd::write(0, &data[..BLOCK]).by_r2t());
        let (cid, capsule) = io.capsule(Cmd::write(1, &data[BLOCK..]));
        let stream = [format.h2c_data(r2t, 0, &data[..BLOCK]), capsule].concat();
        io.send(&stream[..cut]);
        rig.settle();
        io.send(&stream[cut..]);
        assert_eq!([r2t.cid, cid].map(|cid| io.reply(cid).status), [SUCCESS; 2]);
        assert!(io.ok(Cmd::read(0, 2 * BLOCK)).data == data, "cut at {cut}");
        if cut == stream.len() {
            break;
        }
    }
}

#[test]
fn a_stream_that_ends_inside_a_write_stores_nothing() {
    let rig = Rig::new();
    let admin = rig.admin();
    for cut in (1..76 + BLOCK + 4).filter(|cut| !(80..580).contains(cut)) {
        let mut io = rig.connect(Format::DIGESTS, Connect::ADMIN.io(admin.cntlid, 1));
        let (_, capsule) = io.capsule(Cmd::write(0, &[1; BLOCK]));
        io.send(&capsule[..cut]);
        // The end arrives with the bytes, and so raises no event of its own.
        io.socket().shutdown(Shutdown::Write).unwrap();
        io.expect_close();
    }
    assert_eq!(rig.gate.take_seen(), []);
}

#[test]
fn damaged_data_fails_its_command_retryably_and_stores_nothing() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.associate(Format::DIGESTS, Connect::ADMIN);
    let data = pattern(1, 96 * KIB);
    let needless = Cmd::write_zeroes(0, 4096).inline(&data[..4096]);
    for command in [Cmd::write(0, &data[..4096]), Cmd::deallocate(&[(0, 1)]), needless] {
        for from_end in [1, 4, 5, 4100] {
            let (cid, mut capsule) = io.capsule(command.clone());
            *capsule.iter_mut().nth_back(from_end - 1).unwrap() ^= 0x10;
            io.send(&capsule);
            assert_eq!(io.reply(cid).status, TRANSIENT_TRANSPORT);
        }
    }
    for damaged in 0..3 {
        let r2t = io.solicit(Cmd::write(0, &data));
        for (index, piece) in data.chunks(32 * KIB).enumerate() {
            io.sync();
            assert!(!io.has_reply(r2t.cid), "the host has yet to send the rest");
            let mut pdu = io.format.h2c_data(r2t, index * 32 * KIB, piece);
            pdu[5000] ^= u8::from(index == damaged);
            io.send(&pdu);
        }
        assert_eq!(io.reply(r2t.cid).status, TRANSIENT_TRANSPORT);
    }
    assert_eq!(rig.gate.take_seen(), []);
    io.ok(Cmd::write(0, &data));
}

#[test]
fn a_connect_with_damaged_data_may_be_sent_again() {
    let rig = Rig::new();
    let mut conn = rig.open(Format::DIGESTS);
    let (cid, mut capsule) = conn.capsule(Connect::ADMIN.command());
    capsule[80] ^= 1;
    conn.send(&capsule);
    assert_eq!(
        (conn.reply(cid).status, rig.subsystem.controller_count()),
        (TRANSIENT_TRANSPORT, 0)
    );
    conn.ok(Connect::ADMIN.command());
}
