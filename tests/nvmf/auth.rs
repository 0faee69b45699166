//! DH-HMAC-CHAP, with a host that builds its own messages, in the null group.

use hmac::{Hmac, KeyInit, Mac};
use nvmf_target::auth::{Algorithms, Group, Keys};
use nvmf_target::internal::{Guard, allow_guarded_host, queues, report};
use sha2::Sha256;

use crate::support::command::{CAP, CC, ENABLED};
use crate::support::*;

/// The bytes 0 to 31, and 200 to 231.
const KEY: (&str, u8) = ("DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:", 0);
const OTHER_KEY: (&str, u8) = ("DHHC-1:00:yMnKy8zNzs/Q0dLT1NXW19jZ2tvc3d7f4OHi4+Tl5ufLkDyH:", 200);
const ATR: u64 = 1 << 17;
const REQUIRED: u16 = 0x191 | DNR;
const TRANSACTION: u8 = 9;

fn keys((key, _): (&str, u8)) -> Keys {
    Keys::new(key.parse().unwrap(), Some(OTHER_KEY.0.parse().unwrap()))
}

/// Any host is allowed too.
fn guarded() -> Rig {
    let rig = Rig::new();
    rig.subsystem.allow_host_with_keys(HOST, &keys(KEY)).unwrap();
    rig
}

fn send(message: &[u8]) -> Cmd {
    Cmd::fabrics(0x05).cdw(10, 0xe901_0100).cdw(11, message.len() as u32).data(message)
}

fn receive(len: usize) -> Cmd {
    Cmd::fabrics(0x06).cdw(10, 0xe901_0100).cdw(11, len as u32).room(len)
}

fn message(kind: u8, id: u8, len: usize) -> Vec<u8> {
    let mut message = vec![kind, id, 0, 0, TRANSACTION];
    message.resize(len, 0);
    message
}

/// It offers SHA-256 and `group`.
fn negotiate(group: u8) -> Vec<u8> {
    let mut message = message(0, 0, 72);
    message[7..13].copy_from_slice(&[1, 1, 0, 1, 1, 1]);
    message[42] = group;
    message
}

fn response((_, first): (&str, u8), challenge: &[u8], sequence: &[u8], names: String) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(&Vec::from_iter(first..first + 32)).unwrap();
    let text = [challenge, sequence, &[TRANSACTION, 0, 0], names.as_bytes()].concat();
    mac.chain_update(text).finalize().as_bytes().to_vec()
}

/// Fetches a challenge, and makes the reply to it.
fn reply(conn: &mut Conn, key: (&str, u8)) -> Vec<u8> {
    conn.ok(send(&negotiate(0)));
    let challenge = conn.ok(receive(4096)).data;
    assert_eq!(challenge[..12], [1, 1, 0, 0, TRANSACTION, 0, 32, 0, 1, 0, 0, 0]);
    assert!(challenge.len() == 4096 && le(&challenge, 12, 4) != 0);
    let names = format!("HostHost{HOST}\0{SUBSYSTEM}");
    let mut reply = message(1, 2, 80);
    reply[6] = 32;
    reply[16..48].copy_from_slice(&response(key, &challenge[16..48], &challenge[12..16], names));
    reply
}

/// One way. Returns the last command's status and data.
fn attempt(conn: &mut Conn, key: (&str, u8)) -> (u16, Vec<u8>) {
    let reply = reply(conn, key);
    conn.ok(send(&reply).by_r2t());
    let verdict = conn.run(receive(16));
    (verdict.status, verdict.data)
}

#[track_caller]
fn authenticate(conn: &mut Conn, key: (&str, u8)) {
    let mut success = message(1, 3, 16);
    success[6] = 32;
    assert_eq!(attempt(conn, key), (SUCCESS, success));
}

#[track_caller]
fn challenged(rig: &Rig, connect: Connect<'_>) -> Conn {
    let mut conn = rig.open(Format::PLAIN);
    let result = conn.ok(connect.command()).result;
    assert_eq!(result & !0xffff, ATR);
    conn.cntlid = result as u16;
    conn
}

