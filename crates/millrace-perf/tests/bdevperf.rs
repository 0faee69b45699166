//! The program, as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use millrace::Disk;
use millrace::bdev::{MallocDisk, Op};
use millrace::reactor::{CoreSet, Options, Placement, Runtime};
use nvmf_target::{SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

fn command(dir: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bdevperf"));
    command.args(args.split_whitespace()).current_dir(dir).env_remove("RUST_LOG");
    command
}

/// The exit status, standard output and standard error.
fn bdevperf_in(dir: &Path, args: &str) -> (i32, String, String) {
    let output = command(dir, args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn bdevperf(args: &str) -> (i32, String, String) {
    bdevperf_in(tempfile::tempdir().unwrap().path(), args)
}

fn json(args: &str) -> Value {
    let (status, out, err) = bdevperf(&format!("{args} -t 0.05 --format json"));
    assert_eq!(status, 0, "{args}: {err}");
    serde_json::from_str(&out).unwrap()
}

fn number(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).expect(pointer)
}

#[test]
fn usage_help_and_version() {
    let (status, out, err) = bdevperf("");
    assert!(status == 2 && out.is_empty() && err.contains("Usage:") && err.contains("Examples:"));
    let (status, out, _) = bdevperf("--help");
    assert!(status == 0 && out.contains("Examples:"));
    assert_eq!(bdevperf("--version").1, format!("bdevperf {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn every_workload_reports_figures_that_agree() {
    for workload in "read write randread randwrite rw randrw verify unmap flush".split(' ') {
        let report = json(&format!("--disk malloc:4M -q 8 -o 8k -w {workload}"));
        let (iops, mib_per_s) = (number(&report, "/iops"), number(&report, "/mib_per_s"));
        let kib = if workload == "flush" { 0.0 } else { 8.0 };
        assert!(iops > 0.0 && (mib_per_s - iops * kib / 1024.0).abs() < 1e-3, "{report}");
        assert!(number(&report, "/latency_us/mean") > 0.0 && number(&report, "/seconds") >= 0.05);
        assert_eq!((&report["errors"], &report["workload"]), (&0.into(), &workload.into()));
        assert_eq!(report.pointer("/latency_us/p50"), None);
    }
}

#[test]
fn latency_adds_ordered_percentiles_and_a_histogram_of_the_measured_requests() {
    let report = json("--disk null:1G --disk malloc:1M -l --ramp 0.02");
    let names = ["min", "p50", "p90", "p99", "p99_9", "p99_99", "max"];
    assert!(names.map(|name| number(&report, &format!("/latency_us/{name}"))).is_sorted());
    let sum = |list: &str| -> f64 {
        report[list].as_array().unwrap().iter().map(|item| number(item, "/requests")).sum()
    };
    assert_eq!([sum("histogram"), sum("jobs")], [number(&report, "/requests"); 2]);
    assert_eq!(report["jobs"][1]["disk"], "malloc:1M");
}

#[test]
fn text_goes_to_standard_output_and_no_progress_to_a_pipe() {
    let (status, out, err) = bdevperf("--disk null:1G -w randrw -M 70 -t 0.3 -l");
    assert_eq!(status, 0);
    assert!(out.starts_with("randrw (70% reads), 4096 bytes, depth 32, "), "{out}");
    assert!(
        out.contains("null:1G") && out.contains("p99.99") && out.contains("100.0000%"),
        "{out}"
    );
    assert!(!err.contains("IOPS") && !err.contains('\x1b'), "{err}");
}

#[test]
fn a_lone_file_is_verified_from_every_core_given() {
    let cores: Vec<usize> = CoreSet::allowed().iter().take(2).collect();
    let (mask, main) = (format!("{cores:?}").replace(' ', ""), cores[cores.len() - 1]);
    let report = json(&format!("--disk a.img?size=4M -w verify -o 1536 -m {mask} -p {main}"));
    assert_eq!(report["jobs"].as_array().unwrap().len(), cores.len());
    assert_eq!((&report["jobs"][0]["core"], &report["errors"]), (&main.into(), &0.into()));
}

#[test]
fn a_remote_disk_is_verified_over_several_connections() {
    let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
    let target = Target::new(runtime.reactors());
    let subsystem =
        target.add_subsystem("nqn.2026-01.com.example:one", &SubsystemOptions::new()).unwrap();
    let disk = Disk::new("ram", MallocDisk::new(4096, 1024).unwrap()).unwrap();
    subsystem.add_namespace(&disk).unwrap();
    subsystem.allow_any_host(true);
    let listening = target.clone();
    let listener = runtime.reactors()[0].spawn(|| async move {
        nvmf_tcp::listen(&listening, "127.0.0.1:0".parse().unwrap(), &ListenOptions::new())
    });
    let listener = listener.wait().unwrap().unwrap();
    subsystem.add_listener(&listener).unwrap();

    let address = listener.address();
    let report =
        json(&format!("--disk tcp://{address}?digests=both -w verify -q 8 --connections 3"));
    let writes = disk.stats().of(Op::Write).requests;
    assert!(writes >= 8 && report["requests"] == 2 * writes, "{writes}: {report}");
}

#[test]
fn a_request_may_be_larger_than_a_buffer() {
    assert!(number(&json("--disk malloc:8M -w verify -q 1 -o 4100k"), "/requests") >= 2.0);
}

#[test]
fn a_mismatch_is_reported_and_fails_the_run() {
    let (status, out, err) = bdevperf("--disk null:1G -w verify -q 1 -t 600 --format json");
    assert_eq!((status, &serde_json::from_str::<Value>(&out).unwrap()["errors"]), (1, &1.into()));
    assert!(err.contains("disk \"null:1G\": mismatch: the sector at byte 0 (block 0)"), "{err}");
}

#[test]
fn wrong_usage_and_unfit_disks_are_refused_by_name() {
    for (args, expected, fault) in [
        ("-q 1", 2, "--disk"),
        ("--disk maloc:1G", 2, "not a kind of disk"),
        ("--disk null:1G -q 0", 2, "1..=65536"),
        ("--disk null:1G -o 1000", 2, "multiple of 512"),
        ("--disk null:1G -w trim", 2, "randwrite"),
        ("--disk null:1G -w rw -M 101", 2, "0..=100"),
        ("--disk null:1G -t 0", 2, "above 0"),
        ("--disk null:1G -t inf", 2, "number of seconds"),
        ("--disk null:1G -m 0x1 -p 1", 2, "not one of the cores"),
        ("--disk null:1G -q 8 -o 1M --memory 4M", 2, "add --memory 8M"),
        ("--disk null:1G -q 65536 -o 1G", 2, "this machine has"),
        ("--disk null:1G -p 100000", 1, "cannot run on core"),
        ("--disk missing.img", 1, "missing.img"),
        ("--disk null:1G -o 512", 1, "4096-byte blocks"),
        ("--disk null:4k -o 8k", 1, "cannot hold one request"),
        ("--disk malloc:64k -w verify", 1, "lower -q"),
        ("--disk null:1G?read_only -w write", 1, "read-only"),
    ] {
        let (status, out, err) = bdevperf(args);
        assert!(status == expected && out.is_empty() && err.contains(fault), "{args}: {err}");
    }
}

#[test]
fn a_disk_that_holds_something_is_written_only_by_force() {
    let dir = tempfile::tempdir().unwrap();
    let (blank, mut used) = (vec![0; 1 << 20], vec![0; 1 << 20]);
    used[..4].copy_from_slice(b"XFSB");
    fs::write(dir.path().join("blank"), &blank).unwrap();
    fs::write(dir.path().join("used"), &used).unwrap();
    let run = |args| bdevperf_in(dir.path(), &format!("--disk blank --disk used -t 0.02 {args}"));
    let read = |name| fs::read(dir.path().join(name)).unwrap();

    for args in ["-w write", "-w randwrite", "-w rw -M 99", "-w verify", "-w unmap"] {
        let (status, _, err) = run(args);
        assert!(status == 1 && err.contains("holds an XFS") && err.contains("--force"), "{err}");
    }
    for args in ["-w read", "-w randrw -M 100", "-w flush"] {
        assert_eq!(run(args).0, 0, "{args}");
    }
    assert!(read("blank") == blank && read("used") == used);
    assert_eq!(run("-w write --force").0, 0);
    assert!(read("used") != used);
}

#[test]
fn a_signal_ends_the_run_with_a_report() {
    for signal in [Signal::INT, Signal::TERM] {
        // A busy drive's last flush could outlast the time that a signal allows.
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut child = command(dir.path(), "--disk a.img?size=1M -w verify -t 60 --format json")
            .env("RUST_LOG", "debug")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("the jobs have been started")));
        kill_process(Pid::from_child(&child), signal).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(0));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((&report["interrupted"], &report["errors"]), (&true.into(), &0.into()));
    }
}

/// A directory with `bdev.conf`, an SPDK configuration of these calls.
fn configured(bdev: Value, nvmf: Value) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let config = json!({"subsystems": [
        {"subsystem": "bdev", "config": bdev},
        {"subsystem": "nvmf", "config": nvmf},
    ]});
    fs::write(dir.path().join("bdev.conf"), config.to_string()).unwrap();
    dir
}

