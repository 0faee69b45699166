//! Namespaces that only some hosts see.

use bdev_core::Op;
use nvmf_target::{Error, NamespaceOptions};

use crate::support::command::{CC, SHUT_DOWN};
use crate::support::rig::{BLOCKS, TestDisk, null_disk};
use crate::support::*;

/// Namespace 2, which only `HOST` sees.
fn add_private(rig: &Rig) -> TestDisk {
    let private = TestDisk::new(|_| ());
    let hidden = NamespaceOptions::new().hidden(true);
    assert_eq!(rig.subsystem.add_namespace_with(&private.disk, &hidden).unwrap(), 2);
    rig.subsystem.show_namespace(2, HOST).unwrap();
    private
}

#[test]
fn to_a_host_that_is_not_shown_it_a_hidden_namespace_is_like_an_unused_nsid() {
    let rig = Rig::new();
    let private = add_private(&rig);
    let ((mut owner, mut owners_io), (mut admin, mut io)) = (rig.host(HOST), rig.host(OTHER_HOST));
    owners_io.ok(Cmd::read(0, BLOCK).nsid(2));
    private.gate.take_seen();
    for cns in [0x02, 0x07] {
        assert_eq!(nsids(&owner.ok(Cmd::identify(cns, 0)).data), [1, 2]);
        assert_eq!(nsids(&admin.ok(Cmd::identify(cns, 0)).data), [1]);
    }
    let outcome = |conn: &mut Conn, command: &Cmd, nsid| {
        let reply = conn.run(command.clone().nsid(nsid));
        (reply.status, reply.data)
    };
    let identify = |cns| Cmd::identify(cns, 0);
    for command in [identify(0x00), identify(0x03), identify(0x08), Cmd::log(0x02, 0, 512)] {
        let unused = outcome(&mut admin, &command, 3);
        assert_eq!(outcome(&mut admin, &command, 2), unused);
        assert_ne!(outcome(&mut owner, &command, 2), unused);
    }
    let block = [0; BLOCK];
    for command in [
        Cmd::read(0, BLOCK),
        Cmd::write(0, &block),
        Cmd::compare(0, &block),
        Cmd::write_zeroes(0, BLOCK),
        Cmd::deallocate(&[(0, 1)]),
        Cmd::flush(),
    ] {
        assert_eq!(io.run(command.nsid(2)).status, INVALID_NAMESPACE | DNR);
    }
    assert_eq!(private.gate.take_seen(), []);
    let reads = |admin: &mut Conn| le(&admin.ok(Cmd::log(0x02, 0, 512)).data, 64, 8);
    assert_eq!((reads(&mut owner), reads(&mut admin)), (1, 0));
}

#[test]
fn flushing_all_and_shutting_down_reach_only_the_disks_that_the_host_sees() {
    let rig = Rig::new();
    let private = add_private(&rig);
    for (host, expected) in [(OTHER_HOST, [2, 0]), (HOST, [4, 2])] {
        let (mut admin, mut io) = rig.host(host);
        io.ok(Cmd::flush().nsid(u32::MAX));
        admin.ok(Cmd::set(CC, SHUT_DOWN));
        while admin.csts() >> 2 & 0b11 != 0b10 {}
        let flushes = [&rig.disk, &private.disk].map(|disk| disk.stats().of(Op::Flush).requests);
        assert_eq!(flushes, expected);
    }
}

#[test]
fn only_hosts_whose_view_changes_are_told() {
    let (rig, disk) = (Rig::new(), null_disk());
    let mut admins = [HOST, OTHER_HOST].map(|host| rig.host(host).0);
    for admin in &mut admins {
        admin.ok(Cmd::set_feature(0x0b, 1 << 8));
        admin.submit(Cmd::event_request());
    }
    let mut told = || {
        admins.each_mut().map(|admin| {
            admin.sync();
            let noticed = admin.replies.pop_front().is_some();
            let changed = nsids(&admin.ok(Cmd::log(0x04, 0, 4096)).data);
            assert_eq!(changed, if noticed { vec![2] } else { vec![] });
            if noticed {
                admin.submit(Cmd::event_request());
            }
            noticed
        })
    };
    let subsystem = &rig.subsystem;
    subsystem.add_namespace_with(&disk, &NamespaceOptions::new().hidden(true)).unwrap();
    assert_eq!(told(), [false, false]);
    for news in [true, false] {
        subsystem.show_namespace(2, HOST).unwrap();
        assert_eq!(told(), [news, false]);
    }
    rig.finish(async move { disk.grow(2 * BLOCKS).await }).unwrap();
    assert_eq!(told(), [true, false]);
    subsystem.show_namespace(2, OTHER_HOST).unwrap();
    assert_eq!(told(), [false, true]);
    for news in [true, false] {
        subsystem.hide_namespace(2, HOST).unwrap();
        assert_eq!(told(), [news, false]);
    }
    rig.join(rig.remove_namespace(2)).unwrap();
    assert_eq!(told(), [false, true]);
}

#[test]
fn hiding_fails_every_command_that_has_not_reached_the_disk() {
    let rig = Rig::new();
    let private = add_private(&rig);
    let (_admin, mut io) = rig.host(HOST);
    let write = || Cmd::write(0, &[1; BLOCK]).nsid(2);
    private.gate.hold(true);
    let running = io.submit(write());
    rig.until(|| private.gate.held() == 1);
    let fetching = io.solicit(write().by_r2t());

    rig.subsystem.hide_namespace(2, HOST).unwrap();
    io.answer(fetching);
    for cid in [fetching.cid, io.submit(write())] {
        assert_eq!(io.reply(cid).status, INVALID_NAMESPACE | DNR);
    }
    private.gate.release();
    assert_eq!(io.reply(running).status, SUCCESS);
    assert_eq!(private.disk.stats().of(Op::Write).requests, 1);

    rig.subsystem.show_namespace(2, HOST).unwrap();
    io.ok(write());
}

#[test]
fn only_a_hidden_namespace_can_be_shown_or_hidden() {
    let rig = Rig::new();
    assert!(matches!(rig.subsystem.show_namespace(1, HOST), Err(Error::Invalid { .. })));
    assert!(matches!(rig.subsystem.hide_namespace(1, HOST), Err(Error::Invalid { .. })));
    assert!(matches!(rig.subsystem.show_namespace(2, HOST), Err(Error::NotFound { .. })));
    add_private(&rig);
    assert!(matches!(rig.subsystem.show_namespace(2, "host"), Err(Error::Invalid { .. })));
}
