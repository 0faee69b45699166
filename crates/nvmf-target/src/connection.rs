//! Connections as other threads see them: counted, placed on reactors, and told to close.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use reactor_runtime::internal::NapiId;
use reactor_runtime::{Handle, time};
use slab::Slab;

use crate::limits::{CROWDED_CONNECT_TIMEOUT, DEFAULT_MAX_CONNECTIONS};
use crate::listener::Listener;
use crate::observe::{CloseReason, RefusalCause};
use crate::signal::Signal;
use crate::sync::lock;
use crate::target::Target;

pub(crate) struct Connections {
    pub(crate) limit: usize,
    all: Slab<(Listener, Arc<Signal>)>,
    /// Those whose hosts have yet to do their part of Connect, oldest first.
    strangers: BTreeSet<(Instant, usize)>,
    /// For each reactor, the connections that may carry I/O.
    load: Vec<usize>,
    /// For each reactor, all its connections.
    pub(crate) placed: Vec<usize>,
    /// For each of the adapters' queues, its reactor and how many connections it has.
    nic_queues: BTreeMap<NapiId, (usize, usize)>,
    /// The limit has been reported, and nothing has been admitted since.
    refusing: bool,
}

impl Connections {
    pub(crate) fn new(reactors: usize) -> Self {
        Self {
            limit: DEFAULT_MAX_CONNECTIONS,
            all: Slab::new(),
            strangers: BTreeSet::new(),
            load: vec![0; reactors],
            placed: vec![0; reactors],
            nic_queues: BTreeMap::new(),
            refusing: false,
        }
    }

    /// Chooses a reactor. The adapters' queues are dealt out evenly, since the connections that
    /// will follow on each cannot be.
    fn place(&mut self, nic_queue: Option<NapiId>) -> usize {
        let owned = |reactor| {
            let queues = nic_queue.iter().flat_map(|_| self.nic_queues.values());
            queues.filter(|queue| queue.0 == reactor).count()
        };
        let freest = (0..self.load.len()).min_by_key(|&index| (owned(index), self.load[index]));
        let mut reactor = freest.expect("a target has a reactor");
        if let Some(id) = nic_queue {
            let (owner, connections) = self.nic_queues.entry(id).or_insert((reactor, 0));
            *connections += 1;
            reactor = *owner;
        }
        self.load[reactor] += 1;
        self.placed[reactor] += 1;
        reactor
    }

    fn leave(&mut self, nic_queue: NapiId) {
        match self.nic_queues.get_mut(&nic_queue) {
            Some((_, connections @ 2..)) => *connections -= 1,
            _ => drop(self.nic_queues.remove(&nic_queue)),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.all.len()
    }

    /// How many more would be admitted now.
    pub(crate) fn room(&self) -> usize {
        self.limit.saturating_sub(self.len()) + self.loiterers().count()
    }

    fn loiterers(&self) -> impl Iterator<Item = &(Instant, usize)> {
        self.strangers
            .iter()
            .take_while(|(since, _)| time::now() - *since >= CROWDED_CONNECT_TIMEOUT)
    }

    /// Says whether one more may come in. Connections that never speak must not keep hosts out, so
    /// one of those is closed if that is what it takes.
    fn make_room(&mut self) -> bool {
        if self.len() < self.limit {
            return true;
        }
        let Some(&oldest) = self.loiterers().next() else { return false };
        self.strangers.remove(&oldest);
        self.all[oldest.1].1.close(CloseReason::ConnectTimeout);
        true
    }

    fn through(&self, listener: &Listener) -> impl Iterator<Item = &Signal> {
        self.all
            .iter()
            .filter(move |(_, (own, _))| own == listener)
            .map(|(_, (_, signal))| &**signal)
    }

    pub(crate) fn any_through(&self, listener: &Listener) -> bool {
        self.through(listener).next().is_some()
    }

    pub(crate) fn close_through(&self, listener: &Listener, reason: CloseReason) {
        self.through(listener).for_each(|signal| signal.close(reason));
    }
}

/// One connection's place in a target, from which its [`Queue`](crate::queue::Queue) is made.
#[derive(Debug)]
pub struct Admission {
    pub(crate) target: Target,
    pub(crate) listener: Listener,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) signal: Arc<Signal>,
    key: usize,
    pub(crate) reactor: usize,
    nic_queue: Option<NapiId>,
    counts_as_load: bool,
    stranger_since: Option<Instant>,
}

