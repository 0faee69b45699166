//! PCI devices from user space, for Millrace's own drivers. Nothing here is covered by the
//! compatibility promise.
//!
//! A driver is written against a [`Function`]: its registers are a [`Bar`], and the memory that it
//! can reach is a [`DmaSpace`]. A real function comes through VFIO. A model implements the trait
//! itself, and reaches memory through a [`SoftIommu`].
//!
//! The IOMMU confines a device to what is mapped. Within that, it is the driver that must keep a
//! buffer from other uses for as long as it has told the device to write there.

mod address;
mod bar;
#[doc(hidden)]
pub mod barrier;
mod bus;
mod dma;
mod function;
mod iova;
mod locked;
mod memory;
mod soft;
#[doc(hidden)]
pub mod sysfs;
mod vfio;

#[doc(hidden)]
pub use address::{Address, ParseAddressError};
#[doc(hidden)]
pub use bar::{Bar, Register, Registers};
#[doc(hidden)]
pub use bus::{Bus, Machine};
#[doc(hidden)]
pub use dma::{DmaMapping, DmaSpace};
#[doc(hidden)]
pub use function::{Function, Ids};
#[doc(hidden)]
pub use iova::Iova;
#[doc(hidden)]
pub use locked::lockable;
#[doc(hidden)]
pub use memory::DmaMemory;
#[doc(hidden)]
pub use soft::{DmaFault, SoftIommu};
#[doc(hidden)]
pub use vfio::open;
