//! Volume stores. Each describes itself on its disk, so all that is saved is that disk's mark.

use bdev_core::DiskError;
use millrace::lvol::{Error as StoreError, Store, StoreOptions};
use serde_json::{Value, json};
use uuid::Uuid;

use super::examine::not_from_a_file;
use super::{Call, Method, method};
use crate::error::{Error, Kind, nearest};
use crate::layers::{check_blank, mark};
use crate::params::Params;
use crate::state::State;

pub(super) const METHODS: &[Method] = &[
    method!("bdev_lvol_create_lvstore", Runtime, create),
    method!("bdev_lvol_delete_lvstore", Runtime, delete),
    method!("bdev_lvol_rename_lvstore", Runtime, rename),
    method!("bdev_lvol_grow_lvstore", Runtime, grow),
    method!("bdev_lvol_get_lvstores", Runtime, get),
];

/// How a call names a store.
pub(super) enum Choice {
    Name(String),
    Uuid(String),
}

impl Choice {
    pub(super) fn optional(params: &mut Params, uuid: &'static str) -> Result<Option<Self>, Error> {
        match (params.optional("lvs_name")?, params.optional(uuid)?) {
            (Some(_), Some(_)) => {
                Err(Kind::INVALID.because(format!("give \"lvs_name\" or \"{uuid}\", not both")))
            }
            (name, uuid) => Ok(name.map(Self::Name).or(uuid.map(Self::Uuid))),
        }
    }

    pub(super) fn required(params: &mut Params) -> Result<Self, Error> {
        let choice = Self::optional(params, "uuid")?;
        choice.ok_or_else(|| Kind::INVALID.because("give the store's \"lvs_name\" or \"uuid\""))
    }

    pub(super) fn find(&self, state: &State) -> Result<Store, Error> {
        let (Self::Name(text) | Self::Uuid(text), layers) = (self, &state.layers);
        let found = match self {
            Self::Name(name) => layers.store_named(name),
            Self::Uuid(uuid) => {
                layers.stores.values().find(|store| Uuid::try_parse(uuid) == Ok(store.info().uuid))
            }
        };
        found.cloned().ok_or_else(|| {
            let names = Vec::from_iter(layers.stores.values().map(|store| store.info().name));
            let hint = nearest(text, names.iter().map(String::as_str));
            let trouble = layers.troubles().next().filter(|_| hint.is_empty());
            let hint = trouble.map_or(hint, |(_, reason)| format!("; {reason}"));
            Kind::NO_DEVICE.because(format!("there is no store {text:?}{hint}"))
        })
    }
}

/// The store that `choice` names, or else all of them.
pub(super) fn chosen(state: &State, choice: Option<Choice>) -> Result<Vec<Store>, Error> {
    match choice {
        Some(choice) => Ok(vec![choice.find(state)?]),
        None => Ok(state.layers.stores.values().cloned().collect()),
    }
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        use StoreError as E;
        let kind = match &error {
            E::Exists { .. } | E::Occupied { .. } => Kind::EXISTS,
            E::NoSpace => Kind::NO_SPACE,
            E::ReadOnly(_) | E::Disk(DiskError::Claimed { .. }) => Kind::NOT_PERMITTED,
            E::Deleted { .. } | E::Offline { .. } | E::Closed | E::Disk(_) => Kind::NO_DEVICE,
            E::Io(_) => Kind::IO,
            _ => Kind::INVALID,
        };
        kind.because(error)
    }
}

/// SPDK gives one code for whatever fails once a change has begun, with the error number's phrase.
pub(super) fn midway(error: StoreError) -> Error {
    Error::from(error).with_code(Kind::PARAMETERS.0)
}

/// A new cluster is always zeroed or copied in full, so every method of clearing is met.
pub(super) fn accept_clear_method(params: &mut Params) -> Result<(), Error> {
    let Some(method) = params.optional::<String>("clear_method")? else { return Ok(()) };
    match ["none", "unmap", "write_zeroes"].iter().any(|own| own.eq_ignore_ascii_case(&method)) {
        true => Ok(()),
        false => Err(Kind(Kind::INVALID.0, "Invalid clear_method parameter")
            .because(format!("{method:?} is not none, unmap or write_zeroes"))),
    }
}

fn check_name_is_free(state: &State, name: &str) -> Result<(), Error> {
    match state.layers.store_named(name) {
        Some(_) => Err(Kind::EXISTS.because(format!("store {name:?} already exists"))),
        None => Ok(()),
    }
}

/// Refuses to begin a change of several steps that a read-only store would stop halfway.
pub(super) fn check_writable(store: &Store) -> Result<(), StoreError> {
    let info = store.info();
    let refusal = |why| StoreError::ReadOnly(format!("store {:?} is read-only: {why}", info.name));
    info.read_only.as_ref().map_or(Ok(()), |why| Err(refusal(why)))
}

