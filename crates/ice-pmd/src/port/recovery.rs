//! Notices what has happened to the device, and brings the port back from it.

use std::mem;

use packet_core::Link;

use super::rings::Rings;
use super::{Hardware, Port, State};
use crate::device::{DEVICE_RESET_TIME, Device};
use crate::error::{Error, ErrorKind, Result, error};
use crate::event::Event;
use crate::setup::Setup;

const KEPT_EVENTS: usize = 256;

impl State {
    fn resetting(device: &Device) -> Self {
        Self::Resetting { deadline: device.now() + DEVICE_RESET_TIME }
    }

    /// Leaves the state as `Resetting`.
    pub(super) fn take_setup(&mut self, device: &Device) -> Option<Setup> {
        match mem::replace(self, Self::resetting(device)) {
            Self::Ready(setup) => Some(*setup),
            Self::Resetting { .. } | Self::Failed(_) => None,
        }
    }
}

impl Port {
    /// Follows the link, keeps up with the device's counters, recovers from faults and resets, and
    /// gives the device back if the kernel asks for it. Call it about ten times a second.
    ///
    /// It blocks only for the bring-up that follows a reset. It fails if the device has gone, or if
    /// that bring-up failed.
    pub fn maintain(&mut self) -> Result<()> {
        if self.hardware.as_ref().is_ok_and(|hardware| hardware.device.is_wanted_back()) {
            // Should this fail, the last reading stands.
            let _ = self.collect_counters();
            let cause =
                "the kernel asked for the device, and has it back; bind it and open it again";
            self.let_go(error(ErrorKind::Removed, cause), Event::Released);
        }
        let watched = self.collect_counters().and_then(|()| self.check_faults());
        match watched.and_then(|()| self.follow_link()) {
            // Any other failure has cost the setup or the device, which `recover` sees.
            Err(cause) if cause.kind() == ErrorKind::Rejected => Err(cause),
            Ok(()) | Err(_) => self.recover(),
        }
    }

    pub(super) fn collect_counters(&mut self) -> Result<()> {
        let mut totals = mem::take(&mut self.totals);
        let collected = self.if_ready(|setup, _| setup.collect_counters(&mut totals));
        self.totals = totals;
        collected
    }

    fn check_faults(&mut self) -> Result<()> {
        let Ok(Hardware { state: State::Ready(setup), .. }) = &mut self.hardware else {
            return Ok(());
        };
        let mut events = Vec::new();
        let checked = setup.check_faults(|event| events.push(event));
        events.into_iter().for_each(|event| self.report(event));
        checked.map_err(|cause| self.lose_setup(cause))
    }

    pub(super) fn follow_link(&mut self) -> Result<()> {
        let states = self.if_ready(|setup, _| setup.link_changes())?;
        states.into_iter().for_each(|link| self.set_link(link));
        Ok(())
    }

    fn set_link(&mut self, link: Link) {
        if mem::replace(&mut self.link, link) != link {
            self.report(Event::Link(link));
        }
    }

    fn report(&mut self, event: Event) {
        match event {
            Event::Link(_) | Event::Recovered => tracing::info!("{self}: {event}"),
            _ => tracing::warn!("{self}: {event}"),
        }
        if self.events.len() == KEPT_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(event);
    }

    /// Does `work`, unless the port awaits a bring-up, which will go by the options as they then
    /// are. If the work fails in a way that leaves the device's state in doubt, the setup is dropped.
    pub(super) fn if_ready<T: Default>(
        &mut self,
        work: impl FnOnce(&mut Setup, &mut Rings) -> Result<T>,
    ) -> Result<T> {
        let (setup, rings) = match &mut self.hardware {
            Ok(Hardware { state: State::Ready(setup), rings, .. }) => (setup, rings),
            Ok(_) => return Ok(T::default()),
            Err(cause) => return Err(cause.clone().about(&self.name)),
        };
        let done = setup.check().and_then(|()| work(setup, rings));
        let queues_are_sound = rings.are_sound();
        done.map_err(|cause| match cause.kind() {
            ErrorKind::Rejected | ErrorKind::InvalidInput if queues_are_sound => cause.about(&self),
            _ => self.lose_setup(cause),
        })
    }

    /// Cuts the device off, and gives back `cause` with the port's name.
    fn lose_setup(&mut self, cause: Error) -> Error {
        if let Ok(Hardware { device, rings, state, .. }) = &mut self.hardware {
            rings.abandon(device, state.take_setup(device));
        }
        if cause.kind() == ErrorKind::Removed {
            self.let_go(cause.clone(), Event::Removed);
        } else {
            self.report(Event::Reset { cause: cause.to_string() });
            self.set_link(Link::Down);
        }
        cause.about(self)
    }

    /// Closes the device and drops every reference to it, for which the kernel may be waiting.
    fn let_go(&mut self, cause: Error, event: Event) {
        if let Ok(hardware) = mem::replace(&mut self.hardware, Err(cause)) {
            hardware.rings.add_to(&mut self.final_counts);
            drop(hardware);
            self.report(event);
            self.set_link(Link::Down);
        }
    }

    pub(super) fn forgive_failure(&mut self) {
        if let Ok(Hardware { device, state: state @ State::Failed(_), .. }) = &mut self.hardware {
            *state = State::resetting(device);
        }
    }

    /// Brings the port up again, if it needs that and the adapter is ready for it.
    pub(super) fn recover(&mut self) -> Result<()> {
        let hardware = self.hardware.as_mut().map_err(|cause| cause.clone().about(&self.name))?;
        let late = match &hardware.state {
            State::Ready(_) => return Ok(()),
            State::Failed(cause) => return Err(cause.clone().about(&self.name)),
            State::Resetting { deadline } => hardware.device.now() >= *deadline,
        };

        let Hardware { device, package, rings, state } = hardware;
        let mut bring_up = || {
            if device.settled()?.is_none() {
                return Err(error(ErrorKind::Resetting, "the adapter's reset has not ended"));
            }
            let (mut setup, info) = Setup::bring_up(device, package.as_ref(), &self.options)?;
            rings.outlived_by(&setup);
            let link = setup.link()?;
            if self.started
                && let Err(cause) = rings.start(&mut setup, &self.options, &self.paths)
            {
                rings.abandon(device, Some(setup));
                return Err(cause);
            }
            Ok((setup, info, link))
        };
        match bring_up() {
            Ok((setup, info, link)) => {
                *state = State::Ready(setup.into());
                self.info = info;
                self.report(Event::Recovered);
                self.set_link(link);
                Ok(())
            }
            Err(cause) if cause.kind() == ErrorKind::Removed => Err(self.lose_setup(cause)),
            Err(cause) if cause.kind() == ErrorKind::Resetting && !late => Ok(()),
            Err(mut cause) => {
                if cause.kind() == ErrorKind::Resetting {
                    let message =
                        format!("{cause}, after {DEVICE_RESET_TIME:?}; restart the machine");
                    cause = error(ErrorKind::TimedOut, message);
                }
                *state = State::Failed(cause.clone());
                Err(cause.about(self))
            }
        }
    }
}
