//! Bring-up, and all that it makes in the device. A reset loses the lot, and it is made again.

mod context;
mod counters;
mod discovery;
mod faults;
mod link;
mod queues;
mod rss;
mod scheduler;
mod switch;
mod vsi;

use std::time::Duration;

use packet_core::Link;

use self::counters::Counters;
pub(crate) use self::counters::Totals;
use self::discovery::{Capabilities, Firmware, Place, VlanMode};
use self::link::Phy;
use self::rss::Rss;
use self::scheduler::Scheduler;
pub(crate) use self::switch::Filters;
use self::switch::Switch;
use self::vsi::Vsi;
use crate::admin::{Admin, Command, Opcode};
use crate::device::Device;
use crate::error::{ErrorKind, Result, error, invalid};
use crate::info::PortInfo;
use crate::options::Options;
use crate::package::{Active, Package};
use crate::path::Offloads;

/// Firmware that is still starting answers with a critical error.
const CONTACT_TRIES: u32 = 10;
const CONTACT_PAUSE: Duration = Duration::from_millis(100);

/// A function that is ready for its queues. Dropping it turns bus mastering off.
pub(crate) struct Setup {
    admin: Admin,
    firmware: Firmware,
    capabilities: Capabilities,
    place: Place,
    scheduler: Scheduler,
    vsi: Vsi,
    switch: Switch,
    rss: Option<Rss>,
    phy: Phy,
    counters: Counters,
}

impl Setup {
    /// Bus mastering must be off.
    pub(crate) fn bring_up(
        device: &Device,
        package: Option<&Package>,
        options: &Options,
    ) -> Result<(Self, PortInfo)> {
        // 1. Reset, and the admin queues.
        let (mut admin, firmware) = contact(device)?;

        // 2. Discovery.
        discovery::clear_leftovers(&mut admin)?;
        let capabilities = Capabilities::read(&mut admin)?;
        check_queues(&capabilities, options)?;
        let place = Place::read(&mut admin)?;
        let mac_address = discovery::mac_address(&mut admin)?;

        // 3. The package, and what depends on it.
        let active = activate(&mut admin, package, options)?;
        let vlan_mode = VlanMode::adopt(&mut admin)?;

        // 4. The VSI, its branch of the scheduler, and the rules that lead to it.
        let vsi = Vsi::add(&mut admin, place, vlan_mode, options)?;
        let scheduler = Scheduler::build(&mut admin, place.port, options.tx_queues)?;
        let mut switch = Switch::new(place.port, vsi, mac_address);
        switch.apply(&mut admin, &options.filters)?;
        announce_driver(&mut admin)?;
        vsi.take_over_lldp(&mut admin, firmware)?;

        // 5. Receive-side scaling.
        let mut rss = None;
        if let Some(groups) = active.as_ref().and_then(|active| active.hash_groups.as_ref()) {
            rss::spread(&mut admin, vsi, capabilities.rss_table_len, options)?;
            rss = Some(Rss::enable(&mut admin, place.function, vsi, groups)?);
        }

        // 6. What is watched from here on.
        queues::flush_descriptors_promptly(device);
        faults::watch(device, place.function);
        let phy = Phy::new(&mut admin, place.port, firmware)?;
        let counters = Counters::new(device, place.port, vsi);

        let offloads = if active.is_some() { options.offloads } else { Offloads::default() };
        let info = PortInfo {
            mac_address,
            firmware: firmware.to_string(),
            package: active.as_ref().map(|active| active.identity.to_string()),
            rss: rss.is_some(),
            rx_checksums: active.is_some(),
            tx_checksums: offloads.tx_checksums,
            insert_vlan: offloads.tx_vlan,
            tso: offloads.tso,
        };
        let setup = Self {
            admin,
            firmware,
            capabilities,
            place,
            scheduler,
            vsi,
            switch,
            rss,
            phy,
            counters,
        };
        Ok((setup, info))
    }

