//! What each method does.

use std::cell::Cell;
use std::rc::Rc;

use bdev_core::{Disk, DiskOptions, Hook, Io, IoError, MallocDisk, Op};
use bdev_lvol::{Error, Store, StoreOptions, Volume};
use bdev_sim::{Drive, DriveOptions};
use futures_lite::future::block_on;
use reactor_runtime::{Options, Placement, Reactor, Runtime};

use crate::reader;
use crate::rig::{
    BLOCKS, CLUSTER, HEAD, assert_says, channel, create, drive, open, read, run, start, used, write,
};

#[test]
fn the_rest_of_a_new_cluster_is_zeroes_whatever_the_drive_held() {
    for (old_byte, write_zeroes) in [(0x11, true), (0x22, false)] {
        let mut options = DriveOptions { old_byte, ..DriveOptions::new(512, (HEAD + 1) * BLOCKS) };
        options.info.write_zeroes = write_zeroes;
        run(async move {
            let store = create(&Drive::with_options(options)).await;
            // The second volume gets the first one's cluster, which the drive's unmap left as it was.
            for name in ["first", "second"] {
                let volume = store.create_thin(name, 1 << 30).await.unwrap();
                write(&volume, BLOCKS + 3, 1, 7).await.unwrap();
                let around = read(&volume, 0, 3 * BLOCKS).await;
                assert_eq!(around, [(0, BLOCKS + 3), (7, 1), (0, 2 * BLOCKS - 4)]);
                write(&volume, BLOCKS, BLOCKS, 9).await.unwrap();
                volume.delete().await.unwrap();
            }
        });
    }
}

#[test]
fn a_large_cluster_is_copied_whole() {
    run(async {
        let disk = Drive::new(4096, 128 << 10).disk("base");
        let store = Store::create(&disk, "pool", &StoreOptions::new()).await.unwrap();
        assert_eq!((store.info().data_clusters, store.info().cluster_size), (127, 4 << 20));
        let volume = store.create_thin("v", 1).await.unwrap();
        for byte in 0..16 {
            write(&volume, u64::from(byte) * 64, 64, byte + 1).await.unwrap();
        }
        volume.snapshot("s").await.unwrap();
        write(&volume, 0, 64, 0).await.unwrap();
        let expected = (0..=16).filter(|&byte| byte != 1).map(|byte| (byte, 64));
        assert_eq!(read(&volume, 0, 1024).await, expected.collect::<Vec<_>>());
    });
}

/// `old` has bytes 1, 1, 1 in its clusters, `new` 1, 2, 1, `clone` 1, 2, 3 and `live` 4, 2, 1.
async fn family(store: &Store) -> [Volume; 4] {
    let live = store.create_thin("live", 4 * CLUSTER).await.unwrap();
    write(&live, 0, 3 * BLOCKS, 1).await.unwrap();
    let old = live.snapshot("old").await.unwrap();
    write(&live, BLOCKS, BLOCKS, 2).await.unwrap();
    let new = live.snapshot("new").await.unwrap();
    let clone = new.create_clone("clone").await.unwrap();
    write(&clone, 2 * BLOCKS, BLOCKS, 3).await.unwrap();
    write(&live, 0, BLOCKS, 4).await.unwrap();
    [old, new, clone, live]
}

async fn assert_family_is_intact(store: &Store) {
    for volume in store.volumes() {
        let bytes = match &*volume.info().name {
            "old" => [1, 1, 1, 0],
            "new" => [1, 2, 1, 0],
            "clone" => [1, 2, 3, 0],
            _ => [4, 2, 1, 0],
        };
        for (index, byte) in (0..).zip(bytes) {
            assert_eq!(read(&volume, index * BLOCKS, BLOCKS).await, [(byte, BLOCKS)], "{volume:?}");
        }
    }
}

#[test]
fn snapshots_and_clones_can_be_deleted_in_any_order() {
    for order in 0..24 {
        run(async move {
            let drive = drive(16);
            let store = create(&drive).await;
            let (mut left, mut order) = (family(&store).await.to_vec(), order);
            while !left.is_empty() {
                let index;
                (index, order) = (order % left.len(), order / left.len());
                left.remove(index).delete().await.unwrap();
                assert_family_is_intact(&store).await;
                let volumes = reader::volumes(&drive);
                let reached = volumes.iter().flat_map(|volume| volume.clusters.values());
                let reached: std::collections::BTreeSet<_> = reached.map(|at| at.0).collect();
                assert_eq!((volumes.len(), used(&store)), (left.len(), reached.len() as u64));
            }
        });
    }
}

