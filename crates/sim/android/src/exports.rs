//! The library's functions. Each trusts its arguments as Android's does.

#![allow(non_snake_case, reason = "these are the NDK's names")]

use std::ffi::{c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use ndk_sys::{AHardwareBuffer, AHardwareBuffer_Desc, AHardwareBuffer_Planes, ARect};

use crate::buffer::{Buffer, NativeHandle};
use crate::{FAULT, is_set};

/// Each pair compiles only if both have one signature.
macro_rules! assert_ndk_signatures {
    ($($name:ident),*) => { const _: () = { $(_ = [$name, ndk_sys::$name];)* }; };
}

assert_ndk_signatures!(
    AHardwareBuffer_allocate,
    AHardwareBuffer_acquire,
    AHardwareBuffer_release,
    AHardwareBuffer_describe,
    AHardwareBuffer_lock,
    AHardwareBuffer_lockPlanes,
    AHardwareBuffer_unlock
);

fn status(result: io::Result<()>) -> c_int {
    result.map_or_else(|error| -error.raw_os_error().unwrap_or(libc::EIO), |()| 0)
}

/// # Safety
///
/// `raw` came from `AHardwareBuffer_allocate`, and has a reference.
unsafe fn buffer<'a>(raw: *const AHardwareBuffer) -> &'a Buffer {
    // SAFETY: the terms are the caller's.
    unsafe { &*raw.cast() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_allocate(
    description: *const AHardwareBuffer_Desc,
    out: *mut *mut AHardwareBuffer,
) -> c_int {
    if is_set(FAULT, "null-buffer") {
        return 0;
    }
    // SAFETY: both places are the application's.
    status(unsafe {
        Buffer::new(*description)
            .map(|buffer| *out = Arc::into_raw(Arc::new(buffer)).cast_mut().cast())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_acquire(raw: *mut AHardwareBuffer) {
    // SAFETY: the application has a reference.
    unsafe { Arc::increment_strong_count(raw.cast::<Buffer>()) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_release(raw: *mut AHardwareBuffer) {
    // SAFETY: the application gives its reference up.
    unsafe { Arc::decrement_strong_count(raw.cast::<Buffer>()) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_describe(
    raw: *const AHardwareBuffer,
    out: *mut AHardwareBuffer_Desc,
) {
    // SAFETY: the arguments are the application's.
    unsafe { *out = buffer(raw).description };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_lock(
    raw: *mut AHardwareBuffer,
    usage: u64,
    _fence: i32,
    _: *const ARect,
    out: *mut *mut c_void,
) -> c_int {
    if is_set(FAULT, "failed-lock") {
        return -libc::EIO;
    }
    let is_null = is_set(FAULT, "null-address");
    // SAFETY: the arguments are the application's.
    status(unsafe {
        buffer(raw)
            .lock(usage)
            .map(|planes| *out = if is_null { null_mut() } else { planes[0].data })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_lockPlanes(
    raw: *mut AHardwareBuffer,
    usage: u64,
    _fence: i32,
    _: *const ARect,
    out: *mut AHardwareBuffer_Planes,
) -> c_int {
    // SAFETY: the arguments are the application's.
    let (buffer, out) = unsafe { (buffer(raw), &mut *out) };
    status(buffer.lock(usage).map(|planes| {
        out.planeCount = planes.len() as u32;
        out.planes[..planes.len()].copy_from_slice(&planes);
    }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_unlock(raw: *mut AHardwareBuffer, fence: *mut i32) -> c_int {
    // SAFETY: the arguments are the application's.
    let (buffer, fence) = unsafe { (buffer(raw), fence.as_mut()) };
    buffer.unlock();
    if let Some(fence) = fence {
        *fence = -1;
    }
    0
}

/// It is for vendors' drivers, and so is not in the NDK.
#[unsafe(no_mangle)]
unsafe extern "C" fn AHardwareBuffer_getNativeHandle(
    raw: *const AHardwareBuffer,
) -> *const NativeHandle {
    // SAFETY: the driver has a reference.
    &raw const unsafe { buffer(raw) }.handle
}
