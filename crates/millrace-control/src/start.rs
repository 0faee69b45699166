//! Starting from saved state or from a configuration, and trying a configuration out.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use reactor_runtime::{Placement, Runtime};
use serde_json::Value;

use crate::config::Config;
use crate::control::{Control, Options, Stage, lock};
use crate::error::{Error, Kind};
use crate::kind::{check_names, is_added};
use crate::mend;
use crate::methods::{self, Method, Origin, Phase};
use crate::record::Record;
use crate::store::{Key, Store};

/// The most differences from the saved state that are listed.
const LISTED: usize = 32;

/// What remains to be done when the framework is initialised.
pub(crate) struct Startup {
    steps: Vec<Step>,
    /// A store that has no state yet. It gets all of it at once, so that a start that fails or is
    /// killed leaves no half of a configuration to win over the whole next time.
    new_store: Option<Store>,
}

struct Step {
    method: Method,
    params: Value,
    origin: Origin,
    place: String,
}

impl Step {
    /// Settings come first. Listeners come last, so that no host sees a target that is half made.
    /// Saved disks come before their users, so that an array finds all its members at once.
    fn rank(&self) -> u8 {
        let is_saved = matches!(self.origin, Origin::Saved(_));
        match (self.method.phase, self.method.name) {
            (Phase::Startup | Phase::Any, _) => 0,
            (_, "nvmf_subsystem_add_listener" | "nvmf_subsystem_remove_listener") => 3,
            (_, "nvmf_subsystem_listener_set_ana_state") => 3,
            _ if is_saved && (self.method.brings_disks() || self.method.stacks()) => 1,
            _ => 2,
        }
    }

    /// The disks whose first bytes will be a host's, and so must not be taken for metadata.
    fn spared(&self) -> Vec<String> {
        let params = &self.params;
        let bases = params["base_bdevs"].as_array().map_or(&[][..], Vec::as_slice);
        let names = match self.method.name {
            "nvmf_subsystem_add_ns" => std::slice::from_ref(&params["namespace"]["bdev_name"]),
            "bdev_raid_create"
                if params["superblock"] != true && params["raid_level"] != "parity" =>
            {
                bases
            }
            name if is_added(name) => bases,
            _ => &[],
        };
        names.iter().filter_map(|name| Some(name.as_str()?.into())).collect()
    }

    async fn run(self, control: &Control) -> Result<(), Error> {
        let outcome = self.method.run(control, self.params, self.origin).await;
        outcome.map(drop).map_err(|error| error.at(&self.place))
    }
}

/// The steps in the order in which they run, and the entries that name no method.
fn steps_of(config: &Config, options: &Options) -> (Vec<Step>, Vec<Error>) {
    let (mut steps, mut errors) = (Vec::new(), Vec::new());
    for entry in &config.calls {
        match methods::find(options, &entry.method) {
            // Starting is what reads the file, so it neither waits for that nor does it again.
            Ok(method) if matches!(method.name, "framework_start_init" | "framework_wait_init") => {
            }
            Ok(method) => {
                let place = if entry.place.is_empty() {
                    String::new()
                } else {
                    format!("{}, {}", entry.place, method.name)
                };
                steps.push(Step {
                    method,
                    params: entry.params.clone(),
                    origin: Origin::Config,
                    place,
                });
            }
            Err(error) => errors.push(error.at(&entry.place)),
        }
    }
    steps.sort_by_key(Step::rank);
    (steps, errors)
}

/// Finds the mistakes in `config` that show without opening a disk or a socket. It knows the
/// [kinds of disk](Options::disk_kind) in `options`, and leaves their state directory alone.
pub async fn check(config: &Config, options: &Options) -> Vec<Error> {
    if let Err(error) = check_names(&options.kinds) {
        return vec![error];
    }
    match Runtime::start(&Placement::Unpinned(1), &reactor_runtime::Options::new()) {
        Ok(runtime) => dry_run(Arc::new(runtime), config, options).await.1,
        Err(error) => vec![Kind::INTERNAL.because(error)],
    }
}

