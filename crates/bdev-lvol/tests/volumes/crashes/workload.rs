//! Random requests and changes, told to the model as they start and end.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bdev_core::{DiskChannel, Io, IoError, Op, Ticket};
use bdev_lvol::{Error, Store, Volume};
use bdev_sim::{Drive, DriveOptions};
use fastrand::Rng;
use reactor_runtime::time::sleep;

use crate::model::{self, Effect, Model, Seen, stamp};
use crate::reader::number;
use crate::rig::CLUSTER;

/// The clusters that get requests: few enough to race on, and across three levels of a map.
const HOT: [Range<u64>; 3] = [0..3, 255..257, 65_536..65_537];
const SIZES: [u64; 4] = [2 * CLUSTER, 3 * CLUSTER, 257 * CLUSTER, 65_537 * CLUSTER];
const MOST_VOLUMES: usize = 5;

pub(crate) fn hot_clusters(size: u64) -> impl Iterator<Item = u64> {
    HOT.into_iter().flatten().filter(move |at| at * CLUSTER < size)
}

pub(crate) struct Workload {
    store: Store,
    drive: Drive,
    model: Rc<RefCell<Model>>,
    rng: RefCell<Rng>,
    /// The drive fails some requests.
    faulty: bool,
    volumes: RefCell<BTreeMap<u64, Volume>>,
    finished: Cell<bool>,
}

impl Workload {
    pub(crate) fn new(
        store: Store,
        drive: Drive,
        model: Rc<RefCell<Model>>,
        rng: Rng,
        faulty: bool,
    ) -> Self {
        let (volumes, finished) = Default::default();
        Self { store, drive, model, rng: rng.into(), faulty, volumes, finished }
    }

    fn random(&self, range: Range<u64>) -> u64 {
        self.rng.borrow_mut().u64(range)
    }

    fn pick(&self) -> Option<(u64, Volume)> {
        let volumes = self.volumes.borrow();
        self.rng.borrow_mut().choice(volumes.iter()).map(|(&id, volume)| (id, volume.clone()))
    }

    fn with<T>(&self, id: u64, edit: impl FnOnce(&mut model::Volume) -> T) -> Option<T> {
        self.model.borrow_mut().volumes.get_mut(&id).map(edit)
    }

    fn succeeded(&self, id: u64, result: Result<(), IoError>) -> bool {
        match result {
            Ok(()) | Err(IoError::NoSpace) => {}
            Err(IoError::Removed) => assert_ne!(self.with(id, |it| it.certain), Some(true)),
            Err(error) => assert!(self.faulty && error == IoError::Os(5), "{error}"),
        }
        result.is_ok()
    }

