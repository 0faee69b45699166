//! Arrays of volumes and volumes on arrays, on simulated drives whose unmap does nothing, and both
//! on files that lose data.

use std::fs::File;
use std::path::PathBuf;

use bdev_core::{Disk, FileDisk, FileOptions, IoError};
use bdev_lvol::{Store, StoreOptions};
use bdev_raid::{Array, AssembleOptions, CreateOptions, Level, Scrub};
use bdev_sim::{Drive, DriveOptions, Sim};
use reactor_runtime::{Options, Reactor};
use tempfile::TempDir;

const BLOCK: usize = 512;
const CLUSTER: u64 = 64 << 10;
/// The blocks in a cluster.
const BLOCKS: u64 = CLUSTER / BLOCK as u64;

/// 4 MiB of `old_byte`.
fn drive(old_byte: u8) -> Drive {
    Drive::with_options(DriveOptions { old_byte, ..DriveOptions::new(BLOCK as u32, 8192) })
}

fn disks(drives: &[Drive]) -> Vec<Disk> {
    drives.iter().enumerate().map(|(slot, drive)| drive.disk(&format!("d{slot}"))).collect()
}

async fn store(base: &Disk) -> Store {
    let options = StoreOptions::new().cluster_size(CLUSTER as u32);
    Store::create(base, base.name(), &options).await.unwrap()
}

async fn write(disk: &Disk, lba: u64, blocks: u64, byte: u8) {
    let mut buf = reactor_runtime::pool().alloc(blocks as usize * BLOCK).await.unwrap();
    buf.fill(byte);
    disk.channel().unwrap().write(lba, buf).await.0.unwrap();
}

/// The runs of equal bytes in the first two clusters: each one's byte, and its length in blocks.
async fn runs(disk: &Disk) -> Vec<(u8, u64)> {
    let buf = reactor_runtime::pool().alloc(2 * CLUSTER as usize).await.unwrap();
    let (result, buf) = disk.channel().unwrap().read(0, buf).await;
    result.unwrap();
    buf.chunk_by(u8::eq).map(|run| (run[0], (run.len() / BLOCK) as u64)).collect()
}

#[test]
fn a_mirror_of_thin_volumes_has_zeroes_around_a_block_in_both_copies() {
    Sim::new(1).run(0, async {
        let mut volumes = Vec::new();
        for base in disks(&[drive(0x11), drive(0x22)]) {
            volumes.push(store(&base).await.create_thin("half", 2 * CLUSTER).await.unwrap());
        }
        let halves = Vec::from_iter(volumes.iter().map(|volume| volume.disk().unwrap()));
        // With a superblock, the first synchronisation would hide any difference.
        let options = CreateOptions::new(Level::Mirror).superblock(false);
        let mirror = Array::create("mirror", &halves, &options).await.unwrap();
        // The second round's clusters have been written, and then unmapped.
        for _ in 0..2 {
            write(mirror.disk(), 3, 1, 7).await;
            for (volume, half) in volumes.iter().zip(&halves) {
                assert_eq!(runs(half).await, [(0, 3), (7, 1), (0, 2 * BLOCKS - 4)]);
                assert_eq!(volume.info().mapped_clusters, 1);
            }
            mirror.start_scrub(Scrub::Check).unwrap();
            mirror.idle().await.unwrap();
            assert_eq!(mirror.status().scrub.unwrap().mismatched_blocks, 0);

            write(mirror.disk(), 0, BLOCKS, 9).await;
            mirror.disk().channel().unwrap().unmap(0, BLOCKS).await.unwrap();
            assert!(volumes.iter().all(|volume| volume.info().mapped_clusters == 0));
        }
    });
}

