//! What is beneath a namespace: drives, which outlast the target, and perhaps a layer on them.

use std::cell::RefCell;
use std::ops::Range;
use std::time::Duration;

use bdev_core::{Disk, DiskOptions};
use bdev_lvol::{Store, StoreOptions, Volume};
use bdev_raid::{Array, AssembleOptions, CreateOptions, Health, Level};
use bdev_sim::{Drive, DriveOptions};
use dma_buffer::Pool;
use fastrand::Rng;
use uuid::Uuid;

use crate::history::History;
use crate::journal::{Effect, Journal};
use crate::pattern::BLOCK;
use crate::plan::{Layer, one_in, pick};

/// A namespace's size until it grows.
const BLOCKS: u64 = 96;
/// The blocks that an array keeps for itself on each member.
const ARRAY_METADATA: u64 = 2048;
pub(crate) const CLUSTER_BLOCKS: u64 = 32;

pub(crate) struct Storage {
    pub(crate) nsid: u32,
    pub(crate) layer: Layer,
    pub(crate) drives: RefCell<Vec<Drive>>,
    pub(crate) history: RefCell<History>,
    journal: Journal,
}

/// A [`Storage`] in one life of the target.
pub(crate) struct Stack {
    pub(crate) disk: Disk,
    pub(crate) top: Top,
    members: Vec<Disk>,
}

pub(crate) enum Top {
    Drive,
    Volume(Store, Volume),
    Array(Array),
}

fn drive(rng: &mut Rng, blocks: u64, old_byte: u8) -> Drive {
    let mut options = DriveOptions { old_byte, ..DriveOptions::new(BLOCK as u32, blocks) };
    options.latency = Duration::ZERO..=Duration::from_micros(pick(rng, &[5, 200]));
    let info = &mut options.info;
    (info.fua, info.write_zeroes, info.unmap_zeroes) = (rng.bool(), rng.bool(), rng.bool());
    (info.volatile_cache, info.zero_copy) = (!one_in(rng, 8), one_in(rng, 4));
    if one_in(rng, 4) {
        (info.max_transfer_blocks, info.max_erase_blocks) = (16, 16);
    }
    Drive::with_options(options)
}

impl Storage {
    pub(crate) fn new(nsid: u32, layer: Layer, rng: &mut Rng, journal: &Journal) -> Self {
        let (count, blocks, old_byte, effect) = match layer {
            Layer::Drive => (1, BLOCKS, 0, Effect::OnDrive),
            Layer::Volume => (1, 32 << 10, 0x5a, Effect::OnVolume),
            Layer::Mirror => (2, ARRAY_METADATA + BLOCKS, 0, Effect::OnMirror),
            Layer::Parity => (3, ARRAY_METADATA + BLOCKS / 2, 0, Effect::OnParity),
        };
        journal.see(effect);
        let drives = Vec::from_iter((0..count).map(|_| drive(rng, blocks, old_byte))).into();
        let history = History::new(nsid, journal.clone()).into();
        Self { nsid, layer, drives, history, journal: journal.clone() }
    }

