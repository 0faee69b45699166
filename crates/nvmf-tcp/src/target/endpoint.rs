//! What the target keeps for a connection, and what that shows the host to owe.

use std::time::Instant;

use nvme_spec::Command;
use nvme_spec::tcp::{CapsuleCmd, DIGEST_LEN, DataHeader, FatalError, Framing};
use nvmf_target::internal::{Payload, Queue, Tag};
use reactor_runtime::time::{self, Sleep};

use crate::wire::{Sender, Sink};

/// Data that an R2T has asked for.
pub(super) struct Fetch {
    pub(super) cid: u16,
    pub(super) payload: Payload,
    pub(super) received: usize,
    pub(super) intact: bool,
    pub(super) since: Instant,
}

/// Counts that wrap, and go up whenever the host takes or gives something.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) sends: usize,
    /// Commands' data: in whole PDUs, and so far in the next.
    received: usize,
    pub(super) receiving: usize,
}

impl Progress {
    pub(super) fn received_since(self, before: Self) -> usize {
        let total = |own: Self| own.received.wrapping_add(own.receiving);
        total(self).wrapping_sub(total(before))
    }

    #[inline]
    pub(super) fn end_pdu(&mut self, data_len: usize) {
        (self.received, self.receiving) = (self.received.wrapping_add(data_len), 0);
    }
}

/// Whose data the socket is delivering.
pub(super) enum Incoming {
    Nobody,
    Capsule(Command, Payload),
    Fetch { tag: Tag, len: usize },
}

pub(super) struct Endpoint {
    pub(super) queue: Queue,
    pub(super) sender: Sender<Payload>,
    /// What the host gave as its reason, if it has ended the connection.
    pub(super) terminated: Option<FatalError>,
    pub(super) progress: Progress,
    /// `None` until the ICReq has come.
    pub(super) framing: Option<Framing>,
    pub(super) incoming: Incoming,
    /// By tag, which is also the transfer tag on the wire.
    pub(super) fetches: Vec<Option<Fetch>>,
    pub(super) fetch_count: usize,
    /// When a stall check first saw this end waiting, with nothing finished since.
    pub(super) sending_since: Option<Instant>,
    pub(super) receiving_since: Option<Instant>,
    pub(super) send_retry: Option<Sleep>,
}

impl Endpoint {
    pub(super) fn new(queue: Queue) -> Self {
        Self {
            queue,
            sender: Sender::new(),
            terminated: None,
            progress: Progress::default(),
            framing: None,
            incoming: Incoming::Nobody,
            fetches: Vec::new(),
            fetch_count: 0,
            sending_since: None,
            receiving_since: None,
            send_retry: None,
        }
    }

    /// Frees the buffers of transfers from the host, which will never finish.
    pub(super) fn into_parts(self) -> (Queue, Sender<Payload>) {
        (self.queue, self.sender)
    }

    /// Frees the tables of a connection that has no command, and nothing to send.
    pub(super) fn trim(&mut self) {
        debug_assert!(self.sender.is_empty() && !self.awaits_data());
        self.queue.trim();
        (self.sender, self.fetches) = (Sender::new(), Vec::new());
    }

    pub(super) fn awaits_data(&self) -> bool {
        self.fetch_count > 0
    }

    /// Whether any of the pool's buffers waits for the host to fill it or to read it.
    pub(super) fn ties_up_the_pool(&self) -> bool {
        let capsule = match &self.incoming {
            Incoming::Capsule(_, payload) => Some(payload),
            Incoming::Nobody | Incoming::Fetch { .. } => None,
        };
        let fetches = self.fetches.iter().flatten().map(|fetch| &fetch.payload);
        fetches.chain(capsule).chain(self.sender.keys()).any(|payload| payload.in_pool().is_some())
    }

    /// The shortest header, with its digest, that data for a disk may now follow.
    pub(super) fn least_header(&self) -> usize {
        let header =
            if self.awaits_data() { size_of::<DataHeader>() } else { size_of::<CapsuleCmd>() };
        header + if self.framing().header_digest() { DIGEST_LEN } else { 0 }
    }

    /// Since when the host has owed the oldest thing that it owes.
    pub(super) fn waiting_since(&mut self, receiving: bool) -> Option<Instant> {
        let watch = |since: &mut Option<Instant>, waiting: bool| {
            *since = waiting.then(|| since.unwrap_or_else(time::now));
            *since
        };
        let streams = [
            watch(&mut self.sending_since, !self.sender.is_empty()),
            watch(&mut self.receiving_since, receiving),
        ];
        self.fetches
            .iter()
            .flatten()
            .map(|fetch| fetch.since)
            .chain(streams.into_iter().flatten())
            .min()
    }
}
