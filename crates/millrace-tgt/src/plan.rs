//! The command line with its defaults filled in, checked before anything is opened.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, bail, ensure};
use millrace::internal::{Kind, kind, nsid};
use millrace::{DiskSpec, Pool};
use nvme_spec::Nqn;
use nvmf_target::SubsystemOptions;
use nvmf_target::internal::MAX_NSID;
use reactor_runtime::{CoreSet, Options, Placement, PollMode};
use uuid::Uuid;

use crate::args::{Args, Polling};

const DEFAULT_NQN: &str = "nqn.2026-12.local.millrace:disk0";
/// Hosts remember names that are derived from this, so it must never change.
const NAMES: Uuid = Uuid::from_u128(0x7c1d_52e4_0b6f_4a39_9e85_d3a2_61f0_47bc);

pub(crate) struct Plan {
    pub(crate) namespaces: Vec<(u32, DiskSpec)>,
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) advertised: Option<IpAddr>,
    pub(crate) nqn: String,
    pub(crate) subsystem: SubsystemOptions,
    /// If there are none, any host may connect.
    pub(crate) hosts: Vec<Nqn>,
    pub(crate) placement: Placement,
    pub(crate) reactor: Options,
    pub(crate) max_connections: usize,
}

impl Plan {
    pub(crate) fn new(args: Args) -> anyhow::Result<Self> {
        let mut addresses = Vec::new();
        for listener in &args.listeners {
            let address = listener.resolve().with_context(|| format!("--listen {listener}"))?;
            ensure!(
                address.port() == 0 || !addresses.contains(&address),
                "--listen {listener} is given twice"
            );
            addresses.push(address);
        }
        let exposed = addresses.iter().find(|address| !address.ip().is_loopback());
        if args.hosts.is_empty() && !args.allow_any_host {
            const REMEDY: &str = "name the hosts with --allow-host NQN, or pass --allow-any-host";
            if let Some(address) = exposed {
                bail!(
                    "other machines can reach {address}, and could read and write the disks; {REMEDY}"
                );
            }
            if let Some(device) = args.disks.iter().find(|disk| kind(disk) == Kind::BlockDevice) {
                bail!(
                    "every user of this machine could read and write {:?}; {REMEDY}",
                    device.to_string()
                );
            }
        }

        // Hosts would take two servers with one name for two paths to the same disks.
        let machine = exposed.map(|_| machine());
        let nqn = match (&args.nqn, machine) {
            (Some(nqn), _) => nqn.as_str().into(),
            (None, None) => DEFAULT_NQN.into(),
            (None, Some(machine)) => {
                format!("{DEFAULT_NQN}-{}", &machine.simple().to_string()[..12])
            }
        };
        let mut subsystem = SubsystemOptions::new();
        let own_serial =
            |machine| format!("{:X}", Uuid::new_v5(&machine, nqn.as_bytes()).simple())[..20].into();
        if let Some(serial) = args.serial.or(machine.map(own_serial)) {
            subsystem = subsystem.serial(serial);
        }
        if let Some(model) = args.model {
            subsystem = subsystem.model(model);
        }

        let first_core = || Placement::Preferred(CoreSet::allowed().iter().take(1).collect());
        let reactor = Options::new().poll_mode(match args.poll {
            Polling::Adaptive => PollMode::Adaptive,
            Polling::Always => PollMode::Always,
        });
        Ok(Self {
            namespaces: number(args.disks)?,
            addresses,
            advertised: args.advertise.as_deref().map(advertised).transpose()?,
            nqn,
            subsystem,
            hosts: args.hosts,
            placement: args.cpumask.map_or_else(first_core, Placement::Pinned),
            reactor: args.memory.into_iter().map(Pool::new).fold(reactor, Options::pool),
            max_connections: args.max_connections as usize,
        })
    }
}

/// Disks with an `nsid` get it, and the rest get the lowest that are left. On a remote disk the
/// option means the remote namespace.
fn number(disks: Vec<DiskSpec>) -> anyhow::Result<Vec<(u32, DiskSpec)>> {
    let asked = |disk: &DiskSpec| nsid(disk).filter(|_| kind(disk) != Kind::Remote);
    let mut free: BTreeSet<u32> = (1..=MAX_NSID).collect();
    for (disk, nsid) in disks.iter().filter_map(|disk| Some((disk.to_string(), asked(disk)?))) {
        ensure!(nsid <= MAX_NSID, "--disk {disk:?}: the highest nsid is {MAX_NSID}");
        ensure!(free.remove(&nsid), "--disk {disk:?}: another disk has nsid {nsid}");
    }
    let numbered =
        disks.into_iter().map(|disk| Some((asked(&disk).or_else(|| free.pop_first())?, disk)));
    numbered
        .collect::<Option<_>>()
        .with_context(|| format!("a subsystem holds at most {MAX_NSID} disks"))
}

/// Discovery can only give an address, so a name is resolved now.
fn advertised(host: &str) -> anyhow::Result<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let context = || format!("--advertise {host:?} must be an address or a name, without a port");
    let found = (bare, 0).to_socket_addrs().with_context(context)?.map(|address| address.ip());
    let address = found.min_by_key(IpAddr::is_ipv6).with_context(context)?;
    ensure!(
        !address.is_unspecified(),
        "--advertise {host:?} is a wildcard, which no host can connect to"
    );
    Ok(address)
}

/// A hash of the machine's id, which is itself confidential. Containers often have only a name.
fn machine() -> Uuid {
    let id = std::fs::read("/etc/machine-id").unwrap_or_default();
    match id.trim_ascii() {
        b"" | b"uninitialized" => {
            Uuid::new_v5(&NAMES, rustix::system::uname().nodename().to_bytes())
        }
        id => Uuid::new_v5(&NAMES, id),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn plan(args: &[&str]) -> Plan {
        Plan::new(Args::parse_from([&["tgt"], args].concat())).unwrap()
    }

    #[test]
    fn the_defaults_are_one_ram_disk_on_loopback() {
        let plan = plan(&[]);
        assert_eq!(plan.nqn, "nqn.2026-12.local.millrace:disk0");
        assert_eq!(plan.addresses, ["127.0.0.1:4420".parse().unwrap()]);
        assert_eq!(
            (plan.namespaces[0].0, plan.namespaces[0].1.to_string()),
            (1, "malloc:1G".into())
        );
    }

    #[test]
    fn off_loopback_the_default_name_is_stable_and_not_the_common_one() {
        let [first, second] =
            [(); 2].map(|()| plan(&["--listen", "tcp://0.0.0.0", "--allow-any-host"]).nqn);
        assert_eq!(first, second);
        assert_eq!(first.strip_prefix(DEFAULT_NQN).map(str::len), Some(13));
    }

    #[test]
    fn disks_without_an_nsid_take_the_lowest_that_are_left() {
        let disks = ["null:1M", "null:1M?nsid=1", "tcp://127.0.0.1?nsid=9", "null:1M?nsid=3"];
        let plan = plan(&disks.map(|disk| ["--disk", disk]).concat());
        assert_eq!(plan.namespaces.iter().map(|(nsid, _)| *nsid).collect::<Vec<_>>(), [2, 1, 4, 3]);
    }
}