#[test]
fn volumes_report_their_descent_and_their_own_space() {
    run(async {
        let drive = drive(16);
        let store = create(&drive).await;
        let [old, new, clone, live] = family(&store).await;
        let lineage = |volume: &Volume| (volume.info().parent, volume.info().own_clusters);
        assert_eq!([&old, &new].map(lineage), [(None, 3), (Some(old.uuid()), 1)]);
        assert_eq!([&clone, &live].map(lineage), [(Some(new.uuid()), 1); 2]);
        assert_eq!(live.changed_blocks(&clone).unwrap(), [0..BLOCKS, 2 * BLOCKS..3 * BLOCKS]);
        assert_eq!(live.mapped_blocks().unwrap(), vec![0..3 * BLOCKS; 1]);
        assert_eq!(write(&old, 0, 1, 9).await, Err(IoError::ReadOnly));

        clone.decouple().await.unwrap();
        assert_eq!((lineage(&clone), used(&store)), ((Some(old.uuid()), 2), 7));
        new.delete().await.unwrap();
        assert_eq!(lineage(&live), (Some(old.uuid()), 2));
        // One cluster is copied, one zeroed, and one that only `new` shared is taken over.
        live.inflate().await.unwrap();
        assert_eq!((lineage(&live), live.info().thick, used(&store)), ((None, 4), true, 9));
        assert_says(live.decouple().await.unwrap_err(), "\"live\" has no parent");

        let reopened = open(&drive.after_power_cut(0)).await;
        let infos = |store: &Store| store.volumes().iter().map(Volume::info).collect::<Vec<_>>();
        assert_eq!((infos(&reopened), reopened.info()), (infos(&store), store.info()));
        assert_family_is_intact(&store).await;
    });
}

#[test]
fn a_snapshot_writes_the_same_few_pages_whatever_the_volume_holds() {
    for clusters in [1, 2000] {
        let (sim, drive) = (bdev_sim::Sim::new(1), drive(2100));
        let made = async move { create(&drive).await.create_thick("v", clusters * CLUSTER).await };
        let (volume, before) = (sim.run(0, made).unwrap(), sim.writes());
        sim.run(1, async move { volume.snapshot("s").await.unwrap() });
        // Two records, a directory page and the two superblocks.
        assert_eq!(sim.writes() - before, 5);
    }
}

#[test]
fn unmapping_returns_whole_thin_clusters_and_costs_no_space() {
    run(async {
        let store = create(&drive(16)).await;
        let thin = store.create_thin("thin", 1 << 44).await.unwrap();
        let thick = store.create_thick("thick", 2 * CLUSTER).await.unwrap();
        let last = thin.disk().unwrap().info().blocks - 1;
        for (volume, lba, blocks) in [(&thin, 0, 3 * BLOCKS), (&thin, last, 1), (&thick, 0, 2)] {
            write(volume, lba, blocks, 1).await.unwrap();
        }
        channel(&thick).unmap(0, 2 * BLOCKS).await.unwrap();
        assert_eq!((used(&store), read(&thick, 0, 2).await), (6, vec![(0, 2)]));
        channel(&thin).unmap(1, 2 * BLOCKS).await.unwrap();
        let rest = [(1, 1), (0, 2 * BLOCKS), (1, BLOCKS - 1)];
        assert_eq!((used(&store), read(&thin, 0, 3 * BLOCKS).await), (5, rest.to_vec()));

        let snapshot = thin.snapshot("s").await.unwrap();
        channel(&thin).unmap(0, 1).await.unwrap();
        assert_eq!(used(&store), 5);
        channel(&thin).unmap(0, last + 1).await.unwrap();
        assert_eq!((thin.info().mapped_clusters, read(&thin, last, 1).await), (0, vec![(0, 1)]));
        assert_eq!(read(&snapshot, 0, 3 * BLOCKS).await, rest);
        snapshot.delete().await.unwrap();
        assert_eq!(used(&store), 2);
    });
}

