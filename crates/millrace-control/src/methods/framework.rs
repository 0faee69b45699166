//! The methods about the process itself, and those with which clients save and load configurations.

mod defaults;

use serde_json::{Map, Value, json};

use super::{ALIASES, Call, Method, all, describe, method};
use crate::control::Stage;
use crate::error::{Error, Kind, nearest};
use crate::kind::is_added;
use crate::record::{Pin, Record};
use crate::state::{DiskEntry, Source, State};
use crate::store::Key;

pub(super) const METHODS: &[Method] = &[
    method!("spdk_get_version", Any, get_version),
    method!("rpc_get_methods", Any, get_methods),
    method!("spdk_kill_instance", Runtime, kill_instance),
    method!("framework_start_init", Startup, start_init),
    method!("framework_wait_init", Any, wait_init),
    method!("framework_get_subsystems", Runtime, get_sections),
    method!("framework_get_config", Runtime, get_config),
];

/// The sections of a configuration file, which SPDK calls subsystems, and what each depends on.
const SECTIONS: &[(&str, &[&str])] = &[
    ("scheduler", &[]),
    ("vmd", &[]),
    ("sock", &[]),
    ("iobuf", &[]),
    ("keyring", &[]),
    ("accel", &["iobuf"]),
    ("bdev", &["accel", "keyring", "vmd", "sock", "iobuf"]),
    ("nvmf", &["bdev", "keyring", "sock", "accel", "iobuf"]),
    ("nbd", &["bdev"]),
];

/// The release of SPDK whose methods these are. Clients choose their parameters by it.
async fn get_version(call: Call) -> Result<Value, Error> {
    if call.params.were_given() {
        return Err(Error::new(
            Kind::PARAMETERS.0,
            "spdk_get_version method requires no parameters",
        ));
    }
    Ok(json!({
        "version": concat!("SPDK v26.05 compatible (Millrace ", env!("CARGO_PKG_VERSION"), ")"),
        "fields": {"major": 26, "minor": 5, "patch": 0, "suffix": ""},
    }))
}

async fn get_methods(mut call: Call) -> Result<Value, Error> {
    let (current, with_aliases) =
        (call.params.flag("current")?, call.params.flag("include_aliases")?);
    call.params.finish()?;
    let listed = all(&call.control.0.options)
        .filter(|method| !current || method.check_stage(call.control.stage()).is_ok());
    let mut names = Vec::from_iter(listed.map(|method| method.name));
    let aliases = ALIASES.iter().filter(|(_, name)| with_aliases && names.contains(name));
    names.extend(Vec::from_iter(aliases.map(|(alias, _)| *alias)));
    Ok(names.into())
}

async fn kill_instance(mut call: Call) -> Result<Value, Error> {
    const SIGNALS: [&str; 8] = ["SIGINT", "SIGTERM", "SIGQUIT", "SIGHUP", "2", "15", "3", "1"];
    let signal: String = call.params.required("sig_name")?;
    call.params.finish()?;
    if !SIGNALS.contains(&signal.as_str()) && !matches!(signal.as_str(), "SIGKILL" | "9") {
        return Err(call.params.invalid(
            "sig_name",
            format!("{signal:?} is not a signal that stops the target; use SIGTERM"),
        ));
    }
    call.control.0.stop.send_replace(true);
    Ok(true.into())
}

async fn start_init(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    let started = call.control.initialize().await;
    // Half of a configuration is not to be served.
    if let Err(error) = &started
        && error.code() != -1
    {
        tracing::error!(%error, "the target cannot start");
        call.control.0.stop.send_replace(true);
    }
    started.map(|()| true.into())
}

async fn wait_init(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    let mut stage = call.control.0.stage.subscribe();
    let started = async { stage.wait_for(|&stage| stage != Stage::Starting).await.is_ok() };
    call.within("waiting for framework_start_init", started).await.map(Value::from)
}

async fn get_sections(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    Ok(SECTIONS
        .iter()
        .map(|(name, needs)| json!({"subsystem": name, "depends_on": needs}))
        .collect())
}

