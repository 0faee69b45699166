//! What the environment and the configuration file ask for.

use std::collections::HashSet;
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bench_results::{counted, variable};
use millrace::DiskSpec;
use millrace::internal::{Kind, is_read_only, kind, pci};
use millrace::reactor::CoreSet;
use millrace_control::internal::parse_json;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

/// What the ramps and measurements of a short run may take together, however many the machine allows.
const BUDGET: Duration = Duration::from_secs(100);
const LONGEST_SHORT_POINT: Duration = Duration::from_millis(750);
const WEEK: f64 = 7.0 * 24.0 * 3600.0;

/// How the published workloads are to be run.
#[derive(Debug, Default)]
pub struct Setup {
    pub(super) config: Config,
    pub(super) file: Option<PathBuf>,
    pub(super) full_length: bool,
    /// The user's consent to destroying what the configured disks hold.
    pub(super) overwrite: bool,
    /// Each point is only tried.
    pub(super) trial: bool,
    pub(super) results: Option<PathBuf>,
}

/// The configuration file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub(super) struct Config {
    cores: Option<Text<CoreSet>>,
    #[serde(deserialize_with = "texts")]
    pub(super) drives: Vec<DiskSpec>,
    #[serde(deserialize_with = "texts")]
    pub(super) targets: Vec<DiskSpec>,
    pub(super) rdma_address: Option<SocketAddr>,
    #[serde(deserialize_with = "texts")]
    pub(super) ports: Vec<Card>,
    pub(super) package: Option<PathBuf>,
    pub(super) full_length: FullLength,
}

/// An E810's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Card(pub(super) pci::Address);

impl FromStr for Card {
    type Err = <pci::Address as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.strip_prefix("pcie://").unwrap_or(text).parse().map(Self)
    }
}

/// The published method, unless the file changes it.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object")]
pub(super) struct FullLength {
    #[serde(rename = "random_write_seconds", deserialize_with = "seconds")]
    pub(super) random_writes: Duration,
    #[serde(rename = "ramp_seconds", deserialize_with = "seconds")]
    ramp: Duration,
    #[serde(rename = "run_seconds", deserialize_with = "seconds")]
    time: Duration,
    repeats: usize,
}

impl Default for FullLength {
    fn default() -> Self {
        let [random_writes, ramp, time] = [3600, 60, 300].map(Duration::from_secs);
        Self { random_writes, ramp, time, repeats: 3 }
    }
}

/// For how long each point runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Length {
    pub(super) ramp: Duration,
    pub(super) time: Duration,
    pub(super) repeats: usize,
}

impl Setup {
    /// As the variables of [`bench_results::variable`] say. Results go under `target`, except that
    /// a `trial` keeps none unless it is told where.
    pub fn from_environment(target: &Path, trial: bool) -> Result<Self> {
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let file = path(variable::CONFIG);
        Ok(Self {
            config: file.as_deref().map(Config::read).transpose()?.unwrap_or_default(),
            file,
            full_length: switch(variable::FULL_LENGTH)? && !trial,
            overwrite: switch(variable::OVERWRITE)?,
            trial,
            results: path(variable::RESULTS)
                .or_else(|| (!trial).then(|| target.join("bench/results.json"))),
        })
    }

    /// Whether it is the short run that needs no hardware.
    pub fn is_plain(&self) -> bool {
        self.file.is_none() && !self.full_length
    }

    /// The cores that may be used, in the order in which they are taken.
    pub(super) fn cores(&self) -> Vec<usize> {
        self.config
            .cores
            .as_ref()
            .map_or_else(CoreSet::allowed, |set| set.0.clone())
            .iter()
            .collect()
    }

    /// Why nothing may be written to `disks`, if that is so.
    pub(super) fn check_writable(&self, disks: &[DiskSpec]) -> Result<(), String> {
        if let Some(disk) = disks.iter().find(|disk| is_read_only(disk)) {
            Err(format!("it writes, and {disk} is read-only"))
        } else if self.overwrite || disks.iter().all(is_volatile) {
            Ok(())
        } else {
            let name = variable::OVERWRITE;
            Err(format!("it would destroy what the disks hold; set {name}=yes to allow that"))
        }
    }

    /// The length of each of so many `points`.
    pub(super) fn length(&self, points: usize) -> Length {
        if self.trial {
            Length { ramp: Duration::ZERO, time: Duration::from_millis(10), repeats: 1 }
        } else if self.full_length {
            let FullLength { ramp, time, repeats, .. } = self.config.full_length;
            Length { ramp, time, repeats }
        } else {
            let whole = LONGEST_SHORT_POINT.min(BUDGET / points.max(1) as u32);
            Length { ramp: whole / 5, time: whole * 4 / 5, repeats: 1 }
        }
    }

