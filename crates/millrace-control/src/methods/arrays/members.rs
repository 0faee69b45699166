//! Adding and removing an array's members.

use bdev_core::Disk;
use millrace::raid::{self, Array};
use serde_json::Value;

use crate::error::{Error, Kind};
use crate::layers::{Finding, check_blank, mark};
use crate::methods::Call;
use crate::state::State;

pub(super) async fn add(mut call: Call) -> Result<Value, Error> {
    let (name, member): (String, String) =
        (call.params.required("raid_bdev")?, call.params.required("base_bdev")?);
    let force = call.params.flag("force")?;
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    call.control.state().array(&name, "is not found in config")?;
    let place = format!(
        "Failed to add base bdev {} to RAID bdev {}",
        member.escape_debug(),
        name.escape_debug()
    );
    admit(&call, &name, &member, force)
        .await
        .map(|()| true.into())
        .map_err(|error| error.at(&place))
}

/// The array, if `disk` may join it, and whether it has a superblock.
fn check_may_join(state: &State, name: &str, disk: &Disk) -> Result<(Array, bool), Error> {
    let (entry, member) = (state.array(name, "not found")?, disk.name());
    if member == name || state.beneath(member).contains(name) {
        return Err(Kind::INVALID.because(format!("disk {member:?} is built on that array")));
    }
    let array = entry.online()?;
    if entry.recipe.is_none() {
        state.check_may_hold_a_layer(disk)?;
    } else if state.is_marked(name) && !state.is_volatile(member) {
        let cause =
            "it holds a store or an array and has no superblock, so it takes only RAM disks";
        return Err(Kind::INVALID.because(cause));
    }
    // A member that has failed keeps its seat, and may be tried again.
    if !entry.seated().iter().any(|seated| seated == member) {
        state.check_unused(disk)?;
    }
    Ok((array, entry.recipe.is_none()))
}

async fn admit(call: &Call, name: &str, member: &str, force: bool) -> Result<(), Error> {
    let disk = call.control.disk(member)?;
    let (array, _) = check_may_join(&call.control.state(), name, &disk)?;
    let (own, member) = (disk.clone(), disk.name());
    let examined = call.control.on_reactor(move || async move { raid::examine(&own).await });
    let membership = call.within("reading the disk", examined).await??.ok().flatten();
    let was_member = membership.is_some_and(|own| own.uuid == array.disk().identity().uuid);
    if !force && !was_member {
        call.within("reading the disk", check_blank(&call.control, &disk)).await??;
    }

    let _turn = call.turn().await?;
    let (array, has_superblock) = check_may_join(&call.control.state(), name, &disk)?;
    // The mark comes first, so that no kill leaves a member that a restart would not find.
    let was_marked = call.control.state().is_marked(member);
    call.save([mark(member, has_superblock)]).await?;
    let add = async { if force { array.force_add(&disk).await } else { array.add(&disk).await } };
    let slot = match call.lasting("adding the member", add).await? {
        Ok(slot) => slot,
        Err(error) => return call.save([mark(member, was_marked)]).await.and(Err(error.into())),
    };
    let replaced = {
        let mut state = call.control.state();
        state.layers.forget(member);
        let members = state.layers.members_of(name);
        if has_superblock {
            state.seat(name, slot, &disk);
        }
        members.into_iter().find(|(_, own)| *own == slot).map(|(old, _)| old)
    };
    match replaced {
        Some(old) => release(call, &old).await,
        None => Ok(()),
    }
}

/// Frees a former member for other uses, and keeps it from rejoining. The caller has the turn.
async fn release(call: &Call, disk: &str) -> Result<(), Error> {
    call.save([mark(disk, false)]).await?;
    call.control.state().layers.forget(disk);
    Ok(())
}

pub(super) async fn remove(mut call: Call) -> Result<Value, Error> {
    let name: String = call.params.required("name")?;
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    let removed = dismiss(&call, &name).await;
    removed
        .map(|()| true.into())
        .map_err(|error| error.at("Failed to remove base bdev from raid bdev"))
}

async fn dismiss(call: &Call, name: &str) -> Result<(), Error> {
    let (name, seat) = {
        let state = call.control.state();
        // A member that has been lost may have no entry.
        let known = state.disk(name, Kind::NO_DEVICE).map(|(name, _)| name.clone());
        let name = known.clone().unwrap_or_else(|_| name.into());
        let seat = state.layers.arrays.values().flat_map(|entry| &entry.live).find_map(|array| {
            let mut seated = array.status().slots.into_iter().filter_map(|slot| slot.disk);
            Some((array.clone(), seated.find(|disk| disk.name() == name)?))
        });
        // Or it is one that waits for its array, or that the array would not take.
        let is_waiting = match state.layers.findings.get(&name) {
            Some(Finding::Member { .. } | Finding::Trouble { .. }) => true,
            None => state.is_marked(&name) && state.open_disk(&name).is_none(),
        };
        if seat.is_none() && !is_waiting {
            known?;
            let cause = format!("disk {name:?} is not a member of an array that is online");
            return Err(Kind::NO_DEVICE.because(cause));
        }
        (name, seat)
    };
    // It waits for the member's writes, so it does not have the turn. After a kill in between, the
    // member rejoins.
    if let Some((array, disk)) = seat {
        call.lasting("removing the member", array.remove(&disk)).await??;
    }
    let turn = call.turn().await?;
    call.control.save_recipes().await?;
    release(call, &name).await?;
    call.find_layers(turn).await;
    Ok(())
}
