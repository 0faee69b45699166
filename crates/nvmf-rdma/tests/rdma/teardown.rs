//! A connection's end, in every order, and on devices that do not keep to the rules.

use std::time::Duration;

use nvmf_rdma::internal::{Hold, Profile, listen_on};

use crate::raw::{read, write};
use crate::rig::{ADDRESS, Rig, roce_with, shared, unshared};

#[test]
fn a_queue_pair_is_destroyed_after_all_that_the_device_delivers_in_any_order() {
    const DISK: usize = 3;
    let holds = [Hold::Disconnects, Hold::LastReceive, Hold::Flushes];
    let orders = (0..256).map(|code| [code & 3, code >> 2 & 3, code >> 4 & 3, code >> 6]);
    let orders = Vec::from_iter(orders.filter(|order| (0..4).all(|event| order.contains(&event))));
    assert_eq!(orders.len(), 24);
    for options in [shared(), unshared()] {
        let rig = Rig::with(Profile::roce(), &options);
        let bystander = rig.host("bystander", 8);
        let before = rig.sim.census();
        for order in &orders {
            let host = rig.host("leaving", 16);
            // Some commands are in the disk, some are being read from the host, and some written to it.
            rig.gate.hold(true);
            (0..3).for_each(|_| host.io.send(read(0, 8192), host.io.keyed(0, 8192), &[]));
            host.io.exchange();
            rig.gate.hold(false);
            rig.sim.hold(Hold::Completions, true);
            (0..3).for_each(|_| host.io.send(read(0, 8192), host.io.keyed(0, 8192), &[]));
            (0..3).for_each(|_| host.io.send(write(0, 8192), host.io.keyed(0, 8192), &[]));
            host.io.exchange();
            holds.iter().for_each(|&hold| rig.sim.hold(hold, true));
            // These are in the completion queue when the connection ends.
            (0..3).for_each(|_| host.io.send(read(0, 512), host.io.keyed(0, 512), &[]));
            host.io.peer.post();
            drop(host);
            rig.sim.hold(Hold::Completions, false);
            for &event in order {
                match event {
                    DISK => rig.gate.release(),
                    _ => rig.sim.hold(holds[event], false),
                }
                rig.settle();
            }
            assert_eq!(rig.target.connection_count(), 2, "{order:?}");
            assert_eq!(rig.sim.tally().hasty_destroys, 0, "{order:?}");
            let after = rig.sim.census();
            assert_eq!(
                (after.qps, after.receive_bytes),
                (before.qps, before.receive_bytes),
                "{order:?}"
            );
        }
        bystander.io.assert_works();
    }
}

#[test]
fn a_device_that_never_reports_the_last_receive_only_delays_the_end() {
    let rig = Rig::with(roce_with(|profile| profile.reports_last_receive = false), &shared());
    drop(rig.host("leaving", 8));
    rig.settle();
    assert_eq!(rig.target.connection_count(), 2);
    rig.pass(Duration::from_millis(200));
    assert_eq!((rig.target.connection_count(), rig.sim.census().shared_receives), (0, 512));
}

#[test]
fn a_device_without_shared_queues_flushes_or_resizing_leaks_nothing_in_a_thousand_cycles() {
    let rig = Rig::with(
        roce_with(|profile| {
            profile.capabilities.srq_entries = 0;
            (profile.flushes, profile.resizes_cqs) = (false, false);
        }),
        &shared(),
    );
    let bystander = rig.host("bystander", 8);
    bystander.io.assert_works();
    let before = rig.sim.census();
    for _ in 0..1000 {
        let conn = rig.dial(crate::raw::terms(crate::raw::request(0, 32)), 4).unwrap();
        conn.connect("cycling", 0, 32, u16::MAX);
        conn.send(nvme_spec::Command::keep_alive(), conn.keyed(0, 0), &[]);
        conn.peer.post();
        drop(conn);
        rig.pass(Duration::from_millis(200));
    }
    assert_eq!((rig.sim.census(), before.srqs), (before, 0));
    let target = rig.target.clone();
    let stopping = rig.start(async move { target.shutdown().await });
    rig.pass(Duration::from_millis(200));
    assert!(stopping.is_finished());
}

#[test]
fn a_shared_queue_that_loses_receives_is_replaced() {
    let lossy = roce_with(|profile| profile.loses_receives = true);
    let rig = Rig::with(lossy, &shared().shared_receive_queue(16));
    let bystander = rig.host("bystander", 8);
    for _ in 0..40 {
        rig.host("leaving", 8).io.assert_works();
        bystander.io.assert_works();
    }
    drop(bystander);
    rig.pass(Duration::from_secs(6));
    assert_eq!(rig.sim.census().srqs, 0);
}

#[test]
fn a_closed_listener_has_freed_its_port() {
    let rig = Rig::with(Profile::iwarp(), &shared());
    let host = rig.host("one", 8);
    let listener = rig.listener.clone();
    rig.finish(async move { listener.close().await });
    let listen = || listen_on(rig.sim.clone(), &rig.target, ADDRESS, &shared());
    rig.subsystem.add_listener(&rig.on_target(listen).unwrap()).unwrap();
    assert_eq!(rig.ended("listener_removed"), 2);
    drop(host);
    rig.host("one", 8).io.assert_works();
}
