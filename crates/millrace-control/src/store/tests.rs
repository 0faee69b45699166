use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::log::Medium;
use super::*;

/// Never change this file: every release must read it.
const GOLDEN: &[u8] = include_bytes!("version-1.golden");

type State = BTreeMap<Key, Value>;

fn key(name: &str) -> Key {
    vec!["disk".into(), name.into()]
}

fn set(name: &str, value: impl Into<Value>) -> (Key, Option<Value>) {
    (key(name), Some(value.into()))
}

fn golden_state() -> State {
    let disk = json!({"blocks": u64::MAX, "path": "/é \"x\"\n"});
    [(key("a"), disk), (vec![], Value::Null)].into()
}

fn holding(bytes: &[u8]) -> TempDir {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(FILE), bytes).unwrap();
    dir
}

fn saved(dir: &TempDir) -> Option<State> {
    Store::open(dir.path()).unwrap().1
}

/// The message with which these bytes stop an open, which must leave them alone.
fn refusal(dir: &TempDir, bytes: &[u8]) -> String {
    let path = dir.path().join(FILE);
    fs::write(&path, bytes).unwrap();
    let message = Store::open(dir.path()).unwrap_err().to_string();
    assert!(message.contains(path.to_str().unwrap()), "{message}");
    assert!(message.contains("It was left as it is; r"), "{message}");
    assert_eq!(fs::read(&path).unwrap(), bytes);
    message
}

#[test]
fn version_1_is_read_and_written_byte_for_byte() {
    assert_eq!(saved(&holding(GOLDEN)), Some(golden_state()));

    let dir = tempdir().unwrap();
    let (mut store, _) = Store::open(dir.path()).unwrap();
    store.commit(&[set("a", golden_state()[&key("a")].clone())]).unwrap();
    store.commit(&[set("b", json!([1, true])), (vec![], Some(Value::Null))]).unwrap();
    store.commit(&[(key("b"), None)]).unwrap();
    assert_eq!(fs::read(dir.path().join(FILE)).unwrap(), GOLDEN);
}

#[test]
fn nothing_is_saved_until_the_first_commit_even_an_empty_one() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join(DRAFT), "left by a kill").unwrap();
    assert_eq!(saved(&dir), None);
    assert_eq!(saved(&dir), None);
    Store::open(dir.path()).unwrap().0.commit(&[]).unwrap();
    assert_eq!(saved(&dir), Some(State::new()));
}

#[test]
fn a_file_cut_at_any_length_is_refused() {
    let dir = tempdir().unwrap();
    for len in 0..GOLDEN.len() {
        assert!(refusal(&dir, &GOLDEN[..len]).contains("it is damaged"));
    }
    assert!(refusal(&dir, b"").contains("it is empty"));
    assert!(refusal(&dir, &GOLDEN[..100]).contains(&format!("100 of its {} bytes", GOLDEN.len())));
}

#[test]
fn a_change_to_any_byte_is_refused() {
    let dir = tempdir().unwrap();
    for at in 0..GOLDEN.len() {
        let mut bytes = GOLDEN.to_vec();
        for flipped in 1..=u8::MAX {
            bytes[at] = GOLDEN[at] ^ flipped;
            assert!(format::decode(&bytes).is_err(), "byte {at}, bits {flipped:#x}");
        }
        refusal(&dir, &bytes);
    }
}

#[test]
fn garbage_swapped_lines_and_a_newer_version_are_refused_by_name() {
    let dir = tempdir().unwrap();
    assert!(refusal(&dir, b"{\"subsystems\": []}").contains("does not begin as a state file"));
    assert!(refusal(&dir, b"millrace-state 12\n\xff").contains("it is in format 12"));
    let mut lines: Vec<_> = GOLDEN.split_inclusive(|&byte| byte == b'\n').collect();
    lines.swap(2, 3);
    assert!(refusal(&dir, &lines.concat()).contains("line 3 fails its checksum"));
}

