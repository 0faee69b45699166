//! The namespaces that a queue may use, kept at hand so that finding one takes no lock.

use std::rc::Rc;

use bdev_core::{DiskChannel, DiskError};
use nvme_spec::{Nsid, NvmOpcode, Status};

use super::requests::Request;
use super::{Queue, Tag};
use crate::controller::Membership;
use crate::namespace::{Lease, Permit};

pub(super) struct Attached {
    pub(super) channel: DiskChannel,
    pub(super) block_shift: u32,
    /// Holds up the namespace's removal. It goes after the channel, so the disk is free by then.
    pub(super) lease: Lease,
}

impl Attached {
    fn is_lost_to(&self, member: &Membership) -> bool {
        let own = &self.lease.namespace;
        // The lock that this takes also makes sure that a revocation is seen.
        member.namespace(own.nsid).is_none_or(|current| current.instance != own.instance)
            || self.lease.revocation().is_some()
    }
}

/// By NSID.
type Table = Vec<Option<Rc<Attached>>>;

/// Finding a namespace in a table is all the leave that a command needs.
#[derive(Default)]
pub(super) struct Namespaces {
    writable: Table,
    /// Those that a reservation lets the host only read.
    readable: Table,
}

impl Namespaces {
    #[inline]
    pub(super) fn writable(&self, nsid: Nsid) -> Option<Rc<Attached>> {
        self.writable.get(nsid.0 as usize)?.clone()
    }

    pub(super) fn readable(&self, nsid: Nsid) -> Option<Rc<Attached>> {
        self.readable.get(nsid.0 as usize)?.clone()
    }

    pub(super) fn attach(&mut self, lease: Lease) -> Result<Rc<Attached>, DiskError> {
        let channel = lease.namespace.disk.channel()?;
        let (index, block_shift) = (lease.namespace.nsid as usize, channel.block_size().ilog2());
        let table =
            if lease.permit() == Permit::Write { &mut self.writable } else { &mut self.readable };
        table.resize(table.len().max(index + 1), None);
        Ok(table[index].insert(Rc::new(Attached { channel, block_shift, lease })).clone())
    }

    /// Forgets the namespace if the host no longer sees it, or its lease has been revoked.
    #[cold]
    pub(super) fn recheck(&mut self, member: &Membership, nsid: Nsid) {
        let tables = [&mut self.writable, &mut self.readable];
        for slot in tables.into_iter().filter_map(|table| table.get_mut(nsid.0 as usize)) {
            slot.take_if(|attached| attached.is_lost_to(member));
        }
    }

    pub(super) fn recheck_all(&mut self, member: &Membership) {
        for slot in self.writable.iter_mut().chain(&mut self.readable) {
            slot.take_if(|attached| attached.is_lost_to(member));
        }
    }
}

impl Queue {
    #[inline(always)]
    pub(super) fn namespace(
        &mut self,
        nsid: Nsid,
        opcode: NvmOpcode,
    ) -> Result<Rc<Attached>, Status> {
        // It may have been taken away between the last poll and this command's sending.
        if self.connection.signal.is_raised() {
            self.namespaces.recheck(self.role.io_member(), nsid);
        }
        self.namespaces.writable(nsid).map_or_else(|| self.attach(nsid, opcode), Ok)
    }

    #[cold]
    fn attach(&mut self, nsid: Nsid, opcode: NvmOpcode) -> Result<Rc<Attached>, Status> {
        // The specification counts Flush and all of Dataset Management as writes.
        let reads = matches!(opcode, NvmOpcode::READ | NvmOpcode::COMPARE);
        if reads && let Some(attached) = self.namespaces.readable(nsid) {
            return Ok(attached);
        }
        let needed = if reads { Permit::Read } else { Permit::Write };
        let lease = Lease::take(self.role.io_member(), &self.connection.signal, nsid.0, needed)?;
        match self.namespaces.attach(lease) {
            Ok(attached) => Ok(attached),
            Err(DiskError::Removed { .. }) => Err(self.absence(nsid)),
            Err(error) => {
                self.cannot_run(&error);
                Err(Status::INTERNAL_ERROR)
            }
        }
    }

    pub(super) fn absence(&self, nsid: Nsid) -> Status {
        self.role.io_member().subsystem.state().absence(nsid.0)
    }

    /// Ties a command that is about to wait to the namespace that it was checked against.
    #[inline]
    pub(super) fn bind(&mut self, tag: Tag, attached: &Attached) {
        self.requests[tag].checked = attached.lease.taken;
    }

    /// Finds that again after the wait, during which it may have been hidden, removed or replaced,
    /// or the host may have lost its access.
    pub(super) fn rebind(&mut self, tag: Tag) -> Result<Rc<Attached>, Status> {
        let Request { ref command, checked, .. } = self.requests[tag];
        let attached = self.namespace(command.nsid(), command.nvm_opcode())?;
        match checked < attached.lease.horizon {
            true => Err(attached.lease.namespace.refusal(checked)),
            false => Ok(attached),
        }
    }
}
