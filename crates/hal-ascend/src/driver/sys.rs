//! ACL's C interface, under the vendor's names.
//!
//! `cargo xtask acl-headers` reads this file, and has a compiler compare each type, constant and
//! function with the vendor's headers.

#![allow(non_camel_case_types, non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_void};

use hal::Result;
use libloading::Library;

use super::status;

pub(crate) type aclError = i32;
pub(crate) type aclrtContext = *mut c_void;
pub(crate) type aclrtStream = *mut c_void;
pub(crate) type aclrtEvent = *mut c_void;
pub(crate) type aclrtDrvMemHandle = *mut c_void;
pub(crate) type aclmdlRI = *mut c_void;
pub(crate) type aclrtHostFunc = unsafe extern "C" fn(args: *mut c_void);
pub(crate) type aclrtExceptionInfoCallback = unsafe extern "C" fn(info: *mut aclrtExceptionInfo);
pub(crate) type aclrtDeviceStateCallback =
    unsafe extern "C" fn(device: i32, state: aclrtDeviceState, args: *mut c_void);
pub(crate) type aclrtDeviceState = u32;
pub(crate) type aclrtRunMode = u32;
pub(crate) type aclrtMemcpyKind = u32;
pub(crate) type aclrtMemMallocPolicy = u32;
pub(crate) type aclrtMemAttr = u32;
pub(crate) type aclrtMemHandleType = u32;
pub(crate) type aclrtMemAllocationType = u32;
pub(crate) type aclrtMemLocationType = u32;
pub(crate) type aclrtMemGranularityOptions = u32;
pub(crate) type aclrtHostRegisterType = u32;
pub(crate) type aclrtEventStatus = u32;
pub(crate) type aclrtEventRecordedStatus = u32;
pub(crate) type aclmdlRICaptureMode = u32;
pub(crate) type aclmdlRICaptureStatus = u32;

/// A failed task, which only ACL can read.
#[repr(C)]
pub(crate) struct aclrtExceptionInfo {
    _opaque: [u8; 0],
}

#[repr(C)]
pub(crate) struct aclrtMemLocation {
    pub(crate) id: u32,
    pub(crate) kind: aclrtMemLocationType,
}

#[repr(C)]
pub(crate) struct aclrtPhysicalMemProp {
    pub(crate) handle_type: aclrtMemHandleType,
    pub(crate) allocation_type: aclrtMemAllocationType,
    pub(crate) attribute: aclrtMemAttr,
    pub(crate) location: aclrtMemLocation,
    pub(crate) reserved: u64,
}

pub(crate) const ACL_DEVICE: aclrtRunMode = 0;
pub(crate) const ACL_HOST: aclrtRunMode = 1;
pub(crate) const ACL_MEMCPY_HOST_TO_HOST: aclrtMemcpyKind = 0;
pub(crate) const ACL_MEMCPY_HOST_TO_DEVICE: aclrtMemcpyKind = 1;
pub(crate) const ACL_MEMCPY_DEVICE_TO_HOST: aclrtMemcpyKind = 2;
pub(crate) const ACL_MEMCPY_DEVICE_TO_DEVICE: aclrtMemcpyKind = 3;
pub(crate) const ACL_MEM_MALLOC_HUGE_FIRST: aclrtMemMallocPolicy = 0;
pub(crate) const ACL_HBM_MEM: aclrtMemAttr = 1;
pub(crate) const ACL_HBM_MEM_HUGE: aclrtMemAttr = 4;
pub(crate) const ACL_MEM_HANDLE_TYPE_NONE: aclrtMemHandleType = 0;
pub(crate) const ACL_MEM_ALLOCATION_TYPE_PINNED: aclrtMemAllocationType = 0;
pub(crate) const ACL_MEM_LOCATION_TYPE_DEVICE: aclrtMemLocationType = 1;
pub(crate) const ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM: aclrtMemGranularityOptions = 0;
pub(crate) const ACL_HOST_REGISTER_MAPPED: aclrtHostRegisterType = 0;
pub(crate) const ACL_HOST_REG_MAPPED: u32 = 0x2;
pub(crate) const ACL_HOST_REG_PINNED: u32 = 0x1000_0000;
pub(crate) const ACL_EVENT_SYNC: u32 = 0x1;
pub(crate) const ACL_EVENT_TIME_LINE: u32 = 0x8;
// The two ways to query an event give opposite numbers.
pub(crate) const ACL_EVENT_STATUS_COMPLETE: aclrtEventStatus = 0;
pub(crate) const ACL_EVENT_RECORDED_STATUS_COMPLETE: aclrtEventRecordedStatus = 1;
pub(crate) const ACL_MODEL_RI_CAPTURE_MODE_RELAXED: aclmdlRICaptureMode = 2;
pub(crate) const ACL_MODEL_RI_CAPTURE_STATUS_NONE: aclmdlRICaptureStatus = 0;
pub(crate) const ACL_RT_DEVICE_STATE_RESET_PRE: aclrtDeviceState = 2;

