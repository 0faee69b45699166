//! Keys: from the command line, across a restart, and never on show.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::running::Tgt;
use crate::{HOST, NQN, PROGRAM, inside, rpc, run, socket};

const KEYS: [&str; 2] = [
    "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:",
    "DHHC-1:01:yMnKy8zNzs/Q0dLT1NXW19jZ2tvc3d7f4OHi4+Tl5ufLkDyH:",
];

fn key_file(dir: &Path, index: usize) -> String {
    let path = inside(dir, &format!("key{index}"));
    fs::write(&path, format!("{}\n", KEYS[index])).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    path
}

fn refusal(tgt: &Tgt, keys: &str) -> String {
    tgt.open(&format!("/{NQN}?hostnqn={HOST}{keys}")).unwrap_err().to_string()
}

/// Waits for the status to have `text`.
fn await_status(tgt: &Tgt, text: &str, present: bool) -> String {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let status = run(&["status", "-r", socket(tgt)]).1;
        if status.contains(text) == present {
            return status;
        }
        assert!(Instant::now() < deadline, "{status}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn both_ends_explain_a_wrong_key_and_nothing_shows_a_secret() {
    let dir = tempfile::tempdir().unwrap();
    let ([own, other], state) =
        ([0, 1].map(|n| key_file(dir.path(), n)), inside(dir.path(), "state"));
    let keys = format!("key_file={own}&ctrlr_key_file={other}");
    let host = format!("{HOST}?{keys}");
    let args = ["--nqn", NQN, "--disk", "null:1M", "--allow-host", &host, "--state-dir", &state];
    let args = [&args[..], &["--metrics", "127.0.0.1:0"]].concat();
    let tgt = Tgt::start_with(&mut Command::new(PROGRAM), &args);
    rpc(&tgt, "log_set_level", json!({"level": "DEBUG"}));
    assert!(tgt.banner.contains("--dhchap-secret") && tgt.banner.contains(&keys), "{}", tgt.banner);

    let _disk = tgt.open(&format!("?hostnqn={HOST}&{keys}")).unwrap();
    let mut shown = vec![tgt.banner.clone()];
    for (keys, host_says, target_says) in [
        (String::new(), "was given no key", "left without doing so"),
        (format!("&key_file={other}"), "rejects this host's key", "its key is not the one"),
        (format!("&key_file={own}&ctrlr_key_file={own}"), "controller key is not", "rejects the"),
    ] {
        let error = refusal(&tgt, &keys);
        assert!(error.contains(host_says), "{error}");
        shown.extend([error, await_status(&tgt, target_says, true)]);
    }

    // A key in place of a path or a name.
    shown.push(refusal(&tgt, &format!("&key_file={}", KEYS[0])));
    let inline = json!({"nqn": NQN, "host": HOST, "dhchap_key": KEYS[0]}).to_string();
    let config = inside(dir.path(), "config.json");
    let call = format!(r#"{{"method": "nvmf_subsystem_add_host", "params": {inline}}}"#);
    let file = format!(r#"{{"subsystems": [{{"subsystem": "nvmf", "config": [{call}]}}]}}"#);
    fs::write(&config, file).unwrap();
    for args in [
        &["rpc", "-r", socket(&tgt), "nvmf_subsystem_set_keys", &inline][..],
        &["--allow-host", &format!("{HOST}?key_file={}", KEYS[0])],
        &["check", &config],
        &["check", &own],
    ] {
        let (status, out, err) = run(args);
        assert_ne!(status, 0, "{args:?}");
        shown.extend([out, err]);
    }

    let name = json!({"nqn": NQN});
    for (method, params) in [
        ("keyring_get_keys", Value::Null),
        ("framework_get_config", json!({"name": "keyring"})),
        ("framework_get_config", json!({"name": "nvmf"})),
        ("nvmf_get_subsystems", name.clone()),
        ("nvmf_subsystem_get_qpairs", name),
        ("millrace_get_status", Value::Null),
    ] {
        shown.push(rpc(&tgt, method, params).to_string());
    }
    let url = tgt.banner.split_whitespace().find_map(|word| word.strip_prefix("http://")).unwrap();
    let (mut stream, mut metrics) =
        (TcpStream::connect(url.trim_end_matches("/metrics")).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut metrics).unwrap();
    assert!(metrics.contains("\"authentication_failed\"} 2"), "{metrics}");
    let log = tgt.stop(Signal::TERM).1;
    assert!(log.contains("a queue has authenticated"), "{log}");
    let saved = fs::read_dir(&state).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
    let saved = String::from_utf8_lossy(&Vec::from_iter(saved).concat()).into_owned();
    assert!(saved.contains(&own));

    shown.extend([metrics, log, saved]);
    // The first key's bytes count up from zero, so these are its other likely spellings.
    for secret in [&KEYS[0][10..26], &KEYS[1][10..26], "00010203040506", "0, 1, 2, 3, 4, 5, 6"] {
        assert_eq!(shown.iter().find(|text| text.contains(secret)), None);
    }
}

#[test]
fn a_key_file_that_is_lost_at_a_restart_keeps_out_only_its_host_until_it_returns() {
    let dir = tempfile::tempdir().unwrap();
    let (key, state) = (key_file(dir.path(), 0), inside(dir.path(), "state"));
    let host = format!("{HOST}?key_file={key}");
    let args = ["--nqn", NQN, "--disk", "null:1M", "--allow-host", &host, "--state-dir", &state];
    // An address of its own, so that no other test takes the port between two runs.
    let tgt = Tgt::start(&[&args[..], &["--listen", "tcp://127.0.0.91:0"]].concat());
    rpc(&tgt, "nvmf_subsystem_allow_any_host", json!({"nqn": NQN, "allow_any_host": true}));
    tgt.stop(Signal::KILL);
    fs::remove_file(&key).unwrap();

    let tgt = Tgt::start(&args);
    assert!(await_status(&tgt, &key, true).contains("No such file"));
    assert!(refusal(&tgt, "").contains("busy"));
    tgt.open(&format!("?hostnqn={HOST}2")).unwrap();
    key_file(dir.path(), 0);
    await_status(&tgt, &key, false);
    assert!(refusal(&tgt, "").contains("was given no key"));
    tgt.open(&format!("?hostnqn={HOST}&key_file={key}")).unwrap();
}

#[test]
fn an_initiator_restarts_with_its_latest_key_and_waits_for_one_that_is_lost() {
    let dir = tempfile::tempdir().unwrap();
    let [old, new] = [0, 1].map(|index| key_file(dir.path(), index));
    let allowed = format!("{HOST}?key_file={old}");
    let target = Tgt::start(&["--nqn", NQN, "--disk", "null:1M", "--allow-host", &allowed]);
    let args = ["--empty", "--state-dir", &inside(dir.path(), "state")];
    let host = Tgt::start(&args);
    rpc(&host, "keyring_file_add_key", json!({"name": "old", "path": old}));
    let port = target.url().rsplit(':').next().unwrap();
    let attach = json!({"name": "Far", "trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": port,
        "subnqn": NQN, "hostnqn": HOST, "dhchap_key": "old"});
    rpc(&host, "bdev_nvme_attach_controller", attach);
    for end in [&target, &host] {
        rpc(end, "keyring_file_add_key", json!({"name": "new", "path": new}));
    }
    rpc(&target, "nvmf_subsystem_set_keys", json!({"nqn": NQN, "host": HOST, "dhchap_key": "new"}));
    rpc(&host, "bdev_nvme_set_keys", json!({"name": "Far", "dhchap_key": "new"}));
    host.stop(Signal::KILL);
    fs::remove_file(&new).unwrap();

    let host = Tgt::start(&args);
    await_status(&host, &new, true);
    key_file(dir.path(), 1);
    await_status(&host, "Farn1", true);
}

#[test]
fn a_key_that_saved_state_would_override_stops_the_start() {
    let dir = tempfile::tempdir().unwrap();
    let (key, state) = (key_file(dir.path(), 0), inside(dir.path(), "state"));
    let args = ["--nqn", NQN, "--disk", "null:1M", "--state-dir", &state, "--allow-host"];
    Tgt::start(&[&args[..], &[HOST]].concat()).stop(Signal::TERM);
    let (host, socket) = (format!("{HOST}?key_file={key}"), inside(dir.path(), "rpc.sock"));
    let (status, _, error) = run(&[&args[..], &[&host, "-r", &socket]].concat());
    assert!(status == 1 && error.contains("lets it in without one"), "{error}");
}

#[test]
fn the_path_of_a_key_has_the_same_escapes_for_a_host_as_for_a_disk() {
    let dir = tempfile::tempdir().unwrap();
    fs::rename(key_file(dir.path(), 0), dir.path().join("a&b%.key")).unwrap();
    let key = format!("key_file={}", inside(dir.path(), "a%26b%25.key"));
    let tgt =
        Tgt::start(&["--nqn", NQN, "--disk", "null:1M", "--allow-host", &format!("{HOST}?{key}")]);
    assert!(tgt.banner.contains(&key), "{}", tgt.banner);
    tgt.open(&format!("?hostnqn={HOST}&{key}")).unwrap();
}
