//! Pooled I/O memory under one budget.
//!
//! A [`Pool`] hands out page-aligned [`Buf`]s, which suit direct I/O and DMA. It maps memory a
//! region at a time, on hugepages when the system has some, and never passes its budget: when that
//! is spent, callers wait and are served in order. On a machine with several NUMA nodes, a
//! pinned reactor's buffers come from its own node while that node's share of the budget lasts.
//!
//! ```
//! use dma_buffer::Pool;
//!
//! let pool = Pool::new(1 << 20);
//! let mut buf = pool.try_alloc(4096)?;
//! buf.fill(7);
//! assert_eq!(pool.usage().in_use, 4096);
//! drop(buf);
//! assert_eq!(pool.usage().in_use, 0);
//! # Ok::<(), dma_buffer::AllocError>(())
//! ```
//!
//! A child made by `fork` inherits none of a pool's memory, so that the parent's transfers are not
//! disturbed. It must not use or drop the parent's pools and buffers.

#[cfg(not(target_os = "linux"))]
compile_error!("Millrace runs only on Linux");

mod buddy;
mod budget;
mod buf;
mod cache;
mod heap;
mod homes;
mod keys;
mod mapping;
#[cfg(all(test, loom))]
mod models;
mod pool;
mod region;
mod registrations;
mod sanitizer;
mod sync;
mod wait;

pub use buf::Buf;
pub use pool::{AllocError, Pool, Usage};
pub use wait::Alloc;

/// For Millrace's own crates. Nothing here is covered by the compatibility promise.
#[doc(hidden)]
pub mod internal {
    pub use crate::cache::LocalCache;
    pub use crate::heap::release_free_heap;
    pub use crate::mapping::{Mapping, forgo_reserved_hugepages};
    pub use crate::pool::{reactor_count, region, region_count};
    pub use crate::registrations::{Registrar, Registrations};
    pub use crate::sanitizer::{is_poisoned, poison, unpoison};
}
