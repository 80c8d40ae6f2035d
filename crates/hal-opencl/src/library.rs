//! Finding an OpenCL library, and loading its functions.
//!
//! The table of functions is this crate's own. opencl3's wrappers use one table for the process,
//! which knows neither Android's libraries nor Mali's, and they panic when a release fails.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, OsString, c_char, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;

use cl3::ext::cl_function_types::*;
use hal::Error;
use libloading::Library;

/// The variable that names the only library to load.
pub(crate) const LIBRARY_VARIABLE: &str = "MEMHAL_OPENCL_LIBRARY";

const NAMES: &[&str] = if cfg!(windows) {
    &["OpenCL.dll"]
} else if cfg!(target_os = "macos") {
    &["/System/Library/Frameworks/OpenCL.framework/OpenCL"]
} else if cfg!(target_os = "android") {
    &[
        "libOpenCL.so",
        "libOpenCL-pixel.so",
        "libOpenCL-car.so",
        "libGLES_mali.so",
        "libmali.so",
        "/vendor/lib64/libOpenCL.so",
        "/system/vendor/lib64/libOpenCL.so",
        "/vendor/lib64/egl/libGLES_mali.so",
        "/system/vendor/lib64/egl/libGLES_mali.so",
        // For a 32-bit process, which cannot load the libraries in `lib64`.
        "/vendor/lib/libOpenCL.so",
        "/system/vendor/lib/libOpenCL.so",
        "/vendor/lib/egl/libGLES_mali.so",
        "/system/vendor/lib/egl/libGLES_mali.so",
    ]
} else {
    &["libOpenCL.so.1", "libOpenCL.so", "libmali.so.1", "libmali.so", "libMaliOpenCL.so.1"]
};

/// The application's choice, which is settled by the first search.
static CHOSEN: OnceLock<Option<OsString>> = OnceLock::new();

/// Names the only OpenCL library to load, whatever the environment says. An Android app has no environment to set.
///
/// # Errors
///
/// [`InvalidArgument`](hal::ErrorKind::InvalidArgument) if another has been named, or devices have been looked for already.
///
/// # Safety
///
/// `name` is the name or path of an OpenCL library, since it will be loaded and called as one.
pub unsafe fn set_library(name: impl AsRef<OsStr>) -> hal::Result<()> {
    let name = name.as_ref();
    if CHOSEN.get_or_init(|| Some(name.into())).as_deref() == Some(name) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "cannot use {} for OpenCL: the library has been chosen; name it before any device is listed or opened",
        name.display()
    )))
}

/// The libraries to try, in order.
pub(crate) fn candidates() -> Vec<OsString> {
    if let Some(name) = CHOSEN.get_or_init(|| None) {
        return vec![name.clone()];
    }
    if let Some(path) = std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return vec![path];
    }
    // An application's kernels must run in the same library, and opencl3 tries these paths first.
    let shared = std::env::var("OPENCL_DYLIB_PATH").unwrap_or_default();
    let shared = shared.split(';').filter(|path| !path.is_empty());
    shared.chain(NAMES.iter().copied()).map(OsString::from).collect()
}

/// `clImportMemoryARM`, if there is one.
pub(crate) type ImportMemoryArm = Option<
    unsafe extern "C" fn(
        *mut c_void,
        u64,
        *const isize,
        *mut c_void,
        usize,
        *mut i32,
    ) -> *mut c_void,
>;

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        /// The functions that this crate calls. Each is `None` if the library lacks it.
        #[allow(non_snake_case, reason = "these are OpenCL's names")]
        pub(crate) struct Functions {
            $(pub(crate) $name: $type,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// `find` gives the address of the OpenCL function with that name, valid for good.
            unsafe fn resolve(find: impl Fn(&CStr) -> Option<NonNull<c_void>>) -> Self {
                Self {$(
                    $name: {
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        let address = CStr::from_bytes_with_nul(name).ok().and_then(&find);
                        // SAFETY: the type is an optional pointer to the function of this name.
                        unsafe { std::mem::transmute::<Option<NonNull<c_void>>, $type>(address) }
                    },
                )*}
            }
        }
    };
}

