//! How disks rest on each other, and what comes and goes with them.

use std::collections::BTreeSet;

use bdev_core::Disk;
use millrace::lvol::Store;
use millrace::raid::Level;

use super::Subject;
use crate::record::key;
use crate::state::{DiskEntry, Product, Source, State};

impl State {
    /// The disks that `name` is directly built on.
    fn parts(&self, name: &str) -> Vec<String> {
        match self.disks.get(name).map(|entry| &entry.source) {
            Some(Source::Volume { base }) => vec![base.clone()],
            Some(Source::Array) => {
                self.layers.arrays.get(name).map_or(Vec::new(), |own| own.seated())
            }
            Some(Source::Custom) => self.layers.custom[name].plan.base_names().cloned().collect(),
            _ => Vec::new(),
        }
    }

    /// Every disk that `name` rests on.
    pub(crate) fn beneath(&self, name: &str) -> BTreeSet<String> {
        let (mut all, mut pending) = (BTreeSet::new(), self.parts(name));
        while let Some(part) = pending.pop() {
            if all.insert(part.clone()) {
                pending.extend(self.parts(&part));
            }
        }
        all
    }

    /// How many custom disks `name` is, or rests on.
    pub(crate) fn custom_depth(&self, name: &str) -> usize {
        let all = self.beneath(name).into_iter().chain([name.into()]);
        all.filter(|disk| self.layers.custom.contains_key(disk)).count()
    }

    /// Whether `name` loses its contents when the process ends.
    pub(crate) fn is_volatile(&self, name: &str) -> bool {
        let (parts, array) = (self.parts(name), self.layers.arrays.get(name));
        match array.is_some_and(|entry| entry.level == Level::Mirror) {
            _ if parts.is_empty() => match self.disks.get(name).map(|own| own.source.product()) {
                Some(Product::Malloc) => true,
                // It has no identity, so nothing says that it will be the same disk.
                Some(Product::Custom) => {
                    self.records.get(&key::disk(name)).is_some_and(|own| own.pin.is_none())
                }
                _ => false,
            },
            true => parts.iter().all(|part| self.is_volatile(part)),
            false => parts.iter().any(|part| self.is_volatile(part)),
        }
    }

    /// The open disks, each before those that it rests on, and the store on each.
    pub(crate) fn closing_order(&self) -> Vec<(Disk, Option<Store>)> {
        let live = self.disks_in_order().into_iter().filter_map(|(name, entry)| {
            Some((entry.live.clone().ok()?, self.layers.stores.get(name).cloned()))
        });
        let mut all = Vec::from_iter(live);
        all.sort_by_cached_key(|(disk, _)| std::cmp::Reverse(self.beneath(disk.name()).len()));
        all
    }

    /// The names of the volumes of the store on `disk`, which are their UUIDs.
    pub(crate) fn volumes_on(&self, disk: &str) -> Vec<String> {
        let volumes = self.layers.stores.get(disk).into_iter().flat_map(Store::volumes);
        volumes.map(|volume| volume.uuid().to_string()).collect()
    }

    /// Lists the volumes that have no entry, and drops the arrays of which nothing is left.
    pub(crate) fn follow_layers(&mut self) {
        for (base, store) in self.layers.stores.clone() {
            for volume in store.volumes() {
                let name = volume.uuid().to_string();
                if self.disks.contains_key(&name)
                    || self.layers.busy.has(&Subject::Disk(name.clone()))
                {
                    continue;
                }
                // It may be offline, or have a predecessor that is still draining.
                if let Some(disk) = volume.disk().ok().filter(|disk| self.register(disk).is_ok()) {
                    let (serial, source) =
                        (self.next_serial(), Source::Volume { base: base.clone() });
                    self.disks.insert(name, DiskEntry { serial, source, live: Ok(disk) });
                }
            }
        }
        self.explain_custom();
        let waiting = self.layers.arrays.iter().filter(|(_, entry)| entry.live.is_err());
        for (name, recipe) in
            Vec::from_iter(waiting.map(|(name, own)| (name.clone(), own.recipe.clone())))
        {
            match recipe.as_ref().map(|recipe| recipe.absent(self)) {
                None if self.layers.members_of(&name).is_empty() => {
                    drop(self.layers.arrays.remove(&name))
                }
                Some(absent) if !absent.is_empty() => {
                    let reason = format!("array {name:?} waits for the disks {absent:?}");
                    self.layers.explain(&name, &reason);
                    // It is tried as soon as they are there.
                    self.layers.hasten(&name);
                }
                _ => {}
            }
        }
    }

    /// The layers' part in [losing](Self::lose_disk) a disk, while it still has its entry.
    pub(crate) fn lose_layers(&mut self, name: &str) {
        self.layers.forget(name);
        self.lose_custom_on(name);
        if let Some(store) = self.layers.stores.remove(name) {
            tracing::warn!(
                store = store.info().name,
                disk = name,
                "a volume store has lost its disk"
            );
            let own = self.disks.iter().filter_map(|(volume, entry)| match &entry.source {
                Source::Volume { base } if base == name => Some(volume.clone()),
                _ => None,
            });
            for volume in Vec::from_iter(own) {
                self.lose_disk(&volume, "its store has gone");
            }
        }
        if let Some(entry) = self.layers.arrays.get_mut(name) {
            entry.go_offline(name);
        }
    }
}
