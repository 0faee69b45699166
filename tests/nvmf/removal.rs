//! Namespaces, hosts, listeners and subsystems that go while they are in use.

use std::collections::HashSet;

use bdev_core::{Disk, DiskOptions, FileDisk, FileOptions, IoError, NullDisk, Op};
use nvmf_target::{Error, NamespaceOptions, SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;
use reactor_runtime::{Options, Placement, Runtime};
use uuid::Uuid;

use crate::support::rig::{BLOCKS, TestDisk, null_disk};
use crate::support::*;

fn hold_a_write(rig: &Rig, io: &mut Conn) -> u16 {
    rig.gate.hold(true);
    let cid = io.submit(Cmd::write(0, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);
    rig.gate.hold(false);
    cid
}

#[test]
fn removing_a_namespace_hides_it_at_once_and_releases_its_disk_after_its_io() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    let held = hold_a_write(&rig, &mut io);
    let removals = [rig.remove_namespace(1), rig.remove_namespace(1)];
    assert_eq!(nsids(&admin.ok(Cmd::identify(2, 0)).data), [2]);
    assert_eq!(io.run(Cmd::read(0, BLOCK)).status, INVALID_NAMESPACE | DNR);
    io.ok(Cmd::read(0, BLOCK).nsid(2));
    assert!(!removals.iter().any(|removal| removal.is_finished()));
    assert!(rig.disk.claim("the test").is_err());

    rig.gate.release();
    assert_eq!(io.reply(held).status, SUCCESS);
    removals.into_iter().for_each(|removal| rig.join(removal).unwrap());
    assert!(matches!(rig.join(rig.remove_namespace(1)), Err(Error::NotFound { .. })));
    assert_eq!(rig.subsystem.add_namespace(&rig.disk).unwrap(), 1);
    assert_eq!(io.ok(Cmd::read(0, BLOCK)).data, [1; BLOCK]);
}

#[test]
fn a_shared_disk_that_goes_sends_its_hosts_to_another_path() {
    let (rig, shared) = (Rig::new(), TestDisk::new(|info| info.shared = true));
    rig.subsystem.add_namespace(&shared.disk).unwrap();
    let (_admin, mut io) = rig.host(HOST);
    let mut read = || io.run(Cmd::read(0, BLOCK).nsid(2)).status;
    shared.gate.fail_next(IoError::Removed);
    assert_eq!(read(), PATH_ERROR);
    rig.join(rig.remove_namespace(2)).unwrap();
    assert_eq!(read(), PATH_ERROR);

    rig.subsystem.add_namespace_with(&null_disk(), &NamespaceOptions::new().nsid(2)).unwrap();
    rig.join(rig.remove_namespace(2)).unwrap();
    assert_eq!(read(), INVALID_NAMESPACE | DNR);
}

#[test]
fn a_waiting_write_never_lands_on_the_next_tenant_of_its_nsid() {
    let (rig, next) = (Rig::with(2, MIB), TestDisk::new(|_| ()));
    let (_admin, mut io) = rig.host(HOST);
    let write = || Cmd::write(0, &[1; BLOCK]);
    let fetching = io.solicit(write().by_r2t());
    let first_half = io.submit(Cmd::compare(0, &[0; BLOCK]).fuse(1));
    let second_half = io.solicit(write().fuse(2).by_r2t());
    // It is larger than the host's share, so it and those behind it wait for memory.
    let waiting = [Cmd::write(0, &[1; 128 * KIB]), write()].map(|command| io.submit(command));
    io.sync();
    rig.join(rig.remove_namespace(1)).unwrap();
    assert_eq!(rig.subsystem.add_namespace(&next.disk).unwrap(), 1);
    io.answer(second_half);
    io.answer(fetching);
    for cid in [fetching.cid, first_half, second_half.cid, waiting[0], waiting[1]] {
        assert_eq!(io.reply(cid).status, INVALID_NAMESPACE | DNR);
    }
    assert_eq!((rig.gate.take_seen(), next.gate.take_seen()), (vec![], vec![]));
}

#[test]
fn a_lost_disks_namespace_goes_and_hosts_are_told() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    admin.ok(Cmd::set_feature(0x0b, 1 << 8));
    io.ok(Cmd::read(0, BLOCK));
    rig.gate.lose();
    admin.ok(Cmd::event_request());
    assert_eq!(nsids(&admin.ok(Cmd::identify(2, 0)).data), []);
    assert_eq!(io.run(Cmd::read(0, BLOCK)).status, INVALID_NAMESPACE | DNR);
    let disk = rig.disk.clone();
    rig.finish(async move { disk.remove().await });
}

