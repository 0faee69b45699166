//! What the target does with each PDU from a host.

use std::mem::offset_of;

use nvme_spec::tcp::{
    CapsuleCmd, DataHeader, FatalError, Framing, IcReq, IcResp, PFV, PduType, TermReq, dgst, flags,
};
use nvme_spec::{Command, SglKind, Status};
use nvmf_target::internal::{Data, MAX_TRANSFER, Overrun, Payload};

use super::endpoint::{Endpoint, Fetch, Incoming};
use crate::wire::{Fault, Sink, view};

impl Endpoint {
    pub(super) fn initialize(&mut self, request: &IcReq) -> Result<(), Fault> {
        if request.pfv != PFV {
            let fault =
                Fault::new(FatalError::UNSUPPORTED_PARAMETER, "the PDU format version is not 0");
            return Err(Fault { information: offset_of!(IcReq, pfv) as u32, ..fault });
        }
        let digests = request.dgst & (dgst::HEADER | dgst::DATA);
        let framing = Framing::new(digests, request.hpda_z);
        self.framing =
            Some(framing.ok_or(Fault::field(offset_of!(IcReq, hpda_z), "HPDA is above 31"))?);
        self.sender.push(&IcResp::new(digests, MAX_TRANSFER as u32));
        Ok(())
    }

    #[inline]
    fn capsule(&mut self, command: &Command, data_len: usize) -> Result<(), Fault> {
        if data_len == 0 {
            return self.deliver(command, described(command, None));
        }
        let too_long =
            Fault::new(FatalError::LIMIT_EXCEEDED, "the capsule has more data than it may");
        self.incoming = Incoming::Capsule(
            *command,
            self.queue.inline_buffer(command, data_len).ok_or(too_long)?,
        );
        Ok(())
    }

    #[inline]
    fn deliver(&mut self, command: &Command, data: Data) -> Result<(), Fault> {
        let overrun = |Overrun| {
            Fault::new(FatalError::SEQUENCE_ERROR, "there are more commands than the queue holds")
        };
        self.queue.receive(command, data).map_err(overrun)
    }

    fn requested_data(&mut self, header: &DataHeader, len: usize) -> Result<(), Fault> {
        let tag = header.ttag.get();
        let Some(Some(fetch)) = self.fetches.get(usize::from(tag)) else {
            return Err(Fault::field(offset_of!(DataHeader, ttag), "no R2T has this transfer tag"));
        };
        let end = header.datao.get() as usize + len;
        if header.cccid != fetch.cid {
            Err(Fault::field(offset_of!(DataHeader, cccid), "the R2T was for another command"))
        } else if len == 0 || header.datal.get() as usize != len {
            Err(Fault::field(
                offset_of!(DataHeader, datal),
                "DATAL is zero, or disagrees with PLEN",
            ))
        } else if end > fetch.payload.len() {
            Err(Fault::new(FatalError::DATA_OUT_OF_RANGE, "the data goes past the R2T's end"))
        } else if header.datao.get() as usize != fetch.received {
            Err(Fault::field(offset_of!(DataHeader, datao), "the data is out of order"))
        } else if header.header.flags & flags::LAST_PDU != 0 && end < fetch.payload.len() {
            Err(Fault::field(
                offset_of!(DataHeader, header.flags),
                "LAST_PDU is set before the end",
            ))
        } else {
            self.incoming = Incoming::Fetch { tag, len };
            Ok(())
        }
    }
}

