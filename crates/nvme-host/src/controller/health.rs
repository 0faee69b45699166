//! What a controller says about its own condition: the health log, and events.

use std::time::Duration;

use nvme_spec::event::AsyncEvent;
use nvme_spec::log::{self, LogId};
use nvme_spec::{Command, Nsid};
use zerocopy::FromBytes;

use super::{Controller, errands};
use crate::control::rejected;
use crate::error::Error;

/// The main figures of the SMART / Health Information log.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// One bit for each critical warning, as the specification numbers them. Zero is healthy.
    pub critical_warning: u8,
    /// The composite temperature.
    pub kelvin: u16,
    /// The spare capacity that is left.
    pub spare_percent: u8,
    /// How much of the rated endurance is spent. It may pass 100.
    pub used_percent: u8,
    /// What hosts have read, to the next 512,000.
    pub bytes_read: u128,
    /// What hosts have written, to the next 512,000.
    pub bytes_written: u128,
    /// For how long it has had power.
    pub power_on_hours: u128,
    /// How often it lost power without a shutdown.
    pub unsafe_shutdowns: u128,
    /// Errors from which it could not recover the data.
    pub media_errors: u128,
}

impl Health {
    pub(super) fn new(log: log::Health) -> Self {
        let bytes = |units: u128| units.saturating_mul(log::Health::DATA_UNIT_BYTES.into());
        Self {
            critical_warning: log.critical_warning,
            kelvin: log.temperature.get(),
            spare_percent: log.available_spare,
            used_percent: log.percentage_used,
            bytes_read: bytes(log.data_units_read.get()),
            bytes_written: bytes(log.data_units_written.get()),
            power_on_hours: log.power_on_hours.get(),
            unsafe_shutdowns: log.unsafe_shutdowns.get(),
            media_errors: log.media_errors.get(),
        }
    }
}

/// An asynchronous event, in the specification's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// Its type: 0 for an error, 1 for a health warning, 2 for a notice.
    pub kind: u8,
    /// Which event of that type.
    pub info: u8,
    /// The log page that says more.
    pub log: u8,
}

impl Event {
    pub(crate) fn new(event: AsyncEvent) -> Self {
        Self { kind: event.event_type().0, info: event.info(), log: event.log().0 }
    }
}

/// The whole log, read afresh. It fails without a connection, and does not wait for one.
pub async fn health(controller: &Controller) -> Result<log::Health, Error> {
    const LEN: usize = log::Health::SIZE;
    let shared = controller.shared();
    let command = Command::get_log_page(LogId::HEALTH, Nsid::BROADCAST, 0, LEN as u32 / 4 - 1);
    let epoch = shared.read(|state| state.epoch);
    let read = errands::send(shared, epoch, command, vec![0; LEN], Duration::ZERO).await;
    let log = read.and_then(|reply| match reply.completion.status() {
        status if status.is_success() => {
            Ok(log::Health::read_from_bytes(&reply.data).expect("the buffer has its size"))
        }
        status => Err(rejected("reading the health log", status)),
    });
    log.map_err(|cause| cause.about(&shared.route))
}
