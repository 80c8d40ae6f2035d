//! What this process may use of the system's memory.
//!
//! Beyond its control group's limit a process is killed when it touches a page, and no call fails. So
//! whoever is about to take much memory asks here first.

use std::ptr::NonNull;
use std::sync::LazyLock;

use hal::{Error, ErrorKind, Result};

use crate::cgroup::Group;
use crate::os;
use crate::system::report_field;

/// Smaller requests are not worth reading the group's files for.
const CHECKED_FROM: usize = 1 << 20;
/// What is left for page tables, stacks and requests that are not checked.
const HEADROOM: usize = 4 << 20;

/// Which groups have a limit is found once. Their figures are read each time.
static GROUPS: LazyLock<Vec<Group>> = LazyLock::new(Group::of_this_process);

/// Returns the least memory limit of this process's control group and its parents, if any has one.
pub fn cgroup_limit() -> Option<usize> {
    GROUPS.iter().filter_map(Group::limit).min()
}

/// Returns this process's limit on addresses (`RLIMIT_AS`), if it has one.
pub fn address_limit() -> Option<usize> {
    os::address_limit()
}

/// Checks that this process's control groups have room for `size` more bytes.
///
/// # Errors
///
/// [`TooLarge`](ErrorKind::TooLarge) above a group's limit, and [`OutOfMemory`](ErrorKind::OutOfMemory)
/// above what it has left. Both name the limit.
pub fn check_room(size: usize) -> Result<()> {
    if size < CHECKED_FROM {
        return Ok(());
    }
    for group in GROUPS.iter() {
        let Some((limit, left)) = limit_and_room(group) else { continue };
        if size > left {
            let kind = if size > limit { ErrorKind::TooLarge } else { ErrorKind::OutOfMemory };
            let message = format!(
                "this process's cgroup may use {limit} bytes, and has {left} left; free memory or raise {}",
                group.limit_file().display()
            );
            return Err(Error::new(kind, message).with_requested(size).with_limit(limit));
        }
    }
    Ok(())
}

/// As [`check_room`], for those of the `size` bytes at `address` that are not yet in RAM.
///
/// # Errors
///
/// As for [`check_room`].
pub fn check_room_to_populate(address: NonNull<u8>, size: usize) -> Result<()> {
    check_room(size).or_else(|_| check_room(size.saturating_sub(os::resident_bytes(address, size))))
}

fn limit_and_room(group: &Group) -> Option<(usize, usize)> {
    let limit = group.limit()?;
    Some((limit, limit.saturating_sub(group.used()).saturating_sub(HEADROOM)))
}

/// The least of the limits.
pub(crate) fn least() -> Option<usize> {
    cgroup_limit().into_iter().chain(address_limit()).min()
}

/// The least that any limit leaves.
pub(crate) fn least_room() -> Option<usize> {
    let in_groups = GROUPS.iter().filter_map(limit_and_room).map(|(_, left)| left);
    in_groups.chain(addresses_left()).min()
}

fn addresses_left() -> Option<usize> {
    let limit = address_limit()?;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    Some(limit.saturating_sub(report_field(&status, "VmSize").unwrap_or(0)))
}

/// The error for `size` bytes, if the limit on addresses leaves no room for them.
pub(crate) fn address_error(size: usize) -> Option<Error> {
    // An aligned mapping takes up to a huge page more for a moment.
    let left = addresses_left().filter(|&left| left < size.saturating_add(HEADROOM))?;
    let limit = address_limit()?;
    let kind = if size > limit { ErrorKind::TooLarge } else { ErrorKind::OutOfMemory };
    let message = format!(
        "this process may map {limit} bytes, and has {left} left; free memory or raise RLIMIT_AS (ulimit -v)"
    );
    Some(Error::new(kind, message).with_requested(size).with_limit(limit))
}
