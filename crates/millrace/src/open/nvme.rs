//! What opening a namespace takes on every transport.

use std::io;

use bdev_core::Disk;
use nvme_host::{Controller, Options};

use super::HostTuning;
use crate::error::OpenError;
use crate::spec::{DiskSpec, Source};

/// What to do when a spelling has no NQN, and discovery lists several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Several {
    /// Connect to none, and name them in the error.
    Refuse,
    /// Connect to each.
    Connect,
}

/// The controllers of an NVMe disk, of which there is at least one. A drive's is shared with its
/// open disks.
pub async fn connect(
    spec: &DiskSpec,
    tuning: HostTuning,
    several: Several,
) -> Result<Vec<Controller>, OpenError> {
    connect_source(spec, tuning, several).await.map_err(|cause| OpenError::new(spec, cause))
}

#[cfg_attr(not(any(feature = "rdma", feature = "tcp")), expect(unused_variables))]
async fn connect_source(
    spec: &DiskSpec,
    tuning: HostTuning,
    several: Several,
) -> io::Result<Vec<Controller>> {
    match &spec.source {
        #[cfg(feature = "pcie")]
        Source::Pcie(address) => Ok(vec![super::pcie::connect(*address, tuning).await?]),
        #[cfg(any(feature = "rdma", feature = "tcp"))]
        Source::Remote { fabric, endpoint, nqn } => {
            super::fabrics::connect(spec, *fabric, endpoint, nqn.as_deref(), tuning, several).await
        }
        #[cfg(not(any(feature = "rdma", feature = "tcp")))]
        Source::Remote { .. } => Err(super::no_tcp()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not an NVMe disk")),
    }
}

pub(super) async fn open_remote(spec: &DiskSpec, tuning: HostTuning) -> io::Result<Disk> {
    let controller = connect_source(spec, tuning, Several::Refuse).await?.remove(0);
    let disk = chosen_namespace(spec, &controller)
        .and_then(|nsid| super::name(spec, controller.namespace(nsid)?));
    nvme_host::internal::release(controller).await;
    disk
}

pub(super) fn tuned(mut options: Options, tuning: HostTuning) -> Options {
    if let Some(depth) = tuning.queue_depth {
        options = options.queue_depth(depth);
    }
    if let Some(count) = tuning.connections {
        options = options.connections(count.into());
    }
    options
}

/// The one that `spec` asks for, or else the first.
pub(super) fn chosen_namespace(spec: &DiskSpec, controller: &Controller) -> io::Result<u32> {
    spec.options.nsid.or(controller.namespaces().first().copied()).ok_or_else(|| {
        io::Error::new(io::ErrorKind::NotFound, "the subsystem has no namespace; add one to it")
    })
}
