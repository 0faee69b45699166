//! What has been configured, and how much of it is there now.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use bdev_core::internal::Registry;
use bdev_core::{Disk, DiskError, RateLimits};
use millrace::DiskSpec;
use nvme_spec::{Fabric, Portal};
use nvmf_target::internal::{AnaSetting, keep_reservations_in};
use nvmf_target::{Listener, NamespaceOptions, Subsystem};
use uuid::Uuid;

use crate::error::{Error, Kind, nearest};
use crate::layers::Layers;
use crate::methods::hosts;
use crate::methods::remote::hotplug::Hotplug;
use crate::methods::remote::{ControllerEntry, HostDefaults, split_name};
use crate::methods::transport::Transport;
use crate::record::{Pin, Records};

/// The thing, or why it is missing.
pub(crate) type Live<T> = Result<T, String>;

#[derive(Default)]
pub(crate) struct State {
    pub(crate) records: Records,
    /// The state directory, which keeps reservations too.
    pub(crate) directory: Option<PathBuf>,
    pub(crate) host_defaults: HostDefaults,
    pub(crate) hotplug: Hotplug,
    pub(crate) max_subsystems: Option<usize>,
    pub(crate) transports: BTreeMap<Fabric, Transport>,
    pub(crate) controllers: BTreeMap<String, ControllerEntry>,
    pub(crate) disks: HashMap<String, DiskEntry>,
    /// The live disks, and those that are still being removed.
    pub(crate) registry: Registry,
    pub(crate) layers: Layers,
    pub(crate) limits: HashMap<String, RateLimits>,
    /// By disk, the subsystem and NSID that it is served as.
    pub(crate) exports: HashMap<String, (String, u32)>,
    pub(crate) subsystems: HashMap<String, SubsystemEntry>,
    pub(crate) ports: BTreeMap<Portal, Port>,
    /// During the start, the NQNs that will listen on each address, and in which ANA states.
    pub(crate) foreseen: HashMap<Portal, Vec<(String, AnaSetting)>>,
    serial: u64,
    /// The first number that an unnamed RAM disk may get.
    pub(crate) next_malloc: u64,
}

pub(crate) struct DiskEntry {
    /// Orders entries, and tells this one from a later one of its name.
    pub(crate) serial: u64,
    pub(crate) source: Source,
    pub(crate) live: Live<Disk>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Spelled {
        spec: DiskSpec,
        product: Product,
    },
    /// A namespace of an attached controller. It has an entry only while it is there.
    Namespace {
        controller: String,
        nsid: u32,
    },
    /// The array of this name, while it is online.
    Array,
    /// A volume of the store on the disk `base`, while that is open. Its name is its UUID.
    Volume {
        base: String,
    },
    /// Of a kind that the program has added.
    Custom,
}

/// SPDK's modules, each of which deletes only its own disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Product {
    Malloc,
    Null,
    Aio,
    Uring,
    Nvme,
    Rbd,
    Array,
    Volume,
    Custom,
}

impl Source {
    pub(crate) fn product(&self) -> Product {
        match self {
            Self::Spelled { product, .. } => *product,
            Self::Namespace { .. } => Product::Nvme,
            Self::Array => Product::Array,
            Self::Volume { .. } => Product::Volume,
            Self::Custom => Product::Custom,
        }
    }
}

pub(crate) struct SubsystemEntry {
    pub(crate) serial: u64,
    pub(crate) live: Subsystem,
    pub(crate) max_nsid: u32,
    pub(crate) any_host: bool,
    pub(crate) ana_reporting: bool,
    /// Those that are allowed, each with why its keys are missing if they are.
    pub(crate) hosts: BTreeMap<String, Live<()>>,
    pub(crate) namespaces: BTreeMap<u32, NamespaceEntry>,
}

pub(crate) struct NamespaceEntry {
    pub(crate) disk: String,
    pub(crate) identifiers: Identifiers,
    pub(crate) ana_group: u32,
    pub(crate) ptpl_file: Option<PathBuf>,
    /// If it is hidden, the hosts that see it.
    pub(crate) viewers: Option<BTreeSet<String>>,
    /// For a remote disk or an array with a superblock, which has no record of its own.
    pub(crate) pin: Option<Pin>,
    pub(crate) presence: Presence,
}

