//! Losing members and rebuilding them.

use std::time::Duration;

use bdev_core::{IoError, Op};
use bdev_raid::{AssembleOptions, Health, Level, Pace, Scrub, SlotState};

use crate::model::Model;
use crate::rig::{BLOCK, OFFSET, REGION, ROWS, Rig, STRIP, assert_says, drives, options, read};

/// A region a second.
fn slow() -> Pace {
    Pace::new().window(0).bytes_per_second(REGION * BLOCK as u64)
}

fn rebuilt(rig: &Rig, slot: usize) -> u64 {
    let SlotState::Rebuilding(progress) = rig.state(slot) else { panic!("it is not rebuilding") };
    100 * progress.done / progress.total
}

#[test]
fn four_and_two_survive_every_pair_of_losses_and_rebuild_under_verifying_writes() {
    for (one, other) in (0..6).flat_map(|one| (0..one).map(move |other| (one, other))) {
        let mut rig = Rig::filled(Level::Parity(2), 6);
        rig.drives[one].lose();
        rig.drives[other].lose();
        rig.assert_holds(rig.all(), 1);

        let (model, disk) = (Model::new(rig.all().end, 4 * STRIP), rig.array.disk().clone());
        let work = |core| {
            model.clone().work(disk.clone(), (one * 64 + other * 8 + core) as u64, 30, false)
        };
        let workers = [0, 1].map(|core| rig.sim.spawn(core, work(core)));
        rig.array.set_pace(Pace::new().window(0));
        assert_eq!([rig.add_new().unwrap(), rig.add_new().unwrap()], [other, one]);
        rig.idle();
        assert!(!workers[0].is_finished() && !workers[1].is_finished());
        workers.into_iter().for_each(|worker| rig.sim.run(0, worker));
        assert_eq!(rig.array.status().health, Health::Optimal);
        rig.assert_consistent();

        // Now the new members are indispensable.
        for slot in (0..6).filter(|slot| ![one, other].contains(slot)).take(2) {
            rig.remove(slot).unwrap();
        }
        rig.sim.run(1, model.check_all(disk));
    }
}

#[test]
fn overlapping_writes_from_two_reactors_leave_the_members_alike() {
    for (level, members) in [(Level::Mirror, 3), (Level::Parity(1), 3)] {
        let rig = Rig::filled(level, members);
        let model = Model::new(rig.all().end, 8);
        let work = |index: u64| model.clone().work(rig.array.disk().clone(), index, 40, false);
        let workers =
            [0, 1, 2, 3, 4, 5].map(|index| rig.sim.spawn(index as usize % 2, work(index)));
        workers.into_iter().for_each(|worker| rig.sim.run(0, worker));
        rig.assert_consistent();
    }
}

#[test]
fn a_rebuild_keeps_to_its_rate_and_reports_its_progress() {
    let mut rig = Rig::filled(Level::Parity(1), 3);
    rig.remove(1).unwrap();
    rig.array.set_pace(slow());
    rig.add_new().unwrap();
    rig.sim.run_for(Duration::from_millis(750));
    for percent in [25, 50] {
        assert_eq!(rebuilt(&rig, 1), percent);
        rig.sim.run_for(Duration::from_secs(1));
    }
    let lifted = rig.sim.now();
    rig.array.set_pace(Pace::new());
    rig.idle();
    assert!(
        rig.state(1) == SlotState::InSync && rig.sim.now() - lifted < Duration::from_millis(20)
    );
}

#[test]
fn a_rebuild_leaves_half_the_time_to_requests_if_there_are_any() {
    for (level, members) in [(Level::Mirror, 2), (Level::Parity(1), 3)] {
        let [alone, beside_reads] = [0, 100_000].map(|reads| {
            let mut rig = Rig::filled(level, members);
            rig.remove(1).unwrap();
            rig.array.set_pace(slow().bytes_per_second(1));
            rig.add_new().unwrap();
            let latency = Duration::from_millis(1);
            rig.drives.iter().for_each(|drive| drive.set_latency(latency..=latency));
            let disk = rig.array.disk().clone();
            let _reader = rig.sim.spawn(1, async move {
                for _ in 0..reads {
                    read(disk.clone(), 0..1).await.unwrap();
                }
            });
            let start = rig.sim.now();
            rig.array.set_pace(Pace::new().window(0));
            rig.idle();
            (rig.sim.now() - start).as_secs_f64()
        });
        // The flushes at the end take as long either way.
        assert!((1.6..2.2).contains(&(beside_reads / alone)), "{level}: {alone} {beside_reads}");
    }
}

