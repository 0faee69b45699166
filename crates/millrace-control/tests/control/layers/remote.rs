//! A mirror over two other targets.

use std::time::Duration;

use bdev_core::{Access, Op};
use millrace::raid::{Array, CreateOptions, Level};

use super::*;

const SIZE: u64 = 16 * MIB;

async fn server(dir: &Path, name: &str, ip: &str) -> Tgt {
    let server = Tgt::saving_in(&dir.join(name)).await;
    if let Ok(new) = File::create_new(path(dir, name)) {
        new.set_len(SIZE).unwrap();
        server.open_files(dir, &[name]).await;
        server.serve(ONE, name, ip).await;
    }
    server
}

/// The host and server A, once the mirror has been written to without server B.
async fn degraded(dir: &Path, timers: Value, ip: &str) -> (Tgt, Tgt) {
    let host = Tgt::empty().await;
    let (a, b) = (server(dir, "A", ip).await, server(dir, "B", ip).await);
    host.ok("bdev_nvme_set_options", timers).await;
    host.attach("A", &a, ONE).await;
    host.attach("B", &b, ONE).await;
    // Only the library makes regions this small. Closing the array leaves none of them marked.
    let members = host.0.disks();
    let create = move || async move {
        let options = CreateOptions::new(Level::Mirror).region_size(MIB);
        let array = Array::create("Array", &members, &options).await.unwrap();
        array.idle().await.unwrap();
        array.disk().remove().await;
    };
    host.1.spawn(create).await.unwrap();
    for name in ["An1", "Bn1"] {
        host.ok("bdev_examine", json!({"name": name})).await;
    }
    host.until_array_is("optimal").await;

    b.stop().await;
    host.write("Array", 0, 8).await.unwrap();
    assert_eq!((host.read("Array").await, &*host.array_state().await), (8, "degraded"));
    (host, a)
}

fn fail_fast() -> Value {
    json!({"ctrlr_loss_timeout_sec": -1, "fast_io_fail_timeout_sec": 1})
}

async fn lose_a_server_and_get_it_back(timers: Value, ip: &str) {
    let dir = scratch();
    let (host, a) = degraded(dir.path(), timers, ip).await;
    let b = server(dir.path(), "B", ip).await;
    host.until_array_is("optimal").await;
    let copied = b.disk("B").await.stats().of(Op::Write).blocks * 4096;
    assert!((MIB..SIZE / 4).contains(&copied), "{copied} bytes");
    a.stop().await;
    assert_eq!(host.read("Array").await, 8);
}

#[tokio::test]
async fn a_server_that_was_given_up_is_sent_only_what_it_missed() {
    lose_a_server_and_get_it_back(json!({"ctrlr_loss_timeout_sec": 1}), "127.0.0.188").await;
}

#[tokio::test]
async fn a_server_whose_requests_failed_fast_is_sent_only_what_it_missed() {
    lose_a_server_and_get_it_back(fail_fast(), "127.0.0.189").await;
}

#[tokio::test]
async fn a_member_that_was_removed_while_its_server_was_down_stays_out() {
    let (dir, ip) = (scratch(), "127.0.0.190");
    let (host, _a) = degraded(dir.path(), fail_fast(), ip).await;
    host.ok("bdev_raid_remove_base_bdev", json!({"name": "Bn1"})).await;
    let _b = server(dir.path(), "B", ip).await;
    eventually(async || host.disk("Bn1").await.access() == Access::Optimized).await;
    // Several times as long as it would take to be noticed.
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(
        (host.disk("Bn1").await.claimed_by(), &*host.array_state().await),
        (None, "degraded")
    );
}
