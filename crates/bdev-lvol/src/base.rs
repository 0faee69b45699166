//! The owner's own reads and writes of the disk beneath a store.

use bdev_core::{Disk, DiskChannel, DiskError, IoError, Op};
use dma_buffer::{Buf, Pool};
use reactor_runtime::{Task, spawn};

use crate::format::{PAGE, Page, Pointer, checksum};

/// Memory that no host can exhaust. A task holds one buffer at a time, so none starves.
const RESERVE: usize = 4 << 20;
/// The most that is copied in one step, and how many steps of one cluster run at once.
const COPY_STEP: u64 = 256 << 10;
const COPY_STREAMS: u64 = 8;
const SUPERBLOCK_ATTEMPTS: usize = 3;
const ENOMEM: IoError = IoError::Os(12);

/// Work that is already under way.
pub(crate) type Work = Task<Result<(), IoError>>;

/// Waits for all of `work`, since what it writes to cannot be reused before, and gives the first
/// failure.
pub(crate) async fn finish(work: Vec<Work>) -> Result<(), IoError> {
    let mut result = Ok(());
    for task in work {
        result = result.and(task.await);
    }
    result
}

/// Why a page could not be had.
#[derive(Clone)]
pub(crate) enum Fault {
    /// It concerns that page, and takes what needs the page offline.
    Damage(String),
    /// It concerns the whole disk.
    Disk(IoError),
}

/// Addresses and lengths are in bytes.
#[derive(Clone)]
pub(crate) struct Base {
    pub(crate) channel: DiskChannel,
    reserve: Pool,
}

impl Base {
    pub(crate) fn open(disk: &Disk) -> Result<Self, DiskError> {
        Ok(Self { channel: disk.channel()?, reserve: Pool::new(RESERVE) })
    }

    fn blocks(&self, bytes: u64) -> u64 {
        bytes / u64::from(self.channel.block_size())
    }

    async fn buf(&self, len: usize) -> Result<Buf, IoError> {
        self.reserve.alloc(len).await.map_err(|_| ENOMEM)
    }

    pub(crate) async fn read(&self, address: u64) -> Result<Box<Page>, Fault> {
        use IoError::{Aborted, Inaccessible, Removed, TimedOut};
        let buf = self.buf(PAGE).await.map_err(Fault::Disk)?;
        match self.channel.read(self.blocks(address), buf).await {
            (Ok(()), buf) => Ok(Box::new((*buf).try_into().expect("it is one page"))),
            (Err(error @ (Removed | Inaccessible | Aborted | TimedOut)), _) => {
                Err(Fault::Disk(error))
            }
            (Err(error), _) => Err(Fault::Damage(format!("cannot be read ({error})"))),
        }
    }

    /// Whichever copy of the page is good.
    pub(crate) async fn read_page(&self, pointer: Pointer) -> Result<Box<Page>, Fault> {
        let address = pointer.address.get();
        let read = async |address| match self.read(address).await? {
            page if pointer.checksum == checksum(&*page) => Ok(page),
            _ => Err(Fault::Damage("has the wrong checksum".into())),
        };
        let first = match read(address).await {
            Err(Fault::Damage(first)) => first,
            other => return other,
        };
        let disk = self.channel.disk().name();
        tracing::warn!("disk {disk:?}: the first copy of the page at byte {address} {first}");
        read(address + PAGE as u64).await.map_err(|fault| match fault {
            Fault::Damage(second) => Fault::Damage(format!(
                "the page at byte {address} {first}, and its second copy {second}"
            )),
            disk => disk,
        })
    }

    pub(crate) fn write_page(&self, address: u64, page: Page) -> Work {
        let base = self.clone();
        spawn(async move {
            let mut buf = base.buf(2 * PAGE).await?;
            buf.chunks_mut(PAGE).for_each(|copy| copy.copy_from_slice(&page));
            base.channel.write(base.blocks(address), buf).await.0
        })
    }

    /// Durably writes copies of the superblock, in turn, so that at most one is ever torn.
    pub(crate) async fn write_superblocks(
        &self,
        addresses: impl IntoIterator<Item = u64>,
        page: &Page,
    ) -> Result<(), IoError> {
        for address in addresses {
            self.write_superblock(address, page).await?;
        }
        Ok(())
    }

    async fn write_superblock(&self, address: u64, page: &Page) -> Result<(), IoError> {
        let mut result = Ok(());
        for _ in 0..SUPERBLOCK_ATTEMPTS {
            let mut buf = self.buf(PAGE).await?;
            buf.copy_from_slice(page);
            let mut io = self.channel.io(Op::Write, self.blocks(address), self.blocks(PAGE as u64));
            io.push_buf(buf);
            io.set_fua(true);
            result = self.channel.run(io).await.0;
            if result.is_ok() {
                break;
            }
        }
        result
    }

    pub(crate) fn zero(&self, address: u64, len: u64) -> Work {
        spawn(self.channel.write_zeroes(self.blocks(address), self.blocks(len)))
    }

    pub(crate) fn discard(&self, address: u64, len: u64) -> Work {
        spawn(self.channel.unmap(self.blocks(address), self.blocks(len)))
    }

    /// `len` is a power of two.
    pub(crate) fn copy(&self, from: u64, to: u64, len: u64) -> impl Iterator<Item = Work> {
        let step = len.min(COPY_STEP);
        let streams = COPY_STREAMS.min(len / step);
        (0..streams).map(move |stream| {
            let base = self.clone();
            spawn(async move {
                for offset in (stream * step..len).step_by((streams * step) as usize) {
                    let buf = base.buf(step as usize).await?;
                    let (result, buf) = base.channel.read(base.blocks(from + offset), buf).await;
                    result?;
                    base.channel.write(base.blocks(to + offset), buf).await.0?;
                }
                Ok(())
            })
        })
    }
}