#[test]
fn a_member_that_returns_gets_only_the_regions_that_it_missed() {
    for (level, members) in [(Level::Mirror, 2), (Level::Parity(1), 3)] {
        let rig = Rig::filled(level, members);
        rig.remove(0).unwrap();
        rig.write(1..6, 2).unwrap();
        rig.sim.run_for(Duration::from_secs(60));
        // The marks outlast a restart.
        rig.close();
        let rig = Rig::salvage(rig.cut(0..members)).unwrap();
        rig.idle();
        let before = rig.disks[1].stats().of(Op::Read).blocks;
        assert_eq!(rig.add(&rig.disks[0]).unwrap(), 0);
        rig.idle();
        assert_eq!(rig.disks[1].stats().of(Op::Read).blocks - before, REGION);
        rig.assert_consistent();
        rig.remove(1).unwrap();
        rig.assert_holds(1..6, 2);
        rig.assert_holds(6..rig.all().end, 1);
    }
}

#[test]
fn a_rebuild_that_was_cut_short_goes_on_and_serves_nothing_before_it_ends() {
    let mut rig = Rig::filled(Level::Mirror, 2);
    rig.remove(0).unwrap();
    rig.array.set_pace(Pace::new().window(0).bytes_per_second(512));
    rig.add_new().unwrap();
    rig.sim.run_for(Duration::from_millis(15_500));
    assert_eq!(rebuilt(&rig, 0), 50);
    assert_says(Rig::salvage(rig.cut([2])), "needs 1 members in sync, and has 0");

    let again = Rig::assemble(rig.cut([2, 1]), AssembleOptions::new().pace(slow())).unwrap();
    // It skips the half that it had stored, and does one more region at once.
    again.sim.run_for(Duration::from_millis(100));
    assert_eq!(rebuilt(&again, 0), 75);
    again.assert_holds(rig.all(), 1);
    again.idle();
    again.remove(1).unwrap();
    again.assert_holds(rig.all(), 1);
}

#[test]
fn a_rebuild_that_cannot_read_its_source_gives_up_and_says_why() {
    let mut rig = Rig::filled(Level::Parity(1), 3);
    rig.remove(2).unwrap();
    rig.drives[0].make_unreadable(OFFSET + ROWS - 1..OFFSET + ROWS);
    rig.add_new().unwrap();
    rig.idle();
    assert!(matches!(rig.state(2), SlotState::Failed(why) if why.contains("cannot be rebuilt")));
    rig.assert_holds(0..56, 1);
}

#[test]
fn a_rebuild_goes_through_once_a_scrub_has_zeroed_just_the_lost_blocks() {
    // Row 1 of slot 0 is block 1. With parity, slot 1 had block 5, and slot 2 only parity.
    let cases: [(_, _, &[usize], &[u64]); 4] = [
        (Level::Mirror, 2, &[1], &[1]),
        (Level::Parity(1), 3, &[1], &[1, 5]),
        (Level::Parity(1), 3, &[2], &[1]),
        (Level::Parity(2), 5, &[1, 3], &[1, 5]),
    ];
    for (level, members, gone, lost) in cases {
        let mut rig = Rig::filled(level, members);
        gone.iter().for_each(|&slot| rig.remove(slot).unwrap());
        rig.drives[0].make_unreadable(OFFSET + 1..OFFSET + 2);
        assert_eq!(rig.scrub(Scrub::Repair).zeroed_blocks, 0);
        let scrub = rig.scrub(Scrub::ZeroLost);
        assert_eq!((scrub.zeroed_blocks, scrub.unchecked_blocks), (lost.len() as u64, 0));

        // A member that returns must not bring back what the parity no longer agrees with.
        rig.add(&rig.disks[gone[0]]).unwrap();
        gone[1..].iter().for_each(|_| _ = rig.add_new().unwrap());
        rig.idle();
        assert_eq!(rig.array.status().health, Health::Optimal);
        rig.assert_consistent();
        rig.remove(0).unwrap();
        rig.all().for_each(|lba| rig.assert_holds(lba..lba + 1, (!lost.contains(&lba)).into()));
    }
}

#[test]
fn a_scrub_gives_up_no_block_that_a_member_may_only_have_been_slow_to_give() {
    let rig = Rig::filled(Level::Parity(1), 3);
    rig.remove(2).unwrap();
    rig.drives[0].fail_all(Some(IoError::TimedOut));
    rig.drives[1].make_unreadable(OFFSET..OFFSET + 1);
    let scrub = rig.scrub(Scrub::ZeroLost);
    assert_eq!((scrub.zeroed_blocks, scrub.unchecked_blocks), (0, rig.all().end));
}