pub(crate) const ACL_SUCCESS: aclError = 0;
pub(crate) const ACL_ERROR_UNINITIALIZE: aclError = 100_001;
pub(crate) const ACL_ERROR_REPEAT_INITIALIZE: aclError = 100_002;
pub(crate) const ACL_ERROR_INVALID_FILE: aclError = 100_003;
pub(crate) const ACL_ERROR_PARSE_FILE: aclError = 100_006;
pub(crate) const ACL_ERROR_COMPILING_STUB_MODE: aclError = 100_039;
pub(crate) const ACL_ERROR_RT_PARAM_INVALID: aclError = 107_000;
pub(crate) const ACL_ERROR_RT_CONTEXT_NULL: aclError = 107_002;
pub(crate) const ACL_ERROR_RT_STREAM_CONTEXT: aclError = 107_003;
pub(crate) const ACL_ERROR_RT_TASK_TIMEOUT: aclError = 107_020;
pub(crate) const ACL_ERROR_RT_DEVICE_TASK_ABORT: aclError = 107_022;
pub(crate) const ACL_ERROR_RT_STREAM_ABORT: aclError = 107_023;
pub(crate) const ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT: aclError = 107_030;
pub(crate) const ACL_ERROR_BAD_ALLOC: aclError = 200_000;
pub(crate) const ACL_ERROR_API_NOT_SUPPORT: aclError = 200_001;
pub(crate) const ACL_ERROR_FEATURE_UNSUPPORTED: aclError = 200_006;
pub(crate) const ACL_ERROR_RT_FEATURE_NOT_SUPPORT: aclError = 207_000;
pub(crate) const ACL_ERROR_RT_MEMORY_ALLOCATION: aclError = 207_001;
pub(crate) const ACL_ERROR_RT_NO_DEVICE: aclError = 207_004;
pub(crate) const ACL_ERROR_RT_NO_EVENT_RESOURCE: aclError = 207_007;
pub(crate) const ACL_ERROR_RT_NO_STREAM_RESOURCE: aclError = 207_008;
pub(crate) const ACL_ERROR_RT_DEVICE_OOM: aclError = 207_018;
pub(crate) const ACL_ERROR_RT_END_OF_SEQUENCE: aclError = 507_005;
pub(crate) const ACL_ERROR_RT_LOST_HEARTBEAT: aclError = 507_010;
pub(crate) const ACL_ERROR_RT_MODEL_EXECUTE: aclError = 507_011;
pub(crate) const ACL_ERROR_RT_SYS_DMA: aclError = 507_013;
pub(crate) const ACL_ERROR_RT_AICORE_TIMEOUT: aclError = 507_014;
pub(crate) const ACL_ERROR_RT_AICPU_EXCEPTION: aclError = 507_018;
pub(crate) const ACL_ERROR_RT_MODEL_ABORT_NORMAL: aclError = 507_023;
pub(crate) const ACL_ERROR_RT_DEV_SETUP_ERROR: aclError = 507_033;
pub(crate) const ACL_ERROR_RT_VECTOR_CORE_TIMEOUT: aclError = 507_034;
pub(crate) const ACL_ERROR_RT_VECTOR_CORE_TRAP_EXCEPTION: aclError = 507_036;
pub(crate) const ACL_ERROR_RT_DEVICE_MEM_ERROR: aclError = 507_053;
pub(crate) const ACL_ERROR_RT_LINK_ERROR: aclError = 507_056;
pub(crate) const ACL_ERROR_RT_AICPU_INTERNAL_ERROR: aclError = 507_900;
pub(crate) const ACL_ERROR_RT_SOCKET_CLOSE: aclError = 507_901;
pub(crate) const ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED: aclError = 507_910;
pub(crate) const ACL_ERROR_RT_L3_PORT_ERROR: aclError = 507_914;
pub(crate) const ACL_ERROR_RT_CCU_TIMEOUT: aclError = 507_915;
pub(crate) const ACL_ERROR_RT_CCU_EXCEPTION: aclError = 507_916;

