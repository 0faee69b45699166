//! Finds a packet's headers, and prepares them for the device's checksums.

use super::Reason;
use crate::descriptor::tx::{Command, ip, transport};

const VLAN: [usize; 2] = [0x8100, 0x88a8];
const IPV4: usize = 0x0800;
const IPV6: usize = 0x86dd;
const IPV6_LEN: usize = 40;
/// Hop-by-hop and destination options, which leave the pseudo-header as it is.
const IPV6_OPTIONS: [u8; 2] = [0, 60];
/// The device holds no longer headers than this to repeat in each frame.
const MAX_HEADERS: usize = 512;
const TCP: u8 = 6;
const UDP: u8 = 17;
const SCTP: u8 = 132;

fn bad<T>(problem: &'static str) -> Result<T, Reason> {
    Err(Reason::Headers { problem })
}

fn cut_short<T>() -> Result<T, Reason> {
    bad("its first segment ends inside its headers; keep them all in that segment")
}

fn word(frame: &[u8], at: usize) -> Result<usize, Reason> {
    match frame.get(at..at + 2) {
        Some(&[high, low]) => Ok(u16::from_be_bytes([high, low]).into()),
        _ => cut_short(),
    }
}

fn set_word(frame: &mut [u8], at: usize, value: usize) {
    frame[at..at + 2].copy_from_slice(&(value as u16).to_be_bytes());
}

/// Offsets in a packet's first segment, which holds all up to `end`.
#[derive(Clone, Copy)]
pub(super) struct Headers {
    ip: usize,
    transport: usize,
    pub(super) end: usize,
    /// Where the IP header says that its datagram ends.
    pub(super) datagram_end: usize,
    is_ipv4: bool,
    /// `None` if the transport's header was not wanted.
    protocol: Option<u8>,
}

impl Headers {
    pub(super) fn find(frame: &[u8], with_transport: bool) -> Result<Self, Reason> {
        let mut ip = 14;
        while ip < 14 + 2 * 4 && VLAN.contains(&word(frame, ip - 2)?) {
            ip += 4;
        }
        let is_ipv4 = match word(frame, ip - 2)? {
            IPV4 => true,
            IPV6 => false,
            _ => return bad("it is neither IPv4 nor IPv6"),
        };
        let (transport, datagram_end, protocol) =
            if is_ipv4 { ipv4(frame, ip, with_transport)? } else { ipv6(frame, ip)? };
        let protocol = with_transport.then_some(protocol);
        let transport_len = match protocol {
            None => 0,
            Some(UDP) => 8,
            Some(SCTP) => 12,
            Some(TCP) => match (word(frame, transport + 12)? >> 12) * 4 {
                ..20 => return bad("its TCP header claims fewer than 20 bytes"),
                len => len,
            },
            Some(_) => return bad("no TCP, UDP or SCTP header follows its IP header and options"),
        };
        match transport + transport_len {
            end if end > frame.len() => cut_short(),
            end if end > MAX_HEADERS => bad("its headers are longer than 512 bytes"),
            end => Ok(Self { ip, transport, end, datagram_end, is_ipv4, protocol }),
        }
    }

    pub(super) fn is_tcp(&self) -> bool {
        self.protocol == Some(TCP)
    }

    /// Tells the device where the headers are, and which checksums to make.
    pub(super) fn describe(&self, command: Command, ip_checksum: bool) -> Command {
        let ip = match (self.is_ipv4, ip_checksum) {
            (true, true) => ip::V4_WITH_CHECKSUM,
            (true, false) => ip::V4,
            (false, _) => ip::V6,
        };
        let transport = match self.protocol {
            Some(TCP) => transport::TCP,
            Some(UDP) => transport::UDP,
            Some(_) => transport::SCTP,
            None => 0,
        };
        (command.with_ip(ip).with_transport(transport))
            .with_mac_header((self.ip / 2) as u8)
            .with_ip_header(((self.transport - self.ip) / 4) as u8)
            .with_transport_header(((self.end - self.transport) / 4) as u8)
    }

    /// Writes the IP header's length, for a datagram that ends at `end`; or zero, for the device
    /// to fill in.
    pub(super) fn set_length(&self, frame: &mut [u8], end: Option<usize>) {
        let (field, from) = if self.is_ipv4 { (2, self.ip) } else { (4, self.ip + IPV6_LEN) };
        set_word(frame, self.ip + field, end.map_or(0, |end| end - from));
    }

    /// Puts in the checksum fields what the device starts its sums from. With no `end` the device
    /// adds each frame's length itself.
    pub(super) fn seed(&self, frame: &mut [u8], ip_checksum: bool, end: Option<usize>) {
        if self.is_ipv4 && ip_checksum {
            set_word(frame, self.ip + 10, 0);
        }
        let (protocol, field) = match self.protocol {
            None => return,
            Some(TCP) => (TCP, 16),
            Some(UDP) => (UDP, 6),
            Some(_) => return frame[self.transport + 8..][..4].fill(0),
        };
        let addresses = if self.is_ipv4 { 12..20 } else { 8..IPV6_LEN };
        let (words, _) = frame[self.ip..][addresses].as_chunks();
        let mut sum = usize::from(protocol) + end.map_or(0, |end| end - self.transport);
        sum += words.iter().map(|&word| usize::from(u16::from_be_bytes(word))).sum::<usize>();
        while sum > 0xffff {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        set_word(frame, self.transport + field, sum);
    }
}

/// Where the header and the datagram end, and what it carries.
fn ipv4(frame: &[u8], ip: usize, with_transport: bool) -> Result<(usize, usize, u8), Reason> {
    let len = (word(frame, ip)? >> 8 & 0xf) * 4;
    if len < 20 {
        return bad("its IPv4 header claims fewer than 20 bytes");
    }
    if with_transport && word(frame, ip + 6)? & 0x3fff != 0 {
        return bad("it is a fragment");
    }
    Ok((ip + len, ip + word(frame, ip + 2)?, word(frame, ip + 8)? as u8))
}

/// As [`ipv4`], with any options counted in the header.
fn ipv6(frame: &[u8], ip: usize) -> Result<(usize, usize, u8), Reason> {
    let (mut end, mut next) = (ip + IPV6_LEN, (word(frame, ip + 6)? >> 8) as u8);
    while IPV6_OPTIONS.contains(&next) {
        let [after, eighths] = (word(frame, end)? as u16).to_be_bytes();
        (end, next) = (end + 8 * (usize::from(eighths) + 1), after);
    }
    Ok((end, ip + IPV6_LEN + word(frame, ip + 4)?, next))
}
