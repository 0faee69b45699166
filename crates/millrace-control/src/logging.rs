//! The programs' log: one line an event on standard error, under a filter that RPC can change.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fmt};

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Registry, reload};

/// How an event is written.
#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// The time, the level and the message.
    Text,
    /// An object with `timestamp`, `level`, `target`, `message` and the event's fields.
    Json,
}

/// What has been laid over `RUST_LOG`. A process has one log, so this is global.
struct Filter {
    handle: Option<reload::Handle<EnvFilter, Registry>>,
    level: Option<LevelFilter>,
    debugged: BTreeSet<&'static str>,
}

static FILTER: Mutex<Filter> =
    Mutex::new(Filter { handle: None, level: None, debugged: BTreeSet::new() });

impl Filter {
    fn lock() -> MutexGuard<'static, Self> {
        FILTER.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn build(&self) -> EnvFilter {
        let base = EnvFilter::builder()
            .with_default_directive(LevelFilter::INFO.into())
            .parse_lossy(env::var("RUST_LOG").unwrap_or_default());
        let modules = self.debugged.iter().flat_map(|module| format!("{module}=debug").parse());
        self.level.map(Into::into).into_iter().chain(modules).fold(base, EnvFilter::add_directive)
    }
}

/// Starts the log, filtered by `RUST_LOG`.
///
/// # Panics
///
/// If the process already has a `tracing` subscriber.
pub fn init(format: Format) {
    let mut state = Filter::lock();
    let (filter, handle) = reload::Layer::new(state.build());
    state.handle = Some(handle);
    let filtered = Registry::default().with(filter);
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    match format {
        Format::Text => {
            let lines = lines.with_ansi(io::stderr().is_terminal()).with_target(false);
            filtered.with(lines.fmt_fields(debug_fn(write_field).delimited(" "))).init();
        }
        Format::Json => filtered.with(lines.event_format(Json)).init(),
    }
}

/// Replaces the level of all that `RUST_LOG` does not name, and the modules that log everything.
/// A program that has its own subscriber keeps its own filter.
pub(crate) fn set_filter(level: Option<LevelFilter>, debugged: BTreeSet<&'static str>) {
    let mut state = Filter::lock();
    (state.level, state.debugged) = (level, debugged);
    if let Some(handle) = &state.handle {
        handle.reload(state.build()).expect("the global subscriber is never dropped");
    }
}

/// `text` with all that could move a terminal's cursor, or forge a line, written as an escape.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

/// The same JSON, with escapes for the control characters that JSON lets a string hold as they are.
pub fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => shown += &format!("\\u{:04x}", u32::from(character)),
            _ => shown.push(character),
        }
    }
    shown
}

fn write_field(out: &mut Writer<'_>, field: &Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(out, "{field}=")?;
    }
    out.write_str(&printable(&format!("{value:?}")))
}

struct Json;

impl<S, N> FormatEvent<S, N> for Json
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut timestamp = String::new();
        SystemTime.format_time(&mut Writer::new(&mut timestamp))?;
        let mut line = Members(Map::new());
        line.insert("timestamp", timestamp);
        line.insert("level", event.metadata().level().as_str());
        line.insert("target", event.metadata().target());
        event.record(&mut line);
        writeln!(out, "{}", printable_json(&Value::Object(line.0).to_string()))
    }
}

struct Members(Map<String, Value>);

impl Members {
    fn insert(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }
}

impl Visit for Members {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.insert(field.name(), format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.insert(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.insert(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.insert(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.insert(field.name(), value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_and_reordering_marks_are_escaped_and_letters_are_not() {
        assert_eq!(printable("a\n\x1b[2J\u{9b}\u{202e}"), r"a\n\u{1b}[2J\u{9b}\u{202e}");
        assert_eq!(printable(r#"it's "é" \ 盘"#), r#"it's "é" \ 盘"#);
    }

    #[test]
    fn escaped_json_means_the_same() {
        let value = Value::from("a\n\u{7f}\u{9b}é");
        let text = printable_json(&value.to_string());
        assert!(!text.contains(char::is_control));
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }
}
