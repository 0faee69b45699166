//! Serving disks as namespaces.

use std::collections::BTreeSet;
use std::path::{self, PathBuf};

use serde_json::Value;
use uuid::Uuid;

use super::{Call, Method, method};
use crate::error::{Error, Kind};
use crate::params::Params;
use crate::record::{Pin, Record, key};
use crate::state::{Identifiers, NamespaceEntry, Presence, Source, State, SubsystemEntry};

pub(super) const METHODS: &[Method] = &[
    method!("nvmf_subsystem_add_ns", Runtime, add),
    method!("nvmf_subsystem_remove_ns", Runtime, remove),
];

impl SubsystemEntry {
    pub(super) fn namespace(&mut self, nsid: u32) -> Result<&mut NamespaceEntry, Error> {
        let absent = format!("subsystem {:?} has no namespace {nsid}", self.live.nqn());
        self.namespaces.get_mut(&nsid).ok_or_else(|| Kind::PARAMETERS.because(absent))
    }

    fn choose_nsid(&self, asked: Option<u32>) -> Result<u32, String> {
        let most = self.max_nsid;
        match asked {
            Some(nsid) if nsid > most => {
                Err(format!("NSID {nsid} is above the subsystem's max_namespaces, {most}"))
            }
            Some(nsid) => match self.namespaces.get(&nsid) {
                Some(entry) => {
                    Err(format!("namespace {nsid} already exists, on disk {:?}", entry.disk))
                }
                None => Ok(nsid),
            },
            None => {
                // Without a gap there is nothing to search.
                let count = self.namespaces.len() as u32;
                let has_gap =
                    self.namespaces.last_key_value().is_some_and(|(&last, _)| last > count);
                let first = if has_gap { 1 } else { count + 1 };
                let free = (first..=most).find(|nsid| !self.namespaces.contains_key(nsid));
                free.ok_or_else(|| format!("the subsystem has all of its max_namespaces, {most}"))
            }
        }
    }
}

/// An identifier in hexadecimal, with or without dashes.
fn hex<const N: usize>(fields: &mut Params, key: &'static str) -> Result<Option<[u8; N]>, Error> {
    let Some(text) = fields.optional::<String>(key)? else { return Ok(None) };
    let digits = text.replace('-', "");
    let is_valid = digits.len() == 2 * N && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let number = u128::from_str_radix(&digits, 16).ok().filter(|_| is_valid);
    let number = number.ok_or_else(|| {
        fields.invalid(key, format!("{text:?} is not {} hexadecimal digits", 2 * N))
    })?;
    Ok(number.to_be_bytes().last_chunk().copied())
}

async fn add(mut call: Call) -> Result<Value, Error> {
    let nqn = call.nqn()?;
    let mut fields = call.params.nested("namespace")?;
    let (disk, asked): (String, _) = (fields.required("bdev_name")?, fields.nonzero("nsid")?);
    // To SPDK a nil UUID is the default. Beside an NGUID it means none, as it does to nvmet.
    let has_nguid = fields.optional::<String>("nguid")?.is_some();
    let uuid = fields.optional::<Uuid>("uuid")?.filter(|uuid| has_nguid || !uuid.is_nil());
    let eui64 = hex(&mut fields, "eui64")?.filter(|eui64| *eui64 != [0; 8]);
    // A UUID of the user's replaces the disk's in the NGUID too, so that two targets agree on both.
    let nguid = hex(&mut fields, "nguid")?.or(uuid.map(Uuid::into_bytes));
    let (hidden, ana_group) = (fields.flag("no_auto_visible")?, fields.nonzero("anagrpid")?);
    let ptpl_file = fields.nonzero::<PathBuf>("ptpl_file")?.map(path::absolute).transpose();
    let ptpl_file = ptpl_file.map_err(|cause| fields.invalid("ptpl_file", cause))?;
    if let Some(path) = &ptpl_file {
        fields.set("ptpl_file", path.to_string_lossy());
    }
    // No disk has metadata to hide.
    fields.flag("hide_metadata")?;
    fields.finish()?;
    call.params.finish()?;

    let _turn = call.turn().await?;
    let (nsid, entry, live) = {
        let mut state = call.control.state();
        let subsystem = state.subsystem(&nqn)?;
        ana_group.map_or(Ok(()), |group| subsystem.check_ana_group(group))?;
        let (nsid, live) = (
            subsystem.choose_nsid(asked).map_err(|cause| Kind::PARAMETERS.because(cause))?,
            subsystem.live.clone(),
        );
        let (disk, pin, may_wait) = choose_disk(&call, &state, disk)?;
        let mut entry = NamespaceEntry {
            disk,
            identifiers: Identifiers { uuid, nguid, eui64 },
            ana_group: ana_group.unwrap_or(nsid),
            // A dry run's disks only stand in for those that the file is tied to.
            ptpl_file: ptpl_file.filter(|_| !call.is_dry_run()),
            viewers: hidden.then(BTreeSet::new),
            pin,
            presence: Presence::Served,
        };
        match state.serve(&live, nsid, &entry) {
            Ok(()) => {}
            Err(reason) if may_wait => entry.presence = Presence::Awaited(reason),
            Err(reason) => return Err(Kind::PARAMETERS.because(reason)),
        }
        (nsid, entry, live)
    };
    fields.set("nsid", nsid);
    fields.set("bdev_name", entry.disk.clone());
    let mut record = Record { pin: entry.pin, ..call.record() };
    record.params["namespace"] = fields.fields().into();
    if let Err(error) = call.save([(key::namespace(&nqn, nsid), Some(record))]).await {
        let _ = call.within("removing the namespace again", live.remove_namespace(nsid)).await;
        return Err(error);
    }
    let mut state = call.control.state();
    state.exports.insert(entry.disk.clone(), (nqn.clone(), nsid));
    let subsystem = state.subsystem(&nqn)?;
    if let (Presence::Awaited(reason), true) = (&entry.presence, call.is_restoring()) {
        tracing::warn!(
            subsystem = nqn,
            nsid,
            reason,
            "hosts are asked to retry until this namespace is back"
        );
        subsystem.live.set_available(false);
    }
    subsystem.namespaces.insert(nsid, entry);
    Ok(nsid.into())
}

