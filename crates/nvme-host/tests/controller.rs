//! Managing a controller, against the target over loopback, with both on one reactor.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bdev_core::{Disk, MallocDisk};
use nvme_host::internal::health;
use nvme_host::{Controller, ErrorKind, Options};
use nvmf_target::{Subsystem, SubsystemOptions, Target};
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
        subsystem.add_namespace(&ram, Some(1)).unwrap();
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
        while subsystem.controllers() > 0 {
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
