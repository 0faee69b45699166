//! `tgt status`.

pub(crate) mod layers;

use std::collections::HashMap;
use std::path::Path;

use anyhow::Context;
use millrace_cli::internal::Format;
use millrace_control::internal::logging::printable;
use millrace_control::internal::status::{
    Command, Limits, Missing, Namespace, RecentError, Subsystem,
};
use millrace_control::internal::{Client, Status};
use ratatui::text::Span;
use serde_json::Value;

use crate::output::{print, print_json};
use crate::words::{amount, bytes, count, nanos};

const METHOD: &str = "millrace_get_status";

pub(crate) async fn run(socket: Option<&Path>, format: Format) -> anyhow::Result<()> {
    let mut client = Client::connect(socket).await?;
    match format {
        Format::Text => print(&text(&fetch(&mut client).await?)),
        Format::Json => print_json(&client.call(METHOD, Value::Null).await?),
    }
}

pub(crate) async fn fetch(client: &mut Client) -> anyhow::Result<Status> {
    let status = serde_json::from_value(client.call(METHOD, Value::Null).await?);
    status.context("cannot read the target's status; use the tgt that is running there")
}

pub(crate) fn summary(status: &Status) -> String {
    let Status { version, pid, uptime_ns, connections, .. } = status;
    let (uptime, connections) = (nanos(*uptime_ns), count(*connections, "connection"));
    let buffers = status.pool.as_ref().map_or(String::new(), |pool| {
        format!(", buffers {} of {}", bytes(pool.in_use as f64), bytes(pool.budget as f64))
    });
    format!("tgt {}, pid {pid}, up {uptime}, {connections}{buffers}", printable(version))
}

pub(crate) fn missing(Missing { kind, name, reason }: &Missing) -> String {
    match kind.as_str() {
        // These reasons name their subject.
        "array" | "metadata" => reason.clone(),
        _ => format!("{kind} {name} is missing: {reason}"),
    }
}

pub(crate) fn error(error: &RecentError) -> String {
    let times = if error.count > 1 { format!(", {} times", error.count) } else { String::new() };
    format!("{} ago{times}: {}", nanos(error.age_ns), error.message)
}

fn text(status: &Status) -> String {
    let mut problems = Vec::from_iter(status.missing.iter().map(missing));
    problems.extend(layers::problems(status));
    for (index, _) in status.reactors.iter().enumerate().filter(|(_, reactor)| reactor.stalled) {
        problems.push(format!("reactor {index} does not answer"));
    }
    if let Some(pool) = status.pool.as_ref().filter(|pool| pool.waiters > 0) {
        problems.push(format!(
            "{} waiting for a buffer; raise --memory",
            count(pool.waiters, "request")
        ));
    }
    let sections = [
        ("Problems", problems),
        ("Reactors, since the start", reactors(status)),
        ("Disks", disks(status)),
        ("Arrays", status.arrays.iter().flat_map(layers::array).collect()),
        ("Volume stores", status.stores.iter().flat_map(layers::store).collect()),
        ("Subsystems", status.subsystems.iter().flat_map(subsystem).collect()),
        ("Oldest commands in flight", status.oldest_commands.iter().map(command).collect()),
        ("Recent errors", status.recent_errors.iter().flat_map(error_and_parties).collect()),
    ];
    let mut text = summary(status) + "\n";
    for (title, lines) in sections {
        text += &format!("\n{title}:{}\n", if lines.is_empty() { " none" } else { "" });
        text.extend(lines.iter().map(|line| format!("  {}\n", printable(line.trim_end()))));
    }
    text
}

/// Aligns columns under their headings: the first and the last to the left, the others to the right.
fn table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Vec<String> {
    let mut rows = Vec::from_iter(rows.map(|row| row.map(|cell| printable(&cell))));
    if !rows.is_empty() {
        rows.insert(0, head.map(String::from));
    }
    let width = |cell: &String| Span::raw(cell).width();
    let widest =
        |column| rows.iter().map(|row: &[String; N]| width(&row[column])).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(widest);
    let pad = |(column, cell): (usize, &String)| {
        let padding = " ".repeat(widths[column] - width(cell));
        if column == 0 || column == N - 1 { cell.clone() + &padding } else { padding + cell }
    };
    rows.iter().map(|row| Vec::from_iter(row.iter().enumerate().map(pad)).join("  ")).collect()
}

