//! Recognising what a disk holds, before something overwrites it.
//!
//! Only magic numbers are checked, with no checksums: a damaged volume is still worth a warning,
//! and a false alarm costs only a `--force`.

use std::fmt;

use dma_buffer::{Buf, Pool};

use crate::channel::DiskChannel;
use crate::error::IoError;
use crate::info::BdevInfo;

const KIB: u64 = 1024;
const MAX_BLOCK: usize = 64 << 10;
const MD: &[u8] = &0xa92b_4efc_u32.to_le_bytes();
const MD_BIG_ENDIAN: &[u8] = &0xa92b_4efc_u32.to_be_bytes();
const ZFS_LABEL: u64 = 256 * KIB;
/// A label's name-value list starts with `version`: the name's length, then the name.
const ZFS: &[u8] = b"\0\0\0\x07version\0";
const ZFS_IN_LABEL: u64 = 16 * KIB + 20;

/// Each of Millrace's stored formats starts with these bytes, at the start of the disk.
const MILLRACE: &[u8] = b"MILLRACE";
const STORE: &[u8] = b"MILLRACELVOLSTOR";
const ARRAY: &[u8] = b"MILLRACERAID";

#[derive(Clone, Copy)]
enum At {
    Start(u64),
    /// This far before the end, once that is rounded down to a multiple of `unit`.
    End {
        unit: u64,
        back: u64,
    },
}
use At::{End, Start};

const fn zfs_end(labels_back: u64) -> At {
    End { unit: ZFS_LABEL, back: labels_back * ZFS_LABEL - ZFS_IN_LABEL }
}

/// The first match wins, so containers come before what they may contain, and short magics last.
#[rustfmt::skip]
const SIGNATURES: &[(&str, &[u8], &[At])] = &[
    ("a Millrace volume store", STORE, &[Start(0)]),
    ("a member of a Millrace array", ARRAY, &[Start(0)]),
    ("Millrace's metadata", MILLRACE, &[Start(0)]),
    ("an SPDK blobstore (SPDKBLOB), whose volumes must be copied over", b"SPDKBLOB", &[Start(0)]),
    ("a member of an SPDK array (SPDKRAID), whose volumes must be copied over", b"SPDKRAID", &[Start(0)]),
    // Superblock versions 1.1, 1.2, 1.0 and 0.90.
    ("a member of a Linux md array", MD,
        &[Start(0), Start(4 * KIB), End { unit: 4 * KIB, back: 8 * KIB }, End { unit: 64 * KIB, back: 64 * KIB }]),
    ("a member of a Linux md array", MD_BIG_ENDIAN, &[End { unit: 64 * KIB, back: 64 * KIB }]),
    ("an LVM physical volume", b"LVM2 001", &[Start(0x18), Start(0x218), Start(0x418), Start(0x618)]),
    ("a LUKS encrypted volume", b"LUKS\xba\xbe", &[Start(0)]),
    // LUKS2's second header follows the first, which has one of these sizes.
    ("a LUKS encrypted volume", b"SKUL\xba\xbe",
        &[Start(16 * KIB), Start(32 * KIB), Start(64 * KIB), Start(128 * KIB), Start(256 * KIB),
          Start(512 * KIB), Start(1024 * KIB), Start(2048 * KIB), Start(4096 * KIB)]),
    ("a Ceph BlueStore device", b"bluestore block device", &[Start(0)]),
    ("a member of a ZFS pool", ZFS, &[Start(ZFS_IN_LABEL), Start(ZFS_LABEL + ZFS_IN_LABEL), zfs_end(2), zfs_end(1)]),
    ("a VMFS volume", b"\x0d\xd0\x01\xc0", &[Start(1024 * KIB)]),
    ("a VMFS file system", b"\x5e\xf1\xab\x2f", &[Start(2048 * KIB)]),
    ("a bcache or bcachefs device", b"\xc6\x85\x73\xf6", &[Start(4 * KIB + 24)]),
    // The second block and the last, for blocks of 512 and of 4,096 bytes.
    ("a GPT partition table", b"EFI PART",
        &[Start(512), Start(4 * KIB), End { unit: 512, back: 512 }, End { unit: 4 * KIB, back: 4 * KIB }]),
    ("an XFS file system", b"XFSB", &[Start(0)]),
    ("a Btrfs file system", b"_BHRfS_M", &[Start(64 * KIB + 0x40)]),
    ("an F2FS file system", b"\x10\x20\xf5\xf2", &[Start(KIB)]),
    ("an EROFS file system", b"\xe2\xe1\xf5\xe0", &[Start(KIB)]),
    ("a SquashFS file system", b"hsqs", &[Start(0)]),
    ("an ISO 9660 file system", b"CD001", &[Start(32 * KIB + 1)]),
    ("a JFS file system", b"JFS1", &[Start(32 * KIB)]),
    ("a ReiserFS file system", b"ReIsEr", &[Start(8 * KIB + 0x34), Start(64 * KIB), Start(64 * KIB + 0x34)]),
    ("a GFS2 file system", b"\x01\x16\x19\x70", &[Start(64 * KIB)]),
    ("an OCFS2 file system", b"OCFSV2", &[Start(KIB), Start(2 * KIB), Start(4 * KIB), Start(8 * KIB)]),
    ("an APFS container", b"NXSB", &[Start(32)]),
    ("an NTFS file system", b"NTFS    ", &[Start(3)]),
    ("a ReFS file system", b"\0\0\0ReFS\0", &[Start(0)]),
    ("an exFAT file system", b"EXFAT   ", &[Start(3)]),
    ("a FAT file system", b"FAT32   ", &[Start(0x52)]),
    ("a FAT file system", b"FAT1", &[Start(0x36)]),
    // It ends the first page, whatever size that has.
    ("a swap area", b"SWAPSPACE2", &[Start(0xff6), Start(0x1ff6), Start(0x3ff6), Start(0x7ff6), Start(0xfff6)]),
    ("an ext2, ext3 or ext4 file system", b"\x53\xef", &[Start(KIB + 0x38)]),
    ("an MBR partition table or boot sector", b"\x55\xaa", &[Start(510)]),
    // Second superblocks, which count only if nothing else has taken the disk since.
    ("a damaged Millrace volume store", STORE, &[Start(32 * KIB)]),
    ("a damaged member of a Millrace array", ARRAY, &[Start(64 * KIB)]),
];

