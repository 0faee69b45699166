//! A port of a user's own, written with the documented interface alone.

#![forbid(unsafe_code)]

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::{fmt, io};

use packet_core::{Burst, Link, Packet, Pool, PoolOptions, Port, RxQueue, Stats, TxQueue};

/// Receives what it is sent.
struct Loopback {
    rx: Option<Receiver<Packet>>,
    tx: Option<SyncSender<Packet>>,
}

struct Queue<End>(End);

fn take<End>(end: &mut Option<End>, index: u16) -> io::Result<Box<Queue<End>>> {
    if index > 0 {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(Box::new(Queue(end.take().ok_or(io::ErrorKind::ResourceBusy)?)))
}

impl fmt::Display for Loopback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("loopback")
    }
}

impl Port for Loopback {
    fn rx_queue(&mut self, index: u16) -> io::Result<Box<dyn RxQueue>> {
        Ok(take(&mut self.rx, index)?)
    }

    fn tx_queue(&mut self, index: u16) -> io::Result<Box<dyn TxQueue>> {
        Ok(take(&mut self.tx, index)?)
    }

    fn stats(&mut self) -> io::Result<Stats> {
        Ok(Stats::default())
    }

    fn link(&mut self) -> Link {
        Link::up(Some(2500))
    }
}

impl RxQueue for Queue<Receiver<Packet>> {
    fn receive(&mut self, burst: &mut Burst) -> usize {
        let before = burst.len();
        for packet in self.0.try_iter().take(burst.room()) {
            burst.push(packet).unwrap();
        }
        burst.len() - before
    }
}

impl TxQueue for Queue<SyncSender<Packet>> {
    fn send(&mut self, burst: &mut Burst) -> usize {
        burst.drain().filter_map(|packet| self.0.try_send(packet).ok()).count()
    }
}

#[test]
fn it_carries_packets_as_any_port_does() {
    let pool = Pool::new(3, &PoolOptions::new()).unwrap();
    let (tx, rx) = mpsc::sync_channel(pool.capacity());
    let port: &mut dyn Port = &mut Loopback { rx: Some(rx), tx: Some(tx) };
    let (mut sent, mut received) = (Burst::new(3), Burst::new(2));
    (0..3).for_each(|number| sent.push(pool.copy_from(&[number]).unwrap()).unwrap());

    assert_eq!(port.tx_queue(0).unwrap().send(&mut sent), 3);
    assert_eq!(port.rx_queue(0).unwrap().receive(&mut received), 2);
    assert_eq!(Vec::from_iter(received.drain().map(|packet| packet.to_vec())), [[0], [1]]);
    assert_eq!((pool.available(), port.link().to_string()), (3, "up at 2.5 Gb/s".into()));
}
