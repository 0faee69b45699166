//! The budget of a pool whose owner named none.

use std::fs;
use std::path::Path;

const CEILING: u64 = 512 << 20;

pub(crate) fn default_budget() -> usize {
    let system = rustix::system::sysinfo();
    let ram = system.totalram as u64 * u64::from(system.mem_unit);
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(ram, |l| l.min(ram));
    (limit / 4).min(CEILING) as usize
}

/// The tightest memory limit on the way from this process's group to the root.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            v1 if v1.split(',').any(|name| name == "memory") => {
                (root.join(v1), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |dir| fs::read_to_string(mount.join(dir).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_ancestor_sets_the_limit_in_both_cgroup_versions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "1000\n"),
            ("memory/x/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(cgroup_limit(root.path(), "0::/a/b\n"), Some(1000));
        assert_eq!(cgroup_limit(root.path(), "3:cpu:/a\n2:memory:/x\n0::/\n"), Some(500));
        assert_eq!(cgroup_limit(root.path(), "0::/\n"), None);
    }
}
