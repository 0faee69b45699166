//! A target that does as a test tells it, and panics at anything that a host must not send.
//!
//! It frames PDUs without `wire`, so that a mistake there cannot cancel out.

mod auth;
mod commands;

use std::collections::{BTreeMap, HashMap, VecDeque};

use crc32c::crc32c;
use nvme_spec::identify::{IdentifyController, IdentifyNamespace, NvmController};
use nvme_spec::tcp::{
    CapsuleCmd, CapsuleResp, CommonHeader, DataHeader, Framing, IcReq, IcResp, PduType, R2t,
    TermReq, flags,
};
use nvme_spec::{Command, Completion, Direction, SglKind, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) use self::commands::{BLOCK, BLOCKS, SUBSYSTEM};
use super::pipe::{HostEnd, Listener, Pipe};

const TTAG: u16 = 0x7a6;

pub(super) struct MockNamespace {
    pub(super) id: Box<IdentifyNamespace>,
    pub(super) uuid: [u8; 16],
    pub(super) bytes: Vec<u8>,
}

/// The target's end of a connection.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) pipe: Pipe,
    pub(super) framing: Framing,
    /// The controller and the queue, once it is connected.
    pub(super) queue: Option<(u16, u16)>,
    pub(super) depth: u16,
    pub(super) h2c: Vec<DataHeader>,
    pub(super) terminations: Vec<TermReq>,
    verifier: Option<nvme_auth::internal::Verifier>,
    /// Writes that wait for data: what has come, and where the open R2T ends.
    gathering: HashMap<u16, (Command, Vec<u8>, usize)>,
}

impl Peer {
    pub(super) fn host_end(&self) -> HostEnd {
        self.pipe.wires().host
    }

    pub(super) fn is_open(&self) -> bool {
        self.host_end() == HostEnd::Open && !self.pipe.wires().target_closed
    }

    pub(super) fn hang_up(&self) {
        self.pipe.signal(|wires| wires.target_closed = true);
    }

    pub(super) fn send_raw(&self, bytes: &[u8]) {
        self.pipe.signal(|wires| wires.to_host.extend(bytes));
    }

    pub(super) fn send(&self, header: &(impl IntoBytes + Immutable), data: &[u8]) {
        self.send_raw(&encode(header, data));
    }

    pub(super) fn respond(&self, completion: Completion) {
        self.send(&CapsuleResp::new(self.framing, completion), &[]);
    }

    pub(super) fn c2h(&self, cid: u16, offset: usize, data: &[u8], flags: u8) -> Vec<u8> {
        encode(&DataHeader::c2h(self.framing, cid, offset as u32, data.len() as u32, flags), data)
    }

    /// The next whole PDU's header and data.
    fn take_pdu(&self, alignment: usize) -> Option<(Vec<u8>, Vec<u8>)> {
        let input = &mut self.pipe.wires().to_target;
        let (common, _) = CommonHeader::read_from_prefix(input).ok()?;
        let pdu = input.get(..common.plen.get() as usize)?.to_vec();
        input.drain(..pdu.len());
        let (header, mut rest) = pdu.split_at(common.hlen.into());
        if matches!(common.pdu_type, PduType::IC_REQ | PduType::H2C_TERM_REQ) {
            return Some((header.into(), rest.into()));
        }
        assert_eq!(common.flags & flags::HDGST != 0, self.framing.header_digest());
        if self.framing.header_digest() {
            assert_eq!(rest.split_off(..4).unwrap(), crc32c(header).to_le_bytes());
        }
        if !rest.is_empty() {
            assert_eq!(usize::from(common.pdo) % alignment, 0, "the data must honour CPDA");
            assert_eq!(common.flags & flags::DDGST != 0, self.framing.data_digest());
            rest = &pdu[common.pdo.into()..];
            if self.framing.data_digest() {
                let digest = rest.split_off(rest.len() - 4..).unwrap();
                assert_eq!(digest, crc32c(rest).to_le_bytes());
            }
        }
        Some((header.into(), rest.into()))
    }
}

