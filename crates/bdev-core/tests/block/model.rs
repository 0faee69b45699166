//! Random requests of every kind, checked against a vector of bytes.

use bdev_core::{Disk, DiskChannel, Io, IoError, MallocDisk, Op};
use fastrand::Rng;
use reactor_runtime::pool;

use crate::rig::{each_file_setup, gated, reactor, read};

const SIZE: u64 = 1536 << 10;
const OPS: [Op; 8] =
    [Op::Read, Op::Read, Op::Write, Op::Write, Op::Compare, Op::Unmap, Op::WriteZeroes, Op::Flush];

/// Gives `io` the bytes of `data`, whole or cut at block boundaries or anywhere.
fn push_in_pieces(io: &mut Io, mut data: &[u8], block: usize, rng: &mut Rng) {
    let grain = [data.len(), block, 1][rng.usize(..3)];
    while !data.is_empty() {
        let len = rng.usize(1..=data.len() / grain) * grain;
        let mut buf = pool().try_alloc(len).unwrap();
        buf.copy_from_slice(data.split_off(..len).unwrap());
        io.push_buf(buf);
    }
}

async fn step(channel: &DiskChannel, model: &mut [u8], noise: &[u8], rng: &mut Rng) {
    let block = channel.block_size() as usize;
    let total = model.len() / block;
    let longest = if rng.u8(..12) == 0 { total } else { 20 };
    let blocks = rng.usize(1..=longest);
    let (op, lba) = (OPS[rng.usize(..OPS.len())], rng.usize(..=total - blocks));
    let stored = &mut model[lba * block..][..blocks * block];
    let mut data = noise[rng.usize(..4096)..][..stored.len()].to_vec();
    let mut expected = Ok(());
    match op {
        Op::Write => stored.copy_from_slice(&data),
        Op::Unmap | Op::WriteZeroes => stored.fill(0),
        Op::Compare => {
            data.copy_from_slice(stored);
            if rng.bool() {
                data[rng.usize(..stored.len())] ^= 1;
                expected = Err(IoError::Miscompare);
            }
        }
        _ => {}
    }

    let mut io = match op {
        Op::Flush => channel.io(op, 0, 0),
        _ => channel.io(op, lba as u64, blocks as u64),
    };
    io.set_fua(rng.u8(..8) == 0);
    io.set_may_unmap(rng.bool());
    if matches!(op, Op::Read | Op::Write | Op::Compare) {
        push_in_pieces(&mut io, &data, block, rng);
    }
    let (result, io) = channel.run(io).await;
    assert_eq!(result, expected, "{io:?}");
    let returned = io.segments().collect::<Vec<_>>().concat();
    match op {
        Op::Read => assert!(returned == stored, "{io:?} read other bytes"),
        Op::Write | Op::Compare => assert!(returned == data, "{io:?} changed its buffers"),
        _ => {}
    }
}

/// Returns what the disk should hold at the end.
async fn exercise(disk: &Disk, seed: u64, steps: usize) -> Vec<u8> {
    let (info, channel) = (disk.info(), disk.channel().unwrap());
    assert!(info.unmap_zeroes);
    let mut rng = Rng::with_seed(seed);
    let (mut model, mut noise) = (vec![0; SIZE as usize], vec![0; SIZE as usize + 4096]);
    rng.fill(&mut noise);
    for _ in 0..steps {
        step(&channel, &mut model, &noise, &mut rng).await;
    }
    assert!(read(&channel, 0, info.blocks).await == model);
    model
}

fn ram(block_size: u32) -> Disk {
    Disk::new("ram", MallocDisk::new(block_size, SIZE / u64::from(block_size)).unwrap()).unwrap()
}

#[test]
fn a_ram_disk_follows_the_model() {
    for block_size in [512, 4096] {
        reactor().block_on(exercise(&ram(block_size), block_size.into(), 1500));
    }
}

#[test]
fn a_file_follows_the_model_on_every_engine() {
    let mut seed = 0;
    for block_size in [512, 4096] {
        each_file_setup(|reactor, scratch, options| {
            seed += 1;
            let disk = scratch.open(&options.block_size(block_size).size(SIZE));
            let model = reactor.block_on(exercise(&disk, seed, 150));
            assert!(std::fs::read(scratch.path()).unwrap() == model);
        });
    }
}

#[test]
fn a_disk_with_tight_limits_follows_the_model_and_sees_only_what_it_can_take() {
    for (block_size, native) in [(512, false), (4096, false), (512, true)] {
        let (gate, disk) = gated(ram(block_size), |info| {
            (info.alignment, info.max_segments) = (block_size, 2);
            (info.max_transfer_blocks, info.max_erase_blocks) = (7, 11);
            (info.write_zeroes, info.compare, info.volatile_cache) = (native, native, true);
        });
        reactor().block_on(exercise(&disk, block_size.into(), 500));
        for (op, _, blocks) in gate.take_seen() {
            assert!(native || !matches!(op, Op::WriteZeroes | Op::Compare));
            assert!(blocks <= if matches!(op, Op::Unmap | Op::WriteZeroes) { 11 } else { 7 });
        }
    }
}
