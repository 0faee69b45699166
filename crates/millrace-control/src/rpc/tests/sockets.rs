use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode};
use tempfile::tempdir;

use crate::rpc::{Client, Socket};

fn refusal(path: &Path, user: u32) -> String {
    Socket::bind_as(path, user, Duration::ZERO).unwrap_err().to_string()
}

fn me() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn leave_stale(path: &Path) {
    rustix::fs::mknodat(CWD, path, FileType::Socket, Mode::RWXU, 0).unwrap();
}

#[test]
fn a_socket_is_private_and_locked_replaces_a_stale_one_and_is_removed() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("rpc.sock");
    leave_stale(&path);
    let socket = Socket::bind(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    assert!(File::open(dir.path().join("rpc.sock.lock")).unwrap().try_lock().is_err());
    assert!(refusal(&path, me()).contains("another process is using it"));
    UnixStream::connect(&path).unwrap();
    drop(socket);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn what_is_live_foreign_or_no_socket_is_left_alone() {
    let dir = tempdir().unwrap();
    let path = |name| dir.path().join(name);

    let _unlocked = UnixListener::bind(path("live")).unwrap();
    assert!(refusal(&path("live"), me()).contains("another process is listening"));
    UnixStream::connect(path("live")).unwrap();

    leave_stale(&path("foreign"));
    assert!(refusal(&path("foreign"), me() + 1).contains(&format!("belongs to user {}", me())));

    fs::write(path("file"), "data").unwrap();
    symlink("foreign", path("link")).unwrap();
    symlink("file", path("free.lock")).unwrap();
    assert!(refusal(&path("file"), me()).contains("is not a socket"));
    assert!(refusal(&path("link"), me()).contains("is not a socket"));
    assert!(refusal(&path("free"), me()).contains("is not this user's lock file"));
    assert!(refusal(&dir.path().join("x".repeat(108)), me()).contains("too long"));
    assert_eq!(fs::read(path("file")).unwrap(), b"data");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 5);
}

#[test]
fn a_socket_does_not_remove_what_took_its_place() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("rpc.sock");
    let socket = Socket::bind(&path).unwrap();
    fs::remove_file(&path).unwrap();
    fs::write(&path, "data").unwrap();
    drop(socket);
    assert!(path.exists());
}

#[tokio::test]
async fn later_targets_take_private_paths_which_a_client_names() {
    let (dir, spare) = (tempdir().unwrap(), tempdir().unwrap());
    let default = dir.path().join("spdk.sock");
    let [first, second, third] =
        [(); 3].map(|()| Socket::bind_near(&default, spare.path()).unwrap());
    assert_eq!(first.path(), default);
    assert_eq!(second.path(), dir.path().join(format!("millrace-{}-1.sock", me())));
    assert_eq!(third.path(), dir.path().join(format!("millrace-{}-2.sock", me())));
    Client::connect_near(&default, spare.path()).await.unwrap();

    drop(first);
    let message = Client::connect_near(&default, spare.path()).await.unwrap_err().to_string();
    let both = format!("{}, {}", second.path().display(), third.path().display());
    assert!(message.contains("give -r the path") && message.ends_with(&both), "{message}");

    let elsewhere = Socket::bind_near(&dir.path().join("absent/spdk.sock"), spare.path()).unwrap();
    assert_eq!(elsewhere.path().parent(), Some(spare.path()));
}
