//! An array on simulated drives, and blocks that say who wrote them.

use std::ops::Range;
use std::time::Duration;

use bdev_core::{Disk, DiskChannel, Io, IoError, Op};
use bdev_raid::{
    Array, AssembleOptions, CreateOptions, Error, Level, Scrub, ScrubStatus, SlotState,
};
use bdev_sim::{Drive, DriveOptions, Sim};

pub(crate) const BLOCK: usize = 512;
/// The blocks before the data area, in arrays as small as these.
pub(crate) const OFFSET: u64 = 2048;
pub(crate) const ROWS: u64 = 32;
pub(crate) const STRIP: u64 = 4;
pub(crate) const REGION: u64 = 8;
pub(crate) const EIO: IoError = IoError::Os(5);
/// Long enough for idle regions to be cleared.
pub(crate) const LULL: Duration = Duration::from_secs(11);

/// What write number `stamp` puts in block `lba`. Number 0 is zeroes.
pub(crate) fn pattern(lba: u64, stamp: u64) -> Vec<u8> {
    let word = fastrand::Rng::with_seed(lba << 32 | stamp).u128(..);
    if stamp == 0 { vec![0; BLOCK] } else { word.to_le_bytes().repeat(BLOCK / 16) }
}

pub(crate) fn patterns(blocks: Range<u64>, stamp: u64) -> Vec<u8> {
    blocks.map(|lba| pattern(lba, stamp)).collect::<Vec<_>>().concat()
}

/// A write of `stamp`, in segments of `segment` bytes.
pub(crate) fn write_request(
    channel: &DiskChannel,
    blocks: Range<u64>,
    stamp: u64,
    segment: usize,
) -> Io {
    let mut io = channel.io(Op::Write, blocks.start, blocks.end - blocks.start);
    for bytes in patterns(blocks, stamp).chunks(segment) {
        let mut buf = reactor_runtime::pool().try_alloc(bytes.len()).unwrap();
        buf.copy_from_slice(bytes);
        io.push_buf(buf);
    }
    io
}

pub(crate) async fn read(disk: Disk, blocks: Range<u64>) -> Result<Vec<u8>, IoError> {
    let channel = disk.channel().map_err(|_| IoError::Removed)?;
    let buf = reactor_runtime::pool().try_alloc((blocks.end - blocks.start) as usize * BLOCK);
    let (result, buf) = channel.read(blocks.start, buf.unwrap()).await;
    result.map(|()| buf.to_vec())
}

/// A drive with `rows` blocks after the metadata, filled with `old_byte`.
pub(crate) fn drive(rows: u64, old_byte: u8) -> Drive {
    Drive::with_options(DriveOptions { old_byte, ..DriveOptions::new(BLOCK as u32, OFFSET + rows) })
}

/// Drives whose old contents differ.
pub(crate) fn drives(count: usize) -> Vec<Drive> {
    (0..count).map(|index| drive(ROWS, 0xa0 + index as u8)).collect()
}

pub(crate) fn disks(drives: &[Drive]) -> Vec<Disk> {
    drives.iter().enumerate().map(|(index, drive)| drive.disk(&format!("d{index}"))).collect()
}

pub(crate) fn options(level: Level) -> CreateOptions {
    let options = CreateOptions::new(level).region_size(REGION * BLOCK as u64);
    if level == Level::Mirror { options } else { options.strip_size(STRIP * BLOCK as u64) }
}

/// The slot and row of block `lba` of a parity array, by the words of the format's description.
pub(crate) fn place(members: usize, parity: usize, lba: u64) -> (usize, u64) {
    let (n, k) = (members as i64, (members - parity) as i64);
    let (strip, within) = ((lba / STRIP) as i64, lba % STRIP);
    let holds_parity = |slot: &i64| (k..n).any(|j| (j - strip / k).rem_euclid(n) == *slot);
    let slot = (0..n).filter(|slot| !holds_parity(slot)).nth((strip % k) as usize).unwrap();
    (slot as usize, (strip / k) as u64 * STRIP + within)
}

/// One life of an array. Its home is reactor 0, and its helpers use reactor 1.
pub(crate) struct Rig {
    pub(crate) sim: Sim,
    pub(crate) drives: Vec<Drive>,
    pub(crate) disks: Vec<Disk>,
    pub(crate) array: Array,
}

impl Rig {
    pub(crate) fn create(drives: Vec<Drive>, options: CreateOptions) -> Result<Self, Error> {
        Self::create_seeded(1, drives, options)
    }

    pub(crate) fn create_seeded(
        seed: u64,
        drives: Vec<Drive>,
        options: CreateOptions,
    ) -> Result<Self, Error> {
        let (sim, disks) = (Sim::new(seed), disks(&drives));
        let members = disks.clone();
        let array = sim.run(0, async move { Array::create("a", &members, &options).await })?;
        Ok(Self { sim, drives, disks, array })
    }

