//! The command line: testpmd's, with ports of more kinds.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Parser, value_parser};
use millrace_cli::internal::{self as cli, Format};
use millrace_pktfwd::internal::{CRC_LEN, Mac, Mode, Plan, Topology};
use reactor_runtime::CoreSet;
use vfio_pci::Address;

use crate::spec::{self, PortSpec};

const MAX_PORTS: usize = 32;
/// With the header and the CRC, an MTU of 9,702.
const MAX_FRAME: i64 = 9720;

const EXAMPLES: &str = "\
Examples:
  The E810 driver on two software models, which need no root and no card:
    pktfwd --port model --port model -t 5
  The same, on the scalar path, with a search for the zero-loss rate:
    pktfwd --port model --port model --force-max-simd-bitwidth 64 --rfc2544 -t 0.5
  A wire between two Linux interfaces, whose frames the kernel then no longer gets:
    pktfwd --port xdp://veth0 --port xdp://veth1
  Two E810 ports, as testpmd would be told:
    pktfwd -l 1,2 -n 8 -a 98:00.0 -a a8:00.0 -- --nb-cores 1 -a --rxd 1024 --txd 1024 --burst 32

Exit status: 0, 1 if a port failed or a model found a fault, 2 for wrong usage.
SIGINT and SIGTERM end the run, with a report. RUST_LOG filters the logs.";

/// Forwards packets between ports, and measures how fast
#[derive(Debug, Parser)]
#[command(name = "pktfwd", version, arg_required_else_help = true, after_help = EXAMPLES)]
pub(crate) struct Args {
    /// pcie://BDF, xdp://INTERFACE, model or null; repeat it for several
    #[arg(long = "port", value_name = "PORT", required_unless_present = "allowed")]
    named: Vec<PortSpec>,

    /// An E810 on vfio-pci; repeat it for several. These ports come first, in order of address
    #[arg(short, long = "allow", value_name = "BDF", value_parser = spec::address)]
    allowed: Vec<Address>,

    /// What is done with packets
    #[arg(long, value_enum, value_name = "MODE", default_value_t)]
    pub(crate) forward_mode: Mode,

    /// Stop after this long [default: at a signal]. With --rfc2544, each trial's time [default: 2]
    #[arg(short, long, value_name = "SECONDS", value_parser = spec::seconds)]
    pub(crate) time: Option<Duration>,

    /// Search for the highest rate that loses no frame: of pktfwd itself on models, and otherwise of
    /// whatever joins the ports
    #[arg(long)]
    pub(crate) rfc2544: bool,

    /// The rate of each port at which that search starts [default: the line rate]
    #[arg(long, value_name = "MPPS", requires = "rfc2544", value_parser = spec::mpps)]
    pub(crate) max_rate: Option<f64>,

