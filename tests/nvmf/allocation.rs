//! The heap stays out of the I/O path.

use bdev_core::{Disk, MallocDisk};

use crate::support::rig::BLOCKS;
use crate::support::*;

#[test]
fn steady_reads_and_writes_allocate_nothing() {
    for (format, flow_control) in [(Format::PLAIN, false), (Format::DIGESTS, true)] {
        // Not behind the gate, which keeps a record of each request.
        let (rig, ram) = (Rig::with(2, 64 * MIB), MallocDisk::new(BLOCK as u32, BLOCKS).unwrap());
        rig.subsystem.add_namespace(&Disk::new("ram", ram).unwrap()).unwrap();
        let (_admin, mut io) = rig.associate(format, Connect { flow_control, ..Connect::ADMIN });
        let data = pattern(1, 40 * KIB);
        let commands = [
            Cmd::write(0, &data[..4096]),
            Cmd::write(0, &data[..4096]).by_r2t(),
            Cmd::write(0, &data),
            Cmd::read(0, 4096),
            Cmd::read(0, data.len()),
        ];
        let mut run = |depth| {
            for command in &commands {
                let cids: Vec<_> = (0..depth).map(|_| io.submit(command.clone().nsid(2))).collect();
                cids.into_iter().for_each(|cid| assert_eq!(io.reply(cid).status, SUCCESS));
            }
            // The stall check comes round too.
            rig.pass(secs(3));
        };
        // Deeper than what follows, so that no way of batching that needs more room.
        (0..3).for_each(|_| run(32));
        assert_ne!(rig.allocations.take(), 0, "the count must see the reactors");
        (0..10).for_each(|_| run(4));
        assert_eq!(rig.allocations.get(), 0, "{format:?}");
    }
}
