//! What a seed decides before it starts: the machines, their settings and the kinds of fault.

use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use nvme_host::Policy;
use nvmf_rdma::MemoryKeys;

use crate::journal::listed;

const KIB: usize = 1 << 10;
pub(crate) const PORTS: usize = 2;

listed! {
    /// Something that goes wrong, or is changed, for a while.
    enum Fault {
        Reset,
        Delay,
        Corrupt,
        Unplug,
        DiskError,
        DiskStall,
        /// A drive holds some requests, and then their connections are reset.
        Strand,
        Starve,
        Pause,
        Kill,
        PowerCut,
        ResetController,
        AddNamespace,
        RemoveNamespace,
        Grow,
        Snapshot,
        RemoveListener,
        CloseListener,
        RemoveHost,
        Ana,
        Qos,
    }
}

impl Fault {
    pub(crate) fn breaks_connections(self) -> bool {
        use Fault::*;
        matches!(self, Reset | Strand | Corrupt | Unplug | Kill | PowerCut | ResetController)
            || matches!(self, RemoveListener | CloseListener | RemoveHost)
    }

    /// Whether it keeps a command that has been sent from being answered.
    pub(crate) fn holds_commands(self) -> bool {
        self == Self::Delay || self.holds_the_target()
    }

    /// Whether it can keep a write from landing until after its host has left.
    pub(crate) fn holds_the_target(self) -> bool {
        matches!(self, Self::DiskStall | Self::Strand | Self::Starve | Self::Pause | Self::Qos)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layer {
    Drive,
    Volume,
    Mirror,
    Parity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fabric {
    Tcp,
    Roce,
    Iwarp,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PortPlan {
    pub(crate) fabric: Fabric,
    pub(crate) queue_depth: u16,
    pub(crate) io_queues: u16,
    pub(crate) transfer: usize,
    pub(crate) in_capsule: usize,
    pub(crate) shared_receives: u32,
    /// The longest that TCP's bytes are on their way.
    pub(crate) latency: Duration,
    /// How many bytes a TCP connection holds in each direction.
    pub(crate) window: usize,
    /// Whether calls on a socket may move less than they could.
    pub(crate) splits: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct HostPlan {
    pub(crate) name: String,
    pub(crate) ports: Vec<usize>,
    pub(crate) policy: Policy,
    pub(crate) header_digest: bool,
    pub(crate) data_digest: bool,
    pub(crate) keys: MemoryKeys,
    pub(crate) connections: usize,
    pub(crate) keep_alive: Duration,
    pub(crate) io_timeout: Duration,
    /// When it gives a path up, if it does.
    pub(crate) reconnect_for: Option<Duration>,
    pub(crate) fail_io_after: Option<Duration>,
    /// Otherwise a reactor has a channel only while it has requests.
    pub(crate) keeps_channels: bool,
}

#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) faults: Vec<Fault>,
    pub(crate) ports: [PortPlan; PORTS],
    pub(crate) hosts: Vec<HostPlan>,
    /// What is beneath each namespace.
    pub(crate) layers: Vec<Layer>,
    pub(crate) target_memory: usize,
    /// The most requests in flight, from all hosts together.
    pub(crate) depth: usize,
    /// How long a host takes an old controller to be able to write.
    pub(crate) fence: Duration,
}

pub(crate) fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub(crate) fn one_in(rng: &mut Rng, odds: u32) -> bool {
    rng.u32(..odds) == 0
}

/// A number from 1 to `most`, as likely to be of one magnitude as of another.
pub(crate) fn any_magnitude(rng: &mut Rng, most: usize) -> usize {
    let limit = 2 << rng.u32(..=most.ilog2());
    rng.usize(limit / 2..limit.min(most + 1))
}

impl Plan {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        let faults = draw_faults(rng);
        let has = |fault| faults.contains(&fault);
        let rdma = has(Fault::Unplug) || one_in(rng, 5);
        let ports = [rdma, rdma && rng.bool()].map(|rdma| PortPlan::draw(rng, rdma));
        let keep_alive = Duration::from_secs(pick(rng, &[2, 4, 10]));
        let hosts = (0..pick(rng, &[1, 1, 2]))
            .map(|index| HostPlan::draw(rng, index, keep_alive, has(Fault::Corrupt)))
            .collect();

        use Layer::*;
        let crashes = has(Fault::Kill) || has(Fault::PowerCut);
        let first = match pick(rng, &[Drive, Drive, Drive, Drive, Drive, Volume, Mirror, Parity]) {
            _ if has(Fault::Snapshot) => Volume,
            // Parity does not promise the blocks of a member that is lost just before a crash.
            Parity if crashes && has(Fault::DiskError) => Mirror,
            layer => layer,
        };
        Self {
            faults,
            ports,
            hosts,
            layers: [first].into_iter().chain(one_in(rng, 4).then_some(Drive)).collect(),
            target_memory: pick(rng, &[32, 128, 1024]) * KIB,
            depth: pick(rng, &[2, 6, 6, 16]),
            fence: keep_alive + keep_alive.max(Duration::from_secs(5)),
        }
    }
}

/// A seed has only a few kinds, so that each comes often, and so that few failures are excused.
fn draw_faults(rng: &mut Rng) -> Vec<Fault> {
    let mut kinds = Vec::from_iter((0..rng.u8(1..=3)).map(|_| pick(rng, Fault::ALL)));
    // These show a bug only if they strike the right request, so they come more often.
    match rng.u8(..8) {
        0 | 1 => kinds.push(Fault::Strand),
        2 | 3 => kinds.push(Fault::PowerCut),
        4 => kinds.push(Fault::Corrupt),
        _ => {}
    }
    (0..rng.u8(2..=6)).map(|_| pick(rng, &kinds)).collect()
}

impl PortPlan {
    fn draw(rng: &mut Rng, rdma: bool) -> Self {
        Self {
            fabric: if rdma { pick(rng, &[Fabric::Roce, Fabric::Iwarp]) } else { Fabric::Tcp },
            queue_depth: pick(rng, &[4, 16, 32]),
            io_queues: pick(rng, &[2, 8, 8]),
            transfer: pick(rng, &[8, 64]) * KIB,
            in_capsule: pick(rng, &[0, 2, 8]) * KIB,
            shared_receives: pick(rng, &[0, 128]),
            latency: Duration::from_micros(pick(rng, &[0, 20, 200])),
            window: pick(rng, &[4, 64, 256]) * KIB,
            splits: rng.bool(),
        }
    }
}

impl HostPlan {
    fn draw(rng: &mut Rng, index: usize, keep_alive: Duration, corrupts: bool) -> Self {
        let ports = pick::<&[usize]>(rng, &[&[0], &[0], &[1], &[0, 1], &[0, 1], &[1, 0]]);
        let round_robin = Policy::RoundRobin(NonZeroU32::MIN);
        let mut limit = |odds| {
            let limit = Duration::from_millis(pick(rng, &[200, 3000]));
            one_in(rng, odds).then_some(limit)
        };
        let (reconnect_for, fail_io_after) = (limit(8), limit(6));
        Self {
            name: format!("nqn.2026-12.com.example:host{index}"),
            ports: ports.into(),
            policy: pick(rng, &[Policy::Failover, Policy::Sticky, round_robin, Policy::LeastQueue]),
            header_digest: corrupts || one_in(rng, 3),
            data_digest: corrupts || one_in(rng, 3),
            keys: pick(rng, &[MemoryKeys::Automatic, MemoryKeys::Arena]),
            connections: pick(rng, &[1, 1, 1, 2]),
            keep_alive,
            io_timeout: Duration::from_secs(pick(rng, &[1, 3, 30])),
            reconnect_for,
            fail_io_after,
            keeps_channels: !one_in(rng, 4),
        }
    }

    /// Whether its requests wait for as long as it takes.
    pub(crate) fn is_patient(&self) -> bool {
        self.reconnect_for.is_none() && self.fail_io_after.is_none()
    }
}
