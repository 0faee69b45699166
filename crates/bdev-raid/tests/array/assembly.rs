//! Bringing arrays back: order, stale members, size, and how much is resynchronised.

use std::time::Duration;

use bdev_core::{IoError, Op};
use bdev_raid::{
    Array, AssembleOptions, Health, Level, Pace, SlotState, erase_superblock, examine,
};

use crate::rig::{
    EIO, LULL, OFFSET, REGION, ROWS, Rig, assert_says, drive, drives, options, write_request,
};

const SHAPES: [(Level, usize); 4] =
    [(Level::Stripe, 3), (Level::Concat, 3), (Level::Mirror, 3), (Level::Parity(1), 3)];

#[test]
fn members_assemble_in_any_order_under_the_same_name_and_identity() {
    for (level, members) in SHAPES {
        let rig = Rig::filled(level, members);
        for order in [[0, 2, 1], [1, 2, 0], [2, 1, 0]] {
            let again = Rig::assemble(rig.cut(order), AssembleOptions::new()).unwrap();
            assert_eq!(again.array.disk().name(), "a");
            assert_eq!(again.array.disk().identity(), rig.array.disk().identity());
            assert_eq!(again.array.status().health, Health::Optimal);
            again.assert_holds(rig.all(), 1);
        }
        let disk = rig.disks[1].clone();
        let found = rig.sim.run(0, async move { examine(&disk).await }).unwrap().unwrap();
        let expected = (rig.array.disk().identity().uuid, level, 1, 3);
        assert_eq!((found.uuid, found.level, found.slot, found.slots), expected);
    }
}

#[test]
fn a_missing_member_is_waited_for_unless_it_was_dropped() {
    let rig = Rig::filled(Level::Parity(1), 3);
    assert_says(Rig::assemble(rig.cut([0, 2]), AssembleOptions::new()), "in slots [1]");
    assert_says(Rig::salvage(rig.cut([2])), "needs 2 members in sync, and has 1");
    rig.remove(1).unwrap();
    Rig::assemble(rig.cut([0, 2]), AssembleOptions::new()).unwrap().assert_holds(rig.all(), 1);
}

#[test]
fn a_member_that_missed_writes_is_never_read() {
    for (level, members) in [(Level::Mirror, 2), (Level::Parity(1), 3)] {
        let rig = Rig::filled(level, members);
        rig.drives[0].fail_all(Some(EIO));
        rig.write(rig.all(), 2).unwrap();
        assert!(matches!(rig.state(0), SlotState::Failed(reason) if reason.contains("write")));
        let again = Rig::assemble(rig.cut(0..members), AssembleOptions::new()).unwrap();
        assert_eq!(again.array.status().left_out, ["disk \"d0\" is stale: it was dropped"]);
        again.assert_holds(rig.all(), 2);
    }
}

#[test]
fn a_member_that_fails_a_flush_is_dropped_before_the_flush_succeeds() {
    let rig = Rig::filled(Level::Mirror, 2);
    rig.drives[0].fail_after(Op::Flush, 0, EIO);
    rig.write(rig.all(), 2).unwrap();
    let again = Rig::salvage(rig.cut(0..2)).unwrap();
    assert_eq!(again.state(0), SlotState::Empty);
    again.assert_holds(rig.all(), 2);
}

#[test]
fn a_full_stripe_that_a_member_fails_is_durable_on_the_others_when_it_succeeds() {
    for slot in 0..3 {
        let rig = Rig::filled(Level::Parity(1), 3);
        // That marks the region, so the next write has nothing to wait for.
        rig.write(0..8, 2).unwrap();
        rig.drives[slot].fail_after(Op::Write, 0, EIO);
        rig.run(|channel| write_request(channel, 0..8, 3, 1 << 20)).unwrap();
        let again = Rig::salvage(rig.cut(0..3)).unwrap();
        assert_eq!(again.state(slot), SlotState::Empty);
        again.assert_holds(0..8, 3);

        rig.drives[(slot + 1) % 3].fail_after(Op::Write, 0, EIO);
        assert!(rig.write(0..8, 4).is_err());
    }
}

#[test]
fn an_old_copy_of_a_member_is_never_read() {
    let rig = Rig::filled(Level::Mirror, 2);
    let old = rig.cut([0]);
    let later = Rig::salvage(rig.cut(0..2)).unwrap();
    later.write(rig.all(), 2).unwrap();
    let again = Rig::salvage([old, later.cut([1])].concat()).unwrap();
    assert!(again.array.status().left_out[0].contains("is stale: it has generation 2"));
    again.assert_holds(rig.all(), 2);
}

#[test]
fn halves_of_a_mirror_that_were_used_apart_are_not_merged() {
    let rig = Rig::filled(Level::Mirror, 2);
    let [one, other] = [0, 1].map(|half| Rig::salvage(rig.cut([half])).unwrap());
    one.write(0..4, 2).unwrap();
    other.write(20..24, 3).unwrap();
    assert_says(Rig::salvage([one.cut([0]), other.cut([0])].concat()), "in use apart");

    let disk = other.cut([0])[0].disk("other");
    assert_says(one.add(&disk), "made apart");
    let array = one.array.clone();
    one.sim.run(0, async move { array.force_add(&disk).await }).unwrap();
    one.idle();
    one.remove(0).unwrap();
    one.assert_holds(0..4, 2);
    one.assert_holds(4..ROWS, 1);
}

