//! A layer that retries and transforms data, written on the public traits alone.

#![forbid(unsafe_code)]

use std::io;
use std::rc::Rc;

use bdev_core::{Bdev, BdevInfo, Channel, Disk, DiskChannel, Hook, Io, IoError, Op};
use dma_buffer::Pool;

use crate::rig::{BLOCK, BLOCKS, filled, gated, ram, reactor, read};

const KEY: u8 = 0x5a;
const RETRIES: u64 = 2;
/// The blocks at the start of the lower disk that the layer skips.
const HEADER: u64 = 4;

struct Xor(Disk);

impl Bdev for Xor {
    fn info(&self) -> BdevInfo {
        // It claims no zeroing and no compare, so the core turns those into writes and reads.
        let lower = self.0.info();
        let mut info = BdevInfo::new(lower.block_size, lower.blocks - HEADER);
        (info.fua, info.max_transfer_blocks) = (true, 8);
        info
    }

    fn open_channel(&self) -> io::Result<Box<dyn Channel>> {
        let retry = Rc::new(Retry(self.0.channel().map_err(io::Error::other)?));
        Ok(Box::new(XorChannel { retry, reserve: Pool::new(8192) }))
    }
}

struct XorChannel {
    retry: Rc<Retry>,
    reserve: Pool,
}

impl Channel for XorChannel {
    fn submit(&self, mut io: Io) {
        io.set_range(io.lba() + HEADER, io.blocks());
        if io.op() != Op::Write {
            return self.retry.submit(io, RETRIES);
        }
        let (retry, buf) = (self.retry.clone(), self.reserve.alloc(io.data_len()));
        let write = async move {
            let mut buf = buf.await.unwrap();
            io.copy_to(0, &mut buf);
            buf.iter_mut().for_each(|byte| *byte ^= KEY);
            let mut own = retry.0.io(Op::Write, io.lba(), io.blocks());
            own.set_fua(io.fua());
            own.push_buf(buf);
            let ticket = own.ticket();
            retry.submit(own, RETRIES);
            io.complete(ticket.await.0);
        };
        reactor_runtime::spawn(write).detach();
    }
}

struct Retry(DiskChannel);

impl Retry {
    fn submit(self: &Rc<Self>, mut io: Io, retries: u64) {
        io.on_completion(self.clone(), retries);
        self.0.submit(io);
    }
}

impl Hook for Retry {
    fn completed(self: Rc<Self>, mut io: Io, retries: u64, result: Result<(), IoError>) {
        if result == Err(IoError::TimedOut) && retries > 0 {
            return self.submit(io, retries - 1);
        }
        if result.is_ok() && io.op() == Op::Read {
            io.segments_mut().flatten().for_each(|byte| *byte ^= KEY);
        }
        io.complete(result);
    }
}

#[test]
fn a_layer_that_retries_and_transforms_data_needs_no_unsafe() {
    let bottom = ram();
    let (gate, lower) = gated(bottom.clone(), |_| {});
    let disk = Disk::new("xor", Xor(lower)).unwrap();
    let time_out = |count| (0..count).for_each(|_| gate.fail_next(IoError::TimedOut));
    reactor().block_on(async {
        let (channel, raw) = (disk.channel().unwrap(), bottom.channel().unwrap());
        time_out(RETRIES);
        let (result, buf) = channel.write(1, filled(40 * BLOCK, 3)).await;
        assert_eq!((result, &*buf), (Ok(()), &[3; 40 * BLOCK][..]));
        assert_eq!(read(&raw, 1 + HEADER, 40).await, [3 ^ KEY; 40 * BLOCK]);

        gate.take_seen();
        time_out(RETRIES);
        assert_eq!(read(&channel, 2, 1).await, [3; BLOCK]);
        assert_eq!(gate.take_seen(), [(Op::Read, 2 + HEADER, 1); 3]);
        assert_eq!(channel.compare(1, buf).await.0, Ok(()));

        assert_eq!(channel.write_zeroes(0, BLOCKS - HEADER).await, Ok(()));
        assert_eq!(read(&channel, 0, 20).await, [0; 20 * BLOCK]);
        assert_eq!(read(&raw, HEADER - 1, 2).await, [[0; BLOCK], [KEY; BLOCK]].concat());

        time_out(RETRIES + 1);
        assert_eq!(channel.write(0, filled(BLOCK, 1)).await.0, Err(IoError::TimedOut));
    });
}
