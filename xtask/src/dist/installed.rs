//! An installed `tgt` on loopback, and verified I/O to it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::process::Checked;

pub(crate) struct Tgt {
    child: Child,
    url: String,
}

impl Tgt {
    /// Where the unit has it.
    pub(super) const STATE: &str = "var/lib/millrace";

    pub(crate) fn start(program: &Path, root: &Path) -> Result<Self> {
        let mut child = Command::new("timeout")
            .args(["--kill-after=10", "300"])
            .arg(program)
            .args(["--disk", "malloc:16M", "--listen", "tcp://127.0.0.1:0", "-r", "rpc.sock"])
            .args(["--state-dir", Self::STATE])
            .current_dir(root)
            .env("RUST_LOG", "error")
            .env_remove("NOTIFY_SOCKET")
            .stdout(Stdio::piped())
            .spawn()?;
        let banner = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut tgt = Self { child, url: String::new() };
        for line in banner.lines() {
            if let Some(url) = line?.split(' ').find(|word| word.starts_with("tcp://")) {
                tgt.url = url.into();
                return Ok(tgt);
            }
        }
        bail!("the installed tgt did not start")
    }

    pub(crate) fn verify(&mut self, bdevperf: &Path) -> Result<()> {
        let report = Command::new(bdevperf)
            .args(["--disk", &self.url, "-w", "verify", "-t", "0.1", "--format", "json"])
            .read()?;
        let requests = serde_json::from_str::<Value>(&report)?["requests"].as_u64();
        ensure!(requests > Some(0), "bdevperf verified nothing: {report}");
        ensure!(self.child.try_wait()?.is_none(), "tgt has stopped");
        Ok(())
    }
}

impl Drop for Tgt {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
