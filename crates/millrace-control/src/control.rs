//! The handle to a target's control plane.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bdev_core::Disk;
use nvmf_target::Target;
use reactor_runtime::Runtime;
use reactor_runtime::internal::nearest_reactor;
use serde_json::Value;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::error::{Error, Kind};
use crate::kind::{AddedKind, DiskKind};
use crate::methods::{self, DEADLINE, Origin};
use crate::record::Edit;
use crate::start::Startup;
use crate::state::{Missing, Product, State};
use crate::store::Store;

/// How long past its deadline a call may take to save what it has done.
const SAVE_GRACE: Duration = Duration::from_secs(15);

/// Settings for a [`Control`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) wait_for_rpc: bool,
    pub(crate) advertised: Option<IpAddr>,
    pub(crate) max_connections: Option<usize>,
    pub(crate) kinds: Vec<AddedKind>,
    /// Opens no disk and no socket, to find a configuration's mistakes.
    pub(crate) dry_run: bool,
}

impl Options {
    /// Nothing is saved, and the target starts at once.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps every change in `dir` before it is acknowledged, and restores them at the start.
    pub fn state_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(dir.into()), ..self }
    }

    /// Applies only start-up settings until `framework_start_init` is called.
    pub fn wait_for_rpc(self, wait_for_rpc: bool) -> Self {
        Self { wait_for_rpc, ..self }
    }

    /// The address that discovery gives for every listener.
    pub fn advertise(self, address: IpAddr) -> Self {
        Self { advertised: Some(address), ..self }
    }

    /// See [`Target::set_max_connections`].
    pub fn max_connections(self, limit: usize) -> Self {
        Self { max_connections: Some(limit), ..self }
    }

    /// Adds the methods of a kind of disk. [`Control::start`] fails if their names will not do.
    pub fn disk_kind(mut self, kind: impl DiskKind) -> Self {
        self.kinds.push(AddedKind::new(kind));
        self
    }
}

/// A target and its configuration. Clones refer to the same one. Its futures need a tokio runtime
/// with timers.
#[derive(Clone)]
pub struct Control(pub(crate) Arc<Shared>);

/// Where the framework is, in SPDK's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Starting,
    Running,
    Stopped,
}

pub(crate) struct Shared {
    pub(crate) options: Options,
    target: Target,
    /// Held briefly, and never across an await.
    state: Mutex<State>,
    /// Held by a call from checking that it may make its change until it has made and saved it.
    pub(crate) changing: tokio::sync::Mutex<()>,
    /// Set once changes are being saved.
    pub(crate) store: Mutex<Option<Store>>,
    pub(crate) startup: Mutex<Option<Startup>>,
    pub(crate) stage: watch::Sender<Stage>,
    pub(crate) stop: watch::Sender<bool>,
    pub(crate) runtime: Arc<Runtime>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The open disk with this name, UUID or `store/volume` alias.
pub fn find_disk(control: &Control, name: &str) -> Option<Disk> {
    control.disk(name).ok()
}

impl Control {
    /// A target on `runtime`'s reactors, which serves nothing until [`start`](Self::start).
    pub fn new(runtime: impl Into<Arc<Runtime>>, options: &Options) -> Self {
        let runtime = runtime.into();
        let target = Target::new(runtime.reactors());
        options.max_connections.into_iter().for_each(|limit| target.set_max_connections(limit));
        Self(Arc::new(Shared {
            options: options.clone(),
            target,
            state: Mutex::default(),
            changing: tokio::sync::Mutex::new(()),
            store: Mutex::new(None),
            startup: Mutex::new(None),
            stage: watch::Sender::new(Stage::Starting),
            stop: watch::Sender::new(false),
            runtime,
        }))
    }

    /// Calls a method, with an object of parameters or `Value::Null`.
    ///
    /// A call that fails changes nothing. One whose future is dropped goes on to its end.
    pub async fn call(&self, method: &str, params: Value) -> Result<Value, Error> {
        let method = methods::find(&self.0.options, method)?;
        method.check_stage(self.stage())?;
        let running = tokio::spawn(method.run(self, params, Origin::Rpc));
        match tokio::time::timeout(DEADLINE + SAVE_GRACE, running).await {
            Ok(Ok(result)) => result,
            Ok(Err(stopped)) => Err(Kind::INTERNAL.because(stopped)),
            Err(_) => Err(Kind::TIMED_OUT.because(
                "the call is stuck, and may yet take effect; look at the state directory's disk",
            )),
        }
    }

