//! Making subsystems through the RPC socket, each with a disk, a namespace and a listener. The time
//! for each should not depend on how many there are, with or without a state directory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use millrace_control::internal::Client;
use millrace_control::{Config, Control, Options, RpcServer};
use reactor_runtime::{Placement, Runtime};
use serde_json::json;

fn main() {
    let tokio =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("tokio starts");
    let short = Duration::from_millis(100);
    let criterion =
        Criterion::default().sample_size(10).warm_up_time(short).measurement_time(10 * short);
    let mut criterion = criterion.configure_from_args();
    let mut group = criterion.benchmark_group("subsystems");
    group.sampling_mode(SamplingMode::Flat);
    for (name, saving) in [("in_memory", false), ("saved", true)] {
        for count in [250, 1000] {
            group.throughput(Throughput::Elements(count));
            group.bench_function(BenchmarkId::new(name, count), |bencher| {
                bencher.iter_custom(|runs| {
                    (0..runs).map(|_| tokio.block_on(time(count, saving))).sum()
                });
            });
        }
    }
    group.finish();
    criterion.final_summary();
}

async fn time(count: u64, saving: bool) -> Duration {
    let state = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))
        .expect("the target directory is writable");
    let runtime = Runtime::start(&Placement::Unpinned(1), &reactor_runtime::Options::new())
        .expect("a reactor starts");
    let options = if saving { Options::new().state_dir(state.path()) } else { Options::new() };
    let control = Control::new(Arc::new(runtime), &options);
    control.start(&Config::new()).await.expect("an empty target starts");
    let sockets = tempfile::tempdir().expect("there is a temporary directory");
    let path = sockets.path().join("rpc.sock");
    let server =
        tokio::spawn(RpcServer::bind(&path).expect("the socket is free").serve(control.clone()));
    let mut client = Client::connect(Some(&path)).await.expect("the server listens");
    let mut call =
        async |method, params| client.call(method, params).await.expect("the call succeeds");

    let discovery = "nqn.2014-08.org.nvmexpress.discovery";
    call("nvmf_create_transport", json!({"trtype": "tcp"})).await;
    let any_port = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": 0});
    call("nvmf_subsystem_add_listener", json!({"nqn": discovery, "listen_address": any_port}))
        .await;
    let address =
        call("nvmf_subsystem_get_listeners", json!({"nqn": discovery})).await[0]["address"].take();

    let start = Instant::now();
    for number in 0..count {
        let (nqn, name) = (format!("nqn.2026-12.com.example:s{number}"), format!("Null{number}"));
        call("nvmf_create_subsystem", json!({"nqn": nqn, "allow_any_host": true})).await;
        call("bdev_null_create", json!({"name": name, "num_blocks": 1024, "block_size": 4096}))
            .await;
        call("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": {"bdev_name": name}})).await;
        call("nvmf_subsystem_add_listener", json!({"nqn": nqn, "listen_address": address})).await;
    }
    let elapsed = start.elapsed();
    server.abort();
    control.shutdown().await.expect("null disks flush");
    elapsed
}
