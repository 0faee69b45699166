//! Taking a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use bdev_core::{Op, RateLimits};
use nvme_spec::NvmOpcode;
use nvme_spec::{Fabric, Portal};
use nvmf_target::internal::{self as target, InFlight, IncidentKind, QueueReport, Wait};

use super::{
    Command, Controller, Disk, Host, Latency, Limits, Missing, Namespace, Operation, Path, Pool,
    Reactor, RecentError, Registrant, Status, Subsystem, Traffic,
};
use crate::Control;

const OLDEST_COMMANDS: usize = 16;
/// A reactor that takes longer than this to answer is stalled.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Status {
    /// It waits for no disk and no other call, so it works when they are stuck.
    pub(crate) async fn gather(control: &Control) -> Self {
        let deadline = tokio::time::sleep(PATIENCE);
        let survey = target::survey(control.target(), OLDEST_COMMANDS, deadline).await;
        let report = target::report(control.target());
        let reactors = control.runtime().reactors().iter().zip(&report.reactors).enumerate();
        let reactors = reactors.map(|(index, (handle, own))| {
            let stats = handle.stats();
            Reactor {
                core: stats.core,
                thread_id: stats.thread_id,
                busy_ns: nanos(stats.busy),
                idle_ns: nanos(stats.idle),
                asleep_ns: nanos(stats.asleep),
                stalled: survey.stalled.contains(&index),
                admin_queues: own.admin_queues,
                io_queues: own.io_queues,
                commands: own.traffic.commands(),
                buffer_waits: own.traffic.buffer_waits.iter().sum(),
            }
        });
        let missing = control.missing().into_iter().map(|missing| Missing {
            kind: missing.kind.into(),
            name: missing.name,
            reason: missing.reason,
        });
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_ns: nanos(target::uptime(control.target())),
            reactors: reactors.collect(),
            pool: survey.pool.map(|usage| Pool {
                budget: usage.budget,
                mapped: usage.mapped,
                in_use: usage.in_use,
                waiters: usage.waiters,
            }),
            connections: control.target().connection_count(),
            disks: control.disks().iter().map(disk).collect(),
            arrays: super::layers::arrays(control),
            stores: super::layers::stores(control),
            subsystems: report.subsystems.iter().map(subsystem).collect(),
            missing: missing.collect(),
            disconnects: report
                .disconnects
                .iter()
                .map(|(why, n)| (why.label().into(), *n))
                .collect(),
            refusals: report.refusals.iter().map(|(why, n)| (why.label().into(), *n)).collect(),
            oldest_commands: survey.oldest.iter().map(command).collect(),
            recent_errors: report.recent_errors.into_iter().map(recent_error).collect(),
        }
    }
}

fn latency(
    count: u64,
    total: Duration,
    max: Duration,
    buckets: impl Iterator<Item = (Duration, u64)>,
) -> Latency {
    let buckets = buckets.filter(|_| count > 0).map(|(bound, count)| (nanos(bound), count));
    Latency { count, total_ns: nanos(total), max_ns: nanos(max), buckets: buckets.collect() }
}

fn disk(disk: &bdev_core::Disk) -> Disk {
    let (info, stats) = (disk.info(), disk.stats());
    let operation = |op| {
        let (counts, times) = (stats.of(op), stats.latency(op));
        Operation {
            count: counts.requests,
            bytes: counts.blocks.wrapping_mul(info.block_size.into()),
            errors: counts.errors,
            latency: latency(times.count(), times.total(), times.max(), times.buckets()),
        }
    };
    let RateLimits { ios, read_ios, write_ios, bytes, read_bytes, write_bytes, .. } =
        disk.rate_limits();
    Disk {
        name: disk.name().into(),
        uuid: disk.identity().uuid.to_string(),
        block_size: info.block_size,
        blocks: info.blocks,
        read_only: info.read_only,
        access: match disk.access() {
            bdev_core::Access::Optimized => None,
            bdev_core::Access::NonOptimized => Some("non_optimized".into()),
            _ => Some("inaccessible".into()),
        },
        claimed_by: disk.claimed_by(),
        limits: Limits { ios, read_ios, write_ios, bytes, read_bytes, write_bytes },
        read: operation(Op::Read),
        write: operation(Op::Write),
        flush: operation(Op::Flush),
        unmap: operation(Op::Unmap),
        write_zeroes: operation(Op::WriteZeroes),
        compare: operation(Op::Compare),
    }
}

