//! Packets that no kernel takes: chains, packets with requests or of another pool, and bad ones.

use packet_core::Packet;
use packet_core::internal::Buffer;

use super::plan::{self, Plan};
use super::{Reason, Taking, Tx};
use crate::descriptor::tx::TxDescriptor;
use crate::ring::Tally;
use crate::simd::scalar;

impl Tx {
    /// Takes what stopped the kernel: plain packets that are not a whole group, and then one packet
    /// of any kind. Returns how many will be sent, and whether the next one must wait.
    #[inline(never)]
    pub(super) fn send_singly(
        &mut self,
        from: &mut Taking<'_>,
        run: usize,
        tally: &Tally,
        refusal: &mut Option<Reason>,
    ) -> (usize, bool) {
        let plain = self.describe(scalar::describe, from, run);
        tally.singly.add(plain);
        if plain == run {
            return (plain, false);
        }
        let packet = &mut from.burst[from.taken];
        let Some(verdict) = self.admit(packet, tally) else { return (plain, true) };
        // SAFETY: counting the packet as taken makes the burst forget it.
        let packet = unsafe { std::ptr::read(packet) };
        from.taken += 1;
        match verdict {
            Ok(plan) => {
                self.write_packet(packet, plan);
                tally.singly.add(1);
                (plain + 1, false)
            }
            Err(cause) => {
                let count = tally.dropped.add(1);
                if count.is_power_of_two() {
                    tracing::warn!("Tx queue: refused a packet ({count} so far): {cause}");
                }
                *refusal = Some(cause);
                (plain, false)
            }
        }
    }

    /// Decides on a packet, and replaces it with a copy if the device could not fetch it as it is.
    /// `None` if it must wait for descriptors or buffers.
    fn admit(&mut self, packet: &mut Packet, tally: &Tally) -> Option<Result<Plan, Reason>> {
        let plan = match Plan::new(packet, &self.rules) {
            Ok(plan) => plan,
            Err(cause) => return Some(Err(cause)),
        };
        let reachable = |bytes: &[u8]| bytes.is_empty() || self.parts.reach.holds(bytes.as_ptr());
        let as_it_is = plan.descriptors(packet.segments().map(<[u8]>::len), &self.rules);
        let (needed, copy) = match as_it_is {
            Ok(needed) if packet.segments().all(reachable) => (needed, false),
            _ => {
                let (len, step) = (packet.len(), self.parts.pool.buffer_len());
                let packed = (0..len).step_by(step).map(|start| step.min(len - start));
                match plan.descriptors(packed, &self.rules) {
                    Ok(needed) => (needed, true),
                    Err(cause) => return Some(Err(cause)),
                }
            }
        };
        if needed > self.room() || copy {
            self.free_reported();
        }
        if needed > self.room() {
            return None;
        }
        if copy {
            let copied = match packet.is_chained() {
                true => self.parts.pool.copy_from(&packet.to_vec()),
                false => self.parts.pool.copy_from(packet.data()),
            };
            let Some(copied) = copied else {
                tally.no_buffer.add(1);
                return None;
            };
            *packet = copied;
        }
        Some(Ok(plan))
    }

    /// Writes the descriptors of a packet that [`Self::admit`] has passed.
    fn write_packet(&mut self, mut packet: Packet, plan: Plan) {
        plan.prepare(&mut packet);
        if let Some(context) = plan.context() {
            self.push(0, context.into_bits(), Buffer::NONE);
        }
        let mut left = packet.len();
        let mut rest = Some(packet);
        while let Some(mut segment) = rest {
            rest = segment.split_off_rest();
            let (mut iova, mut len) =
                (self.parts.reach.iova(segment.data().as_ptr()), segment.data().len());
            // The device takes an empty descriptor for an attack, so such a segment is just freed.
            if len == 0 {
                continue;
            }
            let buffer = Buffer::from_packet(segment);
            for piece in plan::pieces(len) {
                (len, left) = (len - piece, left - piece);
                let command = plan.command().with_len(piece as u16).with_end_of_packet(left == 0);
                self.push(iova, command.into_bits(), if len == 0 { buffer } else { Buffer::NONE });
                iova += piece as u64;
            }
        }
        if self.unreported >= self.report_every {
            self.unreported = 0;
            self.ask_for_report(self.parts.after(self.next, self.parts.len() - 1), plan.command());
        }
    }

    fn push(&mut self, iova: u64, command: u64, buffer: Buffer) {
        assert!(self.room() > 0, "a packet needs more descriptors than were counted");
        // SAFETY: `next` is in the ring, and free.
        unsafe { TxDescriptor::write(self.parts.descriptor(self.next), iova, command) };
        self.parts.buffers[self.next] = buffer;
        self.without_buffer += usize::from(buffer == Buffer::NONE);
        self.next = self.parts.after(self.next, 1);
        self.in_flight += 1;
        self.unreported += 1;
    }
}
