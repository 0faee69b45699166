//! Connect, which makes a queue an admin queue of a new controller or an I/O queue of an old one.

use std::pin::Pin;
use std::task::{Context, Poll};

use nvme_spec::fabrics::{Connect, ConnectData, FabricsType, cattr};
use nvme_spec::{Nqn, Status};
use zerocopy::FromBytes;

use super::applicant::{Applicant, Refusal};
use super::memory::Payload;
use super::meter::log;
use super::{Data, Queue, Role, Tag};
use crate::connection::Admission;
use crate::controller::Membership;
use crate::observe::RefusalCause;

/// The subsystem's and the host's, if they are valid.
type Names = (Option<Nqn>, Option<Nqn>);

pub(super) struct Connecting {
    tag: Tag,
    names: Box<Names>,
    outcome: Pin<Box<dyn Future<Output = Result<Membership, Refusal>>>>,
}

impl Queue {
    #[cold]
    pub(super) fn begin_connect(&mut self, tag: Tag, data: Data) {
        let command = *self.command(tag);
        if self.authentication.is_some() && matches!(self.role, Role::Unconnected) {
            return match command.is_authentication() {
                true => self.begin_authentication(tag, data),
                false => self.fail(tag, Status::AUTHENTICATION_REQUIRED),
            };
        }
        if command.fabrics_type() != Some(FabricsType::CONNECT)
            || !matches!(self.role, Role::Unconnected)
        {
            return self.fail(tag, Status::COMMAND_SEQUENCE_ERROR);
        }
        let data = match data {
            Data::Inline(payload) => {
                ConnectData::read_from_bytes(&payload).map_err(|_| Status::INVALID_SGL_LENGTH)
            }
            Data::Remote(ConnectData::SIZE) => {
                return self.fetch(tag, Payload::on_heap(vec![0; ConnectData::SIZE]));
            }
            Data::Remote(_) => Err(Status::INVALID_SGL_LENGTH),
            Data::Invalid(status) => Err(status),
        };
        match data {
            Ok(data) => {
                let name = |field| Nqn::from_wire(field).ok();
                let names = Box::new((name(&data.subnqn), name(&data.hostnqn)));
                let mut applicant = Applicant::new(&self.connection, command.into(), data);
                match applicant.screen() {
                    Ok(Some(screened)) => self.demand_authentication(tag, applicant, screened),
                    Ok(None) => {
                        let outcome = Box::pin(applicant.join());
                        self.role = Role::Connecting(Connecting { tag, names, outcome });
                    }
                    Err(refusal) => self.refuse(tag, *names, refusal),
                }
            }
            Err(status) => self.fail(tag, status),
        }
    }

    #[cold]
    pub(super) fn fabrics_data_arrived(&mut self, tag: Tag, payload: Result<Payload, Status>) {
        match self.command(tag).is_authentication() {
            true => self.message_arrived(tag, payload),
            false => self.begin_connect(tag, payload.map_or_else(Data::Invalid, Data::Inline)),
        }
    }

    #[inline]
    pub(super) fn poll_connecting(&mut self, cx: &mut Context<'_>) {
        let Role::Connecting(Connecting { tag, outcome, .. }) = &mut self.role else { return };
        match (*tag, outcome.as_mut().poll(cx)) {
            (tag, Poll::Ready(outcome)) => self.finish_connect(tag, outcome),
            // This delay is not the host's.
            (_, Poll::Pending) => self.connection.end_wait_for_connect(),
        }
    }

    #[cold]
    fn finish_connect(&mut self, tag: Tag, outcome: Result<Membership, Refusal>) {
        let names = match std::mem::replace(&mut self.role, Role::Unconnected) {
            Role::Connecting(connecting) => *connecting.names,
            _ => (None, None),
        };
        match outcome {
            Ok(member) => {
                let cntlid = member.controller.id;
                self.size_as_asked(tag);
                self.admit(member);
                self.respond(tag, Status::SUCCESS, cntlid.into(), None);
            }
            Err(refusal) => {
                self.connection.await_connect(self.opened);
                self.refuse(tag, names, refusal);
            }
        }
    }

    fn refuse(&mut self, tag: Tag, names: Names, refusal: Refusal) {
        self.report_refusal(names, refusal.cause, refusal.detail);
        self.respond(tag, refusal.status, refusal.result.into(), None);
    }

    pub(super) fn report_refusal(
        &self,
        (subsystem, host): Names,
        cause: RefusalCause,
        detail: String,
    ) {
        let peer = self.connection.peer;
        tracing::warn!(
            host = host.as_ref().map(Nqn::as_str),
            subsystem = subsystem.as_ref().map(Nqn::as_str),
            %peer,
            reason = cause.label(),
            detail,
            "a Connect was refused"
        );
        self.connection.target.0.journal().note_refusal(cause, peer, (subsystem, host), detail);
    }

    /// Takes the size and the flow control of a Connect that is about to be answered with success.
    pub(super) fn size_as_asked(&mut self, tag: Tag) {
        let connect = Connect::from(*self.command(tag));
        (self.entries, self.head) = (connect.sqsize_z.get() + 1, 1);
        self.flow_control = connect.cattr & cattr::DISABLE_SQ_FLOW_CONTROL == 0;
    }

    /// Starts to serve the queue.
    pub(super) fn admit(&mut self, member: Membership) {
        self.connection.end_wait_for_connect();
        self.meter.enrol(&self.connection, &member);
        if member.is_news() {
            log!(info, self.connection, Some(&member), "a host has connected");
        } else {
            log!(debug, self.connection, Some(&member), "a queue has connected");
        }
        if member.qid == 0 {
            self.connection.discount();
            self.role = Role::Admin(member);
            self.restart_keep_alive();
        } else {
            let Admission { listener, target, .. } = &self.connection;
            let (buffers, reactors) = (listener.limits().buffers, target.0.reactors.len());
            self.memory.join(&member.controller, buffers, reactors);
            self.role = Role::Io(member);
            self.deadline = None;
        }
    }
}
