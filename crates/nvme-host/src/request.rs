//! What a queue carries: a disk's requests as commands, and the host's own commands.

use std::cell::Cell;
use std::rc::Rc;

use bdev_core::{Io, IoError, Op};
use nvme_spec::{AdminOpcode, Command, Completion, DsmRange, Status};
use zerocopy::IntoBytes;

use crate::queue_set::Path;

/// How often a command is repeated, for whatever reasons.
pub(crate) const MAX_RETRIES: u8 = 5;

pub(crate) struct IoRequest {
    pub(crate) io: Io,
    pub(crate) path: Rc<Path>,
    pub(crate) retries: u8,
}

impl IoRequest {
    /// The core has held the request to the limits in the disk's `BdevInfo`, so its length fits.
    #[inline]
    fn command(&self, range: &mut DsmRange) -> (Command, u32) {
        let (io, nsid) = (&self.io, self.path.nsid);
        let (lba, blocks_z, len) = (io.lba(), io.blocks().wrapping_sub(1) as u16, io.data_len());
        match io.op() {
            Op::Read => (Command::read(nsid, lba, blocks_z), len as u32),
            Op::Write => (Command::write(nsid, lba, blocks_z).with_fua(io.fua()), len as u32),
            Op::Compare => (Command::compare(nsid, lba, blocks_z), len as u32),
            Op::Flush => (Command::flush(nsid), 0),
            Op::WriteZeroes => {
                let deallocate = io.may_unmap() && self.path.zeroes_deallocate;
                let command = Command::write_zeroes(nsid, lba, blocks_z);
                (command.with_fua(io.fua()).with_deac(deallocate), 0)
            }
            Op::Unmap => {
                *range = DsmRange::new(lba, io.blocks() as u32);
                (Command::deallocate(nsid, 0), DsmRange::SIZE as u32)
            }
            op => unreachable!("a namespace does not offer {op:?}"),
        }
    }

    /// Whether it may be tried again, which is then counted.
    pub(crate) fn spend_retry(&mut self) -> bool {
        self.retries += 1;
        self.retries <= MAX_RETRIES
    }
}

/// What a failed command means to a disk's user. All but `Nvme` are answers that would not change.
pub(crate) fn io_error(status: Status) -> IoError {
    match status.code() {
        Status::COMPARE_FAILURE => IoError::Miscompare,
        Status::LBA_OUT_OF_RANGE => IoError::OutOfRange,
        Status::CAPACITY_EXCEEDED => IoError::NoSpace,
        Status::NAMESPACE_WRITE_PROTECTED | Status::WRITE_TO_READ_ONLY_RANGE => IoError::ReadOnly,
        _ => IoError::Nvme(u16::from_le_bytes([status.sc(), status.sct().0])),
    }
}

pub(crate) struct Reply {
    pub(crate) completion: Completion,
    pub(crate) data: Vec<u8>,
}

/// An admin or fabrics command.
pub(crate) struct ControlRequest {
    pub(crate) command: Command,
    /// What it sends, or room for what it receives.
    pub(crate) data: Vec<u8>,
    pub(crate) reply: Rc<Cell<Option<Reply>>>,
}

pub(crate) enum Request {
    Io(IoRequest),
    Control(Box<ControlRequest>),
}

impl Request {
    /// The command and the length of its data. A deallocation's data is put in `range`.
    #[inline]
    pub(crate) fn command(&self, range: &mut DsmRange) -> (Command, u32) {
        match self {
            Self::Io(request) => request.command(range),
            Self::Control(request) => (request.command, request.data.len() as u32),
        }
    }

    /// An event request is answered only when there is an event.
    pub(crate) fn can_time_out(&self) -> bool {
        !matches!(self, Self::Control(request)
            if request.command.admin_opcode() == AdminOpcode::ASYNC_EVENT_REQUEST)
    }

    #[inline]
    pub(crate) fn source<'a>(&'a self, range: &'a DsmRange, mut offset: usize) -> Option<&'a [u8]> {
        match self {
            Self::Control(request) => request.data.get(offset..),
            Self::Io(request) if request.io.op() == Op::Unmap => range.as_bytes().get(offset..),
            Self::Io(request) => request.io.segments().find_map(|segment| {
                let found = (offset < segment.len()).then(|| &segment[offset..]);
                offset = offset.saturating_sub(segment.len());
                found
            }),
        }
    }

    #[inline]
    pub(crate) fn destination(&mut self, mut offset: usize) -> Option<&mut [u8]> {
        match self {
            Self::Control(request) => request.data.get_mut(offset..),
            Self::Io(request) => request.io.segments_mut().find_map(|segment| {
                let len = segment.len();
                let found = (offset < len).then(|| &mut segment[offset..]);
                offset = offset.saturating_sub(len);
                found
            }),
        }
    }
}
