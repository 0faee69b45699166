//! The program, as a user runs it, against a target on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use millrace::Disk;
use millrace::bdev::{MallocDisk, Op};
use millrace::reactor::{self, CoreSet, Options, Placement, Runtime};
use nvmf_target::{SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

const NQN: &str = "nqn.2026-01.com.example:sub";

/// Subsystems `NQN` 0, 1 and so on, with RAM disks for namespaces.
struct Served {
    url: String,
    port: u16,
    disks: Vec<Disk>,
    _listener: Box<dyn Send>,
    runtime: Runtime,
}

fn serve(namespaces: &[usize]) -> Served {
    let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
    let target = Target::new(runtime.reactors());
    let listening = target.clone();
    let listener = runtime.reactors()[0].spawn(|| async move {
        nvmf_tcp::listen(&listening, "127.0.0.1:0".parse().unwrap(), &ListenOptions::new())
    });
    let (listener, mut disks) = (listener.wait().unwrap().unwrap(), Vec::new());
    for (index, &count) in namespaces.iter().enumerate() {
        let subsystem = target.add_subsystem(&format!("{NQN}{index}"), &SubsystemOptions::new());
        let subsystem = subsystem.unwrap();
        for _ in 0..count {
            let ram = MallocDisk::new(4096, 1024).unwrap();
            disks.push(Disk::new(format!("ram{}", disks.len()), ram).unwrap());
            subsystem.add_namespace(&disks[disks.len() - 1]).unwrap();
        }
        subsystem.allow_any_host(true);
        subsystem.add_listener(&listener).unwrap();
    }
    let url = format!("tcp://{}", listener.address());
    let port = url.rsplit_once(':').unwrap().1.parse().unwrap();
    Served { url, port, disks, _listener: Box::new((listener, target)), runtime }
}

impl Served {
    fn counts(&self, op: Op) -> Vec<u64> {
        self.disks.iter().map(|disk| disk.stats().of(op).requests).collect()
    }

    fn format(&self, disk: usize) {
        let disk = self.disks[disk].clone();
        let write = self.runtime.reactors()[0].spawn(|| async move {
            let mut buf = reactor::pool().alloc(4096).await.unwrap();
            buf.fill(0);
            buf[..4].copy_from_slice(b"XFSB");
            disk.channel().unwrap().write(0, buf).await.0
        });
        write.wait().unwrap().unwrap();
    }
}

/// Within an argument, a `+` stands for a space.
fn command(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_nvmeperf"));
    command.args(args.split_whitespace().map(|arg| arg.replace('+', " "))).env_remove("RUST_LOG");
    command
}

/// The exit status, standard output and standard error.
fn nvmeperf(args: &str) -> (i32, String, String) {
    let output = command(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn json(args: &str) -> Value {
    let (status, out, err) = nvmeperf(&format!("{args} -t 0.05 --format json"));
    assert_eq!(status, 0, "{args}: {err}");
    serde_json::from_str(&out).unwrap()
}

fn of_jobs(report: &Value, field: &str) -> Vec<Value> {
    report["jobs"].as_array().unwrap().iter().map(|job| job[field].clone()).collect()
}

#[test]
fn usage_help_and_version() {
    let (status, out, err) = nvmeperf("");
    assert!(status == 2 && out.is_empty() && err.contains("Usage:") && err.contains("Examples:"));
    let (status, out, _) = nvmeperf("--help");
    assert!(status == 0 && out.contains("Measures NVMe drives") && out.contains("Examples:"));
    assert_eq!(nvmeperf("--version").1, format!("nvmeperf {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn every_workload_reports_the_requests_that_the_target_saw() {
    let served = serve(&[1]);
    let seen = || [Op::Read, Op::Write, Op::Unmap].map(|op| served.counts(op)[0]);
    for (workload, kinds) in [
        ("read", [true, false, false]),
        ("randread", [true, false, false]),
        ("write", [false, true, false]),
        ("randwrite", [false, true, false]),
        ("rw", [true, true, false]),
        ("randrw", [true, true, false]),
        ("verify", [true, true, false]),
        ("unmap", [false, false, true]),
    ] {
        let before = seen();
        let report = json(&format!("-r {}/{NQN}0 -q 64 -o 8k -w {workload} --force", served.url));
        let mut made = [0, 1, 2].map(|kind| seen()[kind] - before[kind]);
        // The read that waits for the queue is not measured.
        made[0] -= 1;
        assert_eq!(made.map(|count| count > 0), kinds, "{workload}");
        assert!(
            report["requests"] == made.iter().sum::<u64>() && report["errors"] == 0,
            "{report}"
        );
        assert_eq!(report.pointer("/latency_us/p50"), None);
    }
}

#[test]
fn discovery_finds_every_namespace_of_every_subsystem() {
    let served = serve(&[2, 0, 1]);
    let url = &served.url;
    let names = [(0, 1), (0, 2), (2, 1)].map(|(sub, n)| format!("{NQN}{sub} at {url}?nsid={n}"));
    assert_eq!(of_jobs(&json(&format!("--disk {url}")), "disk"), names);
    assert!(served.counts(Op::Read).iter().all(|&reads| reads > 32));

    let (status, _, err) = nvmeperf(&format!("-r {url} -w write"));
    assert!(status == 1 && err.contains("3 subsystems; add one as /NQN"), "{err}");
    assert_eq!(served.counts(Op::Write), [0; 3]);
    json(&format!("-r {url} -w verify --force"));
    assert!(!served.counts(Op::Write).contains(&0));
}

#[test]
fn spdks_command_line_picks_a_namespace_and_gives_percentiles() {
    let served = serve(&[2]);
    let id = format!("trtype:TCP+adrfam:IPv4+traddr:127.0.0.1+trsvcid:{}+ns:2", served.port);
    let (status, out, err) =
        nvmeperf(&format!("-r {id} -q 4 -o 4096 -w randrw -M 70 -a 0.02 -t 0.1 -P 2 -LL"));
    assert_eq!(status, 0, "{err}");
    assert!(out.starts_with("randrw (70% reads), 4096 bytes, depth 4, "), "{out}");
    assert!(out.contains("p99.99") && out.contains("100.0000%"), "{out}");
    assert!(matches!(served.counts(Op::Read)[..], [0, (1..)]));
}

#[test]
fn cores_share_a_namespace_over_several_connections_with_digests() {
    let served = serve(&[1]);
    let cores: Vec<usize> = CoreSet::allowed().iter().take(2).collect();
    let (url, mask) = (&served.url, format!("{cores:?}").replace(' ', ""));
    let report =
        json(&format!("-r {url}?digests=both -c {mask} --connections 3 -w verify -q 4 -o 200k -L"));
    assert_eq!(of_jobs(&report, "core"), cores);
    assert!(of_jobs(&report, "requests").iter().all(|count| count.as_u64() >= Some(8)), "{report}");
    assert!(report["latency_us"]["p99_99"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn one_namespace_that_holds_something_keeps_all_from_being_written() {
    let served = serve(&[3]);
    served.format(2);
    let (status, out, err) = nvmeperf(&format!("-r {} -w randrw -M 99", served.url));
    assert!(status == 1 && out.is_empty() && err.contains("?nsid=3\" holds an XFS"), "{err}");
    json(&format!("-r {} -w randrw -M 100", served.url));
    assert_eq!(served.counts(Op::Write), [0, 0, 1]);
    json(&format!("-r {}?nsid=3 -w write --force", served.url));
    assert!(matches!(served.counts(Op::Write)[..], [0, 0, (2..)]));
}

#[test]
fn wrong_usage_and_unfit_controllers_are_refused_by_name() {
    let served = serve(&[2, 0]);
    let (url, first) = (&served.url, format!("{}/{NQN}0", served.url));
    for (args, expected, fault) in [
        ("-q 1".into(), 2, "--disk <TRANSPORT_ID>"),
        ("-r malloc:1G".into(), 2, "with bdevperf"),
        ("-r trtype:TCP".into(), 2, "traddr"),
        (format!("-r {first} -q 8 -o 1M --memory 4M"), 2, "add --memory 8M"),
        (format!("-r {first} -q 8 -o 1M --memory 8M"), 1, "add --memory 16M"),
        (format!("-r {first} -o 512"), 1, "4096-byte blocks"),
        (format!("-r {first}?nsid=7"), 1, "it has 1, 2"),
        (format!("-r {first}?read_only -w write --force"), 1, "read-only"),
        (format!("-r {first} -r {url}/{NQN}1"), 1, "no namespace"),
        (format!("-r {url}/{NQN}9"), 1, "sub9"),
    ] {
        let (status, out, err) = nvmeperf(&args);
        assert!(status == expected && out.is_empty() && err.contains(fault), "{args}: {err}");
    }
    assert_eq!(served.counts(Op::Write), [0; 2]);
}

#[test]
fn a_signal_ends_the_run_with_a_report() {
    let served = serve(&[2]);
    for signal in [Signal::INT, Signal::TERM] {
        let mut child = command(&format!("-r {} -w verify -t 60 --format json", served.url))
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

#[test]
fn a_signal_ends_the_wait_for_a_silent_target() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = command(&format!("-r tcp://{}", silent.local_addr().unwrap()));
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let _connection = silent.accept().unwrap();
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
}
