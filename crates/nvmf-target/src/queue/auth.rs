//! DH-HMAC-CHAP on a queue: after its Connect, and again whenever its host wants.
//!
//! The Connect of a host that has keys is answered at once, but carried out only when the host has
//! proved itself, before the transaction's last command ends. Until then the queue belongs to no
//! controller, so a stranger who gives that host's name holds nothing and disturbs nobody.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use nvme_auth::internal::{Agreed, Lane, Overloaded, Parties, Progress, Verifier};
use nvme_spec::fabrics::ConnectResult;
use nvme_spec::{Direction, Status};
use reactor_runtime::time::{self, Sleep};

use super::applicant::{Applicant, Refusal, Screened};
use super::memory::Payload;
use super::meter::log;
use super::{Data, Queue, Tag};
use crate::controller::Membership;
use crate::limits::{AUTHENTICATION_TIMEOUT, FAILURE_LINGER, MAX_AUTHENTICATION_LEN};
use crate::observe::{CloseReason, RefusalCause};
use crate::sync::lock;

type Pending<T> = Pin<Box<dyn Future<Output = T>>>;

/// A transaction under way, or one that has failed.
pub(super) struct Authentication {
    parties: Parties,
    /// The Connect that waits for it, if the queue is new and it has yet to be carried out.
    applicant: Option<Applicant>,
    stage: Stage,
    deadline: Sleep,
}

enum Stage {
    /// It awaits the host's next command.
    Idle(Verifier),
    /// The transport is getting a message.
    Fetching(Verifier),
    /// A helper thread has that.
    Computing(Tag, Pending<Result<Verifier, Overloaded>>),
    /// The Connect is being carried out. The last command, and the data for it, wait.
    Joining(Tag, Option<Payload>, Pending<Result<Membership, Refusal>>),
    /// The host may fetch the reason before the connection closes.
    Failed(Verifier),
    /// Commands get this status until the connection closes.
    Refused(Status),
}

impl Authentication {
    fn take_stage(&mut self) -> Stage {
        mem::replace(&mut self.stage, Stage::Refused(Status::COMMAND_SEQUENCE_ERROR.with_dnr()))
    }

    fn has_failed(&self) -> bool {
        matches!(self.stage, Stage::Failed(_) | Stage::Refused(_))
    }
}

impl Queue {
    /// Answers the Connect of a host that must authenticate.
    pub(super) fn demand_authentication(
        &mut self,
        tag: Tag,
        applicant: Applicant,
        Screened { parties, cntlid }: Screened,
    ) {
        self.deadline = None;
        self.authentication = Some(self.new_transaction(parties, Some(applicant)));
        self.size_as_asked(tag);
        let result = ConnectResult::new().with_cntlid(cntlid).with_atr(true);
        self.respond(tag, Status::SUCCESS, result.into_bits().into(), None);
    }

    fn new_transaction(
        &self,
        parties: Parties,
        applicant: Option<Applicant>,
    ) -> Box<Authentication> {
        let keys = match (&applicant, self.role.member()) {
            (Some(applicant), _) => applicant.keys.clone(),
            (None, member) => member.and_then(|own| own.subsystem.state().keys_of(&parties.host)),
        };
        let algorithms = lock(&self.connection.target.0.algorithms).clone();
        let stage = Stage::Idle(Verifier::new(parties.clone(), keys, algorithms));
        let deadline = time::sleep(AUTHENTICATION_TIMEOUT);
        Box::new(Authentication { parties, applicant, stage, deadline })
    }

