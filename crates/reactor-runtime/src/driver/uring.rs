//! Readiness and file I/O through one io_uring.
//!
//! The kernel defers its share of the work until this thread asks, and raises a flag in shared
//! memory when there is some. So watching it takes no system call and no interrupt.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use dma_buffer::Pool;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};

use super::Event;
use super::fixed::FixedBuffers;
use crate::file::op::FileOp;

const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 2048;

/// Set in the user data of a file operation; the rest is its key. A source's is its key alone.
const FILE_OP: u64 = 1 << 63;
const IGNORED: u64 = u64::MAX;

pub(crate) struct Uring {
    ring: RefCell<IoUring>,
    /// Entries that found the queue full while the kernel was short of memory.
    overflow: RefCell<VecDeque<squeue::Entry>>,
    fixed: RefCell<FixedBuffers>,
    notifier: OnceCell<OwnedFd>,
}

impl Uring {
    pub(super) fn new(pool: &Pool) -> io::Result<Self> {
        let ring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        Ok(Self {
            ring: RefCell::new(ring),
            overflow: RefCell::default(),
            fixed: RefCell::new(FixedBuffers::new(pool.clone())),
            notifier: OnceCell::new(),
        })
    }

    pub(super) fn watch(&self, fd: RawFd, interest: EventFlags, key: usize) {
        let poll = opcode::PollAdd::new(Fd(fd), interest.bits()).multi(true).build();
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(poll.user_data(key as u64)) };
    }

    /// Takes effect at once, since a poll keeps its socket open.
    pub(super) fn unwatch(&self, key: usize) {
        // SAFETY: a cancellation refers to no memory.
        unsafe { self.push(opcode::AsyncCancel::new(key as u64).build().user_data(IGNORED)) };
        self.flush();
    }

    /// # Safety
    ///
    /// As for [`submit`](crate::file::op::submit).
    pub(crate) unsafe fn start(&self, fd: RawFd, op: FileOp, key: usize) {
        let fd = Fd(fd);
        let entry = match op {
            FileOp::Read { offset, segments } => {
                // SAFETY: the caller keeps the list valid.
                match self.shape(unsafe { segments.as_ref() }) {
                    Shape::Fixed(at, len, index) => {
                        opcode::ReadFixed::new(fd, at, len, index).offset(offset).build()
                    }
                    Shape::Plain(at, len) => opcode::Read::new(fd, at, len).offset(offset).build(),
                    Shape::List(at, count) => {
                        opcode::Readv::new(fd, at, count).offset(offset).build()
                    }
                }
            }
            FileOp::Write { offset, segments, durable } => {
                let flags = if durable { libc::RWF_DSYNC } else { 0 };
                // SAFETY: the caller keeps the list valid.
                match self.shape(unsafe { segments.as_ref() }) {
                    Shape::Fixed(at, len, index) => opcode::WriteFixed::new(fd, at, len, index)
                        .offset(offset)
                        .rw_flags(flags)
                        .build(),
                    Shape::Plain(at, len) => {
                        opcode::Write::new(fd, at, len).offset(offset).rw_flags(flags).build()
                    }
                    Shape::List(at, count) => {
                        opcode::Writev::new(fd, at, count).offset(offset).rw_flags(flags).build()
                    }
                }
            }
        };
        // SAFETY: the caller keeps the memory valid until the completion.
        unsafe { self.push(entry.user_data(FILE_OP | key as u64)) };
    }

    fn shape(&self, segments: &[libc::iovec]) -> Shape {
        let [one] = segments else { return Shape::List(segments.as_ptr(), segments.len() as u32) };
        let (at, len) = (one.iov_base.cast(), one.iov_len.try_into().unwrap_or(u32::MAX));
        match self.fixed.borrow_mut().index_of(&self.ring.borrow(), one) {
            Some(index) => Shape::Fixed(at, len, index),
            None => Shape::Plain(at, len),
        }
    }

    /// # Safety
    ///
    /// Whatever the entry points to must stay valid until its completion.
    unsafe fn push(&self, entry: squeue::Entry) {
        if self.ring.borrow_mut().submission().is_full() {
            self.flush();
        }
        let mut overflow = self.overflow.borrow_mut();
        // SAFETY: the caller's promise.
        let push = || unsafe { self.ring.borrow_mut().submission().push(&entry) };
        if !overflow.is_empty() || push().is_err() {
            overflow.push_back(entry);
        }
    }

    pub(super) fn flush(&self) -> bool {
        let mut ring = self.ring.borrow_mut();
        if ring.submission().is_empty() && self.overflow.borrow().is_empty() {
            return false;
        }
        enter(&mut ring);
        let (mut overflow, mut queue) = (self.overflow.borrow_mut(), ring.submission());
        // SAFETY: these were given to `push`, under its contract.
        while overflow.front().is_some_and(|entry| unsafe { queue.push(entry) }.is_ok()) {
            overflow.pop_front();
        }
        true
    }

    pub(super) fn collect(&self, events: &mut Vec<Event>) {
        let mut ring = self.ring.borrow_mut();
        let queue = ring.submission();
        let kernel_has_work = queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if kernel_has_work {
            enter(&mut ring);
        }
        for entry in ring.completion() {
            let (data, result) = (entry.user_data(), entry.result());
            if data & FILE_OP == 0 {
                let source = data as usize;
                // After a failed poll, the owner's next call finds out what is wrong.
                let flags = u32::try_from(result)
                    .map_or(EventFlags::IN | EventFlags::OUT, EventFlags::from_bits_retain);
                events.push(Event::Ready { source, flags });
                if !cqueue::more(entry.flags()) {
                    events.push(Event::Disarmed { source });
                }
            } else if data != IGNORED {
                events.push(Event::FileDone { op: (data & !FILE_OP) as usize, result });
            }
        }
    }

    pub(super) fn sleep(&self, timeout: Option<Duration>) {
        let timeout = timeout.map(Timespec::from);
        let args = timeout.as_ref().map_or(SubmitArgs::new(), |at| SubmitArgs::new().timespec(at));
        // A timeout and a signal are both reported as errors, and both only end the wait.
        let _ = self.ring.borrow().submitter().submit_with_args(1, &args);
    }

    /// The ring's own descriptor does not signal deferred work on every kernel; an eventfd does.
    pub(super) fn descriptor(&self) -> io::Result<BorrowedFd<'_>> {
        if let Some(notifier) = self.notifier.get() {
            return Ok(notifier.as_fd());
        }
        // It starts signalled, for whatever happened before it was registered.
        let notifier = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.ring.borrow().submitter().register_eventfd(notifier.as_raw_fd())?;
        Ok(self.notifier.get_or_init(|| notifier).as_fd())
    }

    pub(super) fn reset_descriptor(&self) {
        if let Some(notifier) = self.notifier.get() {
            // It fails when the count is already zero.
            let _ = rustix::io::read(notifier, &mut [0; 8]);
        }
    }
}

