//! The disk that any thread can use.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bdev_core::{BdevInfo, Disk, DiskError, IoError, Op};
use dma_buffer::{AllocError, Buf, Pool};
use reactor_runtime::Runtime;

use super::port::{Key, Port, Reply, Request};
use super::server::Server;

/// The most that the copying methods move in one request.
const COPY_STEP: usize = 1 << 20;

/// A disk that any thread and any executor can use, from [`Storage`](crate::Storage). Clones are
/// cheap, and refer to the same disk.
///
/// # Cancellation
///
/// A request that takes a [`Buf`], or no data, starts when its method is called, and its future
/// borrows nothing. Dropping or forgetting the future does not stop the request, which keeps its
/// buffer until the disk has finished with it. Requests in flight together land in any order.
///
/// # Panics
///
/// If a reactor panics, so do the futures of the requests that it had. Later requests fail as
/// [`IoError::Removed`].
#[derive(Clone)]
pub struct AsyncDisk(Arc<Inner>);

struct Inner {
    disk: Disk,
    block_shift: u32,
    pool: Pool,
    ports: Ports,
    /// Last, so that the ports are shut before the reactors stop.
    runtime: Arc<Runtime>,
}

/// One for each reactor.
struct Ports(Vec<Arc<Port>>);

impl Drop for Ports {
    fn drop(&mut self) {
        self.0.iter().for_each(|port| port.shut());
    }
}

impl AsyncDisk {
    pub(super) async fn start(runtime: Arc<Runtime>, disk: Disk) -> io::Result<Self> {
        let (mut ports, mut pool) = (Ports(Vec::new()), None);
        for reactor in runtime.reactors() {
            let (port, disk) = (Arc::<Port>::default(), disk.clone());
            ports.0.push(port.clone());
            let started = reactor.spawn(|| async move {
                reactor_runtime::spawn(Server::new(port, disk.channel()?).run()).detach();
                Ok(reactor_runtime::pool())
            });
            pool = Some(started.await?.map_err(|error| match error {
                DiskError::Driver { cause, .. } => cause,
                other => io::Error::other(other),
            })?);
        }
        let (pool, block_shift) =
            (pool.expect("a runtime has a reactor"), disk.info().block_size.ilog2());
        Ok(Self(Arc::new(Inner { disk, block_shift, pool, ports, runtime })))
    }

    /// Its size, limits and abilities. This takes a lock, so keep it off the I/O path.
    pub fn info(&self) -> BdevInfo {
        self.0.disk.info()
    }

    /// The disk beneath, for its name, identity and statistics, or to use it on a reactor too.
    pub fn disk(&self) -> &Disk {
        &self.0.disk
    }

    /// A buffer of `len` bytes from the reactors' pool, once the budget has room for it. It holds
    /// whatever its last user left. Reuse it for many requests.
    pub fn alloc(
        &self,
        len: usize,
    ) -> impl Future<Output = Result<Buf, AllocError>> + Send + use<> {
        self.0.pool.alloc(len)
    }

    /// Reads as many blocks as fill `buf`, starting at `lba`. The buffer comes back on failure too.
    pub fn read(
        &self,
        lba: u64,
        buf: Buf,
    ) -> impl Future<Output = (Result<(), IoError>, Buf)> + Send + use<> {
        self.transfer(Op::Read, lba, buf)
    }

    /// Writes `buf`, starting at `lba`. The buffer comes back on failure too.
    pub fn write(
        &self,
        lba: u64,
        buf: Buf,
    ) -> impl Future<Output = (Result<(), IoError>, Buf)> + Send + use<> {
        self.transfer(Op::Write, lba, buf)
    }

    /// Fails as [`IoError::Miscompare`] unless the blocks from `lba` equal `buf`.
    pub fn compare(
        &self,
        lba: u64,
        buf: Buf,
    ) -> impl Future<Output = (Result<(), IoError>, Buf)> + Send + use<> {
        self.transfer(Op::Compare, lba, buf)
    }

    /// Makes durable every write that has completed, from any thread.
    pub fn flush(&self) -> impl Future<Output = Result<(), IoError>> + Send + use<> {
        self.command(Op::Flush, 0, 0)
    }

    /// Frees the space of `blocks` blocks from `lba`.
    pub fn unmap(
        &self,
        lba: u64,
        blocks: u64,
    ) -> impl Future<Output = Result<(), IoError>> + Send + use<> {
        self.command(Op::Unmap, lba, blocks)
    }

    /// Zeroes `blocks` blocks from `lba`.
    pub fn write_zeroes(
        &self,
        lba: u64,
        blocks: u64,
    ) -> impl Future<Output = Result<(), IoError>> + Send + use<> {
        self.command(Op::WriteZeroes, lba, blocks)
    }

    /// Reads `len` bytes, a whole number of blocks, from `lba` into a new vector. It copies, as
    /// [`read_into`](Self::read_into) does.
    pub async fn read_to_vec(&self, lba: u64, len: usize) -> Result<Vec<u8>, IoError> {
        self.check(lba, len)?;
        let mut data = Vec::new();
        data.try_reserve_exact(len).map_err(|_| IoError::Os(libc::ENOMEM))?;
        data.resize(len, 0);
        self.read_into(lba, &mut data).await?;
        Ok(data)
    }

