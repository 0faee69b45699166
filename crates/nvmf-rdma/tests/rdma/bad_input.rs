//! What a host gets wrong costs it one command or one connection, and costs others nothing.

use std::time::Duration;

use nvme_spec::rdma::{ConnectAccept, ConnectReject, ConnectRequest, RejectStatus};
use nvme_spec::{Command, Nsid, Sgl, SglKind, Status};
use nvmf_rdma::internal::{Profile, Refusal, Terms};
use zerocopy::{FromBytes, IntoBytes};

use crate::raw::{Conn, list, read, request, terms, write};
use crate::rig::{Rig, pattern, shared, unshared};

fn rejection(rig: &Rig, terms: Terms) -> RejectStatus {
    match rig.dial(terms, 1) {
        Err(Refusal::Rejected(data)) => ConnectReject::read_from_bytes(&data).unwrap().sts,
        _ => panic!("it was not rejected"),
    }
}

#[test]
fn wrong_private_data_is_rejected_with_its_status() {
    let (rig, good) = (Rig::new(), request(1, 128));
    let cases = [
        (Terms { private_data: Vec::new(), ..terms(good) }, RejectStatus::INVALID_LENGTH),
        (
            Terms { private_data: good.as_bytes()[..31].into(), ..terms(good) },
            RejectStatus::INVALID_LENGTH,
        ),
        (terms(ConnectRequest { recfmt: 1.into(), ..good }), RejectStatus::INVALID_RECFMT),
        (terms(request(129, 128)), RejectStatus::INVALID_QID),
        (terms(request(1, 129)), RejectStatus::INVALID_HSQSIZE),
        (terms(request(1, 1)), RejectStatus::INVALID_HSQSIZE),
        (
            terms(ConnectRequest { hsqsize_z: u16::MAX.into(), ..good }),
            RejectStatus::INVALID_HSQSIZE,
        ),
        (terms(ConnectRequest { hrqsize: 126.into(), ..good }), RejectStatus::INVALID_HRQSIZE),
        (Terms { reads_in: 0, ..terms(good) }, RejectStatus::INVALID_IRD),
    ];
    for (terms, status) in cases {
        assert_eq!(rejection(&rig, terms), status);
    }
    assert_eq!(rig.target.connection_count(), 0);
    rig.host("good", 8).io.assert_works();
}

#[test]
fn a_host_past_the_connection_limit_is_told_that_resources_lack() {
    let rig = Rig::new();
    rig.target.set_max_connections(1);
    let _first = rig.dial(terms(request(0, 32)), 1).unwrap();
    assert_eq!(rejection(&rig, terms(request(0, 32))), RejectStatus::NO_RESOURCES);
}

#[test]
fn padded_private_data_and_a_host_that_asks_to_read_are_accepted() {
    let rig = Rig::new();
    let mut terms = Terms { reads_out: 1, ..terms(request(1, 64)) };
    terms.private_data.resize(56, 0);
    let host = rig.host_with("esxi", 64, terms, 64);
    let accept = ConnectAccept::read_from_bytes(&host.io.peer.private_data).unwrap();
    assert_eq!((accept.recfmt.get(), accept.crqsize.get()), (0, 64));
    host.io.assert_works();
}

#[test]
fn a_wrong_sgl_fails_its_command_alone() {
    let rig = Rig::new();
    let host = rig.host("careless", 8);
    let (io, half) = (&host.io, host.io.keyed(0, 512));
    let at = |offset: u64, sgl: Sgl| Sgl { address: offset.into(), ..sgl };
    let ragged = Sgl { kind: SglKind::LAST_SEGMENT_IN_CAPSULE, ..Sgl::in_capsule(0, 17) };
    let cases: [(Command, Sgl, &[u8], Status); 15] = [
        (read(0, 1024), half, &[], Status::INVALID_SGL_LENGTH),
        (write(0, 1024), io.keyed(0, 2048), &[], Status::INVALID_SGL_LENGTH),
        (write(0, 1024), io.keyed(0, 0), &[], Status::INVALID_SGL_LENGTH),
        (read(0, 512), Sgl::transport(512), &[], Status::INVALID_SGL_TYPE),
        (read(0, 512), Sgl::data_block(0, 512), &[], Status::INVALID_SGL_TYPE),
        (read(0, 512), Sgl::in_capsule(0, 512), &[0; 512], Status::INVALID_SGL_TYPE),
        (write(0, 512), Sgl::in_capsule(0, 512), &[0; 511], Status::INVALID_SGL_LENGTH),
        (write(0, 512), Sgl::in_capsule(513, 512), &[0; 512], Status::INVALID_SGL_OFFSET),
        (write(0, 512), Sgl::in_capsule(u64::MAX, 512), &[0; 512], Status::INVALID_SGL_OFFSET),
        (read(0, 512), list(0), &[], Status::INVALID_SGL_SEGMENT),
        (read(0, 512), ragged, &[0; 17], Status::INVALID_SGL_SEGMENT),
        (read(0, 1024), list(2), half.as_bytes(), Status::INVALID_SGL_LENGTH),
        (read(0, 512), at(32, list(1)), half.as_bytes(), Status::INVALID_SGL_OFFSET),
        (read(0, 512), list(1), &[0; 16], Status::INVALID_SGL_TYPE),
        (read(0, 17 * 512), list(17), &half.as_bytes().repeat(17), Status::INVALID_SGL_COUNT),
    ];
    for (index, (command, sgl, data, status)) in cases.into_iter().enumerate() {
        assert_eq!(io.call(command, sgl, data), status, "case {index}");
    }
    assert_eq!(rig.gate.take_seen(), []);
    assert_eq!(io.call(Command::flush(Nsid(1)), at(77, list(3)), &[]), Status::SUCCESS);
    io.assert_works();
}

