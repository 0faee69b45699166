//! The queues between calling threads and one reactor.
//!
//! A caller locks a port to add a request and to look for its reply. The reactor locks it once for
//! a whole batch in each direction, and only a batch's first request wakes it. The tables keep their
//! capacity, so a steady stream of requests allocates nothing.
//!
//! A buffer moves with its request and comes back in the reply, so no future ever holds one that is
//! in use. Wakers and buffers run foreign code when woken or dropped, so that happens unlocked.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use bdev_core::{IoError, Op};
use dma_buffer::Buf;
use event_listener::Event;
use slab::Slab;

pub(super) struct Request {
    pub(super) op: Op,
    pub(super) lba: u64,
    pub(super) blocks: u64,
    pub(super) buf: Option<Buf>,
}

pub(super) type Reply = (Result<(), IoError>, Option<Buf>);
/// A request's place in its port's table.
pub(super) type Key = usize;

enum Slot {
    Waiting(Option<Waker>),
    Replied(Reply),
    /// Its future was dropped first.
    Orphaned,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Open,
    /// New requests are refused, and earlier ones are being finished.
    Draining,
    /// The server has gone.
    Stopped,
}

#[derive(Default)]
struct State {
    phase: Phase,
    slots: Slab<Slot>,
    queue: Vec<(Key, Request)>,
    /// Taken by whoever wakes the server, and put back when that has emptied the queue.
    server: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Port {
    state: Mutex<State>,
    stopped: Event,
}

impl Port {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn submit(&self, request: Request) -> Key {
        let mut state = self.lock();
        if state.phase != Phase::Open {
            return state.slots.insert(Slot::Replied((Err(IoError::Removed), request.buf)));
        }
        let key = state.slots.insert(Slot::Waiting(None));
        state.queue.push((key, request));
        wake_server(state);
        key
    }

    /// After `Ready`, the key is no longer the caller's.
    pub(super) fn poll_reply(&self, key: Key, cx: &Context<'_>) -> Poll<Reply> {
        let mut state = self.lock();
        let stopped = state.phase == Phase::Stopped;
        if let Slot::Waiting(waker) = &mut state.slots[key] {
            let is_current = waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker()));
            let _stale = if is_current { None } else { waker.replace(cx.waker().clone()) };
            drop(state);
            // Callers keep the runtime alive, so only a panic stops it under a request. The buffer
            // is lost with it, and there is nothing to hand back.
            assert!(!stopped, "the reactor that had this request panicked");
            return Poll::Pending;
        }
        let Slot::Replied(reply) = state.slots.remove(key) else {
            unreachable!("an orphan has no future to poll it")
        };
        Poll::Ready(reply)
    }

    /// Gives up the reply. The request goes on.
    pub(super) fn abandon(&self, key: Key) {
        let mut state = self.lock();
        let slot = mem::replace(&mut state.slots[key], Slot::Orphaned);
        if matches!(slot, Slot::Replied(_)) {
            state.slots.remove(key);
        }
        drop(state);
    }

    /// Refuses new requests. The server ends when it has finished the others.
    pub(super) fn shut(&self) {
        let mut state = self.lock();
        if state.phase == Phase::Open {
            state.phase = Phase::Draining;
        }
        wake_server(state);
    }

    pub(super) async fn stopped(&self) {
        let listener = self.stopped.listen();
        if self.lock().phase != Phase::Stopped {
            listener.await;
        }
    }

    /// The server's side: delivers `batch.replies`, and fetches the queue into `batch.requests`.
    pub(super) fn exchange(&self, batch: &mut Batch, server: &Waker) -> Phase {
        let mut state = self.lock();
        for (key, reply) in batch.replies.drain(..) {
            if let Slot::Waiting(waker) = &mut state.slots[key] {
                batch.wakers.extend(waker.take());
                state.slots[key] = Slot::Replied(reply);
            } else {
                state.slots.remove(key);
                batch.unclaimed.extend(reply.1);
            }
        }
        mem::swap(&mut state.queue, &mut batch.requests);
        state.server.get_or_insert_with(|| server.clone());
        let phase = state.phase;
        drop(state);
        batch.unclaimed.clear();
        batch.wakers.drain(..).for_each(Waker::wake);
        phase
    }

    /// The server's last call, which leaves nobody waiting.
    pub(super) fn stop(&self) {
        let mut state = self.lock();
        state.phase = Phase::Stopped;
        let waiting = state.slots.iter_mut().filter_map(|(_, slot)| match slot {
            Slot::Waiting(waker) => waker.take(),
            _ => None,
        });
        let wakers: Vec<Waker> = waiting.collect();
        drop(state);
        wakers.into_iter().for_each(Waker::wake);
        self.stopped.notify(usize::MAX);
    }
}

fn wake_server(mut state: MutexGuard<'_, State>) {
    let server = state.server.take();
    drop(state);
    if let Some(server) = server {
        server.wake();
    }
}

/// What the server carries to and from a port.
#[derive(Default)]
pub(super) struct Batch {
    /// Empty before an exchange.
    pub(super) requests: Vec<(Key, Request)>,
    /// Empty after one.
    pub(super) replies: Vec<(Key, Reply)>,
    wakers: Vec<Waker>,
    unclaimed: Vec<Buf>,
}
