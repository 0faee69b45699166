//! What an array says about itself.

use bdev_core::Disk;

use crate::format::Standing;
use crate::options::{Level, Scrub};
use crate::shared::Shared;

/// An array at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// Its level.
    pub level: Level,
    /// The bytes in a strip, or 0 for a mirror.
    pub strip_size: u64,
    /// The generation of its superblock, if it has one.
    pub generation: Option<u64>,
    /// Whether it serves, and with what margin.
    pub health: Health,
    /// Its slots, in order.
    pub slots: Vec<SlotStatus>,
    /// How far copies or parity have been made to agree, after creation, growth or a crash.
    pub resync: Option<Progress>,
    /// The running scrub, or else the last.
    pub scrub: Option<ScrubStatus>,
    /// The blocks of members that were rewritten because reading them failed.
    pub repaired_blocks: u64,
    /// The regions that are marked in the write-intent bitmap.
    #[doc(hidden)]
    pub marked_regions: usize,
    /// Why assembly did not use some of the disks that it was given.
    pub left_out: Vec<String>,
}

/// Whether an array serves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// Every member is in sync.
    Optimal,
    /// It serves with fewer.
    Degraded,
    /// It has stopped for this reason, and must be assembled again.
    Offline(String),
}

/// One place in an array.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SlotStatus {
    /// The disk, which the array has claimed. A failed one stays until it is removed or replaced.
    pub disk: Option<Disk>,
    /// What the array does with it.
    pub state: SlotState,
    /// The first block of its data area.
    pub data_offset: u64,
    /// The blocks in its data area.
    pub data_blocks: u64,
}

/// What an array does with a slot.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SlotState {
    /// It is read and written.
    InSync,
    /// It is only written.
    Rebuilding(Progress),
    /// Its disk is no longer used, for this reason.
    Failed(String),
    /// It has no disk.
    Empty,
}

/// How far some work has come, in blocks of the array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is behind it.
    pub done: u64,
    /// All that there is.
    pub total: u64,
}

/// What a scrub has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScrubStatus {
    /// What it does about mismatches.
    pub mode: Scrub,
    /// It has neither finished nor been stopped.
    pub running: bool,
    /// How far it came.
    pub progress: Progress,
    /// The blocks of parity or of copies that did not match the data.
    pub mismatched_blocks: u64,
    /// The blocks of the array in stretches that it could not check, since too few members gave them.
    pub unchecked_blocks: u64,
    /// The blocks of the array that [`Scrub::ZeroLost`] has given up.
    pub zeroed_blocks: u64,
}

impl Shared {
    pub(crate) fn status(&self) -> Status {
        let (layout, state) = (&self.layout, self.state());
        let width = layout.data_columns() as u64;
        let progress = |rows| Progress { done: rows * width, total: state.rows() * width };
        let slots =
            state.superblock.slots.iter().zip(&state.seats).map(|(slot, seat)| SlotStatus {
                disk: seat.disk().cloned(),
                state: match (slot.standing, &seat.fault) {
                    _ if seat.disk().is_none() => SlotState::Empty,
                    (_, Some(fault)) => SlotState::Failed(fault.clone()),
                    (Standing::Rebuilding { .. }, _) => {
                        SlotState::Rebuilding(progress(seat.rebuilt))
                    }
                    _ => SlotState::InSync,
                },
                data_offset: layout.data_offset,
                data_blocks: slot.rows,
            });
        Status {
            level: layout.level,
            strip_size: layout.strip << layout.block_shift(),
            generation: self.has_superblock.then_some(state.superblock.generation),
            health: match &state.offline {
                Some(reason) => Health::Offline(reason.clone()),
                None if state.in_sync() == layout.members => Health::Optimal,
                None => Health::Degraded,
            },
            slots: slots.collect(),
            resync: state.resync.map(progress),
            scrub: state.scrub.map(|scrub| ScrubStatus {
                mode: scrub.mode,
                running: scrub.running,
                progress: progress(scrub.row),
                mismatched_blocks: scrub.found.mismatched_blocks,
                unchecked_blocks: scrub.found.unchecked_rows * width,
                zeroed_blocks: scrub.found.zeroed_blocks,
            }),
            repaired_blocks: state.repaired,
            marked_regions: self.intent.marked().count(),
            left_out: state.left_out.clone(),
        }
    }
}
