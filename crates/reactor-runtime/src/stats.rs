//! Where a reactor's time goes, kept so that any thread can read it.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

/// What a reactor has done since it was made. See [`Handle::stats`](crate::Handle::stats).
///
/// The times never decrease. A turn is counted when the next begins, so for a reactor that is
/// [stepped](crate::Reactor::step) it includes whatever its caller did in between.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReactorStats {
    /// The core that its runtime pinned it to.
    pub core: Option<usize>,
    /// The kernel's id for its thread, as `top -H` shows it.
    pub thread_id: u32,
    /// Time in turns that found work.
    pub busy: Duration,
    /// Time in turns that found none.
    pub idle: Duration,
    /// Time asleep in the kernel, including the present sleep.
    pub asleep: Duration,
    /// How many pollers it has.
    pub pollers: usize,
}

/// Marks `Gauges::asleep` while the reactor sleeps.
const SLEEPING: u64 = 1 << 63;

/// Times are in nanoseconds. The reactor writes at each turn, so the alignment keeps these off the
/// cache lines that other threads use to send it messages.
#[repr(align(128))]
pub(crate) struct Gauges {
    born: Instant,
    thread_id: u32,
    pub(crate) core: OnceLock<usize>,
    pub(crate) pollers: AtomicUsize,
    busy: AtomicU64,
    idle: AtomicU64,
    /// The total; or, with `SLEEPING`, the part of its age that is not in the total. Either way
    /// one load gives a reader the answer.
    asleep: AtomicU64,
    /// The most that a reader has reported. One that races with a wake-up counts a little too much.
    asleep_reported: AtomicU64,
}

impl Gauges {
    /// For a reactor on this thread.
    pub(crate) fn new() -> Self {
        let thread_id = rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs();
        let (core, pollers, busy, idle, asleep, asleep_reported) = Default::default();
        Self { born: Instant::now(), thread_id, core, pollers, busy, idle, asleep, asleep_reported }
    }

    pub(crate) fn read(&self) -> ReactorStats {
        let asleep = match self.asleep.load(Relaxed) {
            total if total & SLEEPING == 0 => total,
            awake => nanos(self.born, Instant::now()).saturating_sub(awake & !SLEEPING),
        };
        ReactorStats {
            core: self.core.get().copied(),
            thread_id: self.thread_id,
            busy: Duration::from_nanos(self.busy.load(Relaxed)),
            idle: Duration::from_nanos(self.idle.load(Relaxed)),
            asleep: Duration::from_nanos(
                self.asleep_reported.fetch_max(asleep, Relaxed).max(asleep),
            ),
            pollers: self.pollers.load(Relaxed),
        }
    }
}

/// The reactor's end of its [`Gauges`]. It uses the clock readings that turns take anyway.
pub(crate) struct Meter {
    gauges: Arc<Gauges>,
    counted_to: Cell<Instant>,
    /// There has been work since then.
    pub(crate) worked: Cell<bool>,
}

impl Meter {
    pub(crate) fn new(gauges: Arc<Gauges>, now: Instant) -> Self {
        Self { gauges, counted_to: now.into(), worked: false.into() }
    }

    /// Counts the time up to `now` as busy or idle.
    #[inline]
    pub(crate) fn count_to(&self, now: Instant) {
        let total = if self.worked.take() { &self.gauges.busy } else { &self.gauges.idle };
        total.store(total.load(Relaxed) + nanos(self.counted_to.replace(now), now), Relaxed);
    }

    /// Leaves the time up to `now` uncounted, since the reactor was not running.
    pub(crate) fn skip_to(&self, now: Instant) {
        self.counted_to.set(now);
    }

    /// Counts the time that `sleep` takes as asleep.
    pub(crate) fn asleep(&self, sleep: impl FnOnce()) {
        let Gauges { born, asleep, .. } = &*self.gauges;
        let (start, total) = (Instant::now(), asleep.load(Relaxed));
        self.count_to(start);
        asleep.store(SLEEPING | nanos(*born, start).saturating_sub(total), Relaxed);
        sleep();
        let end = Instant::now();
        asleep.store(total + nanos(start, end), Relaxed);
        self.skip_to(end);
    }
}

#[inline]
fn nanos(from: Instant, to: Instant) -> u64 {
    to.saturating_duration_since(from).as_nanos() as u64
}
