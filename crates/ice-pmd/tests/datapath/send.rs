use std::collections::VecDeque;

use fastrand::Rng;
use ice_pmd::internal::Thresholds;
use ice_pmd::{Path, QueueStats};
use packet_core::{Burst, Packet, Pool, PoolOptions, Requests, TxQueue};

use crate::rig::*;

/// A packet, and what the device must find unless it is refused. One in
/// `rarity` is not a plain one. `None` if a pool is empty.
fn packet(rng: &mut Rng, rarity: u32, own: &Pool, other: &Pool) -> Option<(Packet, Option<Due>)> {
    let (len, kind) = (rng.usize(17..200), if rng.u32(..rarity) == 0 { rng.u8(1..9) } else { 0 });
    let mut packet = match kind {
        1 => other.copy_from(&noise(rng, len))?,
        2 => own.copy_from(&noise(rng, len % 17))?,
        3 => own.copy_from(&noise(rng, MAX_FRAME + 1))?,
        4 | 5 => own.copy_from(&tcp_frame(&noise(rng, len * 20)))?,
        _ => own.copy_from(&noise(rng, len))?,
    };
    match kind {
        0 => packet.prepend(&noise(rng, len % 129)).unwrap(),
        4 => packet.set_requests(Requests::new().with_segmentation(rng.u16(64..1460))),
        5 => packet.set_requests(Requests::new().with_ip_checksum().with_transport_checksum()),
        6 => packet.set_requests(Requests::new().with_vlan(len as u16)),
        7 | 8 => {
            for _ in 0..rng.usize(1..12) {
                let (pool, len) =
                    (if kind == 8 && rng.bool() { other } else { own }, rng.usize(..3));
                packet.chain(pool.copy_from(&noise(rng, 30 * len))?);
            }
        }
        _ => {}
    }
    let due = Due { bytes: packet.to_vec(), requests: packet.requests() };
    Some((packet, (!matches!(kind, 2 | 3)).then_some(due)))
}

struct Due {
    bytes: Vec<u8>,
    requests: Requests,
}

impl Due {
    fn check(&self, fetched: &Fetched) {
        // The driver rewrites lengths and checksums in the headers.
        let skip = if self.requests.transport_checksum() { 54 } else { 0 };
        assert_eq!(fetched.bytes[skip..], self.bytes[skip..]);
        assert!(fetched.lens().len() <= 8);
        assert_eq!(fetched.commands[0] & 0xf == 1, self.requests.segmentation().is_some());
        // But for its length and the report, all of the last command follows from the requests.
        let mut command =
            1 << 4 | self.requests.vlan().map_or(0, |tag| 1 << 7 | u64::from(tag) << 48);
        if self.requests.transport_checksum() {
            command |= 0x160 << 4 | (7 | 5 << 7 | 5 << 14) << 16;
        }
        assert_eq!(fetched.commands.last().unwrap() & !(0x3fff << 34 | Fetched::REPORT), command);
    }
}

/// The device lags at random, so a buffer that is freed early is reused, and then shows wrong bytes.
fn scenario(path: Path, seed: u64) -> (Vec<Fetched>, QueueStats) {
    let mut rng = Rng::with_seed(seed);
    let len = rng.choice([64, 96, 128, 352]).unwrap();
    let mut thresholds = Thresholds::default();
    (thresholds.tx_report, thresholds.tx_reclaim) = (rng.u16(1..=len / 2), rng.u16(1..=len));
    let rarity = [400, 40, 4][seed as usize % 3];
    let other = Pool::new(256, &PoolOptions::new()).unwrap();
    let (mut device, mut queue) =
        Bench::new(usize::from(len) + 80, 2048).tx(path, len.into(), thresholds);
    let own = device.bench.pool.clone();

    let (mut burst, mut expected, mut record, mut bad) =
        (Burst::new(70), VecDeque::new(), Vec::new(), 0);
    for step in 0.. {
        let draining = step >= 50;
        for _ in 0..if draining { 0 } else { rng.usize(..=burst.room()) } {
            let Some((packet, due)) = packet(&mut rng, rarity, &own, &other) else { break };
            burst.push(packet).unwrap();
            bad += u64::from(due.is_none());
            expected.extend(due);
        }
        let before = (burst.len() as u64, queue.stats().dropped);
        let sent = queue.send(&mut burst) as u64;
        assert_eq!(before.0 - burst.len() as u64, sent + queue.stats().dropped - before.1);
        for _ in 0..if step % 20 < 8 { 0 } else { rng.usize(..120) } {
            let Some(fetched) = device.transmit() else { break };
            expected.pop_front().expect("a packet that was never sent").check(&fetched);
            record.push(fetched);
        }
        if draining && expected.is_empty() && burst.is_empty() {
            break;
        }
        assert!(step < 200, "{path}, seed {seed}: {} packets never left", expected.len());
    }
    assert_eq!((queue.stats().packets, queue.stats().dropped), (record.len() as u64, bad));
    assert!(record.len() > len.into(), "seed {seed} never wrapped the ring");
    queue.reclaim();
    assert!(own.capacity() - own.available() < thresholds.tx_report.into(), "{path}, seed {seed}");
    device.stop();
    assert_whole(&own);
    assert_whole(&other);
    (record, queue.stats())
}

