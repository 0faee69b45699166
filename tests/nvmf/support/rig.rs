//! A target whose reactors run on the test's thread, in virtual time.

use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use bdev_core::internal::Gate;
use bdev_core::{BdevInfo, Disk, MallocDisk, NullDisk, Op};
use dma_buffer::{Buf, Pool};
use nvmf_target::{Error, Listener, NamespaceOptions, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;
use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{Options, Reactor, Task};

use super::{BLOCK, Cmd, Conn, KIB, MIB, SUBSYSTEM, Site};

/// The size of each test disk.
pub(crate) const BLOCKS: u64 = 32 << 10;
pub(crate) const LOOPBACK: &str = "127.0.0.1:0";

/// A RAM disk that claims to have a cache, behind a gate.
pub(crate) struct TestDisk {
    pub(crate) disk: Disk,
    pub(crate) gate: Gate,
    ram: Disk,
}

impl TestDisk {
    pub(crate) fn new(edit: impl FnOnce(&mut BdevInfo)) -> Self {
        let ram = Disk::new("ram", MallocDisk::new(BLOCK as u32, BLOCKS).unwrap()).unwrap();
        let gate = Gate::new(ram.clone(), |info| {
            info.volatile_cache = true;
            edit(info);
        });
        Self { disk: Disk::new("gated", gate.clone()).unwrap(), gate, ram }
    }
}

pub(crate) fn null_disk() -> Disk {
    Disk::new("null", NullDisk::new(BLOCK as u32, BLOCKS)).unwrap()
}

pub(crate) fn add_null(subsystem: &Subsystem, nsid: Option<u32>) -> Result<u32, Error> {
    let options = nsid.into_iter().fold(NamespaceOptions::new(), NamespaceOptions::nsid);
    subsystem.add_namespace_with(&null_disk(), &options)
}

/// One subsystem that allows any host, with one disk as namespace 1.
///
/// When it is dropped, after the test's connections, it checks that they have left nothing behind.
pub(crate) struct Rig {
    site: Site,
    clock: VirtualClock,
    pub(crate) pool: Pool,
    pub(crate) target: Target,
    pub(crate) subsystem: Subsystem,
    pub(crate) listener: Listener,
    pub(crate) disk: Disk,
    pub(crate) gate: Gate,
    ram: Disk,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(2, 16 * MIB)
    }

    /// `budget` is a power of two.
    pub(crate) fn with(reactors: usize, budget: usize) -> Self {
        Self::with_options(reactors, budget, Options::new())
    }

    pub(crate) fn with_options(reactors: usize, budget: usize, options: Options) -> Self {
        let (clock, pool) = (VirtualClock::default(), Pool::new(budget));
        let options = options.pool(pool.clone());
        let reactors: Rc<[Reactor]> =
            (0..reactors).map(|_| with_virtual_clock(&options, &clock).unwrap()).collect();
        let target = Target::new(&Vec::from_iter(reactors.iter().map(Reactor::handle)));
        let listen = || nvmf_tcp::listen(&target, LOOPBACK.parse().unwrap(), &ListenOptions::new());
        let listener = reactors[0].enter(listen).unwrap();
        let TestDisk { disk, gate, ram } = TestDisk::new(|_| ());
        let subsystem = target.add_subsystem(SUBSYSTEM, &SubsystemOptions::new()).unwrap();
        subsystem.add_namespace(&disk).unwrap();
        subsystem.allow_any_host(true);
        subsystem.add_listener(&listener).unwrap();
        let site = Site { reactors, ..Site::remote(listener.address()) };
        Self { site, clock, pool, target, subsystem, listener, disk, gate, ram }
    }

    /// Another listener, which no subsystem has yet, and the way to it.
    pub(crate) fn listen(&self, options: &ListenOptions) -> (Listener, Site) {
        let listen = || nvmf_tcp::listen(&self.target, LOOPBACK.parse().unwrap(), options);
        let listener = self.reactors[0].enter(listen).unwrap();
        let site = Site { address: listener.address(), ..self.site.clone() };
        (listener, site)
    }

    /// Another subsystem, without namespaces, that any host can reach.
    pub(crate) fn add_subsystem(&self, name: &str) -> Subsystem {
        let subsystem = self.target.add_subsystem(name, &SubsystemOptions::new()).unwrap();
        subsystem.allow_any_host(true);
        subsystem.add_listener(&self.listener).unwrap();
        subsystem
    }

    /// Moves the clock, and lets the timers that are due take effect.
    pub(crate) fn pass(&self, time: Duration) {
        self.settle();
        self.clock.advance(time);
        self.settle();
    }

    /// Runs `future` as far as it can go now.
    pub(crate) fn start<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> Task<T> {
        let task = self.reactors[0].enter(|| reactor_runtime::spawn(future));
        self.settle();
        task
    }

    #[track_caller]
    pub(crate) fn join<T: 'static>(&self, task: Task<T>) -> T {
        self.until(|| task.is_finished());
        self.reactors[0].enter(|| futures_lite::future::block_on(task))
    }

    #[track_caller]
    pub(crate) fn finish<T: 'static>(&self, future: impl Future<Output = T> + 'static) -> T {
        self.join(self.start(future))
    }

    pub(crate) fn remove_namespace(&self, nsid: u32) -> Task<Result<(), Error>> {
        let subsystem = self.subsystem.clone();
        self.start(async move { subsystem.remove_namespace(nsid).await })
    }

    /// What namespace 1 holds, read behind the target's and the gate's backs.
    pub(crate) fn stored(&self, lba: u64, len: usize) -> Vec<u8> {
        let (ram, buf) = (self.ram.clone(), Pool::new(len.next_power_of_two()).try_alloc(len));
        let (result, buf) =
            self.finish(async move { ram.channel().unwrap().read(lba, buf.unwrap()).await });
        result.unwrap();
        buf.to_vec()
    }

    /// Has `io` ask for the first 4 MiB more often than the sockets can hold, and read nothing.
    /// The host's share of the pool must have room.
    pub(crate) fn clog(&self, io: &mut Conn) -> [u16; 3] {
        io.socket().set_recv_buffer_size(256 * KIB).unwrap();
        let reads = || self.disk.stats().of(Op::Read).requests;
        let (before, cids) = (reads(), [(); 3].map(|()| io.submit(Cmd::read(0, 4 * MIB))));
        self.until(|| reads() == before + 3);
        self.settle();
        cids
    }

    /// Takes the whole budget. It fails if any buffer is in use, and empties the reactors' caches.
    #[track_caller]
    pub(crate) fn take_pool(&self) -> Vec<Buf> {
        let pool = self.pool.clone();
        let task = self.start(async move {
            let mut bufs = Vec::new();
            while bufs.len() * pool.max_len() < pool.usage().budget {
                bufs.push(pool.alloc(pool.max_len()).await.unwrap());
            }
            bufs
        });
        assert!(task.is_finished(), "a buffer is still in use: {:?}", self.pool);
        self.join(task)
    }

    /// Overwrites every buffer that is free, in the reactors' caches too.
    pub(crate) fn poison_free_buffers(&self) {
        let mut bufs = Vec::new();
        for reactor in self.reactors.iter() {
            reactor.enter(|| bufs.extend(std::iter::from_fn(|| self.pool.try_alloc(4096).ok())));
        }
        bufs.iter_mut().for_each(|buf| buf.fill(0xdb));
    }
}

impl Deref for Rig {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.until(|| self.target.connection_count() == 0);
            // A connection that was sent a termination request may linger.
            self.pass(Duration::from_secs(2));
            assert_eq!(self.subsystem.controller_count(), 0);
            self.take_pool();
        }
    }
}
