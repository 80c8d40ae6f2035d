//! Reserving addresses, and committing memory behind them.

use std::ops::Range;

use hal::Result;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

use super::error::allocation_error;
use super::mapping::{Mapping, advise_huge};

/// The kernel does not count such a mapping against its limit on committed memory.
const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

impl Mapping {
    /// `size` bytes of addresses that fault, on a multiple of `alignment`.
    pub(crate) fn reserve(size: usize, alignment: usize) -> Result<Self> {
        Self::anonymous(size, alignment, page_size(), ProtFlags::empty(), RESERVED)
    }

    /// # Safety
    ///
    /// `range` is whole pages within the mapping.
    pub(crate) unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller keeps the range within the mapping.
        let start = unsafe { self.address().add(range.start) };
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the pages are this value's own, and only gain access.
        unsafe { mm::mprotect(start.as_ptr().cast(), range.len(), access) }
            .map_err(|errno| allocation_error("mprotect", errno, range.len()))?;
        advise_huge(start, range.len());
        Ok(())
    }

    /// # Safety
    ///
    /// `range` is whole pages within the mapping, and nothing uses them any more.
    pub(crate) unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        let (start, flags) = (self.at(range.start), RESERVED | MapFlags::FIXED);
        // SAFETY: the terms are the caller's.
        unsafe { mm::mmap_anonymous(start, range.len(), ProtFlags::empty(), flags) }
            .map(drop)
            .map_err(|errno| allocation_error("mmap", errno, range.len()))
    }
}
