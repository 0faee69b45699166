//! The ratios to SPDK, as the README's chart.

use maud::html;

use super::summary::{Outcome, Ratio, Row};

const WIDTH: f64 = 820.0;
const ROW: f64 = 22.0;
const TOP: f64 = 52.0;
/// Where the bars start, and the most room that they have.
const LEFT: f64 = 430.0;
const SPAN: f64 = 340.0;

/// A bar for each case against SPDK that was measured, with a line for its range.
pub(super) fn draw(rows: &[Row]) -> String {
    let bars = Vec::from_iter(rows.iter().filter_map(|Row { case, outcome }| match outcome {
        Outcome::Measured(pairs) if case.name.starts_with("spdk-") => {
            Some((case.about, Ratio::of_iops(pairs)))
        }
        _ => None,
    }));
    let longest = bars.iter().map(|(_, ratio)| ratio.most).fold(1.0, f64::max);
    let x = |ratio: f64| (LEFT + SPAN * ratio / longest).round();
    let bottom = TOP + ROW * bars.len() as f64;
    let svg = html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(bottom + ROW + 4.0)
            font-family="sans-serif" font-size="12"
        {
            rect width="100%" height="100%" fill="white" {}
            text x="10" y="22" font-size="15" font-weight="bold" { "Millrace's IOPS ÷ SPDK's" }
            text x="10" y="40" fill="#555" {
                "On RAM and loopback, not on drives or a network. Bars are medians, and lines are ranges."
            }
            @for (index, (about, ratio)) in bars.iter().enumerate() {
                @let y = TOP + ROW * (index as f64 + 0.5);
                text x=(LEFT - 8.0) y=(y + 4.0) text-anchor="end" { (about) }
                rect x=(LEFT) y=(y - 7.0) width=(x(ratio.median) - LEFT) height="14" fill="#56b4e9" {}
                line x1=(x(ratio.least)) x2=(x(ratio.most)) y1=(y) y2=(y) stroke="black" {}
                text x=(x(ratio.most) + 6.0) y=(y + 4.0) { (format!("{:.2}", ratio.median)) }
            }
            line x1=(x(1.0)) x2=(x(1.0)) y1=(TOP) y2=(bottom) stroke="#d55e00" stroke-dasharray="4" {}
            text x=(x(1.0)) y=(bottom + 16.0) text-anchor="middle" fill="#d55e00" { "SPDK" }
        }
    };
    svg.into_string() + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::cases;
    use crate::compare::summary::Sample;

    #[test]
    fn only_measured_cases_against_spdk_are_drawn_and_to_scale() {
        let cases = cases::all();
        let row = |name, outcome| Row {
            case: cases.iter().find(|case| case.name.starts_with(name)).unwrap(),
            outcome,
        };
        let measured = || {
            let pair = |ours| [ours, 1.0].map(|iops| Sample { iops, tail_us: None, cores: 1.0 });
            Outcome::Measured([1.0, 2.0, 4.0].map(pair).into())
        };
        let svg = draw(&[
            row("spdk-null", measured()),
            row("spdk-read", Outcome::NotRun("no tree".into())),
            row("bare", measured()),
        ]);
        assert_eq!(svg.matches("height=\"14\"").count(), 1, "{svg}");
        assert!(svg.contains("width=\"170\"") && svg.contains("x1=\"515\" x2=\"770\""), "{svg}");
    }
}