    /// Makes the layer if it `is_new`, and otherwise finds it again.
    pub(crate) async fn open(&self, is_new: bool) -> Stack {
        let (name, uuid) = (format!("disk{}", self.nsid), Uuid::from_u128(self.nsid.into()));
        let member = |(slot, drive): (u64, &Drive)| {
            let options = DiskOptions::new().uuid(Uuid::from_u64_pair(slot, self.nsid.into()));
            Disk::with_options(format!("{name}.{slot}"), drive.clone(), &options).unwrap()
        };
        let members = Vec::from_iter((1..).zip(self.drives.borrow().iter()).map(member));
        let top = match (self.layer, is_new) {
            (Layer::Drive, _) => Top::Drive,
            (Layer::Volume, true) => {
                let options =
                    StoreOptions::new().cluster_size(CLUSTER_BLOCKS as u32 * BLOCK as u32);
                let store = Store::create(&members[0], &name, &options.force(true)).await.unwrap();
                let volume = store.create_thin("volume", BLOCKS * BLOCK as u64).await.unwrap();
                Top::Volume(store, volume)
            }
            (Layer::Volume, false) => {
                let store = Store::open(&members[0]).await.expect("the store opens again");
                let volume = store.volume("volume").expect("the volume is still there");
                Top::Volume(store, volume)
            }
            (layer, true) => {
                let options = match layer {
                    Layer::Mirror => CreateOptions::new(Level::Mirror),
                    _ => CreateOptions::new(Level::Parity(1)).strip_size(4 << 10),
                };
                Top::Array(
                    Array::create(&name, &members, &options.uuid(uuid).force(true)).await.unwrap(),
                )
            }
            (_, false) => {
                let array = Array::assemble(&members, &AssembleOptions::new().degraded(true)).await;
                Top::Array(array.expect("the array assembles again"))
            }
        };
        let disk = match &top {
            Top::Drive => members[0].clone(),
            Top::Volume(_, volume) => volume.disk().unwrap(),
            Top::Array(array) => array.disk().clone(),
        };
        Stack { disk, top, members }
    }

    /// The only drive that is made to fail, since no array could bear more.
    pub(crate) fn weakest(&self) -> Drive {
        self.drives.borrow()[0].clone()
    }

    /// Whether a failure of that drive may reach a host.
    pub(crate) fn is_fragile(&self) -> bool {
        matches!(self.layer, Layer::Drive | Layer::Volume)
    }

    /// The target dies, and with `power` its drives' caches do too.
    pub(crate) fn crash(&self, mut power: Option<&mut Rng>) {
        self.note_mishaps();
        for drive in self.drives.borrow_mut().iter_mut() {
            let cut = power.as_mut().map(|rng| drive.after_power_cut(rng.u64(..)));
            *drive = cut.unwrap_or_else(|| drive.after_kill());
        }
        if power.is_some() {
            self.history.borrow_mut().cut_power();
        }
    }

    pub(crate) fn note_mishaps(&self) {
        for mishaps in self.drives.borrow().iter().map(Drive::mishaps) {
            self.journal.see_if(mishaps.failed > 0, Effect::DiskFailed);
            self.journal.see_if(mishaps.stalled > 0, Effect::DiskStalled);
        }
    }

    /// Checks `blocks` of a drive that is this namespace, whether or not a host ever reads them.
    pub(crate) fn check_medium(&self, drive: &Drive, blocks: Range<u64>) {
        if self.layer == Layer::Drive && *drive == self.weakest() {
            let len = (blocks.end - blocks.start) as usize * BLOCK;
            let bytes = drive.peek(blocks.start * BLOCK as u64, len);
            let mut history = self.history.borrow_mut();
            let now = history.tick();
            history.check_bytes("the drive", blocks.start, &bytes, now);
        }
    }

    /// Checks all of `disk`, behind the target's back.
    pub(crate) async fn audit(&self, reader: &str, disk: &Disk) {
        let (len, began) = (disk.info().size() as usize, self.history.borrow_mut().tick());
        let buf = Pool::new(len.next_power_of_two()).try_alloc(len).unwrap();
        let (result, buf) = disk.channel().unwrap().read(0, buf).await;
        result.expect("a disk without faults can be read");
        self.history.borrow_mut().check_bytes(reader, 0, &buf, began);
    }
}

impl Stack {
    pub(crate) async fn close(&self, journal: &Journal) {
        match &self.top {
            Top::Drive => {}
            Top::Volume(store, _) => store.close().await.expect("the store closes"),
            Top::Array(array) => {
                journal.see_if(array.status().health != Health::Optimal, Effect::MemberLost);
                array.disk().remove().await;
            }
        }
        for member in &self.members {
            member.remove().await;
        }
    }
}
