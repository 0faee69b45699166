//! A snapshot as metrics. Their names and labels are listed in docs/monitoring.md.

mod layers;

use std::collections::{BTreeMap, BTreeSet};

use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use crate::status::{Disk, Latency, Operation, Reactor, Status, Subsystem, Traffic};

type Labels<'a> = &'a [(&'static str, &'a str)];

pub(super) fn encode(status: &Status) -> prometheus::Result<String> {
    TextEncoder::new().encode_to_string(&of(status))
}

pub(crate) fn of(status: &Status) -> Vec<MetricFamily> {
    let mut families = Families::default();
    families.target(status);
    for (index, reactor) in status.reactors.iter().enumerate() {
        families.reactor(&index.to_string(), reactor);
    }
    status.disks.iter().for_each(|disk| families.disk(disk));
    status.arrays.iter().for_each(|array| families.array(array));
    status.stores.iter().for_each(|store| families.store(store));
    status.subsystems.iter().for_each(|subsystem| families.subsystem(subsystem));
    families.0.into_values().collect()
}

fn seconds(nanos: u64) -> f64 {
    nanos as f64 / 1e9
}

/// By name, without the common prefix.
#[derive(Default)]
struct Families(BTreeMap<String, MetricFamily>);

impl Families {
    fn target(&mut self, status: &Status) {
        self.gauge(
            "build_info",
            "The version that is running.",
            &[("version", &status.version)],
            1.0,
        );
        self.gauge("uptime_seconds", "The target's age.", &[], seconds(status.uptime_ns));
        self.gauge("connections", "Connections from hosts.", &[], status.connections as f64);
        for (reason, &count) in &status.disconnects {
            let help = "Connections that have ended.";
            self.counter("disconnects_total", help, &[("reason", reason)], count as f64);
        }
        for (reason, &count) in &status.refusals {
            let help = "Attempts to connect that were refused.";
            self.counter("refusals_total", help, &[("reason", reason)], count as f64);
        }
        let oldest = status.oldest_commands.first().map_or(0, |command| command.age_ns);
        let help = "The age of the oldest I/O command in flight.";
        self.gauge("oldest_command_age_seconds", help, &[], seconds(oldest));

        let kinds = ["disk", "controller", "path", "listener", "array", "metadata", "key"];
        let mut missing = BTreeMap::from(kinds.map(|kind| (kind, 0)));
        // Two subsystems may miss one listener, and a series may not be repeated.
        let objects = status.missing.iter().map(|own| (own.kind.as_str(), own.name.as_str()));
        for (kind, name) in BTreeSet::from_iter(objects) {
            *missing.entry(kind).or_default() += 1;
            let help = "An object that is configured but could not be opened.";
            self.gauge("missing_info", help, &[("kind", kind), ("name", name)], 1.0);
        }
        for (kind, count) in missing {
            let help = "Objects that are configured but could not be opened.";
            self.gauge("missing_objects", help, &[("kind", kind)], count.into());
        }

        let Some(pool) = &status.pool else { return };
        for (name, help, value) in [
            ("pool_budget_bytes", "The most memory that data may take.", pool.budget),
            ("pool_mapped_bytes", "The memory that the pool has mapped.", pool.mapped),
            ("pool_used_bytes", "The memory in buffers and in reactors' caches.", pool.in_use),
            ("pool_waiters", "Requests that wait for the pool.", pool.waiters),
        ] {
            self.gauge(name, help, &[], value as f64);
        }
    }

    fn reactor(&mut self, index: &str, reactor: &Reactor) {
        let own = ("reactor", index);
        for (state, nanos) in
            [("busy", reactor.busy_ns), ("idle", reactor.idle_ns), ("asleep", reactor.asleep_ns)]
        {
            let help = "Time spent working, polling in vain, and asleep.";
            self.counter("reactor_seconds_total", help, &[own, ("state", state)], seconds(nanos));
        }
        for (kind, count) in [("admin", reactor.admin_queues), ("io", reactor.io_queues)] {
            self.gauge("reactor_queues", "Connected queues.", &[own, ("kind", kind)], count as f64);
        }
        let help = "Whether it failed to answer within a second.";
        self.gauge("reactor_stalled", help, &[own], reactor.stalled.into());
        let help = "I/O commands that were answered.";
        self.counter("reactor_commands_total", help, &[own], reactor.commands as f64);
        let help = "Commands that had to wait for a buffer.";
        self.counter("reactor_buffer_waits_total", help, &[own], reactor.buffer_waits as f64);
    }

