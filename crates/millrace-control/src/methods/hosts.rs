//! Who may connect to a subsystem, with which keys, and who sees its hidden namespaces.

use std::collections::BTreeMap;
use std::time::Duration;

use nvme_auth::Keys;
use nvme_spec::Nqn;
use nvmf_target::internal::{Guard, allow_guarded_host, host_drained};
use serde_json::{Map, Value};
use tokio::sync::MutexGuard;
use tokio::time::Instant;

use super::keyring::KeyNames;
use super::{Call, Method, drains_by, method};
use crate::control::Control;
use crate::error::{Error, Kind, nearest};
use crate::mend::note;
use crate::record::key;
use crate::state::{Live, Presence, State};

pub(super) const METHODS: &[Method] = &[
    method!("nvmf_subsystem_add_host", Runtime, add),
    method!("nvmf_subsystem_remove_host", Runtime, remove),
    method!("nvmf_subsystem_set_keys", Runtime, set_keys),
    method!("nvmf_subsystem_allow_any_host", Runtime, allow_any),
    method!("nvmf_ns_add_host", Runtime, |call| set_visible(call, true)),
    method!("nvmf_ns_remove_host", Runtime, |call| set_visible(call, false)),
];

/// The `host` of a call that grants something, checked before anything is saved.
fn new_host(call: &mut Call, lenient: bool) -> Result<String, Error> {
    let host: String = call.params.required("host")?;
    let checked = if lenient { Nqn::lenient(&host) } else { host.parse() };
    checked
        .map(|_| host.clone())
        .map_err(|cause| call.params.invalid("host", format!("{host:?} is not an NQN: {cause}")))
}

async fn add(mut call: Call) -> Result<Value, Error> {
    let lenient = call.params.flag("lenient_nqn")?;
    let (nqn, host) = (call.nqn()?, new_host(&mut call, lenient)?);
    let names = KeyNames::read(&mut call.params)?;
    call.params.refuse(&["psk"], "TLS")?;
    call.params.finish()?;
    let (keys, _turn) = keys_and_turn(&call, &names).await?;
    if call.control.state().subsystem(&nqn)?.hosts.contains_key(&host) {
        return Err(Kind::INTERNAL.because(format!("host {host:?} already exists in {nqn:?}")));
    }
    call.save([(key::host(&nqn, &host), Some(call.record()))]).await?;
    apply(&mut call.control.state(), &nqn, &host, keys).map(|()| true.into())
}

/// A key that is left out is cleared, as in SPDK.
async fn set_keys(mut call: Call) -> Result<Value, Error> {
    let (nqn, host): (_, String) = (call.nqn()?, call.params.required("host")?);
    let names = KeyNames::read(&mut call.params)?;
    call.params.finish()?;
    let (keys, _turn) = keys_and_turn(&call, &names).await?;
    let mut record = {
        let mut state = call.control.state();
        let record = state.records.get(&key::host(&nqn, &host)).cloned();
        let hosts = &state.subsystem(&nqn)?.hosts;
        record.ok_or_else(|| no_host(Kind::INVALID, &nqn, &host, hosts))?
    };
    names.write(&mut record.params);
    call.save([(key::host(&nqn, &host), Some(record))]).await?;
    apply(&mut call.control.state(), &nqn, &host, keys).map(|()| true.into())
}

/// Reads the files, and then takes the turn. Saved state does without those that cannot be read.
async fn keys_and_turn<'a>(
    call: &'a Call,
    names: &KeyNames,
) -> Result<(Live<Option<Keys>>, MutexGuard<'a, ()>), Error> {
    let locate = || names.locate(&call.control.state().records, Kind::PARAMETERS);
    let files = locate();
    let keys = match &files {
        Ok(_) if call.is_dry_run() => Ok(None),
        Ok(files) => call.within("reading the key files", files.read()).await.flatten(),
        Err(error) => Err(error.clone()),
    };
    let keys = match keys {
        Err(error) if call.is_restoring() => Err(error.cause().into()),
        keys => Ok(keys?),
    };
    let turn = call.turn().await?;
    if locate() != files {
        return Err(Kind::BUSY.because("the keyring has just changed; try again"));
    }
    Ok((keys, turn))
}

/// Allows `host`, with `keys`. While they are missing it is kept out, even if any host is allowed.
pub(super) fn apply(
    state: &mut State,
    nqn: &str,
    host: &str,
    keys: Live<Option<Keys>>,
) -> Result<(), Error> {
    let subsystem = state.subsystem(nqn)?;
    let guard = keys.clone().map_or(Some(Guard::Missing), |keys| keys.map(Guard::Keys));
    allow_guarded_host(&subsystem.live, host, guard).map_err(|own| Kind::INTERNAL.because(own))?;
    let live = subsystem.hosts.entry(host.into()).or_insert(Ok(()));
    if live.is_err() || keys.is_err() {
        note("key", &whose(nqn, host), live, keys.map(drop));
    }
    Ok(())
}

/// What missing keys are called.
pub(crate) fn whose(nqn: &str, host: &str) -> String {
    format!("{host} in {nqn}")
}

fn key_names(state: &State, nqn: &str, host: &str) -> KeyNames {
    state.records.get(&key::host(nqn, host)).map(KeyNames::of).unwrap_or_default()
}

