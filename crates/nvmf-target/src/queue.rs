//! One connection's commands, from arrival to response, whatever the transport.
//!
//! A transport feeds commands to [`Queue::receive`], polls the queue, carries out the [`Work`] that
//! it asks for, and then sends each [`Queue::next_response`]. A command goes through those of these
//! stages that it needs: waiting for memory, fetching its data, running, and responding.

mod admin;
mod applicant;
mod auth;
mod connect;
mod desertion;
mod failure;
mod flush_erase;
mod fused;
mod heap;
mod inbox;
mod mail;
mod memory;
mod meter;
mod namespaces;
mod nvm;
mod requests;
mod reservation;
mod share;
mod thrift;

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::hint::cold_path;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Instant;

use nvme_spec::fabrics::SQHD_DISABLED;
use nvme_spec::{Command, Completion, Sgl, Status};
use reactor_runtime::internal::Clock;
use reactor_runtime::time::{self, Sleep};

use self::auth::Authentication;
use self::connect::Connecting;
use self::inbox::{Done, Inbox};
use self::memory::Memory;
pub use self::memory::Payload;
use self::meter::Meter;
use self::namespaces::Namespaces;
use self::requests::Requests;
use self::share::Charge;
use crate::connection::Admission;
use crate::controller::Membership;
use crate::limits::{CONNECT_TIMEOUT, MAX_EVENT_REQUESTS};
use crate::observe::{CloseReason, Wait};
use crate::signal::Mail;

/// Names a command while it is in a queue. It is less than the queue's depth and a few.
pub type Tag = u16;

/// A command's data, as its transport found it.
#[derive(Debug)]
pub enum Data {
    /// It came with the command, in a buffer from [`Queue::inline_buffer`].
    Inline(Payload),
    /// The host has this many bytes to fetch, or room for this many.
    Remote(usize),
    /// Its description is wrong, or it arrived damaged.
    Invalid(Status),
}

/// Something for the transport to do.
#[derive(Debug)]
#[expect(missing_docs, reason = "the variants say it")]
pub enum Work {
    /// Fill `payload` from the host, and pass it to [`Queue::fetched`]. `sgl` is the command's.
    Fetch { tag: Tag, cid: u16, sgl: Sgl, payload: Payload },
    /// Send `payload` and then `completion`, and call [`Queue::retire`].
    Respond { completion: Completion, sgl: Sgl, payload: Option<Payload> },
}

/// The host has sent more commands than its queue holds.
#[derive(Clone, Copy, Debug)]
pub struct Overrun;

enum Role {
    Unconnected,
    Connecting(Connecting),
    Admin(Membership),
    Io(Membership),
}

impl Role {
    fn member(&self) -> Option<&Membership> {
        match self {
            Self::Admin(member) | Self::Io(member) => Some(member),
            Self::Unconnected | Self::Connecting(_) => None,
        }
    }

    #[inline]
    fn io_member(&self) -> &Membership {
        match self {
            Self::Io(member) => member,
            _ => unreachable!("only an I/O queue runs I/O commands"),
        }
    }
}

/// The target's end of a submission and completion queue pair.
pub struct Queue {
    requests: Requests,
    work: VecDeque<Work>,
    /// Commands whose response has not left the transport.
    outstanding: usize,
    /// Commands that a disk or a task has.
    running: usize,
    entries: u16,
    /// SQHD. Commands leave the submission queue as they arrive.
    head: u16,
    flow_control: bool,
    inbox: Rc<Inbox>,
    memory: Memory,
    max_transfer: usize,
    namespaces: Namespaces,
    /// The first half of a fused pair, if it was the latest command.
    unpaired: Option<Tag>,
    event_requests: Vec<Tag>,
    /// By role: for Connect, for Keep Alive, or for the second half of a fused pair.
    deadline: Option<Sleep>,
    /// Until then, Keep Alives do not prove that the host is there.
    doubted_until: Option<Instant>,
    opened: Instant,
    authentication: Option<Box<Authentication>>,
    meter: Meter,
    // These go last, since others take their going to mean that all the above has.
    role: Role,
    connection: Admission,
}

