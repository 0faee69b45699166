//! A running `tgt`, and the client's calls to it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(60);

/// The programs, and the directory that they run in.
pub(super) struct Bench {
    pub(super) tgt: PathBuf,
    pub(super) client: PathBuf,
    pub(super) dir: PathBuf,
}

pub(super) struct Tgt<'a> {
    bench: &'a Bench,
    /// Relative, since a socket's path may have only 107 bytes.
    socket: String,
    child: Child,
    /// The lines of its standard output, which end when it exits.
    output: Receiver<String>,
}

impl Bench {
    /// Starts a `tgt`, and waits until it answers.
    pub(super) fn start(&self, name: &str, flags: &[&str]) -> Result<Tgt<'_>> {
        let socket = format!("{name}.sock");
        let mut child = Command::new(&self.tgt)
            .current_dir(&self.dir)
            .args(["-r", &socket])
            .args(flags)
            .stdout(Stdio::piped())
            .stderr(File::create(self.dir.join(format!("{name}.log")))?)
            .spawn()
            .with_context(|| format!("cannot run {}", self.tgt.display()))?;
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, output) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let tgt = Tgt { bench: self, socket, child, output };
        let next_line = || tgt.output.recv_timeout(PATIENCE).context("tgt did not start");
        while !next_line()?.starts_with("RPC socket: ") {}
        Ok(tgt)
    }
}

impl Tgt<'_> {
    /// Runs the client with the words of `line`. Returns its output, or fails with it.
    pub(super) fn rpc(&self, line: &str) -> Result<String> {
        let output = Command::new(&self.bench.client)
            .current_dir(&self.bench.dir)
            .args(["-s", &self.socket])
            .args(line.split_whitespace())
            .output()?;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "spdk-rpc {}: {stdout}{stderr}", line.trim());
        Ok(stdout.into_owned())
    }

    pub(super) fn script(&self, lines: &str) -> Result<()> {
        lines.lines().try_for_each(|line| self.rpc(line).map(drop))
    }

    pub(super) fn json(&self, line: &str) -> Result<Value> {
        serde_json::from_str(&self.rpc(line)?).with_context(|| format!("the output of {line}"))
    }

    /// Has the client stop it, and requires a clean exit.
    pub(super) fn stop(mut self) -> Result<()> {
        self.rpc("spdk_kill_instance SIGTERM")?;
        loop {
            match self.output.recv_timeout(PATIENCE) {
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => bail!("tgt did not stop"),
            }
        }
        let status = self.child.wait()?;
        ensure!(status.success(), "tgt failed ({status})");
        Ok(())
    }
}

impl Drop for Tgt<'_> {
    fn drop(&mut self) {
        // It has exited already, unless a check failed.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
