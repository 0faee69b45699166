//! SPDK's saved files spell out each object's defaults, so tools that read them count on the keys.

use nvme_spec::Fabric;
use nvme_spec::fabrics::CNTLID_MAX;
use serde_json::{Map, Value, json};

use crate::methods::subsystems::DEFAULT_MAX_NSID;
use crate::methods::transport::Transport;
use crate::state::State;

/// Adds what a call of `method` left out, with values that mean the same as leaving it out.
pub(super) fn spell_out(state: &State, method: &str, params: &mut Map<String, Value>) {
    let (zeroes, switches, others) = match method {
        "bdev_malloc_create" => (
            "md_size dif_type dif_pi_format optimal_io_boundary",
            "dif_is_head_of_md",
            json!({"physical_block_size": params.get("block_size"), "numa_id": -1}),
        ),
        "bdev_null_create" => (
            "md_size dif_type dif_pi_format optimal_write_size preferred_write_alignment \
             preferred_write_granularity preferred_unmap_alignment preferred_unmap_granularity",
            "dif_is_head_of_md",
            json!({"physical_block_size": params.get("block_size")}),
        ),
        "bdev_raid_create" => ("strip_size_kb", "", Value::Null),
        "bdev_aio_create" => ("", "readonly fallocate nowait", Value::Null),
        "bdev_nvme_attach_controller" => (
            "ctrlr_loss_timeout_sec reconnect_delay_sec fast_io_fail_timeout_sec",
            "prchk_reftag prchk_guard hdgst ddgst",
            // The last two are tuning here, so they get SPDK's values.
            json!({
                "multipath": "multipath",
                "fabrics_connect_timeout_us": 500_000,
                "num_io_queues": 127,
            }),
        ),
        "nvmf_create_transport" => {
            let fabric = params.get("trtype").and_then(Value::as_str).and_then(Fabric::named);
            let transport = fabric.and_then(|fabric| state.transports.get(&fabric));
            let mut all = transport.map_or(Value::Null, Transport::describe);
            // These are tuning too. SPDK refuses some of the values in effect here, and is slowed by others.
            all["abort_timeout_sec"] = 1.into();
            (all["kas"], all["min_kato"]) = (100.into(), 10_000.into());
            all["iobuf_small_cache_size"] = u32::MAX.into();
            all["iobuf_large_cache_size"] = u32::MAX.into();
            ("", "", all)
        }
        "nvmf_create_subsystem" => (
            "dmrsl wzsl",
            "allow_any_host ana_reporting passthrough enable_nssr",
            json!({"max_namespaces": DEFAULT_MAX_NSID, "min_cntlid": 1, "max_cntlid": CNTLID_MAX}),
        ),
        "nvmf_subsystem_add_listener" => ("", "secure_channel", Value::Null),
        "nvmf_subsystem_add_ns" => {
            if let Some(Value::Object(namespace)) = params.get_mut("namespace") {
                namespace.entry("no_auto_visible").or_insert(false.into());
            }
            return;
        }
        _ => return,
    };
    let zeroes = zeroes.split_whitespace().map(|key| (key, json!(0)));
    let switches = switches.split_whitespace().map(|key| (key, json!(false)));
    let others = others.as_object().into_iter().flatten();
    let others = others.map(|(key, value)| (key.as_str(), value.clone()));
    for (key, value) in zeroes.chain(switches).chain(others) {
        params.entry(key).or_insert(value);
    }
}
