//! Disks as namespaces: attaching them, following them, and letting them go.
//!
//! Queues share ownership of a [`Namespace`] while they may use it. Removal takes away the
//! subsystem's reference and tells the queues; the NSID, the identifiers and the disk are free once
//! the last reference has gone.

mod identity;
mod lease;
mod sponsor;
mod visibility;

use std::collections::BTreeSet;
use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bdev_core::{Claim, Disk, DiskError, DiskEvent, IoError};
use futures_channel::oneshot;
use futures_lite::future::or;
use reactor_runtime::Handle;

pub(crate) use self::identity::{Identifier, Identifiers};
pub use self::identity::{NamespaceOptions, keep_reservations_in};
pub(crate) use self::lease::{Lease, Permit, Terms};
pub(crate) use self::visibility::Audience;
use crate::ana::Member;
use crate::error::Error;
use crate::reservation::Reservations;
use crate::subsystem::{self, State, Subsystem};
use crate::sync::{lock, until};

/// A point in the order in which namespaces are made and leases are taken.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp(u64);

impl Stamp {
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) enum Slot {
    Active(Arc<Namespace>, Audience),
    /// Hosts no longer see it, but a queue still has it.
    Leaving {
        instance: Stamp,
    },
}

impl Slot {
    pub(crate) fn active(&self) -> Option<&Arc<Namespace>> {
        match self {
            Self::Active(namespace, _) => Some(namespace),
            Self::Leaving { .. } => None,
        }
    }

    fn instance(&self) -> Stamp {
        match self {
            Self::Active(namespace, _) => namespace.instance,
            Self::Leaving { instance } => *instance,
        }
    }
}

/// It takes the subsystem's lock when dropped, so it must not be dropped under it.
pub(crate) struct Namespace {
    pub(crate) nsid: u32,
    /// Tells it from other tenants of the NSID.
    pub(crate) instance: Stamp,
    pub(crate) disk: Disk,
    pub(crate) identifiers: Identifiers,
    pub(crate) reservations: Option<Reservations>,
    claim: Option<Claim>,
    subsystem: Weak<subsystem::Shared>,
    /// Ends the task that follows the disk.
    _follower: oneshot::Sender<()>,
}

impl Drop for Namespace {
    fn drop(&mut self) {
        (self.reservations, self.claim) = (None, None);
        let Some(subsystem) = self.subsystem.upgrade().map(Subsystem) else { return };
        if let Some(target) = subsystem.0.target.upgrade() {
            let mut taken = lock(&target.identifiers);
            self.identifiers.iter().for_each(|identifier| drop(taken.remove(&identifier)));
        }
        subsystem.state().namespaces.remove(&self.nsid);
        subsystem.0.departures.notify(usize::MAX);
    }
}

impl State {
    fn lowest_free_nsid(&self) -> u32 {
        let count = self.namespaces.len() as u32;
        // Without a gap there is nothing to search, so adding many takes linear time.
        let has_gap = self.namespaces.last_key_value().is_some_and(|(&last, _)| last > count);
        let gap = || (1..).zip(self.namespaces.keys()).find(|(free, used)| free != *used);
        has_gap.then(gap).flatten().map_or(count + 1, |(free, _)| free)
    }
}

impl Subsystem {
    /// Serves `disk` under the lowest free NSID, and returns that.
    ///
    /// It claims the disk. Hosts are told when the disk grows, and the namespace goes if it does.
    pub fn add_namespace(&self, disk: &Disk) -> Result<u32, Error> {
        self.add_namespace_with(disk, &NamespaceOptions::new())
    }

