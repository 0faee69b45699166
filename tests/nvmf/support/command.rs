//! Submission queue entries, with the data that goes with them.

use super::{BLOCK, HOST, KIB, SUBSYSTEM, put};

pub(crate) const CAP: u32 = 0x00;
pub(crate) const VS: u32 = 0x08;
pub(crate) const CC: u32 = 0x14;
pub(crate) const CSTS: u32 = 0x1c;
pub(crate) const CRTO: u32 = 0x68;
/// CC with the usual entry sizes, and then with EN too.
pub(crate) const DISABLED: u32 = 0x46_0000;
pub(crate) const ENABLED: u32 = DISABLED | 1;
pub(crate) const SHUT_DOWN: u32 = ENABLED | 1 << 14;

pub(crate) const IN_CAPSULE: u8 = 0x01;
pub(crate) const TRANSPORT: u8 = 0x5a;
pub(crate) const IN_CAPSULE_LEN: usize = 16 * KIB;

#[derive(Clone)]
pub(crate) struct Cmd {
    pub(crate) sqe: [u8; 64],
    pub(crate) in_capsule: Vec<u8>,
    /// What R2Ts are answered from.
    pub(crate) on_request: Vec<u8>,
}

impl Cmd {
    pub(crate) fn new(opcode: u8) -> Self {
        let empty = Self { sqe: [0; 64], in_capsule: Vec::new(), on_request: Vec::new() };
        empty.field(0, 1, opcode.into()).field(1, 1, 0x40).room(0)
    }

    pub(crate) fn field(mut self, offset: usize, len: usize, value: u64) -> Self {
        put(&mut self.sqe, offset, len, value);
        self
    }

    pub(crate) fn cdw(self, index: usize, value: u32) -> Self {
        self.field(4 * index, 4, value.into())
    }

    pub(crate) fn nsid(self, nsid: u32) -> Self {
        self.cdw(1, nsid)
    }

    pub(crate) fn sgl(self, kind: u8, offset: u64, len: usize) -> Self {
        self.field(24, 8, offset).field(32, 4, len as u64).field(39, 1, kind.into())
    }

    pub(crate) fn room(self, len: usize) -> Self {
        self.sgl(TRANSPORT, 0, len)
    }

    /// Carries `data` as Linux would: in the capsule if it fits.
    pub(crate) fn data(self, data: &[u8]) -> Self {
        let command = self.inline(data);
        if data.len() > IN_CAPSULE_LEN { command.by_r2t() } else { command }
    }

    pub(crate) fn inline(self, data: &[u8]) -> Self {
        Self { in_capsule: data.to_vec(), ..self.sgl(IN_CAPSULE, 0, data.len()) }
    }

    pub(crate) fn by_r2t(mut self) -> Self {
        self.on_request.append(&mut self.in_capsule);
        let len = self.on_request.len();
        self.room(len)
    }

    pub(crate) fn fuse(self, half: u8) -> Self {
        self.field(1, 1, (0x40 | half).into())
    }

    pub(crate) fn fua(self) -> Self {
        self.field(51, 1, 0x40)
    }

    fn blocks(opcode: u8, lba: u64, len: usize) -> Self {
        Self::new(opcode).nsid(1).field(40, 8, lba).field(48, 2, (len / BLOCK - 1) as u64)
    }

    pub(crate) fn flush() -> Self {
        Self::new(0x00).nsid(1)
    }

    pub(crate) fn write(lba: u64, data: &[u8]) -> Self {
        Self::blocks(0x01, lba, data.len()).data(data)
    }

    pub(crate) fn read(lba: u64, len: usize) -> Self {
        Self::blocks(0x02, lba, len).room(len)
    }

    pub(crate) fn compare(lba: u64, data: &[u8]) -> Self {
        Self::blocks(0x05, lba, data.len()).data(data)
    }

    pub(crate) fn write_zeroes(lba: u64, len: usize) -> Self {
        Self::blocks(0x08, lba, len)
    }