/// The records that `config` would make, and its mistakes.
async fn dry_run(
    runtime: Arc<Runtime>,
    config: &Config,
    options: &Options,
) -> (Vec<(Key, Record)>, Vec<Error>) {
    let options = Options { dry_run: true, kinds: options.kinds.clone(), ..Options::new() };
    let control = Control::new(runtime, &options);
    let (steps, mut errors) = steps_of(config, &options);
    control.state().layers.spared = steps.iter().flat_map(Step::spared).collect();
    for step in steps {
        errors.extend(step.run(&control).await.err());
    }
    let records = control
        .state()
        .records
        .in_order()
        .into_iter()
        .map(|(key, record)| (key.clone(), record.clone()))
        .collect();
    errors.extend(control.shutdown().await.err());
    (records, errors)
}

impl Control {
    /// Restores the saved state if there is one, and logs how `config` differs from it. Otherwise it
    /// applies `config`, and fails at the first entry that does.
    ///
    /// Whatever in the saved state cannot be opened is reported and retried, while the rest is served.
    /// Call this once, and after a failure call [`shutdown`](Self::shutdown).
    pub async fn start(&self, config: &Config) -> Result<(), Error> {
        check_names(&self.0.options.kinds)?;
        let mut startup = Startup { steps: Vec::new(), new_store: None };
        let mut restored = false;
        if let Some(dir) = self.0.options.state_dir.clone() {
            self.state().directory = Some(dir.clone());
            let open = {
                let dir = dir.clone();
                move || Store::open(&dir)
            };
            let opened =
                tokio::task::spawn_blocking(open).await.map_err(io::Error::other).flatten();
            match opened.map_err(|error| Error::new(Kind::IO.0, error))? {
                (store, None) => startup.new_store = Some(store),
                (store, Some(saved)) => {
                    startup.steps = self.load(&dir, saved)?;
                    *lock(&self.0.store) = Some(store);
                    self.check_differences(config).await?;
                    restored = true;
                }
            }
        }
        if !restored {
            let errors;
            (startup.steps, errors) = steps_of(config, &self.0.options);
            errors.into_iter().next().map_or(Ok(()), Err)?;
        }
        let settings = startup.steps.partition_point(|step| step.rank() == 0);
        for step in startup.steps.drain(..settings).collect::<Vec<_>>() {
            step.run(self).await?;
        }
        *lock(&self.0.startup) = Some(startup);
        if self.0.options.wait_for_rpc { Ok(()) } else { self.initialize().await }
    }

    pub(crate) async fn initialize(&self) -> Result<(), Error> {
        let startup = lock(&self.0.startup).take();
        let Startup { steps, new_store } =
            startup.ok_or_else(|| Error::new(-1, "The framework is being initialized already."))?;
        for step in steps.iter().filter(|step| step.method.name == "nvmf_subsystem_add_listener") {
            self.state().foresee_listener(&step.params);
        }
        self.state().layers.spared = steps.iter().flat_map(Step::spared).collect();
        self.run_steps(steps).await?;
        self.state().layers.spared.clear();
        self.state().foreseen.clear();
        if let Some(store) = new_store {
            let _changing = self.0.changing.lock().await;
            *lock(&self.0.store) = Some(store);
            let all = self
                .state()
                .records
                .in_order()
                .into_iter()
                .map(|(key, record)| (key.clone(), Some(record.clone())))
                .collect();
            self.save(all).await?;
        }
        self.0.stage.send_if_modified(|stage| {
            *stage == Stage::Starting && std::mem::replace(stage, Stage::Running) != Stage::Running
        });
        tokio::spawn(mend::run(Arc::downgrade(&self.0)));
        Ok(())
    }

    /// Opens the stores and arrays on the disks so far before each step that may refer to them.
    async fn run_steps(&self, steps: Vec<Step>) -> Result<(), Error> {
        // A configuration fails without one of its disks, so after the last no more are coming.
        // Saved ones may only be late.
        let is_last = |step: &Step| step.method.brings_disks() && step.origin == Origin::Config;
        let (last, mut is_settled) = (steps.iter().rposition(is_last), true);
        let settle = async |for_good| {
            let settled =
                async { if for_good { self.settle_for_good().await } else { self.settle().await } };
            if tokio::time::timeout(methods::DEADLINE, settled).await.is_err() {
                tracing::warn!("the start goes on while a disk is still being examined");
            }
        };
        for (index, step) in steps.into_iter().enumerate() {
            let brings_disks = step.method.brings_disks() || step.rank() == 1;
            if !brings_disks && !is_settled {
                settle(false).await;
            }
            is_settled = !brings_disks && !step.method.stacks();
            step.run(self).await?;
            if last == Some(index) {
                settle(true).await;
            }
        }
        settle(false).await;
        Ok(())
    }

