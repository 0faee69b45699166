//! NVMe Qualified Names, which identify hosts and subsystems.

use core::fmt;
use core::str::FromStr;

const UUID_PREFIX: &str = "nqn.2014-08.org.nvmexpress:uuid:";
const MAX_LABEL_LEN: usize = 63;

/// An NVMe Qualified Name: 1 to 223 bytes of UTF-8 without a NUL, compared byte for byte.
// Zeros fill the rest of the array, so the derived order is that of the text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nqn {
    bytes: [u8; Self::MAX_LEN],
    len: u8,
}

impl Nqn {
    /// The longest name, in bytes.
    pub const MAX_LEN: usize = 223;
    /// The size of the field that carries a name.
    pub const WIRE_LEN: usize = 256;
    /// The name to which every discovery subsystem answers.
    pub const DISCOVERY: Self = Self::copy_of("nqn.2014-08.org.nvmexpress.discovery");

    /// The caller has checked the length.
    const fn copy_of(name: &str) -> Self {
        let mut bytes = [0; Self::MAX_LEN];
        bytes.split_at_mut(name.len()).0.copy_from_slice(name.as_bytes());
        Self { bytes, len: name.len() as u8 }
    }

    /// Takes a name of any form, as peers in the field do not all keep to the specified ones.
    pub fn lenient(name: &str) -> Result<Self, NqnError> {
        match name.len() {
            0 => Err(NqnError::Empty),
            len if len > Self::MAX_LEN => Err(NqnError::TooLong),
            _ if name.contains('\0') => Err(NqnError::Nul),
            _ => Ok(Self::copy_of(name)),
        }
    }

    /// Reads a NUL-terminated name of any form, ignoring what follows the NUL.
    pub fn from_wire(field: &[u8; Self::WIRE_LEN]) -> Result<Self, NqnError> {
        let len = field.iter().position(|&byte| byte == 0).ok_or(NqnError::TooLong)?;
        Self::lenient(str::from_utf8(&field[..len]).map_err(|_| NqnError::NotUtf8)?)
    }

    /// The name, padded with NULs.
    pub fn to_wire(&self) -> [u8; Self::WIRE_LEN] {
        let mut field = [0; Self::WIRE_LEN];
        field[..Self::MAX_LEN].copy_from_slice(&self.bytes);
        field
    }

    /// The name's exact text.
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).expect("an NQN is copied from a whole str")
    }

    /// Whether this is the well-known discovery name.
    pub fn is_discovery(&self) -> bool {
        *self == Self::DISCOVERY
    }
}

/// Accepts the discovery name, the UUID form and `nqn.yyyy-mm.reverse.domain:name`.
impl FromStr for Nqn {
    type Err = NqnError;

    fn from_str(name: &str) -> Result<Self, NqnError> {
        let nqn = Self::lenient(name)?;
        match name.strip_prefix(UUID_PREFIX) {
            Some(uuid) if has_shape(uuid, "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx") => {}
            Some(_) => return Err(NqnError::Uuid),
            None if nqn.is_discovery() => {}
            None => check_domain_form(name)?,
        }
        Ok(nqn)
    }
}

fn check_domain_form(name: &str) -> Result<(), NqnError> {
    let rest = name.strip_prefix("nqn.").ok_or(NqnError::Prefix)?;
    let (_, rest) = rest
        .split_once('.')
        .filter(|(date, _)| has_shape(date, "dddd-dd"))
        .ok_or(NqnError::Date)?;
    let (domain, _) =
        rest.split_once(':').filter(|(_, own)| !own.is_empty()).ok_or(NqnError::MissingName)?;
    // SPDK lets the domain be empty or end in a dot, and names made there must work here.
    if domain.split_terminator('.').all(is_label) { Ok(()) } else { Err(NqnError::Domain) }
}

/// Matches `text` to a pattern in which `d` is a decimal digit and `x` a hexadecimal one.
fn has_shape(text: &str, pattern: &str) -> bool {
    text.len() == pattern.len()
        && text.bytes().zip(pattern.bytes()).all(|(byte, wanted)| match wanted {
            b'd' => byte.is_ascii_digit(),
            b'x' => byte.is_ascii_hexdigit(),
            _ => byte == wanted,
        })
}

/// Whether `label` is one part of a domain name, by RFC 1034.
fn is_label(label: &str) -> bool {
    label.len() <= MAX_LABEL_LEN
        && label.starts_with(|c: char| c.is_ascii_alphabetic())
        && !label.ends_with('-')
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

/// Escapes control characters, so that a peer's name cannot forge a log line.
impl fmt::Display for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.as_str();
        if name.contains(char::is_control) { name.escape_debug().fmt(f) } else { f.pad(name) }
    }
}

impl fmt::Debug for Nqn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

/// Why some text is not an NQN. The caller's message should quote the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NqnError {
    /// There is no text.
    Empty,
    /// It is over [`Nqn::MAX_LEN`] bytes, or its field has no NUL.
    TooLong,
    /// It contains a NUL.
    Nul,
    /// Its bytes are not UTF-8.
    NotUtf8,
    /// It does not start with `nqn.`.
    Prefix,
    /// `yyyy-mm.` does not follow the prefix.
    Date,
    /// The reversed domain has an invalid label.
    Domain,
    /// `:name` does not follow the domain.
    MissingName,
    /// It has the UUID prefix without a UUID.
    Uuid,
}

