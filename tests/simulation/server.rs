//! One life of the target, from a start to a crash or the end.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use nvmf_target::internal::{CloseReason, report};
use nvmf_target::{Listener, NamespaceOptions, Subsystem, SubsystemOptions, Target};
use reactor_runtime::Handle;

use crate::changes::Subject;
use crate::journal::{Effect, Journal};
use crate::port::Port;
use crate::storage::{Stack, Storage};

pub(crate) const SUBSYSTEM: &str = "nqn.2026-12.com.example:simulated";
/// The namespace that comes and goes, and that nobody uses.
pub(crate) const SPARE_NSID: u32 = 4;

pub(crate) struct Server {
    pub(crate) target: Target,
    pub(crate) subsystem: Subsystem,
    /// By port.
    pub(crate) listeners: RefCell<Vec<Listener>>,
    /// By NSID, from 1.
    pub(crate) stacks: Vec<Stack>,
    /// What the changes that are under way are about.
    pub(crate) changing: RefCell<BTreeSet<Subject>>,
}

pub(crate) struct Machine {
    pub(crate) reactors: Vec<Handle>,
    pub(crate) ports: Rc<[Port]>,
    pub(crate) storages: Rc<[Storage]>,
    pub(crate) hosts: Vec<String>,
}

impl Server {
    pub(crate) async fn boot(machine: Machine, is_new: bool) -> Self {
        let target = Target::new(&machine.reactors);
        let options = SubsystemOptions::new().max_nsid(SPARE_NSID);
        let subsystem = target.add_subsystem(SUBSYSTEM, &options).unwrap();
        let mut stacks = Vec::new();
        for storage in machine.storages.iter() {
            let stack = storage.open(is_new).await;
            if !is_new {
                storage.audit("the disk after a crash", &stack.disk).await;
            }
            subsystem
                .add_namespace_with(&stack.disk, &NamespaceOptions::new().nsid(storage.nsid))
                .unwrap();
            stacks.push(stack);
        }
        machine.hosts.iter().for_each(|host| subsystem.allow_host(host).unwrap());
        let mut listeners = Vec::new();
        for port in machine.ports.iter() {
            subsystem.add_listener(listeners.push_mut(port.listen(&target).await)).unwrap();
        }
        let (listeners, changing) = (listeners.into(), RefCell::default());
        Self { target, subsystem, listeners, stacks, changing }
    }

    /// Each NSID and its size.
    pub(crate) fn namespaces(&self) -> Vec<(u32, u64)> {
        let all = self.subsystem.namespaces();
        all.iter().map(|(nsid, disk)| (*nsid, disk.info().blocks)).collect()
    }

    /// No connection may have ended without a cause. Call it before the hosts leave.
    pub(crate) fn check_disconnects(&self, journal: &Journal) {
        for (reason, count) in report(&self.target).disconnects {
            let is_excused = match reason {
                CloseReason::ProtocolError | CloseReason::HostTerminated => {
                    journal.saw(Effect::BitFlipped)
                }
                _ => journal.may_reconnect(),
            };
            assert!(count == 0 || is_excused, "with no cause, a connection ended because {reason}");
        }
    }
}
