//! Types of the driver's ABI that cudarc lacks, and conversions to them.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use cudarc::driver::sys::CUdeviceptr;

/// One of the driver's opaque handles.
pub(crate) struct Handle<T>(pub(crate) *mut T);

// SAFETY: a handle is never dereferenced here, and the driver takes it on any thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above; the driver locks what it stands for.
unsafe impl<T> Sync for Handle<T> {}

/// `CUmemcpyAttributes`, which cudarc defines only from CUDA 12.8 on.
#[derive(Default)]
#[repr(C)]
pub(crate) struct MemcpyAttributes {
    pub(crate) source_access_order: c_uint,
    pub(crate) source_hint: [c_int; 2],
    pub(crate) destination_hint: [c_int; 2],
    pub(crate) flags: c_uint,
}

/// `CUmemAllocationProp`, whose fields change their types between cudarc's versions.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct AllocationProperties {
    pub(crate) allocation_type: c_uint,
    pub(crate) handle_types: c_uint,
    pub(crate) location: [c_int; 2],
    pub(crate) win32_metadata: usize,
    pub(crate) compression_type: u8,
    pub(crate) gpu_direct_rdma_capable: u8,
    pub(crate) reserved: [u8; 6],
}

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
pub(crate) const FILE_DESCRIPTOR: c_uint = 1;

/// The CPU's pointer to an address in the unified address space.
pub(crate) fn host_pointer(address: CUdeviceptr) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}
