//! How a snapshot's time, and a store's load time and memory, depend on what a volume holds.
//!
//! The disk is 2 TiB of sparse RAM that keeps only the metadata, so the times are the store's own.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bdev_core::{Bdev, BdevInfo, Channel, Disk, Io, Op};
use bdev_lvol::{Error, Store, StoreOptions};
use reactor_runtime::{Options, Reactor};

const GIB: u64 = 1 << 30;
const BLOCK: usize = 4096;
const SNAPSHOTS: usize = 21;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let reactor = Reactor::new(&Options::new())?;
    println!("| Volume | Allocated | Snapshot, median | worst | Load | Pages read | Heap |");
    println!("|---|---|---|---|---|---|---|");
    for (size, allocated) in [(100, 1), (1024, 1), (100, 100), (1024, 1024)] {
        let disk = Disk::new("ram", Sparse::default())?;
        let times = reactor.block_on(stock(&disk, size * GIB, allocated * GIB))?;
        let (reads, start, mut store) = (disk.stats().of(Op::Read).requests, Instant::now(), None);
        let heap =
            allocation_counter::measure(|| store = Some(reactor.block_on(Store::open(&disk))));
        let (load, store) = (start.elapsed(), store.expect("the closure ran")?);
        assert_eq!(store.volumes()[0].info().mapped_clusters << 22, allocated * GIB);
        println!(
            "| {size} GiB | {allocated} GiB | {:.2?} | {:.2?} | {load:.2?} | {} | {} KiB |",
            times[SNAPSHOTS / 2],
            times[SNAPSHOTS - 1],
            disk.stats().of(Op::Read).requests - reads,
            heap.bytes_current >> 10,
        );
        reactor.block_on(store.close())?;
    }
    Ok(())
}

/// Leaves a closed store with one volume, and returns how long its snapshots took, shortest first.
async fn stock(disk: &Disk, size: u64, allocated: u64) -> Result<Vec<Duration>, Error> {
    let store = Store::create(disk, "pool", &StoreOptions::new()).await?;
    let volume = store.create_thick("volume", allocated).await?;
    // That makes it thin, so that growing it takes no space.
    volume.snapshot("first").await?.delete().await?;
    volume.resize(size).await?;
    let (_channel, mut times) = (volume.disk()?.channel()?, Vec::new());
    for _ in 0..SNAPSHOTS {
        let start = Instant::now();
        let snapshot = volume.snapshot("snapshot").await?;
        times.push(start.elapsed());
        snapshot.delete().await?;
    }
    times.sort_unstable();
    store.close().await.map(|()| times)
}

#[derive(Clone, Default)]
struct Sparse(Arc<Mutex<HashMap<u64, Box<[u8; BLOCK]>>>>);

impl Bdev for Sparse {
    fn info(&self) -> BdevInfo {
        let mut info = BdevInfo::new(BLOCK as u32, 2048 * GIB / BLOCK as u64);
        (info.write_zeroes, info.volatile_cache) = (true, false);
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(self.clone()))
    }
}

impl Channel for Sparse {
    /// Zeroing does nothing, since no data cluster is ever read.
    fn submit(&self, mut io: Io) {
        let mut blocks = self.0.lock().expect("nothing has panicked");
        for (lba, offset) in (io.lba()..).zip((0..io.data_len()).step_by(BLOCK)) {
            match (io.op(), blocks.get(&lba)) {
                (Op::Read, block) => io.copy_from(offset, block.map_or(&[0; BLOCK], |it| &**it)),
                _ => io.copy_to(offset, &mut **blocks.entry(lba).or_insert(Box::new([0; BLOCK]))),
            }
        }
        io.complete(Ok(()));
    }
}
