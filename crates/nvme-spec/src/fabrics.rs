//! Fabrics commands: Connect and the property accesses that stand in for registers.

use bitfield_struct::bitfield;

use crate::command::{join, split};
use crate::register::Register;
use crate::{AdminOpcode, Command, Nqn, Nsid, Psdt, Sgl, U16, U32};

/// In an admin Connect or a discovery entry: any new controller.
pub const CNTLID_DYNAMIC: u16 = 0xffff;
/// The highest identifier that a controller may have.
pub const CNTLID_MAX: u16 = 0xffef;
/// The SQHD of a Connect response that agrees to disable flow control.
pub const SQHD_DISABLED: u16 = 0xffff;
/// The number of admin queue entries that every controller supports.
pub const MIN_ADMIN_QUEUE_ENTRIES: u16 = 32;

open_enum! {
    /// A fabrics command's type (FCTYPE).
    pub enum FabricsType {
        PROPERTY_SET = 0x00,
        CONNECT = 0x01,
        PROPERTY_GET = 0x04,
        AUTHENTICATION_SEND = 0x05,
        AUTHENTICATION_RECEIVE = 0x06,
    }
}

masks! {
    /// Connect attributes.
    pub mod cattr: u8 {
        /// The host asks for submission queue flow control to be off.
        DISABLE_SQ_FLOW_CONTROL = 1 << 2,
    }
}

layout! {
    /// A [`Command`] read as Connect. The two convert with `From`.
    pub struct Connect [64] {
        0 => pub opcode: u8,
        1 => pub flags: u8,
        2 => pub cid: U16,
        4 => pub fctype: FabricsType,
        5 => pub rsvd5: [u8; 19],
        /// Describes the [`ConnectData`].
        24 => pub dptr: Sgl,
        /// Record format. Only zero is defined.
        40 => pub recfmt: U16,
        /// The queue to create. Zero is the admin queue.
        42 => pub qid: U16,
        /// Submission queue entries.
        44 => pub sqsize_z: U16,
        /// See [`cattr`].
        46 => pub cattr: u8,
        47 => pub rsvd47: u8,
        /// Keep-alive timeout in milliseconds, for the admin queue only. Zero is none.
        48 => pub kato: U32,
        52 => pub rsvd52: [u8; 12],
    }
}

impl Connect {
    /// A Connect without attributes.
    pub fn new(qid: u16, sqsize_z: u16, kato_ms: u32) -> Self {
        Self {
            qid: qid.into(),
            sqsize_z: sqsize_z.into(),
            kato: kato_ms.into(),
            ..Command::fabrics(FabricsType::CONNECT).into()
        }
    }
}

impl From<Command> for Connect {
    fn from(command: Command) -> Self {
        zerocopy::transmute!(command)
    }
}

impl From<Connect> for Command {
    fn from(connect: Connect) -> Self {
        zerocopy::transmute!(connect)
    }
}

layout! {
    /// The data of a Connect.
    pub struct ConnectData [1024] {
        /// Host identifier.
        0 => pub hostid: [u8; 16],
        /// The controller to join, or [`CNTLID_DYNAMIC`].
        16 => pub cntlid: U16,
        18 => pub rsvd18: [u8; 238],
        256 => pub subnqn: [u8; 256],
        512 => pub hostnqn: [u8; 256],
        768 => pub rsvd768: [u8; 256],
    }
}

impl ConnectData {
    /// Names the host and the controller that it wants.
    pub fn new(hostid: [u8; 16], cntlid: u16, subnqn: &Nqn, hostnqn: &Nqn) -> Self {
        Self {
            hostid,
            cntlid: cntlid.into(),
            subnqn: subnqn.to_wire(),
            hostnqn: hostnqn.to_wire(),
            ..Self::default()
        }
    }
}

/// Dword 0 of a Connect that succeeded.
#[bitfield(u32)]
#[derive(PartialEq, Eq)]
pub struct ConnectResult {
    /// The controller that the queue belongs to.
    pub cntlid: u16,
    __: bool,
    /// The host must authenticate before it uses the queue.
    pub atr: bool,
    /// It must do so, and then set up a secure channel.
    pub ascr: bool,
    #[bits(13)]
    __: u16,
}

/// Dword 0 of a Connect that failed with invalid parameters.
#[bitfield(u32)]
#[derive(PartialEq, Eq)]
pub struct InvalidParameter {
    /// The parameter's byte offset.
    pub ipo: u16,
    /// IATTR bit 0: the offset is in the data and not in the command.
    pub in_data: bool,
    #[bits(15)]
    __: u16,
}

macro_rules! parameters {
    ($($name:ident = $layout:ident.$field:ident, $in_data:literal, $words:literal;)*) => {
        impl InvalidParameter {
            $(
                #[doc = concat!("The ", $words, ".")]
                pub const $name: Self = Self::new()
                    .with_ipo(core::mem::offset_of!($layout, $field) as u16)
                    .with_in_data($in_data);
            )*

            /// The parameter in plain words, if the offset is that of a known one.
            pub fn name(self) -> Option<&'static str> {
                match Self::new().with_ipo(self.ipo()).with_in_data(self.in_data()) {
                    $(Self::$name => Some($words),)*
                    _ => None,
                }
            }
        }
    };
}

