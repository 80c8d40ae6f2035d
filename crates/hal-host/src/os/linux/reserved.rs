//! Address ranges whose memory comes and goes.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Buffer, BufferFlags, Native, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::{Mapping, advise_huge, page_size, refused};
use crate::page_type::transparent_huge_alignment;

const UNCOUNTED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Addresses that fault, as a card's do, until they are committed. No call touches a page.
struct Reserved(Mapping);

pub(crate) fn reserve(size: usize) -> Result<Box<dyn Buffer>> {
    let alignment = transparent_huge_alignment(size);
    let mapping = Mapping::anonymous(size, alignment, page_size(), ProtFlags::empty(), UNCOUNTED)?;
    Ok(Box::new(Reserved(mapping)))
}

// SAFETY: the mapping is private and lives as long as this value. Anonymous pages start zeroed,
// and decommitting replaces them with new ones.
unsafe impl Buffer for Reserved {
    fn size(&self) -> usize {
        self.0.size()
    }

    fn flags(&self) -> BufferFlags {
        BufferFlags::ZEROED | BufferFlags::QUICK_FREE
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        Some(self.0.address())
    }

    fn native(&self) -> Option<Native> {
        Some(crate::buffer::native(self.0.address()))
    }

    unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller keeps the range within the mapping.
        let start = unsafe { self.0.address().add(range.start) };
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the pages are this value's own, and only gain access.
        unsafe { mm::mprotect(start.as_ptr().cast(), range.len(), access) }
            .map_err(|errno| refused("mprotect", errno, range.len()))?;
        advise_huge(start, range.len());
        Ok(())
    }

    unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        let flags = UNCOUNTED | MapFlags::FIXED;
        // SAFETY: the caller keeps the range within the mapping, and has finished with it.
        unsafe {
            let start = self.0.address().add(range.start).as_ptr().cast();
            mm::mmap_anonymous(start, range.len(), ProtFlags::empty(), flags)
        }
        .map(drop)
        .map_err(|errno| refused("mmap", errno, range.len()))
    }
}
