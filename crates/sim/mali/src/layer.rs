//! The layer's place between the loader and the driver.

use std::ffi::c_void;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::cl_layer::{CL_LAYER_API_VERSION, CL_LAYER_API_VERSION_100};
use opencl_sys::{CL_INVALID_VALUE, CL_SUCCESS, cl_int};

use crate::{buffer, command, external, identity, kernel, map, transfer};

/// A value, or an OpenCL error code.
pub(crate) type Result<T = ()> = std::result::Result<T, cl_int>;

pub(crate) struct Table(pub(crate) cl_icd_dispatch);

// SAFETY: it holds only the addresses of functions.
unsafe impl Send for Table {}
// SAFETY: it never changes.
unsafe impl Sync for Table {}

static BELOW: OnceLock<Table> = OnceLock::new();

/// The process that loaded the layer.
static OWNER: OnceLock<u32> = OnceLock::new();

/// The driver's functions, which a forked child must not call.
pub(crate) fn driver() -> Option<&'static Table> {
    if OWNER.get().is_some_and(|&owner| owner != std::process::id()) {
        violation("a forked child called the driver");
    }
    BELOW.get()
}

/// Calls the driver below the layer.
macro_rules! below {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::layer::driver().and_then(|table| table.0.$function) {
            Some(function) => function($($argument),*),
            None => $crate::layer::violation(concat!("the loader has no ", stringify!($function))),
        }
    };
}

pub(crate) use below;

/// Ends the process for something that a real driver would let corrupt memory.
pub(crate) fn violation(what: impl Display) -> ! {
    eprintln!("simulated Mali: {what}");
    std::process::abort()
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn require(condition: bool, otherwise: cl_int) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

pub(crate) fn check(status: cl_int) -> Result {
    require(status == CL_SUCCESS, status)
}

/// Runs the body of an entry point that returns its status.
pub(crate) fn status(body: impl FnOnce() -> Result) -> cl_int {
    body().err().unwrap_or(CL_SUCCESS)
}

/// Runs the body of an entry point that returns a pointer, and puts its status in `status`.
pub(crate) fn pointer(
    status: Option<&mut cl_int>,
    body: impl FnOnce() -> Result<*mut c_void>,
) -> *mut c_void {
    let result = body();
    if let Some(status) = status {
        *status = result.err().unwrap_or(CL_SUCCESS);
    }
    result.unwrap_or_default()
}

/// Answers a `clGet…Info` call.
///
/// # Safety
///
/// `value` is null or has `room` bytes, and `needed` is null or writable.
pub(crate) unsafe fn answer(
    bytes: &[u8],
    room: usize,
    value: *mut c_void,
    needed: *mut usize,
) -> cl_int {
    if !value.is_null() && room < bytes.len() {
        return CL_INVALID_VALUE;
    }
    // SAFETY: each place is checked for null, and the room was checked above.
    unsafe {
        if !value.is_null() {
            value.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        }
        if !needed.is_null() {
            needed.write(bytes.len());
        }
    }
    CL_SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clGetLayerInfo(
    name: u32,
    room: usize,
    value: *mut c_void,
    needed: *mut usize,
) -> cl_int {
    if name != CL_LAYER_API_VERSION {
        return CL_INVALID_VALUE;
    }
    // SAFETY: the places are the loader's.
    unsafe { answer(&CL_LAYER_API_VERSION_100.to_ne_bytes(), room, value, needed) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clInitLayer(
    entries: u32,
    below: *const cl_icd_dispatch,
    entries_out: &mut u32,
    table_out: &mut *const cl_icd_dispatch,
) -> cl_int {
    static OWN: OnceLock<Table> = OnceLock::new();

    let entries = (entries as usize).min(size_of::<cl_icd_dispatch>() / size_of::<usize>());
    // SAFETY: a table of null entries is valid, and the loader's has at least this many.
    let below = unsafe {
        let mut table: cl_icd_dispatch = std::mem::zeroed();
        (&raw mut table).cast::<usize>().copy_from(below.cast(), entries);
        table
    };
    BELOW.get_or_init(|| Table(below));
    OWNER.get_or_init(std::process::id);

    let own = cl_icd_dispatch {
        clGetPlatformInfo: Some(identity::platform_info),
        clGetDeviceIDs: Some(identity::devices),
        clGetDeviceInfo: Some(identity::device_info),
        clGetExtensionFunctionAddressForPlatform: Some(identity::extension),
        clCreateBuffer: Some(buffer::create),
        clCreateBufferWithProperties: Some(external::create),
        clCreateSubBuffer: Some(buffer::create_part),
        clReleaseMemObject: Some(buffer::release),
        clSetMemObjectDestructorCallback: Some(buffer::on_destruction),
        clEnqueueMapBuffer: Some(map::map),
        clEnqueueUnmapMemObject: Some(map::unmap),
        clEnqueueReadBuffer: Some(transfer::read),
        clEnqueueWriteBuffer: Some(transfer::write),
        clEnqueueCopyBuffer: Some(transfer::copy),
        clEnqueueFillBuffer: Some(transfer::fill),
        clEnqueueReadBufferRect: Some(transfer::read_rect),
        clEnqueueWriteBufferRect: Some(transfer::write_rect),
        clEnqueueCopyBufferRect: Some(transfer::copy_rect),
        clCreateKernel: Some(kernel::create),
        clSetKernelArg: Some(kernel::set_argument),
        clEnqueueNDRangeKernel: Some(kernel::launch),
        clEnqueueMarkerWithWaitList: Some(command::marker),
        clFinish: Some(command::finish),
        clGetEventInfo: Some(command::event_info),
        clWaitForEvents: Some(command::wait),
        ..below
    };
    *entries_out = entries as u32;
    *table_out = &OWN.get_or_init(|| Table(own)).0;
    CL_SUCCESS
}
