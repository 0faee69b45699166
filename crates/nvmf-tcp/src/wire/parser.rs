//! Bytes to PDUs. It takes the stream in pieces of any size, and has no socket of its own.

use std::mem::offset_of;

use nvme_spec::tcp::{
    CommonHeader, DIGEST_LEN, FatalError, Framing, MAX_HEADER_LEN, MAX_TERM_DATA_LEN, PduType,
    flags,
};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use super::{Fault, crc32c};

/// One end's handling of the PDUs that it receives.
pub(crate) trait Sink {
    /// The digests that the two ends have agreed on so far.
    fn framing(&self) -> Framing;

    /// Whether a PDU of this known type may come now. It is asked as soon as the type is known.
    fn admit(&self, pdu_type: PduType) -> Result<(), Fault>;

    /// A header of its type's length, whose digest and framing are right. If `data_len` is not
    /// zero, `data` and then `data_done` follow.
    fn header(&mut self, pdu_type: PduType, header: &[u8], data_len: usize) -> Result<(), Fault>;

    /// Where the PDU's data goes, from byte `offset` of it on: at least one byte, and no more than
    /// the PDU has is used. `None` discards it.
    fn data(&mut self, offset: usize) -> Option<&mut [u8]>;

    /// All the data is in. `intact` is false if its digest was wrong.
    fn data_done(&mut self, intact: bool) -> Result<(), Fault>;
}

/// The header that [`Sink::header`] was given, as its type.
#[inline]
pub(crate) fn view<H: FromBytes + KnownLayout + Immutable>(header: &[u8]) -> &H {
    H::ref_from_bytes(header).expect("the parser has checked the length against the type")
}

#[derive(Clone, Copy)]
enum State {
    Header,
    Padding { left: usize },
    Data { done: usize },
    Digest { bytes: [u8; DIGEST_LEN], have: usize },
}

pub(super) struct Parser {
    state: State,
    /// A header that came in pieces, or the one that caused a fault.
    header: [u8; MAX_HEADER_LEN + DIGEST_LEN],
    have: usize,
    data_len: usize,
    /// The digest of the PDU's data so far, if it has one.
    digest: Option<u32>,
}

impl Parser {
    pub(super) fn new() -> Self {
        Self { state: State::Header, header: [0; _], have: 0, data_len: 0, digest: None }
    }

    /// The header that was at fault, as far as it had come.
    pub(super) fn offending_header(&self) -> &[u8] {
        &self.header[..self.have]
    }

    /// The length of the data in the latest PDU that had any.
    pub(super) fn last_data_len(&self) -> usize {
        self.data_len
    }

    pub(super) fn is_between_pdus(&self) -> bool {
        matches!(self.state, State::Header) && self.have == 0
    }

    /// Takes all of `bytes`, unless there is a fault. After one, it must not be fed again.
    pub(super) fn feed(&mut self, mut bytes: &[u8], sink: &mut impl Sink) -> Result<(), Fault> {
        while !bytes.is_empty() {
            bytes = &bytes[self.take(bytes, sink)?..];
        }
        Ok(())
    }

    /// As `feed`, but stops at data that has a place. Returns how many bytes it took.
    pub(super) fn feed_headers(
        &mut self,
        bytes: &[u8],
        sink: &mut impl Sink,
    ) -> Result<usize, Fault> {
        let mut used = 0;
        while used < bytes.len() && self.place(sink).is_none() {
            used += self.take(&bytes[used..], sink)?;
        }
        Ok(used)
    }

    /// Takes those of `bytes` that belong to one part of a PDU, and returns their number.
    #[inline(always)]
    fn take(&mut self, bytes: &[u8], sink: &mut impl Sink) -> Result<usize, Fault> {
        Ok(match &mut self.state {
            State::Header => self.take_header(bytes, sink)?,
            State::Padding { left } => {
                let used = bytes.len().min(*left);
                *left -= used;
                if *left == 0 {
                    self.state = State::Data { done: 0 };
                }
                used
            }
            &mut State::Data { done } => {
                let mut data = &bytes[..bytes.len().min(self.data_len - done)];
                if let Some(place) = sink.data(done) {
                    data = &data[..data.len().min(place.len())];
                    place[..data.len()].copy_from_slice(data);
                }
                self.digest = self.digest.map(|digest| crc32c(digest, data));
                self.advance(done + data.len(), sink)?;
                data.len()
            }
            State::Digest { bytes: digest, have } => {
                let used = bytes.len().min(DIGEST_LEN - *have);
                digest[*have..][..used].copy_from_slice(&bytes[..used]);
                *have += used;
                if *have == DIGEST_LEN {
                    let intact = self.digest == Some(u32::from_le_bytes(*digest));
                    self.state = State::Header;
                    sink.data_done(intact)?;
                }
                used
            }
        })
    }

    /// The length of the digest that follows, if `count` more bytes end the PDU's data.
    pub(super) fn digest_after(&self, count: usize) -> Option<usize> {
        matches!(self.state, State::Data { done } if done + count == self.data_len)
            .then_some(if self.digest.is_some() { DIGEST_LEN } else { 0 })
    }

