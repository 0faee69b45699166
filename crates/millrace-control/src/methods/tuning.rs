//! Settings of SPDK's own machinery, which every saved file has.
//!
//! They are accepted, reported once and given back by `save_config`. The few that would change who
//! can see or reach what are honoured or refused.

use serde_json::Value;

use super::{Call, Method, keyring, method};
use crate::error::Error;
use crate::record::key;

pub(super) const METHODS: &[Method] = &[
    method!("framework_set_scheduler", Any, keep),
    method!("scheduler_set_options", Startup, keep),
    method!("iobuf_set_options", Startup, keep),
    method!("accel_set_options", Startup, keep),
    method!("bdev_iscsi_set_options", Any, keep),
    method!("iscsi_set_options", Startup, keep),
    method!("fsdev_set_opts", Any, keep),
    method!("virtio_blk_create_transport", Runtime, keep),
    method!("nvmf_set_config", Startup, set_config),
    method!("nvmf_set_crdt", Startup, keep),
    method!("nvmf_set_max_subsystems", Startup, set_max_subsystems),
];

async fn keep(mut call: Call) -> Result<Value, Error> {
    call.params.finish_as_tuning();
    save(&call, "").await
}

pub(super) async fn save(call: &Call, of_what: &str) -> Result<Value, Error> {
    let _turn = call.turn().await?;
    call.save([(key::setting(call.method, of_what), Some(call.record()))]).await?;
    Ok(true.into())
}

async fn set_config(mut call: Call) -> Result<Value, Error> {
    call.params.refuse(&["admin_cmd_passthru"], "passing admin commands through to a drive")?;
    call.params.only("discovery_filter", "match_any")?;
    call.params.only("dup_host_policy", "allow")?;
    let algorithms = keyring::read_algorithms(&mut call.params)?;
    let target = call.control.target().clone();
    keep(call).await.inspect(|_| target.set_auth_algorithms(&algorithms))
}

async fn set_max_subsystems(mut call: Call) -> Result<Value, Error> {
    let limit = call.params.nonzero("max_subsystems")?;
    call.params.finish()?;
    let saved = save(&call, "").await?;
    call.control.state().max_subsystems = limit;
    Ok(saved)
}