#[test]
fn freed_clusters_are_discarded_on_the_drive() {
    run(async {
        let mut options = DriveOptions::new(512, (HEAD + 4) * BLOCKS);
        options.info.unmap_zeroes = true;
        let drive = Drive::with_options(options);
        let volume = create(&drive).await.create_thin("v", CLUSTER).await.unwrap();
        write(&volume, 0, 1, 7).await.unwrap();
        assert_eq!(drive.peek(HEAD * CLUSTER, 1), [7]);
        volume.delete().await.unwrap();
        reactor_runtime::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(drive.peek(HEAD * CLUSTER, 1), [0]);
    });
}

/// Counts warnings.
struct Warnings(std::sync::atomic::AtomicU32);

impl tracing::Subscriber for &'static Warnings {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        metadata.target().starts_with("bdev_lvol") && *metadata.level() == tracing::Level::WARN
    }
    fn event(&self, _: &tracing::Event<'_>) {
        if std::thread::current().name().is_some_and(|test| test.contains("a_full_store")) {
            self.0.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    }
    fn new_span(&self, _: &tracing::span::Attributes<'_>) -> tracing::span::Id {
        tracing::span::Id::from_u64(1)
    }
    fn record(&self, _: &tracing::span::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::span::Id, _: &tracing::span::Id) {}
    fn enter(&self, _: &tracing::span::Id) {}
    fn exit(&self, _: &tracing::span::Id) {}
}

#[test]
fn a_full_store_has_warned_refuses_new_clusters_and_stays_usable() {
    static WARNINGS: Warnings = Warnings(std::sync::atomic::AtomicU32::new(0));
    tracing::subscriber::set_global_default(&WARNINGS).unwrap();
    run(async {
        let drive = drive(20);
        let store = create(&drive).await;
        let (volume, mut warned) = (store.create_thin("v", 1 << 30).await.unwrap(), Vec::new());
        for index in 0..20 {
            write(&volume, index * BLOCKS, 1, 1).await.unwrap();
            if WARNINGS.0.swap(0, std::sync::atomic::Ordering::Relaxed) > 0 {
                warned.push(5 * (index + 1));
            }
        }
        assert_eq!(warned, [80, 90, 95, 100]);
        assert_eq!(write(&volume, 20 * BLOCKS, 1, 2).await, Err(IoError::NoSpace));
        assert!(matches!(store.create_thick("t", 1).await, Err(Error::NoSpace)));
        assert_eq!((write(&volume, 1, 1, 2).await, store.volumes().len()), (Ok(()), 1));

        // Once a snapshot has gone, its clusters are written in place again.
        let snapshot = volume.snapshot("s").await.unwrap();
        assert_eq!(write(&volume, 2, 1, 3).await, Err(IoError::NoSpace));
        snapshot.delete().await.unwrap();
        write(&volume, 2, 1, 3).await.unwrap();
        channel(&volume).unmap(BLOCKS, BLOCKS).await.unwrap();
        write(&volume, 20 * BLOCKS, 1, 2).await.unwrap();

        store.disk().grow((HEAD + 21) * BLOCKS).await.unwrap();
        store.grow().await.unwrap();
        write(&volume, 21 * BLOCKS, 1, 2).await.unwrap();
        let store = open(&drive.after_kill()).await;
        assert_eq!((store.info().data_clusters, store.info().free_clusters), (21, 0));
        assert_eq!(read(&store.volumes()[0], 0, 4).await, [(1, 1), (2, 1), (3, 1), (0, 1)]);
    });
}

#[test]
fn metadata_takes_clusters_as_it_grows_and_a_store_full_of_it_can_be_emptied() {
    run(async {
        let drive = drive(125);
        let store = create(&drive).await;
        let mut count = 0;
        while store.create_thin(&format!("v{count}"), 1).await.is_ok() {
            count += 1;
        }
        assert!(count > 256, "{count} volumes do not need a second directory page");
        let store = open(&drive.after_kill()).await;
        assert_eq!(store.volumes().len(), count);
        for volume in store.volumes() {
            volume.delete().await.unwrap();
        }
        assert_eq!(used(&store), 0);
    });
}

