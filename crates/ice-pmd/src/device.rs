//! The PCI function: its registers, waits on them, and resets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vfio_pci::{Bar, Function, Register};

use crate::clock::Clock;
use crate::error::{Error, ErrorKind, Result, error, system};
use crate::registers as reg;

const INTEL: u16 = 0x8086;
/// The E810-C and the E810-XXV, each for backplane, QSFP and SFP.
const E810: [u16; 6] = [0x1591, 0x1592, 0x1593, 0x1599, 0x159A, 0x159B];

/// A device-wide reset gives up to 6.3 s of warning, and may then reload the firmware.
pub(crate) const DEVICE_RESET_TIME: Duration = Duration::from_secs(30);
/// A function's reset waits for any other function's package download, which may take 3 s.
const FUNCTION_RESET_TIME: Duration = Duration::from_secs(5);
/// Boards with an external PHY load its firmware after a reset.
const FIRMWARE_LOAD_TIME: Duration = Duration::from_secs(30);

const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) struct Device {
    function: Arc<dyn Function>,
    bar: Bar,
    clock: Arc<dyn Clock>,
}

/// Counts the device-wide resets, modulo a few.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Epoch(u32);

impl Device {
    /// Refuses anything but an E810, and writes nothing.
    pub(crate) fn new(function: Arc<dyn Function>, clock: Arc<dyn Clock>) -> Result<Self> {
        let ids = function.ids();
        if ids.vendor != INTEL || !E810.contains(&ids.device) {
            let message = format!(
                "device {:04x}:{:04x} is not an Intel E810 (8086:1591 to 1593, 1599 to 159b); \
                 check the address with `tgt pci list`",
                ids.vendor, ids.device
            );
            return Err(error(ErrorKind::Unsupported, message));
        }
        let bar = function.bar(0).map_err(system)?;
        if bar.len() < reg::SPAN {
            let message = format!("BAR 0 has {} bytes, too few for an E810's registers", bar.len());
            return Err(error(ErrorKind::Unsupported, message));
        }
        Ok(Self { function, bar, clock })
    }

    pub(crate) fn function(&self) -> &dyn Function {
        &*self.function
    }

    pub(crate) fn read(&self, offset: usize) -> u32 {
        self.bar.read32(offset)
    }

    pub(crate) fn write(&self, offset: usize, value: u32) {
        self.bar.write32(offset, value);
    }

    pub(crate) fn register(&self, offset: usize) -> Register {
        self.bar.register(offset).expect("the BAR was found to span every register")
    }

    pub(crate) fn now(&self) -> Instant {
        self.clock.now()
    }

    pub(crate) fn sleep(&self, time: Duration) {
        self.clock.sleep(time);
    }

    /// Asks `done`, at growing intervals, until it has an answer. `failure` says what it means if
    /// `limit` passes first.
    pub(crate) fn wait<T>(
        &self,
        limit: Duration,
        failure: impl FnOnce() -> String,
        mut done: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = self.now() + limit;
        let mut pause = SHORTEST_PAUSE;
        loop {
            // Read first, so that a thread that was descheduled gives the device one more chance.
            let late = self.now() >= deadline;
            if let Some(answer) = done()? {
                return Ok(answer);
            }
            self.present()?;
            if late {
                let remedy = "open the port again, and restart the machine if that fails too";
                let message = format!("{} within {limit:?}; {remedy}", failure());
                return Err(error(ErrorKind::TimedOut, message));
            }
            self.sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Waits until the bits of `mask` in a register equal `value`.
    pub(crate) fn wait_for_bits(
        &self,
        (offset, mask, value): (usize, u32, u32),
        limit: Duration,
        failure: impl FnOnce() -> String,
    ) -> Result<()> {
        self.wait(limit, failure, || Ok((self.read(offset) & mask == value).then_some(())))?;
        // A device that has gone shows every bit set.
        self.present()
    }

    pub(crate) fn present(&self) -> Result<()> {
        self.reset_status().map(drop)
    }

    /// No reset clears this register, and it has reserved bits, so all ones is never its value.
    fn reset_status(&self) -> Result<u32> {
        match self.read(reg::GLGEN_RSTAT) {
            u32::MAX => Err(vanished()),
            status => Ok(status),
        }
    }

    /// `None` during a device-wide reset, and while one is announced.
    pub(crate) fn epoch(&self) -> Result<Option<Epoch>> {
        let status = self.reset_status()?;
        let active = status & reg::GLGEN_RSTAT_DEVSTATE == 0;
        Ok(active.then_some(Epoch(status & reg::GLGEN_RSTAT_COUNTS)))
    }

    /// As [`Self::epoch`], but also `None` until the device has reloaded its settings.
    pub(crate) fn settled(&self) -> Result<Option<Epoch>> {
        let loaded = || self.read(reg::GLNVM_ULD) & reg::GLNVM_ULD_DONE == reg::GLNVM_ULD_DONE;
        Ok(self.epoch()?.filter(|_| loaded()))
    }

    /// Stops all of this function's queues, and makes the firmware drop what it holds for it.
    pub(crate) fn reset_function(&self) -> Result<()> {
        self.write(reg::PFGEN_CTRL, self.read(reg::PFGEN_CTRL) | reg::PFGEN_CTRL_PFSWR);
        let cleared = (reg::PFGEN_CTRL, reg::PFGEN_CTRL_PFSWR, 0);
        self.wait_for_bits(cleared, FUNCTION_RESET_TIME, || "its reset did not end".into())
    }

    /// Takes the function from any state to one in which the firmware can be spoken to.
    pub(crate) fn reset(&self) -> Result<Epoch> {
        let failure = || "a reset of the whole adapter did not end".into();
        let epoch = self.wait(DEVICE_RESET_TIME, failure, || self.settled())?;
        self.reset_function()?;

        let loaded = (reg::GL_MNG_FWSM, reg::GL_MNG_FWSM_LOADING, 0);
        self.wait_for_bits(loaded, FIRMWARE_LOAD_TIME, || "the firmware did not load".into())?;
        let mode = self.read(reg::GL_MNG_FWSM);
        if mode & reg::GL_MNG_FWSM_RECOVERY != 0 {
            let message = "the firmware is in recovery mode, in which it moves no packets; \
                           give the adapter back to Linux's ice driver and update its NVM";
            return Err(error(ErrorKind::Unsupported, message));
        }
        if mode & reg::GL_MNG_FWSM_ROLLBACK != 0 {
            tracing::warn!("{}: the firmware has rolled back to its previous image", self.function);
        }
        Ok(epoch)
    }

    /// Ends all DMA, whatever state the queues are in. False if the device may still do some.
    #[must_use]
    pub(crate) fn cut_off(&self) -> bool {
        let result = self.function.set_bus_master(false);
        if let Err(cause) = &result {
            tracing::error!("{}: its memory stays allocated, because {cause}", self.function);
        }
        result.is_ok()
    }

    /// Whether the kernel has asked for the device back.
    pub(crate) fn is_wanted_back(&self) -> bool {
        let request = self.function.release_request();
        let mut fds = [PollFd::new(&request, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }
}

pub(crate) fn vanished() -> Error {
    let message = "the device no longer answers: it was removed, or its PCIe link failed; \
                   look in the kernel's log, and open it again once it is back";
    error(ErrorKind::Removed, message)
}
