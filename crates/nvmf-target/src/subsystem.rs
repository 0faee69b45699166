//! A subsystem: who may reach it, where, and with what result.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use event_listener::Event;
use nvme_spec::fabrics::CNTLID_MAX;
use nvme_spec::{Nqn, ascii};
use uuid::Uuid;

use crate::ana::{Ana, AnaSetting};
use crate::controller::Controller;
use crate::error::{Error, nqn};
use crate::keys::Guard;
use crate::limits::{MAX_NSID, NSID_CEILING};
use crate::listener::Listener;
use crate::namespace::{Slot, Stamp, Terms};
use crate::observe::CloseReason;
use crate::sync::{lock, until};
use crate::target;

const SERIAL_LEN: usize = 20;
const MODEL_LEN: usize = 40;
const FIRMWARE_LEN: usize = 8;

/// What hosts see of a subsystem.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SubsystemOptions {
    serial: Option<String>,
    model: Option<String>,
    firmware: Option<String>,
    max_nsid: Option<u32>,
    cntlids: Option<RangeInclusive<u16>>,
}

impl SubsystemOptions {
    /// The model `Millrace`, and a serial number that follows from the subsystem's name.
    pub fn new() -> Self {
        Self::default()
    }

    /// Up to 20 printable ASCII characters.
    pub fn serial(self, serial: impl Into<String>) -> Self {
        Self { serial: Some(serial.into()), ..self }
    }

    /// Up to 40 printable ASCII characters.
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Up to 8 printable ASCII characters, in place of this crate's version.
    pub fn firmware(self, revision: impl Into<String>) -> Self {
        Self { firmware: Some(revision.into()), ..self }
    }

    /// The highest NSID, from 1 to 65,536, in place of 1,024.
    pub fn max_nsid(self, nsid: u32) -> Self {
        Self { max_nsid: Some(nsid), ..self }
    }

    /// The controller ids to give out, within 1 to 65,519. Targets that serve one subsystem
    /// together need ranges that do not overlap.
    pub fn cntlid_range(self, ids: RangeInclusive<u16>) -> Self {
        Self { cntlids: Some(ids), ..self }
    }
}

/// A set of namespaces under one name. Clones refer to the same one.
#[derive(Clone)]
pub struct Subsystem(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) target: Weak<target::Shared>,
    pub(crate) nqn: Nqn,
    pub(crate) serial: String,
    pub(crate) model: String,
    pub(crate) firmware: String,
    pub(crate) max_nsid: u32,
    pub(crate) cntlids: RangeInclusive<u16>,
    /// Whether it has had a disk that asks for [zero copy](bdev_core::BdevInfo::zero_copy).
    pub(crate) zero_copy: AtomicBool,
    state: Mutex<State>,
    /// Raised when a queue or a namespace has gone.
    pub(crate) departures: Event,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) namespaces: BTreeMap<u32, Slot>,
    /// Those whose latest tenant is or was a shared disk.
    pub(crate) shared_nsids: BTreeSet<u32>,
    /// By NSID, and then by age.
    pub(crate) leases: BTreeMap<(u32, Stamp), Arc<Terms>>,
    pub(crate) ana: Ana,
    /// A controller stays here until the I/O of its last queue has ended.
    pub(crate) controllers: BTreeMap<u16, Arc<Controller>>,
    pub(crate) last_cntlid: u16,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) hosts: BTreeSet<Nqn>,
    /// For those of `hosts` that must authenticate.
    pub(crate) guards: BTreeMap<Nqn, Guard>,
    pub(crate) any_host: bool,
    pub(crate) unavailable: bool,
    pub(crate) retired: bool,
}

impl State {
    pub(crate) fn allows(&self, host: &Nqn) -> bool {
        self.any_host || self.hosts.contains(host)
    }
}