    /// Where the stream's next bytes belong, if they are data. See `placed`.
    pub(super) fn place<'a>(&self, sink: &'a mut impl Sink) -> Option<&'a mut [u8]> {
        let State::Data { done } = self.state else { return None };
        let place = sink.data(done)?;
        let len = place.len().min(self.data_len - done);
        Some(&mut place[..len])
    }

    /// The caller has put `count` bytes where `place` said.
    pub(super) fn placed(&mut self, count: usize, sink: &mut impl Sink) -> Result<(), Fault> {
        let State::Data { done } = self.state else { return Ok(()) };
        if let (Some(digest), Some(place)) = (self.digest, sink.data(done)) {
            self.digest = Some(crc32c(digest, &place[..count]));
        }
        self.advance(done + count, sink)
    }

    #[inline]
    fn advance(&mut self, done: usize, sink: &mut impl Sink) -> Result<(), Fault> {
        if done < self.data_len {
            self.state = State::Data { done };
        } else if self.digest.is_some() {
            self.state = State::Digest { bytes: [0; DIGEST_LEN], have: 0 };
        } else {
            self.state = State::Header;
            sink.data_done(true)?;
        }
        Ok(())
    }

    /// Returns how many of `bytes` it used.
    #[inline]
    fn take_header(&mut self, bytes: &[u8], sink: &mut impl Sink) -> Result<usize, Fault> {
        let before = self.have;
        if before == 0 {
            match self.parse(bytes, sink) {
                Ok(Some(len)) => return Ok(len),
                Ok(None) => self.keep(bytes),
                Err(fault) => {
                    self.keep(bytes);
                    return Err(self.trim_for(fault));
                }
            }
            return Ok(bytes.len());
        }
        self.keep(bytes);
        let header = self.header;
        match self.parse(&header[..self.have], sink).map_err(|fault| self.trim_for(fault))? {
            Some(len) => {
                self.have = 0;
                Ok(len - before)
            }
            None => Ok(bytes.len()),
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        let count = bytes.len().min(self.header.len() - self.have);
        self.header[self.have..][..count].copy_from_slice(&bytes[..count]);
        self.have += count;
    }

    /// Keeps what follows the header, which may be a user's data, out of the report.
    #[cold]
    fn trim_for(&mut self, fault: Fault) -> Fault {
        let len = PduType(self.header[0]).header_len().unwrap_or(CommonHeader::SIZE);
        self.have = self.have.min(len);
        fault
    }

    /// Acts on the header that `bytes` start with and returns its length, if all of it is there.
    #[inline]
    fn parse(&mut self, bytes: &[u8], sink: &mut impl Sink) -> Result<Option<usize>, Fault> {
        let Ok((common, _)) = CommonHeader::ref_from_prefix(bytes) else { return Ok(None) };
        let pdu_type = common.pdu_type;
        let Some(header_len) = pdu_type.header_len() else {
            return Err(Fault::field(offset_of!(CommonHeader, pdu_type), "unknown PDU type"));
        };
        sink.admit(pdu_type)?;
        if usize::from(common.hlen) != header_len {
            return Err(Fault::field(offset_of!(CommonHeader, hlen), "HLEN is wrong for the type"));
        }
        let framing = match pdu_type {
            PduType::IC_REQ | PduType::IC_RESP | PduType::H2C_TERM_REQ | PduType::C2H_TERM_REQ => {
                Framing::default()
            }
            _ => sink.framing(),
        };
        if (common.flags & flags::HDGST != 0) != framing.header_digest() {
            return Err(Fault::field(offset_of!(CommonHeader, flags), "HDGSTF is not as agreed"));
        }
        let len = header_len + if framing.header_digest() { DIGEST_LEN } else { 0 };
        if (common.plen.get() as usize) < len {
            return Err(Fault::field(
                offset_of!(CommonHeader, plen),
                "PLEN is less than the header",
            ));
        }
        let Some((header, digest)) = bytes.get(..len).map(|all| all.split_at(header_len)) else {
            return Ok(None);
        };
        if let Ok(digest) = digest.try_into().map(u32::from_le_bytes)
            && digest != crc32c(0, header)
        {
            let fault = Fault::new(FatalError::HEADER_DIGEST_ERROR, "the header is damaged");
            return Err(Fault { information: digest, ..fault });
        }
        let (padding, data_len) = data_extent(common, len, framing)?;
        sink.header(pdu_type, header, data_len)?;
        if data_len > 0 {
            self.data_len = data_len;
            self.digest = framing.data_digest().then_some(0);
            self.state = match padding {
                0 => State::Data { done: 0 },
                left => State::Padding { left },
            };
        }
        Ok(Some(len))
    }
}

/// The padding and the data that follow a header which, with its digest, is `len` bytes.
#[inline]
fn data_extent(
    common: &CommonHeader,
    len: usize,
    framing: Framing,
) -> Result<(usize, usize), Fault> {
    let (pdo, plen) = (usize::from(common.pdo), common.plen.get() as usize);
    let bad_plen = |what| Err(Fault::field(offset_of!(CommonHeader, plen), what));
    match common.pdu_type {
        _ if plen == len => Ok((0, 0)),
        // Its data is never padded, whatever PDO says.
        PduType::H2C_TERM_REQ | PduType::C2H_TERM_REQ if plen - len <= MAX_TERM_DATA_LEN => {
            Ok((0, plen - len))
        }
        PduType::CAPSULE_CMD | PduType::H2C_DATA | PduType::C2H_DATA => {
            let digest_len = if framing.data_digest() { DIGEST_LEN } else { 0 };
            if (common.flags & flags::DDGST != 0) != framing.data_digest() {
                Err(Fault::field(offset_of!(CommonHeader, flags), "DDGSTF is not as agreed"))
            } else if pdo < len {
                Err(Fault::field(offset_of!(CommonHeader, pdo), "PDO points into the header"))
            } else if plen <= pdo + digest_len {
                bad_plen("PLEN leaves no room for data")
            } else {
                Ok((pdo - len, plen - pdo - digest_len))
            }
        }
        _ => bad_plen("PLEN is too large for the type"),
    }
}
