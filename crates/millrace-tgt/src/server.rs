//! Bringing the target up, disks before listeners, and taking it down.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Context;
use millrace::Disk;
use nvmf_target::{Subsystem, Target};
use nvmf_tcp::ListenOptions;
use reactor_runtime::{Runtime, time};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::plan::Plan;

/// After SIGKILL, the kernel can hold the last target's port for a moment.
const PORT_PATIENCE: Duration = Duration::from_secs(1);
const PORT_RETRY: Duration = Duration::from_millis(10);

/// What a started target serves, and where.
pub(crate) struct Listening {
    pub(crate) namespaces: Vec<(u32, Disk)>,
    pub(crate) addresses: Vec<SocketAddr>,
}

pub(crate) struct Server {
    target: Target,
    disks: Vec<Disk>,
    runtime: Runtime,
}

impl Server {
    pub(crate) fn new(plan: &Plan) -> anyhow::Result<Self> {
        let descriptors = lift_descriptor_limit();
        let runtime =
            Runtime::start(&plan.placement, &plan.reactor).context("cannot start the reactors")?;
        let target = Target::new(runtime.reactors());
        let reserved =
            16 + plan.addresses.len() + plan.namespaces.len() + 6 * runtime.reactors().len();
        let room = descriptors.saturating_sub(reserved).max(2);
        if room < plan.max_connections {
            tracing::info!(
                "the limit of {descriptors} open files leaves room for {room} connections"
            );
        }
        target.set_max_connections(plan.max_connections.min(room));
        Ok(Self { target, disks: Vec::new(), runtime })
    }

    pub(crate) async fn start(&mut self, plan: &Plan) -> anyhow::Result<Listening> {
        let reactor = &self.runtime.reactors()[0];
        let subsystem = self.target.add_subsystem(&plan.nqn, &plan.subsystem)?;
        subsystem.allow_any_host(plan.hosts.is_empty());
        for host in &plan.hosts {
            subsystem.allow_host(host.as_str())?;
        }
        for (nsid, spec) in plan.namespaces.iter().cloned() {
            // A disk that cannot open a channel should stop the start, not a host's first read.
            let open = || async move {
                let disk = millrace::open(&spec).await?;
                disk.channel()?;
                anyhow::Ok(disk)
            };
            let disk = reactor.spawn(open).await??;
            self.disks.push(disk.clone());
            subsystem.add_namespace(&disk, Some(nsid))?;
        }
        let options =
            plan.advertised.into_iter().fold(ListenOptions::new(), ListenOptions::advertise);
        let mut addresses = Vec::new();
        for &address in &plan.addresses {
            let (target, subsystem, options) =
                (self.target.clone(), subsystem.clone(), options.clone());
            addresses
                .push(reactor.spawn(move || listen(target, subsystem, address, options)).await??);
        }
        Ok(Listening { namespaces: subsystem.namespaces(), addresses })
    }

    pub(crate) async fn stop(&self) -> anyhow::Result<()> {
        let flushed = self.target.shutdown().await;
        for disk in &self.disks {
            disk.remove().await;
        }
        Ok(flushed?)
    }
}

async fn listen(
    target: Target,
    subsystem: Subsystem,
    address: SocketAddr,
    options: ListenOptions,
) -> anyhow::Result<SocketAddr> {
    let deadline = Instant::now() + PORT_PATIENCE;
    loop {
        let error = match nvmf_tcp::listen(&target, address, &options) {
            Ok(listener) => {
                subsystem.add_listener(&listener)?;
                return Ok(listener.address());
            }
            Err(error) => error,
        };
        let remedy = match error.kind() {
            io::ErrorKind::AddrInUse if Instant::now() < deadline => {
                time::sleep(PORT_RETRY).await;
                continue;
            }
            io::ErrorKind::AddrInUse => {
                "stop the program that has it, or choose another port with --listen"
            }
            io::ErrorKind::PermissionDenied => "choose a port above 1023 with --listen",
            _ => "give --listen an address of this machine",
        };
        anyhow::bail!("cannot listen on tcp://{address}: {error}; {remedy}");
    }
}

/// Raises the limit on open files as far as it may go, and returns it.
fn lift_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let lifted = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    lifted.map_or(limit.current, |()| limit.maximum).map_or(usize::MAX, |count| count as usize)
}
