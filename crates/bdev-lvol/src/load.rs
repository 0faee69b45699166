//! Reading a store's metadata, none of which is trusted.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use reactor_runtime::{Task, spawn};
use uuid::Uuid;

use crate::base::{Base, Fault};
use crate::error::Error;
use crate::format::{
    FAN, FIRST_SLOT, MAX_HEIGHT, MIN_HEAD, Page, Pointer, Record, SLOT, STORE_MAGIC, SUPERBLOCKS,
    Superblock, VOLUME_MAGIC, max_clusters,
};
use crate::map::{Body, Entry, Link, Map, Node};
use crate::space::Space;
use crate::view::Version;

type Reading = Task<Result<Box<Page>, Fault>>;

pub(crate) struct Found {
    pub(crate) slot: usize,
    pub(crate) pointer: Pointer,
    pub(crate) version: Version,
    /// Why it is offline.
    pub(crate) fault: Option<String>,
}

pub(crate) struct Loaded {
    pub(crate) superblock: Superblock,
    /// The copies of the superblock that a crash or damage has left different.
    pub(crate) stale: Vec<u64>,
    pub(crate) space: Space,
    pub(crate) volumes: Vec<Found>,
}

/// It only reads.
pub(crate) async fn load(base: &Base) -> Result<Loaded, Error> {
    let (superblock, stale) = read_superblock(base).await?;
    let mut loader = Loader {
        base,
        superblock: &superblock,
        nodes: HashMap::new(),
        overreaches: Cell::new(false),
    };
    let (mut space, mut volumes, mut pages) = (Space::new(&superblock), Vec::new(), Vec::new());
    for (index, &page) in superblock.directory.iter().enumerate().filter(|(_, at)| !at.is_null()) {
        let pointers: [Pointer; FAN] = match loader.read(page).await {
            Ok(page) => zerocopy::transmute!(*page),
            Err(Fault::Damage(why)) => {
                return Err(unusable(base, format!("in its directory, {why}")));
            }
            Err(Fault::Disk(error)) => return Err(error.into()),
        };
        pages.push(page);
        let used = (index * FAN..).zip(pointers).filter(|(_, pointer)| !pointer.is_null());
        let records: Vec<_> = used.map(|(slot, at)| (slot, at, loader.read(at))).collect();
        for (slot, pointer, reading) in records {
            let found = loader.volume(slot, pointer, reading).await?;
            pages.push(pointer);
            found.version.map.root.iter().for_each(|root| space.retain(&root.node));
            volumes.push(found);
        }
    }
    // After the maps, so that a stray pointer to a map page cannot hide what is beneath it.
    for page in pages.into_iter().filter(|&page| loader.is_slot(page)) {
        space.retain_page(page.address.get());
    }
    cross_check(&superblock, &space, &mut volumes);
    let is_opaque = |found: &Found| {
        found.fault.is_some() || found.version.record.preamble.unwritable().is_some()
    };
    space.is_walled = loader.overreaches.get();
    space.settle(if volumes.iter().any(is_opaque) { superblock.frontier.get() } else { 0 });
    Ok(Loaded { superblock, stale, space, volumes })
}

fn unusable(base: &Base, reason: String) -> Error {
    Error::Unusable { disk: base.channel.disk().name().into(), reason }
}

