//! Random work on two reactors, with a crash after each write to a member in turn.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bdev_core::Op;
use bdev_raid::{Array, AssembleOptions, Level, Pace, Scrub, SlotState};
use bdev_sim::{Drive, Sim};
use fastrand::Rng;
use reactor_runtime::Options;
use reactor_runtime::time::sleep;

use crate::model::{ACKNOWLEDGED, DURABLE, Model, NEVER, Promise};
use crate::rig::{BLOCK, EIO, ROWS, Rig, STRIP, disks, drive, drives, options, place, read};

const SHAPES: [(Level, usize); 7] = [
    (Level::Parity(2), 6),
    (Level::Mirror, 2),
    (Level::Parity(1), 3),
    (Level::Parity(1), 6),
    (Level::Mirror, 3),
    (Level::Parity(2), 4),
    (Level::Stripe, 2),
];

/// What befalls the members during the work.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Story {
    Healthy,
    /// As many are missing from the start as can be.
    Degraded,
    /// One fails, and is added again.
    Returns,
    /// One is lost, and a new one is rebuilt.
    Replaced,
}

struct Run {
    level: Level,
    members: usize,
    model: Rc<Model>,
    /// Every drive that a restart would find, and its slot.
    drives: Rc<RefCell<Vec<(Drive, usize)>>>,
    /// The slots that do not count towards the array's margin.
    troubled: Vec<usize>,
    /// For each slot, when it was first seen to be out of sync.
    out_since: Vec<u64>,
    rng: Rng,
    reactors: Options,
    points: usize,
}

fn margin(level: Level, members: usize) -> usize {
    match level {
        Level::Parity(parity) => parity.into(),
        Level::Mirror => members - 1,
        _ => 0,
    }
}

/// Runs one seed, looks at every `stride`th crash point, and says how many those were. `harm` is
/// done to each drive after each crash.
fn simulate(seed: u64, operations: usize, stride: u64, harm: fn(&Drive)) -> usize {
    let (level, members) = SHAPES[seed as usize % SHAPES.len()];
    let stories = [Story::Degraded, Story::Returns, Story::Healthy, Story::Replaced];
    let story = if level == Level::Stripe { Story::Healthy } else { stories[seed as usize % 4] };
    println!("seed {seed}: {level:?} of {members}, {story:?}");
    let (mut rng, spare) = (Rng::with_seed(seed), margin(level, members));
    let pace = Pace::new().window(0).bytes_per_second([0, 4 << 20, 2048][rng.usize(..3)]);
    let rig = Rig::create_seeded(seed, drives(members), options(level).pace(pace)).unwrap();
    rig.write(rig.all(), 1).unwrap();
    if rng.bool() {
        rig.idle();
    }

    let mut slots: Vec<usize> = (0..members).collect();
    rng.shuffle(&mut slots);
    slots.truncate(match story {
        Story::Healthy => 0,
        Story::Degraded => spare,
        _ => 1,
    });
    let mut run = Run {
        level,
        members,
        model: Model::new(rig.all().end, STRIP * (members - spare) as u64),
        drives: Rc::new(RefCell::new(rig.drives.iter().cloned().zip(0..).collect())),
        troubled: slots,
        out_since: vec![NEVER; members],
        rng,
        reactors: Options::new(),
        points: 0,
    };
    if story == Story::Degraded {
        for &slot in &run.troubled {
            rig.remove(slot).unwrap();
            run.out_since[slot] = 0;
        }
    }

    let work = |index: u64| {
        let work =
            run.model.clone().work(rig.array.disk().clone(), seed << 8 | index, operations, true);
        rig.sim.spawn(index as usize % 2, work)
    };
    let mut tasks: Vec<_> = (0..4).map(work).collect();
    if matches!(story, Story::Returns | Story::Replaced) {
        tasks.push(rig.sim.spawn(1, run.mishap(&rig, story)));
    }
    let array = rig.array.clone();
    let everything = async move {
        for task in tasks {
            task.await;
        }
        array.idle().await.unwrap();
    };
    rig.sim.run_watching(0, everything, || {
        for (slot, status) in rig.array.status().slots.iter().enumerate() {
            if status.state != SlotState::InSync && run.out_since[slot] == NEVER {
                run.out_since[slot] = run.model.tick();
            }
        }
        if (rig.sim.writes() + seed).is_multiple_of(stride) {
            run.crash(harm);
        }
    });
    rig.sim.run(1, run.model.clone().check_all(rig.array.disk().clone()));
    if spare > 0 {
        rig.assert_consistent();
    }
    run.points
}

