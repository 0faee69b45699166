//! Making a run's queue pairs, and keeping their memory for as long as the run lasts.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nvme_host::internal::{LocalLimits, QueueSpec, drive_queues, error};
use nvme_host::{Error, ErrorKind, Options};
use nvme_spec::fabrics::MIN_ADMIN_QUEUE_ENTRIES;
use nvme_spec::identify::{IdentifyController, oacs, sgls};
use nvme_spec::register::{Aqa, Cap, DOORBELL_BASE, IOCQES, IOSQES, Register};
use nvme_spec::{Command, Completion};
use vfio_pci::DmaMemory;

use super::hardware::{Hardware, system};
use super::{Device, RunId, Stage, stopped};
use crate::doorbells::{Doorbells, Registers, Shadow};
use crate::link::PcieLink;
use crate::pointers::{Format, PAGE, Pointers};
use crate::revocable::Revocable;
use crate::rings::{CompletionRing, SubmissionRing};
use crate::sentry::Sentry;

pub(super) struct Run {
    doorbells: Vec<Registers>,
    memory: Vec<Arc<DmaMemory>>,
    format: Format,
    shadow: Arc<DmaMemory>,
    /// The controller reads `shadow`.
    pub(super) shadowed: bool,
}

fn alloc(hardware: &Hardware, len: usize) -> Result<Arc<DmaMemory>, Error> {
    let memory = hardware.function.dma().alloc(len, hardware.function.numa_node());
    memory.map(Arc::new).map_err(|cause| system("map memory for its queues", cause))
}

/// The most memory that one drive's queues pin, if so many reactors use it.
pub fn queue_memory(options: &Options, reactors: usize) -> u64 {
    // Two rings, and for each command a list and the ranges of a deallocation. On the admin queue,
    // the room for those ranges goes to the shadow doorbells and the data of its commands.
    let pair = |depth: u16| -> u64 {
        let (entries, pages) = (usize::from(depth) + 1, usize::from(depth) * PAGE);
        let parts = [entries * Command::SIZE, 2 * entries * Completion::SIZE, pages, pages];
        parts.iter().map(|len| len.next_multiple_of(rustix::param::page_size()) as u64).sum()
    };
    let (each, depth) = drive_queues(options);
    let pairs = each.saturating_mul(reactors) as u64;
    pairs.saturating_mul(pair(depth)).saturating_add(pair(MIN_ADMIN_QUEUE_ENTRIES - 1))
}

impl Device {
    /// The admin queue begins a run, so the controller must have been reset for it.
    pub(crate) fn open(self: &Arc<Self>, spec: QueueSpec) -> Result<PcieLink, Error> {
        let state = &mut *self.lock();
        if spec.id != 0 {
            let id = state.id;
            let (hardware, run) = state.running()?;
            return run.queue_pair(self, id, hardware, spec);
        }
        let (Some(hardware), Stage::Quiet) = (&mut state.hardware, &state.stage) else {
            return Err(stopped());
        };
        let mut run = Run {
            doorbells: Vec::new(),
            memory: Vec::new(),
            format: Format::new(PAGE, false),
            shadow: alloc(hardware, 2 * PAGE)?,
            shadowed: false,
        };
        state.id.0 += 1;
        let mut admin = run.queue_pair(self, state.id, hardware, spec)?;
        hardware.connect()?;
        let watch = || {
            let interrupt = hardware.interrupt.as_ref().map(OwnedFd::try_clone).transpose()?;
            Sentry::new(interrupt, hardware.function.release_request().try_clone_to_owned()?)
        };
        admin.sentry = Some(watch().map_err(|cause| system("watch its events", cause))?);
        let (sq, cq) = (&admin.submissions, &admin.completions);
        let sizes = Aqa::new().with_asqs_z(sq.entries() - 1).with_acqs_z(cq.entries() - 1);
        hardware.write(Register::AQA, sizes.into_bits());
        hardware.bar.write64(Register::ASQ.0 as usize, sq.iova());
        hardware.bar.write64(Register::ACQ.0 as usize, cq.iova());
        (state.stage, state.disabling_since) = (Stage::Running(run), None);
        Ok(admin)
    }
}

