//! Making disks, and opening them again. Every method comes down to a spelling.

use std::io;
use std::time::Duration;

use bdev_core::Disk;
use millrace::DiskSpec;
use millrace::internal::{self as spelling, pci, with_option};
use serde_json::Value;
use uuid::Uuid;

use super::{Call, DEADLINE, Method, method};
use crate::control::{Control, Stage};
use crate::error::{Error, Kind, lacks_descriptors};
use crate::mend::{note, report_missing};
use crate::record::{Pin, Record, key};
use crate::state::{DiskEntry, Product, Source};
use crate::store::Key;

pub(super) const CREATORS: &[Method] = &[
    method!("bdev_malloc_create", Runtime, |call| create_in_memory(call, Product::Malloc)),
    method!("bdev_null_create", Runtime, |call| create_in_memory(call, Product::Null)),
    method!("bdev_aio_create", Runtime, |call| create_on_file(call, Product::Aio)),
    method!("bdev_uring_create", Runtime, |call| create_on_file(call, Product::Uring)),
    method!("millrace_disk_create", Runtime, create_spelled),
];

pub(super) const METHODS: &[Method] = &[
    method!("millrace_disk_accept", Runtime, accept),
    method!("bdev_null_resize", Runtime, resize_null),
    method!("bdev_aio_rescan", Runtime, rescan),
    method!("bdev_uring_rescan", Runtime, rescan),
    method!("millrace_disk_rescan", Runtime, rescan),
];

/// How long a start waits for a saved disk before it serves the others.
pub(super) const RESTORE_PATIENCE: Duration = Duration::from_secs(3);
const MAX_NAME: usize = 255;

pub(super) fn check_name(call: &Call, name: String) -> Result<String, Error> {
    match name.len() {
        1..=MAX_NAME if !name.contains('\0') => Ok(name),
        _ => Err(call
            .params
            .invalid("name", format!("a name has from 1 to {MAX_NAME} bytes, and no NUL"))),
    }
}

/// The options of a spelling that all of SPDK's methods share. Their names for the last differ.
pub(super) fn common_options(
    call: &mut Call,
    block_size: Option<u32>,
    read_only: &'static str,
) -> Result<Vec<String>, Error> {
    let uuid = call.params.optional::<Uuid>("uuid")?.filter(|uuid| !uuid.is_nil());
    let mut options = Vec::from_iter(block_size.map(|size| format!("block_size={size}")));
    options.extend(uuid.map(|uuid| format!("uuid={uuid}")));
    options.extend(call.params.flag(read_only)?.then(|| "read_only".into()));
    Ok(options)
}

async fn create_in_memory(mut call: Call, product: Product) -> Result<Value, Error> {
    let name = match product {
        Product::Malloc => call.params.optional("name")?,
        _ => Some(call.params.required("name")?),
    };
    let (blocks, block_size): (u64, u32) =
        (call.params.required("num_blocks")?, call.params.required("block_size")?);
    let options = common_options(&mut call, Some(block_size), "readonly")?;
    call.params.refuse(&["md_size"], "metadata")?;
    call.params.refuse(&["dif_type"], "protection information")?;
    call.params.tuning(&[
        "physical_block_size",
        "optimal_io_boundary",
        "numa_id",
        "optimal_write_size",
    ]);
    call.params.tuning(&["md_interleave", "dif_is_head_of_md", "dif_pi_format"]);
    call.params.tuning(&["preferred_write_alignment", "preferred_write_granularity"]);
    call.params.tuning(&["preferred_unmap_alignment", "preferred_unmap_granularity"]);
    call.params.finish()?;
    let size = blocks
        .checked_mul(block_size.into())
        .ok_or_else(|| Kind::INVALID.because("num_blocks is too large"))?;
    let control = call.control.clone();
    let (name, number) = name.map_or_else(|| free_name(&control), |name| (name, None));
    let scheme = if product == Product::Malloc { "malloc" } else { "null" };
    let spelling = format!("{scheme}:{size}?{}", options.join("&"));
    create(call, name, &spelling, Some(product), None).await.inspect_err(|_| {
        // Scripts count on the numbers, so a failure gives its own back unless a later one is taken.
        let mut state = control.state();
        if let Some(number) = number.filter(|number| number + 1 == state.next_malloc) {
            state.next_malloc = number;
        }
    })
}

