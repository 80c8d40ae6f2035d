//! Loading the driver, its entry points, and its error codes.
//!
//! The types are cudarc's, but the table is ours: cudarc panics on a missing symbol, and returns
//! codes as an enum in which a newer driver's code is undefined behaviour. Only types that every
//! one of cudarc's version features defines are named, since the application picks the feature.

use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction,
    CUmem_advise, CUmemAccessDesc, CUmemAllocationGranularity_flags, CUmemGenericAllocationHandle,
    CUmodule, CUstream,
};
use hal::{Error, ErrorKind, Result};
use libloading::Library;

use crate::abi::{AllocationProperties, MemcpyAttributes};

const LIBRARY_VARIABLE: &str = "MEMHAL_CUDA_LIBRARY";
const LIBRARY_NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

/// The codes that this backend tells apart.
pub(crate) mod code {
    use std::ffi::c_int;

    pub(crate) const SUCCESS: c_int = 0;
    pub(crate) const INVALID_VALUE: c_int = 1;
    pub(crate) const OUT_OF_MEMORY: c_int = 2;
    pub(crate) const STUB_LIBRARY: c_int = 34;
    pub(crate) const NO_DEVICE: c_int = 100;
    pub(crate) const NOT_READY: c_int = 600;
    pub(crate) const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;
    pub(crate) const ALREADY_REGISTERED: c_int = 712;
    pub(crate) const NOT_SUPPORTED: c_int = 801;
    pub(crate) const UNKNOWN: c_int = 999;

    /// Whether the context runs no more work: the driver has shut down, somebody destroyed the
    /// context, or the error is one of the sticky ones.
    pub(crate) fn is_fatal(code: c_int) -> bool {
        matches!(code, 4 | 214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

/// What a call returned.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Status {
    call: &'static str,
    pub(crate) code: c_int,
}

impl Status {
    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.code == code::SUCCESS { Ok(()) } else { Err(self.error()) }
    }

    /// The result of a query: false for `NOT_READY`.
    pub(crate) fn is_ready(self) -> Result<bool> {
        if self.code == code::NOT_READY { Ok(false) } else { self.check().map(|()| true) }
    }

    /// An error that says `message` in place of the driver's own words.
    pub(crate) fn explain(self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error::new(kind, message.into()).with_call(self.call, self.code)
    }

    /// Logs a failure, for destructors, which cannot return one.
    #[inline]
    pub(crate) fn log(self) {
        if self.code != code::SUCCESS {
            self.warn();
        }
    }

    #[cold]
    fn warn(self) {
        if !code::is_fatal(self.code) {
            tracing::warn!(call = self.call, code = self.code, "the CUDA driver refused a release");
        }
    }

    #[cold]
    fn error(self) -> Error {
        let kind = match self.code {
            code::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            code::NOT_SUPPORTED => ErrorKind::Unsupported,
            fatal if code::is_fatal(fatal) => ErrorKind::DeviceLost,
            _ => ErrorKind::Driver,
        };
        self.explain(kind, self.description())
    }

    fn description(self) -> String {
        let mut text = std::ptr::null();
        if let Some(Ok(driver)) = DRIVER.get() {
            // SAFETY: it takes any code, and writes one pointer.
            let _ = unsafe { driver.cuGetErrorString(self.code, &mut text) };
        }
        if text.is_null() {
            return "the CUDA driver refused".into();
        }
        // SAFETY: the driver gave a static C string.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    }
}

/// Declares the table, and a method for each entry. An entry takes the first of its symbols that
/// the library has. Calling an optional one that is absent answers `NOT_SUPPORTED`.
macro_rules! entry_points {
    ($($need:ident $name:ident $(= $($symbol:literal)|+)? ($($arg:ident: $type:ty),*);)*) => {
        /// The loaded driver, which stays for the life of the process.
        #[allow(non_snake_case)]
        #[cfg_attr(not(unix), allow(dead_code, reason = "only Unix has descriptors to share"))]
        pub(crate) struct Driver {
            $(pub(crate) $name: Option<unsafe extern "system" fn($($type),*) -> c_int>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        #[cfg_attr(not(unix), allow(dead_code, reason = "only Unix has descriptors to share"))]
        impl Driver {
            /// The table, or the first required entry point that `library` lacks.
            fn resolve(library: &Library) -> Result<Self, &'static str> {
                Ok(Self {$($name: {
                    let symbols = entry_points!(@symbols $name $($($symbol)+)?);
                    // SAFETY: the field's type is the prototype of each of these symbols.
                    let entry = symbols.iter().find_map(|&name| unsafe { library.get(name) }.ok());
                    if entry.is_none() && entry_points!(@$need) {
                        return Err(symbols[0]);
                    }
                    entry.map(|entry| *entry)
                },)*})
            }

            $(#[inline]
            pub(crate) unsafe fn $name(&self, $($arg: $type),*) -> Status {
                // SAFETY: the caller keeps the driver's terms for this call.
                let code = self.$name.map_or(code::NOT_SUPPORTED, |call| unsafe { call($($arg),*) });
                Status { call: stringify!($name), code }
            })*
        }
    };
    (@symbols $name:ident) => { [stringify!($name)] };
    (@symbols $name:ident $($symbol:literal)+) => { [$($symbol),+] };
    (@required) => { true };
    (@optional) => { false };
}

entry_points! {
    required cuInit(flags: c_uint);
    required cuDriverGetVersion(version: *mut c_int);
    optional cuGetErrorString(code: c_int, text: *mut *const c_char);

    required cuDeviceGetCount(count: *mut c_int);
    required cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    required cuDeviceGetName(name: *mut c_char, capacity: c_int, device: CUdevice);
    required cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice);
    required cuDeviceTotalMem = "cuDeviceTotalMem_v2" (bytes: *mut usize, device: CUdevice);
    // The second form tells the instances of a partitioned GPU apart.
    optional cuDeviceGetUuid = "cuDeviceGetUuid_v2" | "cuDeviceGetUuid" (uuid: *mut [u8; 16], device: CUdevice);
    optional cuDeviceGetPCIBusId(id: *mut c_char, capacity: c_int, device: CUdevice);
    optional cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);

    required cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    required cuDevicePrimaryCtxRelease = "cuDevicePrimaryCtxRelease_v2" | "cuDevicePrimaryCtxRelease"
        (device: CUdevice);
    required cuCtxGetCurrent(context: *mut CUcontext);
    required cuCtxSetCurrent(context: CUcontext);
    optional cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    optional cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    optional cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);

