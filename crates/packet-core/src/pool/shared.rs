//! Where free buffers wait, and when a pool's memory goes.
//!
//! A free buffer is in a thread's cache or in the depot. Packets count no references: a pool whose
//! last handle has gone is retired, and is freed once all its buffers are back. So a buffer that is
//! out keeps its pool alive, and whoever gives it back must not touch the pool afterwards.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use dma_buffer::internal::{Mapping, poison, unpoison};

use super::options::Layout;
use super::seat::{self, SEATS};
use super::sync::atomic::{AtomicBool, AtomicUsize};
use super::sync::{Arc, Mutex, MutexGuard, statics};
use crate::buffer::{Buffer, DATA_OFFSET, Header, Metadata};
use crate::offload::Requests;

pub(super) const MAX_CACHE: usize = 512;

statics! {
    /// Retired pools that still have buffers out.
    static RETIRED: Mutex<Vec<Retired>> = Mutex::new(Vec::new());
}

/// A stack, so that the buffer freed last, which is warmest, is used first.
#[repr(C, align(128))]
struct Cache {
    /// Only the seat's holder touches these. They come first, so that batches are whole lines.
    buffers: UnsafeCell<[MaybeUninit<Buffer>; MAX_CACHE]>,
    /// Others read it, to count.
    len: AtomicUsize,
    #[cfg(all(test, loom))]
    witness: safety_rig::model::Witness,
}

impl Cache {
    #[cfg(not(all(test, loom)))]
    fn for_each_seat() -> Box<[Self; SEATS]> {
        // SAFETY: a cache of zeros is an empty one.
        unsafe { Box::new_zeroed().assume_init() }
    }

    #[cfg(all(test, loom))]
    fn for_each_seat() -> Box<[Self; SEATS]> {
        Box::new(std::array::from_fn(|_| Self {
            buffers: [MaybeUninit::uninit(); _].into(),
            len: AtomicUsize::new(0),
            witness: Default::default(),
        }))
    }

    #[inline]
    fn at(&self, index: usize) -> *mut Buffer {
        #[cfg(all(test, loom))]
        self.witness.touch();
        self.buffers.get().cast::<Buffer>().wrapping_add(index)
    }

    /// Moves all but `keep` buffers to the depot.
    ///
    /// # Safety
    /// The caller holds the seat, or keeps it empty.
    unsafe fn spill(&self, depot: &mut Depot, keep: usize) {
        let spilt = self.len.load(Relaxed).saturating_sub(keep);
        // SAFETY: the first `len` places hold buffers, and nobody else touches them.
        unsafe {
            depot.free.extend_from_slice(std::slice::from_raw_parts(self.at(0), spilt));
            let left = self.len.load(Relaxed) - spilt;
            ptr::copy(self.at(spilt), self.at(0), left);
            self.len.store(left, Relaxed);
        }
    }
}

/// Buffers move between this and a cache only under its lock, so a count never sees one twice.
struct Depot {
    /// It has room for all, and so never allocates.
    free: Vec<Buffer>,
    departures_seen: usize,
}

pub(crate) struct Shared {
    pub(super) layout: Layout,
    pub(super) mapping: Mapping,
    caches: Box<[Cache; SEATS]>,
    retired: AtomicBool,
    /// Apart, to keep a line that is often written away from those that every core reads. It is
    /// counted, since the pool may be freed before the last unlock has returned.
    depot: Arc<Mutex<Depot>>,
}

impl Shared {
    fn depot(&self) -> MutexGuard<'_, Depot> {
        self.depot.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn available(&self) -> usize {
        let depot = self.depot();
        let cached: usize = self.caches.iter().map(|cache| cache.len.load(Acquire)).sum();
        // In a pool that is in use, a buffer may pass from one cache to another during the count.
        (depot.free.len() + cached).min(self.layout.buffers)
    }

    /// Fills all of `places`, or none.
    #[inline]
    pub(super) fn take(&self, places: &mut [MaybeUninit<Buffer>]) -> bool {
        let taken = self.take_from_cache_or_depot(places);
        if cfg!(asan) && taken {
            for place in places {
                // SAFETY: every place has been filled.
                unpoison(unsafe { place.assume_init() }.as_ptr(), self.layout.stride);
            }
        }
        taken
    }

    #[inline(always)]
    fn take_from_cache_or_depot(&self, places: &mut [MaybeUninit<Buffer>]) -> bool {
        if let Some(cache) = seat::current().map(|seat| &self.caches[seat])
            && let Some(left) = cache.len.load(Relaxed).checked_sub(places.len())
        {
            // SAFETY: the cache is this thread's, and holds buffers up to its length.
            unsafe {
                cache.at(left).copy_to_nonoverlapping(places.as_mut_ptr().cast(), places.len())
            };
            cache.len.store(left, Relaxed);
            return true;
        }
        self.take_from_depot(places)
    }

    #[cold]
    fn take_from_depot(&self, places: &mut [MaybeUninit<Buffer>]) -> bool {
        let cache = seat::claim().map(|seat| &self.caches[seat]);
        let mut depot = self.depot();
        if let Some(cache) = cache {
            // SAFETY: the cache is this thread's.
            unsafe { cache.spill(&mut depot, 0) };
        }
        if depot.free.len() < places.len() {
            self.empty_abandoned_caches(&mut depot);
        }
        let Some(left) = depot.free.len().checked_sub(places.len()) else { return false };
        for (place, buffer) in places.iter_mut().zip(depot.free.drain(left..)) {
            place.write(buffer);
        }
        if let Some(cache) = cache {
            let count = left.min(self.layout.cache / 2);
            // SAFETY: the cache is this thread's, is empty, and has room for `count`.
            unsafe { cache.at(0).copy_from(depot.free[left - count..].as_ptr(), count) };
            cache.len.store(count, Relaxed);
            depot.free.truncate(left - count);
        }
        true
    }

