//! Changing the target's configuration under load, and changing it back.

use std::rc::Rc;
use std::time::Duration;

use bdev_core::{Disk, NullDisk, RateLimits};
use nvmf_target::AnaState;
use nvmf_target::NamespaceOptions;
use reactor_runtime::time;

use crate::journal::Journal;
use crate::pattern::BLOCK;
use crate::plan::{Fault, one_in, pick};
use crate::port::Port;
use crate::server::{SPARE_NSID, Server};
use crate::storage::{CLUSTER_BLOCKS, Top};
use crate::world::{TARGET_CORES, World};

/// What a change is about. Only one at a time is about the same thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Spare,
    Namespace(usize),
    Size(usize),
    Snapshot(usize),
    Limits(usize),
    Listener(usize),
    Host(usize),
}

#[derive(Debug)]
enum Change {
    ToggleSpare,
    RemoveNamespace,
    Grow,
    Snapshot(String),
    Limit(RateLimits),
    RemoveListener,
    CloseListener,
    /// For one group, or for all.
    Ana(Option<u32>, AnaState),
    RemoveHost(String),
}

impl World {
    /// Starts a change that is undone after `duration`, and says whether it could.
    pub(crate) fn change(&mut self, fault: Fault, duration: Duration) -> bool {
        let (server, port, rng) = (self.server(), self.draw_port(), &mut self.rng);
        let (index, host) = (rng.usize(..server.stacks.len()), rng.usize(..self.hosts.len()));
        let (subject, change) = match fault {
            Fault::AddNamespace => (Subject::Spare, Change::ToggleSpare),
            Fault::RemoveNamespace => (Subject::Namespace(index), Change::RemoveNamespace),
            Fault::Grow if matches!(server.stacks[index].top, Top::Array(_)) => return false,
            Fault::Grow => (Subject::Size(index), Change::Grow),
            Fault::Snapshot => {
                (Subject::Snapshot(0), Change::Snapshot(format!("s{}", rng.u64(..))))
            }
            Fault::Qos => {
                let mut limits = RateLimits::default();
                match rng.u8(..3) {
                    0 => limits.ios = 500,
                    1 => limits.write_ios = 200,
                    _ => limits.bytes = 4 << 20,
                }
                (Subject::Limits(index), Change::Limit(limits))
            }
            Fault::RemoveListener => (Subject::Listener(port), Change::RemoveListener),
            Fault::CloseListener => (Subject::Listener(port), Change::CloseListener),
            Fault::Ana => {
                use AnaState::{Inaccessible, NonOptimized};
                let group = one_in(rng, 3).then_some(index as u32 + 1);
                let state = pick(rng, &[Inaccessible, Inaccessible, NonOptimized]);
                (Subject::Listener(port), Change::Ana(group, state))
            }
            Fault::RemoveHost => {
                (Subject::Host(host), Change::RemoveHost(self.plan.hosts[host].name.clone()))
            }
            _ => unreachable!("{fault:?} is no change"),
        };
        if !server.changing.borrow_mut().insert(subject) {
            return false;
        }
        self.journal.record(format_args!("{change:?} of {subject:?}"));
        let operator =
            Operator { server, ports: self.ports.clone(), journal: self.journal.clone() };
        let task = self.sim.spawn(self.rng.usize(TARGET_CORES), async move {
            operator.carry_out(subject, change, duration).await;
            operator.journal.record(format_args!("{subject:?} is settled"));
            operator.journal.prolong_by(Duration::ZERO);
            operator.server.changing.borrow_mut().remove(&subject);
        });
        task.detach();
        true
    }
}

struct Operator {
    server: Rc<Server>,
    ports: Rc<[Port]>,
    journal: Journal,
}

impl Operator {
    async fn carry_out(&self, subject: Subject, change: Change, duration: Duration) {
        let Server { target, subsystem, listeners, stacks, .. } = &*self.server;
        // What comes before the wait may have taken a while.
        let wait = || {
            self.journal.prolong_by(duration);
            time::sleep(duration)
        };
        match (subject, change) {
            (_, Change::ToggleSpare) => {
                if subsystem.remove_namespace(SPARE_NSID).await.is_err() {
                    let disk = Disk::new("spare", NullDisk::new(BLOCK as u32, 8)).unwrap();
                    subsystem
                        .add_namespace_with(&disk, &NamespaceOptions::new().nsid(SPARE_NSID))
                        .unwrap();
                }
            }
            (Subject::Namespace(index), _) => {
                let nsid = index as u32 + 1;
                subsystem.remove_namespace(nsid).await.unwrap();
                wait().await;
                subsystem
                    .add_namespace_with(&stacks[index].disk, &NamespaceOptions::new().nsid(nsid))
                    .unwrap();
            }
            (Subject::Size(index), _) => {
                let blocks = stacks[index].disk.info().blocks + CLUSTER_BLOCKS;
                match &stacks[index].top {
                    Top::Volume(_, own) => _ = self.judge(own.resize(blocks * BLOCK as u64).await),
                    _ => stacks[index].disk.grow(blocks).await.unwrap(),
                }
            }
            (Subject::Snapshot(index), Change::Snapshot(name)) => {
                let Top::Volume(_, volume) = &stacks[index].top else { unreachable!() };
                if let Some(snapshot) = self.judge(volume.snapshot(&name).await) {
                    wait().await;
                    self.judge(snapshot.delete().await);
                }
            }
            (Subject::Limits(index), Change::Limit(limits)) => {
                stacks[index].disk.set_rate_limits(limits);
                self.journal.hold_for(duration);
                wait().await;
                stacks[index].disk.set_rate_limits(RateLimits::default());
            }
            (Subject::Listener(port), change) => {
                let mut listener = listeners.borrow()[port].clone();
                if let Change::Ana(group, state) = change {
                    subsystem.set_ana_state(&listener, group, state).await.unwrap();
                    wait().await;
                    return subsystem
                        .set_ana_state(&listener, None, AnaState::Optimized)
                        .await
                        .unwrap();
                } else if let Change::CloseListener = change {
                    listener.close().await;
                    wait().await;
                    listener = self.ports[port].listen(target).await;
                    listeners.borrow_mut()[port] = listener.clone();
                } else {
                    assert!(subsystem.remove_listener(&listener));
                    wait().await;
                }
                subsystem.add_listener(&listener).unwrap();
            }
            (_, Change::RemoveHost(name)) => {
                subsystem.disallow_host(&name).unwrap();
                wait().await;
                subsystem.allow_host(&name).unwrap();
            }
            (subject, change) => unreachable!("{change:?} is not about {subject:?}"),
        }
    }

    /// A change to a volume may fail only if its drive has.
    fn judge<T>(&self, result: Result<T, bdev_lvol::Error>) -> Option<T> {
        let may_fail = self.journal.has_struck(Fault::DiskError);
        result.inspect_err(|error| assert!(may_fail, "with no cause, {error}")).ok()
    }
}