    /// The size of the frames that are generated, with their CRC. --rfc2544 takes a list, such as
    /// 64,512,1518
    #[arg(long = "frame-size", value_name = "BYTES", default_value = "64", value_delimiter = ',',
          value_parser = value_parser!(u16).range(64..=MAX_FRAME))]
    frame_sizes: Vec<u16>,

    /// The size of the frames that are generated, without their CRC
    #[arg(long, value_name = "BYTES", conflicts_with = "frame_sizes",
          value_parser = value_parser!(u16).range(60..=MAX_FRAME - 4))]
    txpkts: Option<u16>,

    /// How to print the results
    #[arg(long, value_enum, default_value = "text")]
    pub(crate) format: Format,

    /// Show each port's rates this often, on standard error [default: 1 on a terminal]
    #[arg(long, value_name = "SECONDS", value_parser = spec::seconds)]
    pub(crate) stats_period: Option<Duration>,

    /// The cores to use, such as 1,2. The lowest forwards only if the others are too few
    #[arg(short = 'l', value_name = "CORES", value_parser = spec::core_list, help_heading = "Cores")]
    core_list: Option<CoreSet>,

    /// The same, as a mask such as 0x6
    #[arg(
        short = 'c',
        long = "cpumask",
        value_name = "MASK",
        conflicts_with = "core_list",
        help_heading = "Cores"
    )]
    core_mask: Option<CoreSet>,

    /// How many cores forward
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = "Cores",
          value_parser = value_parser!(u16).range(1..=256))]
    nb_cores: u16,

    /// Rx queues a port [default: as --txq, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256), help_heading = "Ports")]
    rxq: Option<u16>,

    /// Tx queues a port [default: as --rxq, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=256), help_heading = "Ports")]
    txq: Option<u16>,

    /// Descriptors in an Rx ring
    #[arg(long, value_name = "N", default_value_t = 1024, help_heading = "Ports",
          value_parser = value_parser!(u16).range(64..=32768))]
    pub(crate) rxd: u16,

    /// Descriptors in a Tx ring
    #[arg(long, value_name = "N", default_value_t = 1024, help_heading = "Ports",
          value_parser = value_parser!(u16).range(64..=32768))]
    pub(crate) txd: u16,

    /// The most packets that are moved at once
    #[arg(long, value_name = "N", default_value_t = 32, help_heading = "Ports",
          value_parser = value_parser!(u16).range(1..=512))]
    pub(crate) burst: u16,

    /// Which port sends what another receives
    #[arg(long, value_enum, value_name = "KIND", default_value_t, help_heading = "Ports")]
    port_topology: Topology,

    /// The destination of the frames that a port makes or rewrites [default: 02:00:00:00:00:PORT]
    #[arg(long, value_name = "PORT,MAC", value_parser = spec::peer, help_heading = "Ports")]
    eth_peer: Vec<(usize, Mac)>,

    /// Leave the system's reserved hugepages alone
    #[arg(long, help_heading = "Ports")]
    pub(crate) no_huge: bool,

    /// The widest data path to use; 64 is scalar [default: by the processor]
    #[arg(long, value_name = "BITS", help_heading = "E810", value_parser =
          PossibleValuesParser::new(["64", "128", "256", "512"]).try_map(|bits| bits.parse::<u16>()))]
    pub(crate) force_max_simd_bitwidth: Option<u16>,

    /// The longest frame, with its CRC
    #[arg(long, value_name = "BYTES", default_value_t = 1518, help_heading = "E810",
          value_parser = value_parser!(u16).range(86..=MAX_FRAME))]
    max_pkt_len: u16,

    /// Re-arm this many Rx descriptors at a time [default: 32]
    #[arg(long, value_name = "N", help_heading = "E810")]
    pub(crate) rxfreet: Option<u16>,

    /// Ask for a report once in this many Tx descriptors [default: 32]
    #[arg(long, value_name = "N", help_heading = "E810")]
    pub(crate) txrst: Option<u16>,

    /// Look for reports only when no more Tx descriptors than this are free [default: --txd less 32]
    #[arg(long, value_name = "N", help_heading = "E810")]
    pub(crate) txfreet: Option<u16>,

    /// A card's DDP package, or its directory [default: where Linux looks]
    #[arg(long, value_name = "PATH", help_heading = "E810")]
    pub(crate) package: Option<PathBuf>,

    /// Go on without a usable package, with one Rx queue
    #[arg(long, help_heading = "E810")]
    pub(crate) allow_safe_mode: bool,

    #[command(flatten)]
    _ignored: Ignored,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Taken from testpmd, and without effect")]
struct Ignored {
    /// Memory channels
    #[arg(short = 'n', value_name = "N")]
    _channels: Option<u32>,

    /// Memory for each NUMA node. pktfwd takes what its rings need
    #[arg(long = "socket-mem", value_name = "MB,MB", value_delimiter = ',')]
    _socket_mem: Vec<u64>,

    /// pktfwd leaves no files
    #[arg(long = "file-prefix", value_name = "NAME")]
    _file_prefix: Option<String>,

    /// The same
    #[arg(long = "in-memory")]
    _in_memory: bool,

    /// Also -a after --. Forwarding always starts at once
    #[arg(long = "auto-start")]
    _auto_start: bool,
}

/// testpmd has two lists of flags, with `--` between them. They differ only in what `-a` means.
fn join_halves(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut words: Vec<_> = words.collect();
    if let Some(divider) = words.iter().position(|word| word == "--") {
        words.remove(divider);
        let auto_starts = words[divider..].iter_mut().filter(|word| *word == "-a");
        auto_starts.for_each(|word| *word = "--auto-start".into());
    }
    words
}

impl Args {
    /// Exits with status 2 if they are wrong.
    pub(crate) fn from_command_line() -> Self {
        let (args, _) = cli::parse::<Self>(join_halves(std::env::args_os()));
        args.check().unwrap_or_else(|message| cli::wrong_usage::<Self>(message));
        args
    }

    fn check(&self) -> Result<(), String> {
        let ports = self.ports();
        let (count, (rxq, txq)) = (ports.len(), self.queues());
        if count > MAX_PORTS {
            return Err(format!("{count} ports are too many; give at most {MAX_PORTS}"));
        }
        for (index, port) in ports.iter().enumerate() {
            let real = matches!(port, PortSpec::Pcie(_) | PortSpec::Xdp(_));
            if let Some(first) = ports[..index].iter().position(|other| real && other == port) {
                return Err(format!("ports {first} and {index} are the same device; name it once"));
            }
        }
        if let Some((port, _)) = self.eth_peer.iter().find(|(port, _)| *port >= count) {
            return Err(format!("--eth-peer names port {port}, and the last is {}", count - 1));
        }
        if matches!(self.forward_mode, Mode::Io | Mode::Mac) && rxq > txq {
            return Err(format!("each Rx queue feeds its own Tx queue; raise --txq to {rxq}"));
        }
        if let Some(cores) = self.cores().filter(|cores| cores.len() < self.nb_cores.into()) {
            let (wanted, listed) = (self.nb_cores, cores.len());
            return Err(format!(
                "--nb-cores is {wanted}, and the cores given are {listed}; add some"
            ));
        }
        if !self.rfc2544 {
            let single = self.frame_sizes.len() == 1;
            return single.then_some(()).ok_or("only --rfc2544 takes several frame sizes".into());
        }
        let models = ports.iter().filter(|port| **port == PortSpec::Model).count();
        if ports.contains(&PortSpec::Null) || (1..count).contains(&models) {
            return Err(
                "--rfc2544 needs ports that are all models, or all pcie:// or xdp://".into()
            );
        }
        match self.forward_mode {
            Mode::Io => Ok(()),
            Mode::Mac if models > 0 => Ok(()),
            _ => Err("--rfc2544 takes --forward-mode io, or mac on models".into()),
        }
    }

