//! The whole driver on the strict model, which halts a queue over anything that a card would.

use fastrand::Rng;
use ice_model::{Fault, Model, Sink, Tamper, Traffic};
use ice_pmd::{Options, Path, Port};
use packet_core::{Burst, Checksum, Packet, Pool, PoolOptions, Requests, RxQueue, TxQueue};

use crate::rig::{assert_whole, noise};

const TCP: u8 = 6;
const UDP: u8 = 17;
const SCTP: u8 = 132;

struct Card {
    model: Model,
    pool: Pool,
    port: Port,
    rx: ice_pmd::RxQueue,
    tx: ice_pmd::TxQueue,
}

impl Card {
    fn open(buffer_len: usize, options: Options) -> Self {
        let package = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&package, ice_model::package()).unwrap();
        let options = options.package(package.path()).promiscuous(true);
        let options = options.rx_descriptors(96).tx_descriptors(96);
        let model = Model::builder().link_delay(0).build();
        let pool = Pool::new(512, &PoolOptions::new().buffer_len(buffer_len)).unwrap();
        let mut port = ice_pmd::internal::open_function(model.function(), &pool, &options).unwrap();
        let (rx, tx) = (port.rx_queue(0).unwrap(), port.tx_queue(0).unwrap());
        Self { model, pool, port, rx, tx }
    }

    fn with_offloads(buffer_len: usize) -> Self {
        Self::open(buffer_len, Options::new().tx_checksums(true).tso(true).insert_vlan(true))
    }

    fn packet(&self, frame: &[u8], requests: Requests) -> Packet {
        let mut packet = self.pool.copy_from(frame).unwrap();
        packet.set_requests(requests);
        packet
    }

    fn send(&mut self, packets: impl IntoIterator<Item = Packet>) -> Vec<Vec<u8>> {
        let mut burst = Burst::new(32);
        packets.into_iter().for_each(|packet| burst.push(packet).unwrap());
        self.tx.send(&mut burst);
        assert!(burst.is_empty());
        self.model.step();
        self.model.collect()
    }

    fn receive(&mut self) -> Burst {
        let mut burst = Burst::new(32);
        self.model.step();
        self.rx.receive(&mut burst);
        burst
    }

    #[track_caller]
    fn close(self) {
        drop(self.port);
        self.model.assert_clean();
        assert_whole(&self.pool);
    }
}

/// A packet with noise in its checksum fields, and where its transport header is.
fn datagram(rng: &mut Rng, v6: bool, protocol: u8, payload: &[u8]) -> (Vec<u8>, usize) {
    let len = match protocol {
        TCP => 20 + 4 * rng.usize(..4),
        UDP => 8,
        _ => 12,
    };
    let mut transport = [&noise(rng, len), payload].concat();
    let [high, low] = (transport.len() as u16).to_be_bytes();
    transport[..4].copy_from_slice(&[0x30, 0, 0x30, 1]);
    match protocol {
        TCP => transport[12..14].copy_from_slice(&[(len as u8 / 4) << 4, 0x10]),
        UDP => transport[4..6].copy_from_slice(&[high, low]),
        _ => {}
    }
    let mut frame = vec![2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];
    if v6 {
        frame.extend([0x86, 0xdd, 0x60, 0, 0, 0, high, low, protocol, 64]);
        frame.extend(noise(rng, 32));
    } else {
        let options = rng.u8(..3);
        let [high, low] = (transport.len() as u16 + 20 + 4 * u16::from(options)).to_be_bytes();
        frame.extend([0x08, 0, 0x45 + options, 0, high, low, 0, 0, 0x40, 0, 64, protocol]);
        frame.extend(noise(rng, 10));
        frame.extend(vec![1; 4 * usize::from(options)]);
    }
    ([&frame[..], &transport].concat(), frame.len())
}

/// Checks the sums by their definitions, and not with the model, which made them.
#[track_caller]
fn assert_sums(frame: &[u8], transport: usize, protocol: u8) {
    let sum = |bytes: &[u8]| {
        let terms = bytes.iter().zip([256, 1].into_iter().cycle());
        terms.map(|(&byte, weight)| usize::from(byte) * weight).sum::<usize>()
    };
    let (addresses, len) = if frame[12] == 0x86 {
        (22..54, sum(&frame[18..20]))
    } else {
        assert_eq!(sum(&frame[14..transport]) % 0xffff, 0, "the IPv4 checksum is wrong");
        (26..34, sum(&frame[16..18]) + 14 - transport)
    };
    assert_eq!(frame.len(), (transport + len).max(60));
    let all = sum(&frame[addresses]) + usize::from(protocol) + len + sum(&frame[transport..]);
    assert!(protocol == SCTP || all % 0xffff == 0, "the transport's checksum is wrong");
}

#[test]
fn all_paths_forward_verified_frames_in_bursts_of_any_size() {
    for &path in Path::ALL.iter().filter(|path| path.is_supported()) {
        let mut card = Card::open(2048, Options::new().max_simd_bitwidth(path.bits()));
        assert_eq!((card.port.rx_path().path(), card.port.tx_path().path()), (path, path));
        card.model.set_sink(Sink::Check);
        card.model.generate(Traffic { count: Some(1000), flows: 7, ..Traffic::default() }).unwrap();
        let mut rng = Rng::with_seed(3);
        for _ in 0..150 {
            let mut burst = Burst::new(rng.usize(..70));
            card.model.step_rx();
            card.rx.receive(&mut burst);
            while !burst.is_empty() {
                card.model.step_tx(rng.usize(..40));
                card.tx.send(&mut burst);
            }
        }
        card.model.step();
        assert_eq!((card.model.counts().verified, card.model.counts().reordered), (1000, 0));
        assert!(card.rx.stats().singly < 500 && card.tx.stats().singly < 500, "{path}");
        card.close();
    }
}

