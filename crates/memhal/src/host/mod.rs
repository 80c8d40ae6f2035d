//! Host memory in full: NUMA nodes, huge pages, locking, protection and dma-bufs.
//!
//! All of it is an ordinary [`Mem`] of [`Kind::Host`], which every copy takes and which
//! [`Mem::attach`] pins for a device in place.
//!
//! | To | Use |
//! |---|---|
//! | Wrap a `Vec` or a `Box<[T]>`, and get it back | `Mem::try_from`, `Vec::try_from`, `Box::try_from` |
//! | Choose nodes, pages and alignment | [`Placement`], [`nodes`], [`huge_page_sizes`] |
//! | See where the pages are | [`residency`], [`Mem::unbound_reason`] |
//! | Lock, protect or move them | [`Mem::lock_pages`], [`Mem::protect`], [`Mem::move_to_node`] |
//! | Index it like a slice | [`HostMem`] |
//! | Share it with a camera or a codec | [`dma_heap`], [`udmabuf`], `adopt_dma_buf`, [`Mem::release_external`] |
//!
//! ```
//! use memhal::host::{PageType, Placement};
//!
//! let device = memhal::Device::open("host")?;
//! let placement = Placement::near(&device).pages(PageType::TransparentHuge).preferred();
//! let mut relation = placement.alloc::<u64>(1 << 16)?;
//! if let Some(reason) = relation.unbound_reason() {
//!     eprintln!("the relation is not where it should be: {reason}");
//! }
//! relation.attach(&device)?;
//! # Ok::<(), memhal::Error>(())
//! ```
//!
//! What needs Linux is [unsupported](crate::ErrorKind::Unsupported) elsewhere.

mod dma_buf;
mod host_mem;
mod pages;
mod placement;
mod vector;

use hal::{Buffer, Kind, Result};
pub use hal_pages::{Node, PageType, Protection, Residency, huge_page_sizes, nodes, page_size};

#[cfg(unix)]
pub use self::dma_buf::{adopt_dma_buf, adopt_dma_buf_range};
pub use self::dma_buf::{dma_heap, udmabuf};
pub use self::host_mem::HostMem;
pub use self::pages::residency;
pub use self::placement::Placement;
use crate::api::{Device, Mem};
use crate::driver::RawBuffer;
use crate::storage::Region;

/// The host device, unless this is a forked child.
pub(crate) fn host() -> Result<Device> {
    let host = Device::host()?;
    host.raw().check()?;
    Ok(host)
}

/// A buffer of the host device.
pub(crate) fn raw_buffer(host: &Device, buffer: impl Buffer) -> RawBuffer {
    RawBuffer::new(host.raw(), Kind::Host, Box::new(buffer))
}

/// The first `size` bytes of `buffer`, which are initialised, aligned elements.
pub(crate) fn wrap<T: bytemuck::Pod>(host: &Device, buffer: RawBuffer, size: usize) -> Mem<T> {
    Mem::new(Region::foreign(host.pool(), Kind::Host, buffer, size))
}

impl<T> Mem<T> {
    /// Its buffer, if that is a `B`.
    pub(crate) fn buffer_as<B: Buffer>(&self) -> Option<&B> {
        self.region.allocation().buffer()?.downcast_ref()
    }
}