    /// Takes an Authentication Send or Receive, on a queue whose Connect has been answered.
    #[cold]
    pub(super) fn begin_authentication(&mut self, tag: Tag, data: Data) {
        let command = *self.command(tag);
        let sends = command.direction() == Direction::HostToController;
        let len = command.authentication_len().map_or(0, |len| len as usize);
        let fault = match &data {
            // The host is not to blame, and may send it again.
            Data::Invalid(damaged @ Status::TRANSIENT_TRANSPORT_ERROR) => {
                return self.fail(tag, *damaged);
            }
            _ if !(1..=MAX_AUTHENTICATION_LEN).contains(&len) => Some(Status::INVALID_FIELD),
            Data::Invalid(status) => Some(*status),
            Data::Inline(_) if !sends => Some(Status::INVALID_SGL_TYPE),
            Data::Inline(message) if message.len() == len => None,
            Data::Remote(offered) if *offered == len => None,
            _ => Some(Status::INVALID_SGL_LENGTH),
        };
        let mut auth = self.authentication.take().unwrap_or_else(|| {
            let member = self.role.member().expect("a new queue's Connect began a transaction");
            let (host, subsystem) =
                (member.controller.host.clone(), member.subsystem.0.nqn.clone());
            self.new_transaction(Parties { host, subsystem }, None)
        });
        auth.stage = match (auth.take_stage(), data) {
            (Stage::Idle(_), _) if let Some(status) = fault => {
                let detail = format!("authentication failed: a command was malformed: {status}");
                let cause = RefusalCause::AuthenticationFailed;
                self.turn_away(&mut auth, tag, Refusal::new(cause, status.with_dnr(), detail))
            }
            (Stage::Idle(verifier), Data::Inline(message)) => {
                self.take_message(&mut auth, tag, verifier, message)
            }
            (Stage::Idle(verifier), _) if sends => {
                self.fetch(tag, Payload::on_heap(vec![0; len]));
                Stage::Fetching(verifier)
            }
            (Stage::Idle(mut verifier), _) => {
                let message = verifier.give(len).map(|message| padded(message, len));
                self.end_command(&mut auth, tag, verifier, message)
            }
            (Stage::Failed(mut verifier), _) => {
                match (!sends && fault.is_none()).then(|| verifier.give(len)).flatten() {
                    Some(reason) => {
                        self.respond(tag, Status::SUCCESS, 0, Some(padded(reason, len)))
                    }
                    None => self.fail(tag, Status::COMMAND_SEQUENCE_ERROR),
                }
                Stage::Failed(verifier)
            }
            (Stage::Refused(status), _) => {
                self.respond(tag, status, 0, None);
                Stage::Refused(status)
            }
            (busy, _) => {
                let detail = "authentication failed: it sent a command before its last had ended";
                let status = Status::COMMAND_SEQUENCE_ERROR.with_dnr();
                if let Stage::Computing(earlier, _) | Stage::Joining(earlier, ..) = busy {
                    self.respond(earlier, status, 0, None);
                }
                let refusal = Refusal::new(RefusalCause::AuthenticationFailed, status, detail);
                self.turn_away(&mut auth, tag, refusal)
            }
        };
        self.keep(auth);
    }

    /// Takes the data that [`begin_authentication`](Self::begin_authentication) asked for.
    #[cold]
    pub(super) fn message_arrived(&mut self, tag: Tag, message: Result<Payload, Status>) {
        let Some(mut auth) = self.authentication.take() else {
            return self.fail(tag, Status::COMMAND_SEQUENCE_ERROR);
        };
        auth.stage = match (auth.take_stage(), message) {
            (Stage::Fetching(verifier), Ok(message)) => {
                self.take_message(&mut auth, tag, verifier, message)
            }
            (Stage::Fetching(verifier), Err(status)) => {
                self.fail(tag, status);
                Stage::Idle(verifier)
            }
            (ended, _) => {
                self.fail(tag, Status::COMMAND_SEQUENCE_ERROR);
                ended
            }
        };
        self.keep(auth);
    }

    fn take_message(
        &mut self,
        auth: &mut Authentication,
        tag: Tag,
        mut verifier: Verifier,
        message: Payload,
    ) -> Stage {
        if !verifier.is_slow(&message) {
            verifier.take(&message);
            return self.end_command(auth, tag, verifier, None);
        }
        let lane = if auth.applicant.is_some() { Lane::strangers() } else { Lane::trusted() };
        let message = message.to_vec();
        let job = lane.run(move || {
            verifier.take(&message);
            verifier
        });
        Stage::Computing(tag, Box::pin(job))
    }

    /// Acts on what a command has done to `verifier`. `data` is what it gave a Receive.
    fn end_command(
        &mut self,
        auth: &mut Authentication,
        tag: Tag,
        verifier: Verifier,
        data: Option<Payload>,
    ) -> Stage {
        match verifier.progress() {
            Progress::Unfinished => {}
            Progress::Succeeded(agreed) => {
                self.note_success(agreed);
                if let Some(applicant) = auth.applicant.take() {
                    return Stage::Joining(tag, data, Box::pin(applicant.join()));
                }
            }
            Progress::Failed(failure) => {
                let detail = format!("authentication failed: {failure}");
                self.note_failure(auth, RefusalCause::AuthenticationFailed, detail);
                match self.command(tag).direction() {
                    Direction::ControllerToHost if data.is_none() => {
                        self.fail(tag, Status::INVALID_FIELD);
                    }
                    _ => self.respond(tag, Status::SUCCESS, 0, data),
                }
                return Stage::Failed(verifier);
            }
        }
        self.respond(tag, Status::SUCCESS, 0, data);
        Stage::Idle(verifier)
    }

