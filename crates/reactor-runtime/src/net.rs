//! TCP on the current reactor.
//!
//! The reactor learns when a socket is ready, and the bytes move in plain non-blocking calls. The
//! kernel never holds a caller's buffer after a call returns, so any future here can be dropped
//! without loss.

pub(crate) mod internal;
pub(crate) mod nic;

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{self, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::task::{Context, Poll};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};
use socket2::{Domain, Socket, Type};

use crate::driver::{Direction, Source};
use crate::state::State;

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;

fn socket_for(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

/// A listening socket.
pub struct TcpListener(Source<net::TcpListener>);

impl TcpListener {
    /// Listens on `address`. An IPv6 listener takes no IPv4 connections, so the two wildcards can
    /// share a port.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = socket_for(address)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Ok(Self(Source::readable(State::current(), socket.into())?))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.get_ref().local_addr()
    }

    /// The next connection. It belongs to no reactor until [`TcpStream::from_std`] is called.
    pub async fn accept(&self) -> io::Result<(net::TcpStream, SocketAddr)> {
        poll_fn(|cx| self.0.poll_io(cx, Direction::Read, net::TcpListener::accept)).await
    }
}

impl AsFd for TcpListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

impl Drop for TcpListener {
    fn drop(&mut self) {
        // Frees the port now, whoever else still holds the socket: a ring, or a forked child.
        let _ = rustix::net::shutdown(self.as_fd(), rustix::net::Shutdown::Both);
    }
}

struct Connection {
    socket: net::TcpStream,
    /// An error that busy polling took from the socket, which now looks merely closed.
    unreported: Cell<Option<Errno>>,
}

impl Connection {
    /// The outcome of a call that has received `count` bytes.
    #[inline]
    fn received(&self, count: usize) -> io::Result<usize> {
        match (count == 0).then(|| self.unreported.take()).flatten() {
            Some(cause) => Err(cause.into()),
            None => Ok(count),
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// A connection. One task may read it while another writes.
pub struct TcpStream(Source<Rc<Connection>>);

impl TcpStream {
    /// Connects to `address`.
    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        internal::connect_with(address, |_| Ok(())).await
    }

    /// Moves a connection onto the current reactor.
    pub fn from_std(stream: net::TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Self::watch(stream)
    }

    fn watch(socket: net::TcpStream) -> io::Result<Self> {
        let connection = Rc::new(Connection { socket, unreported: Cell::new(None) });
        Ok(Self(Source::duplex(State::current(), connection)?))
    }

    /// The socket, for its addresses and options.
    pub fn get_ref(&self) -> &net::TcpStream {
        &self.0.get_ref().socket
    }

    /// Reads what has arrived. Zero bytes mean that the peer has closed its side.
    pub async fn read(&self, buf: &mut [u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_read(cx, &mut [IoSliceMut::new(buf)])).await
    }

    /// Writes as much as the socket has room for.
    pub async fn write(&self, buf: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_write(cx, &[IoSlice::new(buf)])).await
    }

    /// [`read`](Self::read), into several buffers.
    pub fn poll_read(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_io(cx, Direction::Read, |socket| {
            let (control, flags) = (&mut RecvAncillaryBuffer::default(), RecvFlags::empty());
            let count = match bufs {
                [one] => rustix::net::recv(socket, &mut **one, flags)?.0,
                _ => rustix::net::recvmsg(socket, bufs, control, flags)?.bytes,
            };
            let count = socket.received(count)?;
            // A short read has emptied the socket, which saves the call that would say so.
            if count < bufs.iter().map(|buf| buf.len()).sum() {
                self.0.drained(Direction::Read);
            }
            Ok(count)
        })
    }

    /// [`write`](Self::write), from up to 1,024 buffers.
    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_io(cx, Direction::Write, |socket| {
            let (control, flags) = (&mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
            Ok(match bufs {
                [one] => rustix::net::send(socket, one, flags)?,
                _ => rustix::net::sendmsg(socket, bufs, control, flags)?,
            })
        })
    }
}

impl fmt::Debug for TcpListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.get_ref().fmt(f)
    }
}

impl fmt::Debug for TcpStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get_ref().fmt(f)
    }
}
