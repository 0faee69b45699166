//! SPDK's JSON-RPC on a Unix socket.

mod backlog;
mod client;
mod connection;
mod echo;
mod frame;
mod request;
mod socket;
#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::net::UnixListener;
use tokio::sync::{Semaphore, watch};

use self::backlog::Backlog;
pub use self::client::Client;
pub use self::echo::echo;
use self::socket::Socket;
use crate::methods::{self, Origin};
use crate::{Control, Error};

/// Where SPDK's tools look.
const DEFAULT_PATH: &str = "/var/tmp/spdk.sock";

/// Nothing may be awaited between this call and the writing of its reply.
const STOP: &str = "spdk_kill_instance";

/// The pause after a failed accept. Without descriptors, it would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
struct Limits {
    connections: usize,
    /// For a peer to finish a request, or to take more of a reply. An idle one may stay for ever.
    stall: Duration,
    /// In bytes; see [`Backlog`].
    backlog: usize,
}

const LIMITS: Limits =
    Limits { connections: 256, stall: Duration::from_secs(30), backlog: 256 << 20 };

/// What answers calls.
trait Service: Clone + Send + Sync + 'static {
    fn call(
        &self,
        method: &str,
        params: Value,
    ) -> impl Future<Output = Result<Value, Error>> + Send;
}

impl Service for Control {
    async fn call(&self, method: &str, params: Value) -> Result<Value, Error> {
        if method != STOP {
            return Control::call(self, method, params).await;
        }
        // In a task of its own it would wake the program, which could exit before this one replied.
        let method = methods::find(&self.0.options, method)?;
        method.check_stage(self.stage())?;
        method.run(self, params, Origin::Rpc).await
    }
}

/// A socket that only its owner can use. Dropping it removes the socket.
#[derive(Debug)]
pub struct RpcServer {
    socket: Socket,
}

impl RpcServer {
    /// Listens at `path`, in place of a socket that a dead process left there.
    ///
    /// # Errors
    ///
    /// If the path is in use, is another user's, or is not a socket. What is there is left alone.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        Socket::bind(path.as_ref()).map(|socket| Self { socket })
    }

    /// Listens at `/var/tmp/spdk.sock`, or if that cannot be had at a private [path](Self::path).
    ///
    /// # Errors
    ///
    /// If no socket can be made in `/var/tmp` or the temporary directory.
    pub fn bind_default() -> io::Result<Self> {
        Socket::bind_near(Path::new(DEFAULT_PATH), &std::env::temp_dir())
            .map(|socket| Self { socket })
    }

    /// Where it listens.
    pub fn path(&self) -> &Path {
        self.socket.path()
    }

    /// Answers calls until the future is dropped. Calls under way are then finished and answered,
    /// for as long as the runtime lasts.
    pub async fn serve(self, control: Control) {
        self.serve_with(control, LIMITS).await;
    }

    async fn serve_with(self, service: impl Service, limits: Limits) {
        let mut failing = false;
        let listener = loop {
            match self.socket.listener().and_then(UnixListener::from_std) {
                Ok(listener) => break listener,
                Err(cause) => self.pause(&cause, &mut failing).await,
            }
        };
        let room = Arc::new(Semaphore::new(limits.connections));
        let backlog = Backlog::new(limits.backlog);
        let (_serving, stopped) = watch::channel(());
        loop {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(cause) => {
                    self.pause(&cause, &mut failing).await;
                    continue;
                }
            };
            failing = false;
            let Ok(seat) = Arc::clone(&room).try_acquire_owned() else {
                connection::turn_away(stream, limits);
                continue;
            };
            let served = connection::serve(
                stream,
                service.clone(),
                limits,
                backlog.clone(),
                stopped.clone(),
            );
            tokio::spawn(async move {
                let _seat = seat;
                if let Err(cause) = served.await {
                    tracing::debug!("an RPC connection ended: {cause}");
                }
            });
        }
    }

    /// The cause is a want of descriptors or memory, which may pass.
    async fn pause(&self, cause: &io::Error, failing: &mut bool) {
        if !std::mem::replace(failing, true) {
            let path = self.path().display();
            tracing::warn!("cannot accept calls at {path}: {cause}; trying again");
        }
        tokio::time::sleep(ACCEPT_BACKOFF).await;
    }
}
