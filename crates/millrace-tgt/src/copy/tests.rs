//! The transfer, between simulated drives.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bdev_sim::{Drive, DriveOptions, Sim};
use indicatif::ProgressBar;
use millrace::IoError;
use millrace::bdev::Op;

use super::transfer::{self, CHUNK, Copied, GRAIN};
use super::{Command, Watch};

const EIO: IoError = IoError::Os(5);
const OLD: u8 = 0xaa;
/// It ends within a chunk, a grain and a block of 4,096 bytes.
const SIZE: usize = 3 * CHUNK + GRAIN + 512;

pub(crate) fn listed_fields(command: &Command) -> Vec<String> {
    let copied = Copied { size: 0, data: 0, destination_size: 0 };
    listing::json_fields("tgt copy", &super::json(command, &copied, Duration::ZERO))
}

fn drive(block_size: u32, size: usize, old_byte: u8) -> Drive {
    let blocks = (size as u64).div_ceil(block_size.into());
    Drive::with_options(DriveOptions { old_byte, ..DriveOptions::new(block_size, blocks) })
}

/// It has data in five grains and in its last bytes.
fn source(block_size: u32, size: usize) -> Drive {
    let drive = drive(block_size, size, 0);
    for (byte, at) in (1..).zip([0, CHUNK - 3, CHUNK + 5 * GRAIN, 2 * CHUNK + 9, size - 6]) {
        drive.poke(at as u64, &[byte; 6]);
    }
    drive
}

/// Calls `watcher` after each write.
fn copy_watching(
    from: &Drive,
    to: &Drive,
    mut watcher: impl FnMut(&Watch),
) -> Result<Copied, String> {
    let (from, to, watch) = (from.disk("a"), to.disk("b"), Watch::new(ProgressBar::hidden()));
    let shared = Arc::clone(&watch);
    let copying = async move { transfer::run(&from, &to, &shared).await };
    Sim::new(1).run_watching(0, copying, || watcher(&watch)).map_err(|error| error.to_string())
}

fn copy(from: &Drive, to: &Drive) -> Result<Copied, String> {
    copy_watching(from, to, |_| {})
}

#[test]
fn any_pair_of_block_sizes_gets_every_byte_durably_and_no_other() {
    for (from, to, size) in [(512, 4096, SIZE), (512, 65_536, SIZE), (4096, 512, 3 * CHUNK)] {
        let (from, to) = (source(from, size), drive(to, 4 * CHUNK, OLD));
        let copied = copy(&from, &to).unwrap();
        assert_eq!((copied.size, copied.destination_size), (size as u64, 4 * CHUNK as u64));
        let expected = [from.peek(0, size), vec![OLD; 4 * CHUNK - size]].concat();
        for seed in 0..4 {
            assert!(to.after_power_cut(seed).peek(0, 4 * CHUNK) == expected);
        }
    }
}

#[test]
fn a_source_smaller_than_one_of_the_destinations_blocks_leaves_the_rest_of_it() {
    let (from, to) = (drive(512, 512, 7), drive(4096, 4096, OLD));
    assert_eq!(copy(&from, &to).unwrap().data, 512);
    assert_eq!(to.peek(0, 4096), [&[7; 512][..], &[OLD; 3584]].concat());
}

#[test]
fn a_blank_destination_is_sent_only_the_data() {
    let (from, to) = (source(512, SIZE).disk("a"), drive(512, SIZE, 0).disk("b"));
    let (watch, destination) = (Watch::new(ProgressBar::hidden()), to.clone());
    let copied = Sim::new(1).run(0, async move { transfer::run(&from, &to, &watch).await });
    let blocks = |op| destination.stats().of(op).blocks;
    let data = 5 * GRAIN as u64 + 512;
    assert_eq!((copied.unwrap().data, blocks(Op::Write) * 512), (data, data));
    assert_eq!(blocks(Op::WriteZeroes), 0);
}

#[test]
fn what_a_power_cut_leaves_is_the_old_disk_or_the_new_or_starts_with_zeroes() {
    let (from, to, mut cuts) = (source(512, SIZE), drive(512, SIZE, OLD), 0);
    let (old, new) = (to.peek(0, SIZE), from.peek(0, SIZE));
    let watcher = |_: &Watch| {
        cuts += 1;
        let left = to.after_power_cut(cuts).peek(0, SIZE);
        let (head, rest) = left.split_at(CHUNK);
        assert!(match head[0] {
            OLD => *rest == old[CHUNK..],
            0 => true,
            _ => *rest == new[CHUNK..],
        });
    };
    copy_watching(&from, &to, watcher).unwrap();
    assert!(cuts > 8);
}

#[test]
fn an_unreadable_destination_is_overwritten() {
    let (from, to) = (source(512, SIZE), drive(512, SIZE, OLD));
    to.make_unreadable(3000..3001);
    copy(&from, &to).unwrap();
    assert!(to.peek(0, SIZE) == from.peek(0, SIZE));
}

#[test]
fn a_failure_names_its_side_and_its_place() {
    type Fault = fn(&Drive, &Drive);
    let cases: [(Fault, &str); 4] = [
        (
            |from, _| from.make_unreadable(4100..6145),
            "cannot read 1048576 bytes at byte 2097152 of the source \"a\": Input/output error",
        ),
        (
            |_, to| to.fail_after(Op::WriteZeroes, 0, IoError::NoSpace),
            "cannot zero 1048576 bytes at byte 0 of the destination \"b\": no space",
        ),
        (|_, to| to.fail_after(Op::Write, 0, EIO), " of the destination \"b\": Input/output"),
        (|_, to| to.fail_after(Op::Flush, 2, EIO), "cannot flush the destination \"b\""),
    ];
    for (fault, words) in cases {
        let (from, to) = (source(512, SIZE), drive(512, SIZE, OLD));
        fault(&from, &to);
        let error = copy(&from, &to).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn verifying_finds_the_first_byte_that_differs() {
    for at in [77, CHUNK + 77, SIZE - 1] {
        let (from, to) = (source(512, SIZE), drive(4096, SIZE, OLD));
        let error = copy_watching(&from, &to, |_| to.poke(at as u64, &[0x55])).unwrap_err();
        assert!(error.contains(&format!("differs from the source at byte {at}:")), "{error}");
    }
}

#[test]
fn an_interrupted_copy_fails_and_lacks_its_start() {
    let (from, to) = (source(512, SIZE), drive(512, SIZE, OLD));
    let interrupt = |watch: &Watch| watch.interrupted.store(true, Ordering::Relaxed);
    let error = copy_watching(&from, &to, interrupt).unwrap_err();
    assert_eq!(error, "interrupted; the copy is incomplete");
    assert!(to.after_power_cut(0).peek(0, CHUNK) == vec![0; CHUNK]);
}

#[test]
fn one_drive_under_two_identities_is_found_out_and_keeps_its_bytes() {
    let drive = source(512, SIZE);
    let before = drive.peek(0, SIZE);
    assert!(copy(&drive, &drive).unwrap_err().contains("the two are the same disk"));
    assert!(drive.after_power_cut(0).peek(0, SIZE) == before);
}
