//! The protocol data units (PDUs) of NVMe/TCP.
//!
//! A PDU is a header, a header digest, padding, data and a data digest; all but the first are
//! optional. Constructors fill in the lengths and digest flags; the caller computes the digests.

use core::fmt;

use crate::{Command, Completion, U16, U32};

/// The only PDU format version.
pub const PFV: u16 = 0;
/// The size of a digest, which is a little-endian CRC32C.
pub const DIGEST_LEN: usize = 4;
/// The size of the longest header.
pub const MAX_HEADER_LEN: usize = 128;
/// The highest HPDA or CPDA, which aligns data to 128 bytes.
pub const MAX_PDA_Z: u8 = 31;
/// The least that a controller may offer as MAXH2CDATA.
pub const MIN_MAXH2CDATA: u32 = 4096;
/// The in-capsule data that an admin or fabrics command may carry, whatever IOCCSZ says.
pub const ADMIN_IN_CAPSULE_LEN: usize = 8192;
/// The most bytes of the offending header that a termination request quotes.
pub const MAX_TERM_DATA_LEN: usize = 128;

open_enum! {
    /// A PDU's type. Hosts send the even ones and controllers the odd.
    pub enum PduType {
        IC_REQ = 0x00,
        IC_RESP = 0x01,
        H2C_TERM_REQ = 0x02,
        C2H_TERM_REQ = 0x03,
        CAPSULE_CMD = 0x04,
        CAPSULE_RESP = 0x05,
        H2C_DATA = 0x06,
        C2H_DATA = 0x07,
        R2T = 0x09,
    }
}

impl PduType {
    /// The HLEN that this type must have, or `None` for an unknown type.
    #[inline]
    pub const fn header_len(self) -> Option<usize> {
        Some(match self {
            Self::IC_REQ => IcReq::SIZE,
            Self::IC_RESP => IcResp::SIZE,
            Self::H2C_TERM_REQ | Self::C2H_TERM_REQ => TermReq::SIZE,
            Self::CAPSULE_CMD => CapsuleCmd::SIZE,
            Self::CAPSULE_RESP => CapsuleResp::SIZE,
            Self::H2C_DATA | Self::C2H_DATA => DataHeader::SIZE,
            Self::R2T => R2t::SIZE,
            _ => return None,
        })
    }
}

masks! {
    /// The common header's flags.
    pub mod flags: u8 {
        /// A digest follows the header.
        HDGST = 1 << 0,
        /// A digest follows the data.
        DDGST = 1 << 1,
        /// The last data PDU of a read, or of the answer to one R2T.
        LAST_PDU = 1 << 2,
        /// With `LAST_PDU` on C2HData: the command succeeded, and no response follows.
        SUCCESS = 1 << 3,
    }
}

masks! {
    /// The digests that a connection uses.
    pub mod dgst: u8 {
        HEADER = 1 << 0,
        DATA = 1 << 1,
    }
}

/// What the handshake settled about the PDUs that one side sends. The default adds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Framing {
    header_digest: bool,
    data_digest: bool,
    pda_z: u8,
}

impl Framing {
    /// Takes the agreed [`dgst`] bits and the *receiver's* HPDA or CPDA, or gives `None` if that is
    /// over [`MAX_PDA_Z`].
    pub fn new(digests: u8, pda_z: u8) -> Option<Self> {
        (pda_z <= MAX_PDA_Z).then_some(Self {
            header_digest: digests & dgst::HEADER != 0,
            data_digest: digests & dgst::DATA != 0,
            pda_z,
        })
    }

    /// Whether headers have a digest.
    #[inline]
    pub fn header_digest(self) -> bool {
        self.header_digest
    }

    /// Whether data has a digest.
    #[inline]
    pub fn data_digest(self) -> bool {
        self.data_digest
    }

    #[inline]
    fn header(self, pdu_type: PduType, hlen: usize, data_len: u32) -> CommonHeader {
        let (mut flags, mut pdo, mut plen) = (0, 0, hlen as u32);
        if self.header_digest {
            flags |= flags::HDGST;
            plen += DIGEST_LEN as u32;
        }
        if data_len != 0 {
            // Headers before data end by byte 76 and alignment is at most 128, so PDO fits a byte.
            if self.pda_z != 0 {
                plen = plen.next_multiple_of((u32::from(self.pda_z) + 1) * 4);
            }
            pdo = plen as u8;
            if self.data_digest {
                flags |= flags::DDGST;
                plen += DIGEST_LEN as u32;
            }
            plen = plen.checked_add(data_len).expect("a sender splits data into PDUs under 4 GiB");
        }
        CommonHeader { pdu_type, flags, hlen: hlen as u8, pdo, plen: plen.into() }
    }
}

