//! A drive's controller, which all of its disks share.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use bdev_core::Disk;
use nvme_host::internal::{WeakController, is_open, release};
use nvme_host::{Controller, Options};

use super::{HostTuning, nvme};
use crate::pci::{self, Address};
use crate::spec::DiskSpec;

/// Requests are split at the drive's transfer limit, and its disks share its queues, so a caller's
/// depth only ever raises this one.
const LEAST_DEPTH: u16 = 255;

/// A drive's latest controller. It is locked while a disk of that drive is being opened.
type Slot = Arc<async_lock::Mutex<Option<WeakController>>>;

static DRIVES: Mutex<BTreeMap<Address, Slot>> = Mutex::new(BTreeMap::new());

pub(super) async fn open(
    spec: &DiskSpec,
    address: Address,
    tuning: HostTuning,
) -> io::Result<Disk> {
    let slot = slot(address);
    let mut latest = slot.lock().await;
    let controller = share(&mut latest, address, tuning).await?;
    let disk = nvme::chosen_namespace(spec, &controller).and_then(|nsid| {
        if is_open(&controller, nsid) {
            let reason = format!("namespace {nsid} is already open in this process");
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, reason));
        }
        super::name(spec, controller.namespace(nsid)?)
    });
    release(controller).await;
    disk
}

pub(super) async fn connect(address: Address, tuning: HostTuning) -> io::Result<Controller> {
    share(&mut *slot(address).lock().await, address, tuning).await
}

fn slot(address: Address) -> Slot {
    DRIVES.lock().unwrap_or_else(PoisonError::into_inner).entry(address).or_default().clone()
}

/// The first user's tuning holds for all.
async fn share(
    latest: &mut Option<WeakController>,
    address: Address,
    tuning: HostTuning,
) -> io::Result<Controller> {
    if let Some(latest) = latest
        && let Some(controller) = latest.upgrade().await
    {
        return Ok(controller);
    }
    let controller = pci::attach(address, &options(tuning)).await?;
    *latest = Some(WeakController::new(&controller));
    Ok(controller)
}

pub(crate) fn options(tuning: HostTuning) -> Options {
    let queue_depth = tuning.queue_depth.map(|depth| depth.max(LEAST_DEPTH));
    nvme::tuned(Options::new(), HostTuning { queue_depth, ..tuning })
}
