//! A queue whose work is numbered.

use std::sync::Arc;

use hal::{Error, ErrorKind, Result, Timing};

use super::progress::{BACKLOG, Progress, Reservation};
use super::{Fence, Fences};
use crate::driver::{OwnedQueue, Queue, RawDevice, RawEvent, When};
use crate::sys::sync::atomic::{AtomicBool, Ordering};
use crate::sys::{fork, host_function};

/// The moment before some work is ordered and queued.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

/// A backend's queue, with an event after each piece of work.
///
/// Fences do not keep it alive. Once it is dropped, the queue goes as soon as its work has ended.
pub(crate) struct Timeline {
    progress: Arc<Progress>,
    /// Whether code outside memhal has the driver's handle, and so may queue work or capture a graph.
    is_exposed: AtomicBool,
}

impl Timeline {
    pub(crate) fn new(queue: OwnedQueue) -> Arc<Self> {
        let progress = Progress::new(queue);
        progress.queue.device().frees().activity().watch(Arc::<Progress>::downgrade(&progress));
        Arc::new(Self { progress, is_exposed: AtomicBool::new(false) })
    }

    #[inline]
    pub(crate) fn queue(&self) -> Queue<'_> {
        self.progress.queue.get()
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        self.progress.queue.device()
    }

    #[inline]
    pub(super) fn progress(&self) -> *const Progress {
        Arc::as_ptr(&self.progress)
    }

    /// Notes that code outside memhal has the driver's handle.
    pub(crate) fn expose(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    /// Returns true if its work is being captured into a graph. Fails if it cannot take work from here.
    #[inline]
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        if self.is_exposed.load(Ordering::Relaxed) {
            return self.queue().is_capturing();
        }
        self.device().check().and_then(|()| host_function::check()).map(|()| false)
    }

    pub(crate) fn check_not_capturing(&self, attempt: &str) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid(format!("cannot {attempt} while it captures a graph")));
        }
        Ok(())
    }

    /// Notes that work is about to be queued, for [`fence_after`](Self::fence_after).
    #[inline]
    pub(crate) fn ticket(&self) -> Ticket {
        Ticket(self.progress.failures())
    }

    /// The fence of the work queued since `ticket`. If no event can be had, it waits for that work.
    pub(crate) fn fence_after(&self, ticket: Ticket) -> Fence {
        let mut reserved = self.progress.reserve(ticket.0);
        let reused = reserved.spent.take().and_then(|event| self.record_again(event));
        match reused.map_or_else(|| self.record_or_wait(Timing::Untimed), Ok) {
            Ok(event) => self.publish(reserved, Some(event)),
            Err(error) => {
                let fence = self.publish(reserved, None);
                // The fence keeps any failure.
                _ = fence.wait();
                tracing::debug!(%error, "no event; waited for the stream instead");
                fence
            }
        }
    }

    /// A fence after all work queued so far. If no event can be had, it waits for that work.
    pub(crate) fn fence(&self) -> Fence {
        self.fence_after(self.ticket())
    }

    /// A fence after all work queued so far, unless that would take a wait.
    #[cfg(any(feature = "cudarc-019", feature = "dlpack"))]
    pub(crate) fn try_fence(&self) -> Option<Fence> {
        let reserved = self.progress.reserve(self.progress.failures_now());
        let event = Arc::new(self.queue().record(Timing::Untimed).ok()?);
        Some(self.publish(reserved, Some(event)))
    }

    /// A fence after all work queued so far, and its event, which notes when it is reached.
    pub(crate) fn timed_fence(&self) -> Result<(Fence, Arc<RawEvent>)> {
        let reserved = self.progress.reserve(self.ticket().0);
        let event = self.record_or_wait(Timing::Timed)?;
        Ok((self.publish(reserved, Some(Arc::clone(&event))), event))
    }

    /// Returns `None` if another thread still holds the event, or the driver refuses it.
    fn record_again(&self, mut event: Arc<RawEvent>) -> Option<Arc<RawEvent>> {
        self.queue().record_again(Arc::get_mut(&mut event)?).ok()?;
        Some(event)
    }

    /// Records an event. While the driver has none left, it waits for older ones to come back.
    fn record_or_wait(&self, timing: Timing) -> Result<Arc<RawEvent>> {
        loop {
            match self.queue().record(timing) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.progress.wait(self.progress.oldest_event(0).ok_or(error)?)?;
                }
                answer => return answer.map(Arc::new),
            }
        }
    }

    fn publish(&self, reserved: Reservation, event: Option<Arc<RawEvent>>) -> Fence {
        let Reservation { epoch, sequence, backlog, .. } = reserved;
        self.progress.publish(sequence, event);
        if backlog > BACKLOG
            && let Some(older) = self.progress.oldest_event(BACKLOG / 2 - 1)
        {
            _ = self.progress.poll(older);
        }
        Fence::Stream { epoch, sequence }
    }

    fn latest_fence(&self) -> Fence {
        let (epoch, sequence) = self.progress.latest();
        Fence::Stream { epoch, sequence }
    }

    /// Holds later work until `fence` has ended: on the device if it can, and otherwise by blocking
    /// now. The caller checks the fence's outcome afterwards.
    pub(crate) fn wait_for(&self, fence: &Fence) -> Result<()> {
        if let Fence::External(external) = fence {
            return self.wait_for(&external.resolve()?);
        }
        if self.try_wait_for(fence)? { Ok(()) } else { fence.wait() }
    }

    /// As [`wait_for`](Self::wait_for), but returns false where that would block.
    pub(crate) fn try_wait_for(&self, fence: &Fence) -> Result<bool> {
        if fence.is_on(self) {
            return Ok(true);
        }
        if let Fence::External(external) = fence {
            return external.try_resolve()?.map_or(Ok(false), |fence| self.try_wait_for(&fence));
        }
        if fence.poll()? {
            return Ok(true);
        }
        if let Fence::Stream { epoch, sequence } = fence
            && fence.outcome().is_ok()
            && let Some(event) = epoch.live_stream().and_then(|stream| stream.event(*sequence))
            && self.queue().wait(&event).is_ok()
        {
            if epoch.has_host_functions() {
                let (own_epoch, first) = self.progress.next();
                epoch.add_dependent(*sequence, &own_epoch, first);
            }
            return Ok(true);
        }
        // The work may have ended since it was polled, and taken its event with it.
        fence.poll()
    }

    /// Queues `function`. If it panics, the work behind it fails, here and on streams that wait for it.
    pub(crate) fn launch_host_function(
        &self,
        function: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let (epoch, first) = self.progress.next();
        epoch.note_host_function();
        self.queue().launch_host_function(Box::new(move || {
            if let Some(message) = host_function::run(function) {
                let reason = format!("a function queued with Launch::call panicked: {message}");
                epoch.fail_with_dependents(first, &Error::new(ErrorKind::Driver, reason));
            }
        }))
    }

    /// Blocks until all work queued so far has ended, well or not.
    pub(crate) fn wait_until_idle(&self) -> Result<()> {
        self.check_not_capturing("wait for a stream")?;
        let is_exposed = self.is_exposed.load(Ordering::Relaxed);
        let fence = if is_exposed { self.fence() } else { self.latest_fence() };
        fence.wait().and(self.device().check())
    }

    /// The first failure that has not been taken.
    pub(crate) fn unreported_failure(&self) -> Result<()> {
        self.progress.unreported_failure().map_or(Ok(()), Err)
    }

    /// The first failure since this was last asked.
    pub(crate) fn take_failure(&self) -> Result<()> {
        self.progress.take_unreported_failure().map_or(Ok(()), Err)
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        let progress = Arc::clone(&self.progress);
        if fork::is_child() {
            return std::mem::forget(progress);
        }
        let retired = Retired(Some(progress));
        Fences::from(self.latest_fence()).then_drop(self.device().frees(), retired, 0, When::Soon);
    }
}

/// What is left of a dropped timeline until its work has ended.
struct Retired(Option<Arc<Progress>>);

impl Drop for Retired {
    /// A thread that is asking about a fence holds the progress for that long. The queue stays with the
    /// free queue meanwhile, so that a drain sees it destroyed.
    fn drop(&mut self) {
        let Some(progress) = self.0.take() else { return };
        let (queue, unused) = (Arc::clone(&progress.queue), progress.dropped.fence());
        let frees = Arc::clone(queue.device().frees());
        drop(progress);
        Fences::from(unused).then_drop(&frees, queue, 0, When::Soon);
    }
}
