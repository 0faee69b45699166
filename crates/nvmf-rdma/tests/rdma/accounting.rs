//! The send queue, the read depth, completion queues, receives and buffers are never overdrawn.

use nvme_spec::identify::{Cns, IdentifyController, sgls};
use nvme_spec::{Command, Fuse, Nsid, Sgl, Status};
use nvmf_rdma::internal::{Hold, Profile, Terms};
use zerocopy::{FromBytes, IntoBytes};

use crate::raw::{assert_all_succeed, list, read, request, terms, write};
use crate::rig::{Rig, pattern, roce_with, shared, unshared};
use nvmf_target::NamespaceOptions;

#[test]
fn identify_offers_keyed_sgls_of_sixteen_descriptors() {
    let rig = Rig::new();
    let host = rig.host("one", 8);
    let identify = Command::identify(Cns::CONTROLLER, Nsid::NONE);
    assert_eq!(host.admin.call(identify, host.admin.keyed(0, 4096), &[]), Status::SUCCESS);
    let id = IdentifyController::read_from_bytes(&host.admin.peer.load(0, 4096)).unwrap();
    assert_eq!(id.sgls.get(), sgls::SUPPORTED | sgls::KEYED | sgls::OFFSET);
    assert_eq!((id.msdbd, id.ioccsz.get(), id.maxcmd.get()), (16, 260, 128));
}

#[test]
fn sixteen_descriptors_pass_a_read_depth_of_one_and_a_send_queue_of_eight() {
    for (seed, mut profile) in (0..).zip([Profile::roce(), Profile::iwarp()]) {
        profile.capabilities.queue_entries = 8;
        let rig = Rig::with(profile, &shared());
        let shallow = |qid| Terms { reads_in: 1, ..terms(request(qid, 8)) };
        let admin = rig.dial(shallow(0), 8).unwrap();
        let io = rig.dial(shallow(1), 8).unwrap();
        let cntlid = admin.connect("one", 0, 8, u16::MAX);
        admin.enable();
        io.connect("one", 1, 8, cntlid);
        rig.sim.shuffle(seed);

        // Uneven pieces, in the reverse of their order in the host's memory.
        let lens = Vec::from_iter((0..16).map(|index| if index % 2 == 0 { 100 } else { 3996 }));
        let place = |command: usize, index: usize| (command * 16 + 15 - index) * 4096;
        let pieces = |command| {
            Vec::from_iter((0..16).map(|index| io.keyed(place(command, index), lens[index])))
        };
        let contents = |command| {
            Vec::from_iter(
                (0..16).flat_map(|index| io.peer.load(place(command, index) as u32, lens[index])),
            )
        };
        io.peer.store(0, &pattern(seed, 4 * 16 * 4096));
        let reads_before = rig.sim.tally().reads;
        for command in 0..4 {
            io.send(write(command as u64 * 64, 32_768), list(16), pieces(command).as_bytes());
        }
        assert_all_succeed(&io.exchange(), 4);
        assert_eq!(rig.sim.tally().reads - reads_before, 64);
        for command in 0..4 {
            io.send(read(command as u64 * 64, 32_768), list(16), pieces(command + 4).as_bytes());
        }
        assert_all_succeed(&io.exchange(), 4);
        assert!((0..4).all(|command| contents(command) == contents(command + 4)));
    }
}

#[test]
fn a_command_within_the_depth_waits_even_if_it_comes_before_our_send_has_completed() {
    for options in [shared(), unshared()] {
        let rig = Rig::with(Profile::roce(), &options);
        let host = rig.host("quick", 8);
        rig.sim.hold(Hold::Completions, true);
        // The host keeps its queue full for as long as it is answered, which the send queue bounds.
        let (mut answered, mut free) = (0, 7);
        while free > 0 {
            (0..free).for_each(|_| host.io.send(read(0, 4096), host.io.keyed(0, 4096), &[]));
            free = host.io.exchange().len();
            answered += free;
        }
        assert!(answered > 7, "only {answered} were answered");
        rig.sim.hold(Hold::Completions, false);
        assert_all_succeed(&host.io.exchange(), 7);
        assert_eq!(rig.target.connection_count(), 2);
    }
}

#[test]
fn responses_do_not_wait_behind_writes_that_wait_for_the_read_depth() {
    let rig = Rig::new();
    let host = rig.host_with("one", 32, Terms { reads_in: 1, ..terms(request(1, 32)) }, 32);
    rig.sim.hold(Hold::Completions, true);
    (0..8).for_each(|_| host.io.send(write(0, 8192), host.io.keyed(0, 8192), &[]));
    host.io.send(read(0, 512), host.io.keyed(8192, 512), &[]);
    assert_all_succeed(&host.io.exchange(), 1);
    rig.sim.hold(Hold::Completions, false);
    assert_all_succeed(&host.io.exchange(), 8);
}

