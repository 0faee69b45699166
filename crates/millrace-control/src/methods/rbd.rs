//! Ceph images, and the clusters that they are on.
//!
//! A registered cluster is only its record: a name for a way to connect. Each disk has a client of
//! its own, so that blocklisting one leaves the others alone.

use millrace::internal::rbd::{self, Address, Cluster, anchor_setting, check_setting};
use millrace::{DiskError, DiskSpec, internal as spelling};
use serde_json::{Map, Value, json};

use super::{Call, Method, disks, method, removal};
use crate::error::{Error, Kind, nearest};
use crate::params::Params;
use crate::record::{Record, key};
use crate::state::{Product, State};

pub(super) const CREATORS: &[Method] = &[method!("bdev_rbd_create", Runtime, create)];

pub(super) const METHODS: &[Method] = &[
    method!("bdev_rbd_delete", Runtime, |call| explained(removal::delete(
        call,
        Some(Product::Rbd)
    ))),
    method!("bdev_rbd_resize", Runtime, |call| explained(resize(call))),
    method!("bdev_rbd_register_cluster", Runtime, register),
    method!("bdev_rbd_unregister_cluster", Runtime, |call| explained(unregister(call))),
    method!("bdev_rbd_get_clusters_info", Runtime, |call| explained(get_clusters(call))),
];

const REGISTER: &str = "bdev_rbd_register_cluster";

fn check_build() -> Result<(), Error> {
    rbd::check_build().map_err(|cause| Kind::UNSUPPORTED.because(cause))
}

/// A build without the driver can still list and delete what another has saved. Where that fails,
/// the build is the likelier cause.
async fn explained(call: impl Future<Output = Result<Value, Error>>) -> Result<Value, Error> {
    call.await.map_err(|error| check_build().err().unwrap_or(error))
}

/// Ceph's own options. No message quotes a value, which could be a key. Paths to keys are made
/// absolute, as by [`path`].
fn settings(params: &mut Params, key: &'static str) -> Result<Vec<(String, String)>, Error> {
    let Some(mut given) = params.optional::<Value>(key)? else { return Ok(Vec::new()) };
    let malformed = || params.malformed(format!("\"{key}\" must be an object of strings"));
    let check = |(name, value): (&String, &mut Value)| {
        let anchored = anchor_setting(name, value.as_str().ok_or_else(malformed)?);
        let anchored = anchored.map_err(|cause| params.invalid(key, cause))?;
        *value = anchored.as_str().into();
        check_setting(name, &anchored).map_err(|cause| params.invalid(key, cause))
    };
    let settings = given.as_object_mut().ok_or_else(malformed)?.iter_mut().map(check).collect();
    params.set(key, given);
    settings
}

fn text(params: &mut Params, key: &'static str) -> Result<Option<String>, Error> {
    params.nonzero(key)
}

fn user(params: &mut Params) -> Result<Option<String>, Error> {
    let user = text(params, "user_id")?.as_deref().map(rbd::user_id).transpose();
    user.map_err(|cause| params.invalid("user_id", cause))
}

/// It is made absolute, so that the call means the same when it is replayed.
fn path(params: &mut Params, key: &'static str) -> Result<Option<String>, Error> {
    let path = text(params, key)?.map(spelling::absolute).transpose();
    let path = path.map_err(|cause| params.invalid(key, cause))?;
    path.iter().for_each(|path| params.set(key, path.clone()));
    Ok(path)
}

fn read_cluster(params: &mut Params) -> Result<Cluster, Error> {
    let cores = text(params, "core_mask")?.map(|mask| mask.parse()).transpose();
    Ok(Cluster {
        cores: cores.map_err(|cause| params.invalid("core_mask", cause))?,
        user: user(params)?,
        conf: path(params, "config_file")?.map(Into::into),
        keyring: path(params, "key_file")?.map(Into::into),
        settings: settings(params, "config_param")?,
    })
}

impl State {
    fn clusters(&self) -> impl Iterator<Item = (&str, &Record)> {
        let records = self.records.in_order().into_iter();
        records.filter(|(_, own)| own.method == REGISTER).map(|(key, own)| (key[1].as_str(), own))
    }

    /// `kind` is how its absence is reported.
    fn cluster(&self, name: &str, kind: Kind) -> Result<&Record, Error> {
        self.records.get(&key::cluster(name)).ok_or_else(|| {
            let hint = nearest(name, self.clusters().map(|(name, _)| name));
            kind.because(format!("no Ceph cluster is registered as {name:?}{hint}"))
        })
    }
}

async fn create(mut call: Call) -> Result<Value, Error> {
    let params = &mut call.params;
    let (name, pool, image) =
        (params.optional("name")?, params.required("pool_name")?, params.required("rbd_name")?);
    let (namespace, block_size) = (text(params, "namespace_name")?, params.required("block_size")?);
    let (user, settings) = (user(params)?, settings(params, "config")?);
    let registered = text(params, "cluster_name")?;
    let options = disks::common_options(&mut call, Some(block_size), "read_only")?;
    call.params.finish()?;

    let (cluster, basis) = match &registered {
        None => (Cluster { user, settings, ..Cluster::default() }, None),
        Some(_) if user.is_some() || !settings.is_empty() => {
            let cause = "a registered cluster has its own user_id and config; leave these out";
            return Err(call.params.invalid("cluster_name", cause));
        }
        Some(name) => {
            let record = call.control.state().cluster(name, Kind::NOT_PERMITTED).cloned();
            let record = record.map_err(|error| check_build().err().unwrap_or(error))?;
            let cluster = read_cluster(&mut Params::new(REGISTER, record.params.clone().into())?)?;
            (cluster, Some((key::cluster(name), record)))
        }
    };
    let address = Address { cluster, pool, namespace: namespace.unwrap_or_default(), image };
    let name = name.unwrap_or_else(|| free_name(&call.control.state()));
    disks::create(call, name, &rbd::spell(&address, &options), Some(Product::Rbd), basis).await
}

