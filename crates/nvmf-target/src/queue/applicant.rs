//! Judging a Connect, and giving its queue a place in a controller.
//!
//! Hosts give up for good on a refusal that says not to retry, so only faults of their own say so.

use std::sync::Arc;

use nvme_auth::Keys;
use nvme_auth::internal::Parties;
use nvme_spec::fabrics::{CNTLID_DYNAMIC, Connect, ConnectData, InvalidParameter};
use nvme_spec::{Nqn, NqnError, Status};
use reactor_runtime::time;

use crate::connection::Admission;
use crate::controller::{Controller, Membership};
use crate::keys::Guard;
use crate::limits::FENCE_TIMEOUT;
use crate::listener::Listener;
use crate::observe::RefusalCause::{self, *};
use crate::signal::{Errand, Signal};
use crate::subsystem::{self, Subsystem};
use crate::sync::{lock, until};
use crate::target::Target;

pub(super) struct Refusal {
    pub(super) cause: RefusalCause,
    pub(super) status: Status,
    pub(super) result: u32,
    pub(super) detail: String,
}

impl Refusal {
    pub(super) fn new(cause: RefusalCause, status: Status, detail: impl ToString) -> Self {
        Self { cause, status, result: 0, detail: detail.to_string() }
    }

    pub(super) fn busy(cause: RefusalCause, detail: impl ToString) -> Self {
        Self::new(cause, Status::CONNECT_CONTROLLER_BUSY, detail)
    }

    fn parameter(which: InvalidParameter, detail: impl ToString) -> Self {
        let status = Status::CONNECT_INVALID_PARAMETERS;
        Self { result: which.into_bits(), ..Self::new(InvalidParameters, status, detail) }
    }

    fn because(self, cause: RefusalCause) -> Self {
        Self { cause, ..self }
    }

    fn for_good(self) -> Self {
        Self { status: self.status.with_dnr(), ..self }
    }
}

/// A Connect whose host must first authenticate.
pub(super) struct Screened {
    pub(super) parties: Parties,
    /// What to answer with.
    pub(super) cntlid: u16,
}

pub(super) struct Applicant {
    connect: Connect,
    data: ConnectData,
    target: Target,
    listener: Listener,
    signal: Arc<Signal>,
    /// What the host must have authenticated with before [`join`](Self::join).
    pub(super) keys: Option<Keys>,
    /// The id that it has been told meanwhile. It is not held, or strangers could use them all up.
    promised: Option<u16>,
}

impl Applicant {
    pub(super) fn new(connection: &Admission, connect: Connect, data: ConnectData) -> Self {
        Self {
            connect,
            data,
            target: connection.target.clone(),
            listener: connection.listener.clone(),
            signal: connection.signal.clone(),
            keys: None,
            promised: None,
        }
    }

    /// Finds out whether the host must authenticate, and touches none of its controllers.
    pub(super) fn screen(&mut self) -> Result<Option<Screened>, Refusal> {
        let (subsystem, host) = self.find()?;
        let mut state = subsystem.state();
        self.keys = state.keys_of(&host);
        self.check_access(&subsystem, &state, &host)?;
        if self.keys.is_none() {
            return Ok(None);
        }
        let cntlid = match self.connect.qid.get() {
            0 => *self.promised.insert(next_cntlid(&subsystem, &mut state)?),
            _ => self.data.cntlid.get(),
        };
        Ok(Some(Screened { parties: Parties { host, subsystem: subsystem.0.nqn.clone() }, cntlid }))
    }

    /// The subsystem, and the host's name.
    fn find(&self) -> Result<(Subsystem, Nqn), Refusal> {
        let (name, host) = self.check().map_err(Refusal::for_good)?;
        let found = match name.is_discovery() {
            true => Some(self.target.0.discovery.clone()),
            false => lock(&self.target.0.subsystems).get(&name).cloned(),
        };
        let missing = || {
            Refusal::parameter(InvalidParameter::SUBNQN, format!("there is no subsystem {name}"))
                .because(UnknownSubsystem)
        };
        Ok((found.ok_or_else(missing)?, host))
    }