    pub(super) fn method(&self, Length { ramp, time, repeats }: Length) -> String {
        let [ramp, time, random_writes] = [ramp, time, self.config.full_length.random_writes]
            .map(|length| (length.as_secs_f64() * 1e3).round() / 1e3);
        let disks = [&self.config.drives[..], &self.config.targets].concat();
        let preconditioning = if disks.is_empty() {
            String::new()
        } else if self.full_length && self.check_writable(&disks).is_ok() {
            format!(
                " The configured disks had two sequential passes first, and {random_writes} s of \
                 random writes before the points that write."
            )
        } else {
            " The configured disks were not preconditioned.".into()
        };
        let runs = counted(repeats, "run");
        format!("Each point is {runs} of {time} s, after a ramp of {ramp} s.{preconditioning}")
    }

    pub(super) fn warning(&self) -> Option<&'static str> {
        if self.trial {
            Some("This was criterion's test mode, so the figures say nothing of speed.")
        } else if cfg!(debug_assertions) {
            Some("This was a debug build, so the figures say nothing of speed.")
        } else {
            None
        }
    }
}

/// Whether `disk` holds nothing until it is opened.
pub(super) fn is_volatile(disk: &DiskSpec) -> bool {
    matches!(kind(disk), Kind::Ram | Kind::Null)
}

fn switch(name: &str) -> Result<bool> {
    let value = env::var_os(name).unwrap_or_default();
    match value.to_str() {
        Some("yes") => Ok(true),
        Some("" | "no") => Ok(false),
        _ => bail!("{name} is {value:?}; set it to yes or no"),
    }
}

impl Config {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
        Self::parse(&text).with_context(|| path.display().to_string())
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let config: Self = from_json(text)?;
        if let Some(Text(cores)) = &config.cores {
            let allowed = CoreSet::allowed();
            if let Some(core) = cores.iter().find(|&core| !allowed.iter().any(|own| own == core)) {
                bail!("cores: this process cannot use core {core}; choose from {allowed}");
            }
        }
        if let Some(disk) = config.drives.iter().find(|disk| kind(disk) == Kind::Remote) {
            bail!("drives: {disk} is remote; list it under \"targets\"");
        }
        if let Some(disk) = config.targets.iter().find(|disk| kind(disk) != Kind::Remote) {
            bail!("targets: {disk} is not a tcp:// or rdma:// disk; list it under \"drives\"");
        }
        let mut seen = HashSet::new();
        let mut lasting = config.drives.iter().chain(&config.targets).filter(|d| !is_volatile(d));
        if let Some(disk) = lasting.find(|disk| !seen.insert(disk.to_string())) {
            bail!("{disk} is listed twice; keep one");
        }
        ensure!(
            matches!(config.ports[..], [] | [_, _])
                && !config.ports.windows(2).any(|p| p[0] == p[1]),
            "ports: forwarding takes two different ports; list two, or none"
        );
        ensure!(
            config.rdma_address.is_none_or(|address| !address.ip().is_unspecified()),
            "rdma_address: the host connects to it too; write the address of one RDMA device"
        );
        ensure!(
            config.rdma_address.is_none() || nvmf_rdma::internal::BUILT,
            "rdma_address: this build has no real verbs; add --features rdma"
        );
        ensure!(
            (1..=100).contains(&config.full_length.repeats),
            "full_length.repeats: choose from 1 to 100"
        );
        Ok(config)
    }
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    let value = parse_json(text)?;
    // Serde would take a list's items for the fields, in order.
    ensure!(value.is_object(), "this is not an object; write {{\"drives\": [...]}}");
    serde_path_to_error::deserialize(value).map_err(|error| anyhow!("{error}"))
}

/// A string that has been parsed.
#[derive(Debug)]
struct Text<T>(T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        String::deserialize(from)?.trim().parse().map(Self).map_err(serde::de::Error::custom)
    }
}

fn texts<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<Vec<T>, D::Error> {
    let texts = Option::<Vec<Text<T>>>::deserialize(from)?;
    Ok(texts.into_iter().flatten().map(|text| text.0).collect())
}

fn seconds<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    match f64::deserialize(from)? {
        seconds @ 0.0..=WEEK => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(serde::de::Error::custom(format!("choose from 0 to {WEEK} seconds"))),
    }
}
