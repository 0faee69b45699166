//! SPDK's JSON: a section for each of its subsystems, and in each a list of calls.

use serde_json::Value;

use super::Entry;
use super::node::Node;
use crate::Error;

const SECTION: [&str; 2] = ["subsystem", "config"];

pub(super) fn calls(root: &Node<'_>) -> Result<Vec<Entry>, Error> {
    let mut calls = Vec::new();
    // As in SPDK, other keys may stand beside this one.
    if root.has("subsystems") {
        for section in root.objects("subsystems", &SECTION)? {
            read_section(root, &section, &mut calls)?;
        }
    } else if SECTION.iter().all(|key| root.has(key)) {
        // What `save_subsystem_config` writes.
        read_section(root, root, &mut calls)?;
    } else {
        root.clone().only(&["subsystems"])?;
        return Err(root.missing("subsystems"));
    }
    Ok(calls)
}

fn read_section(root: &Node<'_>, section: &Node<'_>, calls: &mut Vec<Entry>) -> Result<(), Error> {
    let name = section.string("subsystem")?.escape_debug();
    if !section.has("config") {
        return Err(section.missing("config"));
    }
    for (item, number) in section.list("config")?.iter().zip(1usize..) {
        let place = root.within(format_args!("{name} entry {number}"));
        match item {
            Value::Array(batch) => {
                for (item, number) in batch.iter().zip(1usize..) {
                    calls.push(call(item, format!("{place}, call {number}"))?);
                }
            }
            _ => calls.push(call(item, place)?),
        }
    }
    Ok(())
}

fn call(item: &Value, place: String) -> Result<Entry, Error> {
    let entry = Node::new(item, place)?.only(&["method", "params"])?;
    let params = match entry.get("params") {
        None => Value::Null,
        Some(params @ Value::Object(_)) => params.clone(),
        Some(other) => return Err(entry.mismatch("params", "an object", other)),
    };
    Ok(entry.call(entry.string("method")?, params))
}
