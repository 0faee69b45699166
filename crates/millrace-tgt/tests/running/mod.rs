//! A `tgt` process on a loopback port of its own.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use futures_lite::future::block_on;
use millrace::{AsyncDisk, OpenError, Storage};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) struct Tgt {
    pub(crate) child: Child,
    /// All that it printed once it listened.
    pub(crate) banner: String,
    /// Holds its RPC socket.
    _dir: TempDir,
}

impl Tgt {
    pub(crate) fn start(args: &[&str]) -> Self {
        Self::start_with(Command::new(env!("CARGO_BIN_EXE_tgt")).env_remove("NOTIFY_SOCKET"), args)
    }

    pub(crate) fn start_with(command: &mut Command, args: &[&str]) -> Self {
        let given = |flags: &[&str]| flags.iter().any(|flag| args.contains(flag));
        let dir = tempfile::tempdir().unwrap();
        if !given(&["--listen", "--empty", "-c", "--json", "--wait-for-rpc"]) {
            command.args(["--listen", "tcp://127.0.0.1:0"]);
        }
        if !given(&["-r"]) {
            command.arg("-r").arg(dir.path().join("rpc.sock"));
        }
        command.args(args).env_remove("RUST_LOG").stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut tgt = Self { child: command.spawn().unwrap(), banner: String::new(), _dir: dir };
        let mut out = BufReader::new(tgt.child.stdout.take().unwrap());
        while !tgt.banner.contains("\nRPC socket: ") {
            if out.read_line(&mut tgt.banner).unwrap() == 0 {
                panic!("tgt did not start: {:?}", tgt.stop(Signal::KILL));
            }
        }
        tgt
    }

    /// Its first listener.
    pub(crate) fn url(&self) -> &str {
        self.banner.split_whitespace().find(|word| word.starts_with("tcp://")).unwrap()
    }

    pub(crate) fn open(&self, options: &str) -> Result<AsyncDisk, OpenError> {
        block_on(Storage::start().unwrap().open(format!("{}{options}", self.url())))
    }

    /// Its exit status and its log.
    pub(crate) fn stop(mut self, signal: Signal) -> (Option<i32>, String) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let mut log = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut log).unwrap();
        (self.child.wait().unwrap().code(), log)
    }
}

impl Drop for Tgt {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
