//! The host's side: a transport for `nvme-host`, with one connection a queue.

mod connection;
mod inbound;
mod steering;
#[cfg(test)]
mod tests;
mod transfers;

use std::net::SocketAddr;
use std::{fmt, io};

use nvme_host::internal::{Link, Opening, QueueSpec, Transport, error};
use nvme_host::{Connector, ErrorKind};
use nvme_spec::tcp::dgst;
use reactor_runtime::internal::{NapiId, connect_with};
use reactor_runtime::net::TcpStream;

pub(crate) use self::connection::{Connection, Stream};
use self::steering::{Claim, NicQueue, OWNERS};
use crate::SocketOptions;

/// What a host asks of each connection.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostOptions {
    header_digest: bool,
    data_digest: bool,
    sockets: SocketOptions,
}

impl HostOptions {
    /// No digests.
    pub fn new() -> Self {
        Self::default()
    }

    /// Protects each PDU's header with a CRC32C. A target that declines is refused.
    pub fn header_digest(self, header_digest: bool) -> Self {
        Self { header_digest, ..self }
    }

    /// Protects each PDU's data with a CRC32C. A target that declines is refused.
    pub fn data_digest(self, data_digest: bool) -> Self {
        Self { data_digest, ..self }
    }

    /// How connections use the adapter's queues.
    pub fn sockets(self, sockets: SocketOptions) -> Self {
        Self { sockets, ..self }
    }

    pub(crate) fn digests(&self) -> u8 {
        (u8::from(self.header_digest) * dgst::HEADER) | (u8::from(self.data_digest) * dgst::DATA)
    }
}

/// The way to the NVMe/TCP target at `address`, for [`nvme_host::Controller::connect`] and
/// [`nvme_host::discover`]. Nothing is sent yet.
pub fn connector(address: SocketAddr, options: &HostOptions) -> Connector {
    nvme_host::internal::connector(Tcp {
        address,
        digests: options.digests(),
        sockets: options.sockets,
    })
}

#[derive(Clone, Copy)]
struct Tcp {
    address: SocketAddr,
    digests: u8,
    sockets: SocketOptions,
}

impl Tcp {
    async fn dial(self) -> io::Result<TcpStream> {
        let stream =
            connect_with(self.address, |socket| self.sockets.set_priority(&socket)).await?;
        stream.get_ref().set_nodelay(true)?;
        Ok(stream)
    }

    /// An admin queue has too little traffic to deserve a receive queue, or polling.
    async fn dial_for(self, spec: QueueSpec) -> io::Result<(TcpStream, Option<Claim>)> {
        if spec.id == 0 {
            return Ok((self.dial().await?, None));
        }
        let dial = async || {
            let stream = self.dial().await?;
            let socket = stream.get_ref();
            let id = self.sockets.place_by_queue.then(|| NapiId::of(socket)).flatten();
            let local = socket.local_addr()?.ip();
            Ok((stream, id.map(|id| NicQueue { local, id })))
        };
        let (stream, claim) = OWNERS.steer(dial).await?;
        if let Some(NapiId(napi_id)) = NapiId::of(stream.get_ref()) {
            let (thread, owned) = (std::thread::current().id(), claim.is_some());
            tracing::debug!(napi_id, ?thread, owned, "a connection has its receive queue");
        }
        self.sockets.start_polling(&stream);
        Ok((stream, claim))
    }
}

impl Transport for Tcp {
    fn open(&self, spec: QueueSpec) -> Opening {
        let tcp = *self;
        Box::pin(async move {
            let unreachable = |cause: io::Error| match cause.kind() {
                io::ErrorKind::ConnectionRefused => error(
                    ErrorKind::Unreachable,
                    "nothing listens there; check the port, and that the target is running",
                ),
                _ => error(ErrorKind::Unreachable, format!("cannot connect: {cause}")),
            };
            let (stream, claim) = tcp.dial_for(spec).await.map_err(unreachable)?;
            Ok(Box::new(Connection::new(stream, spec, tcp.digests).holding(claim)) as Box<dyn Link>)
        })
    }
}

impl fmt::Display for Tcp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tcp://{}", self.address)
    }
}

impl Stream for TcpStream {
    fn abort(&self) {
        // This resets the connection now, even if a ring still holds the socket. It fails only if
        // the connection has ended already.
        let _ = rustix::net::connect_unspec(self.get_ref());
    }
}
