//! What the options of namespaces, subsystems and listeners change for hosts.

use std::ops::RangeInclusive;

use nvmf_target::{Error, NamespaceOptions, Subsystem, SubsystemOptions};
use nvmf_tcp::ListenOptions;
use uuid::Uuid;

use crate::support::command::CAP;
use crate::support::rig::{add_null, null_disk};
use crate::support::*;

const CUSTOM: Connect<'_> = Connect { subsystem: "nqn.2026-12.com.example:own", ..Connect::ADMIN };

fn add_custom(rig: &Rig, options: &SubsystemOptions) -> Subsystem {
    let subsystem = rig.target.add_subsystem(CUSTOM.subsystem, options).unwrap();
    subsystem.allow_any_host(true);
    subsystem.add_listener(&rig.listener).unwrap();
    subsystem
}

#[test]
fn hosts_see_the_identifiers_that_a_namespace_is_given_and_none_that_is_zero() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    let mut check = |uuid, nguid, eui64, expected: &[&[u8]]| {
        let options = NamespaceOptions::new().uuid(Uuid::from_bytes([uuid; 16]));
        let options = options.nguid([nguid; 16]).eui64([eui64; 8]);
        let nsid = rig.subsystem.add_namespace_with(&null_disk(), &options).unwrap();
        let namespace = admin.ok(Cmd::identify(0, nsid)).data;
        assert_eq!(namespace[104..128], [&[nguid; 16][..], &[eui64; 8]].concat());
        let mut expected = [&expected.concat()[..], &[4, 1]].concat();
        expected.resize(4096, 0);
        assert_eq!(admin.ok(Cmd::identify(3, nsid)).data, expected);
    };
    check(7, 8, 9, &[&[1, 8, 0, 0], &[9; 8], &[2, 16, 0, 0], &[8; 16], &[3, 16, 0, 0], &[7; 16]]);
    for uuid in [5, 6] {
        check(uuid, 0, 0, &[&[3, 16, 0, 0], &[uuid; 16]]);
    }
}

#[test]
fn an_identifier_is_taken_in_every_subsystem_until_its_namespace_goes() {
    let rig = Rig::new();
    let (other, new) = (rig.add_subsystem(CUSTOM.subsystem), NamespaceOptions::new);
    for options in [new().uuid(Uuid::max()), new().nguid([1; 16]), new().eui64([1; 8])] {
        let nsid = rig.subsystem.add_namespace_with(&null_disk(), &options).unwrap();
        let disk = null_disk();
        assert!(matches!(other.add_namespace_with(&disk, &options), Err(Error::Exists { .. })));
        rig.join(rig.remove_namespace(nsid)).unwrap();
        other.add_namespace_with(&disk, &options).unwrap();
    }
}

#[test]
fn a_subsystem_may_have_more_namespaces_than_a_list_holds() {
    let rig = Rig::new();
    let subsystem = add_custom(&rig, &SubsystemOptions::new().max_nsid(65_536).firmware("6.12"));
    let (mut admin, mut io) = rig.associate(Format::PLAIN, CUSTOM);
    let controller = admin.ok(Cmd::identify(1, 0)).data;
    assert_eq!((le(&controller, 516, 4), text(&controller, 64, 8)), (65_536, "6.12"));
    assert_eq!(text(&admin.ok(Cmd::log(0x03, 0, 512)).data, 8, 8), "6.12");

    let add = |nsid| add_null(&subsystem, nsid);
    add(Some(65_536)).unwrap();
    assert!(matches!(add(Some(65_537)), Err(Error::Invalid { .. })));
    (1..=1024).for_each(|nsid| assert_eq!(add(None).unwrap(), nsid));
    io.ok(Cmd::read(0, BLOCK).nsid(65_536));
    assert_eq!(nsids(&admin.ok(Cmd::identify(2, 1024)).data), [65_536]);
    assert_eq!(admin.run(Cmd::identify(0, 65_537)).status, INVALID_NAMESPACE | DNR);
    assert_eq!(nsids(&admin.ok(Cmd::log(0x04, 0, 4096)).data), [0xffff_ffff]);
}

#[test]
fn controller_ids_go_round_their_range() {
    let rig = Rig::new();
    let subsystem = add_custom(&rig, &SubsystemOptions::new().cntlid_range(100..=101));
    let [first, second] = [(); 2].map(|()| rig.connect(Format::PLAIN, CUSTOM));
    assert_eq!([first.cntlid, second.cntlid], [100, 101]);
    assert_eq!(rig.open(Format::PLAIN).run(CUSTOM.command()).status, CONTROLLER_BUSY);
    drop(first);
    rig.until(|| subsystem.controller_count() == 1);
    assert_eq!(rig.connect(Format::PLAIN, CUSTOM).cntlid, 100);
}