impl Admission {
    pub(crate) fn new(
        target: &Target,
        listener: &Listener,
        local: SocketAddr,
        peer: SocketAddr,
        nic_queue: Option<NapiId>,
    ) -> Option<Self> {
        let mut connections = lock(&target.0.connections);
        if listener.is_closing() {
            return None;
        }
        let full = !connections.make_room();
        if full {
            let (limit, cause) = (connections.limit, RefusalCause::ConnectionLimit);
            let message = format!("the limit of {limit} connections has been reached");
            if !connections.refusing {
                let (reason, detail) = (cause.label(), message.as_str());
                tracing::warn!(%peer, reason, detail, "refusing this connection and later ones");
            }
            target.0.journal().note_refusal(cause, peer, (None, None), message);
        }
        connections.refusing = full;
        if full {
            return None;
        }
        let reactor = connections.place(nic_queue);
        if let Some(NapiId(napi_id)) = nic_queue {
            tracing::debug!(%peer, napi_id, reactor, "placed a connection by its receive queue");
        }
        let signal = Arc::new(Signal::new());
        let key = connections.all.insert((listener.clone(), signal.clone()));
        let (target, listener) = (target.clone(), listener.clone());
        Some(Self {
            target,
            listener,
            local,
            peer,
            signal,
            key,
            reactor,
            nic_queue,
            counts_as_load: true,
            stranger_since: None,
        })
    }

    /// The reactor that is to serve the connection.
    pub fn reactor(&self) -> &Handle {
        &self.target.0.reactors[self.reactor]
    }

    /// The host's address.
    pub fn peer(&self) -> SocketAddr {
        self.peer
    }

    pub(crate) fn await_connect(&mut self, since: Instant) {
        self.stranger_since = Some(since);
        lock(&self.target.0.connections).strangers.insert((since, self.key));
    }

    pub(crate) fn end_wait_for_connect(&mut self) {
        if let Some(since) = self.stranger_since.take() {
            lock(&self.target.0.connections).strangers.remove(&(since, self.key));
        }
    }

    /// Admin queues do little. Counting them would put every host's first I/O queue on one reactor.
    pub(crate) fn discount(&mut self) {
        if std::mem::take(&mut self.counts_as_load) {
            lock(&self.target.0.connections).load[self.reactor] -= 1;
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.signal.hang_up();
        self.discount();
        self.end_wait_for_connect();
        let mut connections = lock(&self.target.0.connections);
        connections.all.remove(self.key);
        connections.placed[self.reactor] -= 1;
        self.nic_queue.into_iter().for_each(|id| connections.leave(id));
        drop(connections);
        self.target.0.departures.notify(usize::MAX);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receive_queue_keeps_its_reactor_until_its_last_connection_goes() {
        let id = |id: u32| NapiId(id.try_into().unwrap());
        let mut connections = Connections::new(2);
        let placed = [1, 1, 1, 2, 3, 4, 2].map(|queue| connections.place(Some(id(queue))));
        assert_eq!(placed, [0, 0, 0, 1, 1, 0, 1]);

        (0..2).for_each(|_| connections.leave(id(1)));
        connections.leave(id(3));
        assert_eq!(connections.place(Some(id(1))), 0);
        (0..2).for_each(|_| connections.leave(id(1)));
        assert_eq!(connections.place(Some(id(1))), 1);
    }
}
