use std::collections::VecDeque;

use fastrand::Rng;
use ice_pmd::internal::Thresholds;
use ice_pmd::{Path, QueueStats};
use packet_core::{Burst, Checksum, Network, Packet, PacketType, RxQueue, Transport};

use crate::rig::{Bench, WHOLE, assert_whole, noise, same_on_all_paths};

const BUFFER: usize = 1024;
const DAMAGED: u16 = 1 << 10;

/// All that a user can learn from a packet.
#[derive(Debug, PartialEq)]
struct Seen {
    bytes: Vec<u8>,
    packet_type: PacketType,
    checksums: [Checksum; 2],
    hash: Option<u32>,
    vlan: Option<u16>,
}

impl Seen {
    fn of(packet: &Packet) -> Self {
        assert!(packet.requests().is_empty());
        assert_eq!(packet.headroom(), 128);
        Self {
            bytes: packet.to_vec(),
            packet_type: packet.packet_type(),
            checksums: [packet.ip_checksum(), packet.transport_checksum()],
            hash: packet.rss_hash(),
            vlan: packet.stripped_vlan(),
        }
    }
}

type Descriptor = (Vec<u8>, [u16; 8]);

/// A frame's descriptors, with noise in every bit that should not matter, and what must come of it.
/// One frame in `rarity` is not a plain one.
fn frame(rng: &mut Rng, rarity: u32) -> (Vec<Descriptor>, Option<Seen>) {
    use Network::{Arp, Ipv4, Ipv6};
    use Transport::{Fragment, Icmp, Sctp, Tcp, Tunnel, Udp};
    let types = [
        (1, Network::Unknown, Transport::Unknown),
        (11, Arp, Transport::Unknown),
        (22, Ipv4, Fragment),
        (24, Ipv4, Udp),
        (26, Ipv4, Tcp),
        (28, Ipv4, Icmp),
        (61, Ipv4, Tunnel),
        (92, Ipv6, Tcp),
        (93, Ipv6, Sctp),
        (1023, Network::Unknown, Transport::Unknown),
    ];
    let (number, network, transport) = rng.choice(types).unwrap();
    let mut status = rng.u16(..) & !DAMAGED | WHOLE;
    let plain = [14, 60, 60, 60, rng.usize(14..200), BUFFER];
    let (lens, good) = match if rng.u32(..rarity) == 0 { rng.u8(1..8) } else { 0 } {
        0 => (vec![rng.choice(plain).unwrap()], true),
        1 => {
            status |= DAMAGED;
            (rng.choice([vec![60], vec![BUFFER, 60]]).unwrap(), false)
        }
        2 => (vec![rng.choice([0, 13, BUFFER + 1, 0x3fff]).unwrap()], false),
        3 => ([vec![BUFFER; rng.usize(1..5)], vec![rng.usize(1..=BUFFER)]].concat(), true),
        4 => (vec![BUFFER, 0], true),
        5 => (vec![BUFFER; 6], false),
        6 => (vec![BUFFER, BUFFER + 1, 60], false),
        _ => (vec![BUFFER + 1, 60], false),
    };
    let mut descriptors: Vec<Descriptor> = Vec::new();
    for len in lens {
        let mut words = [(); 8].map(|()| rng.u16(..));
        words[2] = words[2] & 0xc000 | len as u16;
        words[4] = words[4] & !WHOLE | 1;
        descriptors.push((noise(rng, len.min(BUFFER)), words));
    }
    let last = &mut descriptors.last_mut().unwrap().1;
    (last[1], last[4]) = (last[1] & 0xfc00 | number, status);
    let (last, bit) = (*last, |bit: u32| status >> bit & 1 != 0);
    let verdict = |present: bool, bad| match present && bit(3) {
        true if bad => Checksum::Bad,
        true => Checksum::Good,
        false => Checksum::Unknown,
    };
    let seen = Seen {
        bytes: descriptors.iter().map(|(bytes, _)| &bytes[..]).collect::<Vec<_>>().concat(),
        packet_type: PacketType::new(network, transport),
        checksums: [
            verdict(network == Ipv4 && !bit(6), bit(4)),
            verdict(matches!(transport, Tcp | Udp | Sctp) && !bit(9), bit(5)),
        ],
        hash: bit(12).then_some(u32::from(last[6]) | u32::from(last[7]) << 16),
        vlan: bit(13).then_some(last[5]),
    };
    (descriptors, good.then_some(seen))
}

