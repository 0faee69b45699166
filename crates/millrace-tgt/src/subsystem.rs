//! The subsystem that the flags describe, as the calls that would make it.

use std::collections::BTreeSet;
use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, bail, ensure};
use millrace::DiskSpec;
use millrace::internal::{Kind, kind, nsid};
use nvme_spec::{Fabric, Portal};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::access;
use crate::args::Subsystem;

const DEFAULT_DISK: &str = "malloc:1G";
const DEFAULT_LISTENER: &str = "tcp://127.0.0.1:4420";
const DEFAULT_NQN: &str = "nqn.2026-12.local.millrace:disk0";
const DEFAULT_MODEL: &str = "Millrace";
const MAX_NSID: u32 = 1024;
/// Hosts remember names that are derived from this, so it must never change.
const NAMES: Uuid = Uuid::from_u128(0x7c1d_52e4_0b6f_4a39_9e85_d3a2_61f0_47bc);

/// Methods and their parameters, in order.
pub(crate) fn calls(mut args: Subsystem) -> anyhow::Result<Vec<(&'static str, Value)>> {
    if args.disks.is_empty() {
        args.disks.push(DEFAULT_DISK.parse()?);
    }
    if args.listeners.is_empty() {
        args.listeners.push(DEFAULT_LISTENER.parse()?);
    }
    let mut addresses = Vec::new();
    for listener in &args.listeners {
        let address = listener.resolve().with_context(|| format!("--listen {listener}"))?;
        let portal = Portal { fabric: listener.fabric(), address };
        ensure!(
            address.port() == 0 || !addresses.contains(&portal),
            "--listen {listener} is given twice"
        );
        addresses.push(portal);
    }
    let has_rdma = addresses.iter().any(|portal| portal.fabric == Fabric::Rdma);
    ensure!(has_rdma || !args.no_srq, "--no-srq applies only with --listen rdma://HOST:PORT");
    let has_tcp = addresses.iter().any(|portal| portal.fabric == Fabric::Tcp);
    ensure!(has_tcp || !args.adq, "--adq applies only with --listen tcp://HOST:PORT");
    let exposed =
        addresses.iter().map(|portal| portal.address).find(|address| !address.ip().is_loopback());
    if args.hosts.is_empty() && !args.allow_any_host {
        const REMEDY: &str = "name the hosts with --allow-host NQN, or pass --allow-any-host";
        if let Some(address) = exposed {
            bail!(
                "other machines can reach {address}, and could read and write the disks; {REMEDY}"
            );
        }
        if let Some(device) =
            args.disks.iter().find(|disk| matches!(kind(disk), Kind::BlockDevice | Kind::Drive))
        {
            bail!(
                "every user of this machine could read and write {:?}; {REMEDY}",
                device.to_string()
            );
        }
    }

    // Hosts would take two servers with one name for two paths to the same disks.
    let machine = exposed.map(|_| machine(&fs::read("/etc/machine-id").unwrap_or_default()));
    ensure!(
        args.cntlid_range.is_none() || args.nqn.is_some() || machine.is_none(),
        "the default name is particular to this machine; with --cntlid-range, give each target the same --nqn"
    );
    // With a range that is what they are, and so their serial numbers must agree too.
    let machine = machine.filter(|_| args.cntlid_range.is_none());
    let nqn: String = match (&args.nqn, machine) {
        (Some(nqn), _) => nqn.as_str().into(),
        (None, None) => DEFAULT_NQN.into(),
        (None, Some(machine)) => own_nqn(machine),
    };

    let mut subsystem = json!({
        "nqn": nqn,
        "allow_any_host": args.hosts.is_empty(),
        "model_number": args.model.as_deref().unwrap_or(DEFAULT_MODEL),
        "max_namespaces": MAX_NSID,
    });
    if let Some(serial) = args.serial.or(machine.map(|machine| own_serial(machine, &nqn))) {
        subsystem["serial_number"] = serial.into();
    }
    if let Some(ids) = &args.cntlid_range {
        subsystem["min_cntlid"] = (*ids.start()).into();
        subsystem["max_cntlid"] = (*ids.end()).into();
    }

    let placement = json!({"impl_name": "posix", "enable_placement_id": 1});
    let mut calls = Vec::from_iter(args.adq.then_some(("sock_impl_set_options", placement)));
    for fabric in BTreeSet::from_iter(addresses.iter().map(|portal| portal.fabric)) {
        let mut transport = json!({"trtype": fabric.scheme()});
        if fabric == Fabric::Rdma && args.no_srq {
            transport["no_srq"] = true.into();
        }
        if fabric == Fabric::Tcp && args.adq {
            transport["sock_priority"] = 1.into();
        }
        calls.push(("nvmf_create_transport", transport));
    }
    calls.push(("nvmf_create_subsystem", subsystem));
    calls.extend(access::calls(&nqn, &args.hosts)?);
    for (nsid, disk) in number(args.disks)? {
        let name = format!("Disk{nsid}");
        calls.push(("millrace_disk_create", json!({"name": name, "disk": disk.to_string()})));
        let namespace = json!({"bdev_name": name, "nsid": nsid});
        calls.push(("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": namespace})));
    }
    for address in addresses {
        let params = json!({"nqn": nqn, "listen_address": listen_address(address)});
        calls.push(("nvmf_subsystem_add_listener", params));
    }
    Ok(calls)
}

