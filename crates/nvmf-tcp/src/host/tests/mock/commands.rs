//! What the mock target does with each command.

use nvme_spec::discovery::{DiscoveryEntry, DiscoveryHeader, SubsystemType, TransportType};
use nvme_spec::event::AsyncEvent;
use nvme_spec::fabrics::{Connect, ConnectData, FabricsType, InvalidParameter};
use nvme_spec::feature::FeatureId;
use nvme_spec::identify::{
    Cns, IdentifyNamespace, LbaFormat, NamespaceList, cmic, oaes, oncs, vwc,
};
use nvme_spec::log::LogId;
use nvme_spec::register::{Cap, Cc, Csts, Register, Shutdown, ShutdownStatus, Version};
use nvme_spec::tcp::flags;
use nvme_spec::{AdminOpcode, Command, Completion, DsmRange, Nqn, Nsid, NvmOpcode, Status, ascii};
use zerocopy::{FromBytes, IntoBytes};

use super::{MockNamespace, Peer, Target};

pub(in super::super) const SUBSYSTEM: &str = "nqn.2026-01.com.example:mock";
pub(in super::super) const BLOCK: usize = 512;
pub(in super::super) const BLOCKS: u64 = 4096;

impl MockNamespace {
    pub(in super::super) fn new(name: u8) -> Self {
        let mut id = Box::new(IdentifyNamespace { nsze: BLOCKS.into(), ..Default::default() });
        id.lbaf[0] = LbaFormat::new(BLOCK.ilog2() as u8);
        Self { id, uuid: [name; 16], bytes: vec![0; BLOCK * BLOCKS as usize] }
    }
}

impl Target {
    /// One namespace, 128 KiB transfers, and 4 KiB in a capsule.
    pub(in super::super) fn new() -> Self {
        let mut target = Self {
            mqes_z: 127,
            queues: 8,
            maxh2cdata: 1 << 17,
            r2t_len: 1 << 17,
            ..Self::default()
        };
        let id = &mut *target.id;
        (id.sn, id.mn, id.fr) = (ascii::pad("S1"), ascii::pad("Mock target"), ascii::pad("1.0"));
        (id.mdts, id.vwc, id.kas, id.ioccsz) = (5, vwc::PRESENT, 1.into(), 260.into());
        id.ver.set(Version::V2_0.into());
        id.oaes.set(oaes::NAMESPACE_ATTRIBUTE);
        id.oncs.set(oncs::COMPARE | oncs::DATASET_MANAGEMENT | oncs::WRITE_ZEROES);
        target.namespaces.insert(1, MockNamespace::new(1));
        target.come_up();
        target
    }

    /// Tells the host that a namespace has changed.
    pub(in super::super) fn announce(&mut self, nsid: u32) {
        self.changed.push(nsid);
        self.deliver_event();
    }

    /// Reports ANA from the next association on, and tells the host of the state.
    pub(in super::super) fn set_ana(&mut self, state: u8) {
        self.id.cmic |= cmic::ANA_REPORTING;
        (self.id.nanagrpid, self.id.mnan, self.id.anatt) = (1.into(), 8.into(), 10);
        self.id.oaes.set(oaes::NAMESPACE_ATTRIBUTE | oaes::ANA_CHANGE);
        self.ana_changed = self.ana.replace(state).is_some();
        self.deliver_event();
    }

    fn deliver_event(&mut self) {
        const ANA_CHANGED: u64 = 0x000c_0302;
        let is_due = !self.changed.is_empty() || self.ana_changed;
        if let Some((peer, cid)) = self.event_request.take_if(|_| is_due) {
            let event = match std::mem::take(&mut self.ana_changed) {
                true => ANA_CHANGED,
                false => AsyncEvent::NAMESPACE_CHANGED.into_bits().into(),
            };
            self.peers[peer].respond(Completion::new(cid, Status::SUCCESS).with_result(event));
        }
    }

