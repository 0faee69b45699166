//! What a flush may claim.
//!
//! When writeback fails, Linux marks the pages clean and tells one `fdatasync` on each open file.
//! The next succeeds, though the data has gone; a device that fails a flush may have dropped its
//! cache too. So the first failure stands for as long as the disk is open.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::error::IoError;

#[derive(Debug, Default)]
pub(super) struct Flushes {
    failure: OnceLock<IoError>,
    /// How many buffered syncs have begun. It changes only under `turn`.
    begun: AtomicU64,
    turn: Mutex<()>,
}

impl Flushes {
    /// The result of a flush for which the kernel returned `outcome`.
    pub(super) fn settle(&self, outcome: io::Result<()>, path: &Path) -> Result<(), IoError> {
        if let Err(cause) = outcome {
            self.failure.get_or_init(|| {
                tracing::error!(
                    "{}: a flush failed ({cause}), so earlier writes may be lost; flushes will \
                     fail until the disk is opened again",
                    path.display()
                );
                cause.into()
            });
        }
        self.failure.get().map_or(Ok(()), |&failure| Err(failure))
    }

    /// Flushes the page cache with `sync`, which blocks. Calls take turns, or one could succeed
    /// because another had just been given the error. Those that wait together share one sync.
    pub(super) fn in_turn(
        &self,
        sync: impl FnOnce() -> io::Result<()>,
        path: &Path,
    ) -> Result<(), IoError> {
        let before = self.begun.load(Ordering::SeqCst);
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if self.begun.load(Ordering::SeqCst) != before {
            return self.settle(Ok(()), path);
        }
        self.begun.fetch_add(1, Ordering::SeqCst);
        self.settle(sync(), path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flush_succeeds_after_one_has_failed() {
        let (flushes, path) = (Flushes::default(), Path::new("disk.img"));
        assert_eq!(flushes.in_turn(|| Ok(()), path), Ok(()));
        let full = || Err(io::Error::from_raw_os_error(libc::ENOSPC));
        assert_eq!(flushes.in_turn(full, path), Err(IoError::NoSpace));
        assert_eq!(flushes.in_turn(|| Ok(()), path), Err(IoError::NoSpace));
        assert_eq!(flushes.settle(Ok(()), path), Err(IoError::NoSpace));
    }
}
