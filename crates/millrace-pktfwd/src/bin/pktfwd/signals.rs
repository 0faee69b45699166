//! SIGINT and SIGTERM.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use millrace_cli::internal::on_signal;

/// Whether a signal has come. The default is one that never does.
#[derive(Clone, Default)]
pub(crate) struct Stop(Arc<AtomicBool>);

impl Stop {
    /// If a port holds the process up after the signal, it is ended, and the kernel stops the port.
    pub(crate) fn on_signal() -> anyhow::Result<Self> {
        let stop = Self::default();
        let requested = stop.0.clone();
        on_signal(move || requested.store(true, Relaxed), "a port has not closed")?;
        Ok(stop)
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.0.load(Relaxed)
    }
}
