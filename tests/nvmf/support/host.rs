//! A host's end of one connection, which checks all that the target sends.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::rc::Rc;
use std::time::{Duration, Instant};

use reactor_runtime::Reactor;
use socket2::SockRef;

use super::command::{CC, CSTS, ENABLED};
use super::pdu::{self, Pdu, R2t, Termination};
use super::{Cmd, Connect, Format, KIB, SUCCESS, le, put};

/// Only turns a hang into a failure. No test that passes waits for it.
const HANG: Duration = Duration::from_secs(60);

/// Where a target listens, and the reactors that must be stepped for it to answer.
#[derive(Clone)]
pub(crate) struct Site {
    pub(crate) address: SocketAddr,
    /// Empty if they have threads of their own.
    pub(crate) reactors: Rc<[Reactor]>,
    /// What those reactors have allocated.
    pub(crate) allocations: Rc<Cell<u64>>,
    /// How many of them, from the last, are not stepped for now.
    pub(crate) stalled: Rc<Cell<usize>>,
}

impl Site {
    pub(crate) fn remote(address: SocketAddr) -> Self {
        Self { address, reactors: Rc::new([]), allocations: Rc::default(), stalled: Rc::default() }
    }

    fn step(&self) -> bool {
        let mut worked = false;
        let running = &self.reactors[..self.reactors.len() - self.stalled.get()];
        let step = || running.iter().for_each(|reactor| worked |= reactor.step());
        let count = allocation_counter::measure(step).count_total;
        self.allocations.update(|total| total + count);
        worked
    }

    /// Steps until there is no work. Bytes may still be inside the kernel.
    pub(crate) fn settle(&self) {
        let started = Instant::now();
        while self.step() || self.step() {
            assert!(started.elapsed() < HANG, "the target never rests");
        }
    }

    #[track_caller]
    pub(crate) fn until(&self, mut condition: impl FnMut() -> bool) {
        let (started, mut idle) = (Instant::now(), 0);
        while !condition() {
            idle = if self.step() { 0 } else { idle + 1 };
            if idle > 50 {
                assert!(started.elapsed() < HANG, "what the test waits for never happens");
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }

    /// A connection on which nothing has been sent.
    pub(crate) fn dial(&self, format: Format) -> Conn {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        Conn {
            site: self.clone(),
            stream,
            format,
            inbox: Vec::new(),
            outbox: VecDeque::new(),
            pending: HashMap::new(),
            // The high bits are set, as Linux's generation count sets them.
            next_cid: 0xf000,
            ic_resp: None,
            answers_r2ts: true,
            r2ts: VecDeque::new(),
            replies: VecDeque::new(),
            terminations: Vec::new(),
            closed: false,
            cntlid: 0,
        }
    }

    /// A connection that is ready for Connect.
    pub(crate) fn open(&self, format: Format) -> Conn {
        let mut conn = self.dial(format);
        conn.send(&format.ic_req());
        conn.until(|conn| conn.ic_resp.is_some());
        conn
    }

    #[track_caller]
    pub(crate) fn connect(&self, format: Format, connect: Connect<'_>) -> Conn {
        let mut conn = self.open(format);
        conn.cntlid = conn.ok(connect.command()).result as u16;
        conn
    }

    /// The admin queue of a new, enabled controller.
    #[track_caller]
    pub(crate) fn enable(&self, format: Format, connect: Connect<'_>) -> Conn {
        let mut admin = self.connect(format, connect);
        admin.ok(Cmd::set(CC, ENABLED));
        admin
    }

    /// The same, and its first I/O queue.
    #[track_caller]
    pub(crate) fn associate(&self, format: Format, connect: Connect<'_>) -> (Conn, Conn) {
        let admin = self.enable(format, connect);
        let io = self.connect(format, connect.io(admin.cntlid, 1));
        (admin, io)
    }

    pub(crate) fn admin(&self) -> Conn {
        self.enable(Format::PLAIN, Connect::ADMIN)
    }

    pub(crate) fn host(&self, host: &str) -> (Conn, Conn) {
        self.associate(Format::PLAIN, Connect { host, ..Connect::ADMIN })
    }
}

/// How a command ended.
#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) cid: u16,
    pub(crate) status: u16,
    pub(crate) result: u64,
    /// SQHD and SQID, unless the SUCCESS flag stood for the response.
    pub(crate) queue: Option<(u16, u16)>,
    pub(crate) data: Vec<u8>,
}

#[derive(Default)]
struct Pending {
    on_request: Vec<u8>,
    requested: usize,
    received: Vec<u8>,
    last: bool,
}

/// Sending never waits, and nothing is read unless the test waits on this connection or polls it.
pub(crate) struct Conn {
    site: Site,
    stream: TcpStream,
    pub(crate) format: Format,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    pending: HashMap<u16, Pending>,
    pub(crate) next_cid: u16,
    pub(crate) ic_resp: Option<Vec<u8>>,
    /// Otherwise they gather in `r2ts`.
    pub(crate) answers_r2ts: bool,
    pub(crate) r2ts: VecDeque<R2t>,
    pub(crate) replies: VecDeque<Reply>,
    pub(crate) terminations: Vec<Termination>,
    pub(crate) closed: bool,
    pub(crate) cntlid: u16,
}

impl Conn {
    pub(crate) fn socket(&self) -> SockRef<'_> {
        SockRef::from(&self.stream)
    }

