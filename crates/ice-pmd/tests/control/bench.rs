//! A port on a model, with a clock that moves only when the driver sleeps.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ice_model::Model;
use ice_pmd::internal::{Clock, open_with_clock};
use ice_pmd::{Error, ErrorKind, Event, Options, Port, RxQueue, TxQueue};
use packet_core::{Burst, Link, Packet, Pool, PoolOptions, RxQueue as _, TxQueue as _};
use tempfile::TempDir;

use crate::frames;

pub(crate) const BUFFERS: usize = 2048;
pub(crate) const UP: Link = Link::up(Some(100_000));

pub(crate) struct VirtualClock(Mutex<Instant>);

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        *self.0.lock().unwrap()
    }

    fn sleep(&self, time: Duration) {
        *self.0.lock().unwrap() += time;
    }
}

/// All that a port needs.
pub(crate) struct Bench {
    pub(crate) model: Model,
    pub(crate) pool: Pool,
    pub(crate) clock: Arc<VirtualClock>,
    /// Holds the model's package as `ice.pkg`.
    pub(crate) directory: TempDir,
}

impl Bench {
    pub(crate) fn new() -> Self {
        Self::with(Model::new())
    }

    pub(crate) fn with(model: Model) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("ice.pkg"), ice_model::package()).unwrap();
        let clock = Arc::new(VirtualClock(Mutex::new(Instant::now())));
        Self { model, pool: Pool::new(BUFFERS, &PoolOptions::new()).unwrap(), clock, directory }
    }

    pub(crate) fn options(&self) -> Options {
        Options::new().package(self.directory.path()).rx_descriptors(128).tx_descriptors(128)
    }

    pub(crate) fn try_open(&self, options: &Options) -> Result<Port, Error> {
        open_with_clock(self.model.function(), &self.pool, options, self.clock.clone())
    }

    /// Opens a port, takes all its queues, and lets the link come up.
    pub(crate) fn open(&self, options: &Options) -> Running<'_> {
        let mut port = self.try_open(options).unwrap();
        let rx = (0..).map_while(|index| port.rx_queue(index).ok()).collect();
        let tx = (0..).map_while(|index| port.tx_queue(index).ok()).collect();
        let mut running = Running { bench: self, port, rx, tx };
        running.settle();
        running
    }

    /// The message with which opening fails, having left nothing behind.
    #[track_caller]
    pub(crate) fn refusal(&self, options: &Options, kind: ErrorKind) -> String {
        let error = self.try_open(options).unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        self.assert_released();
        error.to_string()
    }

    /// As `refusal`, for what must not get as far as the device.
    #[track_caller]
    pub(crate) fn early_refusal(&self, options: &Options, kind: ErrorKind) -> String {
        let before = self.model.trace().len();
        let message = self.refusal(options, kind);
        assert_eq!(self.model.trace().len(), before, "{message}");
        message
    }

    #[track_caller]
    pub(crate) fn assert_released(&self) {
        self.model.step();
        assert!(!self.model.is_open());
        assert_eq!(self.pool.available(), BUFFERS);
        self.model.assert_clean();
    }

    pub(crate) fn count(&self, opcode: u16) -> usize {
        self.model.opcodes().into_iter().filter(|&sent| sent == opcode).count()
    }
}

pub(crate) struct Running<'a> {
    bench: &'a Bench,
    pub(crate) port: Port,
    pub(crate) rx: Vec<RxQueue>,
    pub(crate) tx: Vec<TxQueue>,
}

impl Running<'_> {
    /// Gives the model and the port two seconds, as a program would, and returns what happened.
    pub(crate) fn settle(&mut self) -> Vec<Event> {
        for _ in 0..20 {
            self.bench.model.step();
            self.port.maintain().unwrap();
            self.bench.clock.sleep(Duration::from_millis(100));
        }
        self.events()
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.port.next_event()).collect()
    }

    /// The queue and the packet that a frame from the wire becomes, if any.
    pub(crate) fn receive(&mut self, frame: &[u8]) -> Option<(usize, Packet)> {
        self.bench.model.inject(frame);
        self.bench.model.step();
        let mut burst = Burst::new(32);
        let queue = self.rx.iter_mut().position(|rx| rx.receive(&mut burst) != 0)?;
        assert_eq!(burst.len(), 1);
        Some((queue, burst.pop().unwrap()))
    }

    /// What reaches the wire.
    pub(crate) fn send(&mut self, queue: usize, packet: Packet) -> Vec<Vec<u8>> {
        let mut burst = Burst::new(32);
        burst.push(packet).unwrap();
        self.tx[queue].send(&mut burst);
        self.bench.model.step();
        self.bench.model.collect()
    }

    /// Whether a frame comes in, and goes out whole on every queue.
    pub(crate) fn passes(&mut self, len: usize) -> bool {
        let frame = frames::plain(self.bench.model.mac(), len);
        let received = self.receive(&frame).is_some_and(|(_, packet)| packet.to_vec() == frame);
        let sent = (0..self.tx.len()).all(|queue| {
            self.send(queue, self.bench.pool.copy_from(&frame).unwrap()) == [frame.clone()]
        });
        assert_eq!(received, sent, "only one direction works");
        received
    }

    #[track_caller]
    pub(crate) fn close(self) {
        let bench = self.bench;
        drop(self);
        bench.assert_released();
    }
}

#[track_caller]
pub(crate) fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{message:?} does not mention {word:?}");
    }
}
