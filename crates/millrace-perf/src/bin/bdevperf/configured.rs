//! The disks of a configuration file.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_lite::future::or;
use millrace::reactor::Runtime;
use millrace_control::internal::disks_only;
use millrace_control::{Config, Control, Options};
use millrace_perf::internal::Stop;
use serde_json::json;

use crate::Opened;

/// A control plane that runs only to open and close disks, and is idle in between.
pub(crate) struct Configured {
    control: Control,
    executor: tokio::runtime::Runtime,
}

impl Configured {
    pub(crate) fn new(runtime: Arc<Runtime>) -> Result<Self> {
        let executor = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let control = executor.block_on(async { Control::new(runtime, &Options::new()) });
        Ok(Self { control, executor })
    }

    /// `None` if `stop` came first.
    pub(crate) fn open(&self, file: &Path, stop: &Stop) -> Result<Option<Vec<Opened>>> {
        let stopped = async {
            stop.requested().await;
            Ok(None)
        };
        self.executor.block_on(or(async { self.apply(file).await.map(Some) }, stopped))
    }

    async fn apply(&self, file: &Path) -> Result<Vec<Opened>> {
        self.control.start(&disks_only(Config::read(file)?)).await?;
        let mut opened = Vec::new();
        for disk in self.control.disks() {
            // The run does its own timing, if it is asked to.
            disk.measure_latency(false);
            let found = self.control.call("bdev_get_bdevs", json!({"name": disk.name()})).await?;
            opened.push(Opened { disk, in_ram: found[0]["product_name"] == "Malloc disk" });
        }
        ensure!(
            !opened.is_empty(),
            "{file:?} makes no disk; add a call such as bdev_malloc_create to its bdev subsystem"
        );
        Ok(opened)
    }

    pub(crate) fn close(self) -> Result<()> {
        Ok(self.executor.block_on(self.control.shutdown())?)
    }
}
