//! The bytes of the state file, which every later release must read. See docs/configuration.md.

use std::collections::BTreeMap;
use std::io;

use serde::Deserialize;
use serde_json::{Value, json};

use super::Key;

const MAGIC: &str = "millrace-state ";
const VERSION: u64 = 1;
const HEADER_LEN: usize = "millrace-state 1 0000000000000000 00000000 00000000\n".len();
const SUM_LEN: usize = "00000000 ".len();

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Fault {
    #[error(
        "it is in format {0}, and this release reads only format {VERSION}. It was left as it \
         is; run the newer release that wrote it"
    )]
    Newer(u64),
    #[error(
        "it is damaged: {0}. It was left as it is; restore it from a backup, or move it away to \
         start without saved state"
    )]
    Damaged(String),
}

#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub(super) enum Edit {
    Set { set: Key, to: Value },
    Delete { delete: Key },
}

impl Edit {
    pub(super) fn encode(key: &Key, value: Option<&Value>) -> String {
        match value {
            Some(value) => format!(r#"{{"set":{},"to":{value}}}"#, json!(key)),
            None => format!(r#"{{"delete":{}}}"#, json!(key)),
        }
    }
}

/// Joins encoded edits into a commit, which is sure to decode.
pub(super) fn commit(edits: &[String]) -> io::Result<String> {
    let commit = format!("[{}]", edits.join(","));
    serde_json::from_str::<Vec<Edit>>(&commit)?;
    Ok(commit)
}

/// The length of a line that holds just this edit.
pub(super) fn line_len(edit: &str) -> u64 {
    (SUM_LEN + edit.len() + "[]\n".len()) as u64
}

/// A place between two lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark {
    pub(super) len: u64,
    /// Of all the commits before it, so that lines cannot change places.
    sum: u32,
}

impl Mark {
    pub(super) const START: Self = Self { len: HEADER_LEN as u64, sum: 0 };

    /// The header of a file that is committed up to here.
    pub(super) fn header(self) -> String {
        let fields = format!("{MAGIC}{VERSION} {:016} {:08x}", self.len, self.sum);
        format!("{fields} {:08x}\n", crc32c::crc32c(fields.as_bytes()))
    }

    /// The line that holds `commit` here, and its end.
    pub(super) fn line(self, commit: &str) -> (String, Self) {
        let sum = crc32c::crc32c_append(self.sum, commit.as_bytes());
        let line = format!("{sum:08x} {commit}\n");
        let len = self.len + line.len() as u64;
        (line, Self { len, sum })
    }

    fn from_header(header: &[u8]) -> Option<Self> {
        let header = str::from_utf8(header).ok()?;
        let mut fields = header.split(' ').skip(2);
        let len = fields.next()?.parse().ok()?;
        let mark = Self { len, sum: u32::from_str_radix(fields.next()?, 16).ok()? };
        (len >= Self::START.len && mark.header() == header).then_some(mark)
    }

    fn read_line(self, line: &[u8]) -> Option<(Vec<Edit>, Self)> {
        let line = str::from_utf8(line).ok()?;
        let commit = line.get(SUM_LEN..)?.strip_suffix('\n')?;
        let (expected, end) = self.line(commit);
        (expected == line).then_some((serde_json::from_str(commit).ok()?, end))
    }
}

/// A whole file, and its end.
pub(super) fn encode(commits: impl Iterator<Item = String>) -> (String, Mark) {
    let mut end = Mark::START;
    let mut text = end.header();
    for commit in commits {
        let (line, next) = end.line(&commit);
        text.push_str(&line);
        end = next;
    }
    text.replace_range(..HEADER_LEN, &end.header());
    (text, end)
}

/// What a file has committed, and where that ends.
pub(super) fn decode(bytes: &[u8]) -> Result<(BTreeMap<Key, Value>, Mark), Fault> {
    let damaged = |cause: &str| Fault::Damaged(cause.into());
    if bytes.is_empty() {
        return Err(damaged("it is empty"));
    }
    let Some(rest) = bytes.strip_prefix(MAGIC.as_bytes()) else {
        return Err(damaged("it does not begin as a state file does"));
    };
    // Nothing after the version is promised to look the same in another.
    let version = rest.split(u8::is_ascii_whitespace).next();
    let version = version.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    if let Some(version) = version.filter(|&version| version > VERSION) {
        return Err(Fault::Newer(version));
    }
    let header = bytes.get(..HEADER_LEN).ok_or_else(|| damaged("it ends within line 1"))?;
    let end = Mark::from_header(header).ok_or_else(|| damaged("line 1 fails its checksum"))?;
    let Some(body) = usize::try_from(end.len).ok().and_then(|len| bytes.get(HEADER_LEN..len))
    else {
        return Err(damaged(&format!("it has {} of its {} bytes", bytes.len(), end.len)));
    };

    let mut entries = BTreeMap::new();
    let mut mark = Mark::START;
    for (line, number) in body.split_inclusive(|&byte| byte == b'\n').zip(2u64..) {
        let Some((edits, next)) = mark.read_line(line) else {
            return Err(damaged(&format!("line {number} fails its checksum")));
        };
        for edit in edits {
            match edit {
                Edit::Set { set, to } => entries.insert(set, to),
                Edit::Delete { delete } => entries.remove(&delete),
            };
        }
        mark = next;
    }
    if mark != end {
        return Err(damaged("line 1 belongs to another state"));
    }
    Ok((entries, end))
}
