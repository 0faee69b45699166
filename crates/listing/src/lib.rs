//! Holds the crates, the programs and the RPC table to their listings in `docs/api`.

#![forbid(unsafe_code)]

mod program;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

pub use self::program::{command_line, json_fields};

/// Compares `lines`, in any order, with `docs/api/NAME.txt`. With `MILLRACE_BLESS` set, it writes
/// that file instead.
///
/// # Panics
///
/// If they differ, or the file is out of reach.
#[track_caller]
pub fn check(name: &str, lines: impl IntoIterator<Item = String>) {
    if let Err(report) = compare(name, lines) {
        panic!("{report}");
    }
}

/// As [`check`], but returns what it would panic with.
pub fn compare(name: &str, lines: impl IntoIterator<Item = String>) -> Result<(), String> {
    let file = format!("docs/api/{name}.txt");
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(&file);
    let offered = BTreeSet::from_iter(lines);
    if env::var_os("MILLRACE_BLESS").is_some() {
        let text = String::from_iter(offered.iter().flat_map(|line| [line, "\n"]));
        return fs::write(path, text).map_err(|cause| format!("cannot write {file}: {cause}"));
    }
    let listed =
        fs::read_to_string(path).map_err(|cause| format!("cannot read {file}: {cause}"))?;
    match differences(&listed, &offered) {
        changes if changes.is_empty() => Ok(()),
        changes => Err(format!(
            "{file} does not match:\n{changes}\
             A line with `-` was promised to users, and is gone. If nothing breaks, run this again \
             with MILLRACE_BLESS=1, and commit the file."
        )),
    }
}

fn differences(listed: &str, offered: &BTreeSet<String>) -> String {
    let listed = BTreeSet::from_iter(listed.lines().map(String::from));
    let gone = listed.difference(offered).map(|line| format!("- {line}\n"));
    let new = offered.difference(&listed).map(|line| format!("+ {line}\n"));
    gone.chain(new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_and_gained_lines_are_named_and_order_is_not() {
        let offered = BTreeSet::from(["a", "b", "d"].map(String::from));
        assert_eq!(differences("d\r\nb\r\na\r\n", &offered), "");
        assert_eq!(differences("a\nb\nc\n", &offered), "- c\n+ d\n");
    }
}
