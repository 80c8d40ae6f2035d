//! Address ranges whose memory is committed and decommitted in parts.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Buffer, BufferFlags, Error, Native, Result};

use crate::os::{self, Mapping};
use crate::page_type::{MIN_HUGE_PAGE, transparent_huge_alignment};

/// Reserved host addresses, which fault until they are [committed](Buffer::commit).
///
/// No call touches a page. Its [native](Buffer::native) address is the CPU's.
#[derive(Debug)]
pub struct ReservedRange(Mapping);

impl ReservedRange {
    /// True on the systems where [`new`](Self::new) can succeed.
    pub const IS_SUPPORTED: bool = os::HAS_VIRTUAL_MEMORY;

    /// The size of a range, and both ends of each part committed, are multiples of this.
    pub const GRANULARITY: usize = MIN_HUGE_PAGE;

    /// Reserves `size` bytes of addresses, which may be more than the host has memory for.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) unless `size` is a positive multiple of
    /// the [granularity](Self::GRANULARITY), [`OutOfMemory`](hal::ErrorKind::OutOfMemory) if the
    /// process is out of addresses, and [`Unsupported`](hal::ErrorKind::Unsupported) without Linux.
    pub fn new(size: usize) -> Result<Self> {
        let unit = Self::GRANULARITY;
        if size == 0 || !size.is_multiple_of(unit) {
            let message =
                format!("cannot reserve {size} bytes: give a positive multiple of {unit}");
            return Err(Error::invalid(message));
        }
        Mapping::reserve(size, transparent_huge_alignment(size)).map(Self)
    }
}

// SAFETY: the mapping is private and lives as long as this value. Anonymous pages start zeroed,
// and decommitting replaces them with new ones.
unsafe impl Buffer for ReservedRange {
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
        Some(Native::Address(self.0.address().as_ptr().expose_provenance() as u64))
    }

    unsafe fn commit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the terms are the caller's.
        unsafe { self.0.commit(range) }
    }

    unsafe fn decommit(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the terms are the caller's.
        unsafe { self.0.decommit(range) }
    }
}
