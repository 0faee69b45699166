//! Packets that would make the device halt the queue, and those just short of that.

use ice_pmd::Refusal;
use ice_pmd::internal::{Offloads, Thresholds, TxRing};
use packet_core::{Burst, Packet, Pool, Requests, TxQueue};

use crate::rig::*;

/// `frame` in segments of these lengths, and one more for whatever is left.
fn chain(pool: &Pool, mut frame: &[u8], lens: &[usize], requests: Requests) -> Packet {
    let mut pieces: Vec<_> = lens.iter().map(|&len| frame.split_off(..len).unwrap()).collect();
    pieces.extend((!frame.is_empty()).then_some(frame));
    let mut segments = pieces.into_iter().map(|bytes| pool.copy_from(bytes).unwrap());
    let mut packet = segments.next().unwrap();
    segments.for_each(|segment| packet.chain(segment));
    packet.set_requests(requests);
    packet
}

/// Sends one packet on a ring of 64, with buffers of `buffer_len` bytes.
fn send(
    buffer_len: usize,
    frame: &[u8],
    lens: &[usize],
    requests: Requests,
) -> Result<Fetched, Refusal> {
    let buffers = 40 + 2 * frame.len() / buffer_len;
    let (mut device, mut queue) =
        Bench::new(buffers, buffer_len).tx(widest(), 64, Thresholds::default());
    let mut burst = Burst::new(1);
    burst.push(chain(&device.bench.pool, frame, lens, requests)).unwrap();
    let sent = queue.send(&mut burst);
    let fetched = device.transmit();
    assert_eq!((sent, burst.len()), (fetched.iter().len(), 0));
    device.stop();
    assert_whole(&device.bench.pool);
    fetched.ok_or_else(|| queue.take_refusal().unwrap())
}

fn tso(mss: u16) -> Requests {
    Requests::new().with_segmentation(mss)
}

#[track_caller]
fn assert_refused(result: Result<Fetched, Refusal>, words: &str) {
    let text = result.map(|fetched| fetched.lens()).unwrap_err().to_string();
    assert!(text.contains(words), "{text}");
}

#[test]
fn a_frame_may_reach_the_maximum_but_not_pass_it() {
    let (none, vlan) = (Requests::new(), Requests::new().with_vlan(1));
    assert!(send(2048, &[0; MAX_FRAME], &[], none).is_ok());
    assert_refused(send(2048, &[0; MAX_FRAME + 1], &[], none), "9001 bytes is longer than");
    assert!(send(2048, &[0; MAX_FRAME - 4], &[], vlan).is_ok());
    assert_refused(send(2048, &[0; MAX_FRAME - 3], &[], vlan), "9001 bytes is longer than");
    assert_refused(send(2048, &[0; 16], &[8], none), "16 bytes is shorter than");
    let long = tcp_frame(&[0; 20_000]);
    assert!(send(2048, &long, &[], tso(MAX_FRAME as u16 - 54)).is_ok());
    assert_refused(send(2048, &long, &[], tso(MAX_FRAME as u16 - 53)), "9001 bytes");
}

#[test]
fn a_segment_of_16_kib_or_more_is_split_among_descriptors() {
    for (len, lens) in
        [(16_383, &[16_383][..]), (16_384, &[12_288, 4096]), (40_000, &[12_288, 12_288, 15_424])]
    {
        let frame = tcp_frame(&noise(&mut fastrand::Rng::with_seed(1), len - 54));
        let fetched = send(40_000, &frame, &[], tso(1460)).unwrap();
        assert_eq!((&fetched.lens()[..], &fetched.bytes[54..]), (lens, &frame[54..]));
        assert_eq!(fetched.commands[0], 1 | 1 << 4 | (len as u64 - 54) << 30 | 1460 << 50);
    }
}

#[test]
fn a_frame_from_more_than_eight_buffers_is_packed_into_fewer() {
    let lens =
        |frame: &[u8], lens: &[usize], requests| send(2048, frame, lens, requests).unwrap().lens();
    assert_eq!(lens(&[0; 80], &[10; 8], Requests::new()), [10; 8]);
    assert_eq!(lens(&[0; 90], &[10; 9], Requests::new()), [90]);
    assert_eq!(lens(&[0; 30], &[0, 10, 0, 20, 0], Requests::new()), [10, 20]);
    // The headers count as a buffer of every frame, which leaves seven for its payload.
    let (frame, pieces) = (tcp_frame(&[0; 1400]), [&[54][..], &[100; 14]].concat());
    assert_eq!(lens(&frame, &pieces, tso(700)), pieces);
    assert_eq!(lens(&frame, &pieces, tso(701)), [1454]);
    assert_eq!(lens(&frame, &pieces, tso(690)), [1454]);
    assert_refused(send(1024, &[0; 8193], &[], Requests::new()), "more than 8 buffers");
}