    pub(super) async fn join(self) -> Result<Membership, Refusal> {
        let (subsystem, host) = self.find()?;
        let qid = self.connect.qid.get();
        let controller = if qid == 0 {
            self.find_lost_controllers(&subsystem, &host).await?;
            self.create_controller(&subsystem, host)?
        } else {
            // If the wait runs out, the last attempt says why.
            let mut outcome = self.join_controller(&subsystem, &host);
            let settled = || {
                if matches!(outcome, Err(Obstacle::Passing(_))) {
                    outcome = self.join_controller(&subsystem, &host);
                }
                !matches!(outcome, Err(Obstacle::Passing(_)))
            };
            let _ = time::timeout(FENCE_TIMEOUT, until(&subsystem.0.departures, settled)).await;
            outcome.map_err(|(Obstacle::Passing(refusal) | Obstacle::Lasting(refusal))| refusal)?
        };
        Ok(Membership { subsystem, controller, qid })
    }

    /// The checks that depend on nothing but the command. Returns the subsystem's and the host's names.
    fn check(&self) -> Result<(Nqn, Nqn), Refusal> {
        let (connect, data) = (&self.connect, &self.data);
        if connect.recfmt != 0 {
            return Err(Refusal::new(
                InvalidParameters,
                Status::CONNECT_INCOMPATIBLE_FORMAT,
                "its record format is not 0",
            ));
        }
        let host = match Nqn::from_wire(&data.hostnqn) {
            // SPDK's `spdk_nvme_perf` gives no name. No list of hosts can hold this one.
            Err(NqnError::Empty) => Nqn::lenient("(unnamed)"),
            host => host,
        };
        let invalid = |which, whose, error| {
            Refusal::parameter(which, format!("the {whose} NQN is not valid: {error}"))
        };
        let names = (
            Nqn::from_wire(&data.subnqn)
                .map_err(|error| invalid(InvalidParameter::SUBNQN, "subsystem", error))?,
            host.map_err(|error| invalid(InvalidParameter::HOSTNQN, "host", error))?,
        );
        let limits = self.listener.limits();
        let most = if connect.qid == 0 { limits.admin_queue_depth } else { limits.queue_depth };
        if !(1..most).contains(&connect.sqsize_z.get()) {
            Err(Refusal::parameter(
                InvalidParameter::SQSIZE,
                format!("a queue must have from 2 to {most} entries"),
            ))
        } else if connect.qid == 0 && data.cntlid != CNTLID_DYNAMIC {
            Err(Refusal::parameter(InvalidParameter::CNTLID, "controllers are only made on demand"))
        } else if connect.qid != 0 && names.0.is_discovery() {
            Err(Refusal::parameter(
                InvalidParameter::QID,
                "a discovery controller has no I/O queues",
            ))
        } else {
            Ok(names)
        }
    }

    fn check_access(
        &self,
        subsystem: &Subsystem,
        state: &subsystem::State,
        host: &Nqn,
    ) -> Result<(), Refusal> {
        let (name, address) = (&subsystem.0.nqn, self.listener.address());
        if !name.is_discovery() && !state.listeners.contains(&self.listener) {
            Err(Refusal::parameter(
                InvalidParameter::SUBNQN,
                format!("{name} does not listen on {address}"),
            )
            .because(WrongListener))
        } else if !state.allows(host) {
            Err(Refusal::new(
                HostNotAllowed,
                Status::CONNECT_INVALID_HOST,
                format!("{name} does not allow host {host}"),
            )
            .for_good())
        } else if state.unavailable {
            Err(Refusal::busy(Unavailable, format!("{name} is not available")))
        } else {
            match state.guards.get(host) {
                Some(Guard::Missing) => {
                    Err(Refusal::busy(KeyMissing, format!("{name} lacks its keys for host {host}")))
                }
                Some(Guard::Keys(keys)) if self.keys.as_ref() != Some(keys) => {
                    Err(Refusal::busy(Busy, format!("the keys of host {host} have just changed")))
                }
                _ => Ok(()),
            }
        }
    }

    /// A host closes its old connections before it comes back, but a busy reactor may not have
    /// seen that yet, and would go on to run the writes that wait in them.
    async fn find_lost_controllers(
        &self,
        subsystem: &Subsystem,
        host: &Nqn,
    ) -> Result<(), Refusal> {
        let checks: Vec<_> = {
            let state = subsystem.state();
            self.check_access(subsystem, &state, host)?;
            let own = state.controllers.values().filter(|controller| controller.host == *host);
            let check = |controller: &Arc<Controller>| {
                let state = controller.state();
                state.io_queues().next()?;
                Some(state.queues.get(&0)?.ask(Errand::CheckHost))
            };
            own.filter_map(check).collect()
        };
        let all = async {
            for check in checks {
                check.await;
            }
        };
        let reason = "a reactor is too busy to say whether the host's other controllers are alive";
        let busy = |_| Refusal::busy(Busy, reason);
        time::timeout(FENCE_TIMEOUT, all).await.map_err(busy)
    }

