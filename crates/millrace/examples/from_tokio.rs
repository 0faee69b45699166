//! Reads a disk's first blocks from many tokio tasks at once. It writes nothing.
//!
//! `cargo run --example from_tokio -- 'disk.img?read_only'`

use std::error::Error;

use millrace::Storage;
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let spelling = std::env::args().nth(1).unwrap_or_else(|| "malloc:64M".into());
    let disk = Storage::start()?.open(&spelling).await?;
    let info = disk.info();

    let (count, mut tasks) = (info.blocks.min(64), JoinSet::new());
    for lba in 0..count {
        let (disk, buf) = (disk.clone(), disk.alloc(info.block_size as usize).await?);
        tasks.spawn(async move {
            let (result, buf) = disk.read(lba, buf).await;
            result.map(|()| buf.iter().any(|&byte| byte != 0))
        });
    }
    let mut used = 0;
    while let Some(has_data) = tasks.join_next().await {
        used += u64::from(has_data??);
    }

    println!("{spelling}: {used} of the first {count} blocks hold data");
    Ok(disk.close().await?)
}