/// A name for an unnamed RAM disk, and its number.
fn free_name(control: &Control) -> (String, Option<u64>) {
    let mut state = control.state();
    loop {
        let name = format!("Malloc{}", state.next_malloc);
        state.next_malloc += 1;
        if !state.is_taken(&name) {
            return (name, Some(state.next_malloc - 1));
        }
    }
}

async fn create_on_file(mut call: Call, product: Product) -> Result<Value, Error> {
    let (name, filename): (String, String) =
        (call.params.required("name")?, call.params.required("filename")?);
    let block_size = call.params.nonzero("block_size")?;
    let mut options = common_options(&mut call, block_size, "readonly")?;
    options.extend(call.params.flag("shared")?.then(|| "shared".into()));
    // A `uring` disk takes the reactor's best engine, so that it works where io_uring is forbidden.
    options.extend((product == Product::Aio).then(|| "engine=aio".into()));
    call.params.tuning(&["fallocate", "nowait"]);
    call.params.finish()?;
    let path =
        spelling::absolute(&filename).map_err(|cause| call.params.invalid("filename", cause))?;
    call.params.set("filename", path.clone());
    create(call, name, &format!("file:{path}?{}", options.join("&")), Some(product), None).await
}

async fn create_spelled(mut call: Call) -> Result<Value, Error> {
    let (name, text): (String, String) =
        (call.params.required("name")?, call.params.required("disk")?);
    call.params.finish()?;
    let spec: DiskSpec = text.parse().map_err(|cause| call.params.invalid("disk", cause))?;
    let lasting =
        spelling::lasting(&spec, None).map_err(|cause| call.params.invalid("disk", cause))?;
    call.params.set("disk", lasting);
    create(call, name, &text, None, None).await
}

/// `basis` is a record that the spelling was made from, which must still be there in the end.
pub(super) async fn create(
    mut call: Call,
    name: String,
    text: &str,
    product: Option<Product>,
    basis: Option<(Key, Record)>,
) -> Result<Value, Error> {
    let name = check_name(&call, name)?;
    call.params.set("name", name.clone());
    let spec: DiskSpec =
        text.parse().map_err(|cause| Kind::INVALID.because(format!("disk {name:?}: {cause}")))?;
    let product = product.unwrap_or_else(|| product_of(&spec));
    let check_free = || {
        let state = call.control.state();
        if state.is_taken(&name) {
            return Err(Kind::EXISTS.because(format!("disk {name:?} already exists")));
        }
        if let Some((key, _)) =
            basis.as_ref().filter(|(key, own)| state.records.get(key) != Some(own))
        {
            return Err(Kind::BUSY.because(format!("{} has changed meanwhile", key.join(" "))));
        }
        if let Some(controller) = pci::drive(&spec).and_then(|drive| state.controller_on(drive)) {
            return Err(Kind::BUSY.because(format!(
                "controller {controller:?} has that drive; use its disks, or detach it"
            )));
        }
        // The controller is restored first, and may have that namespace by then.
        if state.could_be_remote(&name) && !call.is_restoring() {
            return Err(Kind::EXISTS.because(format!(
                "the name {name:?} is kept for a namespace of an attached controller; choose another"
            )));
        }
        Ok(())
    };
    check_free()?;
    let patience = if call.is_restoring() { RESTORE_PATIENCE } else { DEADLINE };
    let live = match open(&call.control, &name, &spec, call.saved_pin(), patience).await {
        Ok(disk) => Ok(disk),
        Err(cause) if call.is_restoring() => Err(cause.to_string()),
        Err(cause) => return Err(open_error(&call, &cause)),
    };

    let turn = call.turn().await?;
    check_free()?;
    let registered = live.as_ref().map_or(Ok(()), |disk| call.control.state().register(disk));
    let live = match registered {
        Ok(()) => live,
        Err(clash) if call.is_restoring() => Err(clash.to_string()),
        Err(clash) => return Err(Kind::EXISTS.because(clash)),
    };
    // A RAM disk comes back empty, so it must not come back as the same disk.
    let pin = live.as_ref().ok().filter(|_| product != Product::Malloc).map(Pin::of);
    if let Err(error) = call.save([(key::disk(&name), Some(Record { pin, ..call.record() }))]).await
    {
        let registry = call.control.state().registry.clone();
        // Nothing else can have removed it.
        let _ = registry.remove(&name).await;
        return Err(error);
    }
    if let Err(reason) = &live {
        report_missing("disk", &name, reason);
    }
    // What is opened again must never be created again.
    let spec =
        spelling::lasting(&spec, None).ok().and_then(|text| text.parse().ok()).unwrap_or(spec);
    {
        let mut state = call.control.state();
        let (serial, source) = (state.next_serial(), Source::Spelled { spec, product });
        state.disks.insert(name.clone(), DiskEntry { serial, source, live: live.clone() });
        live.iter().filter(|_| !call.is_restoring()).for_each(|disk| state.offer(disk));
    }
    call.find_layers(turn).await;
    Ok(name.into())
}

