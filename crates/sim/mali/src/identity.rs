//! What the simulated device says it is.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use opencl_sys::*;

use crate::config::{Fault, Profile};
use crate::layer::{answer, below};
use crate::{command, external, import, transfer};

pub(crate) const CACHE_LINE: usize = 64;
pub(crate) const BASE_ALIGNMENT: usize = 128;
pub(crate) const MAX_ALLOCATION: usize = 512 << 20;

const EXTENSIONS: [&str; 5] = [
    "cl_khr_icd",
    "cl_khr_byte_addressable_store",
    "cl_arm_import_memory",
    "cl_arm_import_memory_host",
    "cl_arm_import_memory_dma_buf",
];

const KHRONOS_EXTENSIONS: &str = "cl_khr_icd cl_khr_byte_addressable_store cl_khr_device_uuid \
    cl_khr_external_memory cl_khr_external_memory_dma_buf cl_khr_external_memory_opaque_fd";

fn text(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

pub(crate) unsafe extern "C" fn platform_info(
    platform: cl_platform_id,
    name: cl_platform_info,
    room: usize,
    value: *mut c_void,
    needed: *mut usize,
) -> cl_int {
    // SAFETY: the arguments are the application's.
    unsafe {
        match name {
            CL_PLATFORM_NAME => answer(&text("ARM Platform (simulated)"), room, value, needed),
            _ => below!(clGetPlatformInfo(platform, name, room, value, needed)),
        }
    }
}

pub(crate) unsafe extern "C" fn devices(
    platform: cl_platform_id,
    sort: cl_device_type,
    room: cl_uint,
    devices: *mut cl_device_id,
    count: *mut cl_uint,
) -> cl_int {
    if sort & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_DEFAULT) == 0 {
        return CL_DEVICE_NOT_FOUND;
    }
    // SAFETY: the arguments are the application's.
    unsafe { below!(clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, room, devices, count)) }
}

pub(crate) unsafe extern "C" fn device_info(
    device: cl_device_id,
    name: cl_device_info,
    room: usize,
    value: *mut c_void,
    needed: *mut usize,
) -> cl_int {
    let (product, release, version, import_version) = match Profile::get() {
        Profile::Bare => ("Mali-G72", "r10p0", "2.0", None),
        Profile::Of2019 | Profile::Android => ("Mali-G76", "r20p0", "2.0", None),
        Profile::Version1_0 => ("Mali-G610", "import 1.0.0", "3.0", Some(0x40_0000)),
        Profile::Version1_1 => ("Mali", "import 1.1.0", "3.0", Some(0x40_1000)),
        Profile::Khronos => ("GPU", "external memory", "3.0", None),
    };
    let bytes = match name {
        CL_DEVICE_NAME => text(&format!("{product} (simulated)")),
        CL_DRIVER_VERSION => text(release),
        CL_DEVICE_VERSION => text(&format!("OpenCL {version} {release}")),
        CL_DEVICE_EXTENSIONS if Profile::get() == Profile::Bare => text(&EXTENSIONS[..3].join(" ")),
        CL_DEVICE_EXTENSIONS if Profile::get() == Profile::Khronos => text(KHRONOS_EXTENSIONS),
        CL_DEVICE_EXTENSIONS if Profile::get() == Profile::Android => {
            text(&(EXTENSIONS.join(" ") + " cl_arm_import_memory_android_hardware_buffer"))
        }
        CL_DEVICE_UUID_KHR => external::UUID.into(),
        CL_DEVICE_EXTENSIONS => text(&EXTENSIONS.join(" ")),
        CL_DEVICE_EXTENSIONS_WITH_VERSION => match import_version {
            Some(version) => EXTENSIONS.iter().flat_map(|name| versioned(name, version)).collect(),
            None => return CL_INVALID_VALUE,
        },
        CL_DEVICE_TYPE => CL_DEVICE_TYPE_GPU.to_ne_bytes().into(),
        CL_DEVICE_HOST_UNIFIED_MEMORY => CL_TRUE.to_ne_bytes().into(),
        // So no command on an image needs a ban of its own.
        CL_DEVICE_IMAGE_SUPPORT => CL_FALSE.to_ne_bytes().into(),
        CL_DEVICE_GLOBAL_MEM_CACHELINE_SIZE => (CACHE_LINE as u32).to_ne_bytes().into(),
        CL_DEVICE_MEM_BASE_ADDR_ALIGN => (BASE_ALIGNMENT as u32 * 8).to_ne_bytes().into(),
        CL_DEVICE_MAX_MEM_ALLOC_SIZE => (MAX_ALLOCATION as u64).to_ne_bytes().into(),
        CL_DEVICE_GLOBAL_MEM_SIZE => (MAX_ALLOCATION as u64 * 4).to_ne_bytes().into(),
        crate::IMPORTS_MADE => import::MADE.load(SeqCst).to_ne_bytes().into(),
        crate::IMPORTS_ALIVE => import::ALIVE.load(SeqCst).to_ne_bytes().into(),
        crate::NON_BLOCKING_TRANSFERS => transfer::NON_BLOCKING.load(SeqCst).to_ne_bytes().into(),
        crate::TRANSFERS => command::TRANSFERS.load(SeqCst).to_ne_bytes().into(),
        // SAFETY: the arguments are the application's.
        _ => return unsafe { below!(clGetDeviceInfo(device, name, room, value, needed)) },
    };
    // SAFETY: the places are the application's.
    unsafe { answer(&bytes, room, value, needed) }
}

/// A `cl_name_version`. Only the import extension itself is ever above 1.0.0.
fn versioned(name: &str, import_version: u32) -> Vec<u8> {
    let version = if name == "cl_arm_import_memory" { import_version } else { 0x40_0000 };
    let mut entry = [&version.to_ne_bytes(), name.as_bytes()].concat();
    entry.resize(size_of::<cl_name_version>(), 0);
    entry
}

/// The only way to the import functions: as behind a real loader, no library exports them.
pub(crate) unsafe extern "C" fn extension(
    platform: cl_platform_id,
    name: *const c_char,
) -> *mut c_void {
    // SAFETY: the arguments are the application's, and the name is a C string.
    unsafe {
        match name.as_ref().map_or(&[][..], |name| CStr::from_ptr(name).to_bytes()) {
            b"clImportMemoryARM" if Fault::NoFunction.is_on() => null_mut(),
            b"clImportMemoryARM" => import::import as *mut c_void,
            b"clEnqueueAcquireExternalMemObjectsKHR" => external::hand_over::<true> as *mut c_void,
            b"clEnqueueReleaseExternalMemObjectsKHR" => external::hand_over::<false> as *mut c_void,
            _ => below!(clGetExtensionFunctionAddressForPlatform(platform, name)),
        }
    }
}
