//! Persistent reservations.

mod model;
mod persistence;

use bdev_core::Op;
use nvmf_target::AnaState;

use crate::support::command::{CC, DISABLED, ENABLED};
use crate::support::rig::{TestDisk, null_disk};
use crate::support::*;

const NOTIFICATION_EVENT: u64 = 0x80_0006;
const IGNORE_KEY: u32 = 1 << 3;
const PERSIST: u32 = 3 << 30;
const PREEMPT: u32 = 1;
const PREEMPT_AND_ABORT: u32 = 2;

fn with_keys(opcode: u8, cdw10: u32, keys: &[u64]) -> Cmd {
    let data = Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes()));
    Cmd::new(opcode).nsid(1).cdw(10, cdw10).data(&data)
}

fn register(cdw10: u32, key: u64, new: u64) -> Cmd {
    with_keys(0x0d, cdw10, &[key, new])
}

fn acquire(action: u32, rtype: u32, key: u64, victim: u64) -> Cmd {
    with_keys(0x11, action | rtype << 8, &[key, victim])
}

fn release(action: u32, rtype: u32, key: u64) -> Cmd {
    with_keys(0x15, action | rtype << 8, &[key])
}

fn report_of(len: usize) -> Cmd {
    Cmd::new(0x0e).nsid(1).cdw(10, len as u32 / 4 - 1).cdw(11, 1).room(len)
}

fn write(lba: u64) -> Cmd {
    Cmd::write(lba, &[1; BLOCK])
}

/// A controller of the host whose identifier is `id` sixteen times. All have the same NQN.
struct Host {
    admin: Conn,
    io: Conn,
}

#[derive(Debug, Default, PartialEq)]
struct Report {
    generation: u64,
    rtype: u64,
    persists: bool,
    /// Each one's identifier and key, and whether it is a holder.
    registrants: Vec<(u8, u64, bool)>,
}

impl Host {
    fn new(site: &Site, id: u8) -> Self {
        let (admin, io) = site.associate(Format::PLAIN, Self::connect(id));
        Self { admin, io }
    }

    fn connect(id: u8) -> Connect<'static> {
        Connect { host_id: [id; 16], ..Connect::ADMIN }
    }

    /// With its identifier as its key.
    fn registered(site: &Site, id: u8) -> Self {
        let mut host = Self::new(site, id);
        host.io.ok(register(0, 0, id.into()));
        host
    }

    fn report(&mut self) -> Report {
        let data = self.io.ok(report_of(512)).data;
        let entries = data[64..].chunks(64).take(le(&data, 5, 2) as usize);
        let mut registrants = Vec::from_iter(entries.map(|entry| {
            assert_eq!(entry[16..32], [entry[16]; 16]);
            (entry[16], le(entry, 8, 8), entry[2] == 1)
        }));
        registrants.sort();
        Report {
            generation: le(&data, 0, 4),
            rtype: le(&data, 4, 1),
            persists: data[9] == 1,
            registrants,
        }
    }

    /// The count, the type, how many more there are, and the NSID.
    fn notification(&mut self) -> [u64; 4] {
        let log = self.admin.ok(Cmd::log(0x80, 0, 64)).data;
        [(0, 8), (8, 1), (9, 1), (12, 4)].map(|(offset, len)| le(&log, offset, len))
    }
}

#[test]
fn only_a_disk_that_nobody_else_writes_has_reservations() {
    let (rig, shared) = (Rig::new(), TestDisk::new(|info| info.shared = true));
    rig.subsystem.add_namespace(&shared.disk).unwrap();
    let Host { mut admin, mut io } = Host::new(&rig, 1);
    for (nsid, rescap) in [(1, 0xfe), (2, 0)] {
        assert_eq!(admin.ok(Cmd::identify(0x00, nsid)).data[31], rescap);
        assert_eq!(admin.ok(Cmd::identify(0x08, nsid)).data[2], rescap);
    }
    for command in [register(0, 0, 1), acquire(0, 1, 1, 0), release(0, 1, 1), report_of(64)] {
        assert_eq!(io.run(command.nsid(2)).status, INVALID_OPCODE | DNR);
    }
    assert_eq!(admin.run(Cmd::get_feature(0x83, 0).nsid(2)).status, INVALID_FIELD | DNR);
    let mut is_offered = || admin.ok(Cmd::identify(1, 0)).data[520] & 1 << 5 != 0;
    assert!(is_offered());
    rig.join(rig.remove_namespace(1)).unwrap();
    assert!(!is_offered());
}