fn call(method: &str, params: Value) -> Value {
    json!({"method": method, "params": params})
}

#[test]
fn a_configuration_gives_its_disks_and_limits_and_opens_no_listener() {
    // Listening here would fail.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": port});
    let nqn = "nqn.2026-12.com.example:unused";
    let dir = configured(
        json!([
            call(
                "bdev_malloc_create",
                json!({"name": "Slow", "num_blocks": 2048, "block_size": 512})
            ),
            call(
                "bdev_null_create",
                json!({"name": "Fast", "num_blocks": 2048, "block_size": 512})
            ),
            call("bdev_set_qos_limit", json!({"name": "Slow", "rw_ios_per_sec": 1000})),
        ]),
        json!([
            call("nvmf_create_transport", json!({"trtype": "tcp"})),
            call("nvmf_create_subsystem", json!({"nqn": nqn})),
            call("nvmf_subsystem_add_listener", json!({"nqn": nqn, "listen_address": address})),
        ]),
    );
    let args = "-c bdev.conf -q 192 -o 4096 -w randrw -M 70 -t 0.2 --format json";
    let started = std::time::Instant::now();
    let (status, out, err) = bdevperf_in(dir.path(), args);
    assert_eq!(status, 0, "{err}");
    let report: Value = serde_json::from_str(&out).unwrap();
    assert_eq!([&report["jobs"][0]["disk"], &report["jobs"][1]["disk"]], ["Slow", "Fast"]);
    // A slow machine only lowers the count, and raises what is allowed.
    let allowed = 1000.0 * (started.elapsed().as_secs_f64() + 1.0);
    assert!((1.0..allowed).contains(&number(&report, "/jobs/0/requests")), "{report}");
}

