//! Which cores belong to which NUMA node.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use crate::cores::CoreSet;
use crate::mailbox::Handle;

/// The nodes that have cores. Empty where the kernel does not say.
static NODES: LazyLock<BTreeMap<u32, CoreSet>> =
    LazyLock::new(|| read(Path::new("/sys/devices/system/node")));

fn read(directory: &Path) -> BTreeMap<u32, CoreSet> {
    let node = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("node")?.parse().ok()?;
        let cores = fs::read_to_string(entry.path().join("cpulist")).ok()?;
        Some((number, CoreSet::parse_list(&cores).ok()?))
    };
    fs::read_dir(directory).into_iter().flatten().flatten().filter_map(node).collect()
}

/// The NUMA node of `core`, or `None` on a machine that has no second one to prefer it to.
pub fn node_of_core(core: usize) -> Option<u32> {
    let (&node, _) = NODES.iter().find(|(_, cores)| cores.iter().any(|other| other == core))?;
    (NODES.len() > 1).then_some(node)
}

/// The cores of NUMA node `node` that the process may run on. There may be none.
fn cores_of_node(node: u32) -> CoreSet {
    let (cores, allowed) =
        (NODES.get(&node).into_iter().flat_map(CoreSet::iter), CoreSet::allowed());
    cores.filter(|&core| allowed.iter().any(|other| other == core)).collect()
}

/// The allowed cores of `node`, or all allowed cores if it has none or is not known.
pub fn cores_near(node: Option<u32>) -> CoreSet {
    let near = node.map(cores_of_node).filter(|cores| cores.iter().next().is_some());
    near.unwrap_or_else(CoreSet::allowed)
}

/// The first of `reactors` that is pinned on `node`, or else the first.
pub fn nearest_reactor(reactors: &[Handle], node: Option<u32>) -> &Handle {
    let is_near =
        |reactor: &&Handle| node.is_some() && reactor.stats().core.and_then(node_of_core) == node;
    reactors.iter().find(is_near).unwrap_or(&reactors[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_are_read_with_their_cores_and_those_without_are_left_out() {
        let root = tempfile::tempdir().unwrap();
        for (name, cores) in [("node0", "0-1,4\n"), ("node2", "2-3\n"), ("node3", "\n"), ("x", "5")]
        {
            fs::create_dir(root.path().join(name)).unwrap();
            fs::write(root.path().join(name).join("cpulist"), cores).unwrap();
        }
        let expected = [(0, CoreSet::from_iter([0, 1, 4])), (2, CoreSet::from_iter([2, 3]))];
        assert_eq!(read(root.path()), expected.into());
    }
}
