//! Whether a drive fits under the limit on locked memory.
//!
//! A pool's regions and a drive's queues are pinned as they are first used, so a limit that is too
//! low would otherwise show only under load, as failed I/O.

use std::io;
use std::sync::{Arc, Weak};

use vfio_pci::Function;

/// The least locked memory that is set aside for drives' queues, beside the pool's budget.
pub const QUEUE_MEMORY: u64 = 16 << 20;

/// The drives that are open, each with the bytes that its queues may pin.
pub(super) struct Ledger(Vec<(Weak<dyn Function>, u64)>);

impl Ledger {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Enters `drive` for as long as it is open, if `limit` has room for its `queues`, for those of
    /// the others and for the pool's `budget`.
    pub(super) fn admit(
        &mut self,
        drive: &Arc<dyn Function>,
        queues: u64,
        budget: u64,
        limit: Option<u64>,
    ) -> io::Result<()> {
        self.0.retain(|(other, _)| other.strong_count() > 0);
        let all = self.0.iter().map(|&(_, own)| own).fold(queues, u64::saturating_add);
        let all = all.max(QUEUE_MEMORY);
        if let Some(limit) = limit.filter(|&limit| limit < budget.saturating_add(all)) {
            return Err(refusal(limit, budget, all));
        }
        self.0.push((Arc::downgrade(drive), queues));
        Ok(())
    }
}

fn refusal(limit: u64, budget: u64, queues: u64) -> io::Error {
    let needed = budget.saturating_add(queues);
    let mut message = format!(
        "locked memory is limited to {} KiB, and with this drive the process needs {} MiB, of \
         which {} MiB are for queues; raise `ulimit -l` to {} with a memlock line in \
         /etc/security/limits.conf, or with LimitMEMLOCK=infinity in a systemd unit",
        limit >> 10,
        needed.div_ceil(1 << 20),
        queues.div_ceil(1 << 20),
        needed.div_ceil(1 << 10),
    );
    if let fitting @ 1.. = limit.saturating_sub(queues) >> 20 {
        message += &format!(", or lower the memory budget, as with `--memory {fitting}M`");
    }
    io::Error::new(io::ErrorKind::OutOfMemory, message)
}

#[cfg(test)]
mod tests {
    use nvme_model::Model;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_queues_of_a_drive_count_for_as_long_as_it_is_open() {
        let [first, second] = [(); 2].map(|()| Model::builder().build().function());
        let mut ledger = Ledger::new();
        let mut admit = |drive: &_| ledger.admit(drive, 20 * MIB, 64 * MIB, Some(100 * MIB));
        admit(&first).unwrap();
        let refusal = admit(&second).unwrap_err().to_string();
        for part in ["needs 104 MiB", "40 MiB are for queues", "to 106496", "--memory 60M"] {
            assert!(refusal.contains(part), "{refusal}");
        }
        drop(first);
        admit(&second).unwrap();
    }
}
