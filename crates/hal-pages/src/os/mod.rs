//! The system calls. The `linux` and `portable` modules offer the same private items.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod linux;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub(crate) use linux::*;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub use linux::{SharedPages, SyncFile};

#[cfg(not(any(target_os = "linux", target_os = "android")))]
mod portable;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub(crate) use portable::*;

/// Returns the size of an ordinary page in bytes, which is a power of two.
pub fn page_size() -> usize {
    #[cfg(unix)]
    return rustix::param::page_size();
    // Windows has pages of this size on every processor that it runs on.
    #[cfg(not(unix))]
    return 4096;
}

/// The descriptor of a dma-buf.
#[cfg(unix)]
pub(crate) type Descriptor = std::os::fd::OwnedFd;
#[cfg(not(unix))]
pub(crate) type Descriptor = std::convert::Infallible;

/// How the kernel chooses a node for each page of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Policy<'a> {
    /// This node while it has room, then any other.
    Prefer(u32),
    /// This node alone. Pages that are elsewhere move there, or the call fails.
    Bind(u32),
    /// These nodes in turn while they have room, then any other.
    Interleave(&'a [u32]),
    /// These nodes in turn. Pages that are on none of them move, or the call fails.
    BindInterleaved(&'a [u32]),
}
