//! A controller as its users see it.

pub(crate) mod ana;
mod association;
pub(crate) mod errands;
pub(crate) mod health;
mod recovery;
mod scan;
pub(crate) mod sharing;

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use bdev_core::{Bdev, BdevInfo};
use nvme_spec::Nqn;
use nvme_spec::identify::IdentifyController;

use self::health::{Event, Health};
use self::recovery::Keeper;
use crate::error::{Error, ErrorKind, error};
use crate::machine::{Passive, drive};
use crate::multipath::Multipath;
use crate::namespace::Namespace;
use crate::options::{Options, Route};
use crate::queue_set::Member;
use crate::raw::{RawCommand, RawReply};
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
    /// The name by which it knows this host. A PCIe drive knows none.
    pub host_nqn: String,
    pub(crate) identify: Option<Arc<IdentifyController>>,
}

/// All that the controller said of itself when it last connected.
pub fn identify(controller: &Controller) -> IdentifyController {
    controller.info().identify.map(Arc::unwrap_or_clone).unwrap_or_default()
}

/// Whether it has stopped in good order, with its cache saved.
pub fn is_shut_down(controller: &Controller) -> bool {
    controller.shared().read(|state| state.shutdown_confirmed)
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
        // A target can offer this name in its discovery log, and is not asked to prove itself under it.
        if subsystem.is_discovery() {
            let cause = format!("{subsystem} is the discovery service, which has no disks");
            return Err(error(ErrorKind::InvalidInput, cause));
        }
        Self::start(Route::new(&connector, Some(subsystem), options)?).await
    }

    async fn start(route: Route) -> Result<Self, Error> {
        let (controller, keeper) = Self::new(route);
        reactor_runtime::spawn(drive(async |clock| keeper.run(clock).await)).detach();
        if let Err(cause) = controller.shared().until_live_after(0).await {
            // So that the caller finds the device free if it tries again.
            controller.shutdown().await;
            return Err(cause);
        }
        Ok(controller)
    }

    fn new(route: Route) -> (Self, Keeper) {
        let shared = Arc::new(Shared::new(route));
        (Self(Arc::new(Owner(shared.clone()))), Keeper::new(shared))
    }

    /// What it said about itself when it last connected.
    pub fn info(&self) -> ControllerInfo {
        self.shared().read(|state| state.info.clone())
    }

    /// Whether it has a working connection now. While it has none, requests wait.
    pub fn is_connected(&self) -> bool {
        self.shared().read(State::is_live)
    }

    /// Why it has stopped for good, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.shared().read(|state| match &state.phase {
            Phase::Stopped(cause) => Some(cause.clone().about(&self.shared().route)),
            _ => None,
        })
    }

    /// Reads its health log. This fails without a connection, and does not wait for one. Any
    /// executor may await it.
    pub async fn health(&self) -> Result<Health, Error> {
        health::health(self).await.map(Health::new)
    }

    /// The events that it has reported since the last call, oldest first; at most the last 64. The
    /// host has already acted on them, and has logged warnings.
    pub fn take_events(&self) -> Vec<Event> {
        self.shared().update(|state| state.events.drain(..).collect())
    }

    /// Passes an admin command through. This fails without a connection, and does not wait for one.
    /// Any executor may await it.
    ///
    /// Commands that format, manage or attach namespaces are refused while any namespace is in use.
    pub async fn admin_command(&self, command: RawCommand) -> Result<RawReply, Error> {
        let shared = self.shared();
        let (epoch, max_len) = shared.read(|state| (state.epoch, state.offer.max_transfer));
        let reply = match command.for_admin(max_len) {
            Ok((command, data, limit)) => errands::send(shared, epoch, command, data, limit).await,
            Err(refusal) => Err(refusal),
        };
        reply.map(RawReply::new).map_err(|cause| cause.about(&shared.route))
    }

    /// Passes an I/O command through, on the current reactor's queue.
    ///
    /// # Panics
    ///
    /// Outside a reactor. There, use [`QueuePair::command`](crate::QueuePair::command).
    pub async fn io_command(&self, command: RawCommand) -> Result<RawReply, Error> {
        Member::of_reactor(self.clone())?.command(command).await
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
        Multipath::only(self).namespace(nsid)
    }

    /// The size, limits and abilities of one of its namespaces.
    pub fn namespace_info(&self, nsid: u32) -> Result<BdevInfo, Error> {
        self.namespace(nsid).map(|namespace| namespace.info())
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

/// As [`Controller::connect`], for a transport that is [`Local`](crate::transport::Local).
pub async fn attach(connector: Connector, options: &Options) -> Result<Controller, Error> {
    Controller::start(Route::new(&connector, None, options)?).await
}

/// The machine of a local controller, for an owner that polls it in place of a reactor. Dropping it
/// stops the controller.
pub struct PassiveAdmin(Passive);

impl PassiveAdmin {
    /// The controller is of no use until [`Controller::is_connected`].
    pub fn new(connector: Connector, options: &Options) -> Result<(Self, Controller), Error> {
        let (controller, keeper) = Controller::new(Route::new(&connector, None, options)?);
        Ok((Self(Passive::new(async |clock| keeper.run(clock).await)), controller))
    }

    /// Does whatever is due.
    pub fn poll(&mut self, now: Instant) {
        self.0.poll(now);
    }
}

impl fmt::Debug for PassiveAdmin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PassiveAdmin").finish_non_exhaustive()
    }
}

async fn stop(shared: &Shared) {
    shared.update(|state| state.stop_requested = true);
    shared.until(|state| state.finished).await;
}

impl PartialEq for Controller {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Controller {}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Controller({})", self.shared().route)
    }
}
