//! Holds the methods and the metrics to `docs/api/rpc.txt`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;

use reactor_runtime::{Placement, Runtime};
use serde_json::{Value, json};

use crate::kind::is_added;
use crate::status::Status;
use crate::{Config, Control, Options, check, metrics};

thread_local! {
    static PARAMETERS: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
}

/// A method on this thread has asked for `keys`, of the object at `path`.
pub(crate) fn note_parameters(method: &str, path: &str, keys: &[&str]) {
    let lines = keys.iter().map(|key| format!("method {method} takes {path}{key}"));
    PARAMETERS.with_borrow_mut(|all| all.extend(lines));
}

/// Each step of `tests/transcript.rs`: its method, its parameters, and the pattern that its result is
/// held to there, or null if it fails.
fn steps() -> Vec<(String, Value, Value)> {
    let mut steps = Vec::new();
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/transcript")).unwrap();
    for path in BTreeSet::from_iter(files.map(|file| file.unwrap().path())) {
        let script = fs::read_to_string(path).unwrap();
        let script =
            script.replace("\n ", " ").replace('@', "nqn.2026-12.test:").replace("PORT", "1");
        for step in script.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (call, answer) = step.trim_start_matches("host ").split_once(" => ").unwrap();
            let (method, params) = call.trim().split_once(' ').unwrap_or((call.trim(), "null"));
            let result = if answer.trim().starts_with("error ") { "null" } else { answer };
            steps.push((method.into(), params.parse().unwrap(), result.parse().unwrap()));
        }
    }
    steps
}

/// The path of each field in `value`, after `path`. A pattern's key may be several.
fn fields(path: &str, value: &Value) -> Vec<String> {
    match value {
        Value::Array(items) => {
            items.iter().flat_map(|own| fields(&format!("{path}[]"), own)).collect()
        }
        Value::Object(object) => {
            let keys =
                object.keys().flat_map(|keys| keys.split_whitespace().map(move |key| (key, keys)));
            keys.flat_map(|(key, keys)| {
                let path = format!("{path}.{key}");
                fields(&path, &object[keys]).into_iter().chain([path])
            })
            .collect()
        }
        _ => Vec::new(),
    }
}

/// A status with one of everything.
fn full_status() -> Status {
    let (used, progress) = (json!({"latency": {"count": 1}}), json!({}));
    let traffic = json!({"read": used});
    serde_json::from_value(json!({
        "reactors": [{}],
        "pool": {},
        "disks": [{"limits": {"ios": 1, "bytes": 1}, "read": used}],
        "arrays": [{"members": [{"rebuild": progress}], "resync": progress, "scrub": {}}],
        "stores": [{"volumes": [{}]}],
        "subsystems": [{
            "namespaces": [{"registrants": [{}]}],
            "paths": [{}],
            "hosts": [{"controllers": [{}], "traffic": traffic}],
            "traffic": traffic,
        }],
        "missing": [{}],
        "oldest_commands": [{}],
        "recent_errors": [{}],
    }))
    .unwrap()
}

/// Each metric's name, type and labels.
fn metrics() -> Vec<String> {
    let counts = || [(String::new(), 0)].into();
    let status = Status { disconnects: counts(), refusals: counts(), ..full_status() };
    let describe = |family: &prometheus::proto::MetricFamily| {
        let labels = family.get_metric().iter().flat_map(|series| series.get_label());
        let labels = Vec::from_iter(BTreeSet::from_iter(labels.map(|label| label.name())));
        let kind = format!("{:?}", family.get_field_type()).to_lowercase();
        format!("metric {} {kind} {{{}}}", family.name(), labels.join(","))
    };
    metrics::families::of(&status).iter().map(describe).collect()
}

#[tokio::test]
async fn the_methods_and_the_metrics_are_as_listed() {
    let runtime = Runtime::start(&Placement::Unpinned(1), &reactor_runtime::Options::new());
    let control = Control::new(runtime.unwrap(), &Options::new());
    let methods = control.call("rpc_get_methods", json!({"include_aliases": true})).await.unwrap();
    let methods: Vec<String> = serde_json::from_value(methods).unwrap();
    assert!(!methods.iter().any(|name| is_added(name)), "such names are promised to programs");
    let mut lines = Vec::from_iter(methods.iter().map(|name| format!("method {name}")));

    let status = ("millrace_get_status".into(), Value::Null, json!(full_status()));
    let mut config = Config::new();
    for (method, params, result) in steps().into_iter().chain([status]) {
        lines.extend(fields(&format!("method {method} gives "), &result));
        config.push(method, params);
    }
    // A method reads its parameters before it looks at anything, so what then fails does not matter.
    check(&config, &Options::new()).await;
    listing::check("rpc", lines.into_iter().chain(PARAMETERS.take()).chain(metrics()));
}
