//! The whole target: its subsystems, listeners and connections.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use event_listener::Event;
use nvme_auth::Algorithms;
use nvme_spec::Nqn;
use reactor_runtime::Handle;

use crate::connection::Connections;
use crate::controller::Notice;
use crate::error::{Error, nqn};
use crate::limits::MAX_SUBSYSTEMS;
use crate::listener::Listener;
use crate::namespace::{self, Identifier};
use crate::observe::{CloseReason, Journal, Ledger};
use crate::referral::Referral;
use crate::subsystem::{Subsystem, SubsystemOptions};
use crate::sync::{lock, until};

/// An NVMe over Fabrics target. Clones refer to the same one.
///
/// It serves until [`shutdown`](Self::shutdown) is called or its reactors stop. Its futures can be
/// driven by any executor; they wait for as long as the disks take.
#[derive(Clone)]
pub struct Target(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) reactors: Vec<Handle>,
    pub(crate) discovery: Subsystem,
    /// The discovery log's GENCTR.
    pub(crate) generation: AtomicU64,
    pub(crate) subsystems: Mutex<BTreeMap<Nqn, Subsystem>>,
    pub(crate) listeners: Mutex<BTreeMap<u16, Listener>>,
    pub(crate) referrals: Mutex<BTreeSet<Referral>>,
    pub(crate) connections: Mutex<Connections>,
    /// The disk that has each identifier. A host sees all subsystems, so they are unique across them.
    pub(crate) identifiers: Mutex<HashMap<Identifier, String>>,
    pub(crate) reservation_files: Mutex<BTreeSet<PathBuf>>,
    /// Raised when a connection or a listener has gone.
    pub(crate) departures: Event,
    pub(crate) algorithms: Mutex<Algorithms>,
    pub(crate) born: Instant,
    pub(crate) ledger: Mutex<Ledger>,
    journal: Mutex<Journal>,
}

impl Target {
    /// A target with only its discovery service, which spreads connections over `reactors`.
    ///
    /// # Panics
    ///
    /// If there are none.
    pub fn new(reactors: &[Handle]) -> Self {
        assert!(!reactors.is_empty(), "a target needs a reactor");
        Self(Arc::new_cyclic(|target| Shared {
            reactors: reactors.to_vec(),
            discovery: Subsystem::discovery(target.clone()),
            generation: AtomicU64::new(0),
            subsystems: Mutex::default(),
            listeners: Mutex::default(),
            referrals: Mutex::default(),
            connections: Mutex::new(Connections::new(reactors.len())),
            identifiers: Mutex::default(),
            reservation_files: Mutex::default(),
            departures: Event::new(),
            algorithms: Mutex::default(),
            born: Instant::now(),
            ledger: Mutex::new(Ledger::new(reactors.len())),
            journal: Mutex::default(),
        }))
    }

    /// Replaces the limit of 4,096 connections. Near it hosts are granted fewer queues, and at it
    /// new connections are closed.
    pub fn set_max_connections(&self, limit: usize) {
        lock(&self.0.connections).limit = limit;
    }

    /// How many connections there are, counting closed ones whose I/O has not yet ended.
    pub fn connection_count(&self) -> usize {
        lock(&self.0.connections).len()
    }

    /// Adds a subsystem that has no namespaces or listeners yet, and allows no host.
    pub fn add_subsystem(
        &self,
        name: &str,
        options: &SubsystemOptions,
    ) -> Result<Subsystem, Error> {
        self.add_named(nqn(name, str::parse)?, options)
    }

    fn add_named(&self, name: Nqn, options: &SubsystemOptions) -> Result<Subsystem, Error> {
        let subsystem = Subsystem::new(Arc::downgrade(&self.0), name.clone(), options)?;
        let mut subsystems = lock(&self.0.subsystems);
        if name.is_discovery() || subsystems.contains_key(&name) {
            return Err(Error::Exists { what: format!("subsystem {name}") });
        }
        if subsystems.len() >= MAX_SUBSYSTEMS {
            return Err(Error::Limit { what: "subsystems", limit: MAX_SUBSYSTEMS });
        }
        subsystems.insert(name, subsystem.clone());
        Ok(subsystem)
    }

    /// The subsystem called `name`.
    pub fn subsystem(&self, name: &str) -> Result<Subsystem, Error> {
        let name = nqn(name, Nqn::lenient)?;
        let found = lock(&self.0.subsystems).get(&name).cloned();
        found.ok_or_else(|| Error::NotFound { what: format!("subsystem {name}") })
    }

    /// All subsystems but the discovery service, in the order of their names.
    pub fn subsystems(&self) -> Vec<Subsystem> {
        lock(&self.0.subsystems).values().cloned().collect()
    }

    /// Disconnects a subsystem's hosts, waits for their I/O to end, and releases its disks.
    pub async fn remove_subsystem(&self, name: &str) -> Result<(), Error> {
        let subsystem = self.subsystem(name)?;
        subsystem.retire().await;
        let (mut subsystems, name) = (lock(&self.0.subsystems), &subsystem.0.nqn);
        // Another removal may have finished first, and the name been used again.
        if subsystems.get(name).is_some_and(|listed| Arc::ptr_eq(&listed.0, &subsystem.0)) {
            subsystems.remove(name);
            lock(&self.0.ledger).close_book(name);
        }
        Ok(())
    }

    /// Closes every listener and connection, waits for I/O to end, flushes the disks and releases
    /// them. An error names a disk whose flush failed; the rest has happened all the same.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let listeners: Vec<Listener> = lock(&self.0.listeners).values().cloned().collect();
        listeners.iter().for_each(|listener| listener.begin_closing(CloseReason::TargetStopping));
        until(&self.0.departures, || {
            lock(&self.0.listeners).is_empty() && self.connection_count() == 0
        })
        .await;

        let subsystems = self.subsystems();
        let disks = subsystems.iter().flat_map(Subsystem::namespaces).map(|(_, disk)| disk);
        let flushed = namespace::flush_on(&self.0.reactors[0], disks.collect()).await;
        for subsystem in &subsystems {
            subsystem.retire().await;
        }
        lock(&self.0.subsystems).clear();
        flushed
    }
}

/// As [`Target::add_subsystem`], for any name that fits on the wire. Linux's target takes those.
pub fn add_lenient_subsystem(
    target: &Target,
    name: &str,
    options: &SubsystemOptions,
) -> Result<Subsystem, Error> {
    target.add_named(nqn(name, Nqn::lenient)?, options)
}

impl Shared {
    pub(crate) fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.journal)
    }

    /// Called after the change, so that a host that read across it sees GENCTR move.
    pub(crate) fn discovery_changed(&self) {
        self.generation.fetch_add(1, Ordering::AcqRel);
        self.discovery.each_controller(|controller| controller.state().notify(Notice::Discovery));
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Target").field("subsystems", &self.subsystems()).finish_non_exhaustive()
    }
}