impl Queue {
    /// A queue that awaits Connect, on the reactor that `connection` names.
    pub fn new(mut connection: Admission) -> Self {
        let (memory, opened) = (Memory::new(), Clock::current().read());
        connection.await_connect(opened);
        Self {
            requests: Requests::default(),
            work: VecDeque::new(),
            outstanding: 0,
            running: 0,
            entries: 2,
            head: 0,
            flow_control: true,
            inbox: Rc::default(),
            max_transfer: connection.listener.limits().transfer_with(memory.pool()),
            memory,
            namespaces: Namespaces::default(),
            unpaired: None,
            event_requests: Vec::new(),
            deadline: Some(time::sleep(CONNECT_TIMEOUT)),
            doubted_until: None,
            opened,
            authentication: None,
            meter: Meter::new(),
            role: Role::Unconnected,
            connection,
        }
    }

    /// Whether the host has turned off SQ flow control, and so needs no SQHD.
    #[inline]
    pub fn flow_control_is_off(&self) -> bool {
        !self.flow_control
    }

    /// Whether commands that arrive now would only pile up. A transport that owes the queue no
    /// fetch should stop receiving.
    #[inline]
    pub fn is_congested(&self) -> bool {
        self.memory.is_congested()
    }

    /// Whether the host's data should be received straight into its buffers, whatever that costs.
    #[inline]
    pub fn wants_zero_copy(&self) -> bool {
        matches!(&self.role, Role::Io(member) if member.subsystem.0.zero_copy.load(Relaxed))
    }

    /// Room for the `len` bytes that come in `command`'s capsule, or `None` if it may not have so
    /// many. This never waits.
    #[inline]
    pub fn inline_buffer(&mut self, command: &Command, len: usize) -> Option<Payload> {
        let for_io = matches!(self.role, Role::Io(_)) && !command.is_fabrics();
        let limit = if for_io {
            self.connection.listener.limits().in_capsule_len
        } else {
            nvme_spec::tcp::ADMIN_IN_CAPSULE_LEN
        };
        if len > limit {
            return None;
        }
        let pooled =
            if for_io && nvm::stores_its_data(command) { self.memory.try_take(len) } else { None };
        Some(match pooled {
            Some((buf, charge)) => Payload::pooled(buf, charge),
            None => Payload::on_heap(vec![0; len]),
        })
    }

    /// Takes the host's next command.
    #[inline(always)]
    pub fn receive(&mut self, command: &Command, data: Data) -> Result<(), Overrun> {
        if self.outstanding >= usize::from(self.entries) + MAX_EVENT_REQUESTS {
            cold_path();
            return Err(Overrun);
        }
        self.outstanding += 1;
        self.head = if self.head + 1 >= self.entries { 0 } else { self.head + 1 };
        let tag = self.requests.insert(command, self.meter.now());
        match self.role {
            Role::Io(_) => self.begin_io(tag, command, data),
            Role::Admin(_) => self.begin_admin(tag, data),
            Role::Unconnected | Role::Connecting(_) => self.begin_connect(tag, data),
        }
        Ok(())
    }

    /// Answers a [`Work::Fetch`].
    pub fn fetched(&mut self, tag: Tag, payload: Result<Payload, Status>) {
        if self.command(tag).is_fabrics() {
            self.fabrics_data_arrived(tag, payload);
        } else {
            self.data_arrived(tag, payload);
        }
    }

    /// The next thing for the transport to do.
    #[inline]
    pub fn next_work(&mut self) -> Option<Work> {
        self.work.pop_front()
    }

    /// What [`Work::Respond`] would hold for the next command that a disk has carried out. That is
    /// nearly every command, so its response is made only now, and is never stored.
    ///
    /// After each poll a transport must take all the work, and then all of these. In any other order
    /// SQHD could go back.
    #[inline(always)]
    pub fn next_response(&mut self) -> Option<(Completion, &Sgl, Option<Payload>)> {
        debug_assert!(self.work.is_empty());
        let Some((tag, io)) = self.inbox.take_success() else {
            self.meter.end_batch();
            if let Role::Io(_) = self.role {
                self.meter.counters.set_in_flight(self.requests.len());
            }
            return None;
        };
        self.running -= 1;
        Some(self.io_succeeded(tag, io))
    }

    /// Says that `count` responses no longer hold anything, before the host can have seen them.
    #[inline]
    pub fn retire(&mut self, count: usize) {
        self.outstanding -= count;
    }

