//! The files that are installed under a prefix.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{Dist, files, notices};
use crate::process::Checked;
use crate::workspace::{self, PROGRAMS};

/// What differs between the tarball and the package.
pub(super) struct Layout {
    pub(super) prefix: &'static str,
    zsh: &'static str,
}

impl Layout {
    pub(super) const LOCAL: Self = Self { prefix: "/usr/local", zsh: "site-functions" };
    pub(super) const DEBIAN: Self = Self { prefix: "/usr", zsh: "vendor-completions" };

    /// Each shell, and where it looks for the completions of `program`.
    pub(super) fn completions(&self, program: &str) -> [(&'static str, String); 3] {
        [
            // Debian's iSCSI target has the name `tgt` there.
            ("bash", format!("share/bash-completion/completions/{program}.bash")),
            ("zsh", format!("share/zsh/{}/_{program}", self.zsh)),
            ("fish", format!("share/fish/vendor_completions.d/{program}.fish")),
        ]
    }
}

pub(super) const UNIT: &str = "lib/systemd/system/millrace-tgt.service";
pub(super) const MAN: &str = "share/man/man1";
pub(super) const DOC: &str = "share/doc/millrace";

/// A directory that stands for a prefix.
pub(super) struct Tree(PathBuf);

impl Tree {
    pub(super) fn fill(dir: PathBuf, layout: &Layout, dist: &Dist<'_>) -> Result<()> {
        let (tree, source) = (Self(dir), workspace::root());
        for (program, _) in PROGRAMS {
            tree.add_program(program, layout, dist)?;
        }
        let unit = fs::read_to_string(source.join("configs/millrace-tgt.service"))?;
        fs::write(tree.place(UNIT)?, unit.replace(Layout::LOCAL.prefix, layout.prefix))?;

        fs::write(tree.place(format!("{DOC}/copyright"))?, &dist.notices)?;
        // They keep their places, so that the manual's links work.
        Command::new("cp")
            .current_dir(source)
            .args(["-RL", "README.md", "LICENSE-APACHE", "LICENSE-MIT", "configs", "docs"])
            .arg(notices::of_the_standard_library()?)
            .arg(tree.0.join(DOC))
            .run()
    }

    fn add_program(&self, name: &str, layout: &Layout, dist: &Dist<'_>) -> Result<()> {
        let program = self.place(format!("bin/{name}"))?;
        // The symbols stay, for backtraces and profiles.
        let mut strip = Command::new("strip");
        strip.arg("--strip-debug").arg(dist.bin_dir.join(name)).arg("-o").arg(&program).run()?;

        let scratch = tempfile::tempdir_in(&dist.out)?;
        let (generated, pages) = (scratch.path(), scratch.path().join("man"));
        Command::new(&program).arg("--internal-generate").arg(generated).run()?;
        for (shell, path) in layout.completions(name) {
            fs::rename(generated.join(shell), self.place(path)?)?;
        }
        for page in files(&pages)? {
            let installed = self.place(format!("{MAN}/{page}"))?;
            fs::rename(pages.join(page), &installed)?;
            Command::new("gzip").arg("-9n").arg(installed).run()?;
        }
        Ok(())
    }

    /// The full path of a file, whose directory now exists.
    fn place(&self, file: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.0.join(file);
        let dir = path.parent().expect("it is in the tree");
        fs::create_dir_all(dir).with_context(|| format!("cannot make {dir:?}"))?;
        Ok(path)
    }
}