/// Each subsystem and host that has the key `name`.
pub(super) fn users_of(state: &State, name: &str) -> Vec<(String, String)> {
    let all = state.hosts().map(|(nqn, host, _)| (nqn, host));
    let users = all.filter(|(nqn, host)| key_names(state, nqn, host).iter().any(|own| own == name));
    users.map(|(nqn, host)| (nqn.clone(), host.clone())).collect()
}

/// Reads a host's keys again, if they are missing.
pub(crate) async fn retry(control: &Control, nqn: &str, host: &str) {
    let wanted = |state: &State| {
        state.subsystems.get(nqn)?.hosts.get(host)?.as_ref().err()?;
        Some(key_names(state, nqn, host).locate(&state.records, Kind::PARAMETERS))
    };
    let Some(files) = wanted(&control.state()) else { return };
    let keys = match &files {
        Ok(files) => files.read().await,
        Err(error) => Err(error.clone()),
    };
    let _changing = control.0.changing.lock().await;
    let mut state = control.state();
    if wanted(&state) == Some(files) {
        // The subsystem is there, and has taken this name before.
        let _ = apply(&mut state, nqn, host, keys.map_err(|error| error.cause().into()));
    }
}

/// A host as `nvmf_get_subsystems` lists it.
pub(super) fn describe(state: &State, nqn: &str, host: &str) -> Value {
    let mut fields = Map::from_iter([("nqn".into(), host.into())]);
    key_names(state, nqn, host).write(&mut fields);
    fields.into()
}

fn no_host(kind: Kind, nqn: &str, host: &str, hosts: &BTreeMap<String, Live<()>>) -> Error {
    let hint = nearest(host, hosts.keys().map(String::as_str));
    kind.because(format!("{nqn:?} has no host {host:?}{hint}"))
}

async fn remove(mut call: Call) -> Result<Value, Error> {
    let (nqn, host): (_, String) = (call.nqn()?, call.params.required("host")?);
    let patience =
        call.params.nonzero::<u32>("timeout_ms")?.map(|ms| Duration::from_millis(ms.into()));
    call.params.finish()?;
    let turn = call.turn().await?;
    {
        let mut state = call.control.state();
        let hosts = &state.subsystem(&nqn)?.hosts;
        if !hosts.contains_key(&host) {
            return Err(no_host(Kind::INTERNAL, &nqn, &host, hosts));
        }
    }
    call.save([(key::host(&nqn, &host), None)]).await?;
    let live = {
        let mut state = call.control.state();
        let subsystem = state.subsystem(&nqn)?;
        subsystem.hosts.remove(&host);
        subsystem.live.clone()
    };
    live.disallow_host(&host).map_err(|cause| Kind::INTERNAL.because(cause))?;
    // Whoever fences a host this way counts on its writes having ended by the reply.
    let deadline =
        patience.map_or(call.deadline, |patience| call.deadline.min(Instant::now() + patience));
    match drains_by(deadline, turn, async move { host_drained(&live, &host).await }).await {
        true => Ok(true.into()),
        false => {
            Err(Kind::TIMED_OUT
                .because("the host is removed, but a disk has yet to finish its I/O"))
        }
    }
}

async fn allow_any(mut call: Call) -> Result<Value, Error> {
    let (nqn, allow): (_, bool) = (call.nqn()?, call.params.required("allow_any_host")?);
    call.params.finish()?;
    // Discovery admits any host already.
    if allow && nqn == Nqn::DISCOVERY.as_str() {
        return Ok(true.into());
    }
    let _turn = call.turn().await?;
    call.control.state().subsystem(&nqn)?;
    let mut record = call.control.state().records.get(&key::subsystem(&nqn)).cloned();
    if let Some(record) = &mut record {
        record.params.insert("allow_any_host".into(), allow.into());
    }
    call.save([(key::subsystem(&nqn), record)]).await?;
    let mut state = call.control.state();
    let subsystem = state.subsystem(&nqn)?;
    subsystem.any_host = allow;
    subsystem.live.allow_any_host(allow);
    Ok(true.into())
}

async fn set_visible(mut call: Call, visible: bool) -> Result<Value, Error> {
    let (nqn, nsid): (_, u32) = (call.nqn()?, call.params.required("nsid")?);
    let host = if visible { new_host(&mut call, false)? } else { call.params.required("host")? };
    call.params.finish()?;
    let _turn = call.turn().await?;
    let sees_it = {
        let mut state = call.control.state();
        let entry = state.subsystem(&nqn)?.namespace(nsid)?;
        let open_to_all = || {
            Kind::PARAMETERS
                .because(format!("every host sees namespace {nsid}; add it with no_auto_visible"))
        };
        entry.viewers.as_ref().ok_or_else(open_to_all)?.contains(&host)
    };
    if sees_it == visible {
        return Ok(true.into());
    }
    call.save([(key::viewer(&nqn, nsid, &host), visible.then(|| call.record()))]).await?;
    let mut state = call.control.state();
    let subsystem = state.subsystem(&nqn)?;
    let (live, entry) = (subsystem.live.clone(), subsystem.namespace(nsid)?);
    if entry.presence == Presence::Served {
        // If its disk has just been lost, the list below is applied when that returns.
        let _ = if visible {
            live.show_namespace(nsid, &host)
        } else {
            live.hide_namespace(nsid, &host)
        };
    }
    let viewers = entry.viewers.get_or_insert_default();
    match visible {
        true => viewers.insert(host),
        false => viewers.remove(&host),
    };
    Ok(true.into())
}