#[test]
fn each_command_ends_once_while_namespaces_churn_and_memory_is_short() {
    let (rig, mut rng) = (Rig::with(2, 128 * KIB), fastrand::Rng::with_seed(7));
    let mut hosts = [rig.host(HOST), rig.host(OTHER_HOST)];
    let (mut sent, mut steady) = ([0; 2], [HashSet::new(), HashSet::new()]);
    let (mut tasks, mut gates, mut present) = (Vec::new(), Vec::new(), None::<Disk>);
    let commands = [
        Cmd::write(0, &[1; 4096]),
        Cmd::write(0, &[1; 32 * KIB]),
        Cmd::read(0, 16 * KIB),
        Cmd::deallocate(&[(0, 8)]).by_r2t(),
        Cmd::flush(),
    ];
    for _ in 0..600 {
        for (index, (_, io)) in hosts.iter_mut().enumerate() {
            if sent[index] - io.replies.len() < 100 {
                let nsid = rng.u32(1..=2);
                let cid = io.submit(rng.choice(&commands).unwrap().clone().nsid(nsid));
                steady[index].extend((nsid == 1).then_some(cid));
                sent[index] += 1;
            }
            io.poll();
        }
        match (rng.u8(..12), gates.last(), present.clone()) {
            (0..=2, ..) => {
                let gate = bdev_core::internal::Gate::new(null_disk(), |_| ());
                let disk = Disk::new("churning", gate.clone()).unwrap();
                if rig.subsystem.add_namespace_with(&disk, &NamespaceOptions::new().nsid(2)).is_ok()
                {
                    gates.push(gate);
                    present = Some(disk);
                }
            }
            (3, ..) => tasks.push(rig.remove_namespace(2)),
            (4, Some(gate), _) => gate.lose(),
            (5, Some(gate), _) => gate.hold(true),
            (6 | 7, Some(gate), _) => gate.release(),
            (8, _, Some(disk)) => tasks
                .push(rig.start(async move { Ok(disk.grow(disk.info().blocks + BLOCKS).await?) })),
            _ => rig.settle(),
        }
    }
    gates.iter().for_each(|gate| gate.release());
    rig.until(|| {
        hosts.iter_mut().for_each(|(_, io)| io.poll());
        hosts.iter().zip(sent).all(|((_, io), sent)| io.replies.len() == sent)
    });
    rig.until(|| tasks.iter().all(|task| task.is_finished()));
    let mut outcomes = HashSet::new();
    for ((_, io), steady) in hosts.iter().zip(&steady) {
        outcomes.extend(io.replies.iter().map(|reply| (steady.contains(&reply.cid), reply.status)));
    }
    let expected = [(true, SUCCESS), (false, SUCCESS), (false, INVALID_NAMESPACE | DNR)];
    assert_eq!(outcomes, expected.into());
    assert!(gates.len() > 10, "the namespace came only {} times", gates.len());
}

