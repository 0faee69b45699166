//! The format that SPDK had before JSON: `[Section]` headings, and lines of a key and its values.

use std::ops::RangeInclusive;
use std::str::FromStr;

use nvme_spec::Nqn;
use serde_json::{Map, Value, json};

use super::Entry;
use crate::error::{Error, Kind, nearest};

const MIB: u64 = 1 << 20;
const DEFAULT_BLOCK_SIZE: u32 = 512;
const MAX_RAM_DISKS: u16 = 1024;

const RAM_KEYS: &[&str] = &["NumberOfLuns", "LunSizeInMB", "BlockSize"];
/// The sections that make disks, each with the keys that matter.
const DISKS: [(&str, &[&str]); 4] = [
    ("Nvme", &["TransportId", "HostNQN", "TimeoutUsec", "ActionOnTimeout", "HotplugEnable"]),
    ("Malloc", RAM_KEYS),
    ("Null", &["Dev"]),
    ("AIO", &["AIO"]),
];
/// These sections and keys tune machinery that Millrace does not have.
const IDLE_SECTIONS: [&str; 4] = ["Global", "Bdev", "Ioat", "Gpt"];
const IDLE_KEYS: [&str; 7] = [
    "RetryCount",
    "NvmeRetryCount",
    "Timeout",
    "ResetControllerOnTimeout",
    "AdminPollRate",
    "IOPollRate",
    "HotplugPollRate",
];
const ADDRESS_KEYS: [&str; 5] = ["trtype", "adrfam", "traddr", "trsvcid", "subnqn"];

/// A key, in its usual spelling, and its values.
struct Line {
    key: &'static str,
    values: Vec<String>,
    place: String,
}

/// Whether the first thing in `text` is a heading, which no JSON configuration starts with.
pub(super) fn is_one(text: &str) -> bool {
    let first = text.lines().map(trim).find(|line| !is_remark(line));
    first
        .and_then(|line| line.strip_prefix('['))
        .is_some_and(|name| name.trim_start().starts_with(char::is_alphabetic))
}

pub(super) fn calls(text: &str, file: &str) -> Result<Vec<Entry>, Error> {
    let lines = Lines(parse(text, file)?);
    let mut calls = lines.host_settings()?;
    calls.extend(lines.ram_disks()?);
    let host = lines.host_nqn()?;
    for line in &lines.0 {
        match line.key {
            "TransportId" => calls.push(controller(line, host)?),
            "Dev" => calls.push(null_disk(line)?),
            "AIO" => calls.push(file_disk(line)?),
            _ => {}
        }
    }
    Ok(calls)
}

fn trim(line: &str) -> &str {
    line.trim_start_matches('\u{feff}').trim()
}

fn is_remark(line: &str) -> bool {
    line.is_empty() || line.starts_with('#')
}

/// All but blank lines and comments, with their numbers. A backslash at the end joins the next.
fn statements(text: &str) -> Vec<(usize, String)> {
    let mut statements: Vec<(usize, String)> = Vec::new();
    let mut continued = false;
    for (line, number) in text.lines().zip(1..) {
        // As they come out of a typeset report.
        let line = line.replace(['“', '”'], "\"").replace('\u{a0}', " ");
        // The indent of a line that goes on may be all that parts two values.
        let line = if continued { line.trim_end() } else { trim(&line) };
        let start = line.strip_suffix('\\');
        match statements.last_mut() {
            Some((_, statement)) if continued => statement.push_str(start.unwrap_or(line)),
            _ if is_remark(line) => continue,
            _ => statements.push((number, start.unwrap_or(line).into())),
        }
        continued = start.is_some();
    }
    statements
}

