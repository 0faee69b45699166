//! The layouts that `docs/volume-format.md` describes.

use uuid::Uuid;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::error::Error;

pub(crate) const PAGE: usize = 4096;
/// A page and its second copy.
pub(crate) const SLOT: u64 = 2 * PAGE as u64;
pub(crate) const SUPERBLOCKS: [u64; 2] = [0, 32 << 10];
pub(crate) const FIRST_SLOT: u64 = 64 << 10;
pub(crate) const MIN_HEAD: u64 = 512 << 10;
/// A page holds two to this power of pointers.
pub(crate) const FAN_BITS: u32 = 8;
pub(crate) const FAN: usize = 1 << FAN_BITS;
pub(crate) const MAX_HEIGHT: u32 = 4;
pub(crate) const MAX_VOLUME_CLUSTERS: u64 = 1 << (FAN_BITS * MAX_HEIGHT);
pub(crate) const DIRECTORY_PAGES: usize = 128;
pub(crate) const STORE_MAGIC: [u8; 16] = *b"MILLRACELVOLSTOR";
pub(crate) const VOLUME_MAGIC: [u8; 16] = *b"MILLRACELVOLUME\0";
const VERSION: u32 = 1;

pub(crate) type Page = [u8; PAGE];

pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    crc32c::crc32c(bytes)
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Pointer {
    pub(crate) address: U64,
    pub(crate) checksum: U32,
    flags: U32,
}

impl Pointer {
    const SHARED: u32 = 1;

    pub(crate) fn new(address: u64, checksum: u32) -> Self {
        Self { address: address.into(), checksum: checksum.into(), flags: 0.into() }
    }

    pub(crate) fn is_null(self) -> bool {
        self.address == 0
    }

    pub(crate) fn is_shared(self) -> bool {
        self.flags.get() & Self::SHARED != 0
    }

    pub(crate) fn shared(self, shared: bool) -> Self {
        Self { flags: if shared { Self::SHARED } else { 0 }.into(), ..self }
    }
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Preamble {
    pub(crate) magic: [u8; 16],
    version: U32,
    checksum: U32,
    compatible: U64,
    read_only: U64,
    incompatible: U64,
    pub(crate) uuid: [u8; 16],
    name: [u8; 64],
}

impl Preamble {
    fn new(magic: [u8; 16], name: &str) -> Result<Self, Error> {
        let uuid = Uuid::new_v4().into_bytes();
        let mut preamble = Self { magic, version: VERSION.into(), uuid, ..Self::new_zeroed() };
        preamble.set_name(name)?;
        Ok(preamble)
    }

    pub(crate) fn uuid(&self) -> Uuid {
        Uuid::from_bytes(self.uuid)
    }

    /// Its name, which is empty if the bytes are not a valid one.
    pub(crate) fn name(&self) -> &str {
        let bytes = self.name.split(|&byte| byte == 0).next().unwrap_or_default();
        str::from_utf8(bytes).ok().filter(|name| is_name(name)).unwrap_or_default()
    }

    pub(crate) fn set_name(&mut self, name: &str) -> Result<(), Error> {
        if !is_name(name) {
            return Err(Error::Invalid(format!(
                "{name:?} is not a name of 1 to 63 bytes without slashes or control characters"
            )));
        }
        self.name.fill(0);
        self.name[..name.len()].copy_from_slice(name.as_bytes());
        Ok(())
    }

    /// Why this release must not read what follows.
    pub(crate) fn unreadable(&self) -> Option<String> {
        match (self.version.get(), self.incompatible.get()) {
            (VERSION, 0) => None,
            (VERSION, bits) => Some(format!("its features {bits:#x} need a newer Millrace")),
            (version, _) => Some(format!("its format, version {version}, needs a newer Millrace")),
        }
    }