    /// In the order in which they are numbered.
    pub(crate) fn ports(&self) -> Vec<PortSpec> {
        let mut allowed = self.allowed.clone();
        allowed.sort();
        allowed.into_iter().map(PortSpec::Pcie).chain(self.named.iter().cloned()).collect()
    }

    /// A port's Rx and Tx queues.
    pub(crate) fn queues(&self) -> (u16, u16) {
        (self.rxq.or(self.txq).unwrap_or(1), self.txq.or(self.rxq).unwrap_or(1))
    }

    fn cores(&self) -> Option<Vec<usize>> {
        Some(self.core_list.as_ref().or(self.core_mask.as_ref())?.iter().collect())
    }

    pub(crate) fn main_core(&self) -> Option<usize> {
        self.cores()?.first().copied()
    }

    /// Each forwarding thread's core, if it has one.
    pub(crate) fn forwarding_cores(&self) -> Vec<Option<usize>> {
        let count = usize::from(self.nb_cores);
        let Some(cores) = self.cores() else { return vec![None; count] };
        let for_main = usize::from(cores.len() > count);
        cores.into_iter().skip(for_main).take(count).map(Some).collect()
    }

    /// With their CRC.
    pub(crate) fn frame_sizes(&self) -> Vec<usize> {
        match self.txpkts {
            Some(len) => vec![usize::from(len) + CRC_LEN],
            None => self.frame_sizes.iter().map(|&size| size.into()).collect(),
        }
    }

    /// The longest frame that a port is to take, with its CRC.
    pub(crate) fn max_frame(&self) -> usize {
        self.frame_sizes().into_iter().fold(self.max_pkt_len.into(), usize::max)
    }

    pub(crate) fn plan(&self) -> Plan {
        let (rxq, txq) = self.queues();
        Plan {
            mode: self.forward_mode,
            topology: self.port_topology,
            queues: if self.forward_mode == Mode::Txonly { txq } else { rxq },
            burst: self.burst.into(),
            frame_size: self.frame_sizes()[0],
            peers: self.eth_peer.iter().copied().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Args {
        let args = Args::parse_from(join_halves(line.split(' ').map(Into::into)));
        args.check().unwrap();
        args
    }

    #[test]
    fn the_published_testpmd_line_means_what_it_does_there() {
        let args = parse(
            "dpdk-testpmd --force-max-simd-bitwidth=512 -l 49,50 -n 8 --socket-mem 512,512 \
             -a 98:00.0 -a a8:00.0 -- --nb-cores 1 --rxq 1 --txq 1 -a --rxd 1024 --txd 1024 \
             --forward-mode=io --burst=32",
        );
        let ports =
            ["pcie://0000:98:00.0", "pcie://0000:a8:00.0"].map(|port| port.parse().unwrap());
        assert_eq!(args.ports(), ports);
        assert_eq!((args.main_core(), args.forwarding_cores()), (Some(49), vec![Some(50)]));
        assert_eq!((args.queues(), args.rxd, args.txd, args.burst), ((1, 1), 1024, 1024, 32));
        assert_eq!((args.forward_mode, args.force_max_simd_bitwidth), (Mode::Io, Some(512)));
    }

    #[test]
    fn the_main_core_forwards_only_if_it_must() {
        let cores = |flags| parse(&format!("pktfwd --port null {flags}")).forwarding_cores();
        assert_eq!(cores("-l 3"), [Some(3)]);
        assert_eq!(cores("-l 3-6 --nb-cores 2"), [Some(4), Some(5)]);
        assert_eq!(cores("-c 0x6 --nb-cores 2"), [Some(1), Some(2)]);
        assert_eq!(cores("--nb-cores 2"), [None, None]);
    }

    #[test]
    fn allowed_devices_are_numbered_first_and_by_address() {
        let expected =
            ["pcie://01:00.0", "pcie://02:00.0", "null"].map(|port| port.parse().unwrap());
        assert_eq!(parse("pktfwd --port null -a 02:00.0 -a 01:00.0").ports(), expected);
    }
}
