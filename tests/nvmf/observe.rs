//! Counters, commands in flight and recent errors.

use std::time::Duration;

use bdev_core::IoError;
use futures_lite::future::pending;
use nvmf_target::internal::{
    IncidentKind, Operation, SubsystemReport, Survey, Wait, queues, report, survey,
};
use nvmf_tcp::ListenOptions;
use reactor_runtime::time;

use crate::support::rig::BLOCKS;
use crate::support::*;

fn subsystem(rig: &Rig) -> SubsystemReport {
    report(&rig.target).subsystems.remove(0)
}

fn counts(operation: &Operation) -> [u64; 3] {
    [operation.count, operation.bytes, operation.errors]
}

fn oldest(rig: &Rig, limit: usize) -> Vec<(u16, u64, Wait)> {
    let target = rig.target.clone();
    let found = rig.finish(async move { survey(&target, limit, pending()).await });
    let commands = found.oldest.into_iter().map(|(_, command)| command);
    commands.map(|own| (own.command.cid.get(), own.age.as_secs(), own.waits_for)).collect()
}

#[test]
fn commands_are_counted_by_host_and_subsystem_and_the_counts_survive_disconnects() {
    let rig = Rig::new();
    for round in 1..=2 {
        let mut conns = [rig.host(HOST), rig.host(OTHER_HOST)];
        conns[0].1.ok(Cmd::read(0, 4 * KIB));
        conns[0].1.ok(Cmd::write(0, &[1; 32 * KIB]));
        conns[0].1.run(Cmd::read(BLOCKS, BLOCK));
        conns[1].1.ok(Cmd::read(0, BLOCK));
        conns[1].1.ok(Cmd::flush());
        let live = subsystem(&rig);
        let times = |counts: [u64; 3]| counts.map(|count| count * round);
        let [first, second] = Vec::from_iter(live.hosts.values())[..] else { panic!("{live:?}") };
        assert_eq!(counts(&first.read), times([1, 4096, 1]));
        assert_eq!(counts(&first.write), times([1, 32_768, 0]));
        assert_eq!((counts(&first.other), counts(&second.other)), ([0; 3], times([1, 0, 0])));
        assert_eq!(counts(&live.traffic.read), times([2, 4608, 1]));
        assert_eq!(live.traffic.buffers, [3 * round, round]);

        drop(conns);
        rig.until(|| rig.target.connection_count() == 0);
        let after = subsystem(&rig);
        assert_eq!((after.hosts, after.traffic), (live.hosts, live.traffic));
        let reactors = report(&rig.target).reactors;
        assert_eq!(reactors.iter().map(|own| own.traffic.commands()).sum::<u64>(), 5 * round);
    }
    let target = rig.target.clone();
    rig.finish(async move { target.remove_subsystem(SUBSYSTEM).await }).unwrap();
    rig.add_subsystem(SUBSYSTEM);
    assert_eq!((subsystem(&rig).hosts.len(), subsystem(&rig).traffic.commands()), (0, 0));
}

#[test]
fn hosts_that_left_long_ago_are_forgotten_but_still_count_for_their_subsystem() {
    let (rig, name) = (Rig::new(), |index: u32| format!("nqn.2026-12.com.example:{index:04}"));
    drop(rig.host(HOST));
    let _returned = rig.host(HOST);
    for index in 0..1030 {
        let (admin, mut io) = rig.host(&name(index));
        io.ok(Cmd::flush());
        [io, admin].into_iter().for_each(Conn::reset);
        rig.until(|| rig.target.connection_count() == 2);
    }
    let report = subsystem(&rig);
    let expected = (6..1030).map(name).chain([HOST.into()]);
    assert!(report.hosts.keys().map(ToString::to_string).eq(expected));
    assert_eq!(report.traffic.other.count, 1030);
}

#[test]
fn latency_runs_from_arrival_to_response() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    for micros in [1024, 1025, 40_000_000] {
        rig.gate.hold(true);
        let cid = io.submit(Cmd::read(0, BLOCK));
        rig.until(|| rig.gate.held() == 1);
        rig.pass(Duration::from_micros(micros));
        rig.gate.release();
        io.reply(cid);
    }
    let latency = subsystem(&rig).traffic.read.latency;
    let used = latency.buckets().filter(|(_, count)| *count > 0);
    assert!(used.eq([1024, 2048].map(|micros| (Duration::from_micros(micros), 1))));
    assert_eq!((latency.count(), latency.max), (3, secs(40)));
    assert_eq!(latency.total, Duration::from_micros(40_002_049));
}

