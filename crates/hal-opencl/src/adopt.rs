//! Finding out what an application's `cl_mem` is, before it is used as a buffer.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use hal::{BufferFlags, Error, Result};
use opencl3::error_codes::CL_INVALID_OPERATION;
use opencl3::memory as cl;
use opencl3::types::{cl_mem, cl_mem_flags};

use crate::buffer::{DeviceBuffer, Restrictions};
use crate::command::enqueue;
use crate::context::Context;
use crate::driver::{call, query};
use crate::handle::Handle;
use crate::memory::MemObject;

const HOST_RESTRICTED: cl_mem_flags =
    cl::CL_MEM_HOST_NO_ACCESS | cl::CL_MEM_HOST_READ_ONLY | cl::CL_MEM_HOST_WRITE_ONLY;

/// Flags that `clImportMemoryARM` refuses.
const NEVER_IMPORTED: cl_mem_flags = cl::CL_MEM_ALLOC_HOST_PTR | cl::CL_MEM_COPY_HOST_PTR;

/// Retains the first `size` bytes of an application's buffer.
///
/// # Safety
///
/// `raw` is null, or a live memory object of the loaded library that no work is using.
pub(crate) unsafe fn adopt(
    context: &Arc<Context>,
    raw: cl_mem,
    size: usize,
) -> Result<DeviceBuffer> {
    let driver = context.driver();
    let handle = NonNull::new(raw).ok_or_else(|| Error::invalid("it is null"))?;
    // SAFETY: the object is live.
    let (owner, object_type, length, cl_flags): (*mut c_void, u32, usize, cl_mem_flags) = unsafe {
        (
            query!(driver, clGetMemObjectInfo(raw, cl::CL_MEM_CONTEXT))?,
            query!(driver, clGetMemObjectInfo(raw, cl::CL_MEM_TYPE))?,
            query!(driver, clGetMemObjectInfo(raw, cl::CL_MEM_SIZE))?,
            query!(driver, clGetMemObjectInfo(raw, cl::CL_MEM_FLAGS))?,
        )
    };
    if owner != context.raw() {
        return Err(Error::invalid("it belongs to another context than the device's"));
    }
    if object_type != cl::CL_MEM_OBJECT_BUFFER {
        return Err(Error::invalid(
            "it is an image or a pipe, not a buffer; adopt the buffer that the image was made \
             from, or copy it to one with clEnqueueCopyImageToBuffer",
        ));
    }
    if length < size {
        return Err(Error::invalid(format!("it has {length} bytes, not {size}")));
    }
    // SAFETY: the object is live, and retaining it makes a reference that is ours.
    let memory = unsafe {
        call!(driver, clRetainMemObject(raw))?;
        MemObject::new(context, Handle::new(driver, handle), size)
    };

    // No query tells an Arm import from a plain buffer. Where imports refuse commands, a command
    // tells. Where they do not, any buffer that may be one is treated as one.
    let mut flags = BufferFlags::empty();
    let mut kernels_only = false;
    if let Ok(importer) = &context.adapter.importer
        && cl_flags & NEVER_IMPORTED == 0
    {
        kernels_only = importer.allows_only_kernels && refuses_copy_commands(context, &memory)?;
        flags.set(BufferFlags::INDIVISIBLE, kernels_only || !importer.allows_only_kernels);
    }
    flags.set(BufferFlags::READ_ONLY, cl_flags & cl::CL_MEM_READ_ONLY != 0);

    let no_kernel_reads = cl_flags & cl::CL_MEM_WRITE_ONLY != 0;
    if kernels_only && no_kernel_reads {
        return Err(Error::unsupported(
            "it is an import with CL_MEM_WRITE_ONLY, which neither a command nor a kernel may \
             read; import it with CL_MEM_READ_WRITE",
        ));
    }
    if kernels_only {
        // Built now, so that no queued copy waits for the compiler.
        context.program()?;
    }
    let no_host_transfers = kernels_only || cl_flags & HOST_RESTRICTED != 0;
    let restrictions = Restrictions { kernels_only, no_host_transfers, no_kernel_reads };
    Ok(DeviceBuffer::new(memory, flags, restrictions))
}

/// Tries to copy the first byte to a new buffer.
fn refuses_copy_commands(context: &Arc<Context>, memory: &MemObject) -> Result<bool> {
    let (queue, scratch) = (&context.internal_queue, MemObject::create(context, 0, 1)?);
    // SAFETY: both buffers have a byte, and no other work uses either.
    match unsafe { enqueue!(queue, clEnqueueCopyBuffer(memory.raw(), scratch.raw(), 0, 0, 1)) } {
        Ok(copy) => copy.wait().map(|()| false),
        Err(error) if error.code() == Some(CL_INVALID_OPERATION.into()) => Ok(true),
        Err(error) => Err(error),
    }
}
