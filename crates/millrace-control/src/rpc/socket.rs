//! The socket's name: taken under SPDK's lock file, private from the start, and given back.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{self, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// After SIGKILL the kernel holds a lock for a moment.
const PATIENCE: Duration = Duration::from_secs(1);
/// Shorter, since a second target on a machine waits all of it at each start.
const DEFAULT_PATH_PATIENCE: Duration = Duration::from_millis(20);

/// In each directory.
const PRIVATE_PATHS: u32 = 1024;
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);
const BACKLOG: i32 = 512;

#[derive(Debug)]
pub(super) struct Socket {
    // Dropped in this order: the lock outlasts the name that it guards.
    name: Name,
    listener: UnixListener,
    _lock: Lock,
}

#[derive(Debug)]
struct Lock {
    _name: Name,
    _file: File,
}

/// Removes a file, unless something else has taken its place.
#[derive(Debug)]
struct Name {
    path: PathBuf,
    file: Metadata,
}

impl Drop for Name {
    fn drop(&mut self) {
        if leads_to(&self.path, &self.file) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Socket {
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        Self::bind_as(path, user(), PATIENCE)
    }

    /// Takes `default`, or else the first free private path beside it or in `spare_dir`.
    pub(super) fn bind_near(default: &Path, spare_dir: &Path) -> io::Result<Self> {
        let refusal = match Self::bind_as(default, user(), DEFAULT_PATH_PATIENCE) {
            Ok(socket) => return Ok(socket),
            Err(refusal) => refusal,
        };
        for dir in default.parent().into_iter().chain([spare_dir]) {
            for number in 1..=PRIVATE_PATHS {
                let path = dir.join(format!("{}{number}.sock", private_prefix()));
                match Self::bind_as(&path, user(), Duration::ZERO) {
                    Ok(socket) => {
                        tracing::debug!("{refusal}");
                        return Ok(socket);
                    }
                    Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                    Err(_) => break,
                }
            }
        }
        Err(refusal)
    }

    pub(super) fn bind_as(path: &Path, user: u32, patience: Duration) -> io::Result<Self> {
        let bind = || {
            // Relative as given, since an address holds only 107 bytes.
            let address = SocketAddrUnix::new(path)?;
            let path = path::absolute(path)?;
            occupant(&path, user)?;
            let lock = Lock::take(&path, user, patience)?;
            if occupant(&path, user)? {
                // Not every server takes the lock.
                if net::connect(new_socket()?, &address) != Err(Errno::CONNREFUSED) {
                    return Err(taken("another process is listening there"));
                }
                fs::remove_file(&path)?;
            }
            let socket = new_socket()?;
            // Linux gives the file the mode of the socket, so no one else can ever connect.
            rustix::fs::fchmod(&socket, PRIVATE)?;
            net::bind(&socket, &address)?;
            let name = Name { file: fs::symlink_metadata(&path)?, path };
            net::listen(&socket, BACKLOG)?;
            Ok(Self { name, listener: socket.into(), _lock: lock })
        };
        bind().map_err(|cause: io::Error| {
            let path = path.display();
            let message = format!("cannot serve RPC at {path}: {cause}; choose another path");
            io::Error::new(cause.kind(), message)
        })
    }

    pub(super) fn path(&self) -> &Path {
        &self.name.path
    }

    /// It does not block.
    pub(super) fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }
}

impl Lock {
    fn take(socket: &Path, user: u32, patience: Duration) -> io::Result<Self> {
        let path = socket.with_added_extension("lock");
        let deadline = Instant::now() + patience;
        loop {
            if let Ok(found) = fs::symlink_metadata(&path)
                && (found.uid() != user || !found.is_file())
            {
                return Err(taken(&format!("{} is not this user's lock file", path.display())));
            }
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::open(&path, flags, PRIVATE)?);
            let found = file.metadata()?;
            match file.try_lock() {
                Ok(()) if leads_to(&path, &found) => {
                    return Ok(Self { _name: Name { path, file: found }, _file: file });
                }
                Err(TryLockError::Error(cause)) => return Err(cause),
                // It is held, or its last holder has just removed it.
                _ if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
                _ => return Err(taken("another process is using it")),
            }
        }
    }
}

/// Whether a socket of the user's is there. Anything else is an error.
fn occupant(path: &Path, user: u32) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => Err(taken("it exists, and is not a socket")),
        Ok(found) if found.uid() != user => {
            Err(taken(&format!("it belongs to user {}", found.uid())))
        }
        Ok(_) => Ok(true),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        Err(cause) => Err(cause),
    }
}

/// The private sockets that this user's targets have made in `dir`.
pub(super) fn private_sockets(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let prefix = private_prefix();
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .filter(move |entry| entry.file_name().to_string_lossy().starts_with(&prefix))
        .map(|entry| entry.path())
        .filter(|path| occupant(path, user()).unwrap_or(false))
}

fn private_prefix() -> String {
    format!("millrace-{}-", user())
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn new_socket() -> io::Result<std::os::fd::OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

fn leads_to(path: &Path, file: &Metadata) -> bool {
    fs::symlink_metadata(path).is_ok_and(|now| (now.dev(), now.ino()) == (file.dev(), file.ino()))
}

fn taken(cause: &str) -> io::Error {
    io::Error::new(ErrorKind::AddrInUse, cause)
}
