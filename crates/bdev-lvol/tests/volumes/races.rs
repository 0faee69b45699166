//! A slow request on one core, against changes on the other.

use std::time::Duration;

use bdev_core::{IoError, Op};
use bdev_lvol::{Store, Volume};
use bdev_sim::{Drive, Sim};
use reactor_runtime::Task;

use crate::reader;
use crate::rig::{
    BLOCKS, CLUSTER, channel, create, drive, open, read, run, runs, slowly, start, used, write,
};

/// A store of `clusters`, with a volume whose first cluster is full of ones.
fn set_up(seed: u64, clusters: u64) -> (Sim, Drive, Store, Volume) {
    let (sim, drive) = (Sim::new(seed), drive(clusters));
    let made = drive.clone();
    let (store, volume) = sim.run(0, async move {
        let store = create(&made).await;
        let volume = store.create_thin("v", 4 * CLUSTER).await.unwrap();
        write(&volume, 0, BLOCKS, 1).await.unwrap();
        (store, volume)
    });
    (sim, drive, store, volume)
}

/// Starts a request for the first block on core 1, and gives what its buffer holds at the end.
fn slow(sim: &Sim, drive: &Drive, volume: &Volume, op: Op) -> Task<Vec<(u8, u64)>> {
    sim.spawn(1, runs(sim.reactor(1).enter(|| slowly(drive, || start(volume, op, 0, 1, 5)))))
}

#[test]
fn a_freed_cluster_waits_for_every_core_before_it_is_reused() {
    for (op, byte) in [(Op::Read, 1), (Op::Write, 5)] {
        let (sim, drive, store, volume) = set_up(1, 1);
        let late = slow(&sim, &drive, &volume, op);
        sim.run(0, async move {
            channel(&volume).unmap(0, BLOCKS).await.unwrap();
            let other = store.create_thin("other", CLUSTER).await.unwrap();
            write(&other, 0, 1, 2).await.unwrap();
            assert_eq!((late.await, read(&other, 0, 1).await), (vec![(byte, 1)], vec![(2, 1)]));
        });
    }
}

#[test]
fn a_cluster_is_not_taken_over_while_its_former_sharer_reads_it() {
    let (sim, drive, store, volume) = set_up(1, 4);
    let origin = volume.clone();
    let clone = sim.run(0, async move {
        let snapshot = origin.snapshot("s").await.unwrap();
        let clone = snapshot.create_clone("c").await.unwrap();
        snapshot.delete().await.map(|()| clone).unwrap()
    });
    let late = slow(&sim, &drive, &clone, Op::Read);
    sim.run(0, async move {
        write(&clone, 1, 1, 2).await.unwrap();
        write(&volume, 0, 1, 3).await.unwrap();
        assert_eq!((late.await, used(&store)), (vec![(1, 1)], 2));
    });
}

#[test]
fn a_write_in_flight_cannot_change_a_snapshot_later() {
    let (sim, drive, _, volume) = set_up(1, 4);
    let late = slow(&sim, &drive, &volume, Op::Write);
    sim.run(0, async move {
        let snapshot = volume.snapshot("s").await.unwrap();
        let before = read(&snapshot, 0, 1).await;
        late.await;
        assert_eq!(
            (read(&snapshot, 0, 1).await, read(&volume, 0, 1).await),
            (before, vec![(5, 1)])
        );
    });
}

#[test]
fn an_idle_channel_holds_nothing_up() {
    let (sim, _, store, volume) = set_up(1, 1);
    let _idle = sim.reactor(1).enter(|| channel(&volume));
    sim.run(0, async move {
        volume.snapshot("s").await.unwrap().delete().await.unwrap();
        channel(&volume).unmap(0, BLOCKS).await.unwrap();
        write(&volume, BLOCKS, 1, 2).await.unwrap();
        store.close().await.unwrap();
    });
}

#[test]
fn one_allocating_write_survives_a_kill_time_after_time() {
    let (_, mut drive, ..) = set_up(1, 16);
    for round in 1..4 {
        let next = drive.after_kill();
        drive = next.clone();
        run(async move {
            let store = open(&next).await;
            let volume = store.volume("v").unwrap();
            write(&volume, round * BLOCKS, BLOCKS, 1).await.unwrap();
            let blocks = (round + 1) * BLOCKS;
            assert_eq!(
                (read(&volume, 0, blocks).await, used(&store)),
                (vec![(1, blocks)], round + 1)
            );
        });
    }
}

#[test]
fn unmapping_and_allocating_race_for_the_same_clusters() {
    for seed in 0..20 {
        let (sim, drive, store, volume) = set_up(seed, 4);
        let workers = [0, 1, 0, 1].map(|core| {
            let volume = volume.clone();
            sim.spawn(core, async move {
                for round in 0..8 {
                    match (round + core) % 2 {
                        0 => write(&volume, 0, 4 * BLOCKS, 2).await.unwrap(),
                        _ => channel(&volume).unmap(0, 4 * BLOCKS).await.unwrap(),
                    }
                }
            })
        });
        for worker in workers {
            sim.run_watching(0, worker, || drop(reader::volumes(&drive.after_power_cut(seed))));
        }
        assert_eq!(used(&store), volume.info().mapped_clusters);
    }
}

#[test]
fn losing_the_disk_removes_the_volumes_and_ends_their_requests() {
    let (sim, drive, store, volume) = set_up(1, 4);
    let (disk, late) = (volume.disk().unwrap(), slow(&sim, &drive, &volume, Op::Read));
    let waiting = sim.reactor(1).enter(|| start(&volume, Op::Write, BLOCKS, 1, 2));
    drive.lose();
    assert_eq!(sim.run(1, async { waiting.await.0 }), Err(IoError::Removed));
    assert_eq!(sim.run(1, late), [(1, 1)]);
    sim.run_for(Duration::from_millis(1));
    assert!(disk.is_removed() && store.info().closed && store.disk().claimed_by().is_none());
    sim.run(0, async move { store.disk().remove().await });
}
