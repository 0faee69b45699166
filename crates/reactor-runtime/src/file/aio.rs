//! Linux's native asynchronous I/O.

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

/// Operations that the kernel holds at once. More wait their turn here.
const DEPTH: usize = 512;
const BATCH: usize = 128;

const IOCB_CMD_FDSYNC: u16 = 3;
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

pub(super) struct Aio {
    context: c_ulong,
    queued: VecDeque<iocb>,
    in_flight: usize,
    /// Signalled by each completion, which ends the reactor's sleep.
    notifier: Source<OwnedFd>,
}

impl Aio {
    pub(super) fn new(state: Rc<State>) -> io::Result<Self> {
        let notifier = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let notifier = Source::readable(state, notifier)?;
        let mut context: c_ulong = 0;
        // SAFETY: the kernel writes only `context`.
        if unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self { context, queued: VecDeque::new(), in_flight: 0, notifier })
    }

    /// # Safety
    ///
    /// As for [`submit`](super::op::submit).
    pub(super) unsafe fn start(&mut self, fd: RawFd, op: FileOp, key: usize) {
        // SAFETY: it is a struct of integers.
        let mut block: iocb = unsafe { std::mem::zeroed() };
        block.aio_data = key as u64;
        block.aio_fildes = fd as u32;
        block.aio_flags = IOCB_FLAG_RESFD;
        block.aio_resfd = self.notifier.get_ref().as_raw_fd() as u32;
        block.aio_lio_opcode = match op {
            FileOp::Read { .. } => IOCB_CMD_PREADV,
            FileOp::Write { .. } => IOCB_CMD_PWRITEV,
            FileOp::Sync => IOCB_CMD_FDSYNC,
        };
        if let FileOp::Read { offset, segments } | FileOp::Write { offset, segments, .. } = op {
            block.aio_buf = segments.as_ptr().expose_provenance() as u64;
            block.aio_nbytes = segments.len() as u64;
            block.aio_offset = offset as i64;
        }
        if let FileOp::Write { durable: true, .. } = op {
            block.aio_rw_flags = libc::RWF_DSYNC;
        }
        self.queued.push_back(block);
    }

    /// Submits a batch, and says whether there was one. What the kernel refuses goes to `done`.
    pub(super) fn flush(&mut self, done: &mut VecDeque<(usize, i64)>) -> bool {
        let count = self.queued.len().min(DEPTH - self.in_flight).min(BATCH);
        if count == 0 {
            return false;
        }
        let mut batch = [ptr::null_mut(); BATCH];
        for (pointer, block) in batch.iter_mut().zip(&mut self.queued) {
            *pointer = ptr::from_mut(block);
        }
        // SAFETY: the kernel copies the blocks, and what they point to is covered by `start`.
        let taken =
            unsafe { libc::syscall(libc::SYS_io_submit, self.context, count, batch.as_ptr()) };
        match usize::try_from(taken) {
            Ok(taken) => {
                self.queued.drain(..taken);
                self.in_flight += taken;
            }
            Err(_) => {
                let errno = io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
                if errno == libc::EAGAIN && self.in_flight > 0 {
                    return false;
                }
                let refused = self.queued.pop_front();
                done.extend(refused.map(|block| (block.aio_data as usize, -i64::from(errno))));
            }
        }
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
                self.context,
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
        unsafe { libc::syscall(libc::SYS_io_destroy, self.context) };
    }
}
