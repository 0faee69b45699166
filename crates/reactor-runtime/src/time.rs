//! Timers on the current reactor.

pub(crate) mod clock;

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use self::clock::Key;
use crate::state::State;

/// Stands in for a duration that an `Instant` cannot hold.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The time at the start of the reactor's turn. It does not read the clock.
#[inline]
pub fn now() -> Instant {
    State::with(|state| state.timers.now())
}

/// Completes when `duration` has passed.
pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(State::with(|state| state.timers.read_clock()) + duration.min(FOR_EVER))
}

/// Completes when `deadline` has passed.
pub fn sleep_until(deadline: Instant) -> Sleep {
    let state = State::current();
    Sleep { key: state.timers.key(deadline), state }
}

/// Gives `future` `duration` to finish, and drops it if it does not.
pub async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    let deadline = sleep(duration);
    let expiry = async {
        deadline.await;
        Err(Elapsed)
    };
    futures_lite::future::or(async { Ok(future.await) }, expiry).await
}

/// The error of [`timeout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
#[non_exhaustive]
pub struct Elapsed;

/// The future of [`sleep`] and [`sleep_until`]. It may be polled again after it has completed.
#[must_use = "a timer runs only once it is polled"]
pub struct Sleep {
    state: Rc<State>,
    key: Key,
}

impl Sleep {
    /// When it completes.
    pub fn deadline(&self) -> Instant {
        self.key.0
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let timers = &self.state.timers;
        if timers.now() >= self.deadline() {
            return Poll::Ready(());
        }
        let _previous = timers.pending.borrow_mut().insert(self.key, cx.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let _waker = self.state.timers.pending.borrow_mut().remove(&self.key);
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sleep").field(&self.deadline()).finish()
    }
}
