//! Making a change durable, and then visible.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bdev_core::{Disk, IoError};

use super::{Owner, Slot, unwritten};
use crate::base::{Work, finish};
use crate::error::Error;
use crate::format::{FAN, Page, Pointer, SUPERBLOCKS, Superblock, checksum};
use crate::map::{Entry, Link};
use crate::space::Margin;
use crate::view::{Version, lock};

/// What is to be committed together. It holds copies, so nothing is changed until then.
#[derive(Default)]
pub(super) struct Change {
    /// The next version of each volume concerned, or `None` to delete it.
    pub(super) volumes: BTreeMap<usize, Option<Version>>,
    pub(super) superblock: Option<Superblock>,
    /// New clusters, each with the one to copy into it. The rest are zeroed.
    pub(super) clusters: Vec<(u64, Option<u64>)>,
    /// It makes a cluster writable that other volumes' requests may still be reading.
    pub(super) adopts: bool,
    pub(super) map_pages: u64,
}

impl Change {
    pub(super) fn of(slot: usize, version: Version) -> Self {
        Self { volumes: [(slot, Some(version))].into(), ..Self::default() }
    }

    /// The most pages that it writes.
    pub(super) fn pages(&self) -> u64 {
        self.map_pages + (self.volumes.values().flatten().count() + self.directories().len()) as u64
    }

    fn directories(&self) -> BTreeSet<usize> {
        self.volumes.keys().map(|slot| slot / FAN).collect()
    }

    pub(super) fn set(&mut self, slot: usize, committed: &Version, index: u64, entry: Entry) {
        let version =
            self.volumes.entry(slot).or_default().get_or_insert_with(|| committed.clone());
        self.map_pages += version.map.set(index, entry);
    }

    /// The volume in `slot` with the change so far.
    pub(super) fn version<'a>(&'a self, slot: usize, committed: &'a Version) -> &'a Version {
        self.volumes.get(&slot).and_then(Option::as_ref).unwrap_or(committed)
    }
}

/// A change that has its places on the disk.
struct Sealed {
    superblock: Superblock,
    records: BTreeMap<usize, Pointer>,
    pages: Vec<u64>,
    work: Vec<Work>,
}

impl Owner {
    /// Adds to `change` that cluster `index` of the volume in `slot` can be written in place.
    pub(super) fn claim(
        &mut self,
        change: &mut Change,
        slot: usize,
        index: u64,
    ) -> Result<(), Error> {
        let committed = &self.slots[&slot].version;
        let entry = change.version(slot, committed).map.get(index);
        if entry.is_private() {
            return Ok(());
        }
        let cluster = match entry.cluster() {
            Some(cluster) if self.space.is_sole_owner(&committed.map, index) => {
                // It takes no space for good, so it works in a full store.
                self.space.reserve_pages(change.pages(), Margin::Unmap)?;
                change.adopts = true;
                cluster
            }
            source => {
                self.space.reserve_pages(change.pages(), Margin::Growth)?;
                let cluster = self.space.take_cluster()?;
                change.clusters.push((cluster, source));
                cluster
            }
        };
        change.set(slot, committed, index, Entry::new(cluster, false));
        Ok(())
    }

    /// Commits a change to records alone.
    pub(super) async fn commit_with(
        &mut self,
        change: Change,
        margin: Margin,
    ) -> Result<Vec<Disk>, Error> {
        self.check_writable()?;
        self.make_room(change.pages()).await;
        let reserved = self.space.reserve_pages(change.pages(), margin);
        reserved.inspect_err(|_| self.space.close_idle())?;
        self.commit(change).await
    }

    /// Commits `change`, whose pages are reserved, and returns the disks of the volumes that it
    /// deletes. After a failure, nothing has changed.
    pub(super) async fn commit(&mut self, mut change: Change) -> Result<Vec<Disk>, Error> {
        let mut result = Ok(Vec::new());
        let clusters = change.clusters.clone();
        if !change.volumes.is_empty() || change.superblock.is_some() {
            let mut sealed = self.seal(&mut change);
            match self.write(&change, &mut sealed).await {
                Ok(()) => result = Ok(self.apply(change, sealed)),
                Err(error) => {
                    sealed.pages.into_iter().for_each(|address| self.space.free_page(address));
                    result = Err(error.into());
                }
            }
        }
        clusters.into_iter().for_each(|(cluster, _)| self.space.free_if_unused(cluster));
        self.space.close_idle();
        self.report();
        result
    }

