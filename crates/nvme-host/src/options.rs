//! What a user may choose about a controller.

use std::sync::Arc;
use std::time::Duration;

use nvme_auth::internal::allows_nothing;
use nvme_auth::{Algorithms, Keys};
use nvme_spec::Nqn;

use crate::authenticate::Credentials;
use crate::error::{Error, ErrorKind, error};
use crate::host_name::HostName;
use crate::queue::Queue;
use crate::transport::{Connector, Local, Transport};

/// Stands in for a duration that an `Instant` cannot hold.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
/// Connect carries the keep-alive timeout as 32 bits of milliseconds.
const MAX_KEEP_ALIVE: Duration = Duration::from_millis(u32::MAX as u64);
const FABRIC_DEPTH: u16 = 128;
const LOCAL_DEPTH: u16 = 255;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A drive may be slow over admin commands, however quick its reads are.
const LEAST_LOCAL_ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Settings for [`Controller::connect`](crate::Controller::connect), [`discover`](crate::discover)
/// and a PCIe drive. They are checked when they are used.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    host_nqn: Option<String>,
    keys: Option<Keys>,
    pub(crate) algorithms: Algorithms,
    pub(crate) keep_alive: Duration,
    pub(crate) io_timeout: Duration,
    pub(crate) reconnect_for: Duration,
    pub(crate) reconnect_delay: Option<Duration>,
    pub(crate) fail_io_after: Duration,
    queue_depth: Option<u16>,
    pub(crate) connections: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host_nqn: None,
            keys: None,
            algorithms: Algorithms::new(),
            keep_alive: Duration::from_secs(10),
            io_timeout: Duration::from_secs(30),
            reconnect_for: Duration::from_secs(60),
            reconnect_delay: None,
            fail_io_after: FOR_EVER,
            queue_depth: None,
            connections: 1,
        }
    }
}

impl Options {
    /// The defaults that each method states.
    pub fn new() -> Self {
        Self::default()
    }

    /// The name by which targets know this host. The default is the one in `/etc/nvme/hostnqn`,
    /// or else one derived from the machine's id, or else one that lasts as long as the process.
    pub fn host_nqn(self, nqn: impl Into<String>) -> Self {
        Self { host_nqn: Some(nqn.into()), ..self }
    }

    /// What to authenticate with, on each queue of each connection whose target asks: none. With a
    /// controller key, a subsystem that does not prove itself is refused, whether it asks or not.
    pub fn keys(self, keys: &Keys) -> Self {
        Self { keys: Some(keys.clone()), ..self }
    }

    /// The hashes and groups that authentication may use: all.
    pub fn algorithms(self, algorithms: &Algorithms) -> Self {
        Self { algorithms: algorithms.clone(), ..self }
    }

    /// How long either end bears the other's silence: 10 s. A Keep Alive goes out twice in that
    /// time. Zero sends none.
    pub fn keep_alive(self, timeout: Duration) -> Self {
        Self { keep_alive: timeout.min(MAX_KEEP_ALIVE), ..self }
    }

    /// How long a command may take before the host reconnects and repeats it: 30 s. A PCIe drive is
    /// asked to abort it first, and has as long again for that.
    pub fn io_timeout(self, timeout: Duration) -> Self {
        Self { io_timeout: timeout.min(FOR_EVER), ..self }
    }

    /// How long requests wait for a lost controller or a missing namespace to return, before the
    /// disk is given up for good: 60 s. Zero never reconnects, and [`Duration::MAX`] never gives up.
    pub fn reconnect_for(self, window: Duration) -> Self {
        Self { reconnect_for: window.min(FOR_EVER), ..self }
    }

    /// The time from a failed attempt at reconnecting to the next. By default it grows from 20 ms
    /// to 1 s. The first attempt is always prompt.
    pub fn reconnect_delay(self, delay: Duration) -> Self {
        Self { reconnect_delay: Some(delay.min(FOR_EVER)), ..self }
    }

