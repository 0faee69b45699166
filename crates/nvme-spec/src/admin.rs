//! Admin commands.

use crate::command::{join, set_flag, split};
use crate::feature::{FeatureId, Select};
use crate::identify::{Cns, Csi};
use crate::log::LogId;
use crate::{Command, Nsid};

open_enum! {
    /// The opcode of a command on the admin queue.
    pub enum AdminOpcode {
        DELETE_IO_SQ = 0x00,
        CREATE_IO_SQ = 0x01,
        GET_LOG_PAGE = 0x02,
        DELETE_IO_CQ = 0x04,
        CREATE_IO_CQ = 0x05,
        IDENTIFY = 0x06,
        ABORT = 0x08,
        SET_FEATURES = 0x09,
        GET_FEATURES = 0x0a,
        ASYNC_EVENT_REQUEST = 0x0c,
        NAMESPACE_MANAGEMENT = 0x0d,
        FIRMWARE_COMMIT = 0x10,
        FIRMWARE_DOWNLOAD = 0x11,
        DEVICE_SELF_TEST = 0x14,
        NAMESPACE_ATTACHMENT = 0x15,
        KEEP_ALIVE = 0x18,
        DOORBELL_BUFFER_CONFIG = 0x7c,
        FABRICS = 0x7f,
        FORMAT_NVM = 0x80,
        SECURITY_SEND = 0x81,
        SECURITY_RECEIVE = 0x82,
        SANITIZE = 0x84,
    }
}

const CDW10_RAE: u32 = 1 << 15;
const CDW10_SV: u32 = 1 << 31;
const CDW14_OT: u32 = 1 << 23;

impl Command {
    /// The opcode, for a command on the admin queue.
    #[inline]
    pub fn admin_opcode(&self) -> AdminOpcode {
        AdminOpcode(self.opcode)
    }

    /// Identify, for the NVM command set where `cns` depends on one.
    pub fn identify(cns: Cns, nsid: Nsid) -> Self {
        Self { cdw10: u32::from(cns.0).into(), ..Self::new(AdminOpcode::IDENTIFY.0, nsid) }
    }

    /// The structure that an Identify asks for.
    pub fn cns(&self) -> Cns {
        Cns(self.cdw10.get() as u8)
    }

    /// The command set that an Identify asks about.
    pub fn identify_csi(&self) -> Csi {
        Csi((self.cdw11.get() >> 24) as u8)
    }

    /// Get Log Page, for `numd_z + 1` dwords from byte `offset`.
    pub fn get_log_page(lid: LogId, nsid: Nsid, offset: u64, numd_z: u32) -> Self {
        let (cdw12, cdw13) = split(offset);
        Self {
            cdw10: (u32::from(lid.0) | (numd_z << 16)).into(),
            cdw11: (numd_z >> 16).into(),
            cdw12,
            cdw13,
            ..Self::new(AdminOpcode::GET_LOG_PAGE.0, nsid)
        }
    }

    /// The log that a Get Log Page asks for.
    pub fn log_id(&self) -> LogId {
        LogId(self.cdw10.get() as u8)
    }

    /// The log specific parameter (LSP).
    pub fn log_specific(&self) -> u8 {
        (self.cdw10.get() >> 8) as u8 & 0x7f
    }

    /// The bytes that a Get Log Page asks for, from 4 to 16 GiB.
    pub fn log_len(&self) -> u64 {
        let numd_z = (self.cdw10.get() >> 16) | (self.cdw11.get() << 16);
        (u64::from(numd_z) + 1) * 4
    }

    /// Where in the log to start: a byte offset, unless [`Self::log_offset_is_index`].
    pub fn log_offset(&self) -> u64 {
        join(self.cdw12, self.cdw13)
    }

    /// Whether the offset counts entries (OT).
    pub fn log_offset_is_index(&self) -> bool {
        self.cdw14.get() & CDW14_OT != 0
    }

    /// Retain Asynchronous Event: reading the log does not re-arm its event.
    pub fn rae(&self) -> bool {
        self.cdw10.get() & CDW10_RAE != 0
    }

    /// Sets Retain Asynchronous Event on a Get Log Page.
    #[must_use]
    pub fn with_rae(mut self, rae: bool) -> Self {
        set_flag(&mut self.cdw10, CDW10_RAE, rae);
        self
    }

