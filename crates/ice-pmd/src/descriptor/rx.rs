//! The 32-byte flexible receive descriptor, in profile 2.
//!
//! The driver writes a buffer's address and a zero. The device overwrites them with these 16-bit
//! words, and the driver reads no further:
//!
//! | 0 | 1 | 2 | 3 | 4 | 5 | 6 and 7 |
//! |---|---|---|---|---|---|---|
//! | profile | packet type | length | header length | status | VLAN tag | RSS hash |

use packet_core::internal::{DATA_OFFSET, Metadata, status};
use vfio_pci::barrier;

use super::packet_type;

pub(crate) const LEN_MASK: u16 = 0x3fff;
/// A frame has at least an Ethernet header.
pub(crate) const MIN_LEN: u16 = 14;

const DONE: u16 = 1;
const END_OF_FRAME: u16 = 1 << 1;
/// The MAC found the frame damaged.
const FRAME_ERROR: u16 = 1 << 10;
/// The status bits that say whether a descriptor holds a whole, good frame.
pub(crate) const PLAIN_MASK: u16 = DONE | END_OF_FRAME | FRAME_ERROR;
/// What they are if it does.
pub(crate) const PLAIN: u16 = DONE | END_OF_FRAME;
/// The status bits that a packet keeps. They have the same places in both.
pub(crate) const KEPT_STATUS: u16 = status::CHECKED
    | status::BAD_IP
    | status::BAD_TRANSPORT
    | status::OUTER_IP_IN_DOUBT
    | status::TRANSPORT_UNCHECKED
    | status::HASH
    | status::VLAN;

#[repr(C, align(32))]
pub(crate) struct RxDescriptor([u64; 4]);

impl RxDescriptor {
    /// Offers the device a buffer. The zero clears the done bit.
    ///
    /// # Safety
    /// `at` is in a ring, and is not the device's.
    #[inline]
    pub(crate) unsafe fn arm(at: *mut Self, iova: u64) {
        // SAFETY: by the caller's promise.
        unsafe { at.cast::<[u64; 2]>().write([iova.to_le(), 0]) };
    }

    /// What the device wrote, once it has.
    ///
    /// # Safety
    /// `at` is in a ring.
    #[inline]
    pub(crate) unsafe fn read(at: *const Self) -> Option<Written> {
        let words = at.cast::<u64>();
        // SAFETY: by the caller's promise.
        let high = u64::from_le(unsafe { words.add(1).read_volatile() });
        if high as u16 & DONE == 0 {
            return None;
        }
        barrier::read();
        // SAFETY: as above.
        Some(Written { low: u64::from_le(unsafe { words.read_volatile() }), high })
    }
}

/// A copy of a finished descriptor. Only its length means anything unless it ends a frame.
#[derive(Clone, Copy)]
pub(crate) struct Written {
    low: u64,
    high: u64,
}

impl Written {
    #[inline]
    pub(crate) fn len(self) -> u16 {
        (self.low >> 32) as u16 & LEN_MASK
    }

    pub(crate) fn ends_frame(self) -> bool {
        self.high as u16 & END_OF_FRAME != 0
    }

    #[inline]
    pub(crate) fn ends_good_frame(self) -> bool {
        self.high as u16 & PLAIN_MASK == PLAIN
    }

    #[inline]
    pub(crate) fn metadata(self) -> Metadata {
        Metadata {
            offset: DATA_OFFSET,
            len: self.len(),
            extras: 0,
            packet_type: packet_type::TABLE
                [usize::from((self.low >> 16) as u16 & packet_type::MASK)],
            status: self.high as u16 & KEPT_STATUS,
            vlan: (self.high >> 16) as u16,
            hash: (self.high >> 32) as u32,
        }
    }
}
