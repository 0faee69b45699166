//! Anonymous memory from the kernel.

use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

pub(crate) const HUGEPAGE: usize = 2 << 20;

static RESERVED_HUGEPAGES: AtomicBool = AtomicBool::new(true);

/// From now on this process leaves the system's reserved hugepages to others.
pub fn forgo_reserved_hugepages() {
    RESERVED_HUGEPAGES.store(false, Ordering::Relaxed);
}

/// Whether `len` bytes should go on reserved hugepages. Ordinary pages on the right node are better
/// than huge ones on another.
fn suits_hugepages(len: usize, node: Option<u32>) -> bool {
    let free = |node| {
        let path = format!("/sys/devices/system/node/node{node}/hugepages/hugepages-2048kB");
        fs::read_to_string(path + "/free_hugepages").ok()?.trim().parse::<usize>().ok()
    };
    len.is_multiple_of(HUGEPAGE)
        && RESERVED_HUGEPAGES.load(Ordering::Relaxed)
        && node.and_then(free).is_none_or(|free| free >= len / HUGEPAGE)
}

/// Zeroed, page-aligned memory that is unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// What the kernel returned, which is wider where `start` had to be aligned.
    whole: (*mut std::ffi::c_void, usize),
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Memory that starts on a 2 MiB boundary and shares no 2 MiB of addresses with any other. It
    /// is on reserved hugepages if the system has enough of them, and otherwise as [`Self::lazy`].
    /// It is [kept from children](Self::keep_from_children).
    pub fn for_devices(len: usize) -> io::Result<Self> {
        Self::on_node(len, None)
    }

    /// As [`Self::for_devices`], from NUMA node `node` while that has memory.
    pub fn on_node(len: usize, node: Option<u32>) -> io::Result<Self> {
        let huge = || Self::map(len, 1, MapFlags::HUGETLB | MapFlags::HUGE_2MB).ok();
        let huge = suits_hugepages(len, node).then(huge).flatten();
        let mapping = huge.map_or_else(|| Self::alone(len), Ok)?;
        mapping.keep_from_children()?;
        if let Some(node) = node {
            mapping.prefer_node(node);
        }
        Ok(mapping)
    }

    fn alone(len: usize) -> io::Result<Self> {
        let stretch = len.checked_next_multiple_of(HUGEPAGE).ok_or(io::ErrorKind::OutOfMemory)?;
        let mut mapping = Self::lazy(stretch)?;
        mapping.len = len;
        // Closing the rest keeps a transparent hugepage from backing more than was asked for.
        let open = len.next_multiple_of(rustix::param::page_size());
        // SAFETY: the range is the end of this mapping, which nobody is given.
        unsafe {
            let rest = mapping.start.add(open).as_ptr().cast();
            mm::mprotect(rest, stretch - open, MprotectFlags::empty())?;
        }
        Ok(mapping)
    }

    /// Memory that is backed when first written, by transparent hugepages where they are allowed.
    pub fn lazy(len: usize) -> io::Result<Self> {
        let align = if len >= HUGEPAGE { HUGEPAGE } else { 1 };
        let mapping = Self::map(len, align, MapFlags::NORESERVE)?;
        // SAFETY: the range is this mapping's, and the advice changes no contents. It is only a
        // hint, which a kernel without transparent hugepages refuses.
        let _ = unsafe { mm::madvise(mapping.start.as_ptr().cast(), len, Advice::LinuxHugepage) };
        Ok(mapping)
    }

    fn map(len: usize, align: usize, flags: MapFlags) -> io::Result<Self> {
        let padded = len.checked_add(align - 1).ok_or(io::ErrorKind::OutOfMemory)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let whole = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), padded, access, MapFlags::PRIVATE | flags)
        }?;
        let start = whole.cast::<u8>().map_addr(|addr| addr.next_multiple_of(align));
        let start = NonNull::new(start).expect("mmap never picks address zero");
        Ok(Self { start, len, whole: (whole, padded) })
    }

    /// Leaves the memory out of any child that this process forks, as memory for a device must be.
    ///
    /// A page that a child shares is copied when the parent next writes to it, and a device goes on
    /// using the original. From 5.12, Linux avoids that for pinned pages by copying them all during
    /// the fork, which fails if they are hugepages and none are spare. But direct I/O pins nothing
    /// before 6.5, so a write to one buffer would lose a read into another on the same hugepage.
    pub fn keep_from_children(&self) -> io::Result<()> {
        // SAFETY: the range is this mapping's, and the advice changes nothing in this process.
        Ok(unsafe { mm::madvise(self.whole.0, self.whole.1, Advice::LinuxDontFork) }?)
    }

    /// Asks that pages not yet touched come from NUMA node `node` while it has any. It is only a
    /// hint, which a kernel without NUMA or a container's filter refuses.
    pub fn prefer_node(&self, node: u32) {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let node = node as usize;
        let mut mask: [libc::c_ulong; 1024 / BITS] = [0; _];
        let Some(word) = mask.get_mut(node / BITS) else { return };
        *word = 1 << (node % BITS);
        // The kernel reads one bit fewer than it is told.
        let bits = mask.len() * BITS + 1;
        let (start, policy) = (self.start.as_ptr(), libc::MPOL_PREFERRED);
        // SAFETY: the range is this mapping's, a policy changes no contents, and `mask` is as long
        // as the call is told.
        unsafe { libc::syscall(libc::SYS_mbind, start, self.len, policy, mask.as_ptr(), bits, 0) };
    }

    /// The memory, valid until `self` is dropped.
    #[inline]
    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is exactly what `map` mapped, and `bytes` promised no longer life.
        let _ = unsafe { mm::munmap(self.whole.0, self.whole.1) };
    }
}
