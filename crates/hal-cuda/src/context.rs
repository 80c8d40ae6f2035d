//! A device's primary context, and making it current for one call.

use std::ffi::c_uint;
use std::ops::Deref;
use std::ptr;

use cudarc::driver::sys::{CUcontext, CUdevice, CUstreamCaptureMode};
use hal::Result;

use crate::abi::Handle;
use crate::driver::{Driver, Status};
use crate::event_cache::EventCache;
use crate::mappings::Mappings;

/// A reference to a primary context, which everything made in that context shares.
pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) device: CUdevice,
    pub(crate) event_cache: EventCache,
    pub(crate) mappings: Mappings,
    handle: Handle<cudarc::driver::sys::CUctx_st>,
}

impl Context {
    pub(crate) fn retain(driver: &'static Driver, device: CUdevice) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one handle.
        unsafe { driver.cuDevicePrimaryCtxRetain(&mut handle, device) }.check()?;
        Ok(Self {
            driver,
            device,
            event_cache: EventCache::default(),
            mappings: Mappings::default(),
            handle: Handle(handle),
        })
    }

    pub(crate) fn handle(&self) -> CUcontext {
        self.handle.0
    }

    /// Makes the context current for this backend's own calls.
    ///
    /// While any thread captures a graph in global mode, an allocation, free, query or wait on any
    /// other would fail and invalidate that capture. So this thread's mode is relaxed meanwhile.
    #[inline]
    pub(crate) fn enter(&self) -> Result<ContextGuard<'_>> {
        let mut current = self.make_current()?;
        if self.driver.cuThreadExchangeStreamCaptureMode.is_some() {
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as c_uint;
            // SAFETY: it swaps one valid mode for another.
            unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }.check()?;
            current.previous_mode = Some(mode);
        }
        Ok(current)
    }

    /// Makes the context current for the application's code. That code may make another context
    /// current, so the guard restores the thread's context even if this call did not change it.
    pub(crate) fn enter_for_user_code(&self) -> Result<ContextGuard<'_>> {
        let mut current = self.make_current()?;
        current.is_unchanged_so_far = current.previous.is_none();
        current.previous.get_or_insert(self.handle());
        Ok(current)
    }

    /// Makes a driver call for a destructor, and logs its failure. A destructor cannot be retried, so
    /// entering the context is tried twice.
    pub(crate) fn clean_up(&self, call: impl FnOnce(&Driver) -> Status) {
        if let Ok(driver) = self.enter().or_else(|_| self.enter()) {
            call(&driver).log();
        }
    }

    /// Makes the context current for calls that no graph capture forbids.
    #[inline]
    pub(crate) fn make_current(&self) -> Result<ContextGuard<'_>> {
        let current = current(self.driver)?;
        let previous = (current != self.handle()).then_some(current);
        if previous.is_some() {
            // SAFETY: the context is retained while `self` lives.
            unsafe { self.driver.cuCtxSetCurrent(self.handle()) }.check()?;
        }
        Ok(ContextGuard {
            driver: self.driver,
            previous,
            previous_mode: None,
            is_unchanged_so_far: false,
        })
    }
}

#[inline]
fn current(driver: &Driver) -> Result<CUcontext> {
    let mut current = ptr::null_mut();
    // SAFETY: it writes one handle.
    unsafe { driver.cuCtxGetCurrent(&mut current) }.check().map(|()| current)
}

impl Drop for Context {
    fn drop(&mut self) {
        for event in self.event_cache.take_all() {
            // SAFETY: a cached event has no other owner.
            self.clean_up(|driver| unsafe { driver.cuEventDestroy(event.0) });
        }
        // SAFETY: this gives back the one reference that `retain` took.
        unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) }.log();
    }
}

/// The driver, with a context current on this thread. Dropping it puts the thread back as it was.
pub(crate) struct ContextGuard<'a> {
    driver: &'a Driver,
    previous: Option<CUcontext>,
    previous_mode: Option<c_uint>,
    /// Only the application's code can have changed the context, and asking costs less than setting.
    is_unchanged_so_far: bool,
}

impl Deref for ContextGuard<'_> {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for ContextGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.previous.is_some() || self.previous_mode.is_some() {
            self.restore();
        }
    }
}

impl ContextGuard<'_> {
    fn restore(&self) {
        if let Some(mut mode) = self.previous_mode {
            // SAFETY: the mode came from the driver.
            unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut mode) }.log();
        }
        if let Some(previous) = self.previous
            && !(self.is_unchanged_so_far && current(self.driver).is_ok_and(|now| now == previous))
        {
            // SAFETY: it is null, or was current on this thread a moment ago.
            unsafe { self.driver.cuCtxSetCurrent(previous) }.log();
        }
    }
}
