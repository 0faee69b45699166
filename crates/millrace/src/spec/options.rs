//! What follows the `?`.

use std::path::PathBuf;

use bdev_core::FileEngine;
use nvme_spec::{Fabric, Nqn};
use uuid::Uuid;

use super::percent::unescape;
use super::size::parse_size;
use super::{Source, rbd};
use crate::error::{ParseSpecError, refuse};

/// The one above it means every namespace.
const MAX_NSID: u32 = u32::MAX - 1;

const COMMON: [&str; 4] = ["nsid", "uuid", "nguid", "read_only"];
const MEMORY: &[&str] = &["block_size"];
const FILE: &[&str] = &["block_size", "size", "shared", "engine"];
const TCP: &[&str] = &["digests", "hostnqn", "key_file", "ctrlr_key_file", "adq", "priority"];
const RDMA: &[&str] = &["hostnqn", "key_file", "ctrlr_key_file"];
const RBD: &[&str] = &["block_size", "conf", "user", "keyring", "cores", ANY_SETTING];
const ANY_SETTING: &str = "ceph.NAME";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) block_size: Option<u32>,
    pub(crate) size: Option<u64>,
    pub(crate) nsid: Option<u32>,
    pub(crate) uuid: Option<Uuid>,
    pub(crate) nguid: Option<[u8; 16]>,
    pub(crate) read_only: bool,
    pub(crate) shared: bool,
    pub(crate) engine: Option<FileEngine>,
    pub(crate) header_digest: bool,
    pub(crate) data_digest: bool,
    pub(crate) adq: bool,
    pub(crate) priority: Option<u32>,
    pub(crate) host_nqn: Option<String>,
    pub(crate) cluster: Box<bdev_rbd::Cluster>,
    /// The host's, and the controller's.
    pub(crate) key_files: Box<[Option<PathBuf>; 2]>,
}

/// An option's name, and its value if it has an `=`.
pub(super) type Pair<'a> = (&'a str, Option<&'a str>);

/// The disk that `spelling` names, and its options.
pub(super) fn split(spelling: &str) -> (&str, &str) {
    spelling.rsplit_once('?').unwrap_or((spelling, ""))
}

pub(super) fn pairs(query: &str) -> impl Iterator<Item = Pair<'_>> {
    query.split_terminator('&').map(|option| match option.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (option, None),
    })
}

pub(super) fn exists(name: &str) -> bool {
    [&COMMON, FILE, TCP, RBD].iter().any(|names| names.contains(&as_listed(name)))
}

fn as_listed(name: &str) -> &str {
    if name.starts_with(rbd::SETTING) { ANY_SETTING } else { name }
}