#[test]
fn explicit_nsids_give_the_same_identifiers_whatever_the_order_of_adding() {
    let disk = |id| {
        let options = DiskOptions::new().uuid(Uuid::from_u128(id));
        Disk::with_options("null", NullDisk::new(512, 8), &options).unwrap()
    };
    let map = |order: [u32; 2]| {
        let rig = Rig::new();
        for nsid in order {
            rig.subsystem
                .add_namespace_with(&disk(nsid.into()), &NamespaceOptions::new().nsid(nsid))
                .unwrap();
        }
        let mut admin = rig.admin();
        [5, 9].map(|nsid| admin.ok(Cmd::identify(3, nsid)).data[24..40].to_vec())
    };
    for order in [[5, 9], [9, 5]] {
        assert_eq!(map(order), [5, 9].map(|id| u128::to_be_bytes(id).to_vec()));
    }
}

#[test]
fn no_two_namespaces_of_a_target_share_a_disk_or_an_identifier() {
    let rig = Rig::new();
    let (other, identity) = (rig.add_subsystem("nqn.2026-12.com.example:b"), rig.disk.identity());
    let twin = |options| Disk::with_options("twin", NullDisk::new(512, 8), &options).unwrap();
    let twins = [
        (twin(DiskOptions::new().uuid(identity.uuid).nguid([1; 16])), "UUID"),
        (twin(DiskOptions::new().nguid(identity.nguid)), "NGUID"),
        (rig.disk.clone(), "in use"),
    ];
    for (disk, cause) in &twins {
        let error = other.add_namespace(disk).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("gated"), "{error}");
    }
    assert!(matches!(
        rig.subsystem.add_namespace_with(&null_disk(), &NamespaceOptions::new().nsid(1)),
        Err(Error::Exists { .. })
    ));
    rig.join(rig.remove_namespace(1)).unwrap();
    twins[..2].iter().for_each(|(disk, _)| _ = other.add_namespace(disk).unwrap());
}

#[test]
fn a_host_that_reconnects_during_a_restore_retries_until_all_is_there() {
    let (rig, name) = (Rig::new(), "nqn.2026-12.com.example:restored");
    let (connect, mut conn) =
        (Connect { subsystem: name, ..Connect::ADMIN }, rig.open(Format::PLAIN));
    let mut expect_retry = || assert_eq!(conn.run(connect.command()).status, INVALID_PARAMETERS);
    expect_retry();
    let subsystem = rig.target.add_subsystem(name, &SubsystemOptions::new()).unwrap();
    expect_retry();
    subsystem.add_namespace_with(&null_disk(), &NamespaceOptions::new().nsid(3)).unwrap();
    expect_retry();
    subsystem.allow_host(HOST).unwrap();
    expect_retry();
    subsystem.add_listener(&rig.listener).unwrap();
    assert_eq!(nsids(&rig.enable(Format::PLAIN, connect).ok(Cmd::identify(2, 0)).data), [3]);
}

#[test]
fn a_host_that_is_no_longer_allowed_is_disconnected_alone() {
    let rig = Rig::new();
    [HOST, OTHER_HOST].iter().for_each(|host| rig.subsystem.allow_host(host).unwrap());
    let mut hosts =
        ["nqn.2026-12.com.example:unlisted", HOST, OTHER_HOST].map(|host| rig.host(host));
    rig.subsystem.allow_any_host(false);
    hosts[0].1.expect_close();
    hosts[1].1.ok(Cmd::flush());
    rig.subsystem.disallow_host(HOST).unwrap();
    hosts[1].0.expect_close();
    hosts[1].1.expect_close();
    hosts[2].1.ok(Cmd::flush());
    assert!(matches!(rig.subsystem.disallow_host(HOST), Err(Error::NotFound { .. })));
}

