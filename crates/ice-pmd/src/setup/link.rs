//! The MAC, the PHY and the state of the link. Nothing here waits for the link to come up.

use packet_core::Link;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::discovery::Firmware;
use crate::admin::{Admin, Command, Opcode, Reply, Status};
use crate::error::Result;
use crate::registers as reg;

#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
struct LinkStatus {
    media_conflicts: u8,
    config_errors: u8,
    link: u8,
    details: [u8; 7],
    /// One bit of [`SPEEDS_MBPS`].
    speed: u16,
}

/// With the PHY types that follow what is read of it.
const LINK_STATUS_LEN: usize = 32;
const LINK_UP: u8 = 1;
const MEDIA_PRESENT: u8 = 1 << 6;
const UNSUPPORTED_MEDIA: u8 = 1 << 7;
const SPEEDS_MBPS: [u32; 11] =
    [10, 100, 1_000, 2_500, 5_000, 10_000, 20_000, 25_000, 40_000, 50_000, 100_000];

impl LinkStatus {
    fn link(self) -> Link {
        if self.link & LINK_UP == 0 {
            return Link::Down;
        }
        Link::up(SPEEDS_MBPS.get(self.speed.trailing_zeros() as usize).copied())
    }
}

/// How the PHY's capabilities and its configuration both begin.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Abilities {
    types: u128,
    flags: u8,
    low_power_and_negotiation: u8,
    energy_efficiency: [u16; 2],
}

#[derive(FromBytes)]
#[repr(C)]
struct PhyCapabilities {
    abilities: Abilities,
    phy_id_and_firmware: [u8; 12],
    fec_and_module_enforcement: [u8; 2],
    modules: [u8; 524],
}

const PHY_ENABLE_LINK: u8 = 1 << 3;
/// In capabilities, this says that the PHY negotiates. In a configuration it is reserved.
const PHY_NEGOTIATES: u8 = 1 << 4;
const PHY_APPLY_NOW: u8 = 1 << 5;
const PHY_AUTO_FEC: u8 = 1 << 7;

impl PhyCapabilities {
    /// All that decides whether a link can come up.
    fn negotiation(&self) -> (u128, u8, u8, u8) {
        let Abilities { types, flags, low_power_and_negotiation, .. } = self.abilities;
        let [fec, _] = self.fec_and_module_enforcement;
        (types, flags & PHY_AUTO_FEC, low_power_and_negotiation, fec)
    }
}

#[derive(Clone, Copy)]
enum Report {
    ForMedia = 1 << 1,
    Active = 1 << 2,
    /// As `ForMedia`, with the board's overrides.
    Default = 1 << 3,
}

pub(super) struct Phy {
    port: u8,
    default_report: Report,
    has_media: bool,
}

impl Phy {
    /// Asks for an event when the link or the module changes, from the next [`Self::refresh`] on.
    pub(super) fn new(admin: &mut Admin, port: u8, firmware: Firmware) -> Result<Self> {
        const UP_DOWN: u16 = 1 << 1;
        const MEDIA: u16 = 1 << 2;
        const MODULE_UNQUALIFIED: u16 = 1 << 8;
        let masked = !(UP_DOWN | MEDIA | MODULE_UNQUALIFIED);
        let command = Command::new(Opcode::SET_EVENT_MASK).params([port.into(), 0, 0, 0, masked]);
        survive(admin, &command)?;

        let default_report =
            if firmware.api >= [1, 7, 3] { Report::Default } else { Report::ForMedia };
        Ok(Self { port, default_report, has_media: false })
    }

    /// Reads the link's state. The firmware sends one event for each time that it is asked.
    pub(super) fn refresh(&mut self, admin: &mut Admin) -> Result<Link> {
        const ENABLE_EVENT: u16 = 3;
        let command =
            Command::new(Opcode::GET_LINK_STATUS).params([self.port.into(), ENABLE_EVENT]);
        let status: LinkStatus = admin.run(command.receive(LINK_STATUS_LEN))?.read()?;

        let had_media = std::mem::replace(&mut self.has_media, status.link & MEDIA_PRESENT != 0);
        if self.has_media && !had_media && status.link() == Link::Down {
            if status.media_conflicts & UNSUPPORTED_MEDIA != 0 {
                let function = admin.device().function();
                tracing::warn!("{function}: the firmware does not support the module in this port");
            }
            self.enable(admin)?;
        }
        Ok(status.link())
    }

    /// An earlier driver may have left the PHY off, or set for another module, speed or FEC. One
    /// that has its defaults is left alone, because a new configuration restarts the negotiation.
    fn enable(&self, admin: &mut Admin) -> Result<()> {
        let active = self.capabilities(admin, Report::Active)?;
        let wanted = self.capabilities(admin, self.default_report)?;
        let (Some(active), Some(wanted)) = (active, wanted) else { return Ok(()) };
        let mut abilities = wanted.abilities;
        if active.abilities.flags & PHY_ENABLE_LINK != 0
            && active.negotiation() == wanted.negotiation()
        {
            return Ok(());
        }
        abilities.flags = abilities.flags & !PHY_NEGOTIATES | PHY_ENABLE_LINK | PHY_APPLY_NOW;
        let config = [abilities.as_bytes(), &wanted.fec_and_module_enforcement].concat();
        let command = Command::new(Opcode::SET_PHY_CONFIG).params(self.port).send(&config[..]);
        survive(admin, &command).map(drop)
    }

    fn capabilities(&self, admin: &mut Admin, report: Report) -> Result<Option<PhyCapabilities>> {
        let command = Command::new(Opcode::GET_PHY_CAPABILITIES).params([0, report as u16]);
        let reply = survive(admin, &command.receive(size_of::<PhyCapabilities>()))?;
        reply.map(|reply| reply.read()).transpose()
    }
}

/// A refusal costs the link at most, and not the port: its module can be changed.
fn survive(admin: &mut Admin, command: &Command) -> Result<Option<Reply>> {
    let reply = admin.attempt(command)?;
    match reply.status() {
        Status::OK => return Ok(Some(reply)),
        // The management controller has the link, and keeps it up.
        Status::EMODE => {}
        _ => tracing::warn!("{}: {}", admin.device().function(), reply.refusal()),
    }
    Ok(None)
}

/// The state that a link event reports, if it carries one.
pub(super) fn from_event(event: &Reply) -> Option<Link> {
    event.read().ok().map(LinkStatus::link)
}

/// `max_frame` includes the CRC.
pub(super) fn configure_mac(admin: &mut Admin, max_frame: u16) -> Result<()> {
    #[derive(FromZeros, IntoBytes, Immutable)]
    #[repr(C)]
    struct Config {
        max_frame: u16,
        pacing: u8,
        priorities: u8,
        pause_quanta: u16,
        pause_refresh: u16,
    }
    // The command sets the pause timers too, so it is given the present ones.
    let config = Config {
        max_frame,
        pause_quanta: admin.device().read(reg::PRTMAC_TX_PAUSE_QUANTA) as u16,
        pause_refresh: admin.device().read(reg::PRTMAC_TX_PAUSE_REFRESH_TIMER) as u16,
        ..Config::new_zeroed()
    };
    admin.run(Command::new(Opcode::SET_MAC_CONFIG).params(config)).map(drop)
}
