//! Both archives, as their users meet them. Nothing is installed outside the scratch directory.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::installed::Tgt;
use super::tree::{DOC, Layout, MAN, UNIT};
use super::{VERSION, files};
use crate::process::Checked;
use crate::workspace::PROGRAMS;

pub(super) fn run(tarball: &Path, package: &Path, scratch: &Path) -> Result<()> {
    // As on Debian.
    let local = scratch.join("local");
    fs::create_dir_all(local.join("share"))?;
    fs::create_dir(local.join("man"))?;
    symlink("../man", local.join("share/man"))?;
    Command::new("tar")
        .arg("-xf")
        .arg(tarball)
        .arg("--strip-components=1")
        .current_dir(&local)
        .run()?;
    ensure!(local.join("share/man").is_symlink(), "the tarball replaces a link");
    contents(&local, &Layout::LOCAL).context("the tarball")?;
    println!("tarball    ok");

    let (unpacked, control) = (scratch.join("unpacked"), scratch.join("unpacked/DEBIAN"));
    Command::new("dpkg-deb").arg("--raw-extract").arg(package).arg(&unpacked).run()?;
    let members = files(&control)?;
    ensure!(members == ["conffiles", "control"], "the package may run one of {members:?}");
    let clash = unpacked.join("usr/share/bash-completion/completions/tgt");
    ensure!(!clash.exists(), "the package has a file of Debian's tgt");
    contents(&unpacked.join("usr"), &Layout::DEBIAN).context("the package")?;
    println!("package    ok");

    life_cycle(package, &scratch.join("root"), &local.join("bin/bdevperf"))
}

fn contents(prefix: &Path, layout: &Layout) -> Result<()> {
    let has = |file: &str, text: &str| {
        let found = fs::read_to_string(prefix.join(file)).with_context(|| file.to_owned())?;
        ensure!(found.contains(text), "{file} lacks {text:?}");
        Ok(())
    };
    has(UNIT, &format!("\nExecStart={}/bin/tgt ", layout.prefix))?;
    has(&format!("{DOC}/docs/install.md"), "millrace-tgt")?;
    has(&format!("{DOC}/LICENSE-MIT"), "Millrace")?;
    has(&format!("{DOC}/copyright"), "Tokio Contributors")?;

    for (program, _) in PROGRAMS {
        let version = Command::new(prefix.join("bin").join(program)).arg("--version").read()?;
        ensure!(version == format!("{program} {VERSION}\n"), "{program} says {version:?}");
        for (shell, script) in layout.completions(program) {
            has(&script, "format")?;
            // Or fish would make its directories in the user's home.
            let home = prefix.with_file_name("home");
            Command::new(shell).env("HOME", home).arg("-n").arg(prefix.join(script)).run()?;
        }
    }

    let pages = files(&prefix.join(MAN))?;
    for name in PROGRAMS.map(|(program, _)| program).into_iter().chain(["tgt-copy", "tgt-pci-bind"])
    {
        ensure!(pages.contains(&format!("{name}.1.gz")), "there is no man page for {name}");
    }
    for page in pages {
        let shown = Command::new("man")
            .envs([("LC_ALL", "C.UTF-8"), ("MANWIDTH", "80")])
            .args(["--warnings", "--local-file"])
            .arg(prefix.join(MAN).join(&page))
            .output()
            .context("cannot run man")?;
        let [text, warnings] = [&shown.stdout, &shown.stderr].map(|it| String::from_utf8_lossy(it));
        ensure!(text.contains("--help") && warnings.is_empty(), "man {page}: {warnings}{text}");
    }
    Ok(())
}

/// A `tgt` from the package serves on through an upgrade and a purge, and its state stays.
fn life_cycle(package: &Path, root: &Path, bdevperf: &Path) -> Result<()> {
    fs::create_dir_all(root.join("var/lib/dpkg"))?;
    let dpkg = |action: &str, subject: &Path| {
        // The libraries are this machine's, which that root's database knows nothing of.
        Command::new("dpkg")
            .arg("--root")
            .arg(root)
            .args(["--log=/dev/null", "--force-depends,not-root,bad-path", action])
            .arg(subject)
            .read()
    };
    let (program, state) = (root.join("usr/bin/tgt"), root.join(Tgt::STATE));
    dpkg("--install", package)?;
    let mut tgt = Tgt::start(&program, root)?;
    let (first, saved) = (program.metadata()?.ino(), files(&state)?);
    tgt.verify(bdevperf)?;
    println!("install    ok");

    // To dpkg, the same version again is an upgrade like any other.
    dpkg("--install", package)?;
    ensure!(program.metadata()?.ino() != first, "the upgrade has not replaced tgt");
    tgt.verify(&root.join("usr/bin/bdevperf")).context("after an upgrade")?;
    println!("upgrade    ok");

    dpkg("--purge", Path::new("millrace"))?;
    let mut left = files(root)?;
    left.retain(|file| !file.starts_with("var/") && !file.starts_with("rpc.sock"));
    ensure!(left.is_empty(), "the purge has left {left:?}");
    ensure!(!saved.is_empty() && files(&state)? == saved, "the purge has not kept {saved:?}");
    tgt.verify(bdevperf).context("after a purge")?;
    println!("purge      ok");
    Ok(())
}