    /// Each range is a first block and a count. As with Linux, the buffer has room for 256.
    pub(crate) fn deallocate(ranges: &[(u64, u32)]) -> Self {
        let mut data = vec![0xee; 4096];
        for (entry, &(lba, blocks)) in data.chunks_mut(16).zip(ranges) {
            put(entry, 0, 8, u64::from(blocks) << 32);
            put(entry, 8, 8, lba);
        }
        Self::new(0x09).nsid(1).cdw(10, ranges.len() as u32 - 1).cdw(11, 1 << 2).data(&data)
    }

    pub(crate) fn log(id: u8, offset: usize, len: usize) -> Self {
        let command = Self::new(0x02).nsid(u32::MAX).field(40, 1, id.into()).room(len);
        command.field(42, 4, len as u64 / 4 - 1).field(48, 8, offset as u64)
    }

    /// Retain Asynchronous Event.
    pub(crate) fn rae(self) -> Self {
        self.field(41, 1, 0x80)
    }

    pub(crate) fn identify(cns: u32, nsid: u32) -> Self {
        Self::new(0x06).nsid(nsid).cdw(10, cns).room(4096)
    }

    pub(crate) fn abort(qid: u16, cid: u16) -> Self {
        Self::new(0x08).field(40, 2, qid.into()).field(42, 2, cid.into())
    }

    pub(crate) fn set_feature(id: u32, value: u32) -> Self {
        Self::new(0x09).cdw(10, id).cdw(11, value)
    }

    pub(crate) fn get_feature(id: u32, select: u32) -> Self {
        Self::new(0x0a).cdw(10, id | select << 8)
    }

    pub(crate) fn event_request() -> Self {
        Self::new(0x0c)
    }

    pub(crate) fn keep_alive() -> Self {
        Self::new(0x18)
    }

    pub(crate) fn fabrics(kind: u8) -> Self {
        Self::new(0x7f).field(4, 1, kind.into())
    }

    pub(crate) fn get(register: u32) -> Self {
        Self::fabrics(0x04).cdw(10, (register == CAP).into()).cdw(11, register)
    }

    pub(crate) fn set(register: u32, value: u32) -> Self {
        Self::fabrics(0x00).cdw(11, register).cdw(12, value)
    }
}

/// Connect's parameters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Connect<'a> {
    pub(crate) subsystem: &'a str,
    pub(crate) host: &'a str,
    pub(crate) host_id: [u8; 16],
    pub(crate) cntlid: u16,
    pub(crate) qid: u16,
    pub(crate) sqsize: u16,
    pub(crate) flow_control: bool,
    pub(crate) kato_ms: u32,
}

impl Connect<'_> {
    /// Without a keep-alive timeout, so that tests can move the clock freely.
    pub(crate) const ADMIN: Self = Self {
        subsystem: SUBSYSTEM,
        host: HOST,
        host_id: [7; 16],
        cntlid: 0xffff,
        qid: 0,
        sqsize: 31,
        flow_control: true,
        kato_ms: 0,
    };

    /// For an I/O queue of the controller that this made.
    pub(crate) fn io(self, cntlid: u16, qid: u16) -> Self {
        Self { cntlid, qid, sqsize: 127, kato_ms: 0, ..self }
    }

    pub(crate) fn command(self) -> Cmd {
        let mut data = [0; 1024];
        data[..16].copy_from_slice(&self.host_id);
        put(&mut data, 16, 2, self.cntlid.into());
        data[256..][..self.subsystem.len()].copy_from_slice(self.subsystem.as_bytes());
        data[512..][..self.host.len()].copy_from_slice(self.host.as_bytes());
        Cmd::fabrics(0x01)
            .field(42, 2, self.qid.into())
            .field(44, 2, self.sqsize.into())
            .field(46, 1, if self.flow_control { 0 } else { 1 << 2 })
            .cdw(12, self.kato_ms)
            .data(&data)
    }
}
