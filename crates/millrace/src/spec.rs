//! The one grammar for disks, listeners and sizes.

pub(crate) mod edit;
mod endpoint;
mod options;
mod percent;
pub(crate) mod rbd;
mod size;
mod transport_id;

use std::fmt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nvme_spec::{Fabric, Nqn};

pub(crate) use self::endpoint::Endpoint;
pub use self::endpoint::ListenerSpec;
pub(crate) use self::options::Options;
pub use self::percent::{escape, unescape};
pub use self::size::parse_size;
use crate::error::{ParseSpecError, refuse};
use crate::pci;

/// Room for several escaped paths. Checking the options takes time by the square of their number.
const MAX_LEN: usize = 64 << 10;

const SPELLINGS: &str =
    "malloc:SIZE, null:SIZE, file:PATH, pcie://ADDRESS, tcp://HOST:PORT/NQN or rbd://POOL/IMAGE";

/// A disk's spelling, checked. It displays as it was typed.
///
/// | Spelling | Disk |
/// |---|---|
/// | `malloc:1G` | in memory |
/// | `null:10G` | discards writes, and reads as zeroes |
/// | `disk.img`, `/dev/sdb`, `file:disk.img` | a file or a block device |
/// | `pcie://0000:01:00.0`, `trtype:PCIe traddr:0000:01:00.0` | a namespace of an NVMe drive that is bound to `vfio-pci` |
/// | `tcp://HOST:PORT/NQN` | a namespace over NVMe/TCP. The port defaults to 4420, and IPv6 goes in brackets. Without an NQN, discovery must list exactly one subsystem |
/// | `rdma://HOST:PORT/NQN` | the same over RDMA, with the feature `rdma` |
/// | `trtype:TCP adrfam:IPv4 traddr:HOST trsvcid:PORT subnqn:NQN` | the same, as SPDK spells it, or with `trtype:RDMA` |
/// | `rbd://POOL/IMAGE`, `rbd://POOL/NAMESPACE/IMAGE` | a Ceph image, with the feature `rbd`. In its names and options, `%` and two hexadecimal digits stand for any byte |
///
/// Options follow the last `?`, joined by `&`:
///
/// | Option | For | Meaning |
/// |---|---|---|
/// | `block_size=SIZE` | memory, files and images | a power of two from 512 to 64K. By default 4096 in memory, 512 for a file or an image, and a block device's own |
/// | `size=SIZE` | files | creates a missing file or grows a shorter one, and never shrinks one |
/// | `shared` | files | lets others who also say so open it at the same time |
/// | `engine=uring\|aio` | files | the kernel interface |
/// | `digests=header\|data\|both` | TCP | CRC32C on the wire |
/// | `adq`, `priority=N` | TCP | Application Device Queues, and the sockets' priority |
/// | `hostnqn=NQN` | remote disks | the name to connect under |
/// | `key_file=PATH`, `ctrlr_key_file=PATH` | remote disks | the keys for DH-HMAC-CHAP: this host's, and one with which the target must prove itself |
/// | `conf=PATH`, `user=NAME`, `keyring=PATH` | images | Ceph's configuration file, user and keyring |
/// | `ceph.NAME=VALUE` | images | any of Ceph's own options but a secret |
/// | `cores=MASK` | images | where Ceph's threads run |
/// | `nsid=N` | all | on a drive or a remote disk, which namespace, by default the first; on any other, the number under which `tgt` serves it |
/// | `uuid=UUID`, `nguid=HEX` | all | the identity that hosts see |
/// | `read_only` | all | refuses changes |
///
/// Sizes are powers of 1,024: `4096`, `4k`, `4KiB`, `1.5G`. A path that contains a `?` needs
/// another at its end.
///
/// Text such as `maloc:1G` is a path only if that file exists, which is the one case in which
/// parsing looks at the file system. `file:` always means a path.
///
/// ```
/// use millrace::DiskSpec;
///
/// let spec: DiskSpec = "file:disk.img?size=1.5G&block_size=4k".parse()?;
/// let error = "malloc:1G?engine=aio".parse::<DiskSpec>().unwrap_err();
/// assert!(error.to_string().contains("does not apply to a RAM disk"));
/// # Ok::<(), millrace::ParseSpecError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskSpec {
    text: String,
    pub(crate) source: Source,
    pub(crate) options: Options,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Malloc(u64),
    Null(u64),
    File(PathBuf),
    Pcie(pci::Address),
    Remote {
        fabric: Fabric,
        endpoint: Endpoint,
        nqn: Option<String>,
    },
    /// Its cluster is among the options.
    Rbd(Box<bdev_rbd::Address>),
}