/// Those that replace the disk's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Identifiers {
    pub(crate) uuid: Option<Uuid>,
    pub(crate) nguid: Option<[u8; 16]>,
    pub(crate) eui64: Option<[u8; 8]>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Presence {
    /// It has not been served since the start, for this reason. Hosts still count on it, so they are
    /// kept waiting.
    Awaited(String),
    Served,
    /// Its disk went while it was served, and hosts were told.
    Lost,
}

pub(crate) struct Port {
    pub(crate) live: Live<Listener>,
    /// The NQNs that listen here.
    pub(crate) users: BTreeSet<String>,
}

/// Something that is configured but not there, and is being retried.
pub(crate) struct Missing {
    pub(crate) kind: &'static str,
    pub(crate) name: String,
    pub(crate) reason: String,
}

impl State {
    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The disks in the order in which they were made.
    pub(crate) fn disks_in_order(&self) -> Vec<(&String, &DiskEntry)> {
        let mut disks = Vec::from_iter(&self.disks);
        disks.sort_by_key(|(_, entry)| entry.serial);
        disks
    }

    /// The disk with this name, UUID or `store/volume` alias, and its name. `kind` is how its absence
    /// is reported.
    pub(crate) fn disk(&self, name: &str, kind: Kind) -> Result<(&String, &DiskEntry), Error> {
        let by_uuid = || {
            let uuid = Uuid::try_parse(name).ok()?;
            self.disks.iter().find(|(_, entry)| {
                entry.live.as_ref().is_ok_and(|disk| disk.identity().uuid == uuid)
            })
        };
        let by_alias = || self.disks.get_key_value(&self.layers.volume(name)?.1.uuid().to_string());
        self.disks.get_key_value(name).or_else(by_uuid).or_else(by_alias).ok_or_else(|| {
            kind.because(self.layers.absence(name).unwrap_or_else(|| {
                let hint = nearest(name, self.disks.keys().map(String::as_str));
                format!("there is no disk {name:?}{hint}")
            }))
        })
    }

    /// Whether a disk or an array has this name, even one that is missing.
    pub(crate) fn is_taken(&self, name: &str) -> bool {
        self.disks.contains_key(name) || self.layers.arrays.contains_key(name)
    }

    /// The disk with exactly this name, if it is open.
    pub(crate) fn open_disk(&self, name: &str) -> Option<&Disk> {
        self.disks.get(name)?.live.as_ref().ok()
    }

    pub(crate) fn live_disk(&self, name: &str, kind: Kind) -> Result<Disk, Error> {
        let (name, entry) = self.disk(name, kind)?;
        entry
            .live
            .clone()
            .map_err(|reason| kind.because(format!("disk {name:?} is missing: {reason}")))
    }

    /// Whether `name` is what a namespace of an attached controller would be called.
    pub(crate) fn could_be_remote(&self, name: &str) -> bool {
        split_name(name).is_some_and(|(controller, _)| self.controllers.contains_key(controller))
    }

    /// In a dry run, whether a real one might have a disk called `name`.
    pub(crate) fn could_appear(&self, name: &str) -> bool {
        self.could_be_remote(name) || self.could_be_found(name)
    }

    pub(crate) fn subsystem(&mut self, nqn: &str) -> Result<&mut SubsystemEntry, Error> {
        if !self.subsystems.contains_key(nqn) {
            let hint = nearest(nqn, self.subsystems.keys().map(String::as_str));
            return Err(Kind::PARAMETERS.because(
                match nqn == nvme_spec::Nqn::DISCOVERY.as_str() {
                    true => {
                        "the discovery subsystem has only listeners, and admits any host".into()
                    }
                    false => format!("there is no subsystem {nqn:?}{hint}"),
                },
            ));
        }
        Ok(self.subsystems.get_mut(nqn).expect("it is there"))
    }