    pub(super) fn admin(&mut self, peer: usize, command: Command, data: &[u8]) {
        let cid = command.cid.get();
        let (mut status, mut result, mut reply) = (Status::SUCCESS, 0, Ok(Vec::new()));
        match (command.admin_opcode(), command.fabrics_type()) {
            (_, Some(FabricsType::CONNECT))
                if self.crash_on_io_queues && Connect::from(command).qid != 0 =>
            {
                return self.peers.iter().for_each(Peer::hang_up);
            }
            (_, Some(FabricsType::CONNECT)) => (status, result) = self.connect(peer, command, data),
            (_, Some(FabricsType::PROPERTY_GET)) => {
                result = match command.property_register() {
                    Register::CAP => Cap::new().with_mqes_z(self.mqes_z).with_css_nvm(true).into(),
                    _ => self.csts.into(),
                }
            }
            (_, Some(_)) => {
                let cc = Cc::from_bits(command.property_value() as u32);
                let mut csts = Csts::new().with_rdy(cc.en() && !self.never_ready);
                if cc.shn() == Shutdown::NORMAL {
                    self.shutdowns.push(self.open_io_peers().len());
                    csts.set_shst(ShutdownStatus::COMPLETE);
                }
                self.csts = csts.into();
            }
            (AdminOpcode::IDENTIFY, _) => reply = self.identify(&command),
            (AdminOpcode::GET_LOG_PAGE, _) => reply = self.log(&command),
            (AdminOpcode::SET_FEATURES, _)
                if command.feature_id() == FeatureId::NUMBER_OF_QUEUES =>
            {
                result = u64::from(self.queues - 1) * 0x1_0001;
            }
            (AdminOpcode::SET_FEATURES, _) => {}
            (AdminOpcode::KEEP_ALIVE, _) if self.ignore_keep_alive => return,
            (AdminOpcode::KEEP_ALIVE, _) => self.keep_alives += 1,
            (AdminOpcode::ASYNC_EVENT_REQUEST, _) => {
                self.event_request = Some((peer, cid));
                return self.deliver_event();
            }
            (other, _) => panic!("a host sent {other:?}"),
        }
        let peer = &self.peers[peer];
        match reply {
            Ok(mut data) if command.dptr.length() > 0 && !command.is_fabrics() => {
                data.resize(command.dptr.length() as usize, 0);
                peer.send_raw(&peer.c2h(cid, 0, &data, flags::LAST_PDU));
            }
            Ok(_) => {}
            Err(Status::TRANSIENT_TRANSPORT_ERROR) => status = Status::TRANSIENT_TRANSPORT_ERROR,
            Err(failure) => status = failure.with_dnr(),
        }
        peer.respond(Completion::new(cid, status).with_result(result));
    }

    fn connect(&mut self, index: usize, command: Command, data: &[u8]) -> (Status, u64) {
        let (command, data) = (Connect::from(command), ConnectData::ref_from_bytes(data).unwrap());
        let (subsystem, qid) = (Nqn::from_wire(&data.subnqn).unwrap(), command.qid.get());
        if !subsystem.is_discovery() && subsystem.as_str() != SUBSYSTEM {
            let parameter = InvalidParameter::SUBNQN.into_bits().into();
            return (Status::CONNECT_INVALID_PARAMETERS.with_dnr(), parameter);
        } else if self.refuse_host {
            return (Status::CONNECT_INVALID_HOST.with_dnr(), 0);
        } else if qid == 0 {
            self.associations += 1;
            (self.csts, self.kato_ms, self.event_request) = (0, command.kato.get(), None);
        } else if qid > self.queues && data.cntlid.get() < self.associations {
            self.probes += 1;
            let fault = if self.lingers { InvalidParameter::QID } else { InvalidParameter::CNTLID };
            return (Status::CONNECT_INVALID_PARAMETERS.with_dnr(), fault.into_bits().into());
        } else if self.refuse_io_queues {
            return (Status::CONNECT_CONTROLLER_BUSY, 0);
        } else {
            assert_eq!(data.cntlid.get(), self.associations);
            assert!(qid <= self.queues && command.sqsize_z.get() <= self.mqes_z);
        }
        let queue = Some((self.associations, qid));
        assert!(self.peers.iter().all(|peer| peer.queue != queue), "queue {qid} was used before");
        (self.peers[index].queue, self.peers[index].depth) = (queue, command.sqsize_z.get());
        let asks = self.auth.keys.is_some() && (qid == 0 || !self.auth.trusts_io_queues);
        (Status::SUCCESS, u64::from(self.associations) | u64::from(asks) << 17)
    }

