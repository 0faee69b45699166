//! A buffer stays with its request for as long as a disk has that.

use bdev_core::{Disk, FileOptions};
use dma_buffer::{Buf, Pool};
use reactor_runtime::Reactor;

use crate::rig::{
    BLOCK, Core, Scratch, each_file_setup, epoll_reactor, gated, now, ram, reactor, read, settle,
};

const LEN: usize = 8 * BLOCK;

/// A pool, and its one buffer.
fn only_buffer(byte: u8) -> (Pool, Buf) {
    let pool = Pool::new(LEN);
    let mut buf = pool.try_alloc(LEN).unwrap();
    buf.fill(byte);
    (pool, buf)
}

#[test]
fn a_dropped_or_forgotten_future_never_frees_a_buffer_in_use() {
    for (forget, split) in [(false, false), (false, true), (true, false), (true, true)] {
        let (gate, disk) =
            gated(ram(), |info| info.max_transfer_blocks = [8, 3][usize::from(split)]);
        let (core, (pool, buf)) = (Core::new(&disk), only_buffer(7));
        gate.hold(true);
        let mut write = Box::pin(core.reactor.enter(|| core.channel.write(0, buf)));
        assert!(now(&mut write).is_none());
        if forget {
            std::mem::forget(write)
        } else {
            drop(write)
        }
        settle(&[&core.reactor]);
        assert!(pool.try_alloc(LEN).is_err());
        gate.release();
        settle(&[&core.reactor]);
        assert_eq!(pool.try_alloc(LEN).is_err(), forget, "only forgetting leaks");
        assert_eq!(core.reactor.block_on(read(&core.channel, 0, 8)), [7; LEN]);
    }
}

fn start_and_drop_a_write(reactor: &Reactor, disk: &Disk) -> Pool {
    let (pool, buf) = only_buffer(7);
    reactor.enter(|| drop(disk.channel().unwrap().write(0, buf)));
    assert!(pool.try_alloc(LEN).is_err());
    pool
}

#[test]
fn a_file_write_keeps_its_buffer_when_its_future_and_channel_are_dropped() {
    each_file_setup(|reactor, scratch, options| {
        let pool = start_and_drop_a_write(reactor, &scratch.open(&options.size(LEN as u64)));
        reactor.block_on(pool.alloc(LEN)).unwrap().fill(0xdd);
        assert_eq!(std::fs::read(scratch.path()).unwrap(), [7; LEN]);
    });
}

#[test]
fn a_dropped_reactor_never_frees_a_buffer_that_the_kernel_has() {
    for make in [reactor, epoll_reactor] {
        // A busy device may outlast the reactor's patience, and then a leak is right.
        for (scratch, prompt) in [(Scratch::new(), false), (Scratch::buffered(), true)] {
            let (reactor, disk) = (make(), scratch.open(&FileOptions::new().size(LEN as u64)));
            let pool = start_and_drop_a_write(&reactor, &disk);
            drop(reactor);
            match pool.try_alloc(LEN) {
                Ok(mut buf) => {
                    buf.fill(0xdd);
                    assert_eq!(std::fs::read(scratch.path()).unwrap(), [7; LEN]);
                    assert_eq!(now(disk.remove()), Some(()));
                }
                Err(_) => assert!(!prompt, "the buffer was leaked"),
            }
        }
    }
}
