//! Making a new array.

use std::sync::Arc;

use bdev_core::Disk;
use uuid::Uuid;
use zerocopy::FromZeros;

use super::Array;
use super::members::{check_fit, rows_of};
use crate::error::Error;
use crate::examine::{check_unused, inspect, zero};
use crate::format::{MAX_NAME, Slot, Standing, Superblock};
use crate::layout::Layout;
use crate::options::{CreateOptions, Level};
use crate::port::Port;
use crate::shared::{Seat, Shared};

impl Array {
    /// Makes an array of `members`, in that order, with the current reactor as its home.
    ///
    /// When this returns the superblocks are stored and the array can be used. Copies and parity are
    /// made to agree in the background, and whatever is written is protected at once.
    ///
    /// A member with a file system, a partition table or a volume manager's metadata is refused,
    /// unless that is [forced](CreateOptions::force). An array with no superblock is made again at
    /// each start, so it refuses only Millrace's own metadata.
    pub async fn create(
        name: &str,
        members: &[Disk],
        options: &CreateOptions,
    ) -> Result<Self, Error> {
        let superblock = plan(name, members, options)?;
        let layout = superblock.layout;
        let seats = members.iter().map(|disk| Seat::claim(disk, name));
        let seats = seats.collect::<Result<_, _>>()?;
        for disk in members.iter().filter(|_| !options.force) {
            inspect(disk).await?.check_blank(disk)?;
            if options.superblock {
                check_unused(disk).await?;
            }
        }
        let shared = Arc::new(Shared::new(superblock, seats, options.pace));
        let port = Port::of(&shared)?;
        if options.superblock {
            for disk in members {
                zero(&disk.channel()?, 0, layout.data_offset).await?;
            }
            (0..shared.intent.len()).for_each(|region| shared.intent.suspect(region));
            shared.state().resync = shared.intent.next_suspect(0);
            port.store_marks().await.map_err(|cause| shared.error(cause))?;
            port.store_changes().await.map_err(|cause| shared.error(cause))?;
        } else if layout.level == Level::Mirror {
            tracing::warn!(
                "mirror {name:?} has no superblock, so after a restart it cannot spot a stale member"
            );
        }
        Self::start(port)
    }
}

fn plan(name: &str, members: &[Disk], options: &CreateOptions) -> Result<Superblock, Error> {
    let invalid = |reason: String| Error::Invalid { array: name.into(), reason };
    if name.is_empty() || name.len() > MAX_NAME || name.contains('\0') {
        return Err(invalid(format!("a name has 1 to {MAX_NAME} bytes, and none of them zero")));
    }
    if options.uuid.is_some_and(|uuid| uuid.is_nil()) {
        return Err(invalid("hosts take a UUID of all zeroes as none".into()));
    }
    let sizes: Vec<u64> = members.iter().map(|disk| disk.info().blocks).collect();
    let block_size = members.first().map_or(512, |disk| disk.info().block_size);
    let smallest = sizes.iter().copied().min().unwrap_or(0);
    let layout = Layout::plan(options, members.len(), block_size, smallest).map_err(invalid)?;
    for (index, disk) in members.iter().enumerate() {
        if members[..index].iter().any(|earlier| earlier.identity() == disk.identity()) {
            return Err(Error::unsuitable(disk, "is given twice"));
        }
        if options.superblock && disk.info().read_only {
            return Err(Error::unsuitable(disk, "is read-only"));
        }
        check_fit(disk, &layout, layout.strip.max(1))?;
    }
    let slots = rows_of(&layout, &sizes).into_iter().map(|rows| {
        layout.check_rows(rows).map_err(invalid)?;
        Ok(Slot::new(Standing::InSync, rows))
    });
    Ok(Superblock {
        name: name.into(),
        // With nowhere to keep one, the block layer picks it, and knows that it will not last.
        uuid: options.uuid.or(options.superblock.then(Uuid::new_v4)).unwrap_or_default(),
        origin: Uuid::new_v4(),
        layout,
        generation: 0,
        floor: 0,
        extensions: Box::new(FromZeros::new_zeroed()),
        slots: slots.collect::<Result<_, Error>>()?,
    })
}