#[test]
fn a_configuration_gives_its_volumes_and_not_the_disks_beneath_them() {
    let ram = |name| json!({"name": name, "num_blocks": 4096, "block_size": 4096});
    let mirror = json!({"name": "Mirror", "raid_level": "raid1", "base_bdevs": ["A", "B"]});
    let calls = json!([
        call("bdev_malloc_create", ram("A")),
        call("bdev_malloc_create", ram("B")),
        call("bdev_raid_create", mirror),
        call("bdev_lvol_create_lvstore", json!({"bdev_name": "Mirror", "lvs_name": "pool"})),
        call("bdev_lvol_create", json!({"lvs_name": "pool", "lvol_name": "v", "size_in_mib": 4})),
    ]);
    let dir = configured(calls, json!([]));
    let (status, out, err) =
        bdevperf_in(dir.path(), "-c bdev.conf -w verify -t 0.05 --format json");
    assert_eq!(status, 0, "{err}");
    let jobs = serde_json::from_str::<Value>(&out).unwrap()["jobs"].take();
    let name = jobs[0]["disk"].as_str().unwrap();
    assert!(jobs.as_array().unwrap().len() == 1 && !["A", "B", "Mirror"].contains(&name), "{jobs}");
}

#[test]
fn a_configured_disk_is_probed_before_it_is_written_and_a_file_without_disks_is_refused() {
    let aio =
        call("bdev_aio_create", json!({"name": "Aio0", "filename": "d.img", "block_size": 512}));
    let dir = configured(json!([aio]), json!([]));
    let mut image = vec![0; 1 << 20];
    image[..8].copy_from_slice(b"SPDKBLOB");
    fs::write(dir.path().join("d.img"), &image).unwrap();
    let (status, _, err) = bdevperf_in(dir.path(), "--json bdev.conf -w write -t 0.05");
    assert!(status == 1 && err.contains("Aio0") && err.contains("--force"), "{err}");
    assert!(fs::read(dir.path().join("d.img")).unwrap() == image);

    let (status, _, err) = bdevperf_in(configured(json!([]), json!([])).path(), "-c bdev.conf");
    assert!(status == 1 && err.contains("makes no disk"), "{err}");
}
