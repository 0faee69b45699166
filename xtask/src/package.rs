//! `cargo package`, for each library and program that is not only for tests.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::process::Checked;
use crate::workspace;

/// The command line of `cargo xtask package`.
#[derive(Debug, Default, clap::Args)]
pub(crate) struct Options {
    /// Do not build each crate from its packed files
    #[arg(long)]
    pub(crate) no_verify: bool,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    pack(options)?.iter().for_each(|(_, file)| println!("{}", file.display()));
    Ok(ExitCode::SUCCESS)
}

/// Returns each crate's name and file.
pub(crate) fn pack(options: &Options) -> Result<Vec<(String, PathBuf)>> {
    let (dir, version) = (workspace::target_dir()?.join("package"), env!("CARGO_PKG_VERSION"));
    let mut crates = Vec::new();
    for package in workspace::packages()?.iter().filter(|package| package["publish"].is_null()) {
        let name = package["name"].as_str().context("a package has no name")?;
        for field in ["description", "license", "readme"] {
            package[field].as_str().with_context(|| format!("{name} has no {field}"))?;
        }
        crates.push((name.to_owned(), dir.join(format!("{name}-{version}.crate"))));
    }
    workspace::cargo("package")?
        .args(["--locked", "--allow-dirty"])
        .args(options.no_verify.then_some("--no-verify"))
        .args(crates.iter().flat_map(|(name, _)| ["--package", name]))
        .run()?;
    Ok(crates)
}