    /// Get Features. The value comes back in the completion's dword 0.
    pub fn get_features(fid: FeatureId, select: Select) -> Self {
        Self {
            cdw10: (u32::from(fid.0) | (u32::from(select.0 & 0b111) << 8)).into(),
            ..Self::new(AdminOpcode::GET_FEATURES.0, Nsid::NONE)
        }
    }

    /// Set Features, with `value` in dword 11.
    pub fn set_features(fid: FeatureId, value: u32) -> Self {
        Self {
            cdw10: u32::from(fid.0).into(),
            cdw11: value.into(),
            ..Self::new(AdminOpcode::SET_FEATURES.0, Nsid::NONE)
        }
    }

    /// The feature that a Get or Set Features names.
    pub fn feature_id(&self) -> FeatureId {
        FeatureId(self.cdw10.get() as u8)
    }

    /// Which of a feature's values a Get Features asks for (SEL).
    pub fn feature_select(&self) -> Select {
        Select((self.cdw10.get() >> 8) as u8 & 0b111)
    }

    /// Whether a Set Features asks for its value to outlast a reset (SV).
    pub fn feature_save(&self) -> bool {
        self.cdw10.get() & CDW10_SV != 0
    }

    /// Asks for a Set Features' value to outlast a reset.
    #[must_use]
    pub fn with_feature_save(mut self, save: bool) -> Self {
        set_flag(&mut self.cdw10, CDW10_SV, save);
        self
    }

    /// Abort command `cid` on queue `sqid`. Bit 0 of the result is set if it was *not* aborted.
    pub fn abort(sqid: u16, cid: u16) -> Self {
        Self {
            cdw10: (u32::from(sqid) | (u32::from(cid) << 16)).into(),
            ..Self::new(AdminOpcode::ABORT.0, Nsid::NONE)
        }
    }

    /// The queue of the command to abort.
    pub fn abort_sqid(&self) -> u16 {
        self.cdw10.get() as u16
    }

    /// The identifier of the command to abort.
    pub fn abort_cid(&self) -> u16 {
        (self.cdw10.get() >> 16) as u16
    }

    /// Keep Alive.
    pub fn keep_alive() -> Self {
        Self::new(AdminOpcode::KEEP_ALIVE.0, Nsid::NONE)
    }

    /// Asynchronous Event Request, whose result is an [`AsyncEvent`](crate::event::AsyncEvent).
    pub fn async_event_request() -> Self {
        Self::new(AdminOpcode::ASYNC_EVENT_REQUEST.0, Nsid::NONE)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_log_length_spans_two_dwords() {
        let get = Command::get_log_page(LogId::DISCOVERY, Nsid::NONE, 0x1_0000_0400, 0x0003_0201)
            .with_rae(true);
        assert_eq!(get.as_bytes()[40..56], [0x70, 0x80, 1, 2, 3, 0, 0, 0, 0, 4, 0, 0, 1, 0, 0, 0]);
        assert_eq!((get.log_id(), get.log_specific(), get.rae()), (LogId::DISCOVERY, 0, true));
        assert_eq!((get.log_offset(), get.log_len()), (0x1_0000_0400, 0x0003_0202 * 4));
    }

    #[test]
    fn the_longest_log_length_does_not_overflow() {
        let get = Command::get_log_page(LogId::ERROR, Nsid::NONE, 0, u32::MAX);
        assert_eq!(get.log_len(), 16 << 30);
    }

    #[test]
    fn features_and_abort_pack_dword_10() {
        let get = Command::get_features(FeatureId::NUMBER_OF_QUEUES, Select::CAPABILITIES);
        assert_eq!(get.cdw10, 0x0307);
        assert_eq!(get.feature_select(), Select::CAPABILITIES);

        let set = Command::set_features(FeatureId::KEEP_ALIVE_TIMER, 5).with_feature_save(true);
        assert_eq!(set.as_bytes()[40..48], [0x0f, 0, 0, 0x80, 5, 0, 0, 0]);
        assert_eq!((set.feature_id(), set.feature_save()), (FeatureId::KEEP_ALIVE_TIMER, true));

        let abort = Command::abort(2, 0xabcd);
        assert_eq!(abort.cdw10, 0xabcd_0002);
        assert_eq!((abort.abort_sqid(), abort.abort_cid()), (2, 0xabcd));
    }
}
