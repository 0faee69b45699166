//! A namespace's `device_path`, spelled as a disk with the block size that nvmet chose.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use uuid::Uuid;

/// nvmet gives a file its inode's block size, up to this.
const MAX_FILE_BLOCK: u64 = 4096;

/// ZFS tells `stat` its record size, but its inodes have blocks of 512 bytes.
const ZFS_MAGIC: rustix::fs::FsWord = 0x2fc1_2fc1;

/// How many namespaces each file or device backs.
pub(super) struct Backings(HashMap<PathBuf, usize>);

impl Backings {
    pub(super) fn new<'a>(paths: impl Iterator<Item = &'a str>) -> Self {
        let mut users = HashMap::new();
        paths.for_each(|path| *users.entry(resolve(path)).or_default() += 1);
        Self(users)
    }

    pub(super) fn is_shared(&self, path: &str) -> bool {
        self.0.get(&resolve(path)).is_some_and(|&users| users > 1)
    }

    /// The spelling of the disk called `name`, and a notice if it rests on a guess.
    pub(super) fn spell(&self, path: &str, name: &str) -> (String, Option<String>) {
        let resolved = resolve(path);
        let mut options = Vec::new();
        let mut notice = None;
        match fs::metadata(path) {
            Ok(found) if found.is_file() => {
                options.push(format!("block_size={}", file_block_size(&resolved, &found)));
            }
            // A device's logical block size is also Millrace's default.
            Ok(_) => {}
            Err(_) if resolved.starts_with("/dev") => {}
            Err(cause) => {
                options.push(format!("block_size={MAX_FILE_BLOCK}"));
                notice = Some(format!(
                    "cannot look at {path}: {cause}. It is taken for a file with blocks of \
                     {MAX_FILE_BLOCK} bytes, which is what nvmet chooses on most file systems"
                ));
            }
        }
        if self.is_shared(path) {
            // nvmet takes no lock. Each disk needs a UUID of its own, which hosts do not see.
            let uuid = Uuid::new_v5(&Uuid::NAMESPACE_URL, name.as_bytes());
            options.push(format!("shared&uuid={uuid}"));
        }
        // After `file:`, two slashes begin a URL, whose path starts at the third.
        let path = if path.starts_with("//") { format!("//{path}") } else { path.into() };
        let spelling = match options.is_empty() && !path.contains('?') {
            true => format!("file:{path}"),
            false => format!("file:{path}?{}", options.join("&")),
        };
        (spelling, notice)
    }
}

/// Where a path leads, even if nothing is there.
fn resolve(path: &str) -> PathBuf {
    fs::canonicalize(path).or_else(|_| fs::read_link(path)).unwrap_or_else(|_| path.into())
}

/// XFS tells `stat` a preferred I/O size, so the file system is asked too.
fn file_block_size(path: &Path, found: &fs::Metadata) -> u64 {
    let of_file_system = match rustix::fs::statfs(path) {
        Ok(file_system) if file_system.f_type == ZFS_MAGIC => 512,
        Ok(file_system) => file_system.f_bsize as u64,
        Err(_) => MAX_FILE_BLOCK,
    };
    of_file_system.min(found.blksize()).clamp(512, MAX_FILE_BLOCK)
}
