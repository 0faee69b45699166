//! The kinds of disk that a program adds to the table of methods.

use std::fmt;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bdev_core::{Bdev, Disk, DiskOptions};
use futures_lite::future::BoxedLocal;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Kind};

/// A kind of disk of your own, which [`Options::disk_kind`](crate::Options::disk_kind) adds to the
/// table of methods. Its disks are listed, served, limited, saved and restored as all others are.
///
/// # Methods
///
/// [`CREATE`](Self::CREATE) returns the new disk's name. It takes these parameters, and gives all
/// others to [`Params`](Self::Params):
///
/// | Parameter | Meaning |
/// |---|---|
/// | `name` | the new disk's name |
/// | `base_bdevs` | a list of the disks that it is built on, which must be there and unused |
/// | `uuid` | optional. By default it is the [`Bdev::identity`], or else random |
///
/// [`DELETE`](Self::DELETE) takes `name`, waits for the disk's I/O to end, and frees its bases.
///
/// Each method's name must have a dot, after a prefix of yours: `acme.window_create`. No method of
/// Millrace will ever have one, so a later release cannot take your names. They are written to
/// saved state, so keep them for good.
///
/// A disk with no bases and no [`Bdev::identity`] is taken to be in RAM, and to come back empty.
///
/// # When a base goes
///
/// If a base is deleted or lost, the disk is removed, and [`Bdev::close`] may find that base gone.
/// The disk stays in the configuration as missing, and is opened again once the same bases are back.
pub trait DiskKind: Send + Sync + 'static {
    /// The method that makes a disk.
    const CREATE: &'static str;

    /// The method that deletes one.
    const DELETE: &'static str;

    /// How many bases a disk may have.
    const BASES: RangeInclusive<usize> = 1..=1;

    /// The kind's own parameters, as a struct with named fields. Give it
    /// `#[serde(deny_unknown_fields)]`, so that a misspelt one is refused. They are saved as they
    /// were given, and `save_config` shows them, so they should hold no secret.
    type Params: DeserializeOwned;

    /// What [`open`](Self::open) makes.
    type Bdev: Bdev;

    /// Makes the disk. This runs on a reactor, so it may do I/O on the bases, and must not block.
    /// It has 30 seconds.
    ///
    /// It is called with the same `params` at every start and whenever the bases return, so it must
    /// keep what it finds on them. An error fails the call that creates the disk. Later, it leaves
    /// the disk missing, to be tried again every second.
    fn open(
        &self,
        params: Self::Params,
        opening: &Opening,
    ) -> impl Future<Output = io::Result<Self::Bdev>>;
}

/// The disk that [`DiskKind::open`] is to make.
#[derive(Debug)]
pub struct Opening {
    pub(crate) name: String,
    pub(crate) bases: Vec<Disk>,
}

impl Opening {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The disks of `base_bdevs`, in that order. They are [claimed](Disk::claim) for it already, and
    /// stay so until it has closed.
    pub fn bases(&self) -> &[Disk] {
        &self.bases
    }
}

/// A [`DiskKind`] without its types.
#[derive(Clone)]
pub(crate) struct AddedKind {
    pub(crate) create: &'static str,
    pub(crate) delete: &'static str,
    pub(crate) bases: RangeInclusive<usize>,
    pub(crate) read: Arc<Reader>,
}

/// Reads a kind's own parameters.
type Reader = dyn Fn(&Value) -> io::Result<Opener> + Send + Sync;

/// [`DiskKind::open`], with parameters that have been read.
type Opener = Box<dyn FnOnce(Opening, DiskOptions) -> BoxedLocal<io::Result<Disk>>>;

impl AddedKind {
    pub(crate) fn new<K: DiskKind>(kind: K) -> Self {
        let kind = Arc::new(kind);
        let read = move |params: &Value| -> io::Result<Opener> {
            let params = serde_path_to_error::deserialize(params).map_err(io::Error::other)?;
            let kind = kind.clone();
            Ok(Box::new(move |opening, options| {
                Box::pin(async move {
                    let bdev = kind.open(params, &opening).await?;
                    Disk::with_options(opening.name, bdev, &options)
                        .map_err(|cause| io::Error::new(io::ErrorKind::InvalidInput, cause))
                })
            }))
        };
        Self { create: K::CREATE, delete: K::DELETE, bases: K::BASES, read: Arc::new(read) }
    }
}

impl fmt::Debug for AddedKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DiskKind").field(&self.create).finish()
    }
}

/// Whether `method` is one that a program adds, which none of Millrace's may ever look like.
pub(crate) fn is_added(method: &str) -> bool {
    method.contains('.')
}

/// Refuses a method that has, or could come to have, the name of another.
pub(crate) fn check_names(kinds: &[AddedKind]) -> Result<(), Error> {
    let names = Vec::from_iter(kinds.iter().flat_map(|kind| [kind.create, kind.delete]));
    for (index, name) in names.iter().enumerate() {
        let fault = if !is_added(name) {
            "names without a dot are kept for Millrace; give it a prefix such as \"acme.\""
        } else if name.starts_with("rpc.") {
            "JSON-RPC keeps the prefix \"rpc.\" for itself"
        } else if names[..index].contains(name) {
            "it is added twice"
        } else {
            continue;
        };
        return Err(Kind::INVALID.because(format!("method {name:?} cannot be added: {fault}")));
    }
    Ok(())
}