#[test]
fn subsystem_options_that_hosts_could_not_be_told_are_refused() {
    let (rig, new) = (Rig::new(), SubsystemOptions::new);
    for options in [
        new().max_nsid(0),
        new().max_nsid(65_537),
        new().cntlid_range(0..=1),
        new().cntlid_range(1..=0xfff0),
        new().cntlid_range(RangeInclusive::new(2, 1)),
        new().firmware("123456789"),
    ] {
        let added = rig.target.add_subsystem(CUSTOM.subsystem, &options);
        assert!(matches!(added, Err(Error::Invalid { .. })), "{options:?}");
    }
}

#[test]
fn an_unavailable_subsystem_is_listed_and_has_hosts_try_again() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    rig.subsystem.set_available(false);
    let mut conn = rig.open(Format::PLAIN);
    assert_eq!(conn.run(Connect::ADMIN.command()).status, CONTROLLER_BUSY);
    let mut discovery =
        rig.enable(Format::PLAIN, Connect { subsystem: DISCOVERY, ..Connect::ADMIN });
    assert_eq!(text(&discovery.ok(Cmd::log(0x70, 1024, 1024)).data, 256, 256), SUBSYSTEM);
    io.ok(Cmd::flush());
    rig.subsystem.set_available(true);
    conn.ok(Connect::ADMIN.command());
}

#[test]
fn a_listeners_limits_are_clamped_advertised_and_enforced() {
    let rig = Rig::new();
    // Queue depth, admin queue depth, I/O queues, transfer and in-capsule data.
    for (asked, offered) in [
        ([64, 48, 3, 100 * KIB, 4 * KIB + 1], [64, 48, 3, 64 * KIB, 4 * KIB]),
        ([0; 5], [2, 32, 1, 8 * KIB, 0]),
        ([65_535, 65_535, 65_535, usize::MAX, usize::MAX], [1024, 256, 128, 4 * MIB, 128 * KIB]),
    ] {
        let options = ListenOptions::new()
            .max_queue_depth(asked[0] as u16)
            .max_admin_queue_depth(asked[1] as u16)
            .max_io_queues(asked[2] as u16)
            .max_transfer(asked[3])
            .in_capsule_len(asked[4]);
        let (listener, site) = rig.listen(&options);
        rig.subsystem.add_listener(&listener).unwrap();
        let [depth, admin_depth, queues] = [0, 1, 2].map(|index| offered[index] as u16);
        let [.., transfer, in_capsule] = offered;
        let refused = |connect: Connect<'_>| {
            site.open(Format::PLAIN).run(connect.command()).status == INVALID_PARAMETERS | DNR
        };

        assert!(refused(Connect { sqsize: admin_depth, ..Connect::ADMIN }));
        let mut admin =
            site.enable(Format::PLAIN, Connect { sqsize: admin_depth - 1, ..Connect::ADMIN });
        assert_eq!(admin.ok(Cmd::get(CAP)).result as u16, depth - 1);
        assert_eq!(admin.ok(Cmd::set_feature(7, 0xfff_0fff)).result as u16, queues - 1);
        let controller = admin.ok(Cmd::identify(1, 0)).data;
        assert_eq!((4096 << controller[77], le(&controller, 514, 2)), (transfer, depth.into()));
        assert_eq!(le(&controller, 1792, 4) as usize * 16, 64 + in_capsule);

        let queue = |sqsize| Connect { sqsize, ..Connect::ADMIN.io(admin.cntlid, queues) };
        assert!(refused(queue(depth)));
        let mut io = site.connect(Format::PLAIN, queue(depth - 1));
        io.ok(Cmd::read(0, transfer));
        assert_eq!(io.run(Cmd::read(0, transfer + BLOCK)).status, INVALID_FIELD | DNR);
        let write = |data: &[u8]| Cmd::write(0, data).inline(data);
        if in_capsule > 0 {
            io.ok(write(&pattern(1, in_capsule)));
            assert_eq!(rig.stored(0, in_capsule), pattern(1, in_capsule));
        }
        io.submit(write(&pattern(2, in_capsule + BLOCK)));
        io.expect_termination();
    }
}
