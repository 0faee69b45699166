//! The NQN and the identifier by which targets know this host.

use std::sync::OnceLock;
use std::{fs, io};

use nvme_spec::Nqn;
use uuid::{Uuid, uuid};

use crate::error::{Error, ErrorKind, error};

const UUID_FORM: &str = "nqn.2014-08.org.nvmexpress:uuid:";
/// Users list the names that this yields in their targets, so it can never change.
const DERIVED: Uuid = uuid!("6f1c1b0e-53c8-4d0b-9a57-0c4f7d2e8b31");

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HostName {
    pub(crate) nqn: Nqn,
    pub(crate) id: Uuid,
}

impl HostName {
    pub(crate) fn parse(name: &str) -> Result<Self, Error> {
        let invalid = |cause| error(ErrorKind::InvalidInput, format!("host NQN {name:?}: {cause}"));
        name.parse().map(Self::from_nqn).map_err(invalid)
    }

    pub(crate) fn of_this_machine() -> Result<Self, Error> {
        static NAME: OnceLock<HostName> = OnceLock::new();
        if let Some(name) = NAME.get() {
            return Ok(name.clone());
        }
        let name = Self::from_files(|path| fs::read_to_string(path))?;
        Ok(NAME.get_or_init(|| name).clone())
    }

    /// A failure that may pass, such as a want of descriptors, must not give the host another name.
    fn from_files(read: impl Fn(&str) -> io::Result<String>) -> Result<Self, Error> {
        use io::ErrorKind::{InvalidData, IsADirectory, NotADirectory, NotFound, PermissionDenied};
        let line = |path| match read(path) {
            Ok(text) => {
                let first = text.lines().next().map(str::trim);
                Ok(first.filter(|line| !line.is_empty()).map(String::from))
            }
            Err(cause) => match cause.kind() {
                NotFound | PermissionDenied | InvalidData | IsADirectory | NotADirectory => {
                    Ok(None)
                }
                _ => Err(error(ErrorKind::Unreachable, format!("cannot read {path}: {cause}"))),
            },
        };
        if let Some(nqn) = line("/etc/nvme/hostnqn")?.and_then(|name| Nqn::lenient(&name).ok()) {
            let name = Self::from_nqn(nqn);
            let id = line("/etc/nvme/hostid")?.and_then(|id| id.parse().ok());
            return Ok(Self { id: id.unwrap_or(name.id), ..name });
        }
        // The machine's id is confidential, so only a hash of it goes on the wire.
        let id = line("/etc/machine-id")?
            .map_or_else(Uuid::new_v4, |machine| Uuid::new_v5(&DERIVED, machine.as_bytes()));
        let nqn = Nqn::lenient(&format!("{UUID_FORM}{id}")).expect("a UUID fits an NQN");
        Ok(Self { nqn, id })
    }

    /// Targets expect one identifier to go with one name.
    fn from_nqn(nqn: Nqn) -> Self {
        let own = nqn.as_str().strip_prefix(UUID_FORM).and_then(|id| id.parse().ok());
        Self { id: own.unwrap_or_else(|| Uuid::new_v5(&DERIVED, nqn.as_str().as_bytes())), nqn }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(files: &[(&str, &str)]) -> HostName {
        let read = |path: &str| files.iter().find(|f| f.0 == path).map(|f| f.1.to_owned());
        HostName::from_files(|path| read(path).ok_or(io::ErrorKind::NotFound.into())).unwrap()
    }

    #[test]
    fn a_want_of_descriptors_is_an_error_and_not_another_name() {
        let refusal = HostName::from_files(|_| Err(io::Error::from_raw_os_error(24))).err();
        assert!(refusal.unwrap().to_string().contains("/etc/nvme/hostnqn: Too many open files"));
    }

    #[test]
    fn the_configured_name_and_identifier_come_first() {
        let name = with(&[
            ("/etc/nvme/hostnqn", "nqn.2026-01.com.example:me\n"),
            ("/etc/nvme/hostid", "00000000-0000-0000-0000-000000000007\n"),
            ("/etc/machine-id", "abc\n"),
        ]);
        assert_eq!((name.nqn.as_str(), name.id.as_u128()), ("nqn.2026-01.com.example:me", 7));
    }

    #[test]
    fn a_derived_name_is_valid_and_follows_the_machine() {
        let name = with(&[("/etc/nvme/hostnqn", "\n"), ("/etc/machine-id", "abc\n")]);
        assert_eq!(name, with(&[("/etc/machine-id", "abc")]));
        assert_eq!(name, HostName::parse(name.nqn.as_str()).unwrap());
        assert_ne!(name, with(&[("/etc/machine-id", "abd")]));
    }

    #[test]
    fn derived_names_and_identifiers_never_change() {
        let id = "5bdbde54-f2ee-5ff4-98c9-5cae4594fd00";
        assert_eq!(with(&[("/etc/machine-id", "abc")]).nqn.as_str(), format!("{UUID_FORM}{id}"));
        let named = HostName::parse("nqn.2026-01.com.example:me").unwrap();
        assert_eq!(named.id, uuid!("c86d1659-ebc0-5dce-beee-e4e18db9b818"));
    }

    #[test]
    fn machines_without_an_id_do_not_share_a_name() {
        assert_ne!(with(&[("/etc/machine-id", "")]), with(&[("/etc/machine-id", "")]));
    }
}
