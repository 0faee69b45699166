//! A connection's timer. It finds a host that sits on buffers, and an idle one that has large tables.

use std::pin::Pin;
use std::task::Context;
use std::time::{Duration, Instant};

use nvmf_target::internal::STALL_TIMEOUT;
use reactor_runtime::time::{self, Sleep};

use super::endpoint::{Endpoint, Progress};

const PERIOD: Duration = Duration::from_secs(1);
/// A host that reads nothing in a period, and delivers less data than this, has stopped.
const LEAST_RECEIVED: usize = 8 << 10;
/// While others wait for the pool, a host that has some of it may stop for only this many periods.
const PERIODS_IN_A_SHORTAGE: u32 = 3;

#[derive(Debug, thiserror::Error)]
pub(super) enum Stall {
    #[error("it left a transfer unfinished for {} seconds", STALL_TIMEOUT.as_secs())]
    Lasting,
    #[error("it stopped in the middle of a transfer while others waited for buffers")]
    InAShortage,
}

#[derive(Default)]
pub(super) struct Watch {
    /// Runs only while there is something to watch, so an idle connection needs no timer.
    timer: Option<Sleep>,
    /// At the end of the last period.
    seen: Progress,
    /// For how many periods the host has been stopped.
    stopped: u32,
}

impl Watch {
    /// Whether even a connection that is never idle should call [`check`](Self::check) now.
    #[inline]
    pub(super) fn is_due(&self) -> bool {
        self.timer.as_ref().is_none_or(|timer| timer.deadline() <= time::now())
    }

    /// `receiving` says that the host owes the rest of a PDU.
    pub(super) fn check(
        &mut self,
        cx: &mut Context<'_>,
        endpoint: &mut Endpoint,
        receiving: bool,
    ) -> Result<(), Stall> {
        while self.timer.as_mut().is_none_or(|timer| Pin::new(timer).poll(cx).is_ready()) {
            let since = endpoint.waiting_since(receiving);
            if self.timer.is_some() {
                self.timer = None;
                self.end_period(endpoint, since)?;
            }
            if since.is_none() && !endpoint.queue.has_slack() {
                break;
            }
            self.timer = Some(time::sleep(PERIOD));
        }
        Ok(())
    }

    #[cold]
    fn end_period(&mut self, endpoint: &mut Endpoint, since: Option<Instant>) -> Result<(), Stall> {
        let (now, before) =
            (endpoint.progress, std::mem::replace(&mut self.seen, endpoint.progress));
        let waited = since.map_or(Duration::ZERO, |since| time::now() - since);
        // Either direction will do, since an R2T or its data can be queued behind other transfers.
        let is_still = now.sends == before.sends && now.received_since(before) < LEAST_RECEIVED;
        let has_stopped = is_still && waited >= PERIOD && endpoint.ties_up_the_pool();
        self.stopped = if has_stopped { self.stopped + 1 } else { 0 };
        if waited >= STALL_TIMEOUT {
            return Err(Stall::Lasting);
        }
        if self.stopped >= PERIODS_IN_A_SHORTAGE && endpoint.queue.evict_if_others_wait() {
            return Err(Stall::InAShortage);
        }
        if is_still && since.is_none() && endpoint.queue.has_slack() {
            endpoint.trim();
        }
        Ok(())
    }
}
