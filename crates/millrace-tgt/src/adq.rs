//! `tgt adq plan`: the commands that give NVMe/TCP queues of its own on an adapter.

use std::fmt::Write;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, ensure};
use clap::value_parser;
use reactor_runtime::CoreSet;

use crate::output::print;

/// The queues that are left to all other traffic.
const SHARED_QUEUES: u32 = 2;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Print the tc and ethtool commands that set an interface up, and run none of them
    Plan(Request),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Request {
    /// The network interface
    interface: String,
    /// The target's port
    #[arg(long = "port", value_name = "PORT", default_value = "4420", value_parser = value_parser!(u16).range(1..))]
    ports: Vec<u16>,
    /// How many queues to set aside: one for each reactor [default: one for each allowed core]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=254))]
    queues: Option<u32>,
    /// This machine is the host, and not the target
    #[arg(long)]
    host: bool,
}

struct Interface {
    driver: Option<String>,
    queues: u32,
    addresses: Vec<IpAddr>,
}

pub(crate) fn run(Command::Plan(request): &Command) -> anyhow::Result<()> {
    let interface = Interface::read(&request.interface)?;
    let queues =
        request.queues.unwrap_or_else(|| CoreSet::allowed().iter().count().min(254) as u32);
    print(&script(request, &interface, queues)?)
}

impl Interface {
    fn read(name: &str) -> anyhow::Result<Self> {
        let all = Path::new("/sys/class/net");
        let entries = fs::read_dir(all).with_context(|| format!("cannot read {all:?}"))?;
        let mut names = Vec::from_iter(entries.flatten().map(|entry| entry.file_name()));
        names.sort();
        let exists = names.iter().any(|known| known == name);
        ensure!(exists, "there is no interface {name:?}; this machine has {names:?}");

        let dir = all.join(name);
        let is_receive = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0] == b'r';
        let queues = fs::read_dir(dir.join("queues"))?.flatten().filter(is_receive).count() as u32;
        let driver = fs::read_link(dir.join("device/driver")).ok();
        let driver = driver.and_then(|link| Some(link.file_name()?.to_str()?.to_owned()));
        let own = if_addrs::get_if_addrs()?.into_iter().filter(|address| {
            address.name.split(':').next() == Some(name) && !address.is_link_local()
        });
        Ok(Self { driver, queues, addresses: own.map(|address| address.ip()).collect() })
    }
}

fn script(request: &Request, interface: &Interface, queues: u32) -> anyhow::Result<String> {
    let name = &request.interface;
    ensure!(!interface.addresses.is_empty(), "{name:?} has no address to filter on; give it one");
    let (dev, needed) = (shlex::try_quote(name)?, SHARED_QUEUES + queues);
    let mut text = String::from(
        "# Run as root. The link drops for a moment, and none of this outlasts a boot.\n",
    );
    if interface.driver.as_deref() != Some("ice") {
        text += "# This is not an E810 on the ice driver, so it may refuse some of these.\n";
    }
    if interface.queues < needed {
        writeln!(text, "ethtool --set-channels {dev} combined {needed}")?;
    }
    writeln!(text, "ethtool --offload {dev} hw-tc-offload on")?;

    writeln!(
        text,
        "\n# Socket priority 1 sends on the queues from {SHARED_QUEUES} to {}.",
        needed - 1
    )?;
    let classes = format!("num_tc 2 map 0 1 queues {SHARED_QUEUES}@0 {queues}@{SHARED_QUEUES}");
    writeln!(text, "tc qdisc add dev {dev} root mqprio {classes} hw 1 mode channel")?;

    writeln!(text, "\n# NVMe/TCP arrives on them.\ntc qdisc add dev {dev} clsact")?;
    let side = if request.host { "src_port" } else { "dst_port" };
    for (address, port) in
        interface.addresses.iter().flat_map(|a| request.ports.iter().map(move |p| (a, p)))
    {
        // Filters of one precedence must have one protocol.
        let protocol = if address.is_ipv4() { "ip prio 1" } else { "ipv6 prio 2" };
        let flow = format!("dst_ip {address} ip_proto tcp {side} {port}");
        writeln!(
            text,
            "tc filter add dev {dev} ingress protocol {protocol} flower {flow} skip_sw hw_tc 1"
        )?;
    }

    writeln!(text, "\n# A connection sends on the queue on which it receives.")?;
    for queue in SHARED_QUEUES..needed {
        let dir = format!("/sys/class/net/{dev}/queues/tx-{queue}");
        writeln!(text, "echo {} >{dir}/xps_rxqs", mask(queue))?;
    }

    writeln!(text, "\n# Polling takes the place of interrupt moderation.")?;
    writeln!(
        text,
        "ethtool --coalesce {dev} adaptive-rx off rx-usecs 0 adaptive-tx off tx-usecs 50"
    )?;
    let usage = if request.host { "add ?adq to each tcp:// disk" } else { "start tgt with --adq" };
    writeln!(text, "\n# Then {usage}. To undo it:")?;
    writeln!(text, "#   tc qdisc del dev {dev} clsact; tc qdisc del dev {dev} root")?;
    Ok(text)
}