functions! {
    clBuildProgram: clBuildProgram_t,
    clCreateBuffer: clCreateBuffer_t,
    clCreateBufferWithProperties: clCreateBufferWithProperties_t,
    clCreateCommandQueue: clCreateCommandQueue_t,
    clCreateContext: clCreateContext_t,
    clCreateKernel: clCreateKernel_t,
    clCreateProgramWithSource: clCreateProgramWithSource_t,
    clEnqueueBarrierWithWaitList: clEnqueueBarrierWithWaitList_t,
    clEnqueueCopyBuffer: clEnqueueCopyBuffer_t,
    clEnqueueCopyBufferRect: clEnqueueCopyBufferRect_t,
    clEnqueueFillBuffer: clEnqueueFillBuffer_t,
    clEnqueueMapBuffer: clEnqueueMapBuffer_t,
    clEnqueueMarkerWithWaitList: clEnqueueMarkerWithWaitList_t,
    clEnqueueNDRangeKernel: clEnqueueNDRangeKernel_t,
    clEnqueueReadBuffer: clEnqueueReadBuffer_t,
    clEnqueueReadBufferRect: clEnqueueReadBufferRect_t,
    clEnqueueUnmapMemObject: clEnqueueUnmapMemObject_t,
    clEnqueueWriteBuffer: clEnqueueWriteBuffer_t,
    clEnqueueWriteBufferRect: clEnqueueWriteBufferRect_t,
    clFinish: clFinish_t,
    clFlush: clFlush_t,
    clGetCommandQueueInfo: clGetCommandQueueInfo_t,
    clGetContextInfo: clGetContextInfo_t,
    clGetDeviceIDs: clGetDeviceIDs_t,
    clGetDeviceInfo: clGetDeviceInfo_t,
    clGetEventInfo: clGetEventInfo_t,
    clGetEventProfilingInfo: clGetEventProfilingInfo_t,
    clGetExtensionFunctionAddressForPlatform: clGetExtensionFunctionAddressForPlatform_t,
    clGetKernelWorkGroupInfo: clGetKernelWorkGroupInfo_t,
    clGetMemObjectInfo: clGetMemObjectInfo_t,
    clGetPlatformIDs: clGetPlatformIDs_t,
    clGetPlatformInfo: clGetPlatformInfo_t,
    clGetProgramBuildInfo: clGetProgramBuildInfo_t,
    clImportMemoryARM: ImportMemoryArm,
    clReleaseCommandQueue: clReleaseCommandQueue_t,
    clReleaseContext: clReleaseContext_t,
    clReleaseEvent: clReleaseEvent_t,
    clReleaseKernel: clReleaseKernel_t,
    clReleaseMemObject: clReleaseMemObject_t,
    clReleaseProgram: clReleaseProgram_t,
    clRetainCommandQueue: clRetainCommandQueue_t,
    clRetainContext: clRetainContext_t,
    clRetainMemObject: clRetainMemObject_t,
    clSetKernelArg: clSetKernelArg_t,
    clSetMemObjectDestructorCallback: clSetMemObjectDestructorCallback_t,
    clWaitForEvents: clWaitForEvents_t,
}

/// Loads a library, or returns the dynamic linker's message. It is never unloaded: drivers leave
/// threads and exit handlers behind.
pub(crate) fn load(name: &OsStr) -> Result<&'static Functions, String> {
    type Enable = unsafe extern "C" fn();
    type LoadPointer = unsafe extern "C" fn(*const c_char) -> *mut c_void;

    // SAFETY: a library with such a name, or one that the user named, is an OpenCL library.
    let library = unsafe { Library::new(name) }
        .map_err(|error| error.source().unwrap_or(&error).to_string())?;
    let library: &'static Library = Box::leak(Box::new(library));

    // SAFETY: these symbols have these types in any OpenCL library, which stays loaded.
    let functions = unsafe {
        // The library of a Pixel phone exports these two functions in place of OpenCL's own.
        let enable = library.get::<Enable>(c"enableOpenCL");
        let load_pointer = library.get::<LoadPointer>(c"loadOpenCLPointer");
        if let (Ok(enable), Ok(load_pointer)) = (enable, load_pointer) {
            enable();
            Functions::resolve(|name| NonNull::new(load_pointer(name.as_ptr())))
        } else {
            Functions::resolve(|name| NonNull::new(*library.get::<*mut c_void>(name).ok()?))
        }
    };
    Ok(Box::leak(Box::new(functions)))
}
