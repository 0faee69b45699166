//! What Identify's answers mean, and which of them cannot be true.

use std::time::Duration;

use bdev_core::{BdevInfo, Identity};
use nvme_spec::identify::{
    ControllerType, Csi, DescriptorType, IdentifyController, IdentifyNamespace, NvmController,
    descriptors, dlfeat, nmic, nsattr, nsfeat, oaes, oncs, vwc,
};
use nvme_spec::register::Version;
use nvme_spec::{Command, Nsid, ascii};
use uuid::{Uuid, uuid};

use crate::bring_up::{Enabled, SHUTDOWN_TIMEOUT};
use crate::controller::{ControllerInfo, ana};
use crate::error::{Error, ErrorKind, error};
use crate::transport::LocalLimits;

/// The largest transfer, whatever the controller allows.
const MAX_TRANSFER: u64 = 16 << 20;
const MAX_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(60);
/// Turns an EUI-64 into a UUID. Hosts know a disk by the result, so it can never change.
const FROM_EUI64: Uuid = uuid!("b5a0d1c4-7e2f-4a69-8c13-5d9e6f0a2b47");
/// Does the same for a drive's vendor, model, serial number and a namespace's number.
const FROM_SERIAL: Uuid = uuid!("3c6f1e8a-92d4-4b57-a0e3-7f15c8d9b264");

/// What a controller can do. Sizes are in bytes unless their name says blocks.
pub(crate) struct Abilities {
    pub(crate) info: ControllerInfo,
    pub(crate) version: Version,
    pub(crate) max_depth: u16,
    pub(crate) in_capsule: u32,
    pub(crate) keeps_alive: bool,
    pub(crate) announces_namespaces: bool,
    pub(crate) announces_ana: bool,
    /// `None` unless it is remote and reports ANA states.
    pub(crate) ana_log_len: Option<usize>,
    pub(crate) shutdown_timeout: Duration,
    /// The highest number that a namespace can have.
    pub(crate) namespaces: u32,
    pub(crate) max_transfer: u64,
    pub(crate) local: Option<LocalLimits>,
    page_size: u64,
    max_zeroes: u64,
    max_unmap_blocks: u64,
    atomic_blocks: u64,
    oncs: u16,
    volatile_cache: bool,
}

/// A limit given as a power of two in pages, where zero means none.
fn limit(page_size: u64, exponent: u8) -> u64 {
    if exponent == 0 { u64::MAX } else { page_size << exponent.min(32) }
}

impl Abilities {
    pub(crate) fn new(
        enabled: Enabled,
        id: &IdentifyController,
        local: Option<LocalLimits>,
    ) -> Result<Self, Error> {
        let impossible = |what: String| Err(error(ErrorKind::Protocol, what));
        if !matches!(id.cntrltype, ControllerType::IO | ControllerType::NOT_REPORTED) {
            let cause = "it is a discovery or administrative controller, which has no disks";
            return Err(error(ErrorKind::Unsupported, cause));
        }
        if let Some(was) = enabled.cntlid.filter(|&was| id.cntlid != was) {
            let is = id.cntlid;
            return impossible(format!("controller {was} identifies itself as controller {is}"));
        }
        if enabled.cap.mqes_z() == 0 {
            return impossible("the controller's queues hold no commands (MQES is 0)".into());
        }
        let in_capsule = id.ioccsz.get().saturating_mul(16).checked_sub(Command::SIZE as u32);
        let Some(in_capsule) = local.map_or(in_capsule, |_| Some(0)) else {
            let size = id.ioccsz;
            return impossible(format!(
                "the controller's capsules hold no command (IOCCSZ {size})"
            ));
        };
        let text = |field: &[u8]| ascii::trim(field).to_owned();
        let page_size = 4096 << enabled.cap.mpsmin();
        let entry_time = Duration::from_micros(id.rtd3e.get().into());
        let max_transfer =
            limit(page_size, id.mdts).min(local.map_or(MAX_TRANSFER, |l| l.transfer));
        Ok(Self {
            info: ControllerInfo {
                serial: text(&id.sn),
                model: text(&id.mn),
                firmware: text(&id.fr),
                id: id.cntlid.get(),
                host_nqn: String::new(),
                identify: Some(std::sync::Arc::new(*id)),
            },
            version: enabled.version.unwrap_or(id.ver.get().into()),
            // Older controllers leave MAXCMD at zero.
            max_depth: enabled.cap.mqes_z().min(if id.maxcmd == 0 { !0 } else { id.maxcmd.get() }),
            // Data that would have to start at an offset travels outside the capsule instead.
            in_capsule: if id.icdoff == 0 { in_capsule } else { 0 },
            keeps_alive: id.kas != 0 && local.is_none(),
            announces_namespaces: id.oaes.get() & oaes::NAMESPACE_ATTRIBUTE != 0,
            announces_ana: id.oaes.get() & oaes::ANA_CHANGE != 0 && local.is_none(),
            ana_log_len: ana::log_len(id, max_transfer).filter(|_| local.is_none()),
            shutdown_timeout: entry_time.clamp(SHUTDOWN_TIMEOUT, MAX_SHUTDOWN_TIMEOUT),
            page_size,
            namespaces: id.nn.get(),
            max_transfer,
            local,
            max_zeroes: u64::MAX,
            max_unmap_blocks: u32::MAX.into(),
            atomic_blocks: u64::from(id.awupf_z.get()) + 1,
            oncs: id.oncs.get(),
            volatile_cache: id.vwc & vwc::PRESENT != 0,
        })
    }