#[test]
fn segmentation_outside_the_limits_is_refused() {
    let frame = tcp_frame(&[0; 3000]);
    assert_refused(send(2048, &frame, &[], tso(0)), "an MSS of 0");
    assert_refused(send(2048, &frame, &[], tso(63)), "an MSS of 63");
    assert_refused(send(2048, &frame, &[], tso(9669)), "an MSS of 9669");
    assert!(send(60_000, &tcp_frame(&vec![0; 262_143]), &[], tso(1460)).is_ok());
    assert_refused(send(60_000, &tcp_frame(&vec![0; 262_144]), &[], tso(1460)), "262144 bytes");
    assert!(send(2048, &tcp_frame(&vec![0; 31 * 2048 - 54]), &[], tso(1460)).is_ok());
    assert_refused(send(2048, &tcp_frame(&vec![0; 31 * 2048]), &[], tso(1460)), "33 descriptors");
    assert_eq!(send(2048, &tcp_frame(&[]), &[], tso(1460)).unwrap().commands.len(), 1);
}

#[test]
fn headers_that_do_not_allow_a_checksum_are_refused() {
    let checksum = Requests::new().with_transport_checksum();
    for (at, byte, words) in [
        (13, 0x06, "neither IPv4 nor IPv6"),
        (14, 0x44, "IPv4 header claims fewer"),
        (16, 0xff, "wrong length"),
        (17, 39, "wrong length"),
        (20, 0x20, "fragment"),
        (23, 1, "no TCP, UDP or SCTP header"),
        (46, 4 << 4, "TCP header claims fewer"),
        (46, 15 << 4, "ends inside its headers"),
    ] {
        let mut frame = tcp_frame(&[0; 10]);
        frame[at] = byte;
        assert_refused(send(2048, &frame, &[], checksum), words);
    }
    let mut frame = tcp_frame(&[0; 100]);
    assert_refused(send(2048, &frame, &[53], checksum), "ends inside its headers");
    frame[23] = 17;
    assert_refused(send(2048, &frame, &[], tso(1460)), "only TCP");
}

#[test]
fn mangled_headers_are_sent_or_refused_but_never_panic() {
    let (mut device, mut queue) = Bench::new(256, 2048).tx(widest(), 64, Thresholds::default());
    let mut rng = fastrand::Rng::with_seed(6);
    let mut burst = Burst::new(1);
    for _ in 0..5000 {
        let len = rng.usize(..700);
        let mut frame = tcp_frame(&vec![0; len]);
        if rng.bool() {
            frame[12..14].copy_from_slice(&[0x86, 0xdd]);
        }
        for _ in 0..rng.usize(..6) {
            let bytes = [0, 6, 17, 60, 132, 0x81, 0xff, rng.u8(..)];
            frame[rng.usize(12..(54 + len).min(80))] = rng.choice(bytes).unwrap();
        }
        let none = Requests::new();
        let requests =
            [none.with_ip_checksum(), none.with_transport_checksum(), tso(rng.u16(..200))];
        let first = [rng.usize(..frame.len())];
        burst
            .push(chain(&device.bench.pool, &frame, &first, rng.choice(requests).unwrap()))
            .unwrap();
        assert_eq!(queue.send(&mut burst), device.transmit().iter().len());
    }
    assert!(queue.stats().packets > 500 && queue.stats().dropped > 500, "{queue:?}");
}

#[test]
fn an_offload_that_is_off_is_refused_by_name() {
    let bench = Bench::new(8, 2048);
    let setup = bench.setup(widest(), 64, Thresholds::default());
    let mut ring = TxRing::new(setup, Offloads::default(), 1514).unwrap();
    ring.prepare().unwrap();
    ring.open();
    let (mut queue, mut burst, none) = (ring.queue().unwrap(), Burst::new(1), Requests::new());
    for (requests, words) in [
        (tso(1460), "TCP segmentation, which is off"),
        (none.with_ip_checksum(), "checksum offload, which is off"),
        (none.with_vlan(1), "VLAN insertion, which is off"),
    ] {
        burst.push(chain(&bench.pool, &tcp_frame(&[0; 10]), &[], requests)).unwrap();
        assert_eq!(queue.send(&mut burst), 0);
        assert_refused(Err(queue.take_refusal().unwrap()), words);
    }
    assert_eq!((bench.bar.read32(0), bench.pool.available()), (0, 8));
}