/// The disk's name, what to pin it to, and whether the namespace may wait for it.
fn choose_disk(
    call: &Call,
    state: &State,
    name: String,
) -> Result<(String, Option<Pin>, bool), Error> {
    let (name, pin, may_wait) = match state.disk(&name, Kind::PARAMETERS) {
        _ if call.is_restoring() => (name, call.saved_pin(), true),
        Err(_) if call.is_dry_run() && state.could_appear(&name) => {
            state.warn_if_presumed(&name);
            (name, None, true)
        }
        found => {
            let (name, entry) = found?;
            let disk = state.live_disk(name, Kind::PARAMETERS)?;
            state.reservation(name).map_or(Ok(()), |why| Err(Kind::PARAMETERS.because(why)))?;
            // A volume's name is its UUID, and any other disk with a record is pinned there.
            let is_pinned = matches!(entry.source, Source::Volume { .. })
                || state.records.get(&key::disk(name)).is_some();
            (name.clone(), (!is_pinned).then(|| Pin::of(&disk)), false)
        }
    };
    match state.exports.get(&name) {
        Some((nqn, nsid)) => Err(Kind::PARAMETERS
            .because(format!("disk {name:?} is in use as namespace {nsid} of {nqn:?}"))),
        None => Ok((name, pin, may_wait)),
    }
}

async fn remove(mut call: Call) -> Result<Value, Error> {
    let (nqn, nsid): (_, u32) = (call.nqn()?, call.params.required("nsid")?);
    call.params.finish()?;
    let turn = call.turn().await?;
    call.control.state().subsystem(&nqn)?.namespace(nsid)?;
    let edits = call.control.state().records.deletion(&key::namespace(&nqn, nsid));
    call.save(edits).await?;
    let removed = call.control.state().unexport(&nqn, nsid);
    call.drain(turn, removed).await
}

/// Serves a remote disk or an array that is no longer the one that its namespace was made with. The
/// caller has its turn.
pub(super) async fn accept_unrecorded(call: &Call, name: &str) -> Result<Value, Error> {
    let pin = Some(Pin::of(&call.control.disk(name)?));
    let found = {
        let state = call.control.state();
        state.exports.get(name).cloned().and_then(|(nqn, nsid)| {
            let record = state
                .records
                .get(&key::namespace(&nqn, nsid))
                .filter(|record| record.pin.is_some() && record.pin != pin)?;
            Some((Record { pin, ..record.clone() }, nqn, nsid))
        })
    };
    let (record, nqn, nsid) =
        found.ok_or_else(|| Kind::INVALID.because(format!("disk {name:?} is not missing")))?;
    call.save([(key::namespace(&nqn, nsid), Some(record))]).await?;
    let mut state = call.control.state();
    state.subsystem(&nqn)?.namespace(nsid)?.pin = pin;
    state.serve_returned_disks();
    Ok(true.into())
}
