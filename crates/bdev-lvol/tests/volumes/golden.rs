//! Stores that earlier releases wrote, which every later one must read.
//!
//! A new version of the format adds an image, with `MILLRACE_NEW_IMAGE=FILE`. None is ever replaced.

use bdev_lvol::Store;
use bdev_sim::Drive;

use crate::reader;
use crate::rig::{BLOCKS, CLUSTER, HEAD, create, open, read, run, used, write};

/// Files in `tests/images`, each with the UUIDs of its store and of its volumes.
const IMAGES: [(&str, [&str; 5]); 1] = [(
    "version-1.img",
    [
        "5e9e98d9-7d1c-49e0-91e5-cb16ecd9489a",
        "fec52f6d-abf8-4f29-bbf0-76ad0e379b52",
        "524eccb1-cebf-4ac0-8204-b5fa1f374beb",
        "a66686f7-5201-46fa-985f-a0a1df236b6a",
        "860aa4a1-4536-4231-83ba-05de7e4f353c",
    ],
)];
const CLUSTERS: u64 = HEAD + 8;
const FAR: u64 = 70_000;

async fn stock(store: &Store) {
    let thick = store.create_thick("thick", 2 * CLUSTER).await.unwrap();
    write(&thick, BLOCKS - 1, 2, 1).await.unwrap();
    let thin = store.create_thin("thin", (FAR + 1) * CLUSTER).await.unwrap();
    write(&thin, 1, 1, 2).await.unwrap();
    write(&thin, FAR * BLOCKS, BLOCKS, 3).await.unwrap();
    let clone = thin.snapshot("snäpshot").await.unwrap().create_clone("clone").await.unwrap();
    write(&clone, 2, 1, 4).await.unwrap();
    write(&thin, 300 * BLOCKS, 1, 5).await.unwrap();
}

/// Returns the UUIDs of the store and of its volumes.
async fn check(drive: &Drive) -> [String; 5] {
    let store = open(drive).await;
    assert_eq!((&*store.info().name, store.info().data_clusters, used(&store)), ("pool", 8, 6));
    let [thick, thin, snapshot, clone] = store.volumes().try_into().unwrap();
    let (large, parent) = ((FAR + 1) * CLUSTER, Some(snapshot.uuid()));
    for (volume, name, expected) in [
        (&thick, "thick", (2 * CLUSTER, true, false, None, 2)),
        (&thin, "thin", (large, false, false, parent, 3)),
        (&snapshot, "snäpshot", (large, false, true, None, 2)),
        (&clone, "clone", (large, false, false, parent, 2)),
    ] {
        let info = volume.info();
        assert_eq!((&*info.name, info.read_only), (name, info.snapshot));
        assert_eq!(
            (info.size, info.thick, info.snapshot, info.parent, info.mapped_clusters),
            expected
        );
    }
    assert_eq!(read(&thick, 0, 2 * BLOCKS).await, [(0, BLOCKS - 1), (1, 2), (0, BLOCKS - 1)]);
    assert_eq!(read(&clone, 0, BLOCKS).await, [(0, 1), (2, 1), (4, 1), (0, BLOCKS - 3)]);
    assert_eq!(read(&thin, 300 * BLOCKS, BLOCKS).await, [(5, 1), (0, BLOCKS - 1)]);
    for volume in [&thin, &snapshot] {
        assert_eq!(read(volume, 0, BLOCKS).await, [(0, 1), (2, 1), (0, BLOCKS - 2)]);
    }
    for volume in [&thin, &snapshot, &clone] {
        assert_eq!(read(volume, FAR * BLOCKS, BLOCKS).await, [(3, BLOCKS)]);
    }
    let (address, shared) = reader::volume(drive, "clone").clusters[&FAR];
    assert_eq!((drive.peek(address, 1), shared), (vec![3], true));

    write(&thin, FAR * BLOCKS, 1, 6).await.unwrap();
    for (volume, byte) in [(&thin, 6), (&snapshot, 3), (&clone, 3)] {
        assert_eq!(read(volume, FAR * BLOCKS - 1, 2).await, [(0, 1), (byte, 1)]);
    }
    [store.info().uuid, thick.uuid(), thin.uuid(), snapshot.uuid(), clone.uuid()].map(String::from)
}

#[test]
fn every_committed_image_opens_and_takes_writes() {
    for (image, uuids) in IMAGES {
        let drive = Drive::new(512, CLUSTERS * BLOCKS);
        let path = format!("{}/tests/images/{image}", env!("CARGO_MANIFEST_DIR"));
        drive.poke(0, &std::fs::read(path).unwrap());
        assert_eq!(run(async move { check(&drive).await }), uuids);
    }
}

#[test]
fn this_release_writes_a_store_like_theirs() {
    run(async {
        let drive = Drive::new(512, CLUSTERS * BLOCKS);
        let store = create(&drive).await;
        stock(&store).await;
        store.close().await.unwrap();
        if let Some(path) = std::env::var_os("MILLRACE_NEW_IMAGE") {
            std::fs::write(path, drive.peek(0, (CLUSTERS * CLUSTER) as usize)).unwrap();
        }
        check(&drive).await;
    });
}
