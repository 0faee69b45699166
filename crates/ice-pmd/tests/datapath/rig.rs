//! One ring with the device's side of it. Layouts are spelt out anew, and not taken from the driver.

use std::collections::HashSet;
use std::fmt::Debug;
use std::io::{self, Write};
use std::sync::Arc;

use ice_pmd::internal::{MappedPool, Offloads, Ring, RingSetup, RxRing, Side, Thresholds, TxRing};
use ice_pmd::{Path, QueueStats, RxQueue, TxQueue};
use packet_core::{Burst, Pool, PoolOptions};
use vfio_pci::{Bar, DmaSpace, SoftIommu};

pub(crate) const MAX_FRAME: usize = 9000;
/// Done, and the end of a frame.
pub(crate) const WHOLE: u16 = 0b11;

pub(crate) fn widest() -> Path {
    *Path::ALL.iter().rfind(|path| path.is_supported()).unwrap()
}

/// Runs each seed's scenario on every path, and holds them all to the scalar one's record.
pub(crate) fn same_on_all_paths<T: PartialEq + Debug>(
    what: &str,
    scenario: fn(Path, u64) -> (Vec<T>, QueueStats),
) {
    let seeds = std::env::var("ICE_TEST_SEEDS").map_or(24, |seeds| seeds.parse().unwrap());
    let scalar: Vec<_> = (0..seeds).map(|seed| scenario(Path::Scalar, seed).0).collect();
    for &path in &Path::ALL[1..] {
        // Written past the harness's capture, so that it is seen when the test passes.
        if !path.is_supported() {
            let advice = "this processor lacks it; `cargo xtask avx512` emulates one that has it";
            _ = writeln!(io::stderr(), "\n{what}: the {path} path was NOT tested: {advice}");
            continue;
        }
        let (mut packets, mut singly) = (0, 0);
        for (seed, expected) in (0..).zip(&scalar) {
            let (record, stats) = scenario(path, seed);
            for (step, (got, expected)) in record.iter().zip(expected).enumerate() {
                assert_eq!(got, expected, "{path} and scalar differ: seed {seed}, step {step}");
            }
            assert_eq!(record.len(), expected.len(), "{path}, seed {seed}");
            (packets, singly) = (packets + stats.packets, singly + stats.singly);
        }
        let wide = packets - singly;
        assert!(wide > packets / 4, "the {path} kernel took only {wide} of {packets} packets");
        println!("\n{what}: the {path} kernel took {wide} of {packets} packets");
    }
}

/// Fails unless every buffer is in the pool, and none twice.
#[track_caller]
pub(crate) fn assert_whole(pool: &Pool) {
    let mut all = Burst::new(pool.capacity());
    assert!(pool.fill(&mut all), "{} of {} buffers are back", pool.available(), pool.capacity());
    let distinct: HashSet<_> = all.iter().map(|packet| packet.data().as_ptr()).collect();
    assert_eq!((distinct.len(), pool.alloc().is_some()), (pool.capacity(), false));
}

/// A place in a mapped pool for rings to be made.
pub(crate) struct Bench {
    pub(crate) pool: Pool,
    pub(crate) iommu: SoftIommu,
    pub(crate) bar: Bar,
    pub(crate) mapped: Arc<MappedPool>,
    dma: DmaSpace,
}

impl Bench {
    pub(crate) fn new(buffers: usize, buffer_len: usize) -> Self {
        let pool = Pool::new(buffers, &PoolOptions::new().buffer_len(buffer_len)).unwrap();
        let (dma, iommu) = DmaSpace::soft();
        let mapped = MappedPool::new(&dma, &pool).unwrap();
        Self { pool, iommu, bar: Bar::plain(4096).unwrap(), mapped, dma }
    }

    pub(crate) fn setup(
        &self,
        path: Path,
        descriptors: usize,
        thresholds: Thresholds,
    ) -> RingSetup<'_> {
        let tail = self.bar.register(0).unwrap();
        let (dma, pool) = (&self.dma, &self.mapped);
        RingSetup { dma, numa_node: None, pool, tail, descriptors, thresholds, path }
    }

    pub(crate) fn rx(
        self,
        path: Path,
        descriptors: usize,
        thresholds: Thresholds,
    ) -> (Rx, RxQueue) {
        let ring = RxRing::new(self.setup(path, descriptors, thresholds)).unwrap();
        let queue = ring.queue().unwrap();
        (Device::start(self, ring), queue)
    }

    pub(crate) fn tx(
        self,
        path: Path,
        descriptors: usize,
        thresholds: Thresholds,
    ) -> (Tx, TxQueue) {
        let mut all = Offloads::default();
        (all.tx_checksums, all.tx_vlan, all.tso) = (true, true, true);
        let setup = self.setup(path, descriptors, thresholds);
        let ring = TxRing::new(setup, all, MAX_FRAME as u16).unwrap();
        let queue = ring.queue().unwrap();
        (Device::start(self, ring), queue)
    }
}

