//! Volumes, snapshots and clones. Their store keeps them, and orders the changes to them.

mod describe;

use millrace::lvol::{Error as StoreError, Store, Volume};
use serde_json::{Value, json};

pub(super) use self::describe::Census;
use super::stores::{Choice, accept_clear_method, check_writable, midway};
use super::{Call, Method, Origin, method};
use crate::control::Stage;
use crate::error::{Error, Kind};
use crate::layers::Subject;
use crate::params::Params;

pub(super) const METHODS: &[Method] = &[
    method!("bdev_lvol_create", Runtime, create),
    method!("bdev_lvol_snapshot", Runtime, |call| derive(call, Copy::Snapshot)),
    method!("bdev_lvol_clone", Runtime, |call| derive(call, Copy::Clone)),
    method!("bdev_lvol_resize", Runtime, resize),
    method!("bdev_lvol_rename", Runtime, rename),
    method!("bdev_lvol_inflate", Runtime, inflate),
    method!("bdev_lvol_decouple_parent", Runtime, decouple),
    method!("bdev_lvol_set_read_only", Runtime, set_read_only),
    method!("bdev_lvol_delete", Runtime, delete),
    method!("bdev_lvol_get_lvols", Runtime, describe::get),
];

#[derive(Clone, Copy)]
enum Copy {
    Snapshot,
    Clone,
}

impl Call {
    /// The volume that `name` means, even if it is offline, and its store.
    fn volume(&self, name: &str) -> Result<(Store, Volume), Error> {
        let state = self.control.state();
        let found = state.layers.volume(name).map(|(store, volume)| (store.clone(), volume));
        found.ok_or_else(|| match state.disk(name, Kind::NO_DEVICE) {
            Ok(_) => Kind::NO_DEVICE.because(format!("disk {name:?} is not a volume")),
            Err(error) => error,
        })
    }

    /// The UUID of the volume that an earlier start made from this call of a configuration.
    fn made_before(&self, store: &Store, name: &str) -> Option<Value> {
        let volume = (self.origin == Origin::Config).then(|| store.volume(name))??;
        Some(json!(volume.uuid()))
    }

    /// Waits for `change` until the deadline. It runs to its end regardless, and its volumes are
    /// then listed. It may copy a whole volume, so it does not have the turn.
    async fn carry_out<T: Send + 'static>(
        &self,
        change: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Error> {
        let control = self.control.clone();
        let carried_out = tokio::spawn(async move {
            let outcome = change.await;
            let _turn = control.0.changing.lock().await;
            if control.stage() != Stage::Stopped {
                control.state().reconcile();
            }
            outcome
        });
        self.joined("the change", carried_out).await
    }

    /// Ends a call that changes the volume named under `key`.
    async fn alter<F>(
        mut self,
        key: &'static str,
        change: impl FnOnce(Volume) -> F,
    ) -> Result<Value, Error>
    where
        F: Future<Output = Result<(), StoreError>> + Send + 'static,
    {
        let name: String = self.params.required(key)?;
        self.params.finish()?;
        if !self.is_dry_run() {
            self.carry_out(change(self.volume(&name)?.1)).await?.map_err(midway)?;
        }
        Ok(true.into())
    }
}

/// In bytes, as earlier releases of SPDK took it and spdk-csi gives it.
fn size(params: &mut Params) -> Result<u64, Error> {
    match params.nonzero("size")? {
        Some(bytes) if params.nonzero::<u64>("size_in_mib")?.is_none() => Ok(bytes),
        Some(_) => Err(params.invalid("size", "give it or \"size_in_mib\", not both")),
        None => Ok(params.required::<u64>("size_in_mib")?.saturating_mul(1 << 20)),
    }
}

