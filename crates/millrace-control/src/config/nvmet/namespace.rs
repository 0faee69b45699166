//! A namespace of nvmet's.

use std::collections::HashSet;

use serde_json::json;
use uuid::Uuid;

use super::backing::Backings;
use super::{Import, Node};
use crate::Error;

/// It exists on every port, and holds the namespaces that name no other.
pub(super) const DEFAULT_ANA_GROUP: u32 = 1;

const KEYS: [&str; 6] = ["nsid", "enable", "device", "ana", "ana_grpid", "resv"];

pub(super) struct Namespace<'a> {
    node: Node<'a>,
    pub(super) nsid: u32,
    pub(super) path: String,
    pub(super) ana_group: u32,
    uuid: Option<Uuid>,
    nguid: Uuid,
    has_reservations: bool,
}

/// Those that hosts see.
pub(super) fn enabled<'a>(
    subsystem: &Node<'a>,
    notices: &mut Vec<String>,
) -> Result<Vec<Namespace<'a>>, Error> {
    let mut nsids = HashSet::new();
    let mut namespaces = Vec::new();
    for node in subsystem.objects("namespaces", &KEYS)? {
        let nsid = node.number("nsid")?.ok_or_else(|| node.missing("nsid"))?;
        let node = node.named(subsystem, format_args!("namespace {nsid}"));
        if nsid == 0 || nsid == u32::MAX {
            return Err(node.error(format_args!("an NSID is from 1 to {}", u32::MAX - 1)));
        }
        if !nsids.insert(nsid) {
            return Err(node.error("it is given twice; keep one"));
        }
        if node.flag("enable")? {
            namespaces.push(Namespace::read(node, nsid)?);
        } else {
            notices.push(node.say("it is disabled, so it is not served"));
        }
    }
    Ok(namespaces)
}

impl<'a> Namespace<'a> {
    fn read(node: Node<'a>, nsid: u32) -> Result<Self, Error> {
        let device = node.group("device", &["path", "uuid", "nguid"])?;
        let identifier = |key| {
            let parse = |text: String| {
                let cause = format_args!("{key:?} must be 32 hexadecimal digits, not {text:?}");
                Uuid::try_parse(&text.replace(['-', ':'], "")).map_err(|_| device.error(cause))
            };
            device.text(key)?.map(parse).transpose()
        };
        // nvmetcli saves the group in both places, and restores them in this order.
        let ana_group =
            node.ana_group("ana_grpid")?.or(node.group("ana", &["grpid"])?.ana_group("grpid")?);
        Ok(Self {
            nsid,
            path: device.text("path")?.ok_or_else(|| device.missing("path"))?,
            ana_group: ana_group.unwrap_or(DEFAULT_ANA_GROUP),
            uuid: identifier("uuid")?,
            nguid: identifier("nguid")?.unwrap_or_default(),
            has_reservations: node.group("resv", &["enable"])?.flag("enable")?,
            node,
        })
    }

    pub(super) fn add(
        &self,
        nqn: &str,
        backings: &Backings,
        import: &mut Import,
    ) -> Result<(), Error> {
        if self.has_reservations {
            if backings.is_shared(&self.path) {
                return Err(self.node.error(
                    "it has reservations, which a path that backs several namespaces cannot have; \
                     give it a path of its own, or set \"enable\" in \"resv\" to 0",
                ));
            }
            let notice = "nvmet saves no reservations, so hosts must register again";
            import.notices.push(self.node.say(notice));
        }
        let name = format!("{nqn}n{}", self.nsid);
        let (disk, notice) = backings.spell(&self.path, &name);
        import.notices.extend(notice.map(|notice| self.node.say(notice)));
        let params = json!({"name": name, "disk": disk});
        import.calls.push(self.node.call("millrace_disk_create", params));

        let nguid = format!("{:X}", self.nguid.simple());
        let mut namespace = json!({"bdev_name": name, "nsid": self.nsid, "nguid": nguid, "anagrpid": self.ana_group});
        if let Some(uuid) = self.uuid {
            namespace["uuid"] = uuid.to_string().into();
        }
        let params = json!({"nqn": nqn, "namespace": namespace});
        import.calls.push(self.node.call("nvmf_subsystem_add_ns", params));
        Ok(())
    }
}
