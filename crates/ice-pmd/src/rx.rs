//! Receiving. This is the ring logic of all four paths.

mod assembly;

use std::fmt;
use std::mem::MaybeUninit;

use assembly::{Assembly, Outcome};
use packet_core::Burst;
use packet_core::internal::{self, Buffer, DATA_OFFSET};
use vfio_pci::barrier;

use crate::descriptor::rx::{RxDescriptor, Written};
use crate::event::Direction;
use crate::ring::{Handle, Parts, QueueStats, Ring, RingError, RingSetup, Side, Tally};
use crate::simd::{ARM_GROUP, Parse, scalar};

/// One core's handle to a receive queue.
///
/// It stays valid while its port stops, starts and recovers, and receives nothing meanwhile. The
/// first segment of every packet holds at least an Ethernet header.
pub struct RxQueue(Handle<Rx>);

impl RxQueue {
    /// What this queue has done.
    pub fn stats(&self) -> QueueStats {
        self.0.shared().read()
    }
}

impl packet_core::RxQueue for RxQueue {
    #[inline]
    fn receive(&mut self, burst: &mut Burst) -> usize {
        self.0.enter(|rx, tally| rx.receive(burst, tally)).unwrap_or(0)
    }
}

impl fmt::Debug for RxQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RxQueue").field(&self.stats()).finish()
    }
}

/// The port's hold on a receive ring.
pub type RxRing = Ring<Rx>;

impl RxRing {
    /// A ring of 32-byte flexible descriptors, which is stopped.
    pub fn new(setup: RingSetup<'_>) -> Result<Self, RingError> {
        let (rearm, buffer_len) = (setup.thresholds.rx_rearm.into(), setup.pool.rx_buffer_len());
        let assembly = Assembly::Idle;
        Self::build(setup, |parts| Rx { parts, next: 0, armed: 0, rearm, buffer_len, assembly })
    }

    /// The queue's handle, unless there is one already.
    pub fn queue(&self) -> Option<RxQueue> {
        self.handle().map(RxQueue)
    }
}

/// A receive ring's state.
pub struct Rx {
    parts: Parts,
    /// The descriptor that the next frame will be in.
    next: usize,
    /// This many descriptors from `next` on have a buffer. They end at a multiple of [`ARM_GROUP`].
    /// The others still show their last frame, and are never read.
    armed: usize,
    rearm: usize,
    buffer_len: u16,
    assembly: Assembly,
}

impl Rx {
    #[inline]
    fn receive(&mut self, burst: &mut Burst, tally: &Tally) -> usize {
        if self.parts.len() - self.armed >= self.rearm {
            self.replenish(tally);
        }
        let places = internal::spare(burst);
        let Some(run) = self.run(places.len()) else { return 0 };
        // SAFETY: the run is armed, and lies inside the ring.
        let mut filled = unsafe { self.parse(self.parts.kernels.parse, &mut places[..run]) };
        if filled < places.len() {
            // SAFETY: so does what is left of it.
            filled += unsafe { self.receive_rest(&mut places[filled..], run - filled, tally) };
        }
        // SAFETY: so many places hold buffers that the device is done with, whose lengths were
        // checked and whose metadata is written.
        unsafe { internal::assume_filled(burst, filled) };
        tally.packets.add(filled);
        filled
    }

    /// How many descriptors, up to `room`, are armed and come before the ring's end. `None` unless
    /// the first of them is done.
    #[inline]
    fn run(&self, room: usize) -> Option<usize> {
        let run = room.min(self.armed).min(self.parts.len() - self.next);
        (run > 0 && self.peek().is_some()).then_some(run)
    }

    /// Goes on after a first run that did not fill the burst, of which the kernel left `missed`.
    ///
    /// # Safety
    /// So many descriptors from `next` on are armed, and come before the ring's end.
    #[inline(never)]
    unsafe fn receive_rest(
        &mut self,
        places: &mut [MaybeUninit<Buffer>],
        mut missed: usize,
        tally: &Tally,
    ) -> usize {
        let mut filled = 0;
        loop {
            if missed > 0 {
                // SAFETY: by the caller's promise at first, and then as below.
                filled += unsafe { self.receive_singly(&mut places[filled..][..missed], tally) };
            }
            let Some(run) = self.run(places.len() - filled) else { return filled };
            let places = &mut places[filled..][..run];
            // SAFETY: the run is armed, and lies inside the ring.
            let parsed = unsafe { self.parse(self.parts.kernels.parse, places) };
            filled += parsed;
            missed = run - parsed;
        }
    }

    /// What the device wrote in the next descriptor, which means nothing unless that is armed.
    #[inline]
    fn peek(&self) -> Option<Written> {
        // SAFETY: `next` is in the ring.
        unsafe { RxDescriptor::read(self.parts.descriptor(self.next)) }
    }

