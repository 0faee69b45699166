//! Readiness through epoll.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Event;

/// Older kernels count a timeout in 31 bits of milliseconds.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

pub(super) struct Epoll(OwnedFd);

impl Epoll {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub(super) fn watch(
        &self,
        fd: BorrowedFd<'_>,
        interest: EventFlags,
        key: usize,
    ) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(key as u64), interest | EventFlags::ET)?)
    }

    pub(super) fn unwatch(&self, fd: BorrowedFd<'_>) {
        // It fails only for a descriptor that is not watched.
        let _ = epoll::delete(&self.0, fd);
    }

    pub(super) fn collect(&self, events: &mut Vec<Event>, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|timeout| timeout.min(LONGEST_WAIT).try_into().ok());
        let mut space = [MaybeUninit::uninit(); 256];
        // A signal is the only cause of failure, and only ends the wait early.
        if let Ok((ready, _)) = epoll::wait(&self.0, &mut space, timeout.as_ref()) {
            let event =
                |e: &epoll::Event| Event::Ready { source: e.data.u64() as usize, flags: e.flags };
            events.extend(ready.iter().map(event));
        }
    }

    pub(super) fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
