//! Metadata that is damaged, is from a newer release, or cannot be written.

use bdev_core::{Disk, IoError, Op};
use bdev_lvol::{Error, Store};
use bdev_sim::Drive;
use fastrand::Rng;

use crate::reader::{self, SUPERBLOCKS, edit_page, edit_superblock};
use crate::rig::{BLOCKS, CLUSTER, HEAD, assert_says, create, drive, open, read, run, used, write};

/// A drive whose volume `good` has a cluster of ones, and `bad` and `third` a cluster of twos.
async fn stocked(clusters: u64) -> Drive {
    let drive = drive(clusters);
    let store = create(&drive).await;
    for (name, byte) in [("good", 1), ("bad", 2), ("third", 2)] {
        let volume = store.create_thin(name, 64 * CLUSTER).await.unwrap();
        write(&volume, 0, BLOCKS, byte).await.unwrap();
    }
    store.close().await.unwrap();
    drive
}

fn flip(drive: &Drive, address: u64) {
    drive.poke(address, &[!drive.peek(address, 1)[0]]);
}

/// Damages both copies of a page, or undoes that.
fn flip_page(drive: &Drive, address: u64) {
    [4000, 8096].into_iter().for_each(|offset| flip(drive, address + offset));
}

fn offline(store: &Store) -> Vec<(String, String)> {
    let infos = store.volumes().into_iter().map(|volume| volume.info());
    infos.filter_map(|info| Some((info.name, info.offline?))).collect()
}

/// Takes all the space that can be had, and gives it back.
async fn churn(store: &Store) {
    let volume = store.create_thin("churn", 64 * CLUSTER).await.unwrap();
    assert_eq!(write(&volume, 0, 64 * BLOCKS, 9).await, Err(IoError::NoSpace));
    assert!(volume.info().mapped_clusters > 0);
    volume.delete().await.unwrap();
    assert_eq!(read(&store.volume("good").unwrap(), 0, BLOCKS).await, [(1, BLOCKS)]);
}

#[test]
fn one_bad_copy_of_anything_loses_nothing() {
    run(async {
        let drive = stocked(8).await;
        let pages = reader::volume(&drive, "bad").pages;
        for address in pages.into_iter().flat_map(|at| [at, at + 4096]).chain(SUPERBLOCKS) {
            let (flipped, unreadable) = (drive.after_kill(), drive.after_kill());
            flip(&flipped, address + 130);
            unreadable.make_unreadable(address / 512..address / 512 + 1);
            for drive in [flipped, unreadable] {
                let volume = open(&drive).await.volume("bad").unwrap();
                assert_eq!(read(&volume, 0, BLOCKS).await, [(2, BLOCKS)]);
                assert!(drive.peek(SUPERBLOCKS[0], 4096) == drive.peek(SUPERBLOCKS[1], 4096));
            }
        }
    });
}

#[test]
fn a_damaged_volume_is_offline_alone_and_nothing_of_it_is_overwritten() {
    for (page, name) in [(1, "damaged-1"), (2, "bad")] {
        run(async move {
            let drive = stocked(40).await;
            let address = reader::volume(&drive, "bad").pages[page];
            flip_page(&drive, address);
            // Twice, since the first store's commits must keep what protects it.
            for _ in 0..2 {
                let store = open(&drive).await;
                let why = format!(
                    "the page at byte {address} has the wrong checksum, \
                    and its second copy has the wrong checksum"
                );
                assert_eq!(offline(&store), [(name.into(), why.clone())]);
                assert_says(store.volume(name).unwrap().disk().unwrap_err(), &why);
                assert_says(store.volume(name).unwrap().rename("x").await.unwrap_err(), &why);
                let good = store.volume("good").unwrap();
                write(&good, BLOCKS, 1, 3).await.unwrap();
                if store.volume("third").is_some() {
                    store.volume("third").unwrap().delete().await.unwrap();
                    churn(&store).await;
                }
                store.close().await.unwrap();
            }
            flip_page(&drive, address);
            let store = open(&drive).await;
            assert_eq!(read(&store.volume("bad").unwrap(), 0, BLOCKS).await, [(2, BLOCKS)]);
        });
    }
}