async fn read_superblock(base: &Base) -> Result<(Superblock, Vec<u64>), Error> {
    let disk = base.channel.disk();
    let (info, absent) = (disk.info(), Error::NotAStore { disk: disk.name().into() });
    if info.size() < MIN_HEAD || info.block_size as usize > size_of::<Page>() {
        return Err(absent);
    }
    let mut pages = Vec::new();
    for address in SUPERBLOCKS {
        match base.read(address).await {
            Err(Fault::Disk(error)) => return Err(error.into()),
            Err(Fault::Damage(why)) => pages.push(Err(why)),
            Ok(page) => pages.push(Ok(page)),
        }
    }
    let [first, second] = [0, 1].map(|copy| Superblock::decode(pages[copy].as_ref().ok()?));
    let is_foreign = pages[0].as_ref().is_ok_and(|page| !page.starts_with(&STORE_MAGIC));
    let superblock = match (first, second) {
        (Some(first), Some(second))
            if first.preamble.uuid == second.preamble.uuid
                && first.generation < second.generation =>
        {
            second
        }
        (Some(first), _) => first,
        (None, None) if is_foreign => return Err(absent),
        (None, Some(_)) if is_foreign => {
            let reason = "something else has overwritten its first superblock; \
                the second is intact at byte 32768";
            return Err(unusable(base, reason.into()));
        }
        (None, Some(second)) => second,
        (None, None) => {
            let why = |copy: usize| pages[copy].as_ref().err().map_or("is damaged", String::as_str);
            let reason = format!("its first superblock {}, and the second {}", why(0), why(1));
            return Err(unusable(base, reason));
        }
    };
    let checked = superblock.check(info.block_size, info.size());
    if let Some(reason) = superblock.preamble.unreadable().or(checked.err()) {
        return Err(unusable(base, reason));
    }
    let current = superblock.encode();
    let copies = SUPERBLOCKS.into_iter().zip(pages);
    let stale = copies.filter(|(_, page)| !page.as_ref().is_ok_and(|page| **page == current));
    Ok((superblock, stale.map(|(address, _)| address).collect()))
}

/// A record for a volume whose own is lost, under which it can be listed and deleted.
fn stand_in(superblock: &Superblock, slot: usize) -> Arc<Record> {
    let name = format!("damaged-{slot}");
    let mut record = Record::new(&name, 0).expect("the name is valid");
    record.preamble.uuid = Uuid::new_v5(&superblock.preamble.uuid(), name.as_bytes()).into_bytes();
    Arc::new(record)
}

/// Takes volumes offline that contradict others, as only a fault in their writer could make them.
fn cross_check(superblock: &Superblock, space: &Space, volumes: &mut [Found]) {
    let (clashes, mut uuids) = (space.clashes(), HashSet::new());
    for Found { slot, version, fault, .. } in volumes {
        let map = &version.map;
        let clashes_at = |index| map.get(index).cluster().is_some_and(|at| clashes.contains(&at));
        if !uuids.insert(version.record.preamble.uuid) {
            *fault =
                Some(format!("it has the UUID of another volume, {:?}", version.record.name()));
            version.record = stand_in(superblock, *slot);
        } else if map.root.as_ref().is_some_and(|at| !at.shared && !space.is_exclusive(&at.node))
            || !clashes.is_empty() && map.mapped_from(0).any(clashes_at)
        {
            *fault = Some("some of its space has a second owner".into());
        }
    }
}

struct Loader<'a> {
    base: &'a Base,
    superblock: &'a Superblock,
    /// The map pages so far and their levels, by address, so that a shared one is read once.
    nodes: HashMap<u64, Result<(Arc<Node>, u32), Fault>>,
    /// Whether a volume is offline for something that a higher frontier would make look right. It
    /// would then contest the space of sound volumes.
    overreaches: Cell<bool>,
}

