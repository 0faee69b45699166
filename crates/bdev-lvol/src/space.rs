//! Which clusters and page slots are in use. None of this is stored: it is counted from the maps.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use crate::error::Error;
use crate::format::{FAN, FIRST_SLOT, SLOT, Superblock};
use crate::map::{Map, Node};

/// How many page slots a change must leave free, by what it is for. Each margin covers the pages
/// of one more step of the change, and keeps enough for the kinds below it.
#[derive(Clone, Copy)]
pub(crate) enum Margin {
    Growth = 32,
    Unmap = 16,
    Deletion = 0,
}

/// Free clusters or page slots.
#[derive(Default)]
struct Spare {
    usable: BTreeSet<u64>,
    /// They look free, but a volume whose map is unknown may have them.
    withheld: BTreeSet<u64>,
}

impl Spare {
    fn insert(&mut self, item: u64, withheld: bool) {
        if withheld { &mut self.withheld } else { &mut self.usable }.insert(item);
    }
}

pub(crate) struct Space {
    shift: u32,
    head: u64,
    pub(crate) clusters: u64,
    /// For each cluster below the frontier, how many map pages point to it.
    owners: Vec<u32>,
    free: Spare,
    /// Clusters that nothing points to any more, but that requests may still be using.
    retiring: u64,
    /// For each page in use, by address, how many pointers there are to it.
    page_owners: HashMap<u64, u32>,
    /// For each cluster of page slots, how many are in use.
    page_clusters: BTreeMap<u64, u64>,
    /// Clusters of page slots that may have none in use.
    idle: Vec<u64>,
    free_pages: Spare,
    /// Space below this cluster is withheld. It is 0 while every volume is understood.
    guard: u64,
    /// The frontier stays where it is for as long as there is a guard.
    pub(crate) is_walled: bool,
}

impl Space {
    /// Nothing is free until [`settle`](Self::settle) has been called.
    pub(crate) fn new(superblock: &Superblock) -> Self {
        let head = superblock.head.get();
        Self {
            shift: superblock.cluster_shift(),
            head,
            clusters: superblock.clusters.get(),
            owners: vec![0; head as usize],
            free: Spare::default(),
            retiring: 0,
            page_owners: HashMap::new(),
            page_clusters: (0..head).map(|cluster| (cluster, 0)).collect(),
            idle: Vec::new(),
            free_pages: Spare::default(),
            guard: 0,
            is_walled: false,
        }
    }

    /// Works out what is free, once everything that was loaded has been retained.
    pub(crate) fn settle(&mut self, guard: u64) {
        self.guard = guard;
        for address in self.page_owners.keys() {
            *self.page_clusters.entry(address >> self.shift).or_default() += 1;
        }
        let pages_end = self.page_clusters.last_key_value().map_or(0, |(last, _)| last + 1);
        self.owners.resize(self.frontier().max(pages_end).max(guard) as usize, 0);
        for cluster in 0..self.frontier() {
            if self.page_clusters.contains_key(&cluster) {
                for slot in self.slots(cluster).filter(|at| !self.page_owners.contains_key(at)) {
                    self.free_pages.insert(slot, cluster < guard);
                }
            } else if self.owners[cluster as usize] == 0 {
                self.free.insert(cluster, cluster < guard);
            }
        }
    }

    /// The clusters that are taken both for data and for pages, as only a faulty map can have it.
    pub(crate) fn clashes(&self) -> BTreeSet<u64> {
        let clusters = self.page_owners.keys().map(|address| address >> self.shift);
        clusters.filter(|&at| self.owners.get(at as usize).is_some_and(|&n| n > 0)).collect()
    }

    pub(crate) fn frontier(&self) -> u64 {
        self.owners.len() as u64
    }

    pub(crate) fn is_guarded(&self) -> bool {
        self.guard > 0
    }

    /// How many clusters can be taken now.
    pub(crate) fn ready(&self) -> u64 {
        self.free.usable.len() as u64 + self.beyond_frontier()
    }

    fn beyond_frontier(&self) -> u64 {
        if self.is_walled { 0 } else { self.clusters - self.frontier() }
    }

    /// How many can be taken once the requests in flight have ended.
    pub(crate) fn available(&self) -> u64 {
        self.ready() + self.retiring
    }

    /// How many clusters it takes to map `clusters` more, next to each other.
    pub(crate) fn cost(&self, clusters: u64) -> u64 {
        let pages = clusters.div_ceil(FAN as u64 - 1) + 8 + Margin::Growth as u64;
        let lacking = pages.saturating_sub(self.free_pages.usable.len() as u64);
        if clusters == 0 { 0 } else { clusters + (lacking * SLOT).div_ceil(1 << self.shift) }
    }

    /// The lowest free cluster, which keeps the frontier low.
    pub(crate) fn take_cluster(&mut self) -> Result<u64, Error> {
        if let Some(cluster) = self.free.usable.pop_first() {
            Ok(cluster)
        } else if self.beyond_frontier() > 0 {
            self.owners.push(0);
            Ok(self.frontier() - 1)
        } else {
            Err(Error::NoSpace)
        }
    }

    /// Gives back a cluster that was taken, unless a map has come to point to it.
    pub(crate) fn free_if_unused(&mut self, cluster: u64) {
        if self.owners[cluster as usize] == 0 {
            self.free.insert(cluster, cluster < self.guard);
            while self.free.usable.last() == Some(&(self.frontier() - 1)) {
                self.free.usable.pop_last();
                self.owners.pop();
            }
        }
    }

