//! A command's data pointer: where in the IOMMU's addresses its data lies.
//!
//! PRPs serve wherever they can, since every drive gets those right. An SGL is used only for
//! segments that do not meet at page boundaries.

use std::io;
use std::sync::Arc;

use bdev_core::internal::{plain_segment, raw_segments};
use bdev_core::{Io, IoError};
use nvme_host::internal::{Data, Tag};
use nvme_spec::{Command, Direction, DsmRange, Sgl};
use vfio_pci::{DmaMemory, DmaSpace};
use zerocopy::IntoBytes;

/// The controller's memory page, which is always set to the smallest.
pub(crate) const PAGE: usize = 4096;
const PAGE_MASK: u64 = PAGE as u64 - 1;
const PRP_SIZE: usize = size_of::<u64>();

/// What a command's list can describe. A list has at most a page, so none is chained.
///
/// PRPs fill at most half of it, because some drives take an entry that ends a page for a link to
/// another list, and so corrupt data.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    /// A power of two, so that no list crosses a page.
    pub(crate) list_len: usize,
    pub(crate) sgls: bool,
}

impl Format {
    pub(crate) const MAX_TRANSFER: usize = PAGE / 2 / PRP_SIZE * PAGE;

    /// For transfers of up to `transfer` bytes, a power of two.
    pub(crate) fn new(transfer: usize, sgls: bool) -> Self {
        Self { list_len: (2 * transfer / PAGE * PRP_SIZE).clamp(512, PAGE), sgls }
    }

    pub(crate) fn max_descriptors(self) -> usize {
        self.list_len / Sgl::SIZE
    }
}

/// A command's data in memory of its own: a page for the list, then the data.
///
/// A command that was passed through may move more than it says. All that lies past its data is
/// then a null pointer, which the IOMMU refuses.
struct DataCopy {
    tag: Tag,
    memory: DmaMemory,
    returns: bool,
}

pub(crate) struct Pointers {
    name: Arc<str>,
    dma: DmaSpace,
    format: Format,
    /// One for each tag.
    lists: Arc<DmaMemory>,
    /// A page for each tag, from the first deallocation on. Some drives read a whole page of
    /// ranges, however few there are.
    ranges: Option<DmaMemory>,
    copies: Vec<DataCopy>,
    complained: bool,
}

impl Pointers {
    pub(crate) fn new(
        name: Arc<str>,
        dma: DmaSpace,
        format: Format,
        lists: Arc<DmaMemory>,
    ) -> Self {
        Self { name, dma, format, lists, ranges: None, copies: Vec::new(), complained: false }
    }

    /// The two PRP entries of data that starts a page, needs no list, and is mapped already.
    #[inline(always)]
    pub(crate) fn without_list(&self, io: &Io) -> Option<[u64; 2]> {
        let (start, len) = plain_segment(io)?;
        let iova = || Some(self.dma.known_iova(start)?.0);
        match len {
            ..=PAGE => Some([iova()?, 0]),
            _ if len <= 2 * PAGE => iova().map(|iova| [iova, iova + PAGE as u64]),
            _ => None,
        }
    }

    /// Sets the pointer of any command that has data.
    pub(crate) fn set(
        &mut self,
        tag: Tag,
        command: &mut Command,
        data: Data<'_>,
    ) -> Result<(), IoError> {
        let list = tag.index() * self.format.list_len;
        let described = match data {
            Data::None => Ok(()),
            Data::Range(range) => self.range(tag, range, command),
            Data::Heap(bytes) => self.copy(tag, bytes, command),
            Data::Pooled(io) if suits_prps(io) => self.prps(io, list, command),
            Data::Pooled(io) if self.suits_an_sgl(io) => self.sgl(io, list, command),
            Data::Pooled(_) => return Err(IoError::InvalidLength),
        };
        described.map_err(|cause| self.unmappable(cause))
    }

    fn suits_an_sgl(&self, io: &Io) -> bool {
        self.format.sgls
            && raw_segments(io).len() <= self.format.max_descriptors()
            && raw_segments(io).all(|(start, len)| (start.addr() | len) % 4 == 0)
    }

    fn prps(&self, io: &Io, list: usize, command: &mut Command) -> io::Result<()> {
        let mut prps = Prps::new(&self.lists, list);
        for (start, len) in raw_segments(io).filter(|&(_, len)| len > 0) {
            prps.push(self.dma.iova(start)?.0, len);
        }
        prps.finish(command);
        Ok(())
    }

