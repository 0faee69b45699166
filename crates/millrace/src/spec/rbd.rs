//! `rbd://POOL/IMAGE`, and the options that say how to reach its cluster.

use bdev_rbd::{Address, Cluster, check_setting, is_secret};

use super::percent::{escape, unescape};
use super::{DiskSpec, Source};
use crate::error::{ParseSpecError, refuse};

const FORM: &str = "rbd://POOL/IMAGE or rbd://POOL/NAMESPACE/IMAGE";
/// What the name of one of Ceph's own options follows.
pub(super) const SETTING: &str = "ceph.";

/// `rest` is what follows `rbd:`.
pub(super) fn parse(rest: &str) -> Result<Address, ParseSpecError> {
    let Some(path) = rest.strip_prefix("//") else { refuse!("the // is missing; write {FORM}") };
    let (pool, namespace, image) = match Vec::from_iter(path.split('/'))[..] {
        [pool, image] => (pool, "", image),
        [pool, namespace, image] if !namespace.is_empty() => (pool, namespace, image),
        _ => ("", "", ""),
    };
    if pool.is_empty() || image.is_empty() {
        refuse!("that does not name a pool and an image; write {FORM}");
    }
    if image.contains('@') {
        refuse!("a snapshot cannot be a disk; make an image of it with `rbd clone`");
    }
    let (pool, namespace, image) = (unescape(pool)?, unescape(namespace)?, unescape(image)?);
    Ok(Address { cluster: Cluster::default(), pool, namespace, image })
}

/// A Ceph user, who may be named with `client.` or without. The result reads as itself again.
pub fn user_id(name: &str) -> Result<String, ParseSpecError> {
    let id = name.strip_prefix("client.").unwrap_or(name);
    if id.is_empty() || id.starts_with("client.") {
        refuse!("{name:?} is not a Ceph user; write one such as admin or client.admin");
    }
    Ok(id.into())
}

/// Reads one of the options that say how to reach the cluster.
pub(super) fn set(cluster: &mut Cluster, name: &str, value: &str) -> Result<(), ParseSpecError> {
    let value = unescape(value)?;
    match name {
        "user" => cluster.user = Some(user_id(&value)?),
        "conf" => cluster.conf = Some(value.into()),
        "keyring" => cluster.keyring = Some(value.into()),
        "cores" => match value.parse() {
            Ok(cores) => cluster.cores = Some(cores),
            Err(cause) => refuse!("cores={value}: {cause}"),
        },
        _ => {
            let name = name.strip_prefix(SETTING).unwrap_or(name);
            cluster.settings.push(check_setting(name, &value).map_err(ParseSpecError)?);
        }
    }
    Ok(())
}

/// Whether `text` has an image's spelling with a secret among its options, well formed or not.
pub(super) fn holds_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let options = text.split(['?', '&']).skip(1).filter_map(|option| option.split_once('='));
    options.map(|(name, _)| name.trim()).any(|name| match name.strip_prefix(SETTING) {
        Some(name) => is_secret(name),
        None => text.contains("rbd:") && is_secret(name),
    })
}

/// The image that `spec` names, if it does.
pub fn image(spec: &DiskSpec) -> Option<Address> {
    match &spec.source {
        Source::Rbd(address) => Some(Address {
            cluster: Cluster::clone(&spec.options.cluster),
            ..Address::clone(address)
        }),
        _ => None,
    }
}

/// The spelling of `address`, with further `options`.
pub fn spell(address: &Address, options: &[String]) -> String {
    let Address { cluster, pool, namespace, image } = address;
    let names = [Some(pool), Some(namespace).filter(|own| !own.is_empty()), Some(image)];
    let names = names.into_iter().flatten().map(|name| escape(name).replace('/', "%2F"));
    let given = [
        ("user", cluster.user.clone()),
        ("conf", cluster.conf.as_ref().map(|path| path.to_string_lossy().into())),
        ("keyring", cluster.keyring.as_ref().map(|path| path.to_string_lossy().into())),
        ("cores", cluster.cores.as_ref().map(ToString::to_string)),
    ];
    let given =
        given.into_iter().filter_map(|(name, own)| Some(format!("{name}={}", escape(&own?))));
    let settings = cluster.settings.iter();
    let settings = settings.map(|(name, value)| format!("{SETTING}{name}={}", escape(value)));
    let query = Vec::from_iter(given.chain(settings).chain(options.iter().cloned())).join("&");
    format!("rbd://{}?{query}", Vec::from_iter(names).join("/"))
}
