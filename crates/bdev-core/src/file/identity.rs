//! The UUID of a file or block device. **This is a stored format**: hosts remember the result, and
//! refuse a namespace that returns under another.
//!
//! It is the version 5 UUID, in [`NAMESPACE`], of a list of fields. Each field is its name, `=`,
//! the length of its value, `:`, the value and a newline. Numbers are decimal.
//!
//! A file has these, and no identity if its file system keeps no birth time:
//!
//! | Field | Value | When |
//! |---|---|---|
//! | `inode` | its number | always |
//! | `born` | its birth time in nanoseconds since 1970 | always |
//! | `generation` | `FS_IOC_GETVERSION`, which parts files that get one inode in one clock tick | ext4, XFS, Btrfs |
//! | `fsid` | `f_fsid`, which parts snapshots; elsewhere it may be a device number | ext4, Btrfs, ZFS |
//! | `machine` | `/etc/machine-id`, which parts clones of a machine | it exists, and the file system is not one that machines share |
//!
//! A device has these, and no identity without the first:
//!
//! | Field | Value | When |
//! |---|---|---|
//! | `dm`, `md`, `wwid` or `serial` | the first of [`SOURCES`] that the whole disk has, trimmed | always |
//! | `start` | its first 512-byte sector | it is a partition |
//! | `machine` | as above | the name is a serial, or a WWID made from one, which hypervisors repeat |

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::fs::{AtFlags, StatxFlags, fstatfs, fstatvfs, statx};
use uuid::{Uuid, uuid};

use super::open::Kind;
use super::sysfs::{Sysfs, read_if_there};
use crate::info::Identity;

const NAMESPACE: Uuid = uuid!("6f1d3c0a-8b57-4e92-a4c6-51d9e07b2f38");

/// Field names, and the sysfs attributes that they come from.
const SOURCES: [(&str, &str); 5] = [
    ("dm", "dm/uuid"),
    ("md", "md/uuid"),
    ("wwid", "wwid"),
    ("wwid", "device/wwid"),
    ("serial", "serial"),
];
/// The kinds of WWID that are unique in the world.
const GLOBAL_WWIDS: [&[u8]; 3] = [b"naa.", b"eui.", b"uuid."];

const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;
const BTRFS: u32 = 0x9123_683e;
const ZFS: u32 = 0x2fc1_2fc1;
/// NFS, CIFS, SMB2, CephFS, GFS2, OCFS2, Lustre, GPFS and FUSE.
const CLUSTERED: [u32; 9] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x00c3_6400,
    0x0116_1970,
    0x7461_636f,
    0x0bd0_0bd0,
    0x4750_4653,
    0x6573_5546,
];

pub(super) fn of(file: &File, kind: Kind) -> io::Result<Option<Identity>> {
    let machine = read_if_there("/etc/machine-id")?.unwrap_or_default();
    let uuid = match kind {
        Kind::File => Inode::of(file).map(|inode| inode.uuid(&machine)),
        Kind::Device => device_uuid(&Sysfs::of(file)?, &machine)?,
    };
    Ok(uuid.map(Identity::new))
}

#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    /// An empty value adds nothing.
    fn add(&mut self, name: &str, value: impl AsRef<[u8]>) {
        let value = value.as_ref();
        if !value.is_empty() {
            self.0.extend([format!("{name}={}:", value.len()).as_bytes(), value, b"\n"].concat());
        }
    }

    fn uuid(&self) -> Uuid {
        Uuid::new_v5(&NAMESPACE, &self.0)
    }
}

struct Inode {
    magic: u32,
    number: u64,
    born: i128,
    generation: Option<u32>,
    fsid: u64,
}

impl Inode {
    fn of(file: &File) -> Option<Self> {
        let wanted = StatxFlags::INO | StatxFlags::BTIME;
        let stat = statx(file, "", AtFlags::EMPTY_PATH, wanted).ok()?;
        let born =
            i128::from(stat.stx_btime.tv_sec) * 1_000_000_000 + i128::from(stat.stx_btime.tv_nsec);
        if stat.stx_mask & wanted.bits() != wanted.bits() || born == 0 {
            return None;
        }
        let magic = fstatfs(file).ok()?.f_type as u32;
        let generation = match magic {
            EXT4 | XFS | BTRFS => Some(generation(file)?),
            _ => None,
        };
        let fsid = fstatvfs(file).ok()?.f_fsid;
        Some(Self { magic, number: stat.stx_ino, born, generation, fsid })
    }

    fn uuid(&self, machine: &[u8]) -> Uuid {
        let mut fields = Fields::default();
        fields.add("inode", self.number.to_string());
        fields.add("born", self.born.to_string());
        if let Some(generation) = self.generation {
            fields.add("generation", generation.to_string());
        }
        if matches!(self.magic, EXT4 | BTRFS | ZFS) {
            fields.add("fsid", self.fsid.to_string());
        }
        if !CLUSTERED.contains(&self.magic) {
            fields.add("machine", machine);
        }
        fields.uuid()
    }
}

