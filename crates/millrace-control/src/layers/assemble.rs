//! Bringing an array online, and taking back the members that return to it.

use bdev_core::Disk;
use millrace::raid::{Array, AssembleOptions, Error as RaidError, SlotState};
use tokio::time::Instant;

use super::jobs::{Hold, Jobs};
use super::{ArrayEntry, Finding, PATIENCE, Recipe, mark};
use crate::control::{Control, Stage};
use crate::error::{Error, Kind};

pub(super) async fn tend(control: Control, name: String, hold: Hold) -> Jobs {
    let entry = control.state().layers.arrays.get(&name).cloned();
    match entry.as_ref().map(|entry| (entry, &entry.live)) {
        Some((_, Ok(array))) => readmit(&control, array).await,
        Some((entry, Err(wait))) => {
            let degraded = entry.can_tell_it_is_current() && wait.degrade_at <= Instant::now();
            // Its entry says why, if this fails.
            let _ = assemble(&control, &name, degraded).await;
        }
        None => {}
    }
    control.follow_up(&control.0.changing.lock().await, hold)
}

/// One attempt to bring an array online. The caller holds its name as busy.
pub(crate) async fn assemble(control: &Control, name: &str, degraded: bool) -> Result<(), Error> {
    let gone = || Kind::NO_DEVICE.because(format!("array {name:?} has been deleted"));
    let (mut entry, disks, pace, registry) = {
        let mut state = control.state();
        let entry = state.layers.arrays.get_mut(name).ok_or_else(gone)?;
        let can_degrade = entry.can_tell_it_is_current();
        let Err(wait) = &mut entry.live else { return Ok(()) };
        // It is set before the attempt, so that a member which appears meanwhile brings it forward.
        wait.next_try = match can_degrade && !degraded {
            true => wait.degrade_at,
            false => Instant::now() + PATIENCE,
        };
        let (entry, members) = (entry.clone(), state.layers.members_of(name));
        let disks = members.iter().filter_map(|(disk, _)| state.open_disk(disk).cloned());
        (entry, Vec::from_iter(disks), state.layers.pacing.pace(), state.registry.clone())
    };
    // If it has just gone offline, it has its members and its name until it has closed.
    if registry.get(name).is_ok_and(|old| old.is_removed()) {
        let _ = registry.remove(name).await;
    }
    let outcome = match entry.recipe.is_some() {
        true => entry.form(control, name).await,
        false => {
            let options = AssembleOptions::new().degraded(degraded).pace(pace);
            from_superblocks(control, &entry, disks, options).await
        }
    };

    let _turn = control.0.changing.lock().await;
    let is_wanted = control.stage() != Stage::Stopped
        && control.state().layers.arrays.get(name).is_some_and(|own| own.serial == entry.serial);
    let failure = match outcome {
        Ok(array) if is_wanted => match control.put_online(entry, &array).await {
            Ok(()) => {
                control.state().offer(array.disk());
                tracing::info!(array = name, "assembled an array");
                return Ok(());
            }
            Err(error) => error,
        },
        Ok(array) => {
            tokio::spawn(async move { array.disk().remove().await });
            gone()
        }
        Err(error) => error,
    };
    if is_wanted {
        // A member's fault may not name the array.
        let (subject, cause) = (format!("array {name:?}"), failure.cause());
        let reason =
            if cause.starts_with(&subject) { cause.into() } else { format!("{subject}: {cause}") };
        control.state().layers.explain(name, &reason);
    }
    Err(failure)
}

async fn from_superblocks(
    control: &Control,
    entry: &ArrayEntry,
    disks: Vec<Disk>,
    options: AssembleOptions,
) -> Result<Array, Error> {
    let node = disks.first().and_then(|disk| disk.info().numa_node);
    let assembled = move || async move { Array::assemble(&disks, &options).await };
    control.on_reactor_near(node, assembled).await?.map_err(|error| match error {
        RaidError::Incomplete { array, slots, .. } => {
            let remedy = match entry.can_tell_it_is_current() {
                true => format!("after {} seconds it goes on without them", PATIENCE.as_secs()),
                false => "if they have no newer data, call millrace_raid_start".into(),
            };
            let cause =
                format!("array {array:?} waits for the members in slots {slots:?}; {remedy}");
            Kind::NO_DEVICE.because(cause)
        }
        RaidError::Diverged { .. } => {
            Kind::INVALID.because(format!("{error}, by calling bdev_raid_remove_base_bdev on that"))
        }
        error => error.into(),
    })
}

/// Refuses a former member whose slot has been given to another.
pub(super) fn check_slot_is_free(array: &Array, slot: usize, disk: &str) -> Result<(), String> {
    let (name, slots) = (array.disk().name(), array.status().slots);
    // One that has only just gone may not have been dropped yet.
    let in_use = slots.get(slot).filter(|own| !matches!(own.state, SlotState::Failed(_)));
    match in_use.and_then(|own| own.disk.as_ref()).filter(|other| !other.is_removed()) {
        Some(other) => Err(format!(
            "disk {disk:?} is a former member of array {name:?}, whose slot disk {:?} now has",
            other.name()
        )),
        None => Ok(()),
    }
}

/// Adds the members that have appeared since the array was assembled, or were too stale for that.
async fn readmit(control: &Control, array: &Array) {
    let name = array.disk().name();
    let members = control.state().layers.members_of(name);
    for (member, slot) in members {
        let is_new = || {
            let state = control.state();
            matches!(state.layers.findings.get(&member), Some(Finding::Member { is_new: true, .. }))
        };
        let disk = control.state().open_disk(&member).cloned();
        let Some(disk) = disk.filter(|_| is_new()) else { continue };
        let outcome = match check_slot_is_free(array, slot, &member) {
            Ok(()) => array.add(&disk).await.map_err(|error| error.to_string()),
            Err(reason) => Err(reason),
        };
        let _turn = control.0.changing.lock().await;
        match outcome {
            _ if !is_new() || array.disk().is_removed() => {}
            Ok(slot) => {
                tracing::info!(
                    array = name,
                    disk = member,
                    slot,
                    "a member has rejoined its array"
                );
                control.state().seat(name, slot, &disk);
            }
            Err(reason) => control.state().layers.note_trouble(&member, reason),
        }
    }
}

impl Control {
    /// Registers, saves and lists an array that has formed, or else closes it. The caller has the turn.
    pub(crate) async fn put_online(&self, entry: ArrayEntry, array: &Array) -> Result<(), Error> {
        let (disk, registry) = (array.disk().clone(), self.state().registry.clone());
        let registered = self.state().register(&disk);
        if let Err(clash) = registered {
            tokio::spawn(async move { disk.remove().await });
            return Err(Kind::EXISTS.because(clash));
        }
        let entry =
            ArrayEntry { uuid: Some(disk.identity().uuid), live: Ok(array.clone()), ..entry };
        // Without a superblock, a store on the array shows on a member, and may have been marked there.
        let members = Vec::from_iter(entry.recipe.iter().flat_map(Recipe::names).cloned());
        let edits = {
            let state = self.state();
            let marked = members.iter().filter(|member| state.is_marked(member));
            Vec::from_iter(
                marked.map(|member| mark(member, false)).chain(entry.edit(&state, disk.name())),
            )
        };
        if !edits.is_empty()
            && let Err(error) = self.save(edits).await
        {
            // Nothing else can have removed it.
            let _ = registry.remove(disk.name()).await;
            return Err(error);
        }
        let mut state = self.state();
        members.iter().for_each(|member| state.layers.forget(member));
        state.adopt_array(entry, array);
        Ok(())
    }
}
