//! The configuration as the calls that would make it again. This is what a state directory holds,
//! so **keys and fields here are a stored format**.

use std::collections::BTreeMap;

use bdev_core::Disk;
use nvme_spec::{Fabric, Portal};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::store::Key;

/// The call that made one object, with its defaults and relative paths resolved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Record {
    /// An object is made after whatever it refers to, so this is an order to replay in.
    pub(crate) order: u64,
    pub(crate) method: String,
    pub(crate) params: Map<String, Value>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pin: Option<Pin>,
    /// For an array without a superblock that has formed, and for a custom disk, the UUID of each disk
    /// beneath it that has a lasting one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) members: Vec<Option<Uuid>>,
}

impl Record {
    pub(crate) fn new(method: &str, params: Map<String, Value>) -> Self {
        Self { order: 0, method: method.into(), params, pin: None, members: Vec::new() }
    }
}

/// What a disk was when it was configured. Names of devices move, and files are replaced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pin {
    /// What hosts know it by.
    pub(crate) uuid: Uuid,
    /// What the backing itself says, if it has an identity.
    pub(crate) backing: Option<Uuid>,
    pub(crate) block_size: u32,
}

impl Pin {
    pub(crate) fn of(disk: &Disk) -> Self {
        let backing = bdev_core::internal::backing_identity(disk).map(|identity| identity.uuid);
        Self { uuid: disk.identity().uuid, backing, block_size: disk.info().block_size }
    }

    /// The UUID to open the disk under, unless that is the backing's own. One that is given replaces
    /// the NGUID too, and a remote namespace has one of its own.
    pub(crate) fn given_uuid(self) -> Option<Uuid> {
        (self.backing != Some(self.uuid)).then_some(self.uuid)
    }

    /// Why `disk` is not what was pinned, if it is not.
    pub(crate) fn difference(&self, disk: &Disk) -> Option<String> {
        let now = Self::of(disk);
        if now.block_size != self.block_size {
            Some(format!("its block size is now {}, not {}", now.block_size, self.block_size))
        } else if self.backing.is_some() && now.backing != self.backing {
            Some("another file, device or namespace is now in its place".into())
        } else {
            None
        }
    }

    /// Fails with the [`difference`](Self::difference), and the way to accept it.
    pub(crate) fn check(&self, disk: &Disk) -> Result<(), String> {
        let refusal = |fault| format!("{fault}; if that is intended, call millrace_disk_accept");
        self.difference(disk).map(refusal).map_or(Ok(()), Err)
    }
}

/// An object's key starts with the key of whatever it is part of.
pub(crate) mod key {
    use super::{Fabric, Key, Portal};

    fn of(parts: &[&str]) -> Key {
        parts.iter().map(|&part| part.into()).collect()
    }

    pub(crate) fn setting(method: &str, of_what: &str) -> Key {
        of(&["setting", method, of_what])
    }

    pub(crate) fn key_file(name: &str) -> Key {
        of(&["key", name])
    }

    pub(crate) fn transport(fabric: Fabric) -> Key {
        of(&["transport", fabric.scheme()])
    }

    pub(crate) fn controller(name: &str) -> Key {
        of(&["controller", name])
    }

    /// A controller's first path has the controller's own key. The others have this.
    pub(crate) fn path(controller: &str, url: &str) -> Key {
        of(&["controller", controller, "path", url])
    }

    pub(crate) fn policy(controller: &str, nsid: u32) -> Key {
        of(&["controller", controller, "policy", &nsid.to_string()])
    }

    pub(crate) fn cluster(name: &str) -> Key {
        of(&["cluster", name])
    }

    pub(crate) fn disk(name: &str) -> Key {
        of(&["disk", name])
    }

    pub(crate) fn limits(disk: &str) -> Key {
        of(&["disk", disk, "limits"])
    }

    /// Says that a disk holds a store or a member of an array. Marks are often listed, so they lie
    /// together and not under their disks.
    pub(crate) fn mark(disk: &str) -> Key {
        of(&["examine", disk])
    }

    pub(crate) fn subsystem(nqn: &str) -> Key {
        of(&["subsystem", nqn])
    }

    pub(crate) fn host(nqn: &str, host: &str) -> Key {
        of(&["subsystem", nqn, "host", host])
    }

    pub(crate) fn listener(nqn: &str, portal: Portal) -> Key {
        let name = match portal.fabric {
            Fabric::Tcp => portal.address.to_string(),
            Fabric::Rdma => portal.to_string(),
        };
        of(&["subsystem", nqn, "listener", &name])
    }

    pub(crate) fn referral(portal: Portal, nqn: &str) -> Key {
        of(&["referral", &portal.to_string(), nqn])
    }

    pub(crate) fn namespace(nqn: &str, nsid: u32) -> Key {
        of(&["subsystem", nqn, "namespace", &nsid.to_string()])
    }

    pub(crate) fn viewer(nqn: &str, nsid: u32, host: &str) -> Key {
        of(&["subsystem", nqn, "namespace", &nsid.to_string(), "host", host])
    }
}

/// A record to put under a key, or `None` to delete what is there.
pub(crate) type Edit = (Key, Option<Record>);

#[derive(Default)]
pub(crate) struct Records {
    all: BTreeMap<Key, Record>,
    next_order: u64,
}

impl Records {
    pub(crate) fn get(&self, key: &Key) -> Option<&Record> {
        self.all.get(key)
    }

    pub(crate) fn in_order(&self) -> Vec<(&Key, &Record)> {
        let mut records = Vec::from_iter(&self.all);
        records.sort_by_key(|(_, record)| record.order);
        records
    }

    /// The disks that have a [mark](key::mark).
    pub(crate) fn marked(&self) -> impl Iterator<Item = &String> {
        let first = key::mark("");
        let keys = self.all.range(first.clone()..).map(|(key, _)| key);
        keys.take_while(move |key| key[0] == first[0]).filter_map(|key| key.get(1))
    }

    /// The edits that delete the object at `key` and its parts.
    pub(crate) fn deletion(&self, key: &Key) -> Vec<Edit> {
        let within = self.all.range(key.clone()..).take_while(|(own, _)| own.starts_with(key));
        within.map(|(own, _)| (own.clone(), None)).collect()
    }

    /// New records go last, and changed ones keep their place.
    pub(crate) fn number(&mut self, edits: &mut [Edit]) {
        for (key, record) in
            edits.iter_mut().filter_map(|(key, record)| Some((key, record.as_mut()?)))
        {
            record.order = self.all.get(key).map_or(self.next_order, |old| old.order);
            self.next_order += 1;
        }
    }

    pub(crate) fn apply(&mut self, edits: impl IntoIterator<Item = Edit>) {
        for (key, record) in edits {
            match record {
                Some(record) => {
                    self.next_order = self.next_order.max(record.order.saturating_add(1));
                    self.all.insert(key, record)
                }
                None => self.all.remove(&key),
            };
        }
    }
}
