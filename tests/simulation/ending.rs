//! After the last fault: everything must work again, and then leave nothing behind.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bdev_sim::Drive;
use dma_buffer::Pool;
use reactor_runtime::time;

use crate::history::LATCH;
use crate::host::Host;
use crate::journal::Effect;
use crate::plan::{Fault, Layer};
use crate::port::Port;
use crate::request::{Action, RECOVERY};
use crate::server::Server;
use crate::world::{HOST_CORES, TARGET_CORES, World};

/// A store whose commit has failed this often is read-only until it is opened again.
const COMMIT_ATTEMPTS: u64 = 3;
/// A host that is quick to fail may yet find connections that broke while it was idle.
const ROUNDS: usize = 5;
/// The longest that a host pauses before it reconnects, or a listener before it takes up an adapter.
const BACKOFF: Duration = Duration::from_secs(1);

impl World {
    pub(crate) fn recover(&mut self) {
        self.run_until("the faults' end", |world| !world.has_agenda() && world.load.is_done());
        let server = self.server();
        self.run_until("the changes' end", |_| server.changing.borrow().is_empty());
        drop(server);
        self.ports.iter().filter_map(Port::tcp).for_each(|network| network.mend());
        self.storages.iter().for_each(|it| it.drives.borrow().iter().for_each(Drive::mend));
        let first = &self.storages[0];
        if first.layer == Layer::Volume && first.weakest().mishaps().failed >= COMMIT_ATTEMPTS {
            self.crash(false);
            self.journal.strike(Fault::Kill, Duration::ZERO, false);
            self.boot(false);
        }
        for index in 0..self.hosts.len() {
            let rounds = if self.hosts[index].plan.is_patient() { 1 } else { ROUNDS };
            let mut round = |round| {
                self.wait(if round == 0 { Duration::ZERO } else { BACKOFF });
                // Each move to another reactor takes a reconnection, which may outlast its limit.
                let stays = round > 0 && self.is_short_of_queues(index);
                self.serves(index, if stays { 0..1 } else { HOST_CORES })
            };
            assert!((0..rounds).any(&mut round), "without faults, requests still fail");
        }
        self.server().check_disconnects(&self.journal);
    }

    /// Whether a host can read and write all its disks, once it knows how things stand.
    fn serves(&mut self, index: usize, cores: Range<usize>) -> bool {
        let (mut host, server) = (self.hosts[index].clone(), self.server());
        self.run("a host to catch up", HOST_CORES, catch_up(host.clone(), server));
        if host.has_given_up() {
            assert!(host.plan.reconnect_for.is_some(), "a patient host has given up");
            self.journal.see(Effect::HostGaveUp);
            self.journal.allow_reconnecting();
            self.run("a host to leave", HOST_CORES, host.detach());
            self.wait(BACKOFF);
            host = self.attach(index);
            self.hosts[index] = host.clone();
        }
        let at_first: usize = self.plan.hosts.iter().map(|host| host.ports.len()).sum();
        let is_new = |it: &nvme_host::Controller| usize::from(it.info().id) > at_first;
        self.journal.see_if(host.controllers.iter().any(is_new), Effect::Reconnected);
        (0..host.disks.len()).all(|namespace| {
            let end = host.disks[namespace].info().blocks;
            let work = [(Action::Read, 0..end), (Action::Write, LATCH + 1..LATCH + 2)];
            work.into_iter().all(|(action, blocks)| {
                let request = self.request(&host, namespace, action, blocks);
                self.run("a request", cores.clone(), request.run())
            })
        })
    }

    pub(crate) fn wind_down(&mut self) {
        for host in std::mem::take(&mut self.hosts) {
            self.run("a host to leave", HOST_CORES, host.detach());
        }
        let server = self.server();
        self.run_until("the target to forget its hosts", |_| server.target.connection_count() == 0);
        assert_eq!(
            server.subsystem.controller_count(),
            0,
            "a controller has outlived its connections"
        );
        for (cores, pool) in [(HOST_CORES, &self.host_pool), (TARGET_CORES, &self.target_pool)]
            .map(|(cores, pool)| (cores, pool.clone()))
        {
            self.run("the pool", cores, take_whole(pool));
        }

        let (storages, journal) = (self.storages.clone(), self.journal.clone());
        self.run("the target to stop", TARGET_CORES, async move {
            server.target.shutdown().await.expect("the target stops");
            for (storage, stack) in storages.iter().zip(&server.stacks) {
                let now = storage.history.borrow_mut().tick();
                storage.history.borrow_mut().flushed(now);
                storage.audit("the disk at the end", &stack.disk).await;
                assert_eq!(stack.disk.claimed_by(), None, "a disk is still claimed");
                stack.close(&journal).await;
            }
        });
        // Stopping has flushed.
        for (storage, stack) in self.storages.iter().zip(&self.server().stacks) {
            storage.crash(Some(&mut self.rng));
            storage.check_medium(&storage.weakest(), 0..stack.disk.info().blocks);
        }
        self.server = None;
        self.run_until("the networks to empty", |world| world.ports.iter().all(Port::is_empty));
        self.ports.iter().for_each(|port| port.check_verbs(&self.journal));
    }

    pub(crate) fn end(self) {
        let pools = [self.host_pool.clone(), self.target_pool.clone()];
        drop(self);
        assert_eq!(pools.map(|pool| pool.usage().in_use), [0; 2], "buffers outlive the reactors");
    }
}

async fn catch_up(host: Rc<Host>, server: Rc<Server>) {
    let (deadline, mut pause) = (time::now() + RECOVERY, Duration::from_millis(2));
    while let Some(what) = host.ignorance(&server.namespaces()).filter(|_| !host.has_given_up()) {
        assert!(time::now() < deadline, "a host does not catch up with the target: {what}");
        time::sleep(pause).await;
        pause *= 2;
    }
}

/// That also empties the reactors' caches.
async fn take_whole(pool: Pool) {
    let whole = time::timeout(Duration::from_secs(1), pool.alloc(pool.usage().budget)).await;
    assert!(whole.is_ok_and(|buf| buf.is_ok()), "a buffer has leaked: {pool:?}");
}
