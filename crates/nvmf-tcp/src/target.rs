//! The target's side: listening, and handing each connection to a reactor.

mod connection;
mod endpoint;
mod inbound;
mod outbound;
mod sip;
#[cfg(test)]
pub(crate) mod tests;
mod watch;

use std::io;
use std::net::{self, IpAddr, SocketAddr};
use std::time::Duration;

use futures_lite::future::or;
use nvme_spec::discovery::TransportType;
use nvmf_target::internal::{Acceptor, Admission, Limits, Port};
use nvmf_target::{Listener, Target};
use reactor_runtime::internal::NapiId;
use reactor_runtime::net::{TcpListener, TcpStream};
use reactor_runtime::time;
use socket2::{SockRef, TcpKeepalive};

pub(crate) use self::connection::{Stream, serve as serve_stream};
use crate::SocketOptions;

/// Writes up to this size come with their command, and need no round trip for an R2T.
const IN_CAPSULE_LEN: usize = 16 << 10;
/// The pause after a failed accept. Without descriptors, it would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// Finds dead hosts that asked for no NVMe keep-alive.
const PROBES: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// Settings for [`listen`]. A limit that the target cannot offer becomes the nearest that it can.
#[derive(Clone, Debug)]
#[must_use]
pub struct ListenOptions {
    advertised: Option<IpAddr>,
    limits: Limits,
    sockets: SocketOptions,
}

impl Default for ListenOptions {
    fn default() -> Self {
        let limits = Limits { in_capsule_len: IN_CAPSULE_LEN, ..Limits::MOST };
        Self { advertised: None, limits, sockets: SocketOptions::new() }
    }
}

impl ListenOptions {
    /// Discovery gives the listener's own address, or for a wildcard the one that the host reached.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has discovery give `address` instead, as a target behind address translation needs.
    pub fn advertise(mut self, address: IpAddr) -> Self {
        self.advertised = Some(address);
        self
    }

    /// The most entries in an I/O queue, from 2 to the default of 1,024.
    pub fn max_queue_depth(mut self, entries: u16) -> Self {
        self.limits.queue_depth = entries;
        self
    }

    /// The most entries in an admin queue, from 32 to the default of 256.
    pub fn max_admin_queue_depth(mut self, entries: u16) -> Self {
        self.limits.admin_queue_depth = entries;
        self
    }

    /// The most I/O queues of a controller, from 1 to the default of 128.
    pub fn max_io_queues(mut self, queues: u16) -> Self {
        self.limits.io_queues = queues;
        self
    }

    /// The most bytes that a command moves: a power of two, from 8 KiB to the default of 4 MiB. A
    /// small pool lowers it further.
    pub fn max_transfer(mut self, bytes: usize) -> Self {
        self.limits.transfer = bytes;
        self
    }

    /// The largest write that comes with its command: a multiple of 16 bytes, up to 128 KiB and the
    /// largest transfer. The default is 16 KiB.
    pub fn in_capsule_len(mut self, bytes: usize) -> Self {
        self.limits.in_capsule_len = bytes;
        self
    }

    /// How connections use the adapter's queues.
    pub fn sockets(mut self, sockets: SocketOptions) -> Self {
        self.sockets = sockets;
        self
    }
}

/// Makes `target` listen on `address`, accepting on the current reactor.
///
/// No connection is accepted before the caller next yields, so subsystems that are given the
/// listener before that are never seen without it.
///
/// # Panics
///
/// If it is not called on a reactor.
pub fn listen(
    target: &Target,
    address: SocketAddr,
    options: &ListenOptions,
) -> io::Result<Listener> {
    let (socket, sockets) = (TcpListener::bind(address)?, options.sockets);
    sockets.set_priority(&socket)?;
    let port = Port {
        transport: TransportType::TCP,
        address: socket.local_addr()?,
        advertised: options.advertised,
        limits: options.limits,
    };
    let acceptor = Acceptor::new(target, port)?;
    let listener = acceptor.listener().clone();
    let task = reactor_runtime::spawn(async move {
        or(acceptor.closed(), accept_all(&socket, &acceptor, sockets)).await;
        // The port must be free by the time that the acceptor says it has gone.
        drop(socket);
        drop(acceptor);
    });
    task.detach();
    Ok(listener)
}

async fn accept_all(socket: &TcpListener, acceptor: &Acceptor, sockets: SocketOptions) {
    let mut failing = false;
    loop {
        match socket.accept().await {
            Ok((stream, peer)) => {
                failing = false;
                let nic_queue = sockets.place_by_queue.then(|| NapiId::of(&stream)).flatten();
                let admit = |local| acceptor.admit_from(local, peer, nic_queue);
                if let Some(admission) = stream.local_addr().ok().and_then(admit) {
                    admission.reactor().clone().spawn(move || serve(stream, admission, sockets));
                }
                reactor_runtime::yield_now().await;
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    let listener = acceptor.listener().address();
                    tracing::warn!(%listener, %error, "cannot accept connections");
                }
                time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

async fn serve(stream: net::TcpStream, admission: Admission, sockets: SocketOptions) {
    let set_up = || {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&PROBES)?;
        // Not every kernel hands it down from the listener.
        sockets.set_priority(&stream)?;
        TcpStream::from_std(stream).inspect(|stream| sockets.start_polling(stream))
    };
    match set_up() {
        Ok(stream) => connection::serve(stream, admission).await,
        Err(error) => tracing::warn!(peer = %admission.peer(), %error, "cannot serve a connection"),
    }
}
