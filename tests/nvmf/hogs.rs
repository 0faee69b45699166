//! Hosts that never read, never send or trickle bytes cannot stall another.

use std::time::Duration;

use crate::support::hog::{Hog, Vice};
use crate::support::*;

const INTERRUPTED: u16 = 0x021;

fn name(number: usize) -> String {
    format!("{HOST}{number}")
}

#[track_caller]
fn round_trip(io: &mut Conn, len: usize) {
    let data = pattern(len as u64, len);
    io.ok(Cmd::write(0, &data));
    assert!(io.ok(Cmd::read(0, len)).data == data);
}

/// Has a new host ask for `count` buffers of `len` bytes and keep them. Says how many it got.
fn hoard(rig: &Rig, number: usize, count: usize, len: usize) -> (usize, (Conn, Conn)) {
    let (admin, mut io) = rig.host(&name(number));
    io.answers_r2ts = false;
    (0..count).for_each(|_| _ = io.submit(Cmd::write(0, &vec![1; len]).by_r2t()));
    io.sync();
    (io.r2ts.len(), (admin, io))
}

/// The clock stands still meanwhile, so no deadline helps.
#[test]
fn hogs_under_one_name_or_several_do_not_delay_another_host() {
    for vice in Vice::ALL {
        for (names, queues) in [(1, 8), (8, 1)] {
            let rig = Rig::with(1, 4 * MIB);
            let arrive = |number| Hog::arrive(&rig, vice, &name(number), queues);
            let mut hogs = Vec::from_iter((0..names).map(arrive));
            hogs.iter_mut().for_each(|hog| hog.pounce(128 * KIB));
            let (mut admin, mut io) = rig.host(OTHER_HOST);
            for len in [BLOCK, 16 * KIB, 256 * KIB] {
                hogs.iter_mut().for_each(Hog::trickle);
                rig.settle();
                assert_eq!(rig.pool.usage().waiters, 0, "{vice:?}");
                round_trip(&mut io, len);
                admin.ok(Cmd::keep_alive());
            }
        }
    }
}

#[test]
fn half_of_the_pool_is_lent_and_later_hosts_are_assured_of_a_little() {
    let rig = Rig::with(1, MIB);
    let (got, _hosts): (Vec<_>, Vec<_>) = (0..5).map(|host| hoard(&rig, host, 80, 4096)).unzip();
    assert_eq!(got, [64, 64, 32 / 3, 32 / 4, 32 / 5]);
}

#[test]
fn what_a_host_has_borrowed_and_no_longer_uses_goes_to_the_next() {
    let rig = Rig::with(1, MIB);
    let mut earlier = [0, 1].map(|host| hoard(&rig, host, 64, 4096).1);
    for (_, io) in &mut earlier {
        std::mem::take(&mut io.r2ts).into_iter().for_each(|r2t| io.answer(r2t));
        io.until(|io| io.replies.len() == 64);
    }
    assert_eq!(hoard(&rig, 2, 80, 4096).0, 64);
}

#[test]
fn a_crowd_of_hogs_that_empties_the_pool_is_thrown_out_within_seconds() {
    for vice in [Vice::NeverSendsData, Vice::TricklesData, Vice::NeverReads] {
        let rig = Rig::with(1, MIB);
        let mut hogs =
            Vec::from_iter((0..5).map(|number| Hog::arrive(&rig, vice, &name(number), 2)));
        hogs.iter_mut().for_each(|hog| hog.pounce(256 * KIB));
        rig.until(|| rig.pool.usage().waiters > 0);
        rig.settle();
        let (mut admin, mut io) = rig.host(OTHER_HOST);
        let cid = io.submit(Cmd::read(0, 4096));
        io.sync();
        let seconds = (0..30).find(|_| {
            hogs.iter_mut().for_each(Hog::trickle);
            rig.pass(secs(1));
            admin.ok(Cmd::keep_alive());
            io.sync();
            io.has_reply(cid)
        });
        // Whenever the kernel takes a little more for a host that never reads, that counts in its
        // favour. It is still thrown out before the 30 seconds that it would have had otherwise.
        let expected = if vice == Vice::NeverReads { 0..28 } else { 2..10 };
        assert!(seconds.is_some_and(|taken| expected.contains(&taken)), "{vice:?}: {seconds:?}");
    }
}