    /// Why this release must not change what follows.
    pub(crate) fn unwritable(&self) -> Option<String> {
        let bits = self.read_only.get();
        (bits != 0).then(|| format!("only a newer Millrace can change its features {bits:#x}"))
    }
}

fn is_name(name: &str) -> bool {
    (1..64).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_control())
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Superblock {
    pub(crate) preamble: Preamble,
    pub(crate) generation: U64,
    pub(crate) block_size: U32,
    pub(crate) cluster_size: U32,
    pub(crate) clusters: U64,
    pub(crate) head: U64,
    pub(crate) frontier: U64,
    reserved: [u8; 1880],
    pub(crate) directory: [Pointer; DIRECTORY_PAGES],
}

impl Superblock {
    /// An empty store on `size` bytes.
    pub(crate) fn new(
        name: &str,
        block_size: u32,
        cluster_size: u32,
        size: u64,
    ) -> Result<Self, Error> {
        let cluster = u64::from(cluster_size).max(1);
        let head = MIN_HEAD.div_ceil(cluster).into();
        let superblock = Self {
            preamble: Preamble::new(STORE_MAGIC, name)?,
            block_size: block_size.into(),
            cluster_size: cluster_size.into(),
            clusters: (size / cluster).into(),
            head,
            frontier: head,
            ..Self::new_zeroed()
        };
        superblock.check(block_size, size).map_err(Error::Invalid)?;
        Ok(superblock)
    }

    /// The superblock in `page`, if it is one and is whole.
    pub(crate) fn decode(page: &Page) -> Option<Self> {
        let superblock: Self = zerocopy::transmute!(*page);
        (superblock.preamble.magic == STORE_MAGIC && superblock.encode() == *page)
            .then_some(superblock)
    }

    pub(crate) fn encode(&self) -> Page {
        let mut sealed = self.clone();
        sealed.preamble.checksum = 0.into();
        sealed.preamble.checksum = checksum(sealed.as_bytes()).into();
        zerocopy::transmute!(sealed)
    }

    /// Whether its geometry is possible, on a disk of `size` bytes in blocks of `block_size`.
    pub(crate) fn check(&self, block_size: u32, size: u64) -> Result<(), String> {
        let (cluster, clusters) = (u64::from(self.cluster_size.get()), self.clusters.get());
        let (head, frontier) = (self.head.get(), self.frontier.get());
        Err(if block_size as usize > PAGE {
            format!("a store needs blocks of at most {PAGE} bytes, not {block_size}")
        } else if self.block_size != block_size {
            format!("it was made on blocks of {} bytes, not {block_size}", self.block_size)
        } else if !cluster.is_power_of_two() || !(16 << 10..=1 << 30).contains(&cluster) {
            format!("the cluster size, {cluster}, is not a power of two from 16 KiB to 1 GiB")
        } else if clusters > size / cluster {
            format!("it has {clusters} clusters, but the disk holds only {}", size / cluster)
        } else if head >= clusters {
            let least = head.saturating_add(1).saturating_mul(cluster);
            format!("a store with clusters of {cluster} bytes needs at least {least} bytes")
        } else if !(MIN_HEAD..=1 << 30).contains(&(head * cluster))
            || !(head..=clusters).contains(&frontier)
        {
            format!("its head, {head}, or its frontier, {frontier}, is out of range")
        } else {
            return Ok(());
        })
    }

    pub(crate) fn cluster_shift(&self) -> u32 {
        self.cluster_size.get().ilog2()
    }
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Record {
    pub(crate) preamble: Preamble,
    pub(crate) clusters: U64,
    flags: U32,
    pub(crate) height: U32,
    pub(crate) root: Pointer,
    pub(crate) parent: [u8; 16],
    reserved: [u8; 3920],
}

impl Record {
    pub(crate) const THICK: u32 = 1;
    pub(crate) const READ_ONLY: u32 = 1 << 1;
    pub(crate) const SNAPSHOT: u32 = 1 << 2;

    /// An empty thin volume with a new UUID.
    pub(crate) fn new(name: &str, clusters: u64) -> Result<Self, Error> {
        let preamble = Preamble::new(VOLUME_MAGIC, name)?;
        Ok(Self { preamble, clusters: clusters.into(), ..Self::new_zeroed() })
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }

    pub(crate) fn set(&mut self, flag: u32, on: bool) {
        self.flags = (self.flags.get() & !flag | if on { flag } else { 0 }).into();
    }

    pub(crate) fn name(&self) -> &str {
        self.preamble.name()
    }
}

/// The most clusters of `1 << shift` bytes that a volume can have.
pub(crate) fn max_clusters(shift: u32) -> u64 {
    MAX_VOLUME_CLUSTERS.min(i64::MAX as u64 >> shift)
}
