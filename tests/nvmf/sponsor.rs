//! What a target tells a disk that asks, before it takes over from another target, whether its
//! requests are still wanted.

use crate::support::rig::TestDisk;
use crate::support::*;

const WITH_KEEP_ALIVE: Connect<'_> = Connect { kato_ms: 5000, ..Connect::ADMIN };

fn are_wanted(rig: &Rig) -> bool {
    rig.finish(rig.gate.ask_sponsor(None))
}

/// A host whose write the disk is sitting on.
fn with_a_held_write(rig: &Rig) -> (Conn, Conn) {
    let (admin, mut io) = rig.associate(Format::PLAIN, WITH_KEEP_ALIVE);
    rig.gate.hold(true);
    io.submit(Cmd::write(0, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);
    (admin, io)
}

#[test]
fn a_punctual_hosts_write_is_wanted_and_its_connections_stay() {
    let rig = Rig::new();
    let (mut admin, mut io) = with_a_held_write(&rig);
    for _ in 0..3 {
        rig.pass(secs(5));
        assert!(are_wanted(&rig));
        admin.ok(Cmd::keep_alive());
    }
    rig.gate.release();
    io.ok(Cmd::flush());
}

#[test]
fn a_write_is_not_wanted_once_either_connection_has_closed_or_the_keep_alive_is_late() {
    /// It returns the connections that stay open.
    type Desertion = fn(&Rig, Conn, Conn) -> Vec<Conn>;
    let desertions: [Desertion; 4] = [
        |_, _, io| vec![io],
        |_, admin, _| vec![admin],
        |rig, admin, io| {
            rig.pass(secs(6));
            vec![admin, io]
        },
        // These may have lain in the socket since before the host left.
        |rig, mut admin, io| {
            rig.pass(secs(6));
            (0..2).for_each(|_| drop(admin.ok(Cmd::keep_alive())));
            vec![admin, io]
        },
    ];
    for desert in desertions {
        let rig = Rig::new();
        let (admin, io) = with_a_held_write(&rig);
        let _kept = desert(&rig, admin, io);
        assert!(!are_wanted(&rig) && !are_wanted(&rig));
        rig.gate.release();
        rig.settle();
        assert!(are_wanted(&rig));
    }
}

#[test]
fn a_late_hosts_command_that_has_not_reached_the_disk_never_does() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.associate(Format::PLAIN, WITH_KEEP_ALIVE);
    io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    rig.pass(secs(6));
    assert!(are_wanted(&rig));
    io.expect_close();
    assert_eq!(rig.gate.take_seen(), []);
}

#[test]
fn a_host_that_was_late_once_is_trusted_again_after_a_timeout_of_punctuality() {
    let rig = Rig::new();
    let (mut admin, _io) = with_a_held_write(&rig);
    for pause in [6, 3, 3] {
        rig.pass(secs(pause));
        admin.ok(Cmd::keep_alive());
    }
    assert!(are_wanted(&rig));
    rig.gate.release();
}

#[test]
fn an_orphan_on_another_namespace_is_no_matter() {
    let (rig, other) = (Rig::new(), TestDisk::new(|_| ()));
    rig.subsystem.add_namespace(&other.disk).unwrap();
    drop(with_a_held_write(&rig));
    assert!(rig.finish(other.gate.ask_sponsor(None)) && !are_wanted(&rig));
    rig.gate.release();
}

#[test]
fn a_stall_discredits_the_hosts_before_it_until_a_keep_alive_must_be_fresh() {
    // The host connects at 0, and the disk asks at 100.
    for (kato_ms, resumed, is_wanted) in [
        (0, Some(1), false),
        (0, None, true),
        (120_000, Some(1), false),
        (60_000, Some(40), false),
        (60_000, Some(30), true),
    ] {
        let rig = Rig::new();
        let (mut admin, mut io) =
            rig.associate(Format::PLAIN, Connect { kato_ms, ..Connect::ADMIN });
        rig.gate.hold(true);
        io.submit(Cmd::write(0, &[1; BLOCK]));
        rig.until(|| rig.gate.held() == 1);
        for _ in 0..2 {
            rig.pass(secs(50));
            admin.ok(Cmd::keep_alive());
        }
        // `None` is a stall that ended before the host came.
        let ago = secs(resumed.map_or(200, |resumed| 100 - resumed));
        assert_eq!(rig.finish(rig.gate.ask_sponsor(Some(ago))), is_wanted, "{kato_ms} {ago:?}");
        rig.gate.release();
    }
}
