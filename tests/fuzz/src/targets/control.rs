//! The control plane's input: streams of RPC requests, configuration files of all three formats,
//! and saved state.

mod confine;

use futures_lite::future::block_on;
use millrace_control::internal::{
    config_calls, decode_state, echo, encode_state, outline, parse_config,
};
use millrace_control::{Config, Options};
use serde_json::{Value, json};

use crate::input::{Input, Seed};

#[derive(Clone, Copy)]
enum Kind {
    Requests,
    Config,
    /// Its calls are then tried out, which takes a thread.
    CheckedConfig,
    /// Commits, one a line, which are given their checksums and a header.
    Commits,
    StateFile,
}

pub(crate) fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    match input.pick(&[
        Kind::Requests,
        Kind::Config,
        Kind::CheckedConfig,
        Kind::Commits,
        Kind::StateFile,
    ]) {
        Kind::Requests => requests(usize::from(input.u8()) + 1, input.0),
        Kind::Config => _ = config(input.0),
        Kind::CheckedConfig => config(input.0).into_iter().for_each(check),
        Kind::Commits => state(&seal(input.0)),
        Kind::StateFile => state(input.0),
    }
}

/// The replies must not depend on how the stream is cut up.
fn requests(stride: usize, stream: &[u8]) {
    let (replies, refusal) = block_on(echo([stream].into_iter()));
    let (in_pieces, refusal_in_pieces) = block_on(echo(stream.chunks(stride)));
    assert_eq!(in_pieces, replies, "{refusal_in_pieces:?}");
    assert_eq!(refusal_in_pieces.is_some(), refusal.is_some(), "{refusal_in_pieces:?}");

    for reply in replies {
        assert!(!reply.contains('\n'), "clients read a reply as one line");
        let reply: Value = serde_json::from_str(&reply).unwrap();
        for reply in reply.as_array().map_or(std::slice::from_ref(&reply), Vec::as_slice) {
            assert!(reply["jsonrpc"] == "2.0" && reply.get("id").is_some(), "{reply}");
            assert_ne!(reply["result"].is_array(), reply["error"]["code"].is_i64(), "{reply}");
            if reply["result"].is_array() {
                crate::went_deep();
            }
        }
    }
}

fn config(bytes: &[u8]) -> Option<Config> {
    let config = parse_config(&confine::paths(bytes), "input".into()).ok()?;
    outline(&config);
    crate::went_deep();
    Some(config)
}

/// As `tgt check` does.
fn check(config: Config) {
    let config = confine::calls(config_calls(config));
    let tokio = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    for mistake in tokio.block_on(millrace_control::check(&config, &Options::new())) {
        assert!(mistake.code() < 0 && !mistake.to_string().is_empty(), "{mistake:?}");
    }
}

/// A state file, by the description in `docs/configuration.md`.
fn seal(commits: &[u8]) -> Vec<u8> {
    const HEADER_LEN: usize = 52;
    let (mut lines, mut sum) = (Vec::new(), 0);
    for commit in commits.split(|&byte| byte == b'\n') {
        sum = crc32c::crc32c_append(sum, commit);
        lines.extend([format!("{sum:08x} ").as_bytes(), commit, b"\n"].concat());
    }
    let fields = format!("millrace-state 1 {:016} {sum:08x}", HEADER_LEN + lines.len());
    [format!("{fields} {:08x}\n", crc32c::crc32c(fields.as_bytes())).into_bytes(), lines].concat()
}

/// Whatever can be read must survive compaction.
fn state(file: &[u8]) {
    let Ok(entries) = decode_state(file) else { return };
    let compacted = decode_state(encode_state(&entries).as_bytes()).unwrap();
    assert!(compacted.keys().eq(entries.keys()));
    // serde_json may read a fraction a bit off.
    let same = |(one, other): (&Value, &Value)| one == other || has_fraction(one);
    assert!(compacted.values().zip(entries.values()).all(same));
    crate::went_deep();
}

