//! Disks of the kinds that the program has added. Like an array without a superblock, each comes
//! back only by being made again in the same way, on the same disks.

use std::io;
use std::time::Duration;

use bdev_core::{Claim, Disk, DiskOptions};
use serde_json::Value;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::jobs::{Hold, Jobs};
use crate::control::{Control, Stage};
use crate::error::{Error, Kind};
use crate::kind::{AddedKind, Opening};
use crate::mend::note;
use crate::methods::DEADLINE;
use crate::record::{Edit, Pin, Record, key};
use crate::state::{DiskEntry, Live, Source, State};

/// How long a failure to open stands: until the next round of mending.
const REST: Duration = Duration::from_millis(500);

/// It lasts as long as the disk's [`DiskEntry`].
pub(crate) struct CustomEntry {
    pub(crate) plan: Plan,
    /// They outlast a disk that is lost, since its I/O may still be draining.
    claims: Vec<Claim>,
    next_try: Instant,
}

/// How to make the disk.
#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) kind: AddedKind,
    /// The kind's own.
    pub(crate) params: Value,
    pub(crate) uuid: Option<Uuid>,
    pub(crate) bases: Vec<Base>,
}

#[derive(Clone)]
pub(crate) struct Base {
    pub(crate) name: String,
    /// What it was when the disk last had it. After a restart, `None` for one that is in RAM.
    pub(crate) uuid: Option<Uuid>,
}

/// A disk that has been made, and has yet to be listed.
pub(crate) struct Opened {
    pub(crate) disk: Disk,
    bases: Vec<Disk>,
    claims: Vec<Claim>,
}

fn waits_for(base: &str) -> String {
    format!("it waits for disk {base:?}")
}

impl Plan {
    pub(crate) fn base_names(&self) -> impl Iterator<Item = &String> {
        self.bases.iter().map(|base| &base.name)
    }

    /// Its bases, if all are there and are those that it had.
    pub(crate) fn find_bases(&self, state: &State) -> Live<Vec<Disk>> {
        let find = |Base { name, uuid }: &Base| {
            let disk = state.open_disk(name).filter(|disk| !disk.is_removed());
            let disk = disk.ok_or_else(|| waits_for(name))?;
            match uuid.map_or_else(|| state.is_volatile(name), |own| own == disk.identity().uuid) {
                true => Ok(disk.clone()),
                false => Err(format!("disk {name:?} is not the one that it was made on")),
            }
        };
        self.bases.iter().map(find).collect()
    }

    /// `record`, with what a restart is to expect of `disk` and of its bases.
    pub(crate) fn pin(&self, state: &State, disk: &Disk, mut record: Record) -> Record {
        let lasting = |base: &Base| base.uuid.filter(|_| !state.is_volatile(&base.name));
        record.members = self.bases.iter().map(lasting).collect();
        // What may come back empty must not come back as the same disk.
        record.pin = Some(Pin::of(disk)).filter(|pin| match record.members.is_empty() {
            true => pin.backing.is_some(),
            false => record.members.iter().all(Option::is_some),
        });
        record
    }

    /// Claims `bases`, and makes the disk on them as it was pinned, if it was.
    pub(crate) async fn open(
        &self,
        control: &Control,
        name: &str,
        bases: Vec<Disk>,
        pin: Option<Pin>,
    ) -> io::Result<Opened> {
        let claims = bases.iter().map(|base| base.claim(format!("disk {name:?}")));
        let claims = claims.collect::<Result<Vec<_>, _>>();
        let claims = claims.map_err(|cause| io::Error::new(io::ErrorKind::ResourceBusy, cause))?;
        let uuid = self.uuid.or(pin.and_then(Pin::given_uuid));
        let options = uuid.into_iter().fold(DiskOptions::new(), DiskOptions::uuid);
        let node = bases.first().and_then(|base| base.info().numa_node);
        let opening = Opening { name: name.into(), bases: bases.clone() };
        let (read, params) = (self.kind.read.clone(), self.params.clone());
        let opened = control.on_reactor_near(node, move || async move {
            let disk = read(&params)?(opening, options).await?;
            // A disk that no reactor can use should fail here, not at a host's first read.
            let unusable = disk.channel().err().map(|cause| cause.to_string());
            if let Some(fault) = unusable.or_else(|| pin?.difference(&disk)) {
                disk.remove().await;
                return Err(io::Error::other(fault));
            }
            Ok(Opened { disk, bases, claims })
        });
        let late = |_| {
            let cause = format!("it did not open in {} seconds", DEADLINE.as_secs());
            io::Error::new(io::ErrorKind::TimedOut, cause)
        };
        timeout(DEADLINE, opened).await.map_err(late)?.map_err(io::Error::other)?
    }
}

impl Opened {
    /// What a dry run has in the disk's place.
    pub(crate) fn stand_in(disk: Disk) -> Self {
        Self { disk, bases: Vec::new(), claims: Vec::new() }
    }

    /// Registers the disk, unless a base has gone while it was being made. The caller has the turn.
    pub(crate) fn register(&self, state: &State) -> Result<(), Error> {
        let has_gone = |base: &&Disk| base.is_removed() || state.open_disk(base.name()).is_none();
        match self.bases.iter().find(has_gone) {
            Some(base) => {
                Err(Kind::NO_DEVICE.because(format!("disk {:?} has gone meanwhile", base.name())))
            }
            None => state.register(&self.disk).map_err(|clash| Kind::EXISTS.because(clash)),
        }
    }