    required cuMemGetInfo = "cuMemGetInfo_v2" (free: *mut usize, total: *mut usize);
    required cuMemAlloc = "cuMemAlloc_v2" (address: *mut CUdeviceptr, size: usize);
    required cuMemFree = "cuMemFree_v2" (address: CUdeviceptr);
    optional cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    required cuMemHostAlloc(address: *mut *mut c_void, size: usize, flags: c_uint);
    required cuMemFreeHost(address: *mut c_void);
    required cuMemHostGetDevicePointer = "cuMemHostGetDevicePointer_v2"
        (address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint);
    optional cuMemHostRegister = "cuMemHostRegister_v2" (host: *mut c_void, size: usize, flags: c_uint);
    optional cuMemHostUnregister(host: *mut c_void);
    optional cuMemAllocManaged(address: *mut CUdeviceptr, size: usize, flags: c_uint);
    optional cuMemAdvise(address: CUdeviceptr, size: usize, advice: CUmem_advise, device: CUdevice);
    optional cuMemPrefetchAsync(address: CUdeviceptr, size: usize, to: CUdevice, stream: CUstream);

    optional cuMemGetAllocationGranularity(
        bytes: *mut usize, of: *const AllocationProperties, which: CUmemAllocationGranularity_flags);
    optional cuMemAddressReserve(
        address: *mut CUdeviceptr, size: usize, alignment: usize, hint: CUdeviceptr, flags: u64);
    optional cuMemAddressFree(address: CUdeviceptr, size: usize);
    optional cuMemCreate(
        memory: *mut CUmemGenericAllocationHandle, size: usize, of: *const AllocationProperties, flags: u64);
    optional cuMemRelease(memory: CUmemGenericAllocationHandle);
    optional cuMemMap(
        address: CUdeviceptr, size: usize, offset: usize, memory: CUmemGenericAllocationHandle, flags: u64);
    optional cuMemUnmap(address: CUdeviceptr, size: usize);
    optional cuMemSetAccess(address: CUdeviceptr, size: usize, who: *const CUmemAccessDesc, count: usize);
    optional cuMemExportToShareableHandle(
        handle: *mut c_int, memory: CUmemGenericAllocationHandle, handle_type: c_uint, flags: u64);
    optional cuMemImportFromShareableHandle(
        memory: *mut CUmemGenericAllocationHandle, handle: *mut c_void, handle_type: c_uint);

