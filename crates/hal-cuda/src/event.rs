//! Events.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream};
use hal::{Error, Event, Result, Timing};

use crate::abi::Handle;
use crate::context::Context;
use crate::driver::Driver;
use crate::event_cache::RawEvent;

pub(crate) struct CudaEvent {
    context: Arc<Context>,
    handle: RawEvent,
    timing: Timing,
}

impl CudaEvent {
    /// # Safety
    ///
    /// `context` is current, and `stream` is one of its streams.
    pub(crate) unsafe fn record(
        context: &Arc<Context>,
        stream: CUstream,
        timing: Timing,
    ) -> Result<Self> {
        let cached = context.event_cache.take(timing);
        let handle = cached.map_or_else(|| create(context.driver, timing), Ok)?;
        let event = Self { context: Arc::clone(context), handle, timing };
        // SAFETY: the caller's terms.
        unsafe { event.record_on(stream) }.map(|()| event)
    }

    /// # Safety
    ///
    /// `stream` is a stream of the current context.
    #[inline]
    pub(crate) unsafe fn record_on(&self, stream: CUstream) -> Result<()> {
        // SAFETY: both are alive, and the driver refuses an event of another context.
        unsafe { self.context.driver.cuEventRecord(self.handle(), stream) }.check()
    }

    pub(crate) fn handle(&self) -> CUevent {
        self.handle.0
    }
}

fn create(driver: &Driver, timing: Timing) -> Result<RawEvent> {
    let flags = match timing {
        Timing::Untimed => CUevent_flags::CU_EVENT_DISABLE_TIMING,
        Timing::Timed => CUevent_flags::CU_EVENT_DEFAULT,
    };
    let mut event = ptr::null_mut();
    // SAFETY: it writes one handle.
    unsafe { driver.cuEventCreate(&mut event, flags as u32) }.check()?;
    Ok(Handle(event))
}

// SAFETY: an event exists only once recorded. Queued work fails only with a sticky error, which
// every later query and wait reports.
unsafe impl Event for CudaEvent {
    fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        unsafe { self.context.enter()?.cuEventQuery(self.handle()) }.is_ready()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { self.context.enter()?.cuEventSynchronize(self.handle()) }.check()
    }

    fn elapsed_since(&self, start: &dyn Event) -> Result<Duration> {
        let start = start.downcast_ref::<Self>();
        let start = start.ok_or_else(|| Error::invalid("the events are of different devices"))?;
        let (driver, mut milliseconds) = (self.context.enter()?, 0.0);
        // SAFETY: both events are alive, and it writes one number.
        unsafe { driver.cuEventElapsedTime(&mut milliseconds, start.handle(), self.handle()) }
            .check()?;
        // A start that came later gives a negative time, which reads as none.
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn is_reusable(&self) -> bool {
        self.timing == Timing::Untimed
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        if let Err(event) = self.context.event_cache.put(Handle(self.handle()), self.timing) {
            // SAFETY: this is its only owner, and a pending event may be destroyed.
            self.context.clean_up(|driver| unsafe { driver.cuEventDestroy(event.0) });
        }
    }
}
