//! Changes while hosts are connected.

use std::fs::File;
use std::net::TcpListener;

use bdev_core::internal::Gate;
use bdev_core::{Disk, NullDisk};
use millrace_control::{Config, Options, check};
use serde_json::{Value, json};

use crate::support::*;

fn null(name: &str) -> Value {
    json!({"name": name, "num_blocks": 2048, "block_size": 512})
}

#[tokio::test]
async fn an_attached_controller_follows_namespaces_that_appear_grow_hide_and_go() {
    let (dir, target, host) = (scratch(), Tgt::empty().await, Tgt::empty().await);
    target.ok("bdev_null_create", null("First")).await;
    target.serve(ONE, "First", "127.0.0.1").await;
    assert_eq!(host.attach("Far", &target, ONE).await, json!(["Farn1"]));

    let file = image(dir.path(), "a.img");
    target.ok("bdev_aio_create", json!({"name": "File", "filename": file})).await;
    let namespace = json!({"bdev_name": "File", "nsid": 7, "no_auto_visible": true});
    target.ok("nvmf_subsystem_add_ns", json!({"nqn": ONE, "namespace": namespace})).await;
    assert_eq!(Tgt::empty().await.attach("Late", &target, ONE).await, json!(["Laten1"]));
    target.ok("nvmf_ns_add_host", json!({"nqn": ONE, "nsid": 7, "host": HOST})).await;
    let blocks = async || {
        host.ok("bdev_get_bdevs", json!({"name": "Farn7", "timeout": 30_000})).await[0]["num_blocks"].take()
    };
    assert_eq!(blocks().await, 2048);

    File::options().write(true).open(&file).unwrap().set_len(2 << 20).unwrap();
    target.ok("bdev_aio_rescan", json!({"name": "File"})).await;
    eventually(async || blocks().await == 4096).await;

    target.ok("nvmf_ns_remove_host", json!({"nqn": ONE, "nsid": 7, "host": HOST})).await;
    eventually(async || host.disk_names().await == ["Farn1"]).await;
    target.ok("bdev_null_delete", json!({"name": "First"})).await;
    eventually(async || host.disk_names().await.is_empty()).await;
    host.ok("bdev_nvme_detach_controller", json!({"name": "Far"})).await;
    assert_eq!(host.ok("bdev_nvme_get_controllers", Value::Null).await, json!([]));
}

#[tokio::test]
async fn a_removed_host_is_cut_off_and_cannot_return() {
    let target = Tgt::empty().await;
    target.ok("bdev_null_create", null("Null0")).await;
    target.serve(ONE, "Null0", "127.0.0.1").await;
    target.ok("nvmf_subsystem_add_host", json!({"nqn": ONE, "host": HOST})).await;
    target.ok("nvmf_subsystem_allow_any_host", json!({"nqn": ONE, "allow_any_host": false})).await;
    let disk = target.connect(ONE).await.unwrap();
    disk.read_to_vec(0, 512).await.unwrap();
    target.ok("nvmf_subsystem_remove_host", json!({"nqn": ONE, "host": HOST})).await;
    let queues = target.ok("nvmf_subsystem_get_qpairs", json!({"nqn": ONE})).await;
    assert!(queues.as_array().unwrap().iter().all(|queue| queue["qid"] == 0), "{queues}");
    assert!(target.connect(ONE).await.unwrap_err().to_string().contains("allow"));
}

#[tokio::test]
async fn removing_a_host_whose_write_is_stuck_is_not_reported_as_done() {
    let (target, lower) = (Tgt::empty().await, Disk::new("lower", NullDisk::new(512, 8)).unwrap());
    let gate = Gate::new(lower, |_| ());
    target.ok("bdev_null_create", null("Null0")).await;
    target.serve(ONE, "Null0", "127.0.0.1").await;
    target.ok("nvmf_subsystem_remove_ns", json!({"nqn": ONE, "nsid": 1})).await;
    let subsystem = target.0.target().subsystem(ONE).unwrap();
    subsystem.add_namespace(&Disk::new("gated", gate.clone()).unwrap()).unwrap();
    target.ok("nvmf_subsystem_add_host", json!({"nqn": ONE, "host": HOST})).await;
    target.ok("nvmf_subsystem_allow_any_host", json!({"nqn": ONE, "allow_any_host": false})).await;
    let disk = target.connect(ONE).await.unwrap();
    gate.hold(true);
    let _write = disk.write(0, disk.alloc(512).await.unwrap());
    eventually(async || gate.held() == 1).await;

    let removal = json!({"nqn": ONE, "host": HOST, "timeout_ms": 20});
    assert!(target.refusal("nvmf_subsystem_remove_host", removal).await.contains("yet to finish"));
    gate.release();
    eventually(async || subsystem.controller_count() == 0).await;
}

#[tokio::test]
async fn a_port_stays_open_until_its_last_subsystem_leaves() {
    let target = Tgt::empty().await;
    target.ok("bdev_null_create", null("Null0")).await;
    target.serve(ONE, "Null0", "127.0.0.95").await;
    let (address, socket) = (target.address(ONE).await, target.host_and_port(ONE).await);
    target.ok("nvmf_create_subsystem", json!({"nqn": TWO})).await;
    target.ok("nvmf_subsystem_add_listener", json!({"nqn": TWO, "listen_address": address})).await;
    target.ok("nvmf_delete_subsystem", json!({"nqn": ONE})).await;
    assert!(TcpListener::bind(&socket).is_err());
    target
        .ok("nvmf_subsystem_remove_listener", json!({"nqn": TWO, "listen_address": address}))
        .await;
    TcpListener::bind(&socket).unwrap();
    // The deleted subsystem's disk is free again.
    assert_eq!(
        target
            .ok("nvmf_subsystem_add_ns", json!({"nqn": TWO, "namespace": {"bdev_name": "Null0"}}))
            .await,
        1
    );
}

