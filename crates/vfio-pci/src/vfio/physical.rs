//! For the lab alone: I/O addresses that equal physical ones.
//!
//! A device that QEMU serves from another process bypasses the emulated IOMMU, and takes each
//! address as physical. The memory is mapped through VFIO all the same, which pins it. Memory that
//! is scattered is first moved to consecutive pages, so nobody may use it while it is being mapped.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dma_buffer::internal::Mapping;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use zerocopy::IntoBytes;

use super::container::Container;
use super::failed;
use crate::Iova;
use crate::dma::Iommu;

const SWITCH: &str = "MILLRACE_LAB_PHYSICAL_IOVA";

pub(super) fn if_wanted(container: Arc<Container>) -> Arc<dyn Iommu> {
    match std::env::var_os(SWITCH) {
        // The lab builds with assertions. Nothing in its environment can make a release do this.
        Some(value) if cfg!(debug_assertions) && value == "1" => {
            Arc::new(Physical { container, users: Mutex::default() })
        }
        _ => container,
    }
}

struct Physical {
    container: Arc<Container>,
    /// Memory that is mapped twice has one address both times.
    users: Mutex<BTreeMap<(Iova, usize), usize>>,
}

impl Physical {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<(Iova, usize), usize>> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Iommu for Physical {
    unsafe fn map(&self, memory: NonNull<[u8]>) -> io::Result<Iova> {
        let mut users = self.lock();
        if address_of(memory).map_err(failed(SWITCH))?.is_none() {
            // SAFETY: the memory is valid, and whoever sets the switch answers for its other users.
            unsafe { gather(memory) }.map_err(failed(SWITCH))?;
        }
        let moved = || io::Error::other(format!("{SWITCH}: the kernel moved the pages"));
        let iova = address_of(memory)?.ok_or_else(moved)?;
        if !users.contains_key(&(iova, memory.len())) {
            // SAFETY: the caller says so.
            unsafe { self.container.map_at(Some(iova), memory) }?;
            if address_of(memory).ok() != Some(Some(iova)) {
                self.container.unmap(iova, memory.len());
                return Err(moved());
            }
        }
        *users.entry((iova, memory.len())).or_default() += 1;
        Ok(iova)
    }

    fn unmap(&self, iova: Iova, len: usize) {
        let mut users = self.lock();
        match users.remove(&(iova, len)) {
            Some(count @ 2..) => drop(users.insert((iova, len), count - 1)),
            _ => self.container.unmap(iova, len),
        }
    }
}

/// The physical address, if the pages are consecutive.
fn address_of(memory: NonNull<[u8]>) -> io::Result<Option<Iova>> {
    let frames = frames(memory)?;
    let consecutive = frames.windows(2).all(|pair| pair[0] + 1 == pair[1]);
    Ok(consecutive.then(|| Iova(frames[0] * page_size() as u64)))
}

/// The physical number of each page.
fn frames(memory: NonNull<[u8]>) -> io::Result<Vec<u64>> {
    // SAFETY: backing the pages changes no contents.
    unsafe { mm::madvise(memory.as_ptr().cast(), memory.len(), Advice::LinuxPopulateWrite) }?;
    let mut entries = vec![0u64; memory.len() / page_size()];
    let first = (memory.addr().get() / page_size() * 8) as u64;
    File::open("/proc/self/pagemap")?.read_exact_at(entries.as_mut_bytes(), first)?;
    entries.iter_mut().for_each(|entry| *entry &= (1 << 55) - 1);
    if entries.contains(&0) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is only for root"));
    }
    Ok(entries)
}

/// Puts `memory` on consecutive pages, which it picks out of a larger piece.
///
/// # Safety
///
/// `memory` must be valid, private to the process, and not in use.
unsafe fn gather(memory: NonNull<[u8]>) -> io::Result<()> {
    let (page, len) = (page_size(), memory.len());
    for spare in [4 << 20, 64 << 20, 256 << 20] {
        let heap = Mapping::lazy(len + spare)?;
        let mut pages: Vec<(u64, usize)> = frames(heap.bytes())?.into_iter().zip(0..).collect();
        pages.sort_unstable();
        let Some(run) = pages.chunk_by(|a, b| a.0 + 1 == b.0).find_map(|run| run.get(..len / page))
        else {
            continue;
        };
        let (heap, start) = (heap.bytes().cast::<u8>(), memory.cast::<u8>());
        // The old addresses stay mapped, so that `heap` ends up unmapping only its own.
        let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: all addresses are inside `heap` or `memory`, which ends with the same contents.
        // It is replaced whole at first, since a reserved hugepage cannot be replaced in parts.
        unsafe {
            for (to, &(_, from)) in run.iter().enumerate() {
                heap.add(from * page).copy_from(start.add(to * page), page);
            }
            let fixed = MapFlags::PRIVATE | MapFlags::FIXED;
            mm::mmap_anonymous(start.as_ptr().cast(), len, access, fixed)?;
            let mut to = start;
            for piece in run.chunk_by(|a, b| a.1 + 1 == b.1) {
                let (from, len) = (heap.add(piece[0].1 * page), piece.len() * page);
                mm::mremap_fixed(from.as_ptr().cast(), len, len, flags, to.as_ptr().cast())?;
                to = to.add(len);
            }
        }
        return Ok(());
    }
    Err(io::Error::new(io::ErrorKind::OutOfMemory, "too few free pages are consecutive"))
}