    /// Ends the connection with a TCP reset.
    pub(crate) fn reset(self) {
        self.socket().set_linger(Some(Duration::ZERO)).unwrap();
    }

    pub(crate) fn send(&mut self, bytes: &[u8]) {
        self.outbox.extend(bytes);
        while !self.outbox.is_empty() {
            match self.stream.write(self.outbox.as_slices().0) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.outbox.clear(),
            }
        }
    }

    /// Gives `command` an id and expects a reply to it, but leaves the capsule for the test to send.
    pub(crate) fn capsule(&mut self, mut command: Cmd) -> (u16, Vec<u8>) {
        let cid = self.next_cid;
        self.next_cid = cid.wrapping_add(1);
        put(&mut command.sqe, 2, 2, cid.into());
        self.pending.insert(cid, Pending { on_request: command.on_request, ..Pending::default() });
        (cid, self.format.encode(pdu::CAPSULE, 0, &command.sqe, &command.in_capsule))
    }

    pub(crate) fn submit(&mut self, command: Cmd) -> u16 {
        let (cid, capsule) = self.capsule(command);
        self.send(&capsule);
        cid
    }

    /// Submits `command`, and leaves its R2T for the test to answer.
    #[track_caller]
    pub(crate) fn solicit(&mut self, command: Cmd) -> R2t {
        self.answers_r2ts = false;
        let cid = self.submit(command);
        self.until(|conn| !conn.r2ts.is_empty());
        self.answers_r2ts = true;
        self.r2ts.pop_front().filter(|r2t| r2t.cid == cid).unwrap()
    }

    pub(crate) fn answer(&mut self, r2t: R2t) {
        let data = &self.pending[&r2t.cid].on_request[r2t.offset..][..r2t.len];
        self.send(&self.format.h2c_data(r2t, r2t.offset, data));
    }

    pub(crate) fn has_reply(&self, cid: u16) -> bool {
        self.replies.iter().any(|reply| reply.cid == cid)
    }

    #[track_caller]
    pub(crate) fn reply(&mut self, cid: u16) -> Reply {
        self.try_reply(cid).unwrap_or_else(|| panic!("closed: {:?}", self.terminations))
    }

    /// `None` if the connection ends first.
    #[track_caller]
    pub(crate) fn try_reply(&mut self, cid: u16) -> Option<Reply> {
        self.until(|conn| conn.closed || conn.has_reply(cid));
        self.replies.remove(self.replies.iter().position(|reply| reply.cid == cid)?)
    }

    #[track_caller]
    pub(crate) fn run(&mut self, command: Cmd) -> Reply {
        let cid = self.submit(command);
        self.reply(cid)
    }

    #[track_caller]
    pub(crate) fn ok(&mut self, command: Cmd) -> Reply {
        let reply = self.run(command);
        assert_eq!(reply.status, SUCCESS, "status {:#x}", reply.status);
        reply
    }

    #[track_caller]
    pub(crate) fn csts(&mut self) -> u64 {
        self.ok(Cmd::get(CSTS)).result
    }

    /// Returns when the target has taken in all that was sent, and said what it has to say so far.
    #[track_caller]
    pub(crate) fn sync(&mut self) {
        for _ in 0..2 {
            assert_ne!(self.run(Cmd::new(0x7e)).status, SUCCESS);
            self.site.settle();
        }
    }

    #[track_caller]
    pub(crate) fn until(&mut self, mut condition: impl FnMut(&Self) -> bool) {
        self.site.clone().until(|| {
            self.poll();
            condition(self)
        });
    }

    /// Waits for the target to close the connection without blaming the host.
    #[track_caller]
    pub(crate) fn expect_close(&mut self) {
        self.until(|conn| conn.closed);
        assert_eq!(self.terminations, []);
    }

    /// Waits for the target to close the connection after one termination request.
    #[track_caller]
    pub(crate) fn expect_termination(&mut self) -> Termination {
        self.until(|conn| conn.closed);
        assert_eq!((self.terminations.len(), self.inbox.len()), (1, 0));
        self.terminations.remove(0)
    }

    /// Sends what it can, and reads once.
    pub(crate) fn poll(&mut self) {
        self.send(&[]);
        let mut bytes = [0; 64 * KIB];
        match self.stream.read(&mut bytes) {
            Ok(count @ 1..) => self.inbox.extend_from_slice(&bytes[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Ok(0) | Err(_) => self.closed = true,
        }
        let mut used = 0;
        while let Some((pdu, len)) = self.format.decode(&self.inbox[used..]) {
            used += len;
            self.take(pdu);
        }
        self.inbox.drain(..used);
    }

    fn take(&mut self, Pdu { header, data }: Pdu) {
        assert_eq!(self.terminations, [], "nothing may follow a termination request");
        let word = |offset| le(&header, offset, 2) as u16;
        let (offset, len) = (le(&header, 12, 4) as usize, le(&header, 16, 4) as usize);
        match header[0] {
            pdu::IC_RESP => assert!(self.ic_resp.replace(header).is_none()),
            pdu::C2H_TERM => {
                let (fes, fei) = (le(&header, 8, 2), le(&header, 10, 4));
                self.terminations.push(Termination { fes, fei, quoted: data });
            }
            pdu::RESPONSE => self.finish(Reply {
                cid: word(20),
                status: word(22) >> 1,
                result: le(&header, 8, 8),
                queue: Some((word(16), word(18))),
                data,
            }),
            pdu::C2H_DATA => {
                let pending = self.pending.get_mut(&word(8)).expect("data for no command");
                assert!(!pending.last && len > 0 && offset == pending.received.len());
                pending.received.extend_from_slice(&data);
                pending.last = header[1] & pdu::LAST != 0;
                if header[1] & pdu::IMPLIED_SUCCESS != 0 {
                    self.finish(Reply { cid: word(8), ..Reply::default() });
                }
            }
            pdu::R2T => {
                let r2t = R2t { cid: word(8), tag: word(10), offset, len };
                let pending = self.pending.get_mut(&r2t.cid).expect("an R2T for no command");
                let maxh2cdata = le(self.ic_resp.as_ref().unwrap(), 12, 4) as usize;
                assert!((1..=maxh2cdata).contains(&len) && offset == pending.requested);
                pending.requested += len;
                assert!(pending.requested <= pending.on_request.len());
                if self.answers_r2ts { self.answer(r2t) } else { self.r2ts.push_back(r2t) }
            }
            kind => panic!("a PDU of type {kind} from a target"),
        }
    }

    fn finish(&mut self, reply: Reply) {
        let pending = self.pending.remove(&reply.cid).expect("a second reply, or a stray one");
        assert_eq!(pending.last, !pending.received.is_empty(), "data must end with LAST_PDU");
        assert!(reply.status == SUCCESS || !pending.last, "a failed command must show no data");
        self.replies.push_back(Reply { data: pending.received, ..reply });
    }
}
