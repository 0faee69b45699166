//! Queues that must be looked at, since they raise no event while they are busy.

use std::cell::RefCell;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fmt, io};

use crate::driver::Source;
use crate::state::State;

/// What a poller needs from a reactor that is about to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Work is in flight that only polling will find: stay awake.
    InFlight,
    /// Poll again by this time, or when the descriptor signals.
    Until(Instant),
    /// Nothing will happen unless the descriptor signals, or a task gives the poller work.
    Quiet,
}

/// Something that a reactor calls once in each turn.
pub trait Poller {
    /// Does a bounded amount of work, and says whether there was any.
    fn poll(&self, now: Instant) -> bool;

    /// Arms the poller's wake source. The reactor polls once more before it sleeps.
    fn arm(&self) -> Idle;

    /// A descriptor that wakes the reactor each time that it becomes readable. Asked for once.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

#[derive(Default)]
pub(crate) struct Pollers(RefCell<Vec<Option<Rc<dyn Poller>>>>);

impl Pollers {
    /// Holds no borrow between items, so a poller may add and remove pollers.
    fn iter(&self) -> impl Iterator<Item = Rc<dyn Poller>> {
        let count = self.0.borrow().len();
        (0..count).filter_map(|index| self.0.borrow()[index].clone())
    }

    pub(crate) fn poll(&self, now: Instant) -> bool {
        self.iter().fold(false, |worked, poller| poller.poll(now) | worked)
    }

    /// When the pollers next need a turn.
    pub(crate) fn arm(&self, now: Instant) -> Option<Instant> {
        let due = |poller: Rc<dyn Poller>| match poller.arm() {
            Idle::InFlight => Some(now),
            Idle::Until(deadline) => Some(deadline),
            Idle::Quiet => None,
        };
        self.iter().filter_map(due).min()
    }

    pub(crate) fn clear(&self) {
        let _pollers: Vec<_> = self.0.borrow_mut().iter_mut().map(Option::take).collect();
    }
}

/// Has the current reactor call `poller` until the guard is dropped.
pub fn add_poller(poller: Rc<dyn Poller>) -> io::Result<PollerGuard> {
    let state = State::current();
    let watch = |fd: BorrowedFd<'_>| Source::readable(state.clone(), fd.try_clone_to_owned()?);
    let _source = poller.descriptor().map(watch).transpose()?;
    let mut pollers = state.pollers.0.borrow_mut();
    let index = pollers.iter().position(Option::is_none).unwrap_or_else(|| {
        pollers.push(None);
        pollers.len() - 1
    });
    pollers[index] = Some(poller);
    drop(pollers);
    state.mailbox.gauges.pollers.fetch_add(1, Relaxed);
    Ok(PollerGuard { state, index, _source })
}

/// Keeps a [`Poller`] registered.
#[must_use = "dropping the guard removes the poller"]
pub struct PollerGuard {
    state: Rc<State>,
    index: usize,
    _source: Option<Source<OwnedFd>>,
}

impl Drop for PollerGuard {
    fn drop(&mut self) {
        self.state.mailbox.gauges.pollers.fetch_sub(1, Relaxed);
        let _poller = self.state.pollers.0.borrow_mut()[self.index].take();
    }
}

impl fmt::Debug for PollerGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollerGuard").finish_non_exhaustive()
    }
}
