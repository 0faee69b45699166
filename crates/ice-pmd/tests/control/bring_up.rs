//! Opening, stopping and closing.

use std::time::Duration;

use ice_model::{Fault, Model, Topology};
use ice_pmd::internal::Clock;
use ice_pmd::{ErrorKind, Options, Path, Port};
use packet_core::{Burst, Pool, PoolOptions, RxQueue};

use crate::bench::{BUFFERS, Bench, assert_mentions};
use crate::frames;

#[test]
fn an_open_port_passes_frames_and_leaves_nothing_when_closed() {
    for number in [0, 1, 3] {
        let bench = Bench::with(Model::builder().port(number).build());
        let mut running = bench.open(&bench.options());
        let info = running.port.info();
        assert_eq!(info.mac_address, bench.model.mac());
        assert!(info.rss && info.rx_checksums && info.package.is_some() && !info.tso);
        assert!(running.passes(60));
        running.close();
    }
}

#[test]
fn every_one_of_many_tx_queues_has_a_place_in_the_scheduler() {
    for topology in [Topology::NineLayers, Topology::FiveLayers, Topology::NoTrafficClasses] {
        let bench = Bench::with(Model::builder().topology(topology).build());
        let mut running = bench.open(&bench.options().tx_queues(70).tx_descriptors(64));
        assert_eq!(running.tx.len(), 70);
        assert!(running.passes(60));
        running.close();
    }
}

#[test]
fn the_port_says_which_path_it_chose_and_why() {
    let bench = Bench::new();
    let port = bench.try_open(&bench.options().max_simd_bitwidth(64)).unwrap();
    assert_eq!((port.rx_path().path(), port.tx_path().path()), (Path::Scalar, Path::Scalar));
    assert_mentions(port.rx_path().reason(), &["64"]);
}

#[test]
fn wrong_options_are_refused_by_name_before_they_reach_the_device() {
    let bench = Bench::new();
    let options = || bench.options();
    for (options, words) in [
        (options().rx_descriptors(100), ["Rx", "100"]),
        (options().tx_descriptors(8192), ["Tx", "8192"]),
        (options().rx_queues(0), ["0 Rx queues", "256"]),
        (options().tx_queues(257), ["257 Tx queues", "256"]),
        (options().mtu(67), ["MTU of 67", "68"]),
        (options().mtu(9703), ["MTU of 9703", "9702"]),
        (options().mtu(u16::MAX), ["MTU of 65535", "9702"]),
        (options().max_simd_bitwidth(100), ["100", "512"]),
    ] {
        assert_mentions(&bench.early_refusal(&options, ErrorKind::InvalidInput), &words);
    }
}

#[test]
fn an_mtu_that_needs_more_than_five_buffers_is_refused() {
    let pool = Pool::new(BUFFERS, &PoolOptions::new().buffer_len(1024)).unwrap();
    let bench = Bench { pool, ..Bench::new() };
    let message = bench.early_refusal(&bench.options().mtu(9000), ErrorKind::InvalidInput);
    assert_mentions(&message, &["MTU of 9000", "1024 bytes", "at most 5094"]);
}

#[test]
fn a_pool_too_small_for_the_rings_is_refused_and_made_whole() {
    let bench = Bench::new();
    let options = bench.options().rx_queues(3).rx_descriptors(1024);
    assert_mentions(&bench.refusal(&options, ErrorKind::InvalidInput), &["pool"]);
}

