//! A target and a host, each on reactors of its own, all on the test's thread.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bdev_core::internal::Gate;
use bdev_core::{Disk, MallocDisk, NullDisk};
use dma_buffer::Pool;
use nvme_host::Controller;
use nvmf_rdma::internal::{Census, Profile, Sim, connector_on, listen_on};
use nvmf_rdma::{HostOptions, ListenOptions, MemoryKeys};
use nvmf_target::{Listener, Subsystem, SubsystemOptions, Target};
use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{Options, Reactor, Task};

pub(crate) const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
pub(crate) const ADDRESS: SocketAddr = SocketAddr::new(IP, 4420);
pub(crate) const NQN: &str = "nqn.2026-12.com.example:one";
pub(crate) const BLOCK: usize = 512;
pub(crate) const BLOCKS: u64 = 32 << 10;

pub(crate) struct Rig {
    pub(crate) sim: Sim,
    clock: VirtualClock,
    /// The host's is the first.
    reactors: RefCell<Vec<Reactor>>,
    pub(crate) pool: Pool,
    pub(crate) target: Target,
    pub(crate) subsystem: Subsystem,
    pub(crate) listener: Listener,
    pub(crate) gate: Gate,
}

/// A shared queue that is quick to make.
pub(crate) fn shared() -> ListenOptions {
    ListenOptions::new().shared_receive_queue(512)
}

pub(crate) fn unshared() -> ListenOptions {
    ListenOptions::new().shared_receive_queue(0)
}

pub(crate) fn null_disk() -> Disk {
    Disk::new("null", NullDisk::new(BLOCK as u32, BLOCKS)).unwrap()
}

pub(crate) fn roce_with(edit: impl FnOnce(&mut Profile)) -> Profile {
    let mut profile = Profile::roce();
    edit(&mut profile);
    profile
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Profile::roce(), &shared())
    }

    pub(crate) fn with(profile: Profile, options: &ListenOptions) -> Self {
        Self::on(1, profile, options)
    }

    pub(crate) fn on(reactors: usize, profile: Profile, options: &ListenOptions) -> Self {
        let (sim, clock, pool) =
            (Sim::new(IP, profile), VirtualClock::default(), Pool::new(32 << 20));
        let reactor = |pool| with_virtual_clock(&Options::new().pool(pool), &clock).unwrap();
        let mut all = vec![reactor(Pool::new(64 << 20))];
        all.extend((0..reactors).map(|_| reactor(pool.clone())));
        let target = Target::new(&Vec::from_iter(all[1..].iter().map(Reactor::handle)));
        let listener = all[1].enter(|| listen_on(sim.clone(), &target, ADDRESS, options)).unwrap();
        let ram = Disk::new("ram", MallocDisk::new(BLOCK as u32, BLOCKS).unwrap()).unwrap();
        let gate = Gate::new(ram, |_| ());
        let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new()).unwrap();
        subsystem.add_namespace(&Disk::new("gated", gate.clone()).unwrap()).unwrap();
        subsystem.allow_any_host(true);
        subsystem.add_listener(&listener).unwrap();
        Self { sim, clock, reactors: all.into(), pool, target, subsystem, listener, gate }
    }

    pub(crate) fn on_host<T>(&self, f: impl FnOnce() -> T) -> T {
        self.reactors.borrow()[0].enter(f)
    }

    pub(crate) fn on_target<T>(&self, f: impl FnOnce() -> T) -> T {
        self.reactors.borrow()[1].enter(f)
    }

    /// Ends the host's reactor without a word to anybody, and starts another.
    pub(crate) fn kill_host(&self) {
        self.reactors.borrow_mut()[0] = with_virtual_clock(&Options::new(), &self.clock).unwrap();
    }

    pub(crate) fn step(&self) -> bool {
        self.reactors.borrow().iter().fold(false, |worked, reactor| reactor.step() | worked)
    }

    /// Runs until nothing more happens without time passing.
    pub(crate) fn settle(&self) {
        let mut quiet = 0;
        for _ in 0..1_000_000 {
            quiet = if self.step() || self.sim.catch_up() { 0 } else { quiet + 1 };
            if quiet == 3 {
                return;
            }
        }
        panic!("it never settles");
    }

    pub(crate) fn pass(&self, time: Duration) {
        self.settle();
        self.clock.advance(time);
        self.settle();
    }

    /// Starts `future` on the host's reactor.
    pub(crate) fn start<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        self.on_host(|| reactor_runtime::spawn(future))
    }

    /// Time passes only while nothing else can happen.
    #[track_caller]
    pub(crate) fn join<T: 'static>(&self, task: Task<T>) -> T {
        for _ in 0..6000 {
            self.settle();
            if task.is_finished() {
                return self.on_host(|| futures_lite::future::block_on(task));
            }
            self.clock.advance(Duration::from_millis(20));
        }
        panic!("it did not finish in two minutes");
    }

    #[track_caller]
    pub(crate) fn finish<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        self.join(self.start(future))
    }

    pub(crate) fn try_attach(
        &self,
        at: SocketAddr,
        keys: MemoryKeys,
    ) -> Result<Controller, nvme_host::Error> {
        let connector = connector_on(self.sim.clone(), at, &HostOptions::new().memory_keys(keys));
        self.finish(async { Controller::connect(connector, NQN, &nvme_host::Options::new()).await })
    }

    pub(crate) fn attach(&self, keys: MemoryKeys) -> (Controller, Disk) {
        let controller = self.try_attach(ADDRESS, keys).unwrap();
        let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
        (controller, disk)
    }

    /// How many connections have ended for the reason with this label.
    pub(crate) fn ended(&self, label: &str) -> u64 {
        let report = nvmf_target::internal::report(&self.target);
        report.disconnects.iter().find(|(reason, _)| reason.label() == label).unwrap().1
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.gate.hold(false);
        self.gate.release();
        let target = self.target.clone();
        self.finish(async move { target.shutdown().await }).unwrap();
        self.kill_host();
        self.pass(Duration::from_secs(6));
        assert_eq!(self.sim.violations(), [""; 0]);
        assert_eq!(self.sim.census(), Census::default());
        self.reactors.borrow_mut().clear();
        assert_eq!(self.pool.usage().in_use, 0);
    }
}

/// Bytes that depend on `seed` and on their place.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut tile = [0; 1021];
    fastrand::Rng::with_seed(seed).fill(&mut tile);
    let mut bytes = tile.repeat(len.div_ceil(tile.len()));
    bytes.truncate(len);
    bytes
}