fn parse(text: &str, file: &str) -> Result<Vec<Line>, Error> {
    let (mut lines, mut keys) = (Vec::new(), None);
    for (number, statement) in statements(text) {
        let place = format!("{file}, line {number}");
        let wrong = |cause: String| Kind::INVALID.because(cause).at(&place);
        if let Some(heading) = statement.strip_prefix('[') {
            keys = section(heading).map_err(wrong)?;
            continue;
        }
        let Some(keys) = keys else { continue };
        let mut values =
            shlex::split(&statement).ok_or_else(|| wrong("a quote is not closed".into()))?;
        let word = if values.is_empty() { String::new() } else { values.remove(0) };
        let is_meant = |known: &&str| known.eq_ignore_ascii_case(&word);
        match keys.iter().copied().find(is_meant) {
            Some(key) => lines.push(Line { key, values, place }),
            None if IDLE_KEYS.iter().any(is_meant) => {}
            None => {
                let hint = nearest(&word, keys.iter().copied());
                return Err(wrong(format!("this section has no key {word:?}{hint}")));
            }
        }
    }
    Ok(lines)
}

/// The keys of the section whose heading goes on with `rest`, or `None` if it has no effect.
fn section(rest: &str) -> Result<Option<&'static [&'static str]>, String> {
    let (name, after) = rest.split_once(']').ok_or("the heading has no closing ]")?;
    if !matches!(after.trim_start().chars().next(), None | Some('#')) {
        return Err(format!("{:?} needs a line of its own", after.trim_start()));
    }
    let is_meant = |known: &str| known.eq_ignore_ascii_case(name.trim());
    match DISKS.iter().find(|(known, _)| is_meant(known)) {
        Some(&(_, keys)) => Ok(Some(keys)),
        None if IDLE_SECTIONS.into_iter().any(is_meant) => Ok(None),
        None => Err(format!(
            "there is no section {name:?}; this format has only Nvme, Malloc, Null and AIO, and \
             all else takes JSON"
        )),
    }
}

struct Lines(Vec<Line>);

impl Lines {
    /// The line of a key that may be given once, with one value.
    fn setting(&self, key: &str) -> Result<Option<&Line>, Error> {
        let mut found = self.0.iter().filter(|line| line.key == key);
        match (found.next(), found.next()) {
            (_, Some(second)) => Err(second.wrong(format!("{key} is given twice; keep one"))),
            (Some(line), None) => line.expect(1..=1, "VALUE").map(|()| Some(line)),
            (None, None) => Ok(None),
        }
    }

    fn host_settings(&self) -> Result<Vec<Entry>, Error> {
        let mut calls = Vec::new();
        let mut action = String::from("none");
        if let Some(line) = self.setting("ActionOnTimeout")? {
            action = line.values[0].to_ascii_lowercase();
            if !["none", "reset", "abort"].contains(&action.as_str()) {
                return Err(line.wrong(format!("{action:?} is not None, Reset or Abort")));
            }
        }
        if let Some(timeout) = self.setting("TimeoutUsec")? {
            let params =
                json!({"timeout_us": timeout.number::<u64>(0)?, "action_on_timeout": action});
            calls.push(timeout.call("bdev_nvme_set_options", params));
        }
        if let Some(line) = self.setting("HotplugEnable")? {
            match line.values[0].to_ascii_lowercase().as_str() {
                "yes" | "y" | "true" => {
                    calls.push(line.call("bdev_nvme_set_hotplug", json!({"enable": true})))
                }
                "no" | "n" | "false" => {}
                other => return Err(line.wrong(format!("{other:?} is neither Yes nor No"))),
            }
        }
        Ok(calls)
    }

    /// It is copied for each controller, so its length is checked first.
    fn host_nqn(&self) -> Result<Option<&str>, Error> {
        let Some(line) = self.setting("HostNQN")? else { return Ok(None) };
        Nqn::lenient(&line.values[0]).map_err(|cause| line.wrong(cause.to_string()))?;
        Ok(Some(&line.values[0]))
    }

