//! Millrace as its users get it, outside the checkout. What goes by Git URL is the last commit.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::scenario::Scale;
use crate::dist::installed::Tgt;
use crate::process::Checked;
use crate::{package, workspace};

pub(super) fn run(scale: Scale) -> Result<()> {
    let is_quick = matches!(scale, Scale::Quick);
    let scratch = tempfile::tempdir()?;
    let (scratch, url) = (scratch.path(), format!("file://{}", workspace::root().display()));

    project(scratch, "by-git", &format!("git = {url:?}"), "")?;
    println!("a project that depends on the Git URL: ok");

    // The crates are on no registry, so each is patched in where another asks for it.
    let mut patches = String::from("[patch.crates-io]\n");
    for (name, file) in package::pack(&package::Options { no_verify: is_quick })? {
        let dir = scratch.join("crates").join(&name);
        fs::create_dir_all(&dir)?;
        Command::new("tar")
            .arg("-xf")
            .arg(file)
            .arg("--strip-components=1")
            .current_dir(dir)
            .run()?;
        writeln!(patches, "{name}.path = \"../crates/{name}\"")?;
    }
    project(scratch, "by-files", "path = \"../crates/millrace\"", &patches)?;
    println!("a project that depends on the packaged files: ok");

    cargo(scratch, scratch)
        .args(["install", "--locked", "--root", ".", "--git", &url])
        .args(is_quick.then_some("--debug"))
        .args(["millrace-tgt", "millrace-perf"])
        .run()?;
    Tgt::start(&scratch.join("bin/tgt"), scratch)?.verify(&scratch.join("bin/bdevperf"))?;
    println!("tgt and bdevperf from cargo install: ok");
    Ok(())
}

/// Runs the example `from_tokio`, which verifies what it writes, as a project of its own.
fn project(scratch: &Path, name: &str, source: &str, patches: &str) -> Result<()> {
    let dir = scratch.join(name);
    fs::create_dir_all(dir.join("src"))?;
    let example = workspace::root().join("crates/millrace/examples/from_tokio.rs");
    fs::copy(example, dir.join("src/main.rs"))?;
    let manifest = format!(
        r#"
        package = {{ name = "{name}", edition = "2024" }}
        [dependencies]
        millrace = {{ {source} }}
        tempfile = "3"
        tokio = {{ version = "1", features = ["macros", "rt-multi-thread"] }}
        {patches}"#
    );
    fs::write(dir.join("Cargo.toml"), manifest)?;
    cargo(scratch, &dir).arg("run").run()
}

fn cargo(scratch: &Path, dir: &Path) -> Command {
    let mut cargo = workspace::bare_cargo();
    cargo.current_dir(dir).env("CARGO_TARGET_DIR", scratch.join("target"));
    cargo
}