#[tokio::test]
async fn a_call_that_fails_changes_nothing() {
    let (dir, target) = (scratch(), Tgt::empty().await);
    let (file, uuid) = (image(dir.path(), "a.img"), "6c61625f-6469-4573-8b00-000000000001");
    target.ok("bdev_aio_create", json!({"name": "File", "filename": file, "uuid": uuid})).await;
    target.ok("bdev_null_create", null("Null0")).await;
    target.serve(ONE, "File", "127.0.0.1").await;
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": taken.local_addr().unwrap().port()});
    let namespace = |fields: Value| json!({"nqn": ONE, "namespace": fields});
    let before = target.view().await;
    for (method, params, cause) in [
        ("bdev_uring_create", json!({"name": "Again", "filename": file}), "shared"),
        (
            "bdev_null_create",
            json!({"name": "Twin", "num_blocks": 8, "block_size": 512, "uuid": uuid}),
            "same UUID",
        ),
        ("bdev_null_resize", json!({"name": "Null0", "new_size": 0}), "cannot shrink"),
        ("bdev_malloc_delete", json!({"name": "File"}), "another kind"),
        ("nvmf_subsystem_add_ns", namespace(json!({"bdev_name": "Null0", "uuid": uuid})), "UUID"),
        ("nvmf_subsystem_add_ns", namespace(json!({"bdev_name": "File"})), "in use"),
        (
            "nvmf_subsystem_add_ns",
            namespace(json!({"bdev_name": "Null0", "nsid": 1025})),
            "max_namespaces",
        ),
        (
            "nvmf_subsystem_add_ns",
            namespace(json!({"bdev_name": "Null0", "eui64": "+123456789abcdef"})),
            "hexadecimal",
        ),
        ("nvmf_subsystem_add_listener", json!({"nqn": ONE, "listen_address": address}), "in use"),
        (
            "nvmf_create_subsystem",
            json!({"nqn": TWO, "min_cntlid": 9, "max_cntlid": 8}),
            "Unable to create",
        ),
        ("nvmf_ns_add_host", json!({"nqn": ONE, "nsid": 1, "host": HOST}), "no_auto_visible"),
        ("millrace_disk_accept", json!({"name": "File"}), "not missing"),
    ] {
        let refusal = target.refusal(method, params).await;
        assert!(refusal.contains(cause), "{method}: {refusal}");
        assert_eq!(target.view().await, before, "{method}");
    }
}

#[tokio::test]
async fn a_check_finds_every_mistake_and_opens_nothing() {
    let dir = scratch();
    let (mut config, new) = (Config::new(), dir.path().join("new.img"));
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": taken.local_addr().unwrap().port()});
    let mut remote = address.clone();
    (remote["name"], remote["subnqn"]) = ("Far".into(), TWO.into());
    config.push(
        "millrace_disk_create",
        json!({"name": "File", "disk": format!("{}?size=1M", new.display())}),
    );
    config.push("bdev_nvme_attach_controller", remote);
    config.push("nvmf_create_transport", json!({"trtype": "tcp"}));
    config.push("nvmf_create_subsystem", json!({"nqn": ONE}));
    config.push("nvmf_subsystem_add_listener", json!({"nqn": ONE, "listen_address": address}));
    for disk in ["File", "Farn1"] {
        config.push("nvmf_subsystem_add_ns", json!({"nqn": ONE, "namespace": {"bdev_name": disk}}));
    }
    assert_eq!(check(&config, &Options::new()).await, []);
    taken.set_nonblocking(true).unwrap();
    assert!(!new.exists() && taken.accept().is_err());

    config.push("bdev_nul_create", null("Null0"));
    config.push("nvmf_subsystem_add_ns", json!({"nqn": ONE, "namespace": {"bdev_name": "Flie"}}));
    config.push(
        "nvmf_subsystem_add_ns",
        json!({"nqn": ONE, "namespace": {"bdev_name": "Farn2", "nsid": 2}}),
    );
    let mistakes = check(&config, &Options::new()).await;
    assert_eq!(mistakes.len(), 3, "{mistakes:?}");
    for (mistake, cause) in
        mistakes.iter().zip(["\"bdev_null_create\"?", "\"File\"?", "already exists"])
    {
        assert!(mistake.to_string().contains(cause), "{mistake}");
    }
}

#[tokio::test]
async fn a_name_stands_only_for_its_addresses_in_the_family_of_adrfam() {
    let target = Tgt::empty().await;
    target.ok("nvmf_create_transport", json!({"trtype": "tcp"})).await;
    for (nqn, family) in [(ONE, "IPv4"), (TWO, "IPv6")] {
        target.ok("nvmf_create_subsystem", json!({"nqn": nqn})).await;
        let address =
            json!({"trtype": "tcp", "adrfam": family, "traddr": "localhost", "trsvcid": 0});
        let params = json!({"nqn": nqn, "listen_address": address});
        match target.0.call("nvmf_subsystem_add_listener", params).await {
            Ok(_) => assert_eq!(target.address(nqn).await["adrfam"], family),
            // Not every machine has IPv6 on its loopback.
            Err(error) => assert_eq!(family, "IPv6", "{error}"),
        }
    }
}
