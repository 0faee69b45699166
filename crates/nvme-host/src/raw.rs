//! Commands that a program spells itself.

use std::time::Duration;

use nvme_spec::feature::FeatureId;
use nvme_spec::{AdminOpcode, Command, Direction, Fuse, Nsid, Sgl};
use zerocopy::IntoBytes;

use crate::error::{Error, ErrorKind, error};
use crate::options::FOR_EVER;
use crate::request::{Reply, public_status};

/// The features that give the controller an address, or that the host's queues rest on.
const HOST_FEATURES: [FeatureId; 3] =
    [FeatureId::NUMBER_OF_QUEUES, FeatureId::HOST_MEMORY_BUFFER, FeatureId::KEEP_ALIVE_TIMER];

/// An admin or I/O command to pass through. It is sent once, and never repeated.
///
/// The host sets its identifier and its data pointer, and copies its data. It refuses the commands
/// that manage queues, events and the host's memory.
#[derive(Clone, Debug)]
#[must_use]
pub struct RawCommand {
    command: Command,
    data: Vec<u8>,
    limit: Duration,
    fuse: Fuse,
}

/// Makes `command` one half of a fused pair. The caller must start the second straight after the
/// first, on a reactor that has one queue, of a depth of two or more.
pub fn fused(command: RawCommand, fuse: Fuse) -> RawCommand {
    RawCommand { fuse, ..command }
}

impl RawCommand {
    /// A command without data, whose other fields are zero.
    pub fn new(opcode: u8, nsid: u32) -> Self {
        Self::from_bytes(zerocopy::transmute!(Command::new(opcode, Nsid(nsid))))
    }

    /// A command from its submission queue entry. Its flags and pointers are ignored.
    pub fn from_bytes(entry: [u8; 64]) -> Self {
        let command = zerocopy::transmute!(entry);
        Self { command, data: Vec::new(), limit: Duration::ZERO, fuse: Fuse::NONE }
    }

    /// Sets command dword `index`.
    ///
    /// # Panics
    ///
    /// Unless `index` is 2, 3 or from 10 to 15.
    pub fn dword(mut self, index: usize, value: u32) -> Self {
        assert!(matches!(index, 2 | 3 | 10..=15), "dword {index} is not a command's own");
        self.command.as_mut_bytes()[index * 4..][..4].copy_from_slice(&value.to_le_bytes());
        self
    }

    /// What it sends, or room for what it receives, as its opcode says: a multiple of 4 bytes.
    pub fn data(self, data: Vec<u8>) -> Self {
        Self { data, ..self }
    }

    /// Lets it take longer than other commands may, before the host resets the controller.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit: limit.min(FOR_EVER), ..self }
    }

    /// Refuses what only the host may say on the admin queue.
    pub(crate) fn for_admin(self, max_len: u64) -> Result<(Command, Vec<u8>, Duration), Error> {
        use AdminOpcode as Op;
        let reserved = match self.command.admin_opcode() {
            Op::SET_FEATURES => HOST_FEATURES.contains(&FeatureId(self.command.cdw10.get() as u8)),
            Op::CREATE_IO_SQ | Op::CREATE_IO_CQ | Op::DELETE_IO_SQ | Op::DELETE_IO_CQ => true,
            opcode => [Op::ASYNC_EVENT_REQUEST, Op::DOORBELL_BUFFER_CONFIG].contains(&opcode),
        };
        if reserved {
            return Err(self.refusal("is the host's own to send"));
        }
        self.for_io(max_len)
    }

    pub(crate) fn for_io(mut self, max_len: u64) -> Result<(Command, Vec<u8>, Duration), Error> {
        let len = self.data.len();
        if self.command.is_fabrics() {
            return Err(self.refusal("is the host's own to send"));
        }
        if !len.is_multiple_of(4) || len as u64 > max_len {
            let rule = format!("has {len} bytes of data, not a multiple of 4 up to {max_len}");
            return Err(self.refusal(&rule));
        }
        match self.command.direction() {
            Direction::None if len > 0 => return Err(self.refusal("moves no data")),
            Direction::Bidirectional if len > 0 => return Err(self.refusal("moves data both ways")),
            Direction::ControllerToHost => self.data.fill(0),
            _ => {}
        }
        let command = Command { flags: 0, mptr: 0.into(), dptr: Sgl::default(), ..self.command };
        Ok((command.with_fuse(self.fuse), self.data, self.limit))
    }

    fn refusal(&self, why: &str) -> Error {
        let opcode = self.command.opcode;
        error(ErrorKind::InvalidInput, format!("the command with opcode {opcode:#04x} {why}"))
    }
}

/// A controller's answer to a [`RawCommand`], whether or not that succeeded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawReply {
    /// The status code type, shifted left by 8, and the code. Zero is success.
    pub status: u16,
    /// Dwords 0 and 1 of the completion.
    pub result: u64,
    /// The whole completion queue entry.
    pub entry: [u8; 16],
    /// The command's data, with what it received.
    pub data: Vec<u8>,
}

impl RawReply {
    pub(crate) fn new(Reply { completion, data }: Reply) -> Self {
        Self {
            status: public_status(completion.status()),
            result: completion.result(),
            entry: zerocopy::transmute!(completion),
            data,
        }
    }
}
