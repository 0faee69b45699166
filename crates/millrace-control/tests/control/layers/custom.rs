//! Disks of a kind that the program has added.

use std::fs;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use millrace::bdev::{Bdev, BdevInfo, Channel, Disk, DiskChannel, Io, MallocDisk, Op};
use millrace_control::{DiskKind, Opening, check};

use super::*;

const CREATE: &str = "test.shift_create";
const DELETE: &str = "test.shift_delete";

/// Its base, without the first `by` blocks.
#[derive(Clone)]
struct Shift<Base>(Base, u64);

impl Bdev for Shift<Disk> {
    fn info(&self) -> BdevInfo {
        let mut info = self.0.info();
        info.blocks = info.blocks.saturating_sub(self.1);
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Shift(self.0.channel().map_err(io::Error::other)?, self.1)))
    }
}

impl Channel for Shift<DiskChannel> {
    fn submit(&self, mut io: Io) {
        if io.op() != Op::Flush {
            io.set_range(io.lba() + self.1, io.blocks());
        }
        self.0.submit(io);
    }
}

#[derive(Clone, Default)]
struct ShiftKind {
    is_broken: Arc<AtomicBool>,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    by: u64,
}

impl DiskKind for ShiftKind {
    const CREATE: &str = CREATE;
    const DELETE: &str = DELETE;
    type Params = Params;
    type Bdev = Shift<Disk>;

    async fn open(&self, params: Params, opening: &Opening) -> io::Result<Shift<Disk>> {
        match self.is_broken.load(SeqCst) {
            true => Err(io::Error::other(format!("{} is out of order", opening.name()))),
            false => Ok(Shift(opening.bases()[0].clone(), params.by)),
        }
    }
}

/// RAM disks that have no base, under the names of `NAMES[N]`.
struct Ram<const N: usize>;

const NAMES: [&str; 4] = ["test.ram_create", "bdev_null_create", "bdev_ram_create", "rpc.ram"];

#[derive(serde::Deserialize)]
struct Nothing {}

impl<const N: usize> DiskKind for Ram<N> {
    const CREATE: &str = NAMES[N];
    const DELETE: &str = "test.ram_delete";
    const BASES: RangeInclusive<usize> = 0..=0;
    type Params = Nothing;
    type Bdev = MallocDisk;

    async fn open(&self, _: Nothing, _: &Opening) -> io::Result<MallocDisk> {
        MallocDisk::new(4096, 8).map_err(io::Error::other)
    }
}

fn options() -> Options {
    Options::new().disk_kind(ShiftKind::default()).disk_kind(Ram::<0>)
}

pub(crate) async fn start_in(dir: &Path) -> Tgt {
    Tgt::start(options().state_dir(dir.join("state")), &Config::new()).await.unwrap()
}

fn shift(name: &str, base: &str, by: u64) -> Value {
    json!({"name": name, "base_bdevs": [base], "by": by})
}

#[tokio::test]
async fn it_is_listed_has_its_base_to_itself_and_frees_it_when_deleted() {
    let (dir, target) = (scratch(), Tgt::start(options(), &Config::new()).await.unwrap());
    let methods = target.ok("rpc_get_methods", Value::Null).await;
    assert!([CREATE, DELETE].iter().all(|name| methods.as_array().unwrap().contains(&json!(name))));
    target.open_files(dir.path(), &["A"]).await;
    let uuid = target.disk("A").await.identity().uuid.to_string();
    assert_eq!(target.ok(CREATE, shift("S", &uuid, 2)).await, "S");

    let disks = target.ok("bdev_get_bdevs", Value::Null).await;
    assert_eq!((&disks[0]["claimed"], &disks[1]["num_blocks"]), (&json!(true), &json!(1022)));
    assert_eq!(disks[1]["product_name"], "Custom disk");
    assert_eq!(
        disks[1]["driver_specific"],
        json!({"custom": {"method": CREATE, "base_bdevs": ["A"]}})
    );
    target.serve(ONE, "S", "127.0.0.1").await;
    let namespace = json!({"nqn": ONE, "namespace": {"bdev_name": "A"}});
    for (method, params, cause) in [
        (CREATE, shift("T", "A", 0), "in use by disk \"S\""),
        ("nvmf_subsystem_add_ns", namespace.clone(), "in use by disk \"S\""),
        ("bdev_lvol_create_lvstore", store("A"), "in use by disk \"S\""),
        (DELETE, json!({"name": "A"}), "another kind"),
        ("test.ram_delete", json!({"name": "S"}), "another kind"),
    ] {
        let refusal = target.refusal(method, params).await;
        assert!(refusal.contains(cause), "{refusal}");
    }

    for delete in [DELETE, "millrace_disk_delete"] {
        target.ok(delete, json!({"name": "S"})).await;
        assert_eq!(target.disk_names().await, ["A"]);
        target.ok(CREATE, shift("S", "A", 0)).await;
    }
    target.ok(DELETE, json!({"name": "S"})).await;
    assert_eq!(target.ok("nvmf_subsystem_add_ns", namespace).await, 1);
}

