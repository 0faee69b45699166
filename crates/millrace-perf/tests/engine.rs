//! The engine, on disks that misbehave.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use millrace::bdev::{Bdev, Channel, Hook, Io, MallocDisk, NullDisk, Op};
use millrace::reactor::{self, Options, Reactor, time};
use millrace::{BdevInfo, Disk, DiskChannel, IoError};
use millrace_perf::internal::{Length, Measured, Pattern, Stop, Totals, Workload, plan, run};

const BLOCKS: u64 = 64;
const VICTIM: u64 = 10;
const RANDREAD: Pattern = Pattern::Transfer { random: true, read_percent: 100 };

/// What a layer does to requests for the victim block.
#[derive(Clone, Copy)]
enum Fault {
    None,
    FlipABit,
    /// Acknowledges writes without passing them on, after passing on this many.
    DropWrites(u32),
    ReadElsewhere,
    SkipReads,
    FailReads,
}

struct Layer(Disk, Fault);

struct LayerChannel {
    below: DiskChannel,
    fault: Fault,
    writes: RefCell<u32>,
    in_flight: Rc<InFlight>,
}

/// Holds that no two requests for a block are in flight together.
struct InFlight(RefCell<HashSet<u64>>, Fault);

impl Bdev for Layer {
    fn info(&self) -> BdevInfo {
        self.0.info()
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        let (below, fault) = (self.0.channel().map_err(io::Error::other)?, self.1);
        let in_flight = Rc::new(InFlight(RefCell::default(), fault));
        Ok(Box::new(LayerChannel { below, fault, writes: RefCell::new(0), in_flight }))
    }
}

impl Channel for LayerChannel {
    fn submit(&self, mut io: Io) {
        if io.op() != Op::Flush {
            assert!(self.in_flight.0.borrow_mut().insert(io.lba()), "{io:?} overlaps another");
            io.on_completion(self.in_flight.clone(), 0);
        }
        match (self.fault, io.op(), io.lba()) {
            (Fault::DropWrites(passed), Op::Write, VICTIM)
                if self.writes.replace_with(|count| *count + 1) >= passed =>
            {
                return io.complete(Ok(()));
            }
            (Fault::SkipReads, Op::Read, VICTIM) => return io.complete(Ok(())),
            (Fault::FailReads, Op::Read, VICTIM) => return io.complete(Err(IoError::TimedOut)),
            (Fault::ReadElsewhere, Op::Read, VICTIM) => io.set_range(1, 1),
            _ => {}
        }
        self.below.submit(io);
    }
}

impl Hook for InFlight {
    fn completed(self: Rc<Self>, mut io: Io, _: u64, result: Result<(), IoError>) {
        self.0.borrow_mut().remove(&io.lba());
        if let (Fault::FlipABit, Op::Read, VICTIM) = (self.1, io.op(), io.lba()) {
            io.segments_mut().next().unwrap()[1024 + 100] ^= 1;
        }
        io.complete(result);
    }
}

fn ram() -> Disk {
    Disk::new("ram", MallocDisk::new(4096, BLOCKS).unwrap()).unwrap()
}

fn workload(pattern: Pattern, requests: u64) -> Workload {
    let length = Length::Requests(requests);
    Workload { pattern, depth: 5, io_size: 4096, length, histogram: false }
}

/// Runs the jobs of two cores on one reactor.
fn measure(disk: &Disk, workload: Workload) -> Vec<Measured> {
    let jobs = plan(std::slice::from_ref(disk), 2, &workload).unwrap().concat();
    Reactor::new(&Options::new()).unwrap().block_on(run(jobs, workload, Stop::default())).unwrap()
}

fn verify(below: &Disk, fault: Fault) -> Option<String> {
    let disk = Disk::new("layer", Layer(below.clone(), fault)).unwrap();
    let jobs = measure(&disk, workload(Pattern::Verify, 4 * BLOCKS));
    let error = jobs.iter().find_map(|job| job.first_error.clone()).map(|(_, what)| what);
    assert_eq!(Totals::of(&jobs).errors, u64::from(error.is_some()));
    error
}

#[test]
fn verify_passes_a_sound_disk_and_reads_back_every_write() {
    let disk = ram();
    assert_eq!(verify(&disk, Fault::None), None);
    let requests = [Op::Write, Op::Read, Op::Flush].map(|op| disk.stats().of(op).requests);
    assert_eq!(requests, [8 * BLOCKS, 8 * BLOCKS, 2]);
}