impl Loader<'_> {
    fn is_slot(&self, pointer: Pointer) -> bool {
        let end = self.superblock.frontier.get() << self.superblock.cluster_shift();
        let address = pointer.address.get();
        address.is_multiple_of(SLOT) && (FIRST_SLOT..end).contains(&address)
    }

    /// Notes a pointer to a multiple of `unit` beyond the frontier, however far: stores grow.
    fn note_reach(&self, address: u64, unit: u64) {
        let cluster = address >> self.superblock.cluster_shift();
        if address.is_multiple_of(unit) && cluster >= self.superblock.frontier.get() {
            self.overreaches.set(true);
        }
    }

    fn read(&self, pointer: Pointer) -> Reading {
        self.note_reach(pointer.address.get(), SLOT);
        let (base, is_slot) = (self.base.clone(), self.is_slot(pointer));
        spawn(async move {
            match is_slot {
                true => base.read_page(pointer).await,
                false => Err(Fault::Damage(format!("no page can be at byte {}", pointer.address))),
            }
        })
    }

    async fn volume(
        &mut self,
        slot: usize,
        pointer: Pointer,
        reading: Reading,
    ) -> Result<Found, Error> {
        let mut version = Version { record: stand_in(self.superblock, slot), map: Map::default() };
        let fault = match self.read_version(reading, &mut version).await {
            Ok(()) => None,
            Err(Fault::Damage(reason)) => Some(reason),
            Err(Fault::Disk(error)) => return Err(error.into()),
        };
        Ok(Found { slot, pointer, version, fault })
    }

    /// Fills in as much of `version` as can be had.
    async fn read_version(&mut self, reading: Reading, version: &mut Version) -> Result<(), Fault> {
        let record: Record = zerocopy::transmute!(*reading.await?);
        let Record { preamble, root, .. } = &record;
        if preamble.magic != VOLUME_MAGIC || record.name().is_empty() || preamble.uuid().is_nil() {
            return Err(Fault::Damage("its record has no valid magic, name and UUID".into()));
        }
        version.record = Arc::new(record.clone());
        let (clusters, height) = (record.clusters.get(), record.height.get());
        if let Some(reason) = preamble.unreadable() {
            return Err(Fault::Damage(reason));
        } else if !(1..=max_clusters(self.superblock.cluster_shift())).contains(&clusters)
            || height > MAX_HEIGHT
            || root.is_null() != (height == 0)
        {
            let reason = format!("its size, {clusters}, or its height, {height}, is out of range");
            return Err(Fault::Damage(reason));
        }
        if height > 0 {
            let map = Map { root: Some(self.link(*root, height, None).await?), height };
            // Four pages that point to each other can map billions, which no walk would get through.
            let taken = self.superblock.frontier.get() - self.superblock.head.get();
            if map.mapped() > taken {
                self.overreaches.set(true);
                return Err(Fault::Damage("its map has more clusters than the store".into()));
            }
            version.map = map;
        }
        Ok(())
    }

    async fn link(
        &mut self,
        to: Pointer,
        level: u32,
        early: Option<Reading>,
    ) -> Result<Link, Fault> {
        let address = to.address.get();
        if !self.nodes.contains_key(&address) {
            let reading = early.unwrap_or_else(|| self.read(to));
            let body = Box::pin(self.body(reading, level)).await;
            let node = body.map(|body| (Arc::new(Node::new(to.shared(false), body)), level));
            self.nodes.insert(address, node);
        }
        match self.nodes[&address].clone()? {
            (node, at) if at == level && node.stored == to.shared(false) && node.mapped > 0 => {
                Ok(Link { node, shared: to.is_shared() })
            }
            _ => Err(Fault::Damage(format!("the page at byte {address} does not fit its map"))),
        }
    }

    async fn body(&mut self, reading: Reading, level: u32) -> Result<Body, Fault> {
        let pointers: [Pointer; FAN] = zerocopy::transmute!(*reading.await?);
        let used = pointers.into_iter().enumerate().filter(|(_, pointer)| !pointer.is_null());
        let mut body = Body::empty(level);
        match &mut body {
            Body::Leaf(entries) => {
                let shift = self.superblock.cluster_shift();
                let data = self.superblock.head.get()..self.superblock.frontier.get();
                for (index, pointer) in used {
                    let address = pointer.address.get();
                    self.note_reach(address, 1 << shift);
                    if !address.is_multiple_of(1 << shift) || !data.contains(&(address >> shift)) {
                        return Err(Fault::Damage(format!("no cluster can be at byte {address}")));
                    }
                    entries[index] = Entry::new(address >> shift, pointer.is_shared());
                }
            }
            Body::Branch(links) => {
                let is_new = |to: Pointer| !self.nodes.contains_key(&to.address.get());
                let start = |(index, to)| (index, to, is_new(to).then(|| self.read(to)));
                for (index, to, reading) in used.map(start).collect::<Vec<_>>() {
                    links[index] = Some(self.link(to, level - 1, reading).await?);
                }
            }
        }
        Ok(body)
    }
}