    /// No request can reach `cluster`, which [`release`](Self::release) gave out.
    pub(crate) fn reclaim(&mut self, cluster: u64) {
        self.retiring -= 1;
        self.free_if_unused(cluster);
    }

    /// Makes sure that `pages` can be taken, with `margin` to spare.
    pub(crate) fn reserve_pages(&mut self, pages: u64, margin: Margin) -> Result<(), Error> {
        while (self.free_pages.usable.len() as u64) < pages + margin as u64 {
            let cluster = self.take_cluster()?;
            self.open_for_pages(cluster);
        }
        Ok(())
    }

    /// Finds `pages` in withheld space, for deleting the very volumes that it is withheld for.
    pub(crate) fn trespass(&mut self, pages: u64) {
        while self.reserve_pages(pages, Margin::Deletion).is_err() {
            if let Some(slot) = self.free_pages.withheld.pop_last() {
                self.free_pages.usable.insert(slot);
            } else if let Some(cluster) = self.free.withheld.pop_last() {
                self.open_for_pages(cluster);
            } else {
                return;
            }
        }
    }

    /// Every volume is understood again, and no request is left that uses withheld space.
    pub(crate) fn lift_guard(&mut self) {
        (self.guard, self.is_walled) = (0, false);
        self.free_pages.usable.append(&mut self.free_pages.withheld);
        self.free.usable.append(&mut self.free.withheld);
        self.idle.extend(self.page_clusters.keys());
        self.close_idle();
    }

    fn open_for_pages(&mut self, cluster: u64) {
        self.page_clusters.insert(cluster, 0);
        self.idle.push(cluster);
        let slots = self.slots(cluster);
        self.free_pages.usable.extend(slots);
    }

    /// Frees the clusters of page slots that hold no page.
    pub(crate) fn close_idle(&mut self) {
        for cluster in mem::take(&mut self.idle) {
            if cluster >= self.head.max(self.guard) && self.page_clusters.get(&cluster) == Some(&0)
            {
                self.page_clusters.remove(&cluster);
                for slot in self.slots(cluster) {
                    self.free_pages.usable.remove(&slot);
                }
                self.free_if_unused(cluster);
            }
        }
    }

    fn slots(&self, cluster: u64) -> impl Iterator<Item = u64> + use<> {
        (FIRST_SLOT.max(cluster << self.shift)..(cluster + 1) << self.shift).step_by(SLOT as usize)
    }

    /// The address of a slot that has been [reserved](Self::reserve_pages).
    pub(crate) fn take_page(&mut self) -> u64 {
        let address = self.free_pages.usable.pop_first().expect("pages are reserved first");
        *self.page_clusters.entry(address >> self.shift).or_default() += 1;
        address
    }

    pub(crate) fn free_page(&mut self, address: u64) {
        let cluster = address >> self.shift;
        self.free_pages.insert(address, cluster < self.guard);
        self.page_clusters.entry(cluster).and_modify(|used| *used -= 1);
        self.idle.push(cluster);
    }

    /// Counts a pointer to a page, and says whether it is the first.
    pub(crate) fn retain_page(&mut self, address: u64) -> bool {
        let owners = self.page_owners.entry(address).or_default();
        *owners += 1;
        *owners == 1
    }

    /// Counts one pointer less, and says whether that freed the page. One that was never counted,
    /// being null or out of range, is ignored.
    pub(crate) fn release_page(&mut self, address: u64) -> bool {
        let Some(owners) = self.page_owners.get_mut(&address) else { return false };
        *owners -= 1;
        let freed = *owners == 0;
        if freed {
            self.page_owners.remove(&address);
            self.free_page(address);
        }
        freed
    }

    /// Counts a pointer to `node`. What is beneath it is counted once, however many share it.
    pub(crate) fn retain(&mut self, node: &Node) {
        if self.retain_page(node.stored.address.get()) {
            node.children().for_each(|link| self.retain(&link.node));
            for (cluster, _) in node.entries() {
                if cluster >= self.frontier() {
                    self.owners.resize(cluster as usize + 1, 0);
                }
                self.owners[cluster as usize] += 1;
            }
        }
    }

    /// Undoes [`retain`](Self::retain). Clusters that lose their last owner join `retired`.
    pub(crate) fn release(&mut self, node: &Node, retired: &mut Vec<u64>) {
        if self.release_page(node.stored.address.get()) {
            node.children().for_each(|link| self.release(&link.node, retired));
            for (cluster, _) in node.entries() {
                self.owners[cluster as usize] -= 1;
                if self.owners[cluster as usize] > 0 || self.page_clusters.contains_key(&cluster) {
                    continue;
                } else if cluster < self.guard {
                    self.free.withheld.insert(cluster);
                } else {
                    self.retiring += 1;
                    retired.push(cluster);
                }
            }
        }
    }

    /// Whether cluster `index` of the committed `map` is its alone, whatever it is marked as.
    pub(crate) fn is_sole_owner(&self, map: &Map, index: u64) -> bool {
        let mut sole = !self.is_guarded();
        map.descend(index, |link| sole &= self.has_one_owner(&link.node));
        sole && map.get(index).cluster().is_some_and(|at| self.owners[at as usize] == 1)
    }

    /// Whether `node`, and all beneath it that is not marked as shared, has one owner.
    pub(crate) fn is_exclusive(&self, node: &Node) -> bool {
        self.has_one_owner(node)
            && node.children().all(|link| link.shared || self.is_exclusive(&link.node))
            && node.entries().all(|(at, private)| !private || self.owners[at as usize] == 1)
    }

    fn has_one_owner(&self, node: &Node) -> bool {
        self.page_owners.get(&node.stored.address.get()) == Some(&1)
    }
}
