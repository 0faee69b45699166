//! Checks a packet against all that the device would take for an attack, and works out its commands.

use packet_core::{Packet, Requests};

use super::Reason;
use super::headers::Headers;
use crate::descriptor::tx::{Command, MAX_LEN, MAX_PER_FRAME, MIN_FRAME, Segmentation};
use crate::path::Offloads;

/// A segment that is too long for one descriptor is cut at multiples of the device's 4 KiB reads.
const PIECE: usize = 12 << 10;
const VLAN_TAG: usize = 4;

/// What one ring accepts.
pub(super) struct Rules {
    pub(super) offloads: Offloads,
    pub(super) max_frame: u16,
    pub(super) max_descriptors: usize,
}

/// How to send a packet, however its bytes are divided among segments.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    requests: Requests,
    /// Present if a checksum is asked for.
    headers: Option<Headers>,
    /// Present if the device is to segment it.
    context: Option<Segmentation>,
}

impl Plan {
    pub(super) fn new(packet: &Packet, rules: &Rules) -> Result<Self, Reason> {
        let (requests, len) = (packet.requests(), packet.len());
        if len < MIN_FRAME.into() {
            return Err(Reason::TooShort { len });
        }
        let checksums = requests.ip_checksum() || requests.transport_checksum();
        allow(requests, checksums, rules.offloads)?;
        let find = || Headers::find(packet.data(), requests.transport_checksum());
        let headers = checksums.then(find).transpose()?;
        let mut context = None;
        let mut frame = len;
        match (headers, requests.segmentation()) {
            (Some(headers), Some(mss)) => {
                context = segmentation(&headers, len, mss)?;
                frame = len.min(headers.end + usize::from(mss));
            }
            (Some(headers), None) if !(headers.end..=len).contains(&headers.datagram_end) => {
                return Err(Reason::Headers { problem: "its IP header gives a wrong length" });
            }
            _ => {}
        }
        frame += requests.vlan().map_or(0, |_| VLAN_TAG);
        if frame > rules.max_frame.into() {
            return Err(Reason::TooLong { len: frame, max: rules.max_frame });
        }
        Ok(Self { requests, headers, context })
    }

    /// How many descriptors the packet takes if its segments have these lengths.
    pub(super) fn descriptors(
        &self,
        segments: impl Iterator<Item = usize>,
        rules: &Rules,
    ) -> Result<usize, Reason> {
        // The device fetches the headers again for each frame that it cuts, which costs one of the
        // frame's buffers even where they share a descriptor with its payload.
        let (headers, mss, most) = match (self.headers, self.context) {
            (Some(headers), Some(context)) => {
                (headers.end, context.mss().into(), MAX_PER_FRAME - 1)
            }
            _ => (0, usize::MAX, MAX_PER_FRAME),
        };
        let mut needed = usize::from(self.context.is_some());
        let (mut skip, mut in_frame, mut buffers) = (headers, 0, 0);
        for piece in segments.flat_map(pieces) {
            needed += 1;
            let payload = piece.saturating_sub(skip);
            skip = skip.saturating_sub(piece);
            buffers += usize::from(payload > 0);
            if buffers > most {
                return Err(Reason::TooManyBuffers);
            }
            in_frame += payload;
            if in_frame >= mss {
                in_frame %= mss;
                buffers = usize::from(in_frame > 0);
            }
        }
        if needed > rules.max_descriptors {
            return Err(Reason::RingTooSmall { needed, max: rules.max_descriptors });
        }
        Ok(needed)
    }

    /// Makes the packet's headers what the device expects. It needs no more descriptors afterwards.
    pub(super) fn prepare(&self, packet: &mut Packet) {
        let Some(headers) = self.headers else { return };
        let end = match (self.context, self.requests.segmentation()) {
            (Some(_), _) => None,
            (None, Some(_)) => Some(headers.end),
            (None, None) => Some(headers.datagram_end),
        };
        headers.set_length(packet.data_mut(), end);
        headers.seed(packet.data_mut(), self.requests.ip_checksum(), end);
        if let Some(end) = end {
            // The device sums to the end of the frame, so any trailer must go.
            packet.truncate(end);
        }
    }

    pub(super) fn context(&self) -> Option<Segmentation> {
        self.context
    }

    /// What all the packet's data descriptors have in common.
    pub(super) fn command(&self) -> Command {
        let vlan = self.requests.vlan();
        let command = Command::new().with_insert_vlan(vlan.is_some()).with_vlan(vlan.unwrap_or(0));
        self.headers
            .map_or(command, |headers| headers.describe(command, self.requests.ip_checksum()))
    }
}

fn allow(requests: Requests, checksums: bool, offloads: Offloads) -> Result<(), Reason> {
    let offload = match requests.segmentation() {
        Some(_) if !offloads.tso => "TCP segmentation",
        None if checksums && !offloads.tx_checksums => "Tx checksum offload",
        _ if requests.vlan().is_some() && !offloads.tx_vlan => "VLAN insertion",
        _ => return Ok(()),
    };
    Err(Reason::OffloadOff { offload })
}

/// `None` for a packet with no payload, which the device would not segment.
fn segmentation(headers: &Headers, len: usize, mss: u16) -> Result<Option<Segmentation>, Reason> {
    let payload = len - headers.end;
    if !headers.is_tcp() {
        Err(Reason::Headers { problem: "only TCP can be segmented" })
    } else if !(Segmentation::MIN_MSS..=Segmentation::MAX_MSS).contains(&mss) {
        Err(Reason::SegmentSize { mss })
    } else if payload > Segmentation::MAX_PAYLOAD {
        Err(Reason::Payload { len: payload })
    } else {
        Ok((payload > 0).then(|| Segmentation::new().with_payload(payload as u32).with_mss(mss)))
    }
}

/// The lengths of the descriptors for a segment of `len` bytes.
pub(super) fn pieces(mut len: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let piece = if len > MAX_LEN.into() { PIECE } else { len };
        len -= piece;
        (piece > 0).then_some(piece)
    })
}
