use packet_core::{Burst, Checksum, Packet, Pool, PoolOptions, Requests};

fn small_pool(buffers: usize) -> Pool {
    Pool::new(buffers, &PoolOptions::new().buffer_len(64)).unwrap()
}

#[test]
fn a_packet_is_one_pointer_wide_and_may_cross_threads() {
    fn sendable<T: Send + Sync>() {}
    sendable::<Packet>();
    sendable::<Burst>();
    assert_eq!(size_of::<Option<Packet>>(), size_of::<usize>());
}

#[test]
fn a_packet_never_grows_past_its_buffer() {
    let pool = small_pool(1);
    let mut packet = pool.alloc().unwrap();
    assert_eq!((packet.headroom(), packet.tailroom()), (128, 64));
    let error = packet.extend(&[0; 65]).unwrap_err();
    assert_eq!((error.wanted, error.room), (65, 64));
    assert!(packet.prepend(&[0; 129]).is_err());
    assert!(packet.extend_zeroed(1 << 16).is_err());
    assert!(packet.is_empty());
}

#[test]
fn a_reused_buffer_shows_nothing_of_its_last_packet() {
    let pool = small_pool(2);
    let mut packet = pool.copy_from(&[0xee; 100]).unwrap();
    packet.set_requests(Requests::new().with_vlan(5));
    packet.set_rss_hash(9);
    drop(packet);
    for mut packet in [pool.alloc().unwrap(), pool.alloc().unwrap()] {
        assert!(packet.is_empty() && !packet.is_chained() && packet.requests().is_empty());
        assert_eq!((packet.rss_hash(), packet.ip_checksum()), (None, Checksum::Unknown));
        assert_eq!(packet.extend_zeroed(64).unwrap(), [0; 64]);
    }
}

#[test]
fn any_edits_match_those_on_plain_vectors() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pools = [small_pool(256), small_pool(256)];
        let mut packet = pools[0].alloc().unwrap();
        let mut expected = vec![Vec::new()];
        for _ in 0..200 {
            let bytes: Vec<u8> = (0..rng.usize(..60)).map(|_| rng.u8(..)).collect();
            match rng.u8(..6) {
                0 if packet.prepend(&bytes).is_ok() => drop(expected[0].splice(..0, bytes)),
                1 if packet.extend(&bytes).is_ok() => expected[0].extend(bytes),
                2 => {
                    packet.trim_front(bytes.len());
                    expected[0] = expected[0].iter().skip(bytes.len()).copied().collect();
                }
                3 => {
                    packet.chain(pools[rng.usize(..2)].copy_from(&bytes).unwrap());
                    expected.push(bytes);
                }
                4 => {
                    let (whole, len) = (packet.to_vec(), rng.usize(..400));
                    packet.truncate(len);
                    assert_eq!(packet.to_vec(), whole[..len.min(whole.len())], "seed {seed}");
                    expected = packet.segments().map(<[u8]>::to_vec).collect();
                }
                5 => {
                    packet.segments_mut().for_each(<[u8]>::reverse);
                    expected.iter_mut().for_each(|segment| segment.reverse());
                }
                _ => {}
            }
            assert!(packet.segments().eq(&expected), "seed {seed}");
            assert_eq!(pools[0].available() + pools[1].available(), 512 - expected.len());
        }
    }
}

#[test]
fn a_very_long_chain_is_dropped_without_recursion() {
    let pool = small_pool(50_000);
    let packet = pool.copy_from(&vec![1; 64 * 50_000]).unwrap();
    assert_eq!((packet.segments().count(), pool.available()), (50_000, 0));
    drop(packet);
    assert_eq!(pool.available(), 50_000);
}

#[test]
fn a_burst_keeps_its_order_and_its_capacity() {
    let pool = small_pool(8);
    let mut burst = Burst::new(4);
    for number in 0..4 {
        burst.push(pool.copy_from(&[number]).unwrap()).unwrap();
    }
    assert!(burst.push(pool.alloc().unwrap()).is_err());
    assert_eq!(burst.drain_front(1).next().unwrap().data(), [0]);
    burst.retain(|packet| packet.data() != [2]);
    assert_eq!(burst.drain().map(|packet| packet.data()[0]).collect::<Vec<_>>(), [1, 3]);
    assert_eq!(pool.available(), 8);
}

#[test]
fn a_mixed_burst_frees_each_segment_to_its_own_pool() {
    let (first, second) = (small_pool(8), small_pool(8));
    for (pool, len) in [(&second, 1), (&first, 200)] {
        let mut burst = Burst::new(2);
        burst.push(first.alloc().unwrap()).unwrap();
        burst.push(pool.copy_from(&vec![0; len]).unwrap()).unwrap();
        burst.clear();
        assert!(first.fill(&mut Burst::new(8)) && second.fill(&mut Burst::new(8)));
    }
}
