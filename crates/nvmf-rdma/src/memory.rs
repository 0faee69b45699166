//! Memory that a device knows.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dma_buffer::internal::{Mapping, Registrar, Registrations};
use reactor_runtime::time;

use crate::verbs::{Access, Domain, Region, Remote, Span, Verbs};

/// The pause before memory is registered again after a refusal.
pub(crate) const REGISTER_BACKOFF: Duration = Duration::from_secs(1);

/// A protection domain, in which the buffer pools' regions are registered as they come into use.
pub(crate) struct Space<V: Verbs> {
    pools: Registrations<PoolRegistrar<V>>,
    /// When the device last refused a part of a pool.
    refused_at: Option<Instant>,
}

impl<V: Verbs> Space<V> {
    pub(crate) fn new(context: &V::Context, pool_access: Access) -> io::Result<Self> {
        assert!(
            matches!(pool_access, Access::Local | Access::ThroughWindows),
            "no key that a peer can use may cover a pool"
        );
        let domain = Arc::new(V::domain(context)?);
        let pools = Registrations::new(PoolRegistrar { domain, access: pool_access });
        Ok(Self { pools, refused_at: None })
    }

    pub(crate) fn domain(&self) -> &Arc<V::Domain> {
        &self.pools.registrar().domain
    }

    /// `bytes`, if they are from a pool's region that is registered already.
    #[inline]
    pub(crate) fn find(&self, bytes: NonNull<[u8]>) -> Option<Span> {
        let region = Region(self.pools.key(bytes.as_ptr().cast())?);
        Some(Span { start: bytes.cast(), len: bytes.len() as u32, region })
    }

    /// `bytes`, if they are from a pool's region that is registered, or can be.
    #[inline]
    pub(crate) fn reach(&mut self, bytes: NonNull<[u8]>) -> Option<Span> {
        self.find(bytes).or_else(|| self.register(bytes))
    }

    #[cold]
    fn register(&mut self, bytes: NonNull<[u8]>) -> Option<Span> {
        static WARNED: AtomicBool = AtomicBool::new(false);
        if self.refused_at.is_some_and(|at| time::now() < at + REGISTER_BACKOFF) {
            return None;
        }
        match self.pools.register(bytes.as_ptr().cast()) {
            Ok(_) => return self.find(bytes),
            // They are not from a pool.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => {
                self.refused_at = Some(time::now());
                if !WARNED.swap(true, Ordering::Relaxed) {
                    tracing::warn!(%error, "RDMA data is being copied, which is slow");
                }
            }
        }
        None
    }
}

impl<V: Verbs> Clone for Space<V> {
    fn clone(&self) -> Self {
        Self { pools: self.pools.clone(), refused_at: self.refused_at }
    }
}

struct PoolRegistrar<V: Verbs> {
    domain: Arc<V::Domain>,
    access: Access,
}

impl<V: Verbs> Registrar for PoolRegistrar<V> {
    fn register(&self, region: NonNull<[u8]>) -> io::Result<u64> {
        // SAFETY: a pool has its regions deregistered before it unmaps them, this holds the domain
        // until then, and the access is not remote.
        let registered = unsafe { self.domain.register(region, self.access) };
        registered.map(|Region(handle)| handle).map_err(|error| explain(region.len(), error))
    }

    fn deregister(&self, _: NonNull<[u8]>, handle: u64) {
        // SAFETY: `register` gave the handle, which is given back once.
        unsafe { self.domain.deregister(Region(handle)) };
    }
}

fn explain(len: usize, error: io::Error) -> io::Error {
    let remedy = match error.kind() {
        io::ErrorKind::OutOfMemory | io::ErrorKind::PermissionDenied => {
            "; raise the limit on locked memory (`ulimit -l`, or LimitMEMLOCK for a service)"
        }
        _ => "",
    };
    io::Error::other(format!("cannot register {len} bytes with the RDMA device: {error}{remedy}"))
}

/// Zeroed, registered memory outside any pool. A device may be writing it, so it is only copied.
pub(crate) struct Memory<V: Verbs> {
    region: Region,
    key: u32,
    domain: Arc<V::Domain>,
    mapping: Mapping,
}

impl<V: Verbs> Memory<V> {
    pub(crate) fn new(domain: &Arc<V::Domain>, len: usize, access: Access) -> io::Result<Self> {
        u32::try_from(len).map_err(|_| io::Error::other("a region cannot be 4 GiB or more"))?;
        let mapping = Mapping::lazy(len)?;
        mapping.keep_from_children()?;
        // SAFETY: `drop` deregisters it before the mapping and the domain go, and this type makes
        // no reference to it.
        let (region, key) = unsafe {
            let region = domain.register(mapping.bytes(), access).map_err(|e| explain(len, e))?;
            (region, domain.remote_key(region))
        };
        Ok(Self { region, key, domain: domain.clone(), mapping })
    }

    pub(crate) fn len(&self) -> usize {
        self.mapping.bytes().len()
    }

    /// # Panics
    ///
    /// If the range is out of bounds, as do the methods below.
    #[inline]
    pub(crate) fn span(&self, offset: u32, len: u32) -> Span {
        let bytes = self.mapping.bytes();
        assert!(offset as usize + len as usize <= bytes.len(), "a range is outside its region");
        // SAFETY: that is in bounds.
        Span { start: unsafe { bytes.cast::<u8>().add(offset as usize) }, len, region: self.region }
    }

    /// What a peer calls the byte at `offset`, if the memory has remote access.
    #[inline]
    pub(crate) fn remote(&self, offset: u32) -> Remote {
        Remote { address: self.span(offset, 0).start.addr().get() as u64, key: self.key }
    }

    #[inline]
    pub(crate) fn store(&self, offset: u32, from: &[u8]) -> Span {
        let span = self.span(offset, from.len().try_into().unwrap_or(u32::MAX));
        // SAFETY: the span is as long as `from`, and is mapped. A device that uses it meanwhile
        // can only make a mixture of bytes.
        unsafe { span.start.copy_from_nonoverlapping(NonNull::from(from).cast(), from.len()) };
        span
    }

    #[inline]
    pub(crate) fn load(&self, offset: u32, into: &mut [u8]) {
        let len = into.len();
        let span = self.span(offset, len.try_into().unwrap_or(u32::MAX));
        // SAFETY: as above.
        unsafe { span.start.copy_to_nonoverlapping(NonNull::from(into).cast(), len) };
    }
}

impl<V: Verbs> Drop for Memory<V> {
    fn drop(&mut self) {
        // SAFETY: `new` registered it.
        unsafe { self.domain.deregister(self.region) };
    }
}
