//! The commands in flight on one queue: their identifiers, their data and their age.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use nvme_spec::{Command, Completion, DsmRange, Status};

use crate::request::{IoRequest, Reply, Request};

/// Names a command from [`Queue::issue`] until [`Queue::complete`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(u16);

impl Tag {
    /// Less than the queue's depth, for a link to keep its own state by.
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

struct Slot {
    /// The slot's index in the low bits, and a count of its uses in the rest.
    cid: u16,
    /// The link has taken the command, so the target may speak of it.
    issued: bool,
    request: Option<Request>,
    started: Instant,
    range: DsmRange,
}

/// A queue's commands, as a link sees them.
pub struct Queue {
    slots: Box<[Slot]>,
    index_mask: u16,
    free: Vec<Tag>,
    unissued: VecDeque<Tag>,
    failed: Vec<(IoRequest, Status)>,
    timeout: Duration,
    /// No command can time out before this, so the slots are looked at only once in a timeout.
    check_at: Instant,
}

impl Queue {
    /// Leaves six bits of an identifier for the count of uses.
    pub(crate) const MAX_DEPTH: u16 = 1023;

    pub(crate) fn new(depth: u16, timeout: Duration, now: Instant) -> Self {
        let range = DsmRange::default();
        let slot = |cid| Slot { cid, issued: false, request: None, started: now, range };
        Self {
            slots: (0..depth).map(slot).collect(),
            // No index has all its bits set, so no identifier is FFFFh, which means "none".
            index_mask: (depth + 1).next_power_of_two() - 1,
            free: (0..depth).rev().map(Tag).collect(),
            unissued: VecDeque::with_capacity(depth.into()),
            failed: Vec::new(),
            timeout,
            check_at: now + timeout,
        }
    }

    /// The next command to send, and the length of its data. The link sets the data pointer.
    #[inline]
    pub fn issue(&mut self) -> Option<(Tag, Command, u32)> {
        let tag = self.unissued.pop_front()?;
        let slot = &mut self.slots[tag.index()];
        let (mut command, len) = slot.request.as_ref()?.command(&mut slot.range);
        slot.cid = slot.cid.wrapping_add(self.index_mask + 1);
        slot.issued = true;
        command.cid.set(slot.cid);
        Some((tag, command, len))
    }

    /// The command in flight that has this identifier. `None` for a stale or unknown one.
    #[inline]
    pub fn find(&self, cid: u16) -> Option<Tag> {
        let tag = Tag(cid & self.index_mask);
        self.slots.get(tag.index()).filter(|slot| slot.issued && slot.cid == cid).map(|_| tag)
    }

    /// The data that a command sends, from `offset` on, as far as it is contiguous.
    ///
    /// # Panics
    ///
    /// If the command is not in flight, or has less data.
    #[inline]
    pub fn source(&self, tag: Tag, offset: usize) -> &[u8] {
        let slot = &self.slots[tag.index()];
        let source = slot.request.as_ref().and_then(|request| request.source(&slot.range, offset));
        source.expect("a link sends only data that a command in flight has")
    }

    /// The place for the data that a command receives, from `offset` on, as far as it is
    /// contiguous.
    #[inline]
    pub fn destination(&mut self, tag: Tag, offset: usize) -> Option<&mut [u8]> {
        self.slots[tag.index()].request.as_mut()?.destination(offset)
    }

    /// Ends a command. The link no longer refers to its data, and reports success only if all of
    /// that has moved.
    #[inline]
    pub fn complete(&mut self, tag: Tag, completion: &Completion) {
        match self.vacate(tag) {
            Some(Request::Io(request)) => match completion.status() {
                status if status.is_success() => request.io.complete(Ok(())),
                status => self.failed.push((request, status)),
            },
            Some(Request::Control(request)) => {
                request.reply.set(Some(Reply { completion: *completion, data: request.data }));
            }
            None => {}
        }
    }

    /// Whether it has no commands.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.free.len() == self.slots.len()
    }

    /// How many more commands it takes.
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.free.len()
    }

    #[inline]
    pub(crate) fn start(&mut self, request: Request, now: Instant) {
        let tag = self.free.pop().expect("the caller has seen that there is room");
        let slot = &mut self.slots[tag.index()];
        (slot.request, slot.started) = (Some(request), now);
        self.unissued.push_back(tag);
    }

    /// When to poll next, or the timeout if a command has exceeded it.
    #[inline]
    pub(crate) fn poll(&mut self, now: Instant) -> Result<Option<Instant>, Duration> {
        if now >= self.check_at {
            let timed = |slot: &&Slot| slot.request.as_ref().is_some_and(Request::can_time_out);
            let oldest = self.slots.iter().filter(timed).map(|slot| slot.started).min();
            self.check_at = oldest.unwrap_or(now) + self.timeout;
            if now >= self.check_at {
                return Err(self.timeout);
            }
        }
        Ok((!self.is_idle()).then_some(self.check_at))
    }

    #[inline]
    pub(crate) fn take_failed(&mut self) -> Option<(IoRequest, Status)> {
        self.failed.pop()
    }

    /// The requests that it still has: failures that came as the link closed, and then those that
    /// were never answered, oldest first. The link must be gone.
    pub(crate) fn into_unanswered(self) -> impl Iterator<Item = IoRequest> {
        let mut slots = self.slots.into_vec();
        slots.sort_by_key(|slot| slot.started);
        let unanswered = slots.into_iter().filter_map(|slot| match slot.request? {
            Request::Io(request) => Some(request),
            Request::Control(_) => None,
        });
        self.failed.into_iter().map(|(request, _)| request).chain(unanswered)
    }

    #[inline]
    fn vacate(&mut self, tag: Tag) -> Option<Request> {
        let slot = &mut self.slots[tag.index()];
        let request = slot.request.take()?;
        slot.issued = false;
        self.free.push(tag);
        Some(request)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Queue({} of {} free)", self.free.len(), self.slots.len())
    }
}
