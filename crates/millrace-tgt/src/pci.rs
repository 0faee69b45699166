//! `tgt pci` and `tgt doctor`.

mod binding;
mod device;
mod doctor;
mod iommu;
mod list;
mod machine;
#[cfg(test)]
pub(crate) mod tests;
mod uses;

use anyhow::ensure;
use millrace::Pool;
use millrace_cli::internal::Format;
use vfio_pci::Address;

use self::machine::Machine;
use crate::args::budget;
use crate::output::{print_json, print_lines};
use crate::words::count;

const BIND_EXAMPLE: &str = "\
A device that is in use is always refused, and then no device is changed. Bindings last until the
next boot.

Example:
  sudo tgt pci bind 0000:01:00.0 0000:02:00.0 --user \"$USER\"";

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List NVMe drives and E810 ports, with their drivers and what uses them
    List {
        /// How to print them
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
    },
    /// Take devices from the kernel's driver and give them to vfio-pci
    #[command(after_help = BIND_EXAMPLE)]
    Bind {
        /// As `tgt pci list` shows them
        #[arg(value_name = "ADDRESS", required = true)]
        addresses: Vec<Address>,
        /// Let this user, given by name or number, drive them without root
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
        /// Also take a drive that holds a partition table, a file system or the like, or that
        /// cannot be read
        #[arg(long)]
        force: bool,
    },
    /// Return devices to the kernel's driver
    Unbind {
        /// As `tgt pci list` shows them
        #[arg(value_name = "ADDRESS", required = true)]
        addresses: Vec<Address>,
    },
    /// Print a configuration for -c that attaches every bound drive, as Nvme0, Nvme1 and so on
    GenConfig,
}

#[derive(Debug, clap::Args)]
#[command(after_help = "Run it as the user who will run tgt. The status is 1 if it finds an \
                        obstacle; notes leave it 0.")]
pub(crate) struct Doctor {
    /// The devices that must be usable [default: those that are bound]
    #[arg(value_name = "ADDRESS")]
    addresses: Vec<Address>,
    /// The budget for I/O buffers that tgt will be given [default: tgt's own]
    #[arg(long, value_name = "SIZE", value_parser = budget)]
    memory: Option<usize>,
    /// How to print the findings
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

pub(crate) fn run(command: Command) -> anyhow::Result<()> {
    let machine = Machine::this();
    match command {
        Command::List { format: Format::Text } => print_lines(&list::text(&machine)),
        Command::List { format: Format::Json } => print_json(&list::json(&machine)),
        Command::Bind { addresses, user, force } => {
            print_lines(&binding::bind(&machine, &addresses, user.as_deref(), force)?)
        }
        Command::Unbind { addresses } => print_lines(&binding::unbind(&machine, &addresses)?),
        Command::GenConfig => print_json(&list::config(&machine)),
    }
}

pub(crate) fn doctor(args: &Doctor) -> anyhow::Result<()> {
    let budget = args.memory.unwrap_or_else(|| Pool::default().usage().budget);
    let report = doctor::examine(&Machine::this(), &args.addresses, budget as u64);
    match args.format {
        Format::Text => print_lines(&report.text())?,
        Format::Json => print_json(&report.json())?,
    }
    ensure!(report.obstacles() == 0, "found {}", count(report.obstacles(), "obstacle"));
    Ok(())
}
