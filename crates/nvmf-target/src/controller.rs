//! A controller: one host's association with a subsystem, shared by its queues on any reactors.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use nvme_spec::event::{AsyncEvent, config};
use nvme_spec::identify::NamespaceList;
use nvme_spec::log::ErrorEntry;
use nvme_spec::register::{Cc, ShutdownStatus};
use nvme_spec::{Command, Nqn, Status};

use crate::admin::{AnaLog, Notifications};
use crate::limits::ERROR_LOG_ENTRIES;
use crate::listener::Listener;
use crate::namespace::{Namespace, Stamp};
use crate::observe::CloseReason;
use crate::signal::Signal;
use crate::subsystem::Subsystem;
use crate::sync::lock;

pub(crate) struct Controller {
    pub(crate) id: u16,
    pub(crate) host: Nqn,
    pub(crate) host_id: [u8; 16],
    pub(crate) listener: Listener,
    /// Each of its queues that waits for the pool holds a further reference.
    pub(crate) pool_waits: Arc<()>,
    state: Mutex<State>,
}

pub(crate) struct State {
    /// By queue id. A queue stays here until its I/O has ended.
    pub(crate) queues: BTreeMap<u16, Arc<Signal>>,
    pub(crate) cc: Cc,
    pub(crate) shutdown: ShutdownStatus,
    /// Counts resets, so that a shutdown that one overtook does not complete.
    pub(crate) resets: u64,
    pub(crate) fatal: bool,
    pub(crate) keep_alive_ms: u32,
    pub(crate) settings: Settings,
    pub(crate) errors: VecDeque<ErrorEntry>,
    pub(crate) error_count: u64,
    /// By NSID, when another host last aborted its commands.
    pub(crate) aborted: BTreeMap<u32, Stamp>,
}

/// What a reset puts back to its default.
#[derive(Default)]
pub(crate) struct Settings {
    /// Set by the first Number of Queues.
    pub(crate) granted_queues: Option<u16>,
    pub(crate) event_config: u32,
    /// Features that are only remembered, by feature id.
    pub(crate) remembered: BTreeMap<u8, u32>,
    /// It stops growing once it has more than the log can list.
    pub(crate) changed_namespaces: BTreeSet<u32>,
    pub(crate) ana_log: AnaLog,
    pub(crate) notifications: Notifications,
    notices: [Delivery; Notice::ALL.len()],
}

/// A kind of event. Each has a log that says more.
#[derive(Clone, Copy)]
pub(crate) enum Notice {
    Namespaces,
    Ana,
    Discovery,
    Reservation,
}

impl Notice {
    const ALL: [Self; 4] = [Self::Namespaces, Self::Ana, Self::Discovery, Self::Reservation];

