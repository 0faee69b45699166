//! Remote disks, against a target on loopback.

use std::io::ErrorKind;

use futures_lite::future::block_on;
use millrace::bdev::MallocDisk;
use millrace::reactor::{Options, Placement, Runtime};
use millrace::{AsyncDisk, Disk, IoError, OpenError, Storage};
use nvmf_target::{Listener, NamespaceOptions, Subsystem, SubsystemOptions, Target};
use nvmf_tcp::ListenOptions;

const ONE: &str = "nqn.2026-01.com.example:one";
const TWO: &str = "nqn.2026-01.com.example:two";
const HOST: &str = "nqn.2026-01.com.example:host";

struct Server {
    target: Target,
    listener: Listener,
    _runtime: Runtime,
}

impl Server {
    fn start() -> Self {
        let runtime = Runtime::start(&Placement::Unpinned(1), &Options::new()).unwrap();
        let target = Target::new(runtime.reactors());
        let listening = target.clone();
        let listener = runtime.reactors()[0].spawn(|| async move {
            nvmf_tcp::listen(&listening, "127.0.0.1:0".parse().unwrap(), &ListenOptions::new())
        });
        Self { target, listener: listener.wait().unwrap().unwrap(), _runtime: runtime }
    }

    /// Each namespace has a hundred blocks for each unit of its number.
    fn serve(&self, nqn: &str, nsids: &[u32]) -> Subsystem {
        let subsystem = self.target.add_subsystem(nqn, &SubsystemOptions::new()).unwrap();
        for &nsid in nsids {
            let ram = MallocDisk::new(4096, 100 * u64::from(nsid)).unwrap();
            subsystem
                .add_namespace_with(
                    &Disk::new("ram", ram).unwrap(),
                    &NamespaceOptions::new().nsid(nsid),
                )
                .unwrap();
        }
        subsystem.allow_any_host(true);
        subsystem.add_listener(&self.listener).unwrap();
        subsystem
    }

    /// Opens `spelling`, in which `PORT` stands for this server's.
    fn open(&self, spelling: &str) -> Result<AsyncDisk, OpenError> {
        let spelling = spelling.replace("PORT", &self.listener.address().port().to_string());
        block_on(Storage::start().unwrap().open(spelling))
    }
}

#[test]
fn every_spelling_reaches_the_same_blocks() {
    let server = Server::start();
    server.serve(ONE, &[1]);
    let writer = server.open("tcp://127.0.0.1:PORT").unwrap();
    block_on(writer.write_from(3, &[7; 8192])).unwrap();
    block_on(writer.close()).unwrap();
    for spelling in [
        format!("tcp://127.0.0.1:PORT/{ONE}?digests=both"),
        "tcp://localhost:PORT/?digests=header".into(),
        format!("trtype:TCP adrfam:IPv4 traddr:localhost trsvcid:PORT subnqn:{ONE}"),
        "trtype:tcp traddr:127.0.0.1 trsvcid:PORT subnqn:nqn.2014-08.org.nvmexpress.discovery"
            .into(),
    ] {
        let disk = server.open(&spelling).unwrap();
        assert_eq!(block_on(disk.read_to_vec(3, 8192)).unwrap(), [7; 8192], "{spelling}");
        assert_eq!(disk.disk().identity(), writer.disk().identity());
        block_on(disk.close()).unwrap();
    }
    let reader = server.open("tcp://127.0.0.1:PORT?read_only").unwrap();
    assert_eq!(block_on(reader.write_from(0, &[7; 4096])), Err(IoError::ReadOnly));
}

#[test]
fn nsid_picks_the_namespace_and_defaults_to_the_first() {
    let server = Server::start();
    server.serve(ONE, &[5, 3]);
    server.serve(TWO, &[]);
    let open = |tail: String| server.open(&format!("tcp://127.0.0.1:PORT/{tail}"));
    assert_eq!(open(ONE.into()).unwrap().info().blocks, 300);
    assert_eq!(open(format!("{ONE}?nsid=5")).unwrap().info().blocks, 500);
    for (tail, fault) in [(format!("{ONE}?nsid=4"), "namespace 4"), (TWO.into(), "no namespace")] {
        let error = open(tail).unwrap_err();
        assert!(
            error.kind() == ErrorKind::NotFound && error.to_string().contains(fault),
            "{error}"
        );
    }
}

#[test]
fn discovery_never_guesses_between_subsystems() {
    let server = Server::start();
    let error = || server.open("tcp://127.0.0.1:PORT").unwrap_err().to_string();
    assert!(error().contains("lists no subsystem"), "{}", error());
    server.serve(ONE, &[1]);
    server.serve(TWO, &[1]);
    assert!(error().ends_with(&format!("add one as /NQN: {ONE}, {TWO}")), "{}", error());
}

#[test]
fn hostnqn_is_the_name_that_the_target_sees() {
    let server = Server::start();
    let subsystem = server.serve(ONE, &[1]);
    subsystem.allow_any_host(false);
    subsystem.allow_host(HOST).unwrap();
    let refused = server.open(&format!("tcp://127.0.0.1:PORT/{ONE}")).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::PermissionDenied, "{refused}");
    server.open(&format!("tcp://127.0.0.1:PORT?hostnqn={HOST}")).unwrap();
}
