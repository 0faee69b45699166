//! What `tgt` prints once it has started: what it serves, and commands that reach it as pasted.

use std::env;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use millrace::internal::escape;
use millrace_control::Control;
use millrace_control::internal::Status;
use millrace_control::internal::logging::printable;
use nvme_spec::{Fabric, Nqn, Portal};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::plan::Plan;
use crate::status;
use crate::words::count;

/// The most subsystems that are listed, and the most namespaces of each.
const LISTED: usize = 16;

#[derive(Deserialize)]
struct Subsystem {
    nqn: String,
    subtype: String,
    listen_addresses: Vec<Listener>,
    allow_any_host: bool,
    hosts: Vec<Host>,
    #[serde(default)]
    namespaces: Vec<Namespace>,
}

#[derive(Deserialize)]
struct Listener {
    trtype: String,
    traddr: String,
    trsvcid: String,
}

#[derive(Deserialize)]
struct Host {
    nqn: String,
    dhchap_key: Option<String>,
    dhchap_ctrlr_key: Option<String>,
}

#[derive(Deserialize)]
struct Key {
    name: String,
    path: String,
}

/// One of a host's keys: the option of `nvme connect` for it, that of a disk, and its file.
type KeyFile = (&'static str, &'static str, String);

#[derive(Deserialize)]
struct Namespace {
    nsid: u32,
    bdev_name: String,
}

#[derive(Deserialize)]
struct Bdev {
    product_name: String,
    block_size: u32,
    num_blocks: u64,
    supported_io_types: IoTypes,
}

#[derive(Deserialize)]
struct IoTypes {
    write: bool,
}

/// It all comes from the target, since saved state may have won over the flags.
pub(crate) async fn text(
    control: &Control,
    plan: &Plan,
    metrics: Option<SocketAddr>,
    socket: &Path,
) -> String {
    let mut text = match ask(control, "nvmf_get_subsystems", Value::Null).await {
        Ok(subsystems) => served(control, subsystems, plan.advertised).await,
        Err(_) if plan.wait_for_rpc => "Waiting for framework_start_init\n".into(),
        Err(error) => format!("Cannot list what is served: {error}\n"),
    };
    if plan.state_dir.is_some()
        && let Ok(Status { missing, .. }) = ask(control, "millrace_get_status", Value::Null).await
        && !missing.is_empty()
    {
        text += "\nBeing retried:\n";
        let lines = missing.iter().take(LISTED).map(status::missing);
        text.extend(lines.map(|line| format!("  {}\n", printable(&line))));
    }
    text.push('\n');
    if let Some(address) = metrics {
        let _ = writeln!(text, "Metrics: http://{address}/metrics");
    }
    text + &format!("RPC socket: {}\n", printable(&socket.to_string_lossy()))
}

async fn ask<T: DeserializeOwned>(
    control: &Control,
    method: &str,
    params: Value,
) -> anyhow::Result<T> {
    Ok(serde_json::from_value(control.call(method, params).await?)?)
}

async fn bdev(control: &Control, namespace: &Namespace) -> Option<Bdev> {
    let found = ask(control, "bdev_get_bdevs", json!({"name": namespace.bdev_name})).await;
    found.ok().map(|[bdev]: [Bdev; 1]| bdev)
}

async fn served(control: &Control, mut all: Vec<Subsystem>, advertised: Option<IpAddr>) -> String {
    all.retain(|subsystem| subsystem.subtype != "Discovery");
    if all.is_empty() {
        return "Serving nothing yet; configure it with tgt rpc or SPDK's client\n".into();
    }
    let mut text = String::new();
    for subsystem in all.iter().take(LISTED) {
        let urls = Vec::from_iter(subsystem.addresses().map(|portal| portal.to_string()));
        let urls = if urls.is_empty() { "no listener yet".into() } else { urls.join(" and ") };
        let _ = writeln!(text, "Serving {} on {urls}", printable(&subsystem.nqn));
        for namespace in subsystem.namespaces.iter().take(LISTED) {
            let disk = bdev(control, namespace).await;
            let disk = disk.map_or("missing; its hosts wait for it".into(), |disk| disk.describe());
            let name = printable(&namespace.bdev_name);
            let _ = writeln!(text, "  namespace {}: {name}, {disk}", namespace.nsid);
        }
        if let rest @ 1.. = subsystem.namespaces.len().saturating_sub(LISTED) {
            let _ = writeln!(text, "  and {}", count(rest, "more namespace"));
        }
    }
    if let rest @ 1.. = all.len().saturating_sub(LISTED) {
        let _ = writeln!(text, "and {}, which tgt status lists", count(rest, "more subsystem"));
    }

    let mut open = all.iter().filter(|each| each.allow_any_host || !each.hosts.is_empty());
    if let Some((subsystem, mut portal)) =
        open.find_map(|subsystem| Some((subsystem, subsystem.addresses().next()?)))
    {
        portal.address.set_ip(advertised.unwrap_or(reachable(portal)));
        // The first namespace is the one that bdevperf opens.
        let first = match subsystem.namespaces.iter().min_by_key(|namespace| namespace.nsid) {
            Some(namespace) => bdev(control, namespace).await,
            None => None,
        };
        let keys = key_files(control, subsystem.hosts.first()).await;
        text += &commands(subsystem, portal, first, &keys);
    }
    text
}

