//! The commands of an admin queue, and those of them that outlast their arrival.

use std::time::Duration;

use nvme_spec::fabrics::FabricsType;
use nvme_spec::feature::FeatureId;
use nvme_spec::{AdminOpcode, Command, Fuse, Status};
use reactor_runtime::time;

use super::inbox::Done;
use super::memory::Payload;
use super::{Data, Queue, Role, Tag};
use crate::admin::{Context, Reply};
use crate::controller::Membership;
use crate::limits::{IDLE_TIMEOUT, KEEP_ALIVE_GRACE, MAX_EVENT_REQUESTS};
use crate::signal::Errand;

/// Abort's result when the command goes on.
const NOT_ABORTED: u64 = 1;
/// Logs are built on the heap, outside the budget. One longer than this must be tried again later,
/// unless it is among the queue's first `MAX_LONG_LOGS` outstanding commands.
const LONG_LOG: u64 = 64 << 10;
const MAX_LONG_LOGS: usize = 4;

impl Queue {
    fn admin_member(&self) -> &Membership {
        match &self.role {
            Role::Admin(member) => member,
            _ => unreachable!("only an admin queue runs admin commands"),
        }
    }

    #[cold]
    pub(super) fn begin_admin(&mut self, tag: Tag, data: Data) {
        let command = *self.command(tag);
        if command.is_authentication() {
            return self.begin_authentication(tag, data);
        }
        let timer = |queue: &Self| {
            let state = queue.admin_member().controller.state();
            (state.keep_alive_ms, state.resets)
        };
        let before = timer(self);
        match self.execute_admin(tag, &command, data) {
            Ok(Some(Reply { result, data })) => {
                let payload = (!data.is_empty()).then(|| Payload::on_heap(data));
                self.respond(tag, Status::SUCCESS, result, payload);
            }
            Ok(None) => {}
            Err(status) => self.fail(tag, status),
        }
        let after = timer(self);
        if after.1 != before.1 {
            // A reset ends them without a response.
            self.retire(self.event_requests.len());
            self.event_requests.drain(..).for_each(|tag| _ = self.requests.remove(tag));
        }
        if after != before || after.0 == 0 || command.admin_opcode() == AdminOpcode::KEEP_ALIVE {
            self.note_keep_alive(before.0);
            self.restart_keep_alive();
        }
        self.report_events();
    }

    /// `None` if the response comes later.
    fn execute_admin(
        &mut self,
        tag: Tag,
        command: &Command,
        data: Data,
    ) -> Result<Option<Reply>, Status> {
        let Membership { subsystem, controller, .. } = self.admin_member();
        let max_transfer = self.max_transfer;
        let context = Context { connection: &self.connection, subsystem, controller, max_transfer };
        let ready = controller.state().is_ready();
        let reply = match command.admin_opcode() {
            _ if command.fuse() != Fuse::NONE => return Err(Status::INVALID_FIELD),
            AdminOpcode::FABRICS => match command.fabrics_type() {
                Some(FabricsType::PROPERTY_GET) => Reply::result(context.get_property(command)?),
                Some(FabricsType::PROPERTY_SET) => {
                    context.set_property(command).map(|()| Reply::default())?
                }
                Some(FabricsType::CONNECT) => return Err(Status::COMMAND_SEQUENCE_ERROR),
                _ => return Err(Status::INVALID_OPCODE),
            },
            // In any state: after one failure, Linux sends no more.
            AdminOpcode::KEEP_ALIVE => Reply::default(),
            _ if !ready => return Err(Status::COMMAND_SEQUENCE_ERROR),
            AdminOpcode::ASYNC_EVENT_REQUEST if self.event_requests.len() == MAX_EVENT_REQUESTS => {
                return Err(Status::ASYNC_EVENT_LIMIT_EXCEEDED);
            }
            AdminOpcode::ASYNC_EVENT_REQUEST => {
                self.event_requests.push(tag);
                return Ok(None);
            }
            AdminOpcode::GET_LOG_PAGE
                if command.log_len() > LONG_LOG
                    && self.outstanding - self.event_requests.len() > MAX_LONG_LOGS =>
            {
                return Err(Status::COMMAND_INTERRUPTED);
            }
            AdminOpcode::SET_FEATURES
                if command.feature_id() == FeatureId::RESERVATION_PERSISTENCE =>
            {
                let change = context.set_persistence(command)?;
                self.run_change(tag, change);
                return Ok(None);
            }
            AdminOpcode::ABORT => {
                let queue = controller.state().queues.get(&command.abort_sqid()).cloned();
                let Some(queue) = queue else { return Ok(Some(Reply::result(NOT_ABORTED))) };
                let aborted = queue.ask(Errand::Abort(command.abort_cid()));
                self.run_task(tag, async {
                    Done::Status(Status::SUCCESS, if aborted.await { 0 } else { NOT_ABORTED })
                });
                return Ok(None);
            }
            _ => {
                let room = match data {
                    Data::Remote(room) => Ok(room),
                    Data::Inline(_) => Err(Status::INVALID_SGL_TYPE),
                    Data::Invalid(status) => Err(status),
                };
                context.execute(command, room)?
            }
        };
        Ok(Some(reply))
    }

    pub(super) fn restart_keep_alive(&mut self) {
        let member = self.admin_member();
        let state = member.controller.state();
        let timeout = match state.keep_alive_ms {
            0 if state.is_ready() && !member.subsystem.0.nqn.is_discovery() => None,
            0 => Some(IDLE_TIMEOUT),
            ms => Some(Duration::from_millis(ms.into()) + KEEP_ALIVE_GRACE),
        };
        drop(state);
        self.deadline = timeout.map(time::sleep);
    }

    pub(super) fn report_events(&mut self) {
        while !self.event_requests.is_empty() {
            let Some(event) = self.admin_member().controller.state().take_event() else { return };
            let tag = self.event_requests.remove(0);
            self.respond(tag, Status::SUCCESS, event.into_bits().into(), None);
        }
    }
}
