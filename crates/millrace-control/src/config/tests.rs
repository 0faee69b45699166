use std::fs;

use serde_json::json;

use super::*;

fn read(text: impl AsRef<[u8]>) -> Result<Vec<(String, Value, String)>, String> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("tgt.json");
    fs::write(&path, text).unwrap();
    let short = |text: String| text.replace(&format!("{}/", dir.path().display()), "");
    let config = Config::read(&path).map_err(|error| short(error.to_string()))?;
    Ok(config.calls.into_iter().map(|call| (call.method, call.params, short(call.place))).collect())
}

#[test]
fn spdks_sections_and_batches_become_calls_in_order() {
    let text = "\u{feff}{\"note\": 1, \"subsystems\": [ // by hand\r
        {\"subsystem\": \"vmd\", \"config\": null}, {\"subsystem\": \"nbd\", \"config\": []},\r
        {\"subsystem\": \"nvmf\", \"config\": [{\"method\": \"a\"}, [], [\r
            {\"params\": null, \"method\": \"b\"},\r
            {\"method\": \"c\", \"params\": {\"listen_address\": {\"trsvcid\": 4420}}},\r
        ]]}]}";
    let expected = [
        ("a", Value::Null, "tgt.json, nvmf entry 1"),
        ("b", Value::Null, "tgt.json, nvmf entry 3, call 1"),
        ("c", json!({"listen_address": {"trsvcid": 4420}}), "tgt.json, nvmf entry 3, call 2"),
    ];
    let expected = expected.map(|(method, params, place)| (method.into(), params, place.into()));
    assert_eq!(read(text).unwrap(), expected);
    assert_eq!(read(r#"{"subsystem": "bdev", "config": [{"method": "a"}]}"#).unwrap()[0].0, "a");
    assert_eq!(read(r#"{"subsystems": []}"#).unwrap(), []);
}

#[test]
fn nothing_long_is_copied_for_each_call() {
    let long = "a".repeat(257);
    let port = |addr, groups| json!({"ports": [{"portid": 1, "addr": addr, "ana_groups": groups, "subsystems": ["a"]}]});
    let address = |host| json!({"trtype": "tcp", "adrfam": "ipv4", "traddr": host, "trsvcid": 1});
    for (file, expected) in [
        (json!({"subsystem": long, "config": []}), "257 bytes, over the limit of 256"),
        (json!({"subsystems": [{"nqn": long}]}), "257 bytes, over the limit of 256"),
        (port(address(&*long), json!([])), "257 bytes, over the limit of 256"),
        (port(address("::"), json!([{"grpid": 129}])), "groups end at 128"),
    ] {
        let message = read(file.to_string()).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert!(read(format!("[Nvme]\nHostNQN {long}")).unwrap_err().contains("line 2"));
}

#[test]
fn a_mistake_in_the_structure_is_named_with_its_place() {
    let entry =
        |entry| format!(r#"{{"subsystems": [{{"subsystem": "bdev", "config": [{entry}]}}]}}"#);
    for (text, expected) in [
        ("{\n  \"subsystems\": [}".into(), "tgt.json, line 2, column 18: unexpected close brace"),
        (String::new(), "tgt.json, line 1, column 1: there is no JSON value"),
        ("[]".into(), "tgt.json: expected an object, not a list"),
        ("{}".into(), r#"tgt.json: the key "subsystems" is missing"#),
        (r#"{"subsytems": []}"#.into(), r#"did you mean "subsystems"?"#),
        (r#"{"subsystems": {}}"#.into(), r#""subsystems" must be a list, not an object"#),
        (r#"{"subsystems": [{"subsystem": "a", "confg": []}]}"#.into(), r#"mean "config"?"#),
        (r#"{"subsystems": [{"subsystem": "a"}]}"#.into(), r#"1: the key "config" is missing"#),
        (entry(r#"{"method": "a", "param": {}}"#), r#"bdev entry 1: there is no key "param"; did"#),
        (entry(r#"{"method": "a", "method": "b"}"#), r#"the key "method" is given twice"#),
        (entry(r#"{"method": "a", "params": []}"#), r#""params" must be an object, not a list"#),
        (entry(r#"{"params": {}}"#), r#"bdev entry 1: the key "method" is missing"#),
        (entry("[[]]"), "bdev entry 1, call 1: expected an object, not a list"),
    ] {
        let message = read(&text).unwrap_err();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn the_older_format_makes_each_kind_of_disk() {
    let text = "\u{feff}# as in 2019\r
        [Global]\r\n  ReactorMask 0x3\r
        [nvme]  # the drives\r
          TransportID “trtype:RDMA adrfam:IPv6 traddr:::1 \\\r
             trsvcid:4420 subnqn:nqn.a” Nvme0\r
          transportid\u{a0}'TRTYPE=PCIe traddr=0000:01:00.0' Nvme1 # local\r
          RetryCount 4\r\n  TimeoutUsec 5\r\n  ActionOnTimeout Reset\r\n  HotplugEnable No\r
          HostNQN nqn.host\r
        [Null]\n Dev Null0 8\n Dev Null1 8 4096
        [Malloc]\n LunSizeInMB 1\n NumberOfLuns 2
        [AIO]\n AIO \"my disk.img\" File0 4096";
    let disk = |name, size, blocks| json!({"name": name, "block_size": size, "num_blocks": blocks});
    let remote = json!({"name": "Nvme0", "trtype": "RDMA", "adrfam": "IPv6", "traddr": "::1",
        "trsvcid": "4420", "subnqn": "nqn.a", "hostnqn": "nqn.host"});
    let local = json!({"name": "Nvme1", "trtype": "PCIe", "traddr": "0000:01:00.0"});
    let file = json!({"filename": "my disk.img", "name": "File0", "block_size": 4096});
    let expected = [
        ("bdev_nvme_set_options", json!({"timeout_us": 5, "action_on_timeout": "reset"}), 9),
        ("bdev_malloc_create", disk("Malloc0", 512, 2048), 17),
        ("bdev_malloc_create", disk("Malloc1", 512, 2048), 17),
        ("bdev_nvme_attach_controller", remote, 5),
        ("bdev_nvme_attach_controller", local, 7),
        ("bdev_null_create", disk("Null0", 512, 16384), 14),
        ("bdev_null_create", disk("Null1", 4096, 2048), 15),
        ("bdev_aio_create", file, 20),
    ]
    .map(|(method, params, line)| (method.into(), params, format!("tgt.json, line {line}")));
    assert_eq!(read(text).unwrap(), expected);
}

#[test]
fn a_line_that_goes_on_keeps_its_indent_between_two_values() {
    let params = |text| read(text).unwrap().remove(0).1;
    assert_eq!(params("[Null]\nDev A 10\\\r\n  512"), params("[Null]\nDev A 10 512"));
}

#[test]
fn a_mistake_in_the_older_format_is_named_with_its_line() {
    for (text, expected) in [
        ("[Nvme", "line 1: Invalid argument: the heading has no closing ]"),
        ("[Null] Dev Null0 1", r#""Dev Null0 1" needs a line of its own"#),
        ("[Null]\n[Subsystem1]", r#"line 2: Invalid argument: there is no section "Subsystem1""#),
        ("[Nvme]\nTransprtId a b", r#"did you mean "TransportId"?"#),
        ("[Nvme]\nTransportId \"trtype:TCP b", "a quote is not closed"),
        ("[Nvme]\nTransportId trtype:TCP traddr:a b", r#"as TransportId "trtype:..."#),
        ("[Nvme]\nTransportId 'trtype:TCP addr:a' b", r#""addr:a" is not KEY:VALUE"#),
        ("[Nvme]\nTransportId 'traddr:a traddr:b' b", "traddr is given twice"),
        ("[Nvme]\nActionOnTimeout Rset", "is not None, Reset or Abort"),
        ("[Nvme]\nHotplugEnable maybe", "neither Yes nor No"),
        ("[Malloc]\nNumberOfLuns 1", "[Malloc] lacks LunSizeInMB"),
        ("[Malloc]\nNumberOfLuns 1\nNumberOfLuns 2", "line 3: Invalid argument: NumberOfLuns is"),
        ("[Malloc]\nNumberOfLuns 2000\nLunSizeInMB 1", "over the limit of 1024"),
        ("[Null]\nDev Null0 1G", r#""1G" is not a whole number that Dev can take"#),
    ] {
        let message = read(text).unwrap_err();
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn a_file_may_have_16_mib_and_must_exist() {
    let mut text = br#"{"subsystems": []}"#.to_vec();
    text.resize(json::MAX_LEN, b' ');
    assert_eq!(read(&text).unwrap(), []);
    text.push(b' ');
    assert!(read(&text).unwrap_err().contains("over the limit of 16 MiB"));
    let dir = tempfile::tempdir().unwrap();
    let error = Config::read(dir.path().join("absent.json")).unwrap_err();
    assert!(error.code() == -2 && error.to_string().contains("absent.json: No such file"));
}

const UUID: &str = "3f2c1f0e-7b1d-4c55-9a11-0d6c0e5a7001";

/// With every key that nvmetcli saves. Nothing here opens the paths.
fn saved_by_nvmetcli() -> Value {
    json!({
        "discovery": {"nqn": "nqn.2014-08.org.nvmexpress.discovery"},
        "hosts": [{
            "nqn": "hostnqn",
            "dhchap": {"key": "", "ctrl_key": "", "hash": "hmac(sha256)", "dhgroup": "null"},
        }],
        "ports": [{
            "portid": 1,
            "addr": {
                "adrfam": "ipv6", "traddr": "::1", "treq": "not specified", "trsvcid": 4420,
                "trtype": "tcp", "tsas": "none",
            },
            "param": {"inline_data_size": "16384", "max_queue_size": "1024", "pi_enable": "0"},
            "ana_groups": [{"grpid": 1, "ana": {"state": "optimized"}}],
            "referrals": [],
            "subsystems": ["testnqn"],
        }],
        "subsystems": [{
            "nqn": "testnqn",
            "allowed_hosts": ["hostnqn"],
            "attr": {
                "allow_any_host": "0", "cntlid_max": "99", "cntlid_min": "7", "firmware": "6.12.9",
                "ieee_oui": "0x000000", "model": "Linux", "pi_enable": "0", "qid_max": "128",
                "serial": "0123456789abcdef0123", "version": "1.3",
            },
            "passthru": [{"enable": 0, "device": {"path": "(null)"}, "clear_ids": 0}],
            "namespaces": [
                {
                    "nsid": 2000, "enable": 1, "ana": {"grpid": "1"}, "ana_grpid": 1,
                    "resv": {"enable": "0"},
                    "device": {"path": "/dev/absent", "uuid": UUID, "nguid": uuid::Uuid::nil().to_string()},
                },
                {"nsid": 3, "enable": 0, "device": {"path": "(null)"}},
            ],
        }],
    })
}

fn import(root: &Value) -> Result<nvmet::Import, String> {
    assert!(is_nvmetcli(root));
    nvmet::import(&Node::new(root, "nvmet.json".into()).unwrap()).map_err(|error| error.to_string())
}

fn with(pointer: &str, value: Value) -> Value {
    let mut root = saved_by_nvmetcli();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    root.pointer_mut(parent).unwrap()[key] = value;
    root
}

#[test]
fn nvmets_target_becomes_calls_that_keep_what_hosts_see() {
    let import = import(&saved_by_nvmetcli()).unwrap();
    let calls: Vec<_> = import.calls.iter().map(|call| json!([call.method, call.params])).collect();
    let expected = json!([
        ["nvmf_create_transport", {"trtype": "tcp"}],
        ["nvmf_create_subsystem", {
            "nqn": "testnqn", "lenient_nqn": true, "allow_any_host": false, "max_namespaces": 2000,
            "serial_number": "0123456789abcdef0123", "model_number": "Linux",
            "firmware_revision": "6.12.9", "min_cntlid": 7, "max_cntlid": 99, "ana_reporting": true,
        }],
        ["nvmf_subsystem_add_host", {"nqn": "testnqn", "host": "hostnqn", "lenient_nqn": true}],
        ["millrace_disk_create", {"name": "testnqnn2000", "disk": "file:/dev/absent"}],
        ["nvmf_subsystem_add_ns", {"nqn": "testnqn", "namespace": {
            "bdev_name": "testnqnn2000", "nsid": 2000, "uuid": UUID, "nguid": "0".repeat(32),
            "anagrpid": 1,
        }}],
        ["nvmf_subsystem_add_listener", {"nqn": "testnqn", "listen_address": {
            "trtype": "tcp", "adrfam": "IPv6", "traddr": "::1", "trsvcid": "4420",
        }}],
    ]);
    assert_eq!(Value::from(calls), expected);
    let disabled =
        "nvmet.json, subsystem \"testnqn\", namespace 3: it is disabled, so it is not served";
    assert_eq!(import.notices, [disabled]);
}

#[test]
fn ana_groups_their_states_and_referrals_are_carried_over() {
    let mut root = with("/subsystems/0/namespaces/0/ana_grpid", json!(5));
    root["ports"][0]["ana_groups"] = json!([
        {"grpid": 1, "ana": {"state": "non-optimized"}},
        {"grpid": 2, "ana": {"state": "optimized"}},
        {"grpid": 3, "ana": {"state": "persistent-loss"}},
    ]);
    let addr = json!({
        "adrfam": "ipv4", "portid": "2", "traddr": "127.0.0.2", "treq": "not specified",
        "trsvcid": "8009", "trtype": "rdma",
    });
    root["ports"][0]["referrals"] = json!([{"name": "on", "enable": 1, "addr": addr}, {"name": "off", "enable": 0, "addr": addr}]);
    let calls = import(&root).unwrap().calls;
    let [.., namespace, listener, referral] = &calls[..] else { panic!("{calls:?}") };
    assert_eq!(namespace.params["namespace"]["anagrpid"], 5);
    let states = [(1, "non_optimized"), (3, "inaccessible"), (5, "inaccessible")];
    let states = states.map(|(group, state)| json!({"ana_group": group, "ana_state": state}));
    assert_eq!(listener.params["ana_states"], json!(states));
    let address =
        json!({"trtype": "rdma", "adrfam": "IPv4", "traddr": "127.0.0.2", "trsvcid": "8009"});
    assert_eq!(referral.method, "nvmf_discovery_add_referral");
    assert_eq!(referral.params, json!({"address": address}));
}

#[test]
fn what_guards_data_is_refused_by_name() {
    let namespace = |key| format!("/subsystems/0/namespaces/0/{key}");
    for (pointer, value, expected) in [
        ("/hosts/0/dhchap/key".into(), json!("secret"), "\"key\" asks for DH-CHAP"),
        ("/hosts/0/dhchap/ctrl_key".into(), json!("secret"), "\"ctrl_key\" asks for DH-CHAP"),
        ("/ports/0/addr/treq".into(), json!("required"), "port 1, addr: \"treq\" asks for TLS"),
        ("/ports/0/addr/tsas".into(), json!("tls1.3"), "\"tsas\" asks for TLS"),
        ("/ports/0/addr/trtype".into(), json!("fc"), "the transport \"fc\""),
        ("/ports/0/param/pi_enable".into(), json!("1"), "protection information"),
        ("/ports/0/ana_groups/0/ana/state".into(), json!("best"), "\"best\" is not an ANA state"),
        ("/subsystems/0/attr/pi_enable".into(), json!(1), "protection information"),
        ("/subsystems/0/passthru/0/enable".into(), json!(1), "passthrough"),
        ("/subsystems/0/attr/allow_any_host".into(), json!("1"), "both allow_any_host and allowed"),
        ("/subsystems/0/attr/allow_any_host".into(), json!("2"), "must be 0 or 1"),
        ("/subsystems/0/attr/encrypt".into(), json!("1"), "there is no key \"encrypt\""),
        ("/subsystems/0/alowed_hosts".into(), json!([]), "did you mean \"allowed_hosts\"?"),
        ("/ports/0/subsystems".into(), json!(["testnq"]), "did you mean \"testnqn\"?"),
        (namespace("nsid"), json!(3), "namespace 3: it is given twice"),
        (namespace("nsid"), json!(0), "an NSID is from 1"),
        (namespace("device/uuid"), json!("12"), "\"uuid\" must be 32 hexadecimal digits"),
    ] {
        let message = import(&with(&pointer, value)).unwrap_err();
        assert!(message.contains(expected) && !message.contains("secret"), "{pointer}: {message}");
    }
}

#[test]
fn what_is_left_out_is_reported() {
    for (pointer, value, expected) in [
        ("/discovery/nqn", json!("mine"), "not as \"mine\""),
        ("/ports/0/param/inline_data_size", json!("0"), "\"inline_data_size\" is not carried"),
        ("/ports/0/referrals", json!([{"name": "a", "enable": 1}]), "is missing. The referral is"),
        ("/ports/0/ana_groups/0/ana/state", json!("change"), "becomes \"inaccessible\""),
        ("/subsystems/0/namespaces/0/resv/enable", json!("1"), "must register again"),
        ("/subsystems/0/attr/ieee_oui", json!("0x00a098"), "\"ieee_oui\" is not carried"),
        ("/subsystems/0/namespaces/0/device/path", json!("/absent/a.img"), "blocks of 4096 bytes"),
    ] {
        let notices = import(&with(pointer, value)).unwrap().notices;
        assert!(notices.iter().any(|notice| notice.contains(expected)), "{notices:?}");
    }
}

#[test]
fn a_port_that_serves_nothing_need_not_have_an_address() {
    let mut root = saved_by_nvmetcli();
    let unused = json!({"portid": 2, "addr": {"trtype": ""}, "subsystems": []});
    root["ports"].as_array_mut().unwrap().push(unused);
    let notices = import(&root).unwrap().notices;
    assert!(notices.iter().any(|own| own.contains("port 2") && own.ends_with("is left out")));
}

#[test]
fn reservations_are_not_silently_withdrawn_from_a_path_that_backs_two_namespaces() {
    let mut root = with("/subsystems/0/namespaces/0/resv/enable", json!(1));
    root["subsystems"][0]["namespaces"][1] =
        json!({"nsid": 3, "enable": 1, "device": {"path": "/dev/absent"}});
    let message = import(&root).unwrap_err();
    assert!(message.contains("namespace 2000") && message.contains("reservations"), "{message}");
}

#[test]
fn a_file_gets_its_inodes_block_size_and_may_back_two_namespaces() {
    let dir = tempfile::tempdir().unwrap();
    let (once, twice) = (dir.path().join("a?b.img"), dir.path().join("twice.img"));
    for path in [&once, &twice] {
        fs::write(path, []).unwrap();
    }
    let namespaces = [&once, &twice, &twice].into_iter().zip(1..);
    let namespaces = namespaces
        .map(|(path, nsid): (_, u32)| json!({"nsid": nsid, "enable": 1, "device": {"path": path}}));
    let calls = import(&with("/subsystems/0/namespaces", namespaces.collect())).unwrap().calls;
    let disks: Vec<_> = calls.iter().filter_map(|call| call.params["disk"].as_str()).collect();
    let (path, block_size) = disks[0].split_once("?block_size=").unwrap();
    assert_eq!(path, format!("file:{}", once.display()));
    assert!(["512", "1024", "2048", "4096"].contains(&block_size), "{block_size}");
    assert!(disks[1..].iter().all(|disk| disk.contains("&shared&uuid=")));
    assert_ne!(disks[1], disks[2]);
}

#[test]
fn a_path_may_start_with_two_slashes() {
    let file = with("/subsystems/0/namespaces/0/device/path", json!("//absent/a.img"));
    let calls = import(&file).unwrap().calls;
    let disk = calls.iter().find_map(|call| call.params["disk"].as_str()).unwrap();
    assert_eq!(millrace::internal::path(&disk.parse().unwrap()), Some(Path::new("/absent/a.img")));
}