#[test]
fn a_host_that_is_only_slow_keeps_its_buffer_in_a_shortage() {
    let rig = Rig::with(1, 256 * KIB);
    let ((_admin, mut slow), (_other_admin, mut other)) = (rig.host(HOST), rig.host(OTHER_HOST));
    let data = pattern(1, 256 * KIB);
    let r2t = slow.solicit(Cmd::write(0, &data));
    let cid = other.submit(Cmd::read(0, data.len()));
    rig.until(|| rig.pool.usage().waiters == 1);
    for piece in slow.format.h2c_data(r2t, 0, &data).chunks(32 * KIB) {
        rig.pass(secs(1));
        slow.send(piece);
    }
    assert_eq!(slow.reply(r2t.cid).status, SUCCESS);
    assert!(other.reply(cid).data == data);
}

#[test]
fn a_host_whose_data_comes_behind_other_writes_keeps_its_buffer_in_a_shortage() {
    let rig = Rig::with(1, 256 * KIB);
    let ((_admin, mut slow), (_other_admin, mut other)) = (rig.host(HOST), rig.host(OTHER_HOST));
    let r2t = slow.solicit(Cmd::write(0, &pattern(1, 256 * KIB)));
    other.submit(Cmd::read(0, 4096));
    rig.until(|| rig.pool.usage().waiters == 1);
    for _ in 0..8 {
        rig.pass(secs(1));
        slow.submit(Cmd::write(0, &[1; 16 * KIB]));
    }
    slow.answer(r2t);
    assert_eq!(slow.reply(r2t.cid).status, SUCCESS);
}

#[test]
fn a_host_that_pauses_in_a_shortage_stays_if_it_has_no_buffer() {
    let rig = Rig::with(1, 256 * KIB);
    let ((_admin, mut paused), (_other_admin, mut other)) = (rig.host(HOST), rig.host(OTHER_HOST));
    let _all = rig.take_pool();
    other.submit(Cmd::read(0, 4096));
    rig.until(|| rig.pool.usage().waiters == 1);
    let (cid, capsule) = paused.capsule(Cmd::flush());
    paused.send(&capsule[..10]);
    (0..20).for_each(|_| rig.pass(secs(1)));
    paused.send(&capsule[10..]);
    assert_eq!(paused.reply(cid).status, SUCCESS);
}

#[test]
fn a_host_that_pauses_in_a_shortage_stays_if_it_alone_waits() {
    let rig = Rig::with(2, 256 * KIB);
    let (admin, mut first) = rig.host(HOST);
    // It is on the other reactor, where the host has nothing yet.
    let mut second = rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, 2));
    let data = pattern(1, 256 * KIB);
    let r2t = first.solicit(Cmd::write(0, &data));
    let cid = second.submit(Cmd::read(0, data.len()));
    rig.until(|| rig.pool.usage().waiters == 1);
    (0..20).for_each(|_| rig.pass(secs(1)));
    first.answer(r2t);
    assert_eq!(first.reply(r2t.cid).status, SUCCESS);
    assert!(second.reply(cid).data == data);
}

