//! Configuring, watching and supervising the program.

mod keys;
mod running;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures_lite::future::block_on;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::running::Tgt;

const NQN: &str = "nqn.2026-12.com.example:test";
const HOST: &str = "nqn.2026-12.com.example:me";
const PROGRAM: &str = env!("CARGO_BIN_EXE_tgt");

/// The exit status, standard output and standard error.
fn run(args: &[&str]) -> (i32, String, String) {
    let output = Command::new(PROGRAM).args(args).env_remove("RUST_LOG").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn socket(tgt: &Tgt) -> &str {
    tgt.banner.lines().last().unwrap().strip_prefix("RPC socket: ").unwrap()
}

fn rpc(tgt: &Tgt, method: &str, params: Value) -> Value {
    let (status, out, err) = run(&["rpc", "-r", socket(tgt), method, &params.to_string()]);
    assert_eq!(status, 0, "{method}: {err}");
    serde_json::from_str(&out).unwrap()
}

fn inside(dir: &Path, name: &str) -> String {
    dir.join(name).into_os_string().into_string().unwrap()
}

/// Writes a configuration that serves the disk `served`, and makes the disk `Null0`.
fn config(dir: &Path, served: &str, block_size: Value) -> String {
    let call = |method, params| json!({"method": method, "params": params});
    let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "0"});
    let disk = json!({"name": "Null0", "num_blocks": 256, "block_size": block_size});
    let config = json!({"subsystems": [
        {"subsystem": "bdev", "config": [call("bdev_null_create", disk)]},
        {"subsystem": "nvmf", "config": [
            call("nvmf_create_transport", json!({"trtype": "tcp"})),
            call("nvmf_create_subsystem", json!({"nqn": NQN, "allow_any_host": true})),
            call("nvmf_subsystem_add_ns", json!({"nqn": NQN, "namespace": {"bdev_name": served}})),
            call("nvmf_subsystem_add_listener", json!({"nqn": NQN, "listen_address": address})),
        ]},
    ]});
    let path = inside(dir, "tgt.json");
    fs::write(&path, config.to_string()).unwrap();
    path
}

#[test]
fn a_file_is_served_without_a_default_disk_under_spdks_flags() {
    let dir = tempfile::tempdir().unwrap();
    let file = config(dir.path(), "Null0", 4096.into());
    let tgt = Tgt::start(&["--json", &file, "-s", "512", "--no-huge", "--no-pci"]);
    assert!(tgt.banner.contains("namespace 1: Null0, 256 blocks"), "{}", tgt.banner);
    assert_eq!(tgt.open("").unwrap().info().size(), 1 << 20);
    assert_eq!(rpc(&tgt, "bdev_get_bdevs", Value::Null).as_array().unwrap().len(), 1);
}

#[test]
fn check_sums_up_a_good_file_and_lists_every_mistake_of_a_bad_one() {
    let dir = tempfile::tempdir().unwrap();
    let (status, out, err) = run(&["check", &config(dir.path(), "Null0", 4096.into())]);
    let summary = format!("{NQN}: 1 namespace for any host on tcp://127.0.0.1:0");
    assert!(status == 0 && out.contains("1 disk,") && out.contains(&summary), "{out}{err}");

    let (status, out, err) = run(&["check", &config(dir.path(), "Other", "big".into())]);
    assert!(status == 1 && out.is_empty(), "{out}");
    assert!(["block_size", "Other", "2 mistakes"].iter().all(|word| err.contains(word)), "{err}");
}

