//! SPDK's log levels and debug flags.
//!
//! SPDK has one level for syslog and one for standard error. There is only standard error here, so
//! each is remembered, and the one that was set last applies.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use serde_json::Value;
use tracing_subscriber::filter::LevelFilter;

use super::{Call, Method, method};
use crate::control::lock;
use crate::error::{Error, Kind};
use crate::logging;

pub(super) const METHODS: &[Method] = &[
    method!("log_get_level", Any, get_level),
    method!("log_set_level", Any, set_level),
    method!("log_get_print_level", Any, get_print_level),
    method!("log_set_print_level", Any, set_print_level),
    method!("log_get_flags", Any, get_flags),
    method!("log_set_flag", Any, set_flag),
    method!("log_clear_flag", Any, clear_flag),
];

const LEVELS: [(&str, LevelFilter); 6] = [
    ("DISABLED", LevelFilter::OFF),
    ("ERROR", LevelFilter::ERROR),
    ("WARNING", LevelFilter::WARN),
    ("NOTICE", LevelFilter::INFO),
    ("INFO", LevelFilter::INFO),
    ("DEBUG", LevelFilter::DEBUG),
];

/// The flags that turn on debug logs, and the modules whose logs those are.
const FLAGS: &[(&str, &[&str])] = &[
    ("aio", &["bdev_core::file"]),
    ("app_config", &["millrace_control"]),
    ("app_rpc", &["millrace_control"]),
    ("bdev", &["bdev_core"]),
    ("bdev_nvme", &["nvme_host"]),
    ("nvme", &["nvme_host"]),
    ("nvmf", &["nvmf_target"]),
    ("nvmf_tcp", &["nvmf_tcp"]),
    ("rdma", &["nvmf_rdma"]),
    ("reactor", &["reactor_runtime"]),
    ("rpc", &["millrace_control"]),
    ("sock", &["nvmf_tcp"]),
    ("thread", &["reactor_runtime"]),
    ("uring", &["bdev_core::file", "reactor_runtime::driver"]),
];

/// SPDK's other flags, which scripts may set, and which nothing here logs under.
const IDLE_FLAGS: &str = "accel accel_ae4dma accel_ioat bdev_concat bdev_ftl bdev_malloc bdev_null \
    bdev_raid bdev_raid0 bdev_raid1 bdev_raid_sb blob blob_esnap blob_rw ftl_core ftl_init \
    gpt_parse ioat json_util keyring log_rpc lvol lvol_rpc nbd notify_rpc nvme_auth nvmf_auth opal \
    rpc_client sock_posix trace vbdev_delay vbdev_gpt vbdev_lvol vbdev_opal vbdev_passthru \
    vbdev_split vbdev_zone_block vmd";

struct Settings {
    level: &'static str,
    print_level: &'static str,
    applied: Option<LevelFilter>,
    flags: BTreeSet<&'static str>,
}

/// Global, as the log is.
static SETTINGS: Mutex<Settings> = Mutex::new(Settings {
    level: "NOTICE",
    print_level: "INFO",
    applied: None,
    flags: BTreeSet::new(),
});

fn settings() -> MutexGuard<'static, Settings> {
    lock(&SETTINGS)
}

fn change(edit: impl FnOnce(&mut Settings)) -> Value {
    let mut settings = settings();
    edit(&mut settings);
    let set = FLAGS.iter().filter(|(flag, _)| settings.flags.contains(flag));
    logging::set_filter(settings.applied, set.flat_map(|(_, modules)| *modules).copied().collect());
    true.into()
}

fn all_flags() -> impl Iterator<Item = &'static str> {
    FLAGS.iter().map(|(flag, _)| *flag).chain(IDLE_FLAGS.split(' '))
}

fn named_level(mut call: Call) -> Result<(&'static str, LevelFilter), Error> {
    let name: String = call.params.required("level")?;
    call.params.finish()?;
    LEVELS.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(&name)).ok_or_else(|| {
        let known = LEVELS.map(|(known, _)| known).join(", ");
        Kind::PARAMETERS.because(format!("invalid log level {name:?}; use one of {known}"))
    })
}

/// One flag, `all`, or those that begin as a name that ends in `*` does.
fn named_flags(mut call: Call) -> Result<Vec<&'static str>, Error> {
    let name = call.params.required::<String>("flag")?.to_ascii_lowercase();
    call.params.finish()?;
    let named = Vec::from_iter(all_flags().filter(|&flag| match name.strip_suffix('*') {
        Some(start) => flag.starts_with(start),
        None => name == flag || name == "all",
    }));
    if named.is_empty() {
        let message = format!("invalid log flag {name:?}; log_get_flags lists them");
        return Err(Kind::PARAMETERS.because(message));
    }
    Ok(named)
}

async fn get_level(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    Ok(settings().level.into())
}

async fn get_print_level(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    Ok(settings().print_level.into())
}

async fn set_level(call: Call) -> Result<Value, Error> {
    let (name, filter) = named_level(call)?;
    Ok(change(|settings| (settings.level, settings.applied) = (name, Some(filter))))
}

async fn set_print_level(call: Call) -> Result<Value, Error> {
    let (name, filter) = named_level(call)?;
    Ok(change(|settings| (settings.print_level, settings.applied) = (name, Some(filter))))
}

async fn get_flags(mut call: Call) -> Result<Value, Error> {
    call.params.finish()?;
    let settings = settings();
    Ok(all_flags().map(|flag| (flag, settings.flags.contains(flag))).collect())
}

async fn set_flag(call: Call) -> Result<Value, Error> {
    let named = named_flags(call)?;
    Ok(change(|settings| settings.flags.extend(named)))
}

async fn clear_flag(call: Call) -> Result<Value, Error> {
    let named = named_flags(call)?;
    Ok(change(|settings| settings.flags.retain(|flag| !named.contains(flag))))
}
