//! Lends the rings to the device and takes them back. Buffers return to the pool only when the
//! device is known to have let go of them, and all that knowledge is in this file.

use std::sync::Arc;

use packet_core::Stats;

use crate::device::Device;
use crate::error::{ErrorKind, Result, error, invalid, system};
use crate::info::PortInfo;
use crate::options::{CRC_LEN, Options};
use crate::path::{Offloads, PathChoice, choose_rx, choose_tx};
use crate::registers as reg;
use crate::ring::{MappedPool, RingSetup};
use crate::rx::{RxQueue, RxRing};
use crate::setup::Setup;
use crate::tx::{TxQueue, TxRing};

/// The data paths, which follow from the options.
#[derive(Clone, Debug)]
pub(super) struct Paths {
    pub(super) rx: PathChoice,
    pub(super) tx: PathChoice,
    offloads: Offloads,
}

impl Paths {
    pub(super) fn choose(options: &Options, info: &PortInfo, buffer_len: u16) -> Result<Self> {
        let PortInfo { tx_checksums, insert_vlan: tx_vlan, tso, .. } = *info;
        let offloads = Offloads { tx_checksums, tx_vlan, tso };
        let scattered = options.max_frame() - CRC_LEN > buffer_len;
        let rx = choose_rx(options.max_simd_bits, scattered).map_err(invalid)?;
        let tx = choose_tx(options.max_simd_bits, offloads).map_err(invalid)?;
        Ok(Self { rx, tx, offloads })
    }
}

pub(super) struct Rings {
    rx: Vec<RxRing>,
    tx: Vec<TxRing>,
    buffer_len: u16,
    loan: Loan,
}

/// What the device has of the rings.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Loan {
    Nothing,
    /// Every queue is enabled and open.
    All,
    /// A start or a stop is under way, or did not finish.
    Unknown,
}

impl Rings {
    pub(super) fn new(
        device: &Device,
        pool: &Arc<MappedPool>,
        options: &Options,
        paths: &Paths,
    ) -> Result<Self> {
        let setup = |tail, descriptors, path: &PathChoice| RingSetup {
            dma: device.function().dma(),
            numa_node: device.function().numa_node(),
            pool,
            tail: device.register(tail),
            descriptors,
            thresholds: options.thresholds,
            path: path.path(),
        };
        let rx = (0..options.rx_queues).map(|queue| {
            RxRing::new(setup(reg::qrx_tail(queue), options.rx_descriptors, &paths.rx))
        });
        let tx = (0..options.tx_queues).map(|queue| {
            let setup = setup(reg::qtx_comm_dbell(queue), options.tx_descriptors, &paths.tx);
            TxRing::new(setup, paths.offloads, options.max_frame() - CRC_LEN)
        });
        Ok(Self {
            rx: rx.collect::<Result<_, _>>().map_err(system)?,
            tx: tx.collect::<Result<_, _>>().map_err(system)?,
            buffer_len: pool.rx_buffer_len(),
            loan: Loan::Nothing,
        })
    }

    pub(super) fn buffer_len(&self) -> u16 {
        self.buffer_len
    }

    pub(super) fn rx_queue(&self, index: u16) -> Option<RxQueue> {
        self.rx.get(usize::from(index))?.queue()
    }

    pub(super) fn tx_queue(&self, index: u16) -> Option<TxQueue> {
        self.tx.get(usize::from(index))?.queue()
    }

    pub(super) fn start(
        &mut self,
        setup: &mut Setup,
        options: &Options,
        paths: &Paths,
    ) -> Result<()> {
        if self.loan == Loan::All {
            return Ok(());
        }
        let max_frame = options.max_frame();
        setup.set_max_frame(max_frame)?;
        // A burst that outlasted the last stop has kept its ring's buffers.
        self.take_back()?;
        if let Err(cause) = self.prepare(max_frame, paths) {
            self.take_back()?;
            return Err(cause);
        }

        self.loan = Loan::Unknown;
        for (queue, ring) in (0..).zip(&mut self.tx) {
            setup.enable_tx(queue, (ring.base(), ring.descriptors()))?;
            ring.open();
        }
        for (queue, ring) in (0..).zip(&mut self.rx) {
            setup.enable_rx(
                queue,
                (ring.base(), ring.descriptors()),
                self.buffer_len,
                max_frame,
            )?;
            ring.open();
        }
        self.loan = Loan::All;
        Ok(())
    }

    fn prepare(&mut self, max_frame: u16, paths: &Paths) -> Result<()> {
        for ring in &mut self.tx {
            ring.set_max_frame(max_frame - CRC_LEN);
            ring.prepare().map_err(invalid)?;
        }
        for ring in &mut self.rx {
            ring.set_path(paths.rx.path());
            ring.prepare().map_err(invalid)?;
        }
        Ok(())
    }

    /// False after a start or a stop that failed half way. Only [`Self::abandon`] helps then.
    pub(super) fn are_sound(&self) -> bool {
        self.loan != Loan::Unknown
    }

    pub(super) fn stop(&mut self, setup: &mut Setup) -> Result<()> {
        if self.loan == Loan::Nothing {
            return Ok(());
        }
        self.loan = Loan::Unknown;
        self.pause()?;
        (0..).zip(&self.rx).try_for_each(|(queue, _)| setup.disable_rx(queue))?;
        (0..).zip(&self.tx).try_for_each(|(queue, _)| setup.disable_tx(queue))?;
        self.loan = Loan::Nothing;
        self.take_back()
    }

    /// Stops without the firmware's help. The setup goes too, so that bus mastering cannot come
    /// back before a reset has made the device forget the rings.
    pub(super) fn abandon(&mut self, device: &Device, setup: Option<Setup>) {
        let paused = self.pause();
        drop(setup);
        if self.loan != Loan::Nothing {
            self.loan = if device.cut_off() { Loan::Nothing } else { Loan::Unknown };
        }
        if let Err(cause) = paused.and_then(|()| self.take_back()) {
            tracing::error!("{}: {cause}", device.function());
        }
    }

    /// Notes that a new setup, and so a reset, has come since the rings were lent.
    pub(super) fn outlived_by(&mut self, _new: &Setup) {
        self.loan = Loan::Nothing;
    }

    /// Shuts every handle out, even if one fails.
    fn pause(&mut self) -> Result<()> {
        let rx = self.rx.iter_mut().map(RxRing::pause);
        let all = rx.chain(self.tx.iter_mut().map(TxRing::pause)).fold(Ok(()), Result::and);
        all.map_err(|cause| error(ErrorKind::TimedOut, cause.to_string()))
    }

    fn take_back(&mut self) -> Result<()> {
        if self.loan != Loan::Nothing {
            return Ok(());
        }
        let paused = self.pause();
        // SAFETY: the loan begins before any queue is enabled. It ends only once all have been
        // disabled, or bus mastering is off until the next reset, or that reset has happened.
        unsafe {
            self.rx.iter_mut().for_each(|ring| ring.reclaim());
            self.tx.iter_mut().for_each(|ring| ring.reclaim());
        }
        paused
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        for queue in self.rx.iter().map(RxRing::stats) {
            stats.rx_packets += queue.packets;
            stats.rx_errors += queue.dropped;
            stats.rx_no_buffer += queue.no_buffer;
        }
        for queue in self.tx.iter().map(TxRing::stats) {
            stats.tx_packets += queue.packets;
            stats.tx_refused += queue.dropped;
        }
    }
}
