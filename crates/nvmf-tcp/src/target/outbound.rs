//! The responses, data and R2Ts that the target sends to a host.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use nvme_spec::Completion;
use nvme_spec::tcp::{CapsuleResp, DataHeader, Framing, R2t, flags};
use nvmf_target::internal::{Payload, Tag, Work};
use reactor_runtime::time;

use super::endpoint::{Endpoint, Fetch};
use crate::wire::{Sink, Socket, Store, is_shortage};

const SHORTAGE_PAUSE: Duration = Duration::from_millis(1);

/// Counts the responses whose data has gone. Their buffers are freed as it does.
#[derive(Default)]
pub(super) struct Sent(usize);

impl Store for Sent {
    type Key = Payload;

    #[inline]
    fn piece<'a>(&'a self, payload: &'a Payload, offset: usize) -> &'a [u8] {
        &payload[offset..]
    }

    #[inline]
    fn sent(&mut self, _: Payload) {
        self.0 += 1;
    }
}

impl Endpoint {
    /// Turns all that the queue wants done into PDUs.
    #[inline]
    pub(super) fn take_work(&mut self) {
        let framing = self.framing();
        while let Some(work) = self.queue.next_work() {
            match work {
                Work::Respond { completion, payload, .. } => {
                    self.respond(framing, completion, payload)
                }
                Work::Fetch { tag, cid, payload, .. } => {
                    self.request_data(framing, tag, cid, payload)
                }
            }
        }
        while let Some((completion, _, payload)) = self.queue.next_response() {
            self.respond(framing, completion, payload);
        }
    }

    #[inline(always)]
    fn respond(&mut self, framing: Framing, completion: Completion, payload: Option<Payload>) {
        if let Some(payload) = payload {
            return self.send_data(framing, completion, payload);
        }
        self.sender.push(&CapsuleResp::new(framing, completion));
        self.queue.retire(1);
    }

    #[inline]
    fn send_data(&mut self, framing: Framing, completion: Completion, payload: Payload) {
        // The flag stands for a response that has no result and no SQHD.
        let implied = self.queue.flow_control_is_off() && completion.result() == 0;
        let (flags, len) =
            (flags::LAST_PDU | if implied { flags::SUCCESS } else { 0 }, payload.len());
        let header = DataHeader::c2h(framing, completion.cid.get(), 0, len as u32, flags);
        self.sender.push_data(&header, &Sent::default(), payload, 0..len);
        if !implied {
            self.sender.push(&CapsuleResp::new(framing, completion));
        }
    }

    /// MAXH2CDATA is the largest transfer, so one R2T always does.
    fn request_data(&mut self, framing: Framing, tag: Tag, cid: u16, payload: Payload) {
        self.sender.push(&R2t::new(framing, cid, tag, 0, payload.len() as u32));
        let index = usize::from(tag);
        self.fetches.resize_with(self.fetches.len().max(index + 1), || None);
        self.fetches[index] =
            Some(Fetch { cid, payload, received: 0, intact: true, since: time::now() });
        self.fetch_count += 1;
    }

    pub(super) fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        socket: &impl Socket,
    ) -> Poll<io::Result<()>> {
        let mut sent = Sent::default();
        match ready!(self.sender.poll_send(cx, socket, &mut sent)) {
            // No event will say that it has passed. If it lasts, the stall deadline ends it.
            Err(cause) if is_shortage(&cause) => {
                let retry = self.send_retry.insert(time::sleep(SHORTAGE_PAUSE));
                return Pin::new(retry).poll(cx).map(Ok);
            }
            outcome => outcome?,
        }
        self.queue.retire(sent.0);
        self.progress.sends = self.progress.sends.wrapping_add(1);
        if sent.0 > 0 || self.sender.is_empty() {
            self.sending_since = None;
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};
    use std::future::poll_fn;
    use std::io::{IoSlice, IoSliceMut};

    use nvme_spec::discovery::TransportType;
    use nvme_spec::tcp::{IcReq, IcResp};
    use nvmf_target::Target;
    use nvmf_target::internal::{Acceptor, Limits, Port, Queue};
    use reactor_runtime::{Options, Reactor};
    use rustix::io::Errno;

    use super::*;

    struct Short {
        failures: Cell<u32>,
        sent: RefCell<Vec<u8>>,
    }

    impl Socket for Short {
        fn poll_read(
            &self,
            _: &mut Context<'_>,
            _: &mut [IoSliceMut<'_>],
        ) -> Poll<io::Result<usize>> {
            Poll::Pending
        }

        fn poll_write(&self, _: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
            let Some(left) = self.failures.get().checked_sub(1) else {
                return Poll::Ready(io::Write::write_vectored(&mut *self.sent.borrow_mut(), bufs));
            };
            self.failures.set(left);
            Poll::Ready(Err(Errno::NOBUFS.into()))
        }
    }

    #[test]
    fn a_send_that_fails_for_lack_of_buffers_is_tried_again_unaided() {
        let reactor = Reactor::new(&Options::new()).unwrap();
        let (target, address) = (Target::new(&[reactor.handle()]), ([127, 0, 0, 1], 1).into());
        let port =
            Port { transport: TransportType::TCP, address, advertised: None, limits: Limits::MOST };
        let acceptor = Acceptor::new(&target, port).unwrap();
        let socket = Short { failures: Cell::new(3), sent: RefCell::default() };
        reactor.block_on(async {
            let mut endpoint = Endpoint::new(Queue::new(acceptor.admit(address, address).unwrap()));
            endpoint.initialize(&IcReq::new(0, 0)).unwrap();
            poll_fn(|cx| endpoint.poll_send(cx, &socket)).await.unwrap();
        });
        assert_eq!(socket.sent.borrow().len(), IcResp::SIZE);
    }
}