/// Declares [`Api`]: a pointer for each function, and a method that calls it and checks its code.
macro_rules! api {
    (
        strings { $(fn $string:ident() -> *const c_char;)* }
        getters { $(fn $getter:ident($of:ident: $of_type:ty) -> u32;)* }
        $($need:ident { $(fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> aclError;)* })*
    ) => {
        /// The functions of one loaded library, which is never unloaded.
        pub(crate) struct Api {
            $($string: unsafe extern "C" fn() -> *const c_char,)*
            $(pub(crate) $getter: Option<unsafe extern "C" fn($of: $of_type) -> u32>,)*
            $($(pub(crate) $name: Option<unsafe extern "C" fn($($type),*) -> aclError>,)*)*
        }

        impl Api {
            /// Looks every function up, or names the first required one that is missing.
            ///
            /// # Safety
            ///
            /// `library` is ACL, and is never unloaded.
            pub(super) unsafe fn resolve(library: &Library) -> Result<Self, &'static str> {
                // SAFETY: each field has the type that ACL's headers give its name.
                unsafe {
                    Ok(Self {
                        $($($name: $need(library, stringify!($name))?,)*)*
                        $($string: find(library, stringify!($string)).ok_or(stringify!($string))?,)*
                        $($getter: find(library, stringify!($getter)),)*
                    })
                }
            }

            $(pub(crate) fn $string(&self) -> Option<String> {
                // SAFETY: it takes nothing, and gives null or a C string that lasts until this
                // thread's next call.
                unsafe {
                    let text = (self.$string)();
                    (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
                }
            })*

            $($(pub(crate) unsafe fn $name(&self, $($arg: $type),*) -> Result<()> {
                let function = self.$name.ok_or_else(|| status::absent(stringify!($name)))?;
                // SAFETY: the caller keeps ACL's terms for this function.
                match unsafe { function($($arg),*) } {
                    ACL_SUCCESS => Ok(()),
                    code => Err(status::error(stringify!($name), code, self.recent_message())),
                }
            })*)*
        }
    };
}

impl Api {
    /// This thread's context, if it has one. Having none is no failure, so no message is fetched.
    pub(crate) fn current_context(&self) -> Result<Option<aclrtContext>> {
        const CALL: &str = "aclrtGetCurrentContext";
        let function = self.aclrtGetCurrentContext.ok_or_else(|| status::absent(CALL))?;
        let mut context = std::ptr::null_mut();
        // SAFETY: it writes one handle.
        match unsafe { function(&mut context) } {
            ACL_SUCCESS if !context.is_null() => Ok(Some(context)),
            ACL_SUCCESS | ACL_ERROR_RT_CONTEXT_NULL => Ok(None),
            code => Err(status::error(CALL, code, None)),
        }
    }

    /// What ACL says about this thread's last failure. A thread with no context does not ask: ACL
    /// would open the default device to answer, and torch_npu makes that NPU 0 in every rank.
    fn recent_message(&self) -> Option<String> {
        self.current_context().ok().flatten()?;
        self.aclGetRecentErrMsg()
    }
}

/// # Safety
///
/// `F` is the type of the function called `name`, and `library` outlives the result.
unsafe fn find<F: Copy>(library: &Library, name: &'static str) -> Option<F> {
    // SAFETY: the caller's terms.
    unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol)
}

