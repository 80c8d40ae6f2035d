//! Pinned host memory.

use std::ptr::NonNull;
use std::sync::Arc;

use hal::{Buffer, Native, Result};
use opencl3::memory::{CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR};

use crate::context::Context;
use crate::memory::MemObject;

/// Host memory that the driver has pinned. It stays mapped, so no command may name its `cl_mem`:
/// its address is the host end of reads and writes, which the driver then makes by DMA.
pub(crate) struct PinnedBuffer {
    memory: MemObject,
    /// The bytes of the mapping before its first aligned one.
    padding: usize,
    size: usize,
}

impl PinnedBuffer {
    pub(crate) fn new(context: &Arc<Context>, size: usize) -> Result<Self> {
        let exact = Self::with_slack(context, size, 0)?;
        if exact.padding == 0 {
            return Ok(exact);
        }
        drop(exact);
        Self::with_slack(context, size, context.adapter.info.alignment)
    }

    fn with_slack(context: &Arc<Context>, size: usize, slack: usize) -> Result<Self> {
        let memory = MemObject::create(context, CL_MEM_ALLOC_HOST_PTR, size.saturating_add(slack))?;
        let address = memory.map(CL_MAP_READ | CL_MAP_WRITE)?;
        let padding = address.addr().get().wrapping_neg() % context.adapter.info.alignment;
        Ok(Self { memory, padding, size })
    }

    /// Returns true if `buffer` is a pinned buffer of `context`.
    pub(crate) fn is_of(context: &Context, buffer: &dyn Buffer) -> bool {
        buffer.downcast_ref::<Self>().is_some_and(|pinned| pinned.memory.belongs_to(context))
    }
}

// SAFETY: the mapping has `size` bytes after the padding, and lasts as long as the buffer.
unsafe impl Buffer for PinnedBuffer {
    fn size(&self) -> usize {
        self.size
    }

    fn host_address(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.memory.mapping().wrapping_add(self.padding))
    }

    fn native(&self) -> Option<Native> {
        None
    }
}