/// One bit, as sysfs takes a bitmap: in groups of 32.
fn mask(bit: u32) -> String {
    format!("{:x}{}", 1_u32 << (bit % 32), ",00000000".repeat(bit as usize / 32))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(
        name: &str,
        host: bool,
        has: u32,
        addresses: &[&str],
    ) -> anyhow::Result<Vec<String>> {
        let request = Request { interface: name.into(), ports: vec![4420], queues: None, host };
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        let interface = Interface { driver: Some("ice".into()), queues: has, addresses };
        let script = script(&request, &interface, 2)?;
        Ok(script.lines().filter(|line| line.starts_with(['e', 't'])).map(Into::into).collect())
    }

    #[test]
    fn a_target_gets_a_traffic_class_with_symmetric_queues() {
        assert_eq!(
            commands("eth0", false, 4, &["192.0.2.1"]).unwrap(),
            [
                "ethtool --offload eth0 hw-tc-offload on",
                "tc qdisc add dev eth0 root mqprio num_tc 2 map 0 1 queues 2@0 2@2 hw 1 mode channel",
                "tc qdisc add dev eth0 clsact",
                "tc filter add dev eth0 ingress protocol ip prio 1 flower dst_ip 192.0.2.1 \
                 ip_proto tcp dst_port 4420 skip_sw hw_tc 1",
                "echo 4 >/sys/class/net/eth0/queues/tx-2/xps_rxqs",
                "echo 8 >/sys/class/net/eth0/queues/tx-3/xps_rxqs",
                "ethtool --coalesce eth0 adaptive-rx off rx-usecs 0 adaptive-tx off tx-usecs 50",
            ]
        );
    }

    #[test]
    fn a_host_filters_on_the_source_port_and_an_odd_name_stays_one_word() {
        let commands = commands("a;b$c", true, 3, &["2001:db8::1"]).unwrap();
        assert_eq!(commands[0], "ethtool --set-channels 'a;b$c' combined 4");
        assert!(commands.iter().all(|command| command.contains("'a;b$c'")));
        assert!(
            commands[4].contains("ipv6 prio 2 flower dst_ip 2001:db8::1 ip_proto tcp src_port")
        );
    }

    #[test]
    fn an_interface_that_is_missing_or_has_no_address_is_refused() {
        assert!(commands("eth0", false, 4, &[]).unwrap_err().to_string().contains("no address"));
        let missing = Interface::read("../net/lo").err().unwrap().to_string();
        assert!(
            missing.contains("there is no interface") && missing.contains("\"lo\""),
            "{missing}"
        );
    }

    #[test]
    fn a_mask_is_in_groups_of_32_bits() {
        assert_eq!([31, 32, 65].map(mask), ["80000000", "1,00000000", "2,00000000,00000000"]);
    }
}
