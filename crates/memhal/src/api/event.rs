//! Points in a stream.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Capabilities, Error, Result};

use super::Stream;
use crate::driver::{RawDevice, RawEvent};
use crate::order::Fence;
use crate::transfer;

/// A point in a stream, to poll, wait for, await or time.
///
/// A [queued release](crate::Mem::queue_release_external) gives one too.
///
/// Work on a [`Mem`](crate::Mem) needs none to be ordered. An event fails if work before it did,
/// unless [`Stream::synchronize`] had reported that already.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let stream = Device::best()?.stream()?;
/// let mut mem = stream.alloc::<u8>(1 << 20, Kind::Device)?;
/// let start = stream.record_timed()?;
/// stream.fill(&mut mem, 1)?;
/// let end = stream.record_timed()?;
/// println!("the fill took {:?}", end.elapsed_since(&start)?);
/// assert!(end.is_complete()?);
/// # Ok::<(), memhal::Error>(())
/// ```
#[doc(alias = "cudaEvent_t", alias = "CUevent", alias = "cl_event", alias = "aclrtEvent")]
#[derive(Clone)]
pub struct Event {
    pub(crate) fence: Fence,
    pub(super) device: Arc<RawDevice>,
    timer: Option<Arc<RawEvent>>,
    /// An earlier failure on the stream, which nobody had been told of when this was recorded.
    earlier_failure: Result<()>,
}

// A panic leaves none of its state half-changed, and nor does it a backend's.
impl std::panic::UnwindSafe for Event {}
impl std::panic::RefUnwindSafe for Event {}

/// # Events
impl Stream {
    /// Marks the point after all work queued so far.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] while the stream captures a graph.
    #[doc(alias = "cudaEventRecord", alias = "aclrtRecordEvent", alias = "clEnqueueMarker")]
    pub fn record(&self) -> Result<Event> {
        self.timeline().check_not_capturing("record an event on a stream")?;
        let event = self.event(self.timeline().fence(), None);
        self.context.device().check().map(|()| event)
    }

    /// Marks that point with an event that notes when it is reached, which costs more.
    ///
    /// # Errors
    ///
    /// As for [`record`](Self::record). [`Unsupported`] if the device does not time events, and
    /// [`OutOfMemory`] if its driver has none left.
    pub fn record_timed(&self) -> Result<Event> {
        self.timeline().check_not_capturing("record an event on a stream")?;
        if !self.device().info().has(Capabilities::TIMED_EVENTS) {
            return Err(Error::unsupported(format!("{} does not time events", self.device())));
        }
        let (fence, timer) = self.timeline().timed_fence()?;
        Ok(self.event(fence, Some(timer)))
    }

    /// Holds later work until `event` is reached.
    ///
    /// It blocks only for an event that the device cannot wait for, such as another backend's.
    ///
    /// # Errors
    ///
    /// As for [`record`](Self::record), and the failure of the work before `event`, if that is known.
    #[doc(alias = "cudaStreamWaitEvent", alias = "aclrtStreamWaitEvent")]
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.timeline().check_not_capturing("make a stream wait")?;
        transfer::submit(&self.context, &[], || self.context.wait_for(&event.fence))?;
        event.outcome()
    }

    fn event(&self, fence: Fence, timer: Option<Arc<RawEvent>>) -> Event {
        let earlier_failure = self.timeline().unreported_failure();
        Event { fence, device: Arc::clone(self.context.device()), timer, earlier_failure }
    }
}

impl Event {
    /// For work that is on no stream.
    pub(super) fn of(fence: Fence, device: &Arc<RawDevice>) -> Self {
        Self { fence, device: Arc::clone(device), timer: None, earlier_failure: Ok(()) }
    }

    fn outcome(&self) -> Result<()> {
        self.earlier_failure.clone().and(self.fence.outcome())
    }

    /// Returns true if the stream has reached the event. It never waits.
    ///
    /// # Errors
    ///
    /// The failure of work before it, as soon as that is known. Other work on the stream may still be
    /// running then: [`synchronize`](Self::synchronize) waits for it.
    #[doc(alias = "cudaEventQuery", alias = "aclrtQueryEventStatus")]
    pub fn is_complete(&self) -> Result<bool> {
        self.device.check()?;
        let has_ended = self.fence.poll()?;
        self.device.check().and(self.outcome()).map(|()| has_ended)
    }

    /// Blocks until the stream has reached the event.
    ///
    /// # Errors
    ///
    /// The failure of work before it.
    #[doc(
        alias = "cudaEventSynchronize",
        alias = "aclrtSynchronizeEvent",
        alias = "clWaitForEvents"
    )]
    pub fn synchronize(&self) -> Result<()> {
        self.device.check()?;
        self.fence.wait()?;
        self.outcome()
    }

    /// Returns the device's time from `start` to this event, after waiting for both.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] unless both come from [`Stream::record_timed`], on one device. Otherwise as
    /// for [`synchronize`](Self::synchronize).
    #[doc(alias = "cudaEventElapsedTime", alias = "aclrtEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let Some((to, from)) = self.timer.as_ref().zip(start.timer.as_ref()) else {
            return Err(Error::invalid("only events from Stream::record_timed can be timed"));
        };
        if !Arc::ptr_eq(&self.device, &start.device) {
            return Err(Error::invalid("events of two devices have no common clock"));
        }
        start.synchronize()?;
        self.synchronize()?;
        self.device.elapsed_time(from, to)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("timed", &self.timer.is_some()).finish_non_exhaustive()
    }
}