#[tokio::test]
async fn a_creation_that_fails_names_the_cause_and_changes_nothing() {
    let (dir, target) = (scratch(), Tgt::start(options(), &Config::new()).await.unwrap());
    target.open_files(dir.path(), &["A"]).await;
    let (before, uuid) = (target.view().await, target.disk("A").await.identity().uuid);
    for (params, code, cause) in [
        (json!({"name": "S", "base_bdevs": ["A"]}), -32602, "missing field `by`"),
        (json!({"name": "S", "base_bdevs": ["A"], "by": -1}), -32602, "by: invalid value"),
        (
            json!({"name": "S", "base_bdevs": ["A"], "by": 0, "bye": 0}),
            -32602,
            "unknown field `bye`",
        ),
        (json!({"name": "S", "by": 0}), -32602, "it takes 1, not 0"),
        (json!({"name": "S", "base_bdevs": ["A"], "by": 0, "uuid": uuid}), -17, "same UUID"),
        (shift("A", "A", 0), -17, "already exists"),
        (shift("S", "S", 0), -32602, "built on itself"),
        (shift("S", "B", 0), -19, "no disk \"B\""),
        (shift("S", "A", 1024), -22, "smaller than one block"),
    ] {
        let error = target.0.call(CREATE, params).await.unwrap_err();
        assert!(error.code() == code && error.to_string().contains(cause), "{error:?}");
        assert_eq!(target.view().await, before);
    }
}

#[tokio::test]
async fn a_name_that_is_or_could_become_another_methods_is_refused() {
    for (options, cause) in [
        (Options::new().disk_kind(Ram::<1>), "kept for Millrace"),
        (Options::new().disk_kind(Ram::<2>), "kept for Millrace"),
        (Options::new().disk_kind(Ram::<3>), "JSON-RPC keeps"),
        (options().disk_kind(ShiftKind::default()), "added twice"),
    ] {
        let mistakes = check(&Config::new(), &options).await;
        let error = Tgt::start(options, &Config::new()).await.err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(mistakes, [error]);
    }
}

#[tokio::test]
async fn a_stack_of_every_kind_returns_from_saved_state_and_from_a_saved_file() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    // The array is older than its member, and the member than its base.
    let stripe = json!({"name": "Array", "raid_level": "raid0", "strip_size_kb": 16, "base_bdevs": ["Low", "B"]});
    target.ok("bdev_raid_create", stripe).await;
    target.ok(CREATE, shift("Low", "A", 1)).await;
    target.ok("bdev_aio_delete", json!({"name": "A"})).await;
    target.open_files(dir.path(), &["A", "B"]).await;
    eventually(async || target.array_state().await == "optimal").await;
    target.ok(CREATE, shift("Middle", "Array", 0)).await;
    target.fill("Middle").await;
    target.ok(CREATE, shift("Top", "pool/data", 5)).await;
    target.ok("bdev_lvol_rename", json!({"old_name": "pool/data", "new_name": "other"})).await;
    target.ok("bdev_set_qos_limit", json!({"name": "Top", "rw_ios_per_sec": 9000})).await;
    target.write("Top", 0, 9).await.unwrap();
    target.serve(ONE, "Top", "127.0.0.114").await;
    let (identity, saved) = (target.disk("Top").await.identity(), target.saved_config().await);
    target.stop().await;

    assert_eq!(check(&saved, &options()).await, []);
    for options in [options().state_dir(dir.path().join("state")), options()] {
        let target = Tgt::start(options, &saved).await.unwrap();
        assert_eq!(target.missing().await, "[]");
        assert_eq!(target.disk("Top").await.rate_limits().ios, 9000);
        let remote = target.connect(ONE).await.unwrap();
        assert_eq!(remote.disk().identity(), identity);
        assert_eq!(remote.read_to_vec(0, 4096).await.unwrap(), [9; 4096]);
        remote.close().await.unwrap();
        target.stop().await;
    }
}

