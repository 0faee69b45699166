//! The namespaces that a queue has used, kept at hand so that finding one takes no lock.

use std::rc::Rc;
use std::sync::Arc;

use bdev_core::{DiskChannel, DiskError};
use nvme_spec::{Nsid, Status};

use crate::namespace::Namespace;
use crate::subsystem::Subsystem;

pub(super) struct Attached {
    pub(super) channel: DiskChannel,
    pub(super) instance: u64,
    pub(super) block_shift: u32,
    /// Holds up the namespace's removal. It goes after the channel, so the disk is free by then.
    namespace: Arc<Namespace>,
}

/// By NSID.
#[derive(Default)]
pub(super) struct Namespaces(Vec<Option<Rc<Attached>>>);

impl Namespaces {
    #[inline]
    pub(super) fn get(
        &mut self,
        subsystem: &Subsystem,
        nsid: Nsid,
    ) -> Result<Rc<Attached>, Status> {
        match self.0.get(nsid.0 as usize) {
            Some(Some(attached)) => Ok(attached.clone()),
            _ => self.attach(subsystem, nsid),
        }
    }

    #[cold]
    fn attach(&mut self, subsystem: &Subsystem, nsid: Nsid) -> Result<Rc<Attached>, Status> {
        // For an inactive NSID too: that is what hosts get from Linux's and SPDK's targets.
        let namespace = subsystem.namespace(nsid.0).ok_or(Status::INVALID_NAMESPACE)?;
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

    pub(super) fn forget_removed(&mut self, subsystem: &Subsystem) {
        for slot in &mut self.0 {
            slot.take_if(|attached| {
                let current = subsystem.namespace(attached.namespace.nsid);
                current.is_none_or(|current| current.instance != attached.instance)
            });
        }
    }
}
