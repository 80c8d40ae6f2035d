//! Copy and fill as kernels, for what the driver's commands refuse.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::null;

use hal::{Error, Result, Rows};
use opencl3::kernel::CL_KERNEL_WORK_GROUP_SIZE;

use crate::buffer::{BufferOffset, DeviceBuffer};
use crate::command::{Command, enqueue};
use crate::context::Context;
use crate::driver::{call, create, query};
use crate::handle::{ClKernel, ClQueue, Handle};

/// The bytes that one work-item handles.
const BYTES_PER_ITEM: usize = 16;

/// Work-items in a group. It is fixed because some drivers compile a kernel anew for each size.
const GROUP_SIZE: usize = 64;

/// Enqueues a copy of `rows`. It is unsupported if kernels may not read the source.
///
/// # Safety
///
/// The [terms of use](hal::Memcpy#terms-of-use), and everything belongs to `context`.
pub(crate) unsafe fn copy(
    context: &Context,
    queue: &Handle<ClQueue>,
    dst: BufferOffset<'_>,
    src: BufferOffset<'_>,
    rows: Rows,
) -> Result<Command> {
    if src.buffer.restrictions.no_kernel_reads {
        return Err(Error::unsupported("a kernel may not read a CL_MEM_WRITE_ONLY buffer"));
    }
    let mut launch = Launch::new(context, c"copy")?;
    // SAFETY: these are the kernel's parameters, and it touches only the rows.
    unsafe {
        for (end, pitch) in [(dst, rows.dst_pitch), (src, rows.src_pitch)] {
            launch
                .push_arg(end.buffer.raw())?
                .push_arg(end.offset as u64)?
                .push_arg(pitch as u64)?;
        }
        launch.push_arg(rows.width as u64)?.run(queue, rows.width, rows.height)
    }
}

/// Enqueues a fill. It is unsupported unless the pattern's length divides 16.
///
/// # Safety
///
/// As for [`copy`].
pub(crate) unsafe fn fill(
    context: &Context,
    queue: &Handle<ClQueue>,
    dst: &DeviceBuffer,
    range: Range<usize>,
    pattern: &[u8],
) -> Result<Command> {
    if !BYTES_PER_ITEM.is_multiple_of(pattern.len()) {
        return Err(Error::unsupported("the fill kernel takes patterns of 1, 2, 4, 8 or 16 bytes"));
    }
    let pattern: [u8; BYTES_PER_ITEM] = std::array::from_fn(|index| pattern[index % pattern.len()]);
    let mut launch = Launch::new(context, c"fill")?;
    // SAFETY: these are the kernel's parameters, and it touches only the range.
    unsafe {
        launch.push_arg(dst.raw())?.push_arg(range.start as u64)?.push_arg(range.len() as u64)?;
        launch.push_arg(pattern)?.run(queue, range.len(), 1)
    }
}

/// A kernel object for one launch. A shared one would need a lock, and on some drivers it would
/// retain the buffers of its last launch.
struct Launch<'a> {
    context: &'a Context,
    kernel: Handle<ClKernel>,
    arg_count: u32,
}

impl<'a> Launch<'a> {
    fn new(context: &'a Context, name: &CStr) -> Result<Self> {
        let (driver, program) = (context.driver(), context.program()?);
        // SAFETY: the program is built, and the new reference is ours.
        let kernel = unsafe {
            Handle::new(driver, create!(driver, clCreateKernel(program.raw(), name.as_ptr()))?)
        };
        Ok(Self { context, kernel, arg_count: 0 })
    }

    /// # Safety
    ///
    /// `value` has the type of the next parameter.
    unsafe fn push_arg<T: Copy>(&mut self, value: T) -> Result<&mut Self> {
        let (kernel, value) = (&self.kernel, (&raw const value).cast());
        // SAFETY: the driver copies the value, whose size this is.
        unsafe {
            call!(
                kernel.driver,
                clSetKernelArg(kernel.raw(), self.arg_count, size_of::<T>(), value)
            )
        }?;
        self.arg_count += 1;
        Ok(self)
    }

    /// # Safety
    ///
    /// The arguments describe `height` rows of `width` bytes that the kernel may touch.
    unsafe fn run(&self, queue: &Handle<ClQueue>, width: usize, height: usize) -> Result<Command> {
        let (kernel, device) = (self.kernel.raw(), self.context.adapter.device);
        // SAFETY: the kernel was built for this device, and work-items past the width do nothing.
        unsafe {
            let max_group_size: usize = query!(
                queue.driver,
                clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_WORK_GROUP_SIZE)
            )?;
            let group = [max_group_size.clamp(1, GROUP_SIZE), 1];
            let global_size = [width.div_ceil(BYTES_PER_ITEM).next_multiple_of(group[0]), height];
            enqueue!(
                queue,
                clEnqueueNDRangeKernel(kernel, 2, null(), global_size.as_ptr(), group.as_ptr())
            )
        }
    }
}
