//! A reactor's clock and its pending timers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::state::State;

/// One reactor's clock, real or virtual, for use whether or not that reactor is the current one.
pub struct Clock(Rc<State>);

impl Clock {
    /// The current reactor's.
    pub fn current() -> Self {
        Self(State::current())
    }

    /// The time at the start of the reactor's turn.
    #[inline]
    pub fn turn(&self) -> Instant {
        self.0.timers.now()
    }

    /// The time at this moment.
    #[inline]
    pub fn read(&self) -> Instant {
        self.0.timers.exact()
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Clock").field(&self.turn()).finish()
    }
}

/// A clock that moves only when told to, shared by the reactors that one test steps.
#[derive(Clone, Debug)]
pub struct VirtualClock(Rc<Cell<Instant>>);

impl Default for VirtualClock {
    fn default() -> Self {
        Self(Rc::new(Cell::new(Instant::now())))
    }
}

impl VirtualClock {
    /// The time that it shows.
    pub fn now(&self) -> Instant {
        self.0.get()
    }

    /// Moves it on. Timers fire at each reactor's next step.
    pub fn advance(&self, by: Duration) {
        self.0.set(self.0.get() + by);
    }
}

/// A deadline, and a serial number that tells equal ones apart.
pub(super) type Key = (Instant, u64);

pub(crate) struct Timers {
    virtual_clock: Option<VirtualClock>,
    now: Cell<Instant>,
    serial: Cell<u64>,
    pub(super) pending: RefCell<BTreeMap<Key, Waker>>,
}

impl Timers {
    pub(crate) fn new(virtual_clock: Option<VirtualClock>) -> Self {
        let (serial, pending) = Default::default();
        let timers = Self { virtual_clock, now: Cell::new(Instant::now()), serial, pending };
        timers.read_clock();
        timers
    }

    /// The time at the last `read_clock`.
    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.now.get()
    }

    #[inline]
    fn exact(&self) -> Instant {
        self.virtual_clock.as_ref().map_or_else(Instant::now, VirtualClock::now)
    }

    pub(crate) fn read_clock(&self) -> Instant {
        self.now.set(self.exact());
        self.now.get()
    }

    pub(super) fn key(&self, deadline: Instant) -> Key {
        (deadline, self.serial.replace(self.serial.get() + 1))
    }

    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.pending.borrow().first_key_value().map(|(key, _)| key.0)
    }

    pub(crate) fn fire(&self) {
        while self.next_deadline().is_some_and(|deadline| deadline <= self.now()) {
            let due = self.pending.borrow_mut().pop_first();
            if let Some((_, waker)) = due {
                waker.wake();
            }
        }
    }
}
