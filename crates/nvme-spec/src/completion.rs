//! The completion queue entry.

use crate::command::{join, split};
use crate::{Status, U16, U32};

layout! {
    /// A completion queue entry.
    pub struct Completion [16] {
        /// The command's result.
        0 => pub dw0: U32,
        /// The upper half of a 64-bit result.
        4 => pub dw1: U32,
        /// Submission queue head.
        8 => pub sqhd: U16,
        /// Submission queue identifier, which fabrics leave reserved.
        10 => pub sqid: U16,
        /// The identifier of the command that completed.
        12 => pub cid: U16,
        /// The phase tag in bit 0, and the status above it.
        14 => pub status_phase: U16,
    }
}

impl Completion {
    /// A completion whose result, queue fields and phase are zero.
    #[inline]
    pub fn new(cid: u16, status: Status) -> Self {
        Self { cid: cid.into(), status_phase: status.to_wire().into(), ..Self::default() }
    }

    /// How the command ended.
    #[inline]
    pub fn status(&self) -> Status {
        Status::from_wire(self.status_phase.get())
    }

    /// Replaces the status and keeps the phase tag.
    #[inline]
    pub fn set_status(&mut self, status: Status) {
        self.status_phase.set(status.to_wire() | u16::from(self.phase()));
    }

    /// The phase tag, which flips on each pass through a PCIe queue.
    #[inline]
    pub fn phase(&self) -> bool {
        self.status_phase.get() & 1 != 0
    }

    /// Dwords 0 and 1 as one value, as Property Get returns it.
    #[inline]
    pub fn result(&self) -> u64 {
        join(self.dw0, self.dw1)
    }

    /// Sets dwords 0 and 1.
    #[inline]
    #[must_use]
    pub fn with_result(mut self, result: u64) -> Self {
        (self.dw0, self.dw1) = split(result);
        self
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn result_identifier_and_status_land_in_their_bytes() {
        let completion = Completion::new(0xf001, Status::COMPARE_FAILURE.with_dnr())
            .with_result(0x0807_0605_0403_0201);
        assert_eq!(
            completion.as_bytes(),
            [1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 0, 0, 1, 0xf0, 0x0a, 0x85]
        );
        assert_eq!(completion.result(), 0x0807_0605_0403_0201);
    }

    #[test]
    fn the_phase_tag_is_no_part_of_the_status() {
        let mut completion = Completion { status_phase: 1.into(), ..Completion::default() };
        assert_eq!(completion.status(), Status::SUCCESS);
        completion.set_status(Status::INVALID_FIELD);
        assert_eq!(completion.status_phase, 0b101);
    }
}
