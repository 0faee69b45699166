//! The program, as a user runs it.

mod running;

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use futures_lite::future::block_on;
use millrace::{IoError, Storage};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};

use crate::running::Tgt;

/// The exit status and standard error of a run that must end by itself, leaving no file behind.
fn refusal(args: &[&str]) -> (i32, String) {
    let (dir, sockets) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_tgt"));
    command.arg("-r").arg(sockets.path().join("rpc.sock"));
    let output = command.args(args).current_dir(&dir).output().unwrap();
    assert!(
        output.stdout.is_empty() && dir.path().read_dir().unwrap().next().is_none(),
        "{args:?}"
    );
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// The words of the banner's command that has `word`, as a shell would split them.
fn pasted(tgt: &Tgt, word: &str) -> Vec<String> {
    shlex::split(tgt.banner.lines().find(|line| line.contains(word)).unwrap()).unwrap()
}

fn value_of<'a>(flag: &str, words: &'a [String]) -> &'a str {
    &words[words.iter().position(|word| word == flag).unwrap() + 1]
}

#[test]
fn by_default_it_serves_a_volatile_gibibyte_and_stops_cleanly_on_either_signal() {
    for signal in [Signal::INT, Signal::TERM] {
        let tgt = Tgt::start(&[]);
        assert!(tgt.banner.contains("volatile"), "{}", tgt.banner);
        let disk = tgt.open("/nqn.2026-12.local.millrace:disk0").unwrap();
        assert_eq!((disk.info().size(), disk.info().block_size), (1 << 30, 4096));
        block_on(disk.write_from(9, &[5; 8192])).unwrap();
        assert_eq!(block_on(disk.read_to_vec(9, 8192)).unwrap(), [5; 8192]);
        let (status, log) = tgt.stop(signal);
        assert!(status == Some(0) && log.contains("target_stopping"), "{status:?}: {log}");
    }
}

#[test]
fn the_printed_commands_survive_a_shell_and_reach_the_disk() {
    let (nqn, host) = ("nqn.2026-12.com.example:it's $(odd); really", "nqn.2026-12.com.example:me");
    let tgt = Tgt::start(&["--nqn", nqn, "--allow-host", host, "--disk", "null:1M"]);
    let connect = pasted(&tgt, "nvme connect");
    assert_eq!([value_of("-n", &connect), value_of("--hostnqn", &connect)], [nqn, host]);
    assert_eq!(
        format!("tcp://{}:{}", value_of("-a", &connect), value_of("-s", &connect)),
        tgt.url()
    );
    let disk =
        block_on(Storage::start().unwrap().open(value_of("--disk", &pasted(&tgt, "randread"))));
    assert_eq!(disk.unwrap().info().size(), 1 << 20);

    let stranger = tgt.open(&format!("/{nqn}?hostnqn=nqn.2026-12.com.example:other")).unwrap_err();
    assert!(stranger.to_string().contains("allow"), "{stranger}");
}

#[test]
fn disks_become_namespaces_with_their_own_options() {
    let uuid = "6c61625f-6469-4573-8b00-000000000001";
    let second = format!("malloc:2M?block_size=512&read_only&uuid={uuid}");
    let tgt = Tgt::start(&[
        "--disk", "null:1M", "--disk", &second, "--memory", "1M", "--poll", "adaptive",
    ]);
    let (null, ram) = (tgt.open("?nsid=1").unwrap(), tgt.open("?nsid=2").unwrap());
    block_on(null.write_from(0, &vec![1; 1 << 20])).unwrap();
    assert!(block_on(null.read_to_vec(0, 1 << 20)).unwrap() == vec![0; 1 << 20]);
    assert_eq!((ram.info().blocks, ram.disk().identity().uuid.to_string()), (4096, uuid.into()));
    assert_eq!(block_on(ram.write_from(0, &[1; 512])), Err(IoError::ReadOnly));
}