fn reactors(status: &Status) -> Vec<String> {
    let rows = status.reactors.iter().enumerate().map(|(index, reactor)| {
        let all = (reactor.busy_ns + reactor.idle_ns + reactor.asleep_ns).max(1);
        [
            index.to_string(),
            reactor.core.map_or("any".into(), |core| core.to_string()),
            format!("{:.1}%", 100.0 * reactor.busy_ns as f64 / all as f64),
            amount(reactor.commands as f64),
            amount(reactor.buffer_waits as f64),
            format!("{} admin, {} I/O", reactor.admin_queues, reactor.io_queues),
        ]
    });
    table(["REACTOR", "CORE", "BUSY", "COMMANDS", "BUFFER WAITS", "QUEUES"], rows)
}

/// By the names of their disks, what people call the volumes: `store/volume`.
pub(crate) fn aliases(status: &Status) -> HashMap<&String, String> {
    let all =
        status.stores.iter().flat_map(|store| store.volumes.iter().map(move |own| (store, own)));
    all.map(|(store, volume)| (&volume.uuid, format!("{}/{}", store.name, volume.name))).collect()
}

fn disks(status: &Status) -> Vec<String> {
    let aliases = aliases(status);
    let rows = status.disks.iter().map(|disk| {
        let errors: u64 = disk.operations().iter().map(|(_, operation)| operation.errors).sum();
        let access = disk.access.iter().map(|access| access.replace('_', "-"));
        let notes =
            access.chain(disk.read_only.then(|| "read-only".into())).chain(limits(&disk.limits));
        [
            aliases.get(&disk.name).unwrap_or(&disk.name).clone(),
            bytes(disk.blocks as f64 * f64::from(disk.block_size)),
            disk.block_size.to_string(),
            bytes(disk.read.bytes as f64),
            bytes(disk.write.bytes as f64),
            errors.to_string(),
            Vec::from_iter(notes).join(", "),
        ]
    });
    table(["NAME", "SIZE", "BLOCK", "READ", "WRITTEN", "ERRORS", "LIMITS"], rows)
}

fn limits(limits: &Limits) -> impl Iterator<Item = String> {
    let ios = [(limits.ios, ""), (limits.read_ios, "read "), (limits.write_ios, "write ")];
    let rates =
        [(limits.bytes, ""), (limits.read_bytes, " read"), (limits.write_bytes, " written")];
    let ios = ios.map(|(limit, what)| (limit, format!("{limit} {what}IOPS")));
    let rates = rates.map(|(limit, what)| (limit, format!("{}/s{what}", bytes(limit as f64))));
    ios.into_iter().chain(rates).filter(|(limit, _)| *limit > 0).map(|(_, text)| text)
}

fn subsystem(subsystem: &Subsystem) -> Vec<String> {
    let list = |items: &[String], nobody: &str| match items {
        [] => nobody.into(),
        items => items.join(", "),
    };
    let mut lines = vec![subsystem.nqn.clone()];
    if !subsystem.available {
        lines.push("  tells its hosts to retry, until its missing disks are back".into());
    }
    let tcp = subsystem.listeners.iter().map(|address| format!("tcp://{address}"));
    let rdma = subsystem.rdma_listeners.iter().map(|address| format!("rdma://{address}"));
    let urls = Vec::from_iter(tcp.chain(rdma));
    let admitted = match subsystem.allow_any_host {
        true => "any host".into(),
        false => list(&subsystem.allowed_hosts, "no host"),
    };
    lines.push(format!("  listens on {}, and admits {admitted}", list(&urls, "no address")));
    for namespace in &subsystem.namespaces {
        let shown = |hosts: &Vec<String>| format!(", shown to {}", list(hosts, "no host"));
        let shown = namespace.visible_to.as_ref().map(shown).unwrap_or_default();
        let (nsid, disk, uuid) = (namespace.nsid, &namespace.disk, &namespace.uuid);
        lines.push(format!("  namespace {nsid}: {disk}, {uuid}{shown}"));
        lines.extend(reservations(namespace));
        let group = namespace.ana_group;
        let paths = Vec::from_iter(subsystem.paths.iter().filter(|path| path.ana_group == group));
        if paths.iter().any(|path| path.ana_state != "optimized") {
            let states = paths.iter().map(|path| {
                format!("{} through {}", path.ana_state.replace('_', "-"), path.listener)
            });
            lines.push(format!("    ANA group {group}: {}", Vec::from_iter(states).join(", ")));
        }
    }
    for host in subsystem.hosts.iter().filter(|host| !host.controllers.is_empty()) {
        lines.push(format!("  host {}", host.nqn));
        lines.extend(host.controllers.iter().map(|controller| {
            let peer = controller.peer.map_or(String::new(), |peer| format!(" from {peer}"));
            format!(
                "    controller {}{peer}, {}",
                controller.id,
                count(controller.io_queues, "I/O queue")
            )
        }));
    }
    lines
}

