//! Saved state that an earlier or a later release has written.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use millrace_control::internal::{decode_state, encode_state};
use millrace_control::{Config, Options};
use serde_json::{Value, json};

use crate::layers::custom;
use crate::support::*;

// Never change these files: every release must restore them.
const VERSION_1: &[u8] = include_bytes!("version-1.state");
/// It has a custom disk, and names a key, a controller, a Ceph image and a store that are not there.
const VERSION_1_ABSENT: &[u8] = include_bytes!("version-1-absent.state");

/// Makes a state directory in `dir`, and returns the path of its file.
fn state_in(dir: &Path, bytes: &[u8]) -> PathBuf {
    DirBuilder::new().mode(0o700).create(dir.join("state")).unwrap();
    let file = dir.join("state/state");
    fs::write(&file, bytes).unwrap();
    file
}

#[tokio::test]
async fn version_1_gives_hosts_what_it_gave_them_and_each_object_can_be_deleted() {
    let dir = scratch();
    let file = state_in(dir.path(), VERSION_1);
    let target = Tgt::saving_in(dir.path()).await;
    let status = target.ok("millrace_get_status", Value::Null).await;
    let subsystem = &status["subsystems"][0];
    assert_eq!(subsystem["serial"], "6E38440F37B4528092CA");
    assert_eq!(subsystem["allowed_hosts"], json!([HOST]));
    assert_eq!(subsystem["namespaces"][0]["uuid"], "8ce7c747-8430-44d7-82b9-81ad214b45f2");
    assert_eq!(subsystem["namespaces"][0]["visible_to"], json!([HOST]));
    assert_eq!(target.disk_names().await, ["A", "B", "C", "Array"]);
    assert_eq!(status["disks"][2]["limits"]["ios"], 9000);

    // Each of these finds its record by a key that it works out afresh.
    let address = target.address(ONE).await;
    for (method, params) in [
        ("nvmf_discovery_remove_referral", json!({"address": address})),
        ("nvmf_subsystem_remove_listener", json!({"nqn": ONE, "listen_address": address})),
        ("nvmf_ns_remove_host", json!({"nqn": ONE, "nsid": 1, "host": HOST})),
        ("nvmf_subsystem_remove_host", json!({"nqn": ONE, "host": HOST})),
        ("bdev_raid_delete", json!({"name": "Array"})),
        ("bdev_set_qos_limit", json!({"name": "C", "rw_ios_per_sec": 0})),
        ("bdev_null_delete", json!({"name": "A"})),
        ("bdev_raid_set_options", json!({})),
        ("nvmf_subsystem_allow_any_host", json!({"nqn": ONE, "allow_any_host": true})),
    ] {
        target.ok(method, params).await;
    }
    target.stop().await;
    let left = decode_state(&fs::read(file).unwrap()).unwrap().into_keys().map(|key| key.join(" "));
    let subsystem = format!("subsystem {ONE}");
    assert_eq!(
        Vec::from_iter(left),
        ["disk B", "disk C", "setting bdev_raid_set_options ", &subsystem, "transport tcp"]
    );
}

#[tokio::test]
async fn version_1_waits_for_what_is_absent_and_each_object_can_be_deleted() {
    let dir = scratch();
    let file = state_in(dir.path(), VERSION_1_ABSENT);
    let target = custom::start_in(dir.path()).await;
    let disks = target.ok("bdev_get_bdevs", json!({"name": "Shifted"})).await;
    assert_eq!(disks[0]["uuid"], "e49f97a5-3c94-45b4-afdc-edc61660e782");
    assert_eq!(disks[0]["num_blocks"], 62);
    let missing = target.missing().await;
    for object in ["/nonexistent/host.key", "/nonexistent/File.img", "127.0.0.117:1", "Image"] {
        assert!(missing.contains(object), "{missing}");
    }
    let saved = || decode_state(&fs::read(&file).unwrap()).unwrap();
    assert_eq!(saved(), decode_state(VERSION_1_ABSENT).unwrap());

    for (method, params) in [
        ("nvmf_delete_subsystem", json!({"nqn": ONE})),
        ("keyring_file_remove_key", json!({"name": "key"})),
        ("bdev_nvme_detach_controller", json!({"name": "Far"})),
        ("bdev_rbd_delete", json!({"name": "Image"})),
        ("bdev_rbd_unregister_cluster", json!({"name": "ceph"})),
        ("bdev_aio_delete", json!({"name": "File"})),
        ("test.shift_delete", json!({"name": "Shifted"})),
    ] {
        target.ok(method, params).await;
    }
    target.stop().await;
    assert_eq!(Vec::from_iter(saved().into_keys()), [["disk", "Null"]]);
}

#[tokio::test]
async fn what_only_a_later_release_knows_stops_the_start_by_name_and_is_left_as_it_is() {
    for (object, field, cause) in [
        ("", "method", "there is no method \"later\". It was left as it is; run the newer release"),
        ("", "colour", "unknown field `colour`"),
        ("/pin", "colour", "unknown field `colour`"),
        ("/params", "colour", "bdev_null_create has no parameter \"colour\""),
    ] {
        let mut entries = decode_state(VERSION_1).unwrap();
        let record = entries.get_mut(&vec!["disk".into(), "C".into()]).unwrap();
        record.pointer_mut(object).unwrap()[field] = "later".into();
        let (dir, later) = (scratch(), encode_state(&entries));
        let file = state_in(dir.path(), later.as_bytes());
        let options = Options::new().state_dir(dir.path().join("state"));
        let error = Tgt::start(options, &Config::new()).await.err().unwrap().to_string();
        assert!(error.contains("at disk C") && error.contains(cause), "{error}");
        assert_eq!(fs::read_to_string(file).unwrap(), later);
    }
}
