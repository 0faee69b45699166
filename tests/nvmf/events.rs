//! Asynchronous events, and Abort.

use crate::support::rig::{BLOCKS, null_disk};
use crate::support::*;
use nvmf_target::NamespaceOptions;

const NAMESPACE_NOTICE: u64 = 0x04_0002;

fn changed_namespaces(admin: &mut Conn) -> Vec<u64> {
    nsids(&admin.ok(Cmd::log(0x04, 0, 4096)).data)
}

#[test]
fn a_namespace_that_comes_grows_or_goes_is_announced_to_every_host() {
    let (rig, disk) = (Rig::new(), null_disk());
    let mut admins = [rig.admin(), rig.admin()];
    let mut announced = |change: &dyn Fn(), blocks| {
        let events = admins.each_mut().map(|admin| {
            admin.ok(Cmd::set_feature(0x0b, 1 << 8));
            let event = admin.submit(Cmd::event_request());
            admin.sync();
            assert!(!admin.has_reply(event));
            event
        });
        change();
        for (admin, event) in admins.iter_mut().zip(events) {
            assert_eq!(admin.reply(event).result, NAMESPACE_NOTICE);
            assert_eq!(changed_namespaces(admin), [7]);
            assert_eq!(le(&admin.ok(Cmd::identify(0, 7)).data, 0, 8), blocks);
        }
    };
    let grow = || {
        let disk = disk.clone();
        rig.finish(async move { disk.grow(2 * BLOCKS).await }).unwrap();
    };
    announced(
        &|| {
            assert_eq!(
                rig.subsystem.add_namespace_with(&disk, &NamespaceOptions::new().nsid(7)).unwrap(),
                7
            )
        },
        BLOCKS,
    );
    announced(&grow, 2 * BLOCKS);
    announced(&|| rig.join(rig.remove_namespace(7)).unwrap(), 0);
}

#[test]
fn a_notice_waits_until_it_is_wanted_and_masks_others_until_the_log_is_read() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    let add = || rig.subsystem.add_namespace(&null_disk()).unwrap();
    let [first, second] = [(); 2].map(|()| admin.submit(Cmd::event_request()));
    add();
    admin.sync();
    assert!(!admin.has_reply(first));
    admin.ok(Cmd::set_feature(0x0b, 1 << 8));
    assert_eq!(admin.reply(first).result, NAMESPACE_NOTICE);

    assert_eq!(nsids(&admin.ok(Cmd::log(0x04, 0, 4096).rae()).data), [2]);
    assert_eq!(admin.run(Cmd::log(0x04, 0, 4096).room(8)).status, SGL_LENGTH | DNR);
    add();
    admin.sync();
    assert!(!admin.has_reply(second));
    assert_eq!(changed_namespaces(&mut admin), [2, 3]);
    assert_eq!(changed_namespaces(&mut admin), []);
    add();
    assert_eq!(admin.reply(second).result, NAMESPACE_NOTICE);

    changed_namespaces(&mut admin);
    add();
    assert_eq!(admin.ok(Cmd::event_request()).result, NAMESPACE_NOTICE);
}

#[test]
fn four_event_requests_may_wait_and_any_can_be_aborted() {
    let rig = Rig::new();
    let mut admin = rig.admin();
    let events = [(); 4].map(|()| admin.submit(Cmd::event_request()));
    assert_eq!(admin.run(Cmd::event_request()).status & !DNR, EVENT_LIMIT);
    assert_eq!(admin.ok(Cmd::abort(0, events[2])).result & 1, 0);
    assert_eq!(admin.reply(events[2]).status, ABORTED);
    admin.submit(Cmd::event_request());
    admin.sync();
    assert!(admin.replies.is_empty());
}

#[test]
fn abort_takes_back_commands_that_wait_for_memory() {
    let rig = Rig::with(2, MIB);
    let (mut admin, mut io) = rig.host(HOST);
    let pool = rig.take_pool();
    let cids = [0, 1, 2, 3].map(|lba| io.submit(Cmd::write(lba, &[1; BLOCK])));
    io.sync();
    for cid in [cids[2], cids[0]] {
        assert_eq!(admin.ok(Cmd::abort(1, cid)).result & 1, 0);
    }
    drop(pool);
    assert_eq!(cids.map(|cid| io.reply(cid).status), [ABORTED, SUCCESS, ABORTED, SUCCESS]);
    assert_eq!([0, 1, 2, 3].map(|lba| rig.stored(lba, BLOCK)[0]), [0, 1, 0, 1]);
}

#[test]
fn abort_leaves_alone_what_has_started_or_does_not_exist() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    let fetching = io.solicit(Cmd::write(0, &[1; BLOCK]).by_r2t());
    rig.gate.hold(true);
    let running = io.submit(Cmd::write(1, &[1; BLOCK]));
    rig.until(|| rig.gate.held() == 1);
    for (qid, cid) in [(0, admin.next_cid), (1, fetching.cid), (1, running), (1, 9), (2, running)] {
        assert_eq!(admin.ok(Cmd::abort(qid, cid)).result & 1, 1);
    }
    io.answer(fetching);
    rig.gate.release();
    assert_eq!([fetching.cid, running].map(|cid| io.reply(cid).status), [SUCCESS; 2]);
}

#[test]
fn an_abort_is_answered_when_its_queue_is_closing() {
    let rig = Rig::new();
    let (mut admin, mut io) = rig.host(HOST);
    rig.gate.hold(true);
    let running = io.submit(Cmd::write(1, &[1; BLOCK]));
    io.send(&[0xff; 8]);
    io.expect_termination();
    assert_eq!(admin.ok(Cmd::abort(1, running)).result & 1, 1);
    rig.gate.release();
}
