//! Arrays, volume stores and custom disks: those that are built on other disks.
//!
//! A store, or an array with a superblock, is described by its disks alone. The records only *mark*
//! those disks, as calls of `bdev_examine`, so replaying them can never create anything. An array
//! without a superblock has a [`Recipe`] instead.

mod array;
mod assemble;
mod custom;
mod examine;
mod guards;
mod jobs;
mod recipe;
mod stack;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use millrace::lvol::{Store, Volume};
use serde_json::json;
use tokio::time::Instant;
use uuid::Uuid;

pub(crate) use self::array::{ArrayEntry, Pacing, Wait};
pub(crate) use self::assemble::assemble;
pub(crate) use self::custom::{Base, CustomEntry, Opened, Plan};
pub(crate) use self::guards::{check_blank, probe};
pub(crate) use self::jobs::{Busy, Hold, Subject};
pub(crate) use self::recipe::Recipe;
use crate::error::nearest;
use crate::record::{Edit, Record, key};

/// How long a failure stands before it is tried again, and how long an array waits for members that
/// it could do without.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Layers {
    /// `bdev_auto_examine` is off.
    pub(crate) manual: bool,
    /// During the start, the names and UUIDs of the disks that will hold a host's bytes.
    pub(crate) spared: HashSet<String>,
    /// Disks that are to be examined once, and marked if they hold a layer.
    pub(crate) offered: BTreeSet<String>,
    /// By disk, what the marked ones without an open store were found to hold.
    pub(crate) findings: BTreeMap<String, Finding>,
    /// By the disk that each is on.
    pub(crate) stores: BTreeMap<String, Store>,
    pub(crate) arrays: BTreeMap<String, ArrayEntry>,
    pub(crate) custom: BTreeMap<String, CustomEntry>,
    pub(crate) pacing: Pacing,
    pub(crate) busy: Busy,
    /// In a dry run, the arrays with superblocks that would have been made.
    pub(crate) pretended: HashSet<String>,
}

pub(crate) enum Finding {
    Member {
        array: String,
        slot: usize,
        /// It has appeared, and the array has yet to take it.
        is_new: bool,
    },
    /// Nothing may use the disk unless it is forced to.
    Trouble { reason: String, next_try: Instant },
}

/// The edit that says whether `disk` holds a layer.
pub(crate) fn mark(disk: &str, holds: bool) -> Edit {
    let params = [("name".into(), json!(disk))].into_iter().collect();
    (key::mark(disk), holds.then(|| Record::new("bdev_examine", params)))
}

impl Layers {
    pub(crate) fn store_named(&self, name: &str) -> Option<&Store> {
        self.stores.values().find(|store| store.info().name == name)
    }

    /// The volume with this UUID or `store/volume` alias, even if it is offline, and its store.
    pub(crate) fn volume(&self, name: &str) -> Option<(&Store, Volume)> {
        if let Some((store, volume)) = name.split_once('/') {
            return self.store_named(store).and_then(|store| Some((store, store.volume(volume)?)));
        }
        let uuid = Uuid::try_parse(name).ok()?;
        self.stores.values().find_map(|store| {
            Some((store, store.volumes().into_iter().find(|volume| volume.uuid() == uuid)?))
        })
    }

    /// Why there is no disk called `name`, if a layer knows.
    pub(crate) fn absence(&self, name: &str) -> Option<String> {
        if let Some(Err(wait)) = self.arrays.get(name).map(|entry| &entry.live) {
            return Some(wait.reason.clone());
        }
        match (self.volume(name), name.split_once('/')) {
            (Some((_, volume)), _) => {
                Some(format!("volume {name:?} is offline: {}", volume.info().offline?))
            }
            (None, Some((store, volume))) => {
                let volumes = self.store_named(store)?.volume_infos();
                let hint = nearest(volume, volumes.iter().map(|info| info.name.as_str()));
                Some(format!("store {store:?} has no volume {volume:?}{hint}"))
            }
            (None, None) => None,
        }
    }

    /// Each disk whose metadata cannot be used, and why.
    pub(crate) fn troubles(&self) -> impl Iterator<Item = (&String, &String)> {
        self.findings.iter().filter_map(|(disk, finding)| match finding {
            Finding::Trouble { reason, .. } => Some((disk, reason)),
            Finding::Member { .. } => None,
        })
    }

    /// The array that counts on `disk`, whether or not it is online.
    pub(crate) fn array_with(&self, disk: &str) -> Option<&String> {
        if let Some(Finding::Member { array, .. }) = self.findings.get(disk) {
            return Some(array);
        }
        let names_it = |recipe: &Recipe| recipe.names().any(|name| name == disk);
        let mut arrays = self.arrays.iter();
        arrays.find(|(_, entry)| entry.recipe.as_ref().is_some_and(names_it)).map(|(name, _)| name)
    }

    /// The custom disks that count on `disk`, whether or not they are open.
    pub(crate) fn custom_on<'a>(&'a self, disk: &'a str) -> impl Iterator<Item = &'a String> {
        let is_on_it = move |entry: &CustomEntry| entry.plan.base_names().any(|name| name == disk);
        self.custom.iter().filter(move |(_, entry)| is_on_it(entry)).map(|(name, _)| name)
    }

    /// The array or custom disk that counts on `disk`, in words. It may not have claimed it yet.
    pub(crate) fn user_of(&self, disk: &str) -> Option<String> {
        let array = self.array_with(disk).map(|name| format!("array {name:?}"));
        array.or_else(|| self.custom_on(disk).next().map(|name| format!("disk {name:?}")))
    }

    /// The disks that have been found to be members of `name`, and their slots.
    pub(crate) fn members_of(&self, name: &str) -> Vec<(String, usize)> {
        let members = self.findings.iter().filter_map(|(disk, finding)| match finding {
            Finding::Member { array, slot, .. } if array == name => Some((disk.clone(), *slot)),
            _ => None,
        });
        members.collect()
    }

    /// For each slot of an array that is not online, the disk that is named or has been found for it.
    pub(crate) fn expected_members(&self, name: &str, entry: &ArrayEntry) -> Vec<Option<String>> {
        if let Some(recipe) = &entry.recipe {
            return recipe.slots().map(|name| name.cloned()).collect();
        }
        let members = self.members_of(name);
        let found =
            |slot| members.iter().find(|(_, own)| *own == slot).map(|(disk, _)| disk.clone());
        (0..entry.slots).map(found).collect()
    }

    /// The arrays in the order in which they were made or found.
    pub(crate) fn arrays_in_order(&self) -> Vec<(&String, &ArrayEntry)> {
        let mut arrays = Vec::from_iter(&self.arrays);
        arrays.sort_by_key(|(_, entry)| entry.serial);
        arrays
    }

    /// Says why an array is not online, and logs it if it is news.
    pub(crate) fn explain(&mut self, array: &str, reason: &str) {
        if let Some(Err(wait)) = self.arrays.get_mut(array).map(|entry| &mut entry.live)
            && wait.reason != reason
        {
            tracing::warn!(array, reason, "an array is not online");
            wait.reason = reason.into();
        }
    }

    /// Forgets what `disk` was found to hold.
    pub(crate) fn forget(&mut self, disk: &str) {
        self.offered.remove(disk);
        if let Some(Finding::Member { array, .. }) = self.findings.remove(disk) {
            self.hasten(&array);
        }
    }

    /// Brings the next attempt at an array that is not online forward.
    fn hasten(&mut self, array: &str) {
        if let Some(Err(wait)) = self.arrays.get_mut(array).map(|entry| &mut entry.live) {
            wait.next_try = Instant::now();
        }
    }
}
