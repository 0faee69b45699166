//! Bringing the target up, and taking it down.

use std::future::pending;
use std::io::{self, Write};
use std::sync::Arc;
use std::{mem, panic, process};

use anyhow::{Context, bail};
use millrace_cli::internal::GRACE;
use millrace_control::{Config, Control, MetricsServer, Options, RpcServer};
use reactor_runtime::Runtime;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;

use crate::plan::{Plan, Source};
use crate::{banner, signals};

/// Serves until a signal or `spdk_kill_instance`.
pub(crate) async fn serve(plan: Plan) -> anyhow::Result<()> {
    // A target that has lost one reactor would hang that reactor's hosts. Without the process,
    // they reconnect or fail over.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    let signalled = signals::stop_requested()?;

    let config = match &plan.source {
        Source::File(path) => Config::read(path)?,
        Source::Flags(config) => config.clone(),
    };
    // A second target that is started by mistake ends here, before it has touched a disk.
    let rpc = plan.rpc_socket.as_deref().map_or_else(RpcServer::bind_default, RpcServer::bind)?;
    let metrics = plan.metrics.map(MetricsServer::bind).transpose()?;
    // This is the thread that `main` keeps.
    tokio::task::spawn_blocking(|| ()).await?;
    let control = control(&plan, &config)?;

    let (socket, metrics_address) =
        (rpc.path().to_owned(), metrics.as_ref().map(MetricsServer::address));
    let (mut rpc, mut servers) = (Some(rpc), Vec::new());
    let serving = async {
        control.start(&config).await?;
        let banner = banner::text(&control, &plan, metrics_address, &socket).await;
        servers.extend(rpc.take().map(|rpc| tokio::spawn(rpc.serve(control.clone()))));
        servers.extend(metrics.map(|metrics| tokio::spawn(metrics.serve(control.clone()))));
        notify(NotifyState::Ready);
        // Nobody need be reading: the target serves all the same.
        let _ = io::stdout().write_all(banner.as_bytes());
        pending().await
    };
    let served: anyhow::Result<()> = tokio::select! {
        failure = serving => failure,
        () = control.stop_requested() => Ok(()),
        () = signalled => Ok(()),
    };

    notify(NotifyState::Stopping);
    // The socket is given up last, so that whoever waits for it to go finds the disks free.
    let stopped = tokio::time::timeout(GRACE, control.shutdown()).await;
    for server in servers {
        server.abort();
        let _ = server.await;
    }
    let Ok(stopped) = stopped else {
        // Dropping it would wait for those disks again.
        mem::forget(control);
        served?;
        bail!("a disk did not finish its I/O in time, so it may not be flushed");
    };
    served.and(stopped.map_err(Into::into))
}

fn control(plan: &Plan, config: &Config) -> anyhow::Result<Control> {
    if plan.no_huge {
        millrace::internal::forgo_reserved_hugepages();
    }
    if plan.no_pci {
        millrace::internal::pci::forbid();
    }
    let descriptors = lift_descriptor_limit();
    let runtime = Runtime::start(&plan.placement(config), &plan.reactor)
        .context("cannot start the reactors")?;
    // Disks, listeners and RPC clients come and go, so a share is left for them.
    let reserved = 24 + 6 * runtime.reactors().len() + descriptors / 8;
    let room = descriptors.saturating_sub(reserved).max(2);
    if room < plan.max_connections {
        tracing::info!("the limit of {descriptors} open files leaves room for {room} connections");
    }
    let options = Options::new()
        .wait_for_rpc(plan.wait_for_rpc)
        .max_connections(plan.max_connections.min(room));
    let options = plan.state_dir.iter().fold(options, Options::state_dir);
    let options = plan.advertised.into_iter().fold(options, Options::advertise);
    Ok(Control::new(Arc::new(runtime), &options))
}

/// Tells the service manager, if there is one.
fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify the service manager at NOTIFY_SOCKET: {error}");
    }
}

/// Raises the limit on open files as far as it may go, and returns it.
fn lift_descriptor_limit() -> usize {
    let limit = getrlimit(Resource::Nofile);
    let lifted = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    lifted.map_or(limit.current, |()| limit.maximum).map_or(usize::MAX, |count| count as usize)
}
