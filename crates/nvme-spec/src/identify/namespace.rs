//! What Identify says of namespaces.

use zerocopy::FromBytes;

use crate::{Nsid, U16, U32, U64, U128};

layout! {
    /// Identify Namespace for the NVM command set (CNS 00h). Sizes are in blocks.
    pub struct IdentifyNamespace [4096] {
        /// Size.
        0 => pub nsze: U64,
        /// Capacity: how much may be allocated. Zero for an inactive namespace.
        8 => pub ncap: U64,
        /// Utilization: how much is allocated.
        16 => pub nuse: U64,
        /// See [`nsfeat`].
        24 => pub nsfeat: u8,
        /// Entries in `lbaf`.
        25 => pub nlbaf_z: u8,
        /// Selects the format in use; see [`IdentifyNamespace::lba_format`].
        26 => pub flbas: u8,
        /// Metadata capabilities.
        27 => pub mc: u8,
        /// End-to-end protection capabilities.
        28 => pub dpc: u8,
        /// End-to-end protection settings.
        29 => pub dps: u8,
        /// See [`nmic`].
        30 => pub nmic: u8,
        31 => pub rescap: u8,
        32 => pub fpi: u8,
        /// See [`dlfeat`].
        33 => pub dlfeat: u8,
        /// Atomic write unit. For this and the next two, zero defers to the controller's value.
        34 => pub nawun_z: U16,
        /// Atomic write unit through a power failure.
        36 => pub nawupf_z: U16,
        /// Atomic Compare and Write unit.
        38 => pub nacwu_z: U16,
        /// The distance between atomic boundaries. Zero is none.
        40 => pub nabsn_z: U16,
        /// The first atomic boundary.
        42 => pub nabo: U16,
        /// The distance between atomic boundaries through a power failure. Zero is none.
        44 => pub nabspf_z: U16,
        /// The distance between boundaries that I/O had best not cross. Zero is none.
        46 => pub noiob: U16,
        /// Capacity, in bytes.
        48 => pub nvmcap: U128,
        /// Preferred write granularity.
        64 => pub npwg_z: U16,
        /// Preferred write alignment.
        66 => pub npwa_z: U16,
        /// Preferred deallocate granularity.
        68 => pub npdg_z: U16,
        /// Preferred deallocate alignment.
        70 => pub npda_z: U16,
        /// Optimal write size.
        72 => pub nows_z: U16,
        74 => pub mssrl: U16,
        76 => pub mcl: U32,
        80 => pub msrc_z: u8,
        81 => pub rsvd81: [u8; 11],
        92 => pub anagrpid: U32,
        96 => pub rsvd96: [u8; 3],
        /// See [`nsattr`].
        99 => pub nsattr: u8,
        100 => pub nvmsetid: U16,
        102 => pub endgid: U16,
        /// A globally unique identifier, or zeros.
        104 => pub nguid: [u8; 16],
        /// An IEEE extended unique identifier, or zeros.
        120 => pub eui64: [u8; 8],
        128 => pub lbaf: [LbaFormat; 64],
        /// Vendor specific.
        384 => pub vs: [u8; 3712],
    }
}

impl IdentifyNamespace {
    /// The format in use, or `None` if FLBAS selects one that is not listed.
    pub fn lba_format(&self) -> Option<LbaFormat> {
        // Bits 6:5 extend the index only when there are more than 16 formats.
        let high = if self.nlbaf_z >= 16 { (self.flbas >> 1) & 0x30 } else { 0 };
        let index = high | (self.flbas & 0x0f);
        (index <= self.nlbaf_z).then(|| self.lbaf[usize::from(index)])
    }
}

layout! {
    /// A block format.
    pub struct LbaFormat [4] {
        /// Bytes of metadata with each block.
        0 => pub ms: U16,
        /// The base-2 logarithm of the block size.
        2 => pub lbads: u8,
        /// Relative performance. Zero is best.
        3 => pub rp: u8,
    }
}

impl LbaFormat {
    /// A format of `1 << lbads` bytes without metadata.
    pub fn new(lbads: u8) -> Self {
        Self { lbads, ..Self::default() }
    }

    /// The block size in bytes, or `None` if it is under 512 or does not fit.
    pub fn block_size(&self) -> Option<u32> {
        1u32.checked_shl(self.lbads.into()).filter(|&size| size >= 512)
    }
}

masks! {
    /// Namespace features.
    pub mod nsfeat: u8 {
        THIN = 1 << 0,
        /// NAWUN, NAWUPF and NACWU are valid.
        ATOMICS = 1 << 1,
        /// Reading a deallocated block can be made an error.
        DEALLOCATED_ERROR = 1 << 2,
        /// The NGUID and EUI-64 are never given to another namespace.
        IDS_NEVER_REUSED = 1 << 3,
        /// NPWG, NPWA, NPDG, NPDA and NOWS are valid.
        OPTIMAL_IO = 1 << 4,
    }
}

masks! {
    /// What deallocation does.
    pub mod dlfeat: u8 {
        /// The field that holds zero or one of the next two values.
        READ_MASK = 0b111,
        READS_ZEROES = 0b001,
        READS_ONES = 0b010,
        /// Write Zeroes takes DEAC.
        WRITE_ZEROES_DEALLOCATES = 1 << 3,
    }
}

