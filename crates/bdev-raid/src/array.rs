//! The handle to an array, and the array as the block layer sees it.

mod assemble;
mod create;
mod members;

use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io};

use bdev_core::{Bdev, BdevInfo, BoxFuture, Channel, Disk, Identity, IoError, Notifier};

use crate::error::Error;
use crate::linear::Linear;
use crate::lock::WHOLE;
use crate::mirror::Mirror;
use crate::options::{Level, Pace, Scrub};
use crate::parity::Parity;
use crate::port::Port;
use crate::shared::{Findings, Life, ScrubRun, Shared, State};
use crate::status::Status;
use crate::worker::{self, Worker};

/// An array. Clones refer to the same one, and work from any thread.
///
/// The reactor that creates or assembles it is its home, which stores its metadata and does its
/// background work, and must run for as long as it does. To stop it, [remove](Disk::remove) its
/// [disk](Self::disk); it has then given up its members.
#[derive(Clone)]
pub struct Array {
    disk: Disk,
    shared: Arc<Shared>,
}

impl Array {
    /// Puts an array whose metadata is in order to use.
    fn start(port: Rc<Port>) -> Result<Self, Error> {
        let shared = port.shared.clone();
        port.view().check_online().map_err(|cause| shared.error(cause))?;
        let info = describe(&shared);
        let disk = Disk::new(&*shared.name, Device { shared: shared.clone(), info })?;
        (0..shared.layout.members).for_each(|slot| members::watch(&port, slot));
        reactor_runtime::spawn(Worker(port).run()).detach();
        Ok(Self { disk, shared })
    }

    /// The disk that it provides. If the array goes offline, that is lost.
    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Its members and its background work, as they are now.
    pub fn status(&self) -> Status {
        self.shared.status()
    }

    /// Puts `disk` in a slot that is empty or has failed, and says which. When this returns the
    /// change is stored, and the disk is being rebuilt; one that was dropped from this array and is
    /// unchanged, only where it has missed writes.
    ///
    /// A disk that holds anything else is refused, as by [`create`](Self::create).
    pub async fn add(&self, disk: &Disk) -> Result<usize, Error> {
        let disk = disk.clone();
        self.shared.command(async move |port| members::add(port, &disk, false).await).await
    }

    /// As [`add`](Self::add), whatever `disk` holds. All of it is rebuilt.
    pub async fn force_add(&self, disk: &Disk) -> Result<usize, Error> {
        let disk = disk.clone();
        self.shared.command(async move |port| members::add(port, &disk, true).await).await
    }

    /// Stops using `disk`, waits for the writes in flight to it, and gives it up. A member that the
    /// array cannot do without is refused.
    pub async fn remove(&self, disk: &Disk) -> Result<(), Error> {
        let disk = disk.clone();
        self.shared.command(async move |port| members::remove(port, &disk).await).await
    }

    /// Changes the pace of its background work at once.
    pub fn set_pace(&self, pace: Pace) {
        self.shared.state().pace = pace;
        self.shared.wake();
    }

    /// Starts to read every member and compare copies or parity, after any rebuild or
    /// resynchronisation. [`Status::scrub`] has the findings.
    pub fn start_scrub(&self, mode: Scrub) -> Result<(), Error> {
        self.shared.check_changeable()?;
        let mut state = self.shared.state();
        if state.scrub.is_some_and(|scrub| scrub.running) {
            return Err(self.shared.invalid("it is being scrubbed already"));
        }
        let number = state.scrub.map_or(0, |last| last.number + 1);
        state.scrub =
            Some(ScrubRun { number, mode, running: true, row: 0, found: Findings::default() });
        drop(state);
        self.shared.wake();
        Ok(())
    }

    /// Ends the scrub, if one is running.
    pub fn stop_scrub(&self) {
        self.shared.state().scrub.iter_mut().for_each(|scrub| scrub.running = false);
        self.shared.wake();
    }

    /// Waits until no rebuild, resynchronisation or scrub is left that it can do, and its superblocks
    /// have been stored. It fails if they cannot be, or if the array is offline.
    pub async fn idle(&self) -> Result<(), Error> {
        let shared = &self.shared;
        let is_idle =
            |state: &State| state.offline.is_some() || shared.read_only || worker::is_idle(state);
        shared.until(|state| is_idle(state).then_some(())).await;
        // After a failure to store them, nothing else tries again before the next write.
        let stored = shared.command(async |port| {
            port.store_changes().await.map_err(|cause| port.shared.error(cause))
        });
        stored.await
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Array").field(&self.shared.name).finish()
    }
}

