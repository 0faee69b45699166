//! The way of a frame from the wire to a queue.

mod headers;
mod queue;
mod rss;
mod write_back;

pub(crate) use self::headers::{Headers, packet_type};
pub(crate) use self::queue::RxQueue;
pub(crate) use self::rss::Recipes;
pub use self::rss::toeplitz;
use self::write_back::Report;
pub(crate) use self::write_back::{FLOW_ID, FRAGMENT_FLAG, HASH, VLAN_FLAG};
use crate::causes::Detector;
use crate::checksum;
use crate::device::Device;
use crate::wire::CRC_LEN;

/// A step with unpaced traffic ends after this many frames, even if a filter takes them all.
const MAX_BATCH: u64 = 16384;

/// Ways for the device to misreport an injected frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tamper {
    /// The queue that it goes to, whatever its hash.
    pub queue: Option<u16>,
    /// The length field of its last descriptor.
    pub length: Option<u16>,
    /// Further bits for the first status word of its last descriptor.
    pub status: u16,
    /// Its packet type.
    pub packet_type: Option<u16>,
}

/// What happens to a frame whose queue has no room.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WhenFull {
    /// It is counted as lost, with as many like it as make up `copies`.
    Drop { copies: u64 },
    /// The sender holds it back, and it leaves no trace.
    Wait,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Delivered,
    NoRoom,
    Filtered,
}

impl Device {
    /// Gives the number of frames that reached a queue.
    pub(crate) fn receive(&mut self) -> usize {
        if self.link.is_training() {
            return 0;
        }
        self.follow_rx_tails();
        let before = self.wire.counts.delivered;
        for (frame, tamper) in self.wire.inbox.take() {
            let fate = self.accept(&frame, tamper, WhenFull::Drop { copies: 1 });
            self.count(fate, 1);
        }
        self.receive_generated();
        (self.wire.counts.delivered - before) as usize
    }

    fn receive_generated(&mut self) {
        let Some(mut generator) = self.wire.generator.take() else { return };
        if let Some(mut due) = generator.due() {
            let mut failures = 0;
            while due > 0 {
                // Once every flow has failed in turn, so will the rest of this step's frames.
                let copies = if failures >= generator.flows() { due } else { 1 };
                let when_full = WhenFull::Drop { copies };
                let fate = self.accept(generator.frame(), Tamper::default(), when_full);
                failures = if fate == Fate::Delivered { 0 } else { failures + 1 };
                self.count(fate, copies);
                generator.advance(copies);
                due -= copies;
            }
        } else if !self.pf.rx.is_empty() {
            for _ in 0..generator.left().min(MAX_BATCH) {
                match self.accept(generator.frame(), Tamper::default(), WhenFull::Wait) {
                    Fate::NoRoom => break,
                    fate => self.count(fate, 1),
                }
                generator.advance(1);
            }
        }
        self.wire.generator = Some(generator);
    }

    fn count(&mut self, fate: Fate, frames: u64) {
        let counts = &mut self.wire.counts;
        counts.offered += frames;
        *match fate {
            Fate::Delivered => &mut counts.delivered,
            Fate::NoRoom => &mut counts.missed,
            Fate::Filtered => &mut counts.filtered,
        } += frames;
    }

    fn accept(&mut self, frame: &[u8], tamper: Tamper, when_full: WhenFull) -> Fate {
        const LLDP: u16 = 0x88CC;
        let copies = match when_full {
            WhenFull::Drop { copies } => copies,
            WhenFull::Wait => 1,
        };
        if !self.link.is_up() || !self.can_reach_memory() {
            return Fate::NoRoom;
        }
        if frame.len() + CRC_LEN > self.link.max_frame {
            self.stats.port.rx_oversize += copies;
            return Fate::Filtered;
        }
        let headers = Headers::parse(frame);
        let for_firmware = self.link.lldp_agent && headers.ethertype == LLDP;
        let vsi = self.pf.switch.route(frame, &headers, &self.pf.vsis).filter(|_| !for_firmware);
        let fate = vsi.map_or(Fate::Filtered, |vsi| self.deliver(vsi, frame, &headers, tamper));
        if fate == Fate::NoRoom && when_full == WhenFull::Wait {
            return fate;
        }
        self.stats.port.rx.count(frame, copies);
        if let Some(counters) = vsi.map(|vsi| self.stats.vsi(vsi)) {
            counters.rx.count(frame, copies);
            match fate {
                Fate::Delivered => {}
                Fate::NoRoom => counters.rx_discards += copies,
                Fate::Filtered => counters.rx_oversize += copies,
            }
        }
        fate
    }

    fn deliver(&mut self, number: u16, frame: &[u8], headers: &Headers, tamper: Tamper) -> Fate {
        let hash = self.hash(number, frame, headers);
        let vsi = &self.pf.vsis[&number];
        let id = tamper.queue.unwrap_or_else(|| vsi.queue_for(hash, &self.pf.rss_table));
        let Some(queue) = self.pf.rx.get_mut(&id) else { return Fate::NoRoom };
        if frame.len() + CRC_LEN > queue.max_frame {
            return Fate::Filtered;
        }
        let stripped = headers.tag.filter(|_| vsi.strips_vlan(self.options.double_vlan));
        let mut edited = Vec::new();
        if stripped.is_some() || queue.keeps_crc {
            edited.extend(frame);
            if queue.keeps_crc {
                edited.extend(checksum::ethernet_crc(frame));
            }
            if stripped.is_some() {
                edited.drain(12..16);
            }
        }
        let bytes = if edited.is_empty() { frame } else { &edited };
        if !queue.has_room_for(bytes.len()) {
            return Fate::NoRoom;
        }
        let checks = self.pipeline.is_loaded().then(|| headers.verify(frame)).flatten();
        let report = Report { frame, headers, hash, stripped, checks, tamper };
        let Err(violation) = queue.fill(&self.bus, bytes, &report) else { return Fate::Delivered };
        self.record(Err(violation.within(format_args!("Rx queue {id}"))));
        self.halt(Detector::Rx, id);
        Fate::NoRoom
    }
}
