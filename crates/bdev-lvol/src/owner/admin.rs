//! The changes that an administrator asks for. Each is one commit.

use std::sync::Arc;

use bdev_core::Disk;

use super::commit::Change;
use super::{Owner, Slot};
use crate::error::Error;
use crate::format::{DIRECTORY_PAGES, FAN, PAGE, Record, SUPERBLOCKS};
use crate::map::Map;
use crate::space::Margin;
use crate::view::{Version, Window};

impl Owner {
    fn check_unused(&self, name: &str) -> Result<(), Error> {
        match self.slots.values().any(|slot| slot.version.record.name() == name) {
            true => Err(Error::Exists { volume: name.into() }),
            false => Ok(()),
        }
    }

    /// A slot for a new volume called `name`.
    pub(crate) fn vacancy(&self, name: &str) -> Result<usize, Error> {
        const MOST: usize = DIRECTORY_PAGES * FAN;
        self.check_writable()?;
        self.check_unused(name)?;
        let gap = self.slots.keys().zip(0..).position(|(&slot, expected)| slot != expected);
        Some(gap.unwrap_or(self.slots.len()))
            .filter(|&slot| slot < MOST)
            .ok_or_else(|| Error::Invalid(format!("a store holds at most {MOST} volumes")))
    }

    async fn add(&mut self, slot: usize, change: Change) -> Result<Arc<Window>, Error> {
        self.commit_with(change, Margin::Growth).await?;
        Ok(self.slots[&slot].window.clone())
    }

    pub(crate) async fn create(&mut self, record: Record) -> Result<Arc<Window>, Error> {
        let slot = self.vacancy(record.name())?;
        let version = Version { record: Arc::new(record), map: Map::default() };
        self.add(slot, Change::of(slot, version)).await
    }

    pub(crate) async fn snapshot(
        &mut self,
        window: &Arc<Window>,
        name: &str,
    ) -> Result<Arc<Window>, Error> {
        let mut origin = self.writable(window)?;
        let (slot, mut record) =
            (self.vacancy(name)?, Record::new(name, origin.record.clusters.get())?);
        record.set(Record::SNAPSHOT | Record::READ_ONLY, true);
        record.set(Record::THICK, origin.record.has(Record::THICK));
        record.parent = origin.record.parent;

        // From here on new writes wait for this job, and those in flight end before the commit's
        // flush.
        let unshared = origin.clone();
        origin.map.share();
        self.republish(window.slot, origin.clone());
        self.retired.drain().await;

        origin.edit().parent = record.preamble.uuid;
        origin.edit().set(Record::THICK, false);
        let mut change =
            Change::of(slot, Version { record: Arc::new(record), map: origin.map.clone() });
        change.volumes.insert(window.slot, Some(origin));
        self.add(slot, change).await.inspect_err(|_| self.republish(window.slot, unshared))
    }

    /// Publishes a version that has the same pages as the committed one.
    fn republish(&mut self, slot: usize, version: Version) {
        self.slots.entry(slot).and_modify(|slot| slot.version = version);
        self.publish(slot);
    }

    pub(crate) async fn clone_volume(
        &mut self,
        window: &Arc<Window>,
        name: &str,
    ) -> Result<Arc<Window>, Error> {
        let mut origin = self.editable(window)?;
        if !origin.record.has(Record::READ_ONLY) {
            let volume = origin.record.name();
            let reason = format!("volume {volume:?} is writable; clone a snapshot of it instead");
            return Err(Error::Invalid(reason));
        }
        let (slot, mut record) =
            (self.vacancy(name)?, Record::new(name, origin.record.clusters.get())?);
        record.parent = origin.record.preamble.uuid;
        origin.map.share();
        let mut change =
            Change::of(slot, Version { record: Arc::new(record), map: origin.map.clone() });
        change.volumes.insert(window.slot, Some(origin));
        self.add(slot, change).await
    }

    async fn edit(
        &mut self,
        window: &Arc<Window>,
        edit: impl FnOnce(&mut Record),
    ) -> Result<(), Error> {
        let mut version = self.editable(window)?;
        edit(version.edit());
        self.commit_with(Change::of(window.slot, version), Margin::Deletion).await.map(drop)
    }

    pub(crate) async fn rename(&mut self, window: &Arc<Window>, name: &str) -> Result<(), Error> {
        let mut preamble = self.editable(window)?.record.preamble.clone();
        if preamble.name() != name {
            self.check_unused(name)?;
        }
        preamble.set_name(name)?;
        self.edit(window, |record| record.preamble = preamble).await
    }

    pub(crate) async fn set_read_only(&mut self, window: &Arc<Window>) -> Result<(), Error> {
        self.edit(window, |record| record.set(Record::READ_ONLY, true)).await?;
        // The writes that were in flight are part of what it holds from now on.
        self.retired.drain().await;
        Ok(self.base.channel.flush().await?)
    }

