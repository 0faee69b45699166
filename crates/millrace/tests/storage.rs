//! Disks from another executor.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_lite::future::{block_on, poll_once};
use millrace::bdev::{Bdev, Channel, Io, Op};
use millrace::reactor::{Options, Placement, Runtime};
use millrace::{AsyncDisk, BdevInfo, Buf, Disk, IoError, Pool, Storage};

async fn filled(disk: &AsyncDisk, len: usize, byte: u8) -> Buf {
    let mut buf = disk.alloc(len).await.unwrap();
    buf.fill(byte);
    buf
}

/// Holds writes until a flush, and panics at a write zeroes.
struct Holding;

#[derive(Default)]
struct HoldingChannel(RefCell<Vec<Io>>);

impl Bdev for Holding {
    fn info(&self) -> BdevInfo {
        let mut info = BdevInfo::new(4096, 16);
        info.write_zeroes = true;
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        Ok(Box::<HoldingChannel>::default())
    }
}

impl Channel for HoldingChannel {
    fn submit(&self, io: Io) {
        match io.op() {
            Op::Write => return self.0.borrow_mut().push(io),
            Op::Flush => self.0.take().into_iter().for_each(|held| held.complete(Ok(()))),
            Op::WriteZeroes => panic!("a driver's bug"),
            _ => {}
        }
        io.complete(Ok(()));
    }
}

#[tokio::test]
async fn every_operation_works_on_a_file_and_close_releases_it() {
    let dir = tempfile::tempdir().unwrap();
    let spelling = format!("{}/disk.img?size=1M&block_size=4k", dir.path().display());
    let storage = Storage::start().unwrap();
    let disk = storage.open(&spelling).await.unwrap();

    let (result, buf) = disk.write(2, filled(&disk, 8192, 7).await).await;
    assert_eq!(result, Ok(()));
    let (result, buf) = disk.compare(2, buf).await;
    assert_eq!(result, Ok(()));
    disk.write_zeroes(3, 1).await.unwrap();
    let (result, buf) = disk.compare(2, buf).await;
    assert_eq!(result, Err(IoError::Miscompare));
    let (result, buf) = disk.read(2, buf).await;
    assert_eq!((result, &*buf), (Ok(()), [[7; 4096], [0; 4096]].as_flattened()));
    disk.flush().await.unwrap();

    // Neither dropping a request nor closing at once loses it.
    drop(disk.write(9, buf));
    disk.close().await.unwrap();
    assert_eq!(disk.flush().await, Err(IoError::Removed));
    assert_eq!(disk.close().await, Err(IoError::Removed));
    let again = storage.open(&spelling).await.unwrap();
    assert_eq!(again.read_to_vec(9, 4096).await.unwrap(), [7; 4096]);
}

#[tokio::test]
async fn a_failed_request_hands_its_buffer_back() {
    let disk = Storage::start().unwrap().open("malloc:64k").await.unwrap();
    for (lba, len, error) in [(16, 4096, IoError::OutOfRange), (0, 5000, IoError::InvalidLength)] {
        let (result, buf) = disk.write(lba, filled(&disk, len, 7).await).await;
        assert_eq!((result, buf.to_vec()), (Err(error), vec![7; len]));
    }
    disk.close().await.unwrap();
    let (result, buf) = disk.read(0, filled(&disk, 4096, 7).await).await;
    assert_eq!((result, buf.to_vec()), (Err(IoError::Removed), vec![7; 4096]));
}

#[tokio::test]
async fn a_wrong_spelling_names_the_disk() {
    let error = Storage::start().unwrap().open("maloc:1G").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().starts_with("cannot open disk \"maloc:1G\": "), "{error}");
}