/// Follows `command`'s SGL, into `inline` if its capsule had data.
#[inline]
fn described(command: &Command, inline: Option<Payload>) -> Data {
    let (offset, len) = (command.dptr.address.get(), command.dptr.length() as usize);
    match (command.dptr.kind, inline) {
        (SglKind::TRANSPORT, None) => Data::Remote(len),
        (SglKind::IN_CAPSULE, Some(payload)) if offset == 0 && len == payload.len() => {
            Data::Inline(payload)
        }
        (SglKind::IN_CAPSULE, Some(mut payload)) => match payload.get(offset as usize..) {
            None => Data::Invalid(Status::INVALID_SGL_OFFSET),
            Some(rest) if rest.len() < len => Data::Invalid(Status::INVALID_SGL_LENGTH),
            Some(_) => {
                payload.keep(offset as usize..offset as usize + len);
                Data::Inline(payload)
            }
        },
        (SglKind::IN_CAPSULE, None) => Data::Invalid(Status::INVALID_SGL_LENGTH),
        _ => Data::Invalid(Status::INVALID_SGL_TYPE),
    }
}

impl Sink for Endpoint {
    #[inline]
    fn framing(&self) -> Framing {
        self.framing.unwrap_or_default()
    }

    #[inline]
    fn admit(&self, pdu_type: PduType) -> Result<(), Fault> {
        match (pdu_type, self.framing) {
            (PduType::CAPSULE_CMD | PduType::H2C_DATA, Some(_))
            | (PduType::IC_REQ, None)
            | (PduType::H2C_TERM_REQ, _) => Ok(()),
            (PduType::CAPSULE_CMD | PduType::H2C_DATA | PduType::IC_REQ, _) => Err(Fault::new(
                FatalError::SEQUENCE_ERROR,
                "an ICReq must come first, and only once",
            )),
            _ => Err(Fault::field(0, "only a controller sends this type of PDU")),
        }
    }

    #[inline]
    fn header(&mut self, pdu_type: PduType, header: &[u8], data_len: usize) -> Result<(), Fault> {
        self.receiving_since = None;
        match pdu_type {
            PduType::CAPSULE_CMD => self.capsule(&view::<CapsuleCmd>(header).command, data_len),
            PduType::H2C_DATA => self.requested_data(view(header), data_len),
            PduType::IC_REQ => self.initialize(view(header)),
            _ => {
                // The fault only stops the parser: a termination request gets no answer.
                let error = *self.terminated.insert(view::<TermReq>(header).error());
                Err(Fault::new(error, "the host has ended the connection"))
            }
        }
    }

    #[inline]
    fn data(&mut self, offset: usize) -> Option<&mut [u8]> {
        self.progress.receiving = offset;
        match &mut self.incoming {
            Incoming::Capsule(_, payload) => Some(&mut payload[offset..]),
            Incoming::Fetch { tag, .. } => {
                let fetch = self.fetches[usize::from(*tag)].as_mut()?;
                Some(&mut fetch.payload[fetch.received + offset..])
            }
            Incoming::Nobody => None,
        }
    }

    #[inline]
    fn data_done(&mut self, intact: bool) -> Result<(), Fault> {
        const DAMAGED: Status = Status::TRANSIENT_TRANSPORT_ERROR;
        match std::mem::replace(&mut self.incoming, Incoming::Nobody) {
            Incoming::Capsule(command, payload) if intact => {
                self.progress.end_pdu(payload.len());
                self.deliver(&command, described(&command, Some(payload)))
            }
            Incoming::Capsule(command, payload) => {
                self.progress.end_pdu(payload.len());
                self.deliver(&command, Data::Invalid(DAMAGED))
            }
            Incoming::Fetch { tag, len } => {
                self.progress.end_pdu(len);
                // A damaged transfer fails only after the rest of it, which the host will send anyway.
                let finished = self.fetches[usize::from(tag)].take_if(|fetch| {
                    fetch.received += len;
                    fetch.intact &= intact;
                    fetch.received == fetch.payload.len()
                });
                if let Some(Fetch { payload, intact, .. }) = finished {
                    self.fetch_count -= 1;
                    self.queue.fetched(tag, if intact { Ok(payload) } else { Err(DAMAGED) });
                }
                Ok(())
            }
            Incoming::Nobody => Ok(()),
        }
    }
}
