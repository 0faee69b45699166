//! An I/O queue's commands: sorting them by opcode, and taking reads, writes and compares to a disk.

use std::hint::cold_path;
use std::rc::Rc;

use bdev_core::internal::into_buf;
use bdev_core::{Io, IoError, Op};
use dma_buffer::Buf;
use nvme_spec::fabrics::FabricsType;
use nvme_spec::{Command, Completion, Fuse, NvmOpcode, Psdt, Sgl, Status};

use super::memory::{Granted, Payload};
use super::namespaces::Attached;
use super::requests::Request;
use super::share::Charge;
use super::{Data, Queue, Tag};
use crate::observe::Wait;

/// Whether `command`'s data goes to a disk as it is, and so belongs in the pool.
#[inline]
pub(super) fn stores_its_data(command: &Command) -> bool {
    matches!(command.nvm_opcode(), NvmOpcode::WRITE | NvmOpcode::COMPARE)
        && command.fuse() == Fuse::NONE
}

/// `Err`, on a branch that the compiler is to take for rare. After enough even odds it would take the
/// way of a good command for rare instead.
#[inline(always)]
fn refuse<T>(status: Status) -> Result<T, Status> {
    cold_path();
    Err(status)
}

impl Queue {
    /// The way of a read or a write is inlined into the transport, and everything else is kept out
    /// of it. `command` is the transport's copy of the one that has `tag`.
    #[inline(always)]
    pub(super) fn begin_io(&mut self, tag: Tag, command: &Command, data: Data) {
        if command.fuse() != Fuse::NONE {
            return self.begin_fused(tag, data);
        }
        if self.unpaired.is_some() {
            self.abandon_unpaired();
        }
        let begun = match command.nvm_opcode() {
            NvmOpcode::READ | NvmOpcode::WRITE | NvmOpcode::COMPARE => {
                self.begin_transfer(tag, command, data)
            }
            _ => self.begin_other(tag, command, data),
        };
        if let Err(status) = begun {
            self.fail(tag, status);
        }
    }