#[test]
fn a_cluster_that_an_offline_snapshot_may_share_is_not_written_in_place() {
    run(async {
        let drive = stocked(40).await;
        let store = open(&drive).await;
        store.volume("good").unwrap().snapshot("s").await.unwrap();
        store.close().await.unwrap();
        let record = reader::volume(&drive, "s").pages[1];
        flip_page(&drive, record);
        let store = open(&drive).await;
        write(&store.volume("good").unwrap(), 0, 1, 7).await.unwrap();
        store.close().await.unwrap();
        flip_page(&drive, record);
        assert_eq!(read(&open(&drive).await.volume("s").unwrap(), 0, 1).await, [(1, 1)]);
    });
}

#[test]
fn deleting_offline_volumes_returns_their_space_even_in_a_full_store() {
    for damaged in [&["bad"][..], &["bad", "third"]] {
        run(async move {
            let drive = stocked(3).await;
            let maps: Vec<_> =
                damaged.iter().map(|it| reader::volume(&drive, it).pages[2]).collect();
            maps.into_iter().for_each(|address| flip_page(&drive, address));
            let store = open(&drive).await;
            write(&store.volume("good").unwrap(), 0, 1, 7).await.unwrap();
            let deleted = store.volume("bad").unwrap().delete().await;
            assert_eq!(deleted.is_ok(), damaged.len() == 1);
            store.delete_offline_volumes().await.unwrap();
            assert_eq!((used(&store), offline(&store)), (3 - damaged.len() as u64, vec![]));
            write(&store.volume("good").unwrap(), BLOCKS, 1, 7).await.unwrap();
            assert_eq!(reader::volumes(&drive).len(), 3 - damaged.len());
        });
    }
}

#[test]
fn a_record_that_is_newer_or_senseless_takes_its_volume_offline() {
    let good_cluster = (HEAD * CLUSTER).to_le_bytes();
    let shared_cluster =
        [((HEAD + 1) * CLUSTER).to_le_bytes(), (1u64 << 32).to_le_bytes()].concat();
    for (page, offset, bytes, why, count) in [
        (1, 16, vec![2], "version 2, needs a newer Millrace", 1),
        (1, 40, vec![4], "features 0x4 need a newer Millrace", 1),
        (1, 64, vec![0xff], "no valid magic, name and UUID", 1),
        (1, 135, vec![1], "is out of range", 1),
        (1, 140, vec![9], "is out of range", 1),
        (1, 140, vec![2], "wrong checksum", 1),
        (1, 151, vec![1], "no page can be at byte", 1),
        (2, 0, vec![1], "no cluster can be at byte", 1),
        (2, 0, vec![0; 16], "does not fit its map", 1),
        (2, 0, shared_cluster.repeat(64), "more clusters than the store", 1),
        (2, 0, good_cluster.to_vec(), "has a second owner", 2),
    ] {
        run(async move {
            let drive = stocked(40).await;
            let pages = reader::volume(&drive, "bad").pages;
            edit_page(&drive, &pages[..=page], offset, &bytes);
            let (before, store) = (drive.peek(pages[page], 8192), open(&drive).await);
            assert_eq!(offline(&store).len(), count, "{why}");
            offline(&store).into_iter().for_each(|(_, reason)| assert_says(reason, why));
            let overreaches = why.starts_with("no page") || why.starts_with("more clusters");
            let grown = write(&store.volume("third").unwrap(), BLOCKS, 1, 3).await;
            assert_eq!(grown.err(), overreaches.then_some(IoError::NoSpace), "{why}");
            assert!(drive.peek(pages[page], 8192) == before);
        });
    }
}

