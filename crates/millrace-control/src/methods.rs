//! The table of methods, and what each is given.
//!
//! A method that changes something reads its parameters, gets hold of whatever may be slow or fail,
//! takes its [`turn`](Call::turn), checks, saves and applies. What it has to apply before it saves,
//! it undoes if saving fails.

pub(crate) mod ana;
pub(crate) mod arrays;
mod custom;
mod describe;
pub(crate) mod disks;
mod examine;
mod framework;
pub(crate) mod hosts;
mod keyring;
pub(crate) mod listeners;
mod log;
mod namespaces;
mod observe;
mod qos;
mod rbd;
mod referrals;
pub(crate) mod remote;
mod removal;
mod sockets;
mod stores;
mod subsystems;
pub(crate) mod transport;
mod tuning;
mod volumes;

use std::pin::Pin;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::MutexGuard;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use crate::control::{Control, Options, Stage};
use crate::error::{Error, Kind, nearest};
use crate::kind::is_added;
use crate::params::Params;
use crate::record::{self, Edit, Record};

/// SPDK's client waits for 60 seconds.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

const TABLES: &[&[Method]] = &[
    framework::METHODS,
    tuning::METHODS,
    sockets::METHODS,
    log::METHODS,
    disks::CREATORS,
    disks::METHODS,
    rbd::CREATORS,
    rbd::METHODS,
    removal::METHODS,
    describe::METHODS,
    qos::METHODS,
    remote::METHODS,
    examine::METHODS,
    arrays::METHODS,
    stores::METHODS,
    volumes::METHODS,
    transport::METHODS,
    subsystems::METHODS,
    keyring::METHODS,
    hosts::METHODS,
    namespaces::METHODS,
    listeners::METHODS,
    ana::METHODS,
    referrals::METHODS,
    observe::METHODS,
];

/// Names from before SPDK 19.10, and today's.
const ALIASES: &[(&str, &str)] = &[
    ("construct_malloc_bdev", "bdev_malloc_create"),
    ("construct_null_bdev", "bdev_null_create"),
    ("construct_nvme_bdev", "bdev_nvme_attach_controller"),
    ("nvmf_subsystem_create", "nvmf_create_subsystem"),
];

/// When a method may be called: before `framework_start_init`, after it, or at either time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Startup,
    Runtime,
    Any,
}

pub(crate) type Reply = Pin<Box<dyn Future<Output = Result<Value, Error>> + Send>>;

#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub(crate) name: &'static str,
    pub(crate) phase: Phase,
    body: fn(Call) -> Reply,
}

macro_rules! method {
    ($name:literal, $phase:ident, $body:expr) => {
        $crate::methods::Method {
            name: $name,
            phase: $crate::methods::Phase::$phase,
            body: |call| Box::pin($body(call)),
        }
    };
}
use method;

/// Millrace's, and then those that the program has added.
fn all(options: &Options) -> impl Iterator<Item = Method> {
    TABLES.iter().copied().flatten().copied().chain(options.kinds.iter().flat_map(custom::methods))
}

pub(crate) fn find(options: &Options, name: &str) -> Result<Method, Error> {
    let current = ALIASES.iter().find(|(old, _)| *old == name).map_or(name, |(_, current)| current);
    all(options).find(|method| method.name == current).ok_or_else(|| {
        let hint = nearest(name, all(options).map(|method| method.name));
        let owner = if is_added(name) { "this program" } else { "Millrace" };
        Kind::UNKNOWN_METHOD.because(format!("{owner} has no {name:?}{hint}"))
    })
}

impl Method {
    /// Whether it opens disks that may hold layers, or says which of them do.
    pub(crate) fn brings_disks(&self) -> bool {
        let opens = |table: &[Method]| table.iter().any(|own| own.name == self.name);
        opens(disks::CREATORS)
            || opens(rbd::CREATORS)
            || matches!(self.name, "bdev_nvme_attach_controller" | "bdev_examine")
    }

    /// Whether it may build a disk on others.
    pub(crate) fn stacks(&self) -> bool {
        self.name == "bdev_raid_create" || is_added(self.name)
    }

    pub(crate) fn check_stage(&self, stage: Stage) -> Result<(), Error> {
        let refusal = match (self.phase, stage) {
            (_, Stage::Stopped) => "The target is stopping.",
            (Phase::Startup, Stage::Running) => {
                "Method may only be called before framework is initialized. Start tgt with --wait-for-rpc, and call it before framework_start_init."
            }
            (Phase::Runtime, Stage::Starting) => {
                "Method may only be called after framework is initialized using framework_start_init RPC."
            }
            _ => return Ok(()),
        };
        Err(Error::new(-1, refusal))
    }