async fn get_config(mut call: Call) -> Result<Value, Error> {
    let section: String = call.params.required("name")?;
    call.params.flag("with_batches")?;
    call.params.finish()?;
    let names = SECTIONS.iter().map(|(name, _)| *name);
    if !names.clone().any(|name| name == section) {
        return Err(Kind::PARAMETERS
            .because(format!("Subsystem {section:?} not found{}", nearest(&section, names))));
    }
    let state = call.control.state();
    let mut records = state.records.in_order();
    records.retain(|(_, record)| section_of(&record.method) == Some(&section));
    records.retain(|(key, _)| !super::qos::is_orphan(&state, key));
    records.retain(|(key, record)| {
        record.method != "bdev_examine" || !state.is_examined_unasked(&key[1])
    });
    // A volume may be older than a member of the array beneath it, which has to come first.
    let rests_on_layers = |key: &Key| {
        let is_own = |disk: &DiskEntry| {
            !matches!(disk.source, Source::Array | Source::Volume { .. } | Source::Custom)
        };
        !state.disks.get(&key[1]).is_some_and(is_own)
    };
    // A custom disk comes after all that is beneath it, and before the arrays and stores on it.
    records.sort_by_cached_key(|(key, record)| match record.method.as_str() {
        method if is_added(method) => (1, 2 * state.custom_depth(&key[1])),
        "bdev_raid_create" | "bdev_examine" => (1, 2 * state.custom_depth(&key[1]) + 1),
        "bdev_set_qos_limit" if rests_on_layers(key) => (2, 0),
        "nvmf_subsystem_add_listener" => (2, 0),
        _ => (0, 0),
    });
    let entry = |(key, record): (&Key, &Record)| json!({"method": record.method, "params": exported(&state, key, record)});
    let mut calls = Vec::from_iter(records.into_iter().map(entry));
    if section == "bdev" {
        calls.push(json!({"method": "bdev_wait_for_examine"}));
    }
    Ok(calls.into())
}

/// `None` for the settings of sections that Millrace has no part of.
fn section_of(method: &str) -> Option<&'static str> {
    let prefix = match method.split('_').next()? {
        _ if is_added(method) => "bdev",
        "framework" => "scheduler",
        "millrace" => "bdev",
        prefix => prefix,
    };
    SECTIONS.iter().map(|(name, _)| *name).find(|&name| name == prefix)
}

/// A saved file names every identifier, as SPDK's does, so that hosts see the same when it is loaded.
fn exported(state: &State, key: &Key, record: &Record) -> Map<String, Value> {
    let mut params = record.params.clone();
    defaults::spell_out(state, &record.method, &mut params);
    match &key.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["disk", name] if record.method == "bdev_raid_create" => {
            let uuid = state.layers.arrays.get(*name).and_then(|entry| entry.uuid);
            params.extend(uuid.map(|uuid| ("uuid".into(), json!(uuid))));
        }
        ["disk", name] if is_added(&record.method) => {
            let live = state.open_disk(name).map(|disk| disk.identity().uuid);
            let uuid = live.or(record.pin.map(|pin| pin.uuid));
            params.extend(uuid.map(|uuid| ("uuid".into(), json!(uuid))));
        }
        ["disk", name] => {
            let Some(pin) = state.open_disk(name).map(Pin::of).or(record.pin) else {
                return params;
            };
            match params.get("disk").and_then(Value::as_str) {
                Some(spelling) => {
                    params["disk"] = millrace::internal::with_option(
                        spelling,
                        "uuid",
                        Some(&pin.uuid.to_string()),
                    )
                    .into()
                }
                None => params.extend([
                    ("uuid".into(), json!(pin.uuid)),
                    ("block_size".into(), json!(pin.block_size)),
                ]),
            }
        }
        ["subsystem", nqn] => {
            if let Some(subsystem) = state.subsystems.get(*nqn) {
                params.insert("serial_number".into(), subsystem.live.serial().into());
                params.insert("model_number".into(), subsystem.live.model().into());
            }
        }
        ["subsystem", nqn, "namespace", nsid] => {
            let entry = nsid
                .parse()
                .ok()
                .and_then(|nsid: u32| state.subsystems.get(*nqn)?.namespaces.get(&nsid));
            if let (Some(entry), Some(Value::Object(namespace))) =
                (entry, params.get_mut("namespace"))
            {
                namespace.extend(describe::identifiers(state, entry));
            }
        }
        _ => {}
    }
    params
}
