//! Flush, Write Zeroes and Dataset Management, which reach a disk without a buffer.

use std::rc::Rc;

use bdev_core::{IoError, Op};
use nvme_spec::{Command, DsmRange, Nsid, NvmOpcode, Status};
use zerocopy::FromBytes;

use super::inbox::Done;
use super::memory::Payload;
use super::namespaces::Attached;
use super::{Data, Queue, Tag};
use crate::error::Error;
use crate::namespace::{self, Lease, Permit};
use crate::observe::Wait;

impl Queue {
    pub(super) fn begin_without_data(&mut self, tag: Tag, command: &Command) -> Result<(), Status> {
        let is_flush = command.nvm_opcode() == NvmOpcode::FLUSH;
        if is_flush && command.nsid() == Nsid::BROADCAST {
            return self.flush_all(tag);
        }
        let attached = self.namespace(command.nsid(), command.nvm_opcode())?;
        let mut io = attached.channel.io(Op::Flush, 0, 0);
        if !is_flush {
            io.reuse(Op::WriteZeroes, command.slba(), command.blocks().into());
            io.set_fua(command.fua());
            io.set_may_unmap(command.deac());
        }
        io.on_completion(self.inbox.clone(), tag.into());
        attached.channel.submit(io);
        let request = &mut self.requests[tag];
        (request.attached, request.wait) = (Some(attached), Wait::Disk);
        self.running += 1;
        Ok(())
    }

    /// It needs leave to flush each namespace that the host sees.
    fn flush_all(&mut self, tag: Tag) -> Result<(), Status> {
        let member = self.role.io_member();
        let nsids = member.subsystem.nsids_for(&member.controller.host);
        let leases = nsids
            .into_iter()
            .map(|nsid| Lease::take(member, &self.connection.signal, nsid, Permit::Write));
        // One that has gone meanwhile is no longer among them.
        let leases = leases.filter(|lease| !matches!(lease, Err(Status::INVALID_NAMESPACE)));
        let leases = leases.collect::<Result<Vec<_>, _>>()?;
        self.run_task(tag, async move {
            let disks = leases.iter().map(|lease| lease.namespace.disk.clone()).collect();
            Done::Disk(namespace::flush(disks).await.map_err(|error| match error {
                Error::Flush { cause, .. } => cause,
                _ => IoError::Aborted,
            }))
        });
        Ok(())
    }

    pub(super) fn begin_dataset_management(
        &mut self,
        tag: Tag,
        command: &Command,
        data: Data,
    ) -> Result<(), Status> {
        let attached = self.namespace(command.nsid(), command.nvm_opcode())?;
        self.bind(tag, &attached);
        // Linux offers room for all the ranges that there could be, however few there are.
        let needed = command.dsm_ranges() * DsmRange::SIZE;
        match data {
            Data::Inline(payload) if payload.len() >= needed => {
                self.deallocate(tag, attached, &payload)
            }
            Data::Remote(offered) if offered >= needed => {
                let len = offered.min(DsmRange::MAX_PER_COMMAND * DsmRange::SIZE);
                self.fetch(tag, Payload::on_heap(vec![0; len]));
            }
            Data::Invalid(status) => return Err(status),
            _ => return Err(Status::INVALID_SGL_LENGTH),
        }
        Ok(())
    }

    /// Checks every range before it touches any.
    pub(super) fn deallocate(&mut self, tag: Tag, attached: Rc<Attached>, data: &[u8]) {
        let (command, info) = (*self.command(tag), attached.channel.disk().info());
        let ranges = <[DsmRange]>::ref_from_prefix_with_elems(data, command.dsm_ranges());
        let ranges = ranges.expect("the length has been checked").0.iter();
        let ranges = ranges
            .map(|range| (range.slba.get(), u64::from(range.nlb.get())))
            .filter(|range| range.1 > 0);
        if ranges.clone().any(|(lba, blocks)| lba.saturating_add(blocks) > info.blocks) {
            return self.fail(tag, Status::LBA_OUT_OF_RANGE);
        }
        if command.dsm_deallocate() && info.read_only {
            return self.fail(tag, Status::NAMESPACE_WRITE_PROTECTED);
        }
        // The command is only advice, so what the disk cannot do is no failure.
        let wanted = ranges.filter(|_| command.dsm_deallocate() && info.unmap);
        let unmaps: Vec<_> =
            wanted.map(|(lba, blocks)| attached.channel.unmap(lba, blocks)).collect();
        self.requests[tag].attached = Some(attached);
        self.run_task(tag, async {
            let mut result = Ok(());
            for unmap in unmaps {
                result = result.and(unmap.await);
            }
            Done::Disk(result)
        });
    }
}
