//! An array as all reactors see it.
//!
//! One reactor, its home, writes the metadata and does the background work. Locks are taken in this
//! order: `control`, rows, a reactor's scratch memory, `metadata`.

use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bdev_core::{Claim, Disk, IoError, Notifier};
use dma_buffer::Pool;
use event_listener::Event;
use reactor_runtime::Handle;
use uuid::Uuid;

use crate::error::Error;
use crate::format::{Standing, Superblock};
use crate::intent::Intent;
use crate::layout::Layout;
use crate::lock::{Guard, MIRROR_WORDS, WHOLE, Word, each_word};
use crate::options::{Level, Pace, Scrub};
use crate::parity::Entries;

pub(crate) struct Shared {
    pub(crate) name: String,
    pub(crate) layout: Layout,
    pub(crate) has_superblock: bool,
    pub(crate) read_only: bool,
    pub(crate) home: Handle,
    pub(crate) intent: Intent,
    /// The locks on rows. With parity there is a word for each log entry.
    pub(crate) words: Box<[Word]>,
    pub(crate) entries: Entries,
    /// Held while superblocks or bitmaps are written.
    pub(crate) metadata: Word,
    pub(crate) metadata_pool: Pool,
    /// Held while members come or go, or the array grows or closes.
    pub(crate) control: Word,
    /// Raised when the state has changed, or a region has been marked.
    pub(crate) changed: Event,
    /// Goes up, under the state's lock, whenever the reactors' views become stale.
    version: AtomicU64,
    /// A request has come since the background work last asked.
    in_demand: AtomicBool,
    state: Mutex<State>,
}