impl Source {
    fn parse(text: &str) -> Result<Self, ParseSpecError> {
        let Some((scheme, rest)) = text.split_once(':').filter(|(head, _)| !head.contains('/'))
        else {
            return Self::file(text);
        };
        if let Some(fabric) = endpoint::fabric(scheme)? {
            let Some(rest) = rest.strip_prefix("//") else {
                refuse!("the // is missing; write {fabric}://HOST:PORT/NQN");
            };
            let (address, nqn) = rest.split_once('/').unwrap_or((rest, ""));
            return Self::remote(fabric, Endpoint::parse(address)?, nqn);
        }
        match scheme.to_ascii_lowercase().as_str() {
            "malloc" | "null" if rest.is_empty() => {
                refuse!("the size is missing; write one such as {scheme}:1G")
            }
            "malloc" => parse_size(rest).map(Self::Malloc),
            "null" => parse_size(rest).map(Self::Null),
            "file" => match rest.strip_prefix("//") {
                Some(path) if path.starts_with('/') => Self::file(path),
                Some(path) => {
                    refuse!("file:// is ambiguous here; write file:{path} or file:/{path}")
                }
                None => Self::file(rest),
            },
            "pcie" => match rest.strip_prefix("//") {
                Some(address) => {
                    pci::parse(address.strip_suffix('/').unwrap_or(address)).map(Self::Pcie)
                }
                None => refuse!("the // is missing; write pcie://{rest}"),
            },
            "rbd" => rbd::parse(rest).map(|address| Self::Rbd(address.into())),
            _ if Path::new(text).symlink_metadata().is_ok() => Self::file(text),
            _ if pci::parse(text).is_ok() => refuse!("that is a PCI address; write pcie://{text}"),
            _ => refuse!(
                "{scheme:?} is not a kind of disk, and there is no file {text:?}; write {SPELLINGS}"
            ),
        }
    }

    fn file(path: &str) -> Result<Self, ParseSpecError> {
        if path.is_empty() {
            refuse!("no disk is named; write {SPELLINGS}");
        }
        Ok(Self::File(path.into()))
    }

    fn remote(fabric: Fabric, endpoint: Endpoint, nqn: &str) -> Result<Self, ParseSpecError> {
        if endpoint.port == 0 {
            refuse!("nothing listens on port 0; give the port that the target printed");
        }
        // Targets in the field do not all keep to the specified forms, so any name may be asked for.
        let nqn = match Nqn::lenient(nqn) {
            _ if nqn.is_empty() => None,
            Ok(name) if name.is_discovery() => None,
            Ok(_) => Some(nqn.into()),
            Err(cause) => refuse!("{nqn:?} is not an NQN: {cause}"),
        };
        Ok(Self::Remote { fabric, endpoint, nqn })
    }
}

impl DiskSpec {
    /// The same disk under another name, and with `uuid` unless it has one.
    pub(crate) fn renamed(&self, name: &str, uuid: Option<uuid::Uuid>) -> Self {
        let options = Options { uuid: self.options.uuid.or(uuid), ..self.options.clone() };
        Self { text: name.into(), source: self.source.clone(), options }
    }

    /// The block size that was asked for, or else this kind's. A block device may have a larger one.
    pub(crate) fn block_size(&self) -> u32 {
        let default =
            if matches!(self.source, Source::File(_) | Source::Rbd(_)) { 512 } else { 4096 };
        self.options.block_size.unwrap_or(default)
    }