enum Shape {
    Fixed(*mut u8, u32, u16),
    Plain(*mut u8, u32),
    List(*const libc::iovec, u32),
}

/// Submits what is queued and runs the kernel's deferred work. Entries that a signal or a shortage
/// of memory leaves behind go with the next call.
fn enter(ring: &mut IoUring) {
    let queued = ring.submission().len() as u32;
    // SAFETY: no argument is passed, and the entries were queued under `push`'s contract.
    let _ = unsafe { ring.submitter().enter::<()>(queued, 0, EnterFlags::GETEVENTS.bits(), None) };
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn ring() -> Option<Uring> {
        let ring = Uring::new(&Pool::new(4096));
        if ring.is_err() {
            writeln!(io::stderr(), "full rings: not checked without io_uring").unwrap();
        }
        ring.ok()
    }

    fn nothing(key: u32) -> squeue::Entry {
        opcode::Nop::new().build().user_data(FILE_OP | u64::from(key))
    }

    /// Turns as a reactor does until that would sleep. All `count` operations must have ended, once.
    fn assert_all_end(uring: &Uring, count: u32) {
        let mut events = Vec::new();
        loop {
            let before = events.len();
            uring.collect(&mut events);
            if !uring.flush() && events.len() == before {
                break;
            }
        }
        let key = |event: &Event| match *event {
            Event::FileDone { op, result: 0 } => op as u32,
            _ => panic!("an event that nothing asked for"),
        };
        let mut keys: Vec<_> = events.iter().map(key).collect();
        keys.sort_unstable();
        assert!(keys == Vec::from_iter(0..count), "{} of {count} have ended", keys.len());
    }

    #[test]
    fn entries_that_found_the_queue_full_go_on_once_it_is_empty() {
        let Some(uring) = ring() else { return };
        uring.overflow.borrow_mut().extend((0..3 * SUBMISSIONS).map(nothing));
        assert_all_end(&uring, 3 * SUBMISSIONS);
    }

    #[test]
    fn more_completions_than_the_queue_holds_all_arrive() {
        let Some(uring) = ring() else { return };
        // SAFETY: they refer to no memory.
        (0..3 * COMPLETIONS).for_each(|key| unsafe { uring.push(nothing(key)) });
        assert_all_end(&uring, 3 * COMPLETIONS);
    }
}
