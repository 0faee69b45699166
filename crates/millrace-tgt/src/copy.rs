//! `tgt copy`: its command line, its signals, and what it prints.

mod ends;
mod side;
#[cfg(test)]
pub(crate) mod tests;
mod transfer;

use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{fs, mem};

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressStyle};
use millrace::{DiskSpec, Pool};
use millrace_cli::internal::{Format, GRACE};
use reactor_runtime::{Options, Placement, Runtime};
use serde_json::{Value, json};

use self::transfer::Copied;
use crate::output::{print_json, print_lines};
use crate::signals;
use crate::words::{bytes, nanos};

const EXAMPLES: &str = "\
Examples:
  Back up a snapshot that a target exports as namespace 2, to a new sparse file:
    tgt copy 'tcp://127.0.0.1:4420?nsid=2' monday.img

  Move a volume from SPDK's target to this one:
    tgt copy tcp://old-server/nqn.2016-06.io.spdk:cnode1 tcp://127.0.0.1:4420

Nothing may write to either disk meanwhile. The status is 0 only once all is flushed and verified.";

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Command {
    /// The disk to read: a file, a block device, pcie://ADDRESS, tcp://HOST/NQN, rdma://HOST/NQN
    /// or rbd://POOL/IMAGE, with options after a ?
    #[arg(value_name = "SRC")]
    source: DiskSpec,

    /// The disk to overwrite. A file is created if it is missing, and grown if it is too small
    #[arg(value_name = "DST")]
    destination: DiskSpec,

    /// Overwrite a destination that holds a file system, a partition table or the like
    #[arg(long)]
    force: bool,

    /// How to print the result
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

/// What the copy, on its reactor, shares with the thread that waits for it.
struct Watch {
    bar: ProgressBar,
    interrupted: AtomicBool,
    /// The file that the copy made, which only a success leaves behind.
    created: OnceLock<PathBuf>,
}

impl Watch {
    fn new(bar: ProgressBar) -> Arc<Self> {
        Arc::new(Self { bar, interrupted: false.into(), created: OnceLock::new() })
    }
}

pub(crate) async fn run(command: Command) -> Result<()> {
    let signalled = signals::stop_requested()?;
    let options = Options::new().pool(Pool::new(transfer::MEMORY));
    let runtime =
        Runtime::start(&Placement::Unpinned(1), &options).context("cannot start a reactor")?;
    let (command, watch, start) = (Arc::new(command), Watch::new(progress_bar()), Instant::now());

    let shared = (command.clone(), watch.clone());
    let copying = runtime.reactors()[0].spawn(async move || copy(&shared.0, &shared.1).await);
    let mut copying = pin!(async { copying.await.context("the reactor stopped")? });
    let stopping = async {
        signalled.await;
        watch.interrupted.store(true, Ordering::Relaxed);
        tokio::time::sleep(GRACE).await;
    };
    let outcome = tokio::select! {
        outcome = &mut copying => outcome,
        () = stopping => {
            // Dropping it would wait for that disk again.
            mem::forget(runtime);
            Err(anyhow!("interrupted while a disk was not answering; the copy is incomplete"))
        }
    };
    watch.bar.finish_and_clear();

    match (outcome, watch.created.get()) {
        (Ok(copied), _) => match command.format {
            Format::Text => print_lines(&text(&command, &copied, start.elapsed())),
            Format::Json => print_json(&json(&command, &copied, start.elapsed())),
        },
        (Err(error), None) => Err(error),
        (Err(error), Some(path)) => Err(match fs::remove_file(path) {
            Ok(()) => anyhow!("{error:#}\nthe new file {path:?} has been removed"),
            Err(cause) => anyhow!("{error:#}\nthe new file {path:?} cannot be removed: {cause}"),
        }),
    }
}

async fn copy(command: &Command, watch: &Arc<Watch>) -> Result<Copied> {
    ends::refuse_one_file(&command.source, &command.destination)?;
    let source = ends::open_source(&command.source).await?;
    let copied = async {
        let destination = ends::open_destination(&command.destination, &source, watch).await?;
        let copied = async {
            ends::prepare(command, &source, &destination).await?;
            transfer::run(&source, &destination, watch).await
        };
        let copied = copied.await;
        destination.remove().await;
        copied
    };
    let copied = copied.await;
    source.remove().await;
    copied
}

/// It shows only on a terminal. A thread of its own draws it, so a stopped terminal stalls no disk.
fn progress_bar() -> ProgressBar {
    let template = "{prefix:9} {bar:30} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style).with_prefix("opening");
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

fn json(command: &Command, copied: &Copied, took: Duration) -> Value {
    json!({
        "source": command.source.to_string(),
        "destination": command.destination.to_string(),
        "bytes": copied.size,
        "data_bytes": copied.data,
        "destination_bytes": copied.destination_size,
        "seconds": took.as_secs_f64(),
    })
}

fn text(command: &Command, copied: &Copied, took: Duration) -> Vec<String> {
    let Command { source, destination, .. } = command;
    let Copied { size, data, destination_size } = *copied;
    let mut lines = vec![format!(
        "Copied and verified {} from {source} to {destination} in {}: {} of data, {} of zeroes.",
        bytes(size as f64),
        nanos(took.as_nanos() as u64),
        bytes(data as f64),
        bytes((size - data) as f64),
    )];
    if destination_size > size {
        let rest = bytes((destination_size - size) as f64);
        lines.push(format!("The destination is larger, and its last {rest} are as they were."));
    }
    lines
}
