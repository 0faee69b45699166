//! Numbers, as people read them.

/// `1 disk`, `2 disks`.
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Three significant digits, for a value under 1,000.
fn digits(value: f64) -> String {
    let decimals = [9.995, 99.95].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

/// In the first of `units`, each `step` times the last, that needs only three digits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let number = if unit == 0 { format!("{value:.0}") } else { digits(value) };
    number + units[unit]
}

/// `950`, `12.3k`, `1.50M`.
pub(crate) fn amount(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M", "G", "T", "P"])
}

/// `512B`, `4.00KiB`.
pub(crate) fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"])
}

/// `850ns`, `12.3µs`, `4.00s`, `5m07s`, `3d04h`.
pub(crate) fn nanos(nanos: u64) -> String {
    match nanos / 1_000_000_000 {
        ..60 => scaled(nanos as f64, 1000.0, &["ns", "µs", "ms", "s"]),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole @ ..86_400 => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
        whole => format!("{}d{:02}h", whole / 86_400, whole / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_makes_a_fourth_digit() {
        let amounts = [0.0, 999.4, 999.5, 9_996.0, 99_960.0, 999_600.0].map(amount);
        assert_eq!(amounts, ["0", "999", "1.00k", "10.0k", "100k", "1.00M"]);
        assert_eq!([512.0, 1000.0, 1_073_741_824.0].map(bytes), ["512B", "0.98KiB", "1.00GiB"]);
        let times =
            [12.3e-6, 59.0, 307.0, 3660.0, 273_600.0].map(|time| nanos((time * 1e9) as u64));
        assert_eq!(times, ["12.3µs", "59.0s", "5m07s", "1h01m", "3d04h"]);
    }
}
