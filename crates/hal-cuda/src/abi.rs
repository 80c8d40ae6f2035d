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

/// The CPU's pointer to an address in the unified address space.
pub(crate) fn host_pointer(address: CUdeviceptr) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}