#[test]
fn a_store_does_not_grow_into_space_that_an_offline_volume_points_to() {
    // The root of its map, and a cluster.
    for (page, offset) in [(1, 144), (2, 0)] {
        run(async move {
            let drive = stocked(40).await;
            let pages = reader::volume(&drive, "bad").pages;
            edit_page(&drive, &pages[..=page], offset, &((HEAD + 30) * CLUSTER).to_le_bytes());
            let store = open(&drive).await;
            let good = store.volume("good").unwrap();
            assert_eq!(write(&good, 0, 1, 3).await, Ok(()));
            assert_eq!(write(&good, BLOCKS, 1, 3).await, Err(IoError::NoSpace));
            store.delete_offline_volumes().await.unwrap();
            assert_eq!(write(&good, BLOCKS, 32 * BLOCKS, 3).await, Ok(()));
            assert_eq!(offline(&open(&drive.after_kill()).await), []);
        });
    }
}

#[test]
fn unknown_features_are_kept_and_read_only_ones_forbid_changes() {
    run(async {
        let drive = stocked(40).await;
        let [good, bad] = ["good", "bad"].map(|name| reader::volume(&drive, name).pages);
        edit_superblock(&drive, |superblock| (superblock[24], superblock[2000]) = (1, 5));
        edit_page(&drive, &good[..2], 24, &[1]);
        edit_page(&drive, &good[..2], 4000, &[5]);
        edit_page(&drive, &bad[..2], 32, &[1]);
        let store = open(&drive).await;
        let newer = store.volume("bad").unwrap();
        assert_eq!(read(&newer, 0, 1).await, [(2, 1)]);
        assert_eq!(write(&newer, 0, 1, 3).await, Err(IoError::ReadOnly));
        assert_says(newer.create_clone("c").await.unwrap_err(), "only a newer Millrace");
        store.volume("good").unwrap().rename("better").await.unwrap();
        let record = reader::volume(&drive, "better").pages[1];
        assert_eq!(
            [24, 2000, record + 24, record + 4000].map(|at| drive.peek(at, 1)[0]),
            [1, 5, 1, 5]
        );
        store.close().await.unwrap();

        edit_superblock(&drive, |superblock| superblock[32] = 1);
        let store = open(&drive).await;
        assert_eq!(read(&store.volume("better").unwrap(), 0, 1).await, [(1, 1)]);
        assert_eq!(write(&store.volume("better").unwrap(), 0, 1, 3).await, Err(IoError::ReadOnly));
        assert_says(store.destroy().await.unwrap_err(), "only a newer Millrace");
    });
}

#[test]
fn a_store_that_cannot_be_opened_says_why_and_is_left_as_it_is() {
    type Harm = fn(&Drive);
    let cases: [(Harm, &str); 7] = [
        (|drive| edit_superblock(drive, |it| it[16] = 2), "version 2, needs a newer Millrace"),
        (|drive| edit_superblock(drive, |it| it[41] = 1), "features 0x100 need a newer Millrace"),
        (|drive| edit_superblock(drive, |it| it[145] = 1), "but the disk holds only 40"),
        (|drive| edit_superblock(drive, |it| it[137] = 16), "blocks of 4096 bytes, not 512"),
        (|drive| SUPERBLOCKS.into_iter().for_each(|at| flip(drive, at + 99)), "second is damaged"),
        (|drive| drive.poke(0, b"XFSB"), "something else has overwritten its first superblock"),
        (
            |drive| flip_page(drive, reader::volumes(drive)[0].pages[0]),
            "in its directory, the page",
        ),
    ];
    for (harm, why) in cases {
        let (sim, drive) = (bdev_sim::Sim::new(1), run(stocked(8)));
        harm(&drive);
        let disk: Disk = drive.disk("base");
        let opened = disk.clone();
        assert_says(sim.run(0, async move { Store::open(&opened).await.unwrap_err() }), why);
        assert_eq!((sim.writes(), disk.claimed_by()), (0, None));
    }
}

#[test]
fn an_outage_while_a_store_opens_is_not_taken_for_damage() {
    for outage in [IoError::Inaccessible, IoError::TimedOut] {
        // Two superblocks and a directory page, and then three records and their maps.
        for read in 0..9 {
            run(async move {
                let drive = stocked(8).await;
                drive.fail_after(Op::Read, read, outage);
                let error = Store::open(&drive.disk("base")).await.unwrap_err();
                assert!(matches!(error, Error::Io(cause) if cause == outage), "{error}");
                assert_eq!(offline(&open(&drive).await), []);
            });
        }
    }
}