#[test]
fn check_warns_of_a_volume_that_the_file_does_not_make() {
    let dir = tempfile::tempdir().unwrap();
    let (file, image) = (inside(dir.path(), "tgt.json"), inside(dir.path(), "disk.img"));
    let make = json!({"bdev_name": "Aio0", "lvs_name": "pool"});
    for store in [None, Some(("bdev_lvol_create_lvstore", make))] {
        let is_made = store.is_some();
        let disk = ("bdev_aio_create", json!({"name": "Aio0", "filename": image}));
        let namespace = json!({"nqn": NQN, "namespace": {"bdev_name": "pool/db"}});
        let served =
            [("nvmf_create_subsystem", json!({"nqn": NQN})), ("nvmf_subsystem_add_ns", namespace)];
        let calls = [disk].into_iter().chain(store).chain(served);
        let calls =
            Vec::from_iter(calls.map(|(name, params)| json!({"method": name, "params": params})));
        let text = json!({"subsystems": [{"subsystem": "bdev", "config": calls}]});
        fs::write(&file, text.to_string()).unwrap();
        let (status, _, err) = run(&["check", &file]);
        assert_eq!((status, err.contains("makes disk \"pool/db\"")), (0, !is_made), "{err}");
    }
}

#[test]
fn the_banner_describes_saved_state_and_not_the_flags_that_it_overrode() {
    let dir = tempfile::tempdir().unwrap();
    let state = inside(dir.path(), "state");
    // An address of its own, so that no other test takes the port between two runs.
    let url = "tcp://127.0.0.89:0";
    Tgt::start(&["--state-dir", &state, "--nqn", NQN, "--disk", "null:1M", "--listen", url])
        .stop(Signal::KILL);
    let tgt = Tgt::start(&["--state-dir", &state]);
    assert!(tgt.banner.starts_with(&format!("Serving {NQN} on")), "{}", tgt.banner);
    assert!(tgt.banner.contains("discarded") && !tgt.banner.contains("volatile"), "{}", tgt.banner);
}

#[test]
fn wait_for_rpc_holds_everything_back_and_makes_no_disk() {
    let tgt = Tgt::start(&["--wait-for-rpc"]);
    assert!(tgt.banner.contains("framework_start_init"), "{}", tgt.banner);
    assert_eq!(run(&["rpc", "-r", socket(&tgt), "bdev_get_bdevs"]).0, 1);
    rpc(&tgt, "framework_start_init", Value::Null);
    assert_eq!(rpc(&tgt, "bdev_get_bdevs", Value::Null), json!([]));
}

