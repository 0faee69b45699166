//! What `tgt` prints once it listens: what it serves, and commands that reach it as pasted.

use std::env;
use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use millrace::internal::{Kind, kind};

use crate::plan::Plan;
use crate::server::Listening;

pub(crate) fn text(plan: &Plan, listening: &Listening) -> String {
    let urls: Vec<String> =
        listening.addresses.iter().map(|address| format!("tcp://{address}")).collect();
    let mut text = format!("Serving {} on {}\n", plan.nqn.escape_debug(), urls.join(" and "));
    for (nsid, disk) in &listening.namespaces {
        let (info, spec) = (disk.info(), plan.namespaces.iter().find(|(own, _)| own == nsid));
        let note = match spec.map(|(_, spec)| kind(spec)) {
            Some(Kind::Ram) => "; volatile: the data is lost when tgt stops",
            Some(Kind::Null) => "; writes are discarded",
            _ if info.read_only => "; read-only",
            _ => "",
        };
        let (name, blocks, size) = (disk.name().escape_debug(), info.blocks, info.block_size);
        let _ = writeln!(text, "  namespace {nsid}: {name}, {blocks} blocks of {size} bytes{note}");
    }

    let (mut address, nqn) = (listening.addresses[0], plan.nqn.as_str());
    address.set_ip(plan.advertised.unwrap_or(reachable(address)));
    let host = plan.hosts.first().map(|host| host.as_str());
    let (ip, port) = (address.ip().to_string(), address.port().to_string());
    let mut connect = vec!["nvme", "connect", "-t", "tcp", "-a", &ip, "-s", &port, "-n", nqn];
    connect.extend(host.into_iter().flat_map(|host| ["--hostnqn", host]));

    let disk = disk_spelling(address, nqn, host);
    // The first namespace is the one that bdevperf opens.
    let io_size = listening.namespaces[0].1.info().block_size.max(4096).to_string();
    let mut bdevperf = bdevperf_program();
    bdevperf.extend(
        ["--disk", &disk, "-q", "128", "-o", &io_size, "-w", "randread", "-t", "5"]
            .map(String::from),
    );

    let (connect, bdevperf) =
        (command_line(connect), command_line(bdevperf.iter().map(String::as_str)));
    text + &format!(
        "\nConnect from Linux, as root:\n  modprobe nvme-tcp\n  {connect}\n\nMeasure it:\n  {bdevperf}\n"
    )
}

/// A wildcard is at least reachable from this machine.
fn reachable(address: SocketAddr) -> IpAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    }
}

fn disk_spelling(address: SocketAddr, nqn: &str, host: Option<&str>) -> String {
    // A `?` would start the options. There is only one subsystem, which discovery finds.
    let path = if nqn.contains('?') { String::new() } else { format!("/{nqn}") };
    format!(
        "tcp://{address}{path}{}",
        host.map_or(String::new(), |host| format!("?hostnqn={host}"))
    )
}

/// In a checkout, `cargo run` has built only `tgt`.
fn bdevperf_program() -> Vec<String> {
    let beside = env::current_exe().map(|own| own.with_file_name("bdevperf")).unwrap_or_default();
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join("bdevperf") == beside);
    let in_checkout = beside.parent().is_some_and(|dir: &Path| dir.join(".fingerprint").is_dir());
    let words: &[&str] = match beside.to_str().filter(|_| beside.is_file()) {
        Some(path) if !on_path => &[path],
        None if in_checkout => &["cargo", "run", "--release", "--bin", "bdevperf", "--"],
        _ => &["bdevperf"],
    };
    words.iter().map(|&word| word.into()).collect()
}

fn command_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::try_join(words).expect("arguments and paths hold no NUL")
}
