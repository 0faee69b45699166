//! Sending. This is the ring logic of all four paths.

mod headers;
mod plan;
mod refusal;
mod singly;

use std::collections::VecDeque;
use std::fmt;

use packet_core::Burst;
use packet_core::internal::{self, Buffer};
use plan::Rules;
use refusal::Reason;
pub use refusal::Refusal;

use crate::descriptor::tx::{Command, MAX_LEN, MIN_FRAME, TxDescriptor};
use crate::event::Direction;
use crate::path::Offloads;
use crate::ring::{Handle, Parts, QueueStats, Ring, RingError, RingSetup, Side, Tally};
use crate::simd::Describe;

/// One core's handle to a transmit queue.
///
/// It stays valid while its port stops, starts and recovers, and takes no packet meanwhile. A packet
/// of another pool than the port's is copied.
pub struct TxQueue {
    handle: Handle<Tx>,
    refusal: Option<Reason>,
}

impl TxQueue {
    /// What this queue has done.
    pub fn stats(&self) -> QueueStats {
        self.handle.shared().read()
    }

    /// Why the latest refused packet was refused, if any has been since the last call.
    pub fn take_refusal(&mut self) -> Option<Refusal> {
        self.refusal.take().map(Refusal)
    }
}

impl packet_core::TxQueue for TxQueue {
    #[inline]
    fn send(&mut self, burst: &mut Burst) -> usize {
        self.handle.enter(|tx, tally| tx.send(burst, tally, &mut self.refusal)).unwrap_or(0)
    }

    fn reclaim(&mut self) {
        self.handle.enter(|tx, _| tx.free_reported());
    }
}

impl fmt::Debug for TxQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TxQueue").field(&self.stats()).finish()
    }
}

/// The port's hold on a transmit ring.
pub type TxRing = Ring<Tx>;

impl TxRing {
    /// A ring that is stopped. `max_frame` does not count the frame check sequence.
    pub fn new(
        setup: RingSetup<'_>,
        offloads: Offloads,
        max_frame: u16,
    ) -> Result<Self, RingError> {
        let report_every = usize::from(setup.thresholds.tx_report);
        let reclaim_at = setup.thresholds.tx_reclaim.into();
        let mut ring = Self::build(setup, |parts| Tx {
            // Descriptors that no report covers yet stay in use, so a longer packet might never fit.
            rules: Rules { offloads, max_frame, max_descriptors: parts.len() - report_every },
            reports: VecDeque::with_capacity(parts.len() / report_every),
            parts,
            next: 0,
            oldest: 0,
            in_flight: 0,
            unreported: 0,
            without_buffer: 0,
            report_every,
            reclaim_at,
        })?;
        ring.set_max_frame(max_frame);
        Ok(ring)
    }

    /// The queue's handle, unless there is one already.
    pub fn queue(&self) -> Option<TxQueue> {
        self.handle().map(|handle| TxQueue { handle, refusal: None })
    }

    /// Changes the longest frame of a ring that is not open.
    pub fn set_max_frame(&mut self, max_frame: u16) {
        if let Some(tx) = self.paused() {
            tx.rules.max_frame = max_frame.clamp(MIN_FRAME, MAX_LEN);
        }
    }
}

/// A transmit ring's state. Every buffer in it is of the port's pool.
pub struct Tx {
    parts: Parts,
    /// The descriptor to write next.
    next: usize,
    /// The first of the `in_flight` descriptors before `next`, whose buffers are not yet freed.
    oldest: usize,
    in_flight: usize,
    /// How many of them come after the last that asks for a report.
    unreported: usize,
    /// How many of them have [`Buffer::NONE`]: contexts, and early pieces of a long segment.
    without_buffer: usize,
    /// Those that ask for a report, oldest first. It has room for all, and so never allocates.
    reports: VecDeque<u16>,
    report_every: usize,
    reclaim_at: usize,
    rules: Rules,
}

/// A burst whose first packets have a new owner. They leave it even if the sender unwinds.
struct Taking<'a> {
    burst: &'a mut Burst,
    taken: usize,
}

impl Drop for Taking<'_> {
    #[inline]
    fn drop(&mut self) {
        internal::forget_front(self.burst, self.taken);
    }
}

impl Tx {
    /// One descriptor stays free, since a tail that equals the head means an empty ring.
    #[inline]
    fn room(&self) -> usize {
        self.parts.len() - 1 - self.in_flight
    }

    #[inline]
    fn send(&mut self, burst: &mut Burst, tally: &Tally, refusal: &mut Option<Reason>) -> usize {
        if self.in_flight >= self.reclaim_at || self.room() < burst.len() {
            self.free_reported();
        }
        if burst.is_empty() {
            return 0;
        }
        let mut from = Taking { burst, taken: 0 };
        let run = self.run(&from);
        let mut sent = self.describe(self.parts.kernels.describe, &mut from, run);
        if sent < from.burst.len() {
            sent += self.send_rest(&mut from, run - sent, tally, refusal);
        }
        drop(from);
        if sent > 0 {
            self.parts.tail.write_combining(self.next as u32);
            tally.packets.add(sent);
        }
        sent
    }

