//! Names, identifiers and claims.

use bdev_core::internal::Registry;
use bdev_core::{Disk, DiskOptions, NullDisk, Op};
use futures_lite::future::block_on;
use uuid::Uuid;

use crate::rig::{Core, gated, now, ram, settle};

fn null(name: &str, options: DiskOptions) -> Disk {
    Disk::with_options(name, NullDisk::new(512, 8), &options).unwrap()
}

#[test]
fn a_repeated_name_uuid_or_nguid_is_refused_and_leaves_no_trace() {
    let (registry, uuid) = (Registry::new(), Uuid::from_u128(1));
    registry.insert(null("a", DiskOptions::new().uuid(uuid).nguid([2; 16]))).unwrap();
    for (name, options, what) in [
        ("a", DiskOptions::new(), "name"),
        ("b", DiskOptions::new().uuid(uuid), "UUID"),
        ("b", DiskOptions::new().nguid([2; 16]), "NGUID"),
    ] {
        let error = registry.insert(null(name, options)).unwrap_err().to_string();
        assert_eq!(error, format!("disk {name:?} has the same {what} as disk \"a\""));
    }
    assert_eq!(registry.disks().len(), 1);
    assert_eq!(registry.get("b").unwrap_err().to_string(), "there is no disk \"b\"");
    block_on(registry.remove("a")).unwrap();
    registry.insert(null("a", DiskOptions::new().uuid(uuid).nguid([2; 16]))).unwrap();
}

#[test]
fn a_name_stays_taken_until_the_last_request_has_ended() {
    let (registry, (gate, disk)) = (Registry::new(), gated(ram(), |_| {}));
    registry.insert(disk.clone()).unwrap();
    let core = Core::new(&disk);
    gate.hold(true);
    core.submit(Op::Write, 0, 1, 1);
    let mut removal = Box::pin(registry.remove("gate"));
    assert!(now(&mut removal).is_none());
    settle(&[&core.reactor]);
    assert!(now(&mut removal).is_none());
    assert!(registry.insert(null("gate", DiskOptions::new())).is_err());
    gate.release();
    settle(&[&core.reactor]);
    now(removal).unwrap().unwrap();
    registry.insert(null("gate", DiskOptions::new())).unwrap();
}

#[test]
fn a_claim_excludes_others_until_it_is_dropped() {
    let disk = ram();
    let claim = disk.claim("array md0").unwrap();
    assert_eq!(disk.claim("x").unwrap_err().to_string(), "disk \"ram\" is in use by array md0");
    drop(claim);
    drop(disk.claim("x").unwrap());
    block_on(disk.remove());
    assert_eq!(disk.claim("x").unwrap_err().to_string(), "disk \"ram\" has been removed");
}

#[test]
fn an_impossible_disk_is_refused_by_name() {
    let nil = DiskOptions::new().uuid(Uuid::nil());
    for (block_size, blocks, options, fault) in [
        (520, 8, DiskOptions::new(), "not a power of two"),
        (512, 0, DiskOptions::new(), "smaller than one block"),
        (512, u64::MAX, DiskOptions::new(), "8 EiB"),
        (512, 8, nil, "all zeroes"),
    ] {
        let error = Disk::with_options("d", NullDisk::new(block_size, blocks), &options);
        let error = error.unwrap_err().to_string();
        assert!(error.starts_with("disk \"d\"") && error.contains(fault), "{error}");
    }
}
