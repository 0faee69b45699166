//! Counting the instructions of an operation, which unlike its time is the same on a busy machine.
//!
//! The cases are in the bench targets named `instructions`; see the package `instruction-count`.

mod profile;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::profile::Profile;
use crate::lab::debian;
use crate::process::Checked;
use crate::workspace;

const TARGET: &str = "instructions";
/// Each case runs twice, and the difference is free of its set-up. Both counts are multiples of
/// the usual queue depths and ring sizes.
const OPERATIONS: [u64; 2] = [24_576, 122_880];

/// The command line of `cargo xtask instructions`.
#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// A package, or one of its cases as PACKAGE/CASE [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// Show each function's share
    #[arg(long)]
    functions: bool,
}

struct Case {
    package: String,
    name: String,
    program: PathBuf,
    budget: Option<u32>,
    /// The functions at whose entry and exit counting starts or stops.
    toggles: Vec<String>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let all = workspace::packages()?;
    let cases = select(&packages(&all), &options.names)?;
    if Command::new("valgrind").arg("--version").read().is_err() {
        debian::install(["valgrind"]).context("cannot install Valgrind; put it on the PATH")?;
    }
    let dir = workspace::target_dir()?.join(TARGET);

    let mut all_within = true;
    println!("{:<44} {:>12} {:>7}", "case", "instructions", "budget");
    for case in cases {
        let profile = case.measure(&dir)?;
        let (name, total) = (case.full_name(), profile.total());
        match case.budget {
            Some(budget) => {
                let within = total <= budget.into();
                all_within &= within;
                let verdict = if within { "ok" } else { "over" };
                println!("{name:<44} {total:>12.1} {budget:>7}  {verdict}");
            }
            None => println!("{name:<44} {total:>12.1}"),
        }
        if options.functions {
            profile.largest().for_each(|(function, cost)| println!("{cost:>10.1}  {function}"));
        }
    }
    Ok(if all_within { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The packages that have cases.
fn packages(all: &[Value]) -> Vec<&str> {
    let has_cases = |package: &&Value| {
        let mut targets = package["targets"].as_array().into_iter().flatten();
        targets.any(|target| target["name"] == TARGET && target["kind"][0] == "bench")
    };
    all.iter().filter(has_cases).filter_map(|package| package["name"].as_str()).collect()
}

/// The cases that `names` ask for. Only their packages are built.
fn select(packages: &[&str], names: &[String]) -> Result<Vec<Case>> {
    let names =
        if names.is_empty() { packages } else { &Vec::from_iter(names.iter().map(|n| &**n)) };
    let mut selected = Vec::new();
    for name in names {
        let package = name.split_once('/').map_or(*name, |(package, _)| package);
        let known = packages.join(", ");
        ensure!(packages.contains(&package), "{package:?} has no cases; these have: {known}");
        let mut cases = build(package)?;
        let known = Vec::from_iter(cases.iter().map(Case::full_name)).join(", ");
        cases.retain(|case| *name == package || *name == case.full_name());
        ensure!(!cases.is_empty(), "there is no case {name:?}; there are: {known}");
        selected.append(&mut cases);
    }
    Ok(selected)
}

fn build(package: &str) -> Result<Vec<Case>> {
    let messages = workspace::cargo("build")?
        .args(["--release", "--package", package, "--bench", TARGET])
        .arg("--message-format=json-render-diagnostics")
        .stderr(Stdio::inherit())
        .read()?;
    let program = messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == TARGET)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {TARGET} program for {package}"))?;
    let case = |line: &str| {
        let mut fields = line.split('\t').map(String::from);
        Case {
            package: package.into(),
            name: fields.next().unwrap_or_default(),
            program: program.clone(),
            budget: fields.next().and_then(|budget| budget.parse().ok()),
            toggles: fields.collect(),
        }
    };
    Ok(Command::new(&program).arg("--cases").read()?.lines().map(case).collect())
}

impl Case {
    fn full_name(&self) -> String {
        format!("{}/{}", self.package, self.name)
    }

    /// The cost of one operation. Callgrind's file for the longer run is left under `dir`.
    fn measure(&self, dir: &Path) -> Result<Profile> {
        let file = dir.join(format!("{}.out", self.full_name()));
        fs::create_dir_all(file.parent().unwrap_or(dir))?;
        let (few, short) = self.count(OPERATIONS[0], &file)?;
        let (many, long) = self.count(OPERATIONS[1], &file)?;
        let name = self.full_name();
        ensure!(many > few, "{name} did no more operations when it was asked for more");
        let profile = long.less(&short, many - few);
        ensure!(profile.total() > 0.0, "nothing of {name} was counted; are its symbols stripped?");
        Ok(profile)
    }

    /// How many operations it did when asked for `operations`, and what the whole run cost.
    fn count(&self, operations: u64, file: &Path) -> Result<(u64, Profile)> {
        let output = Command::new("valgrind")
            .args(["--quiet", "--tool=callgrind", "--compress-strings=no", "--compress-pos=no"])
            .arg(format!("--callgrind-out-file={}", file.display()))
            .args(self.toggles.iter().map(|function| format!("--toggle-collect={function}")))
            .arg(&self.program)
            .args(["--count", &self.name, &operations.to_string()])
            .read()?;
        let done = output.lines().last().and_then(|line| line.parse().ok());
        let done =
            done.with_context(|| format!("{} gave no count: {output:?}", self.full_name()))?;
        Ok((done, Profile::parse(&fs::read_to_string(file)?)))
    }
}
