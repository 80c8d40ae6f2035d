//! The host device's allocations.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Access, Advice, Buffer, BufferFlags, Error, Kind, Native, Result};
use hal_pages::Pages;

use crate::heap::HeapBlock;

/// The alignment of every allocation: a cache line.
pub(crate) const ALIGNMENT: usize = 64;

/// From this size, fresh pages cost less than zeroing a block of the heap that may be new as well.
const PAGES_FROM: usize = 1 << 20;

/// Ordinary memory that stands in for memory of `kind`.
pub(crate) struct HostBuffer {
    storage: Storage,
    kind: Kind,
}

enum Storage {
    Heap(HeapBlock),
    Pages(Pages),
    /// Somebody else's memory, at an address with exposed provenance.
    Borrowed {
        address: usize,
        size: usize,
        access: Access,
    },
}

impl HostBuffer {
    pub(crate) fn allocate(size: usize, kind: Kind) -> Result<Self> {
        let storage = if size < PAGES_FROM {
            Storage::Heap(HeapBlock::new(size.max(1).next_multiple_of(ALIGNMENT), ALIGNMENT)?)
        } else {
            Storage::Pages(Pages::with_size(size)?)
        };
        Ok(Self { storage, kind })
    }

    /// # Safety
    ///
    /// The `size` bytes at `address` outlive the buffer, and their provenance is exposed.
    pub(crate) unsafe fn borrow(address: usize, size: usize, kind: Kind, access: Access) -> Self {
        Self { storage: Storage::Borrowed { address, size, access }, kind }
    }

    pub(crate) fn is_managed(&self) -> bool {
        self.kind == Kind::Managed
    }
}

/// The host's kernels are plain functions, so they take the CPU's address.
pub(crate) fn kernel_address(buffer: &impl Buffer, kind: Kind) -> Option<Native> {
    if kind == Kind::Host {
        return None;
    }
    Some(Native::Address(buffer.host_address()?.as_ptr().expose_provenance() as u64))
}

// SAFETY: the storage is owned, or promised to outlive this value, and never changes.
unsafe impl Buffer for HostBuffer {
    fn size(&self) -> usize {
        match &self.storage {
            Storage::Heap(block) => block.size(),
            Storage::Pages(pages) => pages.size(),
            Storage::Borrowed { size, .. } => *size,
        }
    }

    fn flags(&self) -> BufferFlags {
        match self.storage {
            Storage::Pages(_) => BufferFlags::QUICK_FREE | BufferFlags::ZEROED,
            Storage::Borrowed { access: Access::Read, .. } => {
                BufferFlags::QUICK_FREE | BufferFlags::READ_ONLY
            }
            _ => BufferFlags::QUICK_FREE,
        }
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        match &self.storage {
            Storage::Heap(block) => Some(block.address()),
            Storage::Pages(pages) => Some(pages.address()),
            Storage::Borrowed { address, .. } => {
                NonNull::new(std::ptr::with_exposed_provenance_mut(*address))
            }
        }
    }

    fn native(&self) -> Option<Native> {
        kernel_address(self, self.kind)
    }

    unsafe fn advise(&self, _range: Range<usize>, _advice: Advice) -> Result<()> {
        if self.is_managed() {
            Ok(())
        } else {
            Err(Error::unsupported("only managed memory takes advice"))
        }
    }
}