fn associate(rig: &Rig) -> (Conn, Conn) {
    let mut admin = challenged(rig, Connect::ADMIN);
    authenticate(&mut admin, KEY);
    admin.ok(Cmd::set(CC, ENABLED));
    let mut io = challenged(rig, Connect::ADMIN.io(admin.cntlid, 1));
    authenticate(&mut io, KEY);
    (admin, io)
}

/// The target gives this explanation, and then closes the connection.
#[track_caller]
fn expect_failure(rig: &Rig, mut conn: Conn, explanation: u8) {
    let failure = conn.ok(receive(4096)).data;
    assert_eq!([&failure[..2], &failure[6..8]], [[0, 0xf1], [1, explanation]]);
    rig.pass(secs(1));
    conn.expect_close();
}

/// How many have been refused for `label`, and the latest incident's message.
fn refused(rig: &Rig, label: &str) -> (u64, String) {
    let report = report(&rig.target);
    let count = report.refusals.iter().find(|(cause, _)| cause.label() == label).unwrap().1;
    (count, report.recent_errors[0].incident.message.clone())
}

#[test]
fn each_queue_runs_nothing_until_it_has_authenticated_even_where_any_host_is_allowed() {
    let rig = guarded();
    let mut admin = challenged(&rig, Connect::ADMIN);
    let enable = || Cmd::set(CC, ENABLED);
    for command in [Cmd::get(CAP), enable(), Cmd::keep_alive(), Connect::ADMIN.command()] {
        assert_eq!(admin.run(command).status, REQUIRED);
    }
    assert_eq!(rig.subsystem.controller_count(), 0);
    authenticate(&mut admin, KEY);
    admin.ok(enable());
    assert_eq!(le(&admin.ok(Cmd::identify(1, 0)).data, 78, 2), admin.cntlid.into());

    let mut io = challenged(&rig, Connect::ADMIN.io(admin.cntlid, 1));
    let data = pattern(1, BLOCK);
    assert_eq!(io.run(Cmd::write(0, &data)).status, REQUIRED);
    let reply = reply(&mut io, KEY);
    io.ok(send(&reply));
    assert_eq!(io.run(Cmd::read(0, BLOCK)).status, REQUIRED);
    io.ok(receive(4096));
    assert_eq!(io.ok(Cmd::read(0, BLOCK)).data, [0; BLOCK]);

    let (_admin, mut free) = rig.host(OTHER_HOST);
    free.ok(Cmd::write(0, &data));
    let proved = queues(&rig.target, SUBSYSTEM).into_iter().map(|own| own.authenticated.is_some());
    assert_eq!(Vec::from_iter(proved), [true, true, false, false]);
}

#[test]
fn a_queue_that_challenges_the_controller_opens_only_once_it_accepts_the_answer() {
    let rig = guarded();
    for accepts in [true, false] {
        let mut admin = challenged(&rig, Connect::ADMIN);
        let mut reply = reply(&mut admin, KEY);
        (reply[8], reply[12], reply[48]) = (1, 77, 5);
        admin.ok(send(&reply));
        let success = admin.ok(receive(48)).data;
        let names = format!("Controller{SUBSYSTEM}\0{HOST}");
        assert_eq!(success[8], 1);
        assert_eq!(success[16..], response(OTHER_KEY, &reply[48..], &reply[12..16], names));
        assert_eq!(admin.run(Cmd::get(CAP)).status, REQUIRED);
        if accepts {
            admin.ok(send(&message(1, 4, 16)));
            admin.ok(Cmd::get(CAP));
        } else {
            admin.ok(send(&[0, 0xf0, 0, 0, TRANSACTION, 0, 1, 1]));
            assert_eq!(admin.run(Cmd::get(CAP)).status, REQUIRED);
            rig.pass(secs(1));
            admin.expect_close();
        }
    }
    let (count, message) = refused(&rig, "authentication_failed");
    assert!(count == 1 && message.contains("rejects the controller's key"), "{message}");
}