    fn sgl(&self, io: &Io, list: usize, command: &mut Command) -> io::Result<()> {
        let mut end = list;
        for (start, len) in raw_segments(io).filter(|&(_, len)| len > 0) {
            self.lists
                .copy_from(end, Sgl::data_block(self.dma.iova(start)?.0, len as u32).as_bytes());
            end += Sgl::SIZE;
        }
        command.set_sgl(Sgl::last_segment(self.lists.iova().0 + list as u64, (end - list) as u32));
        Ok(())
    }

    fn range(&mut self, tag: Tag, range: &DsmRange, command: &mut Command) -> io::Result<()> {
        let tags = self.lists.len() / self.format.list_len;
        let ranges = match &mut self.ranges {
            Some(ranges) => ranges,
            none => none.insert(self.dma.alloc(tags * PAGE, None)?),
        };
        ranges.copy_from(tag.index() * PAGE, range.as_bytes());
        command.set_prp(ranges.iova().0 + (tag.index() * PAGE) as u64, 0);
        Ok(())
    }

    fn copy(&mut self, tag: Tag, bytes: &[u8], command: &mut Command) -> io::Result<()> {
        let memory = self.dma.alloc(PAGE + bytes.len(), None)?;
        memory.copy_from(PAGE, bytes);
        let mut prps = Prps::new(&memory, 0);
        prps.push(memory.iova().0 + PAGE as u64, bytes.len());
        prps.finish(command);
        let returns = command.direction() == Direction::ControllerToHost;
        self.copies.push(DataCopy { tag, memory, returns });
        Ok(())
    }

    #[cold]
    fn unmappable(&mut self, cause: io::Error) -> IoError {
        if !std::mem::replace(&mut self.complained, true) {
            tracing::error!(
                "{}: requests fail, as the drive cannot reach them: {cause}",
                self.name
            );
        }
        IoError::Os(rustix::io::Errno::NOMEM.raw_os_error())
    }

    /// Frees a completed command's copy, if it has one, and gives `place` what that received.
    pub(crate) fn copy_back<'a>(&mut self, tag: Tag, place: impl FnOnce() -> Option<&'a mut [u8]>) {
        let Some(index) = self.copies.iter().position(|copy| copy.tag == tag) else { return };
        let DataCopy { memory, returns, .. } = self.copies.swap_remove(index);
        if returns && let Some(place) = place() {
            memory.copy_to(PAGE, place);
        }
    }

    /// The memory that it has mapped for commands' data.
    pub(crate) fn take_copies(&mut self) -> impl Sized + use<> {
        (self.ranges.take(), std::mem::take(&mut self.copies))
    }
}

/// Whether the data starts on a dword, and its segments meet at page boundaries.
fn suits_prps(io: &Io) -> bool {
    let mut segments = raw_segments(io).filter(|&(_, len)| len > 0);
    let Some((start, len)) = segments.next() else { return false };
    let mut end = start.addr() + len;
    start.addr() % 4 == 0
        && segments.all(|(start, len)| {
            (std::mem::replace(&mut end, start.addr() + len) | start.addr()) % PAGE == 0
        })
}

/// A PRP list in the making. The first entry stays out of it, since that goes in the command.
struct Prps<'a> {
    memory: &'a DmaMemory,
    list: usize,
    first: u64,
    second: u64,
    count: usize,
}

impl<'a> Prps<'a> {
    fn new(memory: &'a DmaMemory, list: usize) -> Self {
        Self { memory, list, first: 0, second: 0, count: 0 }
    }

    fn push(&mut self, mut iova: u64, len: usize) {
        let end = iova + len as u64;
        while iova < end {
            match self.count {
                0 => self.first = iova,
                1 => self.second = iova,
                count => self.memory.store(self.list + (count - 1) * PRP_SIZE, iova.to_le()),
            }
            self.count += 1;
            iova = (iova | PAGE_MASK) + 1;
        }
    }

    fn finish(self, command: &mut Command) {
        if self.count <= 2 {
            return command.set_prp(self.first, self.second);
        }
        self.memory.store(self.list, self.second.to_le());
        command.set_prp(self.first, self.memory.iova().0 + self.list as u64);
    }
}