    #[inline(never)]
    fn begin_other(&mut self, tag: Tag, command: &Command, data: Data) -> Result<(), Status> {
        match command.nvm_opcode() {
            NvmOpcode::FLUSH | NvmOpcode::WRITE_ZEROES => match data {
                // Its data pointer means nothing, but a capsule that arrived damaged is not acted on.
                Data::Invalid(damaged @ Status::TRANSIENT_TRANSPORT_ERROR) => Err(damaged),
                _ => self.begin_without_data(tag, command),
            },
            NvmOpcode::DATASET_MANAGEMENT => self.begin_dataset_management(tag, command, data),
            NvmOpcode::FABRICS if command.is_authentication() => {
                self.begin_authentication(tag, data);
                Ok(())
            }
            NvmOpcode::RESERVATION_REGISTER
            | NvmOpcode::RESERVATION_REPORT
            | NvmOpcode::RESERVATION_ACQUIRE
            | NvmOpcode::RESERVATION_RELEASE => self.begin_reservation(tag, data),
            NvmOpcode::FABRICS if command.fabrics_type() == Some(FabricsType::CONNECT) => {
                Err(Status::COMMAND_SEQUENCE_ERROR)
            }
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    /// Fails the commands that wait for memory in vain, so that the host can try another path now.
    pub(super) fn dismiss_waiters(&mut self) {
        let waiting = self.requests.iter().filter(|(_, request)| request.wait == Wait::Buffer);
        for tag in Vec::from_iter(waiting.map(|(tag, _)| tag)) {
            if let Err(status) = self.rebind(tag)
                && self.memory.cancel(tag)
            {
                self.fail(tag, status);
            }
        }
    }

    /// Checks a read, write or compare against its namespace and its data, and returns its length.
    #[inline(always)]
    pub(super) fn check_transfer(
        &mut self,
        command: &Command,
        data: &Data,
    ) -> Result<(Rc<Attached>, usize), Status> {
        let attached = self.namespace(command.nsid(), command.nvm_opcode())?;
        let len = (command.blocks() as usize) << attached.block_shift;
        if len > self.max_transfer || command.psdt() == Psdt::PRP {
            return refuse(Status::INVALID_FIELD);
        }
        match data {
            Data::Invalid(status) => refuse(*status),
            Data::Inline(_) if command.nvm_opcode() == NvmOpcode::READ => {
                refuse(Status::INVALID_SGL_TYPE)
            }
            Data::Inline(payload) if payload.len() == len => Ok((attached, len)),
            Data::Remote(offered) if *offered == len => Ok((attached, len)),
            _ => refuse(Status::INVALID_SGL_LENGTH),
        }
    }

    #[inline(always)]
    fn begin_transfer(&mut self, tag: Tag, command: &Command, data: Data) -> Result<(), Status> {
        let (attached, len) = self.check_transfer(command, &data)?;
        match data {
            Data::Inline(payload) => self.transfer(tag, command, attached, payload),
            _ if command.nvm_opcode() != NvmOpcode::READ => self.ask_for_data(tag, &attached, len),
            _ => match self.memory.try_take(len) {
                Some((buf, charge)) => self.submit(tag, command, attached, buf, charge),
                None => self.wait_for_buffer(tag, &attached, len, None),
            },
        }
        Ok(())
    }

    #[inline(never)]
    fn ask_for_data(&mut self, tag: Tag, attached: &Attached, len: usize) {
        let Some((buf, charge)) = self.memory.try_take(len) else {
            return self.wait_for_buffer(tag, attached, len, None);
        };
        self.bind(tag, attached);
        self.fetch(tag, Payload::pooled(buf, charge));
    }

    #[cold]
    fn wait_for_buffer(
        &mut self,
        tag: Tag,
        attached: &Attached,
        len: usize,
        spilled: Option<Vec<u8>>,
    ) {
        if spilled.is_some() && self.memory.is_overflowing() {
            return self.fail(tag, Status::COMMAND_INTERRUPTED);
        }
        self.bind(tag, attached);
        self.requests[tag].wait = Wait::Buffer;
        self.meter.counters.count_buffer_wait(len);
        self.memory.wait(tag, len, spilled);
    }

    pub(super) fn memory_granted(&mut self, tag: Tag, granted: Granted) {
        match granted {
            Granted::Empty(payload) if self.command(tag).nvm_opcode() != NvmOpcode::READ => {
                self.fetch(tag, payload)
            }
            Granted::Empty(payload) | Granted::Filled(payload) => {
                self.data_arrived(tag, Ok(payload))
            }
            Granted::Refused(error) => {
                self.cannot_run(&error);
                self.fail(tag, Status::INTERNAL_ERROR);
            }
        }
    }

    /// The command's wait is over: it has its data, or for a read its buffer.
    pub(super) fn data_arrived(&mut self, tag: Tag, payload: Result<Payload, Status>) {
        let Request { command, ref half, .. } = self.requests[tag];
        if half.is_some() {
            return self.settle_half(tag, payload);
        }
        let begun = payload.and_then(|payload| match command.nvm_opcode() {
            NvmOpcode::READ | NvmOpcode::WRITE | NvmOpcode::COMPARE => {
                self.rebind(tag).map(|attached| self.transfer(tag, &command, attached, payload))
            }
            NvmOpcode::DATASET_MANAGEMENT => {
                self.rebind(tag).map(|attached| self.deallocate(tag, attached, &payload))
            }
            _ => self.change_reservation(tag, &payload),
        });
        if let Err(status) = begun {
            self.fail(tag, status);
        }
    }

    #[inline]
    fn transfer(&mut self, tag: Tag, command: &Command, attached: Rc<Attached>, payload: Payload) {
        match payload.into_pooled() {
            Ok((buf, charge)) => self.submit(tag, command, attached, buf, charge),
            Err(spilled) => self.wait_for_buffer(tag, &attached, spilled.len(), Some(spilled)),
        }
    }

    #[inline(always)]
    fn submit(
        &mut self,
        tag: Tag,
        command: &Command,
        attached: Rc<Attached>,
        buf: Buf,
        charge: Charge,
    ) {
        let op = match command.nvm_opcode() {
            NvmOpcode::READ => Op::Read,
            NvmOpcode::WRITE => Op::Write,
            _ => Op::Compare,
        };
        self.meter.counters.count_buffer(buf.len());
        self.running += 1;
        let request = &mut self.requests[tag];
        (request.charge, request.len, request.wait) = (Some(charge), buf.len() as u32, Wait::Disk);
        let channel = &request.attached.insert(attached).channel;
        let mut io = channel.io(op, command.slba(), command.blocks().into());
        if command.fua() {
            io.set_fua(true);
        }
        io.push_buf(buf);
        io.on_completion(self.inbox.clone(), tag.into());
        channel.submit(io);
    }

    #[inline(always)]
    pub(super) fn io_succeeded(&mut self, tag: Tag, io: Io) -> (Completion, &Sgl, Option<Payload>) {
        let (completion, sgl, charge) = self.conclude(tag, Status::SUCCESS, 0);
        match charge {
            Some(charge) if io.op() == Op::Read => {
                (completion, sgl, Some(Payload::pooled(into_buf(io), charge)))
            }
            _ => (completion, sgl, None),
        }
    }

    pub(super) fn disk_done(&mut self, tag: Tag, result: Result<(), IoError>) {
        match result {
            Ok(()) => self.respond(tag, Status::SUCCESS, 0, None),
            Err(error) => self.disk_failed(tag, error),
        }
    }
}