#[test]
fn a_stranger_with_a_hosts_name_takes_neither_its_ids_nor_its_queues() {
    let rig = guarded();
    let ids = nvmf_target::SubsystemOptions::new().cntlid_range(5..=5);
    rig.finish({
        let target = rig.target.clone();
        async move { target.remove_subsystem(SUBSYSTEM).await.unwrap() }
    });
    let subsystem = rig.target.add_subsystem(SUBSYSTEM, &ids).unwrap();
    subsystem.add_namespace(&rig.disk).unwrap();
    subsystem.allow_host_with_keys(HOST, &keys(KEY)).unwrap();
    subsystem.add_listener(&rig.listener).unwrap();

    let io_connect = |qid| Connect::ADMIN.io(5, qid);
    let strangers = [Connect::ADMIN, io_connect(1), io_connect(2)].map(|own| challenged(&rig, own));
    let (mut admin, mut io) = associate(&rig);
    for mut stranger in strangers {
        assert_eq!(stranger.run(Cmd::read(0, BLOCK)).status, REQUIRED);
        let reply = reply(&mut stranger, OTHER_KEY);
        stranger.ok(send(&reply));
        expect_failure(&rig, stranger, 1);
    }
    admin.ok(Cmd::keep_alive());
    io.ok(Cmd::read(0, BLOCK));
    assert_eq!(queues(&rig.target, SUBSYSTEM).len(), 2);
    let (count, message) = refused(&rig, "authentication_failed");
    assert!(count == 3 && message.contains("its key is not the one"), "{message}");
}

#[test]
fn a_connect_that_cannot_be_carried_out_fails_the_last_command_and_may_be_tried_again() {
    let rig = guarded();
    let mut lost = challenged(&rig, Connect::ADMIN.io(77, 1));
    assert_eq!(attempt(&mut lost, KEY).0, INVALID_PARAMETERS);
    let mut overtaken = challenged(&rig, Connect::ADMIN);
    rig.subsystem.allow_host_with_keys(HOST, &keys(OTHER_KEY)).unwrap();
    assert_eq!(attempt(&mut overtaken, KEY).0, CONTROLLER_BUSY);
    assert_eq!(overtaken.run(Cmd::get(CAP)).status, REQUIRED);
    rig.pass(secs(1));
    lost.expect_close();
    overtaken.expect_close();
}

#[test]
fn a_wrong_replayed_or_misplaced_message_closes_the_connection() {
    let rig = guarded();
    let recorded = reply(&mut challenged(&rig, Connect::ADMIN), KEY);
    let edited = |offset: usize, value| {
        let mut message = negotiate(0);
        message[offset] = value;
        message
    };
    for (negotiates, message, explanation) in [
        (false, recorded.clone(), 7),
        (false, message(1, 4, 16), 7),
        (false, vec![0], 6),
        (false, edited(6, 1), 3),
        (false, edited(7, 2), 6),
        (false, edited(8, 2), 2),
        (false, edited(10, 31), 6),
        (false, edited(12, 4), 4),
        (false, edited(42, 6), 5),
        (true, recorded.clone(), 1),
        (true, recorded[..79].into(), 6),
        (true, negotiate(0), 7),
    ] {
        let mut conn = challenged(&rig, Connect::ADMIN);
        if negotiates {
            reply(&mut conn, KEY);
        }
        conn.ok(send(&message));
        expect_failure(&rig, conn, explanation);
    }
    expect_failure(&rig, challenged(&rig, Connect::ADMIN), 7);

    for command in [receive(0), receive(4096).cdw(10, 0), send(&negotiate(0)).cdw(11, 4)] {
        let mut conn = challenged(&rig, Connect::ADMIN);
        assert_ne!(conn.run(command).status, SUCCESS);
        rig.pass(secs(1));
        conn.expect_close();
    }

    // A host without keys has nothing to prove itself with.
    let mut keyless = rig.enable(Format::PLAIN, Connect { host: OTHER_HOST, ..Connect::ADMIN });
    keyless.ok(send(&negotiate(0)));
    expect_failure(&rig, keyless, 1);
}

