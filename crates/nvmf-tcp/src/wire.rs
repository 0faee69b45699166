//! What both ends of a connection share: cutting a byte stream into PDUs, and making one of them.

mod parser;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice, IoSliceMut};
use std::task::{Context, Poll};

use crc_fast::{CrcAlgorithm, Digest};
use nvme_spec::tcp::FatalError;
use reactor_runtime::net::TcpStream;
use rustix::io::Errno;

pub(crate) use self::parser::{Sink, view};
pub(crate) use self::receiver::{Ended, Receiver};
pub(crate) use self::sender::{Sender, Store};

/// The stream beneath a connection, which tests replace.
pub(crate) trait Socket {
    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>>;
    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>>;
}

impl Socket for TcpStream {
    fn poll_read(
        &self,
        cx: &mut Context<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        let read = self.poll_read(cx, bufs);
        #[cfg(test)]
        crate::target::tests::note(bufs, &read);
        read
    }

    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let written = self.poll_write(cx, bufs);
        #[cfg(test)]
        crate::target::tests::note(bufs, &written);
        written
    }
}

/// A stream that can show its next bytes without giving them up.
pub(crate) trait Peek: Socket {
    fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>>;
}

impl Peek for TcpStream {
    fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        reactor_runtime::internal::poll_peek(self, cx, buf)
    }
}

/// The kernel is short of memory, which passes.
pub(crate) fn is_shortage(cause: &io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::NOBUFS | Errno::NOMEM))
}

/// A breach of the protocol by the peer, as a termination request reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}: {what}")]
pub(crate) struct Fault {
    pub(crate) error: FatalError,
    /// For a field, its offset in the header; for a digest, the value received.
    pub(crate) information: u32,
    pub(crate) what: &'static str,
}

impl Fault {
    pub(crate) fn new(error: FatalError, what: &'static str) -> Self {
        Self { error, information: 0, what }
    }

    /// The header field at `offset` is wrong.
    pub(crate) fn field(offset: usize, what: &'static str) -> Self {
        Self { error: FatalError::INVALID_HEADER_FIELD, information: offset as u32, what }
    }
}

/// Extends `digest`, the CRC32C of what came before (zero for nothing), over `bytes`.
///
/// For 4 KiB, `crc-fast` takes half the time of the `crc32c` crate with AVX-512, and a quarter more
/// without.
#[inline]
fn crc32c(digest: u32, bytes: &[u8]) -> u32 {
    if digest == 0 {
        return crc_fast::crc32_iscsi(bytes);
    }
    let mut state = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, (!digest).into());
    state.update(bytes);
    state.finalize() as u32
}
