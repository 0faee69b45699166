//! Arrays without a superblock, which come back only by being made again in the same way. Making
//! one writes nothing to its members.

use bdev_core::{Disk, NullDisk};
use millrace::internal::Found;
use millrace::raid::{Array, CreateOptions, Level, SlotState};
use serde_json::{Map, Value};
use uuid::Uuid;

use super::{ArrayEntry, check_blank, probe};
use crate::control::Control;
use crate::error::{Error, Kind};
use crate::record::{Edit, Pin, Record, key};
use crate::state::State;

/// What SPDK's saved files call an empty slot, before its number.
const VACANT: &str = "removed_base_bdev_";

#[derive(Clone)]
pub(crate) struct Recipe {
    /// Those of `bdev_raid_create`.
    params: Map<String, Value>,
    /// `None` for a mirror's slot that has no member in sync.
    slots: Vec<Option<Member>>,
    /// Whatever its members hold is taken to be its own contents.
    is_trusted: bool,
}

#[derive(Clone)]
struct Member {
    name: String,
    /// What it was when the array last had it.
    uuid: Option<Uuid>,
}

impl Recipe {
    /// `saved` is the array's record, if it is being restored.
    pub(crate) fn new(
        params: Map<String, Value>,
        level: Level,
        names: Vec<String>,
        is_trusted: bool,
        saved: Option<&Record>,
    ) -> Self {
        let uuids = saved.map_or(&[][..], |record| &record.members);
        let member = |(slot, name): (usize, String)| {
            let is_vacant = level == Level::Mirror && name.starts_with(VACANT);
            (!is_vacant).then(|| Member { name, uuid: uuids.get(slot).copied().flatten() })
        };
        let slots = names.into_iter().enumerate().map(member).collect();
        Self { params, slots, is_trusted: is_trusted || !uuids.is_empty() }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.slots.iter().flatten().map(|member| &member.name)
    }

    /// For each slot, its member's name.
    pub(crate) fn slots(&self) -> impl Iterator<Item = Option<&String>> {
        self.slots.iter().map(|slot| slot.as_ref().map(|member| &member.name))
    }

    /// The members that are not there.
    pub(crate) fn absent(&self, state: &State) -> Vec<&String> {
        self.names().filter(|name| state.live_disk(name, Kind::NO_DEVICE).is_err()).collect()
    }

    /// Empties the slots of the members that are not there, or are no longer what they were.
    pub(crate) fn keep_present(&mut self, state: &State) {
        for slot in &mut self.slots {
            slot.take_if(|member| member.disk(state).is_err());
        }
    }

    /// Takes the members that are in sync as all that there are.
    fn follow(&mut self, array: &Array) {
        let slots = array.status().slots.into_iter().map(|slot| {
            let disk = slot.disk.filter(|_| slot.state == SlotState::InSync)?;
            Some(Member { name: disk.name().into(), uuid: Some(disk.identity().uuid) })
        });
        let slots = Vec::from_iter(slots);
        // One that is offline needs the members that it last had.
        if !array.disk().is_removed() && slots.iter().any(Option::is_some) {
            self.slots = slots;
        }
    }
}

impl Member {
    fn disk(&self, state: &State) -> Result<Disk, Error> {
        let disk = state.live_disk(&self.name, Kind::NO_DEVICE)?;
        match self.uuid.is_none_or(|uuid| uuid == disk.identity().uuid) {
            true => Ok(disk),
            false => Err(Kind::NO_DEVICE
                .because(format!("disk {:?} is not the one that the array had", self.name))),
        }
    }
}

/// Refuses members of a mirror that plainly differ, as when a blank drive has replaced one.
async fn check_alike(control: &Control, members: &[Disk]) -> Result<(), Error> {
    let mut first = None;
    for disk in members {
        let found = probe(control, disk).await.map_err(|reason| Kind::IO.because(reason))?;
        let (other, its) = *first.get_or_insert((disk.name(), found));
        if found != its {
            let words =
                |found: Option<Found>| found.map_or("no signature".into(), |f| f.to_string());
            return Err(Kind::INVALID.because(format!(
                "disk {other:?} holds {} and disk {:?} holds {}, so they are not copies; write \
                 \"{VACANT}0\" in place of the new one, and then add it",
                words(its),
                disk.name(),
                words(found)
            )));
        }
    }
    Ok(())
}

