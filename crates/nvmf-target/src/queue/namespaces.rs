//! The namespaces that a queue has used, kept at hand so that finding one takes no lock.

use std::rc::Rc;
use std::sync::Arc;

use bdev_core::{DiskChannel, DiskError};
use nvme_spec::Nsid;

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
    pub(super) fn get(&self, nsid: Nsid) -> Option<Rc<Attached>> {
        self.0.get(nsid.0 as usize)?.clone()
    }

    /// `None` if the host does not see it.
    pub(super) fn attach(
        &mut self,
        member: &Membership,
        nsid: Nsid,
    ) -> Result<Option<Rc<Attached>>, DiskError> {
        let Some(namespace) = member.namespace(nsid.0) else { return Ok(None) };
        let channel = namespace.disk.channel()?;
        let (instance, block_shift) = (namespace.instance, channel.block_size().ilog2());
        let index = nsid.0 as usize;
        self.0.resize(self.0.len().max(index + 1), None);
        self.0[index] = Some(Rc::new(Attached { channel, instance, block_shift, namespace }));
        Ok(self.get(nsid))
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
