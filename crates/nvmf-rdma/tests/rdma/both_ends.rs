//! The host against the target.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bdev_core::{Disk, Op};
use nvme_host::ErrorKind;
use nvmf_rdma::internal::{Profile, connector_on, listen_on};
use nvmf_rdma::{HostOptions, MemoryKeys};
use reactor_runtime::{pool, spawn};

use crate::rig::{ADDRESS, BLOCK, BLOCKS, IP, NQN, Rig, pattern, roce_with, shared, unshared};

/// Eight writers, each on its own 2 MiB, write `rounds` transfers of many sizes and read them back.
pub(crate) async fn verify(disk: Disk, seed: u64, rounds: u64) {
    const SIZES: [usize; 8] = [512, 4096, 4608, 8192, 8704, 65_536, 132_096, 1 << 20];
    let writer = move |disk: Disk, index: u64| async move {
        let (channel, lba) = (disk.channel().unwrap(), index * BLOCKS / 8);
        for round in 0..rounds {
            let len = SIZES[(index + round) as usize % SIZES.len()];
            let data = pattern(seed << 32 | index << 16 | round, len);
            let mut buf = pool().alloc(len).await.unwrap();
            buf.copy_from_slice(&data);
            let (result, mut buf) = channel.write(lba, buf).await;
            result.unwrap();
            buf.fill(0);
            let (result, buf) = channel.read(lba, buf).await;
            result.unwrap();
            assert!(*buf == *data, "{len} bytes differ");
        }
    };
    for task in Vec::from_iter((0..8).map(|index| spawn(writer(disk.clone(), index)))) {
        task.await;
    }
}

#[test]
fn data_survives_on_every_kind_of_device_in_any_order() {
    let plain = roce_with(|profile| profile.capabilities.invalidates = false);
    let cases = [
        (Profile::roce(), MemoryKeys::Windows),
        (Profile::roce(), MemoryKeys::Arena),
        (plain, MemoryKeys::Windows),
        (Profile::iwarp(), MemoryKeys::Automatic),
    ];
    for (seed, (profile, keys)) in (0..).zip(cases) {
        for options in [shared(), unshared(), shared().max_queue_depth(3).in_capsule_len(0)] {
            let rig = Rig::on(2, profile.clone(), &options);
            rig.sim.shuffle(seed);
            let (controller, disk) = rig.attach(keys);
            rig.finish(verify(disk, seed, 8));
            assert_eq!(rig.sim.tally().most_posts_a_poll, 1);
            rig.finish(async move { controller.shutdown().await });
            assert_eq!(rig.ended("network_error") + rig.ended("protocol_error"), 0);
        }
    }
}

#[test]
fn a_connect_that_the_device_has_overlooked_is_brought_to_light() {
    let mut profile = Profile::iwarp();
    profile.capabilities.overlooks_first_message = true;
    for options in [shared(), unshared()] {
        let rig = Rig::with(profile.clone(), &options);
        let (_controller, disk) = rig.attach(MemoryKeys::Automatic);
        rig.finish(verify(disk, 1, 2));
        assert_eq!((rig.target.connection_count(), rig.ended("connect_timeout")), (2, 0));
    }
}

#[test]
fn scattered_data_discards_and_flushes_work_with_either_kind_of_key() {
    for keys in [MemoryKeys::Windows, MemoryKeys::Arena] {
        let rig = Rig::new();
        let (_controller, disk) = rig.attach(keys);
        rig.finish(async move {
            let (channel, data) = (disk.channel().unwrap(), pattern(3, 24 * BLOCK));
            let run = async |op, lens: [usize; 2], from: &[u8]| {
                let mut io = channel.io(op, 0, 24);
                for part in [&from[..lens[0]], &from[lens[0]..][..lens[1]]] {
                    let mut buf = pool().alloc(part.len()).await.unwrap();
                    buf.copy_from_slice(part);
                    io.push_buf(buf);
                }
                let (result, io) = channel.run(io).await;
                result.unwrap();
                Vec::from_iter(io.segments().flatten().copied())
            };
            run(Op::Write, [4096, 8192], &data).await;
            assert!(run(Op::Read, [8192, 4096], &[0; 24 * BLOCK]).await == data);
            channel.flush().await.unwrap();
            channel.unmap(0, 24).await.unwrap();
            assert!(run(Op::Read, [8192, 4096], &data).await == [0; 24 * BLOCK]);
        });
    }
}

#[test]
fn data_is_copied_when_the_pool_cannot_be_registered() {
    // Room for the queues and the host's arena, and not for a shared queue or a region of the pool.
    let stingy = roce_with(|profile| profile.lockable = 3 << 20);
    let options = nvmf_rdma::ListenOptions::new().max_transfer(128 << 10).max_queue_depth(16);
    let rig = Rig::with(stingy, &options);
    let (_controller, disk) = rig.attach(MemoryKeys::Automatic);
    rig.finish(verify(disk, 1, 8));
    assert_eq!(rig.sim.census().srqs, 0);
    // Asking costs a system call, so neither end asks again for each of the hundreds of commands.
    let refusals = rig.sim.tally().refused_regions;
    assert!(refusals < 10, "{refusals} refusals");
}

