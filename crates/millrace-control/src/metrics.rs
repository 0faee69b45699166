//! Prometheus's metrics, over HTTP.

pub(crate) mod families;

use std::convert::Infallible;
use std::io;
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::{self, JoinSet};
use tokio::time;

use crate::Control;
use crate::status::Status;

/// A newcomer beyond this many takes the place of the oldest, so idle clients keep nobody out.
const MAX_CLIENTS: usize = 16;
/// From accepting a connection to the end of its one response.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REQUEST_LEN: usize = 16 << 10;
/// The pause after a failed accept. Without descriptors, it would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Serves Prometheus's text format at `/metrics`, without authentication.
#[derive(Debug)]
pub struct MetricsServer {
    listener: net::TcpListener,
    address: SocketAddr,
}

impl MetricsServer {
    /// Starts to listen. Port 0 takes any that is free.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let listener = net::TcpListener::bind(address).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot serve metrics on {address}: {error}"))
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers requests until the future is dropped. It must run on tokio, with I/O and time enabled.
    pub async fn serve(self, control: Control) {
        let Self { listener, address } = self;
        let listener = match TcpListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => {
                tracing::error!(listener = %address, %error, "cannot serve metrics");
                return std::future::pending().await;
            }
        };
        let scraper = Arc::new(Scraper { control, turn: Arc::default() });
        let (mut tasks, mut clients) = (JoinSet::new(), Vec::<task::AbortHandle>::new());
        let mut failing = false;
        loop {
            let accepted = listener.accept().await;
            let was_failing = std::mem::replace(&mut failing, accepted.is_err());
            match accepted {
                Ok((stream, peer)) => {
                    while tasks.try_join_next().is_some() {}
                    clients.retain(|client| !client.is_finished());
                    if clients.len() == MAX_CLIENTS {
                        clients.remove(0).abort();
                    }
                    clients.push(tasks.spawn(scraper.clone().serve(stream, peer)));
                }
                Err(error) => {
                    if !was_failing {
                        tracing::warn!(listener = %address, %error, "cannot accept connections");
                    }
                    time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
}

struct Scraper {
    control: Control,
    /// However many ask, one snapshot is being taken and encoded at a time.
    turn: Arc<Mutex<()>>,
}

impl Scraper {
    async fn serve(self: Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let service =
            service_fn(|request| async { Ok::<_, Infallible>(self.answer(request).await) });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .header_read_timeout(None)
            .max_buf_size(MAX_REQUEST_LEN)
            .serve_connection(TokioIo::new(stream), service);
        match time::timeout(CLIENT_TIMEOUT, connection).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::debug!(%peer, %error, "a metrics client has failed"),
            Err(_) => tracing::debug!(%peer, "a metrics client was too slow"),
        }
    }

    async fn answer(&self, request: Request<Incoming>) -> Response<String> {
        let (status, text) = if request.uri().path() != "/metrics" {
            (StatusCode::NOT_FOUND, "The metrics are at /metrics.\n".into())
        } else if !matches!(*request.method(), Method::GET | Method::HEAD) {
            (StatusCode::METHOD_NOT_ALLOWED, "Use GET.\n".into())
        } else {
            match self.scrape().await {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            }
        };
        let mut response = Response::new(text);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        let format = "text/plain; version=0.0.4; charset=utf-8";
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(format));
        headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }

    /// A large target's text takes long enough to hold up other calls, so another thread makes it.
    async fn scrape(&self) -> io::Result<String> {
        let turn = self.turn.clone().lock_owned().await;
        let status = Status::gather(&self.control).await;
        let encode = move || {
            let _turn = turn;
            families::encode(&status)
        };
        task::spawn_blocking(encode).await?.map_err(io::Error::other)
    }
}
