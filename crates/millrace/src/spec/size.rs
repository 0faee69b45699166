//! Sizes: `4096`, `4k`, `4KiB`, `1.5G`.

use crate::error::{ParseSpecError, refuse};

const PREFIXES: [&str; 6] = ["k", "m", "g", "t", "p", "e"];
/// With more, a fraction of an exbibyte could overflow 128 bits.
const MAX_DECIMALS: usize = 18;

/// A number of bytes. Units are powers of 1,024, in either case.
pub fn parse_size(text: &str) -> Result<u64, ParseSpecError> {
    let unit_at = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);
    let (whole, decimals) = number.split_once('.').unwrap_or((number, "0"));
    if whole.is_empty() || decimals.is_empty() || decimals.contains('.') {
        refuse!("{text:?} is not a size; write one such as 4096, 4K or 1.5G");
    }
    let Some(scale) = scale(unit) else {
        refuse!("the size {text:?} has the unknown unit {unit:?}; use K, M, G, T, P or E");
    };
    let fraction = match decimals.trim_end_matches('0') {
        "" => Some(0),
        digits if digits.len() > MAX_DECIMALS => None,
        digits => digits.parse::<u128>().ok().and_then(|numerator| {
            let (scaled, divisor) = (numerator * scale, 10u128.pow(digits.len() as u32));
            scaled.is_multiple_of(divisor).then(|| scaled / divisor)
        }),
    };
    let Some(fraction) = fraction else {
        refuse!("the size {text:?} is not a whole number of bytes; use a smaller unit");
    };
    let bytes = whole.parse::<u64>().ok().map(|whole| u128::from(whole) * scale + fraction);
    match bytes.and_then(|bytes| i64::try_from(bytes).ok()) {
        Some(bytes) => Ok(bytes as u64),
        None => refuse!("the size {text:?} is too large; it must be under 8E"),
    }
}

fn scale(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    if unit.is_empty() || unit == "b" {
        return Some(1);
    }
    let prefix = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
    PREFIXES.iter().position(|&known| known == prefix).map(|index| 1024 << (10 * index))
}