    /// An array that has been idle since write 1 filled it.
    pub(crate) fn filled(level: Level, members: usize) -> Self {
        let rig = Self::create(drives(members), options(level)).unwrap();
        rig.write(rig.all(), 1).unwrap();
        rig.idle();
        rig.sim.run_for(LULL);
        rig
    }

    pub(crate) fn assemble(drives: Vec<Drive>, options: AssembleOptions) -> Result<Self, Error> {
        let (sim, disks) = (Sim::new(2), disks(&drives));
        let members = disks.clone();
        let array = sim.run(0, async move { Array::assemble(&members, &options).await })?;
        Ok(Self { sim, drives, disks, array })
    }

    /// Assembles whatever `drives` allow.
    pub(crate) fn salvage(drives: Vec<Drive>) -> Result<Self, Error> {
        Self::assemble(drives, AssembleOptions::new().degraded(true))
    }

    /// The drives `which` as a power cut might leave them.
    pub(crate) fn cut(&self, which: impl IntoIterator<Item = usize>) -> Vec<Drive> {
        which.into_iter().map(|index| self.drives[index].after_power_cut(index as u64)).collect()
    }

    pub(crate) fn all(&self) -> Range<u64> {
        0..self.array.disk().info().blocks
    }

    /// Runs the request that `make` gives.
    pub(crate) fn run(
        &self,
        make: impl FnOnce(&DiskChannel) -> Io + 'static,
    ) -> Result<(), IoError> {
        let disk = self.array.disk().clone();
        self.sim.run(1, async move {
            let channel = disk.channel().map_err(|_| IoError::Removed)?;
            channel.run(make(&channel)).await.0
        })
    }

    /// Writes and flushes.
    pub(crate) fn write(&self, blocks: Range<u64>, stamp: u64) -> Result<(), IoError> {
        self.run(move |channel| write_request(channel, blocks, stamp, 1 << 20))?;
        self.run(|channel| channel.io(Op::Flush, 0, 0))
    }

    pub(crate) fn read(&self, blocks: Range<u64>) -> Result<Vec<u8>, IoError> {
        self.sim.run(1, read(self.array.disk().clone(), blocks))
    }

    #[track_caller]
    pub(crate) fn assert_holds(&self, blocks: Range<u64>, stamp: u64) {
        let bytes = self.read(blocks.clone()).unwrap();
        for (lba, block) in blocks.zip(bytes.chunks(BLOCK)) {
            assert!(block == pattern(lba, stamp), "block {lba} is not from write {stamp}");
        }
    }

    pub(crate) fn try_idle(&self) -> Result<(), Error> {
        let array = self.array.clone();
        self.sim.run(1, async move { array.idle().await })
    }

    #[track_caller]
    pub(crate) fn idle(&self) {
        self.try_idle().unwrap();
    }

    pub(crate) fn add(&self, disk: &Disk) -> Result<usize, Error> {
        let (array, disk) = (self.array.clone(), disk.clone());
        self.sim.run(1, async move { array.add(&disk).await })
    }

    /// Adds a drive that has never been a member, without the time that probing it would take.
    pub(crate) fn add_new(&mut self) -> Result<usize, Error> {
        self.drives.push(drive(ROWS, 0xee));
        self.disks.push(self.drives.last().unwrap().disk(&format!("d{}", self.disks.len())));
        let (array, disk) = (self.array.clone(), self.disks.last().unwrap().clone());
        self.sim.run(1, async move { array.force_add(&disk).await })
    }

    pub(crate) fn remove(&self, index: usize) -> Result<(), Error> {
        let (array, disk) = (self.array.clone(), self.disks[index].clone());
        self.sim.run(1, async move { array.remove(&disk).await })
    }

    pub(crate) fn scrub(&self, mode: Scrub) -> ScrubStatus {
        self.array.start_scrub(mode).unwrap();
        self.idle();
        self.array.status().scrub.unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_consistent(&self) {
        let scrub = self.scrub(Scrub::Check);
        assert_eq!((scrub.mismatched_blocks, scrub.unchecked_blocks), (0, 0));
        assert_eq!(scrub.progress.done, self.all().end);
    }

    pub(crate) fn state(&self, slot: usize) -> SlotState {
        self.array.status().slots[slot].state.clone()
    }

    pub(crate) fn close(&self) {
        let disk = self.array.disk().clone();
        self.sim.run(1, async move { disk.remove().await });
    }
}

#[track_caller]
pub(crate) fn assert_says<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message:?} does not say {words:?}");
}
