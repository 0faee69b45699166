//! What goes wrong under a running port.

use std::time::Duration;

use ice_model::Fault;
use ice_pmd::internal::Clock;
use ice_pmd::{Direction, ErrorKind, Event};
use packet_core::Link;

use crate::bench::{BUFFERS, Bench, UP, assert_mentions};
use crate::frames;

const DOWNLOAD_PACKAGE: u16 = 0x0C40;

/// The cause of the one reset in `events`, after which the port has come back.
#[track_caller]
fn recovery(events: &[Event]) -> &str {
    let [Event::Reset { cause, .. }, Event::Link(Link::Down), Event::Recovered, Event::Link(UP)] =
        events
    else {
        panic!("{events:?} is no recovery");
    };
    cause
}

#[test]
fn a_malicious_driver_event_is_reported_and_the_queue_recovers() {
    for (fault, side) in [
        (Fault::MaliciousTx { queue: 1 }, Direction::Tx),
        (Fault::MaliciousRx { queue: 1 }, Direction::Rx),
    ] {
        let bench = Bench::new();
        let mut running = bench.open(&bench.options().rx_queues(2).tx_queues(2));
        bench.model.fault(fault);
        let events = running.settle();
        let Event::MaliciousDriver { direction, queue, code, .. } = events[0] else {
            panic!("{events:?}");
        };
        assert_eq!((direction, queue, code.is_some()), (side, Some(1), true));
        recovery(&events[1..]);

        assert!(running.passes(60));
        let mut flows = (0..32).map(|number| frames::flow(bench.model.mac(), number));
        assert!(flows.any(|frame| running.receive(&frame).unwrap().0 == 1));
        running.close();
    }
}

#[test]
fn an_interrupt_that_an_earlier_driver_enabled_is_masked() {
    const GLINT_DYN_CTL: usize = 0x16_0000;
    const ENABLED: u32 = 1;
    let bench = Bench::new();
    bench.model.write(GLINT_DYN_CTL, ENABLED);
    let running = bench.open(&bench.options());
    assert_eq!(bench.model.read(GLINT_DYN_CTL) & ENABLED, 0);
    running.close();
}

#[test]
fn two_queues_that_stop_between_polls_both_recover() {
    let bench = Bench::new();
    let mut running = bench.open(&bench.options().tx_queues(3));
    bench.model.fault(Fault::MaliciousTx { queue: 0 });
    bench.model.fault(Fault::MaliciousTx { queue: 2 });
    running.settle();
    assert!(running.passes(60));
    running.close();
}

#[test]
fn a_reset_of_the_adapter_is_survived_with_package_filters_mtu_and_counts() {
    const OTHER: [u8; 6] = [2, 0, 0, 0, 0, 7];
    let bench = Bench::new();
    let mut running = bench.open(&bench.options());
    running.port.add_address(OTHER).unwrap();
    running.port.set_mtu(4000).unwrap();
    assert!(running.passes(4000));
    let (stats, downloads) = (running.port.stats(), bench.count(DOWNLOAD_PACKAGE));

    bench.model.fault(Fault::GlobalReset);
    assert_mentions(recovery(&running.settle()), &["reset the adapter"]);
    assert_eq!(running.port.stats(), stats);
    assert_eq!(bench.count(DOWNLOAD_PACKAGE), 2 * downloads);
    assert!(running.passes(4000));
    assert!(running.receive(&frames::flow(OTHER, 1)).unwrap().1.rss_hash().is_some());
    running.close();
}

#[test]
fn a_stopped_port_stays_stopped_through_a_reset() {
    let bench = Bench::new();
    let mut running = bench.open(&bench.options());
    running.port.stop().unwrap();
    bench.model.fault(Fault::GlobalReset);
    recovery(&running.settle());
    assert!(!running.passes(60));
    running.port.start().unwrap();
    assert!(running.passes(60));
    running.close();
}

#[test]
fn a_port_can_be_closed_in_the_middle_of_a_reset() {
    let bench = Bench::new();
    let running = bench.open(&bench.options());
    bench.model.fault(Fault::GlobalReset);
    running.close();
}

#[test]
fn a_recovery_that_fails_says_so_until_a_start_succeeds() {
    let bench = Bench::new();
    let mut running = bench.open(&bench.options());
    bench.model.fault(Fault::ResetNeverEnds);
    bench.model.fault(Fault::GlobalReset);
    let failure = (0..100).find_map(|_| {
        bench.model.step();
        bench.clock.sleep(Duration::from_secs(1));
        running.port.maintain().err()
    });
    assert_eq!(failure.unwrap().kind(), ErrorKind::TimedOut);
    assert_eq!(bench.pool.available(), BUFFERS);

    bench.model.heal();
    assert_eq!(running.port.maintain().unwrap_err().kind(), ErrorKind::TimedOut);
    running.port.start().unwrap();
    recovery(&running.settle());
    assert!(running.passes(60));
    running.close();
}

#[test]
fn firmware_that_falls_silent_costs_one_call_and_a_reset() {
    let bench = Bench::new();
    let mut running = bench.open(&bench.options());
    bench.model.fault(Fault::FirmwareSilent);
    assert_eq!(running.port.set_promiscuous(true).unwrap_err().kind(), ErrorKind::TimedOut);
    bench.model.heal();
    assert_mentions(recovery(&running.settle()), &["ADD_SWITCH_RULES"]);
    assert!(running.passes(60));
    assert!(running.receive(&frames::plain([2, 0, 0, 0, 0, 7], 60)).is_none());
    running.close();
}

#[test]
fn a_queue_that_will_not_stop_is_cut_off_before_its_buffers_are_freed() {
    for fault in [Fault::QueueNeverStops, Fault::Refuse { opcode: 0x0C31, code: 8 }] {
        let bench = Bench::new();
        let mut running = bench.open(&bench.options());
        bench.model.fault(fault);
        running.port.stop().unwrap_err();
        assert_eq!(bench.pool.available(), BUFFERS);
        bench.model.inject(&frames::plain(bench.model.mac(), 60));
        bench.model.step();
        assert_eq!(bench.model.counts().delivered, 0);

        bench.model.heal();
        running.port.start().unwrap();
        recovery(&running.settle());
        assert!(running.passes(60));
        running.close();
    }
}

#[test]
fn closing_frees_nothing_that_a_stuck_queue_could_still_write() {
    let bench = Bench::new();
    let running = bench.open(&bench.options());
    bench.model.fault(Fault::QueueNeverStops);
    bench.model.fault(Fault::ResetNeverEnds);
    bench.model.inject(&frames::plain(bench.model.mac(), 60));
    running.close();
    assert_eq!(bench.model.counts().delivered, 0);
}

#[test]
fn a_device_that_vanishes_or_is_wanted_back_is_released_while_handles_live() {
    for (fault, event) in
        [(Fault::Removal, Event::Removed), (Fault::ReleaseRequest, Event::Released)]
    {
        let bench = Bench::new();
        let mut running = bench.open(&bench.options());
        assert!(running.passes(60));
        let stats = running.port.stats();

        bench.model.fault(fault);
        assert_eq!(running.port.maintain().unwrap_err().kind(), ErrorKind::Removed);
        assert_eq!(running.events(), [event, Event::Link(Link::Down)]);
        bench.assert_released();

        assert!(!running.passes(60));
        assert_eq!((running.port.stats(), running.port.link()), (stats, Link::Down));
        let port = &mut running.port;
        for outcome in
            [port.maintain(), port.start(), port.set_mtu(900), port.set_promiscuous(true)]
        {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Removed);
        }
    }
}
