//! One queue's connection: its making, its turn and its end.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use nvme_host::internal::{Link, Queue, QueueSpec, Wake, error};
use nvme_host::{Error, ErrorKind};
use nvme_spec::rdma::{ConnectAccept, ConnectReject, ConnectRequest};
use nvme_spec::{Command, Completion};
use reactor_runtime::internal::Watched;
use zerocopy::{FromBytes, IntoBytes};

use super::MemoryKeys;
use super::commands::{Commands, Stores};
use crate::group::{Group, Member, Seat};
use crate::pair::{Outcome, Sizes};
use crate::verbs::{Event, Failure, Id, Notice, Terms, Verbs, Windows, WorkCompletion};

struct State<V: Verbs> {
    commands: Commands<V>,
    /// Responses, each with the key that it invalidated. There are no more than there are receives.
    arrived: Vec<(Completion, Option<u32>)>,
    failure: Option<Error>,
    waker: Option<Waker>,
}

impl<V: Verbs> State<V> {
    #[cold]
    fn fail(&mut self, kind: ErrorKind, cause: impl Into<String>) {
        self.failure.get_or_insert_with(|| error(kind, cause));
    }

    #[inline]
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl<V: Verbs> Member for RefCell<State<V>> {
    #[inline]
    fn completed(&self, completion: &WorkCompletion, shared: &[u8]) {
        let state = &mut *self.borrow_mut();
        match state.commands.pair.complete(completion, shared) {
            // Nothing that follows a failure is believed.
            _ if state.failure.is_some() => {}
            Outcome::Received(message) => match Completion::read_from_bytes(message) {
                Ok(response) => state.arrived.push((response, completion.invalidated)),
                Err(_) => state.fail(ErrorKind::Protocol, "the target sent a short response"),
            },
            Outcome::Sent | Outcome::Read => {}
            Outcome::Failed(Failure::Flushed) => {
                state.fail(ErrorKind::Disconnected, "the connection was stopped");
            }
            Outcome::Failed(failure) => {
                state.fail(ErrorKind::Disconnected, format!("the connection broke: {failure}"));
            }
        }
        state.wake();
    }

    fn notified(&self, notice: Notice) {
        let state = &mut *self.borrow_mut();
        let cause = match notice {
            Notice::Fatal => "the RDMA device has failed or been removed",
            _ => "the connection broke, perhaps as the target used a key that was not valid",
        };
        state.fail(ErrorKind::Disconnected, cause);
        state.wake();
    }
}

/// Dropping it destroys the queue pair, after which the device touches no request's data.
pub(super) struct Connection<V: Verbs> {
    seat: Seat<V, RefCell<State<V>>>,
    id: Watched<Rc<V::Id>>,
}

impl<V: Verbs> Connection<V> {
    pub(super) async fn open(
        verbs: &V,
        address: SocketAddr,
        keys: MemoryKeys,
        spec: QueueSpec,
    ) -> Result<Self, Error> {
        let no_route = |cause: io::Error| {
            let advice = match cause.kind() {
                io::ErrorKind::NotFound => "",
                _ => "; use an address on the network of a device that `rdma link` lists",
            };
            error(ErrorKind::Unreachable, format!("no RDMA device reaches it: {cause}{advice}"))
        };
        let id = verbs.resolve(address).map(Rc::new).and_then(Watched::new).map_err(no_route)?;
        next_step(&id).await.and_then(|_| id.get_ref().resolve_route()).map_err(no_route)?;
        next_step(&id).await.map_err(no_route)?;

        let connection = Self::new(verbs, id, keys, spec).map_err(|cause| match cause.kind() {
            io::ErrorKind::Unsupported => error(ErrorKind::Unsupported, cause.to_string()),
            _ => error(ErrorKind::Unreachable, format!("cannot make a queue pair: {cause}")),
        })?;
        let request = ConnectRequest {
            qid: spec.id.into(),
            hrqsize: (spec.depth + 1).into(),
            hsqsize_z: spec.depth.into(),
            ..ConnectRequest::default()
        };
        let reads_in = connection.seat.group.device().capabilities().reads_in;
        let terms = Terms { private_data: request.as_bytes().into(), reads_out: 0, reads_in };
        let failed = |cause: io::Error| match cause.kind() {
            // On iWARP the refusal is TCP's.
            io::ErrorKind::ConnectionRefused => nothing_listens(),
            _ => error(ErrorKind::Unreachable, format!("cannot connect: {cause}")),
        };
        connection.id.get_ref().connect(&terms).map_err(failed)?;
        let Event::Established(answer) =
            next_step(&connection.id).await.map_err(failed)?.into_accepted()?
        else {
            return Err(error(ErrorKind::Protocol, "the connection manager skipped a step"));
        };
        match ConnectAccept::read_from_prefix(&answer) {
            Ok((accept, _)) if accept.recfmt == 0 && accept.crqsize != 0 => {
                connection.seat.member().borrow_mut().commands.limit_to(accept.crqsize.get());
                Ok(connection)
            }
            _ => Err(error(ErrorKind::NotNvme, "what listens there is not NVMe; check the port")),
        }
    }

