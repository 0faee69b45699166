//! What a namespace says of itself, and what happens when it changes.

use bdev_core::{Bdev, DiskEvent, IoError};
use nvme_host::ErrorKind;
use nvme_spec::identify::{IdentifyNamespace, nsattr, nsfeat, vwc};

use super::mock::{BLOCK, BLOCKS, MockNamespace, Target};
use super::rig::{Rig, seconds};

fn first(target: &mut Target) -> &mut MockNamespace {
    target.namespaces.get_mut(&1).unwrap()
}

#[test]
fn sizes_and_limits_come_from_identify() {
    let mut rig = Rig::new();
    rig.target.limits.dmrsl.set(1000);
    let id = &mut first(&mut rig.target).id;
    (id.nsfeat, id.nsattr) = (nsfeat::OPTIMAL_IO | nsfeat::ATOMICS, nsattr::WRITE_PROTECTED);
    (id.npwg_z, id.npdg_z, id.nawupf_z) = (7.into(), 127.into(), 31.into());
    let info = rig.disk().info();
    assert_eq!((info.block_size, info.blocks), (512, BLOCKS));
    let sizes = [info.physical_block_size, info.atomic_write_size, info.discard_size];
    assert_eq!(sizes, [4096, 16_384, 65_536]);
    assert_eq!((info.max_transfer_blocks, info.max_erase_blocks), (256, 1000));
    assert!(info.shared && info.volatile_cache && info.read_only && !info.unmap_zeroes);
}

#[test]
fn identity_comes_from_whichever_identifiers_there_are() {
    let identity = |uuid: u8, nguid: u8, eui64: u8| {
        let mut rig = Rig::new();
        let namespace = first(&mut rig.target);
        (namespace.uuid, namespace.id.nguid, namespace.id.eui64) =
            ([uuid; _], [nguid; _], [eui64; _]);
        let identity = rig.connect().unwrap().namespace(1).unwrap().identity();
        identity.map(|identity| (identity.uuid.into_bytes(), identity.nguid))
    };
    assert_eq!(identity(1, 2, 3), Some(([1; 16], [2; 16])));
    assert_eq!(identity(1, 0, 0), Some(([1; 16], [1; 16])));
    assert_eq!(identity(0, 2, 3), Some(([2; 16], [2; 16])));
    assert_eq!(identity(0, 0, 3), identity(0, 0, 3));
    assert_ne!(identity(0, 0, 3).unwrap(), identity(0, 0, 4).unwrap());
    assert_eq!(identity(0, 0, 0), None);
}

