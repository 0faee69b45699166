//! The seam above verbs and the connection manager: as much of them as NVMe needs.
//!
//! Every object is destroyed when it is dropped. Descriptors do not block, and a call that finds no
//! event fails as `WouldBlock`.

#[cfg(feature = "rdma")]
pub(crate) mod system;

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::rc::Rc;

use crate::device::Devices;

/// A source of RDMA devices.
pub trait Verbs: Clone + Send + Sync + 'static {
    /// A listener's or a connection's identity with the connection manager.
    type Id: Id;
    /// An open device.
    type Context: Context;
    /// A protection domain.
    type Domain: Domain;
    /// A completion channel.
    type Channel: Channel;
    /// A completion queue.
    type Cq: CompletionQueue;
    /// A shared receive queue.
    type Srq: ReceiveQueue;
    /// A reliable connected queue pair.
    type Qp: QueuePair;

    /// The devices that are in use.
    fn devices(&self) -> &Devices<Self>;
    /// Listens on `address`.
    fn listen(&self, address: SocketAddr, backlog: u16) -> io::Result<Self::Id>;
    /// Starts to look for the device that reaches `address`.
    fn resolve(&self, address: SocketAddr) -> io::Result<Self::Id>;
    /// Opens the device that `id` has come to use.
    fn context(id: &Self::Id) -> io::Result<Self::Context>;
    /// Makes a protection domain.
    fn domain(context: &Self::Context) -> io::Result<Self::Domain>;
    /// Makes a completion channel.
    fn channel(context: &Self::Context) -> io::Result<Self::Channel>;
    /// Makes a completion queue.
    fn cq(channel: &Self::Channel, entries: u32) -> io::Result<Self::Cq>;
    /// Makes a shared receive queue.
    fn srq(domain: &Self::Domain, entries: u32) -> io::Result<Self::Srq>;
    /// Makes `id`'s queue pair.
    fn qp(
        id: &Rc<Self::Id>,
        domain: &Self::Domain,
        cq: &Self::Cq,
        srq: Option<&Self::Srq>,
        shape: Shape,
    ) -> io::Result<Self::Qp>;
}

/// A connection id. It has a descriptor of its own, so it can move to another reactor.
pub trait Id: AsFd + Send + Sized + 'static {
    /// The connection manager's next event.
    fn next_event(&self) -> io::Result<Event<Self>>;
    /// Tells its device from every other that is open.
    fn device(&self) -> usize;
    /// This end's address and the peer's.
    fn addresses(&self) -> (SocketAddr, SocketAddr);
    /// Follows [`Event::AddressResolved`].
    fn resolve_route(&self) -> io::Result<()>;
    /// Follows [`Event::RouteResolved`], once there is a queue pair.
    fn connect(&self, terms: &Terms) -> io::Result<()>;
    /// Answers an [`Event::Request`], once there is a queue pair.
    fn accept(&self, terms: &Terms) -> io::Result<()>;
    /// Answers an [`Event::Request`].
    fn reject(&self, private_data: &[u8]);
    /// Tells the peer that the connection is over, if it does not know.
    fn disconnect(&self);
}

/// What one end of a connection proposes or grants, from that end's view.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// What the protocol above has to say. The network may pad it.
    pub private_data: Vec<u8>,
    /// How many RDMA reads this end may have outstanding.
    pub reads_out: u8,
    /// How many of the peer's it serves at once.
    pub reads_in: u8,
}

/// News from the connection manager.
#[derive(Debug)]
pub enum Event<I> {
    /// A peer wants a connection. The terms are the most that this end may grant, except on Intel's
    /// iWARP: that reports its own depth as `reads_out`, and settles the real one itself.
    Request(I, Terms),
    /// The id has a device.
    AddressResolved,
    /// It has a path.
    RouteResolved,
    /// The connection is up. The end that asked for it gets the other's private data.
    Established(Vec<u8>),
    /// The peer refused, with this private data, or nothing listens there.
    Rejected(Vec<u8>),
    /// A step of making the connection failed.
    Failed(io::Error),
    /// The connection has ended.
    Disconnected,
    /// The device is going, or the address has moved to another. The id is of no more use.
    DeviceGone,
}

/// An open device. Its descriptor signals [`Notice`]s.
pub trait Context: AsFd + Send + Sync + 'static {
    /// What it can do.
    fn capabilities(&self) -> &Capabilities;
    /// Its next asynchronous event.
    fn next_notice(&self) -> io::Result<Notice>;
}

/// What a device can do.
#[derive(Clone, Debug)]
pub struct Capabilities {
    /// Such as `mlx5_0`.
    pub name: String,
    /// It is iWARP: the sink of an RDMA read needs remote write access, and a message that finds no
    /// receive ends its connection.
    pub iwarp: bool,
    /// The most entries in a send or receive queue.
    pub queue_entries: u32,
    /// The most entries in a completion queue.
    pub cq_entries: u32,
    /// The most entries in a shared receive queue, or zero if it has none.
    pub srq_entries: u32,
    /// The most RDMA reads that a queue pair has outstanding.
    pub reads_out: u8,
    /// The most that it serves.
    pub reads_in: u8,
    /// It has send-with-invalidate.
    pub invalidates: bool,
    /// Its memory windows of type 2.
    pub windows: Windows,
    /// It may go on reading an unsignalled write's memory after later requests have completed.
    pub lingers_on_unsignalled: bool,
    /// A message that comes while it is still accepting a connection may lie unseen until the peer
    /// sends something more.
    pub overlooks_first_message: bool,
}

