//! Targets in this process, on reactors of their own.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use millrace::bdev::NullDisk;
use millrace::internal::HostTuning;
use millrace::reactor::Placement;
use millrace::{Disk, DiskSpec};
use nvme_host::Connector;
use nvmf_rdma::internal::{Profile, Sim, connector_on, listen_on};
use nvmf_target::{Listener, NamespaceOptions, SubsystemOptions, Target};

use super::testbed::Side;
use super::{Recipe, Route, Setup, Wire};

const NULL_BLOCKS: u64 = 1 << 24;
/// It exists only within the simulation.
const SIMULATED: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 4420);

pub(super) struct Server {
    /// The way to each disk's subsystem, and its name.
    pub(super) subsystems: Vec<(Connector, String)>,
    /// The only host that is let in. Nobody else can guess it, for the disks may be real.
    pub(super) host_nqn: String,
    pub(super) side: Side,
    targets: Vec<Target>,
    link: Link,
}

#[derive(Clone)]
enum Link {
    Tcp,
    Simulated(Sim, nvmf_rdma::ListenOptions),
    Rdma(SocketAddr, nvmf_rdma::ListenOptions),
}

impl Server {
    /// It serves `drives`, or null disks if there are none.
    pub(super) fn start(
        setup: &Setup,
        recipe: &Recipe,
        placement: &Placement,
        drives: &[DiskSpec],
    ) -> Result<Self> {
        let mut server = Self {
            subsystems: Vec::new(),
            host_nqn: format!("nqn.2026-12.local.millrace:bench-{}", uuid::Uuid::new_v4()),
            side: Side::new(placement)?,
            targets: Vec::new(),
            link: Link::new(setup, recipe),
        };
        server.side.open(setup, drives, HostTuning::default())?;
        for index in drives.len()..recipe.shape.disks {
            server
                .side
                .disks
                .push(Disk::new(format!("Null{index}"), NullDisk::new(4096, NULL_BLOCKS))?);
        }
        let disks = server.side.disks.clone();
        let each = if matches!(recipe.route, Route::TargetEach(_)) { 1 } else { disks.len() };
        for (index, disks) in disks.chunks(each).enumerate() {
            // Each target begins with another reactor, or three would crowd onto the first.
            let mut reactors = server.side.reactors().to_vec();
            reactors.rotate_left(index % server.side.reactors().len());
            let (target, link) = (Target::new(&reactors), server.link.clone());
            server.targets.push(target.clone());
            let own = target.clone();
            let (listener, connector) =
                reactors[0].spawn(|| async move { link.listen(&own) }).wait()??;
            for disk in disks {
                let nqn = format!("nqn.2026-12.local.millrace:bench{}", server.subsystems.len());
                let subsystem = target.add_subsystem(&nqn, &SubsystemOptions::new())?;
                subsystem.add_namespace_with(disk, &NamespaceOptions::new().nsid(1))?;
                subsystem.allow_host(&server.host_nqn)?;
                subsystem.add_listener(&listener)?;
                server.subsystems.push((connector.clone(), nqn));
            }
        }
        Ok(server)
    }

    /// Fails if either end has broken a rule of the simulated verbs.
    pub(super) fn check(&self) -> Result<()> {
        if let Link::Simulated(sim, _) = &self.link {
            let violations = sim.violations();
            ensure!(violations.is_empty(), "the simulated verbs refused {violations:?}");
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let shut_down = |target: Target| async move { Ok(target.shutdown().await?) };
        // A run has flushed what it wrote, and reported any failure of that.
        let _ = self.side.each(self.targets.split_off(0), shut_down, |_, ()| ());
    }
}

impl Link {
    fn new(setup: &Setup, Recipe { route, shape, .. }: &Recipe) -> Self {
        let Some(Wire::Rdma { shared_receives }) = route.wire() else { return Self::Tcp };
        // Fewer cores than the report's take its load here, and a sender that finds no receive stalls.
        let in_flight = shape.disks * shape.connections.unwrap_or(1) * shape.depth;
        let receives = (in_flight * 5 / 4 / shape.target_cores.unwrap_or(1)).max(4096) as u32;
        // The RDMA report's. Its 64 queue pairs count the admin queue.
        let options = nvmf_rdma::ListenOptions::new()
            .max_queue_depth(128)
            .max_admin_queue_depth(128)
            .max_io_queues(63)
            .in_capsule_len(4096)
            .max_transfer(128 << 10)
            .data_buffers(4096, 8192, 32)
            .shared_receive_queue(if shared_receives { receives } else { 0 });
        match setup.config.rdma_address {
            Some(address) => Self::Rdma(address, options),
            None => Self::Simulated(Sim::new(SIMULATED.ip(), Profile::roce()), options),
        }
    }

    fn listen(&self, target: &Target) -> io::Result<(Listener, Connector)> {
        let host = nvmf_rdma::HostOptions::new();
        match self {
            Self::Tcp => {
                let any_port = (Ipv4Addr::LOCALHOST, 0).into();
                let listener = nvmf_tcp::listen(target, any_port, &nvmf_tcp::ListenOptions::new())?;
                let connector =
                    nvmf_tcp::connector(listener.address(), &nvmf_tcp::HostOptions::new());
                Ok((listener, connector))
            }
            Self::Simulated(sim, options) => Ok((
                listen_on(sim.clone(), target, SIMULATED, options)?,
                connector_on(sim.clone(), SIMULATED, &host),
            )),
            Self::Rdma(address, options) => {
                let listener = nvmf_rdma::listen(target, *address, options)?;
                let connector = nvmf_rdma::connector(listener.address(), &host)?;
                Ok((listener, connector))
            }
        }
    }
}
