//! Sharing a device with your own OpenCL code.
//!
//! [`Device::raw_context`] and [`device_id`] are what a program is built for. Inside
//! [`Stream::launch`](crate::Stream::launch), each buffer is a `cl_mem` and an offset in bytes.
//!
//! ```
//! use std::mem::ManuallyDrop;
//!
//! use opencl3::{command_queue::CommandQueue, context::Context, program::Program};
//! use opencl3::kernel::{ExecuteKernel, Kernel};
//!
//! # let Ok(device) = memhal::Device::open("opencl") else { return Ok(()) };
//! const SOURCE: &str = "kernel void twice(global uchar *buffer, ulong offset) {
//!     ((global uint *)(buffer + offset))[get_global_id(0)] *= 2;
//! }";
//! // The context and the queue are memhal's, so opencl3 must not release them.
//! let id = memhal::opencl::device_id(&device)?;
//! let context = ManuallyDrop::new(Context::new(device.raw_context(), &[id]));
//! let program = Program::create_and_build_from_source(&context, SOURCE, "")?;
//! let kernel = Kernel::create(&program, "twice")?;
//!
//! let mut values = device.upload(&[1u32, 2, 3])?;
//! device.stream()?.launch(|launch| {
//!     let buffer = launch.write(&mut values)?.handle()?;
//!     let queue = ManuallyDrop::new(CommandQueue::new(launch.raw_stream(), 3));
//!     let mut call = ExecuteKernel::new(&kernel);
//!     // SAFETY: these are the kernel's parameters, and it touches only the three elements.
//!     Ok(unsafe {
//!         call.set_arg(&buffer.raw).set_arg(&buffer.byte_offset);
//!         call.set_global_work_size(3).enqueue_nd_range(&queue)
//!     })
//! })??;
//! assert_eq!(values.to_vec()?, [2, 4, 6]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::ffi::c_void;

use hal::{Error, Result};
pub use hal_opencl::{exclusively, library, set_library};

use crate::api::Device;
use crate::sys::fork;

/// Opens `device`, a `cl_device_id`, in a `cl_context` that the application made, and retains it.
///
/// The application's programs then take memhal's buffers, and its own buffers and queues can be
/// passed to [`Device::adopt`] and [`Device::adopt_stream`]. Each call gives a distinct device.
///
/// # Errors
///
/// If no OpenCL library loads, or `device` is not one of the context's.
///
/// # Safety
///
/// `context` is a live context, made by the same OpenCL library that memhal loads.
pub unsafe fn from_context(context: *mut c_void, device: *mut c_void) -> Result<Device> {
    fork::check()?;
    // SAFETY: the terms are the caller's.
    Device::from_backend(unsafe { hal_opencl::from_context(context, device) }?)
}

/// The `cl_device_id` of an OpenCL device.
///
/// # Errors
///
/// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a device of another backend.
pub fn device_id(device: &Device) -> Result<*mut c_void> {
    hal_opencl::device_id(device.raw().backend())
        .ok_or_else(|| Error::invalid(format!("{device} is not an OpenCL device")))
}
