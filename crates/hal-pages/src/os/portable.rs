//! Systems other than Linux: pages from the global allocator, and nothing else.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ops::Range;
use std::ptr::NonNull;

use hal::{Access, Error, Result};

use super::{Descriptor, Policy};
use crate::protection::Protection;
use crate::system::out_of_memory;

pub(crate) const HAS_VIRTUAL_MEMORY: bool = false;

fn needs_linux<T>(ability: &str) -> Result<T> {
    Err(Error::unsupported(format!("{ability} needs Linux")))
}

pub(crate) fn advise_huge(_address: NonNull<u8>, _size: usize) {}

pub(crate) fn address_limit() -> Option<usize> {
    None
}

pub(crate) fn resident_bytes(_address: NonNull<u8>, _size: usize) -> usize {
    0
}

pub(crate) fn nodes_of(_pages: &[usize], _nodes: &mut [i32]) -> Result<()> {
    needs_linux("asking where pages are")
}

pub(crate) fn set_affinity(_cpus: &[usize]) -> Result<()> {
    needs_linux("choosing a thread's processors")
}

pub(crate) fn dma_heap(_heap: &str, _size: usize) -> Result<Descriptor> {
    needs_linux("a dma-buf")
}

pub(crate) fn udmabuf(_size: usize) -> Result<Descriptor> {
    needs_linux("a dma-buf")
}

pub(crate) fn describe_dma_buf(_descriptor: &Descriptor) -> Result<(usize, Access)> {
    needs_linux("a dma-buf")
}

pub(crate) fn map_dma_buf(
    _descriptor: &Descriptor,
    _size: usize,
    _access: Access,
) -> Result<Mapping> {
    needs_linux("a dma-buf")
}

pub(crate) fn begin_access(_descriptor: &Descriptor, _access: Access) -> Result<()> {
    needs_linux("a dma-buf")
}

pub(crate) use {begin_access as end_access, begin_access as wait_fences};

pub(crate) fn poll_fences(_descriptor: &Descriptor, _access: Access) -> Result<bool> {
    needs_linux("a dma-buf")
}

/// Whole pages, freed when dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: NonNull<u8>,
    layout: Layout,
}

// SAFETY: any thread may free the pages, and no method touches their bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `new` allocated the pages with this layout.
        unsafe { dealloc(self.address.as_ptr(), self.layout) };
    }
}

impl Mapping {
    /// `size` zeroed bytes on a multiple of `alignment`. Both are multiples of the page size.
    pub(crate) fn new(size: usize, alignment: usize) -> Result<Self> {
        let pages = Layout::from_size_align(size.max(1), alignment).ok().and_then(|layout| {
            // SAFETY: the layout is not empty.
            Some(Self { address: NonNull::new(unsafe { alloc_zeroed(layout) })?, layout })
        });
        pages.ok_or_else(|| out_of_memory(size))
    }

    pub(crate) fn reserve(_size: usize, _alignment: usize) -> Result<Self> {
        needs_linux("reserving addresses")
    }

    pub(crate) unsafe fn commit(&self, _range: Range<usize>) -> Result<()> {
        needs_linux("reserving addresses")
    }

    pub(crate) unsafe fn decommit(&self, _range: Range<usize>) -> Result<()> {
        needs_linux("reserving addresses")
    }

    pub(crate) fn explicit_huge(_size: usize, _alignment: usize, _page: usize) -> Result<Self> {
        needs_linux("an explicit huge page")
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }

    pub(crate) fn size(&self) -> usize {
        self.layout.size()
    }

    pub(crate) fn advise_small(&self) {}

    pub(crate) fn keep_from_children(&self) {}

    pub(crate) unsafe fn populate(&self, _range: Range<usize>) -> Result<()> {
        Ok(())
    }

    pub(crate) fn set_policy(&self, _range: Range<usize>, _policy: Policy<'_>) -> Result<()> {
        needs_linux("NUMA placement")
    }

    pub(crate) fn lock(&self) -> Result<()> {
        needs_linux("locking pages")
    }

    pub(crate) fn unlock(&self) -> Result<()> {
        needs_linux("locking pages")
    }

    pub(crate) unsafe fn protect(&self, _protection: Protection) -> Result<()> {
        needs_linux("protecting pages")
    }
}
