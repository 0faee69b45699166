//! The owned handle to a packet.

use std::{fmt, iter, slice};

use crate::buffer::{Buffer, HEADER_LEN, Header, Metadata, status};
use crate::offload::{self, Checksum, Network, PacketType, Requests, Transport};
use crate::pool::Shared;

/// A segment has too little room before or after its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{wanted} bytes do not fit in the {room} that the segment has left; chain another segment")]
#[non_exhaustive]
pub struct NoRoom {
    /// The bytes that were to be added.
    pub wanted: usize,
    /// The bytes that would have fitted.
    pub room: usize,
}

/// A frame, in one buffer or a chain of them. It is one pointer wide.
///
/// Methods that edit bytes work on the first segment, which for most packets is all there is. A
/// packet grows only by bytes that the caller supplies, so it never shows what its buffer held
/// before.
//
// Invariant: it owns its buffer and, while `CHAINED` is set, the packet in `next`; and
// `HEADER_LEN <= offset <= offset + len <= end`.
#[repr(transparent)]
pub struct Packet(pub(crate) Buffer);

impl Packet {
    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the packet owns the buffer, whose header the pool initialised.
        unsafe { self.0.0.as_ref() }
    }

    #[inline]
    fn header_mut(&mut self) -> &mut Header {
        // SAFETY: as above.
        unsafe { self.0.0.as_mut() }
    }

    /// The pool of the first segment, which lives at least as long as the segment is out of it.
    #[inline]
    pub(crate) fn pool(&self) -> std::ptr::NonNull<Shared> {
        self.header().pool
    }

    /// The first segment's bytes.
    #[inline]
    pub fn data(&self) -> &[u8] {
        // SAFETY: the bytes are borrowed from the packet that owns them.
        unsafe { &*bytes(self.0) }
    }

    /// The first segment's bytes.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and exclusively.
        unsafe { &mut *bytes(self.0) }
    }

    /// The length of all segments together.
    #[inline]
    pub fn len(&self) -> usize {
        self.segments().map(<[u8]>::len).sum()
    }

    /// Whether no segment has any bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// How many bytes [`prepend`](Self::prepend) can add.
    #[inline]
    pub fn headroom(&self) -> usize {
        (self.header().metadata.offset - HEADER_LEN).into()
    }

    /// How many bytes [`extend`](Self::extend) can add.
    #[inline]
    pub fn tailroom(&self) -> usize {
        let Header { metadata, end, .. } = self.header();
        (end - metadata.offset - metadata.len).into()
    }

    /// Adds bytes before the first segment's.
    #[inline]
    pub fn prepend(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        let added = fit(bytes.len(), self.headroom())?;
        let metadata = &mut self.header_mut().metadata;
        metadata.offset -= added;
        metadata.len += added;
        self.data_mut()[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    /// Adds bytes after the first segment's.
    #[inline]
    pub fn extend(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        self.grow(bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    /// Adds `len` zeros after the first segment's bytes, and returns them.
    #[inline]
    pub fn extend_zeroed(&mut self, len: usize) -> Result<&mut [u8], NoRoom> {
        let added = self.grow(len)?;
        added.fill(0);
        Ok(added)
    }

    #[inline]
    fn grow(&mut self, len: usize) -> Result<&mut [u8], NoRoom> {
        let before = self.data().len();
        self.header_mut().metadata.len += fit(len, self.tailroom())?;
        Ok(&mut self.data_mut()[before..])
    }

    /// Removes `len` bytes from the front of the first segment, or all that it has.
    #[inline]
    pub fn trim_front(&mut self, len: usize) {
        let metadata = &mut self.header_mut().metadata;
        let removed = len.min(metadata.len.into()) as u16;
        metadata.offset += removed;
        metadata.len -= removed;
    }

    /// Keeps the packet's first `len` bytes, and frees any segments after them.
    pub fn truncate(&mut self, mut len: usize) {
        let mut segment = self;
        while len > segment.data().len() {
            len -= segment.data().len();
            let Some(next) = segment.next_mut() else { return };
            segment = next;
        }
        segment.header_mut().metadata.len = len as u16;
        segment.split_off_rest();
    }

    /// Whether there is more than one segment.
    #[inline]
    pub fn is_chained(&self) -> bool {
        self.header().metadata.extras & Metadata::CHAINED != 0
    }

    fn next_mut(&mut self) -> Option<&mut Packet> {
        let chained = self.is_chained();
        let next = self.header_mut().next.as_mut().filter(|_| chained)?;
        // SAFETY: a `Packet` is a `Buffer` that is owned, as this one is by `self`.
        Some(unsafe { &mut *std::ptr::from_mut(next).cast() })
    }

    /// Adds the segments of `rest`, which may be of another pool, after this packet's last.
    pub fn chain(&mut self, rest: Packet) {
        let mut last = self;
        while last.is_chained() {
            last = last.next_mut().expect("a chained segment has a next");
        }
        let header = last.header_mut();
        header.next = Some(Buffer::from_packet(rest));
        header.metadata.extras |= Metadata::CHAINED;
    }

    /// Detaches the segments after the first, if there are any.
    #[inline]
    pub fn split_off_rest(&mut self) -> Option<Packet> {
        if !self.is_chained() {
            return None;
        }
        let header = self.header_mut();
        header.metadata.extras &= !Metadata::CHAINED;
        header.next.map(Packet)
    }

    #[inline]
    fn buffers(&self) -> impl Iterator<Item = Buffer> {
        iter::successors(Some(self.0), |buffer| {
            // SAFETY: every buffer of the chain belongs to `self`, which is borrowed.
            let header = unsafe { buffer.0.as_ref() };
            header.next.filter(|_| header.metadata.extras & Metadata::CHAINED != 0)
        })
    }

    /// The bytes of each segment.
    #[inline]
    pub fn segments(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the bytes are borrowed from the packet that owns them.
        self.buffers().map(|buffer| unsafe { &*bytes(buffer) })
    }

    /// The bytes of each segment.
    pub fn segments_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        // SAFETY: as above, and exclusively: no buffer is in a chain twice.
        self.buffers().map(|buffer| unsafe { &mut *bytes(buffer) })
    }

    /// A copy of the whole frame.
    pub fn to_vec(&self) -> Vec<u8> {
        self.segments().collect::<Vec<_>>().concat()
    }
}

/// What the receiving device reported, and what the sending one is asked for.
impl Packet {
    #[inline]
    fn has(&self, bits: u16) -> bool {
        self.header().metadata.status & bits != 0
    }

    /// The headers that the device saw.
    #[inline]
    pub fn packet_type(&self) -> PacketType {
        offload::packet_type_from_bits(self.header().metadata.packet_type)
    }

    /// The hash by which the device chose the queue.
    #[inline]
    pub fn rss_hash(&self) -> Option<u32> {
        self.has(status::HASH).then_some(self.header().metadata.hash)
    }

    /// The VLAN tag that the device took out of the frame.
    #[inline]
    pub fn stripped_vlan(&self) -> Option<u16> {
        self.has(status::VLAN).then_some(self.header().metadata.vlan)
    }

    /// The verdict on the IPv4 header's checksum. In a tunnel, `Bad` is of the inner header, and
    /// a wrong outer one gives `Unknown`.
    #[inline]
    pub fn ip_checksum(&self) -> Checksum {
        let present = self.packet_type().network() == Network::Ipv4;
        self.verdict(present && !self.has(status::OUTER_IP_IN_DOUBT), status::BAD_IP)
    }

    /// The verdict on the TCP, UDP or SCTP checksum.
    #[inline]
    pub fn transport_checksum(&self) -> Checksum {
        use Transport::{Sctp, Tcp, Udp};
        let present = matches!(self.packet_type().transport(), Tcp | Udp | Sctp);
        self.verdict(present && !self.has(status::TRANSPORT_UNCHECKED), status::BAD_TRANSPORT)
    }

    #[inline]
    fn verdict(&self, present: bool, bad: u16) -> Checksum {
        match (present && self.has(status::CHECKED), self.has(bad)) {
            (false, _) => Checksum::Unknown,
            (true, false) => Checksum::Good,
            (true, true) => Checksum::Bad,
        }
    }

    /// Records the headers that a port saw.
    pub fn set_packet_type(&mut self, packet_type: PacketType) {
        self.header_mut().metadata.packet_type = offload::packet_type_bits(packet_type);
    }

    /// Records the hash by which a port chose the queue.
    pub fn set_rss_hash(&mut self, hash: u32) {
        let metadata = &mut self.header_mut().metadata;
        metadata.hash = hash;
        metadata.status |= status::HASH;
    }

    /// What the sending device is asked to do. A new or received packet asks for nothing.
    #[inline]
    pub fn requests(&self) -> Requests {
        let header = self.header();
        if header.metadata.extras & Metadata::REQUESTS == 0 {
            return Requests::new();
        }
        header.requests
    }

    /// Replaces what the sending device is asked to do.
    #[inline]
    pub fn set_requests(&mut self, requests: Requests) {
        let header = self.header_mut();
        header.requests = requests;
        header.metadata.extras &= !Metadata::REQUESTS;
        if !requests.is_empty() {
            header.metadata.extras |= Metadata::REQUESTS;
        }
    }
}

impl Drop for Packet {
    #[inline]
    fn drop(&mut self) {
        // A loop, since a chain may be longer than the stack is deep.
        let mut rest = self.split_off_rest();
        while let Some(mut segment) = rest {
            rest = segment.split_off_rest();
        }
        // SAFETY: the packet owned the buffer, which is of this pool, and is not used again.
        unsafe { Shared::give(self.pool(), slice::from_ref(&self.0)) };
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packet")
            .field("len", &self.len())
            .field("segments", &self.segments().count())
            .field("type", &self.packet_type())
            .finish_non_exhaustive()
    }
}

/// # Safety
/// The buffer is a segment of a packet that the caller has borrowed.
#[inline]
unsafe fn bytes(buffer: Buffer) -> *mut [u8] {
    // SAFETY: the header is valid, and by `Packet`'s invariant its range is inside the buffer.
    unsafe {
        let Metadata { offset, len, .. } = buffer.0.as_ref().metadata;
        std::ptr::slice_from_raw_parts_mut(buffer.as_ptr().add(offset.into()), len.into())
    }
}

#[inline]
fn fit(wanted: usize, room: usize) -> Result<u16, NoRoom> {
    if wanted <= room { Ok(wanted as u16) } else { Err(NoRoom { wanted, room }) }
}
