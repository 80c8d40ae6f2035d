//! Memory that cudarc allocated and memhal frees.

use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdeviceptr, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, DriverError};

/// Owns the memory of a slice, without the slice.
///
/// A slice frees itself on its stream, with whichever context is current. Late and on another thread,
/// that would fail, or invalidate a capture that had begun there since, and cudarc would give the error to
/// its next caller.
pub(super) struct Adopted {
    context: Arc<CudaContext>,
    address: OnceLock<CUdeviceptr>,
}

impl Adopted {
    /// It owns nothing yet.
    pub(super) fn new(context: &Arc<CudaContext>) -> Self {
        Self { context: Arc::clone(context), address: OnceLock::new() }
    }

    /// Takes the memory of `slice`, which is of this context. All work on it ends before the drop.
    pub(super) fn take<T>(&self, slice: CudaSlice<T>) {
        // cudarc leaves its own context current.
        let previous = cudarc::driver::result::ctx::get_current();
        self.address.get_or_init(|| slice.leak());
        if let Ok(previous) = previous {
            // SAFETY: it is the context that this thread had, or none.
            _ = unsafe { sys::cuCtxSetCurrent(previous.unwrap_or(std::ptr::null_mut())) };
        }
    }

    /// # Safety
    ///
    /// `address` is an allocation of this context, which nothing uses any more.
    unsafe fn free(&self, address: CUdeviceptr) -> Result<(), DriverError> {
        // In any other mode, a free invalidates the captures of other threads.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is alive, and the thread gets its own context and mode back. The call
        // also frees memory that was allocated on a stream.
        unsafe {
            sys::cuCtxPushCurrent_v2(self.context.cu_ctx()).result()?;
            let freed = sys::cuThreadExchangeStreamCaptureMode(&mut mode).result().and_then(|()| {
                let freed = sys::cuMemFree_v2(address).result();
                freed.and(sys::cuThreadExchangeStreamCaptureMode(&mut mode).result())
            });
            freed.and(sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()).result())
        }
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        if let Some(&address @ 1..) = self.address.get()
            // SAFETY: the slice gave this allocation up, and its work has ended.
            && let Err(error) = unsafe { self.free(address) }
        {
            tracing::debug!(code = error.0 as u32, "an adopted slice was not freed");
        }
    }
}