async fn key_files(control: &Control, host: Option<&Host>) -> Vec<KeyFile> {
    let Some(host) = host else { return Vec::new() };
    let listed = control.call("keyring_get_keys", Value::Null).await.unwrap_or_default();
    let keyring: Vec<Key> = serde_json::from_value(listed).unwrap_or_default();
    let file = |flag, option, name: &Option<String>| {
        let key = keyring.iter().find(|key| Some(&key.name) == name.as_ref())?;
        Some((flag, option, key.path.clone()))
    };
    let own = file("--dhchap-secret", "key_file", &host.dhchap_key);
    let other = file("--dhchap-ctrl-secret", "ctrlr_key_file", &host.dhchap_ctrlr_key);
    own.into_iter().chain(other).collect()
}

impl Subsystem {
    fn addresses(&self) -> impl Iterator<Item = Portal> {
        self.listen_addresses.iter().filter_map(|Listener { trtype, traddr, trsvcid }| {
            let text = match traddr.contains(':') {
                true => format!("[{traddr}]:{trsvcid}"),
                false => format!("{traddr}:{trsvcid}"),
            };
            Some(Portal { fabric: Fabric::named(trtype)?, address: text.parse().ok()? })
        })
    }
}

impl Bdev {
    fn describe(&self) -> String {
        let note = match self.product_name.as_str() {
            "Malloc disk" => "; volatile: the data is lost when tgt stops",
            "Null disk" => "; writes are discarded",
            _ if !self.supported_io_types.write => "; read-only",
            _ => "",
        };
        format!("{} blocks of {} bytes{note}", self.num_blocks, self.block_size)
    }
}

fn commands(
    subsystem: &Subsystem,
    portal: Portal,
    first: Option<Bdev>,
    keys: &[KeyFile],
) -> String {
    let nqn = subsystem.nqn.as_str();
    let host = subsystem.hosts.first().map(|host| host.nqn.as_str());
    let Portal { fabric, address } = portal;
    let (ip, port) = (address.ip().to_string(), address.port().to_string());
    let mut connect =
        vec!["nvme", "connect", "-t", fabric.scheme(), "-a", &ip, "-s", &port, "-n", nqn];
    connect.extend(host.into_iter().flat_map(|host| ["--hostnqn", host]));
    let secrets = keys
        .iter()
        .map(|(flag, _, path)| format!(" {flag} \"$({})\"", command_line(["cat", path.as_str()])));
    let connect = command_line(connect) + &String::from_iter(secrets);
    let text = format!("\nConnect from Linux, as root:\n  modprobe nvme-{fabric}\n  {connect}\n");
    if address.ip().is_unspecified() {
        return text + &format!("with an RDMA device's address in place of {ip}\n");
    }
    // A host name from nvmet may be one that Millrace's own host does not take.
    let can_be_spelled = |host: &str| host.parse::<Nqn>().is_ok() && !host.contains(['?', '&']);
    let Some(first) = first.filter(|_| host.is_none_or(can_be_spelled)) else { return text };

    let (mut disk, io_size) = (disk_spelling(portal, nqn, host), first.block_size.max(4096));
    disk.extend(keys.iter().map(|(_, option, path)| format!("&{option}={}", escape(path))));
    let mut bdevperf = bdevperf_program();
    bdevperf.extend(
        ["--disk", &disk, "-q", "128", "-o", &io_size.to_string(), "-w", "randread", "-t", "5"]
            .map(String::from),
    );
    text + &format!("\nMeasure it:\n  {}\n", command_line(bdevperf.iter().map(String::as_str)))
}

/// On TCP, a wildcard is at least reachable from this machine.
fn reachable(Portal { fabric, address }: Portal) -> IpAddr {
    match address.ip() {
        ip if fabric == Fabric::Rdma => ip,
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

fn disk_spelling(portal: Portal, nqn: &str, host: Option<&str>) -> String {
    // A `?` would start the options. Discovery finds the subsystem, if it is the only one.
    let path = if nqn.contains('?') { String::new() } else { format!("/{nqn}") };
    format!("{portal}{path}{}", host.map_or(String::new(), |host| format!("?hostnqn={host}")))
}

/// In a checkout, `cargo run` has built only `tgt`.
fn bdevperf_program() -> Vec<String> {
    let beside = env::current_exe().map(|own| own.with_file_name("bdevperf")).unwrap_or_default();
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join("bdevperf") == beside);
    let in_checkout = beside.parent().is_some_and(|dir: &Path| dir.join(".fingerprint").is_dir());
    let words: &[&str] = match beside.to_str().filter(|_| beside.is_file()) {
        Some(path) if !on_path => &[path],
        None if in_checkout && cfg!(feature = "rdma") => {
            &["cargo", "run", "--release", "--features", "rdma", "--bin", "bdevperf", "--"]
        }
        None if in_checkout => &["cargo", "run", "--release", "--bin", "bdevperf", "--"],
        _ => &["bdevperf"],
    };
    words.iter().map(|&word| word.into()).collect()
}

fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    printable(&shlex::try_join(words).expect("NQNs and paths hold no NUL"))
}
