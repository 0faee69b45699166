//! The seam beneath the host. A transport moves commands, data and completions, and knows nothing
//! of what they mean. It is called once a batch, and works on the [`Queue`] directly.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::error::Error;
use crate::queue::Queue;

/// The way to a target: a transport, an address and the transport's own options.
#[derive(Clone)]
pub struct Connector(pub(crate) Arc<dyn Transport>);

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connector({})", self.0)
    }
}

/// Hides `transport`'s type.
pub fn connector(transport: impl Transport) -> Connector {
    Connector(Arc::new(transport))
}

/// The queue that a link is to carry.
#[derive(Clone, Copy, Debug)]
pub struct QueueSpec {
    /// Zero for the admin queue.
    pub id: u16,
    /// The most commands in flight. Each [`Tag`](crate::queue::Tag)'s index is less than this.
    pub depth: u16,
    /// The most data that a command other than Connect may carry in its capsule.
    pub in_capsule: u32,
}

/// A link on its way up. The host sets the deadline.
pub type Opening = Pin<Box<dyn Future<Output = Result<Box<dyn Link>, Error>>>>;

/// Opens links to one target, and displays as its address.
pub trait Transport: fmt::Display + Send + Sync + 'static {
    /// Opens a link on the calling thread.
    fn open(&self, spec: QueueSpec) -> Opening;
}

/// When a link must next be polled, other than for new commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    /// It has registered the waker.
    OnEvent,
    /// It lacks something whose return raises no event.
    Soon,
}

/// What carries one queue. Once it is dropped, it sends nothing and touches no request's data.
pub trait Link {
    /// Does a bounded amount of issuing and completing. After an error it is only closed.
    fn poll(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Result<Wake, Error>;

    /// Takes leave of the target. The host waits a short time for this, then drops the link.
    fn poll_close(&mut self, cx: &mut Context<'_>, queue: &mut Queue) -> Poll<()>;
}