#[tokio::test]
async fn it_goes_with_its_base_and_returns_only_on_that() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    target.ok(CREATE, shift("S", "A", 1)).await;
    target.ok(CREATE, shift("T", "S", 1)).await;
    target.write("T", 0, 7).await.unwrap();
    let top = target.disk("T").await;
    target.ok("bdev_aio_delete", json!({"name": "A"})).await;
    assert_eq!(target.disk_names().await, [""; 0]);
    assert!(target.missing().await.contains(r#"it waits for disk \"A\""#));
    eventually(async || top.is_removed()).await;

    let mut impostor = file(dir.path(), "Impostor");
    impostor["name"] = "A".into();
    target.ok("bdev_aio_create", impostor).await;
    target.stop().await;
    let target = start_in(dir.path()).await;
    eventually(async || target.missing().await.contains("not the one")).await;
    assert_eq!(target.disk_names().await, ["A"]);
    target.ok("bdev_aio_delete", json!({"name": "A"})).await;
    target.open_files(dir.path(), &["A"]).await;
    assert_eq!((target.read("T").await, target.disk("T").await.identity()), (7, top.identity()));

    // A base that is lost, as an unplugged drive is, comes back by itself.
    let old = target.disk("T").await;
    target.disk("A").await.remove().await;
    let is_back = |disk: &Disk| disk.name() == "T" && !disk.is_removed();
    eventually(async || old.is_removed() && target.0.disks().iter().any(is_back)).await;
    assert_eq!(target.read("T").await, 7);
}

#[tokio::test]
async fn hosts_wait_for_one_that_cannot_be_opened_at_a_restart() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    target.ok(CREATE, shift("S", "A", 1)).await;
    target.serve(ONE, "S", "127.0.0.115").await;
    target.stop().await;

    let kind = ShiftKind { is_broken: Arc::new(true.into()) };
    let options = Options::new().disk_kind(kind.clone()).state_dir(dir.path().join("state"));
    let target = Tgt::start(options, &Config::new()).await.unwrap();
    assert!(target.missing().await.contains("S is out of order"));
    assert!(!target.status().await.subsystems[0].available);
    assert!(target.refusal("bdev_lvol_create_lvstore", store("A")).await.contains("in use"));
    kind.is_broken.store(false, SeqCst);
    eventually(async || target.missing().await == "[]").await;
    target.connect(ONE).await.unwrap();
}

#[tokio::test]
async fn a_program_without_the_kind_does_not_start_and_leaves_the_state_alone() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    target.open_files(dir.path(), &["A"]).await;
    target.ok(CREATE, shift("S", "A", 1)).await;
    target.stop().await;

    let state = dir.path().join("state");
    let before = fs::read(state.join("state")).unwrap();
    let error = Tgt::start(Options::new().state_dir(&state), &Config::new()).await.err().unwrap();
    let expected = "at disk S: Invalid argument: there is no method \"test.shift_create\". It was \
                    left as it is; run the program that wrote it";
    assert!(error.to_string().ends_with(expected), "{error}");
    assert_eq!(fs::read(state.join("state")).unwrap(), before);
    assert_eq!(start_in(dir.path()).await.disk_names().await, ["A", "S"]);
}

#[tokio::test]
async fn one_that_returns_empty_is_a_new_disk() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    target.ok("millrace_disk_create", json!({"name": "A", "disk": "malloc:1M"})).await;
    target.ok(CREATE, shift("OnRam", "A", 1)).await;
    target.ok(NAMES[0], json!({"name": "Ram"})).await;
    let before = [target.disk("OnRam").await, target.disk("Ram").await];
    target.stop().await;
    let target = start_in(dir.path()).await;
    for old in before {
        assert_ne!(target.disk(old.name()).await.identity(), old.identity());
    }
}

fn mirror(members: [&str; 2]) -> Value {
    json!({"name": "Array", "raid_level": "raid1", "base_bdevs": members})
}

#[tokio::test]
async fn a_mirror_does_not_read_from_one_that_returns_empty() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    let uuid = "11111111-2222-3333-4444-555555555555";
    target.ok(NAMES[0], json!({"name": "Ram", "uuid": uuid})).await;
    target.open_files(dir.path(), &["A"]).await;
    target.ok("bdev_raid_create", mirror(["Ram", "A"])).await;
    target.write("Array", 0, 7).await.unwrap();
    target.stop().await;
    let target = start_in(dir.path()).await;
    assert_eq!((&*target.array_state().await, target.read("Array").await), ("degraded", 7));
}

#[tokio::test]
async fn it_lasts_once_the_mirror_beneath_it_has_left_ram() {
    let dir = scratch();
    let target = start_in(dir.path()).await;
    for name in ["A", "B"] {
        target.ok("millrace_disk_create", json!({"name": name, "disk": "malloc:4M"})).await;
    }
    target.ok("bdev_raid_create", mirror(["A", "B"])).await;
    target.ok(CREATE, shift("S", "Array", 1)).await;
    target.write("S", 0, 7).await.unwrap();
    target.ok("bdev_raid_remove_base_bdev", json!({"name": "B"})).await;
    target.open_files(dir.path(), &["C"]).await;
    target.ok("bdev_raid_add_base_bdev", json!({"raid_bdev": "Array", "base_bdev": "C"})).await;
    eventually(async || target.array_state().await == "optimal").await;
    let identity = target.disk("S").await.identity();
    target.stop().await;
    let target = start_in(dir.path()).await;
    assert_eq!((target.read("S").await, target.disk("S").await.identity()), (7, identity));
}

#[tokio::test]
async fn what_a_host_wrote_through_it_is_not_taken_for_a_store_on_its_base() {
    let (dir, target) = (scratch(), Tgt::empty().await);
    target.open_files(dir.path(), &["A"]).await;
    target.fill("A").await;
    target.stop().await;
    let calls = [
        ("bdev_aio_create", file(dir.path(), "A")),
        ("nvmf_create_transport", json!({"trtype": "tcp"})),
        (CREATE, shift("S", "A", 0)),
    ];
    let target = Tgt::start(options(), &config(calls)).await.unwrap();
    assert_eq!(target.disk_names().await, ["A", "S"]);
}
