//! A disk of your own, stacked on one of Millrace's and served by an embedded target.
//!
//! The disk is a window on another: some of its blocks, from an offset. This program adds the
//! window's methods to the table, serves one over NVMe/TCP, and writes to it as a host would.
//!
//! ```sh
//! cargo run -p millrace-control --example stacked_disk
//! ```

use std::error::Error;
use std::io;

use millrace::Storage;
use millrace::bdev::{Bdev, BdevInfo, Channel, Disk, DiskChannel, Io, Op};
use millrace::reactor::{self, Placement, Runtime};
use millrace_control::{Config, Control, DiskKind, Opening, Options};
use serde::Deserialize;
use serde_json::json;

/// The part of the disk that all reactors share.
struct Window {
    base: Disk,
    offset: u64,
    blocks: u64,
}

impl Bdev for Window {
    fn info(&self) -> BdevInfo {
        // Every request goes to the base, so the window can do whatever that can.
        let mut info = self.base.info();
        info.blocks = self.blocks;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        let base = self.base.channel().map_err(io::Error::other)?;
        Ok(Box::new(WindowChannel { base, offset: self.offset }))
    }
}

/// One reactor's way in. It stays on that reactor, so it needs no lock.
struct WindowChannel {
    base: DiskChannel,
    offset: u64,
}

impl Channel for WindowChannel {
    fn submit(&self, mut io: Io) {
        // The block layer has checked that the request is within the window. A flush has no blocks.
        if io.op() != Op::Flush {
            io.set_range(self.offset + io.lba(), io.blocks());
        }
        // The same request goes on with its buffers, and the base completes it.
        self.base.submit(io);
    }
}

/// What the table of methods needs to know of windows.
struct WindowKind;

/// The parameters of `example.window_create`, beside `name`, `base_bdevs` and `uuid`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WindowParams {
    offset: u64,
    blocks: u64,
}

impl DiskKind for WindowKind {
    const CREATE: &str = "example.window_create";
    const DELETE: &str = "example.window_delete";

    type Params = WindowParams;
    type Bdev = Window;

    async fn open(&self, params: WindowParams, opening: &Opening) -> io::Result<Window> {
        // A kind has one base unless it says otherwise, and that is claimed already.
        let (base, WindowParams { offset, blocks }) = (opening.bases()[0].clone(), params);
        if offset.saturating_add(blocks) > base.info().blocks {
            let cause = format!("the window reaches past the end of disk {:?}", base.name());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        Ok(Window { base, offset, blocks })
    }
}

const NQN: &str = "nqn.2026-12.com.example:window";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let runtime = Runtime::start(&Placement::Unpinned(1), &reactor::Options::new())?;
    let control = Control::new(runtime, &Options::new().disk_kind(WindowKind));
    control.start(&Config::new()).await?;

    // These calls could as well come from a configuration file, or through an `RpcServer`.
    let window = json!({"name": "Window", "base_bdevs": ["Ram"], "offset": 100, "blocks": 16});
    let address = json!({"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": 0});
    for (method, params) in [
        ("bdev_malloc_create", json!({"name": "Ram", "num_blocks": 256, "block_size": 4096})),
        ("example.window_create", window),
        ("nvmf_create_transport", json!({"trtype": "tcp"})),
        ("nvmf_create_subsystem", json!({"nqn": NQN, "allow_any_host": true})),
        ("nvmf_subsystem_add_ns", json!({"nqn": NQN, "namespace": {"bdev_name": "Window"}})),
        ("nvmf_subsystem_add_listener", json!({"nqn": NQN, "listen_address": address})),
    ] {
        control.call(method, params).await?;
    }
    let listeners = control.call("nvmf_subsystem_get_listeners", json!({"nqn": NQN})).await?;
    let port = listeners[0]["address"]["trsvcid"].as_str().ok_or("the listener has no port")?;

    // A host sees only the window.
    let (storage, url) = (Storage::start()?, format!("tcp://127.0.0.1:{port}/{NQN}"));
    let remote = storage.open(&url).await?;
    assert_eq!(remote.info().blocks, 16);
    remote.write_from(3, &[7; 4096]).await?;
    assert_eq!(remote.read_to_vec(3, 4096).await?, [7; 4096]);
    remote.close().await?;

    // Deleting the window frees the RAM disk, which has the data 100 blocks further on.
    control.call("example.window_delete", json!({"name": "Window"})).await?;
    let ram = storage.adopt(control.disks().remove(0)).await?;
    assert_eq!(ram.read_to_vec(103, 4096).await?, [7; 4096]);
    assert_eq!(ram.read_to_vec(3, 4096).await?, [0; 4096]);
    println!("block 3 of {url} landed on block 103 of the RAM disk");

    Ok(control.shutdown().await?)
}

#[test]
fn it_runs() {
    main().unwrap();
}
