//! How a program ends.

use std::io::{self, Write};
use std::process::{self, ExitCode};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How long devices get after a signal. It leaves the process half a second of its five to end in.
pub const GRACE: Duration = Duration::from_millis(4500);

/// Prints `outcome`'s error, if it has one, and gives the exit status.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

/// Calls `stop` at SIGINT or SIGTERM. If the process outlasts [`GRACE`], it is ended, and
/// `holdup` is logged as the reason.
pub fn on_signal(stop: impl FnOnce() + Send + 'static, holdup: &'static str) -> Result<()> {
    let start = |mut signals: Signals| {
        thread::Builder::new().name("signals".into()).spawn(move || {
            signals.forever().next();
            stop();
            thread::sleep(GRACE);
            tracing::error!("{GRACE:?} after the signal, {holdup}");
            process::exit(1);
        })
    };
    Signals::new([SIGINT, SIGTERM]).and_then(start).map(drop).context("cannot handle signals")
}
