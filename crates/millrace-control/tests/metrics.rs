//! The status, SPDK's statistics and the metrics of a target that a host has used.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bdev_core::internal::Gate;
use bdev_core::{Disk, NullDisk};
use millrace_control::internal::Status;
use millrace_control::{Config, Control, MetricsServer, Options};
use nvme_host::Controller;
use nvmf_tcp::HostOptions;
use reactor_runtime::{Placement, Runtime};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const NQN: &str = "nqn.2026-12.com.example:disks";
const HOST: &str = "nqn.2026-12.com.example:host";

struct Rig {
    control: Control,
    metrics: SocketAddr,
    runtime: Arc<Runtime>,
}

impl Rig {
    async fn start(options: Options) -> Self {
        let runtime = Runtime::start(&Placement::Unpinned(1), &reactor_runtime::Options::new());
        let runtime = Arc::new(runtime.unwrap());
        let control = Control::new(runtime.clone(), &options);
        control.start(&Config::new()).await.unwrap();
        let server = MetricsServer::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let metrics = server.address();
        tokio::spawn(server.serve(control.clone()));
        Self { control, metrics, runtime }
    }

    /// Serves the disk `ram` to a host, which writes 8 KiB to it and reads 4 KiB three times.
    async fn used() -> (Self, Controller) {
        let rig = Self::start(Options::new()).await;
        rig.call("millrace_disk_create", json!({"name": "ram", "disk": "malloc:1M"})).await;
        rig.call("nvmf_create_transport", json!({"trtype": "tcp"})).await;
        rig.call("nvmf_create_subsystem", json!({"nqn": NQN})).await;
        rig.call("nvmf_subsystem_add_host", json!({"nqn": NQN, "host": HOST})).await;
        rig.call("nvmf_subsystem_add_ns", json!({"nqn": NQN, "namespace": {"bdev_name": "ram"}}))
            .await;
        let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "0"});
        rig.call("nvmf_subsystem_add_listener", json!({"nqn": NQN, "listen_address": address}))
            .await;
        let controller = rig.connect(HOST).await.unwrap();
        let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
        let load = || async move {
            let (channel, pool) = (disk.channel().unwrap(), reactor_runtime::pool());
            channel.write(0, pool.try_alloc(8192).unwrap()).await.0.unwrap();
            for _ in 0..3 {
                channel.read(0, pool.try_alloc(4096).unwrap()).await.0.unwrap();
            }
        };
        rig.runtime.reactors()[0].spawn(load).await.unwrap();
        (rig, controller)
    }

    async fn connect(&self, host: &str) -> Result<Controller, nvme_host::Error> {
        let address = self.status().await.subsystems[0].listeners[0];
        let connector = nvmf_tcp::connector(address, &HostOptions::new());
        let options = nvme_host::Options::new().host_nqn(host).connections(1);
        let connect = || async move { Controller::connect(connector, NQN, &options).await };
        self.runtime.reactors()[0].spawn(connect).await.unwrap()
    }

    async fn call(&self, method: &str, params: Value) -> Value {
        self.control.call(method, params).await.unwrap()
    }

    async fn status(&self) -> Status {
        serde_json::from_value(self.call("millrace_get_status", Value::Null).await).unwrap()
    }

    /// Only a hang reaches the deadline.
    async fn status_when(&self, condition: impl Fn(&Status) -> bool) -> Status {
        let deadline = Instant::now() + Duration::from_secs(120);
        loop {
            match self.status().await {
                status if condition(&status) => return status,
                status => assert!(Instant::now() < deadline, "{status:?}"),
            }
        }
    }

    async fn request(&self, request: &[u8]) -> String {
        let mut stream = TcpStream::connect(self.metrics).await.unwrap();
        stream.write_all(request).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        response
    }

    /// Checks that the metrics have each of `expected`, which lack their prefix, as a line.
    async fn expect(&self, expected: &[&str]) {
        let response = self.request(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
        let (head, text) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("HTTP/1.1 200") && head.contains("version=0.0.4"), "{head}");
        let series = text.lines().filter(|line| !line.starts_with("# "));
        let series = Vec::from_iter(series.map(|line| line.strip_prefix("millrace_").expect(line)));
        for line in expected {
            let line = line.replace("NQN", NQN).replace("HOST", HOST);
            assert!(series.contains(&line.as_str()), "no {line} in:\n{text}");
        }
    }
}

