//! Stacks that are found again, from saved state, a saved file or their disks alone.

use std::fs;

use millrace_control::check;

use super::*;

#[tokio::test]
async fn a_store_on_an_array_returns_from_state_from_a_saved_file_and_from_disks_in_any_order() {
    let dir = scratch();
    let target = Tgt::saving_in(dir.path()).await;
    target.open_files(dir.path(), &["A", "B", "C"]).await;
    target.ok("bdev_raid_create", parity(&["A", "B", "C"])).await;
    target.fill("Array").await;
    target
        .ok("bdev_lvol_snapshot", json!({"lvol_name": "pool/data", "snapshot_name": "old"}))
        .await;
    target.write("pool/data", 0, 8).await.unwrap();
    target.ok("bdev_set_qos_limit", json!({"name": "pool/data", "r_ios_per_sec": 9000})).await;
    target.serve(ONE, "pool/data", "127.0.0.120").await;
    // A member that is newer than the volume's limit and namespace must still be opened first.
    target.ok("bdev_aio_delete", json!({"name": "B"})).await;
    target.until_array_is("degraded").await;
    target.open_files(dir.path(), &["D"]).await;
    target.ok("bdev_raid_add_base_bdev", json!({"raid_bdev": "Array", "base_bdev": "D"})).await;
    target.until_array_is("optimal").await;

    let view = async |target: &Tgt| {
        let arrays = target.ok("bdev_raid_get_bdevs", json!({"category": "online"})).await;
        let volumes = target.ok("bdev_lvol_get_lvols", Value::Null).await;
        (arrays, volumes, target.read("pool/data").await, target.read("pool/old").await)
    };
    let (before, saved) = (view(&target).await, target.saved_config().await);
    assert_eq!((before.2, before.3), (8, 7));
    let identity = target.connect(ONE).await.unwrap().disk().identity();
    target.stop().await;

    assert_eq!(check(&saved, &Options::new()).await, []);
    for options in [Options::new().state_dir(dir.path().join("state")), Options::new()] {
        let target = Tgt::start(options, &saved).await.unwrap();
        assert_eq!(view(&target).await, before);
        assert_eq!(target.disk("pool/data").await.rate_limits().read_ios, 9000);
        assert_eq!(target.connect(ONE).await.unwrap().disk().identity(), identity);
        assert_eq!(target.missing().await, "[]");
        target.stop().await;
    }
    let target = Tgt::empty().await;
    target.open_files(dir.path(), &["D", "C"]).await;
    assert_eq!(target.array_state().await, "configuring");
    target.open_files(dir.path(), &["A"]).await;
    assert_eq!(view(&target).await, before);
}

#[tokio::test]
async fn a_configuration_takes_up_what_it_made_before_even_if_it_says_force() {
    let dir = scratch();
    let calls = |array: &str, pool: &str| {
        let (mut array_params, mut store) = (mirror(&["A", "B"]), store(array));
        (array_params["name"], array_params["force"]) = (array.into(), true.into());
        (store["lvs_name"], store["force"]) = (pool.into(), true.into());
        config([
            ("bdev_aio_create", file(dir.path(), "A")),
            ("bdev_aio_create", file(dir.path(), "B")),
            ("bdev_raid_create", array_params),
            ("bdev_lvol_create_lvstore", store),
            ("bdev_lvol_create", thin("data")),
        ])
    };
    assert_eq!(check(&calls("Array", "pool"), &Options::new()).await, []);
    let target = Tgt::configured(&calls("Array", "pool")).await;
    target.write("pool/data", 0, 7).await.unwrap();
    target.stop().await;

    for other in [calls("Other", "pool"), calls("Array", "other")] {
        let error = Tgt::start(Options::new(), &other).await.err().unwrap();
        assert!(error.to_string().contains("never overwrites"), "{error}");
    }
    assert_eq!(Tgt::configured(&calls("Array", "pool")).await.read("pool/data").await, 7);
}

#[tokio::test]
async fn hosts_wait_for_a_store_whose_disk_is_missing_and_a_blank_one_is_not_made_a_store() {
    let dir = scratch();
    let (own, away) = (path(dir.path(), "A"), path(dir.path(), "away"));
    let target = Tgt::saving_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    target.fill("A").await;
    target.serve(ONE, "pool/data", "127.0.0.121").await;
    target.stop().await;

    fs::rename(&own, &away).unwrap();
    let target = Tgt::saving_in(dir.path()).await;
    assert!(target.connect(ONE).await.is_err());
    fs::rename(&away, &own).unwrap();
    eventually(async || target.missing().await == "[]").await;
    assert_eq!(target.connect(ONE).await.unwrap().read_to_vec(0, 4096).await.unwrap(), [7; 4096]);
    target.stop().await;

    let blank = vec![0; 4 * MIB as usize];
    fs::write(&own, &blank).unwrap();
    let target = Tgt::saving_in(dir.path()).await;
    assert!(target.missing().await.contains("now has no signature"));
    assert!(fs::read(&own).unwrap() == blank);
    target.ok("bdev_examine", json!({"name": "A"})).await;
    assert!(!target.missing().await.contains("signature"));
}

