//! The handle through which a test, a program or an emulator holds the model.

use std::fmt;
use std::mem;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vfio_pci::Ids;

use crate::device::Device;
use crate::fault::Fault;
use crate::registers::{QRX_TAIL, QTX_COMM_DBELL};
use crate::ring::Doorbells;
use crate::rx::Tamper;
use crate::trace::Event;
use crate::violation::Violation;
use crate::wire::{BadTraffic, Counts, Generator, Sink, Traffic};

/// The length of BAR 0. A real card's is longer, but has nothing more that a poll-mode driver uses.
pub const BAR_LEN: usize = 8 << 20;

/// Those of an E810-C for QSFP.
pub const IDS: Ids = Ids {
    vendor: 0x8086,
    device: 0x1592,
    subsystem_vendor: 0x8086,
    subsystem_device: 0x0002,
    class: 0x02_0000,
    revision: 2,
};

/// One port of an E810, with the wire that is plugged into it. Clones are the same port.
///
/// Frames go in and come out without their CRC.
#[derive(Clone)]
pub struct Card {
    device: Arc<Mutex<Device>>,
    doorbells: Arc<Doorbells>,
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card").finish_non_exhaustive()
    }
}

/// The side of the bus.
impl Card {
    pub(crate) fn new(device: Device) -> Self {
        Self { doorbells: Arc::clone(&device.doorbells), device: Arc::new(Mutex::new(device)) }
    }

    pub(crate) fn device(&self) -> MutexGuard<'_, Device> {
        // A driver that is dropped while its test unwinds must not panic a second time.
        self.device.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads a register of BAR 0.
    pub fn read(&self, offset: usize) -> u32 {
        self.device().read_register(offset)
    }

    /// Writes a register of BAR 0.
    pub fn write(&self, offset: usize, value: u32) {
        self.device().write_register(offset, value);
    }

    /// The word behind a tail register. What is stored there is seen at the next step.
    pub fn doorbell(&self, offset: usize) -> Option<&AtomicU32> {
        [(QRX_TAIL, &self.doorbells.rx), (QTX_COMM_DBELL, &self.doorbells.tx)]
            .into_iter()
            .find_map(|(base, words)| words.get(offset.checked_sub(base)? / 4))
    }

    /// Sets the Bus Master Enable bit, which starts off.
    pub fn set_bus_master(&self, on: bool) {
        self.device().set_bus_master(on);
    }

    /// A function-level reset.
    pub fn reset(&self) {
        self.device().function_level_reset();
    }
}

/// Moving packets.
impl Card {
    /// Sends all that the Tx tails cover, then receives what has arrived. Gives the frames moved.
    ///
    /// It is never inlined, so that a profile can leave the model's work out by this name.
    #[inline(never)]
    pub fn step(&self) -> usize {
        let mut device = self.device();
        device.poll_link();
        device.transmit(usize::MAX) + device.receive()
    }

    /// The first half of a step, for at most `packets` from each queue.
    pub fn step_tx(&self, packets: usize) -> usize {
        let mut device = self.device();
        device.poll_link();
        device.transmit(packets)
    }

    /// The second half of a step.
    pub fn step_rx(&self) -> usize {
        let mut device = self.device();
        device.poll_link();
        device.receive()
    }

    /// How many descriptors of an Rx queue the device may fill now.
    pub fn rx_room(&self, queue: u16) -> usize {
        let mut device = self.device();
        device.follow_rx_tails();
        device.pf.rx.get(&queue).map_or(0, |queue| queue.room())
    }
}

/// The side of the wire.
impl Card {
    /// The port's own address.
    pub fn mac(&self) -> [u8; 6] {
        self.device().options.mac()
    }

    /// Plugs the cable in, after which the link takes its time to rise, or pulls it out.
    pub fn set_cable(&self, plugged: bool) {
        self.device().set_cable(plugged);
    }

    /// Has a frame arrive at the next step, padded to 60 bytes. It is dropped if its queue is full.
    pub fn inject(&self, frame: &[u8]) {
        self.inject_with(frame, Tamper::default());
    }

    /// The same, and has the device misreport it.
    pub fn inject_with(&self, frame: &[u8], tamper: Tamper) {
        self.device().wire.inbox.push(frame, tamper);
    }

    /// Takes the frames that were sent to [`Sink::Collect`].
    pub fn collect(&self) -> Vec<Vec<u8>> {
        mem::take(&mut self.device().wire.collected)
    }

    /// Says what becomes of frames that are sent.
    pub fn set_sink(&self, sink: Sink) {
        self.device().wire.set_sink(sink);
    }

    /// Cables two ports back to back, in place of their sinks.
    pub fn join(&self, other: &Self) {
        for (from, to) in [(self, other), (other, self)] {
            let inbox = to.device().wire.inbox.clone();
            from.device().wire.set_peer(inbox);
        }
    }

    /// Starts a stream of numbered frames, in place of any earlier one.
    pub fn generate(&self, traffic: Traffic) -> Result<(), BadTraffic> {
        let generator = Generator::new(traffic, self.mac())?;
        self.device().wire.generator = Some(generator);
        Ok(())
    }

    /// Ends that stream.
    pub fn stop_traffic(&self) {
        self.device().wire.generator = None;
    }

    /// What has passed over the wire.
    pub fn counts(&self) -> Counts {
        self.device().wire.counts
    }
}

/// Failing the driver, and judging it.
impl Card {
    /// Causes a failure.
    pub fn fault(&self, fault: Fault) {
        self.device().inject_fault(fault);
    }

    /// Ends every failure that is in force.
    pub fn heal(&self) {
        self.device().heal();
    }

    /// What the driver has done wrong, up to the first 256 things.
    pub fn violations(&self) -> Vec<Violation> {
        let mut device = self.device();
        device.audit();
        device.violations.clone()
    }

    /// Panics, with a list, if the driver has done anything wrong.
    #[track_caller]
    pub fn assert_clean(&self) {
        let lines: Vec<_> = self.violations().iter().map(Violation::to_string).collect();
        assert!(lines.is_empty(), "the model refused:\n{}", lines.join("\n"));
    }

    /// The driver's admin commands and register writes, up to the first 16,384.
    pub fn trace(&self) -> Vec<Event> {
        self.device().events.clone()
    }

    /// The opcodes of the commands in the trace.
    pub fn opcodes(&self) -> Vec<u16> {
        let opcode = |event: &Event| match event {
            Event::Command(exchange) => Some(exchange.opcode),
            Event::Write { .. } => None,
        };
        self.device().events.iter().filter_map(opcode).collect()
    }
}