#[test]
fn all_paths_write_the_same_descriptors_and_lose_no_buffer() {
    same_on_all_paths("sending", scenario);
}

#[test]
fn on_all_paths_one_odd_packet_is_caught_at_any_place_in_a_group() {
    let earlier = Pool::new(1024, &PoolOptions::new()).unwrap();
    for &path in Path::ALL.iter().filter(|path| path.is_supported()) {
        let (mut device, mut queue) = Bench::new(128, 16384).tx(path, 64, Thresholds::default());
        // One pool was mapped before the ring's, and one after, so they lie on both sides of it.
        let (own, later) =
            (device.bench.pool.clone(), Pool::new(1024, &PoolOptions::new()).unwrap());
        let cases = [
            (&own, 16, false),
            (&own, 17, true),
            (&own, MAX_FRAME, true),
            (&own, MAX_FRAME + 1, false),
            (&own, 16384, false),
            (&earlier, 60, true),
            (&later, 60, true),
        ];
        for (place, (pool, len, sent)) in (0..16).flat_map(|place| cases.map(|case| (place, case)))
        {
            let mut burst = Burst::new(16);
            let mut expected = Vec::new();
            for index in 0..16 {
                let (pool, len, sent) =
                    if index == place { (pool, len, sent) } else { (&own, 60, true) };
                burst.push(pool.copy_from(&vec![index; len]).unwrap()).unwrap();
                expected.extend(sent.then(|| vec![index; len]));
            }
            assert_eq!(queue.send(&mut burst), expected.len());
            let fetched = std::iter::from_fn(|| device.transmit()).map(|packet| packet.bytes);
            assert!(fetched.eq(expected), "{path}: {len} bytes at {place}");
            device.stop();
            device.restart();
        }
    }
}

#[test]
fn a_report_is_asked_for_on_every_32nd_descriptor_whatever_the_bursts() {
    let (mut device, mut queue) = Bench::new(256, 2048).tx(widest(), 96, Thresholds::default());
    let mut reports = Vec::new();
    for size in [1, 7, 32, 70, 5, 45] {
        let mut burst = Burst::new(size);
        while burst.push(device.bench.pool.copy_from(&[0; 60]).unwrap()).is_ok() {}
        assert_eq!(queue.send(&mut burst), size);
        let commands = std::iter::from_fn(|| device.transmit()).flat_map(|packet| packet.commands);
        reports.extend(commands.map(|command| command & Fetched::REPORT != 0));
    }
    assert!(reports.into_iter().eq((1..=160).map(|number| number % 32 == 0)));
}

#[test]
fn a_foreign_packet_waits_while_the_pool_has_no_buffer_to_copy_it_to() {
    let (mut device, mut queue) = Bench::new(8, 2048).tx(widest(), 64, Thresholds::default());
    let (mut hog, mut burst) = (Burst::new(8), Burst::new(1));
    assert!(device.bench.pool.fill(&mut hog));
    burst.push(Pool::new(1, &PoolOptions::new()).unwrap().copy_from(&[7; 60]).unwrap()).unwrap();
    assert_eq!((queue.send(&mut burst), burst.len(), queue.stats().no_buffer), (0, 1, 1));
    hog.clear();
    assert_eq!(queue.send(&mut burst), 1);
    assert_eq!(device.transmit().unwrap().bytes, [7; 60]);
}