fn product_of(spec: &DiskSpec) -> Product {
    match spelling::kind(spec) {
        spelling::Kind::Ram => Product::Malloc,
        spelling::Kind::Null => Product::Null,
        spelling::Kind::Drive | spelling::Kind::Remote => Product::Nvme,
        spelling::Kind::Image => Product::Rbd,
        spelling::Kind::File | spelling::Kind::BlockDevice if spelling::uses_aio(spec) => {
            Product::Aio
        }
        spelling::Kind::File | spelling::Kind::BlockDevice => Product::Uring,
    }
}

/// Opens the disk as it was pinned, if it was.
async fn open(
    control: &Control,
    name: &str,
    spec: &DiskSpec,
    pin: Option<Pin>,
    patience: Duration,
) -> io::Result<Disk> {
    let (name, mut spec) = (name.to_owned(), spec.clone());
    if control.0.options.dry_run {
        spec = spelling::stand_in(&spec);
    }
    // A drive that is absent fails at once, and one that is there may take seconds to be ready.
    let patience = if spelling::kind(&spec) == spelling::Kind::Drive { DEADLINE } else { patience };
    let opening = control.on_reactor_near(spelling::numa_node(&spec), move || async move {
        let disk = spelling::open_as(&spec, &name, pin.and_then(Pin::given_uuid)).await?;
        // A disk that no reactor can use should fail here, not at a host's first read.
        disk.channel().map_err(io::Error::other)?;
        pin.map_or(Ok(()), |pin| pin.check(&disk)).map_err(io::Error::other)?;
        Ok(disk)
    });
    let late = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("it did not open in {} seconds", patience.as_secs()),
        )
    };
    tokio::time::timeout(patience, opening).await.map_err(late)?.map_err(io::Error::other)?
}

pub(super) fn open_error(call: &Call, cause: &io::Error) -> Error {
    let kind = match cause.kind() {
        _ if call.method == "bdev_uring_create" => {
            Kind(Kind::INTERNAL.0, "Unable to create URING bdev")
        }
        io::ErrorKind::Unsupported if call.method == "bdev_rbd_create" => Kind::UNSUPPORTED,
        io::ErrorKind::NotFound => Kind::NO_FILE,
        io::ErrorKind::OutOfMemory => Kind::NO_MEMORY,
        io::ErrorKind::PermissionDenied => Kind::DENIED,
        io::ErrorKind::ResourceBusy | io::ErrorKind::WouldBlock => Kind::BUSY,
        io::ErrorKind::InvalidInput | io::ErrorKind::IsADirectory => Kind::INVALID,
        io::ErrorKind::TimedOut => Kind::TIMED_OUT,
        _ if lacks_descriptors(cause) => Kind::NO_DESCRIPTOR,
        _ => Kind::IO,
    };
    kind.because(cause)
}

/// One more attempt at a missing disk.
pub(crate) async fn retry(control: &Control, name: &str) {
    let wanted = || {
        let state = control.state();
        let entry = state.disks.get(name).filter(|entry| entry.live.is_err())?;
        let Source::Spelled { spec, .. } = &entry.source else { return None };
        Some((entry.serial, spec.clone(), state.records.get(&key::disk(name))?.pin))
    };
    let Some(attempt) = wanted() else { return };
    let opened = open(control, name, &attempt.1, attempt.2, DEADLINE)
        .await
        .map_err(|cause| cause.to_string());
    let _changing = control.0.changing.lock().await;
    if control.stage() == Stage::Stopped || wanted() != Some(attempt) {
        return;
    }
    let mut state = control.state();
    let outcome = opened
        .and_then(|disk| state.register(&disk).map(|()| disk).map_err(|clash| clash.to_string()));
    if let Some(entry) = state.disks.get_mut(name) {
        note("disk", name, &mut entry.live, outcome);
    }
    state.serve_returned_disks();
}

