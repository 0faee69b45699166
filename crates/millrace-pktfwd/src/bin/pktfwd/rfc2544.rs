//! The trials of the zero-loss search.
//!
//! Models offer traffic at a set rate, so with them `pktfwd` is the device under test. With other
//! ports it is the tester, of whatever carries their frames back to them.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use ice_model::{Counts, Traffic};
use millrace_pktfwd::internal::{Offer, Plan, Search, Workers, line_rate};
use packet_core::Link;
use serde::Serialize;

use crate::args::Args;
use crate::forward::{self, Moved};
use crate::ports::Ports;
use crate::signals::Stop;

const TRIAL_TIME: Duration = Duration::from_secs(2);
/// The RFC's wait for the last frames. A shorter trial waits as long as it lasted.
const RESIDUAL_TIME: Duration = Duration::from_secs(2);
/// A path that loses some of so few frames in a trial has no throughput.
const FEWEST_FRAMES: f64 = 100.0;

/// The search for one size of frame. Its rates are of all ports together.
#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Throughput {
    pub(crate) frame_size: usize,
    pub(crate) mpps: f64,
    /// Of the line rate, if the links' speeds are known.
    pub(crate) percent: Option<f64>,
    /// False if it was cut short, so that the true rate may be higher.
    pub(crate) complete: bool,
    pub(crate) trials: Vec<Trial>,
}

#[derive(Debug, Serialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Trial {
    mpps: f64,
    offered: u64,
    returned: u64,
    /// Frames that `pktfwd`, as the tester, was too slow to send.
    unsent: u64,
}

impl Trial {
    fn passed(&self) -> bool {
        self.returned == self.offered && self.unsent == 0
    }
}

impl Throughput {
    /// Whether the lowest rate that failed did so only because the tester could not send it.
    pub(crate) fn is_limited_by_tester(&self) -> bool {
        let last_failure = self.trials.iter().rfind(|trial| !trial.passed());
        last_failure.is_some_and(|trial| trial.returned == trial.offered)
    }
}

/// Adds to `results` as it goes, so that they outlast a failure.
pub(crate) fn run(
    args: &Args,
    ports: &mut Ports,
    stop: &Stop,
    moved: &mut Moved,
    results: &mut Vec<Throughput>,
) -> Result<()> {
    let (time, port_count) = (args.time.unwrap_or(TRIAL_TIME), ports.all.len() as f64);
    let mbps = slowest_link(ports);
    for frame_size in args.frame_sizes() {
        let line_rate = mbps.map(|mbps| line_rate(mbps, frame_size));
        let ceiling = args.max_rate.or(line_rate);
        let ceiling = ceiling.context("a link is down or has no known speed; give --max-rate")?;
        let mut search = Search::new(FEWEST_FRAMES / time.as_secs_f64(), ceiling);
        let (plan, cores) = (Plan { frame_size, ..args.plan() }, args.forwarding_cores());
        let mut bench = Bench { ports, plan, cores, time, stop, moved };
        let trials = Vec::new();
        let result = Throughput { frame_size, mpps: 0.0, percent: None, complete: false, trials };
        let result = results.push_mut(result);

        while let Some(rate) = search.next_rate() {
            let trial = bench.trial(rate)?;
            if stop.is_requested() {
                return Ok(());
            }
            let Trial { mpps, offered, returned, unsent } = trial;
            tracing::info!(
                "{frame_size} bytes at {mpps:.6} Mpps: {returned} of {offered} frames came back{}",
                if unsent > 0 {
                    format!(", and {unsent} could not be sent")
                } else {
                    String::new()
                }
            );
            search.record(rate, trial.passed());
            result.trials.push(trial);
            result.mpps = search.throughput() * port_count / 1e6;
            result.percent = line_rate.map(|line_rate| search.throughput() / line_rate * 100.0);
        }
        result.complete = true;
        if result.trials.iter().all(|trial| trial.returned == 0) {
            bail!(
                "no frame of {frame_size} bytes came back at any rate; check the MTU, and join the \
                 ports with a cable or a device that forwards to them (see --eth-peer)"
            );
        }
    }
    Ok(())
}

fn slowest_link(ports: &mut Ports) -> Option<u32> {
    let speeds = ports.generic().into_iter().map(|port| match port.link() {
        Link::Up { mbps, .. } => mbps,
        _ => None,
    });
    // `None` is less than any speed.
    speeds.min()?
}

struct Bench<'a> {
    ports: &'a mut Ports,
    plan: Plan,
    cores: Vec<Option<usize>>,
    time: Duration,
    stop: &'a Stop,
    moved: &'a mut Moved,
}

impl Bench<'_> {
    /// Each port is offered, or sends, `rate` frames a second.
    fn trial(&mut self, rate: f64) -> Result<Trial> {
        let (count, ports) = ((rate * self.time.as_secs_f64()).ceil() as u64, self.ports.all.len());
        let (offered, returned) = match self.ports.all[0].model() {
            Some(_) => self.forward(rate, count)?,
            None => self.test(rate, count)?,
        };
        let unsent = count * ports as u64 - offered;
        Ok(Trial { mpps: rate * ports as f64 / 1e6, offered, returned, unsent })
    }

    /// Gives the frames that the models offered, and those that they got back intact.
    fn forward(&mut self, rate: f64, count: u64) -> Result<(u64, u64)> {
        let sum = |ports: &Ports, counter: fn(Counts) -> u64| -> u64 {
            ports.models().map(|card| counter(card.counts())).sum()
        };
        let offered = |ports: &Ports| sum(ports, |counts| counts.offered);
        let verified = |ports: &Ports| sum(ports, |counts| counts.verified);
        let before = (offered(self.ports), verified(self.ports));
        let all = before.0 + count * self.ports.all.len() as u64;

        let traffic =
            Traffic { rate: Some(rate), count: Some(count), ..forward::traffic(&self.plan) };
        self.ports.models().try_for_each(|card| card.generate(traffic))?;
        let (pool, start) = (self.ports.pool.clone(), Instant::now());
        let streams = self.plan.streams(&mut self.ports.generic(), &pool)?;
        let workers = Workers::start(streams, &self.cores)?;
        // Asking a model holds up the core that steps it, so that waits until the time is up.
        self.ports.wait(self.time, self.stop, |_| Ok(false))?;
        self.ports.wait(RESIDUAL_TIME, self.stop, |ports| Ok(offered(ports) == all))?;
        forward::drain_models(self.ports)?;
        self.moved.add(workers.stop(), start.elapsed());
        Ok((offered(self.ports) - before.0, verified(self.ports) - before.1))
    }

    /// Gives the frames that the ports sent, and those that they received again.
    fn test(&mut self, rate: f64, count: u64) -> Result<(u64, u64)> {
        let label = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().to_be_bytes();
        let offer = Offer { rate, count, label };
        let (pool, start) = (self.ports.pool.clone(), Instant::now());
        let streams = self.plan.testers(&mut self.ports.generic(), &pool, offer)?;
        let workers = Workers::start(streams, &self.cores)?;
        self.ports.wait(offer.limit(), self.stop, |_| Ok(false))?;
        self.ports.wait(self.time.min(RESIDUAL_TIME), self.stop, |_| {
            let totals = workers.totals();
            Ok(totals.received >= totals.sent)
        })?;
        let totals = workers.stop();
        self.moved.add(totals, start.elapsed());
        Ok((totals.sent, totals.received))
    }
}