#[test]
fn commands_that_end_together_are_each_counted_with_their_own_kind_and_age() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    rig.gate.hold(true);
    let mut cids = Vec::new();
    for round in 1..=2 {
        let (read, write) = (|| Cmd::read(0, 4 * KIB), Cmd::write(0, &[1; BLOCK]));
        cids.extend([read(), read(), write, read(), read()].map(|command| io.submit(command)));
        rig.until(|| rig.gate.held() == 5 * round);
        rig.pass(secs(1));
    }
    rig.gate.release();
    cids.into_iter().for_each(|cid| _ = io.reply(cid));
    let traffic = subsystem(&rig).traffic;
    assert_eq!((counts(&traffic.read), counts(&traffic.write)), ([8, 32_768, 0], [2, 1024, 0]));
    let latency = traffic.read.latency;
    assert!(latency.buckets().map(|(_, count)| count).filter(|&count| count > 0).eq([4, 4]));
    assert_eq!((latency.total, latency.max), (secs(12), secs(2)));
    assert_eq!((traffic.write.latency.total, traffic.in_flight), (secs(3), 0));
}

#[test]
fn queues_are_listed_with_their_addresses_and_reactors() {
    let rig = Rig::new();
    let (admin, io) = rig.host(HOST);
    let second = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 2));
    let _unconnected = rig.open(Format::PLAIN);
    let listed = queues(&rig.target, SUBSYSTEM);
    assert_eq!(listed.len(), 3);
    for ((queue, conn), qid) in listed.iter().zip([&admin, &io, &second]).zip(0..) {
        assert_eq!((queue.cntlid, queue.qid, queue.host.as_str()), (admin.cntlid, qid, HOST));
        let peer = conn.socket().local_addr().unwrap().as_socket().unwrap();
        assert_eq!((queue.peer, queue.local, queue.closing), (peer, rig.address, false));
    }
    assert_ne!(listed[1].reactor, listed[2].reactor);
    let reactors = report(&rig.target).reactors.into_iter();
    let kinds = reactors.map(|own| [own.admin_queues, own.io_queues, own.unconnected]);
    assert_eq!(Vec::from_iter(kinds), [[1, 1, 1], [0, 1, 0]]);
}

#[test]
fn the_oldest_commands_say_what_they_wait_for_even_after_their_host_has_left() {
    let rig = Rig::with(2, MIB);
    let (_admin, mut io) = rig.host(HOST);
    rig.gate.hold(true);
    let running = io.submit(Cmd::flush());
    rig.until(|| rig.gate.held() == 1);
    rig.pass(secs(1));
    let fetching = io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t()).cid;
    rig.pass(secs(1));
    // It is larger than what is left of the host's share.
    let waiting = io.submit(Cmd::read(0, 128 * KIB));
    io.sync();
    let expected =
        [(running, 2, Wait::Disk), (fetching, 1, Wait::Host), (waiting, 0, Wait::Buffer)];
    assert_eq!(oldest(&rig, 10), expected);
    assert_eq!(oldest(&rig, 2), expected[..2]);
    let traffic = subsystem(&rig).traffic;
    assert_eq!((traffic.in_flight, traffic.buffer_waits), (3, [0, 1]));

    drop(io);
    rig.until(|| queues(&rig.target, SUBSYSTEM)[1].closing);
    assert_eq!(oldest(&rig, 10), expected[..1]);
    rig.gate.release();
    rig.until(|| rig.target.connection_count() == 1);
    assert_eq!((oldest(&rig, 10), subsystem(&rig).traffic.in_flight), (vec![], 0));
}