    /// The volume's present size, if it may grow to `clusters`.
    pub(crate) fn check_growth(&self, window: &Arc<Window>, clusters: u64) -> Result<u64, Error> {
        let record = self.writable(window)?.record;
        let (volume, shift) = (record.name(), self.superblock.cluster_shift());
        match record.clusters.get() {
            old if old <= clusters => Ok(old),
            old => Err(Error::Invalid(format!(
                "shrinking volume {volume:?} from {} bytes to {} would lose data",
                old << shift,
                clusters << shift
            ))),
        }
    }

    pub(crate) async fn resize(
        &mut self,
        window: &Arc<Window>,
        clusters: u64,
    ) -> Result<(), Error> {
        self.check_growth(window, clusters)?;
        self.edit(window, |record| record.clusters.set(clusters)).await?;
        let size = clusters << self.superblock.cluster_shift();
        window.announce_size(size / u64::from(self.superblock.block_size.get()));
        Ok(())
    }

    /// Records that the volume has every cluster to itself.
    pub(crate) async fn mark_thick(&mut self, window: &Arc<Window>) -> Result<(), Error> {
        self.edit(window, |record| {
            record.set(Record::THICK, true);
            record.parent = [0; 16];
        })
        .await
    }

    /// Records that the volume shares nothing with its parent that the grandparent lacks.
    pub(crate) async fn skip_parent(&mut self, window: &Arc<Window>) -> Result<(), Error> {
        let version = self.editable(window)?;
        let Some(grandparent) = self.parent(&version).map(|parent| parent.record.parent) else {
            return Err(Error::Invalid(format!(
                "volume {:?} has no parent",
                version.record.name()
            )));
        };
        self.edit(window, |record| record.parent = grandparent).await
    }

    /// Deletes volumes, and returns their disks.
    pub(crate) async fn delete(&mut self, windows: &[Arc<Window>]) -> Result<Vec<Disk>, Error> {
        self.check_writable()?;
        let mut change = Change::default();
        for window in windows {
            self.slot(window)?;
            change.volumes.insert(window.slot, None);
        }
        self.make_room(1).await;
        let stays_guarded =
            |(at, slot): (_, &Slot)| slot.is_opaque() && !change.volumes.contains_key(at);
        let lifts_guard = self.space.is_guarded() && !self.slots.iter().any(stays_guarded);
        if lifts_guard {
            // Freed clusters that are withheld have not waited for their requests.
            self.retired.drain().await;
            self.space.trespass(change.pages());
        }

        // Children pass to the grandparent. That is only for display, so it yields to a full store.
        let mut heirs = Change { volumes: change.volumes.clone(), ..Change::default() };
        for window in windows.iter().filter(|window| window.fault.is_none()) {
            let gone = &self.slots[&window.slot].version.record;
            for (&at, slot) in self.slots.iter().filter(|(_, slot)| !slot.is_opaque()) {
                if slot.version.record.parent == gone.preamble.uuid {
                    let mut version = slot.version.clone();
                    version.edit().parent = gone.parent;
                    heirs.volumes.entry(at).or_insert(Some(version));
                }
            }
        }
        if self.space.reserve_pages(heirs.pages(), Margin::Deletion).is_ok() {
            change = heirs;
        }
        let disks = self.commit_with(change, Margin::Deletion).await?;
        if lifts_guard {
            self.retired.drain().await;
            self.space.lift_guard();
            self.report();
        }
        Ok(disks)
    }

    pub(crate) async fn rename_store(&mut self, name: &str) -> Result<(), Error> {
        let mut superblock = self.superblock.clone();
        superblock.preamble.set_name(name)?;
        let change = Change { superblock: Some(superblock), ..Change::default() };
        self.commit_with(change, Margin::Deletion).await.map(drop)
    }

    pub(crate) async fn grow_store(&mut self) -> Result<(), Error> {
        let mut superblock = self.superblock.clone();
        let clusters = self.base.channel.disk().info().size() >> superblock.cluster_shift();
        superblock.clusters = clusters.max(superblock.clusters.get()).into();
        let change = Change { superblock: Some(superblock), ..Change::default() };
        self.commit_with(change, Margin::Deletion).await.map(drop)
    }

    /// Closes the store and erases its superblocks. Returns the volumes' disks.
    pub(crate) async fn destroy(&mut self) -> (Result<(), Error>, Vec<Disk>) {
        if let Err(error) = self.check_writable() {
            return (Err(error), Vec::new());
        }
        let disks = self.withdraw_all();
        self.retired.drain().await;
        // The second goes first, so that no crash leaves what looks like a damaged store.
        let result = self.base.write_superblocks(SUPERBLOCKS.into_iter().rev(), &[0; PAGE]).await;
        self.claim = None;
        (result.map_err(Error::Io), disks)
    }
}
