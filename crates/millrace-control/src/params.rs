//! Reading a call's parameters, so that each mistake is reported with its field's name.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use nvme_spec::auth::holds_secret;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::control::lock;
use crate::error::{Error, Kind, nearest};

pub(crate) struct Params {
    method: &'static str,
    /// The name of the object that these are the fields of, and a dot.
    path: String,
    /// `None` if the call had none at all.
    fields: Option<Map<String, Value>>,
    known: Vec<&'static str>,
    ignored: Vec<String>,
}

/// Clients send `false`, zero and empty values for what nobody asked for.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => items.iter().any(is_set),
        Value::Object(fields) => fields.values().any(is_set),
        Value::Bool(true) => true,
    }
}

fn has_secret(value: &Value) -> bool {
    match value {
        Value::String(text) => holds_secret(text),
        Value::Array(items) => items.iter().any(has_secret),
        Value::Object(fields) => {
            fields.iter().any(|(key, own)| holds_secret(key) || has_secret(own))
        }
        _ => false,
    }
}

impl Params {
    pub(crate) fn new(method: &'static str, params: Value) -> Result<Self, Error> {
        let empty = Self {
            method,
            path: String::new(),
            fields: None,
            known: Vec::new(),
            ignored: Vec::new(),
        };
        match params {
            // Wherever it stood, it could be quoted in an error or saved.
            _ if has_secret(&params) => Err(Kind::PARAMETERS.because(
                "one of them is a secret; put that in a file, add the file with \
                 keyring_file_add_key, and give its name",
            )),
            Value::Null => Ok(empty),
            Value::Object(fields) => Ok(Self { fields: Some(fields), ..empty }),
            _ => Err(empty.malformed("the parameters must be an object")),
        }
    }

    pub(crate) fn were_given(&self) -> bool {
        self.fields.is_some()
    }

    pub(crate) fn optional<T: DeserializeOwned>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>, Error> {
        self.accept(&[key]);
        let wrong = |cause| self.malformed(format!("\"{}{key}\": {cause}", self.path));
        self.get(key).map(|value| T::deserialize(value).map_err(wrong)).transpose()
    }

    pub(crate) fn required<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<T, Error> {
        self.optional(key)?.ok_or_else(|| {
            let unknown = self.keys().filter(|given| !self.known.contains(given));
            let slip = unknown
                .filter(|given| given.len() < 64)
                .find(|given| strsim::damerau_levenshtein(given, key) <= 2);
            let hint =
                slip.map_or(String::new(), |slip| format!("; is {slip:?} a misspelling of it?"));
            self.malformed(format!("\"{}{key}\" is missing{hint}", self.path))
        })
    }

