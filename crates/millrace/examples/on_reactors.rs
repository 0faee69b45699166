//! Reads a whole disk on two reactors, each through its own channel. It writes nothing.
//!
//! `cargo run --release --example on_reactors -- 'disk.img?read_only'`

use std::error::Error;
use std::ops::Range;

use millrace::reactor::{self, Options, Placement, Runtime};
use millrace::{Disk, DiskSpec};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const STEP: usize = 1 << 20;

fn main() -> Result<()> {
    let spelling = std::env::args().nth(1).unwrap_or_else(|| "malloc:64M".into());
    println!("{spelling}: {} blocks hold data", scan(spelling.parse()?)?);
    Ok(())
}

fn scan(spec: DiskSpec) -> Result<usize> {
    let runtime = Runtime::start(&Placement::Unpinned(2), &Options::new())?;
    let reactors = runtime.reactors();
    let disk = reactors[0].spawn(|| async move { millrace::open(&spec).await }).wait()??;

    let blocks = disk.info().blocks;
    let halves = [(0, 0..blocks / 2), (1, blocks / 2..blocks)].map(|(index, half)| {
        let disk = disk.clone();
        reactors[index].spawn(|| count_used(disk, half))
    });
    let mut used = 0;
    for half in halves {
        used += half.wait()??;
    }

    reactors[0].spawn(|| async move { disk.remove().await }).wait()?;
    Ok(used)
}

async fn count_used(disk: Disk, range: Range<u64>) -> Result<usize> {
    let channel = disk.channel()?;
    let block_size = channel.block_size() as usize;
    let (mut buf, mut used) = (reactor::pool().alloc(STEP).await?, 0);
    for lba in range.clone().step_by(STEP / block_size) {
        buf.set_len(STEP.min((range.end - lba) as usize * block_size));
        let result;
        (result, buf) = channel.read(lba, buf).await;
        result?;
        used += buf.chunks(block_size).filter(|block| block.iter().any(|&byte| byte != 0)).count();
    }
    Ok(used)
}

#[test]
fn it_counts_the_blocks_of_both_halves() -> Result<()> {
    let (file, mut data) = (tempfile::NamedTempFile::new()?, vec![0; 3 << 20]);
    for offset in [0, 1 << 20, (3 << 20) - 1] {
        data[offset] = 1;
    }
    std::fs::write(&file, data)?;
    assert_eq!(scan(format!("file:{}", file.path().display()).parse()?)?, 3);
    Ok(())
}
