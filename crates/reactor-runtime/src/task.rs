//! Tasks, and the queue of those that are ready.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::state::State;
use crate::waker::waker;

/// The slot of the future in `block_on`, which lives on its caller's stack.
pub(crate) const ROOT: u32 = u32::MAX;

/// Tasks hand work to each other (socket, disk, socket), so a turn follows a few such hops before
/// it looks outside again.
const PASSES_PER_TURN: usize = 4;

type BoxFuture = Pin<Box<dyn Future<Output = ()>>>;

enum Stage {
    Parked(BoxFuture),
    Running,
    /// Cancelled from inside its own poll.
    Doomed,
}

struct Slot {
    stage: Stage,
    queued: bool,
}

#[derive(Default)]
pub(crate) struct Tasks {
    slots: RefCell<Slab<Slot>>,
    ready: RefCell<VecDeque<u32>>,
    pub(crate) root_woken: Cell<bool>,
}

impl Tasks {
    pub(crate) fn insert(&self, future: BoxFuture) -> u32 {
        let slot = Slot { stage: Stage::Parked(future), queued: true };
        let slot = self.slots.borrow_mut().insert(slot) as u32;
        self.ready.borrow_mut().push_back(slot);
        slot
    }

    #[inline]
    pub(crate) fn schedule(&self, slot: u32) {
        match self.slots.borrow_mut().get_mut(slot as usize) {
            Some(task) if !task.queued => {
                task.queued = true;
                self.ready.borrow_mut().push_back(slot);
            }
            None if slot == ROOT => self.root_woken.set(true),
            _ => {}
        }
    }

    /// Whether any task ran.
    pub(crate) fn run(&self, reactor: u32) -> bool {
        for pass in 0..PASSES_PER_TURN {
            let count = self.ready.borrow().len();
            if count == 0 {
                return pass > 0;
            }
            for _ in 0..count {
                let Some(slot) = self.ready.borrow_mut().pop_front() else { break };
                self.poll(reactor, slot);
            }
        }
        true
    }

    fn poll(&self, reactor: u32, slot: u32) {
        let stage = self.slots.borrow_mut().get_mut(slot as usize).map(|task| {
            task.queued = false;
            std::mem::replace(&mut task.stage, Stage::Running)
        });
        let Some(Stage::Parked(mut future)) = stage else { return };
        let poll = future.as_mut().poll(&mut Context::from_waker(&waker(reactor, slot)));
        let mut slots = self.slots.borrow_mut();
        match &mut slots[slot as usize].stage {
            stage @ Stage::Running if poll.is_pending() => *stage = Stage::Parked(future),
            _ => {
                slots.remove(slot as usize);
                // Its destructors may wake, spawn or cancel.
                drop(slots);
            }
        }
    }

    fn cancel(&self, slot: u32) {
        let mut slots = self.slots.borrow_mut();
        let Some(task) = slots.get_mut(slot as usize) else { return };
        if let Stage::Parked(_future) = std::mem::replace(&mut task.stage, Stage::Doomed) {
            slots.remove(slot as usize);
            drop(slots);
        }
    }

    /// Drops every task, and those that their destructors spawn.
    pub(crate) fn clear(&self) {
        while !self.slots.borrow().is_empty() {
            let keys: Vec<usize> = self.slots.borrow().iter().map(|(key, _)| key).collect();
            for key in keys {
                let _task = self.slots.borrow_mut().try_remove(key);
            }
        }
        self.ready.borrow_mut().clear();
    }
}

enum Outcome<T> {
    Pending(Option<Waker>),
    Ready(T),
    /// The task no longer has its slot, and there is no value to take.
    Gone,
}

/// Marks the outcome when the task's future is dropped unfinished.
struct Vacate<T>(Rc<RefCell<Outcome<T>>>);

impl<T> Drop for Vacate<T> {
    fn drop(&mut self) {
        if matches!(*self.0.borrow(), Outcome::Pending(_)) {
            self.0.replace(Outcome::Gone);
        }
    }
}

/// A running task, and the future of its result. Dropping it cancels the task at once.
#[must_use = "dropping a task cancels it; call `detach` to let it run"]
pub struct Task<T> {
    outcome: Rc<RefCell<Outcome<T>>>,
    /// `None` once detached.
    owner: Option<(Rc<State>, u32)>,
}

/// Starts a task on the current reactor. If it panics, so does the call that steps the reactor.
pub fn spawn<T: 'static>(future: impl Future<Output = T> + 'static) -> Task<T> {
    let state = State::current();
    let outcome = Rc::new(RefCell::new(Outcome::Pending(None)));
    let vacate = Vacate(outcome.clone());
    let slot = state.tasks.insert(Box::pin(async move {
        let vacate = vacate;
        let value = future.await;
        if let Outcome::Pending(Some(joiner)) = vacate.0.replace(Outcome::Ready(value)) {
            joiner.wake();
        }
    }));
    Task { outcome, owner: Some((state, slot)) }
}

impl<T> Task<T> {
    /// Lets the task run until it ends, or its reactor does.
    pub fn detach(mut self) {
        self.owner = None;
    }

    /// Whether the task has ended.
    pub fn is_finished(&self) -> bool {
        !matches!(*self.outcome.borrow(), Outcome::Pending(_))
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match self.outcome.replace(Outcome::Gone) {
            Outcome::Ready(value) => Poll::Ready(value),
            Outcome::Pending(_) => {
                self.outcome.replace(Outcome::Pending(Some(cx.waker().clone())));
                Poll::Pending
            }
            Outcome::Gone => panic!("the task panicked, was awaited before, or lost its reactor"),
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        if let Some((state, slot)) = self.owner.take()
            && !self.is_finished()
        {
            state.enter(|| state.tasks.cancel(slot));
        }
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Task").field("finished", &self.is_finished()).finish()
    }
}

/// Lets the reactor's other tasks run before this one goes on.
pub async fn yield_now() {
    futures_lite::future::yield_now().await;
}