/// A PDU's bytes, with the digests that its flags call for.
pub(super) fn encode(header: &(impl IntoBytes + Immutable), data: &[u8]) -> Vec<u8> {
    let mut pdu = header.as_bytes().to_vec();
    let flags = pdu[1];
    if flags & flags::HDGST != 0 {
        pdu.extend(crc32c(&pdu).to_le_bytes());
    }
    pdu.extend(data);
    if flags & flags::DDGST != 0 {
        pdu.extend(crc32c(data).to_le_bytes());
    }
    pdu
}

#[derive(Default)]
pub(super) struct Target {
    pub(super) listener: Listener,
    pub(super) peers: Vec<Peer>,

    pub(super) id: Box<IdentifyController>,
    pub(super) limits: Box<NvmController>,
    pub(super) namespaces: BTreeMap<u32, MockNamespace>,
    pub(super) mqes_z: u16,
    pub(super) queues: u16,
    pub(super) maxh2cdata: u32,
    pub(super) cpda_z: u8,
    /// The most that one R2T asks for.
    pub(super) r2t_len: usize,
    pub(super) trickle: Option<(usize, u64)>,
    /// Sent in place of the ICResp.
    pub(super) greeting: Option<Vec<u8>>,
    pub(super) auth: auth::Authentication,
    pub(super) refuse_host: bool,
    pub(super) refuse_io_queues: bool,
    /// An I/O queue's Connect closes every connection.
    pub(super) crash_on_io_queues: bool,
    /// Namespace 1 changes again whenever the host has read of its last change.
    pub(super) restless: bool,
    /// The next reading of the changed namespaces empties the list and fails. Then this one changes.
    pub(super) spoil_changed_list: Option<u32>,
    pub(super) never_ready: bool,
    pub(super) ignore_keep_alive: bool,
    /// I/O commands go to `held` with their capsule's data, and are not acted on.
    pub(super) hold: bool,
    pub(super) held: Vec<(usize, Command, Vec<u8>)>,
    /// The next I/O commands fail with these.
    pub(super) failures: VecDeque<Status>,
    /// The state of its one ANA group, if it reports that.
    pub(super) ana: Option<u8>,
    /// It still has the controllers whose connections have closed.
    pub(super) lingers: bool,
    /// The discovery log's subsystems, and what they become after each read of records.
    pub(super) records: Vec<String>,
    pub(super) next_records: VecDeque<Vec<String>>,

    /// Every I/O command, and the peer that it came by.
    pub(super) seen: Vec<(usize, Command)>,
    pub(super) associations: u16,
    pub(super) keep_alives: usize,
    /// How often it has been asked for a queue on an earlier controller.
    pub(super) probes: usize,
    pub(super) ana_reads: usize,
    /// For each shutdown, how many I/O queues were still open.
    pub(super) shutdowns: Vec<usize>,
    pub(super) kato_ms: u32,
    genctr: u64,
    csts: u32,
    event_request: Option<(usize, u16)>,
    changed: Vec<u32>,
    ana_changed: bool,
}

impl Target {
    pub(super) fn open_io_peers(&self) -> Vec<usize> {
        let is_io = |peer: &Peer| peer.is_open() && peer.queue.is_some_and(|(_, qid)| qid != 0);
        (0..self.peers.len()).filter(|&index| is_io(&self.peers[index])).collect()
    }

    /// The latest I/O connection.
    pub(super) fn io_peer(&self) -> &Peer {
        &self.peers[*self.open_io_peers().last().expect("an I/O queue is open")]
    }

    pub(super) fn go_down(&mut self) {
        *self.listener.lock().unwrap() = None;
        self.peers.iter().for_each(Peer::hang_up);
        self.held.clear();
    }

    pub(super) fn come_up(&mut self) {
        *self.listener.lock().unwrap() = Some(Vec::new());
    }

    /// Acts on the held commands of connections that are still open, and holds no more.
    pub(super) fn release(&mut self) {
        self.hold = false;
        for (peer, command, data) in std::mem::take(&mut self.held) {
            if self.peers[peer].is_open() {
                self.gather(peer, command, data);
            }
        }
    }

