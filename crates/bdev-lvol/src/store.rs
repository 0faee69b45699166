//! A store, as its users see it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use bdev_core::Disk;
use bdev_core::internal::probe;
use futures_channel::{mpsc, oneshot};

use crate::base::Base;
use crate::error::Error;
use crate::format::{Record, SUPERBLOCKS, Superblock, max_clusters};
use crate::info::{StoreInfo, VolumeInfo};
use crate::load::{Loaded, load};
use crate::owner::{Job, Owner};
use crate::space::Space;
use crate::view::{Window, lock};
use crate::volume::Volume;

/// How to make a store.
#[derive(Clone, Debug)]
#[must_use]
pub struct StoreOptions {
    cluster_size: u32,
    force: bool,
}

impl StoreOptions {
    /// Clusters of 4 MiB.
    pub fn new() -> Self {
        Self { cluster_size: 4 << 20, force: false }
    }

    /// The unit of space, a power of two from 16 KiB to 1 GiB. The first write to a cluster zeroes
    /// or copies all of it, and each cluster in use takes about 17 bytes of memory.
    pub fn cluster_size(self, cluster_size: u32) -> Self {
        Self { cluster_size, ..self }
    }

    /// Overwrites whatever the disk holds.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// What queries read, so that they never wait for a change.
pub(crate) struct Catalog {
    pub(crate) info: StoreInfo,
    pub(crate) volumes: BTreeMap<usize, Arc<Window>>,
}

pub(crate) struct Shared {
    pub(crate) base: Disk,
    /// A cluster has two to these powers of bytes and of blocks.
    pub(crate) cluster_shift: u32,
    pub(crate) blocks_shift: u32,
    pub(crate) jobs: mpsc::UnboundedSender<Job>,
    pub(crate) catalog: Arc<Mutex<Catalog>>,
}

/// The owner's answer to a job that is already under way.
pub(crate) struct Reply<T>(oneshot::Receiver<Result<T, Error>>);

impl<T> Future for Reply<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map(|reply| reply.unwrap_or(Err(Error::Closed)))
    }
}

/// A pool of volumes on one disk, which it claims. Clones refer to the same one.
///
/// The reactor that creates or opens it does all its metadata work, and must keep running until it
/// is [closed](Self::close). The other methods work from any thread and any executor. A change is
/// durable when its future is done, and may still happen if that is dropped.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Shared>);

impl Store {
    /// Makes an empty store on `disk`. Call it on a reactor.
    ///
    /// A disk with a file system, a partition table or a volume manager's metadata is refused,
    /// unless that is [forced](StoreOptions::force).
    pub async fn create(disk: &Disk, name: &str, options: &StoreOptions) -> Result<Self, Error> {
        let info = disk.info();
        let superblock = Superblock::new(name, info.block_size, options.cluster_size, info.size())?;
        if info.read_only {
            return Err(Error::ReadOnly(format!("disk {:?} is read-only", disk.name())));
        }
        let (claim, base) = (disk.claim("a volume store")?, Base::open(disk)?);
        if !options.force
            && let Some(found) = probe(&disk.channel()?).await?
        {
            return Err(Error::Occupied { disk: disk.name().into(), what: found.to_string() });
        }
        base.write_superblocks(SUPERBLOCKS, &superblock.encode()).await?;
        let mut space = Space::new(&superblock);
        space.settle(0);
        let loaded = Loaded { superblock, stale: Vec::new(), space, volumes: Vec::new() };
        Ok(Owner::start(base, claim, loaded).await)
    }

    /// Opens the store on `disk`, whether or not it was closed. Call it on a reactor.
    ///
    /// A volume whose metadata is damaged, or is from a newer release, is
    /// [offline](crate::VolumeInfo::offline), and the others work. If the disk takes no
    /// writes, the store is [read-only](StoreInfo::read_only).
    pub async fn open(disk: &Disk) -> Result<Self, Error> {
        let (claim, base) = (disk.claim("a volume store")?, Base::open(disk)?);
        let loaded = load(&base).await?;
        Ok(Owner::start(base, claim, loaded).await)
    }

    /// The disk that it is on.
    pub fn disk(&self) -> &Disk {
        &self.0.base
    }

    /// Its name, geometry and free space.
    pub fn info(&self) -> StoreInfo {
        lock(&self.0.catalog).info.clone()
    }

    /// Its volumes, snapshots and offline ones included, in an order that a restart keeps.
    pub fn volumes(&self) -> Vec<Volume> {
        lock(&self.0.catalog).volumes.values().map(|window| self.handle(window.clone())).collect()
    }