#[test]
fn a_host_rides_through_restarts_and_loses_no_acknowledged_write() {
    const BLOCKS: u64 = 64;
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let uuid = "6c61625f-6469-4573-8b00-000000000002";
    let file = format!("file:{}/d.img?size=1M&block_size=4096&uuid={uuid}", dir.path().display());
    // An address of its own, so that no other test's connection takes the port between two runs.
    let mut tgt = Tgt::start(&["--disk", &file, "--listen", "tcp://127.0.0.93:0"]);
    let (url, disk) = (tgt.url().to_owned(), tgt.open("?digests=both").unwrap());
    for (round, signal) in [(1, Signal::KILL), (2, Signal::TERM)] {
        let write = |lba| {
            let mut buf = block_on(disk.alloc(4096)).unwrap();
            buf.fill(round * 64 + lba as u8);
            disk.write(lba, buf)
        };
        let mut writes: Vec<_> = (0..BLOCKS).map(write).collect();
        block_on(writes.remove(0)).0.unwrap();
        tgt.stop(signal);
        // The kernel may hold the dead process's file for longer than a start waits for it.
        let image = fs::File::open(dir.path().join("d.img")).unwrap();
        image.lock().and_then(|()| image.unlock()).unwrap();
        tgt = Tgt::start(&["--disk", &file, "--listen", &url]);
        writes.into_iter().for_each(|write| block_on(write).0.unwrap());
        let expected: Vec<u8> =
            (0..BLOCKS).flat_map(|lba| [round * 64 + lba as u8; 4096]).collect();
        assert!(block_on(disk.read_to_vec(0, expected.len())).unwrap() == expected);
        assert!(fs::read(dir.path().join("d.img")).unwrap().starts_with(&expected));
    }
}

#[test]
fn a_served_file_and_a_taken_port_are_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    let file = format!("{}/d.img?size=1M", dir.path().display());
    let _tgt = Tgt::start(&["--disk", &file]);
    let (status, error) = refusal(&["--disk", &file, "--listen", "tcp://127.0.0.1:0"]);
    assert!(status == 1 && error.contains("d.img") && error.contains("shared"), "{error}");

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("tcp://{}", taken.local_addr().unwrap());
    let (status, error) = refusal(&["--listen", &url]);
    assert!(status == 1 && error.contains(&url) && error.contains("in use"), "{error}");
}

#[cfg(not(feature = "rbd"))]
#[test]
fn without_the_ceph_driver_a_spelling_and_a_method_say_how_to_get_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let register = r#"{"method": "bdev_rbd_register_cluster",
                       "params": {"name": "c", "config_file": "/dev/null"}}"#;
    let config = format!(r#"{{"subsystems": [{{"subsystem": "bdev", "config": [{register}]}}]}}"#);
    fs::write(&file, config).unwrap();
    for args in
        [["--disk", "rbd://pool/image?conf=/dev/null"], ["-c", file.path().to_str().unwrap()]]
    {
        let (status, error) = refusal(&args);
        assert!(status == 1 && error.contains("--features rbd"), "{error}");
    }
}

#[test]
fn wrong_usage_exits_2_with_its_cause_before_any_file_is_made() {
    for (args, cause) in [
        (&["--frobnicate"][..], "--frobnicate"),
        (&["--disk", "malloc:lots"], "lots"),
        (&["--disk", "null:1M?nsid=2", "--disk", "null:1M?nsid=2"], "another disk has nsid 2"),
        (&["--disk", "null:1M?nsid=1025"], "highest nsid is 1024"),
        (&["--listen", "127.0.0.1:4420"], "tcp://"),
        (&["--listen", "tcp://0.0.0.0:0"], "--allow-any-host"),
        (&["--listen", "tcp://127.0.0.1:9", "--listen", "TCP://127.0.0.1:9"], "twice"),
        (&["--nqn", "disk0"], "nqn."),
        (&["--nqn", "nqn.2014-08.org.nvmexpress.discovery"], "discovery"),
        (&["--allow-host", "me"], "nqn."),
        (
            &["--allow-host", "nqn.2026-12.com.example:me", "--allow-any-host"],
            "cannot be used with",
        ),
        (&["--serial", "123456789012345678901"], "20 printable ASCII"),
        (&["--model", "na\u{ef}ve"], "40 printable ASCII"),
        (&["--advertise", "0.0.0.0"], "wildcard"),
        (&["--advertise", "127.0.1"], "four numbers"),
        (&["--metrics", "127.1:0"], "four numbers"),
        (&["--memory", "4k"], "at least 1M"),
        (&["-m", "0xg"], "hexadecimal"),
        (&["--poll", "never"], "adaptive"),
        (&["--empty"], "cannot be used with --empty"),
        (&["-c", "tgt.json"], "cannot be used with -c"),
        (&["--metrics", "9420"], "a host and a port"),
        (&["status"], "--disk"),
        (&["doctor"], "--rpc-socket starts a target"),
    ] {
        let (status, error) = refusal(&[&["--disk", "new.img?size=1M"], args].concat());
        assert!(status == 2 && error.contains(cause), "{args:?} gave {status}: {error}");
    }
}

