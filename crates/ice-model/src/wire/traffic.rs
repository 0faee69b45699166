//! Numbered UDP frames, and the check that they come back as they were.
//!
//! Each frame holds all that it was made from, so any port can check any other's.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Instant;

use super::{CRC_LEN, Counts, MAX_FRAME, MIN_FRAME};
use crate::bytes::Fields;
use crate::checksum;

const IP: usize = 14;
const UDP: usize = 34;
const LABEL: usize = 42;
const FILLER: usize = 60;
const MAGIC: [u8; 4] = *b"MILL";
const SOURCE_MAC: [u8; 6] = [0x02, 0x00, 0x00, 0x25, 0x44, 0x00];

/// A stream of frames for [`Card::generate`](crate::Card::generate).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traffic {
    /// The length of each frame, with its CRC.
    pub frame_len: usize,
    /// How many pairs of address and port the frames take turns to come from.
    pub flows: u16,
    /// Frames a second, from the first step on; those that find no room are missed. With `None`,
    /// each waits until its queue has room.
    pub rate: Option<f64>,
    /// After how many frames it ends.
    pub count: Option<u64>,
    /// The destination's MAC address, if it is not the port's own.
    pub destination: Option<[u8; 6]>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { frame_len: MIN_FRAME, flows: 1, rate: None, count: None, destination: None }
    }
}

/// Traffic that cannot be made.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum BadTraffic {
    /// No frame has that length.
    #[error("a frame cannot have {0} bytes; choose {MIN_FRAME} to {MAX_FRAME}")]
    FrameLen(usize),
    /// There are no flows.
    #[error("traffic needs at least one flow")]
    NoFlows,
    /// The rate is not a positive number.
    #[error("{0} is no rate; give a positive number of frames a second, up to 10^12")]
    Rate(f64),
}

/// What a frame is made from.
#[derive(Clone, Copy)]
struct Label {
    stream: u16,
    flow: u16,
    len: u16,
    sequence: u64,
}

impl Label {
    fn read(frame: &[u8]) -> Self {
        let [stream, flow, len] = [4, 6, 8].map(|at| frame.le16(LABEL + at));
        Self { stream, flow, len, sequence: frame.le64(LABEL + 10) }
    }

    /// Writes all of a frame but its MAC addresses.
    fn write(self, frame: &mut [u8]) {
        let Self { stream, flow, len, sequence } = self;
        let [high, low] = flow.to_be_bytes();
        frame.put_be16(12, 0x0800);
        // The addresses are those that RFC 2544 sets aside.
        frame
            .put(IP, &[0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0, 198, 18, high, low, 198, 19, 0, 1]);
        frame.put_be16(IP + 2, len - IP as u16);
        frame.put_be16(IP + 10, !checksum::sum(0, &frame[IP..UDP]));
        frame.put_be16(UDP, 49152 | flow.wrapping_mul(7));
        frame.put_be16(UDP + 2, 9);
        frame.put_be16(UDP + 4, len - UDP as u16);
        frame.put_be16(UDP + 6, 0);
        frame.put(LABEL, &MAGIC);
        frame.put(LABEL + 4, [stream, flow, len].map(u16::to_le_bytes).as_flattened());
        frame.put(LABEL + 10, &sequence.to_le_bytes());
        // No two stretches are alike, so that buffers which change places are noticed.
        for (n, bytes) in frame[FILLER..].chunks_mut(8).enumerate() {
            let word = (sequence << 11 | n as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            bytes.copy_from_slice(&word.to_be_bytes()[..bytes.len()]);
        }
        let sum = checksum::transport_sum(&frame[IP + 12..UDP], 17, &frame[UDP..]);
        frame.put_be16(UDP + 6, if sum == 0xFFFF { sum } else { !sum });
    }
}

pub(crate) struct Generator {
    traffic: Traffic,
    stream: u16,
    sequence: u64,
    start: Option<Instant>,
    frame: Vec<u8>,
}

impl Generator {
    pub(crate) fn new(traffic: Traffic, own_mac: [u8; 6]) -> Result<Self, BadTraffic> {
        static STREAMS: AtomicU16 = AtomicU16::new(0);
        if !(MIN_FRAME..=MAX_FRAME).contains(&traffic.frame_len) {
            return Err(BadTraffic::FrameLen(traffic.frame_len));
        }
        if traffic.flows == 0 {
            return Err(BadTraffic::NoFlows);
        }
        if let Some(rate) = traffic.rate.filter(|rate| !(*rate > 0.0 && *rate <= 1e12)) {
            return Err(BadTraffic::Rate(rate));
        }
        let mut frame = [traffic.destination.unwrap_or(own_mac), SOURCE_MAC].concat();
        frame.resize(traffic.frame_len - CRC_LEN, 0);
        let stream = STREAMS.fetch_add(1, Ordering::Relaxed);
        Ok(Self { traffic, stream, sequence: 0, start: None, frame })
    }

    pub(crate) fn flows(&self) -> u32 {
        self.traffic.flows.into()
    }

    pub(crate) fn left(&self) -> u64 {
        self.traffic.count.unwrap_or(u64::MAX) - self.sequence
    }

    /// How many frames should have left by now and have not, if there is a rate.
    pub(crate) fn due(&mut self) -> Option<u64> {
        let rate = self.traffic.rate?;
        let now = Instant::now();
        let elapsed = now.saturating_duration_since(*self.start.get_or_insert(now));
        let total = (elapsed.as_nanos() as f64 * rate / 1e9) as u64;
        Some(total.saturating_sub(self.sequence).min(self.left()))
    }

    /// The next frame.
    pub(crate) fn frame(&mut self) -> &[u8] {
        let Self { stream, sequence, .. } = *self;
        let flow = (sequence % u64::from(self.traffic.flows)) as u16;
        Label { stream, flow, len: self.frame.len() as u16, sequence }.write(&mut self.frame);
        &self.frame
    }

    pub(crate) fn advance(&mut self, frames: u64) {
        self.sequence += frames;
    }
}

#[derive(Default)]
pub(super) struct Checker {
    /// For each flow of each stream, the lowest number that its next frame may have.
    next: BTreeMap<u16, Vec<u64>>,
    expected: Vec<u8>,
}

impl Checker {
    pub(super) fn check(&mut self, frame: &[u8], counts: &mut Counts) {
        let label = Label::read(frame);
        if frame.array(LABEL) != MAGIC {
            counts.foreign += 1;
        } else if !self.is_intact(frame, label) {
            counts.corrupt += 1;
        } else {
            let (flows, flow) =
                (self.next.entry(label.stream).or_default(), usize::from(label.flow));
            flows.resize(flows.len().max(flow + 1), 0);
            if label.sequence < flows[flow] {
                counts.reordered += 1;
            } else {
                flows[flow] = label.sequence.saturating_add(1);
                counts.verified += 1;
            }
        }
    }

    fn is_intact(&mut self, frame: &[u8], label: Label) -> bool {
        usize::from(label.len) == frame.len() && {
            self.expected.resize(frame.len(), 0);
            label.write(&mut self.expected);
            self.expected[12..] == frame[12..]
        }
    }
}