#[test]
fn what_was_acknowledged_is_there_after_a_power_cut() {
    run(async {
        let drive = drive(8);
        let after_cut = async || open(&drive.after_power_cut(3)).await;
        let store = create(&drive).await;
        assert_eq!(after_cut().await.info(), store.info());
        let volume = store.create_thick("v", CLUSTER + 1).await.unwrap();
        assert_eq!(after_cut().await.volumes()[0].info().size, 2 * CLUSTER);

        let disk = volume.disk().unwrap();
        assert!(matches!(volume.resize(9 * CLUSTER).await, Err(Error::NoSpace)));
        volume.resize(3 * CLUSTER).await.unwrap();
        disk.grow(4 * BLOCKS).await.unwrap();
        assert_eq!((disk.info().blocks, disk.identity().uuid), (4 * BLOCKS, volume.uuid()));
        assert_eq!((used(&store), write(&volume, 4 * BLOCKS - 1, 1, 1).await), (4, Ok(())));
        volume.rename("wöl \"ume\"").await.unwrap();
        volume.set_read_only().await.unwrap();
        assert_eq!(write(&volume, 0, 1, 1).await, Err(IoError::ReadOnly));
        assert_eq!(channel(&volume).write_zeroes(0, 1).await, Err(IoError::ReadOnly));
        store.rename("lake").await.unwrap();
        let reopened = after_cut().await;
        assert_eq!((&*reopened.info().name, reopened.volumes()[0].info()), ("lake", volume.info()));

        store.destroy().await.unwrap();
        assert!(disk.is_removed() && store.info().closed);
        let gone = Store::open(&drive.after_power_cut(3).disk("base")).await;
        assert_says(gone.unwrap_err(), "disk \"base\" holds no volume store");
        let options = StoreOptions::new().cluster_size(2 * CLUSTER as u32);
        let again = Store::create(store.disk(), "again", &options).await.unwrap();
        assert_eq!((after_cut().await.info(), again.volumes().len()), (again.info(), 0));

        again.close().await.unwrap();
        let refusal = Store::create(store.disk(), "third", &options).await.unwrap_err();
        assert_says(refusal, "holds a Millrace volume store");
        Store::create(store.disk(), "third", &options.force(true)).await.unwrap();
        assert_eq!(after_cut().await.info().name, "third");
    });
}

#[test]
fn a_thick_growth_that_fails_midway_gives_its_space_back() {
    run(async {
        let drive = drive(300);
        let store = create(&drive).await;
        let volume = store.create_thick("v", CLUSTER).await.unwrap();
        drive.fail_after(Op::WriteZeroes, 270, IoError::TimedOut);
        assert_says(volume.resize(280 * CLUSTER).await.unwrap_err(), "timed out");
        drive.fail_after(Op::WriteZeroes, 70, IoError::TimedOut);
        assert_says(store.create_thick("w", 80 * CLUSTER).await.unwrap_err(), "timed out");
        assert_eq!((used(&store), volume.info().size, store.volumes().len()), (1, CLUSTER, 1));
    });
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    run(async {
        let attempt = async |block_size, blocks, cluster_size| {
            let options = StoreOptions::new().cluster_size(cluster_size);
            let disk = Drive::new(block_size, blocks).disk("base");
            Store::create(&disk, "pool", &options).await.unwrap_err()
        };
        for cluster_size in [0, 4096, 3 << 20, 1 << 31] {
            assert_says(
                attempt(512, 1 << 30, cluster_size).await,
                "not a power of two from 16 KiB",
            );
        }
        assert_says(attempt(512, 8192, 4 << 20).await, "needs at least 8388608 bytes");
        assert_says(attempt(8192, 8192, 4 << 20).await, "blocks of at most 4096 bytes");

        let store = create(&drive(4)).await;
        assert_says(Store::open(store.disk()).await.unwrap_err(), "in use by a volume store");
        let volume = store.create_thin("v", 2 * CLUSTER).await.unwrap();
        let snapshot = volume.snapshot(&"s".repeat(63)).await.unwrap();
        for name in ["", "a/b", "a\0", &"s".repeat(64)] {
            assert_says(store.create_thin(name, 1).await.unwrap_err(), "is not a name");
            assert_says(volume.rename(name).await.unwrap_err(), "is not a name");
        }
        for size in [0, u64::MAX] {
            assert_says(
                store.create_thin("w", size).await.unwrap_err(),
                "1 to 70368744177664 bytes",
            );
        }
        assert_says(store.create_thick("v", 1 << 40).await.unwrap_err(), "\"v\" already exists");
        assert_says(snapshot.rename("v").await.unwrap_err(), "\"v\" already exists");
        assert_says(volume.resize(1).await.unwrap_err(), "would lose data");
        assert_says(volume.create_clone("c").await.unwrap_err(), "clone a snapshot of it instead");
        assert_says(snapshot.snapshot("t").await.unwrap_err(), "is read-only");

        // A handle to a deleted volume must not reach the one that takes its place.
        volume.delete().await.unwrap();
        store.create_thin("v", 1).await.unwrap();
        assert_says(volume.delete().await.unwrap_err(), "\"v\" has been deleted");
        assert_says(volume.disk().unwrap_err(), "\"v\" has been deleted");
        store.close().await.unwrap();
        assert!(matches!(snapshot.rename("t").await, Err(Error::Closed)));
        assert_eq!(Store::open(store.disk()).await.unwrap().volumes().len(), 2);
    });
}