#[test]
fn a_malformed_command_changes_nothing() {
    let rig = Rig::new();
    let mut host = Host::registered(&rig, 1);
    for (index, (command, status)) in [
        (register(3, 1, 2), INVALID_FIELD),
        (register(2 | 1 << 30, 1, 2), INVALID_FIELD),
        (register(2 | PERSIST, 1, 2), INVALID_FIELD),
        (register(2, 1, 2).data(&[1; 8]), SGL_LENGTH),
        (register(2, 1, 2).nsid(2), INVALID_NAMESPACE),
        (register(2, 1, 2).nsid(u32::MAX), INVALID_NAMESPACE),
        (register(2, 1, 2).fuse(2), MISSING_FUSED),
        (acquire(3, 1, 1, 0), INVALID_FIELD),
        (acquire(0, 0, 1, 0), INVALID_FIELD),
        (acquire(0, 7, 1, 0), INVALID_FIELD),
        (acquire(IGNORE_KEY, 1, 1, 0), INVALID_FIELD),
        (release(2, 1, 1), INVALID_FIELD),
        (release(1 | IGNORE_KEY, 1, 1), INVALID_FIELD),
        (release(1, 1, 1).data(&[1; 4]).by_r2t(), SGL_LENGTH),
        (report_of(64).cdw(11, 0), HOST_ID_INCONSISTENT),
        (report_of(64).room(60), SGL_LENGTH),
        (report_of(64).cdw(10, u32::MAX), SGL_LENGTH),
        (report_of(64).inline(&[0; 64]), SGL_TYPE),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(host.io.run(command).status, status | DNR, "case {index}");
    }
    assert_eq!(host.admin.run(Cmd::set_feature(0x83, 1).nsid(1)).status, NOT_CHANGEABLE | DNR);
    assert_eq!(Host::new(&rig, 0).io.run(register(0, 0, 5)).status, NO_HOST_ID | DNR);
    let expected = Report { generation: 1, registrants: vec![(1, 1, false)], ..Report::default() };
    assert_eq!(host.report(), expected);
}

#[test]
fn a_registration_outlasts_its_controllers_and_a_report_is_cut_to_its_buffer() {
    let rig = Rig::new();
    let mut first = Host::registered(&rig, 1);
    first.io.ok(acquire(0, 2, 1, 0));
    let mut other = Host::new(&rig, 2);
    let mut cntlid = || le(&other.io.ok(report_of(68)).data, 64, 2) as u16;
    assert_eq!(cntlid(), first.admin.cntlid);
    first.admin.ok(Cmd::set(CC, DISABLED));
    first.admin.ok(Cmd::set(CC, ENABLED));
    drop(first);
    rig.until(|| rig.subsystem.controller_count() == 1);
    assert_eq!(cntlid(), 0xffff);
    assert_eq!(other.io.ok(report_of(4)).data, [1, 0, 0, 0]);
    assert_eq!(other.io.run(Cmd::read(0, BLOCK)).status, CONFLICT | DNR);
    Host::new(&rig, 1).io.ok(write(0));
}

#[test]
fn a_namespace_has_room_for_128_registrants() {
    let rig = Rig::new();
    (1..=128).for_each(|id| drop(Host::registered(&rig, id)));
    let mut last = Host::new(&rig, 129);
    assert_eq!(last.io.run(register(0, 0, 1)).status, INTERNAL_ERROR | DNR);
    let data = last.io.ok(report_of(64 * KIB)).data;
    assert_eq!((le(&data, 5, 2), data.len(), data[128 * 64 + 16]), (128, 129 * 64, 128));
}

#[test]
fn a_reservation_of_one_namespace_stops_only_its_own_commands_and_a_flush_of_all() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (mut holder, Host { admin: _admin, mut io }) =
        (Host::registered(&rig, 1), Host::new(&rig, 2));
    let pair = |io: &mut Conn| {
        let halves = [Cmd::compare(9, &[0; BLOCK]).fuse(1), Cmd::write(9, &[0; BLOCK]).fuse(2)];
        halves.map(|half| io.submit(half)).map(|cid| io.reply(cid).status)
    };
    for (rtype, compared) in [(1, FAILED_FUSED), (2, CONFLICT | DNR)] {
        holder.io.ok(acquire(0, rtype, 1, 0));
        rig.gate.take_seen();
        assert_eq!(pair(&mut io), [compared, CONFLICT | DNR]);
        assert_eq!(io.run(Cmd::flush().nsid(u32::MAX)).status, CONFLICT | DNR);
        assert_eq!(rig.gate.take_seen(), []);
        io.ok(write(0).nsid(2));
        holder.io.ok(Cmd::flush().nsid(u32::MAX));
        assert_eq!(pair(&mut holder.io), [SUCCESS; 2]);
        holder.io.ok(release(0, rtype, 1));
        assert_eq!(pair(&mut io), [SUCCESS; 2]);
    }
}