    /// How many packets are left, and fit before the ring's end.
    #[inline]
    fn run(&self, from: &Taking<'_>) -> usize {
        (from.burst.len() - from.taken).min(self.room()).min(self.parts.len() - self.next)
    }

    /// Goes on after a first run that was not the whole burst, of which the kernel left `missed`.
    #[inline(never)]
    fn send_rest(
        &mut self,
        from: &mut Taking<'_>,
        mut missed: usize,
        tally: &Tally,
        refusal: &mut Option<Reason>,
    ) -> usize {
        let mut sent = 0;
        loop {
            if missed > 0 {
                let (singly, stuck) = self.send_singly(from, missed, tally, refusal);
                sent += singly;
                if stuck {
                    return sent;
                }
            }
            let run = self.run(from);
            if run == 0 {
                return sent;
            }
            let described = self.describe(self.parts.kernels.describe, from, run);
            sent += described;
            missed = run - described;
        }
    }

    /// Has `kernel` take plain packets, up to `run`: so many are left, and fit before the ring's end.
    #[inline]
    fn describe(&mut self, kernel: Describe, from: &mut Taking<'_>, run: usize) -> usize {
        let descriptors = self.parts.descriptor(self.next);
        let buffers = self.parts.buffers[self.next..].as_mut_ptr();
        let packets = from.burst[from.taken..].as_ptr().cast();
        // SAFETY: the run is free, and lies inside the ring and the burst. A `Packet` is laid out
        // as its `Buffer`.
        let count = unsafe {
            kernel(descriptors, buffers, packets, run, self.rules.max_frame, &self.parts.reach)
        };
        from.taken += count;
        // Each of these descriptors ends a packet, so reports can be spaced exactly.
        self.unreported += count;
        while self.unreported >= self.report_every {
            self.unreported -= self.report_every;
            self.ask_for_report(self.next + count - 1 - self.unreported, Command::new());
        }
        self.next = self.parts.after(self.next, count);
        self.in_flight += count;
        count
    }

    /// `index` ends a packet that was written since the tail was.
    #[inline]
    fn ask_for_report(&mut self, index: usize, command: Command) {
        // SAFETY: it is in the ring, and not yet the device's.
        unsafe { TxDescriptor::ask_for_report(self.parts.descriptor(index), command) };
        self.reports.push_back(index as u16);
    }

    /// Frees the buffers of all that the device has reported sent, in one move.
    #[inline]
    fn free_reported(&mut self) {
        let mut newest = None;
        while let Some(last) = self.reports.front().map(|&last| usize::from(last))
            // SAFETY: only indices in the ring are kept.
            && unsafe { TxDescriptor::is_reported(self.parts.descriptor(last)) }
        {
            self.reports.pop_front();
            newest = Some(last);
        }
        if let Some(last) = newest {
            let count = self.parts.after(last, self.parts.len() - self.oldest) + 1;
            // SAFETY: the device is done with all up to the report.
            unsafe { self.free(count) };
        }
    }

    /// Frees the oldest `count` descriptors. Their buffers go to the pool's cache untouched.
    ///
    /// # Safety
    /// They are in flight, and the device is done with them.
    #[inline]
    unsafe fn free(&mut self, count: usize) {
        match self.parts.buffers.get(self.oldest..self.oldest + count) {
            // SAFETY: by the caller's promise, and all are of the port's pool.
            Some(all) if self.without_buffer == 0 => unsafe {
                internal::give(&self.parts.pool, all)
            },
            // SAFETY: by the caller's promise.
            _ => unsafe { self.give_in_pieces(count) },
        }
        self.oldest = self.parts.after(self.oldest, count);
        self.in_flight -= count;
    }

    /// Gives back the buffers of descriptors that pass the ring's end, or may have none.
    ///
    /// # Safety
    /// As for [`Self::free`].
    #[inline(never)]
    unsafe fn give_in_pieces(&mut self, count: usize) {
        for run in self.parts.runs(self.oldest, count) {
            let mut buffers = &mut self.parts.buffers[run];
            if self.without_buffer > 0 {
                let kept = pack(buffers);
                self.without_buffer -= buffers.len() - kept;
                buffers = &mut buffers[..kept];
            }
            // SAFETY: by the caller's promise, and all are of the port's pool.
            unsafe { internal::give(&self.parts.pool, buffers) };
        }
    }
}

/// Moves the real buffers to the front, and returns how many there are.
#[cold]
fn pack(buffers: &mut [Buffer]) -> usize {
    let mut kept = 0;
    for index in 0..buffers.len() {
        buffers[kept] = buffers[index];
        kept += usize::from(buffers[kept] != Buffer::NONE);
    }
    kept
}

impl Side for Tx {
    const DIRECTION: Direction = Direction::Tx;
    const DESCRIPTOR_LEN: usize = size_of::<TxDescriptor>();

    fn parts(&mut self) -> &mut Parts {
        &mut self.parts
    }

    fn into_parts(self) -> Parts {
        self.parts
    }

    unsafe fn release(&mut self) {
        // SAFETY: by the caller's promise.
        unsafe { self.free(self.in_flight) };
        self.reports.clear();
        (self.next, self.oldest, self.unreported) = (0, 0, 0);
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tx({} in flight from {})", self.in_flight, self.oldest)
    }
}
