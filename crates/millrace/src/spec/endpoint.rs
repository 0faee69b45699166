//! `HOST:PORT`, for remote disks and for listeners.

use std::net::{Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io};

use nvme_spec::Fabric;

use crate::error::{ParseSpecError, refuse};

/// The port that IANA assigns to NVMe over Fabrics.
const DEFAULT_PORT: u16 = 4420;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    V4,
    V6,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    /// A name or an address, without brackets.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) family: Option<Family>,
}

/// Whether `host` is an IPv6 address, with or without a `%zone`.
fn is_ipv6(host: &str) -> bool {
    host.split_once('%').map_or(host, |(address, _)| address).parse::<Ipv6Addr>().is_ok()
}

impl Endpoint {
    pub(super) fn parse(text: &str) -> Result<Self, ParseSpecError> {
        if let Some(rest) = text.strip_prefix('[') {
            let Some((host, rest)) = rest.split_once(']') else {
                refuse!("the address {text:?} has no closing ]; write one such as [::1]:4420");
            };
            if !is_ipv6(host) {
                refuse!("{host:?} is not an IPv6 address; only those go in brackets");
            }
            return match rest.strip_prefix(':') {
                None if !rest.is_empty() => refuse!("{rest:?} follows the ]; write [{host}]:PORT"),
                port => Self::new(host, port),
            };
        }
        if text.matches(':').count() > 1 {
            refuse!("{text:?} has several colons; an IPv6 address goes in brackets: [::1]:4420");
        }
        match text.split_once(':') {
            Some((host, port)) => Self::new(host, Some(port)),
            None => Self::new(text, None),
        }
    }

    pub(super) fn new(host: &str, port: Option<&str>) -> Result<Self, ParseSpecError> {
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        // The resolver would read `10.0.1` as 10.0.0.1, and `010.0.0.1` as octal.
        let is_numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
        if host.is_empty() {
            refuse!("the host is missing; write one such as 127.0.0.1:4420");
        } else if is_numeric && host.parse::<std::net::Ipv4Addr>().is_err() {
            refuse!("{host:?} is not an IPv4 address; write four numbers from 0 to 255");
        } else if !is_name && !is_ipv6(host) {
            refuse!("{host:?} is not a host; write a name or an IP address");
        }
        let port = match port.map(|text| (text, text.parse())) {
            None => DEFAULT_PORT,
            Some((_, Ok(port))) => port,
            Some((text, Err(_))) => refuse!(
                "{text:?} is not a port; write a number up to 65535, or none for {DEFAULT_PORT}"
            ),
        };
        Ok(Self { host: host.into(), port, family: None })
    }

    /// At least one address, in the resolver's order. It blocks if the host is a name.
    pub(crate) fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let failed = |cause: &dyn fmt::Display| {
            let message = format!("cannot resolve {:?}: {cause}", self.host);
            io::Error::new(io::ErrorKind::NotFound, message)
        };
        let all = (self.host.as_str(), self.port).to_socket_addrs().map_err(|e| failed(&e))?;
        let wanted = |address: &SocketAddr| {
            self.family.is_none_or(|family| address.is_ipv4() == (family == Family::V4))
        };
        match all.filter(wanted).collect::<Vec<_>>() {
            none if none.is_empty() => Err(failed(&"it has no address in the family of adrfam")),
            some => Ok(some),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { host, port, .. } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self { host, port, .. } => write!(f, "{host}:{port}"),
        }
    }
}

/// Where a target listens: `tcp://HOST[:PORT]` or `rdma://HOST[:PORT]`. Port 0 asks for any free one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerSpec(Endpoint, Fabric);

/// The transport called `name`, if there is one. It is an error if this build lacks it.
pub(super) fn fabric(name: &str) -> Result<Option<Fabric>, ParseSpecError> {
    match Fabric::named(name) {
        Some(Fabric::Rdma) if !cfg!(feature = "rdma") => refuse!("{}", Fabric::RDMA_NOT_BUILT),
        found => Ok(found),
    }
}

impl ListenerSpec {
    /// Its transport.
    pub fn fabric(&self) -> Fabric {
        self.1
    }

    /// The same, with a name that stands only for its IPv6 addresses, or only for its others.
    #[must_use]
    pub fn in_family(mut self, is_ipv6: bool) -> Self {
        self.0.family = Some(if is_ipv6 { Family::V6 } else { Family::V4 });
        self
    }

    /// The address to bind, IPv4 if a name has both kinds. It blocks if the host is a name.
    pub fn resolve(&self) -> io::Result<SocketAddr> {
        let all = self.0.resolve()?;
        Ok(*all.iter().find(|address| address.is_ipv4()).unwrap_or(&all[0]))
    }
}

impl FromStr for ListenerSpec {
    type Err = ParseSpecError;

    fn from_str(text: &str) -> Result<Self, ParseSpecError> {
        let Some((scheme, rest)) = text.split_once("://") else {
            refuse!("the transport is missing; write a listener as tcp://HOST:PORT");
        };
        let Some(fabric) = fabric(scheme)? else {
            refuse!("{scheme:?} is not a transport; write a listener as tcp://HOST:PORT");
        };
        let rest = rest.strip_suffix('/').unwrap_or(rest);
        if let Some(at) = rest.find(['/', '?']) {
            refuse!("a listener takes no NQN or options; leave out {:?}", &rest[at..]);
        }
        Ok(Self(Endpoint::parse(rest)?, fabric))
    }
}

impl fmt::Display for ListenerSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.1, self.0)
    }
}