    required cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    optional cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    required cuStreamDestroy = "cuStreamDestroy_v2" (stream: CUstream);
    required cuStreamQuery(stream: CUstream);
    required cuStreamSynchronize(stream: CUstream);
    required cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    optional cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    optional cuLaunchHostFunc(
        stream: CUstream, function: unsafe extern "system" fn(*mut c_void), data: *mut c_void);

    required cuEventCreate(event: *mut CUevent, flags: c_uint);
    required cuEventDestroy = "cuEventDestroy_v2" (event: CUevent);
    required cuEventRecord(event: CUevent, stream: CUstream);
    required cuEventQuery(event: CUevent);
    required cuEventSynchronize(event: CUevent);
    required cuEventElapsedTime = "cuEventElapsedTime" | "cuEventElapsedTime_v2"
        (milliseconds: *mut f32, start: CUevent, end: CUevent);

    required cuMemcpyAsync(dst: CUdeviceptr, src: CUdeviceptr, size: usize, stream: CUstream);
    required cuMemcpy2DAsync = "cuMemcpy2DAsync_v2" (copy: *const CUDA_MEMCPY2D, stream: CUstream);
    // CUDA 12.8 has the first form. CUDA 13 drops a parameter, under a new symbol.
    optional cuMemcpyBatchAsync(
        dsts: *mut CUdeviceptr, srcs: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut MemcpyAttributes, starts: *mut usize, attribute_count: usize,
        failed: *mut usize, stream: CUstream);
    optional cuMemcpyBatchAsync_v2(
        dsts: *mut CUdeviceptr, srcs: *mut CUdeviceptr, sizes: *mut usize, count: usize,
        attributes: *mut MemcpyAttributes, starts: *mut usize, attribute_count: usize, stream: CUstream);
    required cuMemsetD8Async(dst: CUdeviceptr, value: u8, count: usize, stream: CUstream);
    required cuMemsetD32Async(dst: CUdeviceptr, value: u32, count: usize, stream: CUstream);

    optional cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    optional cuModuleUnload(module: CUmodule);
    optional cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    optional cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void);
}

static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();

impl Driver {
    /// The driver, loaded and initialised.
    pub(crate) fn get() -> Result<&'static Self> {
        let driver = DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)?;
        // SAFETY: it takes no pointer, and may be repeated.
        let status = unsafe { driver.cuInit(0) };
        let reason = match status.code {
            code::SUCCESS => return Ok(driver),
            code::NO_DEVICE => NO_DEVICE.into(),
            code::STUB_LIBRARY => {
                "the CUDA library is the toolkit's link stub; install the NVIDIA \
                driver, and take the stubs folder off the library path"
                    .into()
            }
            _ => format!("the CUDA driver does not start: {}", status.description()),
        };
        Err(status.explain(ErrorKind::Unavailable, reason))
    }

    /// The number of devices: at least one.
    pub(crate) fn device_count(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        unsafe { self.cuDeviceGetCount(&mut count) }.check()?;
        if count > 0 { Ok(count) } else { Err(Error::new(ErrorKind::Unavailable, NO_DEVICE)) }
    }

    fn load() -> Result<Self> {
        let (name, library) = open_library()?;
        let driver = Self::resolve(&library);
        // The driver starts threads of its own, so it is never unloaded.
        std::mem::forget(library);
        let name = name.display();
        tracing::debug!(%name, "loaded the CUDA driver");
        driver.map_err(|symbol| {
            let reason = format!("{name} lacks {symbol}; install a driver for CUDA 10.2 or later");
            Error::new(ErrorKind::Unavailable, reason)
        })
    }
}

const NO_DEVICE: &str =
    "the CUDA driver finds no device; check nvidia-smi and CUDA_VISIBLE_DEVICES";

fn open_library() -> Result<(OsString, Library)> {
    let open = |name: OsString| {
        // SAFETY: loading runs the library's initialisers, which we trust as we do its calls.
        unsafe { Library::new(&name) }.map(|library| (name, library))
    };
    let (opened, advice) = match std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty())
    {
        Some(path) => (open(path), "correct or unset"),
        None => {
            let others = || LIBRARY_NAMES[1..].iter().find_map(|name| open(name.into()).ok());
            let opened = open(LIBRARY_NAMES[0].into()).or_else(|first| others().ok_or(first));
            (opened, "install the NVIDIA driver, or put its library's path in")
        }
    };
    opened.map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        let reason =
            format!("the CUDA driver does not load ({cause}); {advice} {LIBRARY_VARIABLE}");
        Error::new(ErrorKind::Unavailable, reason)
    })
}
