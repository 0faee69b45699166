//! Asymmetric Namespace Access.

use bdev_core::{Access, IoError, Op};
use nvmf_target::AnaState::{self, Inaccessible, NonOptimized, Optimized};
use nvmf_target::{Error, Listener, NamespaceOptions};
use nvmf_tcp::ListenOptions;
use reactor_runtime::Task;

use crate::support::rig::{TestDisk, null_disk};
use crate::support::*;

const ANA_NOTICE: u64 = 0x0c_0302;
const LOG_LEN: usize = 4096;

/// A descriptor's id, state and NSIDs.
type Group = (u64, u64, Vec<u64>);

/// The groups, and the change counts of the log and then of each group.
fn parse(log: &[u8]) -> (Vec<Group>, Vec<u64>) {
    let (mut groups, mut counts, mut rest) = (Vec::new(), vec![le(log, 0, 8)], &log[16..]);
    for _ in 0..le(log, 8, 2) {
        let end = 32 + 4 * le(rest, 4, 4) as usize;
        groups.push((le(rest, 0, 4), le(rest, 16, 1), nsids(&rest[32..end])));
        counts.push(le(rest, 8, 8));
        rest = &rest[end..];
    }
    assert!(rest.iter().all(|&byte| byte == 0));
    (groups, counts)
}

fn groups(admin: &mut Conn) -> Vec<Group> {
    parse(&admin.ok(Cmd::log(0x0c, 0, LOG_LEN)).data).0
}

fn start_setting(rig: &Rig, listener: &Listener, group: Option<u32>, state: AnaState) -> Task<()> {
    let (subsystem, listener) = (rig.subsystem.clone(), listener.clone());
    rig.start(async move { subsystem.set_ana_state(&listener, group, state).await.unwrap() })
}

fn set(rig: &Rig, group: Option<u32>, state: AnaState) {
    rig.join(start_setting(rig, &rig.listener, group, state));
}

fn start_moving(rig: &Rig, nsid: u32, group: u32) -> Task<Result<(), Error>> {
    let subsystem = rig.subsystem.clone();
    rig.start(async move { subsystem.set_ana_group(nsid, group).await })
}

fn await_notices(admin: &mut Conn) {
    admin.ok(Cmd::set_feature(0x0b, 1 << 11));
    admin.submit(Cmd::event_request());
}

/// Whether a notice has come. If so, the host asks for the next.
fn is_told(admin: &mut Conn) -> bool {
    admin.sync();
    let Some(event) = admin.replies.pop_front() else { return false };
    assert_eq!(event.result, ANA_NOTICE);
    admin.submit(Cmd::event_request());
    true
}

#[test]
fn each_namespace_has_its_own_group_unless_it_is_given_one() {
    let rig = Rig::new();
    let add = |options: NamespaceOptions| rig.subsystem.add_namespace_with(&null_disk(), &options);
    add(NamespaceOptions::new().nsid(7)).unwrap();
    add(NamespaceOptions::new().nsid(3).ana_group(7)).unwrap();
    add(NamespaceOptions::new().nsid(4).hidden(true)).unwrap();
    for group in [0, 1025] {
        assert!(matches!(
            add(NamespaceOptions::new().ana_group(group)),
            Err(Error::Invalid { .. })
        ));
        assert!(matches!(rig.join(start_moving(&rig, 1, group)), Err(Error::Invalid { .. })));
    }
    assert!(matches!(rig.join(start_moving(&rig, 2, 1)), Err(Error::NotFound { .. })));

    let mut admin = rig.admin();
    assert_eq!(groups(&mut admin), [(1, 1, vec![1]), (7, 1, vec![3, 7])]);
    for (cns, offset) in [(0x00, 92), (0x08, 4)] {
        assert_eq!(le(&admin.ok(Cmd::identify(cns, 3)).data, offset, 4), 7, "ANAGRPID");
    }
    let groups_only = admin.ok(Cmd::log(0x0c, 0, LOG_LEN).field(41, 1, 1)).data;
    assert_eq!(parse(&groups_only).0, [(1, 1, vec![]), (7, 1, vec![])]);

    // As far as Identify says that the log can go.
    let longest = 16 + 1024 * 36;
    let whole = admin.ok(Cmd::log(0x0c, 0, longest)).data;
    for offset in [4, 52, 88, 4096, longest - 16] {
        assert_eq!(admin.ok(Cmd::log(0x0c, offset, 16)).data, whole[offset..][..16]);
    }
    assert_eq!(admin.run(Cmd::log(0x0c, longest + 4, 4)).status, INVALID_FIELD | DNR);
}

