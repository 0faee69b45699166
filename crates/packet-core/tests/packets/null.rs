use std::io::ErrorKind;

use packet_core::{Burst, NullOptions, NullPort, Pool, PoolOptions, Port};

#[test]
fn it_counts_what_its_queues_move() {
    let pool = Pool::new(12, &PoolOptions::new()).unwrap();
    let mut port = NullPort::new(&pool, &NullOptions::new().rx_queues(2).frame_len(100)).unwrap();
    let (mut first, mut second) = (Burst::new(8), Burst::new(8));
    assert_eq!(port.rx_queue(0).unwrap().receive(&mut first), 8);
    assert_eq!(port.rx_queue(1).unwrap().receive(&mut second), 0);
    assert_eq!(first[7].data(), [0; 100]);
    assert_eq!(port.tx_queue(0).unwrap().send(&mut first), 8);
    let stats = port.stats().unwrap();
    assert_eq!((stats.rx_packets, stats.rx_bytes, stats.rx_no_buffer), (8, 800, 1));
    assert_eq!((stats.tx_packets, stats.tx_bytes, pool.available()), (8, 800, 12));
}

#[test]
fn a_queue_that_is_missing_or_in_use_is_refused() {
    let pool = Pool::new(8, &PoolOptions::new()).unwrap();
    let mut port = NullPort::new(&pool, &NullOptions::new()).unwrap();
    let _held = port.tx_queue(0).unwrap();
    assert_eq!(port.tx_queue(0).err().unwrap().kind(), ErrorKind::ResourceBusy);
    assert_eq!(port.rx_queue(1).err().unwrap().kind(), ErrorKind::InvalidInput);
}

#[test]
fn frames_that_no_buffer_holds_are_refused() {
    let pool = Pool::new(8, &PoolOptions::new()).unwrap();
    let port = |len| NullPort::new(&pool, &NullOptions::new().frame_len(len));
    assert!(port(2048).is_ok());
    assert!(port(2049).unwrap_err().to_string().contains("2049 bytes does not fit"));
}
