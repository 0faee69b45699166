//! Files, read and written without blocking the reactor.

mod aio;
pub(crate) mod call;
pub(crate) mod op;

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::{fs, io};

use dma_buffer::Buf;
use rustix::fs::{OFlags, fcntl_getfl};

use self::op::{Carrier, Completion, FileOp};
use crate::blocking::Share;

/// The most helper threads that one file takes.
const HELPERS: usize = 16;

/// An open file on the current reactor: the simplest user of [`op::submit`], by which that is tested.
///
/// Transfers own their buffer and give it back, on failure too. Dropping one of these futures does
/// not stop the transfer; its buffer returns to the pool when the kernel has let go.
#[derive(Clone, Debug)]
pub struct File(Rc<Open>);

#[derive(Debug)]
struct Open {
    file: fs::File,
    carrier: Carrier,
}

impl File {
    /// Takes over `file`, which may be open for direct I/O.
    pub fn from_std(file: fs::File) -> io::Result<Self> {
        let direct = fcntl_getfl(&file)?.contains(OFlags::DIRECT);
        Ok(Self(Rc::new(Open { file, carrier: Carrier::best(direct, Share::new(HELPERS)?) })))
    }

    /// Reads into `buf`, and returns how many bytes came.
    pub async fn read_at(&self, buf: Buf, offset: u64) -> (io::Result<usize>, Buf) {
        self.transfer(buf, offset, |segments| FileOp::Read { offset, segments }).await
    }

    /// Writes from `buf`, and returns how many bytes went.
    pub async fn write_at(&self, buf: Buf, offset: u64) -> (io::Result<usize>, Buf) {
        self.transfer(buf, offset, |segments| FileOp::Write { offset, segments, durable: false })
            .await
    }

    async fn transfer(
        &self,
        buf: Buf,
        offset: u64,
        op: impl FnOnce(NonNull<[libc::iovec]>) -> FileOp,
    ) -> (io::Result<usize>, Buf) {
        // The kernel reads an offset of -1 as the file's own position.
        if i64::try_from(offset).is_err() {
            return (Err(io::Error::from_raw_os_error(libc::EINVAL)), buf);
        }
        let (start, iov_len) = (buf.as_non_null(), buf.len());
        let pending = Rc::new(Pending {
            open: self.0.clone(),
            segment: [libc::iovec { iov_base: start.as_ptr().cast(), iov_len }],
            buf: Cell::new(Some(buf)),
            result: Cell::new(None),
            waker: Cell::new(None),
        });
        let (fd, op) = (self.0.file.as_raw_fd(), op(NonNull::from(&pending.segment[..])));
        // SAFETY: `pending` owns the file, the list and the buffer, and yields the buffer only
        // after its completion.
        unsafe { op::submit(&self.0.carrier, fd, op, pending.clone(), 0) };
        let result = std::future::poll_fn(|cx| {
            pending.waker.set(Some(cx.waker().clone()));
            pending.result.take().map_or(Poll::Pending, Poll::Ready)
        });
        (result.await, pending.buf.take().expect("a transfer keeps its buffer"))
    }
}

struct Pending {
    open: Rc<Open>,
    segment: [libc::iovec; 1],
    buf: Cell<Option<Buf>>,
    result: Cell<Option<io::Result<usize>>>,
    waker: Cell<Option<Waker>>,
}

impl Completion for Pending {
    fn carrier(&self) -> &Carrier {
        &self.open.carrier
    }

    fn complete(self: Rc<Self>, _: usize, result: io::Result<usize>) {
        self.result.set(Some(result));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
