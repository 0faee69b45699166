//! Disks and namespaces, in the shapes that SPDK reports.

use std::collections::HashMap;
use std::time::Duration;

use bdev_core::Disk;
use serde_json::{Map, Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use super::volumes::Census;
use super::{Call, Method, arrays, custom, method, qos, rbd, remote};
use crate::error::{Error, Kind};
use crate::state::{DiskEntry, NamespaceEntry, Product, Source, State};

pub(super) const METHODS: &[Method] = &[method!("bdev_get_bdevs", Runtime, get_disks)];

/// How often a call that waits for a disk looks for it.
const LOOK_AGAIN: Duration = Duration::from_millis(20);

/// Missing disks are left out, as SPDK's clients expect; `millrace_get_status` lists them.
async fn get_disks(mut call: Call) -> Result<Value, Error> {
    let name: Option<String> = call.params.optional("name")?;
    let wait = Duration::from_millis(call.params.optional::<u32>("timeout")?.unwrap_or(0).into());
    call.params.finish()?;
    let give_up = call.deadline.min(Instant::now() + wait);
    loop {
        {
            let idle = call.control.0.changing.try_lock();
            let mut state = call.control.state();
            // Remote namespaces and arrays come and go by themselves.
            if idle.is_ok() && !(state.controllers.is_empty() && state.layers.arrays.is_empty()) {
                state.reconcile();
            }
            let mut stores = HashMap::new();
            let mut describe = |entry, disk: &Disk| describe(&state, &mut stores, entry, disk);
            let Some(name) = &name else {
                let live = state
                    .disks_in_order()
                    .into_iter()
                    .filter_map(|(_, entry)| Some((entry, entry.live.as_ref().ok()?)));
                return Ok(live.map(|(entry, disk)| describe(entry, disk)).collect());
            };
            match state.live_disk(name, Kind::NO_DEVICE) {
                Ok(disk) => return Ok(json!([describe(&state.disks[disk.name()], &disk)])),
                Err(error) if Instant::now() >= give_up => return Err(error),
                Err(_) => {}
            }
        }
        tokio::time::sleep(LOOK_AGAIN).await;
    }
}

/// `stores` keeps each store's census, by its disk, from one volume to the next.
fn describe(
    state: &State,
    stores: &mut HashMap<String, Census>,
    entry: &DiskEntry,
    disk: &Disk,
) -> Value {
    let (info, uuid, product) = (disk.info(), disk.identity().uuid, entry.source.product());
    let (write_unit, unmap_unit) =
        (info.physical_block_size / info.block_size, info.discard_size / info.block_size);
    let writable = !info.read_only;
    let mut io_types = json!({
        "read": true,
        "write": writable,
        "unmap": writable && info.unmap,
        "flush": true,
        "write_zeroes": writable,
        "compare": true,
        "compare_and_write": writable && !info.shared,
    });
    let lacking = "reset nvme_admin nvme_io nvme_io_md zcopy get_zone_info zone_management zone_append abort \
                   seek_hole seek_data copy nvme_iov_md nvme_nssr write_uncorrectable";
    lacking.split(' ').for_each(|name| io_types[name] = false.into());
    let claimed = disk.claimed_by().is_some() || state.layers.user_of(disk.name()).is_some();
    let mut described = json!({
        "name": disk.name(),
        "aliases": [uuid],
        "product_name": match product {
            Product::Malloc => "Malloc disk",
            Product::Null => "Null disk",
            Product::Aio => "AIO disk",
            Product::Uring => "URING bdev",
            Product::Nvme => "NVMe disk",
            Product::Rbd => "Ceph Rbd Disk",
            Product::Array => "Raid Volume",
            Product::Volume => "Logical Volume",
            Product::Custom => "Custom disk",
        },
        "block_size": info.block_size,
        "num_blocks": info.blocks,
        "preferred_write_alignment": write_unit,
        "preferred_write_granularity": write_unit,
        "optimal_write_size": 0,
        "preferred_unmap_alignment": unmap_unit,
        "preferred_unmap_granularity": unmap_unit,
        "uuid": uuid,
        "assigned_rate_limits": qos::describe(disk.rate_limits()),
        "claimed": claimed,
        "zoned": false,
        "supported_io_types": io_types,
        "driver_specific": driver_specific(state, &entry.source, disk),
    });
    if state.layers.stores.contains_key(disk.name()) {
        described["claim_type"] = "read_many_write_one".into();
    } else if claimed {
        described["claim_type"] = "exclusive_write".into();
    }
    if let Source::Volume { base } = &entry.source
        && let Some(store) = state.layers.stores.get(base)
    {
        let census = stores.entry(base.clone()).or_insert_with(|| Census::of(store));
        census.complete(uuid, &mut described);
    }
    if matches!(product, Product::Malloc | Product::Nvme) {
        described["numa_id"] = info.numa_node.map_or(-1, i64::from).into();
    }
    if matches!(product, Product::Nvme | Product::Array) {
        described["memory_domains"] = json!([]);
    }
    described
}

fn driver_specific(state: &State, source: &Source, disk: &Disk) -> Value {
    let (spec, product) = match source {
        Source::Namespace { controller, nsid } => {
            return remote::driver_specific(state, controller, *nsid);
        }
        Source::Array => {
            let (name, entry) = (disk.name(), state.layers.arrays.get(disk.name()));
            return json!({"raid": entry.map(|entry| arrays::describe(state, name, entry))});
        }
        Source::Volume { .. } => return json!({}),
        Source::Custom => return custom::driver_specific(state, disk.name()),
        Source::Spelled { spec, product } => (spec, product),
    };
    let filename = millrace::internal::path(spec).map(|path| path.to_string_lossy());
    match product {
        Product::Aio => json!({"aio": {
            "filename": filename,
            "block_size_override": millrace::internal::block_size(spec).is_some(),
            "readonly": disk.info().read_only,
            "fallocate": disk.info().unmap,
            "nowait": false,
        }}),
        Product::Rbd => rbd::driver_specific(state, disk.name(), spec),
        Product::Uring => json!({"uring": {"filename": filename}}),
        _ => millrace::internal::pci::drive(spec).map_or(json!({}), remote::drive_specific),
    }
}

/// The identifiers that hosts see, as far as they are known.
pub(super) fn identifiers(state: &State, entry: &NamespaceEntry) -> Map<String, Value> {
    let own = state.open_disk(&entry.disk).map(Disk::identity);
    let given = entry.identifiers;
    let nguid = given.nguid.or(own.map(|identity| identity.nguid));
    let all = [
        ("uuid", given.uuid.or(own.map(|identity| identity.uuid)).map(|uuid| uuid.to_string())),
        ("nguid", nguid.map(|nguid| format!("{:X}", Uuid::from_bytes(nguid).simple()))),
        ("eui64", given.eui64.map(|eui64| format!("{:016X}", u64::from_be_bytes(eui64)))),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect()
}
