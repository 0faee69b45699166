//! The device that all of a controller's queues share, and the memory that it may reach.
//!
//! A *run* lasts from the opening of an admin queue until the controller has stopped. It stops in
//! this order: the doorbells are taken from the queues, CC.EN is cleared, CSTS.RDY falls, bus
//! mastering goes off, and only then does any memory return to its owner.

mod chore;
mod hardware;
mod queues;

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use nvme_host::internal::{Local, LocalLimits, error};
use nvme_host::{Error, ErrorKind};
use nvme_spec::identify::IdentifyController;
use nvme_spec::register::{Cap, Cc, Register, ShutdownStatus, TIMEOUT_UNIT_MS};
use vfio_pci::Function;

use self::chore::Chore;
use self::hardware::Hardware;
use self::queues::Run;
pub use self::queues::queue_memory;

/// How long a thread is held up when a queue is dropped with commands in flight.
const HASTE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct RunId(u64);

pub(crate) struct Device {
    pub(crate) name: Arc<str>,
    /// How long the controller may take to stop.
    pub(crate) patience: Duration,
    cap: Cap,
    recalled: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once it has been released.
    hardware: Option<Hardware>,
    /// That of the latest run.
    id: RunId,
    stage: Stage,
    /// When the controller was first asked to stop, until it has.
    disabling_since: Option<Instant>,
    /// The last resort for a controller that will not be disabled.
    function_reset: Option<Chore<bool>>,
    release: Option<Chore<()>>,
}

#[derive(Default)]
enum Stage {
    /// The controller can reach no memory.
    #[default]
    Quiet,
    Running(Run),
    Stopping(Run),
    /// Nothing would stop it, so what it could reach has been leaked.
    Stranded,
}