fn free_name(state: &State) -> String {
    let is_free = |name: &String| !state.is_taken(name);
    (0..=u64::MAX).map(|number| format!("Ceph{number}")).find(is_free).unwrap_or_default()
}

/// An image's size is its own, so there is nothing to save.
async fn resize(mut call: Call) -> Result<Value, Error> {
    let (name, mib): (String, u64) =
        (call.params.required("name")?, call.params.required("new_size")?);
    call.params.finish()?;
    let disk = call.control.disk(&name)?;
    if call.control.state().disk(&name, Kind::NO_DEVICE)?.1.source.product() != Product::Rbd {
        return Err(Kind::INVALID.because(format!("disk {name:?} is not a Ceph image")));
    }
    let blocks = mib.saturating_mul(1 << 20) / u64::from(disk.info().block_size);
    match call.lasting("resizing", disk.grow(blocks)).await? {
        Ok(()) => Ok(true.into()),
        Err(DiskError::Driver { cause, .. }) if cause.kind() == std::io::ErrorKind::TimedOut => {
            Err(Kind::TIMED_OUT.because(format!("disk {name:?} may yet grow: {cause}")))
        }
        Err(error) => Err(Kind::INVALID.because(error)),
    }
}

async fn register(mut call: Call) -> Result<Value, Error> {
    let name = call.params.required("name")?;
    let (name, cluster) = (disks::check_name(&call, name)?, read_cluster(&mut call.params)?);
    call.params.finish()?;
    // Its disks are what is missing, if it is down.
    if call.is_restoring() {
        return Ok(name.into());
    }
    let key = key::cluster(&name);
    let check_free = || match call.control.state().records.get(&key) {
        Some(_) => Err(Kind::NOT_PERMITTED.because(format!("cluster {name:?} already exists"))),
        None => Ok(()),
    };
    check_free()?;
    if !call.is_dry_run() {
        check_build()?;
        let unreached = |cause| Kind::NOT_PERMITTED.because(format!("cluster {name:?}: {cause}"));
        rbd::reach(&cluster).await.map_err(unreached)?;
    }
    let _turn = call.turn().await?;
    check_free()?;
    call.save([(key, Some(call.record()))]).await?;
    Ok(name.into())
}

async fn unregister(mut call: Call) -> Result<Value, Error> {
    let name: String = call.params.required("name")?;
    call.params.finish()?;
    let _turn = call.turn().await?;
    {
        let state = call.control.state();
        state.cluster(&name, Kind::NOT_PERMITTED)?;
        let mut records = state.records.in_order().into_iter();
        if let Some((key, _)) = records.find(|(_, own)| registered_name(own) == Some(&name)) {
            return Err(Kind::NOT_PERMITTED
                .because(format!("disk {:?} is on cluster {name:?}; delete it first", key[1])));
        }
    }
    call.save([(key::cluster(&name), None)]).await.map(|()| true.into())
}

/// The cluster that a disk's record names.
fn registered_name(record: &Record) -> Option<&str> {
    record.params.get("cluster_name")?.as_str().filter(|name| !name.is_empty())
}

async fn get_clusters(mut call: Call) -> Result<Value, Error> {
    let name: Option<String> = call.params.optional("name")?;
    call.params.finish()?;
    let state = call.control.state();
    if let Some(name) = name {
        return state.cluster(&name, Kind::NO_FILE).map(|record| describe(record).into());
    }
    match Vec::from_iter(state.clusters().map(|(_, record)| describe(record))) {
        none if none.is_empty() => Err(Kind::NO_FILE.because("no Ceph cluster is registered")),
        all => Ok(all.into()),
    }
}

fn describe(cluster: &Record) -> Map<String, Value> {
    let mut fields = cluster.params.clone();
    fields.retain(|_, value| !value.is_null());
    let name = fields.remove("name");
    fields.extend(name.map(|name| ("cluster_name".into(), name)));
    fields
}

/// What `bdev_get_bdevs` says of the disk called `name`.
pub(super) fn driver_specific(state: &State, name: &str, spec: &DiskSpec) -> Value {
    let Some(Address { cluster, pool, namespace, image }) = rbd::image(spec) else {
        return json!({});
    };
    let registered = state.records.get(&key::disk(name)).and_then(registered_name);
    let mut fields = match registered.and_then(|name| state.records.get(&key::cluster(name))) {
        Some(record) => describe(record),
        None => {
            let settings = cluster.settings.into_iter().map(|(name, value)| (name, value.into()));
            let settings = Some(Map::from_iter(settings)).filter(|settings| !settings.is_empty());
            let all = [
                ("user_id", json!(cluster.user)),
                ("config", json!(settings)),
                ("config_file", json!(cluster.conf)),
                ("key_file", json!(cluster.keyring)),
            ];
            let given = all.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(name, value)| (name.into(), value)).collect()
        }
    };
    fields.extend([("pool_name".into(), pool.into()), ("rbd_name".into(), image.into())]);
    fields.extend((!namespace.is_empty()).then(|| ("namespace_name".into(), namespace.into())));
    json!({"rbd": fields})
}
