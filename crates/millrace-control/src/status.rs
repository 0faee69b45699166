//! One snapshot of everything that an operator can see. `millrace_get_status` returns it, and the
//! metrics are made from it.
//!
//! Counters only grow, so two snapshots give rates. Times are in nanoseconds. Names and messages may
//! come from hosts, and so may hold control characters.

mod gather;
mod layers;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub(crate) use self::gather::nanos;

/// Declares structures whose fields are all public, and that tolerate another version's fields.
macro_rules! records {
    ($($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        #[allow(missing_docs, reason = "a field has a comment if its name does not say it")]
        pub struct $name { $($(#[$doc])* pub $field: $type,)* }
    )*};
}

records! {
    /// A target at one moment.
    Status {
        version: String,
        pid: u32,
        uptime_ns: u64,
        reactors: Vec<Reactor>,
        /// `None` if every reactor is stalled.
        pool: Option<Pool>,
        /// Including those that have not finished Connect.
        connections: usize,
        disks: Vec<Disk>,
        arrays: Vec<Array>,
        stores: Vec<Store>,
        subsystems: Vec<Subsystem>,
        missing: Vec<Missing>,
        /// Connections that have ended, by reason.
        disconnects: BTreeMap<String, u64>,
        /// Connects and connections that were refused, by cause.
        refusals: BTreeMap<String, u64>,
        /// The oldest first.
        oldest_commands: Vec<Command>,
        /// The latest first.
        recent_errors: Vec<RecentError>,
    }

    /// A thread that serves I/O. Others refer to it by its place in the list.
    Reactor {
        /// The core that it is pinned to.
        core: Option<usize>,
        thread_id: u32,
        busy_ns: u64,
        /// Polling without finding work.
        idle_ns: u64,
        asleep_ns: u64,
        /// It did not answer in time, so its commands are not among the oldest.
        stalled: bool,
        admin_queues: usize,
        io_queues: usize,
        /// I/O commands that it has answered.
        commands: u64,
        /// Commands that have had to wait for a buffer.
        buffer_waits: u64,
    }

    /// The memory for data, in bytes.
    Pool {
        budget: usize,
        mapped: usize,
        /// Held by buffers, or kept at hand by reactors.
        in_use: usize,
        /// How many requests wait for memory now.
        waiters: usize,
    }

    /// A disk, and what it has done for all its users.
    Disk {
        name: String,
        uuid: String,
        block_size: u32,
        blocks: u64,
        read_only: bool,
        /// For a disk that others serve too and hosts should not prefer, `non_optimized` or
        /// `inaccessible`.
        access: Option<String>,
        claimed_by: Option<String>,
        limits: Limits,
        read: Operation,
        write: Operation,
        flush: Operation,
        unmap: Operation,
        write_zeroes: Operation,
        compare: Operation,
    }

    /// The most that a disk may do in a second. Zero is no limit.
    Limits {
        ios: u64,
        read_ios: u64,
        write_ios: u64,
        bytes: u64,
        read_bytes: u64,
        write_bytes: u64,
    }

    /// The counters of one kind of request.
    Operation {
        /// Those that succeeded.
        count: u64,
        /// What those covered.
        bytes: u64,
        errors: u64,
        latency: Latency,
    }

    /// A histogram of how long requests took.
    Latency {
        /// With any that are beyond the last bucket.
        count: u64,
        total_ns: u64,
        max_ns: u64,
        /// Each bucket's upper bound, and how many fell in it alone. Empty while `count` is zero.
        buckets: Vec<(u64, u64)>,
    }

    /// An array, whether or not it is online.
    Array {
        name: String,
        /// As `bdev_raid_create` takes it.
        level: String,
        /// `optimal`, `degraded`, `configuring` or `offline`.
        state: String,
        /// Why it is configuring or offline.
        reason: Option<String>,
        /// How many more members it can lose.
        redundancy: usize,
        /// One for each slot.
        members: Vec<Member>,
        /// Copies or parity are being made to agree, after creation, growth or a crash.
        resync: Option<Progress>,
        /// The running scrub, or else the last since it came online.
        scrub: Option<Scrub>,
        /// Those that were rewritten because reading them failed.
        repaired_blocks: u64,
    }

    /// One slot of an array.
    Member {
        disk: Option<String>,
        /// `in_sync`, `rebuilding`, `failed` or `empty`; `waiting` while the array is not online.
        state: String,
        /// Why it has failed.
        reason: Option<String>,
        rebuild: Option<Progress>,
    }

    /// How far some work has come, in bytes of the array.
    Progress {
        done: u64,
        total: u64,
    }

    /// A comparison of an array's copies or parity with its data.
    Scrub {
        running: bool,
        /// It rewrites what does not match.
        repairs: bool,
        progress: Progress,
        mismatched_blocks: u64,
        /// Those that too few members gave.
        unchecked_blocks: u64,
        /// Those that were lost, and that it was told to give up.
        zeroed_blocks: u64,
    }

    /// A volume store. Sizes are in bytes.
    Store {
        name: String,
        uuid: String,
        disk: String,
        cluster_size: u32,
        size: u64,
        free: u64,
        /// Why it cannot be changed.
        read_only: Option<String>,
        volumes: Vec<Volume>,
    }

    /// A volume, snapshot or clone. Sizes are in bytes.
    Volume {
        name: String,
        /// It is also its disk's name.
        uuid: String,
        size: u64,
        /// The space that it has, and how much of that it does not share with its parent.
        mapped: u64,
        own: u64,
        thick: bool,
        snapshot: bool,
        read_only: bool,
        parent: Option<String>,
        /// Why it is offline. Then only its name and UUID mean anything.
        offline: Option<String>,
    }

    /// A subsystem, and what it has done for all hosts.
    Subsystem {
        nqn: String,
        serial: String,
        model: String,
        /// If not, hosts are told to try again later.
        available: bool,
        allow_any_host: bool,
        allowed_hosts: Vec<String>,
        /// On TCP.
        listeners: Vec<SocketAddr>,
        rdma_listeners: Vec<SocketAddr>,
        namespaces: Vec<Namespace>,
        /// By listener, and then by group.
        paths: Vec<Path>,
        /// Those that are connected, and those that left lately.
        hosts: Vec<Host>,
        traffic: Traffic,
    }

    /// A disk as hosts know it.
    Namespace {
        nsid: u32,
        disk: String,
        uuid: String,
        /// The hosts that see it, if it is hidden from others.
        visible_to: Option<Vec<String>>,
        ana_group: u32,
        /// From 1 to 6, if it is reserved.
        reservation_type: Option<u8>,
        registrants: Vec<Registrant>,
        /// Whether those two outlast the process.
        reservations_persist: bool,
    }

    /// A host that has registered for a namespace's reservations.
    Registrant {
        host_id: String,
        is_holder: bool,
    }

    /// What hosts are told of the way through one listener to one ANA group that has namespaces.
    Path {
        /// As a URL.
        listener: String,
        ana_group: u32,
        /// `optimized`, `non_optimized` or `inaccessible`.
        ana_state: String,
    }

    /// One host's dealings with one subsystem.
    Host {
        nqn: String,
        /// Empty if it has left.
        controllers: Vec<Controller>,
        traffic: Traffic,
    }

    /// One association of a host with a subsystem.
    Controller {
        id: u16,
        /// Where its first queue comes from, and where that arrives.
        peer: Option<SocketAddr>,
        local: Option<SocketAddr>,
        io_queues: usize,
    }

    /// I/O commands, timed from their arrival to their response.
    Traffic {
        read: Operation,
        write: Operation,
        /// Flush, Compare, Write Zeroes, Dataset Management and reservations.
        other: Operation,
        in_flight: u64,
        /// Commands that have had to wait for a buffer.
        buffer_waits: u64,
    }

    /// Something that is configured but could not be opened, and is being retried.
    Missing {
        /// `disk`, `controller`, `path`, `listener`, `array`, `key`, or `metadata` for a disk's store or
        /// superblock.
        kind: String,
        name: String,
        reason: String,
    }

    /// An I/O command that has not been answered.
    Command {
        age_ns: u64,
        subsystem: String,
        host: String,
        controller: u16,
        queue: u16,
        reactor: usize,
        cid: u16,
        opcode: String,
        nsid: u32,
        /// Zero, like `blocks`, for a command that has no range.
        lba: u64,
        blocks: u32,
        /// What it waits for: `buffer`, `host` or `disk`.
        waits_for: String,
    }

    /// Something that went wrong, once or several times.
    RecentError {
        /// Since it last happened.
        age_ns: u64,
        count: u64,
        /// `command`, `connect` or `connection`.
        kind: String,
        subsystem: Option<String>,
        host: Option<String>,
        peer: Option<SocketAddr>,
        message: String,
    }
}

impl Disk {
    /// Each kind of request, with its name.
    pub fn operations(&self) -> [(&'static str, &Operation); 6] {
        [
            ("read", &self.read),
            ("write", &self.write),
            ("flush", &self.flush),
            ("unmap", &self.unmap),
            ("write_zeroes", &self.write_zeroes),
            ("compare", &self.compare),
        ]
    }
}

impl Progress {
    /// From 0 to 1.
    pub fn ratio(&self) -> f64 {
        self.done as f64 / self.total.max(1) as f64
    }
}

impl Store {
    /// The sizes of its writable volumes together, which may be far more than it has.
    pub fn provisioned(&self) -> f64 {
        let writable = self.volumes.iter().filter(|own| !own.read_only && own.offline.is_none());
        writable.fold(0.0, |sum, volume| sum + volume.size as f64)
    }
}

impl Traffic {
    /// Each kind of command, with its name.
    pub fn operations(&self) -> [(&'static str, &Operation); 3] {
        [("read", &self.read), ("write", &self.write), ("other", &self.other)]
    }
}
