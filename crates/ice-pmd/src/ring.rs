//! A ring's life, which the port drives while a queue's handle may be busy on another thread.
//!
//! The port calls [`prepare`](Ring::prepare), enables the queue in the device, and calls
//! [`open`](Ring::open). To stop, it calls [`pause`](Ring::pause), disables the queue, and calls
//! [`reclaim`](Ring::reclaim). The handle takes no part in any of that, so it makes no difference
//! whether it is polling, idle, dropped or forgotten.

mod gate;
mod memory;
mod options;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, mem};

use gate::Keeper;
pub use memory::MappedPool;
pub(crate) use memory::{Parts, Reach};
pub(crate) use options::check_ring;
pub use options::{RingError, Thresholds};
use vfio_pci::{DmaSpace, Iova, Register};

use crate::event::Direction;
use crate::path::Path;
use crate::simd::Kernels;

/// What a ring is made from.
#[derive(Debug)]
pub struct RingSetup<'a> {
    /// Where its descriptors are to be mapped.
    pub dma: &'a DmaSpace,
    /// The node to take them from.
    pub numa_node: Option<u32>,
    /// Its buffers, mapped in the same space.
    pub pool: &'a Arc<MappedPool>,
    /// The queue's tail register.
    pub tail: Register,
    /// Its size.
    pub descriptors: usize,
    /// How it batches its work.
    pub thresholds: Thresholds,
    /// A path that this processor supports.
    pub path: Path,
}

/// What one queue has done since its port was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// Packets received, or accepted for sending.
    pub packets: u64,
    /// Those of them that were handled one at a time, outside their [path](crate::Path)'s main loop.
    pub singly: u64,
    /// Received frames with an error or an impossible length, or packets that Tx refused.
    pub dropped: u64,
    /// Times that the pool had too few buffers.
    pub no_buffer: u64,
}

/// A number that one thread raises and any reads.
#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    #[inline]
    pub(crate) fn add(&self, amount: usize) -> u64 {
        let sum = self.0.load(Relaxed) + amount as u64;
        self.0.store(sum, Relaxed);
        sum
    }
}

/// [`QueueStats`] as they are being counted.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) packets: Count,
    pub(crate) singly: Count,
    pub(crate) dropped: Count,
    pub(crate) no_buffer: Count,
}

impl Tally {
    pub(crate) fn read(&self) -> QueueStats {
        let [packets, singly, dropped, no_buffer] =
            [&self.packets, &self.singly, &self.dropped, &self.no_buffer]
                .map(|count| count.0.load(Relaxed));
        QueueStats { packets, singly, dropped, no_buffer }
    }
}

pub(crate) type Handle<S> = gate::Handle<S, Tally>;

/// Receiving or sending: a ring's state, and the steps that differ between the two.
pub trait Side: Send + Sized {
    /// Which of the two it is.
    const DIRECTION: Direction;
    /// The bytes of a descriptor.
    const DESCRIPTOR_LEN: usize;

    /// What both have.
    fn parts(&mut self) -> &mut Parts;

    /// Ends the state, and frees no buffer that the device may hold.
    fn into_parts(self) -> Parts;

    /// Readies an empty ring for a device that will start at descriptor 0.
    fn prepare(&mut self) -> Result<(), RingError> {
        Ok(())
    }

    /// Tells the device, now enabled, what is ready for it.
    fn announce(&mut self) {}

    /// Frees every buffer, and empties the ring.
    ///
    /// # Safety
    /// The device has let go of the ring and its buffers.
    unsafe fn release(&mut self);
}

/// The port's hold on a ring.
pub struct Ring<S: Side> {
    keeper: Keeper<S, Tally>,
    base: Iova,
    descriptors: u16,
    /// The device may use the ring's memory and buffers.
    lent: bool,
}

impl<S: Side> Ring<S> {
    pub(crate) fn build(
        setup: RingSetup<'_>,
        side: impl FnOnce(Parts) -> S,
    ) -> Result<Self, RingError> {
        check_ring(S::DIRECTION, setup.descriptors, setup.thresholds)?;
        let parts = Parts::new(setup, S::DESCRIPTOR_LEN)?;
        let (base, descriptors) = (parts.descriptors.iova(), parts.len() as u16);
        Ok(Self {
            keeper: Keeper::new(side(parts), Tally::default()),
            base,
            descriptors,
            lent: false,
        })
    }

    pub(crate) fn handle(&self) -> Option<Handle<S>> {
        self.keeper.handle()
    }

    /// The state, unless the ring is open.
    pub(crate) fn paused(&mut self) -> Option<&mut S> {
        self.keeper.get()
    }

    /// Where the device finds the descriptors. It is page-aligned.
    pub fn base(&self) -> Iova {
        self.base
    }

    /// How many descriptors there are.
    pub fn descriptors(&self) -> u16 {
        self.descriptors
    }

    /// What its queue has done, over all starts.
    pub fn stats(&self) -> QueueStats {
        self.keeper.shared().read()
    }

    /// Changes the path of a ring that is not open.
    pub fn set_path(&mut self, path: Path) {
        if let Some(side) = self.paused() {
            side.parts().kernels = Kernels::of(path);
        }
    }

    /// Readies the ring, whose memory counts as the device's from now on.
    pub fn prepare(&mut self) -> Result<(), RingError> {
        match self.keeper.get() {
            Some(side) if !self.lent => side.prepare()?,
            _ => return Err(RingError::StillLent { direction: S::DIRECTION }),
        }
        self.lent = true;
        Ok(())
    }

    /// Lets the handle use a prepared ring, whose queue the device has enabled.
    pub fn open(&mut self) {
        if let Some(side) = self.keeper.get().filter(|_| self.lent) {
            side.announce();
            self.keeper.open();
        }
    }

    /// Shuts the handle out, after any burst that it has begun.
    pub fn pause(&mut self) -> Result<(), RingError> {
        if self.keeper.close() {
            Ok(())
        } else {
            Err(RingError::InBurst { direction: S::DIRECTION })
        }
    }

    /// Gives every buffer back to the pool. It does nothing unless the ring is paused.
    ///
    /// # Safety
    /// The device has let go: it has confirmed that the queue is off, or can do no DMA at all.
    pub unsafe fn reclaim(&mut self) {
        if let Some(side) = self.keeper.get() {
            // SAFETY: by the caller's promise.
            unsafe { side.release() };
            self.lent = false;
        }
    }
}

impl<S: Side> Drop for Ring<S> {
    fn drop(&mut self) {
        self.keeper.close();
        // Taking the state keeps a forgotten handle from holding on to the device and the pool.
        match self.keeper.take().map(S::into_parts) {
            // The device may still write here, so it must never be unmapped or used again.
            Some(parts) if self.lent => mem::forget((parts.descriptors, parts.mapped)),
            Some(_) => {}
            None => self.keeper.leak(),
        }
    }
}

impl<S: Side> fmt::Debug for Ring<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ring of {} at {}", S::DIRECTION, self.descriptors, self.base)
    }
}