#[test]
fn a_commit_torn_at_any_length_is_dropped_and_then_overwritten() {
    let (_, end) = format::decode(GOLDEN).unwrap();
    let (line, _) = end.line(&format!("[{}]", Edit::encode(&key("torn"), Some(&json!("value")))));
    for len in 0..=line.len() {
        let dir = holding(&[GOLDEN, &line.as_bytes()[..len]].concat());
        let (mut store, state) = Store::open(dir.path()).unwrap();
        assert_eq!(state, Some(golden_state()));
        store.commit(&[(vec![], None)]).unwrap();
        let bytes = fs::read(dir.path().join(FILE)).unwrap();
        let (state, end) = format::decode(&bytes).unwrap();
        assert_eq!(
            (Vec::from_iter(state.into_keys()), end.len),
            (vec![key("a")], bytes.len() as u64)
        );
    }
}

/// A file that fails at one step, and knows what a power failure could leave of it.
struct Flaky {
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
    steps_to_failure: Option<usize>,
    /// Every image that the media could have held so far.
    images: Vec<Vec<u8>>,
}

impl Flaky {
    fn step(&mut self) -> io::Result<()> {
        let failing = self.steps_to_failure == Some(0);
        self.steps_to_failure = self.steps_to_failure.and_then(|steps| steps.checked_sub(1));
        if failing { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    /// With those unsynced writes whose bits are set.
    fn image(&self, chosen: usize) -> Vec<u8> {
        let mut image = self.durable.clone();
        let writes = self.unsynced.iter().enumerate().filter(|(bit, _)| chosen >> bit & 1 == 1);
        for (_, (offset, bytes)) in writes {
            image.resize(image.len().max(offset + bytes.len()), 0);
            image[*offset..][..bytes.len()].copy_from_slice(bytes);
        }
        image
    }
}

impl Medium for Flaky {
    fn write(&mut self, offset: u64, text: &str) -> io::Result<()> {
        let result = self.step();
        let len = if result.is_err() && offset > 0 { text.len() / 2 } else { text.len() };
        self.unsynced.push((offset as usize, text.as_bytes()[..len].into()));
        let images: Vec<_> = (0..1 << self.unsynced.len()).map(|set| self.image(set)).collect();
        self.images.extend(images);
        result
    }

    fn cut(&mut self, len: u64) -> io::Result<()> {
        self.unsynced.retain(|&(offset, _)| (offset as u64) < len);
        self.durable.truncate(len as usize);
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        self.step()?;
        self.durable = self.image(usize::MAX);
        self.unsynced.clear();
        Ok(())
    }
}

#[test]
fn a_failure_or_a_power_cut_at_any_step_leaves_the_old_state_or_the_new() {
    let (old, end) = format::decode(GOLDEN).unwrap();
    let (commit, new) = (r#"[{"delete":[]},{"delete":["disk","a"]}]"#, State::new());
    let state = |image: &[u8]| format::decode(image).unwrap().0;
    for steps_to_failure in [None, Some(0), Some(1), Some(2), Some(3)] {
        let (durable, unsynced, images) = (GOLDEN.into(), vec![], vec![]);
        let mut log = Log::new(Flaky { durable, unsynced, steps_to_failure, images }, end, end.len);
        let acknowledged = log.append(commit).is_ok();
        assert_eq!(acknowledged, steps_to_failure.is_none());
        let expected = if acknowledged { &new } else { &old };
        assert_eq!(&state(&log.file().durable), expected);
        assert_eq!(&state(&log.file().image(usize::MAX)), expected);

        assert_eq!(log.is_doubtful(), steps_to_failure > Some(0));
        if !log.is_doubtful() {
            log.append(commit).unwrap();
            assert_eq!(state(&log.file().durable), new);
        }
        assert!(log.file().images.iter().all(|image| [&old, &new].contains(&&state(image))));
    }
}

#[test]
fn a_failed_commit_is_forgotten_and_later_ones_work() {
    let dir = holding(GOLDEN);
    let (mut store, _) = Store::open(dir.path()).unwrap();
    let unwritable = File::open(dir.path().join(FILE)).unwrap();
    let (_, end) = format::decode(GOLDEN).unwrap();
    store.file = Backing::Open(Log::new(unwritable, end, end.len));
    let message = store.commit(&[set("lost", 1)]).unwrap_err().to_string();
    assert!(message.starts_with(&format!("cannot save {}/state", dir.path().display())));
    assert_eq!(fs::read(dir.path().join(FILE)).unwrap(), GOLDEN);

    store.file = Backing::Doubtful;
    let unreadable = (0..200).fold(Value::Null, |inner, _| json!([inner]));
    store.commit(&[set("deep", unreadable)]).unwrap_err();
    store.commit(&[set("kept", 2)]).unwrap();
    drop(store);
    let mut expected = golden_state();
    expected.insert(key("kept"), 2.into());
    assert_eq!(saved(&dir), Some(expected));
}

#[test]
fn a_file_that_is_deleted_in_use_comes_back_whole() {
    let dir = holding(GOLDEN);
    let (mut store, _) = Store::open(dir.path()).unwrap();
    fs::remove_file(dir.path().join(FILE)).unwrap();
    store.commit(&[]).unwrap();
    drop(store);
    assert_eq!(saved(&dir), Some(golden_state()));
}

#[test]
fn churn_is_compacted_seldom_and_survives_reopening() {
    let dir = tempdir().unwrap();
    let mut model = State::new();
    let mut random = fastrand::Rng::with_seed(7);
    let (mut rewrites, mut last_len) = (0, 0);
    for round in 0..4 {
        let (mut store, state) = Store::open(dir.path()).unwrap();
        assert_eq!(state, (round > 0).then(|| model.clone()));
        for _ in 0..100 {
            let key = key(&random.u8(..8).to_string());
            let value = (random.u8(..4) > 0).then(|| json!("x".repeat(random.usize(..2000))));
            store.commit(&[(key.clone(), value.clone())]).unwrap();
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
            let len = fs::metadata(dir.path().join(FILE)).unwrap().len();
            assert!(len < SLACK + 2 * 8 * 2100);
            rewrites += u32::from(len < mem::replace(&mut last_len, len));
        }
    }
    assert!((2..=5).contains(&rewrites), "{rewrites}");
    assert_eq!(saved(&dir), Some(model));
}

#[test]
fn commits_go_on_while_compaction_fails() {
    let dir = holding(GOLDEN);
    fs::create_dir(dir.path().join(DRAFT)).unwrap();
    let (mut store, _) = Store::open(dir.path()).unwrap();
    for round in 0..20 {
        store.commit(&[set("a", json!([round, "x".repeat(10_000)]))]).unwrap();
    }
    drop(store);
    assert_eq!(saved(&dir).unwrap()[&key("a")][0], 19);
}

#[test]
fn a_second_user_of_the_directory_is_refused_unless_the_first_leaves_in_time() {
    let dir = tempdir().unwrap();
    let first = Store::open(dir.path()).unwrap();
    let error = Store::open_within(dir.path(), Duration::from_millis(20)).unwrap_err();
    assert!(error.to_string().contains("another process is using it"), "{error}");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| Store::open_within(dir.path(), Duration::from_secs(60)));
        drop(first);
        second.join().unwrap().unwrap();
    });
}