masks! {
    /// Multipath and sharing capabilities of a namespace.
    pub mod nmic: u8 {
        SHARED = 1 << 0,
    }
}

masks! {
    /// Namespace attributes.
    pub mod nsattr: u8 {
        WRITE_PROTECTED = 1 << 0,
    }
}

masks! {
    /// Namespace status.
    pub mod nstat: u8 {
        READY = 1 << 0,
    }
}

layout! {
    /// The part of a namespace's data that no command set defines (CNS 08h).
    pub struct IndependentNamespace [4096] {
        /// Common features. Of [`nsfeat`], only `IDS_NEVER_REUSED` means the same here.
        0 => pub nsfeat: u8,
        /// See [`nmic`].
        1 => pub nmic: u8,
        2 => pub rescap: u8,
        3 => pub fpi: u8,
        4 => pub anagrpid: U32,
        /// See [`nsattr`].
        8 => pub nsattr: u8,
        9 => pub rsvd9: u8,
        10 => pub nvmsetid: U16,
        12 => pub endgid: U16,
        /// See [`nstat`].
        14 => pub nstat: u8,
        15 => pub rsvd15: [u8; 4081],
    }
}

layout! {
    /// Ascending namespace identifiers, followed by zeros.
    pub struct NamespaceList [4096] {
        0 => pub nsids: [U32; 1024],
    }
}

impl NamespaceList {
    /// The most identifiers in one list.
    pub const CAPACITY: usize = 1024;

    /// Lists the first [`Self::CAPACITY`] of `nsids`.
    pub fn new(nsids: impl IntoIterator<Item = Nsid>) -> Self {
        let mut list = Self::default();
        for (entry, nsid) in list.nsids.iter_mut().zip(nsids) {
            entry.set(nsid.0);
        }
        list
    }

    /// The identifiers before the first zero.
    pub fn iter(&self) -> impl Iterator<Item = Nsid> {
        self.nsids.iter().map(|entry| Nsid(entry.get())).take_while(|&nsid| nsid != Nsid::NONE)
    }
}

open_enum! {
    /// The type of a namespace identification descriptor (NIDT).
    pub enum DescriptorType {
        /// 8 bytes.
        EUI64 = 1,
        /// 16 bytes.
        NGUID = 2,
        /// 16 bytes.
        UUID = 3,
        /// 1 byte: a [`Csi`](super::Csi).
        CSI = 4,
    }
}

layout! {
    /// What precedes each value in the namespace identification descriptor list (CNS 03h).
    pub struct DescriptorHeader [4] {
        0 => pub nidt: DescriptorType,
        /// The value's length in bytes. Zero ends the list.
        1 => pub nidl: u8,
        2 => pub rsvd2: [u8; 2],
    }
}

impl DescriptorHeader {
    /// The header for a value of `nidl` bytes.
    pub fn new(nidt: DescriptorType, nidl: u8) -> Self {
        Self { nidt, nidl, ..Self::default() }
    }
}

/// The types and values in a descriptor list, up to its end or to one that overruns `list`.
///
/// A value has the length that the controller stated, which may be wrong for its type.
pub fn descriptors(mut list: &[u8]) -> impl Iterator<Item = (DescriptorType, &[u8])> {
    core::iter::from_fn(move || {
        let (header, rest) = DescriptorHeader::read_from_prefix(list).ok()?;
        if header.nidl == 0 {
            return None;
        }
        let (value, rest) = rest.split_at_checked(header.nidl.into())?;
        list = rest;
        Some((header.nidt, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_format_is_in_use() {
        let mut namespace = IdentifyNamespace { nlbaf_z: 1, flbas: 0x31, ..Default::default() };
        namespace.lbaf[1] = LbaFormat::new(9);
        namespace.lbaf[17] = LbaFormat::new(12);
        assert_eq!(namespace.lba_format(), Some(LbaFormat::new(9)));
        namespace.nlbaf_z = 17;
        assert_eq!(namespace.lba_format(), Some(LbaFormat::new(12)));
        namespace.flbas = 0xff;
        assert_eq!(namespace.lba_format(), None);
    }

    #[test]
    fn an_impossible_block_size_is_refused() {
        let sizes = [0, 8, 9, 12, 32, 255].map(|lbads| LbaFormat::new(lbads).block_size());
        assert_eq!(sizes, [None, None, Some(512), Some(4096), None, None]);
    }

    #[test]
    fn descriptors_end_at_a_zero_length_or_an_overrun() {
        let expected = [(DescriptorType::CSI, &b"\0"[..]), (DescriptorType::EUI64, b"12345678")];
        for tail in [&b"\0\0\0\0\x04\x01\0\0\0"[..], b"\x03\x10\0\0short", b"\x03"] {
            let list = [b"\x04\x01\0\0\0\x01\x08\0\x0012345678", tail].concat();
            assert!(descriptors(&list).eq(expected), "{tail:?}");
        }
    }

    #[test]
    fn a_namespace_list_ends_at_a_zero_or_when_full() {
        assert!(NamespaceList::new([Nsid(1), Nsid(7)]).iter().eq([Nsid(1), Nsid(7)]));
        assert_eq!(NamespaceList::new((1..2000).map(Nsid)).iter().last(), Some(Nsid(1024)));
    }
}
