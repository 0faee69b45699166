//! A file operation on a helper thread.

use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;

use super::aio::Context;
use super::op::FileOp;
use crate::mailbox::Handle;
use crate::state::State;

pub(crate) struct Call {
    fd: RawFd,
    op: FileOp,
    key: usize,
    context: Option<Context>,
    reactor: Handle,
}

// SAFETY: under `new`'s contract, the reactor leaves the memory alone until the call is done.
unsafe impl Send for Call {}

impl Call {
    /// The current reactor's operation `key`, to be submitted to `context` if that will take it.
    ///
    /// # Safety
    ///
    /// As for [`submit`](super::op::submit), and the context must last until the completion.
    pub(super) unsafe fn new(fd: RawFd, op: FileOp, key: usize, context: Option<Context>) -> Self {
        Self { fd, op, key, context, reactor: Handle::current() }
    }

    pub(crate) fn run(self) {
        let Self { fd, op, key, context, .. } = self;
        // SAFETY: `new`'s contract.
        if context.is_some_and(|context| unsafe { context.submit_patiently(fd, op, key) }) {
            return;
        }
        let result = loop {
            match self.attempt() {
                result if result == -i64::from(libc::EINTR) => {}
                result => break result,
            }
        };
        self.reactor.post(move || {
            State::with(|state| {
                if context.is_some() {
                    state.files.take_back_aio();
                }
                state.files.complete(key, result);
            });
        });
    }

    fn attempt(&self) -> i64 {
        let list = |list: NonNull<[libc::iovec]>| (list.as_ptr().cast(), list.len() as libc::c_int);
        // SAFETY: `new`'s contract.
        let result = unsafe {
            match self.op {
                FileOp::Read { offset, segments } => {
                    let (at, count) = list(segments);
                    libc::preadv(self.fd, at, count, offset as libc::off_t)
                }
                FileOp::Write { offset, segments, durable } => {
                    let (at, count) = list(segments);
                    let flags = if durable { libc::RWF_DSYNC } else { 0 };
                    libc::pwritev2(self.fd, at, count, offset as libc::off_t, flags)
                }
            }
        };
        match result {
            -1 => -i64::from(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
            count => count as i64,
        }
    }
}
