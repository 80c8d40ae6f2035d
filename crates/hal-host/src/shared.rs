//! Memory that the host device shares with other processes.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use hal::{Access, Buffer, BufferFlags, ExportedMemory, Kind, Native, Result};
use hal_pages::SharedPages;

use crate::buffer::kernel_address;

/// Shared pages that stand in for memory of `kind`.
pub(crate) struct SharedBuffer {
    pages: SharedPages,
    kind: Kind,
}

impl SharedBuffer {
    pub(crate) fn allocate(size: usize, kind: Kind) -> Result<Self> {
        Ok(Self { pages: SharedPages::new(size)?, kind })
    }

    pub(crate) fn import(memory: ExportedMemory<'_>) -> Result<Self> {
        let ExportedMemory { descriptor, size, kind, access, .. } = memory;
        Ok(Self { pages: SharedPages::import(descriptor, size, access)?, kind })
    }
}

// SAFETY: it is its pages, which keep the terms.
unsafe impl Buffer for SharedBuffer {
    fn size(&self) -> usize {
        self.pages.size()
    }

    fn flags(&self) -> BufferFlags {
        self.pages.flags()
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        self.pages.host_address()
    }

    fn native(&self) -> Option<Native> {
        kernel_address(self, self.kind)
    }

    unsafe fn export(&self, access: Access) -> Result<OwnedFd> {
        // SAFETY: the terms are the caller's.
        unsafe { self.pages.export(access) }
    }
}
