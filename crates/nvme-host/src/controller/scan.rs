//! Learning which namespaces there are and how well they are reached, and following that.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::future::pending;
use std::time::Duration;

use futures_lite::FutureExt;
use nvme_spec::event::{AsyncEvent, EventType};
use nvme_spec::identify::{Cns, DATA_LEN, IdentifyNamespace, NamespaceList};
use nvme_spec::log::LogId;
use nvme_spec::register::Version;
use nvme_spec::{Command, Nsid, Status};
use zerocopy::FromBytes;

use super::ana;
use super::health::Event;
use crate::control::{Control, rejected};
use crate::describe::{Abilities, Description};
use crate::error::{Error, ErrorKind, error};
use crate::shared::{Catalogue, Shared};
use crate::tracked::Tracked;

/// How many events wait to be taken before the oldest is dropped.
const KEPT_EVENTS: usize = 64;
/// Bounds the scan of a list that never ends.
const MAX_NAMESPACES: usize = 1 << 16;
const MAX_UNLISTED: u32 = 1024;
/// How often a missing or inaccessible namespace is looked for, in case its return is not announced.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between readings of the ANA log, which a target may contradict with each command.
const ANA_INTERVAL: Duration = Duration::from_millis(50);
/// A notice holds requests back, so after this many the next waits for a scan to let them go.
const EVENT_BURST: u32 = 16;
/// The least time from one such burst to the next.
const BURST_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Scanner<'a> {
    pub(super) shared: &'a Shared,
    pub(super) admin: &'a Control<'a>,
    pub(super) abilities: &'a Abilities,
}

