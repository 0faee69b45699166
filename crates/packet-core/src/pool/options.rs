//! A pool's options, and the layout that follows from them.

use std::io;

use super::shared::MAX_CACHE;
use crate::buffer::DATA_OFFSET;
use crate::port::invalid;

const CACHE_LINE: usize = 64;
const LARGEST_PAGE: usize = 64 << 10;
const HUGEPAGE: usize = 2 << 20;
const MAX_BUFFERS: usize = 1 << 26;
/// Offsets in a buffer are 16 bits wide.
const MAX_BUFFER_LEN: usize = (1 << 16) - 256;

/// Settings for [`Pool::new`](crate::Pool::new), which checks them.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolOptions {
    buffer_len: usize,
    cache: Option<usize>,
    pub(super) numa_node: Option<u32>,
    page_aligned: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(super) buffers: usize,
    pub(super) buffer_len: u16,
    pub(super) stride: usize,
    pub(super) cache: usize,
}

impl Layout {
    /// The size of the mapping.
    pub(super) fn bytes(&self) -> usize {
        let bytes = self.buffers * self.stride;
        bytes.next_multiple_of(if bytes < HUGEPAGE / 2 { LARGEST_PAGE } else { HUGEPAGE })
    }
}

impl Default for PoolOptions {
    fn default() -> Self {
        Self { buffer_len: 2048, cache: None, numa_node: None, page_aligned: false }
    }
}

impl PoolOptions {
    /// The defaults that each method states.
    pub fn new() -> Self {
        Self::default()
    }

    /// The bytes that a buffer holds, beside 128 of headroom: 64 to 65,280, and 2,048 by default.
    pub fn buffer_len(self, buffer_len: usize) -> Self {
        Self { buffer_len, ..self }
    }

    /// The most free buffers that a thread keeps at hand, where others cannot get them: at most
    /// 512. The default is an eighth of the pool, up to that.
    pub fn cache(self, buffers: usize) -> Self {
        Self { cache: Some(buffers), ..self }
    }

    /// The NUMA node to take the memory from, while it has some. By default the kernel chooses.
    pub fn numa_node(self, node: Option<u32>) -> Self {
        Self { numa_node: node, ..self }
    }

    /// Spaces the buffers by a power of two, so that none up to a page in size straddles two pages,
    /// as AF_XDP requires. It is off by default: they then take more memory, and compete for fewer
    /// of the processor's cache sets.
    pub fn page_aligned(self, page_aligned: bool) -> Self {
        Self { page_aligned, ..self }
    }

    pub(super) fn layout(&self, buffers: usize) -> io::Result<Layout> {
        let check = |option, value: usize, min, max| match (min..=max).contains(&value) {
            true => Ok(value),
            false => Err(invalid(format!(
                "packet pool: {option} cannot be {value}; choose from {min} to {max}"
            ))),
        };
        let buffers = check("the number of buffers", buffers, 1, MAX_BUFFERS)?;
        let buffer_len = check("a buffer's length", self.buffer_len, 64, MAX_BUFFER_LEN)?;
        let cache = self.cache.unwrap_or((buffers / 8).min(MAX_CACHE));
        let cache = check("a thread's cache", cache, 0, MAX_CACHE)?;
        let len = usize::from(DATA_OFFSET) + buffer_len;
        // With an odd number of lines a buffer, the headers spread over all sets of a cache.
        let spread = (len.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let stride = if self.page_aligned { len.next_power_of_two() } else { spread };
        Ok(Layout { buffers, buffer_len: buffer_len as u16, stride, cache })
    }
}
