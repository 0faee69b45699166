//! A volume, as its users see it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bdev_core::{Disk, IoError};
use futures_channel::oneshot;
use uuid::Uuid;

use crate::channel::VolumeBdev;
use crate::error::Error;
use crate::format::Record;
use crate::info::VolumeInfo;
use crate::map::Map;
use crate::owner::{Goal, Job, Owner, Remap, Request};
use crate::store::{Reply, Store, remove_all};
use crate::view::{Access, Version, Window, lock};

/// A volume, snapshot or clone in a [`Store`]. Clones of this handle refer to the same one.
///
/// Every method may be used while the volume serves requests.
#[derive(Clone)]
pub struct Volume {
    pub(crate) store: Store,
    pub(crate) window: Arc<Window>,
}

impl Volume {
    /// Its UUID, which never changes.
    pub fn uuid(&self) -> Uuid {
        self.window.version().record.preamble.uuid()
    }

    /// Its name, size, kind and use of space. The time that this takes grows with what it has
    /// written since its parent was made, and with the number of volumes.
    pub fn info(&self) -> VolumeInfo {
        let mut others = self.store.volumes().into_iter().map(|volume| volume.window.version());
        self.info_among(|uuid| others.find(|other| other.record.preamble.uuid == uuid))
    }

    /// As [`info`](Self::info), given a way to `find` the volume with some UUID.
    pub(crate) fn info_among(&self, find: impl FnOnce([u8; 16]) -> Option<Version>) -> VolumeInfo {
        let (Version { record, map }, access) = (self.window.version(), self.window.view().access);
        let parent = find(record.parent);
        let own = |parent: &Version| {
            map.differences(&parent.map).filter(|&at| map.get(at).cluster().is_some()).count()
                as u64
        };
        VolumeInfo {
            name: record.name().into(),
            uuid: record.preamble.uuid(),
            size: record.clusters.get() << self.store.0.cluster_shift,
            thick: record.has(Record::THICK),
            snapshot: record.has(Record::SNAPSHOT),
            read_only: access != Access::Writable,
            parent: parent.as_ref().map(|parent| parent.record.preamble.uuid()),
            mapped_clusters: map.mapped(),
            own_clusters: parent.as_ref().map_or(map.mapped(), own),
            offline: self.window.fault.clone(),
        }
    }

    /// Its disk, whose name is its UUID. Each call gives the same one, unless that was removed.
    ///
    /// A write that needs a cluster fails as [`IoError::NoSpace`] while the store is full. Unmapping
    /// gives back the whole clusters of a thin volume, and may leave other blocks as they are.
    pub fn disk(&self) -> Result<Disk, Error> {
        let mut outlet = lock(&self.window.outlet.disk);
        let uuid = self.online()?.record.preamble.uuid();
        match outlet.as_ref().filter(|disk| !disk.is_removed()) {
            Some(disk) => Ok(disk.clone()),
            None => Ok(outlet.insert(Disk::new(uuid, VolumeBdev(self.clone()))?).clone()),
        }
    }

    /// The blocks that have space, in ascending ranges. All others read as zeroes.
    pub fn mapped_blocks(&self) -> Result<Vec<Range<u64>>, Error> {
        self.blocks_differing_from(&Map::default())
    }

    /// The blocks that may differ from those of `other`, a volume of the same store, in ascending
    /// ranges. Between two snapshots, they are what an incremental backup must copy.
    pub fn changed_blocks(&self, other: &Self) -> Result<Vec<Range<u64>>, Error> {
        if !Arc::ptr_eq(&self.store.0, &other.store.0) {
            return Err(Error::Invalid("the volumes are in different stores".into()));
        }
        self.blocks_differing_from(&other.online()?.map)
    }

    /// Makes a read-only volume called `name` that holds what this one does now: every write that
    /// has completed, and none that starts after this is done. Writes pause for one commit, whatever
    /// the volume's size. This volume is thin from then on.
    pub async fn snapshot(&self, name: &str) -> Result<Self, Error> {
        let (_turn, name) = (self.window.turn.lock().await, name.to_owned());
        let made = self.call(async move |owner, window| owner.snapshot(window, &name).await);
        Ok(self.store.handle(made.await?))
    }

    /// Makes a writable thin volume called `name` that starts as a copy of this one, which must be
    /// read-only.
    pub async fn create_clone(&self, name: &str) -> Result<Self, Error> {
        let (_turn, name) = (self.window.turn.lock().await, name.to_owned());
        let made = self.call(async move |owner, window| owner.clone_volume(window, &name).await);
        Ok(self.store.handle(made.await?))
    }