async fn create(mut call: Call) -> Result<Value, Error> {
    let (base, name): (String, String) =
        (call.params.required("bdev_name")?, call.params.required("lvs_name")?);
    let cluster_size = call.params.nonzero("cluster_sz")?;
    let options = cluster_size.into_iter().fold(StoreOptions::new(), StoreOptions::cluster_size);
    let force = call.params.flag("force")?;
    accept_clear_method(&mut call.params)?;
    call.params.tuning(&["num_md_pages_per_cluster_ratio", "md_page_size"]);
    call.params.finish()?;
    if call.is_dry_run() {
        call.check_could_exist(&base)?;
        return call.save([mark(&base, true)]).await.map(|()| Value::Null);
    }

    let disk = call.control.disk(&base)?;
    let base = disk.name();
    call.control.state().check_may_hold_a_layer(&disk)?;
    if call.reopen(std::slice::from_ref(&disk)).await? {
        let state = call.control.state();
        let own = state.layers.stores.get(base).map(Store::info).filter(|info| info.name == name);
        let refusal = || not_from_a_file(&format!("a store {name:?} that can be opened"));
        return own.map(|info| json!(info.uuid)).ok_or_else(refusal);
    }
    let check = || {
        let state = call.control.state();
        state.check_unused(&disk).and_then(|()| check_name_is_free(&state, &name))
    };
    check()?;
    if !force {
        call.within("reading the disk", check_blank(&call.control, &disk)).await??;
    }

    let _turn = call.turn().await?;
    check()?;
    // The mark comes first, so that no kill leaves a store that a restart would not find.
    let was_marked = call.control.state().is_marked(base);
    call.save([mark(base, true)]).await?;
    let (own, own_name, options) = (disk.clone(), name.clone(), options.force(force));
    let make = move || async move { Store::create(&own, &own_name, &options).await };
    let made = call.control.on_reactor_near(disk.info().numa_node, make);
    let store = match call.lasting("making the store", made).await?? {
        Ok(store) => store,
        Err(error) => return call.save([mark(base, was_marked)]).await.and(Err(error.into())),
    };
    let (mut state, uuid) = (call.control.state(), store.info().uuid);
    state.layers.forget(base);
    state.layers.stores.insert(base.into(), store);
    Ok(json!(uuid))
}

/// As in SPDK, its volumes go with it.
async fn delete(mut call: Call) -> Result<Value, Error> {
    let choice = Choice::required(&mut call.params)?;
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    let turn = call.turn().await?;
    let (store, edits) = {
        let state = call.control.state();
        let store = choice.find(&state)?;
        check_writable(&store).map_err(midway)?;
        let volumes = state.volumes_on(store.disk().name());
        let edits = volumes.iter().flat_map(|volume| state.disk_deletion(volume));
        let edits = Vec::from_iter(edits.chain([mark(store.disk().name(), false)]));
        (store, edits)
    };
    call.save(edits).await?;
    let withdrawn = call.control.state().withdraw_store(store.disk().name());
    drop(turn);
    let destroyed = tokio::spawn(async move {
        withdrawn.await;
        store.destroy().await
    });
    call.joined("deleting the store", destroyed).await?.map(|()| true.into()).map_err(midway)
}

async fn rename(mut call: Call) -> Result<Value, Error> {
    let (old, new): (String, String) =
        (call.params.required("old_name")?, call.params.required("new_name")?);
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    let _turn = call.turn().await?;
    let store = {
        let state = call.control.state();
        let absent = |error: Error| {
            let phrase = format!("Lvol store {} not found", old.escape_debug());
            Error::new(Kind::NO_FILE.0, format!("{phrase}: {}", error.cause()))
        };
        let store = Choice::Name(old.clone()).find(&state).map_err(absent)?;
        if new != old {
            check_name_is_free(&state, &new)
                .map_err(|error| error.with_code(Kind::PARAMETERS.0))?;
        }
        store
    };
    call.lasting("renaming", store.rename(&new)).await?.map(|()| true.into()).map_err(midway)
}

async fn grow(mut call: Call) -> Result<Value, Error> {
    let choice = Choice::required(&mut call.params)?;
    call.params.finish()?;
    if call.is_dry_run() {
        return Ok(true.into());
    }
    let store = choice.find(&call.control.state())?;
    call.lasting("growing the store", store.grow()).await?.map(|()| true.into()).map_err(midway)
}

async fn get(mut call: Call) -> Result<Value, Error> {
    let choice = Choice::optional(&mut call.params, "uuid")?;
    call.params.finish()?;
    let describe = |store: &Store| {
        let info = store.info();
        let cluster_size = i64::from(info.cluster_size);
        json!({
            "uuid": info.uuid,
            "name": info.name,
            "base_bdev": store.disk().name(),
            "total_data_clusters": info.data_clusters,
            "free_clusters": info.free_clusters,
            "block_size": info.block_size,
            "cluster_size": cluster_size,
            // It can grow as far as any disk can.
            "max_growable_size": i64::MAX / cluster_size * cluster_size,
        })
    };
    Ok(chosen(&call.control.state(), choice)?.iter().map(describe).collect())
}
