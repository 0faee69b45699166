//! The command line with its defaults filled in, checked before anything is opened.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use millrace::Pool;
use millrace::internal::{ListenerSpec, pci};
use millrace_control::Config;
use millrace_control::internal::outline;
use reactor_runtime::internal::cores_near;
use reactor_runtime::{CoreSet, Options, Placement, PollMode};

use crate::args::{Args, Polling};
use crate::subsystem;

/// Where the first configuration comes from.
pub(crate) enum Source {
    File(PathBuf),
    Flags(Config),
}

pub(crate) struct Plan {
    pub(crate) source: Source,
    pub(crate) rpc_socket: Option<PathBuf>,
    pub(crate) state_dir: Option<PathBuf>,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) wait_for_rpc: bool,
    pub(crate) advertised: Option<IpAddr>,
    cores: Option<CoreSet>,
    pub(crate) no_huge: bool,
    pub(crate) no_pci: bool,
    pub(crate) reactor: Options,
    pub(crate) max_connections: usize,
}

impl Plan {
    pub(crate) fn new(args: Args) -> anyhow::Result<Self> {
        const FLAGS: &str = "--disk, --listen, --no-srq, --adq, --nqn, --serial, --model, --cntlid-range, --allow-host and --allow-any-host";
        let Args { rpc_socket, process, subsystem, spdk, .. } = args;
        let described = subsystem.is_described();
        let source = if let Some(file) = process.config {
            ensure!(!described, "{FLAGS} cannot be used with -c; put their settings in the file");
            Source::File(file)
        } else if process.empty {
            ensure!(!described, "{FLAGS} cannot be used with --empty; set them over RPC");
            Source::Flags(Config::new())
        } else if spdk.wait_for_rpc && subsystem.disks.is_empty() {
            ensure!(!described, "--wait-for-rpc makes no default disk to serve; add --disk");
            Source::Flags(Config::new())
        } else {
            let mut config = Config::new();
            for (method, params) in subsystem::calls(subsystem)? {
                config.push(method, params);
            }
            Source::Flags(config)
        };

        let reactor = Options::new().poll_mode(match process.poll {
            Polling::Adaptive => PollMode::Adaptive,
            Polling::Always => PollMode::Always,
        });
        let lowered = |limit: u64| limit.min(Pool::default().usage().budget as u64) as usize;
        let memory = process.memory.or_else(|| spdk.mem_size.map(lowered));
        Ok(Self {
            source,
            rpc_socket,
            state_dir: process.state_dir,
            metrics: process.metrics,
            wait_for_rpc: spdk.wait_for_rpc,
            advertised: process.advertise.as_deref().map(advertised).transpose()?,
            cores: process.cpumask,
            no_huge: spdk.no_huge,
            no_pci: spdk.no_pci,
            reactor: memory.into_iter().map(Pool::new).fold(reactor, Options::pool),
            max_connections: process.max_connections as usize,
        })
    }

    pub(crate) fn placement(&self, config: &Config) -> Placement {
        let first_core = || {
            let node = outline(config).drives.into_iter().find_map(pci::numa_node);
            Placement::Preferred(cores_near(node).iter().take(1).collect())
        };
        self.cores.clone().map_or_else(first_core, Placement::Pinned)
    }
}

/// Discovery can only give an address, so a name is resolved now.
fn advertised(host: &str) -> anyhow::Result<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let context = || format!("--advertise {host:?} must be an address or a name, without a port");
    let spec =
        if bare.contains(':') { format!("tcp://[{bare}]:0") } else { format!("tcp://{bare}:0") };
    let spec: ListenerSpec = spec.parse().with_context(context)?;
    let address = spec.resolve().with_context(context)?.ip();
    ensure!(
        !address.is_unspecified(),
        "--advertise {host:?} is a wildcard, which no host can connect to"
    );
    Ok(address)
}