impl fmt::Display for NqnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const EXAMPLE: &str = "nqn.2026-01.com.example:disk1";
        match self {
            Self::Empty => f.write_str("an NQN cannot be empty"),
            Self::TooLong => write!(f, "an NQN can be at most {} bytes long", Nqn::MAX_LEN),
            Self::Nul => f.write_str("an NQN cannot contain a NUL"),
            Self::NotUtf8 => f.write_str("an NQN must be UTF-8"),
            Self::Prefix => write!(f, "an NQN must start with \"nqn.\", as in {EXAMPLE}"),
            Self::Date => {
                write!(f, "an NQN needs a date (yyyy-mm) and a dot after \"nqn.\", as in {EXAMPLE}")
            }
            Self::Domain => write!(
                f,
                "each part of an NQN's domain must be 1 to {MAX_LABEL_LEN} letters, digits or \
                 hyphens, start with a letter and not end with a hyphen, as in {EXAMPLE}"
            ),
            Self::MissingName => {
                write!(f, "an NQN needs a colon and a name after its domain, as in {EXAMPLE}")
            }
            Self::Uuid => write!(
                f,
                "an NQN that starts with \"{UUID_PREFIX}\" must end with a UUID \
                 (8-4-4-4-12 hexadecimal digits)"
            ),
        }
    }
}

impl core::error::Error for NqnError {}

#[cfg(test)]
mod tests {
    use std::format;
    use std::string::ToString;

    use super::*;

    fn field(bytes: &[u8]) -> [u8; 256] {
        let mut field = [0; 256];
        field[..bytes.len()].copy_from_slice(bytes);
        field
    }

    #[test]
    fn well_formed_names_parse_and_survive_the_wire() {
        for name in [
            "nqn.2016-06.io.spdk:cnode1",
            "nqn.2014-08.org.nvmexpress.discovery",
            "nqn.2014-08.org.nvmexpress:uuid:11111111-aaaa-BBBB-4444-555555555555",
            "nqn.2026-01.com.ex--4mple:диск:1",
            "nqn.2026-01.com.:x",
            "nqn.2026-01.:x",
            &format!("nqn.2026-01.{}:x", "a".repeat(63)),
            &format!("{:x<223}", "nqn.2026-01.com.example:"),
        ] {
            let nqn: Nqn = name.parse().expect(name);
            assert_eq!(nqn.to_string(), name);
            assert_eq!(nqn.to_wire(), field(name.as_bytes()));
            assert_eq!(Nqn::from_wire(&nqn.to_wire()), Ok(nqn));
        }
    }

    #[test]
    fn a_malformed_name_is_refused_with_its_cause() {
        for (name, cause) in [
            ("", NqnError::Empty),
            (&format!("{:x<224}", "nqn.2026-01.com.example:"), NqnError::TooLong),
            ("nqn.2026-01.com.example:a\0b", NqnError::Nul),
            ("iqn.2026-01.com.example:x", NqnError::Prefix),
            ("nqn.2026-1.com.example:x", NqnError::Date),
            ("nqn.2026-é.com.example:x", NqnError::Date),
            ("nqn.2026-01.com.example", NqnError::MissingName),
            ("nqn.2026-01.com.example:", NqnError::MissingName),
            ("nqn.2026-01.com..example:x", NqnError::Domain),
            ("nqn.2026-01.com.4example:x", NqnError::Domain),
            ("nqn.2026-01.com-.example:x", NqnError::Domain),
            ("nqn.2026-01.com.ex_ample:x", NqnError::Domain),
            (&format!("nqn.2026-01.{}.b:x", "a".repeat(64)), NqnError::Domain),
            ("nqn.2014-08.org.nvmexpress:uuid:1111", NqnError::Uuid),
            (
                "nqn.2014-08.org.nvmexpress:uuid:g1111111-2222-3333-4444-555555555555",
                NqnError::Uuid,
            ),
        ] {
            assert_eq!(name.parse::<Nqn>(), Err(cause), "{name}");
        }
    }

    #[test]
    fn the_wire_needs_only_terminated_text() {
        assert_eq!(Nqn::from_wire(&field(b"testnqn\0\xff")), Ok(Nqn::copy_of("testnqn")));
        assert_eq!(Nqn::from_wire(&field(b"")), Err(NqnError::Empty));
        assert_eq!(Nqn::from_wire(&field(b"\xff")), Err(NqnError::NotUtf8));
        assert_eq!(Nqn::from_wire(&field(&[b'a'; 224])), Err(NqnError::TooLong));
        assert_eq!(Nqn::from_wire(&[b'a'; 256]), Err(NqnError::TooLong));
    }

    #[test]
    fn control_characters_are_shown_escaped() {
        assert_eq!(Nqn::lenient("a\nb").unwrap().to_string(), r"a\nb");
    }

    #[test]
    fn names_sort_as_text() {
        assert!(["a", "ab", "b"].map(Nqn::copy_of).is_sorted());
    }
}
