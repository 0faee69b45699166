//! Opening the ports, and looking after them while the cores forward.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ice_model::Card;
use millrace_pktfwd::internal::{CRC_LEN, ModelPort};
use packet_core::{Link, NullOptions, NullPort, Pool, PoolOptions, Port, XdpOptions, XdpPort};
use reactor_runtime::internal::node_of_core;

use crate::args::Args;
use crate::signals::Stop;
use crate::spec::PortSpec;

const ETHERNET_HEADER: usize = 14;
/// All that is left of a 4 KiB page, which is the most that AF_XDP takes.
const XDP_BUFFER_LEN: usize = 3904;
/// The most buffers that a thread keeps at hand.
const THREAD_CACHE: usize = 512;
const LINK_TIME: Duration = Duration::from_secs(9);
const MAINTENANCE_PERIOD: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(5);

pub(crate) enum Opened {
    Card(Box<ice_pmd::Port>),
    Model(Box<ModelPort>),
    Xdp(XdpPort),
    Null(NullPort),
}

impl Opened {
    pub(crate) fn port(&mut self) -> &mut dyn Port {
        match self {
            Self::Card(port) => &mut **port,
            Self::Model(port) => &mut **port,
            Self::Xdp(port) => port,
            Self::Null(port) => port,
        }
    }

    pub(crate) fn e810(&self) -> Option<&ice_pmd::Port> {
        match self {
            Self::Card(port) => Some(port),
            Self::Model(port) => Some(port.driver()),
            Self::Xdp(_) | Self::Null(_) => None,
        }
    }

    pub(crate) fn model(&self) -> Option<&Card> {
        match self {
            Self::Model(port) => Some(port.card()),
            Self::Card(_) | Self::Xdp(_) | Self::Null(_) => None,
        }
    }

    /// What moves its packets, in words.
    pub(crate) fn driver(&self) -> String {
        let e810 = |what, port: &ice_pmd::Port| match (port.rx_path(), port.tx_path()) {
            (rx, tx) if rx == tx => format!("{what}; {rx}"),
            (rx, tx) => format!("{what}; receiving with {rx}; sending with {tx}"),
        };
        match self {
            Self::Card(port) => e810("E810", port),
            Self::Model(port) => e810("software model of an E810", port.driver()),
            Self::Xdp(port) => format!("AF_XDP in {} mode", port.mode()),
            Self::Null(_) => "no device".into(),
        }
    }
}

/// All ports share one pool, so that a forwarded packet is never copied.
pub(crate) struct Ports {
    pub(crate) all: Vec<Opened>,
    pub(crate) pool: Pool,
    maintained: Instant,
}

impl Ports {
    pub(crate) fn open(args: &Args) -> Result<Self> {
        let (specs, (rxq, txq)) = (args.ports(), args.queues());
        let (pool, e810) = (pool(args, &specs)?, e810_options(args));
        let mut all = Vec::new();
        for (index, spec) in specs.iter().enumerate() {
            let mut opened = match spec {
                PortSpec::Pcie(address) => {
                    Opened::Card(ice_pmd::Port::open(&address.to_string(), &pool, &e810)?.into())
                }
                PortSpec::Model => {
                    Opened::Model(ModelPort::open(index as u8, &pool, &e810)?.into())
                }
                PortSpec::Xdp(interface) => Opened::Xdp(open_xdp(interface, &pool, args)?),
                PortSpec::Null => {
                    let len = args.frame_sizes()[0] - CRC_LEN;
                    let options = NullOptions::new().rx_queues(rxq).tx_queues(txq).frame_len(len);
                    Opened::Null(NullPort::new(&pool, &options)?)
                }
            };
            let driver = opened.driver();
            tracing::info!("port {index} is {}: {driver}", opened.port());
            all.push(opened);
        }
        Ok(Self { all, pool, maintained: Instant::now() })
    }

    pub(crate) fn generic(&mut self) -> Vec<&mut dyn Port> {
        self.all.iter_mut().map(Opened::port).collect()
    }

    pub(crate) fn models(&self) -> impl Iterator<Item = &Card> {
        self.all.iter().filter_map(Opened::model)
    }