#[test]
fn losing_a_listener_disconnects_only_the_hosts_that_came_through_it() {
    let rig = Rig::new();
    let (listener, site) = rig.listen(&ListenOptions::new());
    let (_admin, mut stays) = rig.host(OTHER_HOST);
    rig.subsystem.add_listener(&listener).unwrap();
    let (_admin, mut io) = site.host(HOST);
    assert!(rig.subsystem.remove_listener(&listener) && !rig.subsystem.remove_listener(&listener));
    io.expect_close();

    rig.subsystem.add_listener(&listener).unwrap();
    let ((_admin, mut io), mut unconnected) = (site.host(HOST), site.open(Format::PLAIN));
    hold_a_write(&rig, &mut io);
    let closes =
        [listener.clone(), listener.clone()].map(|own| rig.start(async move { own.close().await }));
    io.expect_close();
    unconnected.expect_close();
    assert!(!closes.iter().any(|close| close.is_finished()));
    rig.gate.release();
    closes.into_iter().for_each(|close| rig.join(close));
    assert!(rig.subsystem.add_listener(&listener).is_err());
    stays.ok(Cmd::flush());
}

#[test]
fn removing_a_subsystem_twice_under_io_waits_for_it_and_frees_the_name() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    hold_a_write(&rig, &mut io);
    let remove = || {
        let target = rig.target.clone();
        rig.start(async move { target.remove_subsystem(SUBSYSTEM).await })
    };
    let removals = [remove(), remove()];
    admin.expect_close();
    assert_eq!(rig.open(Format::PLAIN).run(Connect::ADMIN.command()).status, INVALID_PARAMETERS);
    assert!(!removals.iter().any(|removal| removal.is_finished()));
    rig.gate.release();
    removals.into_iter().for_each(|removal| rig.join(removal).unwrap());
    assert!(matches!(rig.join(remove()), Err(Error::NotFound { .. })));
    assert!(rig.subsystem.add_namespace(&null_disk()).is_err());
    rig.add_subsystem(SUBSYSTEM).add_namespace(&rig.disk).unwrap();
}

#[test]
fn shutting_down_waits_for_writes_but_not_for_hosts_and_then_flushes() {
    let rig = Rig::with(1, 64 * MIB);
    let ((_admin, mut io), (_other_admin, mut deaf)) = (rig.host(HOST), rig.host(OTHER_HOST));
    rig.clog(&mut deaf);
    io.solicit(Cmd::write(1, &[1; BLOCK]).by_r2t());
    hold_a_write(&rig, &mut io);
    rig.gate.take_seen();
    let target = rig.target.clone();
    let shutdown = rig.start(async move { target.shutdown().await });
    io.expect_close();
    assert_eq!((shutdown.is_finished(), rig.gate.take_seen()), (false, vec![]));
    rig.gate.release();
    rig.join(shutdown).unwrap();
    assert_eq!(rig.gate.take_seen(), [(Op::Flush, 0, 0)]);
    assert!(rig.target.subsystems().is_empty() && rig.disk.claim("the test").is_ok());
}

#[test]
fn shutting_down_names_a_disk_that_cannot_flush_and_releases_it_all_the_same() {
    let rig = Rig::new();
    rig.gate.fail_next(IoError::Os(5));
    let target = rig.target.clone();
    let error = rig.finish(async move { target.shutdown().await }).unwrap_err();
    assert!(error.to_string().starts_with("disk \"gated\" could not be flushed"), "{error}");
    assert!(rig.disk.claim("the test").is_ok());
}

#[test]
fn shutting_down_after_the_reactors_have_stopped_does_not_claim_to_have_flushed() {
    let (dir, small) = (tempfile::tempdir().unwrap(), FileOptions::new().size(1 << 20));
    let disk = Disk::new("file", FileDisk::open(dir.path().join("disk"), &small).unwrap()).unwrap();
    let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
    let target = Target::new(runtime.reactors());
    let subsystem = target.add_subsystem("nqn.2026-12.com.example:one", &SubsystemOptions::new());
    subsystem.unwrap().add_namespace(&disk).unwrap();
    drop(runtime);
    let error = futures_lite::future::block_on(target.shutdown()).unwrap_err();
    assert!(error.to_string().starts_with("disk \"file\" could not be flushed"), "{error}");
}
