//! A layer with which tests stall, fail and lose a disk.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use event_listener::Event;

use crate::{Bdev, BdevInfo, BoxFuture, Channel, Disk, DiskChannel, Io, IoError, Notifier, Op};

/// Forwards requests to another disk, unless told otherwise. Clones control the same layer.
#[derive(Clone, Debug)]
pub struct Gate(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    lower: Disk,
    info: BdevInfo,
    state: Mutex<State>,
    released: Event,
}

#[derive(Debug, Default)]
struct State {
    holding: bool,
    held: usize,
    /// Counts releases, so that a request goes even if the gate has closed again.
    releases: u64,
    failures: VecDeque<IoError>,
    seen: Vec<(Op, u64, u64)>,
    notifier: Option<Notifier>,
}

impl Gate {
    /// A layer on `lower`, which describes itself as `lower` does after `edit`.
    pub fn new(lower: Disk, edit: impl FnOnce(&mut BdevInfo)) -> Self {
        let mut info = lower.info();
        edit(&mut info);
        Self(Arc::new(Shared { lower, info, state: Mutex::default(), released: Event::new() }))
    }

    /// Whether requests that arrive from now on are held. Those already held stay so.
    pub fn hold(&self, holding: bool) {
        self.state().holding = holding;
    }

    /// How many requests are held.
    pub fn held(&self) -> usize {
        self.state().held
    }

    /// Stops holding, and lets the held requests go.
    pub fn release(&self) {
        let mut state = self.state();
        (state.holding, state.held) = (false, 0);
        state.releases += 1;
        drop(state);
        self.0.released.notify(usize::MAX);
    }

    /// Fails one more of the next requests, in the order of these calls.
    pub fn fail_next(&self, error: IoError) {
        self.state().failures.push_back(error);
    }

    /// As a disk does before it takes over from another target.
    pub fn ask_sponsor(&self, since_stall: Option<Duration>) -> BoxFuture<'static, bool> {
        crate::disk::ask_sponsor(
            self.state().notifier.as_ref().expect("it is a disk's"),
            since_stall,
        )
    }

    /// The operation, first block and length of each request since the last call.
    pub fn take_seen(&self) -> Vec<(Op, u64, u64)> {
        std::mem::take(&mut self.state().seen)
    }

    /// Announces that the disk is reached in another way.
    pub fn set_access(&self, access: crate::Access) {
        let notifier = self.state().notifier.clone();
        notifier.iter().for_each(|notifier| notifier.access_changed(access));
    }

    /// Announces that the disk has gone.
    pub fn lose(&self) {
        let notifier = self.state().notifier.clone();
        notifier.iter().for_each(Notifier::lost);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[doc(hidden)]
impl Bdev for Gate {
    fn info(&self) -> BdevInfo {
        BdevInfo { blocks: self.0.lower.info().blocks, ..self.0.info.clone() }
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        let lower = self.0.lower.channel().map_err(io::Error::other)?;
        Ok(Box::new(GateChannel { gate: self.clone(), lower }))
    }

    fn attach(&self, notifier: Notifier) {
        self.state().notifier = Some(notifier);
    }

    fn grow(&self, blocks: u64) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move { self.0.lower.grow(blocks).await.map_err(io::Error::other) })
    }

    fn rescan(&self) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async { self.0.lower.rescan().await.map_err(io::Error::other) })
    }
}

struct GateChannel {
    gate: Gate,
    lower: DiskChannel,
}

impl Channel for GateChannel {
    fn submit(&self, io: Io) {
        let info = &self.gate.0.info;
        let segments = io.iovecs().len();
        assert!(io.is_aligned(info.alignment as usize) && segments <= info.max_segments as usize);
        assert!(io.joins_on(info.segment_boundary as usize));
        let mut state = self.gate.state();
        state.seen.push((io.op(), io.lba(), io.blocks()));
        let (failure, holding, releases) =
            (state.failures.pop_front(), state.holding, state.releases);
        state.held += usize::from(holding && failure.is_none());
        drop(state);
        match failure {
            Some(error) => io.complete(Err(error)),
            None if !holding => self.lower.submit(io),
            None => {
                let (gate, lower) = (self.gate.clone(), self.lower.clone());
                let task = reactor_runtime::spawn(async move {
                    let released = gate.0.released.listen();
                    if gate.state().releases == releases {
                        released.await;
                    }
                    lower.submit(io);
                });
                task.detach();
            }
        }
    }
}
