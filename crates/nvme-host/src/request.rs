//! What a queue carries: a disk's requests as commands, and the host's own commands.

use std::rc::Rc;
use std::time::Duration;

use bdev_core::{Io, IoError, Op};
use futures_channel::oneshot;
use nvme_spec::{Command, Completion, DsmRange, Nsid, NvmOpcode, Status};
use zerocopy::IntoBytes;

use crate::error::{Error, ErrorKind, error};
use crate::queue_set::Path;

/// How often a command is repeated, for whatever reasons.
pub(crate) const MAX_RETRIES: u8 = 5;
/// How often it is turned away by a path that its controller's ANA log has called accessible.
const MAX_DETOURS: u8 = 200;

pub(crate) struct IoRequest {
    pub(crate) io: Io,
    pub(crate) path: Rc<Path>,
    pub(crate) history: History,
}

/// What has become of a request so far, on any path. It is cleared with one store.
#[derive(Clone, Copy, Default)]
#[repr(align(4))]
pub(crate) struct History {
    pub(crate) retries: u8,
    detours: u8,
    /// It is a write that was sent and never answered.
    pub(crate) in_doubt: bool,
    _spare: u8,
}

impl History {
    /// Whether it may be tried again, which is then counted.
    pub(crate) fn spend_retry(&mut self) -> bool {
        self.retries += 1;
        self.retries <= MAX_RETRIES
    }

    /// Whether it may look for another path, which is then counted.
    pub(crate) fn spend_detour(&mut self) -> bool {
        self.detours += 1;
        self.detours <= MAX_DETOURS
    }
}

/// A request whose link has closed.
pub(crate) struct Unanswered {
    pub(crate) request: IoRequest,
    /// The controller may have it.
    pub(crate) was_sent: bool,
}

/// Where a command's data is.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// It has none.
    None,
    /// In the request's own buffers, which are a pool's.
    Pooled(&'a Io),
    /// The range of a deallocation.
    Range(&'a DsmRange),
    /// On the heap, so a device can reach only a copy.
    Heap(&'a [u8]),
}

impl Data<'_> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::None => 0,
            Self::Pooled(io) => io.data_len(),
            Self::Range(_) => DsmRange::SIZE,
            Self::Heap(bytes) => bytes.len(),
        }
    }
}

/// A plain read or write in numbers, which stay in registers as a [`Command`]'s bytes do not.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    opcode: NvmOpcode,
    nsid: Nsid,
    lba: u64,
    blocks_z: u16,
}

impl Transfer {
    /// Its submission queue entry, with two PRP entries.
    #[inline(always)]
    pub fn entry(self, cid: u16, [prp1, prp2]: [u64; 2]) -> [u64; 8] {
        let first = u64::from(self.opcode.0) | u64::from(cid) << 16 | u64::from(self.nsid.0) << 32;
        [first, 0, 0, prp1, prp2, self.lba, self.blocks_z.into(), 0].map(u64::to_le)
    }
}

impl IoRequest {
    #[inline(always)]
    pub(crate) fn transfer(&self) -> Option<Transfer> {
        let opcode = match self.io.op() {
            Op::Read => NvmOpcode::READ,
            Op::Write if !self.io.fua() => NvmOpcode::WRITE,
            _ => return None,
        };
        let blocks_z = self.io.blocks().wrapping_sub(1) as u16;
        Some(Transfer { opcode, nsid: self.path.nsid, lba: self.io.lba(), blocks_z })
    }

    /// The request has been held to the limits in the disk's `BdevInfo`, so its length fits.
    #[inline]
    fn command<'a>(&'a self, range: &'a mut DsmRange) -> (Command, Data<'a>) {
        let (io, nsid) = (&self.io, self.path.nsid);
        let (lba, blocks_z) = (io.lba(), io.blocks().wrapping_sub(1) as u16);
        match io.op() {
            Op::Read => (Command::read(nsid, lba, blocks_z), Data::Pooled(io)),
            Op::Write => (Command::write(nsid, lba, blocks_z).with_fua(io.fua()), Data::Pooled(io)),
            Op::Compare => (Command::compare(nsid, lba, blocks_z), Data::Pooled(io)),
            Op::Flush => (Command::flush(nsid), Data::None),
            Op::WriteZeroes => {
                let deallocate = io.may_unmap() && self.path.zeroes_deallocate;
                let command = Command::write_zeroes(nsid, lba, blocks_z);
                (command.with_fua(io.fua()).with_deac(deallocate), Data::None)
            }
            Op::Unmap => {
                *range = DsmRange::new(lba, io.blocks() as u32);
                (Command::deallocate(nsid, 0), Data::Range(range))
            }
            op => unreachable!("a namespace does not offer {op:?}"),
        }
    }
}