impl Options {
    pub(super) fn parse(pairs: &[Pair<'_>], source: &Source) -> Result<Self, ParseSpecError> {
        let (what, own) = match source {
            Source::Malloc(_) => ("a RAM disk", MEMORY),
            Source::Null(_) => ("a null disk", MEMORY),
            Source::File(_) => ("a file or block device", FILE),
            Source::Pcie(_) => ("a PCIe drive", &[][..]),
            Source::Remote { fabric: Fabric::Tcp, .. } => ("a remote disk", TCP),
            Source::Remote { fabric: Fabric::Rdma, .. } => ("a disk over RDMA", RDMA),
            Source::Rbd(_) => ("a Ceph image", RBD),
        };
        let mut options = Self::default();
        for (index, &(name, value)) in pairs.iter().enumerate() {
            if !COMMON.contains(&name) && !own.contains(&as_listed(name)) {
                let takes = [own, &COMMON].concat().join(", ");
                if exists(name) {
                    refuse!("the option {name} does not apply to {what}, which takes {takes}");
                }
                refuse!("there is no option {name:?}; {what} takes {takes}");
            }
            if pairs[..index].iter().any(|&(earlier, _)| earlier == name) {
                refuse!("the option {name} is given twice; keep one");
            }
            options.set(name, value)?;
        }
        if let [None, Some(_)] = *options.key_files {
            refuse!("ctrlr_key_file needs a key_file beside it");
        }
        Ok(options)
    }

    /// As in SPDK, a priority turns busy polling on.
    #[cfg(feature = "tcp")]
    pub(crate) fn sockets(&self) -> nvmf_tcp::SocketOptions {
        let priority = self.priority.unwrap_or(self.adq.into());
        let sockets = nvmf_tcp::SocketOptions::new().priority(priority).place_by_queue(self.adq);
        sockets.busy_poll(self.adq || priority != 0)
    }

    fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), ParseSpecError> {
        match (name, value) {
            ("read_only", _) => self.read_only = flag(name, value)?,
            ("shared", _) => self.shared = flag(name, value)?,
            ("adq", _) => self.adq = flag(name, value)?,
            (_, Some(text)) if as_listed(name) == ANY_SETTING => {
                rbd::set(&mut self.cluster, name, text)?
            }
            (_, None | Some("")) => refuse!("the option {name} needs a value; write {name}=VALUE"),
            ("size", Some(text)) => self.size = Some(parse_size(text)?),
            ("block_size", Some(text)) => match parse_size(text)? {
                size @ 512..=65_536 if size.is_power_of_two() => {
                    self.block_size = Some(size as u32);
                }
                _ => refuse!("block_size={text} is not a power of two from 512 to 64K"),
            },
            ("nsid", Some(text)) => match text.parse() {
                Ok(nsid @ 1..=MAX_NSID) => self.nsid = Some(nsid),
                _ => refuse!("nsid={text} is not a number from 1 to {MAX_NSID}"),
            },
            ("priority", Some(text)) => match text.parse() {
                Ok(priority) => self.priority = Some(priority),
                Err(_) => refuse!("priority={text} is not a whole number"),
            },
            ("uuid", Some(text)) => self.uuid = Some(identifier(name, text)?),
            ("nguid", Some(text)) => self.nguid = Some(identifier(name, text)?.into_bytes()),
            ("engine", Some(text)) => match text.to_ascii_lowercase().as_str() {
                "uring" => self.engine = Some(FileEngine::Uring),
                "aio" => self.engine = Some(FileEngine::Aio),
                _ => refuse!("there is no engine {text:?}; choose uring or aio"),
            },
            ("digests", Some(text)) => {
                (self.header_digest, self.data_digest) = match text.to_ascii_lowercase().as_str() {
                    "header" => (true, false),
                    "data" => (false, true),
                    "both" => (true, true),
                    _ => refuse!("there are no digests {text:?}; choose header, data or both"),
                }
            }
            ("key_file", Some(path)) => self.key_files[0] = Some(unescape(path)?.into()),
            ("ctrlr_key_file", Some(path)) => self.key_files[1] = Some(unescape(path)?.into()),
            ("hostnqn", Some(text)) => match text.parse::<Nqn>() {
                Ok(_) => self.host_nqn = Some(text.into()),
                Err(cause) => refuse!("hostnqn={text} is not an NQN: {cause}"),
            },
            ("conf" | "user" | "keyring" | "cores", Some(text)) => {
                rbd::set(&mut self.cluster, name, text)?
            }
            _ => unreachable!("{name} is in a table of options, but is not read"),
        }
        Ok(())
    }
}

fn flag(name: &str, value: Option<&str>) -> Result<bool, ParseSpecError> {
    match value {
        None | Some("true" | "1") => Ok(true),
        Some("false" | "0") => Ok(false),
        Some(text) => refuse!("{name}={text} is neither true nor false; write just {name}"),
    }
}

fn identifier(name: &str, text: &str) -> Result<Uuid, ParseSpecError> {
    match Uuid::try_parse(text) {
        Ok(id) if id.is_nil() => {
            refuse!("hosts take a {name} of all zeroes as none; make one with uuidgen")
        }
        Ok(id) => Ok(id),
        Err(_) => refuse!(
            "{name}={text} is not 32 hexadecimal digits, plain or as 8-4-4-4-12; \
             make one with uuidgen"
        ),
    }
}