    /// Acts on whatever has happened, which may make work. When it is ready, the connection must
    /// close. It must always be polled by the same task, and again after commands have been received.
    ///
    /// `host_has_left` is seldom called. It asks the kernel or the device, not a cached state.
    #[inline]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        host_has_left: impl Fn() -> bool,
    ) -> Poll<CloseReason> {
        self.meter.end_batch();
        if self.connection.signal.is_raised()
            && let Some(reason) = self.read_mail(cx, host_has_left)
        {
            return Poll::Ready(reason);
        }
        self.poll_connecting(cx);
        if self.authentication.is_some()
            && let Poll::Ready(reason) = self.poll_authentication(cx)
        {
            return Poll::Ready(reason);
        }
        self.collect(cx);
        while let Poll::Ready((tag, granted)) = self.memory.poll_grant(cx) {
            self.memory_granted(tag, granted);
        }
        if self.deadline.as_mut().is_some_and(|deadline| Pin::new(deadline).poll(cx).is_ready()) {
            self.deadline = None;
            match self.role {
                Role::Io(_) => self.abandon_unpaired(),
                Role::Admin(_) => return Poll::Ready(CloseReason::KeepAliveExpired),
                _ => return Poll::Ready(CloseReason::ConnectTimeout),
            }
        }
        Poll::Pending
    }

    /// Drops the commands that have not started. The future waits for those that have, and until it
    /// is done the same host's new I/O queues are held back, so that no old write lands on a new one.
    pub fn close(
        mut self,
        reason: CloseReason,
        detail: &dyn fmt::Display,
    ) -> impl Future<Output = ()> + use<> {
        let reason = self.abandon_authentication(reason);
        self.connection.signal.close(reason);
        self.memory.stop_waiting();
        self.work.clear();
        match &self.role {
            Role::Admin(member) => member.controller.disconnect(CloseReason::AdminQueueLost),
            Role::Connecting(_) => self.role = Role::Unconnected,
            Role::Unconnected | Role::Io(_) => {}
        }
        self.record_end(reason, detail);
        poll_fn(move |cx| {
            // Answers any errands, and lets a removed namespace go while another's disk is slow.
            let Mail { inquiries, .. } = self.connection.signal.collect(cx.waker());
            self.namespaces = Namespaces::default();
            self.meter.end_batch();
            self.collect(cx);
            self.work.clear();
            while self.next_response().is_some() {}
            if let Role::Io(_) = self.role {
                self.meter.counters.set_in_flight(self.running);
            }
            self.answer(inquiries, true);
            if self.running == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
    }

    #[inline]
    fn collect(&mut self, cx: &mut Context<'_>) {
        self.inbox.watch(cx);
        while let Some((tag, done)) = self.inbox.take() {
            self.running -= 1;
            match done {
                Done::Disk(result) => self.disk_done(tag, result),
                Done::Status(status, result) => self.respond(tag, status, result, None),
                Done::Refused(status) => self.fail(tag, status),
                Done::Trouble(status, cause) => {
                    self.cannot_run(&cause);
                    self.fail(tag, status);
                }
            }
        }
    }

    /// Has a task carry out the command.
    fn run_task(&mut self, tag: Tag, task: impl Future<Output = Done> + 'static) {
        self.requests[tag].wait = Wait::Disk;
        self.running += 1;
        let inbox = self.inbox.clone();
        reactor_runtime::spawn(async move { inbox.put(tag, task.await) }).detach();
    }

    #[inline]
    fn command(&self, tag: Tag) -> &Command {
        &self.requests[tag].command
    }

    fn fetch(&mut self, tag: Tag, payload: Payload) {
        self.requests[tag].wait = Wait::Host;
        let Command { cid, dptr: sgl, .. } = *self.command(tag);
        self.work.push_back(Work::Fetch { tag, cid: cid.get(), sgl, payload });
    }

    #[inline(never)]
    fn respond(&mut self, tag: Tag, status: Status, result: u64, payload: Option<Payload>) {
        let (completion, &sgl, _) = self.conclude(tag, status, result);
        self.work.push_back(Work::Respond { completion, sgl, payload });
    }

    /// Ends a command, and returns its response, its SGL, and the charge for a buffer that a disk had.
    #[inline(always)]
    fn conclude(
        &mut self,
        tag: Tag,
        status: Status,
        result: u64,
    ) -> (Completion, &Sgl, Option<Charge>) {
        let (request, charge) = self.requests.remove(tag);
        let mut sqid = 0;
        if let Role::Io(member) = &self.role {
            sqid = member.qid;
            self.meter.count(request, status);
        }
        let mut completion = Completion::new(request.command.cid.get(), status).with_result(result);
        completion.sqhd.set(if self.flow_control { self.head } else { SQHD_DISABLED });
        completion.sqid.set(sqid);
        (completion, &request.command.dptr, charge)
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("peer", &self.connection.peer).finish_non_exhaustive()
    }
}
