//! A queue set's machine: it joins each association, and feeds its queues until that ends.

use std::cell::LazyCell;
use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bdev_core::IoError;
use futures_lite::FutureExt;
use nvme_spec::{Command, Status};

use super::{QueueSet, Standing};
use crate::authenticate::renewal::Follower;
use crate::bring_up;
use crate::control::Control;
use crate::controller::errands;
use crate::error::{Error, ErrorKind, error};
use crate::machine::Clock;
use crate::multipath::Fence;
use crate::port::{self, Port};
use crate::request::io_error;
use crate::shared::{Offer, Phase, State};
use crate::transport::QueueSpec;

/// A set's part in one association.
struct Grant {
    epoch: u64,
    offer: Offer,
    ids: RangeInclusive<u16>,
}

/// However it ends, even by being dropped with its reactor, no request is left waiting.
pub(crate) struct Worker(pub(super) Rc<QueueSet>);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.closed.set(true);
        drop(self.take_ports());
        self.0.unlink();
        self.0.backlog.borrow_mut().fail_all(IoError::Removed);
    }
}

impl Worker {
    pub(crate) async fn run(self, clock: &Clock) {
        let set = &*self.0;
        // This comes first in each poll, whatever the links are doing.
        let attend = poll_fn(|cx| {
            set.worker.borrow_mut().clone_from(cx.waker());
            if set.needs_sweep.take() {
                let mut backlog = set.backlog.borrow_mut();
                backlog.fail_if(IoError::Removed, |request| request.path.shut_down.get());
            }
            Poll::Pending
        });
        attend.or(self.join_each_association(clock)).await;
    }

    async fn join_each_association(&self, clock: &Clock) {
        let (set, shared) = (&*self.0, &*self.0.shared);
        while let Some(grant) = self.await_grant().await {
            let mut ports = Vec::new();
            let renewal = Follower::new(shared, &set.ports, clock);
            let ended = async {
                shared.until(|state| !(state.carries(grant.epoch) && state.is_live())).await;
                None
            };
            let connect = async { Some(self.connect(&grant, &mut ports, clock).await) };
            let failure = match ended.or(connect).await {
                None => None,
                Some(Ok(())) => {
                    shared.update(|state| state.served += usize::from(state.carries(grant.epoch)));
                    set.ports.replace(ports);
                    set.set_standing(Standing::Serving);
                    let served = self.serve(grant.epoch, renewal, clock).await;
                    ports = self.take_ports();
                    served.err()
                }
                Some(Err(cause)) => Some(cause.about("opening an I/O queue")),
            };
            shared.update(|state| match failure {
                Some(cause) if state.carries(grant.epoch) => state.phase = Phase::Broken(cause),
                _ => {}
            });
            let unanswered = port::close(ports, clock).await;
            let fence =
                LazyCell::new(|| Fence::raise(&set.shared, grant.epoch, grant.offer, clock.now()));
            set.backlog.borrow_mut().unanswered(unanswered, || fence.clone());
            set.unlink();
        }
    }

    fn take_ports(&self) -> Vec<Port> {
        self.0.direct.set(false);
        self.0.ports.take()
    }

    /// Waits for a channel and a live association. `None` when there will be no more.
    async fn await_grant(&self) -> Option<Grant> {
        let (set, shared) = (&*self.0, &*self.0.shared);
        let wanted = |state: &State| set.members.get() > 0 && state.is_live();
        let starved = |state: &State| {
            wanted(state) && state.is_overbooked() && state.queue_ids_spent == state.offer.queues
        };
        loop {
            shared.until(|state| state.is_ending() || wanted(state)).await;
            if shared.read(State::is_ending) {
                return None;
            }
            if shared.read(starved) {
                tracing::error!("{}: it now has too few I/O queues for the reactors", shared.route);
                let refuse = poll_fn(|_| {
                    set.backlog.borrow_mut().fail_all(io_error(Status::INVALID_QUEUE_ID));
                    Poll::Pending
                });
                set.set_standing(Standing::Starved);
                shared.until(|state| !starved(state)).or(refuse).await;
                set.set_standing(Standing::Unlinked);
            } else if let Some(grant) = shared.update(|state| self.claim(state)) {
                return Some(grant);
            }
        }
    }