/// How far a device's memory windows can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Windows {
    /// It has none.
    Absent,
    /// A window's key reaches all of the region beneath it.
    Unbounded,
    /// A window's key reaches only the window.
    Bounded,
}

/// An asynchronous event. A queue pair is named by its [`Shape::label`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The queue pair is in its error state, and will take no more from its shared receive queue.
    LastReceive(u64),
    /// The queue pair has failed.
    Broken(u64),
    /// The device, or a queue that connections share, has failed.
    Fatal,
}

/// A memory region's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(pub(crate) u64);

/// Who may reach a region, besides its own device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nobody.
    Local,
    /// Peers, through windows that are bound to it.
    ThroughWindows,
    /// The peers of its domain's queue pairs may write it.
    RemoteWrite,
    /// They may read and write it.
    Remote,
}

/// A protection domain.
pub trait Domain: Send + Sync + 'static {
    /// Registers `memory`.
    ///
    /// # Safety
    ///
    /// It must stay mapped until it is deregistered, which must precede the domain's end. Rust may
    /// hold no reference to memory that has remote access.
    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<Region>;

    /// The key that peers use.
    ///
    /// # Safety
    ///
    /// `region` must be registered with this domain.
    unsafe fn remote_key(&self, region: Region) -> u32;

    /// Ends a registration.
    ///
    /// # Safety
    ///
    /// `region` must be registered with this domain, and is not used again.
    unsafe fn deregister(&self, region: Region);
}

/// A completion channel. Its descriptor signals when an armed queue gets a completion.
pub trait Channel: AsFd + 'static {
    /// Consumes the signals so far.
    fn clear(&self);
}

/// A completion queue.
pub trait CompletionQueue: 'static {
    /// Fills the start of `into`, and says how much of it.
    fn poll(&mut self, into: &mut [WorkCompletion; BATCH]) -> usize;
    /// Has the next completion signal the channel.
    fn arm(&mut self);
    /// Makes it larger. Not every device can.
    fn resize(&mut self, entries: u32) -> io::Result<()>;
}

/// The most completions that one poll takes.
pub(crate) const BATCH: usize = 64;

/// The end of a work request. After a failure, only `id` and `qp` mean anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct WorkCompletion {
    /// The request's.
    pub id: u64,
    /// The queue pair's number.
    pub qp: u32,
    /// The bytes that were received.
    pub len: u32,
    /// The key that a received message invalidated.
    pub invalidated: Option<u32>,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
}

/// Why a work request failed. Its queue pair is in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("the queue pair was stopped")]
    Flushed,
    #[error("the peer refused a key, an address or a length that it had given")]
    RemoteAccess,
    #[error("a message was too long, or otherwise not valid")]
    InvalidMessage,
    #[error("the peer does not answer")]
    Unanswered,
    #[error("the device reported work completion status {0}")]
    Other(u8),
}

/// Registered bytes.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The first.
    pub start: NonNull<u8>,
    /// How many.
    pub len: u32,
    /// The region that they lie in.
    pub region: Region,
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// A queue that takes receives.
pub trait ReceiveQueue: 'static {
    /// Posts a receive for each of `slots`, in one call. Slot 0 has `id` and lies at `first`, and
    /// the others follow it in both without gaps.
    ///
    /// # Safety
    ///
    /// Each slot must lie in the region, and is the device's until its completion has been polled
    /// or the queue is dropped.
    unsafe fn post_receives(&mut self, id: u64, first: Span, slots: &[u32]) -> io::Result<()>;
}

/// The sizes of a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The entries of its send queue.
    pub sends: u32,
    /// The entries of its receive queue, unless it uses a shared one.
    pub receives: u32,
    /// The longest send that it would like to have inline.
    pub inline_len: u32,
    /// Its name in [`Notice`]s. Unlike its number, this is never used again.
    pub label: u64,
}

/// What a work request on a send queue does.
#[derive(Clone, Copy, Debug)]
pub enum Request {
    /// Sends a message, inline if it is short enough. It may invalidate one of the peer's keys.
    Send(Span, Option<u32>),
    /// An RDMA write.
    Write(Span, Remote),
    /// An RDMA read.
    Read(Span, Remote),
    /// Opens a window on the span, to this queue pair's peer alone.
    Bind {
        /// From [`QueuePair::add_window`].
        window: u32,
        /// Its key from now on, which differs from the last in the low byte only.
        key: u32,
        /// What it shows.
        span: Span,
        /// The peer may write it, and not read it. Otherwise the reverse.
        writable: bool,
    },
    /// Closes the window that has this key.
    Invalidate(u32),
}

/// A queue pair, with its windows.
pub trait QueuePair: ReceiveQueue {
    /// Its name in completions.
    fn number(&self) -> u32;

    /// Makes a closed window, and returns its number and its key.
    fn add_window(&mut self) -> io::Result<(u32, u32)>;

    /// Adds an unsignalled request to the chain for the next post, and returns its place there.
    ///
    /// # Safety
    ///
    /// The span must lie in its region. It is the device's until the request is known to have
    /// completed, or for a window until that is closed, or until the queue pair is dropped.
    unsafe fn push(&mut self, id: u64, request: Request) -> usize;

    /// Has the request at `place` in the chain report its completion.
    fn signal(&mut self, place: usize);

    /// Posts the chain in one call.
    fn post(&mut self) -> io::Result<()>;

    /// Moves it to the error state, in which it flushes its requests.
    fn stop(&mut self);
}
