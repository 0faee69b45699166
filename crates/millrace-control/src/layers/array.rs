//! What the control plane knows of an array, online or not.

use bdev_core::{Disk, DiskError};
use millrace::raid::{Array, Error as RaidError, Health, Level, Pace};
use tokio::time::Instant;
use uuid::Uuid;

use super::{Finding, PATIENCE, Recipe};
use crate::error::{Error, Kind};
use crate::state::{DiskEntry, Source, State};

#[derive(Clone)]
pub(crate) struct ArrayEntry {
    /// Orders entries, and tells this one from a later one of its name.
    pub(crate) serial: u64,
    /// `None` for a recipe that was given none, until it first forms.
    pub(crate) uuid: Option<Uuid>,
    pub(crate) level: Level,
    pub(crate) slots: usize,
    /// Zero for a mirror, and until an array that was found has been assembled.
    pub(crate) strip_size: u64,
    /// `None` if it has a superblock.
    pub(crate) recipe: Option<Recipe>,
    pub(crate) live: Result<Array, Wait>,
}

/// An array that is not online.
#[derive(Clone)]
pub(crate) struct Wait {
    pub(crate) reason: String,
    pub(crate) was_online: bool,
    pub(super) next_try: Instant,
    /// When to stop waiting for members that it can safely do without.
    pub(super) degrade_at: Instant,
}

impl Wait {
    pub(crate) fn new(reason: String) -> Self {
        let now = Instant::now();
        Self { reason, was_online: false, next_try: now, degrade_at: now + PATIENCE }
    }
}

/// What `bdev_raid_set_options` has set.
#[derive(Clone, Copy)]
pub(crate) struct Pacing {
    pub(crate) window_kib: u32,
    /// Zero is no limit.
    pub(crate) mib_per_second: u32,
}

impl Default for Pacing {
    fn default() -> Self {
        Self { window_kib: 1024, mib_per_second: 0 }
    }
}

impl Pacing {
    pub(crate) fn pace(self) -> Pace {
        let rate = u64::from(self.mib_per_second) << 20;
        Pace::new().window(u64::from(self.window_kib) << 10).bytes_per_second(rate)
    }
}

impl ArrayEntry {
    /// Whether any members that suffice are more than half. Then they share one with whichever were
    /// last in use, so they cannot all be out of date without knowing it. A mirror's can.
    pub(super) fn can_tell_it_is_current(&self) -> bool {
        matches!(self.level, Level::Parity(parity) if self.slots > 2 * usize::from(parity))
    }

    /// The names of the disks in its slots, failed ones included.
    pub(crate) fn seated(&self) -> Vec<String> {
        let slots = self.live.iter().flat_map(|array| array.status().slots);
        slots.filter_map(|slot| Some(slot.disk?.name().into())).collect()
    }

    /// SPDK's word for its state, and why it is not online.
    pub(crate) fn state(&self, name: &str) -> (&'static str, Option<String>) {
        match self.live.as_ref().map(|array| array.status().health) {
            Ok(Health::Offline(why)) => {
                ("offline", Some(format!("array {name:?} is offline: {why}")))
            }
            Ok(_) => ("online", None),
            Err(Wait { reason, was_online: true, .. }) => ("offline", Some(reason.clone())),
            Err(Wait { reason, .. }) => ("configuring", Some(reason.clone())),
        }
    }

    pub(super) fn go_offline(&mut self, name: &str) {
        if self.live.is_ok() {
            let reason = self.state(name).1.unwrap_or(format!("array {name:?} has been lost"));
            self.live = Err(Wait { was_online: true, ..Wait::new(reason) });
        }
    }
}

impl State {
    /// Refuses a name for a new array or custom disk that is, or may become, another's.
    pub(crate) fn check_layer_name(&self, name: &str) -> Result<(), Error> {
        if self.layers.arrays.contains_key(name) || self.layers.pretended.contains(name) {
            Err(Kind::EXISTS.because(format!("array {name:?} already exists")))
        } else if self.disks.contains_key(name) || self.could_be_remote(name) {
            Err(Kind::EXISTS.because(format!("disk {name:?} already exists")))
        } else {
            Ok(())
        }
    }

    /// Puts an array whose disk has been registered online.
    pub(crate) fn adopt_array(&mut self, mut entry: ArrayEntry, array: &Array) {
        let (disk, status) = (array.disk(), array.status());
        array.set_pace(self.layers.pacing.pace());
        entry.uuid = Some(disk.identity().uuid);
        (entry.strip_size, entry.live) = (status.strip_size, Ok(array.clone()));
        if entry.recipe.is_none() {
            for (slot, own) in status.slots.iter().enumerate() {
                own.disk.iter().for_each(|member| self.seat(disk.name(), slot, member));
            }
        }
        self.layers.arrays.insert(disk.name().into(), entry);
        let (serial, live) = (self.next_serial(), Ok(disk.clone()));
        self.disks.insert(disk.name().into(), DiskEntry { serial, source: Source::Array, live });
    }

    /// Notes that an array with a superblock has taken `disk`, unless that has gone again.
    pub(crate) fn seat(&mut self, array: &str, slot: usize, disk: &Disk) {
        if !disk.is_removed() {
            let finding = Finding::Member { array: array.into(), slot, is_new: false };
            self.layers.findings.insert(disk.name().into(), finding);
        }
    }
}

impl From<RaidError> for Error {
    fn from(error: RaidError) -> Self {
        use RaidError as E;
        let kind = match &error {
            E::Disk(DiskError::Claimed { .. }) => Kind::NOT_PERMITTED,
            E::Disk(DiskError::Removed { .. }) | E::Incomplete { .. } | E::TooFew { .. } => {
                Kind::NO_DEVICE
            }
            E::Occupied { .. } | E::Damaged { .. } | E::Newer { .. } => Kind::EXISTS,
            E::Needed { .. } => Kind::BUSY,
            E::Io { .. } | E::Offline { .. } => Kind::IO,
            _ => Kind::INVALID,
        };
        kind.because(error)
    }
}
