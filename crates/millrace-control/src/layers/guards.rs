//! Which disks may be examined, overwritten or served.

use bdev_core::Disk;
use millrace::internal::{self as spelling, Found};
use millrace::raid::Level;
use uuid::Uuid;

use super::Finding;
use crate::control::Control;
use crate::error::{Error, Kind};
use crate::record::key;
use crate::state::{Source, State};

/// What `disk` holds, or why that cannot be told.
pub(crate) async fn probe(control: &Control, disk: &Disk) -> Result<Option<Found>, String> {
    let own = disk.clone();
    let probed = control.on_reactor(move || async move {
        let channel = own.channel().map_err(|cause| cause.to_string())?;
        spelling::probe(&channel).await.map_err(|cause| cause.to_string())
    });
    let found = probed.await.map_err(|cause| cause.to_string()).flatten();
    found.map_err(|cause| format!("disk {:?} cannot be read: {cause}", disk.name()))
}

/// Refuses a disk that holds anything, or whose writes would land on one that does.
pub(crate) async fn check_blank(control: &Control, disk: &Disk) -> Result<(), Error> {
    const REMEDY: &str = "add \"force\": true to use it all the same";
    let disks = control.state().laid_bare(disk);
    for disk in disks {
        let found = probe(control, &disk).await;
        if let Some(found) = found.map_err(|why| Kind::IO.because(format!("{why}; {REMEDY}")))? {
            let cause = format!("disk {:?} holds {found}; {REMEDY}", disk.name());
            return Err(Kind::EXISTS.because(cause));
        }
    }
    Ok(())
}

impl State {
    /// `disk`, and those beneath it with only custom disks and arrays without a superblock in between.
    /// Nothing on those need say that they belong to it, or in which order.
    pub(crate) fn laid_bare(&self, disk: &Disk) -> Vec<Disk> {
        let recipe = self.layers.arrays.get(disk.name()).and_then(|entry| entry.recipe.as_ref());
        let custom = self.layers.custom.get(disk.name()).into_iter();
        let members = recipe.into_iter().flat_map(|recipe| recipe.names());
        let members = members.chain(custom.flat_map(|entry| entry.plan.base_names()));
        let members = members.flat_map(|name| self.live_disk(name, Kind::NO_DEVICE));
        [disk.clone()].into_iter().chain(members.flat_map(|own| self.laid_bare(&own))).collect()
    }

    /// Each former member of a mirror without a superblock has an old copy of all that the mirror
    /// held. A start would find that, and could not tell it from the present one.
    pub(crate) fn check_may_hold_a_layer(&self, disk: &Disk) -> Result<(), Error> {
        let is_bare_mirror = |own: &&Disk| {
            let entry = self.layers.arrays.get(own.name());
            entry.is_some_and(|entry| entry.level == Level::Mirror && entry.recipe.is_some())
                && !self.is_volatile(own.name())
        };
        match self.laid_bare(disk).iter().find(is_bare_mirror) {
            Some(mirror) => Err(Kind::INVALID.because(format!(
                "mirror {:?} has no superblock, so a store or an array on it could come back from \
                 a stale member; make it with \"superblock\": true",
                mirror.name()
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn is_marked(&self, disk: &str) -> bool {
        self.records.get(&key::mark(disk)).is_some()
    }

    /// Whether `disk` is examined when it appears, unless it is to be served. Volumes, custom disks
    /// and other targets' namespaces are likely to hold somebody else's bytes, so they are not.
    pub(crate) fn is_examined_unasked(&self, disk: &str) -> bool {
        use spelling::Kind::{BlockDevice, Drive, File};
        let is_local = self.disks.get(disk).is_some_and(|entry| match &entry.source {
            Source::Spelled { spec, .. } => match spelling::kind(spec) {
                // Another target may have it open.
                File | BlockDevice => !entry.live.as_ref().is_ok_and(|own| own.info().shared),
                kind => kind == Drive,
            },
            Source::Namespace { controller, .. } => {
                self.controllers.get(controller).is_some_and(|own| own.drive().is_some())
            }
            Source::Array => true,
            Source::Volume { .. } | Source::Custom => false,
        });
        is_local && !self.layers.manual
    }

    /// Has a new disk examined, if that is safe without being asked.
    pub(crate) fn offer(&mut self, disk: &Disk) {
        let (name, spared) = (disk.name(), &self.layers.spared);
        let is_spared = spared.contains(name) || spared.contains(&disk.identity().uuid.to_string());
        if !is_spared && !self.exports.contains_key(name) && self.is_examined_unasked(name) {
            self.layers.offered.insert(name.into());
        }
    }

    /// In a dry run, whether examining the disks might have given one called `name`.
    pub(crate) fn could_be_found(&self, name: &str) -> bool {
        let (layers, marked) = (&self.layers, self.records.marked().count());
        // Nothing is known of a controller's namespaces, so each drive stands for one.
        let drives = self.controllers.values().filter(|own| own.drive().is_some());
        let unread = layers.offered.len() + marked + drives.count();
        let is_volume = name.contains('/') || Uuid::try_parse(name).is_ok();
        let is_array = layers.pretended.contains(name) || layers.arrays.contains_key(name);
        is_array || unread >= if is_volume { 1 } else { 2 }
    }

    /// In a dry run, warns of a disk that no call so far could have made.
    pub(crate) fn warn_if_presumed(&self, name: &str) {
        let is_array =
            self.layers.pretended.contains(name) || self.layers.arrays.contains_key(name);
        if !is_array && !self.could_be_remote(name) && self.records.marked().next().is_none() {
            tracing::warn!(
                "nothing here makes disk {name:?}, so it must be a volume or an array that Millrace \
                 has stored on these disks; SPDK's must be copied over"
            );
        }
    }

    /// Refuses to put `disk` to a new use while anything has it, or is waiting to.
    pub(crate) fn check_unused(&self, disk: &Disk) -> Result<(), Error> {
        let waiting = || self.layers.user_of(disk.name());
        let served = || self.exports.get(disk.name()).map(|(nqn, _)| format!("subsystem {nqn:?}"));
        match disk.claimed_by().or_else(waiting).or_else(served) {
            Some(user) => {
                Err(Kind::NOT_PERMITTED
                    .because(format!("disk {:?} is in use by {user}", disk.name())))
            }
            None => Ok(()),
        }
    }

    /// Why hosts must not be given `disk`, though nothing may have claimed it.
    pub(crate) fn reservation(&self, disk: &str) -> Option<String> {
        match (self.layers.user_of(disk), self.layers.findings.get(disk)) {
            (Some(user), _) => Some(format!("disk {disk:?} is in use by {user}")),
            (_, Some(Finding::Trouble { reason, .. })) => Some(reason.clone()),
            _ => self.is_marked(disk).then(|| format!("disk {disk:?} is in use by a volume store")),
        }
    }
}