pub(crate) struct Device<R> {
    pub(crate) bench: Bench,
    pub(crate) ring: R,
    head: usize,
}

pub(crate) type Rx = Device<RxRing>;
pub(crate) type Tx = Device<TxRing>;

impl<S: Side> Device<Ring<S>> {
    fn start(bench: Bench, ring: Ring<S>) -> Self {
        let mut device = Self { bench, ring, head: 0 };
        device.restart();
        device
    }

    pub(crate) fn restart(&mut self) {
        self.ring.prepare().unwrap();
        self.head = 0;
        self.bench.bar.write32(0, 0);
        self.ring.open();
    }

    pub(crate) fn stop(&mut self) {
        self.ring.pause().unwrap();
        // SAFETY: this device works only when it is called, and offers nothing more below.
        unsafe { self.ring.reclaim() };
        self.bench.bar.write32(0, self.head as u32);
    }

    pub(crate) fn tail(&self) -> usize {
        self.bench.bar.read32(0) as usize
    }

    /// How many descriptors the driver has handed over.
    pub(crate) fn offered(&self) -> usize {
        let len = usize::from(self.ring.descriptors());
        assert!(self.tail() < len);
        (self.tail() + len - self.head) % len
    }

    /// The next descriptor's address and its first two words.
    fn fetch(&mut self) -> (vfio_pci::Iova, [u64; 2]) {
        assert!(self.offered() > 0, "the tail is in the middle of a packet");
        let at = self.ring.base() + (self.head * S::DESCRIPTOR_LEN) as u64;
        self.head = (self.head + 1) % usize::from(self.ring.descriptors());
        let mut words = [[0; 8]; 2];
        self.bench.iommu.read(at, words.as_flattened_mut()).unwrap();
        (at, words.map(u64::from_le_bytes))
    }
}

impl Rx {
    /// Fills one buffer, and writes its descriptor back as these 16-bit words.
    pub(crate) fn write_back(&mut self, bytes: &[u8], words: [u16; 8]) {
        assert_eq!(self.tail() % 8, 0, "the device ignores the tail's low bits");
        let (at, [buffer, header]) = self.fetch();
        assert_eq!(header, 0);
        self.bench.iommu.write(vfio_pci::Iova(buffer), bytes).unwrap();
        self.bench.iommu.write(at, words.map(u16::to_le_bytes).as_flattened()).unwrap();
        self.bench.iommu.write(at + 16, &[0xff; 16]).unwrap();
    }

    pub(crate) fn deliver(&mut self, frame: &[u8]) {
        self.write_back(frame, [22, 1, frame.len() as u16, 0, WHOLE, 0, 0, 0]);
    }
}

/// A packet as the device fetched it.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Fetched {
    pub(crate) bytes: Vec<u8>,
    /// Each descriptor's second word.
    pub(crate) commands: Vec<u64>,
}

impl Fetched {
    pub(crate) const REPORT: u64 = 1 << 5;

    pub(crate) fn lens(&self) -> Vec<usize> {
        let data = self.commands.iter().filter(|&command| command & 0xf == 0);
        data.map(|command| (command >> 34) as usize & 0x3fff).collect()
    }
}

impl Tx {
    /// Sends the next packet, if there is one, and reports on it if that is asked.
    pub(crate) fn transmit(&mut self) -> Option<Fetched> {
        let mut packet = (self.offered() > 0).then(Fetched::default)?;
        loop {
            let (at, [buffer, command]) = self.fetch();
            packet.commands.push(command);
            if command & 0xf == 1 {
                assert_eq!((buffer, packet.commands.len()), (0, 1), "a bad context descriptor");
                continue;
            }
            assert_eq!(command & 0xf, 0, "a stale descriptor");
            let mut bytes = vec![0; (command >> 34) as usize & 0x3fff];
            assert!(!bytes.is_empty(), "an empty descriptor");
            self.bench.iommu.read(vfio_pci::Iova(buffer), &mut bytes).unwrap();
            packet.bytes.extend_from_slice(&bytes);
            let ends = command & 1 << 4 != 0;
            if command & Fetched::REPORT != 0 {
                assert!(ends, "a report is asked for in the middle of a packet");
                self.bench.iommu.write(at + 8, &0xf_u64.to_le_bytes()).unwrap();
            }
            if ends {
                return Some(packet);
            }
        }
    }
}

pub(crate) fn noise(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

/// Ethernet, IPv4 and TCP headers of 54 bytes, and a payload.
pub(crate) fn tcp_frame(payload: &[u8]) -> Vec<u8> {
    let mut frame = vec![0; 54];
    frame[12..16].copy_from_slice(&[0x08, 0x00, 0x45, 0]);
    frame[16..18].copy_from_slice(&((40 + payload.len()) as u16).to_be_bytes());
    frame[22..34].copy_from_slice(&[64, 6, 0xaa, 0xaa, 192, 0, 2, 1, 192, 0, 2, 2]);
    frame[46] = 5 << 4;
    frame.extend_from_slice(payload);
    frame
}
