//! Finding out what one disk holds. Nothing that is damaged or newer is written to.

use bdev_core::Disk;
use millrace::lvol::{Error as StoreError, Store};
use millrace::raid::{self, Membership};
use tokio::time::Instant;

use super::jobs::{Hold, Jobs};
use super::{ArrayEntry, Finding, Layers, PATIENCE, Wait, mark, probe};
use crate::control::{Control, Stage};
use crate::state::State;

enum Contents {
    Store(Store),
    Member(Membership),
    /// Millrace's metadata, which cannot be used for this reason.
    Unusable(String),
    /// No layer. It says so in words, for a disk that should have one.
    Other(String),
    Unreadable(String),
}

async fn read(control: &Control, disk: &Disk) -> Contents {
    let name = disk.name();
    let instead = |what: &dyn std::fmt::Display| {
        Contents::Other(format!(
            "disk {name:?} held a volume store or a member of an array, and now {what}; \
             if that is intended, call bdev_examine on it"
        ))
    };
    match probe(control, disk).await {
        Ok(Some(found)) if found.is_millraces() => {}
        Ok(Some(found)) => return instead(&format_args!("holds {found}")),
        Ok(None) => return instead(&"has no signature"),
        Err(reason) => return Contents::Unreadable(reason),
    }
    let disk = disk.clone();
    let opened = control.on_reactor_near(disk.info().numa_node, move || async move {
        match raid::examine(&disk).await {
            Ok(Some(membership)) => return Contents::Member(membership),
            Ok(None) => {}
            Err(error) => return Contents::Unusable(error.to_string()),
        }
        match Store::open(&disk).await {
            Ok(store) => Contents::Store(store),
            Err(StoreError::NotAStore { disk, .. }) => Contents::Unusable(format!(
                "disk {disk:?} has metadata that is damaged, or needs a newer Millrace"
            )),
            // Something has claimed it meanwhile, or it has gone.
            Err(StoreError::Disk(error)) => Contents::Unreadable(error.to_string()),
            Err(error) => Contents::Unusable(error.to_string()),
        }
    });
    opened.await.unwrap_or_else(|error| Contents::Unreadable(error.to_string()))
}

/// An offered disk is marked or unmarked to suit what it holds. Any other should hold a layer.
pub(super) async fn run(control: Control, disk: Disk, is_offered: bool, hold: Hold) -> Jobs {
    let (name, contents) = (disk.name(), read(&control, &disk).await);
    let turn = control.0.changing.lock().await;
    let is_taken = disk.claimed_by().is_some() && !matches!(contents, Contents::Store(_));
    // Dropping a store closes it.
    if control.stage() == Stage::Stopped || disk.is_removed() || is_taken {
        return control.follow_up(&turn, hold);
    }
    let contents = match (contents, control.state().check_may_hold_a_layer(&disk)) {
        (Contents::Store(_) | Contents::Member(_), Err(refusal)) => {
            Contents::Unusable(refusal.to_string())
        }
        (contents, _) => contents,
    };
    let (was_marked, is_volatile) = {
        let state = control.state();
        (state.is_marked(name), state.is_volatile(name))
    };
    let holds = match &contents {
        Contents::Other(_) => was_marked && !is_offered && !is_volatile,
        Contents::Unreadable(_) => was_marked,
        _ => was_marked || is_offered,
    };
    if holds != was_marked
        && let Err(error) = control.save(vec![mark(name, holds)]).await
    {
        control.state().layers.note_trouble(name, format!("disk {name:?}: {error}"));
        return control.follow_up(&turn, hold);
    }
    {
        let mut state = control.state();
        let outcome = match contents {
            Contents::Unreadable(reason) if !holds => {
                tracing::warn!(disk = name, reason, "cannot look for a store or an array");
                Ok(())
            }
            _ if !holds => {
                state.layers.forget(name);
                Ok(())
            }
            Contents::Store(store) => state.layers.adopt_store(store),
            Contents::Member(membership) => state.adopt_member(name, membership),
            Contents::Unusable(reason) | Contents::Other(reason) | Contents::Unreadable(reason) => {
                Err(reason)
            }
        };
        if let Err(reason) = outcome {
            state.layers.note_trouble(name, reason);
        }
    }
    control.follow_up(&turn, hold)
}

impl Layers {
    pub(super) fn note_trouble(&mut self, disk: &str, reason: String) {
        if !self.troubles().any(|(own, before)| own == disk && *before == reason) {
            tracing::error!(disk, reason, "a disk is left as it is, and not used");
        }
        let next_try = Instant::now() + PATIENCE;
        self.findings.insert(disk.into(), Finding::Trouble { reason, next_try });
    }

    fn adopt_store(&mut self, store: Store) -> Result<(), String> {
        let (disk, info) = (store.disk().name(), store.info());
        let clashes =
            |other: &Store| other.info().name == info.name || other.info().uuid == info.uuid;
        if let Some((other, _)) = self.stores.iter().find(|(_, other)| clashes(other)) {
            return Err(format!(
                "store {:?} on disk {disk:?} has the name or the UUID of the one on disk {other:?}",
                info.name
            ));
        }
        tracing::info!(store = info.name, disk, "opened a volume store");
        self.findings.remove(disk);
        self.stores.insert(disk.into(), store);
        Ok(())
    }
}

impl State {
    fn adopt_member(&mut self, disk: &str, member: Membership) -> Result<(), String> {
        let Membership { uuid, name, level, slots, slot, .. } = member;
        let taken =
            || format!("disk {disk:?} is a member of an array whose name, {name:?}, is taken");
        if !self.layers.arrays.contains_key(&name) {
            self.check_layer_name(&name).map_err(|_| taken())?;
            let live = Err(Wait::new(format!("array {name:?} is being assembled")));
            let (serial, uuid) = (self.next_serial(), Some(uuid));
            let entry =
                ArrayEntry { serial, uuid, level, slots, strip_size: 0, recipe: None, live };
            self.layers.arrays.insert(name.clone(), entry);
        }
        let is_own = |entry: &&mut ArrayEntry| entry.uuid == Some(uuid) && entry.recipe.is_none();
        match &mut self.layers.arrays.get_mut(&name).filter(is_own).ok_or_else(taken)?.live {
            Ok(array) => super::assemble::check_slot_is_free(array, slot, disk)?,
            Err(wait) => {
                (wait.next_try, wait.degrade_at) = (Instant::now(), Instant::now() + PATIENCE)
            }
        }
        self.layers
            .findings
            .insert(disk.into(), Finding::Member { array: name, slot, is_new: true });
        Ok(())
    }
}
