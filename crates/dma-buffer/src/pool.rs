//! The memory that all threads share, and its budget.

use std::ptr::NonNull;
use std::sync::PoisonError;
use std::task::Waker;
use std::{fmt, io};

use slab::Slab;

use crate::buddy::{self, Block, Buddy, PAGE, REGION_PAGES};
use crate::buf::{Buf, Lease};
use crate::homes::{Home, Homes};
use crate::region::Region;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use crate::sync::{Arc, Mutex, MutexGuard};
use crate::wait::{Alloc, Waiters, wake_all};
use crate::{budget, cache};

const REGION: usize = REGION_PAGES as usize * PAGE;
/// What the page numbers of a block can address. A budget's odd end takes a region's worth of
/// numbers for each size.
const MAX_BUDGET: u64 = (1 << 40) - (buddy::CLASSES * REGION) as u64;

/// Why a pool gave no buffer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AllocError {
    /// The budget is spent, or others are already waiting.
    #[error("the buffer pool is empty")]
    Exhausted,
    /// The pool can never supply this much in one piece.
    #[error("a buffer of {len} bytes is larger than the pool's largest, {max}")]
    #[non_exhaustive]
    TooLarge {
        /// The length asked for.
        len: usize,
        /// The pool's [`max_len`](Pool::max_len).
        max: usize,
    },
    /// The kernel refused the pool more memory.
    #[error("cannot map memory for I/O buffers: {0}")]
    Map(io::Error),
}

/// A pool's figures at one moment, in bytes unless they say otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The most that the pool will map.
    pub budget: usize,
    /// What it has mapped so far.
    pub mapped: usize,
    /// What buffers hold, and what reactors keep at hand for the next ones.
    pub in_use: usize,
    /// The number of requests that wait for memory.
    pub waiters: usize,
}

/// A source of [`Buf`]s. Clones share one budget, and the memory lasts until its last buffer goes.
#[derive(Clone)]
pub struct Pool(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) budget: usize,
    max_len: usize,
    /// Someone waits, so thread caches must neither keep nor hand out memory.
    pub(crate) starved: AtomicBool,
    region_count: AtomicUsize,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub(crate) buddy: Buddy,
    pub(crate) homes: Homes,
    regions: Vec<Region>,
    mapped: usize,
    leased: usize,
    /// Set while `leased` is not zero, which spares each buffer a reference count.
    keep_alive: Option<Arc<Shared>>,
    pub(crate) waiters: Waiters,
    /// How to ask each thread cache to empty itself.
    pub(crate) caches: Slab<Option<Waker>>,
}

impl Pool {
    /// A pool that maps at most `budget` bytes, rounded down to whole pages but at least one.
    /// Nothing is mapped until it is needed.
    pub fn new(budget: usize) -> Self {
        let budget = (budget as u64).clamp(PAGE as u64, MAX_BUDGET) as usize / PAGE * PAGE;
        Self(Arc::new(Shared {
            budget,
            max_len: region_len(budget),
            starved: AtomicBool::new(false),
            region_count: AtomicUsize::new(0),
            state: Mutex::new(State {
                buddy: Buddy::new(),
                homes: Homes::new(budget),
                regions: Vec::new(),
                mapped: 0,
                leased: 0,
                keep_alive: None,
                waiters: Waiters::default(),
                caches: Slab::new(),
            }),
        }))
    }

    /// The longest buffer that this pool supplies: 4 MiB, unless the budget is smaller.
    #[inline]
    pub fn max_len(&self) -> usize {
        self.0.max_len
    }

    /// A buffer of `len` bytes, if there is one now and nobody is waiting.
    ///
    /// On a reactor that owns this pool, the usual case takes no lock.
    #[inline]
    pub fn try_alloc(&self, len: usize) -> Result<Buf, AllocError> {
        let class = self.class_for(len)?;
        let lease = match cache::take(self.pointer(), class) {
            Some(lease) => lease,
            None => self.take_shared(class)?,
        };
        Ok(Buf::new(self.pointer(), lease, len))
    }

    /// A buffer of `len` bytes, once there is one. Requests are served in the order in which they
    /// were first polled; dropping one gives up its place. It never fails as
    /// [`Exhausted`](AllocError::Exhausted).
    ///
    /// Tasks that hold one buffer while they wait for another can starve each other.
    pub fn alloc(&self, len: usize) -> Alloc {
        Alloc::new(self.clone(), len)
    }

    /// How much of the budget is taken.
    pub fn usage(&self) -> Usage {
        let state = self.0.lock();
        Usage {
            budget: self.0.budget,
            mapped: state.mapped,
            in_use: state.leased,
            waiters: state.waiters.len(),
        }
    }

    #[inline]
    pub(crate) fn pointer(&self) -> NonNull<Shared> {
        NonNull::from(&*self.0)
    }

    #[inline]
    pub(crate) fn class_for(&self, len: usize) -> Result<usize, AllocError> {
        match self.0.max_len {
            max if len > max => Err(AllocError::TooLarge { len, max }),
            _ => Ok(buddy::class_of(len)),
        }
    }

