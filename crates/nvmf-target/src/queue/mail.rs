//! Doing what other threads have asked of a queue.

use std::task::Context;

use nvme_spec::Status;

use super::{Queue, Role};
use crate::observe::CloseReason;
use crate::signal::{Errand, Mail};

impl Queue {
    /// Returns the reason to close, if there is one.
    #[cold]
    pub(super) fn read_mail(
        &mut self,
        cx: &mut Context<'_>,
        host_has_left: impl Fn() -> bool,
    ) -> Option<CloseReason> {
        let Mail { close, changed, errands, inquiries, .. } =
            self.connection.signal.collect(cx.waker());
        self.answer(inquiries, close.is_some());
        match &self.role {
            _ if close.is_some() || !changed => {}
            Role::Io(member) => {
                self.namespaces.recheck_all(member);
                self.dismiss_waiters();
            }
            _ => self.report_events(),
        }
        for (errand, receipt) in errands {
            let done = match (errand, &self.role) {
                (Errand::Abort(cid), _) => self.abort(cid),
                (Errand::CheckHost, Role::Admin(member)) if host_has_left() => {
                    member.controller.disconnect(CloseReason::HostClosed);
                    true
                }
                (Errand::CheckHost, _) => false,
                (Errand::CheckDesertion { since_stall }, _) => {
                    self.close_if_deserted(host_has_left(), since_stall)
                }
            };
            if done {
                // Whoever asked may have gone meanwhile.
                let _ = receipt.send(());
            }
        }
        close
    }

    /// Aborts a command that is only waiting, and says whether it did. One that a disk or the
    /// transport has cannot be taken back.
    fn abort(&mut self, cid: u16) -> bool {
        let found = self.requests.iter().find(|(_, request)| request.command.cid == cid);
        let Some((tag, _)) = found else { return false };
        let waiting = self.event_requests.extract_if(.., |own| *own == tag).count() > 0
            || self.memory.cancel(tag);
        if waiting {
            self.fail(tag, Status::ABORTED_BY_REQUEST);
        }
        waiting
    }
}