#[test]
fn a_batch_is_one_post_with_one_signal_and_allocates_nothing() {
    for options in [shared(), unshared()] {
        let rig = Rig::with(Profile::roce(), &options);
        let host = rig.host("one", 128);
        rig.subsystem
            .add_namespace_with(&crate::rig::null_disk(), &NamespaceOptions::new().nsid(2))
            .unwrap();
        let null = Command { nsid: 2.into(), ..read(0, 4096) };
        let (mut allocations, mut before) = (0, rig.sim.tally());
        for round in 0..20 {
            if round == 10 {
                (allocations, before) = (0, rig.sim.tally());
            }
            (0..16).for_each(|_| host.io.send(null, host.io.keyed(0, 4096), &[]));
            host.io.peer.post();
            allocations += allocation_counter::measure(|| rig.settle()).count_total;
            assert_all_succeed(&host.io.responses(), 16);
        }
        let after = rig.sim.tally();
        assert_eq!(allocations, 0);
        let counts = [after.posts - before.posts, after.signalled - before.signalled];
        assert_eq!((counts, after.requests - before.requests), ([10, 10], 320));
    }
}

#[test]
fn responses_without_data_are_seldom_signalled() {
    let rig = Rig::new();
    let host = rig.host("one", 128);
    let before = rig.sim.tally().signalled;
    for _ in 0..650 {
        assert_eq!(
            host.io.call(write(0, 512), Sgl::in_capsule(16, 512), &[3; 528]),
            Status::SUCCESS
        );
    }
    assert_eq!(rig.sim.tally().signalled - before, 10);
}

#[test]
fn receive_memory_grows_with_connections_only_without_a_shared_queue() {
    let growth = |options| {
        let rig = Rig::with(Profile::roce(), &options);
        let _first = rig.host("first", 128);
        let before = rig.sim.census().receive_bytes;
        let _others = Vec::from_iter((0..20).map(|index| rig.host(&format!("h{index}"), 128)));
        rig.sim.census().receive_bytes - before
    };
    assert_eq!(growth(shared()), 0);
    assert_eq!(growth(unshared()), 20 * (128 + 32) * 4160);
}

#[test]
fn a_reactor_has_one_completion_queue_unless_the_device_cannot_resize_it() {
    for (resizes_cqs, target_cqs) in [(true, 1), (false, 2)] {
        let rig = Rig::with(roce_with(|profile| profile.resizes_cqs = resizes_cqs), &shared());
        let hosts = Vec::from_iter((0..10).map(|index| rig.host(&format!("h{index}"), 128)));
        hosts.iter().for_each(|host| host.io.assert_works());
        drop(hosts);
        rig.settle();
        assert_eq!((rig.sim.census().cqs, rig.sim.census().srqs), (target_cqs, 1));
    }
}

#[test]
fn on_iwarp_no_shared_receive_is_promised_twice() {
    let rig = Rig::with(Profile::iwarp(), &shared().shared_receive_queue(128));
    let hosts = Vec::from_iter((0..4).map(|index| rig.host(&format!("h{index}"), 64)));
    for host in &hosts {
        (0..63).for_each(|_| host.io.send(read(0, 512), host.io.keyed(0, 512), &[]));
        host.io.peer.post();
    }
    hosts.iter().for_each(|host| assert_all_succeed(&host.io.responses(), 63));
}

#[test]
fn the_transports_buffers_bound_what_all_its_hosts_hold() {
    let rig = Rig::with(Profile::roce(), &shared().data_buffers(6, 8192, 1));
    let hosts = [rig.host("one", 16), rig.host("two", 16)];
    rig.gate.hold(true);
    for host in &hosts {
        // Each takes two buffers.
        (0..8).for_each(|_| host.io.send(read(0, 8704), host.io.keyed(0, 8704), &[]));
        assert_eq!(host.io.exchange(), []);
    }
    assert_eq!(rig.gate.held(), 3);
    rig.gate.hold(false);
    rig.gate.release();
    hosts.iter().for_each(|host| assert_all_succeed(&host.io.responses(), 8));
}

#[test]
fn a_fused_pair_runs_together_when_one_half_must_be_read_from_the_host() {
    let rig = Rig::new();
    let host = rig.host("esxi", 8);
    host.io.peer.store(0, &[5; 512]);
    for status in [Status::SUCCESS, Status::COMPARE_FAILURE] {
        let compare = Command::compare(Nsid(1), 3, 0).with_fuse(Fuse::FIRST);
        host.io.send(compare, Sgl::in_capsule(0, 512), &[0; 512]);
        host.io.send(write(3, 512).with_fuse(Fuse::SECOND), host.io.keyed(0, 512), &[]);
        assert_eq!(host.io.exchange()[0].status().code(), status);
    }
}