#[test]
fn a_mirror_without_a_superblock_rebuilds_too() {
    let mut rig = Rig::create(drives(2), options(Level::Mirror).superblock(false)).unwrap();
    rig.write(rig.all(), 1).unwrap();
    rig.drives[0].lose();
    rig.write(5..9, 2).unwrap();
    rig.add_new().unwrap();
    rig.idle();
    rig.remove(1).unwrap();
    rig.assert_holds(5..9, 2);
    rig.assert_holds(9..rig.all().end, 1);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Upset {
    /// Its requests complete long after it has been replaced.
    TargetLost,
    TargetRemoved,
    SourceLost,
    NewReactorWrites,
    ArrayRemoved,
}

#[test]
fn no_upset_at_any_step_of_a_rebuild_harms_the_data() {
    use Upset::*;
    for (level, members) in [(Level::Mirror, 2), (Level::Parity(1), 3), (Level::Parity(2), 4)] {
        let start = Rig::filled(level, members);
        start.remove(0).unwrap();
        for upset in [TargetLost, TargetRemoved, SourceLost, NewReactorWrites, ArrayRemoved] {
            let steps = (0..).take_while(|&step| upset_rebuild(&start, upset, step)).count();
            assert!(steps >= 4, "{level:?} took only {steps} steps");
        }
    }
}

/// Has `upset` happen after write `step` of a rebuild. Says whether there were that many.
fn upset_rebuild(start: &Rig, upset: Upset, step: u64) -> bool {
    let (members, all) = (start.drives.len(), start.all());
    let pace = AssembleOptions::new().pace(Pace::new().window(0));
    let mut rig = Rig::assemble(start.cut(1..members), pace).unwrap();
    rig.add_new().unwrap();
    let (target, due) = (members - 1, rig.sim.writes() + step);
    if upset == Upset::TargetLost {
        rig.drives[target].set_latency(Duration::from_millis(20)..=Duration::from_millis(20));
    }
    while rig.sim.writes() < due && rig.state(0) != SlotState::InSync {
        rig.sim.step();
    }
    if rig.state(0) == SlotState::InSync {
        return false;
    }
    match upset {
        Upset::TargetLost | Upset::TargetRemoved => {
            match upset {
                Upset::TargetLost => rig.drives[target].lose(),
                _ => rig.remove(target).unwrap(),
            }
            rig.sim.run_for(Duration::from_millis(1));
            assert_eq!(rig.add_new().unwrap(), 0);
        }
        Upset::SourceLost => rig.drives[0].lose(),
        Upset::NewReactorWrites => rig.write(all.clone(), 2).unwrap(),
        Upset::ArrayRemoved => {
            rig.close();
            assert!(rig.disks.iter().all(|disk| disk.claimed_by().is_none()));
            rig = Rig::assemble(rig.cut(0..members), AssembleOptions::new()).unwrap();
        }
    }
    if rig.try_idle().is_err() {
        assert!(matches!(rig.array.status().health, Health::Offline(_)));
        assert!(upset == Upset::SourceLost && members < 4);
        rig = Rig::salvage(rig.cut(0..members)).unwrap();
        rig.idle();
    }
    assert_eq!(rig.state(0), SlotState::InSync);
    rig.assert_holds(all, if upset == Upset::NewReactorWrites { 2 } else { 1 });
    rig.assert_consistent();
    true
}

#[test]
fn a_copy_of_a_member_that_cannot_flush_never_takes_its_place() {
    let mut rig = Rig::filled(Level::Mirror, 2);
    rig.remove(1).unwrap();
    rig.array.set_pace(slow());
    let slot = rig.add_new().unwrap();
    // As a file does once it has lost a write.
    (0..100).for_each(|_| rig.drives[0].fail_after(Op::Flush, 0, IoError::NoSpace));
    rig.array.set_pace(Pace::new());
    assert_says(rig.try_idle(), "no space is left");
    let disk = rig.array.disk().clone();
    let flushed = rig.sim.run(1, async move { disk.channel().unwrap().flush().await });
    assert_eq!((flushed, rig.state(0)), (Err(IoError::NoSpace), SlotState::InSync));
    let state = rig.state(slot);
    assert!(!matches!(state, SlotState::InSync | SlotState::Rebuilding(_)), "{state:?}");
}

#[test]
fn a_wait_for_idleness_ends_while_the_superblocks_cannot_be_stored() {
    let rig = Rig::filled(Level::Mirror, 2);
    rig.drives[0].fail_all(Some(IoError::NoSpace));
    assert_says(rig.remove(1), "no space is left");
    assert_says(rig.try_idle(), "no space is left");

    // With no write to prompt it, the wait itself stores that slot 1 has gone.
    rig.drives[0].fail_all(None);
    rig.idle();
    Rig::assemble(rig.cut([0]), AssembleOptions::new()).unwrap().assert_holds(rig.all(), 1);

    rig.close();
    assert_says(rig.try_idle(), "is offline");
}
