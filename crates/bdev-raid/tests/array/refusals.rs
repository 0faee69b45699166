//! Bad requests, and metadata that is damaged or newer.

use bdev_core::IoError;
use bdev_raid::{Array, CreateOptions, Level, Scrub, erase_superblock};
use bdev_sim::Drive;

use crate::rig::{OFFSET, ROWS, Rig, assert_says, drive, drives, options};

const COPIES: [u64; 2] = [0, 64 << 10];

/// Changes both superblocks of `drive`, and gives them the right checksum.
fn edit(drive: &Drive, at: usize, bytes: &[u8]) {
    for start in COPIES {
        let mut page = drive.peek(start, 4096);
        page[at..at + bytes.len()].copy_from_slice(bytes);
        page[20..24].fill(0);
        let sum = crc32c::crc32c(&page);
        page[20..24].copy_from_slice(&sum.to_le_bytes());
        drive.poke(start, &page);
    }
}

#[test]
fn an_impossible_array_is_refused_with_its_cause_and_nothing_is_written() {
    let new = CreateOptions::new;
    let cases = [
        (0, options(Level::Stripe), "1 to 64 members, not 0"),
        (65, options(Level::Concat), "1 to 64 members, not 65"),
        (3, options(Level::Parity(2)), "at least 4 members"),
        (3, options(Level::Parity(0)), "1 to 8 parity members"),
        (3, options(Level::Parity(1)).superblock(false), "needs a superblock"),
        (2, new(Level::Mirror).strip_size(4096), "no strips"),
        (2, new(Level::Stripe).strip_size(0), "not a power of two"),
        (2, new(Level::Stripe).strip_size(1536), "not a power of two"),
        (2, new(Level::Stripe).strip_size(100), "not whole blocks"),
        (3, new(Level::Parity(1)).strip_size(2 << 20), "to 1048576"),
        (2, new(Level::Stripe), "has 2080 blocks, and the array needs 2176"),
    ];
    for (members, options, words) in cases {
        let drives = drives(members);
        assert_says(Rig::create(drives.clone(), options), words);
        assert!(drives.iter().all(|drive| drive.peek(0, 1) >= vec![0xa0]));
    }
    let mixed = vec![drive(ROWS, 0), Drive::new(4096, 4096)];
    assert_says(Rig::create(mixed, options(Level::Mirror)), "\"d1\" has blocks of 4096 bytes");
    let taken = drives(2);
    taken[1].poke(0, b"MILLRACELVOLSTOR");
    assert_says(Rig::create(taken, options(Level::Mirror)), "\"d1\" holds Millrace's metadata");
    let in_use = drives(2);
    in_use[0].poke(0, b"XFSB");
    assert_says(Rig::create(in_use.clone(), options(Level::Mirror)), "\"d0\" holds an XFS file");
    Rig::create(in_use, options(Level::Mirror).force(true)).unwrap();
}

#[test]
fn an_impossible_change_is_refused() {
    let mut rig = Rig::filled(Level::Parity(1), 3);
    assert_says(rig.add_new(), "no free slot");
    assert_says(rig.remove(3), "not a member");
    rig.remove(0).unwrap();
    assert_says(rig.remove(1), "cannot do without disk \"d1\"");
    assert_says(rig.add(&rig.disks[1]), "in use by array \"a\"");
    assert_says(rig.add(&drive(ROWS - 1, 0).disk("small")), "the array needs 2080");
    let in_use = drive(ROWS, 0);
    in_use.poke(0, b"XFSB");
    assert_says(rig.add(&in_use.disk("in use")), "holds an XFS file system");
    let stranger = Rig::filled(Level::Mirror, 2).cut([0]).remove(0);
    assert_says(rig.add(&stranger.disk("stranger")), "holds a member of array");
    assert_says(Rig::salvage([rig.cut(1..3), vec![stranger]].concat()), "different arrays");
    let twice = [rig.disks[3].clone(), rig.disks[3].clone()];
    let create = async move { Array::create("b", &twice, &options(Level::Mirror)).await };
    assert_says(rig.sim.run(0, create), "given twice");
    rig.assert_holds(rig.all(), 1);
    assert_says(Rig::filled(Level::Stripe, 2).array.start_scrub(Scrub::Check), "no redundancy");
}

