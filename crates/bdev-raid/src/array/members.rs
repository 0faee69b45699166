//! Members that come, go and grow. All of this runs on the array's home.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bdev_core::{Access, Disk, DiskEvent, IoError};
use futures_lite::future::or;
use reactor_runtime::time::sleep;
use uuid::Uuid;

use crate::error::Error;
use crate::examine::{Contents, Label, check_unused, inspect, zero};
use crate::format::{Slot, Standing, Superblock};
use crate::layout::Layout;
use crate::lock::WHOLE;
use crate::options::Level;
use crate::port::Port;
use crate::shared::{Seat, Shared, State};

/// How often a member that cannot be reached is tried.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Checks that `disk` can hold `rows` rows.
pub(super) fn check_fit(disk: &Disk, layout: &Layout, rows: u64) -> Result<(), Error> {
    let (info, needed) = (disk.info(), layout.data_offset + rows);
    let reason = if info.block_size != layout.block_size {
        format!("has blocks of {} bytes, and the array of {}", info.block_size, layout.block_size)
    } else if info.blocks < needed {
        format!("has {} blocks, and the array needs {needed}", info.blocks)
    } else {
        return Ok(());
    };
    Err(Error::unsuitable(disk, reason))
}

/// The rows that each member gives, if they have `sizes` blocks.
pub(super) fn rows_of(layout: &Layout, sizes: &[u64]) -> Vec<u64> {
    let smallest = sizes.iter().copied().fold(u64::MAX, u64::min);
    let usable = |&size: &u64| if layout.level == Level::Concat { size } else { smallest };
    sizes.iter().map(|size| layout.rows_in(usable(size))).collect()
}

fn slot_of(state: &State, disk: &Disk) -> Option<usize> {
    let is_it = |other: &Disk| (other.name(), other.identity()) == (disk.name(), disk.identity());
    state.seats.iter().position(|seat| seat.disk().is_some_and(is_it))
}

pub(super) async fn add(port: &Rc<Port>, disk: &Disk, force: bool) -> Result<usize, Error> {
    let (shared, layout) = (&*port.shared, &port.shared.layout);
    shared.check_changeable()?;
    let (array, held) = {
        let state = shared.state();
        (state.superblock.clone(), slot_of(&state, disk))
    };
    let free = |&slot: &usize| !array.slots[slot].standing.is_in_use();
    // A dropped member's slot is taken last, since that member may return.
    let is_dropped = |&slot: &usize| array.slots[slot].standing != Standing::Vacant;
    let Some(any_free) = (0..layout.members).filter(free).min_by_key(is_dropped) else {
        return Err(Error::Full { array: shared.name.clone() });
    };
    let rows = array.slots[0].rows;
    check_fit(disk, layout, rows)?;
    if disk.info().read_only {
        return Err(Error::unsuitable(disk, "is read-only"));
    }
    if let Some(slot) = held.filter(free) {
        release(shared, slot).await;
    }
    let seat = Seat::claim(disk, &shared.name)?;

    let former = if force { None } else { former_label(&array, disk).await? };
    // One that is still seated has this array's own data, even if it has lost its superblocks.
    if !force && former.is_none() && held.is_none() {
        check_unused(disk).await?;
    }
    let slot = former.as_ref().map(|label| label.slot).filter(free).unwrap_or(any_free);
    let is_close =
        former.is_some_and(|label| missed_only_marks(&array, &label) && label.slot == slot);
    release(shared, slot).await;
    let channel = disk.channel()?;
    if shared.has_superblock {
        zero(&channel, 0, layout.data_offset).await?;
    }

    let turn = shared.metadata.lock(WHOLE).await;
    let standing = Standing::Rebuilding { close_until: if is_close { rows } else { 0 } };
    {
        let mut state = shared.state();
        state.superblock.slots[slot] = Slot::new(standing, rows);
        state.seats[slot] = seat;
        shared.change(state);
    }
    watch(port, slot);
    port.store_bitmap(&turn).await.map_err(|cause| shared.error(cause))?;
    drop(turn);
    port.store_changes().await.map_err(|cause| shared.error(cause))?;
    match shared.state().seats[slot].fault.clone() {
        Some(fault) => Err(Error::unsuitable(disk, format!("was dropped as it joined: {fault}"))),
        None => Ok(slot),
    }
}