#[test]
fn the_state_is_private_and_a_shared_directory_keeps_its_mode() {
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
    let chmod = |path: &Path, mode| fs::set_permissions(path, PermissionsExt::from_mode(mode));
    let parent = tempdir().unwrap();
    let dir = parent.path().join("new/state");
    Store::open(&dir).unwrap().0.commit(&[]).unwrap();
    assert_eq!((mode(&dir), mode(&dir.join(FILE))), (0o700, 0o600));
    chmod(&dir, 0o777).unwrap();
    Store::open(&dir).unwrap();
    assert_eq!(mode(&dir), 0o700);

    chmod(parent.path(), 0o755).unwrap();
    Store::open(parent.path()).unwrap();
    assert_eq!(mode(parent.path()), 0o755);
    chmod(parent.path(), 0o777).unwrap();
    assert!(Store::open(parent.path()).unwrap_err().to_string().contains("any user can write"));
    assert!(Store::open(&dir.join(FILE)).unwrap_err().to_string().contains("Not a directory"));
}

#[test]
fn a_dangling_link_is_not_taken_for_no_state() {
    let dir = tempdir().unwrap();
    std::os::unix::fs::symlink("unmounted/state", dir.path().join(FILE)).unwrap();
    assert!(Store::open(dir.path()).unwrap_err().to_string().contains("not a regular file"));
}
