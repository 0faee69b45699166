//! A queue together with the link that carries it.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::error::{Error, ErrorKind, error};
use crate::machine::Clock;
use crate::options::Route;
use crate::queue::Queue;
use crate::transport::{Link, QueueSpec, Wake};

/// How long a link may take over its leave.
pub(crate) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const SOON: Duration = Duration::from_millis(1);

pub(crate) struct Port {
    /// Before the queue, so that it is dropped before the requests that it may refer to.
    link: Box<dyn Link>,
    pub(crate) queue: Queue,
    failure: Option<Error>,
}

impl Port {
    pub(crate) async fn open(route: &Route, spec: QueueSpec, clock: &Clock) -> Result<Self, Error> {
        let limit = route.connect_timeout();
        let link = clock.within(limit, route.transport.open(spec)).await.ok_or_else(|| {
            let advice = "check the address, and any firewall on the way";
            error(ErrorKind::TimedOut, format!("no answer within {limit:?}; {advice}"))
        })??;
        let queue = Queue::new(spec.depth, route.options.io_timeout, clock.now());
        Ok(Self { link, queue, failure: None })
    }

    /// Moves commands, and watches their age. Once it has failed, it stays failed.
    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, clock: &Clock) -> Result<(), Error> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None => self.advance(cx, clock).inspect_err(|cause| self.failure = Some(cause.clone())),
        }
    }

    #[inline]
    fn advance(&mut self, cx: &mut Context<'_>, clock: &Clock) -> Result<(), Error> {
        if self.link.poll(cx, &mut self.queue)? == Wake::Soon {
            clock.wake_at(clock.now() + SOON);
        }
        let late = |limit| error(ErrorKind::TimedOut, format!("a command took over {limit:?}"));
        if let Some(next) = self.queue.poll(clock.now()).map_err(late)? {
            clock.wake_at(next);
        }
        Ok(())
    }
}

/// Closes all the links at once, in bounded time, and returns what is left of their queues.
pub(crate) async fn close(mut ports: Vec<Port>, clock: &Clock) -> Vec<Queue> {
    let mut queues = Vec::new();
    let leave = poll_fn(|cx| {
        let gone =
            ports.extract_if(.., |port| port.link.poll_close(cx, &mut port.queue).is_ready());
        queues.extend(gone.map(|port| port.queue));
        if ports.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    });
    clock.within(CLOSE_TIMEOUT, leave).await;
    queues.extend(ports.into_iter().map(|port| port.queue));
    queues
}
