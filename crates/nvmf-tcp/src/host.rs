//! The host's side: a transport for `nvme-host`, with one connection a queue.

mod connection;
mod inbound;
#[cfg(test)]
mod tests;
mod transfers;

use std::net::SocketAddr;
use std::{fmt, io};

use nvme_host::internal::{Link, Opening, QueueSpec, Transport, error};
use nvme_host::{Connector, ErrorKind};
use nvme_spec::tcp::dgst;
use reactor_runtime::net::TcpStream;

use self::connection::{Connection, Stream};

/// What a host asks of each connection.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HostOptions {
    header_digest: bool,
    data_digest: bool,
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

    fn digests(&self) -> u8 {
        (u8::from(self.header_digest) * dgst::HEADER) | (u8::from(self.data_digest) * dgst::DATA)
    }
}

/// The way to the NVMe/TCP target at `address`, for [`nvme_host::Controller::connect`] and
/// [`nvme_host::discover`]. Nothing is sent yet.
pub fn connector(address: SocketAddr, options: &HostOptions) -> Connector {
    nvme_host::internal::connector(Tcp { address, digests: options.digests() })
}

struct Tcp {
    address: SocketAddr,
    digests: u8,
}

impl Transport for Tcp {
    fn open(&self, spec: QueueSpec) -> Opening {
        let Self { address, digests } = *self;
        Box::pin(async move {
            let unreachable = |cause: io::Error| match cause.kind() {
                io::ErrorKind::ConnectionRefused => error(
                    ErrorKind::Unreachable,
                    "nothing listens there; check the port, and that the target is running",
                ),
                _ => error(ErrorKind::Unreachable, format!("cannot connect: {cause}")),
            };
            let stream = TcpStream::connect(address).await.map_err(unreachable)?;
            stream.get_ref().set_nodelay(true).map_err(unreachable)?;
            Ok(Box::new(Connection::new(stream, spec, digests)) as Box<dyn Link>)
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
