//! Noticing what has gone, retrying whatever is missing, and looking for new drives.

use std::sync::Weak;
use std::time::Duration;

use tokio::task::JoinSet;

use crate::control::{Control, Shared, Stage};
use crate::methods::{disks, hosts, listeners, remote};
use crate::state::{Live, Presence, Source, State};

const PERIOD: Duration = Duration::from_secs(1);

/// What one attempt is for. Each runs by itself, so that a server that does not answer holds up
/// nothing else.
#[derive(Clone, PartialEq)]
enum Job {
    Disk(String),
    /// A controller's name, and its path's serial number.
    Path(String, u64),
    Scan,
    /// A subsystem's NQN, and its host's.
    Keys(String, String),
    Port(nvme_spec::Portal),
}

pub(crate) async fn run(control: Weak<Shared>) {
    let (mut attempts, mut under_way, mut was_saved) = (JoinSet::new(), Vec::new(), true);
    loop {
        tokio::time::sleep(PERIOD).await;
        let Some(control) = control.upgrade().map(Control) else { return };
        while let Some(ended) = attempts.try_join_next() {
            under_way.retain(|job| ended.as_ref().ok() != Some(job));
        }
        let turn = control.0.changing.lock().await;
        if control.stage() == Stage::Stopped {
            return;
        }
        let saved = control.save_recipes().await;
        if let Some(error) = saved.as_ref().err().filter(|_| was_saved) {
            tracing::error!(%error, "cannot save which of a mirror's members are in sync");
        }
        was_saved = saved.is_ok();
        control.state().reconcile();
        control.start_jobs(&turn);
        for job in control.state().jobs() {
            if !under_way.contains(&job) {
                under_way.push(job.clone());
                attempts.spawn(attempt(control.clone(), job));
            }
        }
    }
}

async fn attempt(control: Control, job: Job) -> Job {
    match &job {
        Job::Disk(name) => disks::retry(&control, name).await,
        Job::Path(name, serial) => remote::retry(&control, name, *serial).await,
        Job::Scan => remote::hotplug::scan(&control).await,
        Job::Keys(nqn, host) => hosts::retry(&control, nqn, host).await,
        Job::Port(address) => listeners::retry(&control, *address).await,
    }
    job
}

/// Sets `live` to the outcome of an attempt, and logs it if it is news.
pub(crate) fn note<T>(kind: &str, name: &str, live: &mut Live<T>, outcome: Live<T>) {
    match (&*live, &outcome) {
        (Err(before), Err(reason)) if before == reason => {}
        (_, Err(reason)) => report_missing(kind, name, reason),
        (_, Ok(_)) => tracing::info!(kind, name, "no longer missing"),
    }
    *live = outcome;
}

pub(crate) fn report_missing(kind: &str, name: &str, reason: &str) {
    tracing::warn!(kind, name, reason, "missing; it is retried every second");
}

impl State {
    /// Brings the entries into line with the disks that are there. It is quick, and opens nothing.
    /// The caller holds `changing`.
    pub(crate) fn reconcile(&mut self) {
        let gone = self
            .disks
            .iter()
            .filter(|(_, entry)| entry.live.as_ref().is_ok_and(|disk| disk.is_removed()));
        for name in Vec::from_iter(gone.map(|(name, _)| name.clone())) {
            // A volume may have gone with its store.
            if self.disks.contains_key(&name) {
                self.lose_disk(&name, "it has been lost");
            }
        }
        for name in Vec::from_iter(self.controllers.keys().cloned()) {
            remote::follow(self, &name);
        }
        self.follow_layers();
        self.serve_returned_disks();
    }

    /// Closes a disk that stays in the configuration.
    pub(crate) fn lose_disk(&mut self, name: &str, reason: &str) {
        self.lose_layers(name);
        let (registry, owned) = (self.registry.clone(), name.to_owned());
        tokio::spawn(async move { registry.remove(&owned).await });
        let export = self
            .exports
            .get(name)
            .and_then(|(nqn, nsid)| self.subsystems.get_mut(nqn)?.namespaces.get_mut(nsid));
        if let Some(namespace) = export.filter(|namespace| namespace.presence == Presence::Served) {
            namespace.presence = Presence::Lost;
        }
        match self.disks.get_mut(name) {
            Some(entry) if matches!(entry.source, Source::Spelled { .. } | Source::Custom) => {
                note("disk", name, &mut entry.live, Err(reason.into()))
            }
            _ => drop(self.disks.remove(name)),
        }
    }

    pub(crate) fn serve_returned_disks(&mut self) {
        let mut outcomes = Vec::new();
        for (nqn, subsystem) in &self.subsystems {
            for (&nsid, entry) in
                subsystem.namespaces.iter().filter(|(_, entry)| entry.presence != Presence::Served)
            {
                outcomes.push((nqn.clone(), nsid, self.serve(&subsystem.live, nsid, entry)));
            }
        }
        for (nqn, nsid, outcome) in outcomes {
            let Some(subsystem) = self.subsystems.get_mut(&nqn) else { continue };
            let Some(entry) = subsystem.namespaces.get_mut(&nsid) else { continue };
            match (outcome, &mut entry.presence) {
                (Ok(()), presence) => {
                    *presence = Presence::Served;
                    subsystem.update_availability();
                }
                (Err(reason), Presence::Awaited(before)) if *before != reason => {
                    report_missing("namespace", &format!("{nsid} of {nqn}"), &reason);
                    *before = reason;
                }
                _ => {}
            }
        }
    }

    fn jobs(&self) -> Vec<Job> {
        let disks = self
            .disks
            .iter()
            .filter(|(_, entry)| entry.live.is_err())
            .map(|(name, _)| Job::Disk(name.clone()));
        let paths = self.controllers.iter().flat_map(|(name, entry)| {
            entry.lost_paths().map(|serial| Job::Path(name.clone(), serial))
        });
        let ports = self
            .ports
            .iter()
            .filter(|(_, port)| port.live.is_err())
            .map(|(&address, _)| Job::Port(address));
        let keys = self.hosts().filter(|(.., keys)| keys.is_err());
        let keys = keys.map(|(nqn, host, _)| Job::Keys(nqn.clone(), host.clone()));
        disks
            .chain(paths)
            .chain(keys)
            .chain(ports)
            .chain(self.hotplug.enabled.then_some(Job::Scan))
            .collect()
    }
}
