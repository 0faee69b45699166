//! An NVMe disk as SPDK spells it: `trtype:TCP adrfam:IPv4 traddr:… trsvcid:… subnqn:…`.

use super::Source;
use super::endpoint::{Endpoint, Family, fabric};
use super::options::Pair;
use crate::error::{ParseSpecError, refuse};
use crate::pci;

const KEYS: [&str; 8] =
    ["trtype", "adrfam", "traddr", "trsvcid", "subnqn", "hostnqn", "ns", "priority"];

fn split(word: &str) -> Option<(usize, &str)> {
    let (key, value) = word.split_once([':', '='])?;
    Some((KEYS.iter().position(|known| known.eq_ignore_ascii_case(key))?, value))
}

pub(super) fn is_one(text: &str) -> bool {
    split(text.trim_start()).is_some()
}

/// Keys that are options in our own spelling are added to `options`.
pub(super) fn parse<'a>(
    text: &'a str,
    options: &mut Vec<Pair<'a>>,
) -> Result<Source, ParseSpecError> {
    let mut values = [None; KEYS.len()];
    for word in text.split_whitespace() {
        let Some((key, value)) = split(word) else {
            refuse!("{word:?} is not KEY:VALUE with one of the keys {}", KEYS.join(", "));
        };
        if values[key].replace(value).is_some() {
            refuse!("the key {} is given twice; keep one", KEYS[key]);
        }
    }
    let [trtype, adrfam, traddr, trsvcid, subnqn, hostnqn, ns, priority] = values;
    let Some(trtype) = trtype else {
        refuse!("the transport is missing; add trtype:TCP or trtype:PCIe")
    };
    options.extend(hostnqn.map(|value| ("hostnqn", Some(value))));
    options.extend(ns.map(|value| ("nsid", Some(value))));
    options.extend(priority.map(|value| ("priority", Some(value))));
    let fabric = match (fabric(trtype)?, trtype.eq_ignore_ascii_case("pcie")) {
        (Some(fabric), _) => fabric,
        (None, true) if adrfam.or(trsvcid).or(subnqn).is_some() => {
            refuse!("a PCIe drive has no adrfam, trsvcid or subnqn; leave those out")
        }
        (None, true) => match traddr {
            Some(address) => return pci::parse(address).map(Source::Pcie),
            None => refuse!(
                "the address is missing; add one such as traddr:0000:01:00.0, and quote the whole \
                 as one argument"
            ),
        },
        _ => refuse!("trtype:{trtype} is not a transport; write trtype:TCP, RDMA or PCIe"),
    };
    let Some(host) = traddr else {
        refuse!("the address is missing; add traddr:HOST, and quote the whole as one argument");
    };
    let host = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    let mut endpoint = Endpoint::new(host, trsvcid)?;
    endpoint.family = match adrfam {
        None => None,
        Some(name) if name.eq_ignore_ascii_case("ipv4") => Some(Family::V4),
        Some(name) if name.eq_ignore_ascii_case("ipv6") => Some(Family::V6),
        Some(name) => refuse!("adrfam:{name} is not a family of IP; write IPv4 or IPv6"),
    };
    Source::remote(fabric, endpoint, subnqn.unwrap_or(""))
}