#[test]
fn discovery_lists_each_listener_and_each_device_has_its_own_queues() {
    let (rig, second) = (Rig::new(), IpAddr::from([198, 51, 100, 1]));
    rig.sim.add_device(second, Profile::iwarp());
    let everywhere = SocketAddr::from(([0, 0, 0, 0], 4421));
    let listen = || listen_on(rig.sim.clone(), &rig.target, everywhere, &shared());
    rig.subsystem.add_listener(&rig.on_target(listen).unwrap()).unwrap();

    let connector = connector_on(rig.sim.clone(), (second, 4421).into(), &HostOptions::new());
    let records =
        rig.finish(async move { nvme_host::discover(&connector, &Default::default()).await });
    let ways = records.unwrap().into_iter().map(|record| {
        format!("{}://{}:{}/{}", record.transport, record.address, record.service, record.nqn)
    });
    assert_eq!(
        Vec::from_iter(ways),
        [format!("rdma://{ADDRESS}/{NQN}"), format!("rdma://{second}:4421/{NQN}")]
    );

    for (seed, at) in (0..).zip([ADDRESS, (IP, 4421).into(), (second, 4421).into()]) {
        let controller = rig.try_attach(at, MemoryKeys::Automatic).unwrap();
        rig.finish(verify(Disk::new("remote", controller.namespace(1).unwrap()).unwrap(), seed, 1));
    }
    assert_eq!(rig.sim.census().srqs, 2);
}

#[test]
fn a_failure_to_connect_says_why() {
    let rig = Rig::new();
    let failure = |at: SocketAddr| {
        let error = rig.try_attach(at, MemoryKeys::Automatic).unwrap_err();
        (error.kind(), error.to_string())
    };
    rig.target.set_max_connections(0);
    for (at, kind, phrase) in [
        ((IP, 1).into(), ErrorKind::Unreachable, "nothing listens there"),
        (([203, 0, 113, 1], 4420).into(), ErrorKind::Unreachable, "no RDMA device reaches it"),
        (ADDRESS, ErrorKind::Rejected, "the target lacks resources"),
    ] {
        let (found, message) = failure(at);
        assert!(found == kind && message.contains(phrase), "{message}");
    }
}

/// Interrupts verifying I/O again and again. It must see no error and no wrong data.
fn survives(interrupt: impl Fn(&Rig)) {
    for (seed, (profile, keys)) in (0..).zip([
        (Profile::roce(), MemoryKeys::Windows),
        (Profile::roce(), MemoryKeys::Arena),
        (Profile::iwarp(), MemoryKeys::Arena),
    ]) {
        let rig = Rig::on(2, profile, &shared());
        rig.sim.shuffle(seed);
        let (controller, disk) = rig.attach(keys);
        let first = controller.info().id;
        for round in 0..3 {
            let load = rig.start(verify(disk.clone(), seed * 10 + round, 4));
            while rig.gate.take_seen().is_empty() {
                rig.step();
            }
            assert!(!load.is_finished());
            interrupt(&rig);
            rig.join(load);
            rig.gate.take_seen();
        }
        assert_eq!(controller.info().id, first + 3);
    }
}

#[test]
fn a_link_that_drops_under_load_leads_to_a_reconnect() {
    survives(|rig| {
        rig.sim.set_link(false);
        rig.pass(Duration::from_secs(2));
        rig.sim.set_link(true);
    });
}

#[test]
fn a_device_that_is_removed_under_load_is_let_go_and_used_again_when_it_returns() {
    survives(|rig| {
        rig.sim.remove_device(IP);
        (0..7).for_each(|_| rig.pass(Duration::from_secs(1)));
        let census = rig.sim.census();
        assert_eq!((census.domains, census.qps, rig.target.connection_count()), (0, 0, 0));
        rig.sim.add_device(IP, Profile::roce());
    });
}

#[test]
fn a_host_that_dies_under_load_leaves_nothing_behind() {
    let rig = Rig::new();
    let (controller, disk) = rig.attach(MemoryKeys::Windows);
    rig.start(verify(disk, 1, 100)).detach();
    while rig.gate.take_seen().is_empty() {
        rig.step();
    }
    rig.kill_host();
    drop(controller);
    rig.settle();
    assert_eq!((rig.target.connection_count(), rig.sim.census().shared_receives), (0, 512));
    rig.finish(verify(rig.attach(MemoryKeys::Windows).1, 2, 2));
}

#[test]
fn reactors_sleep_when_idle_and_completions_wake_them() {
    use reactor_runtime::{Options, Placement, Reactor, Runtime, time};
    let sim = nvmf_rdma::internal::Sim::new(IP, Profile::roce());
    let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
    let (handle, target) = (&runtime.reactors()[0], nvmf_target::Target::new(runtime.reactors()));
    let subsystem = target.add_subsystem(NQN, &Default::default()).unwrap();
    subsystem.add_namespace(&crate::rig::null_disk()).unwrap();
    subsystem.allow_any_host(true);
    let (verbs, own) = (sim.clone(), target.clone());
    let listen = move || async move { listen_on(verbs, &own, ADDRESS, &shared()) };
    subsystem.add_listener(&handle.spawn(listen).wait().unwrap().unwrap()).unwrap();

    let reactor = Reactor::new(&Options::new()).unwrap();
    let connector = connector_on(sim.clone(), ADDRESS, &HostOptions::new());
    // Without Keep Alive, nothing but a completion ends a sleep in time.
    let options =
        nvme_host::Options::new().keep_alive(Duration::ZERO).reconnect_for(Duration::ZERO);
    reactor.block_on(async {
        let controller = nvme_host::Controller::connect(connector, NQN, &options).await.unwrap();
        let channel =
            Disk::new("remote", controller.namespace(1).unwrap()).unwrap().channel().unwrap();
        for _ in 0..5 {
            let before = handle.stats().asleep;
            while handle.stats().asleep < before + Duration::from_millis(1) {
                time::sleep(Duration::from_millis(1)).await;
            }
            channel.read(0, pool().alloc(4096).await.unwrap()).await.0.unwrap();
        }
    });
    assert_eq!(sim.violations(), [""; 0]);
}
