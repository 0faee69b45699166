//! The real host, and a target whose private data, responses and use of keys are edited.

use std::future::poll_fn;
use std::rc::Rc;

use futures_lite::future::or;
use nvme_spec::{Command, Direction, Sgl, SglKind};
use nvmf_rdma::internal::{Failure, Peer, PeerListener, Remote, Sim, connector_on};
use nvmf_rdma::{HostOptions, MemoryKeys};
use zerocopy::{FromBytes, IntoBytes};

use super::ADDRESS;
use crate::edit::Editor;
use crate::input::{Input, Seed};
use crate::rig::host::{self, EVERYTHING, Visit};
use crate::rig::line::{Line, Reply};
use crate::rig::server::Server;
use crate::rig::stage::Stage;
use crate::rig::{SUBSYSTEM, le};

const PRIVATE_DATA: u8 = 0;
const RESPONSE: u8 = 1;
/// The key that a response invalidates, or zero for none.
const INVALIDATION: u8 = 2;
/// The address and the key of a transfer.
const TRANSFER: u8 = 3;

pub(super) fn run(stage: &Stage, sim: &Sim, has_arena: bool, input: &mut Input<'_>) {
    let steps = input.flags();
    let editor = Rc::new(Editor::new(input, 4));
    let server = Server::new(stage, |_| None);
    let listener = stage.reactor.enter(|| PeerListener::new(sim, ADDRESS)).unwrap();
    stage.start(accept_all(listener, server.clone(), editor.clone()));
    let keys = if has_arena { MemoryKeys::Arena } else { MemoryKeys::Automatic };
    let connector = connector_on(sim.clone(), ADDRESS, &HostOptions::new().memory_keys(keys));
    Visit { stage, server: &server, editor: &editor, connector, steps }
        .run(SUBSYSTEM, host::options());
    server.check(stage);
}

async fn accept_all(listener: PeerListener<Sim>, server: Rc<Server>, editor: Rc<Editor>) {
    loop {
        let mut private_data = vec![0; 32];
        private_data[2] = 32;
        editor.edit(PRIVATE_DATA, &mut private_data);
        if let Ok(peer) = listener.accept(&private_data, 32).await {
            reactor_runtime::spawn(serve(peer, server.line(), editor.clone())).detach();
        }
    }
}

enum Arrival {
    Capsule(Vec<u8>),
    Reply(Option<Reply>),
}

async fn serve(peer: Peer<Sim>, line: Line, editor: Rc<Editor>) -> Result<(), Failure> {
    let remote = |sgl: &Sgl| {
        let mut both = [sgl.address.as_bytes(), &sgl.key().unwrap().to_le_bytes()].concat();
        editor.edit_in_place(TRANSFER, &mut both);
        Remote { address: le(&both, 0, 8), key: le(&both, 8, 4) as u32 }
    };
    // By identifier. The line has its own use for the data pointer.
    let mut pointers = std::collections::HashMap::new();
    loop {
        peer.post();
        let capsule = async { peer.receive().await.map(|(capsule, _)| Arrival::Capsule(capsule)) };
        let reply = async { Ok(Arrival::Reply(poll_fn(|cx| line.poll_reply(cx)).await)) };
        match or(capsule, reply).await? {
            Arrival::Capsule(capsule) => {
                let (command, in_capsule) = Command::read_from_prefix(&capsule).unwrap();
                let (sgl, len) = (command.dptr, command.dptr.length());
                let data = match command.direction() {
                    Direction::HostToController if sgl.key().is_some() && len > 0 => {
                        peer.read(remote(&sgl), len).await?
                    }
                    _ => in_capsule.into(),
                };
                pointers.insert(command.cid.get(), sgl);
                line.forward(command, len as usize, data);
            }
            Arrival::Reply(None) => return Ok(()),
            Arrival::Reply(Some(Reply { completion, data, .. })) => {
                let sgl = pointers[&completion.cid.get()];
                if !data.is_empty() && sgl.key().is_some() {
                    peer.write(remote(&sgl), &data).await?;
                }
                let key = sgl.key().filter(|_| sgl.kind == SglKind::KEYED_INVALIDATE);
                let (mut key, mut response) =
                    (key.unwrap_or(0).to_le_bytes(), completion.as_bytes().to_vec());
                editor.edit_in_place(INVALIDATION, &mut key);
                for _ in 0..editor.edit(RESPONSE, &mut response) {
                    peer.send(&response, Some(u32::from_le_bytes(key)).filter(|&key| key != 0));
                }
            }
        }
    }
}

pub(super) fn seeds() -> Vec<Seed> {
    vec![
        Seed::new(&[0b1, EVERYTHING]).fields(PRIVATE_DATA, &[(0, 4)]),
        Seed::new(&[0b1, 0]).fields(RESPONSE, &[(12, 4)]).fields(INVALIDATION, &[(0, 4)]),
        Seed::new(&[0b1111, 0]).fields(RESPONSE, &[(0, 16)]).fields(TRANSFER, &[(0, 12)]),
    ]
}
