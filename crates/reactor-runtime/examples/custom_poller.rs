//! A reactor with a poller of its own, for a queue that another thread fills.
//!
//! While work keeps coming, the reactor finds it by polling and nobody makes a system call. Before
//! it sleeps it arms the poller, and only then does the producer ring a bell. A device's completion
//! queue and its interrupt work in the same way.
//!
//! `cargo run --example custom_poller`

use std::cell::Cell;
use std::error::Error;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use reactor_runtime::{Idle, Options, Poller, Reactor, add_poller, time};
use tokio::sync::Notify;

const NUMBERS: u64 = 10_000;
/// The most that one poll takes, so that the reactor's other work gets its turn.
const BATCH: usize = 32;

/// Adds up the numbers that it is sent.
struct Adder {
    queue: mpsc::Receiver<u64>,
    armed: Arc<AtomicBool>,
    bell: UnixStream,
    count: Cell<u64>,
    sum: Cell<u64>,
    finished: Notify,
}

impl Poller for Adder {
    fn poll(&self, _now: Instant) -> bool {
        let before = self.count.get();
        for number in self.queue.try_iter().take(BATCH) {
            self.count.set(self.count.get() + 1);
            self.sum.set(self.sum.get() + number);
            if self.count.get() == NUMBERS {
                self.finished.notify_one();
            }
        }
        self.count.get() > before
    }

    fn arm(&self) -> Idle {
        // Takes the last ring, if there was one.
        let _ = (&self.bell).read(&mut [0; 8]);
        self.armed.store(true, Ordering::Relaxed);
        // The reactor polls once more after this. Either that sees a number, or its producer sees
        // `armed`.
        fence(Ordering::SeqCst);
        Idle::Quiet
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.bell.as_fd())
    }
}

fn produce(queue: &mpsc::Sender<u64>, armed: &AtomicBool, mut bell: &UnixStream) -> io::Result<()> {
    for number in 1..=NUMBERS {
        if number % 1000 == 0 {
            // Long enough for the reactor to fall asleep.
            thread::sleep(Duration::from_millis(5));
        }
        queue.send(number).map_err(io::Error::other)?;
        fence(Ordering::SeqCst);
        if armed.swap(false, Ordering::Relaxed) {
            bell.write_all(&[0])?;
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (sender, queue) = mpsc::channel();
    let (rope, bell) = UnixStream::pair()?;
    bell.set_nonblocking(true)?;
    let armed = Arc::new(AtomicBool::new(false));
    let (count, sum, finished) = Default::default();
    let adder = Rc::new(Adder { queue, armed: armed.clone(), bell, count, sum, finished });

    let reactor = Reactor::new(&Options::new())?;
    let _guard = reactor.enter(|| add_poller(adder.clone()))?;
    let producer = thread::spawn(move || produce(&sender, &armed, &rope));
    reactor.block_on(time::timeout(Duration::from_secs(60), adder.finished.notified()))?;
    producer.join().map_err(|_| "the producer panicked")??;

    assert_eq!(adder.sum.get(), NUMBERS * (NUMBERS + 1) / 2);
    let asleep = reactor.handle().stats().asleep;
    println!("the sum is {}, and the reactor slept for {asleep:.0?}", adder.sum.get());
    Ok(())
}

#[test]
fn it_runs() -> Result<(), Box<dyn Error>> {
    main()
}
