//! Reactors as SPDK describes them: each has one lightweight thread, which is a poll group.

use std::fs;

use reactor_runtime::ReactorStats;
use serde_json::{Value, json};

use super::TICK_RATE;
use crate::methods::Call;
use crate::status::nanos;
use crate::{Control, Error};

pub(super) fn name(reactor: usize) -> String {
    format!("nvmf_tgt_poll_group_{reactor:03}")
}

pub(super) fn id(reactor: usize) -> usize {
    reactor + 1
}

fn each_reactor(control: &Control, describe: impl Fn(usize, ReactorStats) -> Value) -> Value {
    let reactors = control.runtime().reactors().iter().enumerate();
    reactors.map(|(index, handle)| describe(index, handle.stats())).collect()
}

pub(super) async fn get_reactors(Call { control, mut params, .. }: Call) -> Result<Value, Error> {
    params.finish()?;
    let cores = fs::read_to_string("/proc/stat").unwrap_or_default();
    let reactors = each_reactor(&control, |index, stats| {
        let times = stats.core.and_then(|core| core_times(&cores, core));
        let [usr, sys, irq] = times.unwrap_or_default();
        json!({
            "lcore": stats.core.unwrap_or(index),
            "numa_id": stats.core.and_then(numa_node).unwrap_or(-1),
            "tid": stats.thread_id,
            "busy": nanos(stats.busy),
            "idle": nanos(stats.idle + stats.asleep),
            "in_interrupt": !stats.asleep.is_zero(),
            "irq": irq,
            "sys": sys,
            "usr": usr,
            "lw_threads": [{
                "name": name(index),
                "id": id(index),
                "cpumask": cpumask(stats.thread_id),
                "elapsed": nanos(stats.busy + stats.idle + stats.asleep),
            }],
        })
    });
    Ok(json!({"tick_rate": TICK_RATE, "pid": std::process::id(), "reactors": reactors}))
}

pub(super) async fn get_stats(Call { control, mut params, .. }: Call) -> Result<Value, Error> {
    params.finish()?;
    let threads = each_reactor(&control, |index, stats| {
        json!({
            "name": name(index),
            "id": id(index),
            "cpumask": cpumask(stats.thread_id),
            "busy": nanos(stats.busy),
            "idle": nanos(stats.idle + stats.asleep),
            "active_pollers_count": stats.pollers,
            "timed_pollers_count": 0,
            "paused_pollers_count": 0,
        })
    });
    Ok(json!({"tick_rate": TICK_RATE, "threads": threads}))
}

/// A core's time in user mode, in the kernel and in interrupts, in the kernel's ticks.
fn core_times(proc_stat: &str, core: usize) -> Option<[u64; 3]> {
    let label = format!("cpu{core} ");
    let line = proc_stat.lines().find_map(|line| line.strip_prefix(&label))?;
    let times = Vec::from_iter(line.split_whitespace().map_while(|time| time.parse::<u64>().ok()));
    let [user, _nice, system, _idle, _iowait, hard, soft] = *times.first_chunk()?;
    Some([user, system, hard + soft])
}

fn numa_node(core: usize) -> Option<i32> {
    let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
    entries
        .flatten()
        .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The cores on which a thread may run, in hexadecimal, or 0 if the kernel does not say.
fn cpumask(thread: u32) -> String {
    let status = fs::read_to_string(format!("/proc/self/task/{thread}/status")).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed:")).unwrap_or("");
    let digits = mask.chars().filter(char::is_ascii_hexdigit).skip_while(|&digit| digit == '0');
    Some(String::from_iter(digits)).filter(|mask| !mask.is_empty()).unwrap_or_else(|| "0".into())
}

#[cfg(test)]
mod tests {
    use super::core_times;

    #[test]
    fn a_cores_times_come_from_its_own_line() {
        let stat = "cpu  9 9 9 9 9 9 9\ncpu10 8 8 8 8 8 8 8\ncpu1 1 2 3 4 5 6 7 8\ncpu2 1\n";
        assert_eq!([1, 2, 3].map(|core| core_times(stat, core)), [Some([1, 3, 13]), None, None]);
    }
}
