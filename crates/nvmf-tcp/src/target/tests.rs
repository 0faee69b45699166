//! Whose memory the socket reads and writes when the disk is a PCIe drive.

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, Range};
use std::task::Poll;

use bdev_core::Disk;
use dma_buffer::Buf;
use nvme_host::{Controller, Options};
use nvme_model::Model;
use nvmf_target::{SubsystemOptions, Target};
use reactor_runtime::{Placement, Reactor, Runtime};

use crate::{HostOptions, ListenOptions};

const NQN: &str = "nqn.2026-01.com.example:drive";

thread_local! {
    /// The addresses that this thread's sockets have copied to or from, while it is `Some`.
    static MOVED: RefCell<Option<Vec<Range<usize>>>> = const { RefCell::new(None) };
}

/// Notes the part of `bufs` that a socket call has used.
pub(crate) fn note(bufs: &[impl Deref<Target = [u8]>], outcome: &Poll<io::Result<usize>>) {
    let &Poll::Ready(Ok(mut left)) = outcome else { return };
    let used = bufs.iter().map(|buf| {
        let (start, len) = (buf.as_ptr().addr(), buf.len().min(left));
        left -= len;
        start..start + len
    });
    MOVED.with_borrow_mut(|moved| moved.as_mut().map(|moved| moved.extend(used)));
}

/// How many of the bytes in `these` have a match in `those`, each of which matches only once.
fn overlap(these: &[Range<usize>], those: &[Range<usize>]) -> usize {
    let edges = |ranges: &[Range<usize>], side: usize| {
        Vec::from_iter(
            ranges.iter().flat_map(|range| [(range.start, side, 1), (range.end, side, -1)]),
        )
    };
    let mut edges = [edges(these, 0), edges(those, 1)].concat();
    edges.sort();
    let (mut depths, mut previous, mut common) = ([0isize; 2], 0, 0);
    for (address, side, change) in edges {
        common += (address - previous) * depths[0].min(depths[1]).max(0) as usize;
        depths[side] += change;
        previous = address;
    }
    common
}

async fn filled(len: usize) -> Buf {
    let mut buf = reactor_runtime::pool().alloc(len).await.unwrap();
    buf.fill(1);
    buf
}

#[test]
fn the_drive_does_dma_on_the_very_bytes_that_the_socket_moves() {
    let model = Model::builder().namespace(512, 8192).mdts(5).trace_transfers().build();
    let _running = model.run_in_thread();
    let server = Runtime::start(&Placement::Unpinned(1), &Default::default()).unwrap();
    let (target, reactor) = (Target::new(server.reactors()), &server.reactors()[0]);
    let (function, serving) = (model.function(), target.clone());
    let listening = reactor.spawn(move || async move {
        let drive = nvme_pcie::internal::attach_function(function, &Options::new()).await.unwrap();
        let subsystem = serving.add_subsystem(NQN, &SubsystemOptions::new()).unwrap();
        subsystem.allow_any_host(true);
        subsystem.add_namespace(&Disk::new("ssd", drive.namespace(1).unwrap()).unwrap()).unwrap();
        let any_port = "127.0.0.1:0".parse().unwrap();
        let listener = crate::listen(&serving, any_port, &ListenOptions::new()).unwrap();
        subsystem.add_listener(&listener).unwrap();
        listener
    });
    let listener = listening.wait().unwrap();
    // Since the last call: the bytes that the drive moved, and those of them that the socket did.
    let traced = || {
        let socket = reactor.spawn(|| async { MOVED.replace(Some(Vec::new())) }).wait().unwrap();
        let drive = model.take_transfers();
        (drive.iter().map(Range::len).sum(), overlap(&drive, &socket.unwrap_or_default()))
    };

    Reactor::new(&Default::default()).unwrap().block_on(async {
        for digests in [false, true] {
            let options = HostOptions::new().header_digest(digests).data_digest(digests);
            let connector = crate::connector(listener.address(), &options);
            let controller = Controller::connect(connector, NQN, &Options::new()).await.unwrap();
            let disk = Disk::new("far", controller.namespace(1).unwrap()).unwrap();
            let channel = disk.channel().unwrap();
            // The largest is split at the drive's transfer limit.
            let lens = [512, 4096, 16 << 10, 32 << 10, 128 << 10, 1 << 20];
            for len in lens {
                let buf = filled(len).await;
                traced();
                let (written, buf) = channel.write(0, buf).await;
                assert_eq!((written, traced()), (Ok(()), (len, len)));
                assert_eq!((channel.read(0, buf).await.0, traced()), (Ok(()), (len, len)));
            }

            // Commands, their data and the data for R2Ts now arrive back to back.
            let mixed = lens[..5].repeat(4).into_iter().enumerate().map(|(index, len)| {
                let channel = channel.clone();
                reactor_runtime::spawn(async move {
                    let buf = filled(len).await;
                    let (result, _) = match index % 3 {
                        0 => channel.read(0, buf).await,
                        _ => channel.write(0, buf).await,
                    };
                    result.map(|()| len)
                })
            });
            let mut total = 0;
            for request in Vec::from_iter(mixed) {
                total += request.await.unwrap();
            }
            assert_eq!(traced(), (total, total));
            drop(channel);
            controller.shutdown().await;
        }
        target.shutdown().await.unwrap();
    });
    assert_eq!(model.violations(), [""; 0]);
}
