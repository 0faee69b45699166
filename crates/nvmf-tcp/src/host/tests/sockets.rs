//! What only the kernel's sockets can show, on loopback.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use nvme_host::{Error, ErrorKind, Options};
use reactor_runtime::Reactor;
use reactor_runtime::net::TcpStream;
use rustix::net::{AddressFamily, SocketType};

use crate::host::connection::Stream;
use crate::{HostOptions, connector};

fn reactor() -> Reactor {
    Reactor::new(&reactor_runtime::Options::new()).unwrap()
}

fn discovery_error(address: SocketAddr) -> Error {
    let connector = connector(address, &HostOptions::new());
    reactor().block_on(nvme_host::discover(&connector, &Options::new())).unwrap_err()
}

#[test]
fn a_port_where_nothing_listens_is_named() {
    // Bound, so that the port is nobody else's.
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address: SocketAddr = rustix::net::getsockname(&socket).unwrap().try_into().unwrap();
    let error = discovery_error(address);
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(
        error.to_string().starts_with(&format!("discovery at tcp://{address}: nothing listens"))
    );
}

#[test]
fn a_server_of_another_protocol_is_told_apart() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        stream.read_exact(&mut [0; 128]).unwrap();
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").unwrap();
    });
    assert_eq!(discovery_error(address).kind(), ErrorKind::NotNvme);
    server.join().unwrap();
}

#[test]
fn an_abort_discards_what_the_kernel_has_not_sent() {
    let (listener, reactor) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), reactor());
    let stream = reactor.block_on(TcpStream::connect(listener.local_addr().unwrap())).unwrap();
    let (mut peer, _) = listener.accept().unwrap();
    let written: usize = std::iter::from_fn(|| stream.get_ref().write(&[1; 1 << 16]).ok()).sum();
    stream.abort();
    drop((stream, reactor));
    let mut received = Vec::new();
    assert_eq!(peer.read_to_end(&mut received).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    assert!(received.len() < written);
}
