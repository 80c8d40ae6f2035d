//! Small allocations, from the global allocator.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;

use hal::{Error, ErrorKind, Result};

/// The error for `size` bytes that the global allocator refused.
pub(crate) fn out_of_memory(size: usize) -> Error {
    let message = format!("the heap has no room for {size} more bytes");
    Error::new(ErrorKind::OutOfMemory, message).with_requested(size)
}

/// Bytes of any contents, freed when dropped.
#[derive(Debug)]
pub(crate) struct HeapBlock {
    address: NonNull<u8>,
    layout: Layout,
}

// SAFETY: any thread may free a block, and this type only hands out its address.
unsafe impl Send for HeapBlock {}
// SAFETY: as above.
unsafe impl Sync for HeapBlock {}

impl HeapBlock {
    pub(crate) fn new(size: usize, alignment: usize) -> Result<Self> {
        let layout =
            Layout::from_size_align(size.max(1), alignment).map_err(|_| out_of_memory(size))?;
        // SAFETY: the layout is not empty.
        let address = NonNull::new(unsafe { alloc(layout) }).ok_or_else(|| out_of_memory(size))?;
        Ok(Self { address, layout })
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for HeapBlock {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.address.as_ptr(), self.layout) };
    }
}