    /// Gives each new page a place, and starts to write them.
    fn seal(&mut self, change: &mut Change) -> Sealed {
        let mut superblock = change.superblock.take().unwrap_or_else(|| self.superblock.clone());
        let (mut records, mut pages, mut work) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut place = |page: Page| {
            let address = self.space.take_page();
            pages.push(address);
            work.push(self.base.write_page(address, page));
            Pointer::new(address, checksum(&page))
        };
        for (&slot, version) in &mut change.volumes {
            let pointer = version.as_mut().map(|version| {
                version.map.seal(superblock.cluster_shift(), &mut place);
                let record = Arc::make_mut(&mut version.record);
                record.root = version.map.root.as_ref().map(Link::pointer).unwrap_or_default();
                record.height = version.map.height.into();
                place(zerocopy::transmute!(record.clone()))
            });
            records.insert(slot, pointer.unwrap_or_default());
        }
        for index in change.directories() {
            let (mut pointers, range) = ([Pointer::default(); FAN], index * FAN..(index + 1) * FAN);
            self.slots
                .range(range.clone())
                .for_each(|(at, slot)| pointers[at % FAN] = slot.pointer);
            records.range(range).for_each(|(at, pointer)| pointers[at % FAN] = *pointer);
            superblock.directory[index] = match pointers.iter().all(|pointer| pointer.is_null()) {
                true => Pointer::default(),
                false => place(zerocopy::transmute!(pointers)),
            };
        }
        superblock.generation = superblock.generation.get().wrapping_add(1).into();
        superblock.frontier = self.space.frontier().into();
        Sealed { superblock, records, pages, work }
    }

    async fn write(&mut self, change: &Change, sealed: &mut Sealed) -> Result<(), IoError> {
        let (shift, mut work) = (self.superblock.cluster_shift(), std::mem::take(&mut sealed.work));
        for &(cluster, source) in &change.clusters {
            match source {
                Some(from) => {
                    work.extend(self.base.copy(from << shift, cluster << shift, 1 << shift))
                }
                None => work.push(self.base.zero(cluster << shift, 1 << shift)),
            }
        }
        finish(work).await?;
        self.base.channel.flush().await?;
        if change.adopts {
            self.retired.drain().await;
        }
        let written = self.base.write_superblocks(SUPERBLOCKS, &sealed.superblock.encode()).await;
        written.inspect_err(|&error| self.freeze(error))
    }

    /// The disk may hold the old state or the new, so a write by either could be lost.
    fn freeze(&mut self, error: IoError) {
        let reason = unwritten(error);
        tracing::error!("store {:?} is read-only until it is reopened: {reason}", self.name());
        self.frozen = Some(reason);
        for slot in self.slots.keys().copied().collect::<Vec<_>>() {
            self.publish(slot);
        }
    }

    fn apply(&mut self, change: Change, sealed: Sealed) -> Vec<Disk> {
        // Everything new is counted before anything old is let go, so that what they share stays.
        for (slot, version) in &change.volumes {
            if let Some(version) = version {
                self.space.retain_page(sealed.records[slot].address.get());
                version.map.root.iter().for_each(|root| self.space.retain(&root.node));
            }
        }
        for index in change.directories() {
            let new = sealed.superblock.directory[index];
            if !new.is_null() {
                self.space.retain_page(new.address.get());
            }
            self.space.release_page(self.superblock.directory[index].address.get());
        }
        self.superblock = sealed.superblock;
        self.space.clusters = self.superblock.clusters.get();

        let (mut freed, mut disks) = (Vec::new(), Vec::new());
        for (slot, version) in change.volumes {
            let (pointer, old) = (sealed.records[&slot], self.slots.remove(&slot));
            if let Some(old) = &old {
                self.space.release_page(old.pointer.address.get());
                old.version.map.root.iter().for_each(|at| self.space.release(&at.node, &mut freed));
            }
            match (old, version) {
                (Some(Slot { window, .. }), Some(version)) => {
                    self.slots.insert(slot, Slot { pointer, version, window });
                    self.publish(slot);
                }
                (None, Some(version)) => self.install(slot, pointer, version, None),
                (old, None) => {
                    lock(&self.catalog).volumes.remove(&slot);
                    disks.extend(old.and_then(|old| old.window.withdraw(&mut self.retired)));
                }
            }
        }
        self.retired.push(freed);
        disks
    }
}