    /// Has `kernel` fill `places` with plain frames, as far as it can.
    ///
    /// # Safety
    /// As many descriptors from `next` on are armed, and come before the ring's end.
    #[inline]
    unsafe fn parse(&mut self, kernel: Parse, places: &mut [MaybeUninit<Buffer>]) -> usize {
        if !self.assembly.is_idle() {
            return 0;
        }
        let (next, run, buffers) = (self.next, places.len(), self.parts.buffers.as_ptr());
        // Where a run as long as this one would come next.
        let ahead = if next + 2 * run <= self.parts.len() { next + run } else { 0 };
        // SAFETY: by the caller's promise, and the run ahead is inside the ring too.
        let parsed = unsafe {
            let (first, packets) = (self.parts.descriptor(next), places.as_mut_ptr().cast());
            kernel(first, buffers.add(next), buffers.add(ahead), packets, run, self.buffer_len)
        };
        // The frames' bytes are read only after their descriptors.
        barrier::read();
        self.advance(parsed);
        parsed
    }

    /// Takes what stopped the kernel: plain frames that are not a whole group, and then one
    /// descriptor of any kind.
    ///
    /// # Safety
    /// As for [`Self::parse`].
    #[inline]
    unsafe fn receive_singly(
        &mut self,
        places: &mut [MaybeUninit<Buffer>],
        tally: &Tally,
    ) -> usize {
        // SAFETY: by the caller's promise.
        let mut filled = unsafe { self.parse(scalar::parse, places) };
        if let Some(place) = places.get_mut(filled)
            && let Some(written) = self.peek()
        {
            let buffer = self.parts.buffers[self.next];
            self.advance(1);
            // SAFETY: the device is done with the buffer, and the ring has just given it up.
            match unsafe { self.assembly.add(buffer, written, self.buffer_len) } {
                Outcome::Unfinished => {}
                Outcome::Dropped => _ = tally.dropped.add(1),
                Outcome::Packet(packet) => {
                    place.write(Buffer::from_packet(packet));
                    filled += 1;
                }
            }
        }
        tally.singly.add(filled);
        filled
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        self.next = self.parts.after(self.next, count);
        self.armed -= count;
    }

    /// Arms every whole batch that is empty, and writes the tail once.
    #[inline]
    fn replenish(&mut self, tally: &Tally) {
        let before = self.armed;
        while self.parts.len() - self.armed >= self.rearm {
            if !self.arm(self.rearm) {
                tally.no_buffer.add(1);
                break;
            }
        }
        if self.armed > before {
            self.announce();
        }
    }

    /// Gives buffers to `count` more descriptors, or to those before the ring's end.
    #[inline]
    fn arm(&mut self, count: usize) -> bool {
        let first = self.parts.after(self.next, self.armed);
        let count = count.min(self.parts.len() - first);
        let descriptors = self.parts.descriptor(first);
        let buffers = self.parts.buffers[first..][..count].as_mut_ptr();
        let Parts { pool, reach, kernels, .. } = &self.parts;
        // SAFETY: the run is inside the ring, is not armed, and is a multiple of `ARM_GROUP` long.
        // `take` writes only valid buffers.
        unsafe {
            if !internal::take(pool, std::slice::from_raw_parts_mut(buffers.cast(), count)) {
                return false;
            }
            (kernels.arm)(
                descriptors,
                buffers,
                count,
                reach.to_iova.wrapping_add(DATA_OFFSET.into()),
            );
        }
        self.armed += count;
        true
    }
}

impl Side for Rx {
    const DIRECTION: Direction = Direction::Rx;
    const DESCRIPTOR_LEN: usize = size_of::<RxDescriptor>();

    fn parts(&mut self) -> &mut Parts {
        &mut self.parts
    }

    fn into_parts(self) -> Parts {
        self.parts
    }

    fn prepare(&mut self) -> Result<(), RingError> {
        let needed = self.parts.len();
        if self.arm(needed) {
            return Ok(());
        }
        Err(RingError::PoolShort { needed, available: self.parts.pool.available() })
    }

    /// The tail stays one group short, since a tail that equals the head means an empty ring.
    #[inline]
    fn announce(&mut self) {
        let end = self.parts.after(self.next, self.armed);
        self.parts.tail.write_combining(self.parts.after(end, self.parts.len() - ARM_GROUP) as u32);
    }

    unsafe fn release(&mut self) {
        for run in self.parts.runs(self.next, self.armed) {
            // SAFETY: armed buffers are the ring's, and the device has let go of them.
            unsafe { internal::give(&self.parts.pool, &self.parts.buffers[run]) };
        }
        (self.next, self.armed, self.assembly) = (0, 0, Assembly::Idle);
    }
}

impl fmt::Debug for Rx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rx({} armed from {})", self.armed, self.next)
    }
}
