//! From a spelling to a disk.

#[cfg(any(feature = "rdma", feature = "tcp"))]
mod fabrics;
#[cfg(any(feature = "pcie", feature = "rdma", feature = "tcp"))]
mod nvme;
#[cfg(feature = "pcie")]
pub(crate) mod pcie;

use std::io;
use std::path::Path;

use bdev_core::{Bdev, Disk, DiskError, DiskOptions, FileDisk, FileOptions, MallocDisk, NullDisk};
use bdev_rbd::RbdDisk;

#[cfg(any(feature = "pcie", feature = "rdma", feature = "tcp"))]
pub use self::nvme::{Several, connect};
use crate::error::OpenError;
use crate::spec::{DiskSpec, Options, Source, rbd};

/// How a drive or a remote disk is connected. Other disks ignore it, and `None` is the driver's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostTuning {
    /// The I/O queues that each reactor opens.
    pub connections: Option<u16>,
    /// The commands that each of them may have outstanding.
    pub queue_depth: Option<u16>,
}

/// Opens the disk that `spec` names, under that name.
///
/// Await it on a reactor. Whatever can block, such as opening a file or resolving a host name, runs
/// on a helper thread. A remote disk keeps its admin queue on that reactor, which must outlive it.
/// So does the first disk of a PCIe drive, for all the disks of that drive.
pub async fn open(spec: &DiskSpec) -> Result<Disk, OpenError> {
    open_tuned(spec, HostTuning::default()).await
}

/// As [`open`], with `tuning` applied.
pub async fn open_tuned(spec: &DiskSpec, tuning: HostTuning) -> Result<Disk, OpenError> {
    open_source(spec, tuning).await.map_err(|cause| OpenError::new(spec, cause))
}

/// As [`open`], under `name`, and with `uuid` unless `spec` gives one.
pub async fn open_as(
    spec: &DiskSpec,
    name: &str,
    uuid: Option<uuid::Uuid>,
) -> Result<Disk, OpenError> {
    let opened = open_source(&spec.renamed(name, uuid), HostTuning::default()).await;
    opened.map_err(|cause| OpenError::new(spec, cause))
}

#[cfg_attr(not(any(feature = "pcie", feature = "rdma", feature = "tcp")), expect(unused_variables))]
async fn open_source(spec: &DiskSpec, tuning: HostTuning) -> io::Result<Disk> {
    let block_size = spec.block_size();
    let blocks = |size: u64| size / u64::from(block_size);
    if let Some(address) = rbd::image(spec) {
        return name(spec, RbdDisk::open(&address, block_size, spec.options.read_only).await?);
    }
    match &spec.source {
        Source::Malloc(size) => name(spec, MallocDisk::new(block_size, blocks(*size))?),
        Source::Null(size) => name(spec, NullDisk::new(block_size, blocks(*size))),
        Source::File(path) => name(spec, open_file(path, &spec.options).await?),
        #[cfg(feature = "pcie")]
        Source::Pcie(address) => pcie::open(spec, *address, tuning).await,
        #[cfg(any(feature = "pcie", feature = "rdma", feature = "tcp"))]
        _ => nvme::open_remote(spec, tuning).await,
        #[cfg(not(any(feature = "pcie", feature = "rdma", feature = "tcp")))]
        _ => Err(no_tcp()),
    }
}

#[cfg(not(feature = "tcp"))]
fn no_tcp() -> io::Error {
    let reason = "the TCP driver is not in this build; enable the feature \"tcp\" of millrace";
    io::Error::new(io::ErrorKind::Unsupported, reason)
}

async fn open_file(path: &Path, options: &Options) -> io::Result<FileDisk> {
    let mut file = FileOptions::new().read_only(options.read_only).shared(options.shared);
    if let Some(block_size) = options.block_size {
        file = file.block_size(block_size);
    }
    if let Some(size) = options.size {
        file = file.size(size);
    }
    if let Some(engine) = options.engine {
        file = file.engine(engine);
    }
    let path = path.to_owned();
    reactor_runtime::spawn_blocking(move || FileDisk::open(path, &file)).await?
}

/// Applies the options that every kind of disk has.
fn name(spec: &DiskSpec, bdev: impl Bdev) -> io::Result<Disk> {
    let mut options = DiskOptions::new().read_only(spec.options.read_only);
    if let Some(uuid) = spec.options.uuid {
        options = options.uuid(uuid);
    }
    if let Some(nguid) = spec.options.nguid {
        options = options.nguid(nguid);
    }
    Disk::with_options(spec.to_string(), bdev, &options).map_err(|error| match error {
        // The caller names the disk.
        DiskError::Invalid { reason, .. } => io::Error::new(io::ErrorKind::InvalidInput, reason),
        other => io::Error::other(other),
    })
}
