//! A target that breaks the protocol.

use nvme_spec::tcp::{
    CapsuleCmd, CapsuleResp, DataHeader, FatalError, IcResp, PduType, R2t, TermReq, flags,
};
use nvme_spec::{Command, Completion, Status};

use super::mock::{Peer, encode};
use super::pipe::HostEnd;
use super::rig::{BOTH_DIGESTS, Rig, pattern, seconds};

const LEN: usize = 8192;
const FIELD: FatalError = FatalError::INVALID_HEADER_FIELD;
const SEQUENCE: FatalError = FatalError::SEQUENCE_ERROR;
const RANGE: FatalError = FatalError::DATA_OUT_OF_RANGE;

/// The identifiers of the two commands in flight.
#[derive(Clone, Copy)]
struct Ids {
    read: u16,
    write: u16,
}

type Script = fn(&Peer, Ids) -> Vec<u8>;

fn response(peer: &Peer, cid: u16) -> CapsuleResp {
    CapsuleResp::new(peer.framing, Completion::new(cid, Status::SUCCESS))
}

fn success(peer: &Peer, cid: u16) -> Vec<u8> {
    encode(&response(peer, cid), &[])
}

fn spoiled(peer: &Peer, ids: Ids, spoil: fn(&mut CapsuleResp)) -> Vec<u8> {
    let mut pdu = response(peer, ids.read);
    spoil(&mut pdu);
    encode(&pdu, &[])
}

fn r2t(peer: &Peer, cid: u16, offset: u32, len: u32) -> Vec<u8> {
    encode(&R2t::new(peer.framing, cid, 1, offset, len), &[])
}

/// Sends `script`'s bytes, `piece` at a time, while a read and a write are in flight, then stays
/// open and silent. Both must succeed on a new association. Returns the host's termination requests.
fn provoke(piece: usize, script: impl Fn(&Peer, Ids) -> Vec<u8>) -> Vec<FatalError> {
    let mut rig = Rig { digests: BOTH_DIGESTS, ..Rig::new() };
    let lane = rig.open();
    rig.stored(0, LEN).copy_from_slice(&pattern(1, LEN));
    rig.target.hold = true;
    let (read, write) =
        (rig.start_read(&lane, 0, LEN), rig.start_write(&lane, 64, &pattern(2, LEN)));
    rig.settle();
    let [read_id, write_id] = [0, 1].map(|index| rig.target.held[index].1.cid.get());
    (rig.target.hold, rig.target.held) = (false, Vec::new());
    let bytes = script(&rig.target.peers[1], Ids { read: read_id, write: write_id });
    for piece in bytes.chunks(piece) {
        rig.target.peers[1].send_raw(piece);
        rig.settle();
    }
    rig.pass(seconds(2));
    assert_eq!(rig.target.peers[1].host_end(), HostEnd::Aborted);
    assert!(read.is_finished() && write.is_finished());
    assert!(rig.finish(read) == Ok(pattern(1, LEN)) && rig.finish(write).is_ok());
    assert!(rig.stored(64, LEN) == pattern(2, LEN));
    assert_eq!((rig.target.associations, rig.target.seen.len()), (2, 4));
    rig.target.peers[1].terminations.iter().map(TermReq::error).collect()
}

#[test]
fn a_bad_header_in_any_receive_state_gets_one_termination_request_and_a_bounded_close() {
    let states: [Script; 3] = [
        |_, _| Vec::new(),
        |peer, ids| peer.c2h(ids.read, 0, &[0; 100], 0),
        |peer, ids| r2t(peer, ids.write, 0, 4096),
    ];
    let faults: [(Script, FatalError); 7] = [
        (|p, ids| spoiled(p, ids, |pdu| pdu.header.pdu_type = PduType(0x55)), FIELD),
        (|p, _| encode(&CapsuleCmd::new(p.framing, Command::default(), 0), &[]), FIELD),
        (|_, _| encode(&IcResp::new(BOTH_DIGESTS, 4096), &[]), SEQUENCE),
        (|p, ids| spoiled(p, ids, |pdu| pdu.header.hlen = 25), FIELD),
        (|p, ids| spoiled(p, ids, |pdu| pdu.header.plen.set(8)), FIELD),
        (|p, ids| spoiled(p, ids, |pdu| pdu.header.plen.set(u32::MAX)), FIELD),
        (|p, ids| [&success(p, ids.read)[..24], &[0; 4]].concat(), FatalError::HEADER_DIGEST_ERROR),
    ];
    for (state, before) in states.into_iter().enumerate() {
        for (case, (fault, error)) in faults.into_iter().enumerate() {
            for piece in [1, usize::MAX] {
                let sent =
                    provoke(piece, |peer, ids| [before(peer, ids), fault(peer, ids)].concat());
                assert_eq!(sent, [error], "state {state}, case {case}, pieces of {piece}");
            }
        }
    }
}

#[test]
fn a_bad_greeting_gets_one_termination_request_and_a_bounded_close() {
    let spoiled = |spoil: fn(&mut IcResp)| {
        let mut pdu = IcResp::new(0, 4096);
        spoil(&mut pdu);
        encode(&pdu, &[])
    };
    let cases = [
        (spoiled(|pdu| pdu.header.pdu_type = PduType(0x55)), FIELD),
        (spoiled(|pdu| pdu.header.pdu_type = PduType::R2T), SEQUENCE),
        (spoiled(|pdu| pdu.header.plen.set(132)), FIELD),
        (spoiled(|pdu| pdu.header.flags = flags::HDGST), FIELD),
    ];
    for (greeting, error) in cases {
        let mut rig = Rig::new();
        let start = rig.clock.now();
        rig.target.greeting = Some(greeting);
        rig.connect().unwrap_err();
        let peer = &rig.target.peers[0];
        assert_eq!(peer.terminations.iter().map(TermReq::error).collect::<Vec<_>>(), [error]);
        assert_eq!((peer.host_end(), rig.clock.now() - start), (HostEnd::Aborted, seconds(1)));
    }
}

