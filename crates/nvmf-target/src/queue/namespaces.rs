//! The namespaces that a queue has used, kept at hand so that finding one takes no lock.

use std::rc::Rc;
use std::sync::Arc;

use bdev_core::{DiskChannel, DiskError};
use nvme_spec::{Nsid, Status};

use crate::controller::Membership;
use crate::namespace::Namespace;

pub(super) struct Attached {
    pub(super) channel: DiskChannel,
    pub(super) instance: u64,
    pub(super) block_shift: u32,
    /// Holds up the namespace's removal. It goes after the channel, so the disk is free by then.
    namespace: Arc<Namespace>,
}

impl Attached {
    fn is_lost_to(&self, member: &Membership) -> bool {
        let current = member.namespace(self.namespace.nsid);
        current.is_none_or(|current| current.instance != self.instance)
    }
}

/// By NSID.
#[derive(Default)]
pub(super) struct Namespaces(Vec<Option<Rc<Attached>>>);

impl Namespaces {
    #[inline]
    pub(super) fn get(&mut self, member: &Membership, nsid: Nsid) -> Result<Rc<Attached>, Status> {
        match self.0.get(nsid.0 as usize) {
            Some(Some(attached)) => Ok(attached.clone()),
            _ => self.attach(member, nsid),
        }
    }

    #[cold]
    fn attach(&mut self, member: &Membership, nsid: Nsid) -> Result<Rc<Attached>, Status> {
        // For an inactive NSID too: that is what hosts get from Linux's and SPDK's targets.
        let namespace = member.namespace(nsid.0).ok_or(Status::INVALID_NAMESPACE)?;
        let channel = namespace.disk.channel().map_err(|error| match error {
            DiskError::Removed { .. } => Status::INVALID_NAMESPACE,
            error => {
                tracing::error!("{error}");
                Status::INTERNAL_ERROR
            }
        })?;
        let (instance, block_shift) = (namespace.instance, channel.block_size().ilog2());
        let index = nsid.0 as usize;
        self.0.resize(self.0.len().max(index + 1), None);
        Ok(self.0[index]
            .insert(Rc::new(Attached { channel, instance, block_shift, namespace }))
            .clone())
    }

    /// Forgets the namespace if the host no longer sees it.
    #[cold]
    pub(super) fn recheck(&mut self, member: &Membership, nsid: Nsid) {
        if let Some(slot) = self.0.get_mut(nsid.0 as usize) {
            slot.take_if(|attached| attached.is_lost_to(member));
        }
    }

    pub(super) fn recheck_all(&mut self, member: &Membership) {
        for slot in &mut self.0 {
            slot.take_if(|attached| attached.is_lost_to(member));
        }
    }
}