#[test]
fn a_store_on_a_parity_array_gets_its_space_back_and_outlives_a_power_cut_and_a_member() {
    let (sim, drives) = (Sim::new(1), [0x11, 0x22, 0x33].map(drive));
    let members = disks(&drives);
    let expected = [(0, 3), (7, 1), (0, 2 * BLOCKS - 4)];
    sim.run(0, async move {
        let options = CreateOptions::new(Level::Parity(1)).strip_size(16 << 10);
        let array = Array::create("pool", &members, &options).await.unwrap();
        let store = store(array.disk()).await;
        let volume = store.create_thin("v", 1 << 30).await.unwrap();
        let (disk, free) = (volume.disk().unwrap(), store.info().free_clusters);
        let channel = disk.channel().unwrap();
        // The next cluster that is taken must then be one that has been used.
        for cluster in 0..free {
            write(&disk, cluster * BLOCKS, BLOCKS, 9).await;
        }
        channel.unmap(0, free * BLOCKS).await.unwrap();
        assert_eq!(store.info().free_clusters, free);
        write(&disk, 3, 1, 7).await;
        channel.flush().await.unwrap();
        assert_eq!(runs(&disk).await, expected);
    });
    for lost in 0..drives.len() {
        let mut left = Vec::from_iter(drives.iter().map(|it| it.after_power_cut(lost as u64)));
        left.remove(lost);
        Sim::new(2).run(0, async move {
            let degraded = AssembleOptions::new().degraded(true);
            let array = Array::assemble(&disks(&left), &degraded).await.unwrap();
            let store = Store::open(array.disk()).await.unwrap();
            assert_eq!(runs(&store.volume("v").unwrap().disk().unwrap()).await, expected);
        });
    }
}

const FILE_SIZE: u64 = 8 << 20;

/// Disks in files, which a test can cut short.
struct Files {
    disks: Vec<Disk>,
    dir: TempDir,
}

impl Files {
    fn new(count: usize) -> Self {
        let mut files = Self { disks: Vec::new(), dir: tempfile::tempdir_in("/dev/shm").unwrap() };
        for index in 0..count {
            let file = FileDisk::open(files.path(index), &FileOptions::new().size(FILE_SIZE));
            files.disks.push(Disk::new(format!("f{index}"), file.unwrap()).unwrap());
        }
        files
    }

    fn path(&self, index: usize) -> PathBuf {
        self.dir.path().join(index.to_string())
    }

    fn cut(&self, index: usize) {
        File::options().write(true).open(self.path(index)).unwrap().set_len(4096).unwrap();
    }
}

async fn flush(disk: &Disk) -> Result<(), IoError> {
    disk.channel().map_err(|_| IoError::Removed)?.flush().await
}

#[test]
fn no_volume_flushes_or_grows_once_the_file_beneath_its_store_has_lost_data() {
    let files = Files::new(1);
    Reactor::new(&Options::new()).unwrap().block_on(async {
        let store = store(&files.disks[0]).await;
        let mut volumes = Vec::new();
        for name in ["one", "other"] {
            volumes.push(store.create_thin(name, 2 * CLUSTER).await.unwrap().disk().unwrap());
        }
        write(&volumes[0], 3, 1, 7).await;
        files.cut(0);
        // The store's own flush is the first to be told.
        assert!(store.create_thin("third", CLUSTER).await.is_err());
        for volume in volumes.iter().chain(&volumes) {
            assert_eq!(flush(volume).await, Err(IoError::Os(5)));
        }
    });
}

#[test]
fn an_array_of_files_flushes_only_while_it_has_all_its_data() {
    for (level, members, spare) in [
        (Level::Stripe, 2, 0),
        (Level::Concat, 2, 0),
        (Level::Mirror, 2, 1),
        (Level::Parity(1), 3, 1),
    ] {
        let files = Files::new(members);
        Reactor::new(&Options::new()).unwrap().block_on(async {
            let array = Array::create("a", &files.disks, &CreateOptions::new(level)).await.unwrap();
            array.idle().await.unwrap();
            write(array.disk(), 0, 2 * BLOCKS, 7).await;
            for index in 0..spare {
                files.cut(index);
                assert_eq!(flush(array.disk()).await, Ok(()), "{level:?}");
                assert_eq!(runs(array.disk()).await, [(7, 2 * BLOCKS)], "{level:?}");
            }
            files.cut(spare);
            for _ in 0..2 {
                assert!(flush(array.disk()).await.is_err(), "{level:?}");
            }
        });
    }
}
