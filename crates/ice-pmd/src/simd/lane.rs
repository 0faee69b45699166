//! What the vector kernels do to each 128-bit lane. A lane holds one Rx descriptor, or the first
//! half of the metadata of two Tx packets; wider kernels repeat these constants.
//!
//! A test for plain packets is one range check on every 16-bit word at once: `word - least`, less
//! `span` with saturation, is zero just if the word is in range.

use std::arch::x86_64::*;
use std::mem::{offset_of, transmute};

use packet_core::internal::{Buffer, DATA_OFFSET, Metadata};

use crate::descriptor::rx::{self, RxDescriptor};
use crate::descriptor::{packet_type, tx};

// The constants below spell this layout out.
const _: () = {
    assert!(offset_of!(Metadata, offset) == 0 && offset_of!(Metadata, len) == 2);
    assert!(offset_of!(Metadata, extras) == 4 && offset_of!(Metadata, packet_type) == 6);
    assert!(offset_of!(Metadata, status) == 8 && offset_of!(Metadata, vlan) == 10);
    assert!(offset_of!(Metadata, hash) == 12 && size_of::<Metadata>() == 16);
};

const ALL: u16 = u16::MAX;

#[inline]
const fn words(words: [u16; 8]) -> __m128i {
    // SAFETY: both are 16 bytes, of which any values are valid.
    unsafe { transmute(words) }
}

/// Moves the length to word 1 and clears words 0 and 2, which makes a descriptor metadata.
pub(super) const RX_SHUFFLE: __m128i =
    words([0x8080, 0x0504, 0x8080, 0x0706, 0x0908, 0x0b0a, 0x0d0c, 0x0f0e]);
pub(super) const RX_KEEP: __m128i =
    words([0, rx::LEN_MASK, 0, ALL, rx::KEPT_STATUS, ALL, ALL, ALL]);
pub(super) const RX_ADD: __m128i = words([DATA_OFFSET, 0, 0, 0, 0, 0, 0, 0]);

/// The bits of a descriptor that the range check looks at.
pub(super) const RX_CHECKED: __m128i = words([0, 0, rx::LEN_MASK, 0, rx::PLAIN_MASK, 0, 0, 0]);
pub(super) const RX_LEAST: __m128i = words([0, 0, rx::MIN_LEN, 0, rx::PLAIN, 0, 0, 0]);

#[inline]
pub(super) fn rx_span(max_len: u16) -> __m128i {
    words([0, 0, max_len - rx::MIN_LEN, 0, 0, 0, 0, 0])
}

/// The first half of a descriptor, with the packet's type in place of the header length.
///
/// One aligned load sees a descriptor wholly before or after the device wrote it. Processors with
/// AVX guarantee that, and of others it is assumed. Kernels read a group from last to first, and
/// accept it only if all of it is done.
///
/// # Safety
/// `at` is in a ring.
#[inline]
#[target_feature(enable = "sse4.2")]
pub(super) unsafe fn load_rx(at: *const RxDescriptor) -> __m128i {
    // SAFETY: by the caller's promise. If the first load finds it done, so does the second.
    let (descriptor, number) =
        unsafe { (at.cast::<__m128i>().read_volatile(), at.cast::<u16>().add(1).read_volatile()) };
    let packet_type = packet_type::TABLE[usize::from(number & packet_type::MASK)];
    _mm_insert_epi16::<3>(descriptor, packet_type.into())
}

/// # Safety
/// `buffer` points to a buffer whose header the caller owns.
#[inline]
pub(super) unsafe fn store_metadata(buffer: *const Buffer, metadata: __m128i) {
    // SAFETY: by the caller's promise; a buffer begins with its metadata, which is aligned.
    unsafe { (*buffer).as_ptr().cast::<__m128i>().write(metadata) };
}

/// A packet's offset, length, extras and type.
///
/// # Safety
/// `packet` points to a packet.
#[inline]
pub(super) unsafe fn load_tx(packet: *const Buffer) -> i64 {
    // SAFETY: by the caller's promise.
    unsafe { (*packet).as_ptr().cast::<i64>().read() }
}

pub(super) const TX_LEAST: i64 = (tx::MIN_FRAME as i64) << 16;
pub(super) const TX_OFFSET: i64 = 0xffff;
pub(super) const TX_LEN: i64 = 0xffff_0000;
/// From where the metadata has the length to where a descriptor has it.
pub(super) const TX_LEN_SHIFT: i32 = tx::LEN_SHIFT as i32 - 16;

/// Any offset and type, a length up to `max_len`, and no extras.
#[inline]
pub(super) fn tx_span(max_len: u16) -> i64 {
    (u64::from(max_len - tx::MIN_FRAME) << 16 | 0xffff_0000_0000_ffff) as i64
}
