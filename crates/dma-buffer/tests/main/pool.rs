//! The pool as its users see it.

use std::future::poll_fn;
use std::thread;

use dma_buffer::internal::{LocalCache, Mapping};
use dma_buffer::{AllocError, Buf, Pool};
use futures_lite::future::{block_on, or, poll_once};

const KIB: usize = 1024;

#[test]
fn buffers_are_aligned_and_the_whole_budget_is_usable_but_no_more() {
    let pool = Pool::new(6 * KIB * KIB + 12 * KIB);
    let bufs: Vec<Buf> = std::iter::from_fn(|| pool.try_alloc(512).ok()).collect();
    assert_eq!(bufs.len(), 6 * 256 + 3);
    assert!(bufs.iter().all(|buf| buf.len() == 512 && buf.as_ptr().addr() % Buf::ALIGN == 0));
    assert_eq!(pool.usage().mapped, pool.usage().budget);
    drop(bufs);
    assert_eq!(pool.try_alloc(4 * KIB * KIB).unwrap().len(), 4 * KIB * KIB);
}

#[test]
fn a_forked_child_has_none_of_a_pools_memory() {
    let is_in_a_child = |page: *mut u8| {
        let mut status = 0;
        // SAFETY: the child makes two system calls, and `msync` touches no anonymous memory.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(libc::msync(page.cast(), 1, libc::MS_ASYNC).abs()),
                child => assert!(child > 0 && libc::waitpid(child, &raw mut status, 0) == child),
            }
        }
        assert!(libc::WIFEXITED(status));
        libc::WEXITSTATUS(status) == 0
    };
    let ordinary = Mapping::lazy(4 * KIB).unwrap();
    assert!(is_in_a_child(ordinary.bytes().as_ptr().cast()));
    // Only the larger can be on reserved hugepages.
    for len in [64 * KIB, 4 * KIB * KIB] {
        let buf = Pool::new(len).try_alloc(len).unwrap();
        assert!(!is_in_a_child(buf.as_non_null().as_ptr()));
    }
}

#[test]
fn a_request_that_can_never_be_met_fails_instead_of_waiting() {
    let error = block_on(Pool::new(64 * KIB).alloc(65 * KIB)).unwrap_err();
    assert!(matches!(error, AllocError::TooLarge { max: 65536, .. }));
}

#[test]
fn a_buffer_outlives_its_pool_and_its_thread() {
    let mut buf = thread::spawn(|| Pool::new(64 * KIB).try_alloc(8 * KIB).unwrap()).join().unwrap();
    buf.fill(3);
    assert!(buf.iter().all(|&byte| byte == 3));
}

#[test]
fn small_requests_do_not_overtake_a_large_one() {
    let pool = Pool::new(16 * KIB);
    let held = pool.try_alloc(4 * KIB).unwrap();
    let (mut large, mut small) = (pool.alloc(16 * KIB), pool.alloc(4 * KIB));
    assert!(block_on(poll_once(&mut large)).is_none());
    assert!(block_on(poll_once(&mut small)).is_none());
    assert!(matches!(pool.try_alloc(1), Err(AllocError::Exhausted)));
    drop(held);
    assert!(block_on(poll_once(&mut small)).is_none());
    drop(block_on(large).unwrap());
    assert_eq!(block_on(small).unwrap().len(), 4 * KIB);
}

#[test]
fn a_dropped_request_passes_on_its_place_and_its_memory() {
    let pool = Pool::new(8 * KIB);
    let held = pool.try_alloc(4 * KIB).unwrap();
    let (mut first, mut second) = (pool.alloc(8 * KIB), pool.alloc(4 * KIB));
    assert!(block_on(poll_once(&mut first)).is_none());
    assert!(block_on(poll_once(&mut second)).is_none());
    drop(first);
    assert_eq!((pool.usage().in_use, pool.usage().waiters), (8 * KIB, 0));
    drop((second, held));
    assert_eq!(pool.usage().in_use, 0);
}

#[test]
fn a_thread_cache_gives_its_memory_up_to_a_waiter_elsewhere() {
    let pool = Pool::new(256 * KIB);
    let cache = LocalCache::new(pool.clone());
    cache.enter(|| drop(pool.try_alloc(4 * KIB)));
    assert_eq!(pool.usage().in_use, 4 * KIB);
    let served = async {
        poll_fn(|cx| cache.poll_serve(cx)).await;
        unreachable!()
    };
    assert_eq!(block_on(or(served, pool.alloc(256 * KIB))).unwrap().len(), 256 * KIB);
}

#[test]
fn threads_that_fight_over_a_small_pool_never_share_bytes() {
    let pool = Pool::new(64 * KIB);
    thread::scope(|scope| {
        for id in 0..4 {
            let pool = &pool;
            scope.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(id.into());
                for _ in 0..500 {
                    let mut buf = block_on(pool.alloc(rng.usize(1..=64 * KIB))).unwrap();
                    buf.fill(id);
                    thread::yield_now();
                    assert_eq!(*buf, *vec![id; buf.len()]);
                }
            });
        }
    });
    assert_eq!(pool.usage().in_use, 0);
}

#[cfg(asan)]
#[test]
fn the_sanitizer_knows_which_bytes_are_in_use() {
    use dma_buffer::internal::is_poisoned;
    let pool = Pool::new(8192);
    let mut buf = pool.try_alloc(100).unwrap();
    let start = buf.as_ptr();
    let poisoned = || [99, 100, 4096].map(|offset| is_poisoned(start.wrapping_add(offset)));
    assert_eq!(poisoned(), [false, true, true]);
    buf.set_len(101);
    assert_eq!(poisoned(), [false, false, true]);
    drop(buf);
    assert_eq!(poisoned(), [true; 3]);
}