    fn new(
        verbs: &V,
        id: Watched<Rc<V::Id>>,
        keys: MemoryKeys,
        spec: QueueSpec,
    ) -> io::Result<Self> {
        let group = Group::find(verbs.devices().of(id.get_ref())?, None)?;
        let (capabilities, depth) = (group.device().capabilities(), u32::from(spec.depth));
        let (name, most) = (&capabilities.name, capabilities.queue_entries);
        let unsupported = |cause| Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        let windows = match (keys, capabilities.windows) {
            (MemoryKeys::Windows, Windows::Absent) => {
                return unsupported(format!("{name} has no memory windows; use an arena"));
            }
            (MemoryKeys::Windows, _) | (MemoryKeys::Automatic, Windows::Bounded) => true,
            (MemoryKeys::Automatic | MemoryKeys::Arena, _) => false,
        };
        if depth >= most {
            return unsupported(format!("{name} has queues of {most} entries; lower the depth"));
        }
        let sizes = Sizes {
            // A bind, a send and perhaps an invalidation for each command.
            sends: Sizes::send_queue(3 * depth, most),
            reads: 0,
            receives: depth + 1,
            receive_len: Completion::SIZE as u32,
            inline_len: Command::SIZE as u32,
        };
        let stores = Stores::new(group.device(), windows, spec)?;
        let seat = group.join(id.get_ref(), &stores.domain(), sizes, |pair| {
            let arrived = Vec::with_capacity(sizes.receives as usize);
            let commands = Commands::new(pair, stores, spec.depth);
            State { commands, arrived, failure: None, waker: None }.into()
        })?;
        Ok(Self { seat, id })
    }
}

/// The next event in the making of a connection, unless that has failed on this side of the peer.
async fn next_step<I: Id>(id: &Watched<Rc<I>>) -> io::Result<Event<I>> {
    match poll_fn(|cx| id.poll_read(cx, |id| id.next_event())).await? {
        Event::Failed(cause) => Err(cause),
        Event::DeviceGone => Err(io::Error::other("the device has been removed")),
        Event::Disconnected => Err(io::ErrorKind::ConnectionReset.into()),
        event => Ok(event),
    }
}

fn nothing_listens() -> Error {
    let cause = "nothing listens there; check the port, and that the target is running";
    error(ErrorKind::Unreachable, cause)
}

impl<I> Event<I> {
    fn into_accepted(self) -> Result<Self, Error> {
        let Self::Rejected(answer) = self else { return Ok(self) };
        Err(match ConnectReject::read_from_prefix(&answer) {
            Ok((ConnectReject { sts, .. }, _)) if sts.0 != 0 => {
                error(ErrorKind::Rejected, format!("the target refused the connection: {sts}"))
            }
            _ => nothing_listens(),
        })
    }
}

impl<V: Verbs> Link for Connection<V> {
    fn poll(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Result<Wake, Error> {
        let state = &mut *self.seat.member().borrow_mut();
        for (response, invalidated) in state.arrived.drain(..) {
            state.commands.conclude(&response, invalidated, queue).map_err(|fault| {
                error(ErrorKind::Protocol, format!("the target broke the protocol: {fault}"))
            })?;
        }
        while let Poll::Ready(event) = self.id.poll_read(cx, |id| id.next_event()) {
            let cause = match event {
                Ok(Event::Disconnected) => "the target closed the connection".into(),
                Ok(Event::DeviceGone) => "the RDMA device has been removed".into(),
                Ok(Event::Failed(cause)) | Err(cause) => format!("the connection broke: {cause}"),
                Ok(_) => continue,
            };
            return Err(error(ErrorKind::Disconnected, cause));
        }
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        state.waker = Some(cx.waker().clone());
        state.commands.advance(queue).map(|()| Wake::OnEvent).map_err(|cause| {
            error(ErrorKind::Disconnected, format!("the RDMA device failed: {cause}"))
        })
    }

    fn poll_close(&mut self, _: &mut Context<'_>, _: &mut Queue) -> Poll<()> {
        self.id.get_ref().disconnect();
        Poll::Ready(())
    }
}
