//! The connected queues, and the totals of those that have gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use nvme_spec::Nqn;
use slab::Slab;

use super::{Counters, QueueReport, ReactorReport, Traffic};
use crate::connection::Admission;
use crate::controller::Membership;
use crate::signal::Signal;
use crate::sync::lock;
use crate::target::Target;

/// How many accounts of hosts that have left are kept. A subsystem's totals outlast them.
const DEPARTED_HOSTS: usize = 1024;

/// A reader copies it, so that no reactor waits while the sums are made. That is why the large
/// parts are shared.
#[derive(Clone)]
pub(crate) struct Ledger {
    pub(super) queues: Slab<Arc<Entry>>,
    /// By subsystem. Discovery has none.
    pub(super) books: BTreeMap<Nqn, Arc<Book>>,
    /// Its traffic is that of the queues that have gone.
    pub(super) reactors: Vec<ReactorReport>,
    /// The subsystem and host of each account without a queue, in the order of their leaving.
    departed: BTreeMap<u64, (Nqn, Nqn)>,
    departures: u64,
}

pub(super) struct Entry {
    pub(super) queue: QueueReport,
    pub(super) counters: Arc<Counters>,
    pub(super) signal: Arc<Signal>,
}

#[derive(Clone, Default)]
pub(super) struct Book {
    pub(super) closed: Traffic,
    pub(super) hosts: BTreeMap<Nqn, Account>,
}

#[derive(Clone, Default)]
pub(super) struct Account {
    pub(super) closed: Traffic,
    queues: usize,
    /// Its key in `departed`.
    departure: Option<u64>,
}

impl Ledger {
    pub(crate) fn new(reactors: usize) -> Self {
        let (queues, books, departed, departures) = Default::default();
        Self {
            queues,
            books,
            reactors: vec![ReactorReport::default(); reactors],
            departed,
            departures,
        }
    }

    /// Forgets a subsystem that has no queues left.
    pub(crate) fn close_book(&mut self, subsystem: &Nqn) {
        let book = self.books.remove(subsystem);
        let accounts = book.iter().flat_map(|book| book.hosts.values());
        for departure in accounts.filter_map(|account| account.departure) {
            self.departed.remove(&departure);
        }
    }

    fn enter(&mut self, entry: Entry) -> usize {
        let queue = &entry.queue;
        let reactor = &mut self.reactors[queue.reactor];
        *if queue.qid == 0 { &mut reactor.admin_connects } else { &mut reactor.io_connects } += 1;
        if !queue.subsystem.is_discovery() {
            let book = Arc::make_mut(self.books.entry(queue.subsystem.clone()).or_default());
            let account = book.hosts.entry(queue.host.clone()).or_default();
            account.queues += 1;
            if let Some(departure) = account.departure.take() {
                self.departed.remove(&departure);
            }
        }
        self.queues.insert(Arc::new(entry))
    }

    fn leave(&mut self, key: usize) {
        let Entry { queue, counters, .. } = &*self.queues.remove(key);
        counters.set_in_flight(0);
        counters.add_to(&mut self.reactors[queue.reactor].traffic);
        let Some(book) = self.books.get_mut(&queue.subsystem).map(Arc::make_mut) else { return };
        counters.add_to(&mut book.closed);
        let Some(account) = book.hosts.get_mut(&queue.host) else { return };
        counters.add_to(&mut account.closed);
        account.queues -= 1;
        if account.queues == 0 {
            self.departures += 1;
            account.departure = Some(self.departures);
            self.departed.insert(self.departures, (queue.subsystem.clone(), queue.host.clone()));
        }
        if self.departed.len() > DEPARTED_HOSTS
            && let Some((_, (subsystem, host))) = self.departed.pop_first()
            && let Some(book) = self.books.get_mut(&subsystem)
        {
            Arc::make_mut(book).hosts.remove(&host);
        }
    }
}

/// A queue's place in the ledger. When it is dropped, the queue's counts join the totals.
pub(crate) struct Enrolment {
    target: Target,
    key: usize,
}

impl Enrolment {
    pub(crate) fn new(
        connection: &Admission,
        member: &Membership,
        counters: Arc<Counters>,
    ) -> Self {
        let Membership { subsystem, controller, qid } = member;
        let queue = QueueReport {
            subsystem: subsystem.0.nqn.clone(),
            host: controller.host.clone(),
            host_id: controller.host_id,
            cntlid: controller.id,
            qid: *qid,
            listener: connection.listener.portal(),
            local: connection.local,
            peer: connection.peer,
            reactor: connection.reactor,
            closing: false,
            authenticated: None,
        };
        let target = connection.target.clone();
        let entry = Entry { queue, counters, signal: connection.signal.clone() };
        let key = lock(&target.0.ledger).enter(entry);
        Self { target, key }
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        lock(&self.target.0.ledger).leave(self.key);
    }
}