    fn changed<T>(&self, result: Result<T, Error>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(Error::NoSpace) => None,
            Err(Error::Io(_)) if self.faulty => None,
            Err(error) => panic!("{error}"),
        }
    }

    /// One host's requests, until the administrator has finished.
    pub(crate) async fn requests(self: Rc<Self>) {
        // Kept open, so that idle channels have to let go of old maps too.
        let mut channels = BTreeMap::new();
        while !self.finished.get() {
            sleep(Duration::from_micros(self.random(0..1500))).await;
            let Some((id, volume)) = self.pick() else { continue };
            let Ok(disk) = volume.disk() else { continue };
            let channel: &DiskChannel = channels.entry(id).or_insert(disk.channel().unwrap());
            let (info, per_cluster) = (disk.info(), CLUSTER / u64::from(channel.block_size()));
            let within =
                |hot: &Range<u64>| hot.start * per_cluster..info.blocks.min(hot.end * per_cluster);
            let zones: Vec<_> = HOT.iter().map(within).filter(|zone| !zone.is_empty()).collect();
            let zone = zones[self.random(0..zones.len() as u64) as usize].clone();
            let first = self.random(zone.clone());
            let some = first..zone.end.min(first + self.random(1..2 * per_cluster));
            let whole = first - first % per_cluster..some.end.next_multiple_of(per_cluster);
            match if info.read_only { 0 } else { self.random(0..12) } {
                0..3 => self.read(id, channel, some).await,
                3..7 => self.write(id, channel, Op::Write, some).await,
                7 => self.write(id, channel, Op::WriteZeroes, some).await,
                8 => self.write(id, channel, Op::WriteZeroes, whole).await,
                9 => self.write(id, channel, Op::Unmap, some).await,
                10 => self.write(id, channel, Op::Unmap, whole).await,
                _ => {
                    let started = self.model.borrow_mut().tick();
                    if self.succeeded(id, channel.flush().await) {
                        self.with(id, |volume| volume.flushed = volume.flushed.max(started));
                    }
                }
            }
        }
    }

    /// Now and then a request outlasts several commits.
    fn submit(&self, channel: &DiskChannel, io: Io) -> Ticket {
        if self.random(0..5) == 0 {
            self.drive.set_latency(Duration::ZERO..=Duration::from_millis(8));
        }
        let ticket = channel.run(io);
        self.drive.set_latency(DriveOptions::new(512, 1).latency);
        ticket
    }

    fn request(channel: &DiskChannel, op: Op, blocks: Range<u64>, time: u64) -> Io {
        let (count, size) = (blocks.end - blocks.start, channel.block_size() as usize);
        let mut io = channel.io(op, blocks.start, count);
        if matches!(op, Op::Read | Op::Write) {
            let mut buf = reactor_runtime::pool().try_alloc(count as usize * size).unwrap();
            for (lba, block) in blocks.zip(buf.chunks_mut(size)) {
                block.copy_from_slice(&stamp(time, lba).to_le_bytes().repeat(size / 8));
            }
            io.push_buf(buf);
        }
        io
    }

    async fn read(&self, id: u64, channel: &DiskChannel, blocks: Range<u64>) {
        let started = self.model.borrow_mut().tick();
        let io = Self::request(channel, Op::Read, blocks, started);
        let (result, io) = self.submit(channel, io).await;
        if self.succeeded(id, result) {
            let (bytes, size) = (io.segments().next().unwrap(), channel.block_size() as usize);
            self.with(id, |volume| volume.check(io.lba(), bytes, size, Seen::Since(started)));
        }
    }

    async fn write(&self, id: u64, channel: &DiskChannel, op: Op, blocks: Range<u64>) {
        let started = self.model.borrow_mut().start_write(id, blocks.clone(), op != Op::Write);
        let mut io = Self::request(channel, op, blocks.clone(), started);
        io.set_fua(self.random(0..6) == 0);
        io.set_may_unmap(self.random(0..2) == 0);
        let (result, io) = self.submit(channel, io).await;
        let effect = match self.succeeded(id, result) && op != Op::Unmap {
            true if io.fua() => Effect::Durable,
            true => Effect::Stored,
            false => Effect::Unknown,
        };
        self.model.borrow_mut().end_write(id, blocks, started, effect);
    }

    pub(crate) async fn administer(&self, changes: usize) {
        for _ in 0..changes {
            let new = self.model.borrow_mut().tick();
            match self.pick().filter(|_| self.random(0..8) > 0) {
                Some((id, volume)) => self.change(id, &volume, new).await,
                None => {
                    let (name, size) = (format!("v{new}"), SIZES[self.random(0..4) as usize]);
                    self.model.borrow_mut().volumes.insert(new, model::Volume::new(&name, size));
                    match size <= 3 * CLUSTER && self.random(0..2) == 0 {
                        true => self.add(new, self.store.create_thick(&name, size).await),
                        false => self.add(new, self.store.create_thin(&name, size).await),
                    }
                }
            }
            sleep(Duration::from_micros(self.random(0..3000))).await;
        }
        self.finished.set(true);
    }

    fn add(&self, id: u64, made: Result<Volume, Error>) {
        if let Some(volume) = self.changed(made) {
            self.with(id, |volume| volume.certain = true);
            self.volumes.borrow_mut().insert(id, volume);
        }
    }

    async fn change(&self, id: u64, volume: &Volume, new: u64) {
        let (info, name) = (volume.info(), format!("v{new}"));
        let is_crowded = self.volumes.borrow().len() >= MOST_VOLUMES;
        match if is_crowded { 5 } else { self.random(0..12) } {
            0..5 => {
                let mut copy = self.with(id, |origin| origin.copy(&name)).unwrap();
                copy.follows = Some(id);
                self.model.borrow_mut().volumes.insert(new, copy);
                if info.snapshot {
                    return self.add(new, volume.create_clone(&name).await);
                }
                let made = volume.snapshot(&name).await;
                self.with(new, |snapshot| snapshot.follows = None);
                if let Ok(snapshot) = &made {
                    self.with(new, |snapshot| snapshot.certain = true);
                    self.fix(new, snapshot).await;
                }
                self.add(new, made);
            }
            5..7 => {
                self.with(id, |volume| volume.certain = false);
                if self.changed(volume.delete().await).is_some() {
                    self.volumes.borrow_mut().remove(&id);
                    self.model.borrow_mut().volumes.remove(&id);
                }
            }
            7 => {
                self.with(id, |volume| volume.names.push(name.clone()));
                if self.changed(volume.rename(&name).await).is_some() {
                    self.with(id, |volume| volume.names = vec![name]);
                }
            }
            8 if !info.snapshot => {
                let size = SIZES.into_iter().find(|&size| size > info.size).unwrap_or(info.size);
                self.with(id, |volume| volume.sizes.push(size));
                if self.changed(volume.resize(size).await).is_some() {
                    self.with(id, |volume| volume.sizes = vec![size]);
                }
            }
            9 | 10 if info.parent.is_some() => _ = self.changed(volume.decouple().await),
            _ => _ = self.changed(volume.inflate().await),
        }
    }

    /// Learns which of the writes that raced with it a snapshot has. It must never change again.
    async fn fix(&self, id: u64, snapshot: &Volume) {
        let channel = snapshot.disk().unwrap().channel().unwrap();
        let (size, blocks) =
            (channel.block_size() as usize, CLUSTER / u64::from(channel.block_size()));
        for first in hot_clusters(snapshot.info().size).map(|at| at * blocks) {
            let read = Self::request(&channel, Op::Read, first..first + blocks, 1);
            let (result, io) = channel.run(read).await;
            if self.succeeded(id, result) {
                let bytes = io.segments().next().unwrap();
                self.with(id, |snapshot| {
                    snapshot.check(first, bytes, size, Seen::AfterKill);
                    // A write that failed may have torn a block.
                    let blocks = (first..).zip(bytes.chunks(size));
                    for (lba, block) in blocks.filter(|(_, it)| it[8..] == it[..size - 8]) {
                        snapshot.fix(lba, number(block, 0, 8));
                    }
                });
            }
        }
    }
}
