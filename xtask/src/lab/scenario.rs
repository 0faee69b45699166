//! Scenario scripts, and the `# key: value` header in which each says what it needs.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::platform::Need;

/// How much longer than its quick form a full scenario may take.
const FULL_DEADLINE_FACTOR: u32 = 10;

/// In seconds. It leaves room for a machine that is several times slower than usual.
const USUAL_DEADLINE: u64 = 480;

/// Which of a scenario's two sets of counts to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scale {
    Quick,
    Full,
}

/// What a scenario adds to the standard guest.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Machine {
    pub(super) qemu_args: Vec<String>,
    pub(super) images: Vec<Image>,
    pub(super) e810_ports: u8,
    /// A place beside QEMU where programs run natively, and a network adapter that leads there.
    pub(super) has_outside: bool,
}

/// A blank file in QEMU's working directory, to back an emulated drive.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Image {
    pub(super) name: String,
    pub(super) size_mib: u32,
}

/// What the lab puts in the guest only for the scenarios that ask.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extra {
    Blktests,
    CargoTests,
    SpdkClient,
    /// One of [`EXAMPLES`].
    Example(&'static str),
}

/// The examples that run in a guest, each with its package.
pub(super) const EXAMPLES: [(&str, &str); 3] =
    [("bare_driver", "nvme-pcie"), ("forward", "ice-pmd"), ("stale_keys", "nvmf-rdma")];

#[derive(Debug)]
pub(super) struct Scenario {
    pub(super) name: String,
    pub(super) about: String,
    pub(super) packages: Vec<String>,
    /// Packages, and the one program that is taken from each.
    pub(super) borrowed: Vec<(String, String)>,
    pub(super) machine: Machine,
    pub(super) needs: Vec<Need>,
    /// A quick run leaves it out, unless it is named.
    pub(super) is_long: bool,
    extras: Vec<Extra>,
    quick_deadline: Duration,
}

impl Scenario {
    pub(super) fn deadline(&self, scale: Scale) -> Duration {
        match scale {
            Scale::Quick => self.quick_deadline,
            Scale::Full => self.quick_deadline * FULL_DEADLINE_FACTOR,
        }
    }

    pub(super) fn uses(&self, extra: Extra) -> bool {
        self.extras.contains(&extra)
    }

    /// The header is the comment lines that open the script.
    fn parse(name: &str, script: &str) -> Result<Self> {
        let (mut about, mut seconds, mut is_long) = (None, None, false);
        let (mut packages, mut borrowed, mut needs) = (Vec::new(), Vec::new(), Vec::new());
        let (mut machine, mut extras) = (Machine::default(), Vec::new());
        for line in script.lines().map_while(|line| line.strip_prefix("# ")) {
            let (key, value) =
                line.split_once(": ").with_context(|| format!("`{line}` is not `key: value`"))?;
            let words = value.split_whitespace().map(str::to_owned);
            match key {
                "about" => about = Some(value.to_owned()),
                "deadline" => seconds = Some(value.parse().context("`deadline` takes seconds")?),
                "packages" => packages.extend(words),
                "borrow" => {
                    let usage = "`borrow` takes a package and one of its programs";
                    let (package, program) = value.split_once(' ').context(usage)?;
                    borrowed.push((package.to_owned(), program.to_owned()));
                }
                "needs" => needs.push(value.parse()?),
                "uses" => extras.push(match value {
                    "blktests" => Extra::Blktests,
                    "cargo-tests" => Extra::CargoTests,
                    "spdk-client" => Extra::SpdkClient,
                    _ => match EXAMPLES.iter().find(|(example, _)| *example == value) {
                        Some((example, _)) => Extra::Example(example),
                        None => bail!(
                            "`uses` takes blktests, cargo-tests, spdk-client or an example ({}), \
                             not `{value}`",
                            EXAMPLES.map(|(example, _)| example).join(", ")
                        ),
                    },
                }),
                "e810" => machine.e810_ports = value.parse().context("`e810` takes a count")?,
                "outside" | "long" if value != "yes" => bail!("`{key}` takes only yes"),
                "outside" => machine.has_outside = true,
                "long" => is_long = true,
                "qemu" => machine.qemu_args.extend(words),
                "image" => {
                    let usage = "`image` takes a file name and a size in MiB";
                    let (name, size) = value.split_once(' ').context(usage)?;
                    let size_mib = size.parse().context(usage)?;
                    machine.images.push(Image { name: name.to_owned(), size_mib });
                }
                _ => bail!(
                    "unknown key `{key}`; use about, deadline, packages, borrow, needs, uses, \
                     qemu, image, e810, outside or long"
                ),
            }
        }
        Ok(Self {
            name: name.to_owned(),
            about: about.context("the header lacks `# about: TEXT`")?,
            packages,
            borrowed,
            machine,
            needs,
            is_long,
            extras,
            quick_deadline: Duration::from_secs(seconds.unwrap_or(USUAL_DEADLINE)),
        })
    }
}

/// Reads every scenario under `scripts`, in order of name.
pub(super) fn load(scripts: &Path) -> Result<Vec<Scenario>> {
    let dir = scripts.join("scenarios");
    let mut scenarios = Vec::new();
    for entry in fs::read_dir(&dir).with_context(|| format!("cannot read {}", dir.display()))? {
        let path = entry?.path();
        if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".sh")) {
            let scenario = Scenario::parse(name, &fs::read_to_string(&path)?);
            scenarios.push(scenario.with_context(|| path.display().to_string())?);
        }
    }
    scenarios.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(scenarios)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_adds_devices_and_ends_at_the_first_other_line() {
        let script = "# about: A drive\n# deadline: 7\n# image: ssd.img 64\n\
                      # qemu: -device a\n# qemu: -device b\n# packages: x y\n\n# qemu: ignored\n";
        let scenario = Scenario::parse("drive", script).unwrap();
        assert_eq!(scenario.machine.qemu_args, ["-device", "a", "-device", "b"]);
        assert_eq!(scenario.machine.images, [Image { name: "ssd.img".into(), size_mib: 64 }]);
        assert_eq!(scenario.packages, ["x", "y"]);
        assert_eq!(scenario.deadline(Scale::Quick), Duration::from_secs(7));
    }

    #[test]
    fn a_wrong_header_is_refused_with_its_cause() {
        for (script, cause) in [
            ("# deadline: 1\n", "about"),
            ("# about: x\n# deadline: soon\n", "seconds"),
            ("# about: x\n# deadline: 1\n# qemo: -S\n", "qemo"),
            ("# about: x\n# deadline: 1\n# image: a.img\n", "MiB"),
        ] {
            let error = Scenario::parse("x", script).unwrap_err().to_string();
            assert!(error.contains(cause), "{script:?} gave {error:?}");
        }
    }
}
