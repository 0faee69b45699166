//! Disks as namespaces: attaching them, following them, and letting them go.
//!
//! Queues share ownership of a [`Namespace`] while they may use it. Removal takes away the
//! subsystem's reference and tells the queues; the NSID, the identifiers and the disk are free once
//! the last reference has gone.

use std::collections::btree_map::Entry;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use bdev_core::{Claim, Disk, DiskError, DiskEvent, IoError};
use futures_channel::oneshot;
use futures_lite::future::or;

use crate::error::Error;
use crate::limits::MAX_NSID;
use crate::subsystem::{self, Subsystem};
use crate::sync::{lock, until};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Identifier {
    Uuid([u8; 16]),
    Nguid([u8; 16]),
}

fn identifiers(disk: &Disk) -> [Identifier; 2] {
    let identity = disk.identity();
    [Identifier::Uuid(identity.uuid.into_bytes()), Identifier::Nguid(identity.nguid)]
}

pub(crate) enum Slot {
    Active(Arc<Namespace>),
    /// Hosts no longer see it, but a queue still has it.
    Leaving {
        instance: u64,
    },
}

impl Slot {
    pub(crate) fn active(&self) -> Option<&Arc<Namespace>> {
        match self {
            Self::Active(namespace) => Some(namespace),
            Self::Leaving { .. } => None,
        }
    }

    fn instance(&self) -> u64 {
        match self {
            Self::Active(namespace) => namespace.instance,
            Self::Leaving { instance } => *instance,
        }
    }
}

/// It takes the subsystem's lock when dropped, so it must not be dropped under it.
pub(crate) struct Namespace {
    pub(crate) nsid: u32,
    /// Tells it from other tenants of the NSID.
    pub(crate) instance: u64,
    pub(crate) disk: Disk,
    claim: Option<Claim>,
    subsystem: Weak<subsystem::Shared>,
    /// Ends the task that follows the disk.
    _follower: oneshot::Sender<()>,
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.claim = None;
        let Some(subsystem) = self.subsystem.upgrade().map(Subsystem) else { return };
        if let Some(target) = subsystem.0.target.upgrade() {
            let mut taken = lock(&target.identifiers);
            identifiers(&self.disk).iter().for_each(|identifier| drop(taken.remove(identifier)));
        }
        subsystem.state().namespaces.remove(&self.nsid);
        subsystem.0.departures.notify(usize::MAX);
    }
}

impl Subsystem {
    /// Serves `disk` as namespace `nsid`, or as the lowest free one, and returns the NSID.
    ///
    /// It claims the disk. Hosts are told when the disk grows, and the namespace goes if it does.
    pub fn add_namespace(&self, disk: &Disk, nsid: Option<u32>) -> Result<u32, Error> {
        static INSTANCES: AtomicU64 = AtomicU64::new(0);
        let name = &self.0.nqn;
        let gone = || Error::NotFound { what: format!("subsystem {name}") };
        let target = self.0.target.upgrade().ok_or_else(gone)?;
        let claim = disk.claim(format!("subsystem {name}"))?;
        let mut watch = disk.watch();

        let (mut taken, mut state) = (lock(&target.identifiers), self.state());
        if state.retired {
            return Err(gone());
        }
        for (identifier, what) in identifiers(disk).iter().zip(["UUID", "NGUID"]) {
            if let Some(other) = taken.get(identifier) {
                let what = format!(
                    "a namespace with the {what} of disk {:?}, on disk {other:?},",
                    disk.name()
                );
                return Err(Error::Exists { what });
            }
        }
        let free = || (1..=MAX_NSID).find(|nsid| !state.namespaces.contains_key(nsid));
        let full = Error::Limit { what: "namespaces in a subsystem", limit: MAX_NSID as usize };
        let nsid = nsid.or_else(free).ok_or(full)?;
        if !(1..=MAX_NSID).contains(&nsid) {
            return Err(Error::invalid("NSID", nsid, format!("it must be from 1 to {MAX_NSID}")));
        }
        let Entry::Vacant(slot) = state.namespaces.entry(nsid) else {
            return Err(Error::Exists { what: format!("namespace {nsid} of subsystem {name}") });
        };
        let (instance, (_follower, dropped)) =
            (INSTANCES.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        let subsystem = Arc::downgrade(&self.0);
        let namespace = Namespace {
            nsid,
            instance,
            disk: disk.clone(),
            claim: Some(claim),
            subsystem: subsystem.clone(),
            _follower,
        };
        slot.insert(Slot::Active(Arc::new(namespace)));
        taken.extend(identifiers(disk).map(|identifier| (identifier, disk.name().into())));
        state.controllers.values().for_each(|controller| controller.note_namespace_change(nsid));
        drop((state, taken));

        let follow = async move {
            loop {
                let event = watch.next().await;
                let Some(subsystem) = subsystem.upgrade().map(Subsystem) else { return };
                if event == DiskEvent::Removed {
                    subsystem.detach(nsid, Some(instance));
                    return;
                }
                subsystem.each_controller(|controller| controller.note_namespace_change(nsid));
            }
        };
        target.reactors[0].spawn(|| or(async { dropped.await.unwrap_or(()) }, follow));
        Ok(nsid)
    }

    /// Hides a namespace from hosts, waits for its I/O to end, and releases its disk. Removal goes
    /// on if the future is dropped.
    pub async fn remove_namespace(&self, nsid: u32) -> Result<(), Error> {
        let missing =
            || Error::NotFound { what: format!("namespace {nsid} in subsystem {}", self.0.nqn) };
        let instance = self.detach(nsid, None).ok_or_else(missing)?;
        let gone =
            || self.state().namespaces.get(&nsid).is_none_or(|slot| slot.instance() != instance);
        until(&self.0.departures, gone).await;
        Ok(())
    }

    /// Each NSID and its disk, in ascending order.
    pub fn namespaces(&self) -> Vec<(u32, Disk)> {
        let state = self.state();
        let active = state.namespaces.values().filter_map(Slot::active);
        active.map(|namespace| (namespace.nsid, namespace.disk.clone())).collect()
    }

    pub(crate) fn namespace(&self, nsid: u32) -> Option<Arc<Namespace>> {
        self.state().namespaces.get(&nsid)?.active().cloned()
    }

    /// Starts to remove the tenant of `nsid`, if it is `only` or that is `None`. Returns its instance.
    pub(crate) fn detach(&self, nsid: u32, only: Option<u64>) -> Option<u64> {
        let mut state = self.state();
        let slot = state.namespaces.get_mut(&nsid)?;
        let instance = slot.instance();
        if only.is_some_and(|only| only != instance) {
            return None;
        }
        let old = std::mem::replace(slot, Slot::Leaving { instance });
        for controller in state.controllers.values().filter(|_| old.active().is_some()) {
            controller.note_namespace_change(nsid);
            controller.alert_io_queues();
        }
        drop(state);
        Some(instance)
    }
}

/// Flushes, all at once, the disks that have a cache. It must run on a reactor.
pub(crate) async fn flush(mut disks: Vec<Disk>) -> Result<(), Error> {
    disks.retain(|disk| disk.info().volatile_cache && !disk.info().read_only);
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
