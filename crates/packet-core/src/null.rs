//! A port with no device behind it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use crate::port::{in_use, invalid, no_such_queue};
use crate::{Burst, Link, Packet, Pool, Port, RxQueue, Stats, TxQueue};

/// Settings for [`NullPort::new`], which checks them.
#[derive(Clone, Debug)]
#[must_use]
pub struct NullOptions {
    rx_queues: u16,
    tx_queues: u16,
    frame_len: usize,
}

impl Default for NullOptions {
    fn default() -> Self {
        Self { rx_queues: 1, tx_queues: 1, frame_len: 60 }
    }
}

impl NullOptions {
    /// The defaults that each method states.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many queues receive: 1.
    pub fn rx_queues(self, rx_queues: u16) -> Self {
        Self { rx_queues, ..self }
    }

    /// How many queues can send: 1.
    pub fn tx_queues(self, tx_queues: u16) -> Self {
        Self { tx_queues, ..self }
    }

    /// The length of its frames: 60, which is 64 with a CRC. They must fit one of the pool's buffers.
    pub fn frame_len(self, frame_len: usize) -> Self {
        Self { frame_len, ..self }
    }
}

/// A port that receives zeroed frames as fast as it is asked, and frees whatever it is sent.
#[derive(Debug)]
pub struct NullPort {
    pool: Pool,
    frame_len: usize,
    rx: Vec<Arc<Counters>>,
    tx: Vec<Arc<Counters>>,
}

/// Written by one queue, and on a cache line of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Counters {
    packets: AtomicU64,
    bytes: AtomicU64,
    no_buffer: AtomicU64,
}

fn add(counter: &AtomicU64, amount: usize) {
    counter.store(counter.load(Relaxed) + amount as u64, Relaxed);
}

impl NullPort {
    /// A port that receives into `pool`.
    pub fn new(pool: &Pool, options: &NullOptions) -> io::Result<Self> {
        let (frame_len, room) = (options.frame_len, pool.buffer_len());
        if frame_len > room {
            return Err(invalid(format!(
                "null: a frame of {frame_len} bytes does not fit the pool's buffers of {room}"
            )));
        }
        let [rx, tx] = [options.rx_queues, options.tx_queues]
            .map(|count| (0..count).map(|_| Arc::default()).collect());
        Ok(Self { pool: pool.clone(), frame_len, rx, tx })
    }

    fn claim(
        &mut self,
        kind: &str,
        index: u16,
        side: fn(&mut Self) -> &mut [Arc<Counters>],
    ) -> io::Result<Arc<Counters>> {
        let queues = side(self);
        let count = queues.len();
        let Some(counters) = queues.get_mut(usize::from(index)) else {
            return Err(no_such_queue(self, kind, index, count));
        };
        match Arc::get_mut(counters) {
            Some(_) => Ok(counters.clone()),
            None => Err(in_use(self, kind, index)),
        }
    }
}

impl fmt::Display for NullPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("null")
    }
}

impl Port for NullPort {
    fn rx_queue(&mut self, index: u16) -> io::Result<Box<dyn RxQueue>> {
        let counters = self.claim("Rx", index, |port| &mut port.rx)?;
        Ok(Box::new(Source { pool: self.pool.clone(), frame_len: self.frame_len, counters }))
    }

    fn tx_queue(&mut self, index: u16) -> io::Result<Box<dyn TxQueue>> {
        Ok(Box::new(Sink(self.claim("Tx", index, |port| &mut port.tx)?)))
    }

    fn stats(&mut self) -> io::Result<Stats> {
        let sum = |queues: &[Arc<Counters>], field: fn(&Counters) -> &AtomicU64| {
            queues.iter().map(|counters| field(counters).load(Relaxed)).sum()
        };
        Ok(Stats {
            rx_packets: sum(&self.rx, |counters| &counters.packets),
            rx_bytes: sum(&self.rx, |counters| &counters.bytes),
            rx_no_buffer: sum(&self.rx, |counters| &counters.no_buffer),
            tx_packets: sum(&self.tx, |counters| &counters.packets),
            tx_bytes: sum(&self.tx, |counters| &counters.bytes),
            ..Stats::default()
        })
    }

    fn rx_queues(&self) -> u16 {
        self.rx.len() as u16
    }

    fn tx_queues(&self) -> u16 {
        self.tx.len() as u16
    }

    fn link(&mut self) -> Link {
        Link::Up { mbps: None }
    }
}

struct Source {
    pool: Pool,
    frame_len: usize,
    counters: Arc<Counters>,
}

impl RxQueue for Source {
    fn receive(&mut self, burst: &mut Burst) -> usize {
        let (before, count) = (burst.len(), burst.room());
        if !self.pool.fill(burst) {
            add(&self.counters.no_buffer, 1);
            return 0;
        }
        for packet in &mut burst[before..] {
            packet.extend_zeroed(self.frame_len).expect("checked when the port was made");
        }
        add(&self.counters.packets, count);
        add(&self.counters.bytes, count * self.frame_len);
        count
    }
}

struct Sink(Arc<Counters>);

impl TxQueue for Sink {
    fn send(&mut self, burst: &mut Burst) -> usize {
        let count = burst.len();
        add(&self.0.packets, count);
        add(&self.0.bytes, burst.iter().map(Packet::len).sum());
        burst.clear();
        count
    }
}
