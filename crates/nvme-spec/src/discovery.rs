//! The discovery log (70h): a header, and then an entry for each way to reach a subsystem.

use crate::{U16, U64};

layout! {
    /// The start of the discovery log.
    pub struct DiscoveryHeader [1024] {
        /// Changes whenever the entries do.
        0 => pub genctr: U64,
        /// The number of entries.
        8 => pub numrec: U64,
        /// Record format. Only zero is defined.
        16 => pub recfmt: U16,
        18 => pub rsvd18: [u8; 1006],
    }
}

layout! {
    /// One subsystem on one port.
    pub struct DiscoveryEntry [1024] {
        0 => pub trtype: TransportType,
        1 => pub adrfam: AddressFamily,
        2 => pub subtype: SubsystemType,
        /// See [`treq`].
        3 => pub treq: u8,
        4 => pub portid: U16,
        /// The controller to ask for, usually [`CNTLID_DYNAMIC`](crate::fabrics::CNTLID_DYNAMIC).
        6 => pub cntlid: U16,
        /// The most admin queue entries, counted from one.
        8 => pub asqsz: U16,
        /// See [`eflags`].
        10 => pub eflags: U16,
        12 => pub rsvd12: [u8; 20],
        /// The service, such as a port number, in padded ASCII.
        32 => pub trsvcid: [u8; 32],
        64 => pub rsvd64: [u8; 192],
        256 => pub subnqn: [u8; 256],
        /// The address, in padded ASCII.
        512 => pub traddr: [u8; 256],
        /// Transport specific address subtype. All zeros for TCP without TLS.
        768 => pub tsas: [u8; 256],
    }
}

open_enum! {
    /// A transport (TRTYPE).
    pub enum TransportType {
        RDMA = 1,
        FIBRE_CHANNEL = 2,
        TCP = 3,
        INTRA_HOST = 0xfe,
    }
}

open_enum! {
    /// The kind of a transport address (ADRFAM).
    pub enum AddressFamily {
        IPV4 = 1,
        IPV6 = 2,
        INFINIBAND = 3,
        FIBRE_CHANNEL = 4,
        INTRA_HOST = 0xfe,
    }
}

open_enum! {
    /// What an entry leads to (SUBTYPE).
    pub enum SubsystemType {
        /// Another discovery subsystem.
        REFERRAL = 1,
        /// A subsystem that may have namespaces.
        NVM = 2,
        /// The discovery subsystem that gave this log.
        CURRENT_DISCOVERY = 3,
    }
}

masks! {
    /// Transport requirements.
    pub mod treq: u8 {
        /// The field that holds zero or one of the next two values.
        SECURE_CHANNEL_MASK = 0b11,
        SECURE_CHANNEL_REQUIRED = 0b01,
        SECURE_CHANNEL_NOT_REQUIRED = 0b10,
        /// Submission queue flow control can be turned off.
        DISABLE_SQ_FLOW_CONTROL = 1 << 2,
    }
}

masks! {
    /// Entry flags.
    pub mod eflags: u16 {
        /// Every port of this discovery subsystem that has this flag gives the same log.
        DUPRETINFO = 1 << 0,
        /// The discovery subsystem supports explicit persistent connections.
        EPCSD = 1 << 1,
    }
}
