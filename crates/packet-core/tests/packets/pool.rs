use std::collections::HashSet;
use std::sync::{Barrier, mpsc};
use std::{fs, iter, thread};

use packet_core::{Burst, Pool, PoolOptions, internal};

#[test]
fn every_buffer_is_handed_out_once_and_none_overlaps_another() {
    for page_aligned in [false, true] {
        let pool = Pool::new(300, &PoolOptions::new().buffer_len(1000).page_aligned(page_aligned))
            .unwrap();
        let mut packets: Vec<_> = iter::from_fn(|| pool.alloc()).collect();
        assert_eq!((packets.len(), pool.available()), (300, 0));
        for (index, packet) in packets.iter_mut().enumerate() {
            packet.extend(&[index as u8; 1000]).unwrap();
            packet.prepend(&[index as u8; 128]).unwrap();
        }
        for (index, packet) in packets.iter().enumerate() {
            assert_eq!(packet.data(), [index as u8; 1128]);
        }
        assert_eq!(internal::stride(&pool).is_power_of_two(), page_aligned);
    }
}

#[test]
fn a_bulk_take_gets_all_or_nothing_wherever_the_buffers_wait() {
    let pool = Pool::new(64, &PoolOptions::new().cache(32)).unwrap();
    let held = pool.alloc().unwrap();
    let mut burst = Burst::new(64);
    assert!(!pool.fill(&mut burst));
    assert_eq!((burst.len(), pool.available()), (0, 63));
    drop(held);
    assert!(pool.fill(&mut burst));
    assert_eq!((burst.len(), pool.available()), (64, 0));
}

#[test]
fn a_copy_that_does_not_fit_keeps_no_buffer() {
    let pool = Pool::new(2, &PoolOptions::new()).unwrap();
    assert!(pool.copy_from(&[0; 5000]).is_none());
    assert_eq!(pool.available(), 2);
}

#[test]
fn buffers_cached_by_a_thread_that_has_ended_are_found_again() {
    let pool = Pool::new(64, &PoolOptions::new().cache(64)).unwrap();
    drop(pool.alloc());
    let packets: Vec<_> = iter::from_fn(|| pool.alloc()).collect();
    thread::spawn(move || drop(packets)).join().unwrap();
    // Another test's thread may have inherited the cache, until it ends too.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    while !pool.fill(&mut Burst::new(64)) {
        assert!(std::time::Instant::now() < deadline);
        thread::yield_now();
    }
}

#[test]
fn threads_that_trade_packets_lose_and_share_none() {
    let pool = Pool::new(1024, &PoolOptions::new().buffer_len(64).cache(32)).unwrap();
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..4).map(|_| mpsc::channel()).unzip();
    thread::scope(|scope| {
        for (id, inbox) in receivers.into_iter().enumerate() {
            let (pool, senders) = (&pool, senders.clone());
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(id as u64);
                for _ in 0..2000 {
                    let (mut burst, mark) = (Burst::new(rng.usize(..48)), rng.u8(..));
                    pool.fill(&mut burst);
                    burst.iter_mut().for_each(|packet| packet.extend(&[mark]).unwrap());
                    drop(senders[rng.usize(..4)].send((mark, burst)));
                    for (mark, burst) in inbox.try_iter() {
                        assert!(burst.iter().all(|packet| packet.data() == [mark]));
                    }
                }
            });
        }
    });
    assert_eq!(pool.available(), 1024);
}

#[test]
fn more_threads_than_caches_still_get_buffers() {
    let pool = Pool::new(300, &PoolOptions::new().buffer_len(64).cache(1)).unwrap();
    let all_hold_one = Barrier::new(300);
    let addresses: HashSet<_> = thread::scope(|scope| {
        let hold = || {
            let packet = pool.alloc();
            all_hold_one.wait();
            packet.unwrap().data().as_ptr().addr()
        };
        let threads: Vec<_> = (0..300).map(|_| scope.spawn(hold)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!((addresses.len(), pool.available()), (300, 300));
}

#[test]
fn the_memory_stays_for_the_last_packet_and_then_goes() {
    use std::os::unix::fs::FileExt;
    const MARK: &[u8] = b"only this test writes these bytes";
    let pool = Pool::new(16, &PoolOptions::new()).unwrap();
    let packet = pool.copy_from(MARK).unwrap();
    let address = packet.data().as_ptr().addr() as u64;
    let marked = || {
        let mut found = [0; MARK.len()];
        let read = fs::File::open("/proc/self/mem").unwrap().read_exact_at(&mut found, address);
        read.is_ok() && found == MARK
    };
    drop(pool);
    assert!(marked() && packet.data() == MARK);
    thread::spawn(move || drop(packet)).join().unwrap();
    assert!(!marked());
}

#[test]
fn a_wrong_option_is_refused_by_name() {
    let text = |buffers, options| Pool::new(buffers, &options).unwrap_err().to_string();
    assert!(text(0, PoolOptions::new()).contains("the number of buffers cannot be 0"));
    assert!(text(usize::MAX, PoolOptions::new()).contains("the number of buffers"));
    assert!(text(8, PoolOptions::new().buffer_len(1 << 16)).contains("choose from 64 to 65280"));
    assert!(text(8, PoolOptions::new().cache(513)).contains("a thread's cache cannot be 513"));
}

#[cfg(asan)]
#[test]
fn the_sanitizer_knows_which_buffers_are_in_use() {
    use dma_buffer::internal::is_poisoned;
    let pool = Pool::new(1, &PoolOptions::new()).unwrap();
    for _ in 0..2 {
        let packet = pool.alloc().unwrap();
        let start = packet.data().as_ptr();
        assert!(!is_poisoned(start));
        drop(packet);
        assert!(is_poisoned(start));
    }
}