    /// Fills `data`, a whole number of blocks, from `lba`.
    ///
    /// The bytes are copied out of a pooled buffer, up to 1 MiB a request and one request at a time,
    /// so the disk never touches `data`. It waits for that buffer if the budget is spent.
    pub async fn read_into(&self, mut lba: u64, data: &mut [u8]) -> Result<(), IoError> {
        let mut buf = self.staging(lba, data.len()).await?;
        for piece in data.chunks_mut(buf.len()) {
            buf.set_len(piece.len());
            let result;
            (result, buf) = self.read(lba, buf).await;
            result?;
            piece.copy_from_slice(&buf);
            lba += self.blocks(piece.len());
        }
        Ok(())
    }

    /// Writes `data`, a whole number of blocks, starting at `lba`.
    ///
    /// The bytes are copied as in [`read_into`](Self::read_into). A wrong length or range writes
    /// nothing, but after another failure, or if the future is dropped, a part may have been written.
    pub async fn write_from(&self, mut lba: u64, data: &[u8]) -> Result<(), IoError> {
        let mut buf = self.staging(lba, data.len()).await?;
        for piece in data.chunks(buf.len()) {
            buf.set_len(piece.len());
            buf.copy_from_slice(piece);
            let result;
            (result, buf) = self.write(lba, buf).await;
            result?;
            lba += self.blocks(piece.len());
        }
        Ok(())
    }

    /// Finishes the requests already made, flushes, and closes the disk, which releases its file or
    /// its connections. The result is that of the flush. It goes on if the future is dropped.
    ///
    /// Later requests on any clone, and a second `close`, fail as [`IoError::Removed`]. A disk that
    /// is only dropped is not flushed, and requests whose futures were dropped may never run.
    pub fn close(&self) -> impl Future<Output = Result<(), IoError>> + Send + use<> {
        let this = self.clone();
        this.0.ports.0.iter().for_each(|port| port.shut());
        let closed = self.0.runtime.reactors()[0].spawn(|| async move {
            for port in &this.0.ports.0 {
                port.stopped().await;
            }
            let flushed = match this.disk().channel() {
                Ok(channel) => channel.flush().await,
                Err(DiskError::Driver { cause, .. }) => Err(cause.into()),
                Err(_) => Err(IoError::Removed),
            };
            this.disk().remove().await;
            flushed
        });
        async { closed.await.unwrap_or(Err(IoError::Aborted)) }
    }

    fn blocks(&self, len: usize) -> u64 {
        len as u64 >> self.0.block_shift
    }

    fn check(&self, lba: u64, len: usize) -> Result<(), IoError> {
        if len == 0 || !len.is_multiple_of(1 << self.0.block_shift) {
            Err(IoError::InvalidLength)
        } else if lba.saturating_add(self.blocks(len)) > self.info().blocks {
            Err(IoError::OutOfRange)
        } else {
            Ok(())
        }
    }

    /// The buffer through which a copy of `len` bytes goes, if they fit the disk.
    async fn staging(&self, lba: u64, len: usize) -> Result<Buf, IoError> {
        self.check(lba, len)?;
        let step = COPY_STEP.min(self.0.pool.max_len()).max(1 << self.0.block_shift);
        self.alloc(len.min(step)).await.map_err(|_| IoError::Os(libc::ENOMEM))
    }

    fn transfer(
        &self,
        op: Op,
        lba: u64,
        buf: Buf,
    ) -> impl Future<Output = (Result<(), IoError>, Buf)> + Send + use<> {
        let ticket =
            self.submit(Request { op, lba, blocks: self.blocks(buf.len()), buf: Some(buf) });
        async {
            let (result, buf) = ticket.await;
            (result, buf.expect("a request keeps its buffer"))
        }
    }

    fn command(
        &self,
        op: Op,
        lba: u64,
        blocks: u64,
    ) -> impl Future<Output = Result<(), IoError>> + Send + use<> {
        let ticket = self.submit(Request { op, lba, blocks, buf: None });
        async { ticket.await.0 }
    }

    fn submit(&self, request: Request) -> Ticket {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Ordering::Relaxed));
        let port = THREAD.with(|&thread| thread % self.0.ports.0.len());
        Ticket { key: Some(self.0.ports.0[port].submit(request)), port, inner: self.0.clone() }
    }
}

impl fmt::Debug for AsyncDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncDisk").field(&self.disk().name()).finish()
    }
}

/// The claim to a reply. It keeps the reactors running.
struct Ticket {
    inner: Arc<Inner>,
    port: usize,
    /// `None` once it has been redeemed.
    key: Option<Key>,
}

impl Future for Ticket {
    type Output = Reply;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reply> {
        let key = self.key.expect("a ticket is redeemed once");
        let reply = ready!(self.inner.ports.0[self.port].poll_reply(key, cx));
        self.key = None;
        Poll::Ready(reply)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.inner.ports.0[self.port].abandon(key);
        }
    }
}