    pub(crate) fn apply(&mut self, limits: &NvmController) {
        self.max_zeroes = limit(self.page_size, limits.wzsl);
        let stated = [limits.dmrsl.get().into(), limits.dmsl.get()].into_iter().filter(|&n| n != 0);
        self.max_unmap_blocks = stated.fold(self.max_unmap_blocks, u64::min);
    }
}

/// What tells a namespace from any other that may come to have its number.
#[derive(Clone, Debug, Default, PartialEq)]
struct Names {
    uuid: [u8; 16],
    nguid: [u8; 16],
    eui64: [u8; 8],
}

impl Names {
    fn identity(&self, fallback: Option<Uuid>) -> Option<Identity> {
        let given = |name: [u8; 16]| (name != [0; 16]).then_some(name);
        let Self { uuid, nguid, eui64 } = *self;
        let derived = || (eui64 != [0; 8]).then(|| Uuid::new_v5(&FROM_EUI64, &eui64));
        let uuid = given(uuid).or(given(nguid)).map(Uuid::from_bytes).or_else(derived);
        let uuid = uuid.or(fallback)?;
        let mut identity = Identity::new(uuid);
        identity.nguid = given(nguid).unwrap_or(identity.nguid);
        Some(identity)
    }
}

/// A namespace that can be used.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    pub(crate) info: BdevInfo,
    pub(crate) zeroes_deallocate: bool,
    names: Names,
    /// The subsystem's, which is all there is to go by if the namespace has no names.
    serial: String,
    /// The identity of a drive's namespace that has no names.
    fallback: Option<Uuid>,
}

impl Description {
    pub(crate) fn new(
        controller: &Abilities,
        nsid: Nsid,
        id: &IdentifyNamespace,
        descriptor_list: &[u8],
    ) -> Result<Self, Error> {
        let mut names = Names { uuid: [0; 16], nguid: id.nguid, eui64: id.eui64 };
        for (kind, value) in descriptors(descriptor_list) {
            let name: &mut [u8] = match kind {
                DescriptorType::UUID => &mut names.uuid,
                DescriptorType::NGUID => &mut names.nguid,
                DescriptorType::EUI64 => &mut names.eui64,
                DescriptorType::CSI if value != [Csi::NVM.0] => {
                    let cause = "it is a zoned or key-value namespace, not a plain disk";
                    return Err(error(ErrorKind::Unsupported, cause));
                }
                _ => continue,
            };
            if name.len() != value.len() {
                let cause = format!("its {kind:?} is {} bytes long", value.len());
                return Err(error(ErrorKind::Protocol, cause));
            }
            name.copy_from_slice(value);
        }
        Ok(Self {
            info: disk_info(controller, id, block_size(controller, id)?),
            zeroes_deallocate: id.dlfeat & dlfeat::WRITE_ZEROES_DEALLOCATES != 0,
            names,
            serial: controller.info.serial.clone(),
            fallback: controller.local.and_then(|_| from_serial(&controller.info, nsid)),
        })
    }

    pub(crate) fn identity(&self) -> Option<Identity> {
        self.names.identity(self.fallback)
    }

    /// Why `other` cannot serve a disk that was described as this, if it cannot. The disk's users
    /// were told its abilities once, and cannot be told again. `is_further` says that another
    /// controller has described it.
    pub(crate) fn mismatch(&self, other: &Self, is_further: bool) -> Option<&'static str> {
        let (was, is) = (&self.info, &other.info);
        let is_nameless = self.names == Names::default();
        let lacks = |ability: fn(&BdevInfo) -> bool| is_further && ability(was) && !ability(is);
        if is_further && self.names != other.names {
            Some("its identifiers differ between the paths")
        } else if is_further && is_nameless {
            Some("it has no identifier by which its paths could be matched")
        } else if self.names != other.names || is_nameless && self.serial != other.serial {
            Some("another namespace has taken its place")
        } else if was.block_size != is.block_size {
            Some("its block size has changed")
        } else if is.volatile_cache && !was.volatile_cache {
            Some("it has gained a volatile cache")
        } else if lacks(|own| own.compare)
            || lacks(|own| own.unmap)
            || lacks(|own| own.write_zeroes)
        {
            Some("this path lacks a command that the first has")
        } else if lacks(|own| own.volatile_cache) {
            Some("this path cannot flush the cache that the first has")
        } else if lacks(|own| !own.read_only) {
            Some("it is read-only on this path alone")
        } else {
            None
        }
    }

    /// Why `new` cannot stand in for this on the same path, whose requests are cut to its limits.
    pub(crate) fn conflict(&self, new: &Self, is_further: bool) -> Option<&'static str> {
        let has_shrunk = new.info.max_transfer_blocks < self.info.max_transfer_blocks;
        self.mismatch(new, is_further).or(has_shrunk.then_some("its transfer limit has shrunk"))
    }
}