impl Shared {
    /// Runs `work` on the home, after the commands before it.
    async fn command<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Rc<Port>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let done = self.at_home(async |port| {
            let _turn = port.shared.control.lock(WHOLE).await;
            port.view().check_online().map_err(|cause| port.shared.error(cause))?;
            work(port).await
        });
        done.await.map_err(|cause| self.error(cause))?
    }

    /// Refuses an array whose members cannot be changed or mended.
    fn check_changeable(&self) -> Result<(), Error> {
        if self.state().offline.is_some() {
            Err(self.error(IoError::Removed))
        } else if !self.layout.is_redundant() {
            Err(self.invalid(format!("a {} has no redundancy", self.layout.level)))
        } else if self.read_only {
            Err(self.invalid("it is read-only"))
        } else {
            Ok(())
        }
    }
}

fn describe(shared: &Shared) -> BdevInfo {
    let (layout, state) = (&shared.layout, shared.state());
    let members: Vec<_> = state.seats.iter().filter_map(|seat| Some(seat.disk()?.info())).collect();
    let all = |test: fn(&BdevInfo) -> bool| members.iter().all(test);
    let most =
        |size: fn(&BdevInfo) -> u32| members.iter().map(size).fold(layout.block_size, u32::max);
    let mut info = BdevInfo::new(layout.block_size, state.blocks);
    info.physical_block_size = most(|member| member.physical_block_size);
    info.discard_size = most(|member| member.discard_size);
    info.read_only = shared.read_only;
    info.shared = !all(|member| !member.shared);
    info.numa_node = members
        .iter()
        .map(|member| member.numa_node)
        .reduce(|one, other| one.filter(|_| one == other))
        .flatten();
    info.write_zeroes = true;
    // A redundant array always claims a volatile cache, since a later member may have one.
    match layout.level {
        Level::Stripe | Level::Concat => {
            let atomic = members.iter().map(|member| member.atomic_write_size);
            info.atomic_write_size = atomic.fold(layout.bytes(layout.strip) as u32, u32::min);
            info.volatile_cache = !all(|member| !member.volatile_cache);
            info.unmap = all(|member| member.unmap);
            info.unmap_zeroes = all(|member| member.unmap && member.unmap_zeroes);
            (info.compare, info.fua) = (true, true);
        }
        Level::Mirror => {
            info.unmap = all(|member| member.unmap && (member.unmap_zeroes || member.write_zeroes));
            (info.unmap_zeroes, info.fua) = (info.unmap, true);
            info.max_erase_blocks = (64 << 20) >> layout.block_shift();
        }
        // FUA is left to a flush: the stripe's other columns must be durable too.
        Level::Parity(_) => {
            info.max_erase_blocks = 256 * layout.strip * layout.data_columns() as u64
        }
    }
    info
}

struct Device {
    shared: Arc<Shared>,
    info: BdevInfo,
}

impl Device {
    fn begin_closing(&self) {
        let mut state = self.shared.state();
        if state.life == Life::Open {
            state.life = Life::Closing;
        }
        drop(state);
        self.shared.wake();
    }
}

impl Bdev for Device {
    fn info(&self) -> BdevInfo {
        let mut info = self.info.clone();
        info.blocks = self.shared.state().blocks;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        let port = || Port::of(&self.shared).map_err(io::Error::other);
        Ok(match self.shared.layout.level {
            Level::Stripe | Level::Concat => {
                Box::new(Linear::open(&self.shared).map_err(io::Error::other)?)
            }
            Level::Mirror => Box::new(Mirror::new(port()?)),
            Level::Parity(_) => Box::new(Parity::new(port()?)),
        })
    }

    fn identity(&self) -> Option<Identity> {
        let uuid = self.shared.state().superblock.uuid;
        (!uuid.is_nil()).then(|| Identity::new(uuid))
    }

    fn attach(&self, notifier: Notifier) {
        self.shared.state().notifier = Some(notifier);
    }

    fn rescan(&self) -> BoxFuture<'_, io::Result<()>> {
        let grown = self.shared.command(async |port| members::grow(port).await);
        Box::pin(async { grown.await.map_err(io::Error::other) })
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.begin_closing();
        Box::pin(self.shared.until(|state| (state.life == Life::Closed).then_some(())))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.begin_closing();
    }
}