    /// Gives everything back, once the queues are off.
    pub(crate) fn tear_down(mut self) -> Result<()> {
        const UNLOADING: u8 = 1;
        self.switch.clear(&mut self.admin)?;
        if let Some(rss) = &self.rss {
            rss.free(&mut self.admin)?;
        }
        self.scheduler.remove(&mut self.admin)?;
        self.vsi.free(&mut self.admin, self.firmware)?;
        self.admin.farewell(&Command::new(Opcode::QUEUE_SHUTDOWN).params(UNLOADING))
    }

    /// Fails if this setup has been lost.
    pub(crate) fn check(&self) -> Result<()> {
        self.admin.check()
    }

    pub(crate) fn set_filters(&mut self, filters: &Filters) -> Result<()> {
        self.switch.apply(&mut self.admin, filters)
    }

    /// `max_frame` includes the CRC.
    pub(crate) fn set_max_frame(&mut self, max_frame: u16) -> Result<()> {
        link::configure_mac(&mut self.admin, max_frame)
    }

    pub(crate) fn link(&mut self) -> Result<Link> {
        self.phy.refresh(&mut self.admin)
    }

    /// The states that the link has been in since the last call, if it has changed at all.
    pub(crate) fn link_changes(&mut self) -> Result<Vec<Link>> {
        let (mut events, overflowed) = self.admin.events()?;
        events.retain(|event| event.opcode() == Opcode::GET_LINK_STATUS);
        let mut states: Vec<_> = events.iter().filter_map(link::from_event).collect();
        if overflowed || !events.is_empty() {
            states.push(self.link()?);
        }
        Ok(states)
    }

    pub(crate) fn collect_counters(&mut self, totals: &mut Totals) -> Result<()> {
        self.counters.collect(&self.admin, totals)
    }
}

fn contact(device: &Device) -> Result<(Admin, Firmware)> {
    let attempt = || -> Result<_> {
        let mut admin = Admin::new(device, device.reset()?)?;
        let firmware = Firmware::read(&mut admin)?;
        Ok((admin, firmware))
    };
    for _ in 1..CONTACT_TRIES {
        match attempt() {
            Err(cause) if cause.kind() == ErrorKind::Resetting => device.sleep(CONTACT_PAUSE),
            outcome => return outcome,
        }
    }
    attempt()
}

fn check_queues(capabilities: &Capabilities, options: &Options) -> Result<()> {
    let addressable = 1 << capabilities.rss_entry_bits.min(16);
    let limits = [
        ("Rx", options.rx_queues, capabilities.rx_queues.min(addressable)),
        ("Tx", options.tx_queues, capabilities.tx_queues),
    ];
    match limits.into_iter().find(|&(_, wanted, most)| u32::from(wanted) > most) {
        Some((direction, wanted, most)) => Err(invalid(format_args!(
            "{wanted} {direction} queues are more than this function has; ask for at most {most}"
        ))),
        None => Ok(()),
    }
}

/// `None` in safe mode.
fn activate(
    admin: &mut Admin,
    package: Option<&Package>,
    options: &Options,
) -> Result<Option<Active>> {
    let Some(package) = package else { return Ok(None) };
    let active = options.or_safe_mode(package.activate(admin), admin.device().function())?;
    if let Some(Active { identity, hash_groups: None }) = &active
        && options.rx_queues > 1
    {
        let message = format!(
            "the adapter already runs DDP package {identity}, and RSS needs that package's tables; \
             name its file, or use one Rx queue"
        );
        return Err(error(ErrorKind::Package, message));
    }
    Ok(active)
}

/// The management controller shows this, and takes it to mean that a driver is running.
fn announce_driver(admin: &mut Admin) -> Result<()> {
    let version = [
        env!("CARGO_PKG_VERSION_MAJOR"),
        env!("CARGO_PKG_VERSION_MINOR"),
        env!("CARGO_PKG_VERSION_PATCH"),
    ];
    let version = version.map(|part| part.parse().unwrap_or(u8::MAX));
    admin.run(Command::new(Opcode::DRIVER_VERSION).params(version).send(b"millrace")).map(drop)
}