    /// The disks that are open, in the order in which they were made. Those that another disk or
    /// a volume store is built on are [claimed](Disk::claimed_by).
    pub fn disks(&self) -> Vec<Disk> {
        self.state()
            .disks_in_order()
            .into_iter()
            .filter_map(|(_, entry)| entry.live.clone().ok())
            .collect()
    }

    /// The target. Changes made to it directly are neither saved nor listed.
    pub fn target(&self) -> &Target {
        &self.0.target
    }

    /// Completes once `spdk_kill_instance` has been called.
    pub async fn stop_requested(&self) {
        // The sender is in `self`, so it cannot close.
        let _ = self.0.stop.subscribe().wait_for(|&requested| requested).await;
    }

    /// Refuses further calls, waits for I/O to end, and flushes and closes the disks. The saved state
    /// stays as it is.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.0.stage.send_replace(Stage::Stopped);
        let _changing = self.0.changing.lock().await;
        let io_error = |error: &dyn fmt::Display| Error::new(Kind::IO.0, error);
        let mut outcome = self.target().shutdown().await.map_err(|error| io_error(&error));
        outcome = outcome.and(self.save_recipes().await);
        let disks = self.state().closing_order();
        let mut images = JoinSet::new();
        for (disk, store) in disks {
            if let Some(store) = store.filter(|_| !disk.is_removed()) {
                outcome = outcome.and(store.close().await.map_err(|error| io_error(&error)));
            }
            // Each may wait for a cluster that is down, so they do that together.
            let product = self.state().disks.get(disk.name()).map(|own| own.source.product());
            if product == Some(Product::Rbd) {
                images.spawn(async move { disk.remove().await });
            } else {
                disk.remove().await;
            }
        }
        images.join_all().await;
        let controllers = Vec::from_iter(
            self.state().controllers.values().flat_map(|entry| entry.controllers().cloned()),
        );
        for controller in controllers {
            controller.shutdown().await;
        }
        lock(&self.0.store).take();
        outcome
    }

    pub(crate) fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub(crate) fn missing(&self) -> Vec<Missing> {
        self.state().missing()
    }

    pub(crate) fn disk(&self, name_or_uuid: &str) -> Result<Disk, Error> {
        self.state().live_disk(name_or_uuid, Kind::NO_DEVICE)
    }

    pub(crate) fn stage(&self) -> Stage {
        *self.0.stage.borrow()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }

    /// Runs a future on the reactor that keeps listeners and admin queues.
    pub(crate) async fn on_reactor<F>(
        &self,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Result<F::Output, Error>
    where
        F: Future<Output: Send> + 'static,
    {
        self.on_reactor_near(None, make).await
    }

    /// As [`on_reactor`](Self::on_reactor), but on one of NUMA node `node` if there is any.
    pub(crate) async fn on_reactor_near<F>(
        &self,
        node: Option<u32>,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Result<F::Output, Error>
    where
        F: Future<Output: Send> + 'static,
    {
        nearest_reactor(self.runtime().reactors(), node)
            .spawn(make)
            .await
            .map_err(|stopped| Kind::INTERNAL.because(stopped))
    }

    /// Makes `edits` durable, if there is a state directory, and then applies them to the records.
    /// The caller holds `changing`.
    pub(crate) async fn save(&self, mut edits: Vec<Edit>) -> Result<(), Error> {
        self.state().records.number(&mut edits);
        if lock(&self.0.store).is_some() {
            let encode = |(key, record): &Edit| {
                (key.clone(), record.as_ref().map(|record| serde_json::json!(record)))
            };
            let (control, encoded) = (self.clone(), Vec::from_iter(edits.iter().map(encode)));
            let commit = move || {
                lock(&control.0.store).as_mut().map_or(Ok(()), |store| store.commit(&encoded))
            };
            let committed =
                tokio::task::spawn_blocking(commit).await.map_err(std::io::Error::other).flatten();
            committed.map_err(|cause| {
                Kind::IO.because(format!("the change cannot be saved, so it was not made: {cause}"))
            })?;
        }
        self.state().records.apply(edits);
        Ok(())
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Control").field("stage", &self.stage()).finish_non_exhaustive()
    }
}
