//! Discovery, connecting, and what the host says when it cannot.

use std::task::{Context, Waker};
use std::time::Duration;

use nvme_host::{DiscoveryRecord, Error, ErrorKind, Options};
use nvme_spec::Nqn;
use nvme_spec::identify::ControllerType;
use nvme_spec::tcp::IcResp;
use zerocopy::IntoBytes;

use super::mock::Target;
use super::pipe::HostEnd;
use super::rig::{BOTH_DIGESTS, Rig, seconds};

fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("nqn.2026-01.com.example:{prefix}{index}")).collect()
}

fn discover(rig: &mut Rig) -> Result<Vec<DiscoveryRecord>, Error> {
    let (connector, options) = (rig.connector(), rig.options.clone());
    rig.run(async move { nvme_host::discover(&connector, &options).await })
}

fn discover_names(rig: &mut Rig) -> Vec<String> {
    discover(rig).unwrap().into_iter().map(|record| record.nqn).collect()
}

#[test]
fn discovery_returns_every_record_of_a_log_of_any_length() {
    for count in [0, 3, 4, 12, 1000] {
        let mut rig = Rig::new();
        rig.target.records = names("a", count);
        assert_eq!(discover_names(&mut rig), names("a", count));
        assert_eq!(rig.target.peers[0].host_end(), HostEnd::Closed);
    }
}

#[test]
fn a_record_says_how_to_reach_a_subsystem_and_discovery_services_are_left_out() {
    let mut rig = Rig::new();
    rig.target.records = vec![Nqn::DISCOVERY.to_string(), "testnqn".into()];
    let [record] = &discover(&mut rig).unwrap()[..] else { panic!("one record is expected") };
    let DiscoveryRecord { nqn, transport, address, service, .. } = record;
    assert_eq!([nqn, transport, address, service], ["testnqn", "tcp", "::1", "4420"]);
}

#[test]
fn a_discovery_log_that_changes_while_it_is_read_is_read_again() {
    for count in [1, 12, 13] {
        let mut rig = Rig::new();
        rig.target.records = names("old", 12);
        rig.target.next_records.push_back(names("new", count));
        assert_eq!(discover_names(&mut rig), names("new", count));
    }
}

#[test]
fn discovery_gives_up_on_a_log_that_never_rests() {
    let mut rig = Rig::new();
    rig.target.records = names("a", 1);
    rig.target.next_records = vec![names("a", 1); 100].into();
    assert!(discover(&mut rig).unwrap_err().to_string().contains("the log changed"));
}

#[test]
fn a_controller_describes_itself_and_lists_more_than_a_page_of_namespaces() {
    let mut rig = Rig::new();
    let template = rig.target.namespaces.remove(&1).unwrap();
    let nsids: Vec<u32> = (1..=1030).map(|n| n * 3).collect();
    for &nsid in &nsids {
        let (id, uuid) = (template.id.clone(), u128::from(nsid).to_le_bytes());
        rig.target.namespaces.insert(nsid, super::mock::MockNamespace { id, uuid, bytes: vec![] });
    }
    let controller = rig.connect().unwrap();
    let info = controller.info();
    assert_eq!([info.serial, info.model, info.firmware], ["S1", "Mock target", "1.0"]);
    assert_eq!(controller.namespaces(), nsids);
    let unknown = controller.namespace(1).unwrap_err();
    assert_eq!(unknown.kind(), ErrorKind::UnknownNamespace);
    assert!(unknown.to_string().contains("it has 3, 6, 9"), "{unknown}");
}