#[test]
fn an_unusable_namespace_is_refused_by_name_and_spoils_no_other() {
    type Case = (fn(&mut IdentifyNamespace), ErrorKind, &'static str);
    let cases: [Case; 5] = [
        (|id| id.lbaf[0].ms.set(8), ErrorKind::Unsupported, "8 bytes of metadata"),
        (|id| id.lbaf[0].lbads = 0, ErrorKind::Unsupported, "block size"),
        (|id| id.lbaf[0].lbads = 200, ErrorKind::Unsupported, "block size"),
        (|id| id.flbas = 3, ErrorKind::Protocol, "FLBAS"),
        (|id| id.nsze.set(u64::MAX), ErrorKind::Protocol, "8 EiB"),
    ];
    for (spoil, kind, words) in cases {
        let mut rig = Rig::new();
        rig.target.namespaces.insert(2, MockNamespace::new(2));
        spoil(&mut first(&mut rig.target).id);
        let controller = rig.connect().unwrap();
        let error = controller.namespace(1).unwrap_err();
        let message = error.to_string();
        assert!(error.kind() == kind && message.contains(words), "{error:?}");
        assert!(message.starts_with("namespace 1 of nqn."), "{message}");
        assert!(controller.namespace(2).is_ok());
    }
}

#[test]
fn a_disk_grows_with_its_namespace() {
    let mut rig = Rig::new();
    let lane = rig.open();
    let mut watch = lane.channel.disk().watch();
    let namespace = first(&mut rig.target);
    namespace.id.nsze.set(BLOCKS + 1);
    namespace.bytes.extend([5; BLOCK]);
    rig.target.announce(1);
    assert_eq!(rig.run(async move { watch.next().await }), DiskEvent::Resized(BLOCKS + 1));
    assert_eq!(rig.read(&lane, BLOCKS, BLOCK), Ok(vec![5; BLOCK]));
}

#[test]
fn a_change_is_seen_though_the_list_that_named_it_was_lost() {
    let mut rig = Rig::new();
    let disk = rig.disk();
    first(&mut rig.target).id.nsze.set(2 * BLOCKS);
    rig.target.spoil_changed_list = Some(2);
    rig.target.announce(1);
    rig.pass(seconds(1));
    assert_eq!((disk.info().blocks, rig.target.spoil_changed_list), (2 * BLOCKS, None));
}

#[test]
fn the_list_follows_one_notice_after_another() {
    let mut rig = Rig::new();
    let controller = rig.connect().unwrap();
    rig.target.namespaces.insert(7, MockNamespace::new(7));
    rig.target.announce(7);
    rig.settle();
    assert_eq!(controller.namespaces(), [1, 7]);
    rig.target.namespaces.remove(&1);
    rig.target.announce(u32::MAX);
    rig.settle();
    assert_eq!(controller.namespaces(), [7]);
}

#[test]
fn endless_notices_neither_starve_requests_nor_make_the_host_spin() {
    let mut rig = Rig::new();
    let lane = rig.open();
    rig.target.restless = true;
    rig.target.announce(1);
    for round in 0..5 {
        rig.pass(seconds(1));
        assert_eq!(rig.write(&lane, 0, &[round; 512]), Ok(()));
    }
    first(&mut rig.target).id.nsze.set(BLOCKS - 1);
    rig.pass(seconds(1));
    assert_eq!(lane.channel.disk().info().blocks, BLOCKS - 1);
}

/// The ways in which a host can come to learn of a change.
const TIDINGS: [fn(&mut Target); 3] = [
    |target| target.announce(1),
    |_| {},
    |target| {
        target.go_down();
        target.come_up();
    },
];

#[test]
fn a_namespace_that_vanishes_and_returns_in_time_is_survived() {
    for tell in TIDINGS {
        let mut rig = Rig::new();
        let lane = rig.open();
        let namespace = rig.target.namespaces.remove(&1).unwrap();
        tell(&mut rig.target);
        let write = rig.start_write(&lane, 0, &[1; 512]);
        rig.pass(seconds(50));
        assert!(!write.is_finished());
        rig.target.namespaces.insert(1, namespace);
        tell(&mut rig.target);
        assert!(rig.finish(write).is_ok());
        assert_eq!(rig.stored(0, 512), [1; 512]);
    }
}

#[test]
fn a_namespace_that_stays_away_is_lost_alone() {
    let mut rig = Rig::with(|options| options.reconnect_for(seconds(5)));
    rig.target.namespaces.insert(2, MockNamespace::new(2));
    let controller = rig.connect().unwrap();
    let [gone, other] = [1, 2].map(|nsid| {
        rig.lane(0, &bdev_core::Disk::new("remote", controller.namespace(nsid).unwrap()).unwrap())
    });
    rig.target.namespaces.remove(&1);
    let read = rig.start_read(&gone, 0, 512);
    rig.pass(seconds(4));
    assert!(rig.read(&other, 0, 512).is_ok() && !read.is_finished());
    rig.pass(seconds(2));
    assert!(read.is_finished() && gone.channel.disk().is_removed());
    assert_eq!(rig.finish(read), Err(IoError::Removed));
    assert!(rig.read(&other, 0, 512).is_ok());
}

#[test]
fn a_namespace_that_returns_as_another_is_lost_and_never_written() {
    let changes: [fn(&mut MockNamespace); 4] = [
        |namespace| namespace.uuid = [9; 16],
        |namespace| namespace.id.nguid = [9; 16],
        |namespace| namespace.id.lbaf[0].lbads = 12,
        |namespace| namespace.id.lbaf[0].ms.set(8),
    ];
    for (change, tell) in changes.into_iter().flat_map(|change| TIDINGS.map(|tell| (change, tell)))
    {
        let mut rig = Rig::new();
        let lane = rig.open();
        let mut namespace = rig.target.namespaces.remove(&1).unwrap();
        let write = rig.start_write(&lane, 0, &[1; 512]);
        rig.pass(seconds(1));
        change(&mut namespace);
        rig.target.namespaces.insert(1, namespace);
        tell(&mut rig.target);
        assert_eq!(rig.finish(write), Err(IoError::Removed));
        assert!(lane.channel.disk().is_removed() && rig.stored(0, 512) == [0; 512]);
    }
}

#[test]
fn a_disk_is_lost_if_its_target_restarts_as_something_that_its_users_were_not_told_of() {
    let changes: [fn(&mut Target); 4] = [
        |target| first(target).uuid = [9; 16],
        |target| target.id.sn[0] = b'X',
        |target| target.id.vwc = vwc::PRESENT,
        |target| target.id.mdts = 1,
    ];
    for change in changes {
        let mut rig = Rig::new();
        (rig.target.id.vwc, first(&mut rig.target).uuid) = (0, [0; 16]);
        let lane = rig.open();
        rig.target.hold = true;
        let write = rig.start_write(&lane, 0, &[1; 512]);
        rig.take_held();
        rig.target.go_down();
        change(&mut rig.target);
        rig.target.come_up();
        assert_eq!((rig.finish(write), rig.target.seen.len()), (Err(IoError::Removed), 1));
    }
}
