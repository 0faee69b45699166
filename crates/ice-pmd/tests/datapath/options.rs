use ice_pmd::Path;
use ice_pmd::internal::{MappedPool, Offloads, RxRing, Thresholds, TxRing};
use packet_core::{Pool, PoolOptions};

use crate::rig::Bench;

/// What an Rx and a Tx ring say against this size and these thresholds.
fn objections(descriptors: usize, change: fn(&mut Thresholds)) -> String {
    let (bench, mut thresholds) = (Bench::new(8, 2048), Thresholds::default());
    change(&mut thresholds);
    let setup = || bench.setup(Path::Scalar, descriptors, thresholds);
    let errors =
        [RxRing::new(setup()).err(), TxRing::new(setup(), Offloads::default(), 1514).err()];
    errors.iter().flatten().map(|error| format!("{error}\n")).collect()
}

#[test]
fn a_ring_size_that_the_device_lacks_is_refused_by_name() {
    for size in [0, 32, 100, 4128, 1 << 16] {
        let text = objections(size, |_| ());
        assert!(text.contains(&format!("Rx ring: {size} descriptors; choose a multiple of 32")));
        assert!(text.contains(&format!("Tx ring: {size} descriptors")));
    }
    assert_eq!(objections(64, |_| ()) + &objections(4096, |_| ()), "");
}

#[test]
fn a_threshold_that_could_stall_the_ring_is_refused_by_name() {
    assert!(objections(64, |limits| limits.rx_rearm = 0).contains("rx_rearm: 0"));
    assert!(objections(64, |limits| limits.rx_rearm = 12).contains("in steps of 8"));
    assert!(objections(64, |limits| limits.rx_rearm = 40).contains("from 8 to 32"));
    assert!(objections(64, |limits| limits.tx_report = 0).contains("tx_report: 0"));
    assert!(objections(64, |limits| limits.tx_report = 33).contains("from 1 to 32"));
    assert!(objections(64, |limits| limits.tx_reclaim = 65).contains("tx_reclaim: 65"));
}

#[test]
fn the_device_is_never_told_of_more_room_than_a_buffer_has() {
    for (buffer_len, told) in [(1024, 1024), (2175, 2048), (40_000, 16_256)] {
        assert_eq!(Bench::new(1, buffer_len).mapped.rx_buffer_len(), told);
    }
    let small = Pool::new(1, &PoolOptions::new().buffer_len(1023)).unwrap();
    let error = MappedPool::new(&vfio_pci::DmaSpace::soft().0, &small).unwrap_err();
    assert!(error.to_string().contains("1023 bytes are too small"));
}

#[test]
fn a_pool_that_cannot_fill_the_ring_is_refused_and_left_whole() {
    let bench = Bench::new(63, 2048);
    let mut ring = RxRing::new(bench.setup(Path::Scalar, 64, Thresholds::default())).unwrap();
    assert!(ring.prepare().unwrap_err().to_string().contains("it needs 64 buffers"));
    ring.open();
    assert_eq!((bench.pool.available(), bench.bar.read32(0)), (63, 0));
}
