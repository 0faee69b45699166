//! The Debian package.
//!
//! It has no maintainer scripts, so nothing that dpkg does to it can start or stop `tgt`, or delete
//! its state.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::tree::{Layout, Tree};
use super::{Dist, VERSION, files, normalise_modes};
use crate::process::Checked;
use crate::workspace::PROGRAMS;

const DESCRIPTION: &str = "\
NVMe over Fabrics target, and storage and packet benchmarks
 Millrace is a storage and network dataplane that runs in user space. tgt
 serves files, block devices, NVMe drives, thin volumes and arrays over NVMe
 over Fabrics, and takes SPDK's configuration and JSON-RPC. bdevperf and
 nvmeperf measure disks, and pktfwd forwards packets.
 .
 This package never starts, stops or restarts the service millrace-tgt.";

/// After each run of apt, needrestart restarts the services whose programs have been replaced.
const NEEDRESTART: (&str, &str) = (
    "etc/needrestart/conf.d/millrace.conf",
    "# Restarting tgt pauses its hosts and empties its RAM disks, so leave that to the operator.\n\
     $nrconf{override_rc}{qr(^millrace-tgt\\b)} = 0;\n",
);

pub(super) fn package(dist: &Dist<'_>) -> Result<PathBuf> {
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    let architecture = architecture.trim();
    let scratch = tempfile::tempdir_in(&dist.out)?;
    let root = scratch.path().join("debian/millrace");
    Tree::fill(root.join("usr"), &Layout::DEBIAN, dist)?;
    let (conffile, settings) = NEEDRESTART;
    fs::create_dir_all(root.join(conffile).with_file_name(""))?;
    fs::write(root.join(conffile), settings)?;

    let mut kib = 0;
    for file in files(&root)? {
        kib += root.join(file).metadata()?.len().div_ceil(1024);
    }
    fs::create_dir(root.join("DEBIAN"))?;
    let depends = libraries(scratch.path(), &root)?;
    // It is loaded when the first image is opened.
    let rbd = if dist.options.features.contains("rbd") { "librbd1, " } else { "" };
    let control = format!(
        "Package: millrace\n\
         Version: {VERSION}\n\
         Architecture: {architecture}\n\
         Maintainer: The Millrace contributors\n\
         Installed-Size: {kib}\n\
         Depends: {depends}\n\
         Suggests: {rbd}nvme-cli\n\
         Section: net\n\
         Priority: optional\n\
         Description: {DESCRIPTION}\n"
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    fs::write(root.join("DEBIAN/conffiles"), format!("/{conffile}\n"))?;
    normalise_modes(&root)?;

    let package = dist.out.join(format!("millrace_{VERSION}_{architecture}.deb"));
    Command::new("dpkg-deb")
        .env("SOURCE_DATE_EPOCH", &dist.epoch)
        .arg(if dist.options.uncompressed { "-Znone" } else { "-Zxz" })
        .args(["--root-owner-group", "--build"])
        .args([&root, &package])
        .read()?;
    Ok(package)
}

/// The packages that the programs in `root` link with. The tool wants `source` to look like a
/// source package.
fn libraries(source: &Path, root: &Path) -> Result<String> {
    fs::write(source.join("debian/control"), "")?;
    let found = Command::new("dpkg-shlibdeps")
        .current_dir(source)
        .arg("-O")
        .args(PROGRAMS.map(|(program, _)| root.join("usr/bin").join(program)))
        .read()
        .context("it needs the package dpkg-dev")?;
    let depends = found.trim().strip_prefix("shlibs:Depends=");
    Ok(depends.with_context(|| format!("dpkg-shlibdeps printed {found:?}"))?.into())
}
