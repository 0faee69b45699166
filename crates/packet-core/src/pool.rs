//! The pool, as its users see it.

#[cfg(all(test, loom))]
mod models;
mod options;
mod seat;
mod shared;
mod sync;

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::{fmt, io};

use dma_buffer::internal::Mapping;
pub use options::PoolOptions;
pub(crate) use shared::Shared;
use sync::Arc;

use crate::buffer::{Buffer, Metadata};
use crate::burst::{self, Burst};
use crate::packet::Packet;

/// A fixed number of equal buffers, in one mapping that any number of ports can share.
///
/// Each thread keeps a few at hand, and takes a lock only to move a few hundred at once. A clone is
/// the same pool. The memory stays mapped until every clone and every packet has been dropped.
#[derive(Clone)]
pub struct Pool {
    shared: NonNull<Shared>,
    /// Retires `shared` after the last clone.
    _owner: Arc<shared::Owner>,
}

// SAFETY: `Shared` is `Sync`, and lives as long as its owner.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    /// Maps a pool of this many buffers, on hugepages if the system has some.
    ///
    /// Allow for every descriptor of every ring, a burst a queue, and a cache a thread. It fails
    /// with `InvalidInput` if the number or an option is out of range.
    pub fn new(buffers: usize, options: &PoolOptions) -> io::Result<Self> {
        let layout = options.layout(buffers)?;
        let bytes = layout.bytes();
        let mapping = Mapping::for_devices(bytes).map_err(|cause| {
            let text =
                format!("packet pool: cannot map {bytes} bytes: {cause}; ask for fewer buffers");
            io::Error::new(cause.kind(), text)
        })?;
        if let Some(node) = options.numa_node {
            mapping.prefer_node(node);
        }
        let owner = shared::Owner::new(layout, mapping);
        Ok(Self { shared: owner.shared(), _owner: Arc::new(owner) })
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: `_owner` keeps it alive.
        unsafe { self.shared.as_ref() }
    }

    /// An empty packet, or `None` if no buffer is free to this thread.
    #[inline]
    pub fn alloc(&self) -> Option<Packet> {
        let mut place = [MaybeUninit::uninit()];
        // SAFETY: `take` filled the place with a buffer that is now ours, and no range is shorter.
        self.shared()
            .take(&mut place)
            .then(|| unsafe { place[0].assume_init().into_packet(Metadata::plain(0)) })
    }

    /// Fills the rest of `burst` with empty packets. If too few are free, it adds none and returns
    /// false.
    #[inline]
    pub fn fill(&self, burst: &mut Burst) -> bool {
        let places = burst::spare(burst);
        let count = places.len();
        if !self.shared().take(places) {
            return false;
        }
        // SAFETY: `take` filled every place with a buffer that is now ours, and each is made an
        // empty packet before the burst owns it.
        unsafe {
            for place in places {
                place.assume_init().0.cast().write(Metadata::plain(0));
            }
            burst::assume_filled(burst, count);
        }
        true
    }

    /// A packet that holds a copy of `frame`, in as many segments as that takes. `None` if too few
    /// buffers are free.
    pub fn copy_from(&self, frame: &[u8]) -> Option<Packet> {
        // From the end, so that no step walks the chain.
        let mut rest = None;
        for bytes in frame.chunks(self.buffer_len()).rev() {
            let mut segment = self.alloc()?;
            segment.extend(bytes).expect("a chunk is no longer than a buffer");
            if let Some(rest) = rest {
                segment.chain(rest);
            }
            rest = Some(segment);
        }
        rest.or_else(|| self.alloc())
    }

    /// How many buffers it has in all.
    pub fn capacity(&self) -> usize {
        self.shared().layout.buffers
    }

    /// How many buffers are free, with those that threads keep at hand. It takes the pool's lock.
    pub fn available(&self) -> usize {
        self.shared().available()
    }

    /// How many bytes a buffer holds after its headroom.
    #[inline]
    pub fn buffer_len(&self) -> usize {
        self.shared().layout.buffer_len.into()
    }
}

impl PartialEq for Pool {
    fn eq(&self, other: &Self) -> bool {
        self.shared == other.shared
    }
}

impl Eq for Pool {}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("capacity", &self.capacity())
            .field("buffer_len", &self.buffer_len())
            .finish_non_exhaustive()
    }
}

/// All the pool's memory, in whole pages, valid while the pool is. Buffer `n` is at `n * stride`.
pub fn memory(pool: &Pool) -> NonNull<[u8]> {
    pool.shared().mapping.bytes()
}

/// The distance from one buffer to the next.
pub fn stride(pool: &Pool) -> usize {
    pool.shared().layout.stride
}

/// Fills all of `places` with free buffers, which the caller then owns, or none and returns false.
#[inline]
#[must_use]
pub fn take(pool: &Pool, places: &mut [MaybeUninit<Buffer>]) -> bool {
    pool.shared().take(places)
}

/// Frees buffers, without touching them. A buffer's further segments are not freed with it.
///
/// # Safety
/// They are of this pool, the caller owns them, and no device uses them.
#[inline]
pub unsafe fn give(pool: &Pool, buffers: &[Buffer]) {
    if !buffers.is_empty() {
        // SAFETY: by the caller's promise.
        unsafe { Shared::give(pool.shared, buffers) }
    }
}
