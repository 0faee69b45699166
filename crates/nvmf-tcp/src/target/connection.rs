//! One connection's task: it moves bytes between the socket and the queue until one of them ends.

use std::future::poll_fn;
use std::io::IoSliceMut;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, net};

use futures_lite::future::zip;
use nvme_spec::tcp::PduType;
use nvmf_target::internal::{Admission, CloseReason, Payload, Queue};
use reactor_runtime::net::TcpStream;
use reactor_runtime::time;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::endpoint::Endpoint;
use super::outbound::Sent;
use super::sip::Sip;
use super::watch::{Stall, Watch};
use crate::wire::{Ended, Peek, Receiver, Sender};

/// How long a host gets to read a termination request and close its side.
const LINGER: Duration = Duration::from_secs(2);
/// How many connections of a reactor get that at once. They no longer count against the target's
/// limit, but each has a descriptor.
const MOST_LINGERING: usize = 16;
/// A host that leaves this many bytes of responses unread is not read from either.
const BACKLOG_LIMIT: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
enum End {
    #[error(transparent)]
    Target(#[from] CloseReason),
    #[error(transparent)]
    Wire(#[from] Ended),
    #[error("it sent a termination request: {0}")]
    Terminated(nvme_spec::tcp::FatalError),
    #[error(transparent)]
    Stalled(#[from] Stall),
}

impl End {
    fn reason(&self) -> CloseReason {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self {
            Self::Target(reason) => *reason,
            Self::Wire(Ended::Closed) => CloseReason::HostClosed,
            // A reset is how Linux closes its connections.
            Self::Wire(Ended::Socket(error)) => match error.kind() {
                BrokenPipe | ConnectionReset => CloseReason::HostClosed,
                _ => CloseReason::NetworkError,
            },
            Self::Wire(Ended::Fault(_)) => CloseReason::ProtocolError,
            Self::Terminated(_) => CloseReason::HostTerminated,
            Self::Stalled(_) => CloseReason::Stalled,
        }
    }
}

pub(crate) async fn serve(stream: impl Stream, admission: Admission) {
    let (receiver, endpoint) = (Receiver::new(), Endpoint::new(Queue::new(admission)));
    let mut connection = Connection { stream, receiver, endpoint, watch: Watch::default() };
    let end = poll_fn(|cx| connection.poll(cx)).await;

    let Connection { stream, receiver, endpoint, .. } = connection;
    let (queue, mut sender) = endpoint.into_parts();
    let drained = queue.close(end.reason(), &end);
    // A termination request gets no answer, even a malformed one.
    if let End::Wire(Ended::Fault(fault)) = end
        && receiver.offending_header().first() != Some(&PduType::H2C_TERM_REQ.0)
    {
        sender.push_termination(
            PduType::C2H_TERM_REQ,
            fault.error,
            fault.information,
            receiver.offending_header(),
        );
        let lingered = async {
            let token = reactor_runtime::internal::local(|| Rc::new(Lingering));
            // The reactor has one too. Without time, there is still one attempt to send.
            let is_welcome = Rc::strong_count(&token) <= 1 + MOST_LINGERING;
            let time = if is_welcome { LINGER } else { Duration::ZERO };
            // However that ends, the connection is over.
            let _ = time::timeout(time, linger(stream, sender)).await;
        };
        zip(drained, lingered).await;
    } else {
        drop((stream, sender));
        drained.await;
    }
}

/// Each connection that lingers holds a reference to its reactor's.
struct Lingering;

/// Sends what is queued, then reads to the end. Closing with bytes unread would reset the
/// connection, and the host might never see why.
async fn linger(stream: impl Stream, mut sender: Sender<Payload>) -> io::Result<()> {
    while !sender.is_empty() {
        poll_fn(|cx| sender.poll_send(cx, &stream, &mut Sent::default())).await?;
    }
    stream.stop_sending()?;
    let mut discarded = vec![0; 16 << 10];
    while poll_fn(|cx| stream.poll_read(cx, &mut [IoSliceMut::new(&mut discarded)])).await? > 0 {
        reactor_runtime::yield_now().await;
    }
    Ok(())
}

pub(crate) trait Stream: Peek {
    fn stop_sending(&self) -> io::Result<()>;

    /// Whether the host has closed or reset its side, even with bytes still unread.
    fn has_hung_up(&self) -> bool;
}

impl Stream for TcpStream {
    fn stop_sending(&self) -> io::Result<()> {
        self.get_ref().shutdown(net::Shutdown::Write)
    }

    fn has_hung_up(&self) -> bool {
        let mut socket = [PollFd::new(self.get_ref(), PollFlags::RDHUP)];
        rustix::io::retry_on_intr(|| poll(&mut socket, Some(&Timespec::default()))) == Ok(1)
    }
}

struct Connection<S> {
    stream: S,
    receiver: Receiver,
    endpoint: Endpoint,
    watch: Watch,
}

impl<S: Stream> Connection<S> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        match self.turn(cx) {
            Ok(false) => {}
            Ok(true) => cx.waker().wake_by_ref(),
            Err(end) => return Poll::Ready(end),
        }
        Poll::Pending
    }

    /// One send and one receive at most, so that no connection starves another. Says whether there
    /// may be more to do.
    fn turn(&mut self, cx: &mut Context<'_>) -> Result<bool, End> {
        let endpoint = &mut self.endpoint;
        if let Poll::Ready(reason) = endpoint.queue.poll(cx, || self.stream.has_hung_up()) {
            return Err(reason.into());
        }
        endpoint.take_work();

        let mut more = false;
        if !endpoint.sender.is_empty() {
            more = endpoint.poll_send(cx, &self.stream).map_err(Ended::Socket)?.is_ready()
                && !endpoint.sender.is_empty();
        }
        let congested = endpoint.queue.is_congested() && !endpoint.awaits_data();
        if !congested && endpoint.sender.text_backlog() < BACKLOG_LIMIT {
            let received = match endpoint.queue.is_crowded() {
                false => receive(&mut self.receiver, cx, &self.stream, endpoint),
                true => sip(&mut self.receiver, cx, &self.stream, endpoint),
            };
            if let Some(error) = endpoint.terminated {
                return Err(End::Terminated(error));
            }
            more |= received?.is_ready();
        }
        if !more || self.watch.is_due() {
            // While this end is not reading, a half-received PDU is not the host's fault.
            let receiving = !congested && !self.receiver.is_between_pdus();
            self.watch.check(cx, endpoint, receiving)?;
        }
        Ok(more)
    }
}

#[inline(always)]
fn receive(
    receiver: &mut Receiver,
    cx: &mut Context<'_>,
    socket: &impl Peek,
    endpoint: &mut Endpoint,
) -> Poll<Result<(), Ended>> {
    if endpoint.queue.wants_zero_copy() {
        let least_header = endpoint.least_header();
        receiver.poll_receive_in_place(cx, socket, endpoint, least_header)
    } else {
        receiver.poll_receive(cx, socket, endpoint)
    }
}

#[cold]
#[inline(never)]
fn sip(
    receiver: &mut Receiver,
    cx: &mut Context<'_>,
    socket: &impl Peek,
    endpoint: &mut Endpoint,
) -> Poll<Result<(), Ended>> {
    receive(receiver, cx, &Sip::new(socket), endpoint)
}
