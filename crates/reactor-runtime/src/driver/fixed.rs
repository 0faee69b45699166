//! Registering the pool's regions with a ring, which spares the kernel pinning pages for each I/O.

use dma_buffer::Pool;
use dma_buffer::internal::{region, region_count};
use io_uring::IoUring;
use rustix::process::{Resource, geteuid, getrlimit};

/// Regions past this many are used unregistered.
const TABLE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum Table {
    Absent,
    Open,
    /// The kernel refused something, so nothing more is registered.
    Closed,
}

struct Region {
    start: usize,
    len: usize,
    index: u16,
    registered: bool,
}

pub(super) struct FixedBuffers {
    pool: Pool,
    table: Table,
    /// Ordered by address.
    regions: Vec<Region>,
}

impl FixedBuffers {
    pub(super) fn new(pool: Pool) -> Self {
        // Registered pages count against the user's locked memory, as other rings do. Using that
        // limit up would stop the user's next program from making a ring at all.
        let limit = getrlimit(Resource::Memlock).current;
        let roomy = limit.is_none_or(|limit| limit / 2 >= pool.usage().budget as u64);
        let table = if roomy || geteuid().is_root() { Table::Absent } else { Table::Closed };
        Self { pool, table, regions: Vec::new() }
    }

    /// The ring's index for the region that holds `segment`, registering it on first use.
    pub(super) fn index_of(&mut self, ring: &IoUring, segment: &libc::iovec) -> Option<u16> {
        if self.table != Table::Closed && self.regions.len() < region_count(&self.pool).min(TABLE) {
            self.learn_regions();
        }
        let start = segment.iov_base.addr();
        let place = self.regions.partition_point(|region| region.start <= start).checked_sub(1)?;
        let region = &self.regions[place];
        if start + segment.iov_len > region.start + region.len {
            return None;
        }
        let index = region.index;
        (region.registered || self.register(ring, place)).then_some(index)
    }

    #[cold]
    fn learn_regions(&mut self) {
        for index in self.regions.len()..TABLE {
            let Some(bytes) = region(&self.pool, index) else { break };
            let (start, len) = (bytes.addr().get(), bytes.len());
            self.regions.push(Region { start, len, index: index as u16, registered: false });
        }
        self.regions.sort_unstable_by_key(|region| region.start);
    }

    #[cold]
    fn register(&mut self, ring: &IoUring, place: usize) -> bool {
        let (submitter, region) = (ring.submitter(), &mut self.regions[place]);
        let table = match self.table {
            Table::Closed => return false,
            Table::Absent => submitter.register_buffers_sparse(TABLE as u32),
            Table::Open => Ok(()),
        };
        let bytes = libc::iovec { iov_base: region.start as *mut _, iov_len: region.len };
        // SAFETY: `self.pool` keeps the region mapped for as long as the ring is used.
        let update =
            |()| unsafe { submitter.register_buffers_update(region.index.into(), &[bytes], None) };
        match table.and_then(update) {
            Ok(()) => (self.table, region.registered) = (Table::Open, true),
            Err(error) => {
                tracing::debug!("file I/O goes on with unregistered buffers: {error}");
                self.table = Table::Closed;
            }
        }
        region.registered
    }
}
