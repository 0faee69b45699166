//! Calling a running target, and printing what comes back.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, anyhow};
use millrace_control::internal::Client;
use millrace_control::internal::logging::printable_json;
use serde_json::Value;

/// `tgt rpc`.
pub(crate) async fn rpc(socket: Option<&Path>, method: &str, params: Value) -> anyhow::Result<()> {
    let result = Client::connect(socket).await?.call(method, params).await;
    print_json(&result.map_err(|error| anyhow!("{error} (code {})", error.code()))?)
}

pub(crate) fn print_json(value: &Value) -> anyhow::Result<()> {
    print(&(printable_json(&format!("{value:#}")) + "\n"))
}

/// A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
