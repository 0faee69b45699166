//! Streams, on ports that record what they are sent.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::{fmt, io};

use millrace_pktfwd::internal::{Mode, Offer, Plan, Stream, Topology, Totals};
use packet_core::{Burst, Pool, PoolOptions, Port, RxQueue, Stats, TxQueue};

type Frames = Arc<Mutex<VecDeque<Vec<u8>>>>;

/// Its address is six times its number, and it takes `room` packets from each burst.
#[derive(Clone)]
struct Recorder {
    number: u8,
    room: usize,
    pool: Pool,
    arriving: Frames,
    sent: Frames,
}

impl fmt::Display for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

impl Port for Recorder {
    fn rx_queue(&mut self, _: u16) -> io::Result<Box<dyn RxQueue>> {
        Ok(Box::new(self.clone()))
    }

    fn tx_queue(&mut self, _: u16) -> io::Result<Box<dyn TxQueue>> {
        Ok(Box::new(self.clone()))
    }

    fn stats(&mut self) -> io::Result<Stats> {
        Ok(Stats::default())
    }

    fn mac_address(&self) -> Option<[u8; 6]> {
        Some([self.number; 6])
    }
}

impl RxQueue for Recorder {
    fn receive(&mut self, burst: &mut Burst) -> usize {
        let mut arriving = self.arriving.lock().unwrap();
        let count = arriving.len().min(burst.room());
        for frame in arriving.drain(..count) {
            burst.push(self.pool.copy_from(&frame).unwrap()).unwrap();
        }
        count
    }
}

impl TxQueue for Recorder {
    fn send(&mut self, burst: &mut Burst) -> usize {
        let packets = burst.drain_front(self.room);
        let count = packets.len();
        self.sent.lock().unwrap().extend(packets.map(|packet| packet.to_vec()));
        count
    }
}

fn ports(count: u8, room: usize) -> (Vec<Recorder>, Pool) {
    let pool = Pool::new(256, &PoolOptions::new()).unwrap();
    let port = |number| {
        let (arriving, sent) = Default::default();
        Recorder { number, room, pool: pool.clone(), arriving, sent }
    };
    ((0..count).map(port).collect(), pool)
}

fn generic(ports: &mut [Recorder]) -> Vec<&mut dyn Port> {
    ports.iter_mut().map(|port| port as _).collect()
}

fn turn(streams: &mut [Stream]) -> Totals {
    streams.iter_mut().for_each(|stream| _ = stream.turn());
    streams.iter().map(Stream::totals).sum()
}

fn sent(port: &Recorder) -> Vec<Vec<u8>> {
    port.sent.lock().unwrap().drain(..).collect()
}

#[test]
fn each_topology_sends_where_testpmd_does() {
    for (topology, sources) in
        [(Topology::Paired, [1, 0, 2]), (Topology::Chained, [2, 0, 1]), (Topology::Loop, [0, 1, 2])]
    {
        let (mut ports, pool) = ports(3, 32);
        ports
            .iter()
            .for_each(|port| port.arriving.lock().unwrap().push_back(vec![port.number; 60]));
        let plan = Plan { topology, ..Plan::default() };
        turn(&mut plan.streams(&mut generic(&mut ports), &pool).unwrap());
        for (port, source) in ports.iter().zip(sources) {
            assert_eq!(sent(port), [[source; 60]], "{topology:?}");
        }
    }
}

#[test]
fn mac_mode_sends_from_the_exit_to_its_peer_and_leaves_a_runt_alone() {
    let (mut ports, pool) = ports(2, 32);
    ports[0].arriving.lock().unwrap().extend([vec![9; 20], vec![9; 11]]);
    ports[1].arriving.lock().unwrap().push_back(vec![9; 20]);
    let plan = Plan { mode: Mode::Mac, peers: [(0, [7; 6])].into(), ..Plan::default() };
    turn(&mut plan.streams(&mut generic(&mut ports), &pool).unwrap());
    assert_eq!(sent(&ports[0]), [[&[7; 6][..], &[0; 6], &[9; 8]].concat()]);
    assert_eq!(
        sent(&ports[1]),
        [[&[2, 0, 0, 0, 0, 1][..], &[1; 6], &[9; 8]].concat(), vec![9; 11]]
    );
}

#[test]
fn what_a_full_queue_leaves_is_counted_and_freed() {
    let (mut ports, pool) = ports(1, 3);
    ports[0].arriving.lock().unwrap().extend(vec![vec![0; 60]; 10]);
    let mut streams = Plan::default().streams(&mut generic(&mut ports), &pool).unwrap();
    assert_eq!(turn(&mut streams), Totals { received: 10, sent: 3, dropped: 7 });
    assert_eq!(pool.available(), pool.capacity());
}

#[test]
fn txonly_sends_the_same_sound_frame_however_few_the_queue_takes() {
    let (mut ports, pool) = ports(1, 3);
    let plan = Plan { mode: Mode::Txonly, ..Plan::default() };
    let mut streams = plan.streams(&mut generic(&mut ports), &pool).unwrap();
    turn(&mut streams);
    assert_eq!(turn(&mut streams), Totals { received: 0, sent: 6, dropped: 0 });
    let frame = [
        &[2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8, 0][..],
        &[0x45, 0, 0, 46, 0, 0, 0, 0, 64, 17, 0xEE, 0x97, 198, 18, 0, 1, 198, 18, 0, 2],
        &[0, 9, 0, 9, 0, 26, 0, 0],
        &[0; 18],
    ];
    assert_eq!(sent(&ports[0]), vec![frame.concat(); 6]);
}

#[test]
fn the_tester_counts_only_its_own_frames_with_their_payload_intact() {
    let (mut ports, pool) = ports(1, 32);
    // All are due within a microsecond, and there is no hurry to send them.
    let offer = Offer { rate: 1e7, count: 1 << 40, label: [5; 16] };
    let plan = Plan { burst: 4, ..Plan::default() };
    let mut streams = plan.testers(&mut generic(&mut ports), &pool, offer).unwrap();
    while turn(&mut streams).sent < 4 {}

    let mut frames = sent(&ports[0]);
    frames.truncate(4);
    frames[0][22] -= 1;
    frames[1][50] = 6;
    frames[2].pop();
    ports[0].arriving.lock().unwrap().extend(frames);
    assert_eq!(turn(&mut streams).received, 2);
}