#[test]
fn a_well_formed_pdu_that_does_not_fit_its_command_fails_the_connection() {
    const END: u8 = flags::LAST_PDU | flags::SUCCESS;
    let cases: [(Script, FatalError); 17] = [
        (|p, _| success(p, 0xffff), FIELD),
        (|p, _| success(p, 5), FIELD),
        (|p, ids| success(p, ids.read ^ 0x8000), FIELD),
        (|p, ids| success(p, ids.read), SEQUENCE),
        (|p, ids| success(p, ids.write), SEQUENCE),
        (|p, ids| p.c2h(ids.read, 0, &[0; LEN - 4], END), SEQUENCE),
        (|p, ids| p.c2h(ids.read, 0, &[0; LEN], flags::SUCCESS), FIELD),
        (|p, ids| p.c2h(ids.read, 0, &[0; LEN + 4], END), RANGE),
        (|p, ids| p.c2h(ids.read, 4096, &[0; 4096], 0), RANGE),
        (|p, ids| p.c2h(ids.read, 0, &[0; 4096], 0).repeat(2), RANGE),
        (|p, ids| p.c2h(ids.write, 0, &[0; LEN], END), SEQUENCE),
        (
            |p, ids| {
                let pdu = DataHeader::c2h(p.framing, ids.read, 0, 8, END);
                encode(&DataHeader { datal: (LEN as u32).into(), ..pdu }, &[0; 8])
            },
            FIELD,
        ),
        (|p, ids| r2t(p, ids.read, 0, 4096), SEQUENCE),
        (|p, ids| r2t(p, ids.write, 0, 0), RANGE),
        (|p, ids| r2t(p, ids.write, 0, u32::MAX), RANGE),
        (
            |p, ids| [r2t(p, ids.write, 0, 4096), r2t(p, ids.write, 4096, 4096)].concat(),
            FatalError::LIMIT_EXCEEDED,
        ),
        (|p, ids| [r2t(p, ids.write, 0, LEN as u32), success(p, ids.write)].concat(), SEQUENCE),
    ];
    for (case, (script, error)) in cases.into_iter().enumerate() {
        assert_eq!(provoke(usize::MAX, script), [error], "case {case}");
    }
}

#[test]
fn a_late_answer_is_not_taken_for_the_next_command_in_the_same_slot() {
    let mut rig = Rig::new();
    let lane = rig.open();
    rig.write(&lane, 0, &[1; 512]).unwrap();
    rig.target.hold = true;
    let write = rig.start_write(&lane, 0, &[2; 512]);
    rig.take_held();
    rig.target.io_peer().respond(Completion::new(rig.target.seen[0].1.cid.get(), Status::SUCCESS));
    rig.finish(write).unwrap();
    assert_eq!(rig.stored(0, 512), [2; 512]);
}

fn termination() -> Vec<u8> {
    let (pdu, quoted) = TermReq::new(PduType::C2H_TERM_REQ, SEQUENCE, 0, &[4; 72]);
    assert_eq!(pdu.header.pdo, 0);
    encode(&pdu, quoted)
}

#[test]
fn a_termination_request_with_pdo_zero_is_understood_and_not_answered() {
    assert_eq!(provoke(1, |_, _| termination()), []);
    let mut rig = Rig::new();
    rig.target.greeting = Some(termination());
    let message = rig.connect().unwrap_err().to_string();
    assert!(
        message.ends_with("ended the connection because a PDU came out of sequence"),
        "{message}"
    );
}

#[test]
fn no_damage_to_a_response_makes_the_host_panic_or_hang() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::with(|options| options.io_timeout(seconds(1) / 20));
        let lane = rig.open();
        rig.target.hold = true;
        let read = rig.start_read(&lane, 0, 512);
        let (cid, peer) = (rig.take_held(), rig.target.io_peer());
        let mut bytes = [peer.c2h(cid, 0, &[0; 512], flags::LAST_PDU), success(peer, cid)].concat();
        for _ in 0..rng.u8(1..4) {
            // The headers, less the status: any value there is an honest answer.
            let at = if rng.bool() { rng.usize(..24) } else { 536 + rng.usize(..22) };
            bytes[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..10) };
        }
        peer.send_raw(&bytes);
        assert_eq!(rig.finish(read), Ok(vec![0; 512]), "seed {seed}");
    }
}

#[test]
fn a_write_whose_failure_takes_effect_while_the_connection_closes_is_repeated() {
    let mut rig = Rig::new();
    let (lane, data) = (rig.open(), pattern(4, LEN));
    rig.target.hold = true;
    let write = rig.start_write(&lane, 0, &data);
    let (cid, peer) = (rig.take_held(), rig.target.io_peer());
    // The data is still in the sender when the failure comes, and then the breach.
    peer.send_raw(&r2t(peer, cid, 0, LEN as u32));
    peer.respond(Completion::new(cid, Status::INTERNAL_ERROR));
    peer.send_raw(&[0xff; 8]);
    assert_eq!(rig.finish(write).map(drop), Ok(()));
    assert!(*rig.stored(0, LEN) == *data);
}