    fn check_size(&self) -> Result<(), ParseSpecError> {
        let size = match self.source {
            Source::Malloc(size) | Source::Null(size) => Some(size),
            _ => self.options.size,
        };
        let block = u64::from(self.block_size());
        match size {
            Some(0) => {
                refuse!("the size is zero; a disk needs at least one block of {block} bytes")
            }
            Some(size) if !size.is_multiple_of(block) => refuse!(
                "{size} bytes is not a whole number of {block}-byte blocks; \
                 write {}, or set another block_size",
                size.next_multiple_of(block)
            ),
            _ => Ok(()),
        }
    }
}

fn check_for_secret(text: &str) -> Result<(), ParseSpecError> {
    if nvme_spec::auth::holds_secret(text) {
        refuse!("a secret is given in place of a path; put it in a file that only you can read");
    }
    if rbd::holds_secret(text) {
        refuse!(
            "a Ceph secret is given as an option; put the key in a keyring file, and name that \
             with keyring=PATH"
        );
    }
    Ok(())
}

/// Refuses a command line that has a secret on it, before a parser's error can quote that.
pub fn check_arguments() -> Result<(), ParseSpecError> {
    std::env::args_os().try_for_each(|argument| check_for_secret(&argument.to_string_lossy()))
}

impl FromStr for DiskSpec {
    type Err = ParseSpecError;

    fn from_str(text: &str) -> Result<Self, ParseSpecError> {
        if text.len() > MAX_LEN {
            refuse!("it has {} bytes, over the limit of 64 KiB for a disk's spelling", text.len());
        }
        check_for_secret(text)?;
        let (disk, query) = options::split(text);
        // Otherwise `disk.img?read_only?size=1G` would create a writable file with an odd name.
        if disk.split('?').skip(1).flat_map(options::pairs).any(|(name, _)| options::exists(name)) {
            refuse!("there is more than one ?; join options with &");
        }
        let creates = options::pairs(query).any(|(name, _)| name == "size");
        if creates && options::pairs(disk).skip(1).any(|(name, _)| options::exists(name)) {
            refuse!("an option comes before the ?; put all of them after it");
        }
        let mut pairs = options::pairs(query).collect();
        let source = match transport_id::is_one(disk) {
            true => transport_id::parse(disk, &mut pairs)?,
            false => Source::parse(disk)?,
        };
        let spec = Self { text: text.into(), options: Options::parse(&pairs, &source)?, source };
        spec.check_size()?;
        Ok(spec)
    }
}

impl fmt::Display for DiskSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// What a spelling names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `malloc:`.
    Ram,
    /// `null:`.
    Null,
    /// A path that is not a block device, or does not exist yet.
    File,
    /// A path that leads to a block device.
    BlockDevice,
    /// A namespace of a PCIe drive.
    Drive,
    /// A namespace of a target.
    Remote,
    /// `rbd://`.
    Image,
}

/// What `spec` names now. For a path, this looks at the file system.
pub fn kind(spec: &DiskSpec) -> Kind {
    match &spec.source {
        Source::Malloc(_) => Kind::Ram,
        Source::Null(_) => Kind::Null,
        Source::File(path) => match path.metadata() {
            Ok(metadata) if metadata.file_type().is_block_device() => Kind::BlockDevice,
            _ => Kind::File,
        },
        Source::Pcie(_) => Kind::Drive,
        Source::Remote { .. } => Kind::Remote,
        Source::Rbd(_) => Kind::Image,
    }
}

/// The way to the remote disk that `spec` names, if it does.
pub fn fabric(spec: &DiskSpec) -> Option<Fabric> {
    match spec.source {
        Source::Remote { fabric, .. } => Some(fabric),
        _ => None,
    }
}

/// The NUMA node of the drive that `spec` names, without opening it.
pub fn numa_node(spec: &DiskSpec) -> Option<u32> {
    match spec.source {
        Source::Pcie(address) => pci::numa_node(address),
        _ => None,
    }
}

/// The `nsid` option, as typed.
pub fn nsid(spec: &DiskSpec) -> Option<u32> {
    spec.options.nsid
}
