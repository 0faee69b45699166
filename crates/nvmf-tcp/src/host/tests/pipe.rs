//! A connection in memory, which can be made slow, full or short of buffers.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::{fmt, future};

use nvme_host::ErrorKind;
use nvme_host::internal::{Link, Opening, QueueSpec, Transport, error};

use crate::host::connection::{Connection, Stream};
use crate::wire::Socket;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum HostEnd {
    #[default]
    Open,
    Closed,
    Aborted,
}

#[derive(Default)]
pub(super) struct Wires {
    pub(super) to_target: Vec<u8>,
    pub(super) to_host: VecDeque<u8>,
    pub(super) host: HostEnd,
    pub(super) target_closed: bool,
    /// How many more bytes it takes from the host, if there is a limit.
    pub(super) window: Option<usize>,
    /// Each call moves from one byte to this many, and some writes fail for lack of buffers.
    pub(super) trickle: Option<(usize, fastrand::Rng)>,
    pub(super) writes: usize,
    pub(super) shortages: usize,
    waker: Option<Waker>,
}

impl Wires {
    fn allowance(&mut self) -> usize {
        self.trickle.as_mut().map_or(usize::MAX, |(most, rng)| rng.usize(1..=*most))
    }
}

#[derive(Clone, Default)]
pub(super) struct Pipe(Arc<Mutex<Wires>>);

impl Pipe {
    pub(super) fn wires(&self) -> MutexGuard<'_, Wires> {
        self.0.lock().unwrap()
    }

    /// Changes something that the host may be waiting for.
    pub(super) fn signal(&self, change: impl FnOnce(&mut Wires)) {
        let mut wires = self.wires();
        change(&mut wires);
        if let Some(waker) = wires.waker.take() {
            waker.wake();
        }
    }
}

struct HostSocket(Pipe);

impl Socket for HostSocket {
    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut wires = self.0.wires();
        if wires.to_host.is_empty() && !wires.target_closed {
            wires.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let most = wires.allowance().min(wires.to_host.len());
        let count = (&wires.to_host.make_contiguous()[..most]).read_vectored(bufs)?;
        wires.to_host.drain(..count);
        Poll::Ready(Ok(count))
    }

    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let mut wires = self.0.wires();
        if wires.window == Some(0) {
            wires.waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        if wires.trickle.as_mut().is_some_and(|(_, rng)| rng.u8(..64) == 0) {
            wires.shortages += 1;
            return Poll::Ready(Err(rustix::io::Errno::NOBUFS.into()));
        }
        let (most, mut count) = (wires.allowance().min(wires.window.unwrap_or(usize::MAX)), 0);
        for buf in bufs {
            let piece = &buf[..buf.len().min(most - count)];
            wires.to_target.extend_from_slice(piece);
            count += piece.len();
        }
        wires.window = wires.window.map(|window| window - count);
        wires.writes += 1;
        Poll::Ready(Ok(count))
    }
}

impl Stream for HostSocket {
    fn abort(&self) {
        self.0.wires().host = HostEnd::Aborted;
    }
}

impl Drop for HostSocket {
    fn drop(&mut self) {
        if let Ok(mut wires) = self.0.0.lock()
            && wires.host == HostEnd::Open
        {
            wires.host = HostEnd::Closed;
        }
    }
}

/// Where new connections wait for the target. `None` while it is not listening.
pub(super) type Listener = Arc<Mutex<Option<Vec<Pipe>>>>;

pub(super) struct Dialer {
    pub(super) listener: Listener,
    pub(super) digests: u8,
}

impl Transport for Dialer {
    fn open(&self, spec: QueueSpec) -> Opening {
        let opened = self.listener.lock().unwrap().as_mut().map(|backlog| {
            let pipe = Pipe::default();
            backlog.push(pipe.clone());
            Box::new(Connection::new(HostSocket(pipe), spec, self.digests)) as Box<dyn Link>
        });
        Box::pin(future::ready(opened.ok_or_else(|| error(ErrorKind::Unreachable, "it is down"))))
    }
}

impl fmt::Display for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the mock")
    }
}
