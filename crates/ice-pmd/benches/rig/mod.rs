//! The published forwarding test: one core passes 64-byte frames between two ports, with rings of
//! 1,024 and bursts of 32. The ports are models whose tail registers are plain memory.

use ice_model::{Model, Sink, Traffic};
use ice_pmd::{Options, Path, Port};
use packet_core::{Burst, Pool, PoolOptions, RxQueue, TxQueue};
use tempfile::NamedTempFile;

const RING: usize = 1024;
const BURST: usize = 32;
/// As many as the rings surely hold, since the models stand still meanwhile.
pub(crate) const BURSTS_A_PORT: usize = 24;
/// The packets in so many bursts of both ports.
pub(crate) const ROUND: u64 = (2 * BURSTS_A_PORT * BURST) as u64;

pub(crate) struct Rig {
    /// Behind the traits, as a program that takes any port has them.
    streams: [(Box<dyn RxQueue>, Box<dyn TxQueue>); 2],
    burst: Burst,
    models: [Model; 2],
    _ports: [Port; 2],
    forwarded: u64,
}

impl Rig {
    pub(crate) fn new(path: Path) -> Self {
        let package = NamedTempFile::new().unwrap();
        std::fs::write(&package, ice_model::package()).unwrap();
        let options = Options::new()
            .package(package.path())
            .rx_descriptors(RING)
            .tx_descriptors(RING)
            .max_simd_bitwidth(path.bits());
        let pool = Pool::new(8 * RING, &PoolOptions::new()).unwrap();
        let models =
            [0, 1].map(|port| Model::builder().port(port).lean(true).link_delay(0).build());
        let mut ports = models.each_ref().map(|model| {
            let port = ice_pmd::internal::open_function(model.function(), &pool, &options).unwrap();
            assert_eq!((port.rx_path().path(), port.tx_path().path()), (path, path));
            model.set_sink(Sink::Check);
            model.generate(Traffic { frame_len: 64, ..Traffic::default() }).unwrap();
            port
        });
        let streams = [(0, 1), (1, 0)].map(|(from, to)| {
            let (rx, tx) = (ports[from].rx_queue(0).unwrap(), ports[to].tx_queue(0).unwrap());
            (Box::new(rx) as _, Box::new(tx) as _)
        });
        Self { streams, burst: Burst::new(BURST), models, _ports: ports, forwarded: 0 }
    }

    /// The devices' work: they send what was forwarded, check it, and fill the Rx rings.
    pub(crate) fn step_models(&self) {
        for model in &self.models {
            model.step();
        }
    }

    /// The driver's work.
    #[inline(never)]
    pub(crate) fn forward(&mut self, bursts_a_port: usize) {
        let mut sent = 0;
        for _ in 0..bursts_a_port {
            for (rx, tx) in &mut self.streams {
                rx.receive(&mut self.burst);
                sent += tx.send(&mut self.burst) as u64;
            }
        }
        assert_eq!(sent, (2 * bursts_a_port * BURST) as u64);
        self.forwarded += sent;
    }

    /// How many packets were forwarded. Each must have reached the wire intact and in order.
    pub(crate) fn finish(self) -> u64 {
        self.step_models();
        self.models.iter().for_each(|model| model.assert_clean());
        let counts = self.models.each_ref().map(|model| model.counts());
        assert_eq!(counts[0].verified + counts[1].verified, self.forwarded);
        assert_eq!(counts[0].reordered + counts[1].reordered, 0);
        self.forwarded
    }
}
