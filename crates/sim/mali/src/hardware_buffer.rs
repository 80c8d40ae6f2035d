//! Android's hardware buffers, as a vendor's driver reaches them.

use std::ffi::{c_int, c_void};

use libloading::Library;
use opencl_sys::{CL_INVALID_OPERATION, CL_OUT_OF_HOST_MEMORY};

use crate::layer::Result;
use crate::pages::Pages;

/// An import's own reference to its buffer.
pub(crate) struct Reference {
    raw: usize,
    release: unsafe extern "C" fn(usize),
    _library: Library,
}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: the reference is this value's own.
        unsafe { (self.release)(self.raw) };
    }
}

/// Maps all of a buffer's memory.
///
/// # Safety
///
/// `buffer` is a live `AHardwareBuffer`.
pub(crate) unsafe fn map(buffer: *mut c_void) -> Result<(Pages, Reference)> {
    /// A version, two counts, and the first descriptor.
    type NativeHandle = [c_int; 4];
    let raw = buffer as usize;
    // SAFETY: the functions have these types in Android's library, and the buffer is live.
    let found = (|| unsafe {
        let library = Library::new("libnativewindow.so")?;
        let handle = library.get::<unsafe extern "C" fn(usize) -> *const NativeHandle>(
            c"AHardwareBuffer_getNativeHandle",
        )?;
        let [.., descriptor] = *handle(raw);
        let release = *library.get(c"AHardwareBuffer_release")?;
        library.get::<unsafe extern "C" fn(usize)>(c"AHardwareBuffer_acquire")?(raw);
        Ok((
            descriptor,
            libc::lseek(descriptor, 0, libc::SEEK_END),
            Reference { raw, release, _library: library },
        ))
    })();
    let (descriptor, size, reference) =
        found.map_err(|_: libloading::Error| CL_INVALID_OPERATION)?;
    Ok((
        Pages::of_file(descriptor, size.try_into().map_err(|_| CL_OUT_OF_HOST_MEMORY)?)?,
        reference,
    ))
}
