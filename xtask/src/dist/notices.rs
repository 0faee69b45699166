//! The notices of all that is linked into the programs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::Options;
use crate::process::Checked;
use crate::workspace;

/// How the names of a crate's legal files start.
const NAMES: [&str; 5] = ["COPY", "LICENCE", "LICENSE", "NOTICE", "UNLICENSE"];

const PREFACE: &str = "\
Millrace is copyright 2026 The Millrace contributors, and is licensed under either LICENSE-MIT or
LICENSE-APACHE, which are in this directory. On Debian the latter is also at
/usr/share/common-licenses/Apache-2.0.

Its programs contain Rust's standard library, whose notices are in COPYRIGHT-library.html, and the
crates below. Each text follows the list of the crates that carry it.
";

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    version: String,
    license: Option<String>,
    manifest_path: PathBuf,
}

pub(super) fn text(options: &Options) -> Result<String> {
    let mut carriers = BTreeMap::<String, BTreeSet<String>>::new();
    for Package { name, version, license, manifest_path } in linked(options)? {
        let terms = license.map_or(String::new(), |license| format!(" ({license})"));
        let mut found = false;
        for entry in manifest_path.with_file_name("").read_dir()? {
            let entry = entry?;
            let file = entry.file_name().to_string_lossy().to_uppercase();
            if NAMES.iter().any(|start| file.starts_with(start)) && entry.path().is_file() {
                let text = String::from_utf8_lossy(&fs::read(entry.path())?).replace('\r', "");
                let crates = carriers.entry(text.trim_matches('\n').into()).or_default();
                crates.insert(format!("{name} {version}{terms}\n"));
                found = true;
            }
        }
        ensure!(found, "{name} {version} has no licence file, so its notice cannot be passed on");
    }
    let mut sections = Vec::from_iter(carriers.into_iter().map(|(text, crates)| {
        format!("\n{}\n{}\n{text}\n", "=".repeat(80), String::from_iter(crates))
    }));
    sections.sort();
    Ok(PREFACE.to_owned() + &sections.concat())
}

/// The crates of others. Only `cargo tree` resolves features as a build does, and only
/// `cargo metadata` says where the sources are.
fn linked(options: &Options) -> Result<Vec<Package>> {
    let tree = options
        .select(workspace::bare_cargo().arg("tree"))
        .args(["--edges", "normal,no-proc-macro", "--prefix", "none", "--no-dedupe"])
        .read()?;
    // The lines of the workspace's own crates go on with a path, and so match no package below.
    let lines = BTreeSet::from_iter(tree.lines());
    let metadata = workspace::bare_cargo()
        .args(["metadata", "--locked", "--format-version", "1", "--all-features"])
        .args(["--filter-platform", "host-tuple"])
        .read()?;
    let Metadata { mut packages } = serde_json::from_str(&metadata)?;
    packages.retain(|it| lines.contains(format!("{} v{}", it.name, it.version).as_str()));
    Ok(packages)
}

pub(super) fn of_the_standard_library() -> Result<PathBuf> {
    let mut rustc = Command::new("rustc");
    let sysroot = rustc.current_dir(workspace::root()).args(["--print", "sysroot"]).read()?;
    let file = PathBuf::from(sysroot.trim_end()).join("share/doc/rust/COPYRIGHT-library.html");
    ensure!(file.is_file(), "{file:?} is missing; build with a toolchain from rustup");
    Ok(file)
}
