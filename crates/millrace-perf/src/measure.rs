//! What jobs measured, and the sums of it.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

/// Longer latencies are recorded as this one.
const LONGEST: Duration = Duration::from_secs(3600);

/// Nanoseconds, to three significant digits. Recording never resizes it.
pub(crate) fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(LONGEST.as_nanos() as u64, 3).expect("the bounds are valid")
}

/// One job's results, from the end of its ramp to its last completion.
#[derive(Clone, Debug)]
pub struct Measured {
    /// The disk's name.
    pub disk: String,
    /// Requests that the disk completed without an error.
    pub requests: u64,
    /// The bytes that those covered.
    pub bytes: u64,
    /// How long that took.
    pub elapsed: Duration,
    /// The sum of the requests' latencies.
    pub busy: Duration,
    /// Each latency in nanoseconds, if the workload asked for that.
    pub histogram: Option<Histogram<u64>>,
    /// Requests that failed or read wrong data, during the ramp too.
    pub errors: u64,
    /// When the first of them completed, and what was wrong.
    pub first_error: Option<(Instant, String)>,
}

/// The results of jobs that ran at the same time.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// Requests that the disk completed without an error.
    pub requests: u64,
    /// Requests that failed or read wrong data.
    pub errors: u64,
    /// The longest job's time.
    pub elapsed: Duration,
    /// Each latency in nanoseconds, if the workload asked for that.
    pub histogram: Option<Histogram<u64>>,
    bytes: u64,
    busy: Duration,
}

impl Totals {
    /// The sums over `jobs`.
    pub fn of<'a>(jobs: impl IntoIterator<Item = &'a Measured>) -> Self {
        let mut totals = Self::default();
        for job in jobs {
            totals.requests += job.requests;
            totals.errors += job.errors;
            totals.bytes = totals.bytes.saturating_add(job.bytes);
            totals.busy += job.busy;
            totals.elapsed = totals.elapsed.max(job.elapsed);
            if let Some(own) = &job.histogram {
                *totals.histogram.get_or_insert_with(histogram) += own;
            }
        }
        totals
    }

    /// Requests a second.
    pub fn iops(&self) -> f64 {
        ratio(self.requests as f64, self.elapsed.as_secs_f64())
    }

    /// Mebibytes a second.
    pub fn mib_per_s(&self) -> f64 {
        ratio(self.bytes as f64 / f64::from(1 << 20), self.elapsed.as_secs_f64())
    }

    /// The mean latency in microseconds.
    pub fn mean_us(&self) -> f64 {
        ratio(self.busy.as_secs_f64() * 1e6, self.requests as f64)
    }
}

fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}
