//! Counted references to the driver's objects.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::NonNull;

use hal::Result;

use crate::driver::{Driver, call};

/// A type of OpenCL object.
pub(crate) trait Object {
    /// Releases one reference to `raw`.
    ///
    /// # Safety
    ///
    /// The caller holds one, to an object of this type.
    unsafe fn release(driver: Driver, raw: *mut c_void) -> Result<()>;
}

macro_rules! objects {
    ($($object:ident: $release:ident),* $(,)?) => {$(
        pub(crate) enum $object {}

        impl Object for $object {
            unsafe fn release(driver: Driver, raw: *mut c_void) -> Result<()> {
                // SAFETY: the terms are the caller's.
                unsafe { call!(driver, $release(raw)) }
            }
        }
    )*};
}

objects! {
    ClContext: clReleaseContext,
    ClEvent: clReleaseEvent,
    ClKernel: clReleaseKernel,
    ClMem: clReleaseMemObject,
    ClProgram: clReleaseProgram,
    ClQueue: clReleaseCommandQueue,
}

/// One reference to an object, released when dropped. It is never null.
pub(crate) struct Handle<T: Object> {
    pub(crate) driver: Driver,
    raw: NonNull<c_void>,
    object: PhantomData<T>,
}

// SAFETY: OpenCL objects belong to no thread.
unsafe impl<T: Object> Send for Handle<T> {}
// SAFETY: every OpenCL call is thread-safe but `clSetKernelArg`, and no kernel here is shared.
unsafe impl<T: Object> Sync for Handle<T> {}

impl<T: Object> Handle<T> {
    /// Takes over a reference.
    ///
    /// # Safety
    ///
    /// The caller holds one, to an object of this type and of this driver.
    pub(crate) unsafe fn new(driver: Driver, raw: NonNull<c_void>) -> Self {
        Self { driver, raw, object: PhantomData }
    }

    pub(crate) fn raw(&self) -> *mut c_void {
        self.raw.as_ptr()
    }
}

impl<T: Object> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: `new` took the reference over, and nothing else releases it.
        if let Err(error) = unsafe { T::release(self.driver, self.raw()) } {
            tracing::debug!(%error, "an OpenCL object was not released");
        }
    }
}