/// What the probe recognised. It displays as a phrase that can follow "the disk holds".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    what: &'static str,
    magic: &'static [u8],
    offset: u64,
}

impl Found {
    /// Whether it is one of Millrace's own formats, of this release or another.
    pub fn is_millraces(&self) -> bool {
        self.magic.starts_with(MILLRACE)
    }
}

impl fmt::Display for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (its signature is at byte {})", self.what, self.offset)
    }
}

/// Looks for a partition table, a file system or a volume manager's metadata. It only reads, and a
/// disk that cannot be read is an error, not an empty disk.
pub async fn probe(channel: &DiskChannel) -> Result<Option<Found>, IoError> {
    probe_through(&channel.disk().info(), |lba, buf| channel.read(lba, buf)).await
}

/// As [`probe`], for whatever `read` can get a block from.
pub async fn probe_through<F: Future<Output = (Result<(), IoError>, Buf)>>(
    info: &BdevInfo,
    read: impl Fn(u64, Buf) -> F,
) -> Result<Option<Found>, IoError> {
    let (size, block_size) = (info.size(), u64::from(info.block_size));
    // Its own pool, so that it neither waits for nor depends on the caller's budget.
    let buf = Pool::new(MAX_BLOCK).try_alloc(block_size as usize);
    let mut buf = buf.map_err(|_| IoError::Os(libc::ENOMEM))?;
    let mut held = None;
    for &(what, magic, places) in SIGNATURES {
        for offset in places.iter().filter_map(|at| at.offset(size)) {
            let lba = offset / block_size;
            if held != Some(lba) {
                let result;
                (result, buf) = read(lba, buf).await;
                result?;
                held = Some(lba);
            }
            if buf[(offset % block_size) as usize..].starts_with(magic) {
                return Ok(Some(Found { what, magic, offset }));
            }
        }
    }
    Ok(None)
}

impl At {
    fn offset(self, size: u64) -> Option<u64> {
        match self {
            Start(offset) => (offset < size).then_some(offset),
            End { unit, back } => (size / unit * unit).checked_sub(back),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_signature_crosses_the_end_of_a_block() {
        for &(what, magic, places) in SIGNATURES {
            for at in places {
                assert!(at.offset(1 << 30).unwrap() % 512 + magic.len() as u64 <= 512, "{what}");
            }
        }
    }
}
