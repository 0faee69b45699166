//! What stands for the PCI bus in a build without it.

use crate::error::{ParseSpecError, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Address {}

pub(crate) fn parse(_: &str) -> Result<Address, ParseSpecError> {
    refuse!("the PCIe driver is not in this build; enable the feature \"pcie\" of millrace")
}

pub(crate) fn numa_node(address: Address) -> Option<u32> {
    match address {}
}
