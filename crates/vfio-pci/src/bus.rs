//! Where functions come from.

use std::io;
use std::sync::Arc;

use crate::sysfs::Root;
use crate::{Address, Function};

/// A source of functions.
pub trait Bus: Send + Sync {
    /// Opens a function that nobody has open. It blocks.
    fn open(&self, address: Address) -> io::Result<Arc<dyn Function>>;

    /// Those of PCI class `class` that are set aside for user space, whether open or not.
    /// It may block while the kernel waits for a device, so no release may wait for it.
    fn scan(&self, class: u32) -> Vec<Address>;

    /// The node that a function is attached to, if that is known.
    fn numa_node(&self, _address: Address) -> Option<u32> {
        None
    }

    /// How much memory may be mapped for its functions in all, if that is limited.
    fn lock_limit(&self) -> Option<u64> {
        None
    }
}

/// The machine's own functions, through VFIO.
#[derive(Debug)]
pub struct Machine;

impl Bus for Machine {
    fn open(&self, address: Address) -> io::Result<Arc<dyn Function>> {
        crate::open(address)
    }

    fn scan(&self, class: u32) -> Vec<Address> {
        let entries = Root::system().entries().into_iter();
        let bound = entries.filter(|entry| entry.class == class && entry.is_bound());
        bound.map(|entry| entry.address).collect()
    }

    fn numa_node(&self, address: Address) -> Option<u32> {
        Root::system().entry(address)?.numa_node
    }

    fn lock_limit(&self) -> Option<u64> {
        crate::locked::limit()
    }
}