    /// Recovers what threads that have ended left behind.
    fn empty_abandoned_caches(&self, depot: &mut Depot) {
        let departures = seat::departures();
        if std::mem::replace(&mut depot.departures_seen, departures) == departures {
            return;
        }
        let taken = seat::taken();
        for (cache, _) in self.caches.iter().zip(taken.iter()).filter(|(_, taken)| !**taken) {
            // SAFETY: the seat is empty, and stays so while `taken` is locked.
            unsafe { cache.spill(depot, 0) };
        }
    }

    /// Frees buffers. The pool may be gone when this returns, so it is not passed by reference.
    ///
    /// # Safety
    /// There is at least one; they are of this pool; and the caller owns them.
    #[inline]
    pub(crate) unsafe fn give(pool: NonNull<Self>, buffers: &[Buffer]) {
        // SAFETY: the buffers keep the pool alive until the store that makes them count as free.
        let shared = unsafe { pool.as_ref() };
        if cfg!(asan) {
            buffers.iter().for_each(|buffer| poison(buffer.as_ptr(), shared.layout.stride));
        }
        if let Some(cache) = seat::current().map(|seat| &shared.caches[seat])
            && let len = cache.len.load(Relaxed)
            && len + buffers.len() <= shared.layout.cache
            && !shared.retired.load(Relaxed)
        {
            // SAFETY: the cache is this thread's, and has room.
            unsafe { cache.at(len).copy_from_nonoverlapping(buffers.as_ptr(), buffers.len()) };
            // If the pool was retired this instant, the next sweep finds these.
            return cache.len.store(len + buffers.len(), Release);
        }
        // SAFETY: by the caller's promise.
        unsafe { Self::give_to_depot(pool, buffers) }
    }

    /// # Safety
    /// As for [`Self::give`].
    #[cold]
    unsafe fn give_to_depot(pool: NonNull<Self>, buffers: &[Buffer]) {
        // SAFETY: the buffers keep the pool alive until they count as free. After that a sweep
        // could free it, but must first get one of the locks that are held here.
        let shared = unsafe { pool.as_ref() };
        let cache = seat::claim().map(|seat| &shared.caches[seat]);
        let mutex = Arc::clone(&shared.depot);
        let mut depot = mutex.lock().unwrap_or_else(PoisonError::into_inner);
        if shared.retired.load(Relaxed) {
            drop(depot);
            let mut retired = retired();
            shared.depot().free.extend_from_slice(buffers);
            return sweep(&mut retired);
        }
        if let Some(cache) = cache {
            // SAFETY: the cache is this thread's.
            unsafe { cache.spill(&mut depot, shared.layout.cache / 2) };
        }
        depot.free.extend_from_slice(buffers);
    }
}

/// Owns a pool for all its handles.
pub(super) struct Owner(NonNull<Shared>);

/// Owns a pool that has no handles. Nothing is taken from it any more, so its count only rises.
struct Retired(NonNull<Shared>);

// SAFETY: all of a pool is under a lock or atomic, but for the caches, which each thread's seat
// keeps apart.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}
// SAFETY: as above.
unsafe impl Send for Retired {}

impl Owner {
    pub(super) fn new(layout: Layout, mapping: Mapping) -> Self {
        sweep(&mut retired());
        let start = mapping.bytes().cast::<u8>();
        assert!(layout.buffers * layout.stride <= mapping.bytes().len());
        // SAFETY: each offset is inside the mapping.
        let buffer = |index| Buffer::at(unsafe { start.add(index * layout.stride) });
        let free = (0..layout.buffers).map(buffer).collect();
        let pool = NonNull::from(Box::leak(Box::new(Shared {
            layout,
            mapping,
            caches: Cache::for_each_seat(),
            retired: AtomicBool::new(false),
            depot: Arc::new(Mutex::new(Depot { free, departures_seen: 0 })),
        })));
        let (metadata, requests) = (Metadata::plain(0), Requests::new());
        let end = DATA_OFFSET + layout.buffer_len;
        for buffer in (0..layout.buffers).map(buffer) {
            // SAFETY: nobody else has the memory yet, and the stride keeps headers aligned.
            unsafe { buffer.0.write(Header { metadata, next: None, requests, pool, end }) };
        }
        Self(pool)
    }

    pub(super) fn shared(&self) -> NonNull<Shared> {
        self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: only a retired pool is ever freed.
        unsafe { self.0.as_ref() }.retired.store(true, Relaxed);
        let mut retired = retired();
        retired.push(Retired(self.0));
        sweep(&mut retired);
    }
}

fn retired() -> MutexGuard<'static, Vec<Retired>> {
    RETIRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Frees the retired pools that have all their buffers back.
fn sweep(retired: &mut Vec<Retired>) {
    retired.retain(|pool| {
        // SAFETY: only this function frees a pool, as it takes it off the list.
        let shared = unsafe { pool.0.as_ref() };
        let whole = shared.available() == shared.layout.buffers;
        if whole {
            let memory = shared.mapping.bytes();
            unpoison(memory.as_ptr().cast(), memory.len());
            // SAFETY: it came from a box, and no handle or buffer is left to reach it by.
            drop(unsafe { Box::from_raw(pool.0.as_ptr()) });
        }
        !whole
    });
}
