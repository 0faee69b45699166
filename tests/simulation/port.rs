//! One way to the target: a listener's address, and a network of its own.

use std::cell::Cell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use fastrand::Rng;
use nvme_host::Connector;
use nvmf_rdma::internal::{Census, Profile, Sim, connector_on, listen_on};
use nvmf_rdma::{HostOptions, ListenOptions};
use nvmf_target::{Listener, Target};
use reactor_runtime::time;

use crate::journal::{Effect, Journal};
use crate::plan::{Fabric, HostPlan, PortPlan, one_in};
use crate::tcp::{self, Network};

pub(crate) enum Medium {
    Tcp(Network),
    Rdma(Adapter),
}

pub(crate) struct Adapter {
    pub(crate) verbs: Sim,
    profile: Profile,
    is_plugged: Cell<bool>,
}

pub(crate) struct Port {
    /// Only a name: no socket is ever given it.
    address: SocketAddr,
    plan: PortPlan,
    pub(crate) medium: Medium,
}

impl Port {
    pub(crate) fn new(index: usize, plan: PortPlan, mut rng: Rng, journal: &Journal) -> Self {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, 4420 + index as u16));
        let mut profile = match plan.fabric {
            Fabric::Tcp => {
                let medium = Medium::Tcp(Network::new(index, plan, rng, journal.clone()));
                return Self { address, plan, medium };
            }
            Fabric::Roce => Profile::roce(),
            Fabric::Iwarp => Profile::iwarp(),
        };
        profile.flushes = !one_in(&mut rng, 8);
        profile.loses_receives = one_in(&mut rng, 4);
        let verbs = Sim::new(address.ip(), profile.clone());
        verbs.shuffle(rng.u64(..));
        let medium = Medium::Rdma(Adapter { verbs, profile, is_plugged: true.into() });
        Self { address, plan, medium }
    }

    /// Waits for an adapter that has been pulled out.
    pub(crate) async fn listen(&self, target: &Target) -> Listener {
        while matches!(&self.medium, Medium::Rdma(adapter) if !adapter.is_plugged.get()) {
            time::sleep(Duration::from_millis(250)).await;
        }
        self.try_listen(target).expect("the port is free")
    }

    fn try_listen(&self, target: &Target) -> io::Result<Listener> {
        match &self.medium {
            Medium::Tcp(network) => tcp::listen(network, target, self.address),
            Medium::Rdma(Adapter { verbs, .. }) => {
                let options = ListenOptions::new()
                    .max_queue_depth(self.plan.queue_depth)
                    .max_io_queues(self.plan.io_queues)
                    .max_transfer(self.plan.transfer)
                    .in_capsule_len(self.plan.in_capsule)
                    .shared_receive_queue(self.plan.shared_receives);
                listen_on(verbs.clone(), target, self.address, &options)
            }
        }
    }

    pub(crate) fn connector(&self, host: &HostPlan) -> Connector {
        match &self.medium {
            Medium::Tcp(network) => tcp::connector(network, host),
            Medium::Rdma(Adapter { verbs, .. }) => connector_on(
                verbs.clone(),
                self.address,
                &HostOptions::new().memory_keys(host.keys),
            ),
        }
    }

    pub(crate) fn tcp(&self) -> Option<&Network> {
        if let Medium::Tcp(network) = &self.medium { Some(network) } else { None }
    }

    pub(crate) fn verbs(&self) -> Option<&Sim> {
        if let Medium::Rdma(adapter) = &self.medium { Some(&adapter.verbs) } else { None }
    }

    /// Pulls an RDMA adapter out or puts it back, and says whether that is a change.
    pub(crate) fn set_plugged(&self, plugged: bool) -> bool {
        let Medium::Rdma(Adapter { verbs, profile, is_plugged }) = &self.medium else {
            return false;
        };
        match (is_plugged.replace(plugged), plugged) {
            (true, false) => verbs.remove_device(self.address.ip()),
            (false, true) => verbs.add_device(self.address.ip(), profile.clone()),
            _ => return false,
        }
        true
    }

    /// The target's ends of all connections go, and no host is told.
    pub(crate) fn cut_power(&self) {
        match &self.medium {
            Medium::Tcp(network) => network.cut_power(),
            Medium::Rdma(adapter) => {
                [false, true].into_iter().for_each(|up| adapter.verbs.set_link(up))
            }
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        match &self.medium {
            Medium::Tcp(network) => network.connections() == 0,
            Medium::Rdma(adapter) => adapter.verbs.census() == Census::default(),
        }
    }

    pub(crate) fn check_verbs(&self, journal: &Journal) {
        if let Some(verbs) = self.verbs() {
            assert_eq!(verbs.violations(), [""; 0], "the verbs have been misused");
            journal.see_if(verbs.tally().reads > 0, Effect::RdmaRead);
        }
    }
}