layout! {
    /// The start of every PDU.
    pub struct CommonHeader [8] {
        0 => pub pdu_type: PduType,
        /// See [`flags`].
        1 => pub flags: u8,
        /// The header's length, without its digest.
        2 => pub hlen: u8,
        /// Where the data starts in the PDU, or zero if there is none.
        3 => pub pdo: u8,
        /// The whole PDU's length.
        4 => pub plen: U32,
    }
}

layout! {
    /// Initialize Connection Request: the host's first PDU.
    pub struct IcReq [128] {
        0 => pub header: CommonHeader,
        /// See [`PFV`].
        8 => pub pfv: U16,
        /// The alignment that the host needs of data in a PDU, in dwords.
        10 => pub hpda_z: u8,
        /// The [`dgst`] bits asked for.
        11 => pub dgst: u8,
        /// The most R2Ts outstanding for one command.
        12 => pub maxr2t_z: U32,
        16 => pub rsvd16: [u8; 112],
    }
}

impl IcReq {
    /// A request that needs no alignment.
    pub fn new(dgst: u8, maxr2t_z: u32) -> Self {
        let header = Framing::default().header(PduType::IC_REQ, Self::SIZE, 0);
        Self { header, pfv: PFV.into(), dgst, maxr2t_z: maxr2t_z.into(), ..Self::default() }
    }
}

layout! {
    /// Initialize Connection Response: the controller's first PDU.
    pub struct IcResp [128] {
        0 => pub header: CommonHeader,
        /// See [`PFV`].
        8 => pub pfv: U16,
        /// The alignment that the controller needs of data in a PDU, in dwords.
        10 => pub cpda_z: u8,
        /// The [`dgst`] bits granted.
        11 => pub dgst: u8,
        /// The most data in one H2CData, in bytes: a multiple of 4, from [`MIN_MAXH2CDATA`].
        12 => pub maxh2cdata: U32,
        16 => pub rsvd16: [u8; 112],
    }
}

impl IcResp {
    /// A response that needs no alignment.
    pub fn new(dgst: u8, maxh2cdata: u32) -> Self {
        let header = Framing::default().header(PduType::IC_RESP, Self::SIZE, 0);
        Self { header, pfv: PFV.into(), dgst, maxh2cdata: maxh2cdata.into(), ..Self::default() }
    }
}

layout! {
    /// The header of a command capsule.
    pub struct CapsuleCmd [72] {
        0 => pub header: CommonHeader,
        8 => pub command: Command,
    }
}

impl CapsuleCmd {
    /// The header for `command` with `data_len` bytes of in-capsule data.
    ///
    /// # Panics
    /// If the PDU would reach 4 GiB.
    #[inline]
    pub fn new(framing: Framing, command: Command, data_len: u32) -> Self {
        Self { header: framing.header(PduType::CAPSULE_CMD, Self::SIZE, data_len), command }
    }
}

layout! {
    /// A response capsule.
    pub struct CapsuleResp [24] {
        0 => pub header: CommonHeader,
        8 => pub completion: Completion,
    }
}

impl CapsuleResp {
    /// The capsule for `completion`.
    #[inline]
    pub fn new(framing: Framing, completion: Completion) -> Self {
        Self { header: framing.header(PduType::CAPSULE_RESP, Self::SIZE, 0), completion }
    }
}

layout! {
    /// The header of H2CData or C2HData.
    pub struct DataHeader [24] {
        0 => pub header: CommonHeader,
        /// The command's identifier.
        8 => pub cccid: U16,
        /// The tag of the R2T answered. Reserved in C2HData.
        10 => pub ttag: U16,
        /// Where this data lies in the command's.
        12 => pub datao: U32,
        /// This data's length.
        16 => pub datal: U32,
        20 => pub rsvd20: [u8; 4],
    }
}

impl DataHeader {
    /// An H2CData header. `flags` is zero or `LAST_PDU`.
    ///
    /// # Panics
    /// If the PDU would reach 4 GiB.
    #[inline]
    pub fn h2c(framing: Framing, cccid: u16, ttag: u16, datao: u32, datal: u32, flags: u8) -> Self {
        let mut pdu = Self::c2h(framing, cccid, datao, datal, flags);
        pdu.header.pdu_type = PduType::H2C_DATA;
        pdu.ttag.set(ttag);
        pdu
    }