#[test]
fn a_change_is_counted_and_announced_only_on_its_own_listener() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (listener, site) = rig.listen(&ListenOptions::new());
    rig.join(start_setting(&rig, &listener, None, NonOptimized));
    rig.subsystem.add_listener(&listener).unwrap();
    let (mut near, mut far) = (rig.admin(), site.admin());
    [&mut near, &mut far].into_iter().for_each(await_notices);
    let read = |admin: &mut Conn| {
        let (groups, counts) = parse(&admin.ok(Cmd::log(0x0c, 0, LOG_LEN)).data);
        (Vec::from_iter(groups.iter().map(|group| group.1)), counts)
    };
    assert_eq!(read(&mut near), (vec![1, 1], vec![0, 1, 1]));

    set(&rig, Some(2), Inaccessible);
    assert_eq!([&mut near, &mut far].map(is_told), [true, false]);
    assert_eq!(read(&mut near), (vec![1, 3], vec![1, 1, 2]));
    assert_eq!(read(&mut far), (vec![2, 2], vec![0, 1, 1]));
    set(&rig, Some(2), Inaccessible);
    assert!(!is_told(&mut near));
    set(&rig, None, Optimized);
    assert!(is_told(&mut near));
    assert_eq!(read(&mut near), (vec![1, 1], vec![2, 1, 3]));

    rig.join(start_moving(&rig, 2, 1)).unwrap();
    assert_eq!([&mut near, &mut far].map(is_told), [true, true]);
    assert_eq!(groups(&mut far), [(1, 2, vec![1, 2])]);

    rig.subsystem.remove_listener(&listener);
    assert_eq!(rig.subsystem.ana_state(&listener, 1), Optimized);
}

#[test]
fn each_kind_of_notice_is_masked_until_its_own_log_is_read() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    set(&rig, None, NonOptimized);
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let events = [(); 3].map(|()| admin.submit(Cmd::event_request()));
    admin.ok(Cmd::set_feature(0x0b, 1 << 8 | 1 << 11));
    assert_eq!([0, 1].map(|index| admin.reply(events[index]).result), [0x04_0002, ANA_NOTICE]);

    admin.ok(Cmd::log(0x04, 0, 4096));
    admin.ok(Cmd::log(0x0c, 0, LOG_LEN).rae());
    set(&rig, None, Inaccessible);
    assert!(!is_told(&mut admin));
    groups(&mut admin);
    assert!(!is_told(&mut admin));
    set(&rig, None, Optimized);
    assert!(is_told(&mut admin));
}

#[test]
fn an_inaccessible_path_fails_what_needs_the_namespace_and_lets_hosts_retry() {
    let rig = Rig::new();
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (mut admin, mut io) = rig.host(HOST);
    let block = [0; BLOCK];
    let commands = [
        Cmd::read(0, BLOCK),
        Cmd::write(0, &block),
        Cmd::compare(0, &block),
        Cmd::write_zeroes(0, BLOCK),
        Cmd::deallocate(&[(0, 1)]),
        Cmd::new(0x0e).nsid(1).cdw(11, 1).room(4),
        Cmd::flush(),
        Cmd::flush().nsid(u32::MAX),
    ];
    let features = [
        Cmd::get_feature(0x05, 0).nsid(1),
        Cmd::set_feature(0x0a, 0).nsid(1),
        Cmd::get_feature(0x82, 0).nsid(1),
        Cmd::set_feature(0x83, 0).nsid(1),
        Cmd::set_feature(0x05, 0).nsid(u32::MAX),
    ];
    for (state, status) in
        [(NonOptimized, SUCCESS), (Inaccessible, INACCESSIBLE), (Optimized, SUCCESS)]
    {
        set(&rig, Some(1), state);
        rig.gate.take_seen();
        for command in &commands {
            assert_eq!(io.run(command.clone()).status, status);
        }
        let pair = [Cmd::compare(0, &block).fuse(1), Cmd::write(0, &block).fuse(2)];
        assert_eq!(pair.map(|half| io.submit(half)).map(|cid| io.reply(cid).status), [status; 2]);
        assert_eq!(rig.gate.take_seen().is_empty(), state == Inaccessible);
        io.ok(Cmd::read(0, BLOCK).nsid(2));

        for command in &features {
            assert_eq!(admin.run(command.clone()).status, status);
        }
        let data = admin.ok(Cmd::identify(0, 1)).data;
        let [nsze, nuse, nvmcap] = [0, 16, 48].map(|offset| le(&data, offset, 8) != 0);
        assert_eq!([nsze, nuse, nvmcap], [true, status == SUCCESS, status == SUCCESS]);
    }
}

#[test]
fn taking_a_path_away_stops_what_waits_and_outlasts_what_runs_on_every_reactor() {
    let rig = Rig::with(2, MIB);
    let (admin, mut io) = rig.host(HOST);
    let mut second = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 2));
    let write = |lba| Cmd::write(lba, &[1; BLOCK]);

    let pool = rig.take_pool();
    let fused = [Cmd::compare(0, &[0; BLOCK]).fuse(1), write(0).fuse(2)];
    let starved = [fused.as_slice(), &[write(1), Cmd::read(0, BLOCK)]].concat();
    let starved = Vec::from_iter(starved.into_iter().map(|command| io.submit(command)));
    io.sync();
    set(&rig, None, Inaccessible);
    assert!(starved.into_iter().all(|cid| io.reply(cid).status == INACCESSIBLE));
    drop(pool);
    set(&rig, None, Optimized);

    let fetching = second.solicit(write(2).by_r2t());
    rig.gate.hold(true);
    let running = [io.submit(write(3)), second.submit(write(4))];
    rig.until(|| rig.gate.held() == 2);
    // The second call changes nothing, and must wait all the same.
    let calls = [(); 2].map(|()| start_setting(&rig, &rig.listener, Some(1), Inaccessible));
    second.answer(fetching);
    assert_eq!(second.reply(fetching.cid).status, INACCESSIBLE);
    assert!(!calls.iter().any(Task::is_finished));
    rig.gate.release();
    calls.into_iter().for_each(|call| rig.join(call));
    assert_eq!(rig.disk.stats().of(Op::Write).requests, 2);
    assert_eq!([io.reply(running[0]).status, second.reply(running[1]).status], [SUCCESS; 2]);
}

