//! What bring-up found, and what it switched on.

/// Facts about an open [`Port`](crate::Port).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The address that the port was given at the factory.
    pub mac_address: [u8; 6],
    /// The versions of the firmware and of its API, for people to read.
    pub firmware: String,
    /// The name and version of the adapter's DDP package. `None` in safe mode.
    pub package: Option<String>,
    /// IP packets get a hash, which chooses their queue.
    pub rss: bool,
    /// The checksums of received packets are checked.
    pub rx_checksums: bool,
    /// A packet may ask for its checksums to be filled in.
    pub tx_checksums: bool,
    /// A packet may ask for a VLAN tag to be inserted.
    pub insert_vlan: bool,
    /// A TCP packet may ask to be cut into segments.
    pub tso: bool,
}
