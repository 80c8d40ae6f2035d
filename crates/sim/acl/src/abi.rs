//! ACL's types and numbers. `cargo xtask acl-headers` compares them with the vendor's headers.

#![allow(non_camel_case_types)]

use std::ffi::c_void;

pub(crate) type aclError = i32;
pub(crate) type aclrtContext = usize;
pub(crate) type aclrtStream = usize;
pub(crate) type aclrtEvent = usize;
pub(crate) type aclrtDrvMemHandle = usize;
pub(crate) type aclmdlRI = usize;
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

/// What a failure callback is given. Its layout is the simulator's own.
pub(crate) struct aclrtExceptionInfo {
    pub(crate) device: u32,
    pub(crate) code: u32,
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
pub(crate) const ACL_MEM_MALLOC_HUGE_FIRST_P2P: aclrtMemMallocPolicy = 3;
pub(crate) const ACL_MEM_MALLOC_NORMAL_ONLY_P2P: aclrtMemMallocPolicy = 5;
pub(crate) const ACL_HBM_MEM: aclrtMemAttr = 1;
pub(crate) const ACL_HBM_MEM_HUGE: aclrtMemAttr = 4;
pub(crate) const ACL_MEM_HANDLE_TYPE_NONE: aclrtMemHandleType = 0;
pub(crate) const ACL_MEM_ALLOCATION_TYPE_PINNED: aclrtMemAllocationType = 0;
pub(crate) const ACL_MEM_LOCATION_TYPE_DEVICE: aclrtMemLocationType = 1;
pub(crate) const ACL_HOST_REGISTER_MAPPED: aclrtHostRegisterType = 0;
pub(crate) const ACL_HOST_REG_MAPPED: u32 = 0x2;
pub(crate) const ACL_HOST_REG_PINNED: u32 = 0x1000_0000;
pub(crate) const ACL_EVENT_SYNC: u32 = 0x1;
pub(crate) const ACL_EVENT_CAPTURE_STREAM_PROGRESS: u32 = 0x2;
pub(crate) const ACL_EVENT_TIME_LINE: u32 = 0x8;
pub(crate) const ACL_EVENT_STATUS_COMPLETE: aclrtEventStatus = 0;
pub(crate) const ACL_EVENT_STATUS_NOT_READY: aclrtEventStatus = 1;
pub(crate) const ACL_EVENT_RECORDED_STATUS_NOT_READY: aclrtEventRecordedStatus = 0;
pub(crate) const ACL_EVENT_RECORDED_STATUS_COMPLETE: aclrtEventRecordedStatus = 1;
pub(crate) const ACL_MODEL_RI_CAPTURE_MODE_GLOBAL: aclmdlRICaptureMode = 0;
pub(crate) const ACL_MODEL_RI_CAPTURE_MODE_RELAXED: aclmdlRICaptureMode = 2;
pub(crate) const ACL_MODEL_RI_CAPTURE_STATUS_NONE: aclmdlRICaptureStatus = 0;
pub(crate) const ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE: aclmdlRICaptureStatus = 1;
pub(crate) const ACL_STOP_ON_FAILURE: u64 = 1;
pub(crate) const ACL_RT_DEVICE_STATE_SET_POST: aclrtDeviceState = 1;
pub(crate) const ACL_RT_DEVICE_STATE_RESET_PRE: aclrtDeviceState = 2;

pub(crate) const ACL_ERROR_INVALID_PARAM: aclError = 100_000;
pub(crate) const ACL_ERROR_UNINITIALIZE: aclError = 100_001;
pub(crate) const ACL_ERROR_REPEAT_INITIALIZE: aclError = 100_002;
pub(crate) const ACL_ERROR_INVALID_FILE: aclError = 100_003;
pub(crate) const ACL_ERROR_COMPILING_STUB_MODE: aclError = 100_039;
pub(crate) const ACL_ERROR_RT_PARAM_INVALID: aclError = 107_000;
pub(crate) const ACL_ERROR_RT_INVALID_DEVICEID: aclError = 107_001;
pub(crate) const ACL_ERROR_RT_CONTEXT_NULL: aclError = 107_002;
pub(crate) const ACL_ERROR_RT_STREAM_CONTEXT: aclError = 107_003;
pub(crate) const ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID: aclError = 107_006;
pub(crate) const ACL_ERROR_RT_ADDR_UNALIGNED: aclError = 107_008;
pub(crate) const ACL_ERROR_RT_INVALID_HANDLE: aclError = 107_017;
pub(crate) const ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT: aclError = 107_030;
pub(crate) const ACL_ERROR_RT_FEATURE_NOT_SUPPORT: aclError = 207_000;
pub(crate) const ACL_ERROR_RT_MEMORY_ALLOCATION: aclError = 207_001;
pub(crate) const ACL_ERROR_RT_NO_EVENT_RESOURCE: aclError = 207_007;
pub(crate) const ACL_ERROR_RT_NO_STREAM_RESOURCE: aclError = 207_008;
pub(crate) const ACL_ERROR_RT_DEVICE_OOM: aclError = 207_018;
pub(crate) const ACL_ERROR_RT_SYS_DMA: aclError = 507_013;
pub(crate) const ACL_ERROR_RT_DRV_INTERNAL_ERROR: aclError = 507_899;
pub(crate) const ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED: aclError = 507_910;
