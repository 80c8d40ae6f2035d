//! How much memory the system has.

use std::path::Path;
use std::sync::OnceLock;

use hal::{Error, ErrorKind, Result};

use crate::limits;

/// Returns the host's bytes of RAM, within this process's cgroup and `RLIMIT_AS`, or `None` if the
/// system does not report them.
pub fn total_memory() -> Option<usize> {
    meminfo("MemTotal").into_iter().chain(limits::least()).min()
}

/// Returns the bytes that this process could use without swapping or meeting a limit, or `None` if the
/// system does not report them.
pub fn available_memory() -> Option<usize> {
    meminfo("MemAvailable").into_iter().chain(limits::least_room()).min()
}

/// Returns the most bytes that one allocation could ever hold: RAM plus swap.
///
/// The process's limits may allow less. They can change, so each allocation checks them.
pub fn max_allocation() -> usize {
    static LIMIT: OnceLock<usize> = OnceLock::new();
    *LIMIT.get_or_init(|| {
        let ram = meminfo("MemTotal").unwrap_or(usize::MAX);
        ram.saturating_add(meminfo("SwapTotal").unwrap_or(0)).min(isize::MAX as usize)
    })
}

/// Rounds `size` up to one or more of `unit`. It fails if that can never fit in memory.
pub(crate) fn round_up(size: usize, unit: usize) -> Result<usize> {
    let limit = max_allocation();
    match size.max(1).checked_next_multiple_of(unit) {
        Some(rounded) if size <= limit => Ok(rounded),
        _ => {
            let message = format!("{size} bytes exceed the host's {limit} bytes of RAM and swap");
            Err(Error::new(ErrorKind::TooLarge, message).with_requested(size).with_limit(limit))
        }
    }
}

/// The error for `size` bytes that might fit once something is freed.
pub(crate) fn out_of_memory(size: usize) -> Error {
    limits::address_error(size).unwrap_or_else(|| {
        Error::new(ErrorKind::OutOfMemory, format!("the host has no room for {size} more bytes"))
            .with_requested(size)
    })
}

/// Reads one of the kernel's files that hold a single number.
pub(crate) fn read_number(path: impl AsRef<Path>) -> Option<usize> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn meminfo(field: &str) -> Option<usize> {
    report_field(&std::fs::read_to_string("/proc/meminfo").ok()?, field)
}

/// Reads the bytes of a line such as `MemTotal: 16 kB` in one of the kernel's reports.
pub(crate) fn report_field(report: &str, field: &str) -> Option<usize> {
    let mut words = report.split_whitespace();
    words.find(|word| word.strip_suffix(':') == Some(field))?;
    Some(words.next()?.parse::<usize>().ok()?.saturating_mul(1024))
}
