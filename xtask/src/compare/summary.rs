//! From pairs of runs to ratios.

use std::fmt::Write;

use serde::Serialize;
use serde_json::{Value, json};

use super::cases::Case;

/// What a program reports.
pub(super) struct Figures {
    pub(super) iops: f64,
    /// p99.99, if requests were timed.
    pub(super) tail_us: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Sample {
    pub(super) iops: f64,
    #[serde(rename = "p99_99_us")]
    pub(super) tail_us: Option<f64>,
    /// Busy cores in the whole system.
    pub(super) cores: f64,
}

/// Millrace's run, and the peer's.
type Pair = [Sample; 2];

pub(super) enum Outcome {
    Measured(Vec<Pair>),
    NotRun(String),
    Failed(String),
}

pub(super) struct Row<'a> {
    pub(super) case: &'a Case,
    pub(super) outcome: Outcome,
}

/// NaN, of no values.
pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => values[count / 2].midpoint(values[(count - 1) / 2]),
    }
}

#[derive(Serialize)]
pub(super) struct Ratio {
    pub(super) median: f64,
    pub(super) least: f64,
    pub(super) most: f64,
}

impl Ratio {
    pub(super) fn of_iops(pairs: &[Pair]) -> Self {
        Self::of(pairs, iops)
    }

    /// Of each pair, and not of the sides' medians: neighbouring runs share the machine's mood.
    fn of(pairs: &[Pair], figure: impl Fn(&Sample) -> f64) -> Self {
        let ratios = || pairs.iter().map(|[ours, theirs]| figure(ours) / figure(theirs));
        let (least, most) = (ratios().fold(f64::NAN, f64::min), ratios().fold(f64::NAN, f64::max));
        Self { median: median(ratios()), least, most }
    }
}

fn iops(sample: &Sample) -> f64 {
    sample.iops
}

fn per_core(sample: &Sample) -> f64 {
    sample.iops / sample.cores
}

pub(super) fn table(rows: &[Row]) -> String {
    let mut text = format!(
        "{:<18}{:>9}{:>9}{:>7}{:>12}{:>12}{:>9}  goal\n",
        "case", "ours", "theirs", "ratio", "range", "cores", "per core"
    );
    for Row { case, outcome } in rows {
        let line = match outcome {
            Outcome::Measured(pairs) => line(case, pairs),
            Outcome::NotRun(reason) => format!("not run: {reason}"),
            Outcome::Failed(cause) => format!("FAILED: {cause}"),
        };
        let _ = writeln!(text, "{:<18}{}", case.name, line.trim_end());
    }
    text
}

fn line(case: &Case, pairs: &[Pair]) -> String {
    let sides = |figure: fn(&Sample) -> Option<f64>| {
        [0, 1].map(|side| median(pairs.iter().filter_map(|pair| figure(&pair[side]))))
    };
    let [ours, theirs] = sides(|sample| Some(sample.iops)).map(|iops| match iops {
        1e6.. => format!("{:.2}M", iops / 1e6),
        _ => format!("{:.1}k", iops / 1e3),
    });
    let Ratio { median: ratio, least, most } = Ratio::of_iops(pairs);
    let [our_cores, their_cores] = sides(|sample| Some(sample.cores));
    let (range, cores) =
        (format!("{least:.2}-{most:.2}"), format!("{our_cores:.1} / {their_cores:.1}"));
    let per_core = Ratio::of(pairs, per_core).median;
    let mut line =
        format!("{ours:>9}{theirs:>9}{ratio:>7.2}{range:>12}{cores:>12}{per_core:>9.2}  ");
    if let Some(goal) = case.goal {
        let _ = write!(line, "{goal:.2} {}  ", if ratio >= goal { "met" } else { "MISSED" });
    }
    if case.work.timed {
        let [ours, theirs] = sides(|sample| sample.tail_us);
        let _ = write!(line, "p99.99 {ours:.0} / {theirs:.0} µs");
    }
    line
}

pub(super) fn json(machine: &str, rows: &[Row]) -> Value {
    let case = |Row { case, outcome }: &Row| {
        let mut json = json!({"name": case.name, "about": case.about, "goal": case.goal});
        match outcome {
            Outcome::Measured(pairs) => {
                let named = |[ours, theirs]: &Pair| json!({"ours": ours, "theirs": theirs});
                json["ratio"] = json!(Ratio::of_iops(pairs));
                json["ratio_per_core"] = json!(Ratio::of(pairs, per_core));
                json["pairs"] = pairs.iter().map(named).collect();
            }
            Outcome::NotRun(reason) => json["not_run"] = json!(reason),
            Outcome::Failed(cause) => json["failed"] = json!(cause),
        }
        json
    };
    json!({"machine": machine, "cases": Vec::from_iter(rows.iter().map(case))})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::cases;

    #[test]
    fn the_ratio_is_the_median_of_the_pairs_and_is_judged_against_the_goal() {
        let case = cases::all().into_iter().find(|case| case.goal == Some(2.0)).unwrap();
        let pairs = [(1e3, 1e3), (9e3, 6e3), (4e3, 2e3), (9e3, 3e3)].map(|(ours, theirs)| {
            [(ours, 1.0), (theirs, 2.0)].map(|(iops, cores)| Sample { iops, cores, tail_us: None })
        });
        let words = |pairs| line(&case, pairs).split_whitespace().collect::<Vec<_>>().join(" ");
        assert_eq!(words(&pairs), "6.5k 2.5k 1.75 1.00-3.00 1.0 / 2.0 3.50 2.00 MISSED");
        assert_eq!(words(&pairs[1..]), "9.0k 3.0k 2.00 1.50-3.00 1.0 / 2.0 4.00 2.00 met");
    }
}
