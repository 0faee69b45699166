//! What the keys that a peer learns can reach.

#[path = "../../examples/stale_keys/script.rs"]
mod script;

use nvme_host::ErrorKind;
use nvmf_rdma::MemoryKeys;
use nvmf_rdma::internal::{Profile, Windows};

use self::script::Finding::{self, Contained, Refused};
use crate::rig::{ADDRESS, IP, Rig, roce_with, shared};

fn findings(profile: Profile, keys: MemoryKeys) -> Vec<Finding> {
    let rig = Rig::with(profile, &shared());
    let findings = rig.finish(script::run(rig.sim.clone(), (IP, 4421).into(), keys));
    findings.into_iter().map(|(_, finding)| finding).collect()
}

#[test]
fn a_windows_key_is_refused_once_its_command_has_ended() {
    assert_eq!(findings(Profile::roce(), MemoryKeys::Automatic), [Refused; 4]);
}

#[test]
fn an_arenas_key_reaches_only_its_own_connection() {
    let unbounded = roce_with(|profile| profile.capabilities.windows = Windows::Unbounded);
    for (profile, keys) in [
        (Profile::roce(), MemoryKeys::Arena),
        (Profile::iwarp(), MemoryKeys::Automatic),
        (unbounded, MemoryKeys::Automatic),
    ] {
        assert_eq!(findings(profile, keys), [Contained, Contained, Contained, Refused]);
    }
}

#[test]
fn asking_for_windows_that_the_device_lacks_says_so() {
    let error = Rig::with(Profile::iwarp(), &shared())
        .try_attach(ADDRESS, MemoryKeys::Windows)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("sim0 has no memory windows"), "{error}");
}

#[test]
fn with_windows_neither_end_registers_anything_for_remote_access() {
    let rig = Rig::new();
    let (_controller, disk) = rig.attach(MemoryKeys::Windows);
    rig.finish(crate::both_ends::verify(disk, 1, 8));
    let census = rig.sim.census();
    assert_eq!((census.exposed_bytes, census.open_windows), (0, 0));
    assert!(census.windows > 0 && rig.sim.tally().invalidations > 0);
}

#[test]
fn on_iwarp_a_host_can_write_only_its_own_connections_arena() {
    let rig = Rig::with(Profile::iwarp(), &shared());
    let (own, other) = (rig.host("one", 8), rig.host("two", 8));
    own.io.assert_works();
    other.io.assert_works();
    // For each of the four connections, the host's 4 MiB and the start of the target's arena.
    assert_eq!(rig.sim.census().exposed_bytes, 4 * ((4 << 20) + 8192));
    let domains = rig.sim.census().domains;
    assert_eq!(domains, 1 + 4 + 4, "each connection has a domain at each end");
}