    /// Says whether anything had come.
    pub(super) fn step(&mut self) -> bool {
        let new = self.listener.lock().unwrap().as_mut().map(std::mem::take).unwrap_or_default();
        for pipe in new {
            pipe.wires().trickle =
                self.trickle.map(|(most, seed)| (most, fastrand::Rng::with_seed(seed)));
            self.peers.push(Peer { pipe, ..Peer::default() });
        }
        let (alignment, mut worked) = ((usize::from(self.cpda_z) + 1) * 4, false);
        for peer in 0..self.peers.len() {
            while self.peers[peer].is_open()
                && let Some((header, data)) = self.peers[peer].take_pdu(alignment)
            {
                self.receive(peer, &header, data);
                worked = true;
            }
        }
        worked
    }

    fn receive(&mut self, index: usize, header: &[u8], data: Vec<u8>) {
        let peer = &mut self.peers[index];
        match PduType(header[0]) {
            PduType::IC_REQ => {
                let digests = IcReq::ref_from_bytes(header).unwrap().dgst;
                let response =
                    IcResp { cpda_z: self.cpda_z, ..IcResp::new(digests, self.maxh2cdata) };
                peer.framing = Framing::new(digests, 0).unwrap();
                peer.send_raw(self.greeting.as_deref().unwrap_or(response.as_bytes()));
            }
            PduType::H2C_TERM_REQ => {
                peer.terminations.push(TermReq::read_from_bytes(header).unwrap())
            }
            PduType::CAPSULE_CMD => {
                let command = CapsuleCmd::ref_from_bytes(header).unwrap().command;
                let inline = command.dptr.kind == SglKind::IN_CAPSULE;
                assert!(inline || command.dptr.kind == SglKind::TRANSPORT);
                assert_eq!(data.len(), if inline { command.dptr.length() as usize } else { 0 });
                if command.is_authentication() {
                    return self.authenticate(index, command, &data);
                }
                if peer.queue.is_none_or(|(_, qid)| qid == 0) {
                    return self.admin(index, command, &data);
                }
                assert!(data.is_empty() || self.id.icdoff == 0, "the data must honour ICDOFF");
                assert!(Command::SIZE + data.len() <= self.id.ioccsz.get() as usize * 16);
                self.seen.push((index, command));
                match self.failures.pop_front() {
                    Some(status) => peer.respond(Completion::new(command.cid.get(), status)),
                    None if self.hold => self.held.push((index, command, data)),
                    None => self.gather(index, command, data),
                }
            }
            PduType::H2C_DATA => {
                let pdu = DataHeader::read_from_bytes(header).unwrap();
                peer.h2c.push(pdu);
                let Some((_, so_far, end)) = peer.gathering.get_mut(&pdu.cccid.get()) else {
                    return;
                };
                assert_eq!((pdu.ttag.get(), pdu.datao.get() as usize), (TTAG, so_far.len()));
                assert_eq!(pdu.datal.get() as usize, data.len());
                assert!(pdu.datal.get() <= self.maxh2cdata);
                so_far.extend(data);
                assert_eq!(pdu.header.flags & flags::LAST_PDU != 0, so_far.len() == *end);
                if so_far.len() == *end {
                    let (command, data, _) = peer.gathering.remove(&pdu.cccid.get()).unwrap();
                    self.gather(index, command, data);
                }
            }
            other => panic!("a host sent {other:?}"),
        }
    }

    /// Asks for more of an I/O command's data, or executes it.
    fn gather(&mut self, index: usize, command: Command, data: Vec<u8>) {
        let (peer, cid) = (&mut self.peers[index], command.cid.get());
        let missing = command.dptr.length() as usize - data.len();
        if command.direction() == Direction::HostToController && missing > 0 {
            let (start, len) = (data.len(), missing.min(self.r2t_len));
            peer.send(&R2t::new(peer.framing, cid, TTAG, start as u32, len as u32), &[]);
            peer.gathering.insert(cid, (command, data, start + len));
            return;
        }
        let outcome = self.execute(&command, &data);
        let peer = &self.peers[index];
        match outcome {
            Ok(data) if !data.is_empty() => {
                peer.send_raw(&peer.c2h(cid, 0, &data, flags::LAST_PDU | flags::SUCCESS));
            }
            outcome => peer.respond(Completion::new(cid, outcome.err().unwrap_or_default())),
        }
    }
}
