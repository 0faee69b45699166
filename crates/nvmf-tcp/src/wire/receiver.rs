//! Reading a socket in as few calls, and with as few copies, as the traffic allows.
//!
//! Small PDUs come many to a call through a staging buffer, which all of a reactor's connections
//! share so that it stays in cache. Bulk data goes straight to its place.

use std::cell::RefCell;
use std::io::{self, IoSliceMut};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::parser::{Parser, Sink};
use super::{Fault, Socket};

const STAGING: usize = 256 << 10;
/// From this size on, a system call for each PDU costs less than copying its data.
const BULK: usize = 32 << 10;
/// What is staged at once during bulk traffic: some headers, and little of what follows them.
const BULK_STAGING: usize = 1 << 10;

struct Staging(RefCell<Box<[u8]>>);

/// Why nothing more can be received.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Ended {
    #[error("the peer closed the connection")]
    Closed,
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Fault(#[from] Fault),
}

pub(crate) struct Receiver {
    parser: Parser,
    staging: Rc<Staging>,
    /// The last read found only what a bulk transfer leaves between PDUs.
    bulk: bool,
}

impl Receiver {
    /// A receiver on the current reactor, at the start of a stream.
    pub(crate) fn new() -> Self {
        let make = || Rc::new(Staging(RefCell::new(vec![0; STAGING].into())));
        Self { parser: Parser::new(), staging: reactor_runtime::internal::local(make), bulk: false }
    }

    /// Reads once, and gives `sink` all that came. When it is ready there may be more, and no waker
    /// is registered. `sink` must not call another receiver.
    pub(crate) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        socket: &impl Socket,
        sink: &mut impl Sink,
    ) -> Poll<Result<(), Ended>> {
        let mut staging = self.staging.0.borrow_mut();
        let staging = &mut staging[..if self.bulk { BULK_STAGING } else { STAGING }];
        let (count, placed) = match self.parser.place(sink) {
            Some(place) => {
                let room = place.len();
                let bufs = &mut [IoSliceMut::new(place), IoSliceMut::new(staging)];
                let count = ready!(socket.poll_read(cx, bufs))?;
                (count, count.min(room))
            }
            None => (ready!(socket.poll_read(cx, &mut [IoSliceMut::new(staging)]))?, 0),
        };
        if count == 0 {
            return Poll::Ready(Err(Ended::Closed));
        }
        if placed > 0 {
            self.parser.placed(placed, sink)?;
        }
        self.parser.feed(&staging[..count - placed], sink)?;
        // A full buffer of nothing but headers means that the traffic has changed.
        let only_headers =
            count == staging.len() && placed == 0 && self.parser.place(sink).is_none();
        self.bulk = self.parser.last_data_len() >= BULK && !only_headers;
        Poll::Ready(Ok(()))
    }

    /// Whether no PDU is partly received.
    pub(crate) fn is_between_pdus(&self) -> bool {
        self.parser.is_between_pdus()
    }

    /// After a fault, the header to quote in the termination request.
    pub(crate) fn offending_header(&self) -> &[u8] {
        self.parser.offending_header()
    }
}