    /// Once a remote disk has had no path for this long, its requests fail as
    /// [`Inaccessible`](bdev_core::IoError::Inaccessible), while the host goes on reconnecting and the
    /// disk stays. By default they wait for all of [`reconnect_for`](Self::reconnect_for).
    pub fn fail_io_after(self, limit: Duration) -> Self {
        Self { fail_io_after: limit.min(FOR_EVER), ..self }
    }

    /// The most commands in flight on one queue: 128, or 255 on a PCIe drive. The controller may
    /// allow fewer, and more than 1,023 are never used. Further requests wait in order.
    pub fn queue_depth(self, depth: u16) -> Self {
        Self { queue_depth: Some(depth.min(Queue::MAX_DEPTH)), ..self }
    }

    /// How many I/O queues each reactor opens and spreads its requests over: 1. It opens fewer if
    /// the controller has not enough for every reactor.
    pub fn connections(self, count: usize) -> Self {
        Self { connections: count, ..self }
    }
}

/// The most I/O queues that a reactor opens to a PCIe drive, and their greatest depth.
pub fn drive_queues(options: &Options) -> (usize, u16) {
    (options.connections, options.queue_depth.unwrap_or(LOCAL_DEPTH))
}

/// What Connect says.
pub(crate) struct Names {
    pub(crate) subsystem: Nqn,
    pub(crate) host: HostName,
}

/// All that it takes to reach one subsystem, checked.
pub(crate) struct Route {
    pub(crate) transport: Arc<dyn Transport>,
    /// `None` for a local controller.
    pub(crate) names: Option<Names>,
    pub(crate) credentials: Credentials,
    pub(crate) options: Options,
}

impl Route {
    pub(crate) fn new(
        via: &Connector,
        subsystem: Option<Nqn>,
        options: &Options,
    ) -> Result<Self, Error> {
        let zeroes = [
            (options.io_timeout.is_zero(), "I/O timeout"),
            (options.reconnect_delay == Some(Duration::ZERO), "reconnect delay"),
            (options.fail_io_after.is_zero(), "time after which I/O fails"),
            (options.queue_depth == Some(0), "queue depth"),
            (options.connections == 0, "number of connections"),
            (allows_nothing(&options.algorithms), "number of hashes or of DH groups"),
        ];
        if let Some((_, option)) = zeroes.iter().find(|(is_zero, _)| *is_zero) {
            return Err(error(ErrorKind::InvalidInput, format!("the {option} cannot be zero")));
        }
        let host = match &options.host_nqn {
            Some(name) => HostName::parse(name)?,
            None => HostName::of_this_machine()?,
        };
        let names = subsystem.map(|subsystem| Names { subsystem, host });
        // So that keys which have been replaced do not stay in memory.
        let mut options = options.clone();
        let credentials = Credentials::new(options.keys.take());
        Ok(Self { transport: via.0.clone(), names, credentials, options })
    }

    pub(crate) fn local(&self) -> Option<&dyn Local> {
        self.transport.local()
    }

    pub(crate) fn queue_depth(&self) -> u16 {
        self.options.queue_depth.unwrap_or(if self.local().is_some() {
            LOCAL_DEPTH
        } else {
            FABRIC_DEPTH
        })
    }

    /// How long a command may take on queue `id`.
    pub(crate) fn timeout(&self, id: u16) -> Duration {
        match self.local() {
            Some(_) if id == 0 => self.options.io_timeout.max(LEAST_LOCAL_ADMIN_TIMEOUT),
            _ => self.options.io_timeout,
        }
    }

    /// How long a queue may take to open and to have its Connect answered.
    pub(crate) fn connect_timeout(&self) -> Duration {
        self.timeout(0).min(CONNECT_TIMEOUT)
    }
}

impl std::fmt::Display for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.names.as_ref().map(|names| &names.subsystem) {
            Some(nqn) if nqn.is_discovery() => write!(f, "discovery at {}", self.transport),
            Some(nqn) => write!(f, "{nqn} at {}", self.transport),
            None => self.transport.fmt(f),
        }
    }
}
