//! A queue's leave to use a namespace.
//!
//! Whether a host may read or write is decided once, when its queue takes a lease, and not for each
//! command. Whatever changes the answer revokes the lease and raises the queue's signal. The queue's
//! cache and each command that a disk has share the lease, so its end means that none of those
//! commands is left and that no more can start.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use event_listener::Event;
use nvme_spec::Status;
use uuid::Uuid;

use super::{Namespace, Stamp};
use crate::controller::{Controller, Membership};
use crate::signal::Signal;
use crate::subsystem::{State, Subsystem};
use crate::sync::until;

/// What a namespace's reservation leaves a host free to do. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Permit {
    Nothing,
    Read,
    Write,
}

impl Namespace {
    fn permit(&self, controller: &Controller) -> Permit {
        let host = Uuid::from_bytes(controller.host_id);
        self.reservations.as_ref().map_or(Permit::Write, |own| own.table().permit(host))
    }

    /// A command that was checked before this may no longer run through `controller`.
    fn horizon(&self, controller: &Controller) -> Stamp {
        let aborted = controller.state().aborted.get(&self.nsid).copied();
        self.instance.max(aborted.unwrap_or_default())
    }

    /// Why, for a command that was.
    #[cold]
    pub(crate) fn refusal(&self, checked: Stamp) -> Status {
        if checked < self.instance { Status::INVALID_NAMESPACE } else { Status::ABORTED_PREEMPT }
    }
}

/// It takes the subsystem's lock when dropped, so it must not be dropped under it.
pub(crate) struct Lease {
    pub(crate) taken: Stamp,
    /// See [`Namespace::horizon`]. A later one revokes the lease.
    pub(crate) horizon: Stamp,
    terms: Arc<Terms>,
    subsystem: Subsystem,
    pub(crate) namespace: Arc<Namespace>,
}

/// The subsystem's side of a lease.
pub(crate) struct Terms {
    controller: Arc<Controller>,
    signal: Arc<Signal>,
    permit: Permit,
    /// With the status for a command that has the lease but has yet to start.
    revoked: OnceLock<Status>,
    ended: AtomicBool,
    changed: Event,
}

impl Terms {
    fn revoke(&self, status: Status) {
        if self.revoked.set(status).is_ok() {
            self.signal.raise();
            self.changed.notify(usize::MAX);
        }
    }
}

impl Lease {
    /// A lease for the queue that has `signal`, or the status that refuses its command.
    pub(crate) fn take(
        member: &Membership,
        signal: &Arc<Signal>,
        nsid: u32,
        needed: Permit,
    ) -> Result<Self, Status> {
        let Membership { subsystem, controller, .. } = member;
        let mut state = subsystem.state();
        let namespace = state.reachable(controller, nsid)?;
        let permit = namespace.permit(controller);
        if permit < needed {
            return Err(Status::RESERVATION_CONFLICT);
        }
        let (horizon, namespace) = (namespace.horizon(controller), namespace.clone());
        let terms = Arc::new(Terms {
            controller: controller.clone(),
            signal: signal.clone(),
            permit,
            revoked: OnceLock::new(),
            ended: AtomicBool::new(false),
            changed: Event::new(),
        });
        let taken = Stamp::now();
        state.leases.insert((nsid, taken), terms.clone());
        Ok(Self { taken, horizon, terms, subsystem: subsystem.clone(), namespace })
    }

    pub(crate) fn permit(&self) -> Permit {
        self.terms.permit
    }

    pub(crate) fn revocation(&self) -> Option<Status> {
        self.terms.revoked.get().copied()
    }

    pub(crate) async fn revoked(&self) -> Status {
        until(&self.terms.changed, || self.revocation().is_some()).await;
        self.revocation().expect("it is never taken back")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.subsystem.state().leases.remove(&(self.namespace.nsid, self.taken));
        self.terms.ended.store(true, Ordering::Release);
        self.terms.changed.notify(usize::MAX);
    }
}

impl State {
    /// The status of a command whose namespace has gone, or never was.
    pub(crate) fn absence(&self, nsid: u32) -> Status {
        match self.shared_nsids.contains(&nsid) {
            // Other targets may still serve it, and only a path error makes a host try them.
            true => Status::INTERNAL_PATH_ERROR,
            // For an inactive NSID too: that is what hosts get from Linux's and SPDK's targets.
            false => Status::INVALID_NAMESPACE,
        }
    }

    /// The namespace, if commands for it may come through `controller`.
    fn reachable(&self, controller: &Controller, nsid: u32) -> Result<&Arc<Namespace>, Status> {
        let slot = self.namespaces.get(&nsid).filter(|slot| slot.active().is_some());
        let seen = slot.ok_or_else(|| self.absence(nsid))?.seen_by(&controller.host);
        let namespace = seen.ok_or(Status::INVALID_NAMESPACE)?;
        match self.reaches(&controller.listener, nsid) {
            true => Ok(namespace),
            false => Err(Status::PATH_INACCESSIBLE),
        }
    }

    /// The same, for a command that has no lease and was last `checked` a while ago.
    pub(crate) fn check_again(
        &self,
        controller: &Controller,
        nsid: u32,
        checked: Stamp,
    ) -> Result<&Arc<Namespace>, Status> {
        let namespace = self.reachable(controller, nsid)?;
        match checked < namespace.horizon(controller) {
            true => Err(namespace.refusal(checked)),
            false => Ok(namespace),
        }
    }

    /// Keeps the commands that `controller` has for a namespace from starting, even if its host is
    /// allowed by the time that they could.
    pub(crate) fn abort_commands(&self, controller: &Arc<Controller>, nsid: u32) {
        controller.state().aborted.insert(nsid, Stamp::now());
        for (_, terms) in self.leases_on(Some(nsid)) {
            if Arc::ptr_eq(&terms.controller, controller) {
                terms.revoke(Status::ABORTED_PREEMPT);
            }
        }
        controller.alert_io_queues();
    }

    /// Revokes the leases that would not be given now, on one namespace or on all.
    pub(crate) fn review_leases(&self, only: Option<u32>) {
        for (nsid, terms) in self.leases_on(only) {
            match self.reachable(&terms.controller, nsid) {
                Ok(namespace) if namespace.permit(&terms.controller) == terms.permit => {}
                Ok(_) => terms.revoke(Status::RESERVATION_CONFLICT),
                Err(status) => terms.revoke(status),
            }
        }
    }

    /// Those that `matters` picks by their NSID and their controller. They include any for which an
    /// earlier caller gave up waiting.
    pub(crate) fn revoked_leases(&self, matters: impl Fn(u32, &Controller) -> bool) -> Ending {
        let revoked = self.leases_on(None).filter(|(_, terms)| terms.revoked.get().is_some());
        let chosen = revoked.filter(|(nsid, terms)| matters(*nsid, &terms.controller));
        Ending(chosen.map(|(_, terms)| terms.clone()).collect())
    }

    fn leases_on(&self, only: Option<u32>) -> impl Iterator<Item = (u32, &Arc<Terms>)> {
        let (first, last) = (only.unwrap_or(0), only.unwrap_or(u32::MAX));
        let leases = self.leases.range((first, Stamp::default())..);
        leases.map(|((nsid, _), terms)| (*nsid, terms)).take_while(move |(nsid, _)| *nsid <= last)
    }
}

/// Revoked leases, whose commands may still be running.
pub(crate) struct Ending(Vec<Arc<Terms>>);

impl Ending {
    pub(crate) async fn wait(self) {
        for terms in self.0 {
            until(&terms.changed, || terms.ended.load(Ordering::Acquire)).await;
        }
    }
}
