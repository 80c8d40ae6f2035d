//! The host's memory, as Linux reports it. Elsewhere the figures are `None`.

/// The bytes of RAM.
pub(crate) fn total() -> Option<usize> {
    bytes("MemTotal:")
}

/// The bytes that can be allocated without swapping, page cache included.
pub(crate) fn available() -> Option<usize> {
    bytes("MemAvailable:")
}

fn bytes(label: &str) -> Option<usize> {
    let figures = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = figures.lines().find_map(|line| line.strip_prefix(label))?;
    kibibytes.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}
