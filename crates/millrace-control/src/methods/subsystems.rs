//! Making, listing and deleting subsystems.

use std::collections::BTreeMap;

use futures_lite::future::zip;
use nvme_spec::Nqn;
use nvme_spec::fabrics::CNTLID_MAX;
use nvmf_target::SubsystemOptions;
use serde_json::{Value, json};

use super::transport::Address;
use super::{Call, Method, describe, hosts, method};
use crate::error::{Error, Kind};
use crate::record::key;
use crate::state::{NamespaceEntry, State, SubsystemEntry};

pub(super) const METHODS: &[Method] = &[
    method!("nvmf_create_subsystem", Runtime, create),
    method!("nvmf_delete_subsystem", Runtime, delete),
    method!("nvmf_get_subsystems", Runtime, get),
];

pub(super) const DEFAULT_MAX_NSID: u32 = 1024;

async fn create(mut call: Call) -> Result<Value, Error> {
    let nqn = call.nqn()?;
    let params = &mut call.params;
    let (any_host, lenient) = (params.flag("allow_any_host")?, params.flag("lenient_nqn")?);
    let max_nsid = params.nonzero("max_namespaces")?.unwrap_or(DEFAULT_MAX_NSID);
    let cntlids = params.nonzero("min_cntlid")?.unwrap_or(1)
        ..=params.nonzero("max_cntlid")?.unwrap_or(CNTLID_MAX);
    let mut options = SubsystemOptions::new().max_nsid(max_nsid).cntlid_range(cntlids);
    options = params
        .optional::<String>("serial_number")?
        .into_iter()
        .fold(options, SubsystemOptions::serial);
    options = params
        .optional::<String>("model_number")?
        .into_iter()
        .fold(options, SubsystemOptions::model);
    options = params
        .optional::<String>("firmware_revision")?
        .into_iter()
        .fold(options, SubsystemOptions::firmware);
    let ana_reporting = params.flag("ana_reporting")?;
    params.refuse(&["passthrough"], "passing commands through to a drive")?;
    params.tuning(&[
        "enable_nssr",
        "dmrsl",
        "wzsl",
        "max_discard_size_kib",
        "max_write_zeroes_size_kib",
    ]);
    params.finish()?;

    let _turn = call.turn().await?;
    let unable = |cause: &dyn std::fmt::Display| {
        Error::new(
            Kind::INTERNAL.0,
            format!("Unable to create subsystem {}: {cause}", nqn.escape_debug()),
        )
    };
    let (count, limit) = {
        let state = call.control.state();
        (state.subsystems.len(), state.max_subsystems)
    };
    if let Some(limit) = limit.filter(|&limit| count >= limit && !call.is_restoring()) {
        return Err(unable(&format_args!("nvmf_set_max_subsystems allows only {limit}")));
    }
    let target = call.control.target();
    let made = if lenient {
        nvmf_target::internal::add_lenient_subsystem(target, &nqn, &options)
    } else {
        target.add_subsystem(&nqn, &options)
    };
    let live = made.map_err(|cause| unable(&cause))?;
    if let Err(error) = call.save([(key::subsystem(&nqn), Some(call.record()))]).await {
        // Nothing else can have removed it.
        let _ = target.remove_subsystem(&nqn).await;
        return Err(error);
    }
    live.allow_any_host(any_host);
    let mut state = call.control.state();
    let (serial, hosts, namespaces) = (state.next_serial(), BTreeMap::new(), BTreeMap::new());
    state.subsystems.insert(
        nqn,
        SubsystemEntry { serial, live, max_nsid, any_host, ana_reporting, hosts, namespaces },
    );
    Ok(true.into())
}

async fn delete(mut call: Call) -> Result<Value, Error> {
    let nqn = call.nqn()?;
    call.params.finish()?;
    let turn = call.turn().await?;
    call.control.state().subsystem(&nqn)?;
    let edits = call.control.state().records.deletion(&key::subsystem(&nqn));
    call.save(edits).await?;
    let sockets = {
        let mut state = call.control.state();
        for namespace in state
            .subsystems
            .remove(&nqn)
            .into_iter()
            .flat_map(|entry| entry.namespaces.into_values())
        {
            state.exports.remove(&namespace.disk);
        }
        let addresses = Vec::from_iter(state.addresses_of(&nqn));
        Vec::from_iter(addresses.into_iter().map(|address| state.stop_listening(&nqn, address)))
    };
    let target = call.control.target().clone();
    let closed = async {
        for socket in sockets {
            socket.await;
        }
    };
    call.drain(turn, async move { drop(zip(target.remove_subsystem(&nqn), closed).await) }).await
}

async fn get(mut call: Call) -> Result<Value, Error> {
    let only: Option<String> = call.params.optional("nqn")?;
    call.params.only("tgt_name", "nvmf_tgt")?;
    call.params.finish()?;
    let mut state = call.control.state();
    let discovery = Nqn::DISCOVERY;
    let common = |state: &State, nqn: &str, subtype: &str| {
        let addresses = Value::from_iter(
            state.addresses_of(nqn).map(|address| Address::from(address).describe()),
        );
        json!({"nqn": nqn, "subtype": subtype, "listen_addresses": addresses, "allow_any_host": true, "hosts": []})
    };
    let mut listed = Vec::new();
    match only.as_deref() {
        Some(nqn) if nqn != discovery.as_str() => {
            state.subsystem(nqn).map_err(|error| Kind::NO_DEVICE.because(error.cause()))?;
        }
        _ => listed.push(common(&state, discovery.as_str(), "Discovery")),
    }
    let mut entries = Vec::from_iter(
        state.subsystems.iter().filter(|(nqn, _)| only.as_ref().is_none_or(|only| only == *nqn)),
    );
    entries.sort_by_key(|(_, entry)| entry.serial);
    for (nqn, entry) in entries {
        let record = state.records.get(&key::subsystem(nqn));
        let given = |name, default: u16| {
            record
                .and_then(|record| record.params.get(name))
                .filter(|id| **id != 0)
                .cloned()
                .unwrap_or(default.into())
        };
        let mut subsystem = common(&state, nqn, "NVMe");
        for (name, value) in [
            ("allow_any_host", entry.any_host.into()),
            ("hosts", entry.hosts.keys().map(|host| hosts::describe(&state, nqn, host)).collect()),
            ("serial_number", entry.live.serial().into()),
            ("model_number", entry.live.model().into()),
            ("max_namespaces", entry.max_nsid.into()),
            ("passthrough", false.into()),
            ("min_cntlid", given("min_cntlid", 1)),
            ("max_cntlid", given("max_cntlid", CNTLID_MAX)),
            // Zero is no limit.
            ("dmrsl", 0.into()),
            ("wzsl", 0.into()),
            (
                "namespaces",
                entry
                    .namespaces
                    .iter()
                    .map(|(&nsid, own)| namespace(&state, entry, nsid, own))
                    .collect(),
            ),
        ] {
            subsystem[name] = value;
        }
        listed.push(subsystem);
    }
    Ok(listed.into())
}

fn namespace(
    state: &State,
    subsystem: &SubsystemEntry,
    nsid: u32,
    entry: &NamespaceEntry,
) -> Value {
    let mut fields = describe::identifiers(state, entry);
    fields.extend([
        ("nsid".into(), nsid.into()),
        ("bdev_name".into(), json!(entry.disk)),
        ("name".into(), json!(entry.disk)),
    ]);
    let has_group = subsystem.ana_reporting || entry.ana_group != nsid;
    fields.extend(has_group.then(|| ("anagrpid".into(), entry.ana_group.into())));
    fields.into()
}
