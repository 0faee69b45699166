//! How a reactor is set up.

use dma_buffer::Pool;

/// The kernel interface beneath a reactor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// io_uring, as of Linux 6.1.
    Uring,
    /// epoll for sockets, and Linux AIO for files.
    Epoll,
}

/// What a reactor does when it runs out of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PollMode {
    /// Spin for 200 µs, then sleep until something happens.
    #[default]
    Adaptive,
    /// Spin for ever.
    Always,
}

/// Settings for a [`Reactor`](crate::Reactor), or for each one of a [`Runtime`](crate::Runtime).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) pool: Pool,
    pub(crate) backend: Option<Backend>,
    pub(crate) poll_mode: PollMode,
}

impl Options {
    /// A pool with the default budget, adaptive polling, and io_uring if it is allowed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where I/O buffers come from.
    pub fn pool(self, pool: Pool) -> Self {
        Self { pool, ..self }
    }

    /// Uses this backend or fails, instead of choosing one.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// Whether an idle reactor sleeps.
    pub fn poll_mode(self, poll_mode: PollMode) -> Self {
        Self { poll_mode, ..self }
    }
}
