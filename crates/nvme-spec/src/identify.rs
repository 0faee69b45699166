//! The structures that Identify returns.

mod controller;
mod namespace;

pub use controller::*;
pub use namespace::*;

/// The size of every Identify structure, in bytes.
pub const DATA_LEN: usize = 4096;

open_enum! {
    /// Which structure an Identify asks for (Controller or Namespace Structure).
    pub enum Cns {
        /// See [`IdentifyNamespace`].
        NAMESPACE = 0x00,
        /// See [`IdentifyController`].
        CONTROLLER = 0x01,
        /// A [`NamespaceList`] of the active identifiers above the command's.
        ACTIVE_NAMESPACES = 0x02,
        /// See [`descriptors`].
        NAMESPACE_DESCRIPTORS = 0x03,
        COMMAND_SET_NAMESPACE = 0x05,
        /// For the NVM command set, see [`NvmController`].
        COMMAND_SET_CONTROLLER = 0x06,
        COMMAND_SET_ACTIVE_NAMESPACES = 0x07,
        /// See [`IndependentNamespace`].
        INDEPENDENT_NAMESPACE = 0x08,
        ALLOCATED_NAMESPACES = 0x10,
        ALLOCATED_NAMESPACE = 0x11,
        NAMESPACE_CONTROLLERS = 0x12,
        CONTROLLERS = 0x13,
        COMMAND_SETS = 0x1c,
    }
}

open_enum! {
    /// A command set identifier.
    pub enum Csi {
        NVM = 0,
        KEY_VALUE = 1,
        ZONED = 2,
    }
}
