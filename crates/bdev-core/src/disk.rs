//! A disk as all threads see it.

mod latency;
mod limits;
mod lock;
mod sponsor;
mod stats;
mod watch;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use event_listener::Event;
use slab::Slab;
use uuid::Uuid;

pub use self::latency::Latency;
pub use self::limits::RateLimits;
pub(crate) use self::limits::{Bucket, Buckets, Pair};
pub use self::lock::RangeLock;
pub(crate) use self::lock::{Locks, Span};
pub use self::sponsor::{Sponsor, ask_sponsor, set_sponsor};
pub(crate) use self::stats::Counters;
pub use self::stats::{OpStats, Stats};
pub use self::watch::{Access, DiskEvent, Notifier, Watch};
use crate::bdev::Bdev;
use crate::channel::DiskChannel;
use crate::error::DiskError;
use crate::info::{BdevInfo, Identity};

/// What a user may set about a disk of any kind.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DiskOptions {
    uuid: Option<Uuid>,
    nguid: Option<[u8; 16]>,
    read_only: bool,
}

impl DiskOptions {
    /// The disk as it is.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the disk's UUID, and its NGUID too unless that is given.
    pub fn uuid(self, uuid: Uuid) -> Self {
        Self { uuid: Some(uuid), ..self }
    }

    /// Replaces the disk's NGUID.
    pub fn nguid(self, nguid: [u8; 16]) -> Self {
        Self { nguid: Some(nguid), ..self }
    }

    /// Refuses requests that would change the disk.
    pub fn read_only(self, read_only: bool) -> Self {
        Self { read_only, ..self }
    }
}

/// A named disk. Clones refer to the same one, and it lasts until it is removed or the last of
/// them and of its channels is dropped.
#[derive(Clone)]
pub struct Disk(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    name: String,
    identity: Identity,
    identity_is_random: bool,
    backing_identity: Option<Identity>,
    control: Mutex<Control>,
    /// Raised when there is something for channels to act on.
    pub(crate) orders: Event,
    /// Raised when a channel has acted, or a lock has gone.
    pub(crate) progress: Event,
    /// Raised for each [`DiskEvent`].
    changes: Event,
}

pub(crate) enum Life {
    Serving(Arc<dyn Bdev>),
    /// Requests are refused, and channels are finishing those that they have.
    Draining(Arc<dyn Bdev>),
    Closing,
    Closed,
}

pub(crate) struct Control {
    pub(crate) life: Life,
    pub(crate) info: BdevInfo,
    pub(crate) channels: Slab<Arc<Counters>>,
    /// The counts of channels that have closed.
    pub(crate) past: Stats,
    pub(crate) locks: Locks,
    pub(crate) buckets: Buckets,
    pub(crate) measures_latency: bool,
    access: Access,
    owner: Option<String>,
    sponsor: Option<Sponsor>,
}

impl Control {
    pub(crate) fn is_removed(&self) -> bool {
        !matches!(self.life, Life::Serving(_))
    }
}

impl Shared {
    pub(crate) fn control(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until `check`, tried again after each `event`, gives something.
    async fn until<T>(&self, event: &Event, mut check: impl FnMut(&mut Control) -> Option<T>) -> T {
        loop {
            let listener = event.listen();
            if let Some(value) = check(&mut self.control()) {
                return value;
            }
            listener.await;
        }
    }

    fn resize(&self, new: impl FnOnce(u64) -> u64) {
        let mut control = self.control();
        let info = &mut control.info;
        info.blocks = new(info.blocks).min(i64::MAX as u64 / u64::from(info.block_size));
        drop(control);
        self.orders.notify(usize::MAX);
        self.changes.notify(usize::MAX);
    }

    fn begin_removal(&self) {
        let mut control = self.control();
        if let Life::Serving(bdev) = &control.life {
            control.life = Life::Draining(bdev.clone());
        }
        drop(control);
        for event in [&self.orders, &self.progress, &self.changes] {
            event.notify(usize::MAX);
        }
    }
}

impl Disk {
    /// Puts `bdev` to use under `name`.
    pub fn new(name: impl Into<String>, bdev: impl Bdev) -> Result<Self, DiskError> {
        Self::with_options(name, bdev, &DiskOptions::new())
    }

