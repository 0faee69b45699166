//! A shortage of buffers slows I/O and never stops it.

use crate::support::rig::null_disk;
use crate::support::*;

#[test]
fn an_empty_pool_stops_no_admin_work_and_its_waiters_wake_unaided() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    let (pool, data) = (rig.take_pool(), pattern(1, 4 * MIB));
    let commands = [Cmd::write(0, &data), Cmd::write(8192, &data[..4096]), Cmd::read(16384, MIB)];
    let cids = commands.map(|command| io.submit(command));
    io.sync();

    let (mut other_admin, mut other) = rig.host(OTHER_HOST);
    other_admin.ok(Cmd::identify(1, 0));
    other.ok(Cmd::flush());
    admin.ok(Cmd::keep_alive());
    assert_eq!((admin.csts(), io.replies.len()), (1, 0));
    rig.pass(secs(100));

    std::thread::spawn(move || drop(pool)).join().unwrap();
    assert_eq!(cids.map(|cid| io.reply(cid).status), [SUCCESS; 3]);
    assert!(rig.stored(0, 4 * MIB) == data && rig.stored(8192, 4096) == data[..4096]);
}

#[test]
fn in_capsule_writes_that_outrun_the_pool_are_stored_in_order() {
    let rig = Rig::with(1, 64 * KIB);
    let (_admin, mut io) = rig.host(HOST);
    let pool = rig.take_pool();
    let (data, lbas) = (pattern(1, 100 * 16 * KIB), Vec::from_iter((0..100).map(|n| 32 * n)));
    let writes = lbas.iter().zip(data.chunks(16 * KIB));
    let cids: Vec<_> = writes.map(|(&lba, part)| io.submit(Cmd::write(lba, part))).collect();
    io.until(|_| rig.pool.usage().waiters == 1);
    // The target has stopped reading in the middle of a PDU, which is not the host's fault.
    for _ in 0..60 {
        io.poll();
        rig.pass(secs(1));
    }
    drop(pool);
    cids.into_iter().for_each(|cid| assert_eq!(io.reply(cid).status, SUCCESS));
    assert!(rig.gate.take_seen().iter().map(|seen| seen.1).eq(lbas));
    assert!(rig.stored(0, data.len()) == data);
}

#[test]
fn a_host_that_hoards_buffers_on_many_queues_leaves_some_for_others() {
    let rig = Rig::with(2, MIB);
    let admin = rig.admin();
    let mut queues: Vec<_> = (1..=8)
        .map(|qid| rig.connect(Format::PLAIN, Connect::ADMIN.io(admin.cntlid, qid)))
        .collect();
    for io in &mut queues {
        io.answers_r2ts = false;
        (0..16).for_each(|_| _ = io.submit(Cmd::write(0, &[1; 32 * KIB])));
        io.sync();
    }
    assert_eq!(queues.iter().map(|io| io.r2ts.len()).sum::<usize>() * 32 * KIB, MIB / 4);
    let (_other_admin, mut other) = rig.host(OTHER_HOST);
    other.ok(Cmd::read(0, 128 * KIB));

    rig.until(|| {
        for io in &mut queues {
            io.poll();
            std::mem::take(&mut io.r2ts).into_iter().for_each(|r2t| io.answer(r2t));
        }
        queues.iter().all(|io| io.replies.len() == 16)
    });
}

#[test]
fn thirty_two_deep_hosts_share_eight_buffers_while_some_are_reset() {
    let rig = Rig::with(2, 8 * 16 * KIB);
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let write = Cmd::write(0, &[1; 16 * KIB]);
    let commands = [write.clone().by_r2t(), Cmd::read(0, 16 * KIB), write];
    let start = |index: usize| {
        let (admin, mut io) = rig.host(&format!("{HOST}{index}"));
        for command in commands.iter().cycle().skip(index).take(128) {
            io.submit(command.clone().nsid(2));
        }
        (index, index.is_multiple_of(4), admin, io)
    };
    let mut hosts: Vec<_> = (0..32).map(start).collect();
    rig.until(|| {
        hosts.iter_mut().for_each(|(.., io)| io.poll());
        let due = |(_, doomed, _, io): &mut (_, bool, _, Conn)| *doomed && io.replies.len() >= 20;
        for (index, _, admin, io) in Vec::from_iter(hosts.extract_if(.., due)) {
            io.reset();
            admin.reset();
            let (_, _, admin, io) = start(index);
            hosts.push((index, false, admin, io));
        }
        hosts.iter().all(|(.., io)| io.replies.len() == 128)
    });
    assert!(hosts.iter().flat_map(|(.., io)| &io.replies).all(|reply| reply.status == SUCCESS));
    rig.until(|| rig.subsystem.controller_count() == 32);
}

#[test]
fn a_slow_reader_gets_exact_bytes_while_freed_buffers_are_poisoned() {
    let rig = Rig::with(1, 16 * MIB);
    let (_admin, mut io) = rig.host(HOST);
    let data = pattern(1, 4 * MIB);
    io.ok(Cmd::write(0, &data));
    io.socket().set_recv_buffer_size(256 * KIB).unwrap();
    let lens = [4096, MIB, 512, 300 * KIB].into_iter().cycle().take(64);
    let reads: Vec<_> =
        (0..).zip(lens).map(|(lba, len)| (io.submit(Cmd::read(lba, len)), lba, len)).collect();
    for count in 1..=8 {
        io.until(|io| io.replies.len() >= 3 * count);
        rig.settle();
        rig.poison_free_buffers();
    }
    let listener = rig.listener.clone();
    rig.finish(async move { listener.close().await });
    rig.poison_free_buffers();
    io.expect_close();
    assert!((24..64).contains(&io.replies.len()), "the listener must go in the middle");
    for (cid, lba, len) in reads {
        let expected = &data[lba as usize * BLOCK..][..len];
        assert!(io.try_reply(cid).is_none_or(|reply| reply.data == expected), "block {lba}");
    }
}

#[test]
fn a_read_never_shows_what_its_buffer_held_before() {
    let rig = Rig::with(1, MIB);
    rig.subsystem.add_namespace(&null_disk()).unwrap();
    let (_admin, mut io) = rig.host(HOST);
    for nsid in [1, 2] {
        rig.poison_free_buffers();
        assert!(io.ok(Cmd::read(0, 8192).nsid(nsid)).data == [0; 8192]);
    }
}
