//! A controller as its users see it.

mod association;
pub(crate) mod health;
mod recovery;
mod scan;

use std::fmt;
use std::sync::Arc;

use nvme_spec::Nqn;
use nvme_spec::identify::IdentifyController;

use self::recovery::Keeper;
use crate::error::{Error, ErrorKind, error};
use crate::machine::drive;
use crate::namespace::Namespace;
use crate::options::{Options, Route};
use crate::shared::{Phase, Shared, State};
use crate::transport::Connector;

/// What a controller says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControllerInfo {
    /// The subsystem's serial number.
    pub serial: String,
    /// Its model.
    pub model: String,
    /// Its firmware revision.
    pub firmware: String,
    /// The controller's identifier (CNTLID), which may change with each connection.
    pub id: u16,
    /// The name by which it knows this host.
    pub host_nqn: String,
    pub(crate) identify: Option<Arc<IdentifyController>>,
}

/// All that the controller said of itself when it last connected.
pub fn identify(controller: &Controller) -> IdentifyController {
    controller.info().identify.map(Arc::unwrap_or_clone).unwrap_or_default()
}

/// A lasting connection to a subsystem, which survives the loss of its links.
///
/// Clones refer to the same one, from any thread. When the last of them and of its
/// [`Namespace`]s is dropped, it shuts down in the background.
#[derive(Clone)]
pub struct Controller(pub(crate) Arc<Owner>);

/// Keeps the controller's machine running.
pub(crate) struct Owner(pub(crate) Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.update(|state| state.stop_requested = true);
    }
}

impl Controller {
    /// Connects to a subsystem and learns its namespaces. It tries once.
    ///
    /// The current reactor runs the admin queue from then on, so it must keep running: the target
    /// drops a host that sends no Keep Alive, and the disks are lost when the reactor is dropped.
    ///
    /// # Panics
    ///
    /// Outside a reactor.
    pub async fn connect(
        connector: Connector,
        subsystem_nqn: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        // Lenient, since the name is the target's to choose and Linux's allows any.
        let subsystem = Nqn::lenient(subsystem_nqn).map_err(|cause| {
            error(ErrorKind::InvalidInput, format!("subsystem NQN {subsystem_nqn:?}: {cause}"))
        })?;
        let shared = Arc::new(Shared::new(Route::new(&connector, subsystem, options)?));
        let controller = Self(Arc::new(Owner(shared.clone())));
        let keeper = Keeper::new(shared.clone());
        reactor_runtime::spawn(drive(async |clock| keeper.run(clock).await)).detach();
        shared.until_live_after(0).await.map(|()| controller)
    }

    /// What it said about itself when it last connected.
    pub fn info(&self) -> ControllerInfo {
        self.shared().read(|state| state.info.clone())
    }

    /// Whether it has a working connection now. While it has none, requests wait.
    pub fn is_connected(&self) -> bool {
        self.shared().read(State::is_live)
    }

    /// Lets the commands in flight finish, disconnects and connects again. Other requests wait
    /// meanwhile, and none fails.
    ///
    /// It returns when the new connection is up, or fails when the host gives up: see
    /// [`Options::reconnect_for`]. If the host is already reconnecting, it waits for that. Any
    /// executor may await this, and the reset goes on if the future is dropped.
    pub async fn reset(&self) -> Result<(), Error> {
        let shared = self.shared();
        let epoch = shared.update(|state| {
            if state.is_live() {
                state.phase = Phase::Draining;
            }
            state.epoch
        });
        shared.until_live_after(epoch).await
    }

    /// The identifiers of its active namespaces, in ascending order.
    pub fn namespaces(&self) -> Vec<u32> {
        self.shared().read(|state| state.catalogue.keys().copied().collect())
    }

    /// One of its namespaces, for [`Disk::new`](bdev_core::Disk::new).
    pub fn namespace(&self, nsid: u32) -> Result<Namespace, Error> {
        let route = &self.shared().route;
        Namespace::open(self, nsid)
            .map_err(|e| e.about(format_args!("namespace {nsid} of {route}")))
    }

    /// Lets the commands in flight finish, fails other requests as removed, tells the controller
    /// to shut down, and disconnects. Its disks are lost. Any executor may await this, and the
    /// shutdown goes on if the future is dropped.
    pub async fn shutdown(&self) {
        stop(self.shared()).await;
    }

    /// Shuts down if this is the last handle.
    pub(crate) async fn release(self) {
        if let Some(owner) = Arc::into_inner(self.0) {
            stop(&owner.0).await;
        }
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

async fn stop(shared: &Shared) {
    shared.update(|state| state.stop_requested = true);
    shared.until(|state| state.finished).await;
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Controller({})", self.shared().route)
    }
}
