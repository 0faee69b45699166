//! The disk that stores nothing.

use std::future::ready;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::bdev::{Bdev, BoxFuture, Channel};
use crate::info::BdevInfo;
use crate::io::{Io, Op};

/// A disk that discards writes and reads as zeroes, for measuring everything above it.
#[derive(Debug)]
pub struct NullDisk {
    block_size: u32,
    blocks: AtomicU64,
}

impl NullDisk {
    /// A disk of `blocks` blocks of `block_size` bytes.
    pub fn new(block_size: u32, blocks: u64) -> Self {
        Self { block_size, blocks: blocks.into() }
    }
}

impl Bdev for NullDisk {
    fn info(&self) -> BdevInfo {
        BdevInfo {
            volatile_cache: false,
            unmap: true,
            unmap_zeroes: true,
            write_zeroes: true,
            ..BdevInfo::new(self.block_size, self.blocks.load(Ordering::Relaxed))
        }
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(NullChannel))
    }

    fn grow(&self, blocks: u64) -> BoxFuture<'_, io::Result<()>> {
        self.blocks.fetch_max(blocks, Ordering::Relaxed);
        Box::pin(ready(Ok(())))
    }
}

struct NullChannel;

impl Channel for NullChannel {
    fn submit(&self, mut io: Io) {
        if io.op() == Op::Read && !io.may_skip_fill() {
            io.segments_mut().for_each(|segment| segment.fill(0));
        }
        io.complete(Ok(()));
    }
}
