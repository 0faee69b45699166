//! How a buffer is laid out: one cache line of header, the headroom, and the data.
//!
//! All that must be reset for a new packet is in the header's first 16 bytes, and says whether the
//! other fields mean anything. So a driver makes a packet with one store, and frees one without
//! touching it.

use std::ptr::NonNull;

use crate::offload::Requests;
use crate::packet::Packet;
use crate::pool::Shared;

/// The bytes at a buffer's start, which no device may write.
pub const HEADER_LEN: u16 = size_of::<Header>() as u16;
pub(crate) const HEADROOM: u16 = 128;
/// Where a new packet's data begins.
pub const DATA_OFFSET: u16 = HEADER_LEN + HEADROOM;

/// The bits of [`Metadata::status`]. They lie where an E810 has them, so its driver only masks.
pub mod status {
    /// The device checked whichever checksums the packet's type has.
    pub const CHECKED: u16 = 1 << 3;
    /// The IPv4 header's checksum is wrong.
    pub const BAD_IP: u16 = 1 << 4;
    /// The transport's checksum is wrong.
    pub const BAD_TRANSPORT: u16 = 1 << 5;
    /// A tunnel's outer IPv4 checksum may be wrong. An E810 also says so if the inner frame is padded.
    pub const OUTER_IP_IN_DOUBT: u16 = 1 << 6;
    /// An IPv6 extension header kept the device from checking the transport's checksum.
    pub const TRANSPORT_UNCHECKED: u16 = 1 << 9;
    /// `hash` is valid.
    pub const HASH: u16 = 1 << 12;
    /// `vlan` is valid.
    pub const VLAN: u16 = 1 << 13;
}

/// What a driver writes to make a packet of a buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Metadata {
    /// From the buffer's start to this segment's first byte.
    pub offset: u16,
    /// Of this segment.
    pub len: u16,
    /// Zero for a packet of one segment that asks for no offload, and always in a new packet.
    pub extras: u16,
    /// As `packet_type_bits` gives it.
    pub packet_type: u16,
    /// The bits of [`status`].
    pub status: u16,
    /// The tag that the device took out of the frame.
    pub vlan: u16,
    /// The RSS hash.
    pub hash: u32,
}

impl Metadata {
    /// In `extras`: the header's `next` is valid, and owned by this segment.
    pub(crate) const CHAINED: u16 = 1;
    /// In `extras`: the header's `requests` are valid.
    pub(crate) const REQUESTS: u16 = 2;

    /// For `len` bytes at the usual place, of which nothing else is known.
    #[inline]
    pub fn plain(len: u16) -> Self {
        Self { offset: DATA_OFFSET, len, ..Self::default() }
    }
}

#[repr(C, align(64))]
pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    pub(crate) next: Option<Buffer>,
    pub(crate) requests: Requests,
    /// Never changes. Valid while this buffer is away from the pool.
    pub(crate) pool: NonNull<Shared>,
    /// Never changes. The offset at which the room for data ends.
    pub(crate) end: u16,
}

/// The address of a buffer, which is that of its [`Metadata`]. It does not say who owns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Buffer(pub(crate) NonNull<Header>);

// SAFETY: it is only an address, and every use of what is there is unsafe.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// For a slot that holds no buffer yet.
    pub const NONE: Self = Self(NonNull::dangling());

    /// The buffer that starts at `start`.
    #[inline]
    pub fn at(start: NonNull<u8>) -> Self {
        Self(start.cast())
    }

    /// Its first byte.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.0.as_ptr().cast()
    }

    /// The buffer of the packet's first segment, which the packet still owns.
    #[inline]
    pub fn of(packet: &Packet) -> Self {
        packet.0
    }

    /// Takes the buffer out of a packet. Any further segments must be split off first, or they leak.
    #[inline]
    pub fn from_packet(packet: Packet) -> Self {
        std::mem::ManuallyDrop::new(packet).0
    }

    /// Makes a packet of one segment.
    ///
    /// # Safety
    /// The caller owns the buffer and no device uses it. The metadata's range lies between the
    /// header and the buffer's end, and its `extras` are zero.
    #[inline]
    pub unsafe fn into_packet(self, metadata: Metadata) -> Packet {
        // SAFETY: the caller owns the buffer, and so its header.
        unsafe { self.0.cast().write(metadata) };
        Packet(self)
    }
}