    /// As [`new`](Self::new), with `options` applied.
    pub fn with_options(
        name: impl Into<String>,
        bdev: impl Bdev,
        options: &DiskOptions,
    ) -> Result<Self, DiskError> {
        let (name, bdev): (String, Arc<dyn Bdev>) = (name.into(), Arc::new(bdev));
        let mut info = bdev.info();
        info.read_only |= options.read_only;
        let backing_identity = bdev.identity();
        let identity = options.uuid.map(Identity::new).or(backing_identity);
        let identity_is_random = identity.is_none();
        let mut identity = identity.unwrap_or_else(|| Identity::new(Uuid::new_v4()));
        identity.nguid = options.nguid.unwrap_or(identity.nguid);
        let invalid = |reason| DiskError::Invalid { disk: name.clone(), reason };
        info.check().map_err(invalid)?;
        if identity.uuid.is_nil() || identity.nguid == [0; 16] {
            return Err(invalid("hosts take a UUID or NGUID of all zeroes as none".into()));
        }
        let control = Mutex::new(Control {
            life: Life::Serving(bdev.clone()),
            info,
            channels: Slab::new(),
            past: Stats::default(),
            locks: Locks::default(),
            buckets: Buckets::default(),
            measures_latency: false,
            access: Access::Optimized,
            owner: None,
            sponsor: None,
        });
        let (orders, progress, changes) = Default::default();
        let disk = Self(Arc::new(Shared {
            name,
            identity,
            identity_is_random,
            backing_identity,
            control,
            orders,
            progress,
            changes,
        }));
        bdev.attach(Notifier::new(&disk));
        Ok(disk)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its UUID and NGUID.
    pub fn identity(&self) -> Identity {
        self.0.identity
    }

    /// Its size, limits and abilities. This takes a lock, so keep it off the I/O path.
    pub fn info(&self) -> BdevInfo {
        self.0.control().info.clone()
    }

    /// The current reactor's channel to this disk, which is opened if there is none.
    ///
    /// # Panics
    ///
    /// If it is not called on a reactor.
    pub fn channel(&self) -> Result<DiskChannel, DiskError> {
        DiskChannel::open(self)
    }

    /// What it has done so far, on all channels.
    pub fn stats(&self) -> Stats {
        let control = self.0.control();
        let mut stats = control.past;
        control.channels.iter().for_each(|(_, counters)| counters.add_to(&mut stats));
        stats
    }

    /// Whether requests are timed for [`Stats::latency`], from each reactor's next turn on. At
    /// first they are not.
    pub fn measure_latency(&self, measure: bool) {
        self.0.control().measures_latency = measure;
        self.0.orders.notify(usize::MAX);
    }

    /// Reserves the disk for one user, such as a namespace or an array, until the claim is dropped.
    /// `owner` names that user to whoever tries next.
    pub fn claim(&self, owner: impl Into<String>) -> Result<Claim, DiskError> {
        let mut control = self.0.control();
        match &control.owner {
            _ if control.is_removed() => Err(self.removed()),
            Some(owner) => {
                Err(DiskError::Claimed { disk: self.name().into(), owner: owner.clone() })
            }
            None => {
                control.owner = Some(owner.into());
                Ok(Claim(self.clone()))
            }
        }
    }

    /// The owner of its [claim](Self::claim), if it has one.
    pub fn claimed_by(&self) -> Option<String> {
        self.0.control().owner.clone()
    }

    /// Takes up the new size of a file or device that was enlarged by other means. One that has
    /// shrunk is an error, and the disk keeps its size.
    pub async fn rescan(&self) -> Result<(), DiskError> {
        let bdev = self.bdev()?;
        bdev.rescan().await.map_err(|cause| self.driver_error(cause))?;
        self.take_up_growth(&*bdev);
        Ok(())
    }

    /// Grows the disk to `blocks`, under load if need be. It never shrinks one.
    pub async fn grow(&self, blocks: u64) -> Result<(), DiskError> {
        let (bdev, mut info) = (self.bdev()?, self.info());
        let invalid = |reason| DiskError::Invalid { disk: self.name().into(), reason };
        if blocks < info.blocks {
            return Err(invalid(format!(
                "shrinking it from {} blocks to {blocks} would lose data",
                info.blocks
            )));
        }
        info.blocks = blocks;
        info.check().map_err(invalid)?;
        bdev.grow(blocks).await.map_err(|cause| self.driver_error(cause))?;
        self.take_up_growth(&*bdev);
        Ok(())
    }

    fn take_up_growth(&self, bdev: &dyn Bdev) {
        // A larger growth may have been announced since this one looked.
        let grown = bdev.info().blocks;
        self.0.resize(|blocks| blocks.max(grown));
    }

    /// Fails new requests, waits for those in flight on every channel, and closes the disk. It may
    /// be called more than once, also for a lost disk. If the future is dropped, the disk still
    /// drains, and the next call closes it.
    pub async fn remove(&self) {
        struct Closed<'a>(&'a Shared);
        impl Drop for Closed<'_> {
            fn drop(&mut self) {
                self.0.control().life = Life::Closed;
                self.0.progress.notify(usize::MAX);
            }
        }
        self.0.begin_removal();
        let turn = |control: &mut Control| match &control.life {
            Life::Draining(bdev) if control.channels.is_empty() => {
                let bdev = bdev.clone();
                control.life = Life::Closing;
                Some(Some(bdev))
            }
            Life::Closed => Some(None),
            _ => None,
        };
        if let Some(bdev) = self.0.until(&self.0.progress, turn).await {
            let _closed = Closed(&self.0);
            bdev.close().await;
            drop(bdev);
        }
    }

    /// Whether it has been removed, or is being.
    pub fn is_removed(&self) -> bool {
        self.0.control().is_removed()
    }

    pub(crate) fn bdev(&self) -> Result<Arc<dyn Bdev>, DiskError> {
        match &self.0.control().life {
            Life::Serving(bdev) => Ok(bdev.clone()),
            _ => Err(self.removed()),
        }
    }

    pub(crate) fn removed(&self) -> DiskError {
        DiskError::Removed { disk: self.name().into() }
    }

    pub(crate) fn driver_error(&self, cause: std::io::Error) -> DiskError {
        DiskError::Driver { disk: self.name().into(), cause }
    }
}

/// What [`Bdev::identity`] said when the disk was made, whatever its options put in its place.
pub fn backing_identity(disk: &Disk) -> Option<Identity> {
    disk.0.backing_identity
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Disk").field(&self.name()).finish()
    }
}

/// Keeps a disk [claimed](Disk::claim).
#[derive(Debug)]
#[must_use = "dropping a claim gives it up"]
pub struct Claim(Disk);

impl Drop for Claim {
    fn drop(&mut self) {
        let mut control = self.0.0.control();
        (control.owner, control.sponsor) = (None, None);
    }
}
