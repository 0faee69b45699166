//! A target with a namespace of each kind, and the checks that every input must leave it fit for.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bdev_core::internal::Gate;
use bdev_core::{Bdev, BdevInfo, Disk, IoError, MallocDisk, NullDisk, Op};
use dma_buffer::Buf;
use nvme_auth::{Algorithms, Group};
use nvme_spec::discovery::TransportType;
use nvmf_target::internal::{Acceptor, Limits, Port};
use nvmf_target::{AnaState, Listener, NamespaceOptions, Subsystem, SubsystemOptions, Target};

use super::command::{CC, Cmd, Connect, ENABLED};
use super::line::Line;
use super::stage::Stage;
use super::{BLOCK, GUARDED, HOST, KIB, SUBSYSTEM, keys};
use crate::input::Input;

pub(crate) const MAX_TRANSFER: usize = 128 * KIB;
/// Only a label: no socket has it.
const ADDRESS: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 4420);
const SPARE_NSID: u32 = 5;

/// Namespace 1 is RAM, 2 a large null disk, 3 read-only, and 4 hidden from every host.
pub(crate) struct Server {
    pub(crate) target: Target,
    pub(crate) subsystem: Subsystem,
    guarded: Subsystem,
    acceptor: Acceptor,
    listeners: Vec<Listener>,
    hoard: RefCell<Vec<Buf>>,
    ram: Gate,
    read_only: Gate,
    hidden: Gate,
    /// Beneath the guarded subsystem's namespace.
    pub(crate) secret: Gate,
}

fn gated(bdev: impl Bdev, edit: impl FnOnce(&mut BdevInfo)) -> (Gate, Disk) {
    let gate = Gate::new(Disk::new("lower", bdev).unwrap(), edit);
    (gate.clone(), Disk::new("gated", gate).unwrap())
}

pub(crate) fn null_disk() -> Disk {
    Disk::new("null", NullDisk::new(4096, 1 << 40)).unwrap()
}

impl Server {
    /// `listen` may give it a real transport, beside the [`Line`]s that it always takes.
    pub(crate) fn new(stage: &Stage, listen: impl FnOnce(&Target) -> Option<Listener>) -> Rc<Self> {
        let target = Target::new(&[stage.reactor.handle()]);
        // The other groups would wait for helper threads.
        target.set_auth_algorithms(&Algorithms::new().groups(&[Group::Null]));
        let limits = Limits { transfer: MAX_TRANSFER, in_capsule_len: 16 * KIB, ..Limits::MOST };
        let port =
            Port { transport: TransportType::TCP, address: ADDRESS, advertised: None, limits };
        let acceptor = Acceptor::new(&target, port).unwrap();
        let listeners = stage.reactor.enter(|| listen(&target));
        let listeners = Vec::from_iter(listeners.into_iter().chain([acceptor.listener().clone()]));
        let [subsystem, guarded] = [SUBSYSTEM, GUARDED].map(|name| {
            let subsystem = target.add_subsystem(name, &SubsystemOptions::new()).unwrap();
            listeners.iter().for_each(|listener| subsystem.add_listener(listener).unwrap());
            subsystem
        });
        subsystem.allow_any_host(true);
        guarded.allow_host_with_keys(HOST, &keys()).unwrap();

        let memory = || MallocDisk::new(BLOCK as u32, 2048).unwrap();
        let null = || NullDisk::new(BLOCK as u32, 2048);
        let add = |to: &Subsystem, (gate, disk), options: NamespaceOptions| {
            to.add_namespace_with(&disk, &options).unwrap();
            gate
        };
        let plain = NamespaceOptions::new;
        let ram = add(&subsystem, gated(memory(), |info| info.volatile_cache = true), plain());
        subsystem.add_namespace(&null_disk()).unwrap();
        let read_only = add(&subsystem, gated(null(), |info| info.read_only = true), plain());
        let hidden = add(&subsystem, gated(null(), |_| ()), plain().hidden(true));
        let secret = add(&guarded, gated(memory(), |_| ()), plain());
        Rc::new(Self {
            target,
            subsystem,
            guarded,
            acceptor,
            listeners,
            hoard: RefCell::default(),
            ram,
            read_only,
            hidden,
            secret,
        })
    }

