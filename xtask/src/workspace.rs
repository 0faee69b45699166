//! Where the project is, and Cargo in it.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, io};

use serde_json::Value;

use crate::process::Checked;

/// The programs, each with its package.
pub(crate) const PROGRAMS: [(&str, &str); 4] = [
    ("tgt", "millrace-tgt"),
    ("bdevperf", "millrace-perf"),
    ("nvmeperf", "millrace-perf"),
    ("pktfwd", "millrace-pktfwd"),
];

pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace")
}

pub(crate) fn target_dir() -> io::Result<PathBuf> {
    env::var_os("CARGO_TARGET_DIR").map_or_else(|| Ok(root().join("target")), path::absolute)
}

/// Where the programs of a Cargo profile are put.
pub(crate) fn profile_dir(profile: &str) -> io::Result<PathBuf> {
    Ok(target_dir()?.join(if profile == "dev" { "debug" } else { profile }))
}

/// What `cargo metadata` says of each member.
pub(crate) fn packages() -> anyhow::Result<Vec<Value>> {
    let metadata = bare_cargo().args(["metadata", "--no-deps", "--format-version=1"]).read()?;
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&metadata)?["packages"].take())?)
}

/// Cargo, in the workspace.
pub(crate) fn bare_cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// A Cargo command that builds in [`target_dir`], whatever Cargo's own configuration says.
pub(crate) fn cargo(subcommand: &str) -> io::Result<Command> {
    let mut cargo = bare_cargo();
    cargo.arg(subcommand).arg("--target-dir").arg(target_dir()?);
    Ok(cargo)
}

/// An unoptimised `tgt`. Naming the workspace and a test gives the features of `cargo test`, so that
/// nothing is compiled twice.
pub(crate) fn build_tgt() -> anyhow::Result<PathBuf> {
    cargo("build")?.args(["--workspace", "--bin", "tgt", "--test", "tgt"]).run()?;
    Ok(profile_dir("dev")?.join("tgt"))
}