impl Device {
    pub(crate) fn new(function: Arc<dyn Function>) -> Result<Self, Error> {
        let name: Arc<str> = format!("pcie://{function}").into();
        let (hardware, cap) = Hardware::new(function)
            .map_err(|cause| error(cause.kind(), format!("{name}: {cause}")))?;
        Ok(Self {
            name,
            patience: Duration::from_millis((u64::from(cap.to()) + 1) * TIMEOUT_UNIT_MS)
                + hardware.rest.unwrap_or_default(),
            cap,
            recalled: false.into(),
            state: State { hardware: Some(hardware), ..State::default() }.into(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn recall(&self) {
        self.recalled.store(true, Ordering::Relaxed);
    }

    /// Looks for the troubles that raise no event.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let state = self.lock();
        let hardware = state.hardware()?;
        if hardware.is_recalled() {
            self.recall();
        }
        match hardware.status()? {
            // A status left from before the controller was enabled is bring-up's to judge.
            _ if !hardware.configuration()?.en() => Ok(()),
            csts if csts.cfs() => {
                Err(error(ErrorKind::Disconnected, "the controller reports a fatal error"))
            }
            _ => Ok(()),
        }
    }

    /// The error of a queue that finds its doorbells gone.
    #[cold]
    pub(crate) fn why_stopped(&self) -> Error {
        let status = self.lock().hardware().and_then(Hardware::status);
        status.err().unwrap_or_else(stopped)
    }

    /// Ready once run `id` has ended, one way or another.
    pub(crate) fn poll_stop(&self, id: RunId, now: Instant) -> Poll<()> {
        let mut state = self.lock();
        if state.id == id {
            self.advance_stop(&mut state, now, self.patience)
        } else {
            Poll::Ready(())
        }
    }

    /// Ends run `id` here and now. Says whether the memory that it was given is safe to use again.
    pub(crate) fn stop_now(&self, id: RunId) -> bool {
        let mut state = self.lock();
        if state.id != id {
            return true;
        }
        self.finish_stop(&mut state);
        !matches!(state.stage, Stage::Stranded)
    }

    fn finish_stop(&self, state: &mut State) {
        let began = Instant::now();
        let now = *state.disabling_since.get_or_insert(began);
        while self.advance_stop(state, now + began.elapsed(), HASTE).is_pending() {
            std::thread::yield_now();
        }
    }

    fn advance_stop(&self, state: &mut State, now: Instant, patience: Duration) -> Poll<()> {
        let (Some(hardware), Stage::Running(run) | Stage::Stopping(run)) =
            (&state.hardware, &state.stage)
        else {
            return Poll::Ready(());
        };
        run.revoke_doorbells();
        // A drive that has shut down is left so, or it would count the loss of power as unsafe.
        let is_shut_down = hardware.status().is_ok_and(|s| s.shst() == ShutdownStatus::COMPLETE);
        let halted = is_shut_down || hardware.disable(now).unwrap_or(false);
        let is_gone = hardware.status().is_err();
        let overdue = now >= *state.disabling_since.get_or_insert(now) + patience;
        let (Stage::Running(run) | Stage::Stopping(run)) =
            mem::replace(&mut state.stage, Stage::Quiet)
        else {
            unreachable!("the stage was matched above");
        };
        if !(halted || is_gone || overdue) {
            state.stage = Stage::Stopping(run);
            return Poll::Pending;
        }
        if let Err(cause) = hardware.cut_off()
            && !halted
        {
            // Before the log, whose subscriber may panic.
            state.stage = Stage::Stranded;
            mem::forget(run);
            tracing::error!(
                "{}: it cannot be stopped, so its buffers are lost: {cause}",
                self.name
            );
        }
        Poll::Ready(())
    }
}

impl State {
    fn hardware(&self) -> Result<&Hardware, Error> {
        let released = || error(ErrorKind::Removed, "the device has been released");
        self.hardware.as_ref().ok_or_else(released)
    }

    fn running(&mut self) -> Result<(&Hardware, &mut Run), Error> {
        match (&self.hardware, &mut self.stage) {
            (Some(hardware), Stage::Running(run)) => Ok((hardware, run)),
            _ => Err(stopped()),
        }
    }
}

fn stopped() -> Error {
    error(ErrorKind::Disconnected, "the controller was stopped for the sake of one of its queues")
}

impl Local for Device {
    fn poll_reset(&self, now: Instant) -> Poll<Result<(), Error>> {
        let state = &mut *self.lock();
        ready!(self.advance_stop(state, now, self.patience));
        let overdue = now >= *state.disabling_since.get_or_insert(now) + self.patience;
        let hardware = state.hardware()?;
        if matches!(state.stage, Stage::Stranded) {
            return Poll::Ready(Err(error(
                ErrorKind::Protocol,
                "the controller cannot be stopped",
            )));
        }
        if hardware.is_recalled() || self.is_recalled() {
            let cause = "the kernel has asked for the device back";
            return Poll::Ready(Err(error(ErrorKind::Removed, cause)));
        }
        if state.function_reset.is_none() && !hardware.disable(now)? {
            if !overdue {
                return Poll::Pending;
            }
            state.function_reset = Some(Chore::reset(hardware.function.clone()));
        }
        // Its registers mean nothing until that is done.
        let worked = match state.function_reset.as_ref().map(Chore::outcome) {
            Some(None) => return Poll::Pending,
            Some(Some(reset)) => reset && state.hardware()?.disable(now)?,
            None => true,
        };
        (state.disabling_since, state.function_reset) = (None, None);
        Poll::Ready(worked.then_some(()).ok_or_else(|| {
            let cause = format!("it did not stop within {:?}, nor for a PCI reset", self.patience);
            error(ErrorKind::TimedOut, cause)
        }))
    }

    fn read(&self, register: Register) -> Result<u64, Error> {
        match register {
            Register::CAP => Ok(self.cap.into_bits()),
            _ => self.lock().hardware()?.read(register).map(u64::from),
        }
    }

    fn configure(&self, cc: Cc) -> Result<(), Error> {
        self.lock().running().map(|(hardware, _)| hardware.write(Register::CC, cc.into_bits()))
    }

    fn adopt(&self, identify: &IdentifyController) -> Result<LocalLimits, Error> {
        let mut state = self.lock();
        let (hardware, run) = state.running()?;
        run.adopt(hardware, self.cap, identify)
    }

    fn use_shadow_doorbells(&self) {
        if let Ok((_, run)) = self.lock().running() {
            run.shadowed = true;
        }
    }

    fn is_recalled(&self) -> bool {
        self.recalled.load(Ordering::Relaxed)
    }

    fn poll_release(&self) -> Poll<()> {
        let mut state = self.lock();
        self.finish_stop(&mut state);
        if let Some(hardware) = state.hardware.take() {
            state.release =
                Some(Chore::start(hardware.function.resets_slowly(), || drop(hardware)));
        }
        state.release.as_ref().and_then(Chore::outcome).map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = self.poll_release();
    }
}
