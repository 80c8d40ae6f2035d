//! One use of lent memory on a stream that memhal does not hold, and the event behind it.

use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::{self, CUevent_flags, CUresult};
use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DriverError, result,
};

/// True if cudarc's call for the time between events is in this driver. It panics if not.
static CAN_TIME: LazyLock<bool> = LazyLock::new(|| {
    let mut driver = 0;
    // SAFETY: it writes one integer.
    let _ = unsafe { sys::cuDriverGetVersion(&mut driver) };
    sys::CUDA_VERSION < 13000 || driver >= 12080
});

pub(super) enum CrossStreamUse {
    /// A call that names its stream, and records this when it drops its `SyncOnDrop`.
    Call(Arc<CudaEvent>),
    /// A kernel launch, which names its stream to nobody.
    Launch(StandIn),
}

impl CrossStreamUse {
    /// The event for a call on `stream`, if cudarc will record it and that can be checked.
    pub(super) fn event_for(stream: &CudaStream) -> Result<Option<Arc<CudaEvent>>, DriverError> {
        let context = stream.context();
        if !context.is_managing_stream_synchronization() || !*CAN_TIME {
            return Ok(None);
        }
        Ok(Some(Arc::new(context.new_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)))
    }

    /// Returns true if the call's `SyncOnDrop` was forgotten, or is still held.
    pub(super) fn is_unrecorded(&self) -> bool {
        let CrossStreamUse::Call(event) = self else { return false };
        // SAFETY: the event is alive. Only this call tells an unrecorded event from a complete one.
        let time = unsafe { result::event::elapsed(event.cu_event(), event.cu_event()) };
        !matches!(time, Ok(_) | Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)))
    }

    /// The context that it ran in.
    pub(super) fn context<'a>(&'a self, primary: &'a CudaStream) -> &'a Arc<CudaContext> {
        match self {
            CrossStreamUse::Call(event) => event.context(),
            CrossStreamUse::Launch(_) => primary.context(),
        }
    }

    /// Makes `primary` wait for it.
    pub(super) fn order_before(&self, primary: &CudaStream) -> Result<(), DriverError> {
        match self {
            CrossStreamUse::Call(event) => primary.wait(event),
            CrossStreamUse::Launch(stand_in) => {
                // SAFETY: the slice is alive, and the launch keeps only shared borrows of it.
                drop(unsafe { stand_in.0.as_ref() }.device_ptr(primary));
                primary.context().check_err()
            }
        }
    }
}

/// A `CudaSlice` over lent memory, which frees nothing. A launch that is given it waits for its
/// write event on whichever stream it runs, and records that event again afterwards.
pub(super) struct StandIn(NonNull<CudaSlice<u8>>);

// SAFETY: it owns the slice as a box would, and a `CudaSlice` is `Send`.
unsafe impl Send for StandIn {}

impl StandIn {
    /// A stand-in whose write event marks the present end of `primary`.
    pub(super) fn new(primary: &Arc<CudaStream>, address: u64) -> Result<Self, DriverError> {
        // cudarc panics if it gets no event for a slice, so find out first.
        primary.context().new_event(None)?;
        // SAFETY: the slice has no element, and is never freed.
        let mut slice = Box::new(unsafe { primary.upgrade_device_ptr::<u8>(address, 0) });
        drop(slice.device_ptr_mut(primary));
        let stand_in = Self(NonNull::from(Box::leak(slice)));
        primary.context().check_err().map(|()| stand_in)
    }

    pub(super) fn as_ptr(&self) -> *mut CudaSlice<u8> {
        self.0.as_ptr()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: `new` leaked this box, and nothing refers to it any more.
        unsafe { Box::from_raw(self.as_ptr()) }.leak();
    }
}
