//! Managing a controller, against the target over loopback, with both on one reactor.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bdev_core::internal::Gate;
use bdev_core::{Disk, MallocDisk};
use nvme_host::auth::Keys;
use nvme_host::internal::health;
use nvme_host::{Controller, ErrorKind, Multipath, Options, Policy};
use nvmf_target::{NamespaceOptions, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::{HostOptions, ListenOptions};
use reactor_runtime::{Handle, Reactor, pool, spawn, time};

const SUBSYSTEM: &str = "nqn.2026-01.com.example:managed";
const HOST: &str = "nqn.2026-01.com.example:host";

fn connected(options: Options, test: impl AsyncFnOnce(&Controller, &Subsystem)) {
    let whole = async {
        let target = Target::new(&[Handle::current()]);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let listener = nvmf_tcp::listen(&target, address, &ListenOptions::new()).unwrap();
        let ids = SubsystemOptions::new().cntlid_range(40..=49);
        let subsystem = target.add_subsystem(SUBSYSTEM, &ids).unwrap();
        let ram = Disk::new("ram", MallocDisk::new(512, 64).unwrap()).unwrap();
        subsystem.add_namespace_with(&ram, &NamespaceOptions::new().nsid(1)).unwrap();
        subsystem.allow_host(HOST).unwrap();
        subsystem.add_listener(&listener).unwrap();
        let connector = nvmf_tcp::connector(listener.address(), &HostOptions::new());
        let controller = Controller::connect(connector, SUBSYSTEM, &options.host_nqn(HOST)).await;
        test(&controller.unwrap(), &subsystem).await;
    };
    let reactor = Reactor::new(&reactor_runtime::Options::new()).unwrap();
    reactor.block_on(async { time::timeout(Duration::from_secs(120), whole).await }).unwrap();
}

async fn write(disk: &Disk, count: u64) {
    let channel = disk.channel().unwrap();
    for lba in 0..count {
        channel.write(lba, pool().alloc(512).await.unwrap()).await.0.unwrap();
    }
}

#[test]
fn a_reset_under_load_gives_a_new_controller_and_fails_no_request() {
    connected(Options::new(), async |controller, _| {
        let before = controller.info();
        assert_eq!((before.id, &*before.host_nqn), (40, HOST));
        let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
        write(&disk, 1).await;
        let load = spawn(async move { write(&disk, 64).await });
        controller.reset().await.unwrap();
        assert!(controller.is_connected());
        assert_eq!(controller.info().id, 41);
        load.await;
    });
}

#[test]
fn the_health_log_is_read_afresh_for_each_caller() {
    connected(Options::new(), async |controller, _| {
        let disk = Disk::new("remote", controller.namespace(1).unwrap()).unwrap();
        for expected in [3, 6] {
            write(&disk, 3).await;
            let (a, b) = futures_lite::future::zip(health(controller), health(controller)).await;
            assert_eq!([a, b].map(|log| log.unwrap().host_write_commands.get()), [expected; 2]);
        }
    });
}

#[test]
fn a_host_that_never_gives_up_is_disconnected_until_the_target_returns() {
    connected(Options::new().reconnect_for(Duration::MAX), async |controller, subsystem| {
        subsystem.set_available(false);
        let mut reset = Box::pin(controller.reset());
        assert!(time::timeout(Duration::from_millis(50), &mut reset).await.is_err());
        while subsystem.controller_count() > 0 {
            reactor_runtime::yield_now().await;
        }
        assert!(!controller.is_connected());
        assert_eq!(health(controller).await.unwrap_err().kind(), ErrorKind::Disconnected);
        subsystem.set_available(true);
        reset.await.unwrap();
        health(controller).await.unwrap();
    });
}

#[test]
fn a_controller_that_has_been_shut_down_refuses_both() {
    connected(Options::new(), async |controller, _| {
        controller.shutdown().await;
        assert!(!controller.is_connected());
        for error in [controller.reset().await.unwrap_err(), health(controller).await.unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::Disconnected);
            assert!(error.to_string().contains(SUBSYSTEM), "{error}");
        }
    });
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        time::sleep(Duration::from_millis(1)).await;
    }
}

/// The keep-alive timeout is an hour, so only the target's word can end the wait.
async fn repeat_a_write_that_a_disk_holds(keys: Option<Keys>) {
    let target = Target::new(&[Handle::current()]);
    let subsystem = target.add_subsystem(SUBSYSTEM, &SubsystemOptions::new()).unwrap();
    let gate = Gate::new(Disk::new("ram", MallocDisk::new(512, 64).unwrap()).unwrap(), |_| {});
    subsystem.add_namespace(&Disk::new("gate", gate.clone()).unwrap()).unwrap();
    let mut options = Options::new().host_nqn(HOST).keep_alive(Duration::from_secs(3600));
    match &keys {
        Some(keys) => subsystem.allow_host_with_keys(HOST, keys).unwrap(),
        None => subsystem.allow_host(HOST).unwrap(),
    }
    options = keys.iter().fold(options, Options::keys);
    let (paths, mut ways) = (Multipath::new(Policy::Failover), Vec::new());
    for _ in 0..2 {
        let listener =
            nvmf_tcp::listen(&target, (Ipv4Addr::LOCALHOST, 0).into(), &ListenOptions::new())
                .unwrap();
        subsystem.add_listener(&listener).unwrap();
        let connector = nvmf_tcp::connector(listener.address(), &HostOptions::new());
        let controller = Controller::connect(connector, SUBSYSTEM, &options).await.unwrap();
        paths.add(&controller).unwrap();
        ways.push((listener, controller));
    }
    let disk = Disk::new("remote", paths.namespace(1).unwrap()).unwrap();
    let channel = disk.channel().unwrap();
    // The target admits none of the host's queues while an old one is draining.
    for (_, controller) in ways.iter().rev() {
        paths.prefer(1, controller).unwrap();
        until(|| paths.paths(1)[0].in_use).await;
    }

    gate.hold(true);
    let doubted = spawn(async move { write(&disk, 1).await });
    until(|| gate.held() == 1).await;
    gate.hold(false);
    let (listener, controller) = &ways[0];
    let old = controller.info().id;
    subsystem.remove_listener(listener);
    subsystem.add_listener(listener).unwrap();
    until(|| controller.info().id != old).await;
    channel.write(1, pool().alloc(512).await.unwrap()).await.0.unwrap();
    assert_eq!((gate.take_seen().len(), doubted.is_finished()), (2, false));
    gate.release();
    doubted.await;
    assert_eq!(gate.take_seen().len(), 1);
}

#[test]
fn a_write_in_doubt_is_repeated_only_when_the_target_has_let_its_controller_go() {
    let key = "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:".parse().unwrap();
    for keys in [None, Some(Keys::new(key, None))] {
        let reactor = Reactor::new(&reactor_runtime::Options::new()).unwrap();
        let test = async {
            time::timeout(Duration::from_secs(120), repeat_a_write_that_a_disk_holds(keys)).await
        };
        reactor.block_on(test).unwrap();
    }
}