    /// The event, if the host has asked for it with `config`.
    fn event(self, config: u32) -> Option<AsyncEvent> {
        let (bit, event) = match self {
            Self::Namespaces => (config::NAMESPACE_ATTRIBUTE, AsyncEvent::NAMESPACE_CHANGED),
            Self::Ana => (config::ANA_CHANGE, AsyncEvent::ANA_CHANGED),
            Self::Discovery => (config::DISCOVERY_LOG_CHANGE, AsyncEvent::DISCOVERY_CHANGED),
            // It has a mask of its own, which keeps it out of the log too.
            Self::Reservation => return Some(AsyncEvent::RESERVATION_LOG_AVAILABLE),
        };
        (config & bit != 0).then_some(event)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Delivery {
    #[default]
    None,
    Due,
    /// No more of its kind are sent until the host has read the log.
    Sent,
}

impl State {
    fn is_alive(&self) -> bool {
        self.queues.get(&0).is_some_and(|admin| !admin.is_closing())
    }

    /// Whether commands that the host has given up on may still be running.
    pub(crate) fn is_draining(&self) -> bool {
        self.io_queues().any(|queue| queue.is_closing() || !self.is_alive())
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.is_alive() && self.cc.en() && self.shutdown == ShutdownStatus::NONE && !self.fatal
    }

    pub(crate) fn io_queues(&self) -> impl Iterator<Item = &Arc<Signal>> {
        self.queues.range(1..).map(|(_, signal)| signal)
    }

    pub(crate) fn max_qid(&self, listener: &Listener) -> u16 {
        self.settings.granted_queues.unwrap_or(listener.limits().io_queues)
    }

    pub(crate) fn close_io_queues(&self, reason: CloseReason) {
        self.io_queues().for_each(|queue| queue.close(reason));
    }

    pub(crate) fn notify(&mut self, notice: Notice) {
        let delivery = &mut self.settings.notices[notice as usize];
        if *delivery == Delivery::None {
            *delivery = Delivery::Due;
            self.queues.get(&0).into_iter().for_each(|admin| admin.raise());
        }
    }

    /// The host is reading the log of `notice` with `command`. Call this before the log is made, so
    /// that a later change brings a new notice.
    pub(crate) fn acknowledge(&mut self, notice: Notice, command: &Command) {
        if !command.rae() {
            self.settings.notices[notice as usize] = Delivery::None;
        }
    }

    /// An event to report now, of a kind that the host has asked for.
    pub(crate) fn take_event(&mut self) -> Option<AsyncEvent> {
        let Settings { notices, event_config, .. } = &mut self.settings;
        Notice::ALL.into_iter().zip(notices).find_map(|(notice, delivery)| {
            let event = notice.event(*event_config).filter(|_| *delivery == Delivery::Due)?;
            *delivery = Delivery::Sent;
            Some(event)
        })
    }
}

impl Controller {
    pub(crate) fn new(
        id: u16,
        host: Nqn,
        host_id: [u8; 16],
        listener: Listener,
        keep_alive_ms: u32,
    ) -> Self {
        let state = State {
            queues: BTreeMap::new(),
            cc: Cc::new(),
            shutdown: ShutdownStatus::NONE,
            resets: 0,
            fatal: false,
            keep_alive_ms,
            settings: Settings::default(),
            errors: VecDeque::new(),
            error_count: 0,
            aborted: BTreeMap::new(),
        };
        Self { id, host, host_id, listener, pool_waits: Arc::default(), state: Mutex::new(state) }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(crate) fn disconnect(&self, reason: CloseReason) {
        self.state().queues.values().for_each(|queue| queue.close(reason));
    }

    pub(crate) fn alert_io_queues(&self) {
        self.state().io_queues().for_each(|queue| queue.raise());
    }

    pub(crate) fn note_namespace_change(&self, nsid: u32) {
        let mut state = self.state();
        if state.settings.changed_namespaces.len() <= NamespaceList::CAPACITY {
            state.settings.changed_namespaces.insert(nsid);
        }
        state.notify(Notice::Namespaces);
    }

    /// Enters a disk's failure in the error log, and says whether it is the first.
    pub(crate) fn log_error(&self, qid: u16, command: &Command, status: Status) -> bool {
        let mut state = self.state();
        state.error_count += 1;
        let entry = ErrorEntry {
            error_count: state.error_count.into(),
            sqid: qid.into(),
            cid: command.cid,
            status_phase: status.to_wire().into(),
            parameter_location: u16::MAX.into(),
            lba: command.slba().into(),
            nsid: command.nsid,
            ..ErrorEntry::default()
        };
        state.errors.truncate(ERROR_LOG_ENTRIES - 1);
        state.errors.push_front(entry);
        state.error_count == 1
    }
}

/// One queue's place in a controller. The controller goes with its last queue.
pub(crate) struct Membership {
    pub(crate) subsystem: Subsystem,
    pub(crate) controller: Arc<Controller>,
    pub(crate) qid: u16,
}

impl Membership {
    /// Whether its coming and going is that of a host. Discovery does both too often to be news.
    pub(crate) fn is_news(&self) -> bool {
        self.qid == 0 && !self.subsystem.0.nqn.is_discovery()
    }

    /// The namespace, if this host sees it.
    pub(crate) fn namespace(&self, nsid: u32) -> Option<Arc<Namespace>> {
        self.subsystem.namespace_for(&self.controller.host, nsid)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let mut subsystem = self.subsystem.state();
        let mut controller = self.controller.state();
        controller.queues.remove(&self.qid);
        if self.qid == 0 {
            controller.close_io_queues(CloseReason::AdminQueueLost);
        }
        if controller.queues.is_empty() {
            subsystem.controllers.remove(&self.controller.id);
        }
        drop((controller, subsystem));
        self.subsystem.0.departures.notify(usize::MAX);
    }
}