    pub(crate) fn run(&self, control: &Control, params: Value, origin: Origin) -> Reply {
        match Params::new(self.name, params) {
            Ok(params) => {
                let (control, deadline) = (control.clone(), Instant::now() + DEADLINE);
                let call =
                    (self.body)(Call { control, params, method: self.name, origin, deadline });
                Box::pin(async { call.await.map_err(Error::with_remedy_for_descriptors) })
            }
            Err(error) => Box::pin(std::future::ready(Err(error))),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    Rpc,
    Config,
    /// The record is there already. What cannot be opened is kept as missing, and retried.
    Saved(Option<record::Pin>),
}

pub(crate) struct Call {
    pub(crate) control: Control,
    pub(crate) params: Params,
    method: &'static str,
    origin: Origin,
    deadline: Instant,
}

impl Call {
    fn is_restoring(&self) -> bool {
        matches!(self.origin, Origin::Saved(_))
    }

    fn is_dry_run(&self) -> bool {
        self.control.0.options.dry_run
    }

    fn saved_pin(&self) -> Option<record::Pin> {
        match self.origin {
            Origin::Saved(pin) => pin,
            _ => None,
        }
    }

    /// Gives `future` until the call's deadline.
    async fn within<T>(&self, what: &str, future: impl Future<Output = T>) -> Result<T, Error> {
        let late = |_| {
            Kind::TIMED_OUT.because(format!("{what} took more than {} seconds", DEADLINE.as_secs()))
        };
        timeout_at(self.deadline, future).await.map_err(late)
    }

    /// As [`within`](Self::within), for a change that a store or an array goes on with regardless.
    async fn lasting<T>(&self, what: &str, change: impl Future<Output = T>) -> Result<T, Error> {
        let late =
            |error: Error| Error::new(error.code(), format!("{error}, and may yet take effect"));
        self.within(what, change).await.map_err(late)
    }

    /// As [`lasting`](Self::lasting), for a change of several steps that has a task of its own.
    async fn joined<T>(&self, what: &str, task: JoinHandle<T>) -> Result<T, Error> {
        self.lasting(what, task).await?.map_err(|stopped| Kind::INTERNAL.because(stopped))
    }

    /// In a dry run, refuses a name that no disk has or could turn out to have.
    fn check_could_exist(&self, disk: &str) -> Result<(), Error> {
        let state = self.control.state();
        match state.could_appear(disk) {
            true => Ok(()),
            false => state.disk(disk, Kind::NO_DEVICE).map(drop),
        }
    }

    /// Waits for earlier changes to finish, and keeps later ones out.
    async fn turn(&self) -> Result<MutexGuard<'_, ()>, Error> {
        let turn = self.within("an earlier call", self.control.0.changing.lock()).await?;
        match self.control.stage() {
            Stage::Stopped => Err(Error::new(-1, "The target is stopping.")),
            _ => Ok(turn),
        }
    }

    /// This call, as it would be replayed.
    fn record(&self) -> Record {
        Record::new(self.method, self.params.fields())
    }

    async fn save(&self, edits: impl Into<Vec<Edit>>) -> Result<(), Error> {
        if self.is_restoring() { Ok(()) } else { self.control.save(edits.into()).await }
    }

    /// Ends a call that has removed something, once that has drained. Other calls go on meanwhile.
    /// The change stands whatever the disks do, so being late is no failure.
    async fn drain(
        &self,
        turn: MutexGuard<'_, ()>,
        removal: impl Future<Output = ()> + Send + 'static,
    ) -> Result<Value, Error> {
        if !drains_by(self.deadline, turn, removal).await {
            tracing::warn!(
                method = self.method,
                "a disk has not finished its I/O; its name stays taken until it does"
            );
        }
        Ok(true.into())
    }

    /// The `nqn` of a subsystem's method. There is only one target for `tgt_name` to name.
    fn nqn(&mut self) -> Result<String, Error> {
        self.params.only("tgt_name", "nvmf_tgt")?;
        self.params.required("nqn")
    }
}

/// Gives up `turn` once `removal` has begun, and says whether it ended in time. It goes on regardless.
async fn drains_by(
    deadline: Instant,
    turn: MutexGuard<'_, ()>,
    removal: impl Future<Output = ()> + Send + 'static,
) -> bool {
    let mut removal = Box::pin(removal);
    // The first poll makes the change, which the next call must see.
    if futures_lite::future::poll_once(&mut removal).await.is_some() {
        return true;
    }
    drop(turn);
    timeout_at(deadline, tokio::spawn(removal)).await.is_ok()
}
