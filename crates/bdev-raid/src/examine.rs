//! Reading and erasing the superblock of a disk that no array is using.

use bdev_core::internal::probe;
use bdev_core::{Disk, DiskChannel, IoError};
use dma_buffer::{Buf, Pool};
use uuid::Uuid;

use crate::error::Error;
use crate::format::{BITMAP_START, Flaw, PAGE, SUPERBLOCK_STARTS, Superblock};
use crate::options::Level;
use crate::port::NO_MEMORY;

/// What a disk says of the array that it belongs to. It may be out of date.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// The array's UUID, by which to gather its members.
    pub uuid: Uuid,
    /// The array's name.
    pub name: String,
    /// The array's level.
    pub level: Level,
    /// How many slots the array has.
    pub slots: usize,
    /// This disk's slot.
    pub slot: usize,
    /// The last generation that this disk stored.
    pub generation: u64,
}

/// Says which array `disk` is a member of, if any. It only reads, on the current reactor.
pub async fn examine(disk: &Disk) -> Result<Option<Membership>, Error> {
    let Contents::Member(Label { superblock, slot, .. }) = inspect(disk).await? else {
        return Ok(None);
    };
    let Superblock { uuid, name, layout, generation, .. } = superblock;
    Ok(Some(Membership {
        uuid,
        name,
        level: layout.level,
        slots: layout.members,
        slot,
        generation,
    }))
}

/// Makes `disk`, which nobody may have claimed, forget the array that it was a member of. Says
/// whether it was one. It runs on the current reactor, and leaves damaged or newer metadata alone.
pub async fn erase_superblock(disk: &Disk) -> Result<bool, Error> {
    let _claim = disk.claim("the erasure of its superblock")?;
    let Contents::Member(label) = inspect(disk).await? else { return Ok(false) };
    if let bits @ 1.. = label.superblock.read_only_features() {
        let what = format!("read-only features {bits:#x}");
        return Err(Error::Newer { disk: disk.name().into(), what });
    }
    let channel = disk.channel()?;
    let block = u64::from(channel.block_size());
    // The second copy goes first, since without the first it would look like damage.
    let second = SUPERBLOCK_STARTS[1] / block;
    zero(&channel, second, BITMAP_START / block - second).await?;
    zero(&channel, 0, second).await?;
    Ok(true)
}

/// Durably zeroes some blocks of a disk.
pub(crate) async fn zero(channel: &DiskChannel, lba: u64, blocks: u64) -> Result<(), Error> {
    let zeroed = async {
        channel.write_zeroes(lba, blocks).await?;
        channel.flush().await
    };
    zeroed.await.map_err(|cause| Error::Io { disk: channel.disk().name().into(), cause })
}

pub(crate) enum Contents {
    Blank,
    /// Another of Millrace's formats.
    Foreign,
    Member(Label),
}

/// The newer of a member's superblocks.
pub(crate) struct Label {
    pub(crate) superblock: Superblock,
    pub(crate) slot: usize,
    pub(crate) copy: usize,
}

impl Label {
    pub(crate) fn token(&self) -> Uuid {
        self.superblock.slots[self.slot].token
    }
}

impl Contents {
    /// Refuses to go on unless `disk`, which has these contents, is blank.
    pub(crate) fn check_blank(&self, disk: &Disk) -> Result<(), Error> {
        let what = match self {
            Self::Blank => return Ok(()),
            Self::Foreign => "Millrace's metadata".into(),
            Self::Member(label) => format!("a member of array {:?}", label.superblock.name),
        };
        Err(Error::Occupied { disk: disk.name().into(), what })
    }
}

/// Refuses a disk that has a file system, a partition table or a volume manager's metadata.
pub(crate) async fn check_unused(disk: &Disk) -> Result<(), Error> {
    let name = || disk.name().into();
    match probe(&disk.channel()?).await {
        Ok(None) => Ok(()),
        Ok(Some(found)) => Err(Error::Occupied { disk: name(), what: found.to_string() }),
        Err(cause) => Err(Error::Io { disk: name(), cause }),
    }
}

/// Reads the page at byte `start`.
pub(crate) async fn read_page(channel: &DiskChannel, start: u64) -> Result<Buf, IoError> {
    let block = channel.block_size() as usize;
    let buf = Pool::new(block.max(PAGE)).try_alloc(block.max(PAGE)).map_err(|_| NO_MEMORY)?;
    let (result, buf) = channel.read(start / block as u64, buf).await;
    result.map(|()| buf)
}

pub(crate) async fn inspect(disk: &Disk) -> Result<Contents, Error> {
    let channel = disk.channel()?;
    let mut copies = Vec::new();
    for start in SUPERBLOCK_STARTS {
        copies.push(match read_page(&channel, start).await {
            Ok(page) => Ok(Superblock::decode(&page)),
            Err(IoError::OutOfRange) => Ok(Err(Flaw::Blank)),
            Err(cause) => Err(cause),
        });
    }
    let disk = disk.name().into();
    match &copies[..] {
        [Ok(Err(Flaw::Foreign)), _] => return Ok(Contents::Foreign),
        // Whatever has replaced the first copy may have been meant, and must not be overwritten.
        [Ok(Err(Flaw::Blank)), Ok(Ok(_))] => {
            return Err(Error::Damaged { disk, reason: "only its second copy is left".into() });
        }
        [Ok(Err(Flaw::Blank)), _] => return Ok(Contents::Blank),
        [Ok(Err(Flaw::Newer(what))), _] | [_, Ok(Err(Flaw::Newer(what)))] => {
            return Err(Error::Newer { disk, what: what.clone() });
        }
        [Ok(Ok(_)), _] | [_, Ok(Ok(_))] => {}
        [Ok(Err(Flaw::Damaged(reason))), _] => {
            return Err(Error::Damaged { disk, reason: reason.clone() });
        }
        [Err(cause), _] => return Err(Error::Io { disk, cause: *cause }),
        _ => unreachable!("there are two copies"),
    }
    let labels = copies.into_iter().enumerate().filter_map(|(copy, read)| {
        let (superblock, slot) = read.ok()?.ok()?;
        Some(Label { superblock, slot, copy })
    });
    Ok(labels
        .max_by_key(|label| label.superblock.generation)
        .map_or(Contents::Blank, Contents::Member))
}
