//! Standard output.

use std::io::{self, Write};

use anyhow::{Context, Result};
use millrace_control::internal::logging::{printable, printable_json};
use serde_json::Value;

/// A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// For lines that hold names which others have chosen: control characters become escapes.
pub(crate) fn print_lines(lines: &[String]) -> Result<()> {
    print(&String::from_iter(lines.iter().map(|line| printable(line) + "\n")))
}

pub(crate) fn print_json(value: &Value) -> Result<()> {
    print(&(printable_json(&format!("{value:#}")) + "\n"))
}
