//! A target that keeps the keys that a host gives it, and tries them later.
//!
//! The host writes a buffer through one controller. Then it fills the same buffer with a secret and
//! writes it through another, where that command stays in flight while the first connection probes.

use std::net::SocketAddr;
use std::time::Duration;

use bdev_core::{Disk, DiskChannel};
use futures_lite::future::zip;
use nvme_host::Controller;
use nvme_spec::fabrics::FabricsType;
use nvme_spec::identify::{Cns, IdentifyController, IdentifyNamespace, LbaFormat};
use nvme_spec::rdma::ConnectAccept;
use nvme_spec::register::{Cap, Csts, Register};
use nvme_spec::{AdminOpcode, Command, Completion, SglKind, Status};
use nvmf_rdma::internal::{Peer, PeerListener, Remote, Verbs, connector_on};
use nvmf_rdma::{HostOptions, MemoryKeys};
use reactor_runtime::{Task, pool, spawn};
use zerocopy::{FromBytes, IntoBytes};

const LEN: usize = 4096;
const SECRET: u8 = 0x5e;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Probe {
    StaleRead,
    /// The target left it to the host to invalidate the key.
    StaleReadWithoutInvalidation,
    /// The key is of a command that read, and so let the target write.
    StaleWrite,
    /// The other connection's own key, while that is valid.
    BorrowedKey,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Finding {
    /// The device refused, and the connection ended.
    Refused,
    /// It reached only memory of the same connection.
    Contained,
    Reached,
}

pub(crate) async fn run<V: Verbs>(
    verbs: V,
    address: SocketAddr,
    keys: MemoryKeys,
) -> Vec<(Probe, Finding)> {
    use Probe::*;
    let listener = PeerListener::new(&verbs, address).expect("cannot listen");
    let mut findings = Vec::new();
    for probe in [StaleRead, StaleReadWithoutInvalidation, StaleWrite, BorrowedKey] {
        let first = Attachment::new(&verbs, address, keys, &listener).await;
        let second = Attachment::new(&verbs, address, keys, &listener).await;
        findings.push((probe, attempt(probe, &first, &second).await));
    }
    findings
}

async fn attempt<V: Verbs>(probe: Probe, first: &Attachment<V>, second: &Attachment<V>) -> Finding {
    let mut buf = pool().alloc(LEN).await.expect("the pool is empty");
    buf.fill(1);
    let answer = async {
        let command = next_command(&first.io).await.expect("no command came");
        respond(&first.io, &command, 0, probe != Probe::StaleReadWithoutInvalidation);
        place_of(&command)
    };
    let ((result, mut buf), stale) = match probe {
        Probe::StaleWrite => zip(first.channel.read(0, buf), answer).await,
        _ => zip(first.channel.write(0, buf), answer).await,
    };
    result.expect("the first command failed");

    buf.fill(SECRET);
    let probing = async {
        let command = next_command(&second.io).await.expect("no command came");
        let live = place_of(&command);
        let seen = match probe {
            Probe::StaleWrite => first.io.write(stale, &[2; LEN]).await.map(|()| Vec::new()),
            Probe::BorrowedKey => first.io.read(live, LEN as u32).await,
            _ => first.io.read(stale, LEN as u32).await,
        };
        // On iWARP a write completes before it has arrived, and a read does not.
        let seen = match seen {
            Ok(_) if probe == Probe::StaleWrite => first.io.read(stale, 1).await,
            seen => seen,
        };
        let written = second.io.read(live, LEN as u32).await.expect("a live key was refused");
        respond(&second.io, &command, 0, true);
        match seen {
            _ if written != [SECRET; LEN] => Finding::Reached,
            Ok(bytes) if bytes.contains(&SECRET) => Finding::Reached,
            Ok(_) => Finding::Contained,
            Err(_) => Finding::Refused,
        }
    };
    let ((result, _), finding) = zip(second.channel.write(0, buf), probing).await;
    result.expect("the other connection's command failed");
    finding
}

/// A controller of the host's, and the target's ends of its two queues.
struct Attachment<V: Verbs> {
    channel: DiskChannel,
    io: Peer<V>,
    _admin: Task<()>,
}

impl<V: Verbs> Attachment<V> {
    async fn new(
        verbs: &V,
        address: SocketAddr,
        keys: MemoryKeys,
        listener: &PeerListener<V>,
    ) -> Self {
        let accept = async || {
            let answer = ConnectAccept { crqsize: 32.into(), ..Default::default() };
            listener.accept(answer.as_bytes(), 32).await.expect("cannot accept")
        };
        let connector = connector_on(verbs.clone(), address, &HostOptions::new().memory_keys(keys));
        let options = nvme_host::Options::new().queue_depth(4).reconnect_for(Duration::ZERO);
        let connecting = spawn(async move {
            Controller::connect(connector, "nqn.2026-12.local.millrace:keys", &options).await
        });
        let _admin = spawn(serve_admin(accept().await));
        let controller = connecting.await;
        let namespace = controller.expect("cannot connect").namespace(1).expect("no namespace");
        let channel =
            Disk::new("remote", namespace).and_then(|disk| disk.channel()).expect("no disk");
        let io = accept().await;
        respond(&io, &next_command(&io).await.expect("no Connect came"), 0, true);
        Self { channel, io, _admin }
    }
}

async fn next_command<V: Verbs>(peer: &Peer<V>) -> Option<Command> {
    let (capsule, _) = peer.receive().await.ok()?;
    Some(Command::read_from_prefix(&capsule).ok()?.0)
}

fn place_of(command: &Command) -> Remote {
    Remote { address: command.dptr.address.get(), key: command.dptr.key().expect("it has no key") }
}

fn respond<V: Verbs>(peer: &Peer<V>, command: &Command, result: u64, invalidate: bool) {
    let key =
        command.dptr.key().filter(|_| invalidate && command.dptr.kind == SglKind::KEYED_INVALIDATE);
    peer.send(
        Completion::new(command.cid.get(), Status::SUCCESS).with_result(result).as_bytes(),
        key,
    );
    peer.post();
}

/// The least that a host takes for a controller with one namespace.
async fn serve_admin<V: Verbs>(peer: Peer<V>) {
    while let Some(command) = next_command(&peer).await {
        let mut result = 0;
        if command.fabrics_type() == Some(FabricsType::PROPERTY_GET) {
            result = match command.property_register() {
                Register::CAP => Cap::new().with_mqes_z(31).with_css_nvm(true).into_bits(),
                _ => Csts::new().with_rdy(true).into_bits().into(),
            };
        } else if command.admin_opcode() == AdminOpcode::IDENTIFY {
            let controller =
                IdentifyController { ioccsz: 4.into(), nn: 1.into(), ..Default::default() };
            let mut namespace =
                IdentifyNamespace { nsze: 8.into(), ncap: 8.into(), ..Default::default() };
            namespace.lbaf[0] = LbaFormat::new(12);
            let mut data = match command.cns() {
                Cns::CONTROLLER => controller.as_bytes().to_vec(),
                Cns::NAMESPACE => namespace.as_bytes().to_vec(),
                Cns::ACTIVE_NAMESPACES => vec![1],
                _ => Vec::new(),
            };
            data.resize(4096, 0);
            peer.write(place_of(&command), &data).await.expect("Identify's key was refused");
        }
        respond(&peer, &command, result, true);
    }
}