/// What `disk` remembers of `array`. Any other metadata of Millrace's is an error.
async fn former_label(array: &Superblock, disk: &Disk) -> Result<Option<Label>, Error> {
    match inspect(disk).await? {
        Contents::Member(label)
            if label.superblock.is_same_array(array) && label.superblock.layout == array.layout =>
        {
            if label.superblock.contradicts(array) {
                let what = format!("changes to array {:?} that were made apart", array.name);
                return Err(Error::Occupied { disk: disk.name().into(), what });
            }
            Ok(Some(label))
        }
        other => other.check_blank(disk).map(|()| None),
    }
}

/// Whether the disk with `label` is just as it was when `array` dropped it.
fn missed_only_marks(array: &Superblock, label: &Label) -> bool {
    let (ours, theirs) = (&array.slots[label.slot], &label.superblock.slots[label.slot]);
    let Standing::Dropped { since } = ours.standing else { return false };
    // It may have failed to store the last generation that was meant for it.
    (since.saturating_sub(2)..since).contains(&label.superblock.generation)
        && (theirs.token, theirs.standing) == (ours.token, Standing::InSync)
}

pub(super) async fn remove(port: &Port, disk: &Disk) -> Result<(), Error> {
    let shared = &*port.shared;
    let Some(slot) = slot_of(&shared.state(), disk) else {
        return Err(shared.invalid(format!("disk {:?} is not a member", disk.name())));
    };
    let token = shared.state().superblock.slots[slot].token;
    if !shared.drop_member(slot, token, &"it was removed from the array") {
        return Err(Error::Needed { array: shared.name.clone(), disk: disk.name().into() });
    }
    port.store_changes().await.map_err(|cause| shared.error(cause))?;
    release(shared, slot).await;
    Ok(())
}

/// Gives up the disk in `slot`, which is out of use, once nothing more can be written to it.
async fn release(shared: &Shared, slot: usize) {
    shared.drain().await;
    let _turn = shared.metadata.lock(WHOLE).await;
    let _seat = std::mem::take(&mut shared.state().seats[slot]);
    shared.wake();
}

/// Takes up the room that all members have gained. In a concatenation only the last can grow.
pub(super) async fn grow(port: &Port) -> Result<(), Error> {
    let (shared, layout) = (&*port.shared, &port.shared.layout);
    let (old, sizes): (Vec<u64>, Vec<u64>) = {
        let state = shared.state();
        let slots = state.superblock.slots.iter().zip(&state.seats);
        let size = |slot: &Slot, seat: &Seat| match seat.disk() {
            Some(disk) if slot.standing.is_in_use() => disk.info().blocks,
            _ => u64::MAX,
        };
        slots.map(|(slot, seat)| (slot.rows, size(slot, seat))).unzip()
    };
    let (mut new, last) = (rows_of(layout, &sizes), layout.members - 1);
    if layout.level == Level::Concat {
        if new[..last] != old[..last] && !shared.has_superblock {
            return Err(shared.invalid(
                "a member before its last has changed size, so creating it again would move blocks",
            ));
        }
        new[..last].copy_from_slice(&old[..last]);
    }
    if new[last] > old[last] && !shared.read_only {
        layout.check_rows(new[last]).map_err(|reason| shared.invalid(reason))?;
        let turn = shared.metadata.lock(WHOLE).await;
        {
            let (mut state, intent) = (shared.state(), &shared.intent);
            state.superblock.slots.iter_mut().zip(&new).for_each(|(slot, rows)| slot.rows = *rows);
            intent.extend_to(new[last]);
            if intent.len() > 0 {
                intent.numbers(&(old[last]..new[last])).for_each(|region| intent.suspect(region));
                state.resync.get_or_insert(old[last]);
            }
            shared.change(state);
        }
        port.store_bitmap(&turn).await.map_err(|cause| shared.error(cause))?;
    }
    port.store_changes().await.map_err(|cause| shared.error(cause))?;
    let mut state = shared.state();
    let (blocks, notifier) = (state.superblock.blocks(), state.notifier.clone());
    state.blocks = blocks;
    drop(state);
    notifier.iter().for_each(|notifier| notifier.resized(blocks));
    Ok(())
}