parameters! {
    RECFMT = Connect.recfmt, false, "record format";
    QID = Connect.qid, false, "queue identifier";
    SQSIZE = Connect.sqsize_z, false, "queue size";
    CATTR = Connect.cattr, false, "connect attributes";
    KATO = Connect.kato, false, "keep-alive timeout";
    HOSTID = ConnectData.hostid, true, "host identifier";
    CNTLID = ConnectData.cntlid, true, "controller identifier";
    SUBNQN = ConnectData.subnqn, true, "subsystem NQN";
    HOSTNQN = ConnectData.hostnqn, true, "host NQN";
}

open_enum! {
    /// The width of a property access.
    pub enum PropertySize {
        FOUR_BYTES = 0,
        EIGHT_BYTES = 1,
    }
}

impl Command {
    pub(crate) fn fabrics(fctype: FabricsType) -> Self {
        let mut command = Self::new(AdminOpcode::FABRICS.0, Nsid(fctype.0.into()));
        command.set_dptr(Psdt::SGL, Sgl::default());
        command
    }

    /// The type of a fabrics command, or `None` for any other.
    #[inline]
    pub fn fabrics_type(&self) -> Option<FabricsType> {
        self.is_fabrics().then_some(FabricsType(self.nsid.get() as u8))
    }

    /// Property Get, at the register's own width.
    pub fn property_get(register: Register) -> Self {
        Self::property(FabricsType::PROPERTY_GET, register)
    }

    /// Property Set, at the register's own width.
    pub fn property_set(register: Register, value: u64) -> Self {
        let (cdw12, cdw13) = split(value);
        Self { cdw12, cdw13, ..Self::property(FabricsType::PROPERTY_SET, register) }
    }

    fn property(fctype: FabricsType, register: Register) -> Self {
        Self {
            cdw10: u32::from(register.size().0).into(),
            cdw11: register.0.into(),
            ..Self::fabrics(fctype)
        }
    }

    /// The register that a Property Get or Set names.
    pub fn property_register(&self) -> Register {
        Register(self.cdw11.get())
    }

    /// The width that a Property Get or Set states.
    pub fn property_size(&self) -> PropertySize {
        PropertySize(self.cdw10.get() as u8 & 0b111)
    }

    /// The value of a Property Set. Only the low half counts in a four-byte one.
    pub fn property_value(&self) -> u64 {
        join(self.cdw12, self.cdw13)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::Direction;

    #[test]
    fn a_connect_has_the_specified_bytes() {
        let connect =
            Connect { cattr: cattr::DISABLE_SQ_FLOW_CONTROL, ..Connect::new(2, 127, 5000) };
        let mut command = Command::from(connect);
        command.set_sgl(Sgl::in_capsule(0, 1024));
        let expected: [[u8; 8]; 8] = [
            [0x7f, 0x40, 0, 0, 0x01, 0, 0, 0],
            [0; 8],
            [0; 8],
            [0; 8],
            [0, 0x04, 0, 0, 0, 0, 0, 0x01],
            [0, 0, 2, 0, 127, 0, 0x04, 0],
            [0x88, 0x13, 0, 0, 0, 0, 0, 0],
            [0; 8],
        ];
        assert_eq!(command.as_bytes(), expected.as_flattened());
        assert_eq!(command.direction(), Direction::HostToController);
    }

    #[test]
    fn connect_data_holds_the_subsystem_before_the_host() {
        let host = "nqn.2026-01.org.example:h".parse().unwrap();
        let data = ConnectData::new([7; 16], CNTLID_DYNAMIC, &Nqn::DISCOVERY, &host);
        assert_eq!(data.as_bytes()[15..19], [7, 0xff, 0xff, 0]);
        assert!(data.as_bytes()[256..].starts_with(b"nqn.2014-08.org.nvmexpress.discovery\0"));
        assert!(data.as_bytes()[512..].starts_with(b"nqn.2026-01.org.example:h\0"));
    }

    #[test]
    fn an_invalid_parameter_is_located_and_named() {
        assert_eq!(InvalidParameter::SQSIZE.into_bits(), 44);
        assert_eq!(InvalidParameter::SUBNQN.into_bits(), 0x1_0100);
        assert_eq!(InvalidParameter::from_bits(0xff01_0200).name(), Some("host NQN"));
        assert_eq!(InvalidParameter::from_bits(0x0200).name(), None);
    }

    #[test]
    fn a_property_access_has_its_registers_width_and_no_data() {
        let get = Command::property_get(Register::CAP);
        assert_eq!(get.as_bytes()[..5], [0x7f, 0x40, 0, 0, 0x04]);
        assert_eq!(get.as_bytes()[40..48], [1, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(
            (get.property_size(), get.direction()),
            (PropertySize::EIGHT_BYTES, Direction::None)
        );

        let set = Command::property_set(Register::CC, 0x0046_0001);
        assert_eq!(set.as_bytes()[40..52], [0, 0, 0, 0, 0x14, 0, 0, 0, 1, 0, 0x46, 0]);
        assert_eq!((set.property_register(), set.property_value()), (Register::CC, 0x0046_0001));
    }
}