    #[cold]
    fn take_shared(&self, class: usize) -> Result<Lease, AllocError> {
        let home = cache::home(self.pointer());
        let take = || {
            let mut state = self.0.lock();
            let taken = match state.waiters.len() {
                0 => state.take(&self.0, home, class),
                _ => Err(AllocError::Exhausted),
            };
            // Whoever has to wait is given what comes free first, wherever that is.
            let local = taken.as_ref().is_ok_and(|lease| state.buddy.home(lease.block) == home);
            if !local && home != Home::ANYWHERE {
                cache::note_borrowing();
            }
            taken
        };
        // This thread's cache may hold the memory, in other sizes.
        take().or_else(|error| if cache::flush(self.pointer()) { take() } else { Err(error) })
    }
}

impl Default for Pool {
    /// A budget of 512 MiB, or a quarter of the machine's or the cgroup's memory if that is less.
    fn default() -> Self {
        Self::new(budget::default_budget())
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}

/// The size of the next region, when `room` bytes of the budget are unmapped.
fn region_len(room: usize) -> usize {
    REGION.min(1 << room.ilog2())
}

impl Shared {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes leases back, and passes the memory on to whoever waits.
    ///
    /// # Safety
    ///
    /// The leases must be this pool's, and their memory must not be used again. `this` must be
    /// alive, as it is when there is at least one lease.
    #[cold]
    pub(crate) unsafe fn release(this: NonNull<Self>, leases: impl IntoIterator<Item = Lease>) {
        // SAFETY: the caller says so. `last` below ends the pool only after this borrow is done.
        let shared = unsafe { this.as_ref() };
        let mut state = shared.lock();
        // Another thread may drop the last lease as soon as the lock opens, while this one is still
        // inside the unlock, so hold a reference across it.
        let last = state.keep_alive.clone();
        for lease in leases {
            state.give(lease);
        }
        let served = match &last {
            Some(shared) => state.serve_waiters(shared),
            None => Vec::new(),
        };
        drop(state);
        wake_all(served);
    }
}

impl State {
    pub(crate) fn take(
        &mut self,
        shared: &Arc<Shared>,
        home: Home,
        class: usize,
    ) -> Result<Lease, AllocError> {
        let block = self.find(shared, home, class)?;
        self.leased += block.bytes();
        self.keep_alive.get_or_insert_with(|| shared.clone());
        let region = self.regions[block.region()].bytes().cast::<u8>();
        // SAFETY: the allocator knows only pages that lie inside their region.
        Ok(Lease { start: unsafe { region.add(block.offset()) }, block })
    }

    /// The caller holds a reference to the pool, so clearing `keep_alive` does not end it.
    pub(crate) fn give(&mut self, lease: Lease) {
        self.buddy.give(lease.block);
        self.leased -= lease.block.bytes();
        if self.leased == 0 {
            self.keep_alive = None;
        }
    }

    /// A block of `home` if its share allows, and otherwise any.
    fn find(&mut self, shared: &Shared, home: Home, class: usize) -> Result<Block, AllocError> {
        if let Some(block) = self.buddy.take(home, class) {
            return Ok(block);
        }
        if self.homes.room(home) > 0
            && let Ok(block) = self.grow(shared, home, class)
        {
            return Ok(block);
        }
        match self.homes.all().find_map(|other| self.buddy.take(other, class)) {
            Some(block) => Ok(block),
            None => self.grow(shared, self.homes.roomiest(), class),
        }
    }

    /// Maps a region, and takes a block from it.
    fn grow(&mut self, shared: &Shared, home: Home, class: usize) -> Result<Block, AllocError> {
        let room = shared.budget - self.mapped;
        if room < PAGE << class {
            return Err(AllocError::Exhausted);
        }
        let len = region_len(room);
        let region =
            Region::new(len, self.homes.node(home)).map_err(|error| match self.leased {
                0 => AllocError::Map(error),
                _ => AllocError::Exhausted,
            })?;
        self.regions.push(region);
        self.mapped += len;
        self.homes.add_region(home, len);
        self.buddy.add_region(home, buddy::class_of(len));
        shared.region_count.store(self.regions.len(), Ordering::Release);
        Ok(self.buddy.take(home, class).expect("the new region is large enough"))
    }

    /// Answers waiters from the front for as long as memory lasts. The caller wakes them, after
    /// it has unlocked.
    pub(crate) fn serve_waiters(&mut self, shared: &Arc<Shared>) -> Vec<Waker> {
        let mut served = Vec::new();
        while let Some((home, class)) = self.waiters.next_request() {
            match self.take(shared, home, class) {
                Err(AllocError::Exhausted) => return served,
                answer => served.extend(self.waiters.answer_next(answer)),
            }
        }
        if shared.starved.load(Ordering::Relaxed) {
            shared.starved.store(false, Ordering::Relaxed);
        }
        served
    }
}

/// How many regions `pool` has mapped. It takes no lock, so a consumer that registers regions
/// with a device can ask before each transfer.
#[inline]
pub fn region_count(pool: &Pool) -> usize {
    pool.0.region_count.load(Ordering::Acquire)
}

/// How many reactors take their buffers from `pool`.
pub fn reactor_count(pool: &Pool) -> usize {
    pool.0.lock().caches.len()
}

/// The memory of region `index`, valid for as long as the pool is.
pub fn region(pool: &Pool, index: usize) -> Option<NonNull<[u8]>> {
    pool.0.lock().regions.get(index).map(Region::bytes)
}