#[test]
fn a_failure_to_start_exits_1_with_its_cause() {
    let twin = "null:1M?uuid=6c61625f-6469-4573-8b00-000000000003";
    for (args, cause) in [
        (&["--disk", "missing.img"][..], "missing.img"),
        (&["--disk", "."], "directory"),
        (&["--disk", twin, "--disk", twin], "UUID"),
        (&["-m", "[1023]"], "core 1023"),
        (&["--no-pci", "--allow-any-host", "--disk", "pcie://ffff:ff:1f.7"], "leave out --no-pci"),
    ] {
        let (status, error) = refusal(&[&["--listen", "tcp://127.0.0.1:0"], args].concat());
        assert!(status == 1 && error.contains(cause), "{args:?} gave {status}: {error}");
    }
}

/// A stop waits only a few seconds for its flush, and a busy drive can take longer.
fn dir_in_memory() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

#[test]
fn a_limit_on_the_size_of_files_is_a_lack_of_space_to_a_host() {
    let dir = dir_in_memory();
    let tgt =
        Tgt::start(&["--disk", &format!("{}/a.img?size=1M&engine=aio", dir.path().display())]);
    let limit = Rlimit { current: Some(8192), maximum: Some(8192) };
    prlimit(Some(Pid::from_child(&tgt.child)), Resource::Fsize, limit).unwrap();
    let disk = tgt.open("").unwrap();
    for lba in [16, 8] {
        assert_eq!(block_on(disk.write_from(lba, &[5; 8192])), Err(IoError::NoSpace));
    }
    block_on(async { disk.write_from(0, &[5; 8192]).await.and(disk.flush().await) }).unwrap();
    drop(disk);
    assert_eq!(tgt.stop(Signal::TERM).0, Some(0));
}

#[test]
fn a_host_is_told_of_lost_data_however_the_target_is_restarted() {
    let dir = dir_in_memory();
    let path = dir.path().join("a.img");
    let start = || Tgt::start(&["--disk", &format!("{}?size=1M", path.display())]);
    let flush = |tgt: &Tgt| block_on(tgt.open("").unwrap().flush());
    const WRITE_FAULT: Result<(), IoError> = Err(IoError::Nvme(0x280));

    // No host is told before the stop.
    let tgt = start();
    fs::write(&path, []).unwrap();
    let (status, log) = tgt.stop(Signal::TERM);
    assert!(status == Some(1) && log.contains("could not be flushed"), "{status:?}: {log}");
    if rustix::fs::setxattr(&path, "user.probe", b"", rustix::fs::XattrFlags::empty()).is_err() {
        let notice = b"a loss across a restart: not checked without extended attributes\n";
        return std::io::Write::write_all(&mut std::io::stderr(), notice).unwrap();
    }
    for signal in [Signal::KILL, Signal::TERM] {
        let tgt = start();
        assert_eq!(flush(&tgt), WRITE_FAULT);
        let log = tgt.stop(signal).1;
        assert!(log.contains("`setfattr -x user.millrace.lost`"), "{log}");
    }
    rustix::fs::removexattr(&path, "user.millrace.lost").unwrap();
    assert_eq!(flush(&start()), Ok(()));
}

#[test]
fn help_has_examples_and_version_works() {
    let print = |flag| {
        let output = Command::new(env!("CARGO_BIN_EXE_tgt")).arg(flag).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(print("--help").contains("Examples:"));
    assert_eq!(print("--version"), format!("tgt {}\n", env!("CARGO_PKG_VERSION")));
}