    /// Puts a transaction back, unless it has succeeded.
    fn keep(&mut self, auth: Box<Authentication>) {
        self.authentication = match &auth.stage {
            Stage::Idle(verifier) if matches!(verifier.progress(), Progress::Succeeded(_)) => None,
            _ => Some(auth),
        };
    }

    /// When it is ready, the connection must close.
    #[cold]
    pub(super) fn poll_authentication(&mut self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        let Some(mut auth) = self.authentication.take() else { return Poll::Pending };
        if let Stage::Computing(tag, job) = &mut auth.stage
            && let (tag, Poll::Ready(outcome)) = (*tag, job.as_mut().poll(cx))
        {
            auth.stage = match outcome {
                Ok(verifier) => self.end_command(&mut auth, tag, verifier, None),
                // Not with a failure message, after which Linux would not try again.
                Err(cause) => {
                    self.turn_away(&mut auth, tag, Refusal::busy(RefusalCause::Busy, cause))
                }
            };
        }
        if let Stage::Joining(tag, data, joining) = &mut auth.stage
            && let (tag, Poll::Ready(outcome)) = (*tag, joining.as_mut().poll(cx))
        {
            match outcome {
                Ok(member) => {
                    self.admit(member);
                    self.respond(tag, Status::SUCCESS, 0, data.take());
                    return Poll::Pending;
                }
                Err(refusal) => auth.stage = self.turn_away(&mut auth, tag, refusal),
            }
        }
        if Pin::new(&mut auth.deadline).poll(cx).is_pending() {
            self.keep(auth);
            return Poll::Pending;
        }
        if !auth.has_failed() {
            let seconds = AUTHENTICATION_TIMEOUT.as_secs();
            let detail = format!("it did not finish authenticating within {seconds} seconds");
            self.report_refusal_of(&auth, RefusalCause::AuthenticationUnfinished, detail);
            // What the host proved earlier still holds.
            if self.role.member().is_some() && matches!(auth.stage, Stage::Idle(_)) {
                return Poll::Pending;
            }
        }
        Poll::Ready(CloseReason::Unauthenticated)
    }

    /// Drops the transaction of a connection that closes for `reason`, and gives the real reason.
    pub(super) fn abandon_authentication(&mut self, reason: CloseReason) -> CloseReason {
        match self.authentication.take() {
            Some(auth) if auth.has_failed() => return CloseReason::Unauthenticated,
            Some(auth) if auth.applicant.is_some() && reason == CloseReason::HostClosed => {
                let detail =
                    "it must authenticate, but left without doing so; does it have its key?";
                self.report_refusal_of(
                    &auth,
                    RefusalCause::AuthenticationUnfinished,
                    detail.into(),
                );
            }
            _ => {}
        }
        reason
    }

    fn turn_away(&mut self, auth: &mut Authentication, tag: Tag, refusal: Refusal) -> Stage {
        self.note_failure(auth, refusal.cause, refusal.detail);
        self.respond(tag, refusal.status, refusal.result.into(), None);
        Stage::Refused(refusal.status)
    }

    fn note_failure(&self, auth: &mut Authentication, cause: RefusalCause, detail: String) {
        self.report_refusal_of(auth, cause, detail);
        auth.deadline = time::sleep(FAILURE_LINGER);
    }

    fn report_refusal_of(&self, auth: &Authentication, cause: RefusalCause, detail: String) {
        let Parties { host, subsystem } = auth.parties.clone();
        self.report_refusal((Some(subsystem), Some(host)), cause, detail);
    }

    fn note_success(&self, agreed: Agreed) {
        *lock(&self.connection.signal.authenticated) = Some(agreed);
        let (hash, group) = (agreed.hash.to_string(), agreed.group.to_string());
        match self.role.member() {
            member @ Some(Membership { qid: 0, .. }) => {
                log!(info, self.connection, member, hash, group, "a host has authenticated again");
            }
            member => {
                log!(debug, self.connection, member, hash, group, "a queue has authenticated")
            }
        }
    }
}

/// Hosts may take a transfer that is shorter than their buffer for a failure.
fn padded(mut message: Vec<u8>, len: usize) -> Payload {
    message.resize(len, 0);
    Payload::on_heap(message)
}
