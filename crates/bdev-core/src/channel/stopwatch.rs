//! Choosing which requests to time.
//!
//! Two readings of the clock are several percent of a fast request, so a reactor has an allowance
//! of them. When that is spent, a channel takes its next requests of one kind as a group, and times
//! one of them, which stands for all. The group's size and that one's place are drawn before
//! anything is known of them, so no pattern in the load can bias the result.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use reactor_runtime::internal::{Clock, local};

use crate::io::Op;

const PERIOD: Duration = Duration::from_millis(10);
/// How many requests a reactor times singly in a period.
const ALLOWANCE: u32 = 640;
const GROUP: u8 = 32;

/// When a timed request arrived, and how many requests it stands for.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    pub(super) arrived: Instant,
    pub(super) weight: u32,
}

/// A reactor's allowance: when its period ends, and what is left.
struct Allowance(Cell<(Instant, u32)>);

impl Allowance {
    fn spend(&self, now: Instant) -> bool {
        let (end, left) = match self.0.get() {
            (end, _) if now >= end => (now + PERIOD, ALLOWANCE),
            current => current,
        };
        self.0.set((end, left.saturating_sub(1)));
        left > 0
    }
}

#[derive(Default)]
struct Group {
    /// How many requests are still to come.
    left: Cell<u8>,
    /// The one to time is the one that leaves this many.
    chosen: Cell<u8>,
}

pub(super) struct Stopwatch {
    pub(super) on: Cell<bool>,
    groups: [Group; Op::COUNT],
    allowance: Rc<Allowance>,
}

impl Stopwatch {
    pub(super) fn new(clock: &Clock) -> Self {
        let allowance = local(|| Rc::new(Allowance((clock.turn(), 0).into())));
        Self { on: false.into(), groups: Default::default(), allowance }
    }

    /// A stamp for a request that arrives now, if it is to be timed.
    #[inline]
    pub(super) fn stamp(&self, op: Op, clock: &Clock) -> Option<Stamp> {
        if !self.on.get() {
            return None;
        }
        let group = &self.groups[op as usize];
        if group.left.get() == 0 && !self.begin(group, clock) {
            return Some(Stamp { arrived: clock.read(), weight: 1 });
        }
        group.left.set(group.left.get() - 1);
        (group.left == group.chosen).then(|| Stamp { arrived: clock.read(), weight: GROUP.into() })
    }

    /// Begins a group, unless the allowance covers the request.
    #[inline(never)]
    fn begin(&self, group: &Group, clock: &Clock) -> bool {
        let spent = !self.allowance.spend(clock.turn());
        if spent {
            group.left.set(GROUP);
            group.chosen.set(fastrand::u8(..GROUP));
        }
        spent
    }
}
