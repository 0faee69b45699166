//! Reactors and hosts on threads of their own.

use std::net::SocketAddr;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use bdev_core::{Disk, MallocDisk};
use dma_buffer::Pool;
use futures_lite::future::block_on;
use nvmf_target::{NamespaceOptions, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;
use reactor_runtime::{Options, Placement, Runtime};

use crate::support::rig::{BLOCKS, LOOPBACK, null_disk};
use crate::support::*;

struct Server {
    target: Target,
    subsystem: Subsystem,
    disk: Disk,
    address: SocketAddr,
    runtime: Runtime,
}

impl Server {
    fn start() -> Self {
        let options = Options::new().pool(Pool::new(MIB));
        let runtime = Runtime::start(&Placement::Unpinned(2), &options).unwrap();
        let target = Target::new(runtime.reactors());
        let disk = Disk::new("ram", MallocDisk::new(BLOCK as u32, BLOCKS).unwrap()).unwrap();
        let subsystem = target.add_subsystem(SUBSYSTEM, &SubsystemOptions::new()).unwrap();
        subsystem.add_namespace(&disk).unwrap();
        subsystem.allow_any_host(true);
        let own = target.clone();
        let listen = move || async move {
            nvmf_tcp::listen(&own, LOOPBACK.parse().unwrap(), &ListenOptions::new())
        };
        let listener = runtime.reactors()[0].spawn(listen).wait().unwrap().unwrap();
        subsystem.add_listener(&listener).unwrap();
        Self { target, subsystem, disk, address: listener.address(), runtime }
    }

    /// Runs `work` for two hosts at once, with their I/O queues on different reactors.
    fn with_two_hosts<T: Send>(&self, work: impl Fn(u64, &mut Conn) -> T + Sync) -> [T; 2] {
        let (connected, work) = (&Barrier::new(2), &work);
        thread::scope(|scope| {
            let host = |index, name| {
                scope.spawn(move || {
                    // One connects and then the other, or both might get the same reactor.
                    let _ = (index == 1).then(|| connected.wait());
                    let (_admin, mut io) = Site::remote(self.address).host(name);
                    let _ = (index == 0).then(|| connected.wait());
                    connected.wait();
                    work(index, &mut io)
                })
            };
            [host(0, HOST), host(1, OTHER_HOST)].map(|thread| thread.join().unwrap())
        })
    }
}

fn block_of(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(BLOCK / 8)
}

#[test]
fn two_hosts_racing_to_swap_one_block_give_one_winner() {
    const ROUNDS: u64 = 50;
    let (server, arrivals) = (Server::start(), AtomicU64::new(0));
    let wins = server.with_two_hosts(|_, io| {
        let swap = |round| {
            let pair = [
                Cmd::compare(0, &block_of(round)).fuse(1),
                Cmd::write(0, &block_of(round + 1)).fuse(2),
            ];
            arrivals.fetch_add(1, Ordering::Relaxed);
            io.until(|_| arrivals.load(Ordering::Relaxed) >= 2 * (round + 1));
            pair.map(|half| io.submit(half)).map(|cid| io.reply(cid).status)
        };
        Vec::from_iter((0..ROUNDS).map(swap))
    });
    for (round, (first, second)) in wins[0].iter().zip(&wins[1]).enumerate() {
        let expected = (&[SUCCESS; 2], &[COMPARE_FAILURE | DNR, FAILED_FUSED]);
        assert_eq!((first.min(second), first.max(second)), expected, "round {round}");
    }
}

#[test]
fn a_namespace_comes_and_goes_from_another_thread_under_io() {
    let (server, done, spare) = (Server::start(), AtomicBool::new(false), null_disk());
    let (served, site) = (AtomicU64::new(0), Site::remote(server.address));
    thread::scope(|scope| {
        scope.spawn(|| {
            server.with_two_hosts(|index, io| {
                for count in (0..).take_while(|_| !done.load(Ordering::Relaxed)) {
                    let churning = io.submit(Cmd::write(0, &[1; BLOCK]).nsid(2).by_r2t());
                    io.ok(Cmd::write(index, &block_of(count)));
                    assert_eq!(io.ok(Cmd::read(index, BLOCK)).data, block_of(count));
                    match io.reply(churning).status {
                        SUCCESS => _ = served.fetch_add(1, Ordering::Relaxed),
                        status => assert_eq!(status, INVALID_NAMESPACE | DNR),
                    }
                }
            })
        });
        for _ in 0..20 {
            let before = served.load(Ordering::Relaxed);
            // It is refused unless the removal before it has released the disk.
            let added =
                server.subsystem.add_namespace_with(&spare, &NamespaceOptions::new().nsid(2));
            done.store(added.is_err(), Ordering::Relaxed);
            added.unwrap();
            site.until(|| served.load(Ordering::Relaxed) > before);
            block_on(server.subsystem.remove_namespace(2)).unwrap();
        }
        done.store(true, Ordering::Relaxed);
    });
}

#[test]
fn shutting_down_under_load_keeps_every_acknowledged_write() {
    const LEN: usize = 32 * KIB;
    let (server, progress) = (Server::start(), [AtomicU64::new(0), AtomicU64::new(0)]);
    // Each host goes round 16 places of its own, with a write outstanding to each.
    let lba = |host: u64, count: u64| (host * 16 + count % 16) * (LEN / BLOCK) as u64;
    let acknowledged = thread::scope(|scope| {
        scope.spawn(|| {
            let loaded = || progress.iter().all(|count| count.load(Ordering::Relaxed) >= 40);
            Site::remote(server.address).until(loaded);
            block_on(server.target.shutdown()).unwrap();
        });
        server.with_two_hosts(|host, io| {
            let write = |count| Cmd::write(lba(host, count), &block_of(count).repeat(LEN / BLOCK));
            let mut cids = Vec::from_iter((0..16).map(|count| io.submit(write(count))));
            let mut count = 0;
            while let Some(reply) = io.try_reply(cids[count as usize]) {
                assert_eq!(reply.status, SUCCESS);
                cids.push(io.submit(write(count + 16)));
                count = progress[host as usize].fetch_add(1, Ordering::Relaxed) + 1;
            }
            count
        })
    });
    assert_eq!(server.target.connection_count(), 0);
    for (host, end) in (0..).zip(acknowledged) {
        for count in end - 16..end {
            let disk = server.disk.clone();
            let read = move || async move {
                let buf = reactor_runtime::pool().alloc(LEN).await.unwrap();
                disk.channel().unwrap().read(lba(host, count), buf).await
            };
            let (result, stored) = server.runtime.reactors()[0].spawn(read).wait().unwrap();
            let holds = |count| *stored == block_of(count).repeat(LEN / BLOCK);
            assert!(result.is_ok() && (holds(count) || holds(count + 16)), "write {count}");
        }
    }
}
