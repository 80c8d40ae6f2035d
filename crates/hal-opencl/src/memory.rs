//! A `cl_mem`: creating, mapping and unmapping it.

use std::ffi::c_void;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use hal::{Error, ErrorKind, Result};
use opencl3::memory as cl;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING, cl_map_flags, cl_mem, cl_mem_flags};

use crate::command::enqueue;
use crate::context::Context;
use crate::driver::create;
use crate::handle::{ClMem, Handle};

/// Of `cl_nv_create_buffer`: the buffer lives in host memory, and kernels reach it there.
const CL_MEM_LOCATION_HOST_NV: u64 = 1;

/// A `cl_mem`, and its mapping if it has one.
pub(crate) struct MemObject {
    handle: Handle<ClMem>,
    size: usize,
    mapping: AtomicPtr<u8>,
    context: Arc<Context>,
}

impl MemObject {
    pub(crate) fn new(context: &Arc<Context>, handle: Handle<ClMem>, size: usize) -> Self {
        Self { handle, size, mapping: AtomicPtr::default(), context: Arc::clone(context) }
    }

    /// Creates a buffer in the driver's own memory.
    pub(crate) fn create(context: &Arc<Context>, flags: cl_mem_flags, size: usize) -> Result<Self> {
        // SAFETY: no host memory is passed.
        unsafe { Self::create_over(context, flags, size, null_mut()) }
    }

    /// # Safety
    ///
    /// `host` is null, or `size` bytes that outlive the buffer.
    pub(crate) unsafe fn create_over(
        context: &Arc<Context>,
        flags: cl_mem_flags,
        size: usize,
        host: *mut c_void,
    ) -> Result<Self> {
        let (driver, flags) = (context.driver(), flags | cl::CL_MEM_READ_WRITE);
        // SAFETY: the caller vouches for the host memory, and the new reference is ours.
        let handle = unsafe {
            Handle::new(driver, create!(driver, clCreateBuffer(context.raw(), flags, size, host))?)
        };
        Ok(Self::new(context, handle, size))
    }

    /// Creates a buffer that the CPU and kernels share. NVIDIA's driver must be asked in its own
    /// way, or it keeps the buffer on the card and copies all of it at each map and unmap.
    pub(crate) fn create_shared(context: &Arc<Context>, size: usize) -> Result<Self> {
        let Some(create) = context.adapter.create_buffer_nv else {
            return Self::create(context, cl::CL_MEM_ALLOC_HOST_PTR, size);
        };
        let driver = context.driver();
        let (flags, location) = (cl::CL_MEM_READ_WRITE, CL_MEM_LOCATION_HOST_NV);
        // SAFETY: the function is this platform's, no host memory is passed, and the new reference
        // is ours.
        let handle = unsafe {
            let raw = driver.create("clCreateBufferNV", |_, status| {
                Some(create(context.raw(), flags, location, size, null_mut(), status))
            })?;
            Handle::new(driver, raw)
        };
        Ok(Self::new(context, handle, size))
    }

    pub(crate) fn raw(&self) -> cl_mem {
        self.handle.raw()
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn belongs_to(&self, context: &Context) -> bool {
        self.context.raw() == context.raw()
    }

    /// Where it is mapped, or null.
    pub(crate) fn mapping(&self) -> *mut u8 {
        self.mapping.load(Ordering::Acquire)
    }

    /// Writes one byte of a new buffer. Drivers allocate at first use, so a lack of memory would
    /// otherwise show in some later copy.
    pub(crate) fn force_allocation(&self) -> Result<()> {
        static ZERO: u8 = 0;
        let (queue, zero) = (&self.context.internal_queue, (&raw const ZERO).cast());
        // SAFETY: nobody else has the buffer yet, and the source is static.
        unsafe { enqueue!(queue, clEnqueueWriteBuffer(self.raw(), CL_NON_BLOCKING, 0, 1, zero)) }?
            .wait()
    }

    /// Maps the whole buffer. No mapping is open, and no queued work conflicts with `flags`.
    pub(crate) fn map(&self, flags: cl_map_flags) -> Result<NonNull<u8>> {
        let (driver, queue) = (self.context.driver(), self.context.internal_queue.raw());
        let (mem, size) = (self.raw(), self.size);
        // SAFETY: the range is the whole buffer, and there is no event to wait for or to return.
        let address = unsafe {
            create!(
                driver,
                clEnqueueMapBuffer(queue, mem, CL_BLOCKING, flags, 0, size, 0, null(), null_mut())
            )
        }?;
        self.mapping.store(address.as_ptr().cast(), Ordering::Release);
        Ok(address.cast())
    }

    /// Ends the mapping, if there is one, and waits until every queue sees the CPU's writes.
    pub(crate) fn unmap(&self) -> Result<()> {
        let address = self.mapping();
        if address.is_null() {
            return Ok(());
        }
        let (queue, mem) = (&self.context.internal_queue, self.raw());
        // SAFETY: `map` returned this address, and it has not been unmapped since.
        let unmap = unsafe { enqueue!(queue, clEnqueueUnmapMemObject(mem, address.cast())) }?;
        self.mapping.store(null_mut(), Ordering::Release);
        // Any other kind of error would tell the caller that the mapping is still valid.
        unmap.wait().map_err(|error| {
            Error::new(
                ErrorKind::DeviceLost,
                format!("the driver failed to unmap a buffer: {error}"),
            )
        })
    }
}

impl Drop for MemObject {
    fn drop(&mut self) {
        if let Err(error) = self.unmap() {
            tracing::debug!(%error, "an OpenCL buffer was not unmapped");
        }
    }
}