/// Takes whatever is now at a missing disk's path, or at a new one, as that disk. Hosts see the old UUID.
async fn accept(mut call: Call) -> Result<Value, Error> {
    let (name, filename): (String, Option<String>) =
        (call.params.required("name")?, call.params.optional("filename")?);
    call.params.finish()?;
    let _turn = call.turn().await?;
    let (source, is_live) = call
        .control
        .state()
        .disk(&name, Kind::NO_DEVICE)
        .map(|(_, entry)| (entry.source.clone(), entry.live.is_ok()))?;
    let Source::Spelled { spec, product } = source else {
        return super::namespaces::accept_unrecorded(&call, &name).await;
    };
    let record = call.control.state().records.get(&key::disk(&name)).cloned().filter(|_| !is_live);
    let mut record =
        record.ok_or_else(|| Kind::INVALID.because(format!("disk {name:?} is not missing")))?;

    let text = spelling::lasting(&spec, filename.as_deref())
        .map_err(|cause| call.params.invalid("filename", cause))?;
    let spec: DiskSpec = text.parse().map_err(|cause| call.params.invalid("filename", cause))?;
    let with_uuid = record
        .pin
        .map_or(text.clone(), |pin| with_option(&text, "uuid", Some(&pin.uuid.to_string())));
    let as_before = with_uuid.parse().map_err(|cause| Kind::INTERNAL.because(cause))?;
    let disk = open(&call.control, &name, &as_before, None, DEADLINE)
        .await
        .map_err(|cause| open_error(&call, &cause))?;
    match (record.params.contains_key("disk"), spelling::path(&spec)) {
        (false, Some(path)) => record.params["filename"] = path.to_string_lossy().into(),
        (true, _) => record.params["disk"] = text.into(),
        (false, None) => {}
    }
    record.pin = (product != Product::Malloc).then(|| Pin::of(&disk));
    let registry = call.control.state().registry.clone();
    call.control.state().register(&disk).map_err(|clash| Kind::EXISTS.because(clash))?;
    if let Err(error) = call.save([(key::disk(&name), Some(record))]).await {
        // Nothing else can have removed it.
        let _ = registry.remove(&name).await;
        return Err(error);
    }
    let mut state = call.control.state();
    if let Some(entry) = state.disks.get_mut(&name) {
        entry.source = Source::Spelled { spec, product };
        note("disk", &name, &mut entry.live, Ok(disk));
    }
    state.serve_returned_disks();
    Ok(true.into())
}

async fn resize_null(mut call: Call) -> Result<Value, Error> {
    let (name, mib): (String, u32) =
        (call.params.required("name")?, call.params.required("new_size")?);
    call.params.finish()?;
    let _turn = call.turn().await?;
    let disk = call.control.disk(&name)?;
    let (size, info, key) = (u64::from(mib) << 20, disk.info(), key::disk(disk.name()));
    let record = {
        let state = call.control.state();
        let is_null = state.disk(disk.name(), Kind::NO_DEVICE)?.1.source.product() == Product::Null;
        state.records.get(&key).filter(|_| is_null).cloned()
    };
    let mut record =
        record.ok_or_else(|| Kind::INVALID.because(format!("disk {name:?} is not a null disk")))?;
    if size < info.size() {
        return Err(Kind::INVALID
            .because(format!("disk {name:?} has {} MiB, and cannot shrink", info.size() >> 20)));
    }
    let blocks = size / u64::from(info.block_size);
    match record.params.get("disk").and_then(Value::as_str) {
        Some(old) => {
            record.params["disk"] =
                format!("null:{size}?{}", old.split_once('?').map_or("", |(_, options)| options))
                    .into()
        }
        None => record.params["num_blocks"] = blocks.into(),
    }
    call.save([(key, Some(record))]).await?;
    disk.grow(blocks).await.map(|()| true.into()).map_err(|cause| Kind::INVALID.because(cause))
}

/// A file's size is its own, so there is nothing to save.
async fn rescan(mut call: Call) -> Result<Value, Error> {
    let name: String = call.params.required("name")?;
    call.params.finish()?;
    let disk = call.control.disk(&name)?;
    call.within("rescanning", disk.rescan())
        .await?
        .map(|()| true.into())
        .map_err(|cause| Kind::INVALID.because(cause))
}
