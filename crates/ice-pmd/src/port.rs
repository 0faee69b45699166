//! A port, as its user sees it.

mod filters;
mod generic;
mod recovery;
mod rings;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use packet_core::{Link, Pool, Stats};
use vfio_pci::{Address, Function};

use self::rings::{Paths, Rings};
use crate::clock::{Clock, SystemClock};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, error, invalid, system};
use crate::event::{Direction, Event};
use crate::info::PortInfo;
use crate::options::{Options, check_mtu};
use crate::package::{self, Package};
use crate::path::PathChoice;
use crate::ring::MappedPool;
use crate::rx::RxQueue;
use crate::setup::{Setup, Totals};
use crate::tx::TxQueue;

/// One port of an E810, which is one PCI function.
///
/// Its queues go to the cores that forward, and the port stays with a thread that may block. That
/// thread calls [`maintain`](Self::maintain) about ten times a second. Dropping the port stops it
/// and releases the device; handles to its queues then move nothing.
pub struct Port {
    name: String,
    numa_node: Option<u32>,
    /// As they now are, with every change since opening.
    options: Options,
    info: PortInfo,
    paths: Paths,
    /// Whether the user wants the queues to run. A reset does not change it.
    started: bool,
    link: Link,
    events: VecDeque<Event>,
    totals: Totals,
    /// What the rings had counted when they were dropped.
    final_counts: Stats,
    /// Or why the device has gone for good.
    hardware: Result<Hardware>,
}

struct Hardware {
    device: Device,
    /// Kept, because a reset of the whole adapter loses it. `None` in safe mode.
    package: Option<Package>,
    rings: Rings,
    state: State,
}

enum State {
    Ready(Box<Setup>),
    /// The setup is lost, and is made again as soon as the adapter allows.
    Resetting {
        deadline: Instant,
    },
    /// That failed. Only [`Port::start`] tries again.
    Failed(Error),
}

/// Opens a port on a function that may be a model.
pub fn open_function(function: Arc<dyn Function>, pool: &Pool, options: &Options) -> Result<Port> {
    open_with_clock(function, pool, options, Arc::new(SystemClock))
}

/// As [`open_function`], with deadlines that go by `clock`.
pub fn open_with_clock(
    function: Arc<dyn Function>,
    pool: &Pool,
    options: &Options,
    clock: Arc<dyn Clock>,
) -> Result<Port> {
    let name = function.to_string();
    let port = Device::new(function, clock).and_then(|device| Port::new(device, pool, options));
    let mut port = port.map_err(|cause| cause.about(name))?;
    port.start()?;
    Ok(port)
}

impl Port {
    /// Opens and starts the port at a PCI address, such as `0000:01:00.0`, which is bound to
    /// `vfio-pci`. It receives into `pool`. This blocks during bring-up, but not for the link.
    pub fn open(address: &str, pool: &Pool, options: &Options) -> Result<Self> {
        let address: Address = address.parse().map_err(invalid)?;
        // Opening a function resets it.
        options.check().map_err(|cause| cause.about(address))?;
        open_function(vfio_pci::open(address).map_err(system)?, pool, options)
    }

    fn new(device: Device, pool: &Pool, options: &Options) -> Result<Self> {
        let function = device.function();
        options.check()?;
        let pool = MappedPool::new(function.dma(), pool).map_err(invalid)?;
        check_mtu(options.mtu, pool.rx_buffer_len())?;
        let package = package::find(options.package.as_deref(), function.serial_number());
        let package = options.or_safe_mode(package, function)?;

        let (mut setup, info) = Setup::bring_up(&device, package.as_ref(), options)?;
        let paths = Paths::choose(options, &info, pool.rx_buffer_len())?;
        let rings = Rings::new(&device, &pool, options, &paths)?;
        let package = package.filter(|_| info.package.is_some());
        Ok(Self {
            name: function.to_string(),
            numa_node: function.numa_node(),
            // The rings now count on the offloads, so a reset must not fall back to safe mode.
            options: options.clone().allow_safe_mode(false),
            info,
            paths,
            started: false,
            link: setup.link()?,
            events: VecDeque::new(),
            totals: Totals::default(),
            final_counts: Stats::default(),
            hardware: Ok(Hardware { device, package, rings, state: State::Ready(setup.into()) }),
        })
    }

    /// What bring-up found, and what it switched on.
    pub fn info(&self) -> &PortInfo {
        &self.info
    }

    /// The data path that receives, and why it was chosen.
    pub fn rx_path(&self) -> &PathChoice {
        &self.paths.rx
    }

    /// The data path that sends, and why it was chosen.
    pub fn tx_path(&self) -> &PathChoice {
        &self.paths.tx
    }

