//! Raw file operations, and the record of those that the kernel still has.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Once;

use slab::Slab;

use super::aio::{Aio, Context};
use super::call::Call;
use crate::blocking::{Job, Share};
use crate::options::Backend;
use crate::state::State;

/// What carries out a file operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// The reactor's ring.
    Uring,
    /// Linux AIO, which is asynchronous only for direct I/O.
    Aio,
    /// Blocking calls on helper threads.
    Threads,
}

/// One file's use of an engine on the current reactor. What the engine declines goes to the file's
/// helper threads, so an operation fails only for a reason that lies in the file.
#[derive(Debug)]
pub struct Carrier {
    first_way: Cell<Way>,
    helpers: Share,
}

/// How an operation is being tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Ring,
    /// The reactor submits it to AIO, on condition that this need not wait.
    Aio,
    /// A helper does, and so is held up only until the device has it.
    AioByHelper,
    Call,
}

impl Carrier {
    /// Gets whatever `engine` needs, so that no operation fails for the lack of it.
    pub fn new(engine: Engine, helpers: Share) -> io::Result<Self> {
        let way = match engine {
            Engine::Uring if crate::backend() == Backend::Uring => Way::Ring,
            Engine::Uring => return Err(io::ErrorKind::Unsupported.into()),
            Engine::Aio => State::with(|state| state.files.open_aio(state)).map(|()| Way::Aio)?,
            Engine::Threads => Way::Call,
        };
        Ok(Self { first_way: way.into(), helpers })
    }

    /// With the best engine that can be had for a file opened with or without `O_DIRECT`.
    pub fn best(direct: bool, helpers: Share) -> Self {
        let engine = match crate::backend() {
            Backend::Uring => Engine::Uring,
            Backend::Epoll if direct => Engine::Aio,
            Backend::Epoll => Engine::Threads,
        };
        Self::new(engine, helpers.clone()).unwrap_or_else(|error| {
            static NOTICE: Once = Once::new();
            NOTICE.call_once(|| tracing::warn!("file I/O is on helper threads: {error}"));
            Self { first_way: Way::Call.into(), helpers }
        })
    }
}

/// One system call's worth of work. As with that call, a transfer may come up short.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "these are the arguments of preadv and pwritev2")]
pub enum FileOp {
    Read {
        offset: u64,
        segments: NonNull<[libc::iovec]>,
    },
    /// `durable` is `RWF_DSYNC`.
    Write {
        offset: u64,
        segments: NonNull<[libc::iovec]>,
        durable: bool,
    },
}

/// Whoever owns an operation's memory and wants its result.
pub trait Completion {
    /// The one with which it submits.
    fn carrier(&self) -> &Carrier;

    /// Called once for each operation, on its reactor and never from inside [`submit`].
    fn complete(self: Rc<Self>, token: usize, result: io::Result<usize>);
}

/// Starts `op` by the end of the current reactor's turn.
///
/// # Safety
///
/// `fd` must stay open, and the list of segments and their memory must stay valid and otherwise
/// unused (shared reads of a write's source aside), until `owner` is completed with `token`. It is
/// enough that `owner` owns them: it is leaked, not dropped, if that call never comes.
pub unsafe fn submit(
    carrier: &Carrier,
    fd: RawFd,
    op: FileOp,
    owner: Rc<dyn Completion>,
    token: usize,
) {
    State::with(|state| {
        let (files, way) = (&state.files, carrier.first_way.get());
        let key = files.ops.borrow_mut().insert(Flight { owner, token, fd, op, way });
        if let (Way::Ring, Some(uring)) = (way, state.driver.uring()) {
            // SAFETY: the caller's promise, and `ops` holds the owner until the completion.
            return unsafe { uring.start(fd, op, key) };
        }
        match (way, &mut *files.aio.borrow_mut()) {
            // SAFETY: as above.
            (Way::Aio, Some(aio)) => unsafe { aio.start(fd, op, key) },
            (_, aio) => {
                let context = aio.as_mut().filter(|_| way == Way::AioByHelper).map(Aio::lend);
                files.hand_over(key, context);
            }
        }
    });
}

struct Flight {
    owner: Rc<dyn Completion>,
    token: usize,
    fd: RawFd,
    op: FileOp,
    way: Way,
}

#[derive(Default)]
pub(crate) struct Files {
    ops: RefCell<Slab<Flight>>,
    aio: RefCell<Option<Aio>>,
    /// Keys and results, waiting for `reap`.
    done: RefCell<VecDeque<(usize, i64)>>,
}

impl Files {
    fn open_aio(&self, state: &State) -> io::Result<()> {
        if self.aio.borrow().is_none() {
            self.aio.replace(Some(Aio::new(state.to_rc())?));
        }
        Ok(())
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.ops.borrow().len()
    }

    /// Has a helper submit the operation to `context`, or without one carry it out.
    fn hand_over(&self, key: usize, context: Option<Context>) {
        let flight = &mut self.ops.borrow_mut()[key];
        flight.way = if context.is_some() { Way::AioByHelper } else { Way::Call };
        // SAFETY: `submit`'s contract, and no other attempt is under way. The context is not
        // destroyed while `ops` has anything.
        let call = unsafe { Call::new(flight.fd, flight.op, key, context) };
        flight.owner.carrier().helpers.add(Job::File(call));
    }

    /// A helper has been refused by the context that it was lent.
    pub(super) fn take_back_aio(&self) {
        self.aio.borrow_mut().iter_mut().for_each(Aio::take_back);
    }