fn traffic(traffic: &target::Traffic) -> Traffic {
    let operation = |target::Operation { count, bytes, errors, latency: times }: &_| Operation {
        count: *count,
        bytes: *bytes,
        errors: *errors,
        latency: latency(times.count(), times.total, times.max, times.buckets()),
    };
    Traffic {
        read: operation(&traffic.read),
        write: operation(&traffic.write),
        other: operation(&traffic.other),
        in_flight: traffic.in_flight,
        buffer_waits: traffic.buffer_waits.iter().sum(),
    }
}

fn names(names: &[impl ToString]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

fn subsystem(report: &target::SubsystemReport) -> Subsystem {
    let mut controllers = BTreeMap::<_, Vec<_>>::new();
    for queues in report.queues.chunk_by(|one, next| one.cntlid == next.cntlid) {
        let first = &queues[0];
        controllers.entry(&first.host).or_default().push(Controller {
            id: first.cntlid,
            peer: Some(first.peer),
            local: Some(first.local),
            io_queues: queues.iter().filter(|queue| queue.qid != 0).count(),
        });
    }
    let hosts = report.hosts.iter().map(|(nqn, own)| Host {
        nqn: nqn.to_string(),
        controllers: controllers.remove(nqn).unwrap_or_default(),
        traffic: traffic(own),
    });
    let namespaces = report.namespaces.iter().map(|namespace| Namespace {
        nsid: namespace.nsid,
        disk: namespace.disk.name().into(),
        uuid: namespace.uuid.to_string(),
        visible_to: namespace.visible_to.as_deref().map(names),
        ana_group: namespace.ana_group,
        reservation_type: namespace.reservations.kind,
        registrants: Vec::from_iter(
            namespace
                .reservations
                .registrants
                .iter()
                .map(|&(host, is_holder)| Registrant { host_id: host.to_string(), is_holder }),
        ),
        reservations_persist: namespace.reservations.persists,
    });
    let paths = report.paths.iter().map(|(listener, group, state)| Path {
        listener: listener.to_string(),
        ana_group: *group,
        ana_state: state.to_string(),
    });
    Subsystem {
        nqn: report.subsystem.nqn().into(),
        serial: report.subsystem.serial().into(),
        model: report.subsystem.model().into(),
        available: report.available,
        allow_any_host: report.any_host,
        allowed_hosts: names(&report.allowed_hosts),
        listeners: addresses(&report.listeners, Fabric::Tcp),
        rdma_listeners: addresses(&report.listeners, Fabric::Rdma),
        namespaces: namespaces.collect(),
        paths: paths.collect(),
        hosts: hosts.collect(),
        traffic: traffic(&report.traffic),
    }
}

fn command((queue, InFlight { command, age, waits_for }): &(QueueReport, InFlight)) -> Command {
    let (opcode, has_range) = match command.nvm_opcode() {
        NvmOpcode::READ => ("read", true),
        NvmOpcode::WRITE => ("write", true),
        NvmOpcode::COMPARE => ("compare", true),
        NvmOpcode::WRITE_ZEROES => ("write_zeroes", true),
        NvmOpcode::FLUSH => ("flush", false),
        NvmOpcode::DATASET_MANAGEMENT => ("dataset_management", false),
        NvmOpcode::RESERVATION_REGISTER => ("reservation_register", false),
        NvmOpcode::RESERVATION_ACQUIRE => ("reservation_acquire", false),
        NvmOpcode::RESERVATION_RELEASE => ("reservation_release", false),
        _ => ("unknown", false),
    };
    let (lba, blocks) = if has_range { (command.slba(), command.blocks()) } else { (0, 0) };
    let waits_for = match waits_for {
        Wait::Host => "host",
        Wait::Buffer => "buffer",
        Wait::Disk => "disk",
    };
    Command {
        age_ns: nanos(*age),
        subsystem: queue.subsystem.to_string(),
        host: queue.host.to_string(),
        controller: queue.cntlid,
        queue: queue.qid,
        reactor: queue.reactor,
        cid: command.cid.get(),
        opcode: opcode.into(),
        nsid: command.nsid().0,
        lba,
        blocks,
        waits_for: waits_for.into(),
    }
}

fn recent_error(target::RecentError { incident, age, count }: target::RecentError) -> RecentError {
    let kind = match incident.kind {
        IncidentKind::Command => "command",
        IncidentKind::Connect => "connect",
        IncidentKind::Connection => "connection",
    };
    RecentError {
        age_ns: nanos(age),
        count,
        kind: kind.into(),
        subsystem: incident.subsystem.as_ref().map(ToString::to_string),
        host: incident.host.as_ref().map(ToString::to_string),
        peer: Some(incident.peer),
        message: incident.message,
    }
}

fn addresses(portals: &[Portal], fabric: Fabric) -> Vec<std::net::SocketAddr> {
    portals.iter().filter(|own| own.fabric == fabric).map(|own| own.address).collect()
}