impl Subsystem {
    pub(crate) fn new(
        target: Weak<target::Shared>,
        nqn: Nqn,
        options: &SubsystemOptions,
    ) -> Result<Self, Error> {
        let serial = options.serial.clone().unwrap_or_else(|| default_serial(&nqn));
        let model = options.model.clone().unwrap_or_else(|| "Millrace".into());
        let firmware = options.firmware.clone().unwrap_or_else(|| env!("CARGO_PKG_VERSION").into());
        for (what, text, len) in [
            ("serial number", &serial, SERIAL_LEN),
            ("model", &model, MODEL_LEN),
            ("firmware revision", &firmware, FIRMWARE_LEN),
        ] {
            if !ascii::fits(text, len) {
                return Err(Error::invalid(
                    what,
                    text,
                    format!("it must be at most {len} printable ASCII characters"),
                ));
            }
        }
        let max_nsid = options.max_nsid.unwrap_or(MAX_NSID);
        if !(1..=NSID_CEILING).contains(&max_nsid) {
            let reason = format!("it must be from 1 to {NSID_CEILING}");
            return Err(Error::invalid("highest NSID", max_nsid, reason));
        }
        let cntlids = options.cntlids.clone().unwrap_or(1..=CNTLID_MAX);
        let (first, last) = (*cntlids.start(), *cntlids.end());
        if first == 0 || first > last || last > CNTLID_MAX {
            let reason = format!("it must ascend, within 1 to {CNTLID_MAX}");
            return Err(Error::invalid(
                "range of controller ids",
                format!("{first} to {last}"),
                reason,
            ));
        }
        Ok(Self(Arc::new(Shared {
            target,
            nqn,
            serial,
            model,
            firmware,
            max_nsid,
            cntlids,
            zero_copy: AtomicBool::new(false),
            state: Mutex::default(),
            departures: Event::new(),
        })))
    }

    pub(crate) fn discovery(target: Weak<target::Shared>) -> Self {
        let discovery = Self::new(target, Nqn::DISCOVERY, &SubsystemOptions::new())
            .expect("the defaults are valid");
        discovery.state().any_host = true;
        discovery
    }

    /// Its name.
    pub fn nqn(&self) -> &str {
        self.0.nqn.as_str()
    }

    /// The serial number that hosts see.
    pub fn serial(&self) -> &str {
        &self.0.serial
    }

    /// The model that hosts see.
    pub fn model(&self) -> &str {
        &self.0.model
    }

    /// While this is off, Connect is refused in a way that has hosts try again, so they keep their
    /// disks and hold their I/O. Discovery still lists the subsystem, and connected queues carry on.
    pub fn set_available(&self, available: bool) {
        self.state().unavailable = !available;
    }

    /// Lets the host called `name` connect.
    pub fn allow_host(&self, name: &str) -> Result<(), Error> {
        let host = nqn(name, str::parse)?;
        self.change_access(|state| state.hosts.insert(host));
        Ok(())
    }

    /// Takes a host off the list, and disconnects it unless any host is allowed.
    pub fn disallow_host(&self, name: &str) -> Result<(), Error> {
        let host = nqn(name, Nqn::lenient)?;
        let remove = |state: &mut State| {
            state.guards.remove(&host);
            state.hosts.remove(&host)
        };
        match self.change_access(remove) {
            true => Ok(()),
            false => {
                Err(Error::NotFound { what: format!("host {host} in subsystem {}", self.0.nqn) })
            }
        }
    }

    /// Whether hosts that are not on the list may connect. Turning it off disconnects them.
    pub fn allow_any_host(&self, allow: bool) {
        self.change_access(|state| std::mem::replace(&mut state.any_host, allow) != allow);
    }

    /// Makes the subsystem reachable through `listener`. Add its namespaces first: a host that
    /// reconnects to a subsystem without them deletes its disks.
    pub fn add_listener(&self, listener: &Listener) -> Result<(), Error> {
        self.add_listener_in(listener, None)
    }

