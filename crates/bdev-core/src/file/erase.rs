//! Unmapping and zeroing. These calls block, so helper threads make them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use dma_buffer::Buf;
use rustix::fs::{FallocateFlags, fallocate};

use super::Backing;
use super::open::Kind;

const BLKDISCARD: libc::Ioctl = libc::_IO(0x12, 119);
const BLKZEROOUT: libc::Ioctl = libc::_IO(0x12, 127);

/// The most zeroes in one write: a multiple of every block size.
const ZEROES: usize = 256 << 10;

/// Frees the range, which then reads as zeroes. A device that cannot promise both refuses.
pub(super) fn punch(file: &File, offset: u64, len: u64) -> rustix::io::Result<()> {
    fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, len)
}

impl Backing {
    pub(super) fn unmap(&self, offset: u64, len: u64) -> io::Result<()> {
        if self.kind == Kind::File {
            return Ok(punch(&self.file, offset, len)?);
        }
        // Blocks may be smaller than the device's sectors, and a discard is only advice.
        let sector = u64::from(self.geometry.sector);
        let (start, end) = (offset.next_multiple_of(sector), (offset + len) / sector * sector);
        if start < end { self.range_ioctl(BLKDISCARD, start, end - start) } else { Ok(()) }
    }

    /// File systems and devices decline the quick ways with various errors, so any failure leads to
    /// the next way. A real fault stops the last one too.
    pub(super) fn write_zeroes(&self, offset: u64, len: u64, may_unmap: bool) -> io::Result<()> {
        if may_unmap && punch(&self.file, offset, len).is_ok() {
            return Ok(());
        }
        let in_place = FallocateFlags::ZERO_RANGE | FallocateFlags::KEEP_SIZE;
        let zeroed = match self.kind {
            Kind::File => fallocate(&self.file, in_place, offset, len).is_ok(),
            Kind::Device => self.range_ioctl(BLKZEROOUT, offset, len).is_ok(),
        };
        if zeroed { Ok(()) } else { fill_with_zeroes(&self.file, offset, len) }
    }

    fn range_ioctl(&self, request: libc::Ioctl, offset: u64, len: u64) -> io::Result<()> {
        // SAFETY: both of this module's requests only read two 64-bit words.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request, [offset, len].as_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn fill_with_zeroes(file: &File, offset: u64, len: u64) -> io::Result<()> {
    let padded = vec![0; ZEROES + Buf::ALIGN];
    let aligned = &padded[padded.as_ptr().addr().wrapping_neg() % Buf::ALIGN..];
    (0..len).step_by(ZEROES).try_for_each(|done| {
        file.write_all_at(&aligned[..ZEROES.min((len - done) as usize)], offset + done)
    })
}
