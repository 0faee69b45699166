//! Deleting disks, with whatever serves or limits them, and closing the stores on them.

use std::time::Duration;

use bdev_core::BoxFuture;
use futures_lite::future::zip;
use serde_json::Value;

use super::{Call, Method, method};
use crate::error::{Error, Kind};
use crate::record::{Edit, key};
use crate::state::{Product, Source, State};

pub(super) const METHODS: &[Method] = &[
    method!("bdev_malloc_delete", Runtime, |call| delete(call, Some(Product::Malloc))),
    method!("bdev_null_delete", Runtime, |call| delete(call, Some(Product::Null))),
    method!("bdev_aio_delete", Runtime, |call| delete(call, Some(Product::Aio))),
    method!("bdev_uring_delete", Runtime, |call| delete(call, Some(Product::Uring))),
    method!("millrace_disk_delete", Runtime, |call| delete(call, None)),
];

/// How long a store has to flush before its disk, which may never answer, is taken from under it.
const CLOSING_TIME: Duration = Duration::from_secs(5);

pub(super) async fn delete(mut call: Call, only: Option<Product>) -> Result<Value, Error> {
    let name: String = call.params.required("name")?;
    call.params.finish()?;
    let turn = call.turn().await?;
    let (name, edits) = {
        let state = call.control.state();
        let (name, entry) = state.disk(&name, Kind::NO_DEVICE)?;
        let remedy = match &entry.source {
            Source::Namespace { .. } => Some("bdev_nvme_detach_controller"),
            Source::Array => Some("bdev_raid_delete"),
            Source::Volume { .. } => Some("bdev_lvol_delete"),
            Source::Spelled { product, .. } => {
                only.is_some_and(|only| only != *product).then_some("millrace_disk_delete")
            }
            Source::Custom => {
                let own = state.layers.custom[name].plan.kind.delete;
                (only.is_some() && call.method != own).then_some(own)
            }
        };
        if let Some(remedy) = remedy {
            return Err(
                Kind::NO_DEVICE.because(format!("disk {name:?} is of another kind; use {remedy}"))
            );
        }
        (name.clone(), state.disk_deletion(name))
    };
    call.save(edits).await?;
    let removal = call.control.state().delete_disk(&name);
    call.drain(turn, removal).await
}

impl State {
    pub(super) fn disk_deletion(&self, name: &str) -> Vec<Edit> {
        let export = self.exports.get(name).map(|(nqn, nsid)| key::namespace(nqn, *nsid));
        let own = export.into_iter().chain([key::disk(name), key::mark(name)]);
        let volumes = self.volumes_on(name).into_iter().flat_map(|own| self.disk_deletion(&own));
        own.flat_map(|key| self.records.deletion(&key)).chain(volumes).collect()
    }

    /// As [`delete_disk`](Self::delete_disk), for several at once.
    pub(super) fn delete_disks(&mut self, names: &[String]) -> BoxFuture<'static, ()> {
        let removals =
            Vec::from_iter(names.iter().map(|name| tokio::spawn(self.delete_disk(name))));
        Box::pin(async move {
            for removal in removals {
                // It is cancelled only with the whole runtime.
                let _ = removal.await;
            }
        })
    }

    /// Takes the store on `disk` and its volumes out of the configuration, and leaves it open.
    pub(super) fn withdraw_store(&mut self, disk: &str) -> BoxFuture<'static, ()> {
        let volumes = self.volumes_on(disk);
        self.layers.stores.remove(disk);
        self.delete_disks(&volumes)
    }

    /// Applies [`disk_deletion`](Self::disk_deletion). The future waits for the disk's I/O to end.
    pub(super) fn delete_disk(&mut self, name: &str) -> impl Future<Output = ()> + use<> {
        // Scripts rely on this being allowed, but it takes a disk from under its hosts.
        let (nqn, nsid) = self.exports.get(name).cloned().unwrap_or_default();
        if !nqn.is_empty() {
            tracing::warn!(
                disk = name,
                subsystem = nqn,
                nsid,
                "deleting a disk that is being served"
            );
        }
        let unexported = self.unexport(&nqn, nsid);
        self.limits.remove(name);
        self.layers.forget(name);
        self.lose_custom_on(name);
        let (store, volumes) = (self.layers.stores.get(name).cloned(), self.withdraw_store(name));
        let (entry, custom) = (self.disks.remove(name), self.layers.custom.remove(name));
        if let Some(Source::Spelled { spec, .. }) = entry.as_ref().map(|entry| &entry.source) {
            self.hotplug.dismiss(millrace::internal::pci::drive(spec));
        }
        let is_open = entry.is_some_and(|entry| entry.live.is_ok());
        let (registry, name) = (self.registry.clone(), name.to_owned());
        async move {
            let closed = async {
                if let Some(store) = store {
                    let closed = async {
                        volumes.await;
                        store.close().await
                    };
                    if !matches!(tokio::time::timeout(CLOSING_TIME, closed).await, Ok(Ok(()))) {
                        tracing::warn!(disk = name, "the store on a deleted disk was not flushed");
                    }
                }
                if is_open || custom.is_some() {
                    // It may have been lost, and closed, a moment ago.
                    let _ = registry.remove(&name).await;
                }
                // Only now may its bases be used for something else.
                drop(custom);
            };
            zip(unexported, closed).await;
        }
    }
}