    fn disk(&mut self, disk: &Disk) {
        let own = ("disk", disk.name.as_str());
        let size = disk.blocks as f64 * f64::from(disk.block_size);
        self.gauge("disk_size_bytes", "The disk's size.", &[own], size);
        self.operations("disk", "requests", &[own], &disk.operations());
        let limits = &disk.limits;
        for (op, requests, bytes) in [
            ("all", limits.ios, limits.bytes),
            ("read", limits.read_ios, limits.read_bytes),
            ("write", limits.write_ios, limits.write_bytes),
        ] {
            for (unit, limit) in [("requests", requests), ("bytes", bytes)] {
                if limit > 0 {
                    let name = format!("disk_limit_{unit}_per_second");
                    self.gauge(&name, "The disk's rate limit.", &[own, ("op", op)], limit as f64);
                }
            }
        }
    }

    fn subsystem(&mut self, subsystem: &Subsystem) {
        let own = ("subsystem", subsystem.nqn.as_str());
        let help = "Whether hosts may connect now.";
        self.gauge("subsystem_available", help, &[own], subsystem.available.into());
        for namespace in &subsystem.namespaces {
            let labels = [own, ("nsid", &namespace.nsid.to_string()), ("disk", &namespace.disk)];
            self.gauge("namespace_info", "Which disk a namespace serves.", &labels, 1.0);
        }
        for path in &subsystem.paths {
            let group = path.ana_group.to_string();
            let labels =
                [own, ("listener", &path.listener), ("group", &group), ("state", &path.ana_state)];
            self.gauge("path_info", "The ANA state of a group through a listener.", &labels, 1.0);
        }
        let controllers = subsystem.hosts.iter().map(|host| host.controllers.len()).sum();
        self.traffic("subsystem", &[own], &subsystem.traffic, controllers);
        for host in &subsystem.hosts {
            self.traffic(
                "host",
                &[own, ("host", &host.nqn)],
                &host.traffic,
                host.controllers.len(),
            );
        }
    }

    fn traffic(&mut self, of: &str, labels: Labels<'_>, traffic: &Traffic, controllers: usize) {
        self.operations(of, "commands", labels, &traffic.operations());
        let help = "Controllers that hosts have now.";
        self.gauge(&format!("{of}_controllers"), help, labels, controllers as f64);
        let help = "I/O commands that have not been answered.";
        self.gauge(&format!("{of}_commands_in_flight"), help, labels, traffic.in_flight as f64);
        let help = "Commands that had to wait for a buffer.";
        self.counter(
            &format!("{of}_buffer_waits_total"),
            help,
            labels,
            traffic.buffer_waits as f64,
        );
    }

    fn operations(&mut self, of: &str, noun: &str, labels: Labels<'_>, all: &[(&str, &Operation)]) {
        for (op, operation) in all {
            let labels = &[labels, &[("op", op)]].concat();
            for (name, help, value) in [
                (noun, "How many succeeded.", operation.count),
                ("bytes", "The bytes of those that succeeded.", operation.bytes),
                ("errors", "How many failed.", operation.errors),
            ] {
                self.counter(&format!("{of}_{name}_total"), help, labels, value as f64);
            }
            // A histogram is 29 series, and most kinds of request are never made of most disks.
            if operation.latency.count > 0 {
                self.histogram(&format!("{of}_latency_seconds"), labels, &operation.latency);
            }
        }
    }

    fn gauge(&mut self, name: &str, help: &str, labels: Labels<'_>, value: f64) {
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE, labels).set_gauge(gauge);
    }

    fn counter(&mut self, name: &str, help: &str, labels: Labels<'_>, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER, labels).set_counter(counter);
    }

    fn histogram(&mut self, name: &str, labels: Labels<'_>, latency: &Latency) {
        let buckets = latency.buckets.iter().scan(0, |so_far, &(bound, count)| {
            *so_far += count;
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(seconds(bound));
            bucket.set_cumulative_count(*so_far);
            Some(bucket)
        });
        let mut histogram = Histogram::default();
        histogram.set_bucket(buckets.collect());
        histogram.set_sample_count(latency.count);
        histogram.set_sample_sum(seconds(latency.total_ns));
        let help = "The time from arrival to completion.";
        self.add(name, help, MetricType::HISTOGRAM, labels).set_histogram(histogram);
    }

    /// A new series, which has yet to be given its value.
    fn add(&mut self, name: &str, help: &str, kind: MetricType, labels: Labels<'_>) -> &mut Metric {
        let family = self.0.entry(name.into()).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("millrace_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        let labels = labels.iter().map(|&(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(value.into());
            label
        });
        family.mut_metric().push_mut(Metric::from_label(labels.collect()))
    }
}