fn from_serial(drive: &ControllerInfo, nsid: Nsid) -> Option<Uuid> {
    let (vendor, ControllerInfo { model, serial, .. }) =
        (drive.identify.as_ref()?.vid.get(), drive);
    let name = format!("{vendor:04x}\0{model}\0{serial}\0{nsid}");
    (!serial.is_empty()).then(|| Uuid::new_v5(&FROM_SERIAL, name.as_bytes()))
}

fn block_size(controller: &Abilities, id: &IdentifyNamespace) -> Result<u32, Error> {
    let impossible = |cause: String| error(ErrorKind::Protocol, cause);
    let unsupported = |cause: String| error(ErrorKind::Unsupported, cause);
    let format = id.lba_format().ok_or_else(|| {
        impossible(format!("it uses a block format that it does not list (FLBAS {})", id.flbas))
    })?;
    if format.ms != 0 {
        let cause = format!("its blocks carry {} bytes of metadata; format it without", format.ms);
        return Err(unsupported(cause));
    }
    let size = format.block_size().filter(|&size| size <= 65_536).ok_or_else(|| {
        unsupported(format!("its block size, 2^{}, is not from 512 to 65536", format.lbads))
    })?;
    if u64::from(size) > controller.max_transfer {
        Err(impossible(format!("a block of {size} bytes is more than the controller transfers")))
    } else if id.nsze.get() > i64::MAX as u64 / u64::from(size) {
        Err(impossible(format!("its {} blocks would be 8 EiB or more", id.nsze)))
    } else {
        Ok(size)
    }
}

fn disk_info(controller: &Abilities, id: &IdentifyNamespace, block_size: u32) -> BdevInfo {
    let to_blocks = |bytes: u64| (bytes / u64::from(block_size)).min(Command::MAX_BLOCKS.into());
    let count = |field_z: nvme_spec::U16| u64::from(field_z.get()) + 1;
    // Sizes are powers of two above the block layer, and an odd one promises nothing when aligned.
    let to_bytes = |blocks: u64| match u32::try_from(blocks * u64::from(block_size)) {
        Ok(bytes) if bytes.is_power_of_two() => bytes,
        _ => block_size,
    };
    let mut info = BdevInfo::new(block_size, id.nsze.get());
    info.max_transfer_blocks = to_blocks(controller.max_transfer);
    if id.nsfeat & nsfeat::OPTIMAL_IO != 0 {
        info.physical_block_size = to_bytes(count(id.npwg_z));
        info.discard_size = to_bytes(count(id.npdg_z));
    }
    let atomic = match id.nsfeat & nsfeat::ATOMICS != 0 {
        true if id.nabo != 0 => 1,
        true if id.nawupf_z != 0 => count(id.nawupf_z),
        _ => controller.atomic_blocks,
    };
    info.atomic_write_size = to_bytes(atomic.min(info.max_transfer_blocks));

    let offers = |command| controller.oncs & command != 0;
    let max_zeroes_blocks = to_blocks(controller.max_zeroes);
    info.compare = offers(oncs::COMPARE);
    // `unmap_zeroes` stays off whatever DLFEAT says, since a controller may ignore a deallocation.
    info.unmap = offers(oncs::DATASET_MANAGEMENT);
    info.write_zeroes = offers(oncs::WRITE_ZEROES) && max_zeroes_blocks > 0;
    if info.unmap {
        info.max_erase_blocks = controller.max_unmap_blocks;
    }
    if info.write_zeroes {
        info.max_erase_blocks = info.max_erase_blocks.min(max_zeroes_blocks);
    }
    info.volatile_cache = controller.volatile_cache;
    info.read_only = id.nsattr & nsattr::WRITE_PROTECTED != 0;
    (info.fua, info.shared) = (true, true);
    if let Some(local) = controller.local {
        info.shared = id.nmic & nmic::SHARED != 0;
        (info.alignment, info.zero_copy) = (4, true);
        (info.max_segments, info.segment_boundary) = (local.max_segments, local.segment_boundary);
        info.numa_node = local.numa_node;
    }
    info
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_identity_of_a_namespace_with_only_an_eui64_never_changes() {
        let names = Names { eui64: [1, 2, 3, 4, 5, 6, 7, 8], ..Names::default() };
        let golden = uuid!("85881e9f-fd81-5051-a22f-ed1168429177");
        assert_eq!(names.identity(Some(Uuid::max())), Some(Identity::new(golden)));
    }
}