    fn identify(&mut self, command: &Command) -> Result<Vec<u8>, Status> {
        let nsid = command.nsid().0;
        let namespace = self.namespaces.get(&nsid).ok_or(Status::INVALID_NAMESPACE);
        Ok(match command.cns() {
            Cns::CONTROLLER => {
                self.id.cntlid.set(self.associations);
                self.id.as_bytes().into()
            }
            Cns::COMMAND_SET_CONTROLLER => self.limits.as_bytes().into(),
            Cns::ACTIVE_NAMESPACES => {
                let above = self.namespaces.range(nsid + 1..).map(|(&nsid, _)| Nsid(nsid));
                NamespaceList::new(above).as_bytes().into()
            }
            Cns::NAMESPACE => namespace?.id.as_bytes().into(),
            Cns::NAMESPACE_DESCRIPTORS => [&[3, 16, 0, 0][..], &namespace?.uuid].concat(),
            other => panic!("a host asked for {other:?}"),
        })
    }

    fn log(&mut self, command: &Command) -> Result<Vec<u8>, Status> {
        if command.log_id() == LogId::CHANGED_NAMESPACES {
            let list = NamespaceList::new(self.changed.drain(..).map(Nsid));
            self.changed.extend(self.restless.then_some(1));
            if let Some(next) = self.spoil_changed_list.take() {
                self.changed.push(next);
                return Err(Status::TRANSIENT_TRANSPORT_ERROR);
            }
            return Ok(list.as_bytes().into());
        }
        if command.log_id() == LogId::ANA {
            assert_eq!((command.log_offset(), command.log_len(), command.rae()), (0, 80, false));
            self.ana_reads += 1;
            let mut log = vec![0; 48];
            (log[8], log[16], log[20]) = (1, 1, self.namespaces.len() as u8);
            log[32] = self.ana.ok_or(Status::INTERNAL_ERROR)?;
            log.extend(self.namespaces.keys().flat_map(|nsid| nsid.to_le_bytes()));
            return Ok(log);
        }
        let (genctr, numrec) = (self.genctr.into(), (self.records.len() as u64).into());
        let mut log = DiscoveryHeader { genctr, numrec, ..Default::default() }.as_bytes().to_vec();
        for name in &self.records {
            let nqn = Nqn::lenient(name).unwrap();
            let own = nqn.is_discovery();
            let entry = DiscoveryEntry {
                trtype: TransportType::TCP,
                subtype: if own { SubsystemType::CURRENT_DISCOVERY } else { SubsystemType::NVM },
                subnqn: nqn.to_wire(),
                traddr: ascii::pad("::1"),
                trsvcid: ascii::pad("4420"),
                ..Default::default()
            };
            log.extend(entry.as_bytes());
        }
        let offset = command.log_offset() as usize;
        if offset > 0
            && let Some(records) = self.next_records.pop_front()
        {
            (self.records, self.genctr) = (records, self.genctr + 1);
        }
        Ok(log.get(offset..).ok_or(Status::INVALID_FIELD)?.into())
    }

    /// Runs an I/O command, and returns what it reads.
    pub(super) fn execute(&mut self, command: &Command, data: &[u8]) -> Result<Vec<u8>, Status> {
        let namespace = self.namespaces.get_mut(&command.nsid().0);
        let bytes = &mut namespace.ok_or(Status::INVALID_NAMESPACE.with_dnr())?.bytes;
        let (lba, blocks) = match command.nvm_opcode() {
            NvmOpcode::FLUSH => return Ok(Vec::new()),
            NvmOpcode::DATASET_MANAGEMENT => {
                let range = DsmRange::ref_from_bytes(data).unwrap();
                assert!(command.dsm_deallocate() && command.dsm_ranges() == 1);
                assert!(self.limits.dmrsl == 0 || range.nlb.get() <= self.limits.dmrsl.get());
                (range.slba.get(), range.nlb.get())
            }
            _ => (command.slba(), command.blocks()),
        };
        let stored = &mut bytes[lba as usize * BLOCK..][..blocks as usize * BLOCK];
        assert!(command.dptr.length() <= 4096 << self.id.mdts);
        match command.nvm_opcode() {
            NvmOpcode::READ => return Ok(stored.into()),
            NvmOpcode::WRITE => stored.copy_from_slice(data),
            NvmOpcode::COMPARE if stored != data => return Err(Status::COMPARE_FAILURE),
            NvmOpcode::COMPARE => {}
            _ => stored.fill(0),
        }
        Ok(Vec::new())
    }
}
