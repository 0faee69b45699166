//! The members of an array, laid out as `docs/raid-format.md` says.

use bdev_core::Disk;
use bdev_raid::{Array, AssembleOptions, Scrub};
use bdev_sim::Drive;

use super::{read, write};
use crate::edit::{Change, Editor};
use crate::input::{Input, Seed};
use crate::rig::{BLOCK, le, put};

macro_rules! image {
    ($name:literal) => {
        include_bytes!(concat!("../../../../../crates/bdev-raid/tests/data/v1-", $name, ".img"))
    };
}

/// Each with its number of members. An image lists blocks: a member, a block's number, and its bytes.
const IMAGES: [(&[u8], usize); 5] = [
    (image!("stripe"), 2),
    (image!("concat"), 2),
    (image!("mirror"), 2),
    (image!("parity"), 6),
    (image!("parity-crashed"), 3),
];
const PAGE: usize = 4096;

/// By subject, where a page lies and where its checksum does: the superblocks, the bitmap, and the
/// first record of the log. A page's number among its subject's is its member's.
const PAGES: [(u64, usize); 4] = [(0, 20), (64 << 10, 20), (128 << 10, 8), (192 << 10, 8)];
/// For edits to both superblocks, which come first.
const BOTH: u8 = 4;

fn load(index: usize) -> Vec<Drive> {
    let (image, members) = IMAGES[index];
    let drives = Vec::from_iter((0..members).map(|_| Drive::new(BLOCK as u32, 2048 + 64)));
    for entry in image.chunks(5 + BLOCK) {
        drives[usize::from(entry[0])].poke(le(entry, 1, 4) * BLOCK as u64, &entry[5..]);
    }
    drives
}

pub(super) fn drives(input: &mut Input<'_>) -> Vec<Drive> {
    let (drives, absent) = (load(input.below(IMAGES.len())), input.flags());
    let editor = Editor::new(input, PAGES.len() + 1);
    for drive in &drives {
        let mut both = [drive.peek(PAGES[0].0, PAGE), drive.peek(PAGES[1].0, PAGE)];
        let newer = usize::from(le(&both[1], 64, 8) > le(&both[0], 64, 8));
        let before = both[newer].clone();
        editor.edit_in_place(BOTH, &mut both[newer]);
        for (subject, (at, checksum_at)) in (0..).zip(PAGES) {
            let is_replaced = subject < 2 && both[newer] != before;
            let mut page = if is_replaced { both[newer].clone() } else { drive.peek(at, PAGE) };
            // A page that is "dropped" is left with its old checksum.
            if editor.edit_in_place(subject, &mut page) > 0 && page != [0; PAGE] {
                let rows = if subject == 3 { le(&page, 12, 4).min(64) } else { 0 };
                let partial_parity = drive.peek(at + PAGE as u64, rows as usize * BLOCK);
                put(&mut page, checksum_at, 4, 0);
                let sum = crc32c::crc32c_append(crc32c::crc32c(&page), &partial_parity);
                put(&mut page, checksum_at, 4, sum.into());
            }
            drive.poke(at, &page);
        }
    }
    drives.into_iter().zip(absent).filter(|(_, absent)| !absent).map(|(drive, _)| drive).collect()
}

pub(super) async fn exercise(drives: Vec<Drive>) {
    let disks = Vec::from_iter(drives.iter().map(|drive| drive.disk("member")));
    for disk in &disks {
        if let Ok(Some(member)) = bdev_raid::examine(disk).await {
            assert!(member.slot < member.slots);
        }
    }
    let options = AssembleOptions::new().degraded(true);
    let Ok(array) = Array::assemble(&disks, &options).await else { return };
    let info = array.disk().info();
    let blocks = info.blocks.min(48) as usize;
    let data = Vec::from_iter((0..blocks).map(|lba| [lba as u8 + 1; BLOCK])).concat();
    let holds_data = async |disk: &Disk| assert!(read(disk, 0, blocks).await.unwrap() == data);

    read(array.disk(), info.blocks - 1, 1).await.unwrap();
    if !info.read_only {
        // The second of these is part of a stripe.
        write(array.disk(), 0, &data).await.unwrap();
        write(array.disk(), 0, &data[..BLOCK]).await.unwrap();
        _ = array.start_scrub(Scrub::Check);
        array.idle().await.unwrap();
        holds_data(array.disk()).await;
    }
    array.status();
    array.disk().remove().await;

    let array = Array::assemble(&disks, &options).await.unwrap();
    if !info.read_only {
        holds_data(array.disk()).await;
        crate::went_deep();
    }
    array.disk().remove().await;
}

pub(super) fn seeds() -> Vec<Seed> {
    let seed = |index| {
        // The geometry is set to what it is, for the fuzzer to see and compare.
        let geometry = load(index).pop().unwrap().peek(80, 48);
        let seed = Seed::new(&[1, index as u8, 0]).edit(BOTH, Change::Set, 80, &geometry[..12]);
        let seed = seed.edit(BOTH, Change::Set, 96, &geometry[16..]);
        let seed = seed.fields(BOTH, &[(16, 32), (64, 16), (1040, 24), (1088, 24)]);
        seed.fields(2, &[(64, 2)]).fields(3, &[(12, 20)])
    };
    (0..IMAGES.len()).map(seed).collect()
}
