//! How requests, reactors and namespaces share I/O queues.

use bdev_core::Disk;

use super::mock::MockNamespace;
use super::rig::{Rig, seconds};

#[test]
fn requests_beyond_the_depth_that_every_limit_allows_wait_in_order() {
    for (asked, mqes_z, maxcmd) in [(4, 127, 0), (128, 4, 128), (128, 127, 4)] {
        let mut rig = Rig::with(|options| options.queue_depth(asked));
        (rig.target.mqes_z, rig.target.id.maxcmd) = (mqes_z, maxcmd.into());
        let disk = rig.disk();
        rig.target.hold = true;
        let lane = rig.lane(0, &disk);
        let reads: Vec<_> = (0..20).map(|lba| rig.start_read(&lane, lba, 512)).collect();
        rig.settle();
        assert_eq!((rig.target.held.len(), rig.target.io_peer().depth), (4, 4));
        rig.target.release();
        reads.into_iter().for_each(|read| assert!(rig.finish(read).is_ok()));
        assert!(rig.target.seen.iter().map(|(_, command)| command.slba()).eq(0..20));
    }
}

#[test]
fn requests_spread_over_the_connections() {
    let mut rig = Rig::with(|options| options.connections(3));
    let lane = rig.open();
    rig.target.hold = true;
    let _reads: Vec<_> = (0..12).map(|lba| rig.start_read(&lane, lba, 512)).collect();
    rig.settle();
    let count = |peer| rig.target.held.iter().filter(|held| held.0 == peer).count();
    assert_eq!([1, 2, 3].map(count), [4; 3]);
}

#[test]
fn a_reactor_connects_when_it_first_needs_to_and_keeps_that_queue_for_every_channel() {
    let mut rig = Rig::new();
    rig.target.namespaces.insert(2, MockNamespace::new(2));
    let controller = rig.connect().unwrap();
    let disks =
        [1, 2].map(|nsid| Disk::new("remote", controller.namespace(nsid).unwrap()).unwrap());
    rig.pass(seconds(1));
    assert_eq!(rig.target.peers.len(), 1);
    for round in 0..20 {
        let lane = rig.lane(0, &disks[usize::from(round % 2)]);
        rig.write(&lane, 0, &[round; 512]).unwrap();
    }
    assert_eq!([1, 2].map(|nsid| rig.target.namespaces[&nsid].bytes[0]), [18, 19]);
    assert_eq!(rig.target.peers.len(), 2);
}

#[test]
fn queue_identifiers_are_used_again_only_in_a_new_association() {
    let mut rig = Rig::new();
    rig.target.queues = 3;
    let disk = rig.disk();
    let steady = rig.lane(0, &disk);
    for round in 0..7 {
        let core = rig.add_reactor();
        let lane = rig.lane(core, &disk);
        rig.write(&lane, 0, &[round; 512]).unwrap();
        assert_eq!(rig.read(&steady, 0, 512), Ok(vec![round; 512]));
        drop((lane, rig.reactors.pop()));
    }
    assert_eq!((rig.target.associations, &rig.target.shutdowns[..]), (4, &[0; 3][..]));
}

#[test]
fn scarce_queues_are_shared_out_again_without_interrupting_a_command() {
    let mut rig = Rig::with(|options| options.connections(2));
    rig.target.queues = 2;
    let (second, third, disk) = (rig.add_reactor(), rig.add_reactor(), rig.disk());
    let first_lane = rig.lane(0, &disk);
    rig.target.hold = true;
    let write = rig.start_write(&first_lane, 0, &[1; 512]);
    rig.settle();
    let second_lane = rig.lane(second, &disk);
    rig.pass(seconds(1));
    rig.target.release();
    assert!(rig.finish(write).is_ok());
    assert_eq!(rig.read(&second_lane, 0, 512), Ok(vec![1; 512]));
    assert_eq!((rig.target.seen.len(), rig.target.open_io_peers().len()), (2, 2));
    let refusal = rig.reactors[third].enter(|| disk.channel()).unwrap_err().to_string();
    assert!(refusal.contains("all 2 of its I/O queues"), "{refusal}");
}

#[test]
fn a_reactor_left_without_a_queue_after_a_restart_fails_its_requests() {
    let mut rig = Rig::new();
    let (second, disk) = (rig.add_reactor(), rig.disk());
    let lanes = [rig.lane(0, &disk), rig.lane(second, &disk)];
    rig.target.go_down();
    rig.target.queues = 1;
    rig.target.come_up();
    let served = lanes.iter().filter(|lane| rig.read(lane, 0, 512).is_ok()).count();
    assert_eq!((served, rig.target.associations), (1, 2));
}
