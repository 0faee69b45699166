//! What a queue tells operators: its counts, its commands in flight, and its troubles.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nvme_spec::{NvmOpcode, Status};
use reactor_runtime::internal::Clock;

use super::Queue;
use super::requests::Request;
use crate::connection::Admission;
use crate::controller::Membership;
use crate::observe::{
    CloseReason, Counters, Enrolment, InFlight, Incident, IncidentKind, Kind, Wait,
};
use crate::signal::Inquiry;

/// Logs an event with the fields that say whose queue it concerns.
macro_rules! log {
    ($level:ident, $connection:expr, $member:expr, $($rest:tt)*) => {{
        let member: Option<&$crate::controller::Membership> = $member;
        tracing::$level!(
            host = member.map(|member| member.controller.host.as_str()),
            subsystem = member.map(|member| member.subsystem.nqn()),
            controller = member.map(|member| member.controller.id),
            queue = member.map(|member| member.qid).filter(|&qid| qid != 0),
            peer = %$connection.peer,
            $($rest)*
        )
    }};
}
pub(super) use log;

/// Nanoseconds since a meter was made. Unlike instants, these are cheap to subtract.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Moment(u64);

impl Moment {
    #[inline]
    fn nanos_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Commands of one kind that arrived together and have ended alike, one after another. They have one
/// latency, and so reach the counters as one.
struct Run {
    opcode: NvmOpcode,
    succeeded: bool,
    arrived: Moment,
    commands: u64,
    bytes: u64,
}

impl Run {
    fn new(opcode: NvmOpcode, succeeded: bool, arrived: Moment) -> Self {
        Self { opcode, succeeded, arrived, commands: 0, bytes: 0 }
    }
}

pub(super) struct Meter {
    pub(super) counters: Arc<Counters>,
    clock: Clock,
    made: Instant,
    /// Every command is timed, but those that arrive or are answered together share one reading.
    reading: Option<Moment>,
    run: Run,
    enrolment: Option<Enrolment>,
}

impl Meter {
    pub(super) fn new() -> Self {
        let (counters, clock) = (Arc::default(), Clock::current());
        let run = Run::new(NvmOpcode::READ, true, Moment::default());
        Self { counters, made: clock.read(), clock, reading: None, run, enrolment: None }
    }

    pub(super) fn enrol(&mut self, connection: &Admission, member: &Membership) {
        self.enrolment = Some(Enrolment::new(connection, member, self.counters.clone()));
    }

    #[inline]
    pub(super) fn now(&mut self) -> Moment {
        self.reading.unwrap_or_else(|| *self.reading.insert(self.read()))
    }

    #[cold]
    #[inline(never)]
    fn read(&self) -> Moment {
        Moment(self.clock.read().saturating_duration_since(self.made).as_nanos() as u64)
    }

    /// Brings the counters up to date, and has the next command read the clock afresh.
    #[inline]
    pub(super) fn end_batch(&mut self) {
        self.end_run();
        self.reading = None;
    }

    #[inline(always)]
    pub(super) fn count(&mut self, request: &Request, status: Status) {
        let (opcode, succeeded) = (request.command.nvm_opcode(), status == Status::SUCCESS);
        let run = &self.run;
        if (run.opcode, run.succeeded, run.arrived) != (opcode, succeeded, request.arrived) {
            self.end_run();
            self.run = Run::new(opcode, succeeded, request.arrived);
        }
        self.run.commands += 1;
        self.run.bytes += u64::from(request.len);
    }

    #[inline]
    fn end_run(&mut self) {
        if self.run.commands > 0 {
            self.count_run();
        }
    }

    #[inline(never)]
    fn count_run(&mut self) {
        let Run { opcode, succeeded, arrived, commands, bytes } = self.run;
        (self.run.commands, self.run.bytes) = (0, 0);
        let kind = match opcode {
            NvmOpcode::READ => Kind::Read,
            NvmOpcode::WRITE => Kind::Write,
            NvmOpcode::FABRICS => return,
            _ => Kind::Other,
        };
        let nanos = self.now().nanos_since(arrived);
        self.counters.count_commands(kind, commands, succeeded.then_some(bytes), nanos);
    }
}

impl Queue {
    /// A queue that has closed has given up all commands but those that disks have.
    #[cold]
    pub(super) fn answer(&self, inquiries: Vec<Inquiry>, closed: bool) {
        for (limit, reply) in inquiries {
            let now = self.meter.read();
            let live = self.requests.iter().filter(|(_, own)| !closed || own.wait == Wait::Disk);
            let mut commands = Vec::from_iter(live.map(|(_, request)| InFlight {
                command: request.command,
                age: Duration::from_nanos(now.nanos_since(request.arrived)),
                waits_for: request.wait,
            }));
            commands.sort_by_key(|command| Reverse(command.age));
            commands.truncate(limit);
            // Whoever asked may have given up.
            let _ = reply.send(commands);
        }
    }

    /// Enters `message` among the target's recent errors.
    #[cold]
    pub(super) fn note(&self, kind: IncidentKind, message: String) {
        let member = self.role.member();
        self.connection.target.0.journal().note(Incident {
            kind,
            subsystem: member.map(|member| member.subsystem.0.nqn.clone()),
            host: member.map(|member| member.controller.host.clone()),
            peer: self.connection.peer,
            message,
        });
    }

    /// Reports a failure of the target's own, of which the host sees only a status.
    #[cold]
    pub(super) fn cannot_run(&self, error: &dyn fmt::Display) {
        let error = error.to_string();
        log!(error, self.connection, self.role.member(), error, "a command cannot run");
        self.note(IncidentKind::Command, error);
    }

    pub(super) fn record_end(&self, reason: CloseReason, detail: &dyn fmt::Display) {
        let (connection, member) = (&self.connection, self.role.member());
        connection.target.0.journal().count_disconnect(reason);
        let (label, detail) = (reason.label(), detail.to_string());
        if reason.is_trouble() {
            log!(warn, connection, member, reason = label, detail, "a connection has failed");
            self.note(IncidentKind::Connection, detail);
        } else if member.is_some_and(Membership::is_news) {
            log!(info, connection, member, reason = label, "a host has disconnected");
        } else {
            log!(debug, connection, member, reason = label, "a connection has ended");
        }
    }
}
