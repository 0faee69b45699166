//! Messages to a queue from other threads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use futures_channel::oneshot;
use nvme_auth::internal::Agreed;

use crate::observe::{CloseReason, InFlight};
use crate::sync::lock;

/// A way to get a queue's attention from any thread. Looking at it costs one load.
#[derive(Debug)]
pub(crate) struct Signal {
    raised: AtomicBool,
    mail: Mutex<Mail>,
    /// What the queue last authenticated with.
    pub(crate) authenticated: Mutex<Option<Agreed>>,
}

#[derive(Debug, Default)]
pub(crate) struct Mail {
    waker: Option<Waker>,
    gone: bool,
    pub(crate) close: Option<CloseReason>,
    /// See [`Signal::raise`].
    pub(crate) changed: bool,
    pub(crate) errands: Vec<(Errand, Receipt)>,
    pub(crate) inquiries: Vec<Inquiry>,
}

/// Asks for up to so many of a queue's oldest commands.
pub(crate) type Inquiry = (usize, oneshot::Sender<Vec<InFlight>>);

/// Something that only a queue's own reactor can do.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Errand {
    /// Abort the command with this id.
    Abort(u16),
    /// If the host has closed this admin queue, close its whole controller.
    CheckHost,
    /// Close this queue if its host may have given up on it.
    CheckDesertion { since_stall: Option<Duration> },
}

/// Sent if the errand had an effect, and dropped if it had none or the queue is closing.
pub(crate) type Receipt = oneshot::Sender<()>;

impl Signal {
    /// It starts raised, so that the queue's first poll leaves its waker.
    pub(crate) fn new() -> Self {
        Self { raised: AtomicBool::new(true), mail: Mutex::default(), authenticated: None.into() }
    }

    /// Has the queue look again at its subsystem's namespaces and its controller's events.
    pub(crate) fn raise(&self) {
        self.post(|mail| mail.changed = true);
    }

    pub(crate) fn close(&self, reason: CloseReason) {
        self.post(|mail| mail.close = mail.close.or(Some(reason)));
    }

    /// The future waits for the queue, and says whether the errand had an effect.
    pub(crate) fn ask(&self, errand: Errand) -> impl Future<Output = bool> + use<> {
        let (receipt, done) = oneshot::channel();
        self.post(|mail| mail.errands.extend(mail.close.is_none().then_some((errand, receipt))));
        async { done.await.is_ok() }
    }

    /// Asks for the oldest commands in flight. A queue that is closing still answers.
    pub(crate) fn inquire(&self, limit: usize) -> oneshot::Receiver<Vec<InFlight>> {
        let (reply, answer) = oneshot::channel();
        self.post(|mail| {
            // They would pile up for a reactor that has stalled.
            mail.inquiries.retain(|(_, reply)| !reply.is_canceled());
            mail.inquiries.extend((!mail.gone).then_some((limit, reply)));
        });
        answer
    }

    /// The queue has gone, so whoever still waits for it must stop.
    pub(crate) fn hang_up(&self) {
        let mut mail = lock(&self.mail);
        *mail = Mail { close: mail.close, gone: true, ..Mail::default() };
    }

    pub(crate) fn is_closing(&self) -> bool {
        lock(&self.mail).close.is_some()
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = lock(&self.mail);
        write(&mut mail);
        self.raised.store(true, Ordering::Relaxed);
        if let Some(waker) = mail.waker.take() {
            waker.wake();
        }
    }

    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Relaxed)
    }

    pub(crate) fn collect(&self, waker: &Waker) -> Mail {
        let mut mail = lock(&self.mail);
        self.raised.store(false, Ordering::Relaxed);
        let left = Mail { waker: Some(waker.clone()), close: mail.close, ..Mail::default() };
        std::mem::replace(&mut mail, left)
    }
}
