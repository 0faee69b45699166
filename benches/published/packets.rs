//! One core that forwards 64-byte frames between two E810 ports.

#[path = "../../crates/ice-pmd/benches/rig/mod.rs"]
mod rig;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ice_model::{Card, Traffic};
use ice_pmd::Path;
use millrace::reactor::internal::node_of_core;
use millrace_pktfwd::internal::{ModelPort, Plan, Workers};
use packet_core::{Pool, PoolOptions, Port};

use self::rig::{BURSTS_A_PORT, ROUND, Rig};
use super::Setup;
use super::sampler::{Details, Load, Sample};
use crate::{Pinned, pin_to};

const RING: usize = 1024;
const MAINTENANCE_PERIOD: Duration = Duration::from_millis(100);
/// For links to come up, and for a tester to start.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) fn driver(path: Path, setup: &Setup) -> Box<dyn Load> {
    Box::new(Driver { _pinned: pin_to(setup.cores()[0]), rig: Rig::new(path) })
}

/// It takes turns with the models, and only its own are timed.
struct Driver {
    rig: Rig,
    _pinned: Pinned,
}

impl Load for Driver {
    fn observe(&mut self, window: Duration) -> Result<Sample> {
        let (began, mut sample) = (Instant::now(), Sample { count: 0, time: Duration::ZERO });
        while sample.count == 0 || began.elapsed() < window {
            self.rig.step_models();
            let start = Instant::now();
            self.rig.forward(BURSTS_A_PORT);
            sample.time += start.elapsed();
            sample.count += ROUND;
        }
        Ok(sample)
    }

    fn finish(self: Box<Self>) -> Result<Details> {
        self.rig.finish();
        Ok(Details { lost: Some(0), ..Details::default() })
    }
}

pub(super) fn forwarding(path: Path, setup: &Setup) -> Result<Box<dyn Load>> {
    let core = setup.cores()[0];
    let pool = Pool::new(8 * RING, &PoolOptions::new().numa_node(node_of_core(core)))?;
    let mut options = ice_pmd::Options::new()
        .rx_descriptors(RING)
        .tx_descriptors(RING)
        .promiscuous(true)
        .max_simd_bitwidth(path.bits());
    if let Some(package) = &setup.config.package {
        options = options.package(package);
    }
    let (mut ports, mut models) = (Vec::<Box<dyn Port>>::new(), Vec::new());
    for index in 0..2 {
        match setup.config.ports.get(index) {
            Some(card) => {
                let port = ice_pmd::Port::open(&card.0.to_string(), &pool, &options)?;
                check_path(&port, path)?;
                ports.push(Box::new(port));
            }
            None => {
                let port = ModelPort::open(index as u8, &pool, &options)?;
                check_path(port.driver(), path)?;
                port.card().generate(Traffic { frame_len: 64, ..Traffic::default() })?;
                models.push(port.card().clone());
                ports.push(Box::new(port));
            }
        }
    }
    let mut borrowed = Vec::from_iter(ports.iter_mut().map(|port| &mut **port as &mut dyn Port));
    let workers = Workers::start(Plan::default().streams(&mut borrowed, &pool)?, &[Some(core)])?;
    let mut load =
        Forwarding { workers, ports, models, maintained: Instant::now(), lost_before: 0 };
    load.observe(Duration::ZERO)?;
    load.lost_before = load.lost()?;
    Ok(Box::new(load))
}

fn check_path(port: &ice_pmd::Port, path: Path) -> Result<()> {
    for chosen in [port.rx_path(), port.tx_path()] {
        ensure!(chosen.path() == path, "{port} does not take the {path} path, but {chosen}");
    }
    Ok(())
}

/// `pktfwd`'s loop. Models make their own traffic, and cards need a tester's.
struct Forwarding {
    /// First, so that it lets go of the queues before their ports close.
    workers: Workers,
    ports: Vec<Box<dyn Port>>,
    models: Vec<Card>,
    maintained: Instant,
    /// What came before the core had started.
    lost_before: u64,
}

impl Forwarding {
    fn lost(&mut self) -> Result<u64> {
        let mut lost = self.workers.totals().dropped;
        for port in &mut self.ports {
            lost += port.stats()?.rx_missed;
        }
        Ok(lost)
    }
}

impl Load for Forwarding {
    fn observe(&mut self, window: Duration) -> Result<Sample> {
        let (before, began) = (self.workers.totals().sent, Instant::now());
        loop {
            let left = window.saturating_sub(began.elapsed());
            sleep(left.clamp(Duration::from_micros(100), MAINTENANCE_PERIOD));
            let (count, time) = (self.workers.totals().sent - before, began.elapsed());
            if self.maintained.elapsed() >= MAINTENANCE_PERIOD {
                self.maintained = Instant::now();
                self.ports.iter_mut().try_for_each(|port| port.maintain())?;
            }
            if count > 0 && time >= window {
                return Ok(Sample { count, time });
            }
            ensure!(
                time < window + PATIENCE,
                "no frame came in {PATIENCE:?}; check the links, and have a tester send to both ports"
            );
        }
    }

    fn finish(mut self: Box<Self>) -> Result<Details> {
        let lost = self.lost()? - self.lost_before;
        self.workers.stop();
        for model in &self.models {
            let (violations, counts) = (model.violations(), model.counts());
            ensure!(violations.is_empty(), "the model refused {violations:?}");
            ensure!(
                counts.corrupt + counts.reordered == 0,
                "the model was sent bad frames: {counts:?}"
            );
        }
        Ok(Details { lost: Some(lost), ..Details::default() })
    }
}