#[test]
fn what_is_no_pci_address_is_refused() {
    let error = Port::open("eth0", &Bench::new().pool, &Options::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_mentions(&error.to_string(), &["eth0"]);
}

#[test]
fn a_queue_has_one_handle_at_a_time() {
    let bench = Bench::new();
    let mut port = bench.try_open(&bench.options()).unwrap();
    let first = port.rx_queue(0).unwrap();
    assert_eq!(port.rx_queue(0).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(port.tx_queue(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(first);
    port.rx_queue(0).unwrap();
}

#[test]
fn a_stop_returns_every_buffer_and_the_same_handles_work_after_a_start() {
    let bench = Bench::new();
    let mut running = bench.open(&bench.options().rx_queues(2).tx_queues(2));
    for _ in 0..3 {
        assert!(running.passes(60));
        running.port.stop().unwrap();
        running.port.stop().unwrap();
        assert!(!running.passes(60));
        assert_eq!(bench.pool.available(), BUFFERS);
        running.port.start().unwrap();
        running.port.start().unwrap();
    }
    assert_eq!(running.settle(), []);
    running.close();
}

#[test]
fn a_closed_port_can_be_opened_again_many_times() {
    let bench = Bench::new();
    // More hash profiles than the adapter has, were any left behind.
    for _ in 0..20 {
        let mut running = bench.open(&bench.options());
        assert!(running.passes(60));
        running.close();
    }
}

#[test]
fn handles_that_outlive_the_port_or_are_forgotten_hold_nothing() {
    let bench = Bench::new();
    let mut port = bench.try_open(&bench.options()).unwrap();
    let mut rx = port.rx_queue(0).unwrap();
    std::mem::forget(port.tx_queue(0).unwrap());
    drop(port);
    bench.model.inject(&frames::plain(bench.model.mac(), 60));
    bench.assert_released();
    assert_eq!(rx.receive(&mut Burst::new(32)), 0);
}

#[test]
fn a_forgotten_port_keeps_its_memory_for_the_device() {
    let bench = Bench::new();
    std::mem::forget(bench.open(&bench.options()));
    let Bench { model, pool, .. } = bench;
    drop(pool);
    model.inject(&frames::plain(model.mac(), 60));
    assert_eq!(model.step(), 1);
    model.assert_clean();
}

#[test]
fn busy_firmware_is_asked_again() {
    let bench = Bench::new();
    bench.model.fault(Fault::FirmwareBusy { commands: 3 });
    assert!(bench.open(&bench.options()).passes(60));
}

#[test]
fn a_lock_whose_time_ran_out_does_not_undo_the_work_done_under_it() {
    let bench = Bench::new();
    bench.model.fault(Fault::LocksExpire);
    let mut running = bench.open(&bench.options().rx_queues(2));
    assert!(running.passes(60));
    running.close();
}

#[test]
fn every_wait_in_bring_up_ends_with_its_cause() {
    for (fault, kind, word) in [
        (Fault::ResetNeverEnds, ErrorKind::TimedOut, "reset did not end"),
        (Fault::FirmwareSilent, ErrorKind::TimedOut, "GET_VERSION"),
        (Fault::FirmwareCritical, ErrorKind::Resetting, "critical"),
        (Fault::FirmwareBusy { commands: 1000 }, ErrorKind::Rejected, "EBUSY"),
        (Fault::PackageLockBusy { requests: 100_000 }, ErrorKind::TimedOut, "lock"),
        (Fault::QueueNeverStarts, ErrorKind::TimedOut, "Rx queue 0 did not start"),
        (Fault::RecoveryMode, ErrorKind::Unsupported, "recovery mode"),
        (Fault::Removal, ErrorKind::Removed, "removed"),
    ] {
        let bench = Bench::new();
        bench.model.fault(fault);
        let began = bench.clock.now();
        assert_mentions(&bench.refusal(&bench.options(), kind), &[word]);
        assert!(bench.clock.now() - began < Duration::from_secs(31));
    }
}

#[test]
fn whichever_command_is_refused_nothing_is_left_behind_and_the_next_open_works() {
    const EIO: u16 = 5;
    // The driver can do without these.
    const OPTIONAL: [u16; 6] = [0x020D, 0x040F, 0x0600, 0x0613, 0x0A05, 0x0A0A];
    let good = Bench::new();
    let port = good.try_open(&good.options()).unwrap();
    let mut opcodes = good.model.opcodes();
    drop(port);
    opcodes.sort_unstable();
    opcodes.dedup();
    // Firmware refuses to clear PXE mode, or to release a lock, only if that has happened already.
    opcodes.retain(|&opcode| opcode != 0x0110 && opcode != 0x0009);
    assert!(opcodes.len() > 20);

    for opcode in opcodes {
        let bench = Bench::new();
        bench.model.fault(Fault::Refuse { opcode, code: EIO });
        match bench.try_open(&bench.options()) {
            Ok(_) => assert!(OPTIONAL.contains(&opcode), "{opcode:#06x} was not missed"),
            Err(error) => {
                assert!(!OPTIONAL.contains(&opcode), "{error}");
                assert_mentions(&error.to_string(), &["EIO"]);
            }
        }
        bench.assert_released();
        bench.model.heal();
        assert!(bench.open(&bench.options()).passes(60), "after {opcode:#06x}");
    }
}