    /// The [`info`](Volume::info) of each of its [volumes](Self::volumes), which with many is much
    /// quicker than asking each.
    pub fn volume_infos(&self) -> Vec<VolumeInfo> {
        let volumes = self.volumes();
        let versions = volumes.iter().map(|volume| volume.window.version());
        let by_uuid: HashMap<_, _> = versions.map(|own| (own.record.preamble.uuid, own)).collect();
        volumes.iter().map(|volume| volume.info_among(|uuid| by_uuid.get(&uuid).cloned())).collect()
    }

    /// The volume called `name`.
    pub fn volume(&self, name: &str) -> Option<Volume> {
        self.volumes().into_iter().find(|volume| volume.window.version().record.name() == name)
    }

    /// Makes a volume of `size` bytes, rounded up to whole clusters, that takes space as it is
    /// written. It may be larger than the store.
    pub async fn create_thin(&self, name: &str, size: u64) -> Result<Volume, Error> {
        let record = Record::new(name, self.clusters(size)?)?;
        Ok(self.handle(self.call(async move |owner| owner.create(record).await).await?))
    }

    /// Makes a volume of `size` bytes, rounded up to whole clusters, and takes and zeroes all its
    /// space. If that is cut short by a crash or by dropping the future, a thin volume is left.
    pub async fn create_thick(&self, name: &str, size: u64) -> Result<Volume, Error> {
        let record = Record::new(name, self.clusters(size)?)?;
        let created = self.call(async move |owner| {
            owner.vacancy(record.name())?;
            owner.check_room(record.clusters.get())?;
            owner.create(record).await
        });
        let volume = self.handle(created.await?);
        match volume.inflate().await {
            Ok(()) => Ok(volume),
            Err(error) => volume.delete().await.and(Err(error)),
        }
    }

    /// Deletes every offline volume at once. That works even where the space that is withheld for
    /// the others leaves no room to delete one alone.
    pub async fn delete_offline_volumes(&self) -> Result<(), Error> {
        let windows = self.volumes().into_iter().map(|volume| volume.window);
        let offline: Vec<_> = windows.filter(|window| window.fault.is_some()).collect();
        self.call(async move |owner| owner.delete(&offline).await.map(drop)).await
    }

    /// Renames it.
    pub async fn rename(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        self.call(async move |owner| owner.rename_store(&name).await).await
    }

    /// Takes up the space that its disk has gained.
    pub async fn grow(&self) -> Result<(), Error> {
        self.call(async |owner| owner.grow_store().await).await
    }

    /// Removes its volumes' disks, waits for their requests, flushes, and gives up its own disk.
    pub async fn close(&self) -> Result<(), Error> {
        let (result, disks) = self.call(async |owner| Ok(owner.close().await)).await?;
        remove_all(disks).await;
        result
    }

    /// Closes it and erases its superblocks, which loses every volume. Their data is not erased.
    pub async fn destroy(&self) -> Result<(), Error> {
        let (result, disks) = self.call(async |owner| Ok(owner.destroy().await)).await?;
        remove_all(disks).await;
        result
    }

    pub(crate) fn handle(&self, window: Arc<Window>) -> Volume {
        Volume { store: self.clone(), window }
    }

    /// How many clusters a volume of `size` bytes has.
    pub(crate) fn clusters(&self, size: u64) -> Result<u64, Error> {
        let shift = self.0.cluster_shift;
        let most = max_clusters(shift) << shift;
        match (1..=most).contains(&size) {
            true => Ok(size.div_ceil(1 << shift)),
            false => Err(Error::Invalid(format!(
                "a volume of this store has 1 to {most} bytes, not {size}"
            ))),
        }
    }

    /// Has the owner do `job`, in its turn.
    pub(crate) fn call<T: Send + 'static>(
        &self,
        job: impl AsyncFnOnce(&mut Owner) -> Result<T, Error> + Send + 'static,
    ) -> Reply<T> {
        let (sender, receiver) = oneshot::channel();
        // If the owner has gone, the sender is dropped, and that is the answer.
        _ = self.0.jobs.unbounded_send(Job::Call(Box::new(move |owner| {
            Box::pin(async move { _ = sender.send(job(owner).await) })
        })));
        Reply(receiver)
    }
}

pub(crate) async fn remove_all(disks: Vec<Disk>) {
    for disk in disks {
        disk.remove().await;
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.info().name).finish()
    }
}