impl ArrayEntry {
    /// Makes the array of a recipe whose members are all there.
    pub(crate) async fn form(&mut self, control: &Control, name: &str) -> Result<Array, Error> {
        let recipe = self.recipe.as_mut().expect("only an array with a recipe is formed");
        let find =
            |slot: &Option<Member>| slot.as_ref().map(|own| own.disk(&control.state())).transpose();
        let slots = recipe.slots.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        for disk in slots.iter().flatten().filter(|_| !recipe.is_trusted) {
            check_blank(control, disk).await?;
        }
        let is_known = recipe.slots.iter().flatten().all(|member| member.uuid.is_some());
        let is_forced = recipe.params.get("force") == Some(&true.into());
        if self.level == Level::Mirror && recipe.is_trusted && !is_known && !is_forced {
            check_alike(control, &Vec::from_iter(slots.iter().flatten().cloned())).await?;
        }
        let smallest = slots.iter().flatten().map(Disk::info).min_by_key(|info| info.blocks);
        let smallest = smallest
            .ok_or_else(|| Kind::INVALID.because(format!("array {name:?} has no member")))?;
        let mut options = CreateOptions::new(self.level).superblock(false).force(true);
        options = options.strip_size(self.strip_size).uuid(self.uuid.unwrap_or_else(Uuid::new_v4));
        let name = name.to_owned();
        let formed = control.on_reactor_near(smallest.numa_node, move || async move {
            // An empty slot is made by dropping a stand-in, before anything can read from it.
            let stand_in =
                || Disk::new(VACANT, NullDisk::new(smallest.block_size, smallest.blocks));
            let members = slots.iter().map(|slot| slot.clone().map_or_else(stand_in, Ok));
            let members = members.collect::<Result<Vec<_>, _>>()?;
            let array = Array::create(&name, &members, &options).await?;
            for (stand_in, _) in members.iter().zip(&slots).filter(|(_, slot)| slot.is_none()) {
                array.remove(stand_in).await?;
            }
            Ok::<_, millrace::raid::Error>(array)
        });
        let array = formed.await??;
        recipe.is_trusted = true;
        recipe.follow(&array);
        Ok(array)
    }

    /// What has to be saved for its record to be true, if it has a recipe.
    pub(crate) fn edit(&self, state: &State, name: &str) -> Option<Edit> {
        let (recipe, key) = (self.recipe.as_ref()?, key::disk(name));
        // A RAM disk comes back empty. So a mirror leaves it out, and any other array is a new one.
        let is_volatile = |name: &String| state.is_volatile(name);
        let lasts = match self.level {
            Level::Mirror => !recipe.names().all(is_volatile),
            _ => !recipe.names().any(is_volatile),
        };
        let kept = recipe
            .slots
            .iter()
            .map(|slot| slot.as_ref().filter(|own| !lasts || !is_volatile(&own.name)));
        let names = kept.clone().enumerate().map(|(slot, member)| {
            member.map_or_else(|| format!("{VACANT}{slot}"), |member| member.name.clone())
        });
        let mut record = Record::new("bdev_raid_create", recipe.params.clone());
        record.params.insert("base_bdevs".into(), names.collect());
        if let Ok(array) = &self.live {
            record.pin = lasts.then(|| Pin::of(array.disk()));
            let lasting =
                |member: Option<&Member>| member.filter(|own| !is_volatile(&own.name))?.uuid;
            record.members = kept.map(lasting).collect();
        }
        let saved = state.records.get(&key).map(|old| Record { order: 0, ..old.clone() });
        (saved.as_ref() != Some(&record)).then_some((key, Some(record)))
    }
}

impl Control {
    /// Saves which members each mirror without a superblock has in sync, so that a restart does not
    /// trust the others, and what follows from that for custom disks. The caller has the turn.
    pub(crate) async fn save_recipes(&self) -> Result<(), Error> {
        let edits = {
            let mut state = self.state();
            let is_due = |entry: &ArrayEntry| {
                entry.level == Level::Mirror
                    && entry.live.as_ref().is_ok_and(|array| !array.disk().is_removed())
            };
            for entry in state.layers.arrays.values_mut().filter(|entry| is_due(entry)) {
                if let (Some(recipe), Ok(array)) = (&mut entry.recipe, &entry.live) {
                    recipe.follow(array);
                }
            }
            let due = state.layers.arrays.iter().filter(|(_, entry)| is_due(entry));
            let mirrors = due.filter_map(|(name, entry)| entry.edit(&state, name));
            Vec::from_iter(mirrors.chain(state.custom_edits()))
        };
        if edits.is_empty() { Ok(()) } else { self.save(edits).await }
    }
}