#[tokio::test]
async fn deleting_a_stores_disk_keeps_its_volumes_and_forgets_their_namespaces() {
    let dir = scratch();
    let target = Tgt::saving_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    target.fill("A").await;
    target.serve(ONE, "pool/data", "127.0.0.122").await;
    target.ok("bdev_aio_delete", json!({"name": "A"})).await;
    assert_eq!(target.disk_names().await, [""; 0]);
    target.open_files(dir.path(), &["A"]).await;
    assert_eq!(target.read("pool/data").await, 7);
    target.stop().await;

    let target = Tgt::saving_in(dir.path()).await;
    assert_eq!(target.read("pool/data").await, 7);
    assert_eq!(target.status().await.subsystems[0].namespaces, []);
    assert_eq!(target.missing().await, "[]");
}

#[tokio::test]
async fn a_full_store_stays_usable_and_grows_with_the_members_beneath_it() {
    let dir = scratch();
    let target = Tgt::saving_in(dir.path()).await;
    target.open_files(dir.path(), &["A", "B"]).await;
    target.ok("bdev_raid_create", mirror(&["A", "B"])).await;
    target.fill("Array").await;
    let mut lba = 0;
    while target.write("pool/data", lba, 8).await.is_ok() {
        lba += CLUSTER / 4096;
    }
    assert_eq!(target.write("pool/data", lba, 8).await, Err(IoError::NoSpace));
    target.write("pool/data", 0, 9).await.unwrap();

    let size = target.status().await.stores[0].size;
    for name in ["A", "B"] {
        File::options().write(true).open(path(dir.path(), name)).unwrap().set_len(5 * MIB).unwrap();
        target.ok("bdev_aio_rescan", json!({"name": name})).await;
    }
    target.ok("millrace_disk_rescan", json!({"name": "Array"})).await;
    target.ok("bdev_lvol_grow_lvstore", json!({"lvs_name": "pool"})).await;
    target.write("pool/data", lba, 8).await.unwrap();
    target.stop().await;
    assert_eq!(Tgt::saving_in(dir.path()).await.status().await.stores[0].size, size + MIB);
}

#[tokio::test]
async fn a_check_allows_for_what_the_disks_may_hold_and_still_finds_slips() {
    let dir = scratch();
    let mistakes = async |files: &[&str], served: &str| {
        let files = files.iter().map(|name| ("bdev_aio_create", file(dir.path(), name)));
        let namespace = json!({"nqn": ONE, "namespace": {"bdev_name": served}});
        let rest =
            [("nvmf_create_subsystem", json!({"nqn": ONE})), ("nvmf_subsystem_add_ns", namespace)];
        check(&config(files.chain(rest)), &Options::new()).await.len()
    };
    assert_eq!(mistakes(&["A"], "pool/data").await, 0);
    assert_eq!(mistakes(&["A", "B"], "Array").await, 0);
    assert_eq!(mistakes(&[], "pool/data").await, 1);
    assert_eq!(mistakes(&["A"], "a").await, 1);
    assert_eq!(
        check(&config([("bdev_raid_create", mirror(&["A", "B"]))]), &Options::new()).await.len(),
        1
    );
}

#[tokio::test]
async fn a_configuration_can_start_its_mirror_without_a_lost_member() {
    let dir = scratch();
    let calls = |start: &[(&'static str, Value)]| {
        let files = ["A", "B"].map(|name| ("bdev_aio_create", file(dir.path(), name)));
        let array = [("bdev_raid_create", mirror(&["A", "B"]))];
        let store =
            [("bdev_lvol_create_lvstore", store("Array")), ("bdev_lvol_create", thin("data"))];
        config([&files[..], &array, start, &store].concat())
    };
    let target = Tgt::configured(&calls(&[])).await;
    target.write("pool/data", 0, 7).await.unwrap();
    target.stop().await;

    fs::remove_file(path(dir.path(), "B")).unwrap();
    let refusal = Tgt::start(Options::new(), &calls(&[])).await.err().unwrap().to_string();
    assert!(refusal.contains("millrace_raid_start"), "{refusal}");
    let target =
        Tgt::configured(&calls(&[("millrace_raid_start", json!({"name": "Array"}))])).await;
    assert_eq!(target.read("pool/data").await, 7);
}