#[test]
fn requested_checksums_are_right_on_the_wire_and_judged_on_the_way_back() {
    let (mut card, mut rng) = (Card::with_offloads(2048), Rng::with_seed(4));
    let both = Requests::new().with_ip_checksum().with_transport_checksum();
    for _ in 0..200 {
        let (v6, protocol, len) =
            (rng.bool(), rng.choice([TCP, UDP, SCTP]).unwrap(), rng.usize(1..99));
        let payload = noise(&mut rng, len);
        let (frame, transport) = datagram(&mut rng, v6, protocol, &payload);
        let mut packet = card.packet(&frame[..frame.len() - len], both);
        // A trailer after the datagram must not be summed.
        packet.chain(card.packet(&[&payload[..], &noise(&mut rng, len % 3)].concat(), both));
        let [mut sent] = card.send([packet]).try_into().unwrap();
        assert_sums(&sent, transport, protocol);

        card.model.inject(&sent);
        sent[frame.len() - 1] ^= 1;
        card.model.inject(&sent);
        let ip = if v6 { Checksum::Unknown } else { Checksum::Good };
        let verdicts = |packet: &Packet| (packet.ip_checksum(), packet.transport_checksum());
        let judged: Vec<_> = card.receive().iter().map(verdicts).collect();
        assert_eq!(judged, [(ip, Checksum::Good), (ip, Checksum::Bad)]);
    }
    card.close();
}

#[test]
fn segmented_packets_mixed_with_plain_ones_reach_the_wire_whole() {
    let mut rng = Rng::with_seed(5);
    // The larger buffers make segments that one descriptor cannot hold.
    for buffer_len in [2048, 16_384, 40_000] {
        let mut card = Card::with_offloads(buffer_len);
        for _ in 0..20 {
            let (v6, mss, len) = (rng.bool(), rng.usize(500..1400), rng.usize(1..50_000));
            let (payload, plain) = (noise(&mut rng, len), noise(&mut rng, 60));
            let (frame, transport) = datagram(&mut rng, v6, TCP, &payload);
            let tag = rng.bool().then_some(0x123);
            let requests = Requests::new().with_segmentation(mss as u16);
            let requests = tag.map_or(requests, |tag| requests.with_vlan(tag));
            let packets =
                [(&plain, Requests::new()), (&frame, requests), (&plain, Requests::new())];
            let mut sent = card.send(packets.map(|(frame, requests)| card.packet(frame, requests)));
            assert_eq!([sent.remove(0), sent.pop().unwrap()], [plain.clone(), plain]);
            assert_eq!(sent.len(), len.div_ceil(mss));
            for (mut segment, expected) in sent.into_iter().zip(payload.chunks(mss)) {
                if tag.is_some() {
                    assert!(segment.drain(12..16).eq([0x81, 0, 0x01, 0x23]));
                }
                assert_eq!(&segment[frame.len() - len..][..expected.len()], expected);
                segment.resize(segment.len().max(60), 0);
                assert_sums(&segment, transport, TCP);
            }
        }
        card.close();
    }
}

#[test]
fn long_frames_arrive_in_chains_and_leave_as_they_came() {
    let mut card = Card::open(2048, Options::new().mtu(9000));
    assert!(card.port.rx_path().reason().contains("several buffers"));
    let mut rng = Rng::with_seed(6);
    for len in [60, 2047, 2048, 2049, 4096, 9014].repeat(12) {
        let frame = [&card.model.mac()[..], &noise(&mut rng, len - 6)].concat();
        card.model.inject(&frame);
        let packet = card.receive().pop().unwrap();
        assert_eq!(packet.segments().count(), len.div_ceil(2048));
        assert_eq!(card.send([packet]), [frame]);
    }
    card.close();
}

#[test]
fn a_frame_whose_length_is_impossible_is_dropped_between_good_ones() {
    let mut card = Card::open(2048, Options::new());
    for length in [None, Some(0), None, Some(2049), Some(0x3fff), None] {
        card.model.inject_with(&[2; 60], Tamper { length, ..Tamper::default() });
    }
    assert_eq!(card.receive().iter().map(Packet::len).collect::<Vec<_>>(), [60; 3]);
    assert_eq!(card.port.stats().rx_errors, 3);
    card.close();
}

#[test]
fn a_queue_that_is_halted_with_packets_in_flight_frees_them_and_goes_on() {
    let mut card = Card::open(2048, Options::new());
    let free = card.pool.available();
    card.model.fault(Fault::MaliciousTx { queue: 0 });
    let packets = [(); 20].map(|()| card.packet(&[2; 60], Requests::new()));
    assert_eq!((card.send(packets).len(), card.pool.available()), (0, free - 20));
    card.port.maintain().unwrap();
    assert_eq!(card.pool.available(), free);
    assert_eq!(card.send([card.packet(&[4; 60], Requests::new())]), [[4; 60]]);
    card.close();
}
