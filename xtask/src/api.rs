//! Holds the crates' public items and features to their listings in `docs/api`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::{Context, Result};
use public_api::PublicItem;
use serde_json::Value;

use crate::process::Checked;
use crate::workspace;

/// The crates that users depend on, and those whose items they re-export.
const CRATES: [&str; 15] = [
    "bdev-core",
    "bdev-lvol",
    "bdev-raid",
    "dma-buffer",
    "ice-pmd",
    "millrace",
    "millrace-control",
    "nvme-auth",
    "nvme-host",
    "nvme-pcie",
    "nvmf-rdma",
    "nvmf-target",
    "nvmf-tcp",
    "packet-core",
    "reactor-runtime",
];

/// The only other libraries that a public item may name. Each has reached version 1.
const LIBRARIES: [&str; 3] = ["serde_core", "serde_json", "uuid"];

const STD: [&str; 3] = ["alloc", "core", "std"];

/// Traits that are not promised.
const INCIDENTAL: [&str; 6] =
    ["Drop", "Freeze", "RefUnwindSafe", "StructuralPartialEq", "UnsafeUnpin", "UnwindSafe"];

pub(crate) fn run() -> Result<ExitCode> {
    workspace::cargo("doc")?
        .args(["--locked", "--no-deps", "--lib", "--workspace"])
        .env("RUSTDOC", workspace::root().join("xtask/rustdoc-unstable"))
        .env("RUSTDOCFLAGS", "-Zunstable-options --output-format json")
        .run()?;
    let listings = CRATES.into_iter().map(items).collect::<Result<Vec<_>>>()?;
    let modules = listings.iter().flatten().filter_map(|line| line.strip_prefix("pub mod "));
    let modules = BTreeSet::from_iter(modules);
    let packages = workspace::packages()?;

    let mut faults = Vec::new();
    for (name, items) in CRATES.into_iter().zip(&listings) {
        let lines = Vec::from_iter(items.iter().map(|line| shorten(line, &modules)));
        for line in items {
            faults.extend(stranger(line).map(|path| format!("{path} is not public: {line}")));
        }
        let package = packages.iter().find(|package| package["name"] == name);
        let features = features(package.with_context(|| format!("there is no crate {name}"))?);
        faults.extend(listing::compare(name, lines.into_iter().chain(features)).err());
    }
    faults.iter().for_each(|fault| eprintln!("error: {fault}"));
    Ok(if faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A line for each item. The methods of a trait are listed with it, and not with each `impl` of it.
fn items(name: &str) -> Result<Vec<String>> {
    let json = workspace::target_dir()?.join(format!("doc/{}.json", name.replace('-', "_")));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build();
    let api = api.with_context(|| {
        let version = env!("CARGO_PKG_RUST_VERSION");
        format!("cannot read what rustdoc says of {name}; this task needs Rust {version}")
    })?;
    let is_trait_impl = |line: &str| line.starts_with("impl") && line.contains(" for ");
    let impls = api.items().filter(|item| is_trait_impl(&item.to_string()));
    let impls = BTreeSet::from_iter(impls.map(|item| item.id().0));
    let listed = |item: &PublicItem| {
        let line = item.to_string();
        let in_impl = item.parent_id().is_some_and(|parent| impls.contains(&parent.0));
        let incidental = INCIDENTAL.iter().any(|name| line.contains(&format!("::{name} for ")));
        let implied = match line.starts_with("impl") {
            true => !is_trait_impl(&line) || incidental || line.contains(" !"),
            false => in_impl && !line.starts_with("pub type"),
        };
        (!implied).then_some(line)
    };
    Ok(api.items().filter_map(listed).collect())
}

fn features(package: &Value) -> impl Iterator<Item = String> {
    let features = package["features"].as_object().into_iter().flatten();
    features.flat_map(|(name, members)| match (name.as_str(), members.as_array()) {
        ("default", Some(members)) => {
            members.iter().filter_map(Value::as_str).map(|on| format!("default {on}")).collect()
        }
        _ => vec![format!("feature {name}")],
    })
}

/// Splits a line into its paths and what lies between them.
fn pieces(line: &str) -> impl Iterator<Item = (&str, &str)> {
    let between = |c: char| !(c.is_alphanumeric() || c == '_' || c == ':');
    line.split_inclusive(between).map(move |piece| {
        let path = piece.trim_end_matches(between);
        (path, &piece[path.len()..])
    })
}

/// The first path in `line` from a library that carries no promise.
fn stranger(line: &str) -> Option<&str> {
    pieces(line).map(|(path, _)| path).find(|path| {
        let root = path.split_once("::").map_or("", |(root, _)| root);
        let known = STD.contains(&root) || LIBRARIES.contains(&root);
        root.starts_with(char::is_lowercase)
            && !known
            && !CRATES.contains(&&*root.replace('_', "-"))
    })
}

/// Leaves private modules out of each path, so that moving an item between them changes nothing.
fn shorten(line: &str, public_modules: &BTreeSet<&str>) -> String {
    let shorten = |path: &str| {
        let parts = Vec::from_iter(path.split("::"));
        let name = parts.iter().position(|part| part.starts_with(char::is_uppercase));
        let (modules, name) = parts.split_at(name.unwrap_or(parts.len() - 1));
        let kept = match modules {
            [root, "io", ..] if STD.contains(root) => &modules[1..2],
            [root, ..] if STD.contains(root) => &[],
            [root, _, ..] if !public_modules.contains(&*modules.join("::")) => {
                let nested = public_modules.contains(&*format!("{root}::{}", modules[1]));
                &modules[..1 + usize::from(nested)]
            }
            _ => modules,
        };
        [kept, name].concat().join("::")
    };
    pieces(line).flat_map(|(path, rest)| [shorten(path), rest.to_owned()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_modules_stay_in_a_path() {
        let line = "pub fn a::time::sleep(at: a::time::clock::Tick, b::buf::Buf) \
                    -> core::result::Result<(), std::io::error::Error>";
        assert_eq!(
            shorten(line, &BTreeSet::from(["a", "a::time"])),
            "pub fn a::time::sleep(at: a::time::Tick, b::Buf) -> Result<(), io::Error>"
        );
    }

    #[test]
    fn a_type_of_an_internal_crate_is_found() {
        let line = "pub fn nvme_host::f(&self, uuid::Uuid) -> core::option::Option<Self::Output>";
        assert_eq!(stranger(line), None);
        assert_eq!(stranger("pub fn nvme_host::f(&nvme_spec::Nqn)"), Some("nvme_spec::Nqn"));
    }
}
