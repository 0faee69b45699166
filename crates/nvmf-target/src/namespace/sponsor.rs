//! Vouching for a namespace's commands, to a disk that is about to take over from another target.
//!
//! A host repeats a command through another target only once it has closed the command's
//! connection, or let its keep-alive timer run out. A target that has stalled may not have seen
//! either, and still has the command: in a socket, in a queue, or waiting at the disk. If the close
//! was lost and the timer is long, only the stall itself is left to go by.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bdev_core::internal::Sponsor;

use crate::observe::CloseReason;
use crate::signal::Errand;
use crate::subsystem::{Shared, Subsystem};

pub(super) fn of(subsystem: Weak<Shared>, nsid: u32) -> Sponsor {
    Arc::new(move |since_stall| {
        let subsystem = subsystem.upgrade().map(Subsystem);
        Box::pin(async move {
            let Some(subsystem) = subsystem else { return false };
            close_deserted_queues(&subsystem, since_stall).await;
            !has_orphans(&subsystem, nsid).await
        })
    })
}

/// A queue that connects after this has begun has a host that was there since.
async fn close_deserted_queues(subsystem: &Subsystem, since_stall: Option<Duration>) {
    let mut checks = Vec::new();
    for controller in subsystem.state().controllers.values() {
        let state = controller.state();
        if state.io_queues().next().is_some() {
            let queues = state.queues.values();
            checks.extend(queues.map(|queue| queue.ask(Errand::CheckDesertion { since_stall })));
        }
    }
    for check in checks {
        check.await;
    }
}

/// Whether a queue that is closing has a command at the namespace's disk. Once such a queue has
/// answered, it starts no more.
async fn has_orphans(subsystem: &Subsystem, nsid: u32) -> bool {
    let mut inquiries = Vec::new();
    for controller in subsystem.state().controllers.values() {
        let state = controller.state();
        if state.queues.get(&0).is_none_or(|admin| admin.is_closing()) {
            state.close_io_queues(CloseReason::AdminQueueLost);
        }
        let closing = state.io_queues().filter(|queue| queue.is_closing());
        inquiries.extend(closing.map(|queue| queue.inquire(usize::MAX)));
    }
    for inquiry in inquiries {
        // A queue that has gone has no commands.
        if inquiry.await.unwrap_or_default().iter().any(|own| own.command.nsid().0 == nsid) {
            return true;
        }
    }
    false
}
