//! The host backend of memhal: the device that always exists.
//!
//! [`open`] gives the host as a device. Every kind of memory is ordinary memory there, and each
//! queue is a thread, so a program meets the same ordering as it would on a card.
//!
//! NUMA placement, huge pages and dma-bufs are in the `hal-pages` crate, and applications reach them
//! through `memhal::host`.

mod buffer;
mod device;
mod event;
mod heap;
mod job;
mod memcpy;
#[cfg(any(target_os = "linux", target_os = "android"))]
mod shared;

pub use device::{info, open};
pub use hal_pages::{Node, PageType, Protection, Residency, huge_page_sizes, nodes, page_size};