#[test]
fn verify_names_the_place_and_the_nature_of_each_fault() {
    for (fault, expected) in [
        (Fault::FlipABit, "byte 41984 (block 10) is corrupt in 1 of 512 bytes: its byte 100 is"),
        (Fault::DropWrites(0), "byte 40960 (block 10) reads as zeroes"),
        (Fault::DropWrites(2), "(block 10) holds generation 2 in place of 3"),
        (Fault::ReadElsewhere, "(block 10) holds what was written to byte 4096"),
        (Fault::SkipReads, "(block 10) was not transferred"),
        (Fault::FailReads, "at block 10 failed: the request timed out"),
    ] {
        let error = verify(&ram(), fault).expect(expected);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn what_an_earlier_run_left_cannot_hide_a_lost_write() {
    let disk = ram();
    measure(&disk, workload(Pattern::Verify, BLOCKS / 2));
    let error = verify(&disk, Fault::DropWrites(0)).unwrap();
    assert!(error.contains("another run"), "{error}");
}

#[test]
fn each_pattern_makes_the_requests_that_it_counts() {
    let mix = |random, read_percent| Pattern::Transfer { random, read_percent };
    for (pattern, op, expected) in [
        (RANDREAD, Op::Read, 10_000..10_001),
        (mix(false, 0), Op::Write, 10_000..10_001),
        // Ten standard deviations either way.
        (mix(true, 70), Op::Read, 6540..7460),
        (Pattern::Unmap, Op::Unmap, 10_000..10_001),
        (Pattern::Flush, Op::Flush, 10_000..10_001),
    ] {
        let disk = ram();
        let totals = Totals::of(&measure(&disk, workload(pattern, 5000)));
        assert_eq!((totals.requests, totals.errors), (10_000, 0));
        assert!(expected.contains(&disk.stats().of(op).requests), "{pattern:?}");
    }
}

#[test]
fn writes_reach_every_block() {
    for (random, requests) in [(false, BLOCKS / 2), (true, 40 * BLOCKS)] {
        let disk = ram();
        measure(&disk, workload(Pattern::Transfer { random, read_percent: 0 }, requests));
        Reactor::new(&Options::new()).unwrap().block_on(async {
            let buf = reactor::pool().alloc(4096 * BLOCKS as usize).await.unwrap();
            let (result, buf) = disk.channel().unwrap().read(0, buf).await;
            assert!(result.is_ok() && buf.chunks(4096).all(|block| block != [0; 4096]));
        });
    }
}

/// Takes at least two milliseconds over each request.
struct Slow;

impl Bdev for Slow {
    fn info(&self) -> BdevInfo {
        BdevInfo::new(4096, BLOCKS)
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Self))
    }
}

impl Channel for Slow {
    fn submit(&self, io: Io) {
        let delay = time::sleep(Duration::from_millis(2));
        let finish = async {
            delay.await;
            io.complete(Ok(()));
        };
        reactor::spawn(finish).detach();
    }
}

#[test]
fn the_mean_lies_between_the_disks_delay_and_what_the_depth_allows() {
    for histogram in [false, true] {
        let workload = Workload { histogram, ..workload(RANDREAD, 12) };
        let totals = Totals::of(&measure(&Disk::new("slow", Slow).unwrap(), workload));
        assert!(totals.mean_us() >= 2000.0, "{}", totals.mean_us());
        let mean_in_flight = totals.mean_us() / 1e6 * totals.iops();
        assert!(mean_in_flight <= 5.001, "{mean_in_flight}");
        assert_eq!(totals.histogram.map(|histogram| histogram.len()), histogram.then_some(24));
    }
}

#[test]
fn a_request_allocates_nothing() {
    let disk = Disk::new("null", NullDisk::new(4096, BLOCKS)).unwrap();
    for histogram in [false, true] {
        let allocations = |requests| {
            let workload = Workload { histogram, ..workload(RANDREAD, requests) };
            allocation_counter::measure(|| drop(measure(&disk, workload))).count_total
        };
        // Setting up allocates a little more or less from run to run.
        assert!(allocations(20_000) <= allocations(100) + 20);
    }
}