#[test]
fn a_fault_in_a_key_or_a_capsule_ends_that_connection_alone() {
    type Fault = fn(&Conn<'_>);
    fn wrong_key(io: &Conn<'_>) -> Sgl {
        let remote = io.peer.remote(0);
        Sgl::keyed(remote.address, 8192, remote.key ^ 1, false).unwrap()
    }
    let faults: [Fault; 7] = [
        |io| io.send(read(0, 8192), wrong_key(io), &[]),
        |io| io.send(write(0, 8192), wrong_key(io), &[]),
        |io| io.send(read(0, 8192), io.keyed((4 << 20) - 512, 8192), &[]),
        |io| io.send(read(0, 512), Sgl { address: u64::MAX.into(), ..io.keyed(0, 512) }, &[]),
        // That key is a region's, which cannot be invalidated.
        |io| {
            io.send(read(0, 512), Sgl { kind: SglKind::KEYED_INVALIDATE, ..io.keyed(0, 512) }, &[])
        },
        |io| io.peer.send(&[0; 63], None),
        |io| io.send(write(0, 8192), Sgl::in_capsule(0, 8192), &[7; 8192]),
    ];
    for (profile, options) in
        [(Profile::roce(), shared()), (Profile::roce(), unshared()), (Profile::iwarp(), shared())]
    {
        let rig = Rig::with(profile, &options);
        let bystander = rig.host("bystander", 8);
        let receives = rig.sim.census().shared_receives;
        for (index, fault) in faults.iter().enumerate() {
            let host = rig.host("careless", 8);
            fault(&host.io);
            assert_eq!(host.io.exchange(), [], "fault {index}");
            rig.pass(Duration::from_secs(1));
            assert_eq!(rig.target.connection_count(), 3, "fault {index}");
            assert_eq!(rig.ended("protocol_error"), index as u64 + 1, "fault {index}");
            assert_eq!(rig.sim.census().shared_receives, receives);
            assert!(rig.gate.take_seen().iter().all(|(op, ..)| *op == bdev_core::Op::Read));
            drop(host);
            rig.pass(Duration::from_secs(1));
            rig.pass(Duration::from_secs(1));
        }
        bystander.io.assert_works();
    }
}

#[test]
fn more_capsules_than_the_queue_holds_end_that_connection_and_stall_no_other() {
    let rig = Rig::with(Profile::roce(), &shared().shared_receive_queue(16));
    let (flooder, bystander) = (rig.host("flooder", 8), rig.host("bystander", 8));
    rig.gate.hold(true);
    for _ in 0..400 {
        flooder.io.send(write(0, 4096), Sgl::in_capsule(0, 4096), &[1; 4096]);
    }
    assert_eq!(flooder.io.exchange(), []);
    assert_eq!(rig.ended("protocol_error"), 1);
    assert!(rig.gate.held() <= 12, "{} commands ran", rig.gate.held());
    rig.gate.hold(false);
    // The flooder's commands are still in the disk, and hold none of the shared receives.
    assert_eq!(rig.sim.census().shared_receives, 16);
    bystander.io.assert_works();
}

#[test]
fn a_host_that_takes_no_responses_stalls_no_other_and_is_removed() {
    let rig = Rig::new();
    let (deaf, bystander) =
        (rig.host_with("deaf", 64, terms(request(1, 64)), 1), rig.host("other", 8));
    for _ in 0..32 {
        deaf.io.send(read(0, 65_536), deaf.io.keyed(0, 65_536), &[]);
    }
    assert_eq!(deaf.io.exchange().len(), 1);
    bystander.io.assert_works();
    rig.pass(Duration::from_secs(29));
    assert_eq!(rig.ended("stalled"), 0);
    rig.pass(Duration::from_secs(2));
    rig.pass(Duration::from_secs(30));
    assert_eq!(rig.ended("stalled"), 1);
    bystander.io.assert_works();
}

#[test]
fn a_connection_that_never_sends_connect_is_closed() {
    let rig = Rig::new();
    let _silent = rig.dial(terms(request(0, 32)), 1).unwrap();
    rig.pass(Duration::from_secs(11));
    assert_eq!((rig.ended("connect_timeout"), rig.target.connection_count()), (1, 0));
}

#[test]
fn random_capsules_never_harm_the_target() {
    let (rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(5));
    let bystander = rig.host("bystander", 8);
    for round in 0..20 {
        let host = rig.host("random", 32);
        for conn in [&host.io, &host.admin] {
            for _ in 0..24 {
                let mut command = [read(0, 1024), write(0, 1024), Command::deallocate(Nsid(1), 3)]
                    [rng.usize(..3)];
                let mut sgl =
                    [conn.keyed(0, 1024), list(2), Sgl::in_capsule(0, 1024)][rng.usize(..3)];
                command.as_mut_bytes()[rng.usize(..64)] = rng.u8(..);
                if round % 2 == 0 {
                    sgl.as_mut_bytes()[rng.usize(..16)] = rng.u8(..);
                }
                let halves = [conn.keyed(0, 512), conn.keyed(512, 512)];
                conn.send(
                    command,
                    sgl,
                    &[halves.as_bytes(), &pattern(1, rng.usize(..2000))].concat(),
                );
            }
            conn.exchange();
        }
    }
    bystander.io.assert_works();
}
