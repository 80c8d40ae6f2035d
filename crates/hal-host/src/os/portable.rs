//! Where there is no Linux: pages from the global allocator, and nothing else.

use std::ops::Range;
use std::ptr::NonNull;

use hal::{Access, Buffer, Error, Result};

use super::{Descriptor, Policy};
use crate::Protection;
use crate::heap::Block;

pub(crate) const HAS_VIRTUAL_MEMORY: bool = false;

#[cfg(unix)]
pub(crate) use rustix::param::page_size;

/// Windows has pages of this size on every processor that it runs on.
#[cfg(not(unix))]
pub(crate) fn page_size() -> usize {
    4096
}

fn needs_linux<T>(ability: &str) -> Result<T> {
    Err(Error::unsupported(format!("{ability} needs Linux")))
}

pub(crate) fn advise_huge(_address: NonNull<u8>, _size: usize) {}

pub(crate) fn reserve(_size: usize) -> Result<Box<dyn Buffer>> {
    needs_linux("reserving addresses")
}

pub(crate) fn nodes_of(_pages: &[usize], _nodes: &mut [i32]) -> Result<()> {
    needs_linux("asking where pages are")
}

pub(crate) fn run_on(_cpus: &[usize]) -> Result<()> {
    needs_linux("choosing a thread's processors")
}

pub(crate) fn dma_heap(_heap: &str, _size: usize) -> Result<Descriptor> {
    needs_linux("a dma-buf")
}

pub(crate) fn udmabuf(_size: usize) -> Result<Descriptor> {
    needs_linux("a dma-buf")
}

pub(crate) fn map_dma_buf(_descriptor: &Descriptor) -> Result<(Mapping, Access)> {
    needs_linux("a dma-buf")
}

pub(crate) fn begin_access(_descriptor: &Descriptor, _access: Access) -> Result<()> {
    needs_linux("a dma-buf")
}

pub(crate) use {begin_access as end_access, begin_access as wait_fences};

pub(crate) fn poll_fences(_descriptor: &Descriptor, _access: Access) -> Result<bool> {
    needs_linux("a dma-buf")
}

/// Whole pages, given back when dropped.
#[derive(Debug)]
pub(crate) struct Mapping(Block);

impl Mapping {
    /// `size` zeroed bytes on a multiple of `alignment`. Both are multiples of the page size.
    pub(crate) fn new(size: usize, alignment: usize) -> Result<Self> {
        let block = Block::new(size, alignment)?;
        // SAFETY: the block is `size` bytes long, and nothing else knows it yet.
        unsafe { block.address().write_bytes(0, size) };
        Ok(Self(block))
    }

    pub(crate) fn explicit_huge(_size: usize, _alignment: usize, _page: usize) -> Result<Self> {
        needs_linux("an explicit huge page")
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.0.address()
    }

    pub(crate) fn size(&self) -> usize {
        self.0.size()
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
