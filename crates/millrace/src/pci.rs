//! NVMe drives on the PCI bus: where they come from, and what it takes to attach one.

mod bus;
mod locked;

use std::io;
use std::sync::{Mutex, PoisonError};

use dma_buffer::internal::reactor_count;
use nvme_host::{Controller, Options};
use nvme_pcie::internal::{attach_function, queue_memory};
pub use vfio_pci::Address;

use self::bus::bus;
pub use self::bus::{forbid, set_bus};
use self::locked::Ledger;
pub use self::locked::QUEUE_MEMORY;
use crate::error::ParseSpecError;
use crate::open::HostTuning;

const NVME_CLASS: u32 = 0x01_08_02;

pub(crate) fn parse(text: &str) -> Result<Address, ParseSpecError> {
    text.parse().map_err(|cause| ParseSpecError(format!("{cause}, as `tgt pci list` does")))
}

/// The node that a drive is attached to, if that is known.
pub fn numa_node(address: Address) -> Option<u32> {
    bus().numa_node(address)
}

/// The drives that are bound to `vfio-pci`, whether open or not. It blocks.
pub fn scan() -> Vec<Address> {
    bus().scan(NVME_CLASS)
}

/// Takes a drive for the caller alone. The current reactor runs its admin queue.
pub async fn attach(address: Address, options: &Options) -> io::Result<Controller> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::new());
    let pool = reactor_runtime::pool();
    let (budget, queues) =
        (pool.usage().budget as u64, queue_memory(options, reactor_count(&pool)));
    let open = move || {
        let bus = bus();
        let function = bus.open(address)?;
        let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
        ledger.admit(&function, queues, budget, bus.lock_limit())?;
        io::Result::Ok(function)
    };
    let function = reactor_runtime::spawn_blocking(open).await??;
    Ok(attach_function(function, options).await?)
}

/// How much memory may be pinned for drives in all, if that is limited.
pub fn lock_limit() -> Option<u64> {
    bus().lock_limit()
}

/// What [`attach`] sets aside for queues if every bound drive is opened with `tuning`. It blocks.
pub fn most_queue_memory(reactors: usize, tuning: HostTuning) -> u64 {
    let each = queue_memory(&crate::open::pcie::options(tuning), reactors);
    each.saturating_mul(scan().len() as u64).max(QUEUE_MEMORY)
}
