//! The OpenCL backend of `memhal`, for any driver of OpenCL 1.2 or later.
//!
//! | The contract | In OpenCL |
//! |---|---|
//! | [`Kind::Device`](hal::Kind::Device) | A plain buffer |
//! | [`Kind::Pinned`](hal::Kind::Pinned) | A `CL_MEM_ALLOC_HOST_PTR` buffer that stays mapped, and is the host end of reads and writes |
//! | [`Kind::Mapped`](hal::Kind::Mapped) | A `CL_MEM_ALLOC_HOST_PTR` buffer, mapped only while the CPU has it |
//! | [`attach`](hal::Allocator::attach) | `clImportMemoryARM`, of host memory or a dma-buf; or else `cl_khr_external_memory_dma_buf` |
//! | `import` | `cl_khr_external_memory_opaque_fd` |
//! | A queue | An in-order command queue |
//!
//! The driver is loaded on first use: from the path in `MEMHAL_OPENCL_LIBRARY` if that is set, and
//! otherwise from the first of the usual, Android and Mali names that has a device.
//!
//! ```
//! match hal_opencl::devices() {
//!     Ok(devices) => devices.iter().for_each(|device| println!("{}: {}", device.id, device.name)),
//!     Err(reason) => println!("no OpenCL: {reason}"),
//! }
//! ```

mod adopt;
mod buffer;
mod command;
mod context;
mod copy;
mod device;
mod discovery;
mod driver;
mod event;
mod external;
mod handle;
mod import;
mod kernels;
mod library;
mod memcpy;
mod memory;
mod pinned;
mod program;
mod staging;

use std::ffi::{OsStr, c_void};

use hal::{Allocator, DeviceInfo, Error, ErrorKind, Result};

use crate::context::Context;
use crate::device::Device;
pub use crate::library::set_library;

/// Lists the devices of every platform, in the order of their ordinals, without making a context.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`] says why there is none.
pub fn devices() -> Result<Vec<DeviceInfo>> {
    Ok(discovery::adapters()?.iter().map(|adapter| adapter.info.clone()).collect())
}

/// Opens a device in a context of its own.
///
/// # Errors
///
/// [`ErrorKind::Unavailable`] if there is no such device, or the driver's error if it cannot make
/// the context.
pub fn open(ordinal: usize) -> Result<Box<dyn Allocator>> {
    let adapters = discovery::adapters()?;
    let adapter = adapters.get(ordinal).ok_or_else(|| {
        let last = adapters.len().saturating_sub(1);
        let message = format!("there is no opencl:{ordinal}: the last device is opencl:{last}");
        Error::new(ErrorKind::Unavailable, message)
    })?;
    Ok(Box::new(Device::new(Context::create(adapter.clone())?)))
}

/// Opens `device`, a `cl_device_id`, in the application's own `cl_context`, which it retains.
///
/// # Errors
///
/// [`ErrorKind::InvalidArgument`] if a handle is null, or the device is not one of the context's.
/// [`ErrorKind::Unsupported`] if the device is older than OpenCL 1.2.
///
/// # Safety
///
/// `context` is null or a live context, made by the library that this crate loads.
pub unsafe fn from_context(
    context: *mut c_void,
    device: *mut c_void,
) -> Result<Box<dyn Allocator>> {
    // SAFETY: the terms are the caller's.
    let context = unsafe { Context::adopt(context, device) }
        .map_err(|error| error.context("cannot use this OpenCL context"))?;
    Ok(Box::new(Device::new(context)))
}

/// Returns the `cl_device_id` of `device`, or `None` if it is of another backend.
pub fn device_id(device: &dyn Allocator) -> Option<*mut c_void> {
    device.downcast_ref::<Device>().map(|device| device.context.adapter.device)
}

/// Returns the name or path by which the OpenCL library was loaded.
///
/// Code that shares handles with memhal must call the same library.
///
/// # Errors
///
/// As for [`devices`].
pub fn library() -> Result<&'static OsStr> {
    Ok(discovery::driver()?.library)
}

/// Runs your own OpenCL `calls` while memhal's threads stay out of a driver that is not thread-safe.
///
/// Only Oclgrind needs it. `calls` must not use memhal, or it may deadlock.
pub fn exclusively<R>(calls: impl FnOnce() -> R) -> R {
    let _driver_lock = driver::DriverLock::acquire();
    calls()
}
