//! All that some scenarios need, installed, fetched and built once for every guest.

use std::path::{Path, PathBuf};
use std::{env, process};

use anyhow::{Result, ensure};

use super::kernel::Kernel;
use super::scenario::{EXAMPLES, Extra, Scenario};
use super::share::Share;
use super::suites::{Blktests, CargoTests};
use super::{Options, debian};
use crate::process::Checked;
use crate::workspace::PROGRAMS;
use crate::{spdk_client, workspace};

/// What the feature `rdma` is built with.
const RDMA_PACKAGES: [&str; 4] =
    ["libclang-14-dev", "libibverbs-dev", "librdmacm-dev", "pkg-config"];

pub(super) struct Kit {
    cache: PathBuf,
    kernel: Kernel,
    programs: Vec<PathBuf>,
    borrowed: Vec<PathBuf>,
    /// Each with its name under `/run/files`.
    files: Vec<(PathBuf, &'static str)>,
    tests: Option<CargoTests>,
}

impl Kit {
    pub(super) fn gather(scenarios: &[Scenario], options: &Options) -> Result<Self> {
        let is_used = |extra| scenarios.iter().any(|scenario| scenario.uses(extra));
        let target = workspace::target_dir()?;
        let cache = target.join("guest");

        debian::install_missing(scenarios.iter().flat_map(|scenario| &scenario.packages))?;
        let kernel = Kernel::fetch(options.platform.kernel, &cache)?;
        let borrowed = scenarios.iter().flat_map(|scenario| &scenario.borrowed);
        let borrowed = borrowed.map(|(package, program)| debian::borrow(package, program, &cache));
        let borrowed = borrowed.collect::<Result<_>>()?;

        let mut files = vec![(workspace::root().join("configs"), "configs")];
        files.extend(options.soft_iwarp.clone().map(|module| (module, "siw.ko")));
        if is_used(Extra::SpdkClient) {
            files.push((spdk_client::python_package(&target)?, "spdk"));
        }

        let bin_dir = options.bin_dir.clone().map_or_else(build_programs, Ok)?;
        let mut programs = PROGRAMS.map(|(program, _)| bin_dir.join(program)).to_vec();
        for program in &programs {
            ensure!(program.is_file(), "{} does not exist; check --bin-dir", program.display());
        }
        programs.push(env::current_exe()?);
        for (example, _) in EXAMPLES {
            if is_used(Extra::Example(example)) {
                files.push((bin_dir.join("examples").join(example), example));
            }
        }
        let tests = is_used(Extra::CargoTests).then(CargoTests::build).transpose()?;
        Ok(Self { cache, kernel, programs, borrowed, files, tests })
    }

    pub(super) fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    /// A copy for one of the guests that run at once.
    pub(super) fn share(&self, guest: usize, scripts: &Path, blktests: &Blktests) -> Result<Share> {
        let dir = self.cache.join(format!("run-{}-{guest}", process::id()));
        let share = Share::create(dir, scripts, &self.programs, &self.borrowed)?;
        self.files.iter().try_for_each(|(path, name)| share.add_file(path, name))?;
        self.tests.iter().try_for_each(|tests| tests.add_to(&share))?;
        blktests.add_to(&share, &self.kernel)?;
        self.kernel.write_initramfs(&scripts.join("guest/init"), &share.initramfs())?;
        Ok(share)
    }
}

/// Builds the programs and the examples, and returns the directory that holds them.
fn build_programs() -> Result<PathBuf> {
    debian::install(RDMA_PACKAGES)?;
    let mut cargo = workspace::cargo("build")?;
    cargo.args(["--profile", "lab"]);
    for (program, package) in PROGRAMS {
        cargo.args(["--package", package, "--bin", program]);
    }
    for (example, package) in EXAMPLES {
        cargo.args(["--package", package, "--example", example]);
    }
    cargo.args(["--features", "rdma,rbd"]).run()?;
    Ok(workspace::profile_dir("lab")?)
}
