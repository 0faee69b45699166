//! What nvmetcli saves of the kernel's target, as the calls that show hosts the same thing.
//!
//! nvmetcli copies configfs: the file `attr_serial` becomes `"attr": {"serial": ...}`. A key that
//! is not known here is refused, since a later kernel's may guard data.

mod backing;
mod namespace;
mod port;

use std::collections::{BTreeSet, HashMap, HashSet};

use nvme_spec::Nqn;
use serde_json::json;

use self::backing::Backings;
use super::Entry;
use super::node::Node;
use crate::Error;

/// The number of namespaces that nvmet reports.
const MAX_NAMESPACES: u32 = 1024;

const SUBSYSTEM: [&str; 5] = ["nqn", "attr", "allowed_hosts", "namespaces", "passthru"];
const ATTRIBUTES: [&str; 12] = [
    "allow_any_host",
    "serial",
    "model",
    "firmware",
    "cntlid_min",
    "cntlid_max",
    "pi_enable",
    "version",
    "qid_max",
    "ieee_oui",
    "vendor_id",
    "subsys_vendor_id",
];

#[derive(Debug, Default)]
pub(super) struct Import {
    pub(super) calls: Vec<Entry>,
    /// What was left out.
    pub(super) notices: Vec<String>,
}

pub(super) fn import(root: &Node<'_>) -> Result<Import, Error> {
    let root = root.clone().only(&["hosts", "ports", "subsystems", "discovery"])?;
    let mut import = Import::default();
    for host in root.objects("hosts", &["nqn", "dhchap"])? {
        let nqn = host.string("nqn")?;
        check_host(&host.named(&root, format_args!("host {nqn:?}")))?;
    }
    if let Some(nqn) = root.group("discovery", &["nqn"])?.text("nqn")?
        && nqn != Nqn::DISCOVERY.as_str()
    {
        let notice = format!("discovery answers as {}, and not as {nqn:?}", Nqn::DISCOVERY);
        import.notices.push(root.say(notice));
    }

    let mut nqns = HashSet::new();
    let mut subsystems = Vec::new();
    for subsystem in root.objects("subsystems", &SUBSYSTEM)? {
        let nqn = subsystem.string("nqn")?;
        let subsystem = subsystem.named(&root, format_args!("subsystem {nqn:?}"));
        if !nqns.insert(nqn) {
            return Err(subsystem.error("it is given twice; keep one"));
        }
        let namespaces = namespace::enabled(&subsystem, &mut import.notices)?;
        subsystems.push((nqn, subsystem, namespaces));
    }
    let all = || subsystems.iter().flat_map(|(_, _, namespaces)| namespaces);
    let backings = Backings::new(all().map(|namespace| namespace.path.as_str()));

    let ports = port::read(&root, &nqns, &mut import.notices)?;
    for fabric in BTreeSet::from_iter(ports.iter().map(|port| port.fabric)) {
        import.calls.push(root.call("nvmf_create_transport", json!({"trtype": fabric.scheme()})));
    }
    let mut ports_of = HashMap::<_, Vec<_>>::new();
    for port in &ports {
        port.subsystems.iter().for_each(|&nqn| ports_of.entry(nqn).or_default().push(port));
    }
    for (nqn, subsystem, namespaces) in &subsystems {
        let highest = namespaces.iter().map(|namespace| namespace.nsid);
        create_subsystem(nqn, subsystem, highest.fold(MAX_NAMESPACES, u32::max), &mut import)?;
        for namespace in namespaces {
            namespace.add(nqn, &backings, &mut import)?;
        }
        let groups = BTreeSet::from_iter(namespaces.iter().map(|namespace| namespace.ana_group));
        let serving = ports_of.remove(nqn).into_iter().flatten();
        import.calls.extend(serving.map(|port| port.listen(nqn, groups.iter().copied())));
    }
    import.calls.extend(ports.into_iter().flat_map(|port| port.referrals));
    Ok(import)
}

fn check_host(host: &Node<'_>) -> Result<(), Error> {
    let dhchap = host.group("dhchap", &["key", "ctrl_key", "hash", "dhgroup"])?;
    for key in ["key", "ctrl_key"] {
        if dhchap.text(key)?.is_some() {
            return Err(dhchap.error(format_args!(
                "{key:?} asks for DH-CHAP with a key in this file, and Millrace takes keys \
                 only from key files; docs/security.md shows how to move it"
            )));
        }
    }
    Ok(())
}

fn create_subsystem(
    nqn: &str,
    subsystem: &Node<'_>,
    max_nsid: u32,
    import: &mut Import,
) -> Result<(), Error> {
    let known = ["enable", "device", "clear_ids", "admin_timeout", "io_timeout"];
    for passthru in subsystem.objects("passthru", &known)? {
        if passthru.flag("enable")? {
            return Err(unsupported(&passthru, "enable", "passthrough"));
        }
    }
    let attr = subsystem.group("attr", &ATTRIBUTES)?;
    if attr.flag("pi_enable")? {
        return Err(unsupported(&attr, "pi_enable", "protection information"));
    }
    let defaults = [("ieee_oui", 0), ("vendor_id", 0), ("subsys_vendor_id", 0), ("qid_max", 128)];
    for (key, default) in defaults {
        if attr.number(key)?.is_some_and(|value| value != default) {
            import.notices.push(attr.say(format_args!("{key:?} is not carried over")));
        }
    }

    let (any_host, hosts) = (attr.flag("allow_any_host")?, subsystem.strings("allowed_hosts")?);
    if any_host && !hosts.is_empty() {
        // nvmetcli keeps the list and skips the flag. Keeping both would let every host in.
        return Err(subsystem.error("it has both allow_any_host and allowed_hosts; keep one"));
    }
    let mut params = json!({
        "nqn": nqn,
        "lenient_nqn": true,
        "allow_any_host": any_host,
        "ana_reporting": true,
        "model_number": "Linux",
        "max_namespaces": max_nsid,
    });
    for (from, to) in
        [("serial", "serial_number"), ("model", "model_number"), ("firmware", "firmware_revision")]
    {
        if let Some(text) = attr.text(from)? {
            params[to] = text.into();
        }
    }
    for (from, to) in [("cntlid_min", "min_cntlid"), ("cntlid_max", "max_cntlid")] {
        if let Some(number) = attr.number(from)? {
            params[to] = number.into();
        }
    }
    import.calls.push(subsystem.call("nvmf_create_subsystem", params));
    for host in hosts {
        let params = json!({"nqn": nqn, "host": host, "lenient_nqn": true});
        import.calls.push(subsystem.call("nvmf_subsystem_add_host", params));
    }
    Ok(())
}

fn unsupported(node: &Node<'_>, key: &str, feature: &str) -> Error {
    node.error(format_args!(
        "{key:?} asks for {feature}, which Millrace does not have; stay with nvmet, or take it \
         out of the file if the hosts can do without"
    ))
}