/// Follows the member in `slot`, if there is one, for as long as it is in use.
pub(super) fn watch(port: &Rc<Port>, slot: usize) {
    let (port, state) = (port.clone(), port.shared.state());
    let Some(disk) = state.seats[slot].disk().cloned() else { return };
    let (mut events, token) = (disk.watch(), state.superblock.slots[slot].token);
    let task = async move {
        let shared = &port.shared;
        let is_over = |state: &State| !state.uses(slot, token) || state.offline.is_some();
        let over = || shared.until(|state| is_over(state).then_some(None));
        while let Some(event) = or(over(), async { Some(events.next().await) }).await {
            if event == DiskEvent::Removed {
                shared.lose_member(slot, token, &IoError::Removed);
            } else if let Err(error) = shared.command(async |port| grow(port).await).await {
                tracing::warn!("an array cannot follow its members' growth: {error}");
            }
        }
        let is_cut_off =
            shared.state().seats[slot].is_cut_off || disk.access() == Access::Inaccessible;
        // Even with no write waiting, a restart should know. A failure is met again by the next.
        let _ = port.store_changes().await;
        if is_cut_off && shared.has_superblock {
            readmit(shared, slot, token, &disk).await;
        }
    };
    reactor_runtime::spawn(task).detach();
}

/// Takes back a member that was dropped while it could not be reached, once it can be.
async fn readmit(shared: &Arc<Shared>, slot: usize, token: Uuid, disk: &Disk) {
    let is_wanted = move |state: &State| {
        let is_seated = state.seats[slot].disk().is_some();
        state.offline.is_none() && state.superblock.slots[slot].token == token && is_seated
    };
    let rejoin = async move |port: &Rc<Port>, disk: Disk| {
        if !is_wanted(&port.shared.state()) {
            return Ok(false);
        }
        let (shared, added) = (&port.shared, add(port, &disk, false).await);
        let mut state = shared.state();
        // Its slot is kept for it, so that it can be tried again or removed.
        if let Err(error) = &added
            && state.superblock.slots[slot].token == token
            && let Ok(seat) = Seat::claim(&disk, &shared.name)
        {
            state.seats[slot] = Seat { fault: Some(error.to_string()), ..seat };
        }
        added.map(|_| true)
    };
    let (array, name) = (&shared.name, disk.name());
    loop {
        let unwanted = shared.until(|state| (!is_wanted(state)).then_some(false));
        let returned = async {
            // A disk says that it can be reached a little before it has proved it.
            while disk.access() == Access::Inaccessible || is_outage(&inspect(disk).await, disk) {
                if disk.is_removed() {
                    return false;
                }
                sleep(LOOK_AGAIN).await;
            }
            !disk.is_removed()
        };
        if !or(unwanted, returned).await {
            return;
        }
        let own = disk.clone();
        match shared.command(async move |port| rejoin(port, own).await).await {
            outcome if is_outage(&outcome, disk) => {}
            Ok(false) => return,
            Ok(true) => return tracing::info!("disk {name:?} has rejoined array {array:?}"),
            Err(error) => {
                return tracing::warn!("disk {name:?} cannot rejoin array {array:?}: {error}");
            }
        }
    }
}

fn is_outage<T>(outcome: &Result<T, Error>, member: &Disk) -> bool {
    use IoError::{Inaccessible, TimedOut};
    matches!(outcome, Err(Error::Io { disk, cause: Inaccessible | TimedOut }) if disk == member.name())
}
