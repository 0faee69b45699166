//! Counts of disconnects and refusals, and the latest errors.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nvme_spec::Nqn;

use super::{CloseReason, RefusalCause};

const RECENT_ERRORS: usize = 64;

/// What an error ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IncidentKind {
    /// An I/O command, which a disk or the target failed.
    Command,
    /// An attempt to connect.
    Connect,
    /// A connection.
    Connection,
}

/// Something that went wrong.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Incident {
    pub kind: IncidentKind,
    pub subsystem: Option<Nqn>,
    pub host: Option<Nqn>,
    pub peer: SocketAddr,
    pub message: String,
}

impl Incident {
    /// A host that tries again comes from a new port.
    fn repeats(&self, other: &Self) -> bool {
        (self.kind, self.peer.ip(), &self.message, &self.subsystem, &self.host)
            == (other.kind, other.peer.ip(), &other.message, &other.subsystem, &other.host)
    }
}

/// An incident and its repeats, which share an entry so that they do not push out the others.
#[derive(Clone, Debug)]
pub struct RecentError {
    /// The latest of them.
    pub incident: Incident,
    /// How long ago that was.
    pub age: Duration,
    /// How many there have been.
    pub count: u64,
}

#[derive(Default)]
pub(crate) struct Journal {
    disconnects: [u64; CloseReason::ALL.len()],
    refusals: [u64; RefusalCause::ALL.len()],
    /// The latest first, each with its time and count.
    recent: VecDeque<(Incident, Instant, u64)>,
}

impl Journal {
    pub(crate) fn count_disconnect(&mut self, reason: CloseReason) {
        self.disconnects[reason as usize] += 1;
    }

    /// The names are the subsystem's and the host's, where they are known.
    pub(crate) fn note_refusal(
        &mut self,
        cause: RefusalCause,
        peer: SocketAddr,
        (subsystem, host): (Option<Nqn>, Option<Nqn>),
        message: String,
    ) {
        self.refusals[cause as usize] += 1;
        self.note(Incident { kind: IncidentKind::Connect, subsystem, host, peer, message });
    }

    pub(crate) fn note(&mut self, incident: Incident) {
        let earlier = self.recent.iter().position(|(earlier, ..)| incident.repeats(earlier));
        let count = earlier.and_then(|index| self.recent.remove(index)).map_or(0, |entry| entry.2);
        self.recent.truncate(RECENT_ERRORS - 1);
        self.recent.push_front((incident, Instant::now(), count + 1));
    }

    pub(super) fn disconnects(&self) -> Vec<(CloseReason, u64)> {
        CloseReason::ALL.iter().copied().zip(self.disconnects).collect()
    }

    pub(super) fn refusals(&self) -> Vec<(RefusalCause, u64)> {
        RefusalCause::ALL.iter().copied().zip(self.refusals).collect()
    }

    pub(super) fn recent_errors(&self) -> Vec<RecentError> {
        let entries = self.recent.iter().cloned();
        entries
            .map(|(incident, at, count)| RecentError { incident, age: at.elapsed(), count })
            .collect()
    }
}
