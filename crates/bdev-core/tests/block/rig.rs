//! Disks, reactors and buffers for the tests.

use std::cell::RefCell;
use std::io::Write;
use std::path::PathBuf;
use std::rc::Rc;

use bdev_core::internal::Gate;
use bdev_core::{
    BdevInfo, Disk, DiskChannel, FileDisk, FileEngine, FileOptions, Hook, Io, IoError, MallocDisk,
    Op, RateLimits,
};
use dma_buffer::Buf;
use futures_lite::future::{block_on, poll_once};
use reactor_runtime::internal::{VirtualClock, with_virtual_clock};
use reactor_runtime::{Backend, Options, Reactor, backend, pool};
use tempfile::TempDir;

pub(crate) const BLOCK: usize = 512;
pub(crate) const BLOCKS: u64 = 64;

pub(crate) fn reactor() -> Reactor {
    Reactor::new(&Options::new()).unwrap()
}

pub(crate) fn epoll_reactor() -> Reactor {
    Reactor::new(&Options::new().backend(Backend::Epoll)).unwrap()
}

pub(crate) fn ram() -> Disk {
    Disk::new("ram", MallocDisk::new(BLOCK as u32, BLOCKS).unwrap()).unwrap()
}

pub(crate) fn gated(lower: Disk, edit: impl FnOnce(&mut BdevInfo)) -> (Gate, Disk) {
    let gate = Gate::new(lower, edit);
    (gate.clone(), Disk::new("gate", gate).unwrap())
}

/// Gives `disk` the limits that `edit` sets, and no others.
pub(crate) fn limit(disk: &Disk, edit: impl FnOnce(&mut RateLimits)) {
    let mut limits = RateLimits::default();
    edit(&mut limits);
    disk.set_rate_limits(limits);
    assert_eq!(disk.rate_limits(), limits);
}

/// A place for one disk image.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    /// On the build's file system, which usually has direct I/O.
    pub(crate) fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    /// On tmpfs, which has neither direct I/O nor a way to zero a range in place.
    pub(crate) fn buffered() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.0.path().join("disk.img")
    }

    pub(crate) fn open(&self, options: &FileOptions) -> Disk {
        Disk::new("file", FileDisk::open(self.path(), options).unwrap()).unwrap()
    }
}

/// Calls `test` for each backend, with each engine that it has, direct and buffered.
pub(crate) fn each_file_setup(mut test: impl FnMut(&Reactor, &Scratch, FileOptions)) {
    for reactor in [reactor(), epoll_reactor()] {
        let own = match reactor.enter(backend) {
            Backend::Uring => FileOptions::new().engine(FileEngine::Uring),
            _ => FileOptions::new(),
        };
        for options in [own, FileOptions::new().engine(FileEngine::Aio)] {
            for scratch in [Scratch::new(), Scratch::buffered()] {
                println!("{reactor:?}, {options:?}, {:?}", scratch.path());
                test(&reactor, &scratch, options.clone());
            }
        }
    }
}

pub(crate) fn filled(len: usize, byte: u8) -> Buf {
    let mut buf = pool().try_alloc(len).unwrap();
    buf.fill(byte);
    buf
}

/// A request whose data, if it takes any, is all `byte`.
pub(crate) fn request(channel: &DiskChannel, op: Op, lba: u64, blocks: u64, byte: u8) -> Io {
    let mut io = channel.io(op, lba, blocks);
    if matches!(op, Op::Read | Op::Write | Op::Compare) {
        io.push_buf(filled(blocks as usize * channel.block_size() as usize, byte));
    }
    io
}

pub(crate) async fn read(channel: &DiskChannel, lba: u64, blocks: u64) -> Vec<u8> {
    let (result, io) = channel.run(request(channel, Op::Read, lba, blocks, 0xee)).await;
    result.unwrap();
    io.segments().collect::<Vec<_>>().concat()
}

/// Steps the reactors until none has work, which is final unless the kernel has some.
pub(crate) fn settle(reactors: &[&Reactor]) {
    while reactors.iter().filter(|reactor| reactor.step()).count() > 0 {}
}

/// Polls once.
pub(crate) fn now<T>(future: impl Future<Output = T>) -> Option<T> {
    block_on(poll_once(future))
}

/// The tag and result of each completion, in order.
#[derive(Default)]
pub(crate) struct Log(RefCell<Vec<(u64, Result<(), IoError>)>>);

impl Log {
    pub(crate) fn submit(self: &Rc<Self>, channel: &DiskChannel, mut io: Io, tag: u64) {
        io.on_completion(self.clone(), tag);
        channel.submit(io);
    }

    pub(crate) fn take(&self) -> Vec<(u64, Result<(), IoError>)> {
        self.0.take()
    }
}

impl Hook for Log {
    fn completed(self: Rc<Self>, _: Io, tag: u64, result: Result<(), IoError>) {
        self.0.borrow_mut().push((tag, result));
    }
}

/// A reactor to step, with a channel and a log.
pub(crate) struct Core {
    pub(crate) channel: DiskChannel,
    pub(crate) log: Rc<Log>,
    pub(crate) reactor: Reactor,
}

impl Core {
    pub(crate) fn new(disk: &Disk) -> Self {
        Self::on(reactor(), disk)
    }

    pub(crate) fn with_clock(disk: &Disk, clock: &VirtualClock) -> Self {
        Self::on(with_virtual_clock(&Options::new(), clock).unwrap(), disk)
    }

    fn on(reactor: Reactor, disk: &Disk) -> Self {
        Self { channel: reactor.enter(|| disk.channel().unwrap()), log: Rc::default(), reactor }
    }

    /// Starts a request whose data is its tag.
    pub(crate) fn submit(&self, op: Op, lba: u64, blocks: u64, tag: u64) {
        self.reactor.enter(|| {
            let io = request(&self.channel, op, lba, blocks, tag as u8);
            self.log.submit(&self.channel, io, tag);
        });
    }
}

/// Says, past the harness's capture, that this machine lacks what a test is about.
pub(crate) fn say_unchecked(reason: &str) {
    let test = std::thread::current();
    let line = format!("{}: not checked, since {reason}\n", test.name().unwrap());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