    /// `result` is a count of bytes, or a negated error number.
    pub(crate) fn complete(&self, key: usize, result: i64) {
        if result < 0 && self.try_again(key, -result as i32) {
            return;
        }
        let Flight { owner, token, .. } = self.ops.borrow_mut().remove(key);
        let result = result.try_into().map_err(|_| io::Error::from_raw_os_error(-result as i32));
        owner.complete(token, result);
    }

    /// Goes on to the next way if `errno` may be the engine's rather than the file's. A ring gives
    /// `ECANCELED` when it cannot start a worker, and `EAGAIN` for what it cannot issue again. A file
    /// or device that cannot promise not to wait gives `EOPNOTSUPP`.
    #[cold]
    fn try_again(&self, key: usize, errno: i32) -> bool {
        use libc::{EAGAIN, ECANCELED, EINTR, ENOMEM, EOPNOTSUPP};
        let way = self.ops.borrow()[key].way;
        if way == Way::Call || !matches!(errno, EAGAIN | ECANCELED | EINTR | ENOMEM | EOPNOTSUPP) {
            return false;
        }
        if (way, errno) == (Way::Aio, EOPNOTSUPP) {
            self.ops.borrow()[key].owner.carrier().first_way.set(Way::AioByHelper);
        }
        let context = self.aio.borrow_mut().as_mut().filter(|_| way == Way::Aio).map(Aio::lend);
        self.hand_over(key, context);
        true
    }

    pub(crate) fn reap(&self) -> bool {
        if let Some(aio) = &mut *self.aio.borrow_mut() {
            aio.collect(&mut self.done.borrow_mut());
        }
        // Only those that are here now: a handler may start one that fails at once.
        let count = self.done.borrow().len();
        for _ in 0..count {
            // Taken out first, so that a handler's panic cannot lead to a second completion.
            let Some((key, result)) = self.done.borrow_mut().pop_front() else { break };
            self.complete(key, result);
        }
        count > 0
    }

    pub(crate) fn flush(&self) -> bool {
        let mut done = self.done.borrow_mut();
        self.aio.borrow_mut().as_mut().is_some_and(|aio| aio.flush(&mut done)) || !done.is_empty()
    }

    /// Gives up on what is in flight. Its memory may yet be written, so it is never freed.
    pub(crate) fn abandon(&self) {
        let (ops, aio) = (self.ops.take(), self.aio.take());
        if let count @ 1.. = ops.len() {
            // Before the log, whose subscriber may panic.
            std::mem::forget((ops, aio));
            tracing::warn!("{count} file operations did not finish; their buffers are leaked");
        }
    }
}

impl Drop for Files {
    /// A destructor may start an operation after the reactor's last turn.
    fn drop(&mut self) {
        self.abandon();
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::{Options, Reactor};

    struct Owner {
        carrier: Carrier,
        file: File,
        segment: [libc::iovec; 1],
        result: Cell<Option<Result<usize, Option<i32>>>>,
    }

    impl Completion for Owner {
        fn carrier(&self) -> &Carrier {
            &self.carrier
        }

        fn complete(self: Rc<Self>, _: usize, result: io::Result<usize>) {
            self.result.set(Some(result.map_err(|error| error.raw_os_error())));
        }
    }

    /// Has the kernel answer a write that was tried in `way` with `errno`, and gives its outcome.
    fn after(reactor: &Reactor, way: Way, errno: i32) -> (Result<usize, Option<i32>>, Rc<Owner>) {
        let owner = reactor.enter(|| {
            let owner = Rc::new(Owner {
                carrier: Carrier::new(Engine::Aio, Share::new(1).unwrap()).unwrap(),
                file: tempfile::tempfile().unwrap(),
                segment: [libc::iovec { iov_base: b"data".as_ptr() as *mut _, iov_len: 4 }],
                result: Cell::new(None),
            });
            let (fd, segments) = (owner.file.as_raw_fd(), NonNull::from(&owner.segment[..]));
            let op = FileOp::Write { offset: 1, segments, durable: false };
            let flight = Flight { owner: owner.clone(), token: 0, fd, op, way };
            State::with(|state| {
                let key = state.files.ops.borrow_mut().insert(flight);
                state.files.complete(key, (-errno).into());
            });
            owner
        });
        let start = Instant::now();
        while owner.result.get().is_none() {
            reactor.step();
            std::thread::yield_now();
            assert!(start.elapsed() < Duration::from_secs(60), "{way:?} lost it after {errno}");
        }
        (owner.result.get().unwrap(), owner)
    }

    #[test]
    fn what_an_engine_declines_is_done_by_a_helper_and_a_real_error_is_not_tried_again() {
        use libc::{EAGAIN, ECANCELED, EINTR, EIO, ENOMEM, ENOSPC, EOPNOTSUPP};
        let reactor = Reactor::new(&Options::new()).unwrap();
        for way in [Way::Ring, Way::Aio, Way::AioByHelper] {
            for errno in [EAGAIN, ECANCELED, EINTR, ENOMEM, EOPNOTSUPP] {
                let ((result, owner), mut found) = (after(&reactor, way, errno), [9; 5]);
                owner.file.read_exact_at(&mut found, 0).unwrap();
                assert_eq!((result, &found), (Ok(4), b"\0data"), "{way:?}, {errno}");
                let has_learnt = owner.carrier.first_way.get() == Way::AioByHelper;
                assert_eq!(has_learnt, (way, errno) == (Way::Aio, EOPNOTSUPP));
            }
            for errno in [EIO, ENOSPC] {
                assert_eq!(after(&reactor, way, errno).0, Err(Some(errno)));
            }
        }
        assert_eq!(after(&reactor, Way::Call, ENOMEM).0, Err(Some(ENOMEM)));
    }
}
