//! The other end of the socket, for `tgt`'s subcommands.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::mem;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::io::Errno;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::{DEFAULT_PATH, socket};
use crate::Error;

/// Longer than any call's own deadline, so that it ends only a wait for a target that is stuck.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_REPLY_LEN: usize = 256 << 20;

/// A connection to a target.
#[derive(Debug)]
pub struct Client {
    path: PathBuf,
    stream: BufReader<UnixStream>,
    /// Kept here, so that a call that is given up leaves the next one its place in the stream.
    line: Vec<u8>,
    last_id: u64,
}

#[derive(Deserialize)]
struct Reply {
    id: Option<u64>,
    #[serde(default)]
    result: Value,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    code: i32,
    message: String,
}

impl Client {
    /// Connects to `path`, or to the default one.
    pub async fn connect(path: Option<&Path>) -> io::Result<Self> {
        match path {
            Some(path) => Self::connect_to(path).await,
            None => Self::connect_near(Path::new(DEFAULT_PATH), &std::env::temp_dir()).await,
        }
    }

    /// A private socket is only named: to guess among targets could change the wrong one.
    pub(super) async fn connect_near(default: &Path, spare_dir: &Path) -> io::Result<Self> {
        Self::connect_to(default).await.map_err(|error| {
            let dirs = default.parent().into_iter().chain([spare_dir]);
            let found: BTreeSet<_> = dirs.flat_map(socket::private_sockets).collect();
            let found: Vec<_> = found.iter().map(|path| path.display().to_string()).collect();
            let message = match found.is_empty() {
                true => error.to_string(),
                false => format!("{error}. This user has {}", found.join(", ")),
            };
            io::Error::new(error.kind(), message)
        })
    }

    async fn connect_to(path: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(path).await.map_err(|cause| {
            let remedy = match cause.kind() {
                ErrorKind::PermissionDenied => "run as the user that runs it",
                _ => "start one",
            };
            let message = format!(
                "cannot reach a target at {}: {cause}; {remedy}, or give -r the path that tgt \
                 printed when it started",
                path.display()
            );
            io::Error::new(cause.kind(), message)
        })?;
        Ok(Self { path: path.into(), stream: BufReader::new(stream), line: Vec::new(), last_id: 0 })
    }

    /// Makes a call. `params` is null for none.
    pub async fn call(&mut self, method: &str, params: Value) -> Result<Value, Error> {
        self.last_id += 1;
        let mut request = json!({"jsonrpc": "2.0", "id": self.last_id, "method": method});
        if !params.is_null() {
            request["params"] = params;
        }
        let (errno, cause) = match tokio::time::timeout(TIMEOUT, self.exchange(&request)).await {
            Ok(Ok(Reply { error: None, result, .. })) => return Ok(result),
            Ok(Ok(Reply { error: Some(Failure { code, message }), .. })) => {
                return Err(Error::new(code, message));
            }
            Ok(Err(cause)) => (Errno::IO, cause.to_string()),
            Err(_) => (Errno::TIMEDOUT, format!("{TIMEOUT:?} have passed")),
        };
        let path = self.path.display();
        let message = format_args!(
            "no reply to {method} from {path}: {cause}; the call may have run, so see tgt's log"
        );
        Err(Error::new(-errno.raw_os_error(), message))
    }

    async fn exchange(&mut self, request: &Value) -> io::Result<Reply> {
        // A server that closes may have said why.
        let sent = self.stream.write_all(request.to_string().as_bytes()).await;
        loop {
            let room = (MAX_REPLY_LEN - self.line.len()) as u64;
            (&mut self.stream).take(room).read_until(b'\n', &mut self.line).await?;
            if self.line.len() == MAX_REPLY_LEN {
                return Err(io::Error::other("the reply is over the limit of 256 MiB"));
            }
            if self.line.last() != Some(&b'\n') {
                return sent.and(Err(io::Error::other("the connection was closed")));
            }
            let reply: Reply = serde_json::from_slice(&mem::take(&mut self.line))?;
            match reply.id {
                Some(id) if id == self.last_id => return Ok(reply),
                None if reply.error.is_some() => return Ok(reply),
                _ => {}
            }
        }
    }
}
