//! `tgt check`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::bail;
use millrace_control::internal::logging::printable;
use millrace_control::internal::outline;
use millrace_control::{Config, Options};

use crate::output::print_lines;
use crate::words::count;

pub(crate) async fn run(file: &Path) -> anyhow::Result<()> {
    let config = Config::read(file)?;
    let (name, mistakes) =
        (file.to_string_lossy(), millrace_control::check(&config, &Options::new()).await);
    if !mistakes.is_empty() {
        for mistake in &mistakes {
            let _ = writeln!(io::stderr(), "{}", printable(&mistake.to_string()));
        }
        bail!("{name} has {}", count(mistakes.len(), "mistake"));
    }

    let outline = outline(&config);
    let mut lines = vec![format!(
        "{name} has no mistakes that show without opening its disks. It makes {}, {} and {}.",
        count(outline.disks, "disk"),
        count(outline.controllers, "controller"),
        count(outline.subsystems.len(), "subsystem"),
    )];
    for (nqn, subsystem) in &outline.subsystems {
        let listeners = match &subsystem.listeners[..] {
            [] => "no listener".into(),
            listeners => listeners.join(" and "),
        };
        let hosts = match subsystem.any_host {
            true => "any host".into(),
            false => count(subsystem.hosts, "host"),
        };
        let namespaces = count(subsystem.namespaces, "namespace");
        lines.push(format!("  {nqn}: {namespaces} for {hosts} on {listeners}"));
    }
    print_lines(&lines)
}