/// Each packet is held to what the device wrote. The record is each burst's size and the tail after it.
fn scenario(path: Path, seed: u64) -> (Vec<(usize, usize)>, QueueStats) {
    let mut rng = Rng::with_seed(seed);
    let len = rng.choice([64, 96, 128, 352]).unwrap();
    let mut thresholds = Thresholds::default();
    thresholds.rx_rearm = 8 * rng.u16(1..=len as u16 / 16);
    let rarity = [400, 40, 4][seed as usize % 3];
    let (mut device, mut queue) = Bench::new(2 * len, BUFFER).rx(path, len, thresholds);
    let pool = device.bench.pool.clone();

    let (mut unwritten, mut expected) = (VecDeque::new(), VecDeque::new());
    let (mut record, mut held, mut bad) = (Vec::new(), Vec::new(), 0);
    for step in 0.. {
        let draining = step >= 60;
        for _ in 0..rng.usize(..80).min(device.offered()) {
            if unwritten.is_empty() && !draining {
                let (descriptors, seen) = frame(&mut rng, rarity);
                bad += u64::from(seen.is_none());
                unwritten.extend(descriptors);
                expected.extend(seen);
            }
            if let Some((bytes, words)) = unwritten.pop_front() {
                device.write_back(&bytes, words);
            }
        }
        match step % 30 {
            _ if draining => held.clear(),
            10 => held.extend(std::iter::from_fn(|| pool.alloc())),
            25 => held.clear(),
            _ => {}
        }

        let mut burst = Burst::new(rng.usize(..70));
        if rng.u8(..4) == 0 {
            _ = pool.alloc().map(|packet| burst.push(packet));
        }
        let before = burst.len();
        let count = queue.receive(&mut burst);
        assert_eq!(burst.len(), before + count);
        for packet in &burst[before..] {
            assert_eq!(Some(Seen::of(packet)), expected.pop_front(), "{path}, seed {seed}");
        }
        record.push((count, device.tail()));
        if !held.is_empty() {
            held.extend(burst.drain());
        }
        if draining && expected.is_empty() && unwritten.is_empty() && queue.stats().dropped == bad {
            break;
        }
        assert!(step < 200, "{path}, seed {seed}: {} packets never came", expected.len());
    }
    assert!(queue.stats().no_buffer > 0, "seed {seed} never found the pool empty");
    assert!(queue.stats().packets > len as u64, "seed {seed} never wrapped the ring");
    device.stop();
    assert_whole(&pool);
    (record, queue.stats())
}

#[test]
fn all_paths_receive_the_same_packets_and_lose_no_buffer() {
    same_on_all_paths("receiving", scenario);
}

#[test]
fn on_all_paths_one_odd_descriptor_is_caught_at_any_place_in_a_group() {
    let odd = [(60, 0), (60, WHOLE | DAMAGED), (13, WHOLE), (BUFFER as u16 + 1, WHOLE)];
    for &path in Path::ALL.iter().filter(|path| path.is_supported()) {
        let (mut device, mut queue) = Bench::new(128, BUFFER).rx(path, 64, Thresholds::default());
        for (place, (len, status)) in (0..16).flat_map(|place| odd.map(|odd| (place, odd))) {
            for index in 0..16 {
                let (len, status) = if index == place { (len, status) } else { (60, WHOLE) };
                device.write_back(&[index; 60], [22, 1, len, 0, status, 0, 0, 0]);
            }
            let mut burst = Burst::new(32);
            queue.receive(&mut burst);
            // Nothing is taken after a descriptor that is not done, even if later ones seem to be.
            let end = if status == 0 { place } else { 16 };
            let expected = (0..end).filter(|&index| index != place);
            assert!(burst.drain().map(|packet| packet.data()[0]).eq(expected), "{path} at {place}");
            device.stop();
            device.restart();
        }
    }
}

/// Descriptors of pure noise, also where the device was offered none. The record is each length.
fn wild_scenario(path: Path, seed: u64) -> Vec<usize> {
    let mut rng = Rng::with_seed(seed);
    let (mut device, mut queue) = Bench::new(128, BUFFER).rx(path, 64, Thresholds::default());
    let mut lens = Vec::new();
    for _ in 0..100 {
        let (first, tame) = (rng.u64(..64), rng.bool());
        for index in first..first + rng.u64(..64) {
            let mut words = [(); 8].map(|()| rng.u16(..));
            if tame {
                // Near enough to a good frame to tempt a kernel.
                (words[2], words[4]) = (rng.u16(..BUFFER as u16 + 50), words[4] & !DAMAGED | WHOLE);
            }
            let at = device.ring.base() + index % 64 * 32;
            device.bench.iommu.write(at, words.map(u16::to_le_bytes).as_flattened()).unwrap();
        }
        let mut burst = Burst::new(rng.usize(..70));
        queue.receive(&mut burst);
        for packet in &burst {
            assert!(packet.data().len() >= 14 && packet.segments().count() <= 5);
            assert!(packet.segments().all(|bytes| bytes.len() <= BUFFER), "{path}, seed {seed}");
            lens.push(packet.len());
        }
    }
    assert!(queue.stats().packets > 0 && queue.stats().dropped > 0, "{queue:?}");
    device.stop();
    assert_whole(&device.bench.pool);
    lens
}

#[test]
fn on_all_paths_no_descriptor_makes_a_packet_pass_its_buffer_or_frees_one_twice() {
    for seed in 0..3 {
        let scalar = wild_scenario(Path::Scalar, seed);
        for &path in Path::ALL[1..].iter().filter(|path| path.is_supported()) {
            assert_eq!(wild_scenario(path, seed), scalar, "{path}, seed {seed}");
        }
    }
}