    fn ram_disks(&self) -> Result<Vec<Entry>, Error> {
        let Some(first) = self.0.iter().find(|line| RAM_KEYS.contains(&line.key)) else {
            return Ok(Vec::new());
        };
        let required =
            |key| self.setting(key)?.ok_or_else(|| first.wrong(format!("[Malloc] lacks {key}")));
        let (luns, size) = (required("NumberOfLuns")?, required("LunSizeInMB")?);
        let count: u16 = luns.number(0)?;
        if count > MAX_RAM_DISKS {
            return Err(luns.wrong(format!("{count} disks are over the limit of {MAX_RAM_DISKS}")));
        }
        let block_size = self.setting("BlockSize")?.map(|line| line.number(0)).transpose()?;
        let disk =
            |index| size.disk("bdev_malloc_create", &format!("Malloc{index}"), 0, block_size);
        (0..count).map(disk).collect()
    }
}

fn controller(line: &Line, host: Option<&str>) -> Result<Entry, Error> {
    line.expect(2..=2, "\"trtype:... traddr:...\" NAME")?;
    let mut params = Map::from_iter([("name".into(), line.values[1].as_str().into())]);
    for word in line.values[0].split_whitespace() {
        let (key, value) = word.split_once([':', '=']).unwrap_or_default();
        let key = key.to_ascii_lowercase();
        if !ADDRESS_KEYS.contains(&key.as_str()) {
            let keys = ADDRESS_KEYS.join(", ");
            return Err(
                line.wrong(format!("{word:?} is not KEY:VALUE with one of the keys {keys}"))
            );
        }
        if params.insert(key.clone(), value.into()).is_some() {
            return Err(line.wrong(format!("{key} is given twice; keep one")));
        }
    }
    if let Some(host) = host.filter(|_| params.contains_key("subnqn")) {
        params.insert("hostnqn".into(), host.into());
    }
    Ok(line.call("bdev_nvme_attach_controller", params.into()))
}

fn null_disk(line: &Line) -> Result<Entry, Error> {
    line.expect(2..=3, "NAME MIB [BLOCK_SIZE]")?;
    line.disk("bdev_null_create", &line.values[0], 1, line.optional_number(2)?)
}

fn file_disk(line: &Line) -> Result<Entry, Error> {
    line.expect(2..=3, "PATH NAME [BLOCK_SIZE]")?;
    let mut params = json!({"filename": line.values[0], "name": line.values[1]});
    if let Some(block_size) = line.optional_number(2)? {
        params["block_size"] = block_size.into();
    }
    Ok(line.call("bdev_aio_create", params))
}

impl Line {
    fn wrong(&self, cause: String) -> Error {
        Kind::INVALID.because(cause).at(&self.place)
    }

    fn expect(&self, values: RangeInclusive<usize>, form: &str) -> Result<(), Error> {
        match values.contains(&self.values.len()) {
            true => Ok(()),
            false => Err(self.wrong(format!("write it as {} {form}", self.key))),
        }
    }

    fn number<T: FromStr>(&self, index: usize) -> Result<T, Error> {
        let value = &self.values[index];
        value.parse().map_err(|_| {
            self.wrong(format!("{value:?} is not a whole number that {} can take", self.key))
        })
    }

    fn optional_number(&self, index: usize) -> Result<Option<u32>, Error> {
        (index < self.values.len()).then(|| self.number(index)).transpose()
    }

    /// A disk whose size in MiB is this line's value at `index`.
    fn disk(
        &self,
        method: &str,
        name: &str,
        index: usize,
        block_size: Option<u32>,
    ) -> Result<Entry, Error> {
        let block_size = block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
        let bytes = u64::from(self.number::<u32>(index)?) * MIB;
        let blocks = bytes.checked_div(block_size.into()).unwrap_or(0);
        Ok(self.call(method, json!({"name": name, "block_size": block_size, "num_blocks": blocks})))
    }

    fn call(&self, method: &str, params: Value) -> Entry {
        Entry { method: method.into(), params, place: self.place.clone() }
    }
}
