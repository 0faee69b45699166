//! What `--allow-host` takes: `NQN`, or `NQN?key_file=PATH&ctrlr_key_file=PATH`.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{bail, ensure};
use millrace::internal::unescape;
use nvme_spec::Nqn;
use serde_json::{Value, json};

/// Each option, and the parameter that names its key.
const OPTIONS: [(&str, &str); 2] =
    [("key_file", "dhchap_key"), ("ctrlr_key_file", "dhchap_ctrlr_key")];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AllowedHost {
    nqn: Nqn,
    files: [Option<String>; OPTIONS.len()],
}

impl FromStr for AllowedHost {
    type Err = anyhow::Error;

    /// As with a disk, paths have escapes, and a name with a `?` cannot be told from the options.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (nqn, query) = text.rsplit_once('?').unwrap_or((text, ""));
        ensure!(!nqn.contains("key_file="), "one ? comes before the options, and & joins them");
        let mut host = Self { nqn: nqn.parse()?, files: Default::default() };
        for option in query.split_terminator('&') {
            let (name, path) = option.split_once('=').unwrap_or((option, ""));
            let Some(index) = OPTIONS.iter().position(|(own, _)| *own == name) else {
                bail!("there is no option {name:?}; a host takes key_file and ctrlr_key_file");
            };
            ensure!(!path.is_empty(), "the option {name} needs a value; write {name}=PATH");
            let earlier = host.files[index].replace(unescape(path)?);
            ensure!(earlier.is_none(), "the option {name} is given twice; keep one");
        }
        ensure!(
            !matches!(host.files, [None, Some(_)]),
            "ctrlr_key_file needs a key_file beside it"
        );
        Ok(host)
    }
}

/// The calls that admit `hosts` to subsystem `nqn`.
pub(crate) fn calls(
    nqn: &str,
    hosts: &[AllowedHost],
) -> anyhow::Result<Vec<(&'static str, Value)>> {
    let mut by_name = BTreeMap::new();
    for host in hosts {
        let agrees = *by_name.entry(&host.nqn).or_insert(host) == host;
        ensure!(agrees, "--allow-host {} is given twice, with different keys", host.nqn);
    }
    let (mut calls, mut keys) = (Vec::new(), 0);
    for host in by_name.into_values() {
        let mut params = json!({"nqn": nqn, "host": host.nqn.as_str()});
        for ((_, param), path) in OPTIONS.into_iter().zip(&host.files) {
            let Some(path) = path else { continue };
            keys += 1;
            params[param] = format!("Key{keys}").into();
            calls.push(("keyring_file_add_key", json!({"name": params[param], "path": path})));
        }
        calls.push(("nvmf_subsystem_add_host", params));
    }
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "nqn.2026-12.com.example:host";

    #[test]
    fn a_slip_in_the_options_never_admits_a_host_without_its_key() {
        for options in
            ["?keyfile=a", "?key_file", "&key_file=a", "?ctrlr_key_file=a", "?key_file=a?"]
        {
            assert!(format!("{HOST}{options}").parse::<AllowedHost>().is_err(), "{options}");
        }
        let twice = [HOST.into(), format!("{HOST}?key_file=a")].map(|own| own.parse().unwrap());
        assert!(calls("", &twice).is_err());
    }
}
