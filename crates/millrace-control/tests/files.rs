//! The example configurations, and the socket in front of a real control plane.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use millrace_control::{Config, Control, Options, RpcServer, check};
use nvme_model::{Model, SoftBus};
use reactor_runtime::{Placement, Runtime};
use serde_json::{Value, json};

fn control() -> Control {
    let runtime = Runtime::start(&Placement::Unpinned(1), &reactor_runtime::Options::new());
    Control::new(Arc::new(runtime.unwrap()), &Options::new())
}

/// Checks and starts an example on a free port, with its files in `dir`.
async fn start(name: &str, dir: &Path, edit: impl Fn(String) -> String) -> Control {
    let text = fs::read_to_string(Path::new(EXAMPLES).join(name)).unwrap();
    let image = dir.join("nvmet.img");
    let text = text.replace("\"4420\"", "0").replace("\"nvmet.img\"", &json!(image).to_string());
    let text = text.replace("\"pool-", &format!("\"{}/pool-", dir.display()));
    fs::write(dir.join(name), edit(text)).unwrap();
    assert_eq!(check(&Config::read(dir.join(name)).unwrap(), &Options::new()).await, [], "{name}");

    fs::File::create(image).unwrap().set_len(1 << 20).unwrap();
    let control = control();
    control.start(&Config::read(dir.join(name)).unwrap()).await.unwrap();
    control
}

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs");

#[tokio::test]
async fn every_example_passes_the_check_and_starts() {
    let paths = fs::read_dir(EXAMPLES).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = paths.map(|name| name.into_string().unwrap()).collect();
    // That one needs a device, so the lab starts it.
    names.retain(|name| name.ends_with(".json") && name != "rdma.json");
    assert!(names.len() >= 4);
    let bus = Arc::new(SoftBus::default());
    bus.plug("0000:01:00.0", &Model::builder().namespace(512, 8).build());
    millrace::internal::pci::set_bus(bus);
    for name in names {
        let dir = tempfile::tempdir().unwrap();
        let control = start(&name, dir.path(), |text| text).await;
        assert!(!control.disks().is_empty(), "{name}");
        control.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn the_rdma_example_passes_the_check_or_says_how_to_build_for_it() {
    let findings =
        check(&Config::read(Path::new(EXAMPLES).join("rdma.json")).unwrap(), &Options::new()).await;
    match nvmf_rdma::internal::BUILT {
        true => assert_eq!(findings, []),
        false => assert!(findings[0].to_string().contains("--features rdma"), "{findings:?}"),
    }
}

#[tokio::test]
async fn an_imported_subsystem_keeps_its_names_and_may_serve_one_file_twice() {
    let dir = tempfile::tempdir().unwrap();
    let again =
        json!({"nsid": 2000, "enable": 1, "device": {"path": dir.path().join("nvmet.img")}});
    let edit =
        |text: String| text.replace("\"namespaces\": [", &format!("\"namespaces\": [{again},"));
    let control = start("nvmet.json", dir.path(), edit).await;
    let listed = control.call("nvmf_get_subsystems", json!({"nqn": "testnqn"})).await.unwrap();
    let (subsystem, namespaces) = (&listed[0], &listed[0]["namespaces"]);
    assert_eq!(subsystem["serial_number"], "5e1f0c2a9b7d4386");
    assert_eq!(subsystem["model_number"], "Linux");
    assert_eq!(subsystem["listen_addresses"][0]["traddr"], "127.0.0.1");
    assert_eq!([&namespaces[0]["nsid"], &namespaces[1]["nsid"]], [7, 2000]);
    assert_eq!(namespaces[0]["uuid"], "8d0b6a52-41c7-4f0e-b3a9-27c5e6d1f904");
    control.shutdown().await.unwrap();
}

#[test]
fn the_reply_to_a_kill_survives_a_program_that_exits_at_once() {
    let kill = json!({"id": 1, "method": "spdk_kill_instance", "params": {"sig_name": "SIGTERM"}});
    let batch = json!([kill, {"id": 2, "method": "spdk_get_version"}]);
    for (request, result) in [(kill, "/result"), (batch, "/1/result")] {
        let dir = tempfile::tempdir().unwrap();
        let server = RpcServer::bind(dir.path().join("rpc.sock")).unwrap();
        let mut stream = UnixStream::connect(server.path()).unwrap();
        stream.write_all(request.to_string().as_bytes()).unwrap();

        let tokio =
            tokio::runtime::Builder::new_current_thread().enable_all().event_interval(1).build();
        tokio.unwrap().block_on(async {
            let control = control();
            control.start(&Config::new()).await.unwrap();
            tokio::select! {
                () = server.serve(control.clone()) => panic!("the server stopped"),
                () = control.stop_requested() => {}
            }
        });
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let reply: Value = serde_json::from_str(&reply).unwrap();
        assert_eq!(reply.pointer(result), Some(&json!(true)));
    }
}