impl Run {
    pub(super) fn revoke_doorbells(&self) {
        self.doorbells.iter().for_each(|registers| registers.revoke());
    }

    fn queue_pair(
        &mut self,
        device: &Arc<Device>,
        run: RunId,
        hardware: &Hardware,
        QueueSpec { id, depth, .. }: QueueSpec,
    ) -> Result<PcieLink, Error> {
        let entries = depth + 1;
        // Room to spare saves most of the completion doorbells. The admin queue's interrupt needs
        // each one.
        let cq_entries =
            if id == 0 { entries } else { (2 * entries - 1).min(device.cap.mqes_z()) + 1 };
        let [sq, cq, lists] = [
            usize::from(entries) * Command::SIZE,
            usize::from(cq_entries) * Completion::SIZE,
            usize::from(depth) * self.format.list_len,
        ]
        .map(|len| alloc(hardware, len));
        let (sq, cq, lists) = (sq?, cq?, lists?);
        self.memory.extend([&sq, &cq, &lists].map(Arc::clone));

        let offsets = [device.cap.sq_doorbell(id), device.cap.cq_doorbell(id)];
        let register = |at| hardware.bar.register(at).expect("the BAR's size limits the queues");
        let registers = Arc::new(Revocable::new(offsets.map(register)));
        self.doorbells.push(registers.clone());
        let offsets = offsets.map(|offset| offset - DOORBELL_BASE);
        let shadow = (self.shadowed || id == 0 && offsets[1] < PAGE).then(|| Shadow {
            memory: self.shadow.clone(),
            offsets,
            always_ring: id == 0,
        });
        let dma = hardware.function.dma().clone();
        Ok(PcieLink {
            id,
            device: device.clone(),
            run,
            submissions: SubmissionRing::new(sq, entries),
            completions: CompletionRing::new(cq, cq_entries),
            doorbells: Doorbells { registers, shadow },
            pointers: Pointers::new(device.name.clone(), dma, self.format, lists),
            sentry: None,
            progress: Default::default(),
        })
    }

    pub(super) fn adopt(
        &mut self,
        hardware: &Hardware,
        cap: Cap,
        id: &IdentifyController,
    ) -> Result<LocalLimits, Error> {
        for (name, sizes, ours) in [("SQES", id.sqes, IOSQES), ("CQES", id.cqes, IOCQES)] {
            if !(sizes & 0xf..=sizes >> 4).contains(&ours) {
                let cause = format!("its {name}, {sizes:#04x}, excludes the standard entry size");
                return Err(error(ErrorKind::Protocol, cause));
            }
        }
        let transfer = match id.mdts {
            0 => Format::MAX_TRANSFER,
            mdts => Format::MAX_TRANSFER.min(PAGE << mdts.min(16)),
        };
        let has_sgls = [sgls::SUPPORTED, sgls::SUPPORTED_DWORD_ALIGNED];
        self.format =
            Format::new(transfer, has_sgls.contains(&(id.sgls.get() & sgls::SUPPORT_MASK)));

        let io_queues_in =
            |len: usize| (len / (cap.sq_doorbell(1) - DOORBELL_BASE)).saturating_sub(1);
        let mut queues = io_queues_in(hardware.bar.len() - DOORBELL_BASE);
        let shadowed = id.oacs.get() & oacs::DOORBELL_BUFFER_CONFIG != 0 && io_queues_in(PAGE) > 0;
        if shadowed {
            queues = queues.min(io_queues_in(PAGE));
        }
        let (max_segments, segment_boundary) = match self.format.sgls {
            true => (self.format.max_descriptors() as u32, 1),
            false => (u32::MAX, PAGE as u32),
        };
        let shadow = self.shadow.iova().0;
        Ok(LocalLimits {
            queues: queues.clamp(1, u16::MAX.into()) as u16,
            transfer: transfer as u64,
            max_segments,
            segment_boundary,
            numa_node: hardware.function.numa_node(),
            shadow_doorbells: shadowed
                .then(|| Command::doorbell_buffer_config(shadow, shadow + PAGE as u64)),
        })
    }
}
