//! The pool under loom, which also fails a model that leaks one. See `docs/safety.md`.

use std::iter;

use safety_rig::model::{check, spawn};

use super::{Pool, PoolOptions};

fn pool(buffers: usize, cache: usize) -> Pool {
    Pool::new(buffers, &PoolOptions::new().buffer_len(64).cache(cache)).unwrap()
}

#[test]
fn a_packet_that_goes_to_the_depot_races_with_the_last_handle() {
    check(|| {
        let pool = pool(2, 0);
        let others = [(); 2].map(|()| pool.alloc().unwrap()).map(|it| spawn(|| drop(it)));
        drop(pool);
        others.into_iter().for_each(|other| other.join().unwrap());
    });
}

#[test]
fn a_packet_that_goes_to_a_cache_races_with_the_last_handle() {
    check(|| {
        let first = pool(1, 1);
        let packet = first.alloc().unwrap();
        let other = spawn(|| drop(first));
        drop(packet);
        other.join().unwrap();
        // If the cache took it just after the sweep, the next sweep frees the pool.
        drop(pool(1, 0));
    });
}

#[test]
fn only_the_caches_of_threads_that_have_ended_are_emptied() {
    check(|| {
        let pool = pool(3, 2);
        let cycle = |pool: Pool| move || (0..2).for_each(|_| drop(pool.alloc()));
        // With a seat of its own, this thread inherits no cache.
        let first = pool.alloc().unwrap();
        let others = [spawn(cycle(pool.clone())), spawn(cycle(pool.clone()))];
        let early = [pool.alloc(), pool.alloc()];
        others.into_iter().for_each(|other| other.join().unwrap());

        let late = iter::from_fn(|| pool.alloc());
        let all = Vec::from_iter(early.into_iter().flatten().chain(late).chain([first]));
        let mut starts = Vec::from_iter(all.iter().map(|packet| packet.data().as_ptr()));
        starts.sort_unstable();
        starts.dedup();
        assert_eq!((all.len(), starts.len()), (3, 3));
    });
}