    /// Takes `saved` as the records, and returns the steps that make them true.
    fn load(&self, dir: &Path, saved: BTreeMap<Key, Value>) -> Result<Vec<Step>, Error> {
        let place =
            |key: &Key| format!("the state in {dir:?}, at {}", key.join(" ").escape_debug());
        let unreadable = |key: &Key, cause: &dyn std::fmt::Display, writer: &str| {
            let remedy = format!("It was left as it is; run the {writer} that wrote it");
            Kind::INVALID.because(format!("{cause}. {remedy}")).at(&place(key))
        };
        let mut state = self.state();
        for (key, value) in saved {
            let record = serde_json::from_value(value)
                .map_err(|cause| unreadable(&key, &cause, "newer release"))?;
            state.records.apply([(key, Some(record))]);
        }
        let step = |(key, record): (&Key, &Record)| {
            let method = methods::find(&self.0.options, &record.method).map_err(|_| {
                let writer = if is_added(&record.method) { "program" } else { "newer release" };
                unreadable(key, &format_args!("there is no method {:?}", record.method), writer)
            })?;
            Ok(Step {
                method,
                params: record.params.clone().into(),
                origin: Origin::Saved(record.pin),
                place: place(key),
            })
        };
        let mut steps =
            state.records.in_order().into_iter().map(step).collect::<Result<Vec<_>, Error>>()?;
        steps.sort_by_key(Step::rank);
        Ok(steps)
    }

    /// The saved state wins, unless that would let in by its name a host that is meant to have a key.
    async fn check_differences(&self, config: &Config) -> Result<(), Error> {
        if config.calls.is_empty() {
            return Ok(());
        }
        let (asked, mistakes) = dry_run(self.0.runtime.clone(), config, &self.0.options).await;
        let mut differences = Vec::from_iter(
            mistakes.iter().map(|mistake| format!("the configuration has a mistake: {mistake}")),
        );
        let state = self.state();
        for (key, record) in asked.iter().filter(|(_, record)| record.method != "bdev_examine") {
            let object = key.join(" ");
            let has_key =
                |record: &Record| record.params.get("dhchap_key").is_some_and(Value::is_string);
            if record.method == "nvmf_subsystem_add_host"
                && has_key(record)
                && state.records.get(key).is_some_and(|saved| !has_key(saved))
            {
                return Err(Kind::INVALID.because(format!(
                    "{object} is given a key, but the saved state lets it in without one; start \
                     without the key, and call nvmf_subsystem_set_keys"
                )));
            }
            differences.extend(match state.records.get(key) {
                None => Some(format!("{object} is not in the saved state, and is not made")),
                Some(saved)
                    if (&saved.method, &saved.params) == (&record.method, &record.params) =>
                {
                    None
                }
                Some(saved) => {
                    let (saved, asked) =
                        (Value::from(saved.params.clone()), Value::from(record.params.clone()));
                    Some(format!("{object} stays {saved}, not {asked}"))
                }
            });
        }
        let asked = BTreeMap::from_iter(asked);
        let only_saved =
            state.records.in_order().into_iter().filter(|(key, _)| !asked.contains_key(*key));
        // Marks come from reading the disks, which a dry run does not.
        let only_saved = only_saved.filter(|(_, record)| record.method != "bdev_examine");
        differences.extend(
            only_saved.map(|(key, _)| format!("{} is only in the saved state", key.join(" "))),
        );
        for difference in differences.iter().take(LISTED) {
            tracing::warn!(difference, "the saved state wins over the configuration");
        }
        if differences.len() > LISTED {
            tracing::warn!(
                more = differences.len() - LISTED,
                "the saved state differs in further ways"
            );
        }
        Ok(())
    }
}
