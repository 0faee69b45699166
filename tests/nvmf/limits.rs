//! Many connections, namespaces and subsystems.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use bdev_core::{Bdev, BdevInfo, Channel, Disk, Io};
use nvmf_target::Error;
use reactor_runtime::Handle;

use crate::support::command::{CC, ENABLED};
use crate::support::rig::{add_null, null_disk};
use crate::support::*;

#[test]
fn at_the_connection_limit_newcomers_are_closed_until_one_leaves() {
    let rig = Rig::new();
    rig.target.set_max_connections(3);
    let ((_admin, mut io), third) = (rig.host(HOST), rig.open(Format::PLAIN));
    rig.dial(Format::PLAIN).expect_close();
    io.ok(Cmd::flush());
    drop(third);
    rig.until(|| rig.target.connection_count() == 2);
    rig.admin();
}

#[test]
fn near_the_connection_limit_hosts_get_fewer_queues_and_all_of_them_work() {
    let rig = Rig::new();
    rig.target.set_max_connections(17);
    let mut conns = Vec::new();
    for expected in [8, 3, 1, 1] {
        let mut admin = rig.admin();
        let granted = admin.ok(Cmd::set_feature(7, 0x3f_003f)).result as u16 + 1;
        assert_eq!(granted, expected);
        let connect = |qid| rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, qid));
        conns.extend((1..=granted).map(connect));
        conns.push(admin);
    }
}

#[test]
fn keep_alive_is_answered_while_1024_namespaces_are_added_beside_a_silent_disk() {
    let rig = Rig::new();
    let (mut admin, mut io) =
        rig.associate(Format::PLAIN, Connect { kato_ms: 5000, ..Connect::ADMIN });
    rig.gate.hold(true);
    io.submit(Cmd::flush());
    for nsid in 2..=1024 {
        assert_eq!(rig.subsystem.add_namespace(&null_disk()).unwrap(), nsid);
        if nsid.is_multiple_of(16) {
            rig.pass(secs(2));
            admin.ok(Cmd::keep_alive());
        }
    }
    let add = |nsid| add_null(&rig.subsystem, nsid);
    assert!(matches!(add(None), Err(Error::Limit { .. })));
    assert!([0, 1025].iter().all(|&nsid| matches!(add(Some(nsid)), Err(Error::Invalid { .. }))));

    for after in [0, 1000, 1024] {
        let listed = nsids(&admin.ok(Cmd::identify(2, after)).data);
        assert!(listed.into_iter().eq(u64::from(after) + 1..=1024));
    }
    assert!(nsids(&admin.ok(Cmd::log(0x04, 0, 4096)).data).into_iter().eq(2..=1024));
    (2..=1024).for_each(|nsid| drop(io.ok(Cmd::read(0, BLOCK).nsid(nsid))));
    rig.gate.release();
}

#[test]
fn each_of_1024_subsystems_serves_its_own_disk() {
    let (rig, name) = (Rig::new(), |index| format!("nqn.2026-12.com.example:{index}"));
    let disks: Vec<_> = (0..1024).map(|_| null_disk()).collect();
    for (index, disk) in disks.iter().enumerate() {
        rig.add_subsystem(&name(index)).add_namespace(disk).unwrap();
    }
    for (index, disk) in disks.iter().enumerate() {
        let mut admin =
            rig.enable(Format::PLAIN, Connect { subsystem: &name(index), ..Connect::ADMIN });
        assert_eq!(admin.ok(Cmd::identify(0, 1)).data[104..120], disk.identity().nguid);
        admin.reset();
    }
}

#[test]
fn a_thousand_interrupted_bring_ups_leave_nothing_behind() {
    let rig = Rig::new();
    for round in 0..1000 {
        let mut admin = rig.dial(Format::PLAIN);
        admin.send(&Format::PLAIN.ic_req());
        let steps = [
            Connect::ADMIN.command(),
            Cmd::set(CC, ENABLED),
            Cmd::event_request(),
            Cmd::identify(2, 0),
            Cmd::abort(0, 0),
        ];
        for command in steps.into_iter().take(round % 6) {
            rig.settle();
            admin.submit(command);
        }
        if round % 5 == 0 { drop(admin) } else { admin.reset() }
    }
    // The listener takes connections in order, so it has seen them all.
    let _last = rig.admin();
    rig.until(|| rig.target.connection_count() == 1);
    assert_eq!(rig.subsystem.controller_count(), 1);
}

/// Counts requests by the reactor that made them.
#[derive(Clone, Default)]
struct Census(Arc<Mutex<BTreeMap<String, usize>>>);

impl Bdev for Census {
    fn info(&self) -> BdevInfo {
        BdevInfo::new(BLOCK as u32, 1)
    }

    fn open_channel(&self) -> std::io::Result<Box<dyn Channel>> {
        Ok(Box::new(self.clone()))
    }
}

impl Channel for Census {
    fn submit(&self, io: Io) {
        *self.0.lock().unwrap().entry(format!("{:?}", Handle::current())).or_default() += 1;
        io.complete(Ok(()));
    }
}

#[test]
fn io_queues_spread_evenly_whether_of_many_hosts_or_of_one() {
    for (hosts, queues) in [(8, 1), (1, 8)] {
        let (rig, census) = (Rig::with(4, MIB), Census::default());
        rig.subsystem.add_namespace(&Disk::new("census", census.clone()).unwrap()).unwrap();
        let mut conns = Vec::new();
        for _ in 0..hosts {
            let admin = rig.admin();
            for qid in 1..=queues {
                conns.push(rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, qid)));
                conns.last_mut().unwrap().ok(Cmd::write(0, &[0; BLOCK]).nsid(2));
            }
            conns.push(admin);
        }
        assert_eq!(Vec::from_iter(census.0.lock().unwrap().values().copied()), [2; 4]);
    }
}
