//! The results, as JSON and as text.

use std::io::{self, Write};

use clap::ValueEnum;
use hdrhistogram::Histogram;
use indicatif::HumanCount;
use millrace_cli::internal::Format;
use serde::Serialize;

use super::flags::Name;
use crate::measure::{Measured, Totals};
use crate::workload::{Pattern, Workload};

const BAR_WIDTH: u64 = 40;

#[derive(Serialize)]
pub(crate) struct Report {
    workload: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    read_percent: Option<u8>,
    queue_depth: usize,
    io_size: usize,
    /// A signal ended the run before its time.
    interrupted: bool,
    #[serde(flatten)]
    total: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    histogram: Option<Vec<Bucket>>,
    jobs: Vec<JobReport>,
}

#[derive(Serialize)]
struct JobReport {
    disk: String,
    core: usize,
    #[serde(flatten)]
    figures: Figures,
    #[serde(skip_serializing_if = "Option::is_none")]
    first_error: Option<String>,
}

#[derive(Serialize)]
struct Figures {
    iops: f64,
    mib_per_s: f64,
    errors: u64,
    requests: u64,
    seconds: f64,
    latency_us: Latency,
}

#[derive(Serialize)]
struct Latency {
    mean: f64,
    #[serde(flatten)]
    spread: Option<Spread>,
}

#[derive(Serialize)]
struct Spread {
    min: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p99_9: f64,
    p99_99: f64,
    max: f64,
    stdev: f64,
}

/// The requests that took less than this, and at least half of it.
#[derive(Serialize)]
struct Bucket {
    below_us: f64,
    requests: u64,
}

fn micros(nanos: u64) -> f64 {
    nanos as f64 / 1e3
}

impl From<&Totals> for Figures {
    fn from(totals: &Totals) -> Self {
        let spread = totals.histogram.as_ref().map(|histogram| {
            let at = |percent| micros(histogram.value_at_percentile(percent));
            Spread {
                min: micros(histogram.min()),
                p50: at(50.0),
                p90: at(90.0),
                p99: at(99.0),
                p99_9: at(99.9),
                p99_99: at(99.99),
                max: micros(histogram.max()),
                stdev: histogram.stdev() / 1e3,
            }
        });
        Self {
            iops: totals.iops(),
            mib_per_s: totals.mib_per_s(),
            errors: totals.errors,
            requests: totals.requests,
            seconds: totals.elapsed.as_secs_f64(),
            latency_us: Latency { mean: totals.mean_us(), spread },
        }
    }
}

fn buckets(histogram: &Histogram<u64>) -> Vec<Bucket> {
    let buckets = histogram.iter_log(1, 2.0).map(|step| Bucket {
        below_us: micros(step.value_iterated_to() + 1),
        requests: step.count_since_last_iteration(),
    });
    buckets.skip_while(|bucket| bucket.requests == 0).collect()
}

impl Report {
    /// `jobs` pairs each result with its core.
    pub(crate) fn new(
        name: Name,
        workload: &Workload,
        jobs: &[(usize, Measured)],
        interrupted: bool,
    ) -> Self {
        let totals = Totals::of(jobs.iter().map(|(_, job)| job));
        let job = |(core, job): &(usize, Measured)| JobReport {
            disk: job.disk.clone(),
            core: *core,
            figures: Figures::from(&Totals::of([job])),
            first_error: job.first_error.clone().map(|(_, what)| what),
        };
        Self {
            workload: name,
            read_percent: match workload.pattern {
                Pattern::Transfer { read_percent, .. } => Some(read_percent),
                _ => None,
            },
            queue_depth: workload.depth,
            io_size: workload.io_size,
            interrupted,
            total: Figures::from(&totals),
            histogram: totals.histogram.as_ref().map(buckets),
            jobs: jobs.iter().map(job).collect(),
        }
    }

    pub(crate) fn print(&self, format: Format) -> io::Result<()> {
        let mut out = io::stdout().lock();
        match format {
            Format::Text => self.text(&mut out),
            Format::Json => {
                serde_json::to_writer_pretty(&mut out, self)?;
                writeln!(out)
            }
        }
    }

