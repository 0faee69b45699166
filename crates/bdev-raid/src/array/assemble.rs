//! Bringing an array back from its members' superblocks.

use std::rc::Rc;
use std::sync::Arc;

use bdev_core::{Disk, IoError};

use super::Array;
use super::members::check_fit;
use crate::error::Error;
use crate::examine::{Contents, Label, inspect, read_page};
use crate::format::{BITMAP_START, Standing, Superblock, bitmap};
use crate::lock::WHOLE;
use crate::options::{AssembleOptions, Level};
use crate::parity;
use crate::port::Port;
use crate::shared::{Seat, Shared};

impl Array {
    /// Assembles the array that `disks` are members of, in any order, with the current reactor as its
    /// home. It has the name and UUID that it was created with.
    ///
    /// Disks that are stale, damaged, newer or blank are left out and left alone, and
    /// [`Status::left_out`](crate::Status::left_out) says why. Nothing is written to any disk unless
    /// enough members are there.
    pub async fn assemble(disks: &[Disk], options: &AssembleOptions) -> Result<Self, Error> {
        let (mut labels, mut left_out) = (Vec::new(), Vec::new());
        for disk in disks {
            match inspect(disk).await {
                Ok(Contents::Member(label)) => labels.push((disk, label)),
                Ok(_) => left_out.push(Error::unsuitable(disk, "has no array superblock")),
                Err(error) => left_out.push(error),
            }
        }
        labels.sort_by_key(|(_, Label { superblock, .. })| {
            std::cmp::Reverse((superblock.floor, superblock.generation))
        });
        let Some(mut superblock) = newest(&labels)? else {
            let reason = "it cannot be assembled from no disks".into();
            let nothing = Error::Invalid { array: String::new(), reason };
            return Err(left_out.into_iter().next().unwrap_or(nothing));
        };

        let mut seats: Vec<Seat> = superblock.slots.iter().map(|_| Seat::default()).collect();
        for (disk, label) in &labels {
            match check_current(&superblock, &seats, disk, label) {
                Ok(()) => {
                    let seat = Seat::claim(disk, &superblock.name)?;
                    seats[label.slot] = Seat { next_copy: label.copy ^ 1, ..seat };
                }
                Err(error) => left_out.push(error),
            }
        }
        let left_out: Vec<String> = left_out.iter().map(Error::to_string).collect();
        check_enough(&superblock, &seats, &left_out, options)?;
        for reason in &left_out {
            tracing::warn!("array {:?} is assembled without a disk: {reason}", superblock.name);
        }
        for (slot, seat) in superblock.slots.iter_mut().zip(&seats) {
            if seat.disk().is_none() {
                slot.standing = slot.standing.after_leaving(superblock.generation);
            }
        }
        let generations = labels.iter().map(|(_, label)| label.superblock.generation);
        superblock.generation = generations.fold(0, u64::max);

        let shared = Arc::new(Shared::new(superblock, seats, options.pace));
        shared.state().left_out = left_out;
        let port = Port::of(&shared)?;
        load_bitmap(&port).await;
        if !shared.read_only {
            recover(&port).await.map_err(|cause| shared.error(cause))?;
        } else if matches!(shared.layout.level, Level::Parity(_))
            && shared.state().in_sync() < shared.layout.members
            && shared.intent.marked().next().is_some()
        {
            return Err(shared.invalid("it is degraded and may need its log, but is read-only"));
        }
        Self::start(port)
    }
}

/// The first of `labels`, if the others belong to its past.
fn newest(labels: &[(&Disk, Label)]) -> Result<Option<Superblock>, Error> {
    let Some((first, Label { superblock: newest, .. })) = labels.first() else { return Ok(None) };
    for (disk, Label { superblock, .. }) in labels {
        let (array, one, other) = (newest.name.clone(), first.name().into(), disk.name().into());
        if !superblock.is_same_array(newest) {
            let reason = format!("disks {one:?} and {other:?} are members of different arrays");
            return Err(Error::Invalid { array, reason });
        }
        if superblock.contradicts(newest) {
            return Err(Error::Diverged { array, one, other });
        }
    }
    Ok(Some(newest.clone()))
}

/// Checks that `disk` is what `array` expects in its slot.
fn check_current(
    array: &Superblock,
    seats: &[Seat],
    disk: &Disk,
    label: &Label,
) -> Result<(), Error> {
    let slot = array.slots.get(label.slot).filter(|slot| slot.token == label.token());
    let reason = match slot.filter(|_| label.superblock.layout == array.layout) {
        None => "is stale: its slot has been given to another".into(),
        Some(slot) if !slot.standing.is_in_use() => "is stale: it was dropped".into(),
        Some(_) if label.superblock.generation < array.floor => format!(
            "is stale: it has generation {}, and the array has reached {}",
            label.superblock.generation, array.floor
        ),
        Some(slot) => match seats[label.slot].disk() {
            Some(other) => format!("is a copy of disk {:?}", other.name()),
            None => return check_fit(disk, &array.layout, slot.rows),
        },
    };
    Err(Error::unsuitable(disk, reason))
}

fn check_enough(
    superblock: &Superblock,
    seats: &[Seat],
    left_out: &[String],
    options: &AssembleOptions,
) -> Result<(), Error> {
    let in_sync = |&slot: &usize| superblock.slots[slot].standing == Standing::InSync;
    let (present, slots): (Vec<_>, Vec<_>) =
        (0..seats.len()).filter(in_sync).partition(|&slot| seats[slot].disk().is_some());
    let (array, needed) = (superblock.name.clone(), superblock.layout.data_columns());
    if present.len() < needed {
        let detail = left_out.iter().map(|reason| format!("; {reason}")).collect();
        Err(Error::TooFew { array, needed, present: present.len(), detail })
    } else if !slots.is_empty() && !options.degraded {
        Err(Error::Incomplete { array, slots })
    } else {
        Ok(())
    }
}

async fn load_bitmap(port: &Port) {
    let (intent, view) = (&port.shared.intent, port.view());
    let mut found = false;
    for slot in view.readable.iter().filter(|_| intent.len() > 0) {
        if let Ok(page) = read_page(&view.link(slot).channel, BITMAP_START).await
            && let Some(marked) = bitmap::decode(&page, intent.len())
        {
            marked.for_each(|region| intent.suspect(region));
            found = true;
        }
    }
    if !found {
        (0..intent.len()).for_each(|region| intent.suspect(region));
    }
    port.shared.state().resync = intent.next_suspect(0);
}

/// Leaves the members agreeing on the superblock and the bitmap, with an empty log.
async fn recover(port: &Rc<Port>) -> Result<(), IoError> {
    port.store_changes().await?;
    port.store_bitmap(&port.shared.metadata.lock(WHOLE).await).await?;
    parity::replay(port).await
}
