//! Two of Millrace's hosts that share the disks. No request of theirs may fail.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use bdev_core::{Disk, DiskChannel};
use dma_buffer::Buf;
use nvme_host::{Controller, Options};
use nvmf_tcp::HostOptions;
use reactor_runtime::{pool, time};
use rustix::net::{connect_unspec, getpeername};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};

use super::oracle::{BLOCK, Image, Oracle, Stamp, ZEROES, contents};
use super::server::{DISKS, eventually};
use crate::footprint::Process;
use crate::nvmf::support::{HOST, SUBSYSTEM};
use crate::tgt::address;

/// One namespace, through each host.
pub(super) struct Shared {
    pub(super) name: &'static str,
    pub(super) channels: [DiskChannel; 2],
    pub(super) oracle: RefCell<Oracle>,
}

pub(super) struct Hosts {
    controllers: [Controller; 2],
    pub(super) disks: Vec<Shared>,
    pub(super) ending: Cell<bool>,
    reads: Cell<u64>,
    writes: Cell<Stamp>,
}

/// Host `number` of `subsystem`. Odd ones use digests, and only host 1 uses the second listener.
pub(super) async fn connect(number: usize, subsystem: &str) -> Controller {
    let digests = number % 2 == 1;
    let wire = HostOptions::new().header_digest(digests).data_digest(digests);
    let options = Options::new().host_nqn(format!("{HOST}{number}")).connections(2);
    let connector = || nvmf_tcp::connector(address((number == 1).into()), &wire);
    let attempt = async || Controller::connect(connector(), subsystem, &options).await.ok();
    eventually("a host connects", attempt).await
}

pub(super) fn open(controller: &Controller, nsid: u32) -> DiskChannel {
    Disk::new("remote", controller.namespace(nsid).unwrap()).unwrap().channel().unwrap()
}

pub(super) fn size(channel: &DiskChannel) -> usize {
    channel.disk().info().blocks as usize
}

pub(super) async fn check(name: &str, channel: &DiskChannel, image: &Image, blocks: Range<usize>) {
    let data = read(name, channel, &blocks).await;
    image.check(blocks.start, &data).unwrap_or_else(|fault| panic!("{name}: {fault}"));
}

pub(super) async fn read(name: &str, channel: &DiskChannel, blocks: &Range<usize>) -> Buf {
    let mut buf = pool().alloc(blocks.len() * BLOCK).await.unwrap();
    buf.fill(0xdb);
    let (result, buf) = channel.read(blocks.start as u64, buf).await;
    result.unwrap_or_else(|error| panic!("{name}: reading {blocks:?}: {error}"));
    buf
}

pub(super) async fn write(name: &str, channel: &DiskChannel, blocks: &Range<usize>, stamp: Stamp) {
    let mut buf = pool().alloc(blocks.len() * BLOCK).await.unwrap();
    for (lba, block) in blocks.clone().zip(buf.chunks_mut(BLOCK)) {
        block.copy_from_slice(&contents(stamp, lba));
    }
    let (result, _) = channel.write(blocks.start as u64, buf).await;
    result.unwrap_or_else(|error| panic!("{name}: writing {blocks:?}: {error}"));
}

impl Hosts {
    pub(super) async fn connect() -> Self {
        let controllers = [connect(0, SUBSYSTEM).await, connect(1, SUBSYSTEM).await];
        let share = |(nsid, name)| {
            let channels = controllers.each_ref().map(|controller| open(controller, nsid));
            Shared { name, channels, oracle: Oracle::new().into() }
        };
        let disks = (1..).zip(DISKS).map(share).collect();
        Self { controllers, disks, ending: false.into(), reads: 0.into(), writes: 0.into() }
    }

    /// Blocks are checked before they are overwritten, so no later write hides a lost one.
    pub(super) async fn check_and_write(&self) {
        let disk = fastrand::choice(&self.disks).unwrap();
        let Shared { name, channels, oracle } = disk;
        let size = channels.iter().map(size).min().unwrap();
        let len = fastrand::choice([1, 1, 1, 1, 1, 2, 2, 3, 4, 4, 9, 32]).unwrap();
        // Half of them go to the first blocks, where a late write would soon land on a newer one.
        let first = fastrand::usize(..=if fastrand::bool() { 128 } else { size - len });
        let (blocks, host) = (first..first + len, || fastrand::choice(channels).unwrap());
        if !oracle.borrow_mut().claim(&blocks) {
            return time::sleep(Duration::from_millis(2)).await;
        }
        self.check(disk, host(), &blocks).await;

        let (lba, count, choice) = (first as u64, len as u64, fastrand::u8(..32));
        let stamp = self.writes.get() + 1;
        self.writes.set(stamp);
        if choice < 2 {
            oracle.borrow_mut().issue(&blocks, ZEROES);
        }
        let done = match choice {
            0 => host().write_zeroes(lba, count).await,
            // It may leave zeroes or what was there, and the write settles that.
            1 => host().unmap(lba, count).await,
            2 => host().flush().await,
            _ => Ok(()),
        };
        done.unwrap_or_else(|error| panic!("{name}: command {choice} on {blocks:?}: {error}"));
        if choice != 0 {
            oracle.borrow_mut().issue(&blocks, stamp);
            write(name, host(), &blocks, stamp).await;
        }
        oracle.borrow_mut().acknowledge(&blocks);
        oracle.borrow_mut().release(&blocks);
    }

    async fn check(&self, disk: &Shared, channel: &DiskChannel, blocks: &Range<usize>) {
        let data = read(disk.name, channel, blocks).await;
        let checked = disk.oracle.borrow().image.check(blocks.start, &data);
        checked.unwrap_or_else(|fault| panic!("{}: {fault}", disk.name));
        self.reads.update(|reads| reads + 1);
    }

    /// Checks every block, and says how many there are.
    pub(super) async fn read_back(&self) -> usize {
        for disk in &self.disks {
            let size = size(&disk.channels[0]);
            for first in (0..size).step_by(256) {
                self.check(disk, &disk.channels[0], &(first..size.min(first + 256))).await;
            }
        }
        self.disks.iter().map(|disk| size(&disk.channels[0])).sum()
    }

    pub(super) fn tally(&self) -> String {
        format!("{} writes and {} reads", self.writes.get(), self.reads.get())
    }

    pub(super) async fn disconnect(&self) {
        for controller in &self.controllers {
            controller.shutdown().await;
        }
    }
}

/// Aborts one of this process's connections to the target, so that both ends see a reset. Says
/// whether there was one.
pub(super) fn reset_a_connection() -> bool {
    let own = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    let copy = |number| pidfd_getfd(&own, number, PidfdGetfdFlags::empty()).ok();
    let mut sockets = Vec::from_iter(Process::own().descriptors().into_iter().filter_map(copy));
    sockets.retain(|socket| {
        let peer = getpeername(socket).ok().flatten().and_then(|peer| peer.try_into().ok());
        peer.is_some_and(|peer: SocketAddr| peer.ip() == address(0).ip())
    });
    fastrand::choice(sockets).is_some_and(|socket| connect_unspec(socket).is_ok())
}