#[test]
fn no_run_of_commands_without_the_key_opens_a_queue() {
    let rig = guarded();
    let recorded = reply(&mut challenged(&rig, Connect::ADMIN), KEY);
    for seed in 0..60 {
        let (mut rng, mut conn) =
            (fastrand::Rng::with_seed(seed), challenged(&rig, Connect::ADMIN));
        let mut unanswered = Vec::new();
        for _ in 0..8 {
            let command = match rng.u8(..7) {
                0 | 1 => send(&negotiate(rng.u8(..2))),
                2 => send(&recorded),
                3 => send(&message(rng.u8(..2), rng.u8(..5), rng.usize(1..100))).by_r2t(),
                4 => receive(rng.usize(..64)),
                5 => receive(4096).cdw(rng.usize(10..12), rng.u32(..)),
                _ => receive(4096),
            };
            unanswered.push(conn.submit(command));
            if rng.bool() {
                unanswered.drain(..).for_each(|cid| drop(conn.reply(cid)));
            }
        }
        assert_eq!(conn.run(Cmd::get(CAP)).status, REQUIRED, "seed {seed}");
        rig.pass(secs(30));
        conn.expect_close();
    }
    assert_eq!(report(&rig.target).reactors.iter().map(|own| own.admin_connects).sum::<u64>(), 0);
}

#[test]
fn a_host_that_leaves_or_stalls_is_reported() {
    let rig = guarded();
    drop(challenged(&rig, Connect::ADMIN));
    rig.until(|| rig.target.connection_count() == 0);
    let (count, message) = refused(&rig, "authentication_unfinished");
    assert!(count == 1 && message.contains("does it have its key?"), "{message}");

    let mut silent = challenged(&rig, Connect::ADMIN);
    rig.pass(secs(29));
    reply(&mut silent, KEY);
    rig.pass(secs(1));
    silent.expect_close();
    let (count, message) = refused(&rig, "authentication_unfinished");
    assert!(count == 2 && message.contains("within 30 seconds"), "{message}");
}

#[test]
fn a_live_queue_authenticates_again_with_a_new_key_between_its_reads() {
    let rig = guarded();
    let (mut admin, mut io) = associate(&rig);
    rig.subsystem.allow_host_with_keys(HOST, &keys(OTHER_KEY)).unwrap();
    authenticate(&mut admin, OTHER_KEY);
    let answer = reply(&mut io, OTHER_KEY);
    io.ok(Cmd::read(0, BLOCK));
    io.ok(send(&answer));
    io.ok(Cmd::read(0, BLOCK));
    assert_eq!(io.ok(receive(16)).data[..2], [1, 3]);

    // One that is left unfinished is forgotten.
    io.ok(send(&negotiate(1)));
    rig.pass(secs(30));
    io.ok(Cmd::read(0, BLOCK));
    let stale = reply(&mut io, KEY);
    io.ok(send(&stale));
    expect_failure(&rig, io, 1);
    admin.ok(Cmd::keep_alive());
}

#[test]
fn a_host_that_is_given_keys_loses_the_connections_that_it_made_without() {
    let rig = Rig::new();
    let ((mut admin, mut io), (_admin, mut other)) = (rig.host(HOST), rig.host(OTHER_HOST));
    rig.subsystem.allow_host_with_keys(HOST, &keys(KEY)).unwrap();
    admin.expect_close();
    io.expect_close();
    other.ok(Cmd::read(0, BLOCK));
    // Allowing it again does not lift them.
    rig.subsystem.allow_host(HOST).unwrap();
    associate(&rig);
}

#[test]
fn a_host_whose_keys_are_missing_is_told_to_try_again() {
    let rig = Rig::new();
    allow_guarded_host(&rig.subsystem, HOST, Some(Guard::Missing)).unwrap();
    assert_eq!(rig.open(Format::PLAIN).run(Connect::ADMIN.command()).status, CONTROLLER_BUSY);
    assert_eq!(refused(&rig, "key_missing").0, 1);
}

#[test]
fn a_target_can_forbid_the_null_group() {
    let rig = guarded();
    rig.target.set_auth_algorithms(&Algorithms::new().groups(&[Group::Ffdhe2048]));
    let mut conn = challenged(&rig, Connect::ADMIN);
    conn.ok(send(&negotiate(0)));
    expect_failure(&rig, conn, 5);
}