impl Scanner<'_> {
    /// Trusts nothing that an earlier association said.
    pub(super) async fn scan_all(&self) -> Result<(), Error> {
        self.shared.update(|state| state.doubted.clear());
        self.scan(Catalogue::new()).await
    }

    /// Ends only in failure.
    pub(super) async fn follow(&self, notices: bool) -> Result<(), Error> {
        let scanning = Cell::new(false);
        let listen = async {
            if notices {
                self.listen(&scanning).await?;
            }
            pending().await
        };
        listen.or(self.rescan_when_in_doubt(&scanning)).await
    }

    /// Ends if the controller refuses to report events, and fails if a drive asks for a reset.
    async fn listen(&self, scanning: &Cell<bool>) -> Result<(), Error> {
        let clock = self.admin.clock;
        let (mut burst_began, mut events) = (clock.now(), 0);
        while let Ok(reply) = self.admin.execute(Command::async_event_request(), 0).await {
            let event = AsyncEvent::from_bits(reply.completion.dw0.get());
            // Reading an event's log also lets the controller report that kind again.
            if event.log() == LogId::CHANGED_NAMESPACES {
                let mut changed = self.changed_namespaces().await;
                self.shared.update(|state| {
                    if changed.first().is_none_or(|&nsid| nsid == Nsid::BROADCAST.0) {
                        changed = state.catalogue.keys().copied().collect();
                        changed.push(Nsid::BROADCAST.0);
                    }
                    changed.into_iter().for_each(|nsid| state.doubt(nsid));
                });
            } else if event.log() == LogId::ANA && self.abilities.ana_log_len.is_some() {
                self.shared.update(|state| state.ana_is_stale = true);
            } else {
                self.report(event).await;
            }
            self.shared.update(|state| {
                if state.events.len() == KEPT_EVENTS {
                    state.events.pop_front();
                }
                state.events.push_back(Event::new(event));
            });
            // Whichever log it names.
            let persists = event.with_log(LogId::ERROR) == AsyncEvent::PERSISTENT_ERROR;
            if persists && self.abilities.local.is_some() {
                let cause = "the controller reports a persistent internal error";
                return Err(error(ErrorKind::Disconnected, cause));
            }
            events += 1;
            if events == EVENT_BURST {
                // Each scan ends with an update, so this looks at `scanning` again.
                self.shared.until(|state| state.doubted.is_empty() && !scanning.get()).await;
                clock.sleep_until(burst_began + BURST_INTERVAL).await;
                (burst_began, events) = (clock.now(), 0);
            }
        }
        Ok(())
    }

    /// None, if the controller cannot say which.
    async fn changed_namespaces(&self) -> Vec<u32> {
        let log = LogId::CHANGED_NAMESPACES;
        let read = Command::get_log_page(log, Nsid::NONE, 0, DATA_LEN as u32 / 4 - 1);
        match self.admin.exchange(read, vec![0; DATA_LEN]).await {
            Ok(reply) if reply.completion.status().is_success() => {
                let list = NamespaceList::read_from_bytes(&reply.data).unwrap_or_default();
                list.iter().map(|nsid| nsid.0).collect()
            }
            // Even a reading that fails may empty the log, so another is only to allow notices again.
            _ => {
                let _ = self.admin.log(log, 0, DATA_LEN).await;
                Vec::new()
            }
        }
    }

    async fn report(&self, event: AsyncEvent) {
        let route = &self.shared.route;
        let what = match event {
            AsyncEvent::RELIABILITY => "that it has become unreliable",
            AsyncEvent::TEMPERATURE => "that its temperature is out of range",
            AsyncEvent::SPARE => "that its spare capacity is low",
            _ if event.event_type() == EventType::ERROR => "of an error",
            _ => return tracing::info!("{route}: the controller reports {event:?}"),
        };
        tracing::warn!("{route}: the controller warns {what} ({event:?})");
        let clear = Command::get_log_page(event.log(), Nsid::BROADCAST, 0, 15);
        let _ = self.admin.execute(clear, 64).await;
    }

    async fn rescan_when_in_doubt(&self, scanning: &Cell<bool>) -> Result<(), Error> {
        loop {
            let any = |test: fn(&Tracked) -> bool| {
                self.shared.read(|state| state.tracked().iter().any(|disk| test(disk)))
            };
            let doubt = self.shared.until(|state| !state.doubted.is_empty() || state.ana_is_stale);
            if any(|disk| disk.is_held() || disk.is_open() && !disk.ana().is_accessible())
                || self.shared.read(|state| state.ana_is_unread)
            {
                self.admin.clock.within(SEARCH_INTERVAL, doubt).await;
            } else {
                doubt.await;
            }
            if self.shared.read(|state| state.doubted.is_empty()) && !any(Tracked::is_held) {
                self.read_ana().await;
                let doubt = self.shared.until(|state| !state.doubted.is_empty());
                self.admin.clock.within(ANA_INTERVAL, doubt).await;
                continue;
            }
            let (doubted, mut known): (BTreeSet<_>, _) = self
                .shared
                .update(|state| (std::mem::take(&mut state.doubted), state.catalogue.clone()));
            known.retain(|nsid, _| !doubted.contains(nsid));
            scanning.set(true);
            self.scan(known).await?;
            scanning.set(false);
        }
    }

    /// Lists the active namespaces, identifies those that are not `known`, and tells the disks.
    async fn scan(&self, mut known: Catalogue) -> Result<(), Error> {
        let mut catalogue = Catalogue::new();
        let reshapes = self.shared.read(|state| state.errands.reshapes_ended);
        for nsid in self.list().await? {
            let found = match known.remove(&nsid.0) {
                Some(Err(_)) | None => self.describe(nsid).await,
                found => found,
            };
            catalogue.extend(found.map(|found| (nsid.0, found)));
        }
        self.read_ana().await;
        let (route, now) = (&self.shared.route, self.admin.clock.now());
        let changed = self.shared.update(|state| {
            // Otherwise a format may outdate it, and a request made from it would overrun its buffers.
            if state.errands.reshapes_begun == reshapes {
                state.catalogue = catalogue;
            }
            let mut disks = state.tracked();
            // What was doubted during this scan waits for the next.
            disks.retain(|disk| {
                !state.doubted.contains(&disk.nsid.0)
                    && disk.reconcile(state.catalogue.get(&disk.nsid.0), route, now)
            });
            disks
        });
        changed.iter().for_each(|disk| disk.announce());
        Ok(())
    }

    /// Without a log, this only forgets what failed commands have said of the paths.
    async fn read_ana(&self) {
        self.shared.update(|state| state.ana_is_stale = false);
        let states = match self.abilities.ana_log_len {
            Some(len) => ana::read(self.admin, len).await,
            None => Ok(ana::AnaStates::new()),
        };
        if let (Err(status), false) = (&states, self.shared.read(|state| state.ana_is_unread)) {
            tracing::warn!("{}: reading the ANA log failed: {status}", self.shared.route);
        }
        let changed = self.shared.update(|state| {
            state.ana_is_unread = states.map(|states| state.ana = states).is_err();
            let mut disks = state.tracked();
            disks.retain(|disk| disk.set_ana(state.ana_of(disk.nsid)));
            disks
        });
        for disk in changed {
            let (nsid, route) = (disk.nsid, &self.shared.route);
            tracing::info!("the path to namespace {nsid} of {route} is now {:?}", disk.ana());
            disk.announce();
        }
    }

    async fn list(&self) -> Result<Vec<Nsid>, Error> {
        let local = self.abilities.local.is_some();
        // For a drive that has no list, or claims a version that has one and yet refuses it.
        let each_number = || (1..=self.abilities.namespaces.min(MAX_UNLISTED)).map(Nsid).collect();
        if local && self.abilities.version < Version::V1_1 {
            return Ok(each_number());
        }
        let mut all: Vec<Nsid> = Vec::new();
        loop {
            let (before, after) = (all.len(), all.last().copied().unwrap_or(Nsid::NONE));
            let page = self.admin.identify::<NamespaceList>(Cns::ACTIVE_NAMESPACES, after).await;
            if local && before == 0 && page.as_ref().is_err_and(|status| status.dnr()) {
                return Ok(each_number());
            }
            all.extend(page.map_err(|status| rejected("listing the namespaces", status))?.iter());
            if !all.is_sorted_by(|a, b| a < b) || all.last() == Some(&Nsid::BROADCAST) {
                let cause = "the controller's list of namespaces is out of order or invalid";
                return Err(error(ErrorKind::Protocol, cause));
            }
            if all.len() > MAX_NAMESPACES {
                let cause = format!("the controller has over {MAX_NAMESPACES} namespaces");
                return Err(error(ErrorKind::Unsupported, cause));
            }
            if all.len() - before < NamespaceList::CAPACITY {
                return Ok(all);
            }
        }
    }

    /// `None` if it has gone since it was listed.
    async fn describe(&self, nsid: Nsid) -> Option<Result<Description, Error>> {
        let identify = async {
            let id: IdentifyNamespace = self.admin.identify(Cns::NAMESPACE, nsid).await?;
            if id.nsze == 0 {
                return Err(Status::INVALID_NAMESPACE);
            }
            let mut descriptors = [0; DATA_LEN];
            if self.abilities.version >= Version::V1_3 {
                match self.admin.identify(Cns::NAMESPACE_DESCRIPTORS, nsid).await {
                    // Some drives claim the version and lack the list.
                    Err(status)
                        if self.abilities.local.is_some()
                            && status.code() == Status::INVALID_FIELD => {}
                    answer => descriptors = answer?,
                }
            }
            Ok(Description::new(self.abilities, nsid, &id, &descriptors))
        };
        match identify.await {
            Ok(found) => Some(found),
            Err(status) if status.code() == Status::INVALID_NAMESPACE => None,
            Err(status) => Some(Err(rejected("Identify", status))),
        }
    }
}