async fn create(mut call: Call) -> Result<Value, Error> {
    let (name, size): (String, _) = (call.params.required("lvol_name")?, size(&mut call.params)?);
    let (choice, is_thin) =
        (Choice::required(&mut call.params)?, call.params.flag("thin_provision")?);
    accept_clear_method(&mut call.params)?;
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(Value::Null);
    }
    let store = choice.find(&call.control.state())?;
    if let Some(uuid) = call.made_before(&store, &name) {
        return Ok(uuid);
    }
    let made = call.carry_out(async move {
        let made = match is_thin {
            true => store.create_thin(&name, size).await,
            false => store.create_thick(&name, size).await,
        };
        made.map_err(|error| match error {
            StoreError::NoSpace => {
                let info = store.info();
                let free = info.free_clusters * u64::from(info.cluster_size);
                let cause = format!("store {:?} has {} MiB free", info.name, free >> 20);
                Kind::NO_SPACE.because(cause).with_code(Kind::PARAMETERS.0)
            }
            StoreError::Exists { .. } | StoreError::Invalid(_) => error.into(),
            error => midway(error),
        })
    });
    Ok(json!(made.await??.uuid()))
}

async fn derive(mut call: Call, copy: Copy) -> Result<Value, Error> {
    let (from, to) = match copy {
        Copy::Snapshot => ("lvol_name", "snapshot_name"),
        Copy::Clone => ("snapshot_name", "clone_name"),
    };
    let (origin, name): (String, String) = (call.params.required(from)?, call.params.required(to)?);
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(Value::Null);
    }
    let (store, origin) = call.volume(&origin)?;
    if let Some(uuid) = call.made_before(&store, &name) {
        return Ok(uuid);
    }
    let made = call.carry_out(async move {
        match copy {
            Copy::Snapshot => origin.snapshot(&name).await,
            Copy::Clone => origin.create_clone(&name).await,
        }
    });
    Ok(json!(made.await?.map_err(midway)?.uuid()))
}

async fn resize(mut call: Call) -> Result<Value, Error> {
    let size = size(&mut call.params)?;
    call.alter("name", |volume| async move { volume.resize(size).await }).await
}

async fn rename(mut call: Call) -> Result<Value, Error> {
    let name: String = call.params.required("new_name")?;
    call.alter("old_name", |volume| async move { volume.rename(&name).await }).await
}

async fn inflate(call: Call) -> Result<Value, Error> {
    call.alter("name", |volume| async move { volume.inflate().await }).await
}

async fn decouple(call: Call) -> Result<Value, Error> {
    call.alter("name", |volume| async move { volume.decouple().await }).await
}

async fn set_read_only(call: Call) -> Result<Value, Error> {
    call.alter("name", |volume| async move { volume.set_read_only().await }).await
}

/// Its namespace goes first: a kill in between must not leave hosts waiting for a deleted volume.
async fn delete(mut call: Call) -> Result<Value, Error> {
    let (name, all_offline): (String, _) =
        (call.params.required("name")?, call.params.flag("all_offline")?);
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    let failed = |error| Error::from(error).with_code(Kind::INTERNAL.0);
    let turn = call.turn().await?;
    let (store, volume) = call.volume(&name)?;
    check_writable(&store).map_err(failed)?;
    let mut doomed = vec![volume.uuid().to_string()];
    if all_offline {
        let offline = store.volume_infos().into_iter().filter(|info| info.offline.is_some());
        let offline = Vec::from_iter(offline.map(|info| info.uuid.to_string()));
        if !offline.contains(&doomed[0]) {
            return Err(call
                .params
                .invalid("all_offline", format!("volume {name:?} is not offline")));
        }
        doomed = offline;
    }
    let edits = {
        let state = call.control.state();
        Vec::from_iter(doomed.iter().flat_map(|disk| state.disk_deletion(disk)))
    };
    if !edits.is_empty() {
        call.save(edits).await?;
    }
    let (holds, removed) = {
        let mut state = call.control.state();
        // Otherwise they would be listed again while their store still has them.
        let holds = doomed.iter().map(|disk| state.layers.busy.hold(Subject::Disk(disk.clone())));
        (Vec::from_iter(holds), state.delete_disks(&doomed))
    };
    drop(turn);
    let deleted = call.carry_out(async move {
        let _holds = holds;
        removed.await;
        if all_offline { store.delete_offline_volumes().await } else { volume.delete().await }
    });
    deleted.await?.map(|()| true.into()).map_err(failed)
}
