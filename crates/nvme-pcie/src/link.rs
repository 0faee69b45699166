//! One queue pair's turn: commands into one ring, completions out of the other, a doorbell each.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use nvme_host::internal::{Link, Queue, Wake, error};
use nvme_host::{Error, ErrorKind};
use nvme_spec::{Command, Completion};
use zerocopy::transmute;

use crate::device::{Device, RunId};
use crate::doorbells::{Doorbell, Doorbells};
use crate::pointers::Pointers;
use crate::rings::{CompletionRing, SubmissionRing};
use crate::sentry::Sentry;

/// A queue that has been silent for this long is no longer worth a whole core.
const SPIN: Duration = Duration::from_millis(100);

/// A queue pair as the controller knows it.
pub(crate) struct PcieLink {
    pub(crate) id: u16,
    pub(crate) device: Arc<Device>,
    pub(crate) run: RunId,
    pub(crate) submissions: SubmissionRing,
    pub(crate) completions: CompletionRing,
    pub(crate) doorbells: Doorbells,
    pub(crate) pointers: Pointers,
    /// The admin queue has one.
    pub(crate) sentry: Option<Sentry>,
    pub(crate) progress: Progress,
}

#[derive(Default)]
pub(crate) struct Progress {
    in_flight: u16,
    /// The completion queue's head as the controller knows it.
    reported_head: u16,
    /// The completions taken since then.
    unreported: u16,
    last: Option<Instant>,
}

impl PcieLink {
    /// Says whether there was anything to send.
    fn submit(&mut self, queue: &mut Queue) -> bool {
        let (ring, pointers) = (&mut self.submissions, &mut self.pointers);
        let old = ring.position();
        loop {
            submit_small_transfers(ring, pointers, queue);
            let Some((tag, mut command, data)) = queue.issue_in_place() else { break };
            match pointers.set(tag, &mut command, data) {
                Ok(()) => ring.push(transmute!(command)),
                Err(cause) => queue.refuse(tag, cause),
            }
        }
        let new = ring.position();
        if new != old {
            self.progress.in_flight += distance(old, new, ring.entries());
            self.doorbells.ring(Doorbell::SubmissionTail, old, new);
        }
        new != old
    }

    /// Says whether anything had completed. It ends, since each entry must name a command.
    fn reap(&mut self, queue: &mut Queue) -> Result<bool, Error> {
        let old = self.completions.position();
        while let Some(completion) = reap_successes(&mut self.completions, self.id, queue) {
            let tag = queue.find(completion.cid.get()).filter(|_| completion.sqid == self.id);
            let Some(tag) = tag else { return Err(self.stray(completion)) };
            self.pointers.copy_back(tag, || queue.destination(tag, 0));
            queue.complete(tag, &completion);
        }
        let count = distance(old, self.completions.position(), self.completions.entries());
        let progress = &mut self.progress;
        progress.in_flight -= count;
        progress.unreported += count;
        // While every command that could be sent has room to complete, the doorbell can wait.
        if progress.unreported > self.completions.entries() - self.submissions.entries() {
            let head = self.completions.position();
            self.doorbells.ring(Doorbell::CompletionHead, progress.reported_head, head);
            (progress.reported_head, progress.unreported) = (head, 0);
        }
        Ok(count > 0)
    }

    #[cold]
    fn stray(&self, completion: Completion) -> Error {
        let (cid, sqid, id) = (completion.cid.get(), completion.sqid, self.id);
        let cause = format!(
            "on queue {id} the controller completed command {cid:#06x} of queue {sqid}, which is \
             not in flight"
        );
        error(ErrorKind::Protocol, cause)
    }

    /// An idle I/O queue can go without ceremony, since the device keeps its rings until the reset.
    fn needs_stop(&self) -> bool {
        self.id == 0 || self.progress.in_flight > 0
    }
}

/// Stops at the first command that needs more thought. Like the next, it is a function of its own so
/// that its loop keeps its state in registers.
#[inline(never)]
fn submit_small_transfers(ring: &mut SubmissionRing, pointers: &Pointers, queue: &mut Queue) {
    queue.issue_transfers(|cid, transfer, io| {
        pointers.without_list(io).map(|prps| ring.push(transfer.entry(cid, prps))).is_some()
    });
}

/// Returns the first completion that is not the success of a disk's request.
#[inline(never)]
fn reap_successes(ring: &mut CompletionRing, id: u16, queue: &mut Queue) -> Option<Completion> {
    loop {
        let entry = ring.pop()?;
        if !(entry.is_success_on(id) && queue.succeed(entry.cid())) {
            return Some(entry.into());
        }
    }
}

fn distance(from: u16, to: u16, entries: u16) -> u16 {
    if to >= from { to - from } else { to + entries - from }
}

impl Link for PcieLink {
    fn poll(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Result<Wake, Error> {
        if self.doorbells.registers.is_revoked() {
            return Err(self.device.why_stopped());
        }
        let now = queue.now();
        let check = self.sentry.as_mut().map(|s| s.poll(cx, &self.device, now)).transpose()?;
        if self.submit(queue) | self.reap(queue)? {
            self.progress.last = Some(now);
        }
        Ok(match check {
            // An interrupt may come sooner, but none is relied on.
            Some(_) if queue.awaits_answer() => Wake::Soon,
            Some(time) => Wake::By(time),
            None if self.progress.in_flight == 0 => Wake::OnEvent,
            None if self.progress.last.is_some_and(|last| now >= last + SPIN) => Wake::Soon,
            None => {
                cx.waker().wake_by_ref();
                Wake::OnEvent
            }
        })
    }

    fn poll_close(&mut self, _: &mut Context<'_>, queue: &mut Queue) -> Poll<()> {
        if self.needs_stop() {
            self.device.poll_stop(self.run, queue.now())
        } else {
            Poll::Ready(())
        }
    }

    fn close_limit(&self) -> Duration {
        self.device.patience + Duration::from_secs(1)
    }

    fn let_go(&mut self) -> bool {
        // A failure to stop is logged, and the logger may panic.
        let copies = ManuallyDrop::new(self.pointers.take_copies());
        let safe = !self.needs_stop() || self.device.stop_now(self.run);
        if safe {
            drop(ManuallyDrop::into_inner(copies));
        }
        safe
    }

    fn creation(&self) -> Vec<Command> {
        let (id, sq, cq) = (self.id, &self.submissions, &self.completions);
        let create_cq = Command::create_io_cq(id, cq.entries() - 1, cq.iova(), None);
        let create_sq = Command::create_io_sq(id, sq.entries() - 1, sq.iova(), id);
        vec![create_cq, create_sq]
    }
}
