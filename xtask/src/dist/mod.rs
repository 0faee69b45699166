//! The tarball and the Debian package.

mod checks;
mod debian;
pub(crate) mod installed;
mod notices;
mod tree;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs, path};

use anyhow::{Context, Result};

use self::tree::{Layout, Tree};
use crate::process::Checked;
use crate::workspace::{self, PROGRAMS};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The command line of `cargo xtask dist`.
#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// The features to build with, or that those of --bin-dir have; '' for none
    #[arg(long, value_name = "LIST", default_value = "rdma,rbd")]
    features: String,
    /// The Cargo profile to build with
    #[arg(long, value_name = "NAME", default_value = "release", conflicts_with = "bin_dir")]
    profile: String,
    /// Take the programs from this directory instead of building them
    #[arg(long, value_name = "DIR")]
    bin_dir: Option<PathBuf>,
    /// Compress neither, which is quicker
    #[arg(long)]
    uncompressed: bool,
    /// Then try both in a scratch directory (needs man, zsh and fish)
    #[arg(long)]
    test: bool,
}

impl Options {
    /// Has a Cargo command act on the programs' packages.
    fn select<'a>(&self, cargo: &'a mut Command) -> &'a mut Command {
        cargo.args(PROGRAMS.iter().flat_map(|(_, package)| ["--package", package]));
        cargo.args(["--locked", "--features", &self.features])
    }
}

/// What both archives are made from.
struct Dist<'a> {
    options: &'a Options,
    bin_dir: PathBuf,
    notices: String,
    /// The time of every file, in seconds since 1970.
    epoch: String,
    out: PathBuf,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let bin_dir = match &options.bin_dir {
        Some(dir) => path::absolute(dir)?,
        None => build(options)?,
    };
    let out = workspace::target_dir()?.join("dist");
    // So that a wildcard never finds the archives of an earlier version.
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let dist = Dist { options, bin_dir, notices: notices::text(options)?, epoch: epoch(), out };

    let tarball = tarball(&dist)?;
    println!("{}", tarball.display());
    let package = debian::package(&dist).context("cannot make the Debian package")?;
    println!("{}", package.display());
    if options.test {
        checks::run(&tarball, &package, tempfile::tempdir_in(&dist.out)?.path())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn build(options: &Options) -> Result<PathBuf> {
    let mut cargo = workspace::cargo("build")?;
    let built = options.select(&mut cargo).args(["--bins", "--profile", &options.profile]).run();
    built
        .context("the feature rdma needs what docs/rdma.md lists; --features rbd leaves it out")?;
    Ok(workspace::profile_dir(&options.profile)?)
}

/// `SOURCE_DATE_EPOCH`, or the time of the last commit, or outside Git the start of 2000.
fn epoch() -> String {
    let mut git = Command::new("git");
    git.current_dir(workspace::root()).args(["log", "-1", "--no-show-signature", "--format=%ct"]);
    let found = env::var("SOURCE_DATE_EPOCH").or_else(|_| git.read());
    found.map_or("946684800".into(), |seconds| seconds.trim().into())
}

fn tarball(dist: &Dist<'_>) -> Result<PathBuf> {
    let scratch = tempfile::tempdir_in(&dist.out)?;
    let name = format!("millrace-{VERSION}-{}-linux", env::consts::ARCH);
    Tree::fill(scratch.path().join(&name), &Layout::LOCAL, dist)?;
    normalise_modes(scratch.path())?;
    let gzip = (!dist.options.uncompressed).then_some("--use-compress-program=gzip -9n");
    let archive = dist.out.join(name + gzip.map_or(".tar", |_| ".tar.gz"));
    // With no directories in it, unpacking leaves those of /usr/local as they are. On Debian one of
    // them is a link, which tar would replace.
    Command::new("tar")
        .current_dir(scratch.path())
        .args(["--create", "--format=gnu", "--owner=root:0", "--group=root:0"])
        .arg(format!("--mtime=@{}", dist.epoch))
        .args(gzip)
        .arg("--file")
        .arg(&archive)
        .args(files(scratch.path())?)
        .run()?;
    Ok(archive)
}

/// Undoes the umask.
fn normalise_modes(dir: &Path) -> Result<()> {
    Command::new("chmod").args(["-R", "u=rwX,go=rX,a-s"]).arg(dir).run()
}

/// The files beneath `dir`, relative to it and in order.
fn files(dir: &Path) -> Result<Vec<String>> {
    let found = Command::new("find").arg(dir).args(["-type", "f", "-printf", "%P\\n"]).read()?;
    let mut files = Vec::from_iter(found.lines().map(String::from));
    files.sort();
    Ok(files)
}
