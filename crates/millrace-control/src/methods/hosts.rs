//! Who may connect to a subsystem, and who sees its hidden namespaces.

use std::time::Duration;

use nvme_spec::Nqn;
use nvmf_target::internal::{allow_lenient_host, host_drained};
use serde_json::Value;
use tokio::time::Instant;

use super::{Call, Method, drains_by, method};
use crate::error::{Error, Kind, nearest};
use crate::record::key;
use crate::state::Presence;

pub(super) const METHODS: &[Method] = &[
    method!("nvmf_subsystem_add_host", Runtime, add),
    method!("nvmf_subsystem_remove_host", Runtime, remove),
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
    call.params.refuse(&["psk"], "TLS")?;
    call.params.refuse(&["dhchap_key", "dhchap_ctrlr_key"], "authentication")?;
    call.params.finish()?;
    let _turn = call.turn().await?;
    if call.control.state().subsystem(&nqn)?.hosts.contains(&host) {
        return Err(Kind::INTERNAL.because(format!("host {host:?} already exists in {nqn:?}")));
    }
    call.save([(key::host(&nqn, &host), Some(call.record()))]).await?;
    let mut state = call.control.state();
    let subsystem = state.subsystem(&nqn)?;
    allow_lenient_host(&subsystem.live, &host).map_err(|cause| Kind::INTERNAL.because(cause))?;
    subsystem.hosts.insert(host);
    Ok(true.into())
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
        if !hosts.contains(&host) {
            let hint = nearest(&host, hosts.iter().map(String::as_str));
            return Err(Kind::INTERNAL.because(format!("{nqn:?} has no host {host:?}{hint}")));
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
    record
        .iter_mut()
        .for_each(|record| drop(record.params.insert("allow_any_host".into(), allow.into())));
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
