//! What the host does with each PDU from the target.

use std::mem::offset_of;

use nvme_host::internal::Tag;
use nvme_spec::tcp::{
    CapsuleResp, CommonHeader, DataHeader, FatalError, Framing, IcResp, MIN_MAXH2CDATA, PFV,
    PduType, TermReq, flags,
};
use nvme_spec::{Completion, Status};

use super::transfers::Transfers;
use crate::wire::{Fault, Sender, Sink, view};

/// What the two ends have agreed on.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) framing: Framing,
    max_h2c_data: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// The ICResp is still to come.
    Greeting,
    Open(Terms),
    /// The target has sent a termination request.
    Terminated(FatalError),
}

/// The C2HData PDU whose data is arriving.
#[derive(Clone, Copy)]
struct Arrival {
    tag: Tag,
    cid: u16,
    offset: usize,
    /// It stands for a successful response too.
    concludes: bool,
}

pub(super) struct Session {
    pub(super) stage: Stage,
    digests: u8,
    arrival: Option<Arrival>,
}

impl Session {
    pub(super) fn new(digests: u8) -> Self {
        Self { stage: Stage::Greeting, digests, arrival: None }
    }

    fn agree(&self, response: &IcResp) -> Result<Terms, Fault> {
        let unsupported = |offset, what| Fault {
            error: FatalError::UNSUPPORTED_PARAMETER,
            ..Fault::field(offset, what)
        };
        if response.pfv != PFV {
            let what = "the target speaks another version of NVMe/TCP";
            return Err(unsupported(offset_of!(IcResp, pfv), what));
        }
        if response.dgst != self.digests {
            let what = "the target does not agree to the digests that the host asked for";
            return Err(unsupported(offset_of!(IcResp, dgst), what));
        }
        let max_h2c_data = response.maxh2cdata.get() & !3;
        if max_h2c_data < MIN_MAXH2CDATA {
            let what = "the target takes less than 4 KiB in a PDU (MAXH2CDATA)";
            return Err(Fault::field(offset_of!(IcResp, maxh2cdata), what));
        }
        let what = "the target asks for an alignment of over 128 bytes (CPDA)";
        let framing = Framing::new(self.digests, response.cpda_z)
            .ok_or(Fault::field(offset_of!(IcResp, cpda_z), what))?;
        Ok(Terms { framing, max_h2c_data })
    }
}

pub(super) struct Inbound<'a> {
    pub(super) session: &'a mut Session,
    pub(super) sender: &'a mut Sender<Tag>,
    pub(super) transfers: Transfers<'a>,
}

impl Inbound<'_> {
    #[inline]
    fn begin_data(&mut self, pdu: &DataHeader, data_len: usize) -> Result<(), Fault> {
        if pdu.datal.get() as usize != data_len {
            return Err(Fault::field(offset_of!(DataHeader, datal), "DATAL disagrees with PLEN"));
        }
        // SUCCESS is for hosts that turned flow control off, but SPDK sets it for any.
        let concludes = pdu.header.flags & flags::SUCCESS != 0;
        if concludes && pdu.header.flags & flags::LAST_PDU == 0 {
            return Err(Fault::field(offset_of!(CommonHeader, flags), "SUCCESS is without LAST"));
        }
        let (tag, offset) = (self.transfers.expect_data(pdu)?, pdu.datao.get() as usize);
        self.session.arrival = Some(Arrival { tag, cid: pdu.cccid.get(), offset, concludes });
        Ok(())
    }
}

impl Sink for Inbound<'_> {
    #[inline]
    fn framing(&self) -> Framing {
        match self.session.stage {
            Stage::Open(terms) => terms.framing,
            _ => Framing::default(),
        }
    }

    #[inline]
    fn admit(&self, pdu_type: PduType) -> Result<(), Fault> {
        match (pdu_type, self.session.stage) {
            (PduType::CAPSULE_RESP | PduType::C2H_DATA | PduType::R2T, Stage::Open(_))
            | (PduType::IC_RESP, Stage::Greeting)
            | (PduType::C2H_TERM_REQ, _) => Ok(()),
            (PduType::CAPSULE_RESP | PduType::C2H_DATA | PduType::R2T | PduType::IC_RESP, _) => {
                Err(Fault::new(FatalError::SEQUENCE_ERROR, "ICResp comes first, and only once"))
            }
            _ => Err(Fault::field(offset_of!(CommonHeader, pdu_type), "only hosts send this type")),
        }
    }

    #[inline]
    fn header(&mut self, pdu_type: PduType, header: &[u8], data_len: usize) -> Result<(), Fault> {
        match (pdu_type, self.session.stage) {
            (PduType::C2H_DATA, _) => self.begin_data(view(header), data_len),
            (PduType::CAPSULE_RESP, _) => {
                const CID: usize = offset_of!(CapsuleResp, completion.cid);
                let completion = view::<CapsuleResp>(header).completion;
                let tag = self.transfers.find(completion.cid.get(), CID)?;
                self.transfers.conclude(tag, completion)
            }
            (PduType::R2T, Stage::Open(terms)) => {
                self.transfers.answer(view(header), self.sender, terms.framing, terms.max_h2c_data)
            }
            (PduType::IC_RESP, _) => {
                self.session.stage = Stage::Open(self.session.agree(view(header))?);
                Ok(())
            }
            // Only a termination request is left, and a fault is the way to stop the parser.
            _ => {
                let reason = view::<TermReq>(header).error();
                self.session.stage = Stage::Terminated(reason);
                Err(Fault::new(reason, "the target says so"))
            }
        }
    }

    #[inline]
    fn data(&mut self, offset: usize) -> Option<&mut [u8]> {
        let arrival = self.session.arrival?;
        self.transfers.queue.destination(arrival.tag, arrival.offset + offset)
    }

    #[inline]
    fn data_done(&mut self, intact: bool) -> Result<(), Fault> {
        let Some(Arrival { tag, cid, concludes, .. }) = self.session.arrival.take() else {
            return Ok(());
        };
        if !intact {
            self.transfers.mark_damaged(tag);
        }
        match concludes {
            true => self.transfers.conclude(tag, Completion::new(cid, Status::SUCCESS)),
            false => Ok(()),
        }
    }
}
