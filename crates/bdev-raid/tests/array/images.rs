//! Arrays as version 1 of the format stored them, which must open for good.
//!
//! An image lists the blocks of 512 bytes that are not zeroes: the member in one byte, the block's
//! number in four, little-endian, and then its bytes. Write 1 filled each array.

use std::fs::File;
use std::io::Write;

use bdev_raid::{Health, Level};
use bdev_sim::Drive;

use crate::rig::{BLOCK, OFFSET, Rig, drive, options, write_request};

const ROWS: u64 = 12;
const IMAGES: [(&str, Level, usize, u64); 5] = [
    ("stripe", Level::Stripe, 2, 24),
    ("concat", Level::Concat, 2, 24),
    ("mirror", Level::Mirror, 2, 12),
    ("parity", Level::Parity(2), 6, 48),
    // Slot 0 was dropped. Then write 2 to block 5 was cut short before its parity.
    ("parity-crashed", Level::Parity(1), 3, 24),
];
/// Those of the arrays that were closed.
const UUIDS: [&str; 4] = [
    "bc0ea45f-7b4a-44c0-93a7-63346b647700",
    "5ce68f07-07f6-413e-ae3b-673488d4b69c",
    "ec994877-5f6a-4a71-afee-aa68bf9a25f5",
    "37f44466-25d5-44e3-989f-750d6f95f5c1",
];

fn path(name: &str) -> String {
    format!("{}/tests/data/v1-{name}.img", env!("CARGO_MANIFEST_DIR"))
}

fn load(name: &str, members: usize) -> Vec<Drive> {
    let drives: Vec<_> = (0..members).map(|_| drive(ROWS, 0)).collect();
    for entry in std::fs::read(path(name)).unwrap().chunks(5 + BLOCK) {
        let lba = u32::from_le_bytes(entry[1..5].try_into().unwrap());
        drives[usize::from(entry[0])].poke(u64::from(lba) * BLOCK as u64, &entry[5..]);
    }
    drives
}

#[test]
fn the_images_of_version_1_open() {
    for ((name, level, members, blocks), uuid) in IMAGES.iter().zip(UUIDS) {
        let rig = Rig::salvage(load(name, *members)).unwrap();
        let (status, disk) = (rig.array.status(), rig.array.disk());
        assert_eq!((disk.name(), &*disk.identity().uuid.to_string()), ("a", uuid));
        assert_eq!((status.level, status.health, status.resync), (*level, Health::Optimal, None));
        assert_eq!(rig.all(), 0..*blocks);
        rig.assert_holds(rig.all(), 1);
    }
    Rig::salvage(load("mirror", 2).split_off(1)).unwrap().assert_holds(0..12, 1);
    Rig::salvage(load("parity", 6).split_off(2)).unwrap().assert_holds(0..48, 1);
}

#[test]
fn the_log_of_version_1_closes_the_write_hole() {
    let rig = Rig::salvage(load("parity-crashed", 3)).unwrap();
    for (blocks, stamp) in [(0..5, 1), (5..6, 2), (6..24, 1)] {
        rig.assert_holds(blocks, stamp);
    }

    // Without the log, block 1 is lost, which nobody was writing.
    let drives = load("parity-crashed", 3);
    drives[2].poke(192 << 10, &[0; BLOCK]);
    assert_ne!(Rig::salvage(drives).unwrap().read(1..2), rig.read(1..2));
}

#[test]
#[ignore = "makes the images that are missing"]
fn make_images() {
    for (name, level, members, _) in IMAGES {
        let Ok(mut file) = File::create_new(path(name)) else { continue };
        let drives = (0..members).map(|_| drive(ROWS, 0)).collect();
        let rig = Rig::create(drives, options(level)).unwrap();
        rig.write(rig.all(), 1).unwrap();
        rig.idle();
        if name == "parity-crashed" {
            rig.remove(0).unwrap();
            let row = (OFFSET + 1) * BLOCK as u64;
            let parity = rig.drives[2].peek(row, BLOCK);
            rig.run(|channel| write_request(channel, 5..6, 2, BLOCK)).unwrap();
            rig.drives[2].poke(row, &parity);
        } else {
            rig.close();
        }
        for (member, drive) in (0..).zip(&rig.drives) {
            let bytes = drive.peek(0, (OFFSET + ROWS) as usize * BLOCK);
            for (lba, block) in (0_u32..).zip(bytes.chunks(BLOCK)) {
                if block != [0; BLOCK] {
                    file.write_all(&[&[member], &lba.to_le_bytes()[..], block].concat()).unwrap();
                }
            }
        }
    }
}