    /// Each subsystem's NQN with each of its hosts', and whether that one's keys are there.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = (&String, &String, &Live<()>)> {
        let all = self.subsystems.iter();
        all.flat_map(|(nqn, own)| own.hosts.iter().map(move |(host, keys)| (nqn, host, keys)))
    }

    pub(crate) fn addresses_of<'a>(&'a self, nqn: &'a str) -> impl Iterator<Item = Portal> + 'a {
        self.ports
            .iter()
            .filter(move |(_, port)| port.users.contains(nqn))
            .map(|(&address, _)| address)
    }

    /// Readies an open disk for use, unless another has its name or its identifiers.
    pub(crate) fn register(&self, disk: &Disk) -> Result<(), DiskError> {
        self.registry.insert(disk.clone())?;
        disk.measure_latency(true);
        disk.set_rate_limits(self.limits.get(disk.name()).copied().unwrap_or_default());
        Ok(())
    }

    /// Gives hosts the namespace, if its disk is there and is the one that it was made with.
    pub(crate) fn serve(
        &self,
        subsystem: &Subsystem,
        nsid: u32,
        entry: &NamespaceEntry,
    ) -> Result<(), String> {
        let absent = || match Uuid::try_parse(&entry.disk) {
            Ok(_) => "no open store has that volume online".into(),
            Err(_) => format!("disk {:?} is not open", entry.disk),
        };
        let disk = self.open_disk(&entry.disk).ok_or_else(absent)?;
        entry.pin.map_or(Ok(()), |pin| pin.check(disk))?;
        let Identifiers { uuid, nguid, eui64 } = entry.identifiers;
        let mut options = NamespaceOptions::new().nsid(nsid).hidden(entry.viewers.is_some());
        options = options.ana_group(entry.ana_group);
        options = uuid.into_iter().fold(options, NamespaceOptions::uuid);
        options = nguid.into_iter().fold(options, NamespaceOptions::nguid);
        options = eui64.into_iter().fold(options, NamespaceOptions::eui64);
        options = self.directory.iter().cloned().fold(options, keep_reservations_in);
        options = entry.ptpl_file.iter().fold(options, NamespaceOptions::reservation_file);
        let add = || {
            subsystem.add_namespace_with(disk, &options)?;
            entry.viewers.iter().flatten().try_for_each(|host| subsystem.show_namespace(nsid, host))
        };
        add().map_err(|error| error.to_string())
    }

    /// Takes a namespace out of the configuration. The future waits for its I/O to end.
    pub(crate) fn unexport(&mut self, nqn: &str, nsid: u32) -> impl Future<Output = ()> + use<> {
        let subsystem = self.subsystems.get_mut(nqn).and_then(|subsystem| {
            self.exports.remove(&subsystem.namespaces.remove(&nsid)?.disk);
            subsystem.update_availability();
            Some(subsystem.live.clone())
        });
        async move {
            if let Some(subsystem) = subsystem {
                // It is not there if its disk is missing.
                let _ = subsystem.remove_namespace(nsid).await;
            }
        }
    }

    pub(crate) fn missing(&self) -> Vec<Missing> {
        fn absent<T>(kind: &'static str, name: impl ToString, live: &Live<T>) -> Option<Missing> {
            Some(Missing { kind, reason: live.as_ref().err()?.clone(), name: name.to_string() })
        }
        let disks = self
            .disks_in_order()
            .into_iter()
            .filter_map(|(name, entry)| absent("disk", name, &entry.live));
        let controllers = self.controllers.iter().flat_map(|(name, entry)| entry.missing(name));
        let ports = self
            .ports
            .iter()
            .filter_map(|(address, port)| absent("listener", address.to_string(), &port.live));
        // The disks that have no entry of their own to say so.
        let namespaces =
            self.subsystems.values().flat_map(|subsystem| subsystem.namespaces.values());
        let unlisted = namespaces
            .filter(|entry| self.disks.get(&entry.disk).is_none_or(|disk| disk.live.is_ok()));
        let unserved = unlisted.filter_map(|entry| match &entry.presence {
            Presence::Served => None,
            Presence::Awaited(reason) => absent::<()>("disk", &entry.disk, &Err(reason.clone())),
            Presence::Lost => absent::<()>("disk", &entry.disk, &Err("it has been lost".into())),
        });
        let arrays = self.layers.arrays_in_order().into_iter();
        let arrays = arrays
            .filter_map(|(name, entry)| absent::<()>("array", name, &Err(entry.state(name).1?)));
        let troubles = self.layers.troubles();
        let troubles =
            troubles.filter_map(|(disk, why)| absent::<()>("metadata", disk, &Err(why.clone())));
        let keys = self.hosts().filter(|(.., keys)| keys.is_err());
        disks
            .chain(
                keys.filter_map(|(nqn, host, keys)| absent("key", hosts::whose(nqn, host), keys)),
            )
            .chain(troubles)
            .chain(arrays)
            .chain(unserved)
            .chain(controllers)
            .chain(ports)
            .collect()
    }
}

impl SubsystemEntry {
    /// A host that reconnected without one of its namespaces would delete that disk.
    pub(crate) fn update_availability(&self) {
        let awaited =
            self.namespaces.values().any(|entry| matches!(entry.presence, Presence::Awaited(_)));
        self.live.set_available(!awaited);
    }
}