#[test]
fn a_stalled_reactor_is_named_and_hides_only_its_own_commands() {
    let rig = Rig::new();
    let mut conns = [rig.host(HOST), rig.host(OTHER_HOST)];
    rig.gate.hold(true);
    conns.iter_mut().for_each(|(_, io)| _ = io.submit(Cmd::flush()));
    rig.until(|| rig.gate.held() == 2);
    rig.settle();
    rig.stalled.set(1);
    let target = rig.target.clone();
    let task = rig.start(async move { survey(&target, 10, time::sleep(secs(1))).await });
    assert!(!task.is_finished());
    rig.pass(secs(1));
    let Survey { oldest, stalled, pool } = rig.join(task);
    assert_eq!(Vec::from_iter(oldest.iter().map(|(queue, _)| queue.reactor)), [0]);
    assert_eq!((stalled, pool.unwrap().budget), (vec![1], 16 * MIB));
    rig.stalled.set(0);
    rig.gate.release();
}

#[test]
fn disconnects_are_counted_by_reason_and_only_failures_are_errors() {
    let rig = Rig::new();
    rig.admin().reset();
    rig.until(|| rig.target.connection_count() == 0);
    let mut conn = rig.open(Format::PLAIN);
    conn.send(&[0xff; 8]);
    conn.expect_termination();
    let (_admin, mut io) = rig.associate(Format::PLAIN, Connect { kato_ms: 1, ..Connect::ADMIN });
    rig.pass(secs(6));
    io.expect_close();
    let mut admin = rig.admin();
    rig.subsystem.allow_any_host(false);
    admin.expect_close();

    let report = report(&rig.target);
    let counted = report.disconnects.iter().filter(|(_, count)| *count > 0);
    let reasons =
        ["keep_alive_expired", "admin_queue_lost", "host_removed", "host_closed", "protocol_error"];
    let counted = Vec::from_iter(counted.map(|(reason, count)| (reason.label(), *count)));
    assert_eq!(counted, reasons.map(|reason| (reason, 1)));
    let hosts = report.recent_errors.iter().map(|error| error.incident.host.as_ref());
    assert!(hosts.map(|host| host.map(|host| host.as_str())).eq([Some(HOST), None]));
}

#[test]
fn refusals_are_counted_by_cause() {
    let rig = Rig::new();
    let refuse = |site: &Site, connect: Connect<'_>, expected| {
        let before = report(&rig.target).refusals;
        assert_ne!(site.open(Format::PLAIN).run(connect.command()).status, SUCCESS);
        let after = report(&rig.target).refusals.into_iter().zip(before);
        let grown = after.filter(|(after, before)| after.1 > before.1);
        assert_eq!(Vec::from_iter(grown.map(|(after, _)| after.0.label())), [expected]);
    };
    refuse(&rig, Connect { sqsize: 0, ..Connect::ADMIN }, "invalid_parameters");
    refuse(&rig, Connect { subsystem: HOST, ..Connect::ADMIN }, "unknown_subsystem");
    refuse(&rig.listen(&ListenOptions::new()).1, Connect::ADMIN, "wrong_listener");
    refuse(&rig, Connect::ADMIN.io(9, 1), "no_controller");
    rig.subsystem.set_available(false);
    refuse(&rig, Connect::ADMIN, "unavailable");
    rig.subsystem.allow_any_host(false);
    refuse(&rig, Connect::ADMIN, "host_not_allowed");
    rig.target.set_max_connections(0);
    rig.dial(Format::PLAIN).expect_close();
    let (cause, count) = report(&rig.target).refusals[0];
    assert_eq!((cause.label(), count), ("connection_limit", 1));
}

#[test]
fn recent_errors_are_bounded_and_repeats_share_an_entry() {
    let rig = Rig::new();
    let (_admin, mut io) = rig.host(HOST);
    for index in 0..70 {
        let subsystem = &format!("nqn.2026-12.com.example:{index}");
        rig.open(Format::PLAIN).run(Connect { subsystem, ..Connect::ADMIN }.command());
        rig.gate.fail_next(IoError::NoSpace);
        assert_eq!(io.run(Cmd::write(index, &[1; BLOCK])).status, CAPACITY_EXCEEDED | DNR);
    }
    let errors = report(&rig.target).recent_errors;
    assert_eq!((errors.len(), errors[0].count, errors[1].count), (64, 70, 1));
    let [failure, refusal] = [0, 1].map(|index| &errors[index].incident);
    assert_eq!((failure.kind, refusal.kind), (IncidentKind::Command, IncidentKind::Connect));
    assert!(failure.message.contains(&IoError::NoSpace.to_string()), "{failure:?}");
    assert_eq!(refusal.subsystem.as_ref().unwrap().as_str(), "nqn.2026-12.com.example:69");
}
