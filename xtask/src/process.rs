//! Running other programs, with errors that name them.

use std::io;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub(crate) trait Checked {
    /// Runs the command and shows its output as progress, on standard error.
    fn run(&mut self) -> Result<()>;

    /// Runs the command and returns its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        let status =
            self.stdout(io::stderr()).status().with_context(|| format!("cannot run {self:?}"))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot run {self:?}"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self:?} failed ({}): {}", output.status, stderr.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
