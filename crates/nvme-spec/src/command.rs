//! The submission queue entry and the fields that all commands share.

use core::fmt;

use crate::{AdminOpcode, Prp, Sgl, U16, U32, U64};

/// A namespace identifier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nsid(pub u32);

impl Nsid {
    /// The command concerns no namespace.
    pub const NONE: Self = Self(0);
    /// The command concerns every namespace.
    pub const BROADCAST: Self = Self(u32::MAX);
}

impl fmt::Display for Nsid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

open_enum! {
    /// A command's part in a fused operation.
    pub enum Fuse {
        NONE = 0,
        FIRST = 1,
        SECOND = 2,
    }
}

open_enum! {
    /// How the data and metadata pointers are to be read (PRP or SGL for Data Transfer).
    pub enum Psdt {
        PRP = 0,
        /// An SGL for data and an address for metadata. Fabrics use this for every command.
        SGL = 1,
        /// SGLs for both data and metadata.
        SGL_METADATA = 2,
    }
}

/// Which way a command's data moves, if it has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// No data, as for Flush.
    None,
    /// As for Write.
    HostToController,
    /// As for Read.
    ControllerToHost,
    /// Both ways, which fabrics do not support.
    Bidirectional,
}

impl Direction {
    /// Decodes the low two bits of an opcode or of a fabrics command type.
    #[inline]
    pub const fn from_opcode(opcode: u8) -> Self {
        match opcode & 0b11 {
            0b00 => Self::None,
            0b01 => Self::HostToController,
            0b10 => Self::ControllerToHost,
            _ => Self::Bidirectional,
        }
    }
}

layout! {
    /// A submission queue entry.
    ///
    /// Constructors leave the identifier and the data pointer for the queue to fill. An accessor
    /// for one command's field does not check the opcode.
    pub struct Command [64] {
        /// An admin or an NVM opcode, according to the queue.
        0 => pub opcode: u8,
        /// FUSE in bits 1:0 and PSDT in bits 7:6.
        1 => pub flags: u8,
        /// Command identifier, which the completion echoes.
        2 => pub cid: U16,
        /// The namespace, or a fabrics command's type in the low byte.
        4 => pub nsid: U32,
        8 => pub cdw2: U32,
        12 => pub cdw3: U32,
        /// Metadata pointer.
        16 => pub mptr: U64,
        /// Data pointer. [`Command::prp`] gives its other reading.
        24 => pub dptr: Sgl,
        40 => pub cdw10: U32,
        44 => pub cdw11: U32,
        48 => pub cdw12: U32,
        52 => pub cdw13: U32,
        56 => pub cdw14: U32,
        60 => pub cdw15: U32,
    }
}

const FUSE_MASK: u8 = 0b11;
const PSDT_SHIFT: u8 = 6;

impl Command {
    /// A command whose other fields are zero.
    #[inline]
    pub fn new(opcode: u8, nsid: Nsid) -> Self {
        Self { opcode, nsid: nsid.0.into(), ..Self::default() }
    }

    /// The namespace addressed.
    #[inline]
    pub fn nsid(&self) -> Nsid {
        Nsid(self.nsid.get())
    }

    /// Whether this is a fabrics command, on either kind of queue.
    #[inline]
    pub fn is_fabrics(&self) -> bool {
        self.opcode == AdminOpcode::FABRICS.0
    }

    /// The way that data would move. Some commands, such as Get Features, may still have none.
    #[inline]
    pub fn direction(&self) -> Direction {
        Direction::from_opcode(self.fabrics_type().map_or(self.opcode, |fctype| fctype.0))
    }

    /// This command's part in a fused operation.
    #[inline]
    pub fn fuse(&self) -> Fuse {
        Fuse(self.flags & FUSE_MASK)
    }

    /// Sets this command's part in a fused operation.
    #[inline]
    #[must_use]
    pub fn with_fuse(mut self, fuse: Fuse) -> Self {
        self.flags = (self.flags & !FUSE_MASK) | (fuse.0 & FUSE_MASK);
        self
    }

    /// Whether the data pointer holds PRPs or an SGL.
    #[inline]
    pub fn psdt(&self) -> Psdt {
        Psdt(self.flags >> PSDT_SHIFT)
    }

    /// Sets the data pointer to an SGL descriptor, and PSDT to match.
    #[inline]
    pub fn set_sgl(&mut self, sgl: Sgl) {
        self.set_dptr(Psdt::SGL, sgl);
    }

    /// The data pointer read as two PRP entries.
    #[inline]
    pub fn prp(&self) -> Prp {
        zerocopy::transmute!(self.dptr)
    }

    /// Sets the data pointer to two PRP entries, and PSDT to match.
    #[inline]
    pub fn set_prp(&mut self, prp1: u64, prp2: u64) {
        let prp = Prp { prp1: prp1.into(), prp2: prp2.into() };
        self.set_dptr(Psdt::PRP, zerocopy::transmute!(prp));
    }

    #[inline]
    pub(crate) fn set_dptr(&mut self, psdt: Psdt, dptr: Sgl) {
        self.flags = (self.flags & !(0b11 << PSDT_SHIFT)) | (psdt.0 << PSDT_SHIFT);
        self.dptr = dptr;
    }
}

/// Reads a 64-bit field that spans two dwords.
#[inline]
pub(crate) fn join(low: U32, high: U32) -> u64 {
    u64::from(low.get()) | (u64::from(high.get()) << 32)
}

/// Splits a 64-bit field into its low and high dwords.
#[inline]
pub(crate) fn split(value: u64) -> (U32, U32) {
    (U32::new(value as u32), U32::new((value >> 32) as u32))
}

/// Sets or clears the bits of `mask` in a dword.
#[inline]
pub(crate) fn set_flag(dword: &mut U32, mask: u32, on: bool) {
    dword.set(if on { dword.get() | mask } else { dword.get() & !mask });
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn fuse_and_data_pointer_kind_share_a_byte_without_clashing() {
        let mut command = Command::compare(Nsid(1), 0, 0).with_fuse(Fuse::FIRST);
        command.set_sgl(Sgl::transport(512));
        assert_eq!(command.flags, 0x41);
        assert_eq!(command.with_fuse(Fuse::SECOND).flags, 0x42);

        command.set_prp(0x1000, 0x2000);
        assert_eq!((command.fuse(), command.psdt()), (Fuse::FIRST, Psdt::PRP));
        assert_eq!(command.as_bytes()[24..40], *b"\0\x10\0\0\0\0\0\0\0\x20\0\0\0\0\0\0");
        assert_eq!(command.prp().prp2, 0x2000);
    }

    #[test]
    fn an_unknown_value_is_kept_and_shown() {
        let command = Command { flags: 0b11, ..Command::default() };
        assert_eq!(std::format!("{:?} {:?}", command.fuse(), command.psdt()), "Fuse(0x03) PRP");
    }
}