#[test]
fn a_change_waits_for_a_reactor_that_has_yet_to_hear_of_it_and_for_no_other_path() {
    let rig = Rig::new();
    let (listener, site) = rig.listen(&ListenOptions::new());
    rig.subsystem.add_listener(&listener).unwrap();
    let (admin, mut io) = rig.host(HOST);
    let mut second = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 2));
    let (_admin, mut other) = site.host(HOST);
    for io in [&mut io, &mut second] {
        io.ok(Cmd::read(0, BLOCK));
    }
    set(&rig, Some(9), Inaccessible);
    rig.gate.hold(true);
    let running = other.submit(Cmd::write(0, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);

    rig.stalled.set(1);
    let call = start_moving(&rig, 1, 9);
    assert!(!call.is_finished());
    rig.stalled.set(0);
    rig.join(call).unwrap();
    assert_eq!(second.run(Cmd::read(0, BLOCK)).status, INACCESSIBLE);
    rig.gate.release();
    assert_eq!(other.reply(running).status, SUCCESS);
}

#[test]
fn hosts_see_the_worst_of_a_listeners_state_and_its_groups_disks() {
    let (rig, peer) = (Rig::new(), TestDisk::new(|_| ()));
    let (mut admin, mut io) = rig.host(HOST);
    await_notices(&mut admin);
    io.ok(Cmd::read(0, BLOCK));
    let mut expect = |told, state, status| {
        assert_eq!((is_told(&mut admin), groups(&mut admin)[0].1), (told, state));
        assert_eq!(io.run(Cmd::read(0, BLOCK)).status, status);
    };
    peer.gate.set_access(Access::NonOptimized);
    rig.subsystem.add_namespace_with(&peer.disk, &NamespaceOptions::new().ana_group(1)).unwrap();
    expect(true, 2, SUCCESS);
    rig.gate.set_access(Access::NonOptimized);
    expect(false, 2, SUCCESS);
    peer.gate.set_access(Access::Inaccessible);
    expect(true, 3, INACCESSIBLE);
    rig.join(rig.remove_namespace(2)).unwrap();
    expect(true, 2, SUCCESS);
    set(&rig, None, Inaccessible);
    expect(true, 3, INACCESSIBLE);
    rig.gate.set_access(Access::Optimized);
    expect(false, 3, INACCESSIBLE);
    assert_eq!(admin.ok(Cmd::log(0x04, 0, 4096)).data[4..8], [0; 4], "only namespace 2 changed");
}

#[test]
fn a_disk_that_is_out_of_reach_gives_a_path_error_and_no_media_error() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    rig.gate.fail_next(IoError::Inaccessible);
    assert_eq!(io.run(Cmd::write(0, &[1; BLOCK])).status, INACCESSIBLE);
    assert_eq!(le(&admin.ok(Cmd::log(0x02, 0, 512)).data, 160, 8), 0);
}

#[test]
fn groups_that_one_transfer_cannot_list_are_folded_by_state() {
    let rig = Rig::new();
    let (listener, site) = rig.listen(&ListenOptions::new().max_transfer(8 * KIB));
    rig.subsystem.add_listener(&listener).unwrap();
    let mut admin = site.admin();
    let data = admin.ok(Cmd::identify(1, 0)).data;
    let (room, mnan) = (le(&data, 348, 4), le(&data, 540, 4));
    let len = (16 + 32 * room + 4 * mnan) as usize;
    assert!((8 * KIB - 31..=8 * KIB).contains(&len), "{len}");

    rig.join(start_setting(&rig, &listener, Some(5), Inaccessible));
    let add = || rig.subsystem.add_namespace(&null_disk()).unwrap();
    (1..room).for_each(|_| _ = add());
    let read = |admin: &mut Conn| parse(&admin.ok(Cmd::log(0x0c, 0, len)).data).0;
    assert_eq!(read(&mut admin).len() as u64, room);
    await_notices(&mut admin);

    let last = add();
    assert!(is_told(&mut admin));
    let rest = Vec::from_iter((1..=room + 1).filter(|&nsid| nsid != 5));
    assert_eq!(read(&mut admin), [(1, 1, rest), (3, 3, vec![5])]);
    assert_eq!(le(&admin.ok(Cmd::identify(0, 5)).data, 92, 4), 3, "ANAGRPID");
    rig.join(rig.remove_namespace(last)).unwrap();
    assert!(is_told(&mut admin));
    assert_eq!(read(&mut admin).len() as u64, room);
}