    /// Like testpmd, it goes on if a link stays down: the cable may come later.
    pub(crate) fn wait_for_links(&mut self, stop: &Stop) -> Result<()> {
        let is_down = |opened: &mut Opened| opened.port().link() == Link::Down;
        self.wait(LINK_TIME, stop, |ports| Ok(!ports.all.iter_mut().any(is_down)))?;
        for opened in &mut self.all {
            if is_down(opened) {
                tracing::warn!(
                    "{}: the link is down; check the cable and its far end",
                    opened.port()
                );
            }
        }
        Ok(())
    }

    /// Maintains the ports until `done` says so, `limit` has passed or a signal has come.
    pub(crate) fn wait(
        &mut self,
        limit: Duration,
        stop: &Stop,
        mut done: impl FnMut(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        while !stop.is_requested()
            && !done(self)?
            && let Some(left) = limit.checked_sub(start.elapsed())
        {
            thread::sleep(left.min(TICK));
            if self.maintained.elapsed() >= MAINTENANCE_PERIOD {
                self.maintained = Instant::now();
                self.all.iter_mut().try_for_each(|opened| opened.port().maintain())?;
            }
        }
        Ok(())
    }

    /// Fails if a model has seen the driver break a rule, or a frame come back damaged.
    pub(crate) fn ask_models(&self) -> Result<()> {
        for (index, opened) in self.all.iter().enumerate() {
            let Some(card) = opened.model() else { continue };
            let violations: Vec<_> = card.violations().iter().map(ToString::to_string).collect();
            ensure!(
                violations.is_empty(),
                "port {index}: the model refused {}",
                violations.join("; ")
            );
            let ice_model::Counts { corrupt, reordered, .. } = card.counts();
            ensure!(
                corrupt + reordered == 0,
                "port {index}: the model was sent {corrupt} damaged frames, and {reordered} out of order"
            );
        }
        Ok(())
    }
}

/// It can fill every ring, burst and cache at once.
fn pool(args: &Args, specs: &[PortSpec]) -> Result<Pool> {
    let (rxq, txq) = args.queues();
    let [rxd, txd, burst] = [args.rxd, args.txd, args.burst].map(usize::from);
    let a_port = usize::from(rxq.max(txq)) * (rxd + txd + 2 * burst);
    let cores = args.forwarding_cores();
    let options = PoolOptions::new().numa_node(cores[0].and_then(node_of_core));
    let options = if specs.iter().any(|spec| matches!(spec, PortSpec::Xdp(_))) {
        options.page_aligned(true).buffer_len(XDP_BUFFER_LEN)
    } else {
        // With room for two VLAN tags, no frame spans buffers, which would take the scalar path.
        options.buffer_len((args.max_frame() + 8).next_multiple_of(128).max(2048))
    };
    Ok(Pool::new(specs.len() * a_port + (cores.len() + 1) * THREAD_CACHE, &options)?)
}

fn e810_options(args: &Args) -> ice_pmd::Options {
    let (rxq, txq) = args.queues();
    let mut options = ice_pmd::Options::new()
        .rx_queues(rxq)
        .tx_queues(txq)
        .rx_descriptors(args.rxd.into())
        .tx_descriptors(args.txd.into())
        .mtu((args.max_frame() - ETHERNET_HEADER - CRC_LEN) as u16)
        .promiscuous(true)
        .allow_safe_mode(args.allow_safe_mode);
    if let Some(bits) = args.force_max_simd_bitwidth {
        options = options.max_simd_bitwidth(bits);
    }
    if let Some(descriptors) = args.rxfreet {
        options = options.rx_rearm_threshold(descriptors);
    }
    if let Some(descriptors) = args.txrst {
        options = options.tx_report_threshold(descriptors);
    }
    if let Some(free) = args.txfreet {
        options = options.tx_reclaim_threshold(args.txd.saturating_sub(free));
    }
    if let Some(path) = &args.package {
        options = options.package(path);
    }
    options
}

fn open_xdp(interface: &str, pool: &Pool, args: &Args) -> Result<XdpPort> {
    let queues = args.plan().queues;
    let options = XdpOptions::new()
        .queues(queues)
        .rx_descriptors(args.rxd.into())
        .tx_descriptors(args.txd.into())
        .promiscuous(true);
    let port = XdpPort::open(interface, pool, &options)?;
    if let Some(all) = port.interface_queues().filter(|&all| all > queues.into()) {
        tracing::warn!(
            "{port}: only {queues} of its {all} queues are used, and the kernel gets the others' \
             frames; add --rxq {all}, or reduce them with `ethtool -L`"
        );
    }
    Ok(port)
}
