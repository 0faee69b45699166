//! A request: a recycled slot that owns its buffers.

mod data;
mod fan_out;
mod home;
mod ticket;

use std::fmt;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use dma_buffer::Buf;

use self::data::Segments;
pub use self::fan_out::FanOut;
pub(crate) use self::home::Home;
pub use self::ticket::Ticket;
use crate::error::IoError;

/// What a request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// Fills the buffers from the blocks.
    Read,
    /// Stores the buffers in the blocks.
    Write,
    /// Makes every completed write durable. It has no blocks.
    Flush,
    /// Says that the blocks are no longer needed, so that their space can be freed.
    Unmap,
    /// Stores zeroes in the blocks.
    WriteZeroes,
    /// Fails as [`IoError::Miscompare`] unless the blocks equal the buffers.
    Compare,
}

impl Op {
    pub(crate) const COUNT: usize = Self::Compare as usize + 1;

    #[inline]
    pub(crate) fn has_data(self) -> bool {
        matches!(self, Self::Read | Self::Write | Self::Compare)
    }

    #[inline]
    pub(crate) fn modifies(self) -> bool {
        matches!(self, Self::Write | Self::Unmap | Self::WriteZeroes)
    }
}

/// Sees requests on their way back up. See [`Io::on_completion`].
pub trait Hook {
    /// `io` is back with its range and flags as they were when the hook was set. Complete it to
    /// pass it on, or submit it again. This is never called from inside a `submit`.
    fn completed(self: Rc<Self>, io: Io, tag: u64, result: Result<(), IoError>);

    /// Called in place of `completed` when the request ends after its reactor.
    #[doc(hidden)]
    fn abandoned(&self, _tag: u64) {}
}

/// Whether a read may leave its buffers untouched.
#[derive(Clone, Copy, PartialEq)]
enum Fill {
    Required,
    /// The originator does not care, and no disk has seen the request yet.
    Waived,
    /// It is at the first disk, the only one that may take the originator at its word.
    Skippable,
}

/// What a layer may edit, and gets back unedited.
#[derive(Clone, Copy)]
struct Request {
    lba: u64,
    blocks: u64,
    fua: bool,
    may_unmap: bool,
    fill: Fill,
}

impl Request {
    #[inline]
    fn new(lba: u64, blocks: u64) -> Self {
        Self { lba, blocks, fua: false, may_unmap: false, fill: Fill::Required }
    }
}

struct Frame {
    hook: Rc<dyn Hook>,
    tag: u64,
    request: Request,
}

/// Its vectors keep their capacity from one request to the next.
struct Slot {
    op: Op,
    request: Request,
    result: Result<(), IoError>,
    /// Views of `bufs`, or of the parent's data.
    segments: Segments,
    bufs: Vec<Buf>,
    frames: Vec<Frame>,
    /// A key into the home's table of parents.
    parent: Option<usize>,
    home: Rc<Home>,
}

/// A request, from [`DiskChannel::io`](crate::DiskChannel::io).
///
/// It is the size of a pointer, and whoever holds it holds its buffers. Dropping one that somebody
/// waits for completes it as [`IoError::Aborted`].
pub struct Io(ManuallyDrop<Box<Slot>>);

impl Io {
    /// What it does.
    #[inline]
    pub fn op(&self) -> Op {
        self.0.op
    }

    /// Its first block.
    #[inline]
    pub fn lba(&self) -> u64 {
        self.0.request.lba
    }

    /// How many blocks it covers.
    #[inline]
    pub fn blocks(&self) -> u64 {
        self.0.request.blocks
    }

    /// Readdresses it, as a layer does before it forwards the request.
    #[inline]
    pub fn set_range(&mut self, lba: u64, blocks: u64) {
        (self.0.request.lba, self.0.request.blocks) = (lba, blocks);
    }

    /// Force unit access: a write or write zeroes must be durable when it completes.
    #[inline]
    pub fn fua(&self) -> bool {
        self.0.request.fua
    }

    /// See [`fua`](Self::fua).
    #[inline]
    pub fn set_fua(&mut self, fua: bool) {
        self.0.request.fua = fua;
    }

    /// A write zeroes may free the blocks' space.
    #[inline]
    pub fn may_unmap(&self) -> bool {
        self.0.request.may_unmap
    }

    /// See [`may_unmap`](Self::may_unmap).
    #[inline]
    pub fn set_may_unmap(&mut self, may_unmap: bool) {
        self.0.request.may_unmap = may_unmap;
    }

    /// Lets a null disk leave this read's buffers as they are. Set it only for buffers that nobody
    /// else will see. It has no effect through a layer.
    #[inline]
    pub fn waive_fill(&mut self) {
        self.0.request.fill = Fill::Waived;
    }

    #[inline]
    pub(crate) fn may_skip_fill(&self) -> bool {
        self.0.request.fill == Fill::Skippable
    }

    #[inline]
    pub(crate) fn enter_disk(&mut self) {
        let fill = &mut self.0.request.fill;
        *fill = if *fill == Fill::Waived { Fill::Skippable } else { Fill::Required };
    }

    /// Makes a finished request into a new one, with the same buffers and no flags.
    ///
    /// # Panics
    ///
    /// If somebody waits for it: only its originator may do this.
    #[inline]
    pub fn reuse(&mut self, op: Op, lba: u64, blocks: u64) {
        self.assert_originator();
        (self.0.op, self.0.request) = (op, Request::new(lba, blocks));
    }

    /// Has `hook` called with `tag` when the request is next completed. Hooks stack: the one that
    /// was set last is called first.
    #[inline]
    pub fn on_completion(&mut self, hook: Rc<dyn Hook>, tag: u64) {
        let request = self.0.request;
        self.0.frames.push(Frame { hook, tag, request });
    }

    /// Ends this holder's part. Whoever waits for the request hears later in the reactor's turn.
    #[inline]
    pub fn complete(self, result: Result<(), IoError>) {
        Home::complete(self.into_slot(), result);
    }

    /// Calls the next hook here and now, which is allowed only from inside another.
    #[inline]
    pub(crate) fn pass_up(mut self, result: Result<(), IoError>) {
        match self.0.frames.pop() {
            Some(Frame { hook, tag, request }) => {
                self.0.request = request;
                hook.completed(self, tag, result);
            }
            None => self.complete(result),
        }
    }

    #[inline]
    #[track_caller]
    fn assert_originator(&self) {
        let own = self.0.frames.is_empty() && self.0.parent.is_none();
        assert!(own, "only a request's originator may change its operation or its buffers");
    }

    #[inline]
    fn from_slot(slot: Box<Slot>) -> Self {
        Self(ManuallyDrop::new(slot))
    }

    #[inline]
    fn into_slot(self) -> Box<Slot> {
        // SAFETY: the outer `ManuallyDrop` keeps `drop` from taking the slot again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Drop for Io {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self` is not used again.
        Home::complete(unsafe { ManuallyDrop::take(&mut self.0) }, Err(IoError::Aborted));
    }
}

impl fmt::Debug for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Io({:?} {}+{})", self.op(), self.lba(), self.blocks())
    }
}
