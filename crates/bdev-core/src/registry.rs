//! Finding disks by name.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use uuid::Uuid;

use crate::disk::Disk;
use crate::error::DiskError;

/// A set of disks whose names, UUIDs and NGUIDs all differ. Clones refer to the same set.
#[derive(Clone, Debug, Default)]
pub struct Registry(Arc<Mutex<Index>>);

#[derive(Debug, Default)]
struct Index {
    by_name: BTreeMap<String, Disk>,
    by_uuid: HashMap<Uuid, Disk>,
    by_nguid: HashMap<[u8; 16], Disk>,
}

impl Registry {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `disk`, unless it shares a name or an identifier with another.
    pub fn insert(&self, disk: Disk) -> Result<(), DiskError> {
        let (mut index, identity) = (self.index(), disk.identity());
        let clashes = [
            ("name", index.by_name.get(disk.name())),
            ("UUID", index.by_uuid.get(&identity.uuid)),
            ("NGUID", index.by_nguid.get(&identity.nguid)),
        ];
        if let Some((what, other)) =
            clashes.into_iter().find_map(|(what, other)| Some((what, other?)))
        {
            return Err(DiskError::Duplicate {
                disk: disk.name().into(),
                what,
                other: other.name().into(),
            });
        }
        index.by_uuid.insert(identity.uuid, disk.clone());
        index.by_nguid.insert(identity.nguid, disk.clone());
        index.by_name.insert(disk.name().into(), disk);
        Ok(())
    }

    /// The disk called `name`.
    pub fn get(&self, name: &str) -> Result<Disk, DiskError> {
        self.index()
            .by_name
            .get(name)
            .cloned()
            .ok_or_else(|| DiskError::NotFound { disk: name.into() })
    }

    /// All disks, in the order of their names.
    pub fn disks(&self) -> Vec<Disk> {
        self.index().by_name.values().cloned().collect()
    }

    /// [Removes](Disk::remove) the disk called `name`. Its name and identifiers stay taken until its
    /// last request has finished.
    pub async fn remove(&self, name: &str) -> Result<(), DiskError> {
        let disk = self.get(name)?;
        disk.remove().await;
        let mut index = self.index();
        if index.by_name.get(name).is_some_and(|listed| Arc::ptr_eq(&listed.0, &disk.0)) {
            index.by_name.remove(name);
            index.by_uuid.remove(&disk.identity().uuid);
            index.by_nguid.remove(&disk.identity().nguid);
        }
        Ok(())
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