#[test]
fn notifications_queue_up_for_each_controller_that_has_not_masked_them() {
    let rig = Rig::new();
    let mut holder = Host::registered(&rig, 1);
    let (mut told, mut deaf) = (Host::registered(&rig, 2), Host::new(&rig, 2));
    deaf.admin.ok(Cmd::set_feature(0x82, 1 << 2).nsid(u32::MAX));
    for (host, mask) in [(&mut told, 0), (&mut deaf, 1 << 2)] {
        assert_eq!(host.admin.ok(Cmd::get_feature(0x82, 0).nsid(1)).result, mask);
    }
    let mut reserve_and_release = || {
        holder.io.ok(acquire(0, 3, 1, 0));
        holder.io.ok(release(0, 3, 1));
    };
    let events = [(); 3].map(|()| told.admin.submit(Cmd::event_request()));
    (0..3).for_each(|_| reserve_and_release());
    assert_eq!(told.admin.reply(events[0]).result, NOTIFICATION_EVENT);
    assert_eq!(le(&told.admin.ok(Cmd::log(0x80, 0, 64).rae()).data, 0, 8), 1);
    told.admin.sync();
    assert!(told.admin.replies.is_empty());
    assert_eq!(told.notification(), [2, 2, 1, 1]);
    assert_eq!(told.admin.reply(events[1]).result, NOTIFICATION_EVENT, "one is left");
    assert_eq!([(); 2].map(|()| told.notification()), [[3, 2, 0, 1], [0; 4]]);
    told.admin.sync();
    assert!(told.admin.replies.is_empty());

    (0..260).for_each(|_| reserve_and_release());
    assert_eq!(told.notification(), [4, 2, 255, 1]);
    let counts = Vec::from_iter((0..256).map(|_| told.notification()[0]));
    assert_eq!(counts[253..], [258, 263, 0], "the last one counts those that were lost");
    holder.io.ok(release(1, 0, 1));
    assert_eq!([(); 2].map(|()| deaf.notification()), [[1, 3, 0, 1], [0; 4]]);
}

#[test]
fn preempt_and_abort_returns_only_when_the_losers_writes_have_ended_on_every_reactor() {
    let rig = Rig::new();
    let mut loser = Host::registered(&rig, 1);
    let mut second = rig.connect(Format::PLAIN, Host::connect(1).io(loser.admin.cntlid, 2));
    let (mut winner, mut leaver) = (Host::registered(&rig, 2), Host::new(&rig, 1));
    loser.io.ok(acquire(0, 1, 1, 0));
    let fetching = second.solicit(write(0).by_r2t());
    rig.gate.hold(true);
    let running = [loser.io.submit(write(1)), second.submit(Cmd::write_zeroes(2, BLOCK))];
    leaver.io.submit(write(3));
    rig.until(|| rig.gate.held() == 3);
    drop(leaver);
    rig.gate.hold(false);

    let preempt = winner.io.submit(acquire(PREEMPT_AND_ABORT, 1, 2, 1));
    winner.io.sync();
    second.answer(fetching);
    assert_eq!(second.reply(fetching.cid).status, CONFLICT | DNR);
    assert_eq!(loser.io.run(write(4)).status, CONFLICT | DNR);
    loser.io.ok(Cmd::read(0, BLOCK));
    winner.io.sync();
    assert!(!winner.io.has_reply(preempt));
    rig.gate.release();
    assert_eq!(winner.io.reply(preempt).status, SUCCESS);
    assert_eq!(rig.disk.stats().of(Op::Write).requests, 2);
    assert_eq!([loser.io.reply(running[0]).status, second.reply(running[1]).status], [SUCCESS; 2]);
}

