//! Looking into spellings and rewriting them, for a control plane that saves them.

use std::io;
use std::path::Path;

use bdev_core::FileEngine;

use super::percent::{escape, unescape};
use super::{DiskSpec, Options, Source, options, rbd};

/// The file or device that `spec` names, if it does.
pub fn path(spec: &DiskSpec) -> Option<&Path> {
    match &spec.source {
        Source::File(path) => Some(path),
        _ => None,
    }
}

/// The drive that `spec` names, if it does.
#[cfg(feature = "pcie")]
pub fn drive(spec: &DiskSpec) -> Option<crate::pci::Address> {
    match spec.source {
        Source::Pcie(address) => Some(address),
        _ => None,
    }
}

/// The `block_size` option, as typed.
pub fn block_size(spec: &DiskSpec) -> Option<u32> {
    spec.options.block_size
}

/// The `size` option, as typed.
pub fn file_size(spec: &DiskSpec) -> Option<u64> {
    spec.options.size
}

/// Whether it says `read_only`.
pub fn is_read_only(spec: &DiskSpec) -> bool {
    spec.options.read_only
}

/// Whether it says `engine=aio`.
pub fn uses_aio(spec: &DiskSpec) -> bool {
    spec.options.engine == Some(FileEngine::Aio)
}

/// `spelling` with the option `name` set to `value`, or without it.
pub fn with_option(spelling: &str, name: &str, value: Option<&str>) -> String {
    let (disk, query) = options::split(spelling);
    let pairs = options::pairs(query)
        .filter(|(own, _)| *own != name)
        .chain(value.map(|value| (name, Some(value))));
    let pairs =
        pairs.map(|(name, value)| value.map_or(name.into(), |value| format!("{name}={value}")));
    match Vec::from_iter(pairs).join("&") {
        query if query.is_empty() && !disk.contains('?') => disk.into(),
        query => format!("{disk}?{query}"),
    }
}

/// `path` from the root. Links stay, since names such as those in `/dev/disk/by-id` are the stable ones.
pub fn absolute(path: impl AsRef<Path>) -> io::Result<String> {
    let not_text = |_| {
        io::Error::new(io::ErrorKind::InvalidInput, "the working directory's name is not UTF-8")
    };
    let path = std::path::absolute(path)?.into_os_string().into_string().map_err(not_text)?;
    // Two slashes at the start mean one on Linux, but after `file:` they would not parse.
    Ok(format!("/{}", path.trim_start_matches('/')))
}

/// A spelling for opening the same disk again: from any directory, and without creating a blank file
/// in place of a lost one. `moved` replaces its path.
pub fn lasting(spec: &DiskSpec, moved: Option<&str>) -> io::Result<String> {
    match (path(spec), moved) {
        (None, None) => with_absolute_options(spec),
        (None, Some(_)) => Err(io::Error::new(io::ErrorKind::InvalidInput, "the disk has no file")),
        (Some(own), _) => {
            let (path, (_, query)) =
                (absolute(moved.map_or(own, Path::new))?, options::split(&spec.text));
            Ok(with_option(&format!("file:{path}?{query}"), "size", None))
        }
    }
}

/// `spec`, with each path among its options given from the root.
fn with_absolute_options(spec: &DiskSpec) -> io::Result<String> {
    let (cluster, mut text) = (&spec.options.cluster, spec.text.clone());
    let keys = ["key_file", "ctrlr_key_file"].into_iter().zip(&*spec.options.key_files);
    for (name, path) in keys.chain([("conf", &cluster.conf), ("keyring", &cluster.keyring)]) {
        if let Some(path) = path {
            text = with_option(&text, name, Some(&escape(&absolute(path)?)));
        }
    }
    for (name, value) in options::pairs(options::split(&spec.text).1) {
        let Some((setting, value)) = name.strip_prefix(rbd::SETTING).zip(value) else { continue };
        let typed = unescape(value).map_err(io::Error::other)?;
        let anchored = bdev_rbd::anchor_setting(setting, &typed)?;
        if anchored != typed {
            text = with_option(&text, name, Some(&escape(&anchored)));
        }
    }
    Ok(text)
}

/// A null disk with `spec`'s identifiers, to check a configuration with.
pub fn stand_in(spec: &DiskSpec) -> DiskSpec {
    let source = match spec.source {
        Source::Malloc(size) | Source::Null(size) => Source::Null(size),
        _ => Source::Null(1 << 20),
    };
    DiskSpec {
        source,
        options: Options { size: None, ..spec.options.clone() },
        text: spec.text.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_spelling_is_absolute_and_creates_nothing() {
        let here = std::env::current_dir().unwrap().display().to_string();
        for (typed, moved, kept) in [
            ("a.img?size=1G&shared", None, format!("file:{here}/a.img?shared")),
            ("//x/a", None, "file:/x/a".into()),
            ("file:/x/a?b?size=1G", None, "file:/x/a?b?".into()),
            ("/x/a?read_only", Some("/y/b"), "file:/y/b?read_only".into()),
            ("rbd://p/i?conf=a%26b&user=u", None, format!("rbd://p/i?user=u&conf={here}/a%26b")),
            ("rbd://p/i?ceph.KeyFile=k", None, format!("rbd://p/i?ceph.KeyFile={here}/k")),
            (
                "rbd://p/i?ceph.keyring=/a,b,$home/c&ceph.mon_host=m",
                None,
                format!("rbd://p/i?ceph.mon_host=m&ceph.keyring=/a,{here}/b,$home/c"),
            ),
            ("tcp://[::1]?key_file=k", None, format!("tcp://[::1]?key_file={here}/k")),
            ("malloc:1G", None, "malloc:1G".into()),
        ] {
            assert_eq!(lasting(&typed.parse().unwrap(), moved).unwrap(), kept);
        }
    }

    #[test]
    fn an_option_is_replaced_not_repeated() {
        assert_eq!(
            with_option("null:1G?nsid=1&read_only", "nsid", Some("2")),
            "null:1G?read_only&nsid=2"
        );
    }
}