    fn add_listener_in(&self, listener: &Listener, ana: Option<&AnaSetting>) -> Result<(), Error> {
        let mut usable = false;
        self.change_access(|state| {
            usable = self.can_use(state, listener);
            let new = usable && !state.listeners.contains(listener);
            if let Some(setting) = ana.filter(|_| new) {
                state.ana.setting_mut(listener).clone_from(setting);
            }
            state.listeners.extend(new.then(|| listener.clone()));
            new
        });
        if usable { Ok(()) } else { Err(self.no_listener(listener)) }
    }

    pub(crate) fn can_use(&self, state: &State, listener: &Listener) -> bool {
        listener.0.target.ptr_eq(&self.0.target) && !listener.is_closing() && !state.retired
    }

    pub(crate) fn no_listener(&self, listener: &Listener) -> Error {
        let what = format!("open listener on {} for subsystem {}", listener.address(), self.0.nqn);
        Error::NotFound { what }
    }

    /// Disconnects the hosts that came through `listener`, and lets no more come that way. Says
    /// whether the subsystem had it.
    pub fn remove_listener(&self, listener: &Listener) -> bool {
        self.change_access(|state| {
            state.ana.forget(listener);
            state.listeners.extract_if(.., |own| own == listener).count() > 0
        })
    }

    /// How many controllers it has, counting those whose I/O is still ending.
    pub fn controller_count(&self) -> usize {
        self.state().controllers.len()
    }

    /// Applies `change`, which says whether it did anything, and then enforces the result.
    pub(crate) fn change_access(&self, change: impl FnOnce(&mut State) -> bool) -> bool {
        let mut state = self.state();
        if !change(&mut state) {
            return false;
        }
        for controller in state.controllers.values() {
            if state.retired {
                controller.disconnect(CloseReason::SubsystemRemoved);
            } else if !state.allows(&controller.host) {
                controller.disconnect(CloseReason::HostRemoved);
            } else if state.lacks_proof(controller) {
                controller.disconnect(CloseReason::Unauthenticated);
            } else if !state.listeners.contains(&controller.listener) {
                controller.disconnect(CloseReason::ListenerRemoved);
            }
        }
        drop(state);
        if let Some(target) = self.0.target.upgrade() {
            target.discovery_changed();
        }
        true
    }

    pub(crate) async fn retire(&self) {
        self.change_access(|state| {
            state.listeners.clear();
            !std::mem::replace(&mut state.retired, true)
        });
        until(&self.0.departures, || self.controller_count() == 0).await;
        for (nsid, _) in self.namespaces() {
            self.detach(nsid, None);
        }
        until(&self.0.departures, || self.state().namespaces.is_empty()).await;
    }

    pub(crate) fn each_controller(&self, call: impl Fn(&Controller)) {
        self.state().controllers.values().for_each(|controller| call(controller));
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

/// As [`Subsystem::add_listener`], with its ANA states. A listener that it has already keeps its own.
pub fn add_listener_with(
    subsystem: &Subsystem,
    listener: &Listener,
    ana: &AnaSetting,
) -> Result<(), Error> {
    subsystem.add_listener_in(listener, Some(ana))
}

/// Waits until the controllers of `host` that are being disconnected have ended their I/O.
pub async fn host_drained(subsystem: &Subsystem, host: &str) {
    let draining = |own: &Arc<Controller>| own.host.as_str() == host && own.state().is_draining();
    until(&subsystem.0.departures, || !subsystem.state().controllers.values().any(draining)).await;
}

/// Hosts put the serial number in device paths, so this must never change.
fn default_serial(nqn: &Nqn) -> String {
    let digest = Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_str().as_bytes());
    format!("{:X}", digest.simple())[..SERIAL_LEN].into()
}

impl fmt::Debug for Subsystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subsystem").field(&self.0.nqn).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_serial_number_never_changes() {
        let nqn = "nqn.2026-12.local.millrace:disk0".parse().unwrap();
        assert_eq!(default_serial(&nqn), "0D675E25579B5C8CBE87");
    }
}
