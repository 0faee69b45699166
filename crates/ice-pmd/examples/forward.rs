//! Forwards frames both ways between two ports, until they have sent a megabyte or three minutes
//! have passed.
//!
//! ```sh
//! cargo run -p ice-pmd --example forward   # between null ports, which make their own frames
//! forward 0000:01:00.0 0000:01:00.1        # E810 ports, as root and after `tgt pci bind`
//! forward xdp://wire1 xdp://wire2          # Linux interfaces, as root; the kernel loses their frames
//! ```
//!
//! `DDP_PACKAGE` names an E810's package, if that is not where Linux keeps it.

#![forbid(unsafe_code)]

use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use packet_core::{
    Burst, Link, NullOptions, NullPort, Pool, PoolOptions, Port, RxQueue, TxQueue, XdpOptions,
    XdpPort,
};

const ENOUGH_BYTES: u64 = 1_000_000;
const TIME_LIMIT: Duration = Duration::from_secs(180);

fn main() -> ExitCode {
    let outcome = match &Vec::from_iter(env::args().skip(1))[..] {
        [] => run(["null"; 2]),
        [left, right] => run([left, right]),
        _ => Err(io::Error::other("name two ports or none: a PCI address, xdp://NAME or null")),
    };
    if let Err(cause) = outcome {
        eprintln!("error: {cause}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(names: [&str; 2]) -> io::Result<()> {
    // Both ports share a pool, so no frame is copied. It can fill four rings of 1,024, with some
    // to spare for the threads' caches.
    let has_xdp = names.iter().any(|name| name.starts_with("xdp://"));
    let pool = Pool::new(6144, &PoolOptions::new().page_aligned(has_xdp))?;
    let mut ports = [open(names[0], &pool)?, open(names[1], &pool)?];

    let deadline = Instant::now() + TIME_LIMIT;
    maintain_until(&mut ports, deadline, |ports| {
        Ok(ports.iter_mut().all(|port| port.link() != Link::Down))
    })?;

    // Queues go to the threads that forward, and the ports stay with this one.
    let [left, right] = &mut ports;
    let ways = [(left.rx_queue(0)?, right.tx_queue(0)?), (right.rx_queue(0)?, left.tx_queue(0)?)];
    println!("forwarding between {left} and {right}");
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        for (rx, tx) in ways {
            scope.spawn(move || forward(rx, tx, stop));
        }
        let outcome = maintain_until(&mut ports, deadline, |[left, right]| {
            Ok(left.stats()?.tx_bytes + right.stats()?.tx_bytes >= ENOUGH_BYTES)
        });
        stop.store(true, Relaxed);
        outcome
    })?;

    for port in &mut ports {
        let stats = port.stats()?;
        println!("{port}: received {}, sent {}", stats.rx_packets, stats.tx_packets);
    }
    Ok(())
}

/// Only this differs between the kinds of port.
fn open(name: &str, pool: &Pool) -> io::Result<Box<dyn Port>> {
    if name == "null" {
        return Ok(Box::new(NullPort::new(pool, &NullOptions::new())?));
    }
    if let Some(interface) = name.strip_prefix("xdp://") {
        return Ok(Box::new(XdpPort::open(interface, pool, &XdpOptions::new().promiscuous(true))?));
    }
    let mut options = ice_pmd::Options::new().promiscuous(true);
    if let Some(path) = env::var_os("DDP_PACKAGE") {
        options = options.package(path);
    }
    Ok(Box::new(ice_pmd::Port::open(name, pool, &options)?))
}

fn forward(mut rx: Box<dyn RxQueue>, mut tx: Box<dyn TxQueue>, stop: &AtomicBool) {
    let mut burst = Burst::new(32);
    while !stop.load(Relaxed) {
        rx.receive(&mut burst);
        // This is where a program would read, change or drop the packets.
        if tx.send(&mut burst) == 0 {
            // A thread with a core of its own would spin.
            thread::yield_now();
        }
        // What found no room stays in the burst for the next turn.
    }
}

/// Lets the ports follow their links and recover from faults, ten times a second.
fn maintain_until(
    ports: &mut [Box<dyn Port>; 2],
    deadline: Instant,
    done: impl Fn(&mut [Box<dyn Port>; 2]) -> io::Result<bool>,
) -> io::Result<()> {
    while !done(ports)? && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(100));
        ports.iter_mut().try_for_each(|port| port.maintain())?;
    }
    Ok(())
}