#[test]
fn a_store_on_a_read_only_disk_can_be_read() {
    run(async {
        let drive = drive(16);
        family(&create(&drive).await).await;
        let options = DiskOptions::new().read_only(true);
        let disk = Disk::with_options("base", drive.after_kill(), &options).unwrap();
        let store = Store::open(&disk).await.unwrap();
        assert_family_is_intact(&store).await;
        assert_says(store.volumes()[0].delete().await.unwrap_err(), "its disk is read-only");
    });
}

#[test]
fn a_store_is_run_from_any_thread_while_real_reactors_write() {
    fn sendable<F: Future + Send>(future: F) -> F::Output {
        block_on(future)
    }
    let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new()).unwrap();
    let disk = Disk::new("ram", MallocDisk::new(512, 256 * BLOCKS).unwrap()).unwrap();
    let options = StoreOptions::new().cluster_size(CLUSTER as u32);
    let made = runtime.reactors()[0].spawn(async move || Store::create(&disk, "p", &options).await);
    let store = made.wait().unwrap().unwrap();
    let volume = sendable(store.create_thick("v", CLUSTER)).unwrap();
    let writers = [0, 1].map(|core| {
        let volume = volume.clone();
        runtime.reactors()[core].spawn(async move || {
            for byte in 1..=100 {
                write(&volume, core as u64, 1, byte).await.unwrap();
                assert_eq!(read(&volume, core as u64, 1).await, [(byte, 1)]);
            }
        })
    });
    for _ in 0..10 {
        sendable(sendable(volume.snapshot("s")).unwrap().delete()).unwrap();
    }
    writers.into_iter().for_each(|writer| writer.wait().unwrap());
    sendable(volume.inflate()).unwrap();
    sendable(volume.resize(2 * CLUSTER)).unwrap();
    assert_eq!(used(&store), 2);
    sendable(store.close()).unwrap();
}

struct Keeper(Cell<Option<Io>>);

impl Hook for Keeper {
    fn completed(self: Rc<Self>, io: Io, _: u64, result: Result<(), IoError>) {
        self.0.set(result.map(|()| Some(io)).unwrap());
    }
}

#[test]
fn requests_to_clusters_in_use_allocate_nothing() {
    let disk = Disk::new("ram", MallocDisk::new(512, 64 * BLOCKS).unwrap()).unwrap();
    let reactor = Reactor::new(&Options::new()).unwrap();
    let (channel, keeper) = reactor.block_on(async {
        let options = StoreOptions::new().cluster_size(CLUSTER as u32);
        let store = Store::create(&disk, "pool", &options).await.unwrap();
        let volume = store.create_thick("v", 2 * CLUSTER).await.unwrap();
        let io = start(&volume, Op::Write, 0, 8, 1).await.1;
        (channel(&volume), Rc::new(Keeper(Some(io).into())))
    });
    let round = || {
        // The last two are split between clusters.
        for (op, lba) in [(Op::Read, 0), (Op::Write, 0), (Op::Read, 28), (Op::Write, 28)] {
            let mut io = keeper.0.take().unwrap();
            io.reuse(op, lba, 8);
            io.on_completion(keeper.clone(), 0);
            reactor.enter(|| channel.submit(io));
            while reactor.step() {}
        }
    };
    (0..20).for_each(|_| round());
    assert_eq!(allocation_counter::measure(|| (0..20).for_each(|_| round())).count_total, 0);
}