    /// Where the real transport listens.
    pub(crate) fn address(&self) -> SocketAddr {
        self.listeners[0].address()
    }

    /// Call it on the reactor.
    pub(crate) fn line(&self) -> Line {
        Line::open(self.acceptor.admit(ADDRESS, ADDRESS).unwrap())
    }

    /// Does one thing that an operator, a disk or the clock might.
    pub(crate) fn disturb(&self, stage: &Stage, input: &mut Input<'_>) {
        let (subsystem, what, value) = (self.subsystem.clone(), input.below(9), input.u8());
        let nsid = [2, SPARE_NSID][usize::from(value % 2)];
        // A change may be refused, as when it has been made before.
        match what {
            0 => stage.pass(Duration::from_millis(u64::from(value).pow(2) * 2)),
            1 => self.ram.hold(true),
            2 => self.release(stage),
            3 => self.ram.fail_next(
                [IoError::Os(5), IoError::Os(28), IoError::TimedOut][usize::from(value % 3)],
            ),
            4 => {
                _ = subsystem.add_namespace_with(&null_disk(), &NamespaceOptions::new().nsid(nsid))
            }
            5 => stage.start(async move { subsystem.remove_namespace(nsid).await }),
            6 => stage.start(async move { subsystem.set_ana_group(nsid, value.into()).await }),
            8 => stage.reactor.enter(|| self.take_the_pool()),
            _ => {
                let states = [AnaState::Optimized, AnaState::NonOptimized, AnaState::Inaccessible];
                self.set_ana(stage, states[usize::from(value % 3)]);
            }
        }
        stage.settle();
    }

    pub(crate) fn set_ana(&self, stage: &Stage, state: AnaState) {
        let (subsystem, listener) = (self.subsystem.clone(), self.listeners[0].clone());
        stage.start(async move { subsystem.set_ana_state(&listener, None, state).await });
    }

    fn take_the_pool(&self) {
        let pool = reactor_runtime::pool();
        for len in [pool.max_len(), 256 * KIB, 32 * KIB, 4 * KIB] {
            self.hoard.borrow_mut().extend(std::iter::from_fn(|| pool.try_alloc(len).ok()));
        }
    }

    /// Gives back the pool, and lets the RAM disk finish what it has held back.
    pub(crate) fn release(&self, stage: &Stage) {
        stage.reactor.enter(|| self.hoard.take());
        self.ram.hold(false);
        stage.reactor.enter(|| self.ram.release());
    }

    /// The admin queue of a new, enabled controller, and the controller's number.
    pub(crate) fn admin(&self, stage: &Stage, connect: Connect<'_>) -> (Line, u16) {
        let line = stage.reactor.enter(|| self.line());
        let cntlid = line.succeed(stage, connect.command()).0.result() as u16;
        line.succeed(stage, Cmd::set(CC, ENABLED));
        (line, cntlid)
    }

    /// Call it when every host has hung up.
    pub(crate) fn check(&self, stage: &Stage) {
        self.release(stage);
        stage.until(|| true, || self.target.connection_count() == 0);
        assert_eq!((self.subsystem.controller_count(), self.guarded.controller_count()), (0, 0));

        let changed = |gate: &Gate| {
            gate.take_seen().iter().any(|(op, ..)| ![Op::Read, Op::Compare, Op::Flush].contains(op))
        };
        assert!(!changed(&self.read_only), "a read-only disk was written");
        assert!(
            self.hidden.take_seen().iter().all(|(op, ..)| *op == Op::Flush),
            "a hidden disk was used"
        );

        let (bystander, _) = self
            .admin(stage, Connect { host: "nqn.2026-12.com.example:bystander", ..Connect::ADMIN });
        bystander.succeed(stage, Cmd::identify(1, 0));
        drop(bystander);
        stage.until(|| true, || self.target.connection_count() == 0);
    }
}
