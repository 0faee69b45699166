//! A port of nvmet's: an address, and the subsystems that are reached through it.

use std::collections::{BTreeMap, HashSet};

use nvme_spec::Fabric;
use nvmf_target::AnaState;
use serde_json::{Value, json};

use super::namespace::DEFAULT_ANA_GROUP;
use super::{Entry, Node, unsupported};
use crate::Error;
use crate::methods::ana;

const KEYS: [&str; 6] = ["portid", "addr", "param", "subsystems", "ana_groups", "referrals"];
const ADDRESS: [&str; 6] = ["trtype", "adrfam", "traddr", "trsvcid", "treq", "tsas"];
const PARAMETERS: [&str; 4] = ["pi_enable", "inline_data_size", "max_queue_size", "mdts"];

/// With the values that nvmet fills in when it is left to choose.
const TUNING: [(&str, &[&str]); 3] = [
    ("inline_data_size", &["4096", "16384"]),
    ("max_queue_size", &["128", "1024"]),
    ("mdts", &["0"]),
];

pub(super) struct Port<'a> {
    node: Node<'a>,
    pub(super) fabric: Fabric,
    address: Value,
    pub(super) subsystems: HashSet<&'a str>,
    ana_states: BTreeMap<u32, AnaState>,
    pub(super) referrals: Vec<Entry>,
}

pub(super) fn read<'a>(
    root: &Node<'a>,
    nqns: &HashSet<&str>,
    notices: &mut Vec<String>,
) -> Result<Vec<Port<'a>>, Error> {
    let mut ports = Vec::new();
    for node in root.objects("ports", &KEYS)? {
        let id = node.number("portid")?.ok_or_else(|| node.missing("portid"))?;
        let node = node.named(root, format_args!("port {id}"));
        let subsystems = node.strings("subsystems")?;
        let (fabric, address) = match address(&node.group("addr", &ADDRESS)?) {
            // nvmet opens a port only for its first subsystem, so no host has seen this one.
            Err(cause) if subsystems.is_empty() => {
                notices.push(format!("{cause}. It has no subsystem, and is left out"));
                continue;
            }
            address => address?,
        };
        check_parameters(&node.group("param", &PARAMETERS)?, notices)?;
        let (ana_states, referrals) = (ana_states(&node, notices)?, referrals(&node, notices)?);
        if let Some(nqn) = subsystems.iter().find(|nqn| !nqns.contains(**nqn)) {
            let nearest = nqns.iter().min_by_key(|known| (distance(known, nqn), **known));
            let hint =
                nearest.map(|known| format!("; did you mean {known:?}?")).unwrap_or_default();
            return Err(node.error(format_args!("the file has no subsystem {nqn:?}{hint}")));
        }
        let subsystems = subsystems.into_iter().collect();
        ports.push(Port { node, fabric, address, subsystems, ana_states, referrals });
    }
    Ok(ports)
}

/// No NQN is longer than this looks at.
fn distance(a: &str, b: &str) -> usize {
    strsim::levenshtein(a.get(..256).unwrap_or(a), b.get(..256).unwrap_or(b))
}

fn address(addr: &Node<'_>) -> Result<(Fabric, Value), Error> {
    let required = |key| addr.text(key)?.ok_or_else(|| addr.missing(key));
    let transport = required("trtype")?;
    let Some(fabric) = Fabric::named(&transport) else {
        return Err(unsupported(addr, "trtype", &format!("the transport {transport:?}")));
    };
    // On RDMA, the subtype is the kind of queue pair.
    let subtypes: &[_] =
        if fabric == Fabric::Rdma { &["connected", "reserved"] } else { &["none"] };
    for (key, plain) in [("treq", &["not specified", "not required"][..]), ("tsas", subtypes)] {
        if let Some(text) = addr.text(key)?.filter(|text| !plain.contains(&text.as_str())) {
            return Err(unsupported(addr, key, &format!("TLS ({text:?})")));
        }
    }
    let family = match required("adrfam")?.to_ascii_lowercase().as_str() {
        "ipv4" => "IPv4",
        "ipv6" => "IPv6",
        other => return Err(addr.error(format_args!("\"adrfam\" is {other:?}, not ipv4 or ipv6"))),
    };
    let (host, port) = (required("traddr")?, required("trsvcid")?);
    Ok((
        fabric,
        json!({"trtype": fabric.scheme(), "adrfam": family, "traddr": host, "trsvcid": port}),
    ))
}

fn check_parameters(param: &Node<'_>, notices: &mut Vec<String>) -> Result<(), Error> {
    if param.flag("pi_enable")? {
        return Err(unsupported(param, "pi_enable", "protection information"));
    }
    for (key, defaults) in TUNING {
        if param.text(key)?.is_some_and(|text| text != "-1" && !defaults.contains(&text.as_str())) {
            notices.push(param.say(format_args!("{key:?} is not carried over")));
        }
    }
    Ok(())
}

/// One to a place that Millrace cannot describe is left out, since no data depends on it.
fn referrals(port: &Node<'_>, notices: &mut Vec<String>) -> Result<Vec<Entry>, Error> {
    let mut calls = Vec::new();
    for referral in port.objects("referrals", &["name", "addr", "enable"])? {
        if !referral.flag("enable")? {
            continue;
        }
        match address(&referral.group("addr", &[&ADDRESS[..], &["portid"]].concat())?) {
            Ok((_, address)) => calls
                .push(referral.call("nvmf_discovery_add_referral", json!({"address": address}))),
            Err(cause) => notices.push(format!("{cause}. The referral is left out")),
        }
    }
    Ok(calls)
}

/// Those of the groups that the port lists.
fn ana_states(
    port: &Node<'_>,
    notices: &mut Vec<String>,
) -> Result<BTreeMap<u32, AnaState>, Error> {
    let mut states = BTreeMap::from([(DEFAULT_ANA_GROUP, AnaState::Optimized)]);
    for group in port.objects("ana_groups", &["grpid", "ana"])? {
        let id = group.ana_group("grpid")?.ok_or_else(|| group.missing("grpid"))?;
        let group = group.named(port, format_args!("ANA group {id}"));
        let state = match group.group("ana", &["state"])?.text("state")?.as_deref() {
            None => continue,
            Some("optimized") => AnaState::Optimized,
            Some("non-optimized") => AnaState::NonOptimized,
            Some("inaccessible") => AnaState::Inaccessible,
            Some(other @ ("persistent-loss" | "change")) => {
                notices.push(group.say(format_args!("{other:?} becomes \"inaccessible\"")));
                AnaState::Inaccessible
            }
            Some(other) => return Err(group.error(format_args!("{other:?} is not an ANA state"))),
        };
        states.insert(id, state);
    }
    Ok(states)
}

impl Port<'_> {
    /// `groups` are those of the subsystem's namespaces. nvmet keeps hosts away from one that the
    /// port does not list.
    pub(super) fn listen(&self, nqn: &str, groups: impl Iterator<Item = u32>) -> Entry {
        let mut states = BTreeMap::from_iter(groups.map(|group| (group, AnaState::Inaccessible)));
        states.extend(&self.ana_states);
        states.retain(|_, state| *state != AnaState::Optimized);
        let mut params = json!({"nqn": nqn, "listen_address": self.address});
        if !states.is_empty() {
            params["ana_states"] = ana::describe(states);
        }
        self.node.call("nvmf_subsystem_add_listener", params)
    }
}