    fn claim(&self, state: &mut State) -> Option<Grant> {
        if !state.is_live() {
            return None;
        }
        let ids = state.take_queue_ids(self.0.shared.route.options.connections);
        if ids.is_empty() {
            // Only a new association frees the identifiers that are spent.
            state.phase = Phase::Draining;
            return None;
        }
        self.0.recount(state, self.0.members.get(), true);
        Some(Grant { epoch: state.epoch, offer: state.offer, ids })
    }

    async fn connect(
        &self,
        grant: &Grant,
        ports: &mut Vec<Port>,
        clock: &Clock,
    ) -> Result<(), Error> {
        let (route, Offer { cntlid, depth, in_capsule, .. }) = (&self.0.shared.route, grant.offer);
        for id in grant.ids.clone() {
            let spec = QueueSpec { id, depth: depth.min(self.0.max_depth), in_capsule };
            let port = Port::open(route, spec, clock).await?;
            if route.local().is_some() {
                self.create(&port, grant.epoch).await?;
                ports.push(port);
            } else {
                let queue = Control::new(port, route, clock);
                let connected = queue.run(bring_up::connect(&queue, spec, cntlid, 0)).await;
                ports.push(queue.into_port());
                connected?;
            }
        }
        Ok(())
    }

    async fn create(&self, port: &Port, epoch: u64) -> Result<(), Error> {
        let shared = &*self.0.shared;
        for create in port.link.creation() {
            let reply = errands::send(shared, epoch, create, Vec::new(), Duration::ZERO).await?;
            let status = reply.completion.status();
            if !status.is_success() {
                let cause = format!("the controller refuses a queue that it offered: {status}");
                return Err(error(ErrorKind::Protocol, cause));
            }
        }
        Ok(())
    }

    /// The steady state. `Ok` when the association has ended for a reason found elsewhere.
    async fn serve(
        &self,
        epoch: u64,
        mut renewal: Follower<'_>,
        clock: &Clock,
    ) -> Result<(), Error> {
        let mut watch = self.0.shared.watch();
        let mut draining = false;
        poll_fn(|cx| {
            let standing = |state: &State| {
                renewal.notice(state);
                (state.carries(epoch), state.is_live())
            };
            if let Some((carries, live)) = watch.changed(cx, standing) {
                if !carries {
                    return Poll::Ready(Ok(()));
                }
                draining = !live;
                if draining {
                    self.0.set_standing(Standing::Unlinked);
                }
                self.0.backlog.borrow_mut().release_held();
            }
            let health = self.turn(cx, &mut self.0.ports.borrow_mut(), clock, draining);
            renewal.poll(cx).and(health)?;
            let drained = draining && self.0.ports.borrow().iter().all(|port| port.queue.is_idle());
            if drained { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    #[inline]
    fn turn(
        &self,
        cx: &mut Context<'_>,
        ports: &mut [Port],
        clock: &Clock,
        draining: bool,
    ) -> Result<(), Error> {
        let mut backlog = self.0.backlog.borrow_mut();
        backlog.release_due(clock);
        while !draining
            && backlog.has_ready()
            && let Some(port) = roomiest(ports)
            && let Some(request) = backlog.pop()
        {
            port.queue.start(request);
        }
        for port in &mut *ports {
            let health = port.poll(cx, clock);
            while let Some((request, status)) = port.queue.take_failed() {
                backlog.failed(request, status, clock);
            }
            health?;
            if let Some(late) = port.aborts.as_mut().filter(|late| !late.is_empty()) {
                self.abort(port.id, late);
            }
        }
        let congested = ports.iter().any(|port| port.congested);
        self.0.direct.set(!(draining || congested || backlog.has_ready()));
        if !draining && backlog.has_ready() && roomiest(ports).is_some() {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    #[cold]
    fn abort(&self, queue: u16, late: &mut Vec<u16>) {
        let (shared, count) = (&self.0.shared, late.len());
        tracing::warn!("{}: aborting {count} late commands on queue {queue}", shared.route);
        let aborts = late.drain(..).map(|cid| Command::abort(queue, cid));
        shared.update(|state| state.errands.aborts.extend(aborts));
    }
}

#[inline]
fn roomiest(ports: &mut [Port]) -> Option<&mut Port> {
    ports.iter_mut().max_by_key(|port| port.queue.room()).filter(|port| port.queue.room() > 0)
}
