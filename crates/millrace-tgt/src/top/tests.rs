use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use serde_json::json;

use super::*;

/// After `seconds` of steady load, under which disk number N does N thousand reads a second.
fn status(seconds: u64, disks: &[String]) -> Status {
    let reads = |rate: u64| {
        let count = rate * seconds;
        let buckets = [(64_000, count / 10 * 9), (128_000, count / 10), (256_000, 0)];
        let latency = json!({"count": count, "total_ns": count * 50_000, "buckets": buckets});
        json!({"count": count, "bytes": count * 4096, "latency": latency})
    };
    let disks = (1..).zip(disks).map(|(n, name)| json!({"name": name, "read": reads(n * 1000)}));
    let host = json!({"nqn": "nqn.2026-12.com.example:client", "controllers": [{}], "traffic": {"read": reads(2000)}});
    let status = json!({
        "reactors": [{"core": 3, "busy_ns": seconds * 3, "idle_ns": seconds, "commands": seconds * 2000}],
        "disks": Vec::from_iter(disks),
        "subsystems": [{"nqn": "nqn.2026-12.com.example:store", "hosts": [host, {"nqn": "left"}]}],
    });
    serde_json::from_value(status).unwrap()
}

fn loaded(disks: &[String]) -> Screen {
    let mut screen = Screen::default();
    screen.update(Figures::new(&status(7, disks), Some((2 * INTERVAL, &status(5, disks)))));
    screen
}

fn numbered(disks: usize) -> Vec<String> {
    (1..=disks).map(|number| format!("Disk{number}")).collect()
}

/// The screen's lines, with single spaces between their words.
fn drawn(screen: &mut Screen, width: u16, height: u16) -> Vec<String> {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| screen.draw(frame)).unwrap();
    let lines = terminal.backend().buffer().content.chunks(width.max(1).into());
    let lines = lines.map(|cells| String::from_iter(cells.iter().map(|cell| cell.symbol())));
    lines.map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[track_caller]
fn assert_shows(screen: &mut Screen, expected: &[&str]) {
    let lines = drawn(screen, 80, 24);
    for expected in expected {
        assert!(lines.iter().any(|line| line.contains(expected)), "no {expected:?} in {lines:#?}");
    }
}

#[test]
fn rates_and_latency_come_from_the_difference_of_two_samples() {
    let expected = [
        "0, on core 3 2.00k 75.0% 25.0% 0.0%",
        "Disk1 1.00k 3.91MiB 0B 50.0µs 128µs 0",
        "Hosts (1)",
        "client → store 2.00k 7.81MiB 0B 50.0µs 128µs 0",
    ];
    assert_shows(&mut loaded(&numbered(1)), &expected);
}

#[test]
fn one_sample_gives_no_rates() {
    let mut screen = Screen::default();
    screen.update(Figures::new(&status(7, &numbered(1)), None));
    assert_shows(&mut screen, &["Disk1 - - - - - 0"]);
}

#[test]
fn a_long_list_shows_the_busiest_first_scrolls_and_leaves_room_for_the_others() {
    let mut screen = loaded(&numbered(500));
    assert_shows(&mut screen, &["Disks 1-14 of 500", "Disk500 ", "on core 3", "client → store"]);
    let mut after = |key: KeyCode, expected: &[&str]| {
        assert!(screen.press(key.into()).is_continue());
        assert_shows(&mut screen, expected);
    };
    after(KeyCode::PageDown, &["Disks 15-28 of 500", "Disk486 "]);
    after(KeyCode::End, &["Disks 487-500 of 500", "Disk1 "]);
    after(KeyCode::Up, &["Disks 486-499 of 500"]);
    after(KeyCode::Home, &["Disk500 "]);
    after(KeyCode::Char('s'), &["Disk2 ", "Disk14 "]);
    assert!(screen.press(KeyCode::Char('q').into()).is_break());
}

#[test]
fn no_size_of_terminal_and_no_name_breaks_the_screen() {
    let mut screen = loaded(&["a\x1b[2J\n\u{9b}".into(), "盘".repeat(99) + "end", String::new()]);
    assert_shows(&mut screen, &[r"a\u{1b}[2J\n\u{9b} 1.00k", "end 2.00k"]);
    for width in [0, 1, 2, 17, 40, 300] {
        for height in [0, 1, 3, 8, 100] {
            assert!(!drawn(&mut screen, width, height).concat().contains(char::is_control));
        }
    }
    assert!(drawn(&mut screen, 40, 24).contains(&"Disks (3) IOPS READ/s WRITE/s".into()));
}

#[test]
fn trouble_is_announced_and_a_lost_target_leaves_no_stale_figures() {
    let trouble = json!({
        "missing": [{"kind": "disk", "name": "Aio0", "reason": "no such file"}],
        "oldest_commands": [{"age_ns": 3_000_000_000_u64, "opcode": "read", "waits_for": "disk"}],
        "recent_errors": [{"age_ns": 2_000_000_000, "message": "no space"}],
    });
    let mut screen = Screen::default();
    screen.update(Figures::new(&serde_json::from_value(trouble).unwrap(), None));
    let alerts =
        ["disk Aio0 is missing: no such", "a read has waited 3.00s", "2.00s ago: no space"];
    assert_shows(&mut screen, &alerts);

    screen.lose("connection refused");
    assert_shows(&mut screen, &["has gone away", "connection refused", "q quit"]);
    assert!(!drawn(&mut screen, 80, 24).concat().contains("Disks"));
}
