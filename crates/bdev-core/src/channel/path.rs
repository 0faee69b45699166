//! The way of a request through the core: check it, record it, hand it to the driver, count it.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use dma_buffer::Pool;
use reactor_runtime::internal::Clock;
use slab::Slab;

use super::orders::Orders;
use super::stopwatch::{Stamp, Stopwatch};
use super::throttle::{Standing, Throttle};
use crate::bdev::Channel;
use crate::disk::{Counters, Disk, Span};
use crate::error::IoError;
use crate::info::BdevInfo;
use crate::io::{Home, Hook, Io, Op};

/// The state behind all clones of a `DiskChannel`.
pub(super) struct Lane {
    pub(super) disk: Disk,
    /// Its size is stale; see `blocks`.
    pub(super) info: BdevInfo,
    pub(super) blocks: Cell<u64>,
    pub(super) block_shift: u32,
    /// A lock or a removal is in force, so requests must go by way of `orders`.
    pub(super) restricted: Cell<bool>,
    /// The disk has a rate limit, so requests must go by way of `throttle`.
    pub(super) limited: Cell<bool>,
    /// Either of those two, so that a plain request tests one flag.
    pub(super) detour: Cell<bool>,
    pub(super) orders: Orders,
    pub(super) throttle: OnceCell<Box<Throttle>>,
    pub(super) stopwatch: Stopwatch,
    pub(super) clock: Clock,
    pub(super) in_flight: RefCell<Slab<(Span, Option<Stamp>)>>,
    pub(super) driver: RefCell<Option<Box<dyn Channel>>>,
    pub(super) counters: Arc<Counters>,
    pub(super) home: Rc<Home>,
    /// Memory for bouncing and emulation that no caller can exhaust.
    pub(super) reserve: OnceCell<Pool>,
}

#[inline]
pub(super) fn span(io: &Io) -> Span {
    if io.op() == Op::Flush { Span::FLUSH } else { Span::new(io.lba(), io.blocks()) }
}

impl Lane {
    #[inline]
    pub(super) fn submit(self: &Rc<Self>, io: Io) {
        let stamp = self.stopwatch.stamp(io.op(), &self.clock);
        if self.detour.get() { self.take_detour(io, stamp) } else { self.start(io, stamp) }
    }

    #[inline(never)]
    fn take_detour(self: &Rc<Self>, io: Io, stamp: Option<Stamp>) {
        if !self.limited.get() || self.orders.is_removed() {
            return self.meet_locks(io, stamp);
        }
        // A request that will be refused neither waits nor pays.
        match self.check(&io) {
            Ok(()) => self.throttle(io, Standing::Arrived(stamp)),
            Err(error) => self.refuse(io, error),
        }
    }

    pub(super) fn submit_for_holder(self: &Rc<Self>, mut io: Io) {
        match if self.orders.is_removed() { Err(IoError::Removed) } else { self.check(&io) } {
            Ok(()) => {
                let stamp = self.stopwatch.stamp(io.op(), &self.clock);
                self.admit(&mut io, stamp);
                self.throttle(io, Standing::Admitted);
            }
            Err(error) => self.refuse(io, error),
        }
    }

    #[inline]
    pub(super) fn start(self: &Rc<Self>, mut io: Io, stamp: Option<Stamp>) {
        if let Err(error) = self.check(&io) {
            return self.refuse(io, error);
        }
        self.admit(&mut io, stamp);
        self.route(io);
    }

    #[inline]
    fn admit(self: &Rc<Self>, io: &mut Io, stamp: Option<Stamp>) {
        let key = self.in_flight.borrow_mut().insert((span(io), stamp));
        io.on_completion(self.clone(), key as u64);
        io.enter_disk();
    }

    #[inline]
    fn check(&self, io: &Io) -> Result<(), IoError> {
        let (op, blocks) = (io.op(), io.blocks());
        if op == Op::Flush {
            return Ok(());
        }
        let end = io.lba().saturating_add(blocks);
        if end > self.blocks.get() && end > self.refresh_size() {
            Err(IoError::OutOfRange)
        } else if blocks == 0 || op.has_data() && io.data_len() as u64 != blocks << self.block_shift
        {
            Err(IoError::InvalidLength)
        } else if self.info.read_only && op.modifies() {
            Err(IoError::ReadOnly)
        } else {
            Ok(())
        }
    }

    /// A caller may learn that the disk has grown before this channel's task does.
    #[cold]
    fn refresh_size(&self) -> u64 {
        self.blocks.set(self.disk.0.control().info.blocks);
        self.blocks.get()
    }

    #[cold]
    pub(super) fn refuse(&self, io: Io, error: IoError) {
        self.counters.count(io.op(), 0, false);
        io.complete(Err(error));
    }

    /// Gives `io` to the driver as it is, or in a form that the driver can take.
    #[inline]
    pub(super) fn route(self: &Rc<Self>, io: Io) {
        match self.misfit(&io) {
            None => match &*self.driver.borrow() {
                Some(driver) => driver.submit(io),
                None => io.complete(Err(IoError::Removed)),
            },
            Some(misfit) => self.adapt(io, misfit),
        }
    }
}

impl Hook for Lane {
    #[inline]
    fn completed(self: Rc<Self>, io: Io, key: u64, result: Result<(), IoError>) {
        let (_, stamp) = self.in_flight.borrow_mut().remove(key as usize);
        if let Some(Stamp { arrived, weight }) = stamp
            && result.is_ok()
        {
            self.counters.time(io.op(), self.clock.read() - arrived, weight);
        }
        self.counters.count(io.op(), io.blocks(), result.is_ok());
        if self.restricted.get() {
            self.orders.reconsider();
        }
        io.pass_up(result);
    }

    fn abandoned(&self, key: u64) {
        self.forget(key as usize);
    }
}
