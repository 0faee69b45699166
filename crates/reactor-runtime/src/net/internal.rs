//! What NVMe/TCP needs of a stream beyond its public methods.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::task::{Context, Poll};

use rustix::net::RecvFlags;

use super::{Connection, TcpStream, socket_for};
use crate::driver::Direction;

/// [`TcpStream::connect`], with a chance to set options before the first packet.
pub async fn connect_with(
    address: SocketAddr,
    prepare: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
) -> io::Result<TcpStream> {
    let socket = socket_for(address)?;
    prepare(socket.as_fd())?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    let stream = TcpStream::watch(socket.into())?;
    let outcome = |connection: &Rc<Connection>| match connection.socket.peer_addr() {
        Ok(_) => Ok(()),
        Err(_) => Err(connection.socket.take_error()?.unwrap_or(io::ErrorKind::WouldBlock.into())),
    };
    poll_fn(|cx| stream.0.poll_io(cx, Direction::Write, outcome)).await?;
    Ok(stream)
}

/// Shows what a read would bring, and leaves it to be read.
pub fn poll_peek(
    stream: &TcpStream,
    cx: &mut Context<'_>,
    buf: &mut [u8],
) -> Poll<io::Result<usize>> {
    stream.0.poll_io(cx, Direction::Read, |socket| {
        socket.received(rustix::net::recv(socket, buf, RecvFlags::PEEK)?.0)
    })
}
