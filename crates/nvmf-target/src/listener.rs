//! The addresses at which a target can be reached.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, io};

use event_listener::Event;
use nvme_spec::discovery::TransportType;
use nvme_spec::{Fabric, Portal};
use reactor_runtime::internal::NapiId;

use crate::connection::Admission;
use crate::limits::Limits;
use crate::observe::{CloseReason, RefusalCause};
use crate::sync::{lock, until};
use crate::target::{self, Target};

/// What a transport says about a listener.
#[derive(Clone, Copy, Debug)]
pub struct Port {
    /// Which transport it is.
    pub transport: TransportType,
    /// Where it listens.
    pub address: SocketAddr,
    /// What discovery tells hosts in place of that address.
    pub advertised: Option<IpAddr>,
    /// What it offers hosts. The listener clamps them.
    pub limits: Limits,
}

/// An address at which a target listens. Clones refer to the same one, and dropping them does not
/// close it.
///
/// It serves discovery, and each subsystem to which it has been [added](crate::Subsystem::add_listener).
#[derive(Clone)]
pub struct Listener(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) id: u16,
    pub(crate) port: Port,
    pub(crate) target: Weak<target::Shared>,
    closing: AtomicBool,
    closed: Event,
}

impl Listener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.0.port.address
    }

    /// Stops listening, closes its connections, and waits for their I/O to end.
    pub async fn close(&self) {
        let Some(target) = self.0.target.upgrade() else { return };
        self.begin_closing(CloseReason::ListenerRemoved);
        let gone = || {
            let listed = lock(&target.listeners).get(&self.0.id) == Some(self);
            !listed && !lock(&target.connections).any_through(self)
        };
        until(&target.departures, gone).await;
    }

    pub(crate) fn portal(&self) -> Portal {
        let is_rdma = self.0.port.transport == TransportType::RDMA;
        Portal { fabric: if is_rdma { Fabric::Rdma } else { Fabric::Tcp }, address: self.address() }
    }

    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        &self.0.port.limits
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.0.closing.load(Ordering::Acquire)
    }

    pub(crate) fn begin_closing(&self, reason: CloseReason) {
        let Some(target) = self.0.target.upgrade() else { return };
        if self.0.closing.swap(true, Ordering::AcqRel) {
            return;
        }
        self.0.closed.notify(usize::MAX);
        lock(&target.connections).close_through(self, reason);
        for subsystem in Target(target).subsystems() {
            subsystem.remove_listener(self);
        }
    }
}

impl PartialEq for Listener {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Listener {}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.0.port.transport).field(&self.address()).finish()
    }
}

/// A transport's side of a listener. It is dropped once the transport has stopped listening.
#[derive(Debug)]
pub struct Acceptor {
    target: Target,
    listener: Listener,
}

impl Acceptor {
    /// Adds a listener to `target`.
    pub fn new(target: &Target, port: Port) -> io::Result<Self> {
        let mut listeners = lock(&target.0.listeners);
        let id = (1..=u16::MAX).find(|id| !listeners.contains_key(id));
        let id =
            id.ok_or_else(|| io::Error::other("the limit of 65535 listeners has been reached"))?;
        let (closing, closed) = Default::default();
        let listener = Listener(Arc::new(Shared {
            id,
            port: Port { limits: port.limits.clamped(), ..port },
            target: Arc::downgrade(&target.0),
            closing,
            closed,
        }));
        listeners.insert(id, listener.clone());
        Ok(Self { target: target.clone(), listener })
    }

    /// The user's side.
    pub fn listener(&self) -> &Listener {
        &self.listener
    }

    /// Records that the transport turned `peer` away before it had a queue.
    pub fn note_refusal(&self, peer: SocketAddr, cause: RefusalCause, detail: String) {
        tracing::warn!(%peer, reason = cause.label(), detail, "a connection was refused");
        self.target.0.journal().note_refusal(cause, peer, (None, None), detail);
    }

    /// Completes when the transport should stop listening.
    pub async fn closed(&self) {
        until(&self.listener.0.closed, || self.listener.is_closing()).await;
    }

    /// Gives a connection from `peer` to `local` a place on a reactor, if there is room.
    pub fn admit(&self, local: SocketAddr, peer: SocketAddr) -> Option<Admission> {
        self.admit_from(local, peer, None)
    }

    /// [`admit`](Self::admit), on the reactor that has the adapter's queue `nic_queue`.
    pub fn admit_from(
        &self,
        local: SocketAddr,
        peer: SocketAddr,
        nic_queue: Option<NapiId>,
    ) -> Option<Admission> {
        Admission::new(&self.target, &self.listener, local, peer, nic_queue)
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.listener.begin_closing(CloseReason::ListenerRemoved);
        lock(&self.target.0.listeners).remove(&self.listener.0.id);
        self.target.0.departures.notify(usize::MAX);
    }
}