    /// The only handle to a receive queue. It stays good across stops and resets.
    ///
    /// It fails with `InvalidInput` if there is no such queue, and `InUse` while another
    /// handle to it lives.
    pub fn rx_queue(&mut self, index: u16) -> Result<RxQueue> {
        self.queue(Direction::Rx, index, self.options.rx_queues, Rings::rx_queue)
    }

    /// The only handle to a transmit queue. It fails as [`rx_queue`](Self::rx_queue) does.
    pub fn tx_queue(&mut self, index: u16) -> Result<TxQueue> {
        self.queue(Direction::Tx, index, self.options.tx_queues, Rings::tx_queue)
    }

    fn queue<Q>(
        &self,
        direction: Direction,
        index: u16,
        count: u16,
        take: fn(&Rings, u16) -> Option<Q>,
    ) -> Result<Q> {
        if index >= count {
            let message =
                format!("there is no {direction} queue {index}; it was opened with {count}");
            return Err(invalid(message).about(self));
        }
        let hardware = self.hardware.as_ref().map_err(|cause| cause.clone().about(self))?;
        take(&hardware.rings, index).ok_or_else(|| {
            let message =
                format!("{self}: {direction} queue {index} is in use; drop its handle first");
            error(ErrorKind::InUse, message)
        })
    }

    /// Stops the queues, and returns the buffers in their rings to the pool. The link stays up.
    ///
    /// The queues have stopped even after an error: the device is then cut off, and reset.
    pub fn stop(&mut self) -> Result<()> {
        self.started = false;
        self.if_ready(|setup, rings| rings.stop(setup))
    }

    /// Starts the queues again, at once or when a reset has ended. If the port had failed to
    /// recover from a reset, this tries again.
    pub fn start(&mut self) -> Result<()> {
        self.started = true;
        self.forgive_failure();
        let (options, paths) = (self.options.clone(), self.paths.clone());
        let started = self.if_ready(|setup, rings| rings.start(setup, &options, &paths));
        started.and_then(|()| self.recover())
    }

    /// The longest payload.
    pub fn mtu(&self) -> u16 {
        self.options.mtu
    }

    /// Changes the longest payload, within the limits of [`Options::mtu`]. A running port stops for
    /// a moment, and loses the packets in its rings.
    pub fn set_mtu(&mut self, mtu: u16) -> Result<()> {
        let buffer_len = self.hardware.as_ref().map_err(|cause| cause.clone().about(&self))?;
        let buffer_len = buffer_len.rings.buffer_len();
        check_mtu(mtu, buffer_len).map_err(|cause| cause.about(&self))?;
        if mtu == self.options.mtu {
            return Ok(());
        }
        self.if_ready(|setup, rings| rings.stop(setup))?;
        self.options.mtu = mtu;
        self.paths = Paths::choose(&self.options, &self.info, buffer_len)?;
        if self.started { self.start() } else { Ok(()) }
    }

    /// The state of the link, after the events that have arrived.
    pub fn link(&mut self) -> Link {
        // A failure takes the link down, and is reported as an event and by `maintain`.
        let _ = self.follow_link();
        self.link
    }

    /// What has passed since the port was opened. Packets are counted by the queues, and bytes by
    /// the device, which includes those of missed frames.
    pub fn stats(&mut self) -> Stats {
        // Without the device, the last reading stands.
        let _ = self.collect_counters();
        let mut stats = self.final_counts;
        self.totals.add_to(&mut stats);
        if let Ok(hardware) = &self.hardware {
            hardware.rings.add_to(&mut stats);
        }
        stats
    }

    /// The oldest event that [`maintain`](Self::maintain), or any other call, has come across. The
    /// last 256 are kept.
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }
}

impl Drop for Hardware {
    fn drop(&mut self) {
        let Some(mut setup) = self.state.take_setup(&self.device) else { return };
        let closed = match setup.check().and_then(|()| self.rings.stop(&mut setup)) {
            Ok(()) => setup.tear_down(),
            Err(cause) => {
                self.rings.abandon(&self.device, Some(setup));
                Err(cause)
            }
        };
        // Whatever the firmware still holds goes with this. A reset of the adapter does as much.
        let reset = match self.device.settled() {
            Ok(Some(_)) => self.device.reset_function(),
            Ok(None) | Err(_) => Ok(()),
        };
        if let Err(cause) = closed.and(reset) {
            tracing::warn!("{}: not closed in good order: {cause}", self.device.function());
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut port = f.debug_struct("Port");
        port.field("name", &self.name).field("link", &self.link).finish_non_exhaustive()
    }
}
