//! Building the program of `kernels.cl`.

use std::ptr::null_mut;

use hal::Result;
use opencl3::program::CL_PROGRAM_BUILD_LOG;
use opencl3::types::cl_device_id;

use crate::driver::{call, create, query};
use crate::handle::{ClContext, ClProgram, Handle};

const SOURCE: &str = include_str!("kernels.cl");

/// # Safety
///
/// `device` is one of the context's.
pub(crate) unsafe fn build(
    context: &Handle<ClContext>,
    device: cl_device_id,
) -> Result<Handle<ClProgram>> {
    let driver = context.driver;
    let (mut text, length) = (SOURCE.as_ptr().cast(), SOURCE.len());
    // SAFETY: there is one source of that length, the device is the context's, and the new
    // reference is ours.
    unsafe {
        let raw = create!(driver, clCreateProgramWithSource(context.raw(), 1, &mut text, &length))?;
        let program = Handle::new(driver, raw);
        let raw = program.raw();
        call!(driver, clBuildProgram(raw, 1, &device, c"".as_ptr(), None, null_mut()))
            .inspect_err(|_| {
                let log: Result<String> =
                    query!(driver, clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG));
                tracing::warn!(?log, "the copy kernels did not build");
            })?;
        Ok(program)
    }
}