#[test]
fn a_half_that_replaced_the_other_is_not_taken_for_stale() {
    let rig = Rig::filled(Level::Mirror, 2);
    let [mut one, mut other] = [0, 1].map(|half| Rig::salvage(rig.cut([half])).unwrap());
    other.add_new().unwrap();
    for _ in 0..3 {
        one = Rig::salvage(one.cut([0])).unwrap();
    }
    assert_says(Rig::salvage([one.cut([0]), other.cut([0])].concat()), "in use apart");
}

#[test]
fn a_member_of_an_earlier_array_with_the_same_uuid_is_not_mixed_in() {
    let old = Rig::filled(Level::Mirror, 2);
    old.remove(1).unwrap();
    let same = options(Level::Mirror).uuid(old.array.disk().identity().uuid);
    let new = Rig::create(drives(2), same).unwrap();
    assert_eq!(new.array.disk().identity(), old.array.disk().identity());
    assert_says(Rig::salvage([old.cut([0]), new.cut(0..2)].concat()), "different arrays");
}

#[test]
fn an_array_that_lost_too_much_stays_offline_until_those_members_return() {
    for (level, members) in SHAPES {
        let mut rig = Rig::filled(level, members);
        for drive in &rig.drives {
            drive.lose();
            rig.sim.run_for(Duration::from_millis(10));
        }
        assert!(matches!(rig.array.status().health, Health::Offline(why) if why.contains("lost")));
        assert_says(rig.add_new(), "is offline");
        assert_eq!(rig.read(0..1), Err(IoError::Removed));
        rig.close();
        assert_says(
            Rig::salvage(vec![rig.cut([3]).remove(0), drive(ROWS, 0)]),
            "no array superblock",
        );
        Rig::assemble(rig.cut(0..4), AssembleOptions::new()).unwrap().assert_holds(rig.all(), 1);
    }
}

#[test]
fn a_crash_resynchronises_only_the_regions_that_were_being_written() {
    for (level, members, lba) in [(Level::Mirror, 2, 17), (Level::Parity(1), 3, 34)] {
        let rig = Rig::filled(level, members);
        assert_eq!(rig.array.status().marked_regions, 0);
        rig.write(lba..lba + 1, 2).unwrap();
        let slow = AssembleOptions::new().pace(Pace::new().window(0).bytes_per_second(1));
        assert_eq!(
            Rig::assemble(rig.cut(0..members), slow).unwrap().array.status().marked_regions,
            1
        );

        rig.sim.run_for(LULL);
        rig.write(lba..lba + 1, 3).unwrap();
        assert_eq!(rig.array.status().marked_regions, 1);
        rig.close();
        let status = Rig::salvage(rig.cut(0..members)).unwrap().array.status();
        assert_eq!((status.marked_regions, status.resync), (0, None));
    }
}

#[test]
fn a_damaged_bitmap_means_that_everything_is_resynchronised() {
    let rig = Rig::filled(Level::Mirror, 2);
    let drives = rig.cut(0..2);
    drives.iter().for_each(|drive| drive.poke((128 << 10) + 100, &[1]));
    drives[1].poke((OFFSET + 30) * 512, &[1]);
    let again = Rig::salvage(drives).unwrap();
    assert_eq!(again.array.status().marked_regions as u64, ROWS / REGION);
    again.assert_holds(rig.all(), 1);
    again.assert_consistent();
}

#[test]
fn creation_and_growth_are_stored_before_they_are_acknowledged() {
    for ((level, members), grown) in SHAPES.into_iter().zip([156, 116, 53, 104]) {
        let rig = Rig::create(drives(members), options(level)).unwrap();
        let before = rig.all();
        assert_eq!(Rig::salvage(rig.cut(0..members)).unwrap().all(), before);
        rig.write(before.clone(), 1).unwrap();

        let (disks, disk) = (rig.disks.clone(), rig.array.disk().clone());
        rig.sim.run(1, async move {
            for member in disks {
                member.grow(OFFSET + ROWS + 21).await.unwrap();
            }
            disk.rescan().await.unwrap();
        });
        assert_eq!(rig.all(), 0..grown);
        let again = Rig::salvage(rig.cut(0..members)).unwrap();
        assert_eq!(again.all(), 0..grown);
        for rig in [rig, again] {
            rig.write(grown - 3..grown, 2).unwrap();
            rig.assert_holds(before.clone(), 1);
            rig.assert_holds(grown - 3..grown, 2);
            if matches!(level, Level::Mirror | Level::Parity(_)) {
                rig.assert_consistent();
            }
        }
    }
}

#[test]
fn members_can_be_used_again_once_they_are_erased_or_that_is_forced() {
    let rig = Rig::filled(Level::Parity(1), 3);
    let create = |options| {
        let disks = rig.disks.clone();
        rig.sim.run(0, async move { Array::create("b", &disks, &options).await })
    };
    assert_says(create(options(Level::Mirror)), "in use by array \"a\"");
    rig.close();
    assert_says(create(options(Level::Mirror)), "holds a member of array \"a\"");
    let forced = create(options(Level::Mirror).force(true)).unwrap();
    assert_eq!(Rig::salvage(rig.cut(0..3)).unwrap().array.disk().name(), "b");

    let disks = rig.disks.clone();
    rig.sim.run(1, async move {
        assert_says(erase_superblock(&disks[0]).await, "in use");
        forced.disk().remove().await;
        for disk in &disks {
            assert!(erase_superblock(disk).await.unwrap());
            assert!(!erase_superblock(disk).await.unwrap());
        }
    });
    create(options(Level::Stripe)).unwrap();
}
