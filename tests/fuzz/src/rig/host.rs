//! A life of Millrace's own host. Whatever it is told, each step must end; and until the editor has
//! changed a message, each must succeed.

use std::fmt::Debug;
use std::time::Duration;

use bdev_core::{Disk, DiskChannel};
use nvme_host::{Connector, Controller, Multipath, Options, Policy};
use nvmf_target::AnaState;

use super::server::{Server, null_disk};
use super::stage::Stage;
use super::{HOST, KIB};
use crate::edit::Editor;

/// Every one of the [`Visit`]'s further steps.
pub(crate) const EVERYTHING: u8 = 0x3f;

pub(crate) fn options() -> Options {
    let options = Options::new().host_nqn(HOST).queue_depth(8).connections(1);
    options.reconnect_for(Duration::from_secs(3)).fail_io_after(Duration::from_secs(5))
}

pub(crate) struct Visit<'a> {
    pub(crate) stage: &'a Stage,
    pub(crate) server: &'a Server,
    pub(crate) editor: &'a Editor,
    pub(crate) connector: Connector,
    /// The first six choose further steps, which take time that most inputs need not spend.
    pub(crate) steps: [bool; 8],
}

impl Visit<'_> {
    #[track_caller]
    fn attempt<T: 'static, E: Debug + 'static>(
        &self,
        step: impl Future<Output = Result<T, E>> + 'static,
    ) -> Option<T> {
        match self.stage.finish(|| self.editor.has_struck(), step) {
            Err(cause) if !self.editor.has_struck() => panic!("it fails for no reason: {cause:?}"),
            outcome => outcome.ok(),
        }
    }

    pub(crate) fn run(self, subsystem: &'static str, options: Options) {
        let [discovers, meets_changes, resets, lingers, uses_all, has_two_paths, ..] = self.steps;
        if discovers {
            let (connector, options) = (self.connector.clone(), options.clone());
            self.attempt(async move { nvme_host::discover(&connector, &options).await });
        }
        let connect = || {
            let (connector, options) = (self.connector.clone(), options.clone());
            self.attempt(async move { Controller::connect(connector, subsystem, &options).await })
        };
        let Some(controller) = connect() else { return };
        let second = has_two_paths.then(connect).flatten();
        let paths = second.clone().and_then(|second| {
            let (paths, first) = (Multipath::new(Policy::default()), controller.clone());
            self.attempt(async move { paths.add(&first).and(paths.add(&second)).map(|()| paths) })
        });

        let nsids = controller.namespaces().into_iter().take(if uses_all { 3 } else { 1 });
        let open = |nsid| {
            let namespace = match &paths {
                Some(paths) => paths.namespace(nsid).ok()?,
                None => controller.namespace(nsid).ok()?,
            };
            let disk = Disk::new("remote", namespace).expect("the host has checked the geometry");
            self.attempt(async move { disk.channel() })
        };
        let channels = Vec::from_iter(nsids.filter_map(open));
        assert!(self.editor.has_struck() || !channels.is_empty());
        channels.iter().for_each(|channel| self.use_disk(channel, uses_all));
        let read_again = || channels.iter().take(1).for_each(|channel| _ = self.read(channel, 1));

        if meets_changes {
            self.server.subsystem.add_namespace(&null_disk()).unwrap();
            self.server.set_ana(self.stage, AnaState::NonOptimized);
            read_again();
            let controller = controller.clone();
            self.attempt(async move { controller.health().await });
        }
        if resets {
            let controller = controller.clone();
            self.attempt(async move { controller.reset().await });
            read_again();
        }
        if lingers {
            // Long enough for a Keep Alive, and too short for one that is under way to be missed.
            for _ in 0..6 {
                self.stage.pass(Duration::from_secs(1));
                read_again();
            }
        }

        let leave = async move {
            for channel in channels {
                channel.disk().remove().await;
            }
            for controller in second.into_iter().chain([controller]) {
                controller.shutdown().await;
            }
        };
        self.stage.finish(|| self.editor.has_struck(), leave);
    }

    fn read(&self, channel: &DiskChannel, blocks: usize) -> Option<Vec<u8>> {
        let channel = channel.clone();
        self.attempt(async move {
            let len = blocks * channel.block_size() as usize;
            let (result, buf) =
                channel.read(0, reactor_runtime::pool().alloc(len).await.unwrap()).await;
            result.map(|()| buf.to_vec())
        })
    }

    /// Writes what fits a capsule and what does not, together, and reads that back.
    fn use_disk(&self, channel: &DiskChannel, erases: bool) {
        let info = channel.disk().info();
        let (block, large) =
            (info.block_size as usize, (24 * KIB).div_ceil(info.block_size as usize));
        if !info.read_only {
            let channel = channel.clone();
            self.attempt(async move {
                let write = |lba, blocks| {
                    let mut buf = reactor_runtime::pool().try_alloc(blocks * block).unwrap();
                    buf.fill(0x5a);
                    channel.write(lba, buf)
                };
                let writes = futures_lite::future::zip(write(0, 1), write(1, large)).await;
                writes.0.0.and(writes.1.0)?;
                if erases {
                    channel.write_zeroes(100, 3).await?;
                    channel.unmap(200, 3).await?;
                }
                channel.flush().await
            });
        }
        // The null disks read as zeroes.
        if let Some(data) = self.read(channel, large + 1)
            && !self.editor.has_struck()
        {
            assert!(
                data == vec![0x5a; data.len()] || data == vec![0; data.len()] && !is_ram(channel)
            );
            crate::went_deep();
        }
    }
}

fn is_ram(channel: &DiskChannel) -> bool {
    channel.block_size() == 512 && !channel.disk().info().read_only
}