#[tokio::test]
async fn slices_larger_than_the_pool_are_copied_in_steps_or_not_at_all() {
    let options = Options::new().pool(Pool::new(64 << 10));
    let storage = Storage::with_runtime(Runtime::start(&Placement::Unpinned(1), &options).unwrap());
    let disk = storage.open("malloc:1M").await.unwrap();
    let mut data = vec![0; 300 << 10];
    fastrand::Rng::with_seed(1).fill(&mut data);

    assert_eq!(disk.write_from(200, &data).await, Err(IoError::OutOfRange));
    assert_eq!(disk.write_from(0, &data[1..]).await, Err(IoError::InvalidLength));
    assert_eq!(disk.read_to_vec(0, 1 << 60).await, Err(IoError::OutOfRange));
    assert_eq!(disk.disk().stats().of(Op::Write).requests, 0);

    disk.write_from(5, &data).await.unwrap();
    assert!(disk.read_to_vec(5, data.len()).await.unwrap() == data);
    disk.unmap(5, 1).await.unwrap();
    assert_eq!(disk.read_to_vec(5, 4096).await.unwrap(), [0; 4096]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn many_tasks_over_two_reactors_each_get_their_own_replies() {
    let runtime = Arc::new(Runtime::start(&Placement::Unpinned(2), &Options::new()).unwrap());
    let disk = Storage::with_runtime(runtime).open("malloc:1M").await.unwrap();
    let mut tasks = tokio::task::JoinSet::new();
    for lba in 0..64 {
        let disk = disk.clone();
        tasks.spawn(async move {
            for round in 0..50 {
                let data = [lba as u8 + round; 4096];
                drop(disk.flush());
                disk.write_from(lba, &data).await.unwrap();
                assert_eq!(disk.read_to_vec(lba, 4096).await.unwrap(), data);
            }
        });
    }
    tasks.join_all().await;
    disk.close().await.unwrap();
    assert_eq!(disk.disk().stats().of(Op::Flush).requests, 64 * 50 + 1);
}

#[test]
fn a_dropped_or_forgotten_future_never_frees_a_buffer_in_use() {
    let storage = Storage::start().unwrap();
    let disk = block_on(storage.adopt(Disk::new("holding", Holding).unwrap())).unwrap();
    let pool = Pool::new(8192);
    let [mut dropped, mut forgotten] =
        [0, 1].map(|lba| Box::pin(disk.write(lba, pool.try_alloc(4096).unwrap())));
    assert!(block_on(poll_once(&mut dropped)).is_none());
    assert!(block_on(poll_once(&mut forgotten)).is_none());
    drop(dropped);
    std::mem::forget(forgotten);

    // One thread's requests reach the disk in order, so it now holds both writes.
    block_on(disk.read_to_vec(0, 4096)).unwrap();
    assert_eq!(pool.usage().in_use, 8192);
    block_on(disk.flush()).unwrap();
    assert_eq!(pool.usage().in_use, 4096, "the dropped one is recycled, and the other leaks");
}

#[test]
fn a_request_keeps_the_reactor_running() {
    let disk = block_on(Storage::start().unwrap().open("null:1M")).unwrap();
    let read = disk.read(0, block_on(filled(&disk, 4096, 7)));
    drop(disk);
    let (result, buf) = block_on(read);
    assert_eq!((result, buf.to_vec()), (Ok(()), vec![0; 4096]));
}

#[tokio::test]
async fn a_panic_on_the_reactor_leaves_nobody_waiting() {
    let storage = Storage::start().unwrap();
    let disk = storage.adopt(Disk::new("holding", Holding).unwrap()).await.unwrap();
    assert!(tokio::spawn(disk.write_zeroes(0, 1)).await.unwrap_err().is_panic());
    assert_eq!(disk.flush().await, Err(IoError::Removed));
}

#[test]
fn a_steady_stream_of_requests_allocates_nothing_for_each() {
    const REQUESTS: u64 = 2000;
    let disk = block_on(Storage::start().unwrap().open("null:1M")).unwrap();
    let mut buf = Some(block_on(filled(&disk, 4096, 0)));
    let counted = allocation_counter::measure(|| {
        for _ in 0..REQUESTS {
            buf = Some(block_on(disk.read(0, buf.take().unwrap())).1);
        }
    });
    // The reactor's mailbox grows by a block for every 31 wake-ups.
    assert!(counted.count_total < REQUESTS / 20, "{counted:?}");
}
