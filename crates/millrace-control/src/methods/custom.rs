//! The methods of the kinds of disk that the program has added.

use bdev_core::{Disk, NullDisk};
use serde_json::{Value, json};
use uuid::Uuid;

use super::disks::{check_name, open_error};
use super::{Call, Method, Phase, removal};
use crate::error::{Error, Kind};
use crate::kind::AddedKind;
use crate::layers::{Base, Opened, Plan};
use crate::record::{Record, key};
use crate::state::{Product, State};

const BASES: &str = "base_bdevs";

pub(super) fn methods(kind: &AddedKind) -> [Method; 2] {
    [
        Method { name: kind.create, phase: Phase::Runtime, body: |call| Box::pin(create(call)) },
        Method {
            name: kind.delete,
            phase: Phase::Runtime,
            body: |call| Box::pin(removal::delete(call, Some(Product::Custom))),
        },
    ]
}

/// The disk's name, and how to make it. Every other parameter is the kind's, so none can be added here.
fn read(call: &mut Call) -> Result<(String, Plan), Error> {
    let mut kinds = call.control.0.options.kinds.iter();
    let kind = kinds.find(|kind| kind.create == call.method).expect("it has this method").clone();
    let name = call.params.required("name")?;
    let name = check_name(call, name)?;
    let bases = call.params.optional::<Vec<String>>(BASES)?.unwrap_or_default();
    let uuid = call.params.optional::<Uuid>("uuid")?.filter(|uuid| !uuid.is_nil());
    let params = call.params.rest().into();
    (kind.read)(&params).map(drop).map_err(|cause| call.params.malformed(cause))?;
    if !kind.bases.contains(&bases.len()) {
        let cause = match (kind.bases.start(), kind.bases.end()) {
            (least, most) if least == most => format!("it takes {least}, not {}", bases.len()),
            (least, most) => format!("it takes {least} to {most}, not {}", bases.len()),
        };
        return Err(call.params.invalid(BASES, cause));
    }
    let bases = bases.into_iter().map(|name| Base { name, uuid: None }).collect();
    Ok((name, Plan { kind, params, uuid, bases }))
}

/// Refuses a name or a base that is taken, and returns the bases. From here on the plan has each by
/// its name, since a volume's alias can change.
fn choose_bases(call: &Call, name: &str, plan: &mut Plan) -> Result<Vec<Disk>, Error> {
    let (state, mut disks) = (call.control.state(), Vec::<Disk>::new());
    state.check_layer_name(name)?;
    for base in &mut plan.bases {
        if base.name == name || state.beneath(&base.name).contains(name) {
            return Err(call.params.invalid(BASES, "a disk cannot be built on itself"));
        }
        let disk = match state.live_disk(&base.name, Kind::NO_DEVICE) {
            Err(_) if call.is_dry_run() && state.could_appear(&base.name) => continue,
            found => found?,
        };
        if disks.iter().any(|other| other.name() == disk.name()) {
            return Err(call.params.invalid(BASES, format!("disk {:?} is given twice", base.name)));
        }
        state.check_unused(&disk)?;
        state
            .reservation(disk.name())
            .map_or(Ok(()), |why| Err(Kind::NOT_PERMITTED.because(why)))?;
        *base = Base { name: disk.name().into(), uuid: Some(disk.identity().uuid) };
        disks.push(disk);
    }
    Ok(disks)
}

async fn create(mut call: Call) -> Result<Value, Error> {
    let (name, mut plan) = read(&mut call)?;
    if call.is_restoring() {
        let mut state = call.control.state();
        let saved = state.records.get(&key::disk(&name)).into_iter().flat_map(|own| &own.members);
        plan.bases.iter_mut().zip(saved).for_each(|(base, uuid)| base.uuid = *uuid);
        state.expect_custom(&name, plan);
        return Ok(name.into());
    }
    let bases = choose_bases(&call, &name, &mut plan)?;
    let opened = if call.is_dry_run() {
        let stand_in = Disk::new(&name, NullDisk::new(512, 1));
        Opened::stand_in(stand_in.map_err(|cause| Kind::INTERNAL.because(cause))?)
    } else {
        let opened = plan.open(&call.control, &name, bases, None).await;
        opened.map_err(|cause| open_error(&call, &cause))?
    };

    let saved = async {
        let turn = call.turn().await?;
        let (record, registry) = {
            let state = call.control.state();
            state.check_layer_name(&name)?;
            opened.register(&state)?;
            (record(&call, &state, &plan, &opened.disk), state.registry.clone())
        };
        if let Err(error) = call.save([(key::disk(&name), Some(record))]).await {
            // Nothing else can have removed it.
            let _ = registry.remove(&name).await;
            return Err(error);
        }
        Ok(turn)
    };
    let turn = match saved.await {
        Ok(turn) => turn,
        Err(error) => {
            opened.close().await;
            return Err(error);
        }
    };
    {
        let mut state = call.control.state();
        state.expect_custom(&name, plan);
        state.adopt_custom(opened);
    }
    call.find_layers(turn).await;
    Ok(name.into())
}

fn record(call: &Call, state: &State, plan: &Plan, disk: &Disk) -> Record {
    let mut record = call.record();
    record.params.insert(BASES.into(), plan.base_names().cloned().collect());
    plan.pin(state, disk, record)
}

/// What `bdev_get_bdevs` says of the disk called `name`.
pub(super) fn driver_specific(state: &State, name: &str) -> Value {
    let plan = state.layers.custom.get(name).map(|entry| &entry.plan);
    json!({"custom": plan.map(|plan| {
        json!({"method": plan.kind.create, BASES: Vec::from_iter(plan.base_names())})
    })})
}
