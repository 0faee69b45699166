//! Which hosts must authenticate to a subsystem, and with what.

use nvme_auth::{Algorithms, Keys};
use nvme_spec::Nqn;

use crate::controller::Controller;
use crate::error::{Error, nqn};
use crate::subsystem::{State, Subsystem};
use crate::sync::lock;
use crate::target::Target;

/// What a host must prove that it has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// These.
    Keys(Keys),
    /// Keys that cannot be had for now. The host is kept out, and told to try again.
    Missing,
}

impl State {
    pub(crate) fn keys_of(&self, host: &Nqn) -> Option<Keys> {
        match self.guards.get(host)? {
            Guard::Keys(keys) => Some(keys.clone()),
            Guard::Missing => None,
        }
    }

    /// Whether a queue of `controller` came in freely, and its host has since been given keys.
    pub(crate) fn lacks_proof(&self, controller: &Controller) -> bool {
        self.guards.contains_key(&controller.host)
            && controller.state().queues.values().any(|own| lock(&own.authenticated).is_none())
    }
}

impl Subsystem {
    /// Lets the host called `name` connect only if it authenticates with `keys` on each queue, even
    /// while [any host](Self::allow_any_host) is allowed.
    ///
    /// Call it again to change them. Connections that authenticated with earlier keys stay, and any
    /// that never did are closed. [`disallow_host`](Self::disallow_host) forgets them.
    pub fn allow_host_with_keys(&self, name: &str, keys: &Keys) -> Result<(), Error> {
        nqn(name, str::parse)?;
        allow_guarded_host(self, name, Some(Guard::Keys(keys.clone())))
    }
}

/// Allows a host of any name that fits on the wire, and sets or lifts its guard in the same step.
pub fn allow_guarded_host(
    subsystem: &Subsystem,
    name: &str,
    guard: Option<Guard>,
) -> Result<(), Error> {
    let host = nqn(name, Nqn::lenient)?;
    subsystem.change_access(|state| {
        let earlier = match guard.clone() {
            Some(guard) => state.guards.insert(host.clone(), guard),
            None => state.guards.remove(&host),
        };
        state.hosts.insert(host) || earlier != guard
    });
    Ok(())
}

impl Target {
    /// Narrows the hashes and groups with which hosts may authenticate from now on.
    pub fn set_auth_algorithms(&self, algorithms: &Algorithms) {
        *lock(&self.0.algorithms) = algorithms.clone();
    }
}