#[test]
fn rpc_exits_1_for_a_failed_call_or_no_target_and_2_for_broken_json() {
    let tgt = Tgt::start(&["--empty"]);
    let path = socket(&tgt).to_owned();
    let (status, out, err) = run(&["-r", &path, "rpc", "bdev_get_bdevs", r#"{"name": "Nope"}"#]);
    assert!(status == 1 && out.is_empty() && err.contains("Nope") && err.contains("-19"), "{err}");
    let (status, _, err) = run(&["rpc", "-r", &path, "bdev_get_bdevs", r#"{"name" 1}"#]);
    assert!(status == 2 && err.contains("column"), "{err}");
    drop(tgt);
    let (status, _, err) = run(&["rpc", "-r", &path, "bdev_get_bdevs"]);
    assert!(status == 1 && err.contains(&path), "{err}");
}

#[test]
fn a_second_target_on_a_socket_stops_before_it_opens_a_disk() {
    let (tgt, dir) = (Tgt::start(&["--empty"]), tempfile::tempdir().unwrap());
    let disk = inside(dir.path(), "new.img?size=1M");
    let (status, _, err) =
        run(&["-r", socket(&tgt), "--disk", &disk, "--listen", "tcp://127.0.0.1:0"]);
    assert!(status == 1 && err.contains(socket(&tgt)), "{err}");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_service_manager_hears_of_readiness_and_of_a_stop_by_rpc() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let next = || {
        let mut message = [0; 64];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).trim_end().to_owned()
    };
    let mut tgt = Tgt::start_with(Command::new(PROGRAM).env("NOTIFY_SOCKET", &path), &["--empty"]);
    assert_eq!(next(), "READY=1");
    assert_eq!(rpc(&tgt, "spdk_kill_instance", json!({"sig_name": "SIGTERM"})), true);
    assert_eq!(next(), "STOPPING=1");
    assert_eq!(tgt.child.wait().unwrap().code(), Some(0));
    assert!(!Path::new(socket(&tgt)).exists());
}

#[test]
fn log_flags_and_levels_change_what_is_logged_and_json_lines_parse() {
    let log_after = |calls: &[(&str, Value)]| {
        let tgt = Tgt::start(&["--log-format", "json", "--disk", "null:1M"]);
        for (method, params) in calls {
            assert_eq!(rpc(&tgt, method, params.clone()), true);
        }
        let flagged = rpc(&tgt, "log_get_flags", Value::Null)["nvmf"] == true;
        let _disk = tgt.open(&format!("?hostnqn={HOST}")).unwrap();
        let log = tgt.stop(Signal::TERM).1;
        let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str(line).expect(line)));
        let has = |level| {
            lines.iter().any(|line: &Value| {
                line["level"] == level && line["controller"].is_u64() && line["host"] == HOST
            })
        };
        (flagged, has("INFO"), has("DEBUG"))
    };
    let set = ("log_set_flag", json!({"flag": "nvmf"}));
    let clear = ("log_clear_flag", json!({"flag": "all"}));
    assert_eq!(log_after(std::slice::from_ref(&set)), (true, true, true));
    assert_eq!(log_after(&[set, clear]), (false, true, false));
    let quiet = ("log_set_print_level", json!({"level": "error"}));
    assert_eq!(log_after(&[quiet]), (false, false, false));
}

#[test]
fn metrics_are_served_where_the_banner_says() {
    let tgt = Tgt::start(&["--metrics", "127.0.0.1:0", "--disk", "null:1M"]);
    let url = tgt.banner.lines().find_map(|line| line.strip_prefix("Metrics: http://")).unwrap();
    let mut stream = TcpStream::connect(url.strip_suffix("/metrics").unwrap()).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n").unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("\"Disk1\""), "{reply}");
}

#[test]
fn status_shows_hosts_and_a_missing_disk_and_no_control_character() {
    let dir = tempfile::tempdir().unwrap();
    let (state, file) = (inside(dir.path(), "state"), inside(dir.path(), "d\x1b[2J.img"));
    let tgt =
        Tgt::start(&["--state-dir", &state, "--disk", "null:1M", "--listen", "tcp://127.0.0.90:0"]);
    rpc(&tgt, "millrace_disk_create", json!({"name": "Gone", "disk": format!("{file}?size=1M")}));
    tgt.stop(Signal::TERM);
    fs::remove_file(file).unwrap();

    let tgt = Tgt::start(&["--state-dir", &state]);
    let odd = "a\u{9b}\x1b[2J\nb";
    rpc(&tgt, "millrace_disk_create", json!({"name": odd, "disk": "null:1M"}));
    let disk = tgt.open(&format!("?hostnqn={HOST}")).unwrap();
    block_on(disk.read_to_vec(0, 4096)).unwrap();
    let [text, json] = ["text", "json"].map(|format| {
        let (status, out, err) = run(&["status", "-r", socket(&tgt), "--format", format]);
        assert_eq!(status, 0, "{err}");
        out
    });
    for expected in ["disk Gone is missing", HOST, r"a\u{9b}\u{1b}[2J\nb", tgt.url()] {
        assert!(text.contains(expected), "no {expected} in {text}");
    }
    assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["missing"][0]["name"], "Gone");

    let (status, _, err) = run(&["top", "-r", socket(&tgt)]);
    assert!(status == 1 && err.contains("not a terminal") && err.contains("tgt status"), "{err}");
    let all = [text, json, tgt.stop(Signal::TERM).1].concat();
    assert!(!all.contains(|c: char| c.is_control() && c != '\n'), "{all:?}");
}
