//! The target's bounds and deadlines.

use std::time::Duration;

use dma_buffer::Pool;

pub(crate) const MAX_SUBSYSTEMS: usize = 4096;
/// The highest NSID, and so the most namespaces in a subsystem.
pub const MAX_NSID: u32 = 1024;
pub(crate) const DEFAULT_MAX_CONNECTIONS: usize = 4096;
pub(crate) const MAX_IO_QUEUES: u16 = 128;
pub(crate) const QUEUE_DEPTH: u16 = 1024;
pub(crate) const ADMIN_QUEUE_DEPTH: u16 = 256;
pub(crate) const MAX_EVENT_REQUESTS: usize = 4;
pub(crate) const ERROR_LOG_ENTRIES: usize = 64;
/// No command moves more bytes than this.
pub const MAX_TRANSFER: usize = 4 << 20;

/// From accepting a connection to answering its Connect.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a Connect waits for the same host's earlier writes to end.
pub(crate) const FENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// Added to the host's keep-alive timeout, since hosts allow for no delay themselves.
pub(crate) const KEEP_ALIVE_GRACE: Duration = Duration::from_secs(5);
/// How long a controller that serves no I/O and has no keep-alive may stay silent.
pub(crate) const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a host may leave a transfer, or a fused pair, unfinished.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The largest transfer with this pool. MDTS cannot say less than two pages.
pub(crate) fn max_transfer(pool: &Pool) -> usize {
    pool.max_len().clamp(8192, MAX_TRANSFER)
}
