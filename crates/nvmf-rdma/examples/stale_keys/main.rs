//! Checks on a real device that a host's keys reach nothing of another connection's.
//!
//! `stale_keys ADDRESS:PORT auto|windows|arena`, with an address of this machine's RDMA device. Both
//! ends run in this process.

mod script;

use std::error::Error;

use nvmf_rdma::MemoryKeys;
use nvmf_rdma::internal::System;
use reactor_runtime::{Options, Reactor};

fn main() -> Result<(), Box<dyn Error>> {
    let usage = "usage: stale_keys ADDRESS:PORT auto|windows|arena";
    let [_, address, keys] = &Vec::from_iter(std::env::args())[..] else {
        return Err(usage.into());
    };
    let keys = match keys.as_str() {
        "auto" => MemoryKeys::Automatic,
        "windows" => MemoryKeys::Windows,
        "arena" => MemoryKeys::Arena,
        _ => return Err(usage.into()),
    };
    let findings =
        Reactor::new(&Options::new())?.block_on(script::run(System, address.parse()?, keys));
    for (probe, finding) in &findings {
        println!("{probe:?}: {finding:?}");
    }
    match findings.iter().any(|(_, finding)| *finding == script::Finding::Reached) {
        true => Err("a key reached another connection's data".into()),
        false => Ok(()),
    }
}
