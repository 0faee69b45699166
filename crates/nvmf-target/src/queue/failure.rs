//! The status that a failed command gets, and whether its host may retry it.

use bdev_core::IoError;
use nvme_spec::{NvmOpcode, Status, StatusType};

use super::meter::log;
use super::{Queue, Tag};
use crate::observe::IncidentKind;

impl Queue {
    /// Fails a command. It is marked as not worth retrying, unless it was only unlucky.
    #[cold]
    pub(super) fn fail(&mut self, tag: Tag, status: Status) {
        let unlucky = matches!(
            status,
            Status::TRANSIENT_TRANSPORT_ERROR
                | Status::COMMAND_INTERRUPTED
                | Status::INTERNAL_ERROR
                | Status::ABORTED_BY_REQUEST
                | Status::ABORTED_FAILED_FUSED
                | Status::INTERNAL_PATH_ERROR
                | Status::PATH_INACCESSIBLE
        );
        self.respond(tag, if unlucky { status } else { status.with_dnr() }, 0, None);
    }

    #[cold]
    pub(super) fn disk_failed(&mut self, tag: Tag, error: IoError) {
        let command = self.command(tag);
        let status = match error {
            IoError::OutOfRange => return self.fail(tag, Status::LBA_OUT_OF_RANGE),
            IoError::Miscompare => return self.fail(tag, Status::COMPARE_FAILURE),
            IoError::ReadOnly => return self.fail(tag, Status::NAMESPACE_WRITE_PROTECTED),
            IoError::Removed => return self.fail(tag, self.absence(command.nsid())),
            IoError::Inaccessible => return self.fail(tag, Status::PATH_INACCESSIBLE),
            IoError::Unsupported => return self.fail(tag, Status::INVALID_FIELD),
            IoError::NoSpace => Status::CAPACITY_EXCEEDED.with_dnr(),
            IoError::Nvme(code) if StatusType((code >> 8) as u8) == StatusType::MEDIA => {
                Status::new(StatusType::MEDIA, code as u8)
            }
            IoError::Os(_) => match command.nvm_opcode() {
                NvmOpcode::READ | NvmOpcode::COMPARE => Status::UNRECOVERED_READ_ERROR,
                _ => Status::WRITE_FAULT,
            },
            _ => Status::INTERNAL_ERROR,
        };
        let (member, opcode, nsid) =
            (self.role.io_member(), command.nvm_opcode(), command.nsid().0);
        if member.controller.log_error(member.qid, command, status) {
            log!(
                error, self.connection, Some(member), nsid, ?opcode, %error,
                "a disk has failed a command; the controller's later failures are only counted"
            );
        }
        self.note(IncidentKind::Command, format!("{opcode:?} on namespace {nsid} failed: {error}"));
        self.respond(tag, status, 0, None);
    }
}