/// # Safety
///
/// As for [`find`].
unsafe fn required<F: Copy>(from: &Library, name: &'static str) -> Result<Option<F>, &'static str> {
    // SAFETY: the caller's terms.
    unsafe { find(from, name) }.map(Some).ok_or(name)
}

/// # Safety
///
/// As for [`find`].
unsafe fn optional<F: Copy>(from: &Library, name: &'static str) -> Result<Option<F>, &'static str> {
    // SAFETY: the caller's terms.
    Ok(unsafe { find(from, name) })
}

api! {
    strings {
        fn aclGetRecentErrMsg() -> *const c_char;
        fn aclrtGetSocName() -> *const c_char;
    }
    getters {
        fn aclrtGetDeviceIdFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
        fn aclrtGetErrorCodeFromExceptionInfo(info: *const aclrtExceptionInfo) -> u32;
    }
    required {
        fn aclInit(config: *const c_char) -> aclError;
        fn aclrtGetDeviceCount(count: *mut u32) -> aclError;
        fn aclrtGetRunMode(mode: *mut aclrtRunMode) -> aclError;
        fn aclrtSetDevice(device: i32) -> aclError;
        fn aclrtResetDevice(device: i32) -> aclError;
        fn aclrtGetCurrentContext(context: *mut aclrtContext) -> aclError;
        fn aclrtSetCurrentContext(context: aclrtContext) -> aclError;
        fn aclrtSynchronizeDevice() -> aclError;
        fn aclrtDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) -> aclError;
        fn aclrtDeviceEnablePeerAccess(peer: i32, flags: u32) -> aclError;

        fn aclrtGetMemInfo(attr: aclrtMemAttr, free: *mut usize, total: *mut usize) -> aclError;
        fn aclrtMalloc(
            address: *mut *mut c_void, size: usize, policy: aclrtMemMallocPolicy,
        ) -> aclError;
        fn aclrtFree(address: *mut c_void) -> aclError;
        fn aclrtMallocHost(address: *mut *mut c_void, size: usize) -> aclError;
        fn aclrtFreeHost(address: *mut c_void) -> aclError;

        fn aclrtMemcpy(
            dst: *mut c_void, dst_max: usize, src: *const c_void, count: usize,
            kind: aclrtMemcpyKind,
        ) -> aclError;
        fn aclrtMemcpyAsync(
            dst: *mut c_void, dst_max: usize, src: *const c_void, count: usize,
            kind: aclrtMemcpyKind, stream: aclrtStream,
        ) -> aclError;
        fn aclrtMemcpy2d(
            dst: *mut c_void, dst_pitch: usize, src: *const c_void, src_pitch: usize,
            width: usize, height: usize, kind: aclrtMemcpyKind,
        ) -> aclError;
        fn aclrtMemcpy2dAsync(
            dst: *mut c_void, dst_pitch: usize, src: *const c_void, src_pitch: usize,
            width: usize, height: usize, kind: aclrtMemcpyKind, stream: aclrtStream,
        ) -> aclError;
        fn aclrtMemsetAsync(
            dst: *mut c_void, dst_max: usize, value: i32, count: usize, stream: aclrtStream,
        ) -> aclError;

        fn aclrtCreateStream(stream: *mut aclrtStream) -> aclError;
        fn aclrtDestroyStream(stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeStream(stream: aclrtStream) -> aclError;
        fn aclrtStreamWaitEvent(stream: aclrtStream, event: aclrtEvent) -> aclError;
        fn aclrtCreateEvent(event: *mut aclrtEvent) -> aclError;
        fn aclrtDestroyEvent(event: aclrtEvent) -> aclError;
        fn aclrtRecordEvent(event: aclrtEvent, stream: aclrtStream) -> aclError;
        fn aclrtSynchronizeEvent(event: aclrtEvent) -> aclError;
    }
    optional {
        fn aclFinalizeReference(references: *mut u64) -> aclError;
        fn aclsysGetVersionNum(package: *mut c_char, version: *mut i32) -> aclError;
        fn aclrtExceptionInfoCallbackRegister(callback: aclrtExceptionInfoCallback) -> aclError;
        fn rtRegTaskFailCallbackByModule(
            module: *const c_char, callback: aclrtExceptionInfoCallback,
        ) -> aclError;
        fn aclrtRegDeviceStateCallback(
            name: *const c_char, callback: aclrtDeviceStateCallback, args: *mut c_void,
        ) -> aclError;
        fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32) -> aclError;
        fn aclrtCreateEventExWithFlag(event: *mut aclrtEvent, flags: u32) -> aclError;
        fn aclrtQueryEvent(event: aclrtEvent, status: *mut aclrtEventStatus) -> aclError;
        fn aclrtQueryEventStatus(
            event: aclrtEvent, status: *mut aclrtEventRecordedStatus,
        ) -> aclError;
        fn aclrtEventElapsedTime(ms: *mut f32, start: aclrtEvent, end: aclrtEvent) -> aclError;
        fn aclrtHostRegister(
            address: *mut c_void, size: u64, kind: aclrtHostRegisterType, mapped: *mut *mut c_void,
        ) -> aclError;
        fn aclrtHostRegisterV2(address: *mut c_void, size: u64, flags: u32) -> aclError;
        fn aclrtHostGetDevicePointer(
            address: *mut c_void, mapped: *mut *mut c_void, flags: u32,
        ) -> aclError;
        fn aclrtHostUnregister(address: *mut c_void) -> aclError;
        fn aclrtMemGetAllocationGranularity(
            properties: *mut aclrtPhysicalMemProp, option: aclrtMemGranularityOptions,
            granularity: *mut usize,
        ) -> aclError;
        fn aclrtReserveMemAddress(
            address: *mut *mut c_void, size: usize, alignment: usize, hint: *mut c_void, flags: u64,
        ) -> aclError;
        fn aclrtReleaseMemAddress(address: *mut c_void) -> aclError;
        fn aclrtMallocPhysical(
            memory: *mut aclrtDrvMemHandle, size: usize, properties: *const aclrtPhysicalMemProp,
            flags: u64,
        ) -> aclError;
        fn aclrtFreePhysical(memory: aclrtDrvMemHandle) -> aclError;
        fn aclrtMapMem(
            address: *mut c_void, size: usize, offset: usize, memory: aclrtDrvMemHandle, flags: u64,
        ) -> aclError;
        fn aclrtUnmapMem(address: *mut c_void) -> aclError;
        fn aclrtLaunchHostFunc(
            stream: aclrtStream, function: aclrtHostFunc, argument: *mut c_void,
        ) -> aclError;
        fn aclmdlRICaptureGetInfo(
            stream: aclrtStream, status: *mut aclmdlRICaptureStatus, graph: *mut aclmdlRI,
        ) -> aclError;
        fn aclmdlRICaptureThreadExchangeMode(mode: *mut aclmdlRICaptureMode) -> aclError;
    }
}