    /// The same, with more to choose. No two namespaces of a target may share an identifier.
    pub fn add_namespace_with(
        &self,
        disk: &Disk,
        options: &NamespaceOptions,
    ) -> Result<u32, Error> {
        let name = &self.0.nqn;
        let gone = || Error::NotFound { what: format!("subsystem {name}") };
        let target = self.0.target.upgrade().ok_or_else(gone)?;
        options.ana_group.map_or(Ok(()), |group| self.check_group(group))?;
        let claim = disk.claim(format!("subsystem {name}"))?;
        let mut watch = disk.watch();
        let (identifiers, place) = (options.identifiers(disk), options.reservations.as_ref());
        let reservations = Reservations::open(&target, disk, identifiers.foremost(disk), place)?;

        let (mut taken, mut state) = (lock(&target.identifiers), self.state());
        if state.retired {
            return Err(gone());
        }
        for identifier in identifiers.iter() {
            if let Some(other) = taken.get(&identifier) {
                let (kind, disk) = (identifier.kind(), disk.name());
                let what =
                    format!("a namespace with the {kind} of disk {disk:?}, on disk {other:?},");
                return Err(Error::Exists { what });
            }
        }
        let max_nsid = self.0.max_nsid;
        let free = || Some(state.lowest_free_nsid()).filter(|&nsid| nsid <= max_nsid);
        let full = Error::Limit { what: "namespaces in a subsystem", limit: max_nsid as usize };
        let nsid = options.nsid.or_else(free).ok_or(full)?;
        if !(1..=max_nsid).contains(&nsid) {
            return Err(Error::invalid("NSID", nsid, format!("it must be from 1 to {max_nsid}")));
        }
        let Entry::Vacant(slot) = state.namespaces.entry(nsid) else {
            return Err(Error::Exists { what: format!("namespace {nsid} of subsystem {name}") });
        };
        let (instance, (_follower, dropped)) = (Stamp::now(), oneshot::channel());
        let subsystem = Arc::downgrade(&self.0);
        bdev_core::internal::set_sponsor(&claim, sponsor::of(subsystem.clone(), nsid));
        let namespace = Namespace {
            nsid,
            instance,
            disk: disk.clone(),
            identifiers,
            reservations,
            claim: Some(claim),
            subsystem: subsystem.clone(),
            _follower,
        };
        let audience =
            if options.hidden { Audience::Only(BTreeSet::new()) } else { Audience::Everyone };
        self.0.zero_copy.fetch_or(disk.info().zero_copy, Ordering::Relaxed);
        slot.insert(Slot::Active(Arc::new(namespace), audience));
        if disk.info().shared {
            state.shared_nsids.insert(nsid);
        } else {
            state.shared_nsids.remove(&nsid);
        }
        taken.extend(identifiers.iter().map(|identifier| (identifier, disk.name().into())));
        let group = options.ana_group.unwrap_or(nsid);
        state.place(nsid, Some(Member { group, disk: watch.access().into() }));
        state.announce(nsid);
        drop((state, taken));

        let follow = async move {
            loop {
                let event = watch.next().await;
                let Some(subsystem) = subsystem.upgrade().map(Subsystem) else { return };
                if event == DiskEvent::Removed {
                    subsystem.detach(nsid, Some(instance));
                    return;
                }
                let mut state = subsystem.state();
                if state.namespaces.get(&nsid).is_none_or(|slot| slot.instance() != instance) {
                    return;
                }
                match event {
                    DiskEvent::Access(access) => state.note_access(nsid, access),
                    _ => state.announce(nsid),
                }
            }
        };
        target.reactors[0].spawn(|| or(async { dropped.await.unwrap_or(()) }, follow));
        Ok(nsid)
    }

    /// Hides a namespace from hosts, waits for its I/O to end, and releases its disk. Removal goes
    /// on if the future is dropped.
    pub async fn remove_namespace(&self, nsid: u32) -> Result<(), Error> {
        let instance = self.detach(nsid, None).ok_or_else(|| self.no_namespace(nsid))?;
        let gone =
            || self.state().namespaces.get(&nsid).is_none_or(|slot| slot.instance() != instance);
        until(&self.0.departures, gone).await;
        Ok(())
    }

    /// Each NSID and its disk, hidden or not, in ascending order.
    pub fn namespaces(&self) -> Vec<(u32, Disk)> {
        let state = self.state();
        let active = state.namespaces.values().filter_map(Slot::active);
        active.map(|namespace| (namespace.nsid, namespace.disk.clone())).collect()
    }

    pub(crate) fn no_namespace(&self, nsid: u32) -> Error {
        Error::NotFound { what: format!("namespace {nsid} in subsystem {}", self.0.nqn) }
    }

    /// Starts to remove the tenant of `nsid`, if it is `only` or that is `None`. Returns its instance.
    pub(crate) fn detach(&self, nsid: u32, only: Option<Stamp>) -> Option<Stamp> {
        let mut state = self.state();
        let slot = state.namespaces.get_mut(&nsid)?;
        let instance = slot.instance();
        if only.is_some_and(|only| only != instance) {
            return None;
        }
        let old = std::mem::replace(slot, Slot::Leaving { instance });
        state.place(nsid, None);
        for controller in state.viewers(&old) {
            controller.note_namespace_change(nsid);
            controller.alert_io_queues();
        }
        drop(state);
        Some(instance)
    }
}

/// Flushes, all at once, the disks that have a cache. It must run on a reactor.
pub(crate) async fn flush(mut disks: Vec<Disk>) -> Result<(), Error> {
    disks.retain(needs_flush);
    let flushes: Vec<_> =
        disks.iter().map(|disk| disk.channel().map(|channel| channel.flush())).collect();
    let mut outcome = Ok(());
    for (disk, flush) in disks.iter().zip(flushes) {
        let result = match flush {
            Ok(flush) => match flush.await {
                Ok(()) | Err(IoError::Removed) => Ok(()),
                Err(cause) => Err(Error::Flush { disk: disk.name().into(), cause }),
            },
            Err(DiskError::Removed { .. }) => Ok(()),
            Err(error) => Err(error.into()),
        };
        outcome = outcome.and(result);
    }
    outcome
}

/// As [`flush`], from any thread. It fails if `reactor` has stopped, and there was work for it.
pub(crate) async fn flush_on(reactor: &Handle, disks: Vec<Disk>) -> Result<(), Error> {
    let Some(first) = disks.iter().find(|disk| needs_flush(disk)) else { return Ok(()) };
    let stopped = Error::Flush { disk: first.name().into(), cause: IoError::Aborted };
    reactor.spawn(|| flush(disks)).await.unwrap_or(Err(stopped))
}

fn needs_flush(disk: &Disk) -> bool {
    disk.info().volatile_cache && !disk.info().read_only
}