impl Run {
    fn mishap(&mut self, rig: &Rig, story: Story) -> impl Future<Output = ()> + use<> {
        let (slot, mut rng, drives) = (self.troubled[0], self.rng.fork(), self.drives.clone());
        let (array, victim, disk) =
            (rig.array.clone(), rig.drives[slot].clone(), rig.disks[slot].clone());
        async move {
            sleep(Duration::from_micros(rng.u64(..2000))).await;
            match story {
                Story::Returns if rng.bool() => victim.fail_after(Op::Write, 0, EIO),
                Story::Returns => victim.fail_all(Some(EIO)),
                _ => victim.lose(),
            }
            sleep(Duration::from_micros(rng.u64(500..3000))).await;
            array.remove(&disk).await.unwrap();
            victim.fail_all(None);
            let new = if story == Story::Returns {
                disk
            } else {
                let new = drive(ROWS, 0xee);
                drives.borrow_mut()[slot] = (new.clone(), slot);
                new.disk("new")
            };
            // The failure that was planted may be met only now.
            if array.add(&new).await.is_err() {
                array.add(&new).await.unwrap();
            }
        }
    }

    /// Kills the process or cuts the power, perhaps loses more members too, and checks what is left.
    fn crash(&mut self, harm: fn(&Drive)) {
        self.points += 1;
        let mut others: Vec<_> = (0..self.members).filter(|s| !self.troubled.contains(s)).collect();
        self.rng.shuffle(&mut others);
        let room = margin(self.level, self.members) - self.troubled.len();
        let lost = &others[..self.rng.usize(..=room)];
        let is_kill = self.rng.u8(..4) == 0;
        let mut left: Vec<Drive> = (self.drives.borrow().iter())
            .filter(|(_, slot)| !lost.contains(slot))
            .map(|(drive, _)| match is_kill {
                true => drive.after_kill(),
                false => drive.after_power_cut(self.rng.u64(..)),
            })
            .collect();
        left.iter().for_each(harm);
        self.rng.shuffle(&mut left);
        let during_recovery = self.check(&left, if is_kill { ACKNOWLEDGED } else { DURABLE }, lost);
        if self.rng.u8(..4) == 0 {
            self.check(&during_recovery, DURABLE, lost);
        }
    }

    /// Gives the drives as a power cut at some moment of the recovery would leave them.
    fn check(&mut self, drives: &[Drive], promise: Promise, lost: &[usize]) -> Vec<Drive> {
        let (sim, disks) = (Sim::with_options(self.rng.u64(..), &self.reactors), disks(drives));
        let is_redundant = self.level != Level::Stripe;
        let recovery = async move {
            let options = AssembleOptions::new().degraded(true);
            let array = Array::assemble(&disks, &options).await.unwrap();
            let all = 0..array.disk().info().blocks;
            let at_once = read(array.disk().clone(), all.clone()).await.unwrap();
            if is_redundant {
                array.start_scrub(Scrub::Check).unwrap();
                array.idle().await.unwrap();
                assert_eq!(array.status().scrub.unwrap().mismatched_blocks, 0);
                assert!(read(array.disk().clone(), all).await.unwrap() == at_once);
            }
            at_once
        };
        let (mut again, rng) = (Vec::new(), &mut self.rng);
        let bytes = sim.run_watching(0, recovery, || {
            if rng.u64(..sim.writes()) == 0 {
                again = drives.iter().map(|drive| drive.after_power_cut(rng.u64(..))).collect();
            }
        });
        assert_eq!(bytes.len(), self.model.blocks.borrow().len() * BLOCK);

        // The one exception that the format allows: a block whose member went while it was written.
        let is_undefined = |lba: u64| {
            let Level::Parity(parity) = self.level else { return false };
            let slot = place(self.members, parity.into(), lba).0;
            let went = self.out_since[slot];
            if went == NEVER && !lost.contains(&slot) {
                return false;
            }
            let writes = &self.model.blocks.borrow()[lba as usize];
            writes.iter().any(|write| promise(write) == NEVER && write.started < went)
        };
        self.model.check(0, &bytes, (promise, NEVER), is_undefined);
        again
    }
}

#[test]
fn a_crash_loses_nothing_that_was_promised() {
    let points: usize = (0..28).map(|seed| simulate(seed, 4, 5, |_| {})).sum();
    assert!(points > 200, "only {points} crash points");
}

#[test]
#[should_panic = "is from none of"]
fn the_simulation_finds_the_write_hole_if_the_log_is_wiped() {
    simulate(100, 12, 1, |drive| drive.poke(192 << 10, &[0; 64 << 10]));
}

#[test]
#[ignore = "takes minutes"]
fn ten_thousand_crashes_lose_nothing_that_was_promised() {
    let mut seed = std::env::var("FIRST_SEED").map_or(100, |seed| seed.parse().unwrap());
    let mut points = 0;
    while points < 10_000 {
        points += simulate(seed, 12, 1, |_| {});
        seed += 1;
        println!("{points} crash points");
    }
}