    /// Renames it.
    pub async fn rename(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.call(async move |owner, window| owner.rename(window, &name).await).await
    }

    /// Makes it read-only for good.
    pub async fn set_read_only(&self) -> Result<(), Error> {
        let _turn = self.window.turn.lock().await;
        self.call(async |owner, window| owner.set_read_only(window).await).await
    }

    /// Grows it to `size` bytes, rounded up to whole clusters. It never shrinks one.
    pub async fn resize(&self, size: u64) -> Result<(), Error> {
        let (clusters, _turn) = (self.store.clusters(size)?, self.window.turn.lock().await);
        let old =
            self.call(async move |owner, window| owner.check_growth(window, clusters)).await?;
        if self.window.version().record.has(Record::THICK)
            && let Err(error) = self.fill(Goal::Range(old..clusters)).await
        {
            while let Ok(true) = self.call(async |owner, window| owner.trim(window).await).await {}
            return Err(error);
        }
        self.call(async move |owner, window| owner.resize(window, clusters).await).await
    }

    /// Makes it thick and without a parent, by copying what it shares and zeroing what it lacks.
    pub async fn inflate(&self) -> Result<(), Error> {
        struct Inflating<'a>(&'a AtomicBool);
        impl Drop for Inflating<'_> {
            fn drop(&mut self) {
                self.0.store(false, Ordering::Relaxed);
            }
        }
        let _turn = self.window.turn.lock().await;
        // The jobs that follow carry this to the owner.
        self.window.inflating.store(true, Ordering::Relaxed);
        let _inflating = Inflating(&self.window.inflating);
        self.fill(Goal::Range(0..self.window.version().record.clusters.get())).await?;
        self.call(async |owner, window| owner.mark_thick(window).await).await
    }

    /// Copies the clusters that it has from its parent alone, and makes its grandparent its parent.
    /// Nothing needs this: a parent can be deleted at any time.
    pub async fn decouple(&self) -> Result<(), Error> {
        let _turn = self.window.turn.lock().await;
        self.fill(Goal::Inherited).await?;
        self.call(async |owner, window| owner.skip_parent(window).await).await
    }

    /// Deletes it, removes its disk, and frees the space that no other volume shares. Its snapshots
    /// and clones keep their contents.
    pub async fn delete(&self) -> Result<(), Error> {
        let deleted =
            self.call(async |owner, window| owner.delete(std::slice::from_ref(window)).await);
        remove_all(deleted.await?).await;
        Ok(())
    }

    async fn fill(&self, goal: Goal) -> Result<(), Error> {
        let checked = goal.clone();
        self.call(async move |owner, window| owner.check_goal(window, &checked)).await?;
        let mut next = Some(0);
        while let Some(from) = next {
            let goal = goal.clone();
            next =
                self.call(async move |owner, window| owner.fill(window, &goal, from).await).await?;
        }
        Ok(())
    }

    fn online(&self) -> Result<Version, Error> {
        let view = self.window.view();
        let volume = view.version.record.name().into();
        match (view.access, self.window.fault.clone()) {
            (Access::Gone, _) if self.store.info().closed => Err(Error::Closed),
            (Access::Gone, _) => Err(Error::Deleted { volume }),
            (_, Some(reason)) => Err(Error::Offline { volume, reason }),
            _ => Ok(view.version.clone()),
        }
    }

    fn blocks_differing_from(&self, other: &Map) -> Result<Vec<Range<u64>>, Error> {
        let (Version { record, map }, shift) = (self.online()?, self.store.0.blocks_shift);
        let mut ranges = Vec::<Range<u64>>::new();
        for index in map.differences(other).take_while(|&index| index < record.clusters.get()) {
            match ranges.last_mut() {
                Some(last) if last.end == index << shift => last.end += 1 << shift,
                _ => ranges.push(index << shift..(index + 1) << shift),
            }
        }
        Ok(ranges)
    }

    fn call<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(&mut Owner, &Arc<Window>) -> Result<T, Error> + Send + 'static,
    ) -> Reply<T> {
        let window = self.window.clone();
        self.store.call(async move |owner| job(owner, &window).await)
    }

    /// Asks the owner for a change to its map, which is published when the future is done.
    pub(crate) fn remap(&self, remap: Remap) -> impl Future<Output = Result<(), IoError>> + use<> {
        let (reply, answer) = oneshot::channel();
        let request = Request { window: self.window.clone(), remap, reply };
        _ = self.store.0.jobs.unbounded_send(Job::Remap(request));
        async { answer.await.unwrap_or(Err(IoError::Removed)) }
    }
}

impl fmt::Debug for Volume {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Volume").field(&self.window.version().record.name()).finish()
    }
}
