//! What the suite lists, and what it does to a user's disks.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bench_results::{Mix, Outcome, Results};
use criterion::Criterion;
use millrace::Disk;
use millrace::bdev::{NullDisk, Op};
use millrace::reactor::{Options, Placement, Runtime};
use nvmf_target::{SubsystemOptions, Target};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::catalogue::{Planned, points_on};
use super::setup::Config;
use super::{Setup, run, summary};

const SIZE: usize = 1 << 20;
const DEPTH_1: &str = "^bdev-3/files/each-request-timed/rand(read|write)/";

fn setup(config: Value) -> Setup {
    Setup { config: Config::parse(&config.to_string()).unwrap(), ..Setup::default() }
}

/// A full-length run, but a brief one.
fn brief(mut config: Value, overwrite: bool) -> Setup {
    config["full_length"] = json!({"random_write_seconds": 0.01, "ramp_seconds": 0.005, "run_seconds": 0.02, "repeats": 2});
    Setup { full_length: true, overwrite, ..setup(config) }
}

fn run_only(filter: &str, setup: &Setup) -> anyhow::Result<Results> {
    let output = TempDir::new().unwrap();
    let criterion = Criterion::default().output_directory(output.path()).nresamples(1001);
    run(&mut criterion.with_filter(filter), setup)
}

fn images<const N: usize>(dir: &TempDir) -> [PathBuf; N] {
    std::array::from_fn(|index| {
        let path = dir.path().join(format!("{index}.img"));
        fs::write(&path, vec![7; SIZE]).unwrap();
        path
    })
}

fn untouched_blocks(image: &Path) -> usize {
    fs::read(image).unwrap().chunks(4096).filter(|block| *block == [7; 4096]).count()
}

fn reason<'a>(points: &'a [Planned], id: &str) -> Option<&'a str> {
    let point = points.iter().find(|point| point.label.id == id).expect(id);
    point.recipe.as_ref().err().map(String::as_str)
}

#[test]
fn every_workload_runs_on_any_machine_under_distinct_names_and_within_the_budget() {
    for cores in [1, 2, 3, 12, 128] {
        let (setup, mut ids) = (Setup::default(), HashSet::new());
        let points = points_on(&setup, cores);
        assert!(points.iter().all(|point| ids.insert(&point.label.id)), "{cores} cores");
        let runnable = Vec::from_iter(points.iter().filter(|point| point.recipe.is_ok()));
        assert!(runnable.iter().all(|point| !point.label.ran_on.is_empty()));
        assert_eq!(HashSet::<_>::from_iter(runnable.iter().map(|p| &p.label.workload)).len(), 10);
        let length = setup.length(runnable.len());
        assert!((length.ramp + length.time) * runnable.len() as u32 <= Duration::from_secs(100));
    }
}

#[test]
fn a_point_that_needs_more_than_there_is_says_what() {
    let six = "bdev-2/nvme-model/block-layer/randread/cores=6,disks=30,depth=192";
    assert_eq!(reason(&points_on(&Setup::default(), 6), six), None);
    let on_two = points_on(&Setup::default(), 2);
    assert_eq!(reason(&on_two, six), Some("it needs more than the 2 cores here"));

    let points = points_on(&setup(json!({"drives": ["null:1G", "null:1G", "null:1G"]})), 2);
    let of = |series, disks| {
        reason(
            &points,
            &format!("bdev-1/null-disks/{series}/randwrite/cores=1,disks={disks},depth=32"),
        )
    };
    assert_eq!(of("block-layer", 3), None);
    assert_eq!(of("block-layer", 4), Some("it needs more than the 3 disks configured"));
    assert_eq!(of("bare-driver", 1), Some("the bare driver needs pcie:// drives"));
}

#[test]
fn without_consent_no_point_writes_to_a_configured_disk() {
    let config = json!({"drives": ["pcie://ffff:ff:1f.7"], "targets": ["tcp://127.0.0.1:9"]});
    for point in points_on(&setup(config), 64).iter().filter(|point| point.writes()) {
        assert!(point.label.ran_on_detail.ends_with("with null disks"), "{}", point.label.id);
    }

    let dir = TempDir::new().unwrap();
    let [image] = images(&dir);
    let grown = format!("file:{}?size=2M", image.display());
    let results = run_only(DEPTH_1, &brief(json!({"drives": [grown]}), false)).unwrap();
    let mixes = Vec::from_iter(results.measured("bdev-3").iter().map(|p| p.0.shape.unwrap().mix));
    assert_eq!(mixes, [Mix::Read]);
    assert_eq!(fs::read(&image).unwrap(), vec![7; SIZE]);
    let text = summary(&results);
    assert!(
        text.contains("(22 points): it would destroy what the disks hold; set MILLRACE_"),
        "{text}"
    );
    assert!(text.contains("were not preconditioned"), "{text}");
}