    fn create_controller(
        &self,
        subsystem: &Subsystem,
        host: Nqn,
    ) -> Result<Arc<Controller>, Refusal> {
        let mut state = subsystem.state();
        self.check_access(subsystem, &state, &host)?;
        let id = match self.promised {
            Some(id)
                if state.controllers.contains_key(&id) || !subsystem.0.cntlids.contains(&id) =>
            {
                let reason = format!("controller id {id} was taken while it authenticated");
                return Err(Refusal::busy(ControllerLimit, reason));
            }
            Some(id) => id,
            None => next_cntlid(subsystem, &mut state)?,
        };
        let controller = Controller::new(
            id,
            host,
            self.data.hostid,
            self.listener.clone(),
            self.connect.kato.get(),
        );
        controller.state().queues.insert(0, self.signal.clone());
        Ok(state.controllers.entry(id).or_insert(Arc::new(controller)).clone())
    }

    fn join_controller(
        &self,
        subsystem: &Subsystem,
        host: &Nqn,
    ) -> Result<Arc<Controller>, Obstacle> {
        let (state, qid, id) = (subsystem.state(), self.connect.qid.get(), self.data.cntlid.get());
        self.check_access(subsystem, &state, host)?;
        // Hosts take this refusal as proof that the controller's last command has ended.
        let own = |controller: &&Arc<Controller>| controller.host == *host;
        let unknown = || {
            Refusal::parameter(
                InvalidParameter::CNTLID,
                format!("host {host} has no controller {id}"),
            )
            .because(NoController)
        };
        let controller = state.controllers.get(&id).filter(own).ok_or_else(unknown)?;
        if controller.listener != self.listener {
            let reason = format!("controller {id} came through another listener");
            return Err(Refusal::parameter(InvalidParameter::QID, reason).into());
        }
        // Some hosts give their identifier only on the admin queue.
        if ![controller.host_id, [0; 16]].contains(&self.data.hostid) {
            return Err(Refusal::parameter(
                InvalidParameter::HOSTID,
                "its host identifier has changed",
            )
            .for_good()
            .into());
        }
        // The host will now repeat the writes that it saw no answer to.
        let draining = |other: &Arc<Controller>| other.host == *host && other.state().is_draining();
        if state.controllers.values().any(draining) {
            let reason = format!("a disk has yet to finish the earlier commands of host {host}");
            return Err(Obstacle::Passing(Refusal::busy(Busy, reason)));
        }
        let mut registers = controller.state();
        if !registers.is_ready() {
            return Err(Refusal::new(
                NoController,
                Status::COMMAND_SEQUENCE_ERROR,
                format!("controller {id} is not enabled"),
            )
            .into());
        }
        let granted = registers.max_qid(&self.listener);
        if qid > granted {
            let reason = format!("queue {qid} is past the {granted} that were granted");
            return Err(Refusal::parameter(InvalidParameter::QID, reason).into());
        }
        // The host may have closed it, on a reactor that has yet to notice.
        if registers.queues.contains_key(&qid) {
            let reason = format!("controller {id} already has a queue {qid}");
            return Err(Obstacle::Passing(Refusal::new(
                Busy,
                Status::COMMAND_SEQUENCE_ERROR,
                reason,
            )));
        }
        registers.queues.insert(qid, self.signal.clone());
        Ok(controller.clone())
    }
}

/// Going round keeps a late I/O Connect for a dead controller from joining a new one.
fn next_cntlid(subsystem: &Subsystem, state: &mut subsystem::State) -> Result<u16, Refusal> {
    let (first, last) = subsystem.0.cntlids.clone().into_inner();
    let next = first.max(state.last_cntlid + 1);
    let id = (next..=last).chain(first..next).find(|id| !state.controllers.contains_key(id));
    state.last_cntlid =
        id.ok_or_else(|| Refusal::busy(ControllerLimit, "every controller id is in use"))?;
    Ok(state.last_cntlid)
}

enum Obstacle {
    /// It may go when a queue does.
    Passing(Refusal),
    Lasting(Refusal),
}

impl From<Refusal> for Obstacle {
    fn from(refusal: Refusal) -> Self {
        Self::Lasting(refusal)
    }
}