#[test]
fn no_metadata_with_good_checksums_makes_a_store_panic() {
    run(async {
        let (original, mut rng) = (stocked(12).await, Rng::with_seed(8));
        let pages = reader::volume(&original, "bad").pages;
        let near = reader::volumes(&original).into_iter().flat_map(|volume| volume.pages);
        let mut values: Vec<u64> = near.chain([0, 1, 2, 5, 1 << 32, u64::MAX]).collect();
        values.extend((HEAD - 1..HEAD + 4).flat_map(|cluster| [cluster, cluster * CLUSTER]));
        let mut opened = 0;
        for _ in 0..150 {
            let (drive, value) = (original.after_kill(), values[rng.usize(..values.len())]);
            let (field, value) = (128 + 4 * rng.usize(..10), value.to_le_bytes());
            match rng.usize(..4) {
                0 => edit_superblock(&drive, |it| it[field..field + 8].copy_from_slice(&value)),
                2 => edit_page(&drive, &pages[..2], field, &value),
                depth => edit_page(&drive, &pages[..depth], 4 * rng.usize(..12), &value),
            }
            let Ok(store) = Store::open(&drive.disk("base")).await else { continue };
            opened += 1;
            for volume in store.volumes().iter().filter(|it| it.disk().is_ok()) {
                _ = write(volume, 0, 1, 4).await;
                _ = volume.snapshot(&volume.uuid().to_string()).await;
            }
            store.delete_offline_volumes().await.unwrap();
            for volume in store.volumes() {
                volume.delete().await.unwrap();
            }
        }
        assert!(opened > 75, "only {opened} opened");
    });
}

#[test]
fn a_failed_commit_changes_nothing_and_a_failed_superblock_stops_all_writes() {
    run(async {
        let drive = stocked(8).await;
        let store = open(&drive).await;
        let volume = store.volume("good").unwrap();
        for op in [Op::WriteZeroes, Op::Write, Op::Flush] {
            drive.fail_after(op, 0, IoError::TimedOut);
            assert_eq!(write(&volume, BLOCKS, 1, 3).await, Err(IoError::TimedOut));
            assert_eq!((used(&store), read(&volume, BLOCKS, 1).await), (3, vec![(0, 1)]));
        }
        // A rename writes two pages, and then the superblocks.
        drive.fail_after(Op::Write, 2, IoError::TimedOut);
        volume.rename("retried").await.unwrap();
        (2..5).for_each(|skip| drive.fail_after(Op::Write, skip, IoError::TimedOut));
        assert!(matches!(volume.rename("lost").await, Err(Error::Io(IoError::TimedOut))));
        assert_says(store.info().read_only.unwrap(), "its superblock could not be written");
        assert_eq!(write(&volume, 0, 1, 3).await, Err(IoError::ReadOnly));
        assert_eq!(read(&volume, 0, 1).await, [(1, 1)]);
        store.close().await.unwrap();
        write(&open(&drive).await.volumes()[0], BLOCKS, 1, 3).await.unwrap();
    });
}

#[test]
fn a_store_whose_superblock_cannot_be_mended_can_still_be_read() {
    run(async {
        let drive = stocked(8).await;
        flip(&drive, 99);
        (0..3).for_each(|skip| drive.fail_after(Op::Write, skip, IoError::Os(5)));
        let store = open(&drive).await;
        assert_says(store.info().read_only.unwrap(), "its superblock could not be written");
        assert_eq!(read(&store.volumes()[0], 0, 1).await, [(1, 1)]);
        assert_eq!(write(&store.volumes()[0], 0, 1, 3).await, Err(IoError::ReadOnly));
    });
}

#[test]
fn a_snapshot_that_is_refused_leaves_its_volume_writable_in_place() {
    run(async {
        let drive = stocked(3).await;
        flip_page(&drive, reader::volume(&drive, "bad").pages[2]);
        let volume = open(&drive).await.volume("good").unwrap();
        assert!(matches!(volume.snapshot("s").await, Err(Error::NoSpace)));
        assert_eq!(write(&volume, 0, 1, 3).await, Ok(()));
    });
}
