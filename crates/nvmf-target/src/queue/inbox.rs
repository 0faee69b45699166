//! Where disks and tasks leave a queue's finished commands.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Waker};

use bdev_core::{Hook, Io, IoError};
use nvme_spec::Status;

use super::Tag;

pub(super) enum Done {
    /// One request to a disk, with its buffer.
    Io(Io, Result<(), IoError>),
    /// Several requests to disks.
    Disk(Result<(), IoError>),
    /// A status and a result, to be sent as they are.
    Status(Status, u64),
}

#[derive(Default)]
pub(super) struct Inbox {
    done: RefCell<VecDeque<(Tag, Done)>>,
    waker: Cell<Option<Waker>>,
}

impl Inbox {
    #[inline]
    pub(super) fn put(&self, tag: Tag, done: Done) {
        self.done.borrow_mut().push_back((tag, done));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// If there is nothing, the task is woken when there is.
    #[inline]
    pub(super) fn take(&self, cx: &mut Context<'_>) -> Option<(Tag, Done)> {
        let next = self.done.borrow_mut().pop_front();
        if next.is_none() {
            self.waker.set(Some(cx.waker().clone()));
        }
        next
    }
}

impl Hook for Inbox {
    fn completed(self: Rc<Self>, io: Io, tag: u64, result: Result<(), IoError>) {
        self.put(tag as Tag, Done::Io(io, result));
    }
}
