//! Sets of processor cores, and keeping threads on or off them.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{fmt, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Processor cores, by the kernel's numbers.
///
/// It parses from a hexadecimal mask (`0x3`, `3`) or a list (`[0,2-3]`). The mask `0`, which
/// published command lines use, is taken as core 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CoreSet(BTreeSet<usize>);

/// Why a [`CoreSet`] did not parse.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; write a mask such as 0x3 or a list such as [0,2-3]")]
pub struct ParseCoresError(String);

impl CoreSet {
    /// The cores that the process may run on, as they were when first asked for.
    pub fn allowed() -> Self {
        static ALLOWED: LazyLock<CoreSet> = LazyLock::new(|| {
            // The main thread's, since the caller may be a pinned reactor.
            match sched_getaffinity(Some(rustix::process::getpid())) {
                Ok(set) => (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect(),
                Err(_) => CoreSet::from_iter([0]),
            }
        });
        ALLOWED.clone()
    }

    /// The cores, in ascending order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
        self.0.iter().copied()
    }

    fn to_cpu_set(&self) -> CpuSet {
        let mut set = CpuSet::new();
        self.iter().filter(|&core| core < CpuSet::MAX_CPU).for_each(|core| set.set(core));
        set
    }

    pub(crate) fn parse_list(list: &str) -> Result<Self, String> {
        let number = |text: &str| match text.trim().parse::<usize>() {
            Ok(core) if core < CpuSet::MAX_CPU => Ok(core),
            _ => Err(format!("{:?} is not a core number below {}", text.trim(), CpuSet::MAX_CPU)),
        };
        let mut cores = BTreeSet::new();
        for item in list.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = (number(first)?, number(last)?);
            if first > last {
                return Err(format!("the range {first}-{last} runs backwards"));
            }
            cores.extend(first..=last);
        }
        Ok(Self(cores))
    }

    fn parse_mask(mask: &str) -> Result<Self, String> {
        let digits = mask.strip_prefix("0x").or(mask.strip_prefix("0X")).unwrap_or(mask);
        if digits.is_empty() {
            return Err("the mask has no digits".into());
        }
        // Linux prints a mask in groups of 32 bits. Anything else with a comma was meant as a list.
        if digits.starts_with(',') || digits.split(',').skip(1).any(|group| group.len() != 8) {
            return Err("a mask has 8 digits after each comma, and a list goes in brackets".into());
        }
        let mut cores = BTreeSet::new();
        for (place, digit) in digits.replace(',', "").chars().rev().enumerate() {
            let bits = digit.to_digit(16).ok_or(format!("{digit:?} is not a hexadecimal digit"))?;
            cores.extend((0..4).filter(|bit| bits & 1 << bit != 0).map(|bit| place * 4 + bit));
        }
        if let Some(core) = cores.last().filter(|&&core| core >= CpuSet::MAX_CPU) {
            return Err(format!(
                "the mask has core {core}, which is not below {}",
                CpuSet::MAX_CPU
            ));
        }
        if cores.is_empty() {
            tracing::warn!("the core mask {mask} names no core, so core 0 is used");
            cores.insert(0);
        }
        Ok(Self(cores))
    }
}

impl FromStr for CoreSet {
    type Err = ParseCoresError;

    fn from_str(text: &str) -> Result<Self, ParseCoresError> {
        let text = text.trim();
        match text.strip_prefix('[').map(|list| list.strip_suffix(']')) {
            Some(Some(list)) => Self::parse_list(list),
            Some(None) => Err("the list has no closing ]".into()),
            None => Self::parse_mask(text),
        }
        .map_err(ParseCoresError)
    }
}

impl FromIterator<usize> for CoreSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cores: I) -> Self {
        Self(cores.into_iter().collect())
    }
}

impl fmt::Display for CoreSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cores: Vec<String> = self.iter().map(|core| core.to_string()).collect();
        write!(f, "[{}]", cores.join(","))
    }
}

/// The core of each pinned reactor in the process.
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Marks a core as a reactor's, for as long as it lives.
pub(crate) struct Pinned(usize);

impl Pinned {
    /// Pins the calling thread.
    pub(crate) fn to(core: usize) -> io::Result<Self> {
        sched_setaffinity(None, &CoreSet::from_iter([core]).to_cpu_set()).map_err(|error| {
            let allowed = CoreSet::allowed();
            io::Error::new(
                error.kind(),
                format!("cannot run on core {core}: this process may use {allowed}"),
            )
        })?;
        TAKEN.lock().unwrap_or_else(PoisonError::into_inner).push(core);
        Ok(Self(core))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = taken.iter().position(|&core| core == self.0) {
            taken.swap_remove(index);
        }
    }
}

/// Moves the calling thread to `cores`, or else off the reactors' cores if there are others. Where
/// this is refused, the thread is only slower.
pub fn leave_reactors(cores: Option<&CoreSet>) {
    let _ = sched_setaffinity(None, &cores.map_or_else(for_helpers, CoreSet::to_cpu_set));
}

/// The allowed cores that have no reactor, or all of them if each has one.
fn for_helpers() -> CpuSet {
    let (allowed, taken) =
        (CoreSet::allowed(), TAKEN.lock().unwrap_or_else(PoisonError::into_inner));
    let spare: CoreSet = allowed.iter().filter(|core| !taken.contains(core)).collect();
    if spare.0.is_empty() { allowed } else { spare }.to_cpu_set()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_and_lists_name_the_same_cores() {
        for (text, cores) in [
            ("0x3", "[0,1]"),
            ("10", "[4]"),
            ("1,00000002", "[1,32]"),
            ("0X10000000000000000", "[64]"),
            ("[0, 2-3]", "[0,2,3]"),
            ("0", "[0]"),
        ] {
            assert_eq!(text.parse::<CoreSet>().unwrap().to_string(), cores);
        }
    }

    #[test]
    fn a_mask_has_the_same_limit_as_a_list() {
        let mask = |digit| format!("{digit}{}", "0".repeat(255)).parse::<CoreSet>();
        assert_eq!(mask("08").unwrap().to_string(), "[1023]");
        assert!(mask("10").unwrap_err().to_string().contains("core 1024, which is not below"));
    }

    #[test]
    fn a_wrong_set_names_its_fault() {
        for (text, fault) in [
            ("0xg", "'g' is not"),
            ("", "no digits"),
            ("1,2", "a list goes in brackets"),
            ("[3-1]", "backwards"),
            ("[1", "closing"),
            ("[]", "not a core number"),
            ("[0-99999999999]", "not a core number"),
        ] {
            let error = text.parse::<CoreSet>().unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }
}