#[test]
fn a_file_system_is_refused_despite_consent_and_before_any_disk_is_written() {
    let dir = TempDir::new().unwrap();
    let [blank, used] = images(&dir);
    fs::File::options().write(true).open(&used).unwrap().write_all_at(b"XFSB", 0).unwrap();
    let error = run_only(DEPTH_1, &brief(json!({"drives": [blank, used]}), true)).unwrap_err();
    assert!(format!("{error:#}").contains("1.img\" holds an XFS file system"), "{error:#}");
    assert_eq!([untouched_blocks(&blank), untouched_blocks(&used)], [256, 255]);
}

#[test]
fn a_full_length_run_fills_the_disks_and_repeats_each_point() {
    let dir = TempDir::new().unwrap();
    let ([first, second], saved) = (images(&dir), dir.path().join("results.json"));
    let setup =
        Setup { results: Some(saved.clone()), ..brief(json!({"drives": [first, second]}), true) };
    run_only("^bdev-3/files/each-request-timed/randread/", &setup).unwrap();
    assert_eq!([untouched_blocks(&first), untouched_blocks(&second)], [0, 0]);

    let results: Results = serde_json::from_slice(&fs::read(saved).unwrap()).unwrap();
    assert_eq!((results.complete, results.workloads()), (true, vec!["bdev-3"]));
    let Outcome::Measured(figures) = &results.points[0].outcome else { panic!("it did not run") };
    assert_eq!(figures.runs.len(), 2);
    assert!(figures.submission_us.unwrap() > 0.0);
}

#[test]
fn a_remote_target_gets_the_requests_that_are_counted() {
    const NQN: &str = "nqn.2026-12.local.millrace:remote";
    let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
    let (target, disk) =
        (Target::new(runtime.reactors()), Disk::new("null", NullDisk::new(4096, 256)).unwrap());
    let subsystem = target.add_subsystem(NQN, &SubsystemOptions::new()).unwrap();
    subsystem.add_namespace(&disk).unwrap();
    subsystem.allow_any_host(true);
    let own = target.clone();
    let listen =
        || async move { nvmf_tcp::listen(&own, ([127, 0, 0, 1], 0).into(), &Default::default()) };
    let listener = runtime.reactors()[0].spawn(listen).wait().unwrap().unwrap();
    subsystem.add_listener(&listener).unwrap();

    let setup = brief(json!({"targets": [format!("tcp://{}/{NQN}", listener.address())]}), false);
    let results = run_only("^fabric-3/remote-tcp/", &setup).unwrap();
    let [(label, figures)] = results.measured("fabric-3")[..] else { panic!("{results:?}") };
    assert_eq!((&*label.ran_on, label.shape.unwrap().target_cores), ("remote TCP", None));
    let timed = figures.distribution.as_ref().map_or(0, |all| all.requests);
    assert!((1..=disk.stats().of(Op::Read).requests).contains(&timed));
    assert_eq!(disk.stats().of(Op::Write).requests, 0);

    let results = run_only("^tcp-1/remote.*/randread/cores=1,disks=1,depth=1,", &setup).unwrap();
    let ran_on = Vec::from_iter(results.measured("tcp-1").iter().map(|point| &*point.0.ran_on));
    assert_eq!(ran_on, ["remote TCP", "remote TCP, ADQ"]);
}

#[test]
fn the_examples_are_read() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../configs/bench");
    assert_eq!(Config::read(&examples.join("files.json")).unwrap().drives.len(), 2);
    let config = Config::read(&examples.join("hardware.json")).unwrap();
    let spelt_out = Setup { config, full_length: true, ..Setup::default() };
    assert_eq!(spelt_out.length(1), Setup { full_length: true, ..Setup::default() }.length(1));
}

#[test]
fn a_mistake_in_the_file_is_named() {
    for (text, expected) in [
        ("{\n\"drives\": [\"null:1G\" \"null:1G\"]}", "line 2"),
        ("[]", "this is not an object"),
        (r#"{"drive": []}"#, "unknown field `drive`, expected one of"),
        (r#"{"drives": "null:1G"}"#, "drives: invalid type"),
        (r#"{"drives": ["null:1G", "maloc:1G"]}"#, "drives[1]: \"maloc\" is not a kind of disk"),
        (r#"{"drives": ["a.img", "a.img"]}"#, "a.img is listed twice"),
        (r#"{"drives": ["tcp://127.0.0.1"]}"#, "list it under \"targets\""),
        (r#"{"targets": ["null:1G"]}"#, "list it under \"drives\""),
        (r#"{"ports": ["98:00.0"]}"#, "two different ports"),
        (r#"{"ports": ["98:00.0", "pcie://0000:98:00.0"]}"#, "two different ports"),
        (r#"{"cores": "[1023]"}"#, "cannot use core 1023"),
        (r#"{"rdma_address": "0.0.0.0:4420"}"#, "one RDMA device"),
        (r#"{"full_length": {"run_seconds": -1}}"#, "full_length.run_seconds: choose from 0"),
        (r#"{"full_length": {"repeats": 0}}"#, "repeats: choose from 1"),
    ] {
        let error = format!("{:#}", Config::parse(text).unwrap_err());
        assert!(error.contains(expected), "{text}: {error}");
    }
}
