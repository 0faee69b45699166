//! Arrays and volume stores, as the control plane makes, saves and finds them.

mod contents;
pub(crate) mod custom;
mod members;
mod plain;
mod remote;
mod restarts;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use millrace::IoError;
use millrace_control::internal::Status;
use millrace_control::{Config, Options};
use serde_json::{Value, json};

use crate::support::*;

const MIB: u64 = 1 << 20;
/// Volumes are kept small, and so quick.
const CLUSTER: u64 = 64 << 10;

fn path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.img"))
}

/// The parameters that open the file of disk `name`, which is made if it is not there.
fn file(dir: &Path, name: &str) -> Value {
    if let Ok(new) = File::create_new(path(dir, name)) {
        new.set_len(4 * MIB).unwrap();
    }
    json!({"name": name, "filename": path(dir, name), "block_size": 4096})
}

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

fn mirror(members: &[&str]) -> Value {
    json!({"name": "Array", "raid_level": "raid1", "base_bdevs": members, "superblock": true})
}

fn parity(members: &[&str]) -> Value {
    let mut params = mirror(members);
    (params["raid_level"], params["strip_size_kb"]) = ("raid5f".into(), 16.into());
    params
}

fn store(disk: &str) -> Value {
    json!({"bdev_name": disk, "lvs_name": "pool", "cluster_sz": CLUSTER})
}

fn thin(name: &str) -> Value {
    json!({"lvs_name": "pool", "lvol_name": name, "size_in_mib": 64, "thin_provision": true})
}

fn config(calls: impl IntoIterator<Item = (&'static str, Value)>) -> Config {
    let mut config = Config::new();
    calls.into_iter().for_each(|(method, params)| config.push(method, params));
    config
}

impl Tgt {
    async fn configured(config: &Config) -> Self {
        Self::start(Options::new(), config).await.unwrap()
    }

    async fn open_files(&self, dir: &Path, names: &[&str]) {
        for name in names {
            self.ok("bdev_aio_create", file(dir, name)).await;
        }
    }

    /// Makes the store "pool" on `disk`, with the volume "data", whose first block is all sevens.
    async fn fill(&self, disk: &str) {
        self.ok("bdev_lvol_create_lvstore", store(disk)).await;
        self.ok("bdev_lvol_create", thin("data")).await;
        self.write("pool/data", 0, 7).await.unwrap();
    }

    async fn disk(&self, name: &str) -> millrace::Disk {
        let name = self.ok("bdev_get_bdevs", json!({"name": name})).await[0]["name"].take();
        self.0.disks().into_iter().find(|disk| disk.name() == name).unwrap()
    }

    /// Fills one block with `byte`.
    async fn write(&self, name: &str, lba: u64, byte: u8) -> Result<(), IoError> {
        let disk = self.disk(name).await;
        let write = move || async move {
            let mut buf = reactor_runtime::pool().alloc(4096).await.unwrap();
            buf.fill(byte);
            disk.channel().unwrap().write(lba, buf).await.0
        };
        self.1.spawn(write).await.unwrap()
    }

    /// The byte that the first block is filled with.
    async fn read(&self, name: &str) -> u8 {
        let disk = self.disk(name).await;
        let read = move || async move {
            let buf = reactor_runtime::pool().alloc(4096).await.unwrap();
            let (result, buf) = disk.channel().unwrap().read(0, buf).await;
            result.map(|()| buf.to_vec())
        };
        let block = self.1.spawn(read).await.unwrap().unwrap();
        assert_eq!(block, [block[0]; 4096]);
        block[0]
    }

    async fn status(&self) -> Status {
        serde_json::from_value(self.ok("millrace_get_status", Value::Null).await).unwrap()
    }

    async fn array_state(&self) -> String {
        self.status().await.arrays.first().map_or("absent".into(), |array| array.state.clone())
    }

    /// Waits until the first array is in `state`, and has no resynchronisation left.
    async fn until_array_is(&self, state: &str) {
        eventually(async || {
            let arrays = self.status().await.arrays;
            arrays.first().is_some_and(|array| array.state == state && array.resync.is_none())
        })
        .await;
    }

    /// What `save_config` would write.
    async fn saved_config(&self) -> Config {
        let mut config = Config::new();
        for section in ["bdev", "nvmf"] {
            let calls = self.ok("framework_get_config", json!({"name": section})).await;
            for call in calls.as_array().unwrap() {
                config.push(call["method"].as_str().unwrap(), call["params"].clone());
            }
        }
        config
    }
}
