//! The operating system's pages, for memhal and its backends. It knows no device.
//!
//! | To | Use |
//! |---|---|
//! | Allocate pages on chosen NUMA nodes, and lock, protect or move them | [`Pages`], [`PageRequest`] |
//! | Share memory with cameras and codecs | [`DmaBuf`], `SyncFile` |
//! | Share memory with other processes | `SharedPages` |
//! | Reserve addresses, and commit memory later | [`ReservedRange`] |
//! | Learn what the system has | [`nodes`], [`page_size`], [`huge_page_sizes`], [`total_memory`], [`available_memory`] |
//! | Stay within a container's limits | [`check_room`], [`cgroup_limit`], [`address_limit`] |
//! | Learn where pages are | [`residency`] |
//!
//! Applications use `memhal::host`, which wraps all this in safe memory. Anything but plain pages
//! needs Linux, and is [unsupported](hal::ErrorKind::Unsupported) elsewhere.

mod cgroup;
mod dma_buf;
mod limits;
mod os;
mod page_type;
mod pages;
mod placement;
mod protection;
mod request;
mod reserved;
mod residency;
mod sync;
mod system;
mod topology;

pub use dma_buf::DmaBuf;
pub use limits::{address_limit, cgroup_limit, check_room, check_room_to_populate};
pub use os::page_size;
#[cfg(any(target_os = "linux", target_os = "android"))]
pub use os::{SharedPages, SyncFile};
pub use page_type::{PageType, huge_page_sizes};
pub use pages::{Pages, advise_huge, is_resident};
pub use placement::Repeat;
pub use protection::Protection;
pub use request::{PageRequest, Spread};
pub use reserved::ReservedRange;
pub use residency::{Residency, residency};
pub use system::{available_memory, max_allocation, total_memory};
pub use topology::{Node, nodes};
