//! A reactor's slots: the free ones, and those whose completion is still to be announced.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;

use super::fan_out::Parent;
use super::ticket::Stub;
use super::{Io, Op, Request, Slot};
use crate::error::IoError;

#[derive(Default)]
#[expect(clippy::vec_box, reason = "a slot keeps its address")]
pub(crate) struct Home {
    free: RefCell<Vec<Box<Slot>>>,
    completed: RefCell<Vec<Box<Slot>>>,
    announcer: OnceCell<Waker>,
    /// The reactor has gone, so nobody is left to tell.
    closed: Cell<bool>,
    pub(super) parents: RefCell<Slab<Parent>>,
    pub(super) tickets: RefCell<Slab<Stub>>,
}

impl Home {
    pub(crate) fn current() -> Rc<Self> {
        reactor_runtime::internal::local(|| {
            let home = Rc::new(Self::default());
            reactor_runtime::spawn(Announcer(home.clone()).run()).detach();
            home
        })
    }

    #[inline]
    pub(crate) fn io(self: &Rc<Self>, op: Op, lba: u64, blocks: u64) -> Io {
        let free = self.free.borrow_mut().pop();
        let mut slot = free.unwrap_or_else(|| self.new_slot());
        (slot.op, slot.request) = (op, Request::new(lba, blocks));
        Io::from_slot(slot)
    }

    #[cold]
    fn new_slot(self: &Rc<Self>) -> Box<Slot> {
        Box::new(Slot {
            op: Op::Flush,
            request: Request::new(0, 0),
            result: Ok(()),
            segments: Default::default(),
            bufs: Vec::with_capacity(1),
            frames: Vec::new(),
            parent: None,
            home: self.clone(),
        })
    }

    #[inline]
    pub(super) fn complete(mut slot: Box<Slot>, result: Result<(), IoError>) {
        let home = slot.home.clone();
        if slot.frames.is_empty() || home.closed.get() {
            return home.retire(slot, result);
        }
        slot.result = result;
        let mut completed = home.completed.borrow_mut();
        completed.push(slot);
        if completed.len() == 1
            && let Some(announcer) = home.announcer.get()
        {
            announcer.wake_by_ref();
        }
    }

    fn retire(&self, mut slot: Box<Slot>, result: Result<(), IoError>) {
        slot.segments.clear();
        slot.bufs.clear();
        let parent = slot.parent.take();
        if self.closed.get() {
            slot.frames.drain(..).rev().for_each(|frame| frame.hook.abandoned(frame.tag));
        } else {
            self.free.borrow_mut().push(slot);
        }
        if let Some(parent) = parent {
            self.child_done(parent, result);
        }
    }
}

/// The task that calls hooks, a batch at a time.
struct Announcer(Rc<Home>);

impl Announcer {
    async fn run(self) {
        let home = &*self.0;
        let mut batch = Vec::new();
        poll_fn(|cx| {
            home.announcer.get_or_init(|| cx.waker().clone());
            std::mem::swap(&mut batch, &mut *home.completed.borrow_mut());
            for slot in batch.drain(..) {
                let result = slot.result;
                Io::from_slot(slot).pass_up(result);
            }
            Poll::<()>::Pending
        })
        .await;
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        let home = &*self.0;
        home.closed.set(true);
        for slot in home.completed.take() {
            home.retire(slot, Err(IoError::Aborted));
        }
        // Each slot refers to the home, which would otherwise never be freed.
        home.free.take();
    }
}