/// What a failed command means to a disk's user. All but `Nvme` are answers that would not change.
pub(crate) fn io_error(status: Status) -> IoError {
    match status.code() {
        Status::COMPARE_FAILURE => IoError::Miscompare,
        Status::LBA_OUT_OF_RANGE => IoError::OutOfRange,
        Status::CAPACITY_EXCEEDED => IoError::NoSpace,
        Status::NAMESPACE_WRITE_PROTECTED | Status::WRITE_TO_READ_ONLY_RANGE => IoError::ReadOnly,
        _ => IoError::Nvme(public_status(status)),
    }
}

/// A status as users see it: its type, shifted left by 8, and its code.
pub(crate) fn public_status(status: Status) -> u16 {
    u16::from_le_bytes([status.sc(), status.sct().0])
}

pub(crate) struct Reply {
    pub(crate) completion: Completion,
    pub(crate) data: Vec<u8>,
}

/// An admin, fabrics or pass-through command.
pub(crate) struct ControlRequest {
    pub(crate) command: Command,
    /// What it sends, or room for what it receives.
    pub(crate) data: Vec<u8>,
    /// How long it may take, if that is longer than its queue allows. `MAX` never ends.
    pub(crate) limit: Duration,
    pub(crate) reply: oneshot::Sender<Result<Reply, Error>>,
}

impl ControlRequest {
    /// The request, and the future of its reply.
    pub(crate) fn new(
        command: Command,
        data: Vec<u8>,
        limit: Duration,
    ) -> (Box<Self>, impl Future<Output = Result<Reply, Error>>) {
        let (reply, receiver) = oneshot::channel();
        let cut_short = "the controller was reset or lost before it answered";
        let answer = async move {
            receiver.await.unwrap_or_else(|_| Err(error(ErrorKind::Disconnected, cut_short)))
        };
        (Box::new(Self { command, data, limit, reply }), answer)
    }

    pub(crate) fn answer(self, completion: Completion) {
        // Whoever asked may have stopped waiting.
        let _ = self.reply.send(Ok(Reply { completion, data: self.data }));
    }
}

/// What a queue's slot holds.
pub(crate) enum Request {
    Io(IoRequest),
    Control(Box<ControlRequest>),
    None,
}

impl Request {
    /// A deallocation's data is put in `range`.
    #[inline]
    pub(crate) fn command<'a>(&'a self, range: &'a mut DsmRange) -> (Command, Data<'a>) {
        match self {
            Self::Io(request) => request.command(range),
            Self::Control(request) if request.data.is_empty() => (request.command, Data::None),
            Self::Control(request) => (request.command, Data::Heap(&request.data)),
            Self::None => unreachable!("only a slot that has been filled is in line"),
        }
    }

    /// How long it may take on a queue with this `timeout`.
    pub(crate) fn limit(&self, timeout: Duration) -> Option<Duration> {
        match self {
            Self::Io(_) => Some(timeout),
            Self::Control(request) => {
                (request.limit != Duration::MAX).then(|| request.limit.max(timeout))
            }
            Self::None => None,
        }
    }

    /// Fails one that its link could not send.
    #[cold]
    pub(crate) fn refuse(self, cause: IoError) {
        match self {
            Self::Io(request) => request.io.complete(Err(cause)),
            Self::Control(request) => {
                let cause = format!("a command's data cannot be given to the device: {cause}");
                let _ = request.reply.send(Err(error(ErrorKind::Unsupported, cause)));
            }
            Self::None => {}
        }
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
            Self::None => None,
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
            Self::None => None,
        }
    }
}