fn has_fraction(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_fraction),
        Value::Object(fields) => fields.values().any(has_fraction),
        _ => value.is_f64(),
    }
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    const REQUESTS: &str = r#"{"jsonrpc":"2.0","id":1,"method":"a","params":{"b":["\"}\u00e9",1.0,-2e3,null]}}
        [{"id":"x","method":"b"},{"method":"c","params":[]},7]{"id":2,"metod":true}"#;
    const SECTIONS: &str = "# A\n[Global]\n[Malloc]\nNumberOfLuns 2\nLunSizeInMB 8\nBlockSize 4096\n\
        [Null]\nDev Null0 8 512\n[AIO]\nAIO /dev/null \\\n AIO0 512\n[Nvme]\nTimeoutUsec 5\n\
        HotplugEnable No\nHostNQN h\nTransportId \"trtype:TCP traddr:127.0.0.1 subnqn:n\" Nvme0\n";
    const FILES: [&[u8]; 5] = [
        include_bytes!("../../../../configs/nvmet.json"),
        include_bytes!("../../../../configs/ram-disk.json"),
        include_bytes!("../../../../configs/two-hosts.json"),
        include_bytes!("../../../../configs/volumes.json"),
        SECTIONS.as_bytes(),
    ];
    const STATE: &str =
        include_str!("../../../../crates/millrace-control/src/store/version-1.golden");

    let nqn = "nqn.2026-12.com.example:a";
    let address =
        json!({"trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": "4420"});
    let tuned = json!({"subsystem": "all", "config": [
        {"method": "bdev_null_create", "params": {"name": "a", "num_blocks": 256, "block_size": 512}},
        {"method": "bdev_null_resize", "params": {"name": "a", "new_size": 2}},
        {"method": "bdev_set_qos_limit", "params": {"name": "a", "rw_ios_per_sec": 1000, "r_mbytes_per_sec": 1}},
        {"method": "nvmf_create_transport", "params": {"trtype": "tcp", "max_queue_depth": 64,
            "max_io_size": 131_072, "io_unit_size": 8192, "in_capsule_data_size": 4096, "num_shared_buffers": 9}},
        {"method": "nvmf_create_subsystem", "params": {"nqn": nqn, "max_namespaces": 8, "min_cntlid": 1,
            "max_cntlid": 9, "ana_reporting": true}},
        {"method": "nvmf_subsystem_add_ns", "params": {"nqn": nqn, "namespace": {"bdev_name": "a", "nsid": 2,
            "anagrpid": 2, "eui64": "0123456789abcdef", "no_auto_visible": true}}},
        {"method": "nvmf_ns_add_host", "params": {"nqn": nqn, "nsid": 2, "host": nqn}},
        {"method": "nvmf_subsystem_add_listener", "params": {"nqn": nqn, "listen_address": address}},
        {"method": "nvmf_subsystem_listener_set_ana_state", "params": {"nqn": nqn, "listen_address": address,
            "ana_state": "inaccessible", "anagrpid": 2}},
        {"method": "nvmf_discovery_add_referral", "params": {"address": address}},
        {"method": "bdev_null_delete", "params": {"name": "a"}},
    ]})
    .to_string();

    let seed = |kind: Kind, bytes: &[u8]| Seed::new(&[kind as u8]).array(bytes).0;
    let commits = Vec::from_iter(STATE.lines().skip(1).map(|line| &line[9..])).join("\n");
    let mut seeds = vec![
        seed(Kind::Requests, &[&[0], REQUESTS.as_bytes()].concat()),
        seed(Kind::Commits, commits.as_bytes()),
        seed(Kind::StateFile, STATE.as_bytes()),
        seed(Kind::Config, FILES[0]),
    ];
    seeds.extend(
        FILES.into_iter().chain([tuned.as_bytes()]).map(|file| seed(Kind::CheckedConfig, file)),
    );
    seeds
}
