//! `tgt --state-dir`, killed at random moments in a random series of calls.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const KILLS: usize = 200;
/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(30);

/// What is configured. An object's key starts with the key of whatever it is part of.
type Facts = BTreeMap<Vec<String>, Value>;

macro_rules! key {
    ($($part:expr),*) => { vec![$($part.to_string()),*] };
}

struct Change {
    method: &'static str,
    params: Value,
    key: Vec<String>,
    /// `None` deletes.
    value: Option<Value>,
}

impl Change {
    /// Names come from small sets, so that many calls fail.
    fn random(rng: &mut Rng) -> Self {
        let (number, nsid, flag) = (rng.u8(..2), rng.u32(1..=3), rng.bool());
        let disk = format!("{}{number}", rng.choice(["Ram", "Null", "Aio", "Uring"]).unwrap());
        let nqn = format!("nqn.2026-12.com.example:s{}", rng.u8(..2));
        let host = format!("nqn.2026-12.com.example:h{}", rng.u8(..2));
        // An address of this process's own, so that nothing else takes the ports between two runs.
        let [_, _, high, low] = process::id().to_be_bytes();
        let (ip, port) =
            (format!("127.94.{high}.{}", low.max(1)), (14420 + rng.u16(..2)).to_string());
        let address =
            json!({"nqn": nqn, "listen_address": {"trtype": "tcp", "traddr": ip, "trsvcid": port}});
        let (ios, yes) = (rng.u64(..3) * 1000, Some(json!(true)));
        let (method, params, key, value) = match rng.u8(..24) {
            0..5 => {
                let in_memory = json!({"name": disk, "num_blocks": 2048, "block_size": 512});
                let on_file = json!({"name": disk, "filename": format!("{disk}.img")});
                let (method, params) = match &disk[..1] {
                    "R" => ("bdev_malloc_create", in_memory),
                    "N" => ("bdev_null_create", in_memory),
                    "A" => ("bdev_aio_create", on_file),
                    _ => ("bdev_uring_create", on_file),
                };
                (method, params, key!["disk", disk], Some(json!(2048)))
            }
            5 => ("millrace_disk_delete", json!({"name": disk}), key!["disk", disk], None),
            6 => {
                let (disk, mib) = (format!("Null{number}"), rng.u64(1..9));
                (
                    "bdev_null_resize",
                    json!({"name": disk, "new_size": mib}),
                    key!["disk", disk],
                    Some(json!(mib * 2048)),
                )
            }
            7 => {
                let params = json!({"name": disk, "rw_ios_per_sec": ios});
                (
                    "bdev_set_qos_limit",
                    params,
                    key!["disk", disk, "limit"],
                    (ios > 0).then(|| json!(ios)),
                )
            }
            8..11 => (
                "nvmf_create_subsystem",
                json!({"nqn": nqn, "allow_any_host": flag}),
                key!["subsystem", nqn],
                Some(json!(flag)),
            ),
            11 => ("nvmf_delete_subsystem", json!({"nqn": nqn}), key!["subsystem", nqn], None),
            12 => {
                let params = json!({"nqn": nqn, "allow_any_host": flag});
                ("nvmf_subsystem_allow_any_host", params, key!["subsystem", nqn], Some(json!(flag)))
            }
            13 => (
                "nvmf_subsystem_add_host",
                json!({"nqn": nqn, "host": host}),
                key!["subsystem", nqn, host],
                yes,
            ),
            14 => (
                "nvmf_subsystem_remove_host",
                json!({"nqn": nqn, "host": host}),
                key!["subsystem", nqn, host],
                None,
            ),
            15..19 => {
                let params = json!({"nqn": nqn, "namespace": {"bdev_name": disk, "nsid": nsid, "no_auto_visible": flag}});
                ("nvmf_subsystem_add_ns", params, key!["subsystem", nqn, nsid], Some(json!(disk)))
            }
            19 => (
                "nvmf_subsystem_remove_ns",
                json!({"nqn": nqn, "nsid": nsid}),
                key!["subsystem", nqn, nsid],
                None,
            ),
            20 => (
                "nvmf_ns_add_host",
                json!({"nqn": nqn, "nsid": nsid, "host": host}),
                key!["subsystem", nqn, nsid, host],
                yes,
            ),
            21 | 22 => ("nvmf_subsystem_add_listener", address, key!["subsystem", nqn, port], yes),
            _ => ("nvmf_subsystem_remove_listener", address, key!["subsystem", nqn, port], None),
        };
        Self { method, params, key, value }
    }

    fn applied_to(&self, mut facts: Facts) -> Facts {
        let Some(value) = &self.value else {
            let served =
                facts.iter().filter(|(_, value)| self.key.len() == 2 && **value == self.key[1]);
            let doomed =
                Vec::from_iter(served.map(|(key, _)| key.clone()).chain([self.key.clone()]));
            facts.retain(|key, _| !doomed.iter().any(|doomed| key.starts_with(doomed)));
            return facts;
        };
        facts.insert(self.key.clone(), value.clone());
        facts
    }
}

struct Running {
    child: Child,
    socket: BufReader<UnixStream>,
}

impl Running {
    fn start(dir: &Path) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tgt"));
        command.args(["--empty", "-r", "rpc.sock", "--state-dir", "state"]).current_dir(dir);
        let mut child = command.env("RUST_LOG", "error").stdout(Stdio::piped()).spawn().unwrap();
        let mut banner = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(banner.any(|line| line.unwrap().starts_with("RPC socket: ")), "tgt did not start");
        let socket = UnixStream::connect(dir.join("rpc.sock")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { child, socket: BufReader::new(socket) }
    }