    /// A switch, which is off unless it is given.
    pub(crate) fn flag(&mut self, key: &'static str) -> Result<bool, Error> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A number for which zero, as in SPDK, means the default.
    pub(crate) fn nonzero<T: DeserializeOwned + Default + PartialEq>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<T>, Error> {
        Ok(self.optional(key)?.filter(|number| *number != T::default()))
    }

    /// A port, which SPDK writes as a string and people as a number.
    pub(crate) fn port(&mut self, key: &'static str) -> Result<Option<u16>, Error> {
        let Some(value) = self.optional::<Value>(key)? else { return Ok(None) };
        let port = value
            .as_str()
            .map_or_else(|| u16::deserialize(&value).ok(), |text| text.trim().parse().ok());
        port.map(Some).ok_or_else(|| {
            self.invalid(key, format!("{value} is not a port; write a number up to 65535"))
        })
    }

    /// The fields of the object under `key`.
    pub(crate) fn nested(&mut self, key: &'static str) -> Result<Self, Error> {
        let fields = Some(self.required(key)?);
        Ok(Self {
            method: self.method,
            path: format!("{key}."),
            fields,
            known: Vec::new(),
            ignored: Vec::new(),
        })
    }

    /// Accepts settings of parts that Millrace does not have.
    pub(crate) fn tuning(&mut self, keys: &[&'static str]) {
        self.accept(keys);
        let set: Vec<_> = keys
            .iter()
            .filter(|key| self.get(key).is_some_and(is_set))
            .map(|&key| key.to_owned())
            .collect();
        self.ignored.extend(set);
    }

    /// Accepts all other fields as tuning, as a method does that has nothing else.
    pub(crate) fn finish_as_tuning(&mut self) {
        #[cfg(test)]
        crate::listed::note_parameters(self.method, &self.path, &["*"]);
        let fields = self.fields.iter().flatten();
        let rest =
            fields.filter(|(key, value)| !self.known.contains(&key.as_str()) && is_set(value));
        self.ignored.extend(rest.map(|(key, _)| key.clone()).collect::<Vec<_>>());
        self.report_tuning();
    }

    /// Fails if any of `keys` asks for `feature`, which it would be unsafe to ignore.
    pub(crate) fn refuse(&mut self, keys: &[&'static str], feature: &str) -> Result<(), Error> {
        self.accept(keys);
        match keys.iter().find(|key| self.get(key).is_some_and(is_set)) {
            Some(key) => Err(self.invalid(key, format!("Millrace does not support {feature}"))),
            None => Ok(()),
        }
    }

    /// Fails unless `key` is absent or has the only value that Millrace supports, in any letter case.
    pub(crate) fn only(&mut self, key: &'static str, supported: &str) -> Result<(), Error> {
        match self.optional::<String>(key)? {
            Some(value) if !value.eq_ignore_ascii_case(supported) => {
                Err(self
                    .invalid(key, format!("Millrace supports only {supported:?}, not {value:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Fails if there is a field that nothing has asked for.
    pub(crate) fn finish(&mut self) -> Result<(), Error> {
        if let Some(key) = self.keys().find(|key| !self.known.contains(key)) {
            let hint = match nearest(key, self.known.iter().copied()) {
                hint if !hint.is_empty() => hint,
                _ if self.known.is_empty() => "; it takes none".into(),
                _ => format!("; it takes {}", self.known.join(", ")),
            };
            let key = format!("{}{key}", self.path);
            return Err(self.malformed(format!("{} has no parameter {key:?}{hint}", self.method)));
        }
        self.report_tuning();
        Ok(())
    }

    /// The fields that nothing has asked for.
    pub(crate) fn rest(&self) -> Map<String, Value> {
        let mut rest = self.fields();
        rest.retain(|key, _| !self.known.contains(&key.as_str()));
        rest
    }

    /// Replaces a field, so that the call means the same when it is replayed.
    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.fields.get_or_insert_default().insert(key.into(), value.into());
    }

    pub(crate) fn fields(&self) -> Map<String, Value> {
        self.fields.clone().unwrap_or_default()
    }

    /// The field is of the right type, but its value will not do.
    pub(crate) fn invalid(&self, key: &str, cause: impl Display) -> Error {
        Kind::PARAMETERS.because(format!("\"{}{key}\": {cause}", self.path))
    }

    /// The parameters do not have the method's shape. SPDK's code for that depends on the method.
    pub(crate) fn malformed(&self, cause: impl Display) -> Error {
        let code = match self.method {
            "bdev_examine" => Kind::PARAMETERS.0,
            "bdev_raid_add_base_bdev" => Kind::INTERNAL.0,
            method if method.starts_with("bdev_raid_") => crate::json::PARSE_ERROR,
            method if method.starts_with("bdev_") => Kind::INTERNAL.0,
            _ => return Kind::PARAMETERS.because(cause),
        };
        Kind(code, "spdk_json_decode_object failed").because(cause)
    }

    fn accept(&mut self, keys: &[&'static str]) {
        #[cfg(test)]
        crate::listed::note_parameters(self.method, &self.path, keys);
        self.known.extend(keys);
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.fields.as_ref()?.get(key).filter(|value| !value.is_null())
    }

    fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().flatten().map(|(key, _)| key.as_str())
    }

    fn report_tuning(&mut self) {
        /// Callers choose the names, so the memory of them is bounded.
        const MOST: usize = 1024;
        static REPORTED: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());
        let mut reported = lock(&REPORTED);
        self.ignored.retain(|key| {
            key.len() < 64 && reported.len() < MOST && reported.insert((self.method, key.clone()))
        });
        if !self.ignored.is_empty() {
            let (method, parameters) = (self.method, std::mem::take(&mut self.ignored).join(", "));
            tracing::info!(method, parameters, "accepted tuning that has no effect in Millrace");
        }
    }
}
