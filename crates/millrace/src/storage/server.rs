//! A port's far end: one task on the reactor, however many requests there are.

use std::cell::RefCell;
use std::future::poll_fn;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bdev_core::{DiskChannel, Hook, Io, IoError};

use super::port::{Batch, Key, Phase, Port, Reply, Request};

pub(super) struct Server {
    port: Arc<Port>,
    channel: DiskChannel,
    batch: Batch,
    in_flight: usize,
}

/// Gathers a turn's completions, so that they cross to the callers together.
struct Outbox {
    replies: RefCell<Vec<(Key, Reply)>>,
    server: Waker,
}

impl Hook for Outbox {
    fn completed(self: Rc<Self>, mut io: Io, key: u64, result: Result<(), IoError>) {
        let mut replies = self.replies.borrow_mut();
        replies.push((key as Key, (result, io.take_bufs().next())));
        if replies.len() == 1 {
            self.server.wake_by_ref();
        }
    }
}

impl Server {
    pub(super) fn new(port: Arc<Port>, channel: DiskChannel) -> Self {
        Self { port, channel, batch: Batch::default(), in_flight: 0 }
    }

    /// Serves until the port has been shut and has drained.
    pub(super) async fn run(mut self) {
        let server = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let outbox = Rc::new(Outbox { replies: RefCell::default(), server });
        poll_fn(|cx| self.turn(&outbox, cx)).await;
    }

    fn turn(&mut self, outbox: &Rc<Outbox>, cx: &Context<'_>) -> Poll<()> {
        mem::swap(&mut self.batch.replies, &mut outbox.replies.borrow_mut());
        self.in_flight -= self.batch.replies.len();
        let phase = self.port.exchange(&mut self.batch, cx.waker());
        self.in_flight += self.batch.requests.len();
        for (key, Request { op, lba, blocks, buf }) in self.batch.requests.drain(..) {
            let mut io = self.channel.io(op, lba, blocks);
            if let Some(buf) = buf {
                io.push_buf(buf);
            }
            io.on_completion(outbox.clone(), key as u64);
            self.channel.submit(io);
        }
        if phase == Phase::Open || self.in_flight > 0 { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.port.stop();
    }
}