pub(crate) struct State {
    /// The array as it is, whether or not that has been stored, or ever is.
    pub(crate) superblock: Superblock,
    pub(crate) seats: Vec<Seat>,
    /// How many changes there have been that writes must wait for, and how many are stored.
    pub(crate) changes: u64,
    pub(crate) changes_stored: u64,
    /// The size that the disk has announced.
    pub(crate) blocks: u64,
    pub(crate) offline: Option<String>,
    pub(crate) life: Life,
    pub(crate) notifier: Option<Notifier>,
    pub(crate) pace: Pace,
    /// The next row to resynchronise.
    pub(crate) resync: Option<u64>,
    pub(crate) scrub: Option<ScrubRun>,
    pub(crate) repaired: u64,
    pub(crate) left_out: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Life {
    Open,
    Closing,
    Closed,
}

/// What is known of a slot only in memory.
#[derive(Default)]
pub(crate) struct Seat {
    pub(crate) occupant: Option<(Disk, Claim)>,
    pub(crate) fault: Option<String>,
    /// The last request that it failed was one for which it could not be reached.
    pub(crate) is_cut_off: bool,
    /// Which of its superblock's copies is the older.
    pub(crate) next_copy: usize,
    /// The next row to rebuild.
    pub(crate) rebuilt: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct ScrubRun {
    /// Counts scrubs, so that none takes the findings of the one before.
    pub(crate) number: u64,
    pub(crate) mode: Scrub,
    pub(crate) running: bool,
    pub(crate) row: u64,
    pub(crate) found: Findings,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Findings {
    pub(crate) mismatched_blocks: u64,
    pub(crate) unchecked_rows: u64,
    pub(crate) zeroed_blocks: u64,
}

impl Seat {
    /// Claims `disk` for the array called `array`.
    pub(crate) fn claim(disk: &Disk, array: &str) -> Result<Self, Error> {
        let claim = disk.claim(format!("array {array:?}"))?;
        Ok(Self { occupant: Some((disk.clone(), claim)), ..Self::default() })
    }

    pub(crate) fn disk(&self) -> Option<&Disk> {
        self.occupant.as_ref().map(|(disk, _)| disk)
    }
}

impl State {
    /// The rows of each member of a mirror or parity array.
    pub(crate) fn rows(&self) -> u64 {
        self.superblock.slots[0].rows
    }

    pub(crate) fn in_sync(&self) -> usize {
        self.superblock.slots.iter().filter(|slot| slot.standing == Standing::InSync).count()
    }

    /// Whether the stay that `token` names goes on in `slot`.
    pub(crate) fn uses(&self, slot: usize, token: Uuid) -> bool {
        let slot = &self.superblock.slots[slot];
        slot.token == token && slot.standing.is_in_use()
    }

    /// Whether a member depends on the bitmap to find what it has missed.
    pub(crate) fn keeps_marks(&self) -> bool {
        let slots = &self.superblock.slots;
        slots.iter().any(|slot| !matches!(slot.standing, Standing::InSync | Standing::Vacant))
    }
}

impl Shared {
    /// An array whose home is the current reactor. `superblock` is still to be stored.
    pub(crate) fn new(superblock: Superblock, seats: Vec<Seat>, pace: Pace) -> Self {
        let layout = superblock.layout;
        let words = if layout.level == Level::Mirror { MIRROR_WORDS } else { layout.log_entries() };
        let read_only = superblock.read_only_features() != 0
            || seats.iter().filter_map(Seat::disk).any(|disk| disk.info().read_only);
        let pages = layout.members.next_power_of_two() * layout.bytes(layout.page());
        Self {
            name: superblock.name.clone(),
            layout,
            has_superblock: layout.data_offset != 0,
            read_only,
            home: Handle::current(),
            intent: Intent::new(layout.region, superblock.slots[0].rows),
            words: (0..words).map(|_| Word::default()).collect(),
            entries: Entries::new(layout.log_entries()),
            metadata: Word::default(),
            metadata_pool: Pool::new(pages),
            control: Word::default(),
            changed: Event::new(),
            version: AtomicU64::new(0),
            in_demand: AtomicBool::new(false),
            state: Mutex::new(State {
                blocks: superblock.blocks(),
                superblock,
                seats,
                changes: 1,
                changes_stored: 0,
                offline: None,
                life: Life::Open,
                notifier: None,
                pace,
                resync: None,
                scrub: None,
                repaired: 0,
                left_out: Vec::new(),
            }),
        }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    /// It writes only after the background work has asked, so the line stays shared without that.
    #[inline]
    pub(crate) fn note_demand(&self) {
        if !self.in_demand.load(Relaxed) {
            self.in_demand.store(true, Relaxed);
        }
    }

    pub(crate) fn take_demand(&self) -> bool {
        self.in_demand.swap(false, Relaxed)
    }

    /// Whether it has metadata, and may write it.
    pub(crate) fn stores(&self) -> bool {
        self.has_superblock && !self.read_only
    }

    /// Has every reactor take up `state` before its next request.
    pub(crate) fn publish(&self, state: MutexGuard<'_, State>) {
        self.version.fetch_add(1, Release);
        drop(state);
        self.wake();
    }

    /// As [`publish`](Self::publish), and writes wait until the superblocks have `state`.
    pub(crate) fn change(&self, mut state: MutexGuard<'_, State>) {
        state.changes += 1;
        self.publish(state);
    }

    pub(crate) fn wake(&self) {
        self.changed.notify(usize::MAX);
    }

    /// Waits until `check`, tried again after each change, gives something.
    pub(crate) async fn until<T>(&self, mut check: impl FnMut(&State) -> Option<T>) -> T {
        loop {
            let listener = self.changed.listen();
            if let Some(value) = check(&self.state()) {
                return value;
            }
            listener.await;
        }
    }

    /// Called before a member is dropped for `cause`.
    pub(crate) fn note_failure(&self, slot: usize, token: Uuid, cause: IoError) {
        let mut state = self.state();
        if state.uses(slot, token) {
            state.seats[slot].is_cut_off = cause == IoError::Inaccessible;
        }
    }

    /// Stops using a member, unless the array needs it. Says whether it is out of use.
    pub(crate) fn drop_member(&self, slot: usize, token: Uuid, reason: &dyn Display) -> bool {
        let mut state = self.state();
        if !state.uses(slot, token) {
            return true;
        }
        let (standing, generation) =
            (state.superblock.slots[slot].standing, state.superblock.generation);
        let is_needed =
            standing == Standing::InSync && state.in_sync() <= self.layout.data_columns();
        if is_needed || state.offline.is_some() {
            return false;
        }
        state.superblock.slots[slot].standing = standing.after_leaving(generation);
        state.seats[slot].fault = Some(reason.to_string());
        let disk = state.seats[slot].disk().cloned();
        self.change(state);
        let disk = disk.as_ref().map_or("", Disk::name);
        tracing::warn!("array {:?} goes on without disk {disk:?}: {reason}", self.name);
        true
    }

    /// Stops using a member, and goes offline if the array needs it.
    pub(crate) fn lose_member(&self, slot: usize, token: Uuid, reason: &dyn Display) -> bool {
        if self.drop_member(slot, token, reason) {
            return true;
        }
        let mut state = self.state();
        if state.offline.is_none() {
            let seat = &mut state.seats[slot];
            seat.fault = Some(reason.to_string());
            let reason = format!("disk {:?}: {reason}", seat.disk().map_or("", Disk::name));
            tracing::error!("array {:?} is offline, having lost {reason}", self.name);
            self.stop(state, format!("it lost {reason}"));
        }
        false
    }

    /// Goes offline. Nothing more is stored, so the array can be assembled as it was.
    pub(crate) fn stop(&self, mut state: MutexGuard<'_, State>, reason: String) {
        state.offline.get_or_insert(reason);
        let notifier = state.notifier.take();
        self.publish(state);
        notifier.iter().for_each(Notifier::lost);
    }

    /// What `cause`, which a request to the array as a whole met, means to a user.
    pub(crate) fn error(&self, cause: IoError) -> Error {
        match self.state().offline.clone() {
            Some(reason) => Error::Offline { array: self.name.clone(), reason },
            None => Error::Io { disk: self.name.clone(), cause },
        }
    }

    pub(crate) fn invalid(&self, reason: impl Into<String>) -> Error {
        Error::Invalid { array: self.name.clone(), reason: reason.into() }
    }

    /// The locks of a mirror's `rows`, one for each page.
    #[inline]
    pub(crate) fn units(&self, rows: &Range<u64>) -> Range<u64> {
        let shift = self.layout.page().trailing_zeros();
        rows.start >> shift..((rows.end - 1) >> shift) + 1
    }

    /// Keeps others from writing or repairing `rows`, which with parity lie in one stripe.
    pub(crate) async fn lock(&self, rows: &Range<u64>) -> Vec<Guard<'_>> {
        if self.layout.level != Level::Mirror {
            return vec![self.words[self.layout.log_entry(rows.start)].lock(WHOLE).await];
        }
        let (mut wanted, mut guards) = (Vec::new(), Vec::new());
        each_word(self.units(rows), |word, bits| {
            wanted.push((word, bits));
            true
        });
        for (word, bits) in wanted {
            guards.push(self.words[word].lock(bits).await);
        }
        guards
    }

    pub(crate) async fn lock_all(&self) -> Vec<Guard<'_>> {
        let mut guards = Vec::with_capacity(self.words.len());
        for word in &self.words {
            guards.push(word.lock(WHOLE).await);
        }
        guards
    }

    /// Waits for the writes and repairs that have already begun, on every reactor.
    pub(crate) async fn drain(&self) {
        for word in &self.words {
            drop(word.lock(WHOLE).await);
        }
    }
}
