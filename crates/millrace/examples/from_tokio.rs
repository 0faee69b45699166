//! Writes a new file from many tokio tasks at once, and reads it back.
//!
//! `cargo run --example from_tokio`

use std::error::Error;

use millrace::Storage;
use tokio::task::JoinSet;

const BLOCKS: u8 = 64;
const BLOCK_SIZE: usize = 4096;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let dir = tempfile::tempdir()?;
    // Any other spelling works as well: "malloc:1M", "tcp://127.0.0.1:4420", "pcie://0000:01:00.0".
    let spelling = format!("file:{}/disk.img?size=1M&block_size=4k", dir.path().display());
    let disk = Storage::start()?.open(&spelling).await?;

    let mut writes = JoinSet::new();
    for lba in 0..BLOCKS {
        // A pooled buffer reaches the disk without a copy. The request gives it back with its result.
        let (disk, mut buf) = (disk.clone(), disk.alloc(BLOCK_SIZE).await?);
        buf.fill(lba);
        writes.spawn(async move { disk.write(lba.into(), buf).await });
    }
    for (result, _buf) in writes.join_all().await {
        result?;
    }
    disk.flush().await?;

    let data = disk.read_to_vec(0, usize::from(BLOCKS) * BLOCK_SIZE).await?;
    for (lba, block) in (0..).zip(data.chunks(BLOCK_SIZE)) {
        assert_eq!(block, [lba; BLOCK_SIZE]);
    }
    println!("{spelling}: wrote and verified {BLOCKS} blocks");
    Ok(disk.close().await?)
}

#[test]
fn it_runs() -> Result<(), Box<dyn Error>> {
    main()
}