    /// Closes a disk that is not wanted after all, and then frees its bases.
    pub(crate) async fn close(self) {
        self.disk.remove().await;
        drop(self.claims);
    }
}

impl State {
    /// Lists a disk as missing. A job opens it once its bases are there.
    pub(crate) fn expect_custom(&mut self, name: &str, plan: Plan) {
        let live = Err(format!("it waits for the disks {:?}", Vec::from_iter(plan.base_names())));
        let (serial, source) = (self.next_serial(), Source::Custom);
        self.disks.insert(name.into(), DiskEntry { serial, source, live });
        let entry = CustomEntry { plan, claims: Vec::new(), next_try: Instant::now() };
        self.layers.custom.insert(name.into(), entry);
    }

    /// Puts a disk that is [expected](Self::expect_custom), and has been registered, to use.
    pub(crate) fn adopt_custom(&mut self, Opened { disk, bases, claims }: Opened) {
        if let Some(entry) = self.layers.custom.get_mut(disk.name()) {
            for (base, found) in entry.plan.bases.iter_mut().zip(bases) {
                base.uuid = Some(found.identity().uuid);
            }
            entry.claims = claims;
        }
        if let Some(entry) = self.disks.get_mut(disk.name()) {
            entry.live = Ok(disk);
        }
    }

    /// Closes the disk that is built on `base`, if there is one.
    pub(crate) fn lose_custom_on(&mut self, base: &str) {
        let open = self.layers.custom_on(base).find(|name| self.open_disk(name).is_some()).cloned();
        if let Some(name) = open {
            self.lose_disk(&name, &waits_for(base));
        }
    }

    /// What has to be saved of the open disks, after a mirror beneath one has entered or left RAM.
    pub(super) fn custom_edits(&self) -> impl Iterator<Item = Edit> {
        self.layers.custom.iter().filter_map(|(name, entry)| {
            let disk = self.open_disk(name).filter(|disk| !disk.is_removed())?;
            let saved = self.records.get(&key::disk(name))?;
            let record = entry.plan.pin(self, disk, saved.clone());
            (record.members != saved.members).then(|| (key::disk(name), Some(record)))
        })
    }

    fn missing_custom(&self) -> impl Iterator<Item = (&String, &CustomEntry)> {
        self.layers.custom.iter().filter(|(name, _)| self.open_disk(name).is_none())
    }

    pub(super) fn custom_to_open(&self) -> Vec<String> {
        let due = self.missing_custom().filter(|(_, entry)| {
            entry.next_try <= Instant::now() && entry.plan.find_bases(self).is_ok()
        });
        due.map(|(name, _)| name.clone()).collect()
    }

    /// Says of each missing disk which base it lacks.
    pub(super) fn explain_custom(&mut self) {
        let lacking = self
            .missing_custom()
            .filter_map(|(name, entry)| Some((name.clone(), entry.plan.find_bases(self).err()?)));
        for (name, reason) in Vec::from_iter(lacking) {
            if let Some(entry) = self.disks.get_mut(&name) {
                note("disk", &name, &mut entry.live, Err(reason));
            }
        }
    }

    fn note_failure_to_open(&mut self, name: &str, reason: String) {
        if let Some((custom, entry)) =
            self.layers.custom.get_mut(name).zip(self.disks.get_mut(name))
        {
            custom.next_try = Instant::now() + REST;
            note("disk", name, &mut entry.live, Err(reason));
        }
    }
}

/// One attempt at the missing disk that has this name and `serial`.
pub(super) async fn reopen(control: Control, name: String, serial: u64, hold: Hold) -> Jobs {
    let is_wanted = |state: &State| {
        control.stage() != Stage::Stopped
            && state.disks.get(&name).is_some_and(|entry| entry.serial == serial)
    };
    // If it has just been lost, it has its bases and its name until it has closed.
    let registry = control.state().registry.clone();
    if registry.get(&name).is_ok_and(|old| old.is_removed()) {
        let _ = registry.remove(&name).await;
    }
    let attempt = async {
        let (plan, bases, pin) = {
            let mut state = control.state();
            let wanted = is_wanted(&state);
            let entry = state.layers.custom.get_mut(&name).filter(|_| wanted);
            let entry = entry.ok_or("it has been deleted")?;
            entry.claims.clear();
            let plan = entry.plan.clone();
            let pin = state.records.get(&key::disk(&name)).and_then(|record| record.pin);
            let bases = plan.find_bases(&state)?;
            (plan, bases, pin)
        };
        plan.open(&control, &name, bases, pin).await.map_err(|cause| cause.to_string())
    };
    let outcome = attempt.await;

    let turn = control.0.changing.lock().await;
    {
        let mut state = control.state();
        let wanted = is_wanted(&state);
        let failure = match outcome {
            Ok(opened) => match wanted.then(|| opened.register(&state)) {
                Some(Ok(())) => {
                    tracing::info!(disk = name, "opened a custom disk");
                    state.adopt_custom(opened);
                    None
                }
                refused => {
                    tokio::spawn(opened.close());
                    refused.and_then(Result::err).map(|error| error.cause().into())
                }
            },
            Err(reason) => wanted.then_some(reason),
        };
        if let Some(reason) = failure {
            state.note_failure_to_open(&name, reason);
        }
    }
    control.follow_up(&turn, hold)
}
