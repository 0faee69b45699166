//! What a user may choose about a port.

use std::fmt::Display;
use std::path::PathBuf;

use crate::error::{ErrorKind, Result, invalid};
use crate::event::Direction;
use crate::path::{Offloads, choose_tx};
use crate::ring::{Thresholds, check_ring};
use crate::setup::Filters;

/// An entry of the RSS table has eight bits.
const MAX_QUEUES: u16 = 256;
pub(crate) const CRC_LEN: u16 = 4;
/// An Ethernet header, two VLAN tags and the CRC.
const FRAME_OVERHEAD: u16 = 14 + 2 * 4 + CRC_LEN;
const MIN_MTU: u16 = 68;
const MAX_MTU: u16 = 9728 - FRAME_OVERHEAD;
/// The device spreads a frame over no more buffers than this.
const MAX_BUFFERS: u32 = 5;

/// The key of Microsoft's RSS specification, which many drivers use.
const RSS_KEY: [u8; 40] = [
    0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3, 0x8f, 0xb0,
    0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3, 0x80, 0x30, 0xf2, 0x0c,
    0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
];

/// Settings for [`Port::open`](crate::Port::open), which checks them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) rx_queues: u16,
    pub(crate) tx_queues: u16,
    pub(crate) rx_descriptors: usize,
    pub(crate) tx_descriptors: usize,
    pub(crate) thresholds: Thresholds,
    pub(crate) max_simd_bits: Option<u16>,
    pub(crate) mtu: u16,
    pub(crate) filters: Filters,
    pub(crate) strip_vlan: bool,
    pub(crate) offloads: Offloads,
    pub(crate) rss_key: [u8; 40],
    pub(crate) package: Option<PathBuf>,
    pub(crate) allow_safe_mode: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            rx_queues: 1,
            tx_queues: 1,
            rx_descriptors: 1024,
            tx_descriptors: 1024,
            thresholds: Thresholds::default(),
            max_simd_bits: None,
            mtu: 1500,
            filters: Filters::default(),
            strip_vlan: false,
            offloads: Offloads::default(),
            rss_key: RSS_KEY,
            package: None,
            allow_safe_mode: false,
        }
    }
}

impl Options {
    /// The defaults that each method states. Whatever can be switched is off.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many queues RSS spreads packets over: 1, and at most 256.
    pub fn rx_queues(self, rx_queues: u16) -> Self {
        Self { rx_queues, ..self }
    }

    /// How many queues can send: 1, and at most 256.
    pub fn tx_queues(self, tx_queues: u16) -> Self {
        Self { tx_queues, ..self }
    }

    /// The size of each Rx ring: 1,024. It is a multiple of 32, from 64 to 4,096. The rings are
    /// kept full, so the pool needs this many buffers for each.
    pub fn rx_descriptors(self, rx_descriptors: usize) -> Self {
        Self { rx_descriptors, ..self }
    }

    /// The size of each Tx ring: 1,024. It is a multiple of 32, from 64 to 4,096.
    pub fn tx_descriptors(self, tx_descriptors: usize) -> Self {
        Self { tx_descriptors, ..self }
    }

    /// How many buffers an Rx ring is given at a time: 32. It is a multiple of 8, up to half the
    /// ring.
    pub fn rx_rearm_threshold(mut self, descriptors: u16) -> Self {
        self.thresholds.rx_rearm = descriptors;
        self
    }

    /// After how many Tx descriptors the device is asked to report: 32, and at most half the ring.
    pub fn tx_report_threshold(mut self, descriptors: u16) -> Self {
        self.thresholds.tx_report = descriptors;
        self
    }

    /// A Tx ring looks for those reports once this many descriptors are in flight: 32, and at most
    /// the whole ring.
    pub fn tx_reclaim_threshold(mut self, descriptors: u16) -> Self {
        self.thresholds.tx_reclaim = descriptors;
        self
    }

    /// The widest data path to use: 64 (scalar), 128, 256 or 512. By default the processor decides.
    pub fn max_simd_bitwidth(self, bits: u16) -> Self {
        Self { max_simd_bits: Some(bits), ..self }
    }

