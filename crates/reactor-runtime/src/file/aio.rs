//! Linux's native asynchronous I/O.
//!
//! Submitting can wait: for a file's lock, for its blocks to be allocated, or for a device that is
//! suspended. So the reactor submits with `RWF_NOWAIT`, and leaves what that refuses to a helper.
//! A write still waits for a frozen file system, since `aio_write` does so before it heeds the flag.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::{io, ptr};

use libc::{c_long, c_ulong, iocb};
use rustix::event::{EventfdFlags, eventfd};

use super::op::FileOp;
use crate::driver::Source;
use crate::state::State;

/// The kernel holds at least this many operations at once, and refuses more than it can.
const DEPTH: usize = 512;
const BATCH: usize = 128;

const IOCB_CMD_PREADV: u16 = 7;
const IOCB_CMD_PWRITEV: u16 = 8;
const IOCB_FLAG_RESFD: u32 = 1;

/// `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy)]
struct IoEvent {
    data: u64,
    obj: u64,
    res: i64,
    res2: i64,
}

/// Where operations are submitted, from any thread.
#[derive(Clone, Copy)]
pub(super) struct Context {
    id: c_ulong,
    notifier: RawFd,
}

impl Context {
    fn block(self, fd: RawFd, op: FileOp, key: usize) -> iocb {
        // SAFETY: it is a struct of integers.
        let mut block: iocb = unsafe { std::mem::zeroed() };
        block.aio_data = key as u64;
        block.aio_fildes = fd as u32;
        block.aio_flags = IOCB_FLAG_RESFD;
        block.aio_resfd = self.notifier as u32;
        block.aio_lio_opcode = match op {
            FileOp::Read { .. } => IOCB_CMD_PREADV,
            FileOp::Write { .. } => IOCB_CMD_PWRITEV,
        };
        let (FileOp::Read { offset, segments } | FileOp::Write { offset, segments, .. }) = op;
        block.aio_buf = segments.as_ptr().expose_provenance() as u64;
        block.aio_nbytes = segments.len() as u64;
        block.aio_offset = offset as i64;
        if let FileOp::Write { durable: true, .. } = op {
            block.aio_rw_flags = libc::RWF_DSYNC;
        }
        block
    }

    /// Returns how many the kernel took, or why it refused the first.
    ///
    /// # Safety
    ///
    /// The blocks must be valid for this call, and what they point to until their completion.
    unsafe fn submit(self, blocks: &[*mut iocb]) -> Result<usize, i32> {
        // SAFETY: the caller's promise.
        match unsafe { libc::syscall(libc::SYS_io_submit, self.id, blocks.len(), blocks.as_ptr()) }
        {
            taken @ 1.. => Ok(taken as usize),
            _ => Err(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
        }
    }

    /// Submits one operation, however long that takes, and says whether the kernel took it.
    ///
    /// # Safety
    ///
    /// As for [`submit`](super::op::submit), and the context must last until the completion.
    pub(super) unsafe fn submit_patiently(self, fd: RawFd, op: FileOp, key: usize) -> bool {
        let mut block = self.block(fd, op, key);
        // SAFETY: the caller's promise.
        unsafe { self.submit(&[&raw mut block]) }.is_ok()
    }
}

pub(super) struct Aio {
    context: Context,
    queued: VecDeque<iocb>,
    /// The operations that the kernel has, or that helpers are to give it.
    in_flight: usize,
    /// Signalled by each completion, which ends the reactor's sleep.
    _notifier: Source<OwnedFd>,
}

impl Aio {
    pub(super) fn new(state: Rc<State>) -> io::Result<Self> {
        Self::set_up(state).map_err(|cause| {
            let remedy = match cause.raw_os_error() {
                Some(libc::EMFILE) => "; raise the limit on open files (`ulimit -n`)",
                Some(libc::EAGAIN) => "; raise the sysctl `fs.aio-max-nr`",
                _ => "",
            };
            io::Error::new(cause.kind(), format!("cannot set up Linux AIO: {cause}{remedy}"))
        })
    }

    fn set_up(state: Rc<State>) -> io::Result<Self> {
        let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mut context = Context { id: 0, notifier: notifier.as_raw_fd() };
        let _notifier = Source::readable(state, notifier)?;
        // SAFETY: the kernel writes only the id.
        if unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context.id) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { context, queued: VecDeque::new(), in_flight: 0, _notifier })
    }

    /// # Safety
    ///
    /// As for [`submit`](super::op::submit).
    pub(super) unsafe fn start(&mut self, fd: RawFd, op: FileOp, key: usize) {
        let mut block = self.context.block(fd, op, key);
        block.aio_rw_flags |= libc::RWF_NOWAIT;
        self.queued.push_back(block);
    }

    /// The context, for a helper to submit one operation to.
    pub(super) fn lend(&mut self) -> Context {
        self.in_flight += 1;
        self.context
    }

    /// That operation was refused.
    pub(super) fn take_back(&mut self) {
        self.in_flight -= 1;
    }

    /// Submits a batch, and says whether there was one. What the kernel refuses goes to `done`.
    pub(super) fn flush(&mut self, done: &mut VecDeque<(usize, i64)>) -> bool {
        let count = self.queued.len().min(BATCH);
        if count == 0 {
            return false;
        }
        let mut batch = [ptr::null_mut(); BATCH];
        for (pointer, block) in batch.iter_mut().zip(&mut self.queued) {
            *pointer = ptr::from_mut(block);
        }
        let mut next = 0;
        while next < count {
            // SAFETY: the kernel copies the blocks, and what they point to is covered by `start`.
            match unsafe { self.context.submit(&batch[next..count]) } {
                Ok(taken) => {
                    self.in_flight += taken;
                    next += taken;
                }
                Err(errno) => {
                    // SAFETY: the queue has not changed since it gave the pointer.
                    done.push_back((unsafe { (*batch[next]).aio_data } as usize, (-errno).into()));
                    next += 1;
                }
            }
        }
        self.queued.drain(..count);
        true
    }

    pub(super) fn collect(&mut self, done: &mut VecDeque<(usize, i64)>) {
        if self.in_flight == 0 {
            return;
        }
        let mut events = [MaybeUninit::<IoEvent>::uninit(); BATCH];
        let no_wait = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the kernel writes at most `BATCH` events.
        let count = unsafe {
            let (least, into): (c_long, _) = (0, events.as_mut_ptr());
            libc::syscall(
                libc::SYS_io_getevents,
                self.context.id,
                least,
                BATCH,
                into,
                &raw const no_wait,
            )
        };
        for event in &events[..count.try_into().unwrap_or(0)] {
            // SAFETY: the kernel filled in that many.
            let event = unsafe { event.assume_init() };
            done.push_back((event.data as usize, event.res));
            self.in_flight -= 1;
        }
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        // SAFETY: the context is this value's own.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context.id) };
    }
}