#[tokio::test]
async fn the_metrics_count_a_hosts_io_and_keep_it_after_the_host_has_left() {
    let (rig, controller) = Rig::used().await;
    rig.call("bdev_set_qos_limit", json!({"name": "ram", "rw_ios_per_sec": 5000})).await;
    rig.connect("nqn.2026-12.com.example:stranger").await.unwrap_err();
    let totals = [
        r#"disk_requests_total{disk="ram",op="read"} 3"#,
        r#"disk_bytes_total{disk="ram",op="write"} 8192"#,
        r#"disk_latency_seconds_bucket{disk="ram",op="read",le="33.554432"} 3"#,
        r#"disk_limit_requests_per_second{disk="ram",op="all"} 5000"#,
        r#"namespace_info{subsystem="NQN",nsid="1",disk="ram"} 1"#,
        r#"subsystem_bytes_total{subsystem="NQN",op="read"} 12288"#,
        r#"host_commands_total{subsystem="NQN",host="HOST",op="write"} 1"#,
        r#"host_latency_seconds_bucket{subsystem="NQN",host="HOST",op="read",le="+Inf"} 3"#,
        r#"reactor_commands_total{reactor="0"} 4"#,
        r#"refusals_total{reason="host_not_allowed"} 1"#,
    ];
    rig.expect(&totals).await;
    let listener = rig.status().await.subsystems[0].listeners[0];
    let labels = format!(r#"subsystem="NQN",listener="tcp://{listener}",group="1""#);
    rig.expect(&[&format!(r#"path_info{{{labels},state="optimized"}} 1"#)]).await;
    rig.expect(&[r#"host_controllers{subsystem="NQN",host="HOST"} 1"#]).await;

    rig.call("nvmf_subsystem_remove_host", json!({"nqn": NQN, "host": HOST})).await;
    let status = rig.status_when(|now| now.subsystems[0].hosts[0].controllers.is_empty()).await;
    drop(controller);
    assert!(status.disconnects["host_removed"] > 0, "{status:?}");
    rig.expect(&totals[..9]).await;
    rig.expect(&[r#"host_controllers{subsystem="NQN",host="HOST"} 0"#]).await;
}

#[tokio::test]
async fn quotes_backslashes_and_newlines_in_names_are_escaped() {
    let rig = Rig::start(Options::new()).await;
    for name in ["say \"é\"", "back\\slash\\", "two\nlines", "\\n"] {
        rig.call("millrace_disk_create", json!({"name": name, "disk": "malloc:1M"})).await;
    }
    rig.expect(&[
        r#"disk_size_bytes{disk="say \"é\""} 1048576"#,
        r#"disk_size_bytes{disk="back\\slash\\"} 1048576"#,
        r#"disk_size_bytes{disk="two\nlines"} 1048576"#,
        r#"disk_size_bytes{disk="\\n"} 1048576"#,
    ])
    .await;
}

#[tokio::test]
async fn a_disk_that_is_missing_at_start_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let (options, file) =
        (|| Options::new().state_dir(dir.path().join("state")), dir.path().join("a.img"));
    let rig = Rig::start(options()).await;
    let disk = format!("file:{}?size=1M", file.display());
    rig.call("millrace_disk_create", json!({"name": "a", "disk": disk})).await;
    rig.expect(&[r#"missing_objects{kind="disk"} 0"#, r#"missing_objects{kind="key"} 0"#]).await;
    rig.control.shutdown().await.unwrap();
    std::fs::remove_file(file).unwrap();
    Rig::start(options())
        .await
        .expect(&[r#"missing_objects{kind="disk"} 1"#, r#"missing_info{kind="disk",name="a"} 1"#])
        .await;
}

#[tokio::test]
async fn the_status_shows_what_is_stuck_and_what_has_failed() {
    let (rig, controller) = Rig::used().await;
    let gate = Gate::new(Disk::new("null", NullDisk::new(512, 100)).unwrap(), |_| ());
    let subsystem = rig.control.target().subsystem(NQN).unwrap();
    subsystem.add_namespace(&Disk::new("gated", gate.clone()).unwrap()).unwrap();
    drop(controller);
    let controller = rig.connect(HOST).await.unwrap();
    let (disk, reactor) =
        (Disk::new("remote", controller.namespace(2).unwrap()), &rig.runtime.reactors()[0]);
    gate.hold(true);
    let read = reactor.spawn(|| async {
        let buf = reactor_runtime::pool().try_alloc(1024).unwrap();
        disk.unwrap().channel().unwrap().read(7, buf).await.0
    });
    let stuck =
        rig.status_when(|now| !now.oldest_commands.is_empty()).await.oldest_commands.remove(0);
    assert_eq!(
        (stuck.controller, stuck.nsid, stuck.lba, stuck.blocks),
        (controller.info().id, 2, 7, 2)
    );
    assert_eq!([stuck.opcode, stuck.waits_for, stuck.host], ["read", "disk", HOST]);
    reactor.post(move || gate.release());
    read.await.unwrap().unwrap();

    rig.connect("nqn.2026-12.com.example:stranger").await.unwrap_err();
    let error = rig.status().await.recent_errors.remove(0);
    assert_eq!((error.kind.as_str(), error.subsystem.as_deref()), ("connect", Some(NQN)));
    assert!(error.message.contains("does not allow host"), "{error:?}");
}

#[tokio::test]
async fn a_stalled_reactor_is_shown_and_holds_up_nothing() {
    let rig = Rig::start(Options::new()).await;
    let (_resume, paused) = mpsc::channel::<()>();
    rig.runtime.reactors()[0].post(move || _ = paused.recv());
    rig.expect(&[r#"reactor_stalled{reactor="0"} 1"#]).await;
}

#[tokio::test]
async fn spdks_statistics_have_true_values() {
    let (rig, controller) = Rig::used().await;
    for params in
        [Value::Null, json!({"name": "ram"}), json!({"names": ["ram"], "per_channel": false})]
    {
        let disk = &rig.call("bdev_get_iostat", params).await["bdevs"][0];
        let counts =
            ["num_read_ops", "bytes_read", "num_write_ops", "bytes_written", "bytes_copied"];
        assert_eq!(counts.map(|key| &disk[key]), [3, 12_288, 1, 8192, 0]);
        let ticks = ["min_read", "max_read", "read"]
            .map(|key| disk[format!("{key}_latency_ticks")].as_u64());
        assert!(ticks.is_sorted() && ticks[1] > Some(0), "{disk}");
    }
    let result = rig.call("bdev_get_iostat", json!({"name": "ram", "per_channel": true})).await;
    assert_eq!(["thread_id", "num_read_ops"].map(|key| &result["channels"][0][key]), [1, 3]);

    let group = &rig.call("nvmf_get_stats", Value::Null).await["poll_groups"][0];
    assert_eq!(
        ["io_qpairs", "current_admin_qpairs", "completed_nvme_io"].map(|key| &group[key]),
        [1, 1, 4]
    );
    let pools = &rig.call("iobuf_get_stats", Value::Null).await[0];
    assert_eq!(["small_pool", "large_pool"].map(|key| &pools[key]["main"]), [4, 0]);

    let listed = &rig.call("nvmf_subsystem_get_controllers", json!({"nqn": NQN})).await[0];
    assert_eq!(
        (&listed["cntlid"], &listed["hostnqn"]),
        (&controller.info().id.into(), &HOST.into())
    );
    let qpairs = rig.call("nvmf_subsystem_get_qpairs", json!({"nqn": NQN})).await;
    assert_eq!(qpairs.as_array().unwrap().len() - 1, listed["num_io_qpairs"]);
    let port = rig.status().await.subsystems[0].listeners[0].port().to_string();
    assert_eq!(qpairs[0]["listen_address"]["trsvcid"], port);
    assert_eq!(qpairs[0]["thread"], group["name"]);

    let reactor = &rig.call("framework_get_reactors", Value::Null).await["reactors"][0];
    let thread = &rig.call("thread_get_stats", Value::Null).await["threads"][0];
    let name = std::fs::read_to_string(format!("/proc/self/task/{}/comm", reactor["tid"]));
    assert_eq!(name.unwrap(), "reactor-0\n");
    assert!(thread["busy"].as_u64() >= reactor["busy"].as_u64() && reactor["busy"] != 0);
    assert_ne!(thread["cpumask"], "0");
}

#[tokio::test]
async fn statistics_of_what_does_not_exist_fail_with_spdks_codes() {
    let rig = Rig::start(Options::new()).await;
    for (method, params, code) in [
        ("bdev_get_iostat", json!({"names": ["none"]}), -19),
        ("bdev_get_iostat", json!({"per_channel": true}), -22),
        ("bdev_get_iostat", json!({"reset_mode": "all"}), -32602),
        ("nvmf_subsystem_get_controllers", json!({"nqn": NQN}), -32602),
        ("nvmf_subsystem_get_qpairs", json!({"nqn": NQN}), -32602),
    ] {
        assert_eq!(rig.control.call(method, params).await.unwrap_err().code(), code, "{method}");
    }
}

#[tokio::test]
async fn wrong_requests_are_told_so() {
    let rig = Rig::start(Options::new()).await;
    let endless = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(16 << 10));
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
        ("\0\r\n\r\n", "400"),
        (&endless[..16 << 10], "431"),
    ] {
        assert_eq!(rig.request(request.as_bytes()).await.split(' ').nth(1), Some(status));
    }
}

#[tokio::test]
async fn silent_clients_keep_nobody_out_and_are_dropped_in_the_end() {
    let rig = Rig::start(Options::new()).await;
    let mut silent = Vec::new();
    for _ in 0..40 {
        silent.push(TcpStream::connect(rig.metrics).await.unwrap());
    }
    rig.expect(&["connections 0"]).await;
    let mut closed = async |index: usize| silent[index].read(&mut [0]).await.unwrap() == 0;
    assert!(closed(24).await);
    tokio::time::pause();
    assert!(closed(39).await);
}

#[tokio::test]
async fn arrays_stores_and_volumes_have_metrics() {
    let rig = Rig::start(Options::new()).await;
    for name in ["a", "b"] {
        rig.call("millrace_disk_create", json!({"name": name, "disk": "malloc:1G"})).await;
    }
    rig.call("bdev_raid_set_options", json!({"process_max_bandwidth_mb_sec": 1})).await;
    rig.call("bdev_raid_create", json!({"name": "m", "raid_level": "1", "base_bdevs": ["a", "b"]}))
        .await;
    rig.call("bdev_raid_create", json!({"name": "late", "raid_level": "1", "base_bdevs": ["c"]}))
        .await;
    rig.call("bdev_lvol_create_lvstore", json!({"bdev_name": "m", "lvs_name": "s"})).await;
    let volume = json!({"lvs_name": "s", "lvol_name": "v\"", "size_in_mib": 8});
    let uuid = rig.call("bdev_lvol_create", volume).await;
    rig.expect(&[
        r#"array_state{array="m",state="optimal"} 1"#,
        r#"array_redundancy{array="m"} 1"#,
    ])
    .await;

    rig.call("bdev_raid_remove_base_bdev", json!({"name": "b"})).await;
    let again = json!({"raid_bdev": "m", "base_bdev": "b", "force": true});
    rig.call("bdev_raid_add_base_bdev", again).await;
    rig.expect(&[
        r#"array_state{array="m",state="optimal"} 0"#,
        r#"array_state{array="m",state="degraded"} 1"#,
        r#"array_state{array="late",state="configuring"} 1"#,
        r#"array_redundancy{array="m"} 0"#,
        r#"array_members{array="m",state="rebuilding"} 1"#,
        r#"missing_info{kind="array",name="late"} 1"#,
        r#"store_size_bytes{store="s"} 1069547520"#,
        r#"store_free_bytes{store="s"} 1061158912"#,
        r#"store_provisioned_bytes{store="s"} 8388608"#,
        &format!(r#"volume_own_bytes{{store="s",volume="v\"",disk={uuid}}} 8388608"#),
    ])
    .await;
    let metrics = rig.request(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n").await;
    assert!(metrics.contains(r#"array_progress_ratio{array="m",task="rebuild"} 0"#), "{metrics}");
}