#[test]
fn a_failed_member_without_its_superblocks_is_not_refused_for_the_arrays_own_data() {
    let rig = Rig::filled(Level::Mirror, 2);
    rig.drives[1].fail_all(Some(IoError::Os(5)));
    rig.write(0..1, 2).unwrap();
    rig.drives[1].mend();
    for copy in COPIES {
        rig.drives[1].poke(copy, &[0; 4096]);
    }
    // A host's backup partition table.
    rig.drives[1].poke(rig.disks[1].info().size() - 512, b"EFI PART");
    assert_eq!(rig.add(&rig.disks[1]).unwrap(), 1);
}

#[test]
fn either_copy_of_a_superblock_is_enough() {
    let rig = Rig::filled(Level::Stripe, 3);
    let drives = rig.cut(0..3);
    drives[0].poke(COPIES[0] + 2000, &[1]);
    drives[1].poke(COPIES[1], &[1]);
    drives[2].make_unreadable(0..1);
    Rig::salvage(drives).unwrap().assert_holds(rig.all(), 1);
}

#[test]
fn a_damaged_or_newer_member_is_left_out_and_left_alone() {
    type Harm = fn(&Drive);
    let cases: [(Harm, &str); 5] = [
        (|drive| COPIES.iter().for_each(|start| drive.poke(start + 70, &[9])), "checksum is wrong"),
        (|drive| drive.poke(0, &[0; 512]), "only its second copy"),
        (
            |drive| edit(drive, 16, &[2]),
            "needs a newer Millrace: its array superblock has version 2",
        ),
        (|drive| edit(drive, 40, &[4]), "incompatible features 0x4"),
        (|drive| edit(drive, 92, &[7]), "its own slot, 7"),
    ];
    let rig = Rig::filled(Level::Parity(1), 3);
    for (harm, words) in cases {
        let drives = rig.cut(0..3);
        harm(&drives[1]);
        let contents = || drives[1].peek(0, (OFFSET + ROWS) as usize * 512);
        let before = contents();
        let again = Rig::salvage(drives.clone()).unwrap();
        assert!(again.array.status().left_out[0].contains(words), "{:?}", again.array.status());
        again.assert_holds(rig.all(), 1);
        again.write(rig.all(), 2).unwrap();
        assert_says(again.add(&again.disks[1]), words);
        again.close();
        assert!(contents() == before);
    }
}

#[test]
fn unknown_features_are_kept_or_make_the_array_read_only() {
    let rig = Rig::filled(Level::Mirror, 2);
    // A compatible feature's bit, and what it might keep in the superblock and in the two slots.
    let (drives, places) = (rig.cut(0..2), [24, 400, 1023, 1044, 1064, 1092, 1112]);
    for drive in &drives {
        places.iter().for_each(|&at| edit(drive, at, &[0x80]));
    }
    let mut compatible = Rig::salvage(drives).unwrap();
    compatible.remove(1).unwrap();
    compatible.add_new().unwrap();
    for (drive, start) in [(0, COPIES[0]), (2, COPIES[1])] {
        let found = places.map(|at| compatible.drives[drive].peek(start + at as u64, 1)[0]);
        assert_eq!(found, [0x80, 0x80, 0x80, 0x80, 0x80, 0, 0]);
    }

    let drives = rig.cut(0..2);
    drives.iter().for_each(|drive| edit(drive, 32, &[0x80]));
    let again = Rig::salvage(drives).unwrap();
    again.assert_holds(rig.all(), 1);
    assert_eq!(again.write(0..1, 2), Err(IoError::ReadOnly));
    again.close();
    let member = again.disks[0].clone();
    let erased = again.sim.run(0, async move { erase_superblock(&member).await });
    assert_says(erased, "read-only features 0x80");
    assert_eq!(again.sim.writes(), 0);
}

#[test]
fn no_field_of_a_superblock_can_cause_a_panic() {
    let rig = Rig::filled(Level::Parity(1), 3);
    let mut refused = 0;
    for at in (48..128).chain(1024..1072).step_by(4) {
        for value in [0, 1, u32::MAX] {
            let drives = rig.cut(0..3);
            drives.iter().for_each(|drive| edit(drive, at, &value.to_le_bytes()));
            match Rig::salvage(drives) {
                Ok(again) => again.write(0..1, 2).unwrap(),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(refused > 30, "only {refused} were refused");
}