    /// A C2HData header. `flags` is zero, `LAST_PDU`, or that with `SUCCESS`.
    ///
    /// # Panics
    /// If the PDU would reach 4 GiB.
    #[inline]
    pub fn c2h(framing: Framing, cccid: u16, datao: u32, datal: u32, flags: u8) -> Self {
        let mut header = framing.header(PduType::C2H_DATA, Self::SIZE, datal);
        header.flags |= flags;
        Self {
            header,
            cccid: cccid.into(),
            datao: datao.into(),
            datal: datal.into(),
            ..Self::default()
        }
    }
}

layout! {
    /// Ready to Transfer: the controller asks for part of a command's data.
    pub struct R2t [24] {
        0 => pub header: CommonHeader,
        /// The command's identifier.
        8 => pub cccid: U16,
        /// The controller's tag, which the host echoes.
        10 => pub ttag: U16,
        /// Where the wanted data lies in the command's.
        12 => pub r2to: U32,
        /// The wanted data's length.
        16 => pub r2tl: U32,
        20 => pub rsvd20: [u8; 4],
    }
}

impl R2t {
    /// Asks for `r2tl` bytes from offset `r2to`.
    #[inline]
    pub fn new(framing: Framing, cccid: u16, ttag: u16, r2to: u32, r2tl: u32) -> Self {
        Self {
            header: framing.header(PduType::R2T, Self::SIZE, 0),
            cccid: cccid.into(),
            ttag: ttag.into(),
            r2to: r2to.into(),
            r2tl: r2tl.into(),
            rsvd20: [0; 4],
        }
    }
}

layout! {
    /// The header of H2CTermReq or C2HTermReq. The offending header follows, without digests.
    pub struct TermReq [24] {
        0 => pub header: CommonHeader,
        /// See [`FatalError`].
        8 => pub fes: U16,
        /// The offending field's byte offset, or the header digest that was received.
        10 => pub fei: U32,
        14 => pub rsvd14: [u8; 10],
    }
}

impl TermReq {
    /// A request of either type, and the part of the `offending` header to send after it.
    pub fn new(pdu_type: PduType, error: FatalError, fei: u32, offending: &[u8]) -> (Self, &[u8]) {
        let quoted = &offending[..offending.len().min(MAX_TERM_DATA_LEN)];
        // PDO is reserved here, although data follows.
        let header = CommonHeader {
            pdo: 0,
            ..Framing::default().header(pdu_type, Self::SIZE, quoted.len() as u32)
        };
        (Self { header, fes: error.0.into(), fei: fei.into(), ..Self::default() }, quoted)
    }

    /// Why the connection is ending.
    pub fn error(&self) -> FatalError {
        FatalError(self.fes.get())
    }
}

/// A termination request's fatal error status (FES).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FatalError(pub u16);

impl FatalError {
    /// FEI holds the field's offset.
    pub const INVALID_HEADER_FIELD: Self = Self(1);
    /// The PDU is not allowed at this point.
    pub const SEQUENCE_ERROR: Self = Self(2);
    /// FEI holds the digest that was received.
    pub const HEADER_DIGEST_ERROR: Self = Self(3);
    /// Data lies outside the command's, or outside the R2T's.
    pub const DATA_OUT_OF_RANGE: Self = Self(4);
    /// From a controller, MAXH2CDATA was exceeded; from a host, MAXR2T.
    pub const LIMIT_EXCEEDED: Self = Self(5);
    /// FEI holds the field's offset.
    pub const UNSUPPORTED_PARAMETER: Self = Self(6);
}

impl fmt::Display for FatalError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::INVALID_HEADER_FIELD => "a PDU header has an invalid field",
            Self::SEQUENCE_ERROR => "a PDU came out of sequence",
            Self::HEADER_DIGEST_ERROR => "a PDU header does not match its digest",
            Self::DATA_OUT_OF_RANGE => "data lies outside the requested range",
            Self::LIMIT_EXCEEDED => "the agreed limit on data length or R2Ts was exceeded",
            Self::UNSUPPORTED_PARAMETER => "a parameter is not supported",
            Self(other) => return write!(f, "unknown fatal error {other:#06x}"),
        })
    }
}

impl fmt::Debug for FatalError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FatalError({}: {self})", self.0)
    }
}

#[cfg(test)]
mod tests;