#[test]
fn each_failure_to_connect_names_its_cause_and_leaves_no_connection() {
    fn greet(target: &mut Target, response: IcResp) {
        target.greeting = Some(response.as_bytes().into());
    }
    type Case = (fn(&mut Target), ErrorKind, &'static str);
    let cases: [Case; 12] = [
        (|t| t.refuse_host = true, ErrorKind::HostRefused, "nqn.2026-01.com.example:host"),
        (|t| t.go_down(), ErrorKind::Unreachable, "it is down"),
        (|t| t.greeting = Some(b"SSH-2.0-x\r\n".into()), ErrorKind::NotNvme, "not NVMe/TCP"),
        (|t| t.greeting = Some(vec![]), ErrorKind::TimedOut, "no answer within 10s"),
        (|t| greet(t, IcResp::new(0, 4096)), ErrorKind::Protocol, "digests"),
        (|t| t.maxh2cdata = 4092, ErrorKind::Protocol, "MAXH2CDATA"),
        (|t| t.cpda_z = 32, ErrorKind::Protocol, "CPDA"),
        (
            |t| greet(t, IcResp { pfv: 1.into(), ..IcResp::new(BOTH_DIGESTS, 4096) }),
            ErrorKind::Protocol,
            "another version",
        ),
        (|t| t.never_ready = true, ErrorKind::TimedOut, "did not become ready"),
        (|t| t.mqes_z = 0, ErrorKind::Protocol, "MQES"),
        (|t| t.id.ioccsz.set(3), ErrorKind::Protocol, "IOCCSZ"),
        (|t| t.id.cntrltype = ControllerType::DISCOVERY, ErrorKind::Unsupported, "no disks"),
    ];
    for (spoil, kind, words) in cases {
        let mut rig = Rig { digests: BOTH_DIGESTS, ..Rig::new() };
        spoil(&mut rig.target);
        let error = rig.connect().unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("nqn.2026-01.com.example:mock at the mock: "), "{message}");
        assert!(error.kind() == kind && message.contains(words), "{error:?}");
        assert!(rig.target.peers.iter().all(|peer| !peer.is_open()), "{message}");
    }
    let error = Rig::new().connect_to("nqn.2026-01.com.example:other").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::UnknownSubsystem);
}

#[test]
fn wrong_options_are_refused_before_anything_is_sent() {
    let cases = [
        (Options::new().host_nqn("me"), "host NQN \"me\""),
        (Options::new().queue_depth(0), "queue depth"),
        (Options::new().connections(0), "connections"),
        (Options::new().io_timeout(Duration::ZERO), "I/O timeout"),
    ];
    for (options, words) in cases {
        let mut rig = Rig::with(|_| options);
        let error = rig.connect().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words));
        assert!(rig.target.peers.is_empty());
    }
}

#[test]
fn the_largest_options_work() {
    let ever = Duration::MAX;
    let mut rig = Rig::with(|options| {
        let options = options.keep_alive(ever).io_timeout(ever).reconnect_for(ever);
        options.queue_depth(u16::MAX).connections(usize::MAX)
    });
    rig.target.mqes_z = u16::MAX;
    let lane = rig.open();
    rig.target.io_peer().hang_up();
    assert_eq!(rig.write(&lane, 0, &[1; 512]), Ok(()));
    assert_eq!((rig.target.open_io_peers().len(), rig.target.io_peer().depth), (8, 1023));
}

#[test]
fn a_connect_that_is_dropped_at_any_point_leaves_no_connection() {
    for steps in 0..40 {
        let mut rig = Rig::new();
        let (connector, options) = (rig.connector(), rig.options.clone());
        let connect = rig.start(async move {
            nvme_host::Controller::connect(connector, super::mock::SUBSYSTEM, &options).await
        });
        for _ in 0..steps {
            rig.reactors[0].step();
            rig.target.step();
        }
        drop(connect);
        rig.pass(seconds(0));
        assert!(rig.target.peers.iter().all(|peer| !peer.is_open()), "after {steps} steps");
    }
}

#[test]
fn a_discovery_that_moves_to_another_task_keeps_its_deadline() {
    let mut rig = Rig::new();
    rig.target.greeting = Some(Vec::new());
    let (connector, options) = (rig.connector(), rig.options.clone());
    let mut discovery = Box::pin(async move { nvme_host::discover(&connector, &options).await });
    let mut elsewhere = Context::from_waker(Waker::noop());
    assert!(rig.reactors[0].enter(|| discovery.as_mut().poll(&mut elsewhere)).is_pending());
    assert_eq!(rig.run(discovery).unwrap_err().kind(), ErrorKind::TimedOut);
}
