//! What a reactor says about itself.

use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{CoreSet, Idle, Options, Placement, Poller, Runtime, add_poller, spawn};

const MS: Duration = Duration::from_millis(1);

#[test]
fn a_turn_is_busy_if_it_found_work_and_otherwise_idle() {
    struct Fruitless(VirtualClock);
    impl Poller for Fruitless {
        fn poll(&self, _: Instant) -> bool {
            self.0.advance(MS);
            false
        }
        fn arm(&self) -> Idle {
            Idle::Quiet
        }
    }
    let clock = VirtualClock::default();
    let reactor = with_virtual_clock(&Options::new(), &clock).unwrap();
    while reactor.step() {}
    let guard = reactor.enter(|| add_poller(Rc::new(Fruitless(clock.clone())))).unwrap();
    reactor.enter(|| spawn(async move { clock.advance(MS * 10) }).detach());
    assert_eq!([(); 4].map(|()| reactor.step()), [true, false, false, false]);
    assert_eq!(reactor.handle().stats().pollers, 1);
    drop(guard);
    reactor.step();
    let stats = reactor.handle().stats();
    assert_eq!((stats.busy, stats.idle, stats.asleep), (MS * 11, MS * 3, Duration::ZERO));
    assert_eq!((stats.pollers, stats.core), (0, None));
}

#[test]
fn a_sleep_counts_while_it_lasts_and_no_time_counts_twice() {
    let (core, start) = (CoreSet::allowed().iter().next().unwrap(), Instant::now());
    let placement = Placement::Pinned(core.to_string().parse().unwrap());
    let runtime = Runtime::start(&placement, &Options::new()).unwrap();
    let handle = &runtime.reactors()[0];
    while handle.stats().asleep < MS * 30 {
        assert!(start.elapsed() < Duration::from_secs(120), "{:?}", handle.stats());
        thread::sleep(MS);
    }
    let work = handle.spawn(|| async {
        thread::sleep(MS * 30);
        std::fs::read_link("/proc/thread-self").unwrap()
    });
    let thread = work.wait().unwrap();
    handle.spawn(reactor_runtime::yield_now).wait().unwrap();
    let handle = handle.clone();
    drop(runtime);
    let stats = handle.stats();
    assert!(stats.busy >= MS * 30 && stats.asleep >= MS * 30, "{stats:?}");
    assert!(stats.busy + stats.idle + stats.asleep <= start.elapsed(), "{stats:?}");
    assert!(thread.ends_with(stats.thread_id.to_string()));
    assert_eq!(stats.core, Some(core));
}