fn reservations(namespace: &Namespace) -> Option<String> {
    let hosts = namespace.registrants.iter().map(|registrant| {
        format!("{}{}", registrant.host_id, if registrant.is_holder { " (holder)" } else { "" })
    });
    let hosts = hosts.reduce(|all, next| format!("{all}, {next}"))?;
    let reserved = match namespace.reservation_type {
        Some(kind) => format!("reserved with type {kind}"),
        None => "not reserved".into(),
    };
    let life = if namespace.reservations_persist { "persistently" } else { "until a restart" };
    Some(format!("    {reserved}; registered {life}: {hosts}"))
}

fn command(command: &Command) -> String {
    let Command { opcode, nsid, lba, blocks, waits_for, host, subsystem, .. } = command;
    let range = match *blocks {
        0 => String::new(),
        blocks => format!(" of {} at {lba}", count(blocks as usize, "block")),
    };
    format!(
        "{:>6}  {opcode}{range} waits for its {waits_for}: {subsystem} namespace {nsid}, from {host}",
        nanos(command.age_ns)
    )
}

fn error_and_parties(recent: &RecentError) -> Vec<String> {
    let parties = [
        recent.host.as_ref().map(|host| format!(" host {host}")),
        recent.peer.map(|peer| format!(" from {peer}")),
        recent.subsystem.as_ref().map(|subsystem| format!(" to {subsystem}")),
    ];
    let parties = parties.into_iter().flatten().reduce(|all, next| all + &next);
    [error(recent)].into_iter().chain(parties.map(|parties| format!(" {parties}"))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stuck_commands_errors_and_limits_are_spelled_out() {
        let status = json!({
            "reactors": [{"stalled": true}],
            "disks": [{"name": "Aio0", "limits": {"write_ios": 500, "bytes": 1 << 20}}],
            "oldest_commands": [{
                "age_ns": 12_000_000_000_u64, "opcode": "write", "blocks": 8, "lba": 64, "nsid": 2,
                "waits_for": "disk", "subsystem": "S", "host": "H\x1b",
            }],
            "recent_errors": [{"age_ns": 2_000_000_000, "count": 3, "message": "no\nspace", "host": "H"}],
        });
        let text = text(&serde_json::from_value(status).unwrap());
        for expected in [
            "Problems:\n  reactor 0 does not answer\n",
            "500 write IOPS, 1.00MiB/s\n",
            "Subsystems: none\n",
            r"12.0s  write of 8 blocks at 64 waits for its disk: S namespace 2, from H\u{1b}",
            "2.00s ago, 3 times: no\\nspace\n    host H\n",
        ] {
            assert!(text.contains(expected), "no {expected:?} in {text}");
        }
    }

    #[test]
    fn a_namespace_lists_its_paths_unless_all_are_optimized() {
        let path = |listener, group, state| json!({"listener": listener, "ana_group": group, "ana_state": state});
        let status = json!({"subsystems": [{
            "namespaces": [{"nsid": 1, "ana_group": 1}, {"nsid": 2, "ana_group": 7}],
            "paths": [path("A", 1, "optimized"), path("A", 7, "optimized"), path("B", 7, "non_optimized")],
        }]});
        let text = text(&serde_json::from_value(status).unwrap());
        assert!(
            text.contains(" ANA group 7: optimized through A, non-optimized through B\n"),
            "{text}"
        );
        assert!(!text.contains("ANA group 1"), "{text}");
    }

    #[test]
    fn a_degraded_array_a_filling_store_and_an_offline_volume_are_problems() {
        let status = json!({
            "disks": [{"name": "U1"}],
            "arrays": [{"name": "Pool", "level": "parity", "state": "degraded", "redundancy": 1, "members": [
                {"disk": "D0", "state": "failed", "reason": "it broke"},
                {"disk": "D1", "state": "rebuilding", "rebuild": {"done": 999, "total": 1000}},
            ]}],
            "stores": [{"name": "s", "disk": "Pool", "size": 1000, "free": 200, "volumes": [
                {"name": "a\n", "uuid": "U1", "size": 4096, "parent": "b"},
                {"name": "b", "uuid": "U2", "size": 4096, "offline": "it is torn"},
            ]}],
        });
        let text = text(&serde_json::from_value(status).unwrap());
        for expected in [
            "Problems:\n  array Pool is degraded, and can lose 1 member\n",
            "  store s is 80% full, with 200B left\n  volume s/b is offline: it is torn\n",
            "slot 0: D0, failed: it broke\n    slot 1: D1, rebuilding, 99%\n",
            "s on Pool: 0.98KiB, 80% used, 4.00KiB promised",
            "U1  thin, from b\n",
            "\n  s/a\\n ",
        ] {
            assert!(text.contains(expected), "no {expected:?} in {text}");
        }
    }
}
