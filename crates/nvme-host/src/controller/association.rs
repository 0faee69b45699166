//! One association, from the admin queue's Connect until it closes.

use std::future::pending;
use std::time::Duration;

use futures_lite::FutureExt;
use nvme_spec::feature::{FeatureId, NumberOfQueues};
use nvme_spec::identify::{Cns, IdentifyController};
use nvme_spec::register::Version;
use nvme_spec::{Command, Nsid, event};

use super::health;
use super::scan::Scanner;
use crate::bring_up::{self, ADMIN_QUEUE, Enabled};
use crate::control::{Control, rejected};
use crate::describe::Abilities;
use crate::error::{Error, ErrorKind, error};
use crate::machine::Clock;
use crate::port::{CLOSE_TIMEOUT, Port};
use crate::shared::{Offer, Phase, Shared};

/// Reactors come later, so the host asks for plenty.
const QUEUES_WANTED: u16 = 1024;

/// `Ok` if it ended in good order.
pub(super) async fn run(shared: &Shared, clock: &Clock) -> Result<(), Error> {
    let admin = Control::new(Port::open(&shared.route, ADMIN_QUEUE, clock).await?, clock);
    let ended = admin.run(serve(shared, &admin)).await;
    if let Err(cause) = &ended {
        shared.update(|state| match state.phase {
            // A target may end a draining association itself, when its first I/O queue closes.
            Phase::Draining if state.linked == 0 => {}
            Phase::Live | Phase::Draining => state.phase = Phase::Broken(cause.clone()),
            _ => {}
        });
    }
    admin.close().await;
    if shared.read(|state| matches!(state.phase, Phase::Draining)) { Ok(()) } else { ended }
}

async fn serve(shared: &Shared, admin: &Control<'_>) -> Result<(), Error> {
    let (route, options) = (&shared.route, &shared.route.options);
    let enabled = bring_up::enable(admin, route, options.keep_alive).await?;
    let abilities = identify(admin, enabled).await?;
    let work = async {
        let offer = Offer {
            cntlid: enabled.cntlid,
            queues: request_queues(admin).await?,
            depth: options.queue_depth.min(abilities.max_depth),
            in_capsule: abilities.in_capsule,
        };
        // Asked for before the scan, so that no change falls between the two.
        let notices = abilities.announces_namespaces && request_notices(admin).await;
        let scanner = Scanner { shared, admin, abilities: &abilities };
        scanner.scan_all().await?;
        let epoch = shared.update(|state| {
            (state.phase, state.offer, state.queue_ids_spent) = (Phase::Live, offer, 0);
            state.info = abilities.info.clone();
            state.info.host_nqn = route.host.nqn.to_string();
            state.served = 0;
            state.epoch += 1;
            state.epoch
        });
        if epoch > 1 {
            tracing::info!("{route}: connected again");
        }
        drain(shared, admin.clock)
            .or(scanner.follow(notices))
            .or(health::answer(shared, admin))
            .await
    };
    let interval = if abilities.keeps_alive { options.keep_alive } else { Duration::ZERO };
    broken(shared).or(work).or(keep_alive(admin, interval)).await?;
    bring_up::shut_down(admin, enabled, abilities.shutdown_timeout).await
}

async fn identify(admin: &Control<'_>, enabled: Enabled) -> Result<Abilities, Error> {
    let id = admin.identify::<IdentifyController>(Cns::CONTROLLER, Nsid::NONE).await;
    let mut abilities = Abilities::new(enabled, &id.map_err(|s| rejected("Identify", s))?)?;
    // A controller without such limits may refuse the question.
    if abilities.version >= Version::V1_3
        && let Ok(limits) = admin.identify(Cns::COMMAND_SET_CONTROLLER, Nsid::NONE).await
    {
        abilities.apply(&limits);
    }
    Ok(abilities)
}

async fn request_queues(admin: &Control<'_>) -> Result<u16, Error> {
    let wanted_z = QUEUES_WANTED - 1;
    let wanted = NumberOfQueues::new().with_nsq_z(wanted_z).with_ncq_z(wanted_z);
    let command = Command::set_features(FeatureId::NUMBER_OF_QUEUES, wanted.into_bits());
    let reply = admin.execute(command, 0).await.map_err(|s| rejected("asking for queues", s))?;
    let granted = NumberOfQueues::from_bits(reply.completion.dw0.get());
    Ok(granted.nsq_z().min(granted.ncq_z()).min(wanted_z) + 1)
}

async fn request_notices(admin: &Control<'_>) -> bool {
    let events = event::config::NAMESPACE_ATTRIBUTE;
    admin.execute(Command::set_features(FeatureId::ASYNC_EVENT_CONFIG, events), 0).await.is_ok()
}

/// Ends only in failure.
async fn keep_alive(admin: &Control<'_>, timeout: Duration) -> Result<(), Error> {
    if timeout.is_zero() {
        return pending().await;
    }
    let mut due = admin.clock.now() + timeout / 2;
    loop {
        admin.clock.sleep_until(due).await;
        due = admin.clock.now() + timeout / 2;
        let answer = admin.clock.within(timeout, admin.execute(Command::keep_alive(), 0)).await;
        let silent = || error(ErrorKind::TimedOut, format!("no Keep Alive answer in {timeout:?}"));
        answer.ok_or_else(silent)?.map_err(|status| rejected("Keep Alive", status))?;
    }
}

/// Ends when a queue set reports a failure.
async fn broken(shared: &Shared) -> Result<(), Error> {
    let cause = shared.until_some(|state| match &state.phase {
        Phase::Broken(cause) => Some(cause.clone()),
        _ => None,
    });
    Err(cause.await)
}

/// Waits for a reason to end in good order, and then for the I/O queues to close.
async fn drain(shared: &Shared, clock: &Clock) -> Result<(), Error> {
    shared.until(|state| state.stop_requested || matches!(state.phase, Phase::Draining)).await;
    shared.update(|state| {
        if state.is_live() {
            state.phase = Phase::Draining;
        }
    });
    let limit = shared.route.options.io_timeout + CLOSE_TIMEOUT;
    let closed = clock.within(limit, shared.until(|state| state.linked == 0)).await;
    closed.ok_or_else(|| error(ErrorKind::TimedOut, "a reactor did not close its I/O queues"))
}