#[test]
fn at_the_limit_a_connect_that_waits_for_a_slow_disk_keeps_its_place() {
    let rig = Rig::new();
    let (old_admin, mut old) = rig.host(HOST);
    rig.gate.hold(true);
    old.submit(Cmd::write(0, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);
    drop((old_admin, old));
    rig.until(|| rig.target.connection_count() == 1);

    rig.target.set_max_connections(3);
    let (admin, mut io) = (rig.admin(), rig.open(Format::PLAIN));
    let cid = io.submit(Connect::ADMIN.io(admin.cntlid, 1).command());
    io.sync();
    rig.pass(secs(3));
    rig.dial(Format::PLAIN).expect_close();
    rig.gate.release();
    assert_eq!(io.reply(cid).status, SUCCESS);
}

#[test]
fn at_the_limit_a_connection_that_loiters_before_connect_gives_up_its_place() {
    let rig = Rig::new();
    rig.target.set_max_connections(9);
    let mut first = rig.admin();
    let mut silent = Vec::from_iter((0..8).map(|_| rig.open(Format::PLAIN)));
    rig.pass(Duration::from_millis(1999));
    rig.dial(Format::PLAIN).expect_close();
    rig.pass(Duration::from_millis(1));
    assert_eq!(first.ok(Cmd::set_feature(7, 0x3f_003f)).result as u16 + 1, 4);
    let mut hosts = Vec::from_iter((0..4).map(|number| rig.host(&name(number))));
    silent.iter_mut().for_each(Conn::expect_close);
    rig.pass(secs(5));
    rig.dial(Format::PLAIN).expect_close();
    hosts.iter_mut().for_each(|(_, io)| drop(io.ok(Cmd::flush())));
    first.ok(Cmd::keep_alive());
}

#[test]
fn writes_that_pile_up_behind_unanswered_r2ts_are_interrupted_in_the_end() {
    let rig = Rig::with(1, 128 * KIB);
    rig.subsystem.add_namespace(&rig::null_disk()).unwrap();
    let write = Cmd::write(0, &[1; 16 * KIB]).nsid(2);
    let pile_up = |number| {
        let connect = Connect { host: &name(number), ..Connect::ADMIN };
        let admin = rig.enable(Format::PLAIN, connect);
        let mut io =
            rig.connect(Format::PLAIN, Connect { sqsize: 1023, ..connect.io(admin.cntlid, 1) });
        let r2t = io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
        // No more can be granted to this host, and those behind it wait in order.
        io.submit(Cmd::read(0, 64 * KIB));
        (0..1000).for_each(|_| _ = io.submit(write.clone()));
        io.sync();
        (admin, io, r2t)
    };
    let mut hosts = Vec::from_iter((0..9).map(pile_up));
    let refused = Vec::from_iter(hosts.iter().map(|(_, io, _)| io.replies.len()));
    assert_eq!(refused, [0, 0, 0, 0, 0, 0, 0, 0, 9000 - (128 << 20) / (16 * KIB) - 1]);
    assert!(hosts[8].1.replies.iter().all(|reply| reply.status == INTERRUPTED));

    // Others still get through, a little at a time.
    let (_admin, mut other) = rig.host(OTHER_HOST);
    round_trip(&mut other, 16 * KIB);
    round_trip(&mut other, 32 * KIB);
    let (_, io, r2t) = &mut hosts[0];
    io.answer(*r2t);
    io.until(|io| io.replies.len() == 1002);
    assert!(io.replies.iter().all(|reply| reply.status == SUCCESS));
}

#[test]
fn a_queue_that_has_been_deep_frees_its_tables_once_it_is_idle() {
    let rig = Rig::with(1, 16 * MIB);
    let admin = rig.admin();
    let connect = Connect { sqsize: 1023, ..Connect::ADMIN.io(admin.cntlid, 1) };
    let mut io = rig.connect(Format::PLAIN, connect);
    for _ in 0..2 {
        io.answers_r2ts = false;
        (0..1000).for_each(|lba| _ = io.submit(Cmd::write(lba, &[1; BLOCK]).by_r2t()));
        io.until(|io| io.r2ts.len() == 1000);
        std::mem::take(&mut io.r2ts).into_iter().for_each(|r2t| io.answer(r2t));
        io.until(|io| io.replies.len() == 1000);
        assert!(io.replies.drain(..).all(|reply| reply.status == SUCCESS));
        let idle = allocation_counter::measure(|| (0..3).for_each(|_| rig.pass(secs(1))));
        assert!(idle.bytes_current < -200_000, "{idle:?}");
    }
}