fn listen_address(Portal { fabric, address }: Portal) -> Value {
    let traddr = match address {
        SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
        _ => address.ip().to_string(),
    };
    json!({
        "trtype": fabric.scheme(),
        "adrfam": if address.is_ipv4() { "ipv4" } else { "ipv6" },
        "traddr": traddr,
        "trsvcid": address.port().to_string(),
    })
}

/// Disks with an `nsid` get it, and the rest get the lowest that are left. On a drive or a
/// remote disk the option means a namespace of that.
fn number(disks: Vec<DiskSpec>) -> anyhow::Result<Vec<(u32, DiskSpec)>> {
    let asked =
        |disk: &DiskSpec| nsid(disk).filter(|_| !matches!(kind(disk), Kind::Drive | Kind::Remote));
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

/// A hash of the machine's id, which is itself confidential. Containers often have only a name.
fn machine(id: &[u8]) -> Uuid {
    match id.trim_ascii() {
        b"" | b"uninitialized" => {
            Uuid::new_v5(&NAMES, rustix::system::uname().nodename().to_bytes())
        }
        id => Uuid::new_v5(&NAMES, id),
    }
}

fn own_nqn(machine: Uuid) -> String {
    format!("{DEFAULT_NQN}-{}", &machine.simple().to_string()[..12])
}

fn own_serial(machine: Uuid, nqn: &str) -> String {
    format!("{:X}", Uuid::new_v5(&machine, nqn.as_bytes()).simple())[..20].into()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::Args;

    /// What each call of `method` has at `pointer`.
    fn made(args: &[&str], method: &str, pointer: &str) -> Vec<Value> {
        let calls = calls(Args::parse_from([&["tgt"], args].concat()).subsystem).unwrap();
        let matching = calls.iter().filter(|(name, _)| *name == method);
        matching.map(|(_, params)| params.pointer(pointer).unwrap().clone()).collect()
    }

    #[test]
    fn the_defaults_are_one_ram_disk_on_loopback() {
        let made = |method, pointer| made(&[], method, pointer);
        assert_eq!(made("nvmf_create_subsystem", "/nqn"), ["nqn.2026-12.local.millrace:disk0"]);
        assert_eq!(made("nvmf_subsystem_add_listener", "/listen_address/traddr"), ["127.0.0.1"]);
        assert_eq!(made("nvmf_subsystem_add_listener", "/listen_address/trsvcid"), ["4420"]);
        assert_eq!(
            made("millrace_disk_create", ""),
            [json!({"name": "Disk1", "disk": "malloc:1G"})]
        );
    }

    #[test]
    fn off_loopback_the_default_name_is_stable_and_not_the_common_one() {
        let args = ["--listen", "tcp://0.0.0.0", "--allow-any-host"];
        let [first, second] = [(); 2].map(|()| made(&args, "nvmf_create_subsystem", "/nqn"));
        assert_eq!(first, second);
        assert_eq!(first[0].as_str().unwrap().strip_prefix(DEFAULT_NQN).map(str::len), Some(13));
    }

    #[test]
    fn the_names_that_follow_from_the_machine_never_change() {
        let machine = machine(b"abc\n");
        assert_eq!(own_nqn(machine), "nqn.2026-12.local.millrace:disk0-bac5dacc5b59");
        assert_eq!(own_serial(machine, &own_nqn(machine)), "A8DC516114F752BF9BC6");
    }

    #[test]
    fn with_a_range_of_controller_ids_nothing_is_particular_to_the_machine() {
        let args = ["--listen", "tcp://0.0.0.0", "--allow-any-host", "--cntlid-range", "100-199"];
        let unnamed = calls(Args::parse_from([&["tgt"], &args[..]].concat()).subsystem);
        assert!(unnamed.unwrap_err().to_string().contains("the same --nqn"));
        let args = [&args[..], &["--nqn", DEFAULT_NQN]].concat();
        let subsystem = &made(&args, "nvmf_create_subsystem", "")[0];
        assert_eq!([&subsystem["min_cntlid"], &subsystem["max_cntlid"]], [100, 199]);
        assert_eq!(subsystem.get("serial_number"), None);
        for range in ["7", "0-5", "9-8", "1-65520", "-"] {
            assert!(Args::try_parse_from(["tgt", "--cntlid-range", range]).is_err(), "{range}");
        }
    }

    #[test]
    fn disks_without_an_nsid_take_the_lowest_that_are_left() {
        let disks = ["null:1M", "null:1M?nsid=1", "tcp://127.0.0.1?nsid=9", "null:1M?nsid=3"];
        let args = disks.map(|disk| ["--disk", disk]).concat();
        assert_eq!(made(&args, "nvmf_subsystem_add_ns", "/namespace/nsid"), [2, 1, 4, 3]);
        assert_eq!(
            made(&args, "millrace_disk_create", "/name"),
            ["Disk2", "Disk1", "Disk4", "Disk3"]
        );
    }
}
