//! The disks that a process's jobs share. They stay open until it exits, so that one job can read
//! from a RAM disk what an earlier one wrote.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail, ensure};
use millrace::internal::{Kind, kind, probe};
use millrace::reactor::{self, Placement, Runtime};
use millrace::{Disk, DiskSpec, Pool};
use millrace_control::{Config, Control, RpcServer};
use millrace_perf::internal::{Opened, open_configured, populate, unlimited};
use tokio::sync::oneshot;

/// What must be the same in all jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(crate) config: Option<PathBuf>,
    pub(crate) rpc_socket: Option<PathBuf>,
    /// Zero for the default budget.
    pub(crate) memory_mib: u32,
}

pub(crate) struct Disks {
    settings: Settings,
    runtime: Arc<Runtime>,
    pool: Pool,
    control: ControlThread,
    /// Those that jobs have spelt out, as opposed to those of the configuration.
    spelt: HashMap<String, Disk>,
    /// The names of those that a job was allowed to write. Each is probed only before the first
    /// such job, and is flushed at the end.
    written: HashSet<String>,
}

impl Disks {
    pub(crate) fn open(settings: Settings) -> Result<Self> {
        let pool = match settings.memory_mib {
            0 => Pool::default(),
            mib => Pool::new((mib as usize) << 20),
        };
        let options = reactor::Options::new().pool(pool.clone());
        let runtime = Arc::new(Runtime::start(&Placement::Unpinned(1), &options)?);
        let control = ControlThread::start(runtime.clone(), settings.clone())?;
        let (spelt, written) = Default::default();
        Ok(Self { settings, runtime, pool, control, spelt, written })
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn configured(&self) -> Vec<Disk> {
        let mut disks = self.control.control.disks();
        // The others hold an array or a volume store.
        disks.retain(|disk| disk.claimed_by().is_none());
        disks
    }

    /// The disk that a job's `filename` means.
    pub(crate) fn find(&mut self, name: &str) -> Result<Disk> {
        if let Some(file) = &self.settings.config {
            let disks = self.configured();
            let names = Vec::from_iter(disks.iter().map(Disk::name));
            return millrace_control::internal::find_disk(&self.control.control, name)
                .filter(|disk| disk.claimed_by().is_none())
                .with_context(|| format!("{file:?} makes no disk {name:?}, only {names:?}"));
        }
        if let Some(disk) = self.spelt.get(name) {
            return Ok(disk.clone());
        }
        let spec: DiskSpec = name.parse()?;
        let opening = self.runtime.reactors()[0].spawn(|| async move {
            let disk = millrace::open(&spec).await?;
            if kind(&spec) == Kind::Ram {
                populate(&disk).await?;
            }
            anyhow::Ok(disk)
        });
        let advice =
            "without spdk_json_conf a filename is a disk's spelling, with \\: for each colon";
        let disk = opening.wait()?.context(advice)?;
        Ok(self.spelt.entry(name.into()).or_insert(disk).clone())
    }

    /// Refuses a disk that a job must not write.
    pub(crate) fn check_writable(&mut self, disk: &Disk, force: bool) -> Result<()> {
        ensure!(!disk.info().read_only, "disk {:?} is read-only, and the job writes", disk.name());
        if !force && !self.written.contains(disk.name()) {
            let disk = disk.clone();
            let probing = || async move { unlimited(&disk, check_unused(&disk)).await };
            self.runtime.reactors()[0].spawn(probing).wait()??;
        }
        self.written.insert(disk.name().into());
        Ok(())
    }

    /// Flushes the disks, and shuts their controllers down.
    pub(crate) fn close(self) -> Result<()> {
        let (configured, spelt) = (self.configured(), self.spelt);
        let flushing = self.runtime.reactors()[0].spawn(|| async move {
            let mut outcome = Ok(());
            for disk in configured.iter().chain(spelt.values()) {
                if self.written.contains(disk.name()) {
                    outcome = outcome.and(flush(disk).await);
                }
            }
            for disk in spelt.into_values() {
                disk.remove().await;
            }
            outcome
        });
        let flushed = flushing.wait();
        self.control.stop().and(flushed?)
    }
}

async fn check_unused(disk: &Disk) -> Result<()> {
    let (name, remedy) = (disk.name(), "add millrace_force=1 to write to it all the same");
    match probe(&disk.channel()?).await {
        Ok(None) => Ok(()),
        Ok(Some(found)) => bail!("disk {name:?} holds {found}; {remedy}"),
        Err(error) => bail!("cannot see what disk {name:?} holds: {error}; {remedy}"),
    }
}

async fn flush(disk: &Disk) -> Result<()> {
    let flushed = disk.channel()?.flush().await;
    flushed.with_context(|| format!("the final flush of disk {:?} failed", disk.name()))
}

/// The control plane, which keeps the configuration's disks and answers RPC.
struct ControlThread {
    control: Control,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl ControlThread {
    fn start(runtime: Arc<Runtime>, settings: Settings) -> Result<Self> {
        let (started, start) = mpsc::channel();
        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new().name("millrace-control".into()).spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                let control = Control::new(runtime.clone(), &millrace_control::Options::new());
                let served = async {
                    configure(&control, &runtime, settings.config.as_deref()).await?;
                    if let Some(path) = &settings.rpc_socket {
                        let server = RpcServer::bind(path)
                            .with_context(|| format!("cannot take RPC on {path:?}"))?;
                        tokio::spawn(server.serve(control.clone()));
                    }
                    started.send(control.clone())?;
                    Ok(stopped.await?)
                };
                let served: Result<()> = served.await;
                served.and(control.shutdown().await.map_err(Into::into))
            })
        })?;
        match start.recv() {
            Ok(control) => Ok(Self { control, stop, thread }),
            Err(silent) => join(thread).and(Err(silent.into())),
        }
    }

    fn stop(self) -> Result<()> {
        let _ = self.stop.send(());
        join(self.thread)
    }
}

fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread.join().unwrap_or_else(|_| bail!("the control plane panicked"))
}

async fn configure(control: &Control, runtime: &Runtime, file: Option<&Path>) -> Result<()> {
    let Some(file) = file else { return Ok(control.start(&Config::new()).await?) };
    for Opened { disk, in_ram } in open_configured(control, file).await? {
        if in_ram {
            let filling = || async move { unlimited(&disk, populate(&disk)).await };
            runtime.reactors()[0].spawn(filling).await??;
        }
    }
    Ok(())
}