    /// `None` if the target died first.
    fn call(&mut self, method: &str, params: &Value) -> Option<Value> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.socket.get_mut().write_all(request.to_string().as_bytes()).ok()?;
        let mut reply = String::new();
        self.socket.read_line(&mut reply).ok()?;
        serde_json::from_str(&reply).ok()
    }

    fn list(&mut self, method: &str, params: Value) -> Option<Vec<Value>> {
        Some(self.call(method, &params)?["result"].as_array().unwrap().clone())
    }

    /// The facts, and each disk's UUID.
    fn observe(&mut self) -> Option<(Facts, HashMap<String, Value>)> {
        let (mut facts, mut uuids) = (Facts::new(), HashMap::new());
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        for disk in self.list("bdev_get_bdevs", Value::Null)? {
            let (name, limit) =
                (text(&disk["name"]), &disk["assigned_rate_limits"]["rw_ios_per_sec"]);
            facts.insert(key!["disk", name], disk["num_blocks"].clone());
            facts.extend((*limit != 0).then(|| (key!["disk", name, "limit"], limit.clone())));
            uuids.insert(name, disk["uuid"].clone());
        }
        for subsystem in &self.list("nvmf_get_subsystems", Value::Null)?[1..] {
            let (nqn, items) =
                (text(&subsystem["nqn"]), |list: &str| subsystem[list].as_array().unwrap());
            facts.insert(key!["subsystem", nqn], subsystem["allow_any_host"].clone());
            for (list, field) in [("hosts", "nqn"), ("listen_addresses", "trsvcid")] {
                facts.extend(
                    items(list)
                        .iter()
                        .map(|item| (key!["subsystem", nqn, text(&item[field])], json!(true))),
                );
            }
            for namespace in items("namespaces") {
                facts.insert(
                    key!["subsystem", nqn, namespace["nsid"]],
                    namespace["bdev_name"].clone(),
                );
                assert_eq!(
                    uuids.get(&text(&namespace["bdev_name"])).unwrap_or(&namespace["uuid"]),
                    &namespace["uuid"]
                );
            }
        }
        for call in self.list("framework_get_config", json!({"name": "nvmf"}))? {
            if let (true, params) = (call["method"] == "nvmf_ns_add_host", &call["params"]) {
                facts.insert(
                    key!["subsystem", text(&params["nqn"]), params["nsid"], text(&params["host"])],
                    json!(true),
                );
            }
        }
        Some((facts, uuids))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn every_acknowledged_change_and_identifier_survives_sigkill() {
    let (dir, mut rng) = (tempfile::tempdir().unwrap(), Rng::with_seed(3));
    for name in ["Aio0", "Aio1", "Uring0", "Uring1"] {
        File::create(dir.path().join(format!("{name}.img"))).unwrap().set_len(1 << 20).unwrap();
    }
    let mut tgt = Running::start(dir.path());
    assert_eq!(
        tgt.call("nvmf_create_transport", &json!({"trtype": "tcp"})).unwrap()["result"],
        true
    );
    let (mut facts, mut uuids, mut acknowledged) =
        (Facts::new(), HashMap::<String, Value>::new(), 0);
    for round in 0..KILLS {
        // The countdown starts after a few calls, so that a slow machine gets some work done too.
        let (pid, delay) = (Pid::from_child(&tgt.child), Duration::from_micros(rng.u64(..3000)));
        let (mut killer, before_countdown) = (None, rng.usize(..12));
        let mut calls = Rng::with_seed(rng.u64(..));
        let mut in_doubt = None;
        for count in 0.. {
            if count == before_countdown {
                killer = Some(thread::spawn(move || {
                    thread::sleep(delay);
                    kill_process(pid, Signal::KILL).unwrap();
                }));
            }
            let change = Change::random(&mut calls);
            let Some(reply) = tgt.call(change.method, &change.params) else {
                in_doubt = Some(change);
                break;
            };
            if reply.get("error").is_none() {
                (facts, acknowledged) = (change.applied_to(facts), acknowledged + 1);
                uuids.retain(|name, _| facts.contains_key(&key!["disk", name]));
            }
            if killer.is_none() {
                let observed = tgt.observe().unwrap();
                assert_eq!(observed.0, facts, "after {} {}: {reply}", change.method, change.params);
                uuids = observed.1;
            }
        }
        killer.expect("tgt died by itself").join().unwrap();
        drop(tgt);

        tgt = Running::start(dir.path());
        let allowed = [facts.clone(), in_doubt.unwrap().applied_to(facts)];
        // The kernel may hold the dead process's files for longer than a start waits for them.
        let give_up = Instant::now() + PATIENCE;
        let (seen, identifiers) = loop {
            let observed = tgt.observe().unwrap();
            if allowed.contains(&observed.0) || Instant::now() > give_up {
                break observed;
            }
            thread::sleep(Duration::from_millis(100));
        };
        assert!(allowed.contains(&seen), "after kill {round}: {seen:#?}, not one of {allowed:#?}");
        for (name, uuid) in identifiers.iter().filter(|(name, _)| uuids.contains_key(*name)) {
            assert_eq!(uuids[name] == *uuid, !name.starts_with("Ram"), "{name} after kill {round}");
        }
        (facts, uuids) = (seen, identifiers);
    }
    assert!(acknowledged > KILLS, "only {acknowledged} calls succeeded");
}
