//! What each end spends on a 4 KiB command to a null disk, on simulated verbs whose own work is left
//! out. Building the work requests is counted, and so are the reactor's turn and the block layer. The
//! null disk is left out too: Callgrind counts its `rep stosb` as an instruction for each byte.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::net::SocketAddr;
use std::rc::Rc;

use bdev_core::{Disk, NullDisk};
use instruction_count::{Case, uncounted};
use nvme_host::Controller;
use nvmf_rdma::internal::{Profile, Sim, connector_on, listen_on};
use nvmf_rdma::{HostOptions, ListenOptions, MemoryKeys};
use nvmf_target::{SubsystemOptions, Target};
use reactor_runtime::{Options, Reactor, pool, spawn};

const NQN: &str = "nqn.2026-12.local.millrace:bench";

#[derive(Clone, Copy)]
struct Load {
    /// Which end is counted.
    host: bool,
    write: bool,
    depth: u64,
    shared: bool,
    keys: MemoryKeys,
}

const READ: Load =
    Load { host: false, write: false, depth: 32, shared: true, keys: MemoryKeys::Windows };

fn main() {
    let host = |name, run| Case::new(name, run).without("*device_work");
    let target = |name, run| host(name, run).without("*NullChannel*submit");
    instruction_count::main(&[
        target("target-read", |count| run(READ, count)).budget(1000),
        target("target-read-unshared", |count| run(Load { shared: false, ..READ }, count))
            .budget(1000),
        target("target-read-depth-1", |count| run(Load { depth: 1, ..READ }, count)),
        target("target-write", |count| run(Load { write: true, ..READ }, count)),
        host("host-read", |count| run(Load { host: true, ..READ }, count)),
        host("host-read-arena", |count| {
            run(Load { host: true, keys: MemoryKeys::Arena, ..READ }, count)
        }),
    ]);
}

fn run(load: Load, count: u64) -> u64 {
    let address = SocketAddr::from(([192, 0, 2, 1], 4420));
    let sim = Sim::new(address.ip(), Profile::roce());
    let [host, server] = [(); 2].map(|()| Reactor::new(&Options::new()).unwrap());
    let target = Target::new(&[server.handle()]);
    let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new()).unwrap();
    subsystem.add_namespace(&Disk::new("null", NullDisk::new(4096, 1024)).unwrap()).unwrap();
    subsystem.allow_any_host(true);
    let options = ListenOptions::new().shared_receive_queue(if load.shared { 4096 } else { 0 });
    let listener = server.enter(|| listen_on(sim.clone(), &target, address, &options)).unwrap();
    subsystem.add_listener(&listener).unwrap();

    let (done, each) = (Rc::new(Cell::new(0)), count.div_ceil(load.depth));
    let connector = connector_on(sim.clone(), address, &HostOptions::new().memory_keys(load.keys));
    let counter = done.clone();
    let traffic = host.enter(|| {
        spawn(async move {
            let controller =
                Controller::connect(connector, NQN, &Default::default()).await.unwrap();
            let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
            let jobs = (0..load.depth)
                .map(|_| spawn(job(disk.clone(), load.write, each, counter.clone())));
            for job in Vec::from_iter(jobs) {
                job.await;
            }
        })
    });
    let (counted, other) = if load.host { (&host, &server) } else { (&server, &host) };
    while !traffic.is_finished() {
        uncounted(|| {
            // What is left out may not be nested.
            sim.meter(false);
            other.step();
            sim.meter(true);
        });
        counted.step();
    }
    assert_eq!((sim.violations(), sim.tally().most_posts_a_poll), (Vec::new(), 1));
    done.get()
}

async fn job(disk: Disk, write: bool, count: u64, done: Rc<Cell<u64>>) {
    let (channel, mut buf) = (disk.channel().unwrap(), pool().alloc(4096).await.unwrap());
    for _ in 0..count {
        let result;
        (result, buf) =
            if write { channel.write(0, buf).await } else { channel.read(0, buf).await };
        result.unwrap();
        done.set(done.get() + 1);
    }
}
