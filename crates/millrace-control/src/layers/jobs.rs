//! Examining, assembling and opening in the background. Each job reads its disks without the turn, so
//! one that does not answer holds up nothing else, and takes the turn only to apply what it has found.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::MutexGuard;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::{Finding, assemble, custom, examine};
use crate::control::{Control, Stage, lock};
use crate::state::State;

/// How long an array waits for disks that are being examined, in case they are its members too.
const STRAGGLERS: Duration = Duration::from_secs(2);
/// How often a call that waits for others' jobs looks at them.
const LOOK_AGAIN: Duration = Duration::from_millis(5);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Disk(String),
    Array(String),
}

/// What is being worked on, and since when.
#[derive(Clone, Default)]
pub(crate) struct Busy(Arc<Mutex<HashMap<Subject, Instant>>>);

/// Keeps other jobs off its subject.
pub(crate) struct Hold(Busy, Subject);

impl Busy {
    pub(crate) fn hold(&self, subject: Subject) -> Option<Hold> {
        let mut all = lock(&self.0);
        (!all.contains_key(&subject)).then(|| {
            all.insert(subject.clone(), Instant::now());
            Hold(self.clone(), subject)
        })
    }

    /// As [`hold`](Self::hold), once the job that has `subject` has ended. Jobs end in a turn of
    /// their own, so the caller must not have it.
    pub(crate) async fn wait_for(self, subject: Subject) -> Hold {
        loop {
            match self.hold(subject.clone()) {
                Some(hold) => return hold,
                None => sleep(LOOK_AGAIN).await,
            }
        }
    }

    pub(crate) fn has(&self, subject: &Subject) -> bool {
        lock(&self.0).contains_key(subject)
    }

    fn expects_findings(&self) -> bool {
        let is_fresh = |since: &Instant| since.elapsed() < STRAGGLERS;
        lock(&self.0).iter().any(|(own, since)| matches!(own, Subject::Disk(_)) && is_fresh(since))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.0.0).remove(&self.1);
    }
}

/// Jobs that are under way, each of which may start more. Dropping it leaves them running.
#[derive(Default)]
pub(crate) struct Jobs(Vec<JoinHandle<Jobs>>);

impl Jobs {
    pub(crate) async fn finish(mut self) {
        while let Some(job) = self.0.pop() {
            // It is cancelled only with the whole runtime.
            self.0.extend(job.await.unwrap_or_default().0);
        }
    }
}

impl State {
    fn disks_to_examine(&self) -> Vec<String> {
        let is_due = |name: &&String| match self.layers.findings.get(*name) {
            Some(Finding::Trouble { next_try, .. }) if *next_try > Instant::now() => false,
            _ => self.open_disk(name).is_some_and(|disk| {
                !disk.is_removed()
                    && disk.claimed_by().is_none()
                    && self.layers.user_of(name).is_none()
            }),
        };
        self.layers.offered.iter().chain(self.records.marked()).filter(is_due).cloned().collect()
    }

    fn arrays_to_tend(&self) -> Vec<String> {
        let is_new = |disk: &String| {
            matches!(self.layers.findings.get(disk), Some(Finding::Member { is_new: true, .. }))
        };
        let due =
            self.layers.arrays.iter().filter(|(name, entry)| match (&entry.live, &entry.recipe) {
                (Ok(array), _) => {
                    !array.disk().is_removed()
                        && self.layers.members_of(name).iter().any(|(disk, _)| is_new(disk))
                }
                (Err(_), Some(recipe)) if !recipe.absent(self).is_empty() => false,
                (Err(wait), _) => wait.next_try <= Instant::now(),
            });
        due.map(|(name, _)| name.clone()).collect()
    }
}

impl Control {
    /// Starts the jobs that are due.
    pub(crate) fn start_jobs(&self, _turn: &MutexGuard<'_, ()>) -> Jobs {
        let (mut state, mut jobs) = (self.state(), Vec::new());
        if self.0.options.dry_run || self.stage() == Stage::Stopped {
            return Jobs(jobs);
        }
        let busy = state.layers.busy.clone();
        for name in state.disks_to_examine() {
            if let Some(disk) = state.open_disk(&name).cloned()
                && let Some(hold) = busy.hold(Subject::Disk(name.clone()))
            {
                let is_offered = state.layers.offered.remove(&name);
                jobs.push(tokio::spawn(examine::run(self.clone(), disk, is_offered, hold)));
            }
        }
        // The rest were put to use before their turn came.
        state.layers.offered.retain(|name| busy.has(&Subject::Disk(name.clone())));
        for name in state.custom_to_open() {
            if let Some(hold) = busy.hold(Subject::Disk(name.clone())) {
                let serial = state.disks[&name].serial;
                jobs.push(tokio::spawn(custom::reopen(self.clone(), name, serial, hold)));
            }
        }
        for name in state.arrays_to_tend().into_iter().filter(|_| !busy.expects_findings()) {
            if let Some(hold) = busy.hold(Subject::Array(name.clone())) {
                jobs.push(tokio::spawn(assemble::tend(self.clone(), name, hold)));
            }
        }
        Jobs(jobs)
    }

    /// Ends a job: lists and serves what it has brought, and starts whatever follows from that.
    pub(crate) fn follow_up(&self, turn: &MutexGuard<'_, ()>, hold: Hold) -> Jobs {
        drop(hold);
        if self.stage() != Stage::Stopped {
            self.state().reconcile();
        }
        self.start_jobs(turn)
    }

    /// Does the jobs that are due, and waits until none is under way.
    pub(crate) async fn settle(&self) {
        loop {
            let jobs = self.start_jobs(&self.0.changing.lock().await);
            jobs.finish().await;
            let turn = self.0.changing.lock().await;
            if lock(&self.state().layers.busy.0).is_empty() {
                return;
            }
            drop(turn);
            sleep(LOOK_AGAIN).await;
        }
    }

    /// As [`settle`](Self::settle), when no more disks are coming: arrays go on without the members
    /// that they can safely do without.
    pub(crate) async fn settle_for_good(&self) {
        let lose_patience = || {
            let (mut state, now, mut any) = (self.state(), Instant::now(), false);
            for entry in state.layers.arrays.values_mut().filter(|own| own.can_tell_it_is_current())
            {
                if let Some(wait) = entry.live.as_mut().err().filter(|wait| wait.degrade_at > now) {
                    (wait.degrade_at, wait.next_try, any) = (now, now, true);
                }
            }
            any
        };
        self.settle().await;
        while lose_patience() {
            self.settle().await;
        }
    }
}