    /// The longest payload: 1,500, and from 68 to 9,702. A frame may be 22 bytes longer, without
    /// its CRC, which leaves room for two VLAN tags.
    pub fn mtu(self, mtu: u16) -> Self {
        Self { mtu, ..self }
    }

    /// Receives every frame, whatever its destination.
    pub fn promiscuous(mut self, on: bool) -> Self {
        self.filters.promiscuous = on;
        self
    }

    /// Moves a received frame's VLAN tag into the packet's metadata.
    pub fn strip_vlan(self, strip_vlan: bool) -> Self {
        Self { strip_vlan, ..self }
    }

    /// Lets a packet ask for a VLAN tag to be inserted.
    pub fn insert_vlan(mut self, on: bool) -> Self {
        self.offloads.tx_vlan = on;
        self
    }

    /// Lets a packet ask for its checksums to be filled in.
    pub fn tx_checksums(mut self, on: bool) -> Self {
        self.offloads.tx_checksums = on;
        self
    }

    /// Lets a TCP packet ask to be cut into segments.
    pub fn tso(mut self, on: bool) -> Self {
        self.offloads.tso = on;
        self
    }

    /// The Toeplitz key. The default is the well-known one, so senders can predict their queue;
    /// give a random one if they are not to be trusted.
    pub fn rss_key(self, rss_key: [u8; 40]) -> Self {
        Self { rss_key, ..self }
    }

    /// The DDP package's file, or the directory to find it in. By default it is looked for where
    /// Linux looks.
    pub fn package(self, path: impl Into<PathBuf>) -> Self {
        Self { package: Some(path.into()), ..self }
    }

    /// Goes on if there is no usable package, with one Rx queue and no RSS, checksums or Tx
    /// offloads. [`PortInfo`](crate::PortInfo) says whether it came to that.
    pub fn allow_safe_mode(self, allow_safe_mode: bool) -> Self {
        Self { allow_safe_mode, ..self }
    }

    /// Checks what can be checked with neither a device nor a pool.
    pub(crate) fn check(&self) -> Result<()> {
        for (direction, queues, descriptors) in [
            (Direction::Rx, self.rx_queues, self.rx_descriptors),
            (Direction::Tx, self.tx_queues, self.tx_descriptors),
        ] {
            if !(1..=MAX_QUEUES).contains(&queues) {
                return Err(invalid(format_args!(
                    "a port cannot have {queues} {direction} queues; ask for 1 to {MAX_QUEUES}"
                )));
            }
            check_ring(direction, descriptors, self.thresholds).map_err(invalid)?;
        }
        choose_tx(self.max_simd_bits, self.offloads).map_err(invalid)?;
        check_mtu(self.mtu, u16::MAX)
    }

    /// With the CRC.
    pub(crate) fn max_frame(&self) -> u16 {
        self.mtu + FRAME_OVERHEAD
    }

    /// Turns a fault of the package into `None`, if the user allows it.
    pub(crate) fn or_safe_mode<T>(
        &self,
        loaded: Result<T>,
        port: impl Display,
    ) -> Result<Option<T>> {
        match loaded {
            Err(cause) if self.allow_safe_mode && cause.kind() == ErrorKind::Package => {
                if self.rx_queues > 1 {
                    let queues = self.rx_queues;
                    return Err(
                        cause.about(format_args!("safe mode has one Rx queue, not {queues}"))
                    );
                }
                tracing::warn!("{port}: in safe mode, without RSS or offloads, because {cause}");
                Ok(None)
            }
            loaded => loaded.map(Some),
        }
    }
}

pub(crate) fn check_mtu(mtu: u16, buffer_len: u16) -> Result<()> {
    if !(MIN_MTU..=MAX_MTU).contains(&mtu) {
        return Err(invalid(format_args!(
            "an MTU of {mtu} is not possible; choose one from {MIN_MTU} to {MAX_MTU}"
        )));
    }
    let room = MAX_BUFFERS * u32::from(buffer_len) - u32::from(FRAME_OVERHEAD);
    if u32::from(mtu) > room {
        return Err(invalid(format_args!(
            "an MTU of {mtu} needs more than {MAX_BUFFERS} buffers of {buffer_len} bytes; \
             choose at most {room}, or a pool with larger buffers"
        )));
    }
    Ok(())
}
