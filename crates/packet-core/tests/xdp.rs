//! The AF_XDP port. Tests that need root make a veth pair in a network namespace of their own.

use std::io::{self, ErrorKind};
use std::process::Command;
use std::time::{Duration, Instant};

use packet_core::{
    Burst, Link, Packet, Pool, PoolOptions, Port, Requests, RxQueue, TxQueue, XdpMode, XdpOptions,
    XdpPort,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

const BUFFERS: usize = 1024;
/// An EtherType for experiments, which tells these frames from the kernel's own.
const OURS: [u8; 2] = [0x88, 0xB5];

fn pool() -> Pool {
    Pool::new(BUFFERS, &PoolOptions::new().page_aligned(true)).unwrap()
}

fn options() -> XdpOptions {
    XdpOptions::new().rx_descriptors(64).tx_descriptors(64)
}

fn ip(command: &str) {
    assert!(Command::new("ip").args(command.split(' ')).status().unwrap().success(), "{command}");
}

/// Moves this thread to a new namespace, where `near` and `far` are the ends of a cable.
fn lay_cable() {
    // SAFETY: only the network namespace is left; descriptors stay shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
    ip("link add near numrxqueues 2 numtxqueues 2 type veth peer far numrxqueues 2 numtxqueues 2");
    for end in ["near", "far"] {
        ip(&format!("link set {end} addrgenmode none"));
        ip(&format!("link set {end} up"));
    }
}

fn frame(number: usize, len: usize) -> Vec<u8> {
    let payload = (number..).map(|byte| byte as u8);
    [0xFF; 12].into_iter().chain(OURS).chain(payload).take(len).collect()
}

fn send(tx: &mut dyn TxQueue, packets: impl IntoIterator<Item = Packet>) -> usize {
    let mut burst = Burst::new(64);
    packets.into_iter().for_each(|packet| burst.push(packet).unwrap());
    let sent = tx.send(&mut burst);
    assert!(burst.is_empty());
    sent
}

fn receive(tx: &mut dyn TxQueue, rx: &mut dyn RxQueue, count: usize) -> Vec<Vec<u8>> {
    let (start, mut burst, mut frames) = (Instant::now(), Burst::new(7), Vec::new());
    while frames.len() < count {
        assert!(start.elapsed() < Duration::from_secs(30), "{} of {count} arrived", frames.len());
        tx.reclaim();
        rx.receive(&mut burst);
        frames.extend(burst.drain().map(|packet| packet.to_vec()));
    }
    frames
}

#[track_caller]
fn assert_refused(opened: io::Result<XdpPort>, kind: ErrorKind, words: &str) {
    let error = opened.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn what_is_wrong_is_named_before_any_privilege_is_needed() {
    let spread = Pool::new(BUFFERS, &PoolOptions::new()).unwrap();
    for (pool, options, kind, words) in [
        (&spread, options(), ErrorKind::InvalidInput, "page_aligned(true)"),
        (&pool(), options().queues(0), ErrorKind::InvalidInput, "0 queues"),
        (&pool(), options().tx_descriptors(96), ErrorKind::InvalidInput, "Tx ring: 96"),
        (&pool(), options(), ErrorKind::NotFound, r"xdp://no such\n: "),
    ] {
        // No interface can have this name.
        assert_refused(XdpPort::open("no such\n", pool, &options), kind, words);
    }
}

#[test]
#[ignore = "needs root"]
fn only_an_ethernet_interface_of_exactly_that_name_is_opened() {
    lay_cable();
    let open = |name| XdpPort::open(name, &pool(), &options());
    assert_refused(open("lo"), ErrorKind::InvalidInput, "not an Ethernet interface");
    assert_refused(open("near:1"), ErrorKind::NotFound, "no such interface");
    assert_refused(open("near\0"), ErrorKind::NotFound, "no such interface");
}

#[test]
#[ignore = "needs root"]
fn a_queue_that_could_never_send_is_refused() {
    lay_cable();
    ip(
        "link add lopsided numrxqueues 2 numtxqueues 1 type veth peer other numrxqueues 2 numtxqueues 1",
    );
    ip("link set lopsided up");
    let opened = XdpPort::open("lopsided", &pool(), &options().queues(2));
    assert_refused(opened, ErrorKind::InvalidInput, "1 that both receive and send");
}

#[test]
#[ignore = "needs root"]
fn frames_cross_on_every_queue_and_every_buffer_comes_back() {
    lay_cable();
    let pool = pool();
    // The second time, the kernel may still be letting go of the queues.
    for _ in 0..2 {
        let open = |name| XdpPort::open(name, &pool, &options().queues(2)).unwrap();
        let (mut near, mut far) = (open("near"), open("far"));
        assert_eq!((near.mode(), near.interface_queues()), (XdpMode::Copy, Some(2)));
        for queue in 0..2 {
            let (mut tx, mut rx) = (near.tx_queue(queue).unwrap(), far.rx_queue(queue).unwrap());
            assert_eq!(near.tx_queue(queue).err().unwrap().kind(), ErrorKind::ResourceBusy);
            for round in 0..30 {
                let frames: Vec<_> = (0..33).map(|n| frame(n, 14 + round * 50 + n)).collect();
                let packets = frames.iter().map(|frame| pool.copy_from(frame).unwrap());
                assert_eq!(send(&mut *tx, packets), 33);
                assert_eq!(receive(&mut *tx, &mut *rx, 33), frames);
            }
        }
        assert_eq!(far.link(), Link::up(Some(10_000)));
        let (sent, received) = (near.stats().unwrap(), far.stats().unwrap());
        assert_eq!((sent.tx_packets, received.rx_packets), (1980, 1980));
        assert_eq!(sent.tx_bytes, received.rx_bytes);

        // A handle may outlive its port.
        let mut rx = far.rx_queue(0).unwrap();
        drop((near, far));
        assert_eq!(rx.receive(&mut Burst::new(1)), 0);
        // Its ring is refilled 32 buffers at a time.
        assert_eq!(BUFFERS - pool.available(), 64 - 990 % 32);
        drop(rx);
        assert_eq!(pool.available(), BUFFERS);
    }
}

#[test]
#[ignore = "needs root"]
fn chains_and_strangers_are_copied_and_the_impossible_is_refused() {
    lay_cable();
    let (pool, other) = (pool(), Pool::new(64, &PoolOptions::new().buffer_len(100)).unwrap());
    let open = |name| XdpPort::open(name, &pool, &options()).unwrap();
    let (mut near, mut far) = (open("near"), open("far"));
    let (mut tx, mut rx) = (near.tx_queue(0).unwrap(), far.rx_queue(0).unwrap());

    let whole = frame(1, 1000);
    let mut chained = pool.copy_from(&whole[..400]).unwrap();
    chained.chain(other.copy_from(&whole[400..]).unwrap());
    let mut asking = pool.copy_from(&whole).unwrap();
    asking.set_requests(Requests::new().with_vlan(7));
    let [short, long] = [13, 1523].map(|len| pool.copy_from(&frame(0, len)).unwrap());
    let stranger = other.copy_from(&frame(2, 60)).unwrap();

    assert_eq!(send(&mut *tx, [short, chained, asking, stranger, long]), 2);
    assert_eq!(receive(&mut *tx, &mut *rx, 2), [whole, frame(2, 60)]);
    assert_eq!((near.stats().unwrap().tx_refused, other.available()), (3, 64));
    drop((tx, rx, near, far));
    assert_eq!(pool.available(), BUFFERS);
}

#[test]
#[ignore = "needs root"]
fn a_frame_longer_than_its_buffer_is_dropped_after_the_mtu_was_raised() {
    lay_cable();
    let small = pool();
    let large = Pool::new(256, &PoolOptions::new().page_aligned(true).buffer_len(3904)).unwrap();
    let mut far = XdpPort::open("far", &small, &options()).unwrap();
    ip("link set near mtu 3000");
    ip("link set far mtu 3000");
    let mut near = XdpPort::open("near", &large, &options()).unwrap();
    let (mut tx, mut rx) = (near.tx_queue(0).unwrap(), far.rx_queue(0).unwrap());

    send(&mut *tx, [1921, 1920].map(|len| large.copy_from(&frame(0, len)).unwrap()));
    assert_eq!(receive(&mut *tx, &mut *rx, 1), [frame(0, 1920)]);
    assert_eq!(far.stats().unwrap().rx_errors, 1);

    ip("link delete near");
    assert_eq!(far.maintain().unwrap_err().kind(), ErrorKind::NotConnected);
    assert_eq!(far.link(), Link::Down);
    drop((rx, far));
    assert_eq!(small.available(), BUFFERS);
}

#[test]
#[ignore = "needs root"]
fn a_pool_that_cannot_fill_the_rings_is_refused_and_left_whole() {
    lay_cable();
    let pool = pool();
    let error = XdpPort::open("near", &pool, &XdpOptions::new().queues(2)).unwrap_err();
    assert!(error.to_string().contains("make the pool larger"), "{error}");
    assert_eq!(pool.available(), BUFFERS);
    XdpPort::open("near", &pool, &options()).unwrap();
}