#[test]
fn preempt_and_abort_waits_for_a_reactor_that_has_yet_to_hear_of_it() {
    let rig = Rig::new();
    let mut loser = Host::registered(&rig, 1);
    let mut second = rig.connect(Format::PLAIN, Host::connect(1).io(loser.admin.cntlid, 2));
    let mut winner = Host::registered(&rig, 2);
    loser.io.ok(acquire(0, 1, 1, 0));
    second.ok(write(0));

    // The second reactor has only the loser's second queue, in whose socket a write now lies.
    rig.stalled.set(1);
    let late = second.submit(write(1));
    let preempt = winner.io.submit(acquire(PREEMPT_AND_ABORT, 1, 2, 1));
    winner.io.sync();
    assert!(!winner.io.has_reply(preempt));
    rig.stalled.set(0);
    assert_eq!(winner.io.reply(preempt).status, SUCCESS);
    assert_eq!(second.reply(late).status, CONFLICT | DNR);
}

#[test]
fn an_aborted_command_stays_aborted_though_its_host_may_write_again() {
    let rig = Rig::with(2, MIB);
    let (mut loser, mut winner) = (Host::registered(&rig, 1), Host::registered(&rig, 2));
    let fetching = [Cmd::deallocate(&[(0, 1)]), register(0, 0, 1)]
        .map(|command| loser.io.solicit(command.by_r2t()));
    let pool = rig.take_pool();
    let starved = [Cmd::compare(0, &[0; BLOCK]).fuse(1), write(0).fuse(2), write(1)]
        .map(|command| loser.io.submit(command));
    loser.io.sync();

    // There is no reservation, so the loser loses only its registration.
    winner.io.ok(acquire(PREEMPT_AND_ABORT, 1, 2, 1));
    drop(pool);
    fetching.into_iter().for_each(|r2t| loser.io.answer(r2t));
    for cid in fetching.map(|r2t| r2t.cid).into_iter().chain(starved) {
        assert_eq!(loser.io.reply(cid).status, PREEMPTED | DNR);
    }
    assert_eq!(rig.gate.take_seen(), []);
    loser.io.ok(write(2).by_r2t());
}

#[test]
fn only_an_abort_waits_and_it_fails_for_as_long_as_the_loser_is_not_fenced() {
    let rig = Rig::new();
    let (mut loser, mut winner) = (Host::registered(&rig, 1), Host::registered(&rig, 2));
    loser.io.ok(acquire(0, 5, 1, 0));
    rig.gate.hold(true);
    let running = loser.io.submit(write(0));
    rig.until(|| rig.gate.held() == 1);
    for _ in 0..2 {
        let preempt = winner.io.submit(acquire(PREEMPT_AND_ABORT, 5, 2, 0));
        winner.io.sync();
        rig.pass(secs(19));
        winner.io.sync();
        assert!(!winner.io.has_reply(preempt));
        rig.pass(secs(1));
        assert_eq!(winner.io.reply(preempt).status, INTERRUPTED);
        assert_eq!(winner.report().registrants, [(2, 2, true)]);
    }
    winner.io.ok(acquire(PREEMPT, 5, 2, 0));
    rig.gate.release();
    assert_eq!(loser.io.reply(running).status, SUCCESS);
    winner.io.ok(acquire(PREEMPT_AND_ABORT, 5, 2, 0));
}

#[test]
fn an_abort_whose_victim_is_preempted_already_still_waits_for_its_writes() {
    let rig = Rig::new();
    let (mut loser, mut winner) = (Host::registered(&rig, 1), Host::registered(&rig, 2));
    loser.io.ok(acquire(0, 1, 1, 0));
    rig.gate.hold(true);
    loser.io.submit(write(0));
    rig.until(|| rig.gate.held() == 1);
    winner.io.ok(acquire(PREEMPT, 1, 2, 1));
    let again = winner.io.submit(acquire(PREEMPT_AND_ABORT, 1, 2, 1));
    winner.io.sync();
    rig.pass(secs(1));
    winner.io.sync();
    assert!(!winner.io.has_reply(again));
    rig.gate.release();
    assert_eq!(winner.io.reply(again).status, CONFLICT | DNR);
}

#[test]
fn keys_that_arrive_after_their_path_has_gone_change_nothing() {
    let rig = Rig::new();
    let mut host = Host::new(&rig, 1);
    let fetching = host.io.solicit(register(0, 0, 1).by_r2t());
    let set = |state| {
        let (subsystem, listener) = (rig.subsystem.clone(), rig.listener.clone());
        rig.finish(async move { subsystem.set_ana_state(&listener, None, state).await }).unwrap();
    };
    set(AnaState::Inaccessible);
    host.io.answer(fetching);
    assert_eq!(host.io.reply(fetching.cid).status, INACCESSIBLE);
    set(AnaState::Optimized);
    assert_eq!(host.report(), Report::default());
}
