//! `tgt rpc`.

use std::path::Path;

use anyhow::anyhow;
use millrace_control::internal::Client;
use serde_json::Value;

use crate::output::print_json;

pub(crate) async fn run(socket: Option<&Path>, method: &str, params: Value) -> anyhow::Result<()> {
    let result = Client::connect(socket).await?.call(method, params).await;
    print_json(&result.map_err(|error| anyhow!("{error} (code {})", error.code()))?)
}