fn generation(file: &File) -> Option<u32> {
    let mut words = [0u32; 2];
    // SAFETY: the request is declared to write a `long`, for which there is room. It writes an `int`.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &raw mut words) };
    (status == 0).then_some(words[0])
}

fn device_uuid(device: &Sysfs, machine: &[u8]) -> io::Result<Option<Uuid>> {
    let whole = device.whole();
    let found = SOURCES.into_iter().find_map(|(name, attribute)| {
        let value = whole.bytes(attribute).map(|value| value.filter(|value| !is_blank(value)));
        Some((name, value.transpose()?))
    });
    let Some((name, value)) = found else { return Ok(None) };
    let value = value?;
    let mut fields = Fields::default();
    fields.add(name, &value);
    if device.is_partition() {
        let Some(start) = device.bytes("start")? else { return Ok(None) };
        fields.add("start", start);
    }
    let is_global = GLOBAL_WWIDS.iter().any(|kind| value.starts_with(kind));
    if name == "serial" || name == "wwid" && !is_global {
        fields.add("machine", machine);
    }
    Ok(Some(fields.uuid()))
}

/// Whether it is empty, or the zeroes that stand in for a name.
fn is_blank(value: &[u8]) -> bool {
    let digits = GLOBAL_WWIDS.iter().find_map(|kind| value.strip_prefix(*kind)).unwrap_or(value);
    digits.iter().all(|byte| b"0-: \0".contains(byte))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MACHINE: &[u8] = b"0123456789abcdef0123456789abcdef";

    /// The UUID of `device` in a sysfs that has only `attributes`.
    fn device(device: &str, attributes: &[(&str, &str)]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        for (name, value) in attributes {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{value}\n")).unwrap();
        }
        device_uuid(&Sysfs(root.path().join(device)), MACHINE).unwrap().map(|uuid| uuid.to_string())
    }

    #[test]
    fn a_files_uuid_never_changes() {
        let uuid = |magic, generation| {
            let born = 1_700_000_000_000_000_123;
            Inode { magic, number: 12, born, generation, fsid: 99 }.uuid(MACHINE).to_string()
        };
        assert_eq!(uuid(EXT4, Some(7)), "e272766f-0787-5e95-96ce-1be9f9dccddd");
        assert_eq!(uuid(XFS, Some(7)), "a33bc1df-edc9-591c-965f-92158681127a");
        assert_eq!(uuid(0x9123_683e, Some(7)), uuid(EXT4, Some(7)));
        assert_eq!(uuid(0x2fc1_2fc1, None), "8ef4b2d1-9833-59b0-8c3e-8e2b0e5915bd");
        assert_eq!(uuid(0x0102_1994, None), "391a5e9a-46bc-5652-a2f6-bd17ad557bbf");
        let network = [0x6969, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x6573_5546];
        for magic in network.into_iter().chain([0x0116_1970, 0x7461_636f, 0x0bd0_0bd0, 0x4750_4653])
        {
            assert_eq!(uuid(magic, None), "1c09c2c7-5e23-5f5a-99d5-bce17d31085d");
        }
    }

    #[test]
    fn a_devices_uuid_never_changes() {
        let wwid = ("device/wwid", "naa.5000c500a1b2c3d4");
        let partition = [wwid, ("p1/partition", "1"), ("p1/start", "2048")];
        for (found, golden) in [
            (device("", &[wwid, ("serial", "unused")]), "9dbb647e-f24b-5153-84fa-a9df0c02ebb9"),
            (device("p1", &partition), "cc2c0f9c-75a5-5180-8c28-ae2d5e892c85"),
            (device("", &[("serial", "data")]), "d7922e7d-324b-5ff3-bac6-aeda78f88a3f"),
            (
                device("", &[("wwid", "nvme.1b36-31-51454d55-00000001")]),
                "8b30ae27-eb5a-5121-a5d8-b4e6f965c5fe",
            ),
            (device("", &[("wwid", "eui.0025385b")]), "3d7f83f4-e4c2-5482-9bce-806626214bbd"),
            (device("", &[("wwid", "uuid.1b2c-3d4e")]), "43f83f10-4a13-5ccf-9ff5-40a9be3b467d"),
            (device("", &[("dm/uuid", "LVM-abc")]), "dfc95d4e-4ca6-5420-b79f-a60ce9aa5423"),
            (device("", &[("md/uuid", "1b2c-3d4e")]), "b0e37101-fa64-562c-bcb4-0902729c54d6"),
        ] {
            assert_eq!(found.as_deref(), Some(golden));
        }
    }

    #[test]
    fn a_device_with_only_blank_names_has_no_identity() {
        let blanks = [("dm/uuid", ""), ("wwid", "eui.0000000000000000"), ("serial", "  ")];
        assert_eq!(device("", &blanks), None);
    }
}
