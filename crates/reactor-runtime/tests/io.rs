//! Sockets and files, on the backend that the machine offers and on epoll.

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::thread;

use dma_buffer::Pool;
use futures_lite::future::{poll_once, zip};
use reactor_runtime::internal::File;
use reactor_runtime::net::{TcpListener, TcpStream};
use reactor_runtime::{Backend, Options, Reactor, spawn};
use rustix::event::{PollFd, PollFlags, poll};

fn reactors() -> [Reactor; 2] {
    [Options::new(), Options::new().backend(Backend::Epoll)]
        .map(|options| Reactor::new(&options).unwrap())
}

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

async fn read_to_end(stream: TcpStream) -> Vec<u8> {
    let (mut all, mut chunk) = (Vec::new(), vec![0; 100_000]);
    loop {
        match stream.read(&mut chunk).await.unwrap() {
            0 => return all,
            count => all.extend(&chunk[..count]),
        }
    }
}

#[test]
fn more_than_a_socket_holds_arrives_whole_and_then_the_close() {
    let sent: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(50_000);
    for reactor in reactors() {
        let received = reactor.block_on(async {
            let listener = TcpListener::bind(any_port()).unwrap();
            let send = async {
                let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
                let mut rest = &sent[..];
                while !rest.is_empty() {
                    rest = &rest[stream.write(rest).await.unwrap()..];
                }
            };
            let receive = async {
                read_to_end(TcpStream::from_std(listener.accept().await.unwrap().0).unwrap()).await
            };
            zip(send, receive).await.1
        });
        assert!(received == sent);
    }
}

#[test]
fn a_dropped_listener_refuses_connections_at_once() {
    for reactor in reactors() {
        let listener = reactor.enter(|| TcpListener::bind(([127, 0, 0, 77], 0).into())).unwrap();
        let address = listener.local_addr().unwrap();
        reactor.step();
        drop(listener);
        let error = reactor.block_on(TcpStream::connect(address)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn a_caller_can_wait_on_the_descriptor_for_sockets_and_messages() {
    for reactor in reactors() {
        let listener = reactor.enter(|| TcpListener::bind(any_port())).unwrap();
        let address = listener.local_addr().unwrap();
        let (sender, message) = tokio::sync::oneshot::channel();
        let mut sender = Some(sender);
        let task = reactor.enter(|| {
            spawn(async move {
                message.await.unwrap();
                read_to_end(TcpStream::from_std(listener.accept().await.unwrap().0).unwrap()).await
            })
        });
        let descriptor = reactor.descriptor().unwrap();
        let mut client = Some(address);
        while !task.is_finished() {
            if reactor.step() || reactor.prepare_to_wait().is_some() {
                continue;
            }
            // Each event comes only once the reactor has said that it has nothing to do.
            if let Some(sender) = sender.take() {
                thread::spawn(|| sender.send(())).join().unwrap().unwrap();
            } else if let Some(address) = client.take() {
                std::net::TcpStream::connect(address).unwrap().write_all(b"hello").unwrap();
            }
            let patience = std::time::Duration::from_secs(30).try_into().unwrap();
            assert_eq!(
                poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&patience)),
                Ok(1)
            );
        }
        assert_eq!(reactor.block_on(task), b"hello");
    }
}

fn scratch_file(flags: i32) -> std::fs::File {
    let path = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::fs::File::options().read(true).write(true).custom_flags(flags).open(&path).unwrap()
}

#[test]
fn more_transfers_than_any_queue_holds_all_land_direct_or_buffered() {
    for (reactor, flags) in reactors().iter().flat_map(|r| [(r, libc::O_DIRECT), (r, 0)]) {
        reactor.block_on(async {
            let file = scratch_file(flags);
            file.set_len(700 * 4096).unwrap();
            let (file, pool) = (File::from_std(file).unwrap(), reactor_runtime::pool());
            let round_trip = |block: u64| {
                let (file, mut buf) = (file.clone(), pool.try_alloc(4096).unwrap());
                buf.fill(block as u8);
                spawn(async move {
                    let (written, mut buf) = file.write_at(buf, block * 4096).await;
                    buf.fill(!block as u8);
                    let (read, buf) = file.read_at(buf, block * 4096).await;
                    assert_eq!((written.unwrap(), read.unwrap()), (4096, 4096));
                    assert_eq!(*buf, [block as u8; 4096]);
                })
            };
            for task in (0..700).map(round_trip).collect::<Vec<_>>() {
                task.await;
            }
            let (result, _) = file.read_at(pool.try_alloc(4096).unwrap(), 1 << 30).await;
            assert_eq!(result.unwrap(), 0);
        });
    }
}

#[test]
fn a_refused_transfer_gives_its_error_and_its_buffer() {
    for reactor in reactors() {
        reactor.block_on(async {
            let file = File::from_std(std::fs::File::open("/dev/null").unwrap()).unwrap();
            let (result, buf) =
                file.write_at(reactor_runtime::pool().try_alloc(9).unwrap(), 0).await;
            assert_eq!((result.unwrap_err().raw_os_error(), buf.len()), (Some(libc::EBADF), 9));
        });
    }
}

#[test]
fn a_dropped_transfer_keeps_its_buffer_until_the_kernel_lets_go() {
    for reactor in reactors() {
        let pool = Pool::new(4096);
        reactor.block_on(async {
            let file = File::from_std(scratch_file(libc::O_DIRECT)).unwrap();
            assert!(poll_once(file.write_at(pool.try_alloc(4096).unwrap(), 0)).await.is_none());
        });
        assert_eq!(pool.usage().in_use, 4096);
        reactor.block_on(pool.alloc(4096)).unwrap();
    }
}

#[test]
fn a_transfer_that_starts_after_the_last_turn_keeps_its_buffer_even_if_the_logger_panics() {
    struct WriteOnDrop(Pool);
    impl Drop for WriteOnDrop {
        fn drop(&mut self) {
            let file = File::from_std(scratch_file(0)).unwrap();
            let write = poll_once(file.write_at(self.0.try_alloc(4096).unwrap(), 0));
            assert!(futures_lite::future::block_on(write).is_none());
        }
    }
    for reactor in reactors() {
        let pool = Pool::new(4096);
        let undelivered = WriteOnDrop(pool.clone());
        reactor.handle().post(move || drop(undelivered));
        safety_rig::panic_when_logged("did not finish", || drop(reactor));
        assert_eq!(pool.usage().in_use, 4096);
    }
}