    fn text(&self, out: &mut impl Write) -> io::Result<()> {
        let name = self.workload.to_possible_value().expect("no workload is hidden");
        write!(out, "{}", name.get_name())?;
        if let Some(percent @ 1..100) = self.read_percent {
            write!(out, " ({percent}% reads)")?;
        }
        if self.workload != Name::Flush {
            write!(out, ", {} bytes", self.io_size)?;
        }
        let early = if self.interrupted { " (interrupted)" } else { "" };
        writeln!(out, ", depth {}, {:.2} s{early}\n", self.queue_depth, self.total.seconds)?;

        let width = self.jobs.iter().map(|job| job.disk.chars().count()).fold(5, usize::max);
        let mut row = |[disk, core, iops, mib, mean, errors]: [&str; 6]| {
            writeln!(
                out,
                "{disk:width$}  {core:>4}  {iops:>12}  {mib:>11}  {mean:>10}  {errors:>6}"
            )
        };
        row(["Disk", "Core", "IOPS", "MiB/s", "Mean (µs)", "Errors"])?;
        let jobs = self.jobs.iter().map(|job| (&*job.disk, job.core.to_string(), &job.figures));
        let total = (self.jobs.len() > 1).then(|| ("Total", String::new(), &self.total));
        for (disk, core, figures) in jobs.chain(total) {
            let iops = HumanCount(figures.iops.round() as u64).to_string();
            let mib = format!("{:.2}", figures.mib_per_s);
            let mean = format!("{:.2}", figures.latency_us.mean);
            row([disk, &core, &iops, &mib, &mean, &figures.errors.to_string()])?;
        }
        self.latency(out)
    }

    fn latency(&self, out: &mut impl Write) -> io::Result<()> {
        let (Some(spread), Some(buckets)) = (&self.total.latency_us.spread, &self.histogram) else {
            return Ok(());
        };
        let Spread { min, p50, p90, p99, p99_9, p99_99, max, stdev } = spread;
        writeln!(out, "\nLatency (µs)")?;
        for name in ["min", "p50", "p90", "p99", "p99.9", "p99.99", "max", "stdev"] {
            write!(out, "{name:>11}")?;
        }
        writeln!(out)?;
        for value in [min, p50, p90, p99, p99_9, p99_99, max, stdev] {
            write!(out, " {value:>10.2}")?;
        }
        writeln!(out, "\n\n{:>12}  {:>13}  {:>10}", "Below (µs)", "Requests", "Cumulative")?;
        let (most, mut sum) = (buckets.iter().map(|bucket| bucket.requests).fold(1, u64::max), 0);
        for &Bucket { below_us, requests } in buckets {
            sum += requests;
            let share = 100.0 * sum as f64 / self.total.requests as f64;
            let bar = "#".repeat((requests * BAR_WIDTH).div_ceil(most) as usize);
            let requests = HumanCount(requests).to_string();
            writeln!(out, "{below_us:>12.2}  {requests:>13}  {share:>9.4}%  {bar}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::measure::histogram;
    use crate::workload::Length;

    #[test]
    fn the_json_fields_are_as_listed() {
        let (pattern, length) =
            (Pattern::Transfer { random: true, read_percent: 50 }, Length::Requests(1));
        let workload = Workload { pattern, depth: 1, io_size: 512, length, histogram: true };
        let mut latencies = histogram();
        latencies += 1000;
        let job = Measured {
            disk: "disk".into(),
            requests: 1,
            bytes: 512,
            elapsed: Duration::ZERO,
            busy: Duration::ZERO,
            histogram: Some(latencies),
            errors: 1,
            first_error: Some((Instant::now(), "it failed".into())),
        };
        let report = serde_json::to_value(Report::new(Name::Randrw, &workload, &[(0, job)], false));
        listing::check("perf-json", listing::json_fields("bdevperf or nvmeperf", &report.unwrap()));
    }
}
