//! Following cudarc's work on lent memory, on whichever stream it runs.
//!
//! All ordering passes through the shared stream, the *primary* one. Work there needs nothing more.
//! Work on another stream is a [`CrossStreamUse`]: that stream first waits for the primary stream, which
//! later waits for an event that cudarc records behind the work. Work with no such event is
//! *unrecorded*, and the only way left is to wait for its whole context.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::sys::{CUresult, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, LaunchArgs, PushKernelArg};
use hal::Access;

use super::SharedStream;
use super::cross_stream::{CrossStreamUse, StandIn};
use crate::interop;
use crate::order::{ExternalWork, Fence, Timeline};
use crate::sys::sync::Mutex;
use crate::sys::{fork, rank};

/// All that cudarc does with the memory of one guard.
pub(super) struct CudarcWork {
    primary: Arc<CudaStream>,
    timeline: Arc<Timeline>,
    /// The thread that the primary stream belongs to, if it is a per-thread stream.
    thread: Option<ThreadId>,
    /// `None` if the caller orders the work, and the memory is only kept alive.
    access: Option<Access>,
    others: Mutex<OtherStreams, { rank::CUDARC_USES }>,
}

/// The work that did not run on the primary stream.
#[derive(Default)]
struct OtherStreams {
    uses: Vec<CrossStreamUse>,
    /// The contexts that have unrecorded work.
    unrecorded: Vec<Arc<CudaContext>>,
}

impl OtherStreams {
    fn note_unrecorded(&mut self, context: &Arc<CudaContext>) {
        if !self.unrecorded.contains(context) {
            self.unrecorded.push(Arc::clone(context));
        }
    }
}

impl CudarcWork {
    pub(super) fn new(stream: &SharedStream, access: Option<Access>) -> Self {
        let primary = Arc::clone(stream.as_cudarc());
        let thread =
            (primary.cu_stream().addr() == interop::PER_THREAD).then(|| thread::current().id());
        Self {
            primary,
            timeline: Arc::clone(stream.timeline()),
            thread,
            access,
            others: Mutex::default(),
        }
    }

    /// Readies `stream` for a call, and gives the event that must be recorded behind it.
    pub(super) fn begin_call(&self, stream: &CudaStream) -> Option<Arc<CudaEvent>> {
        let mut others = self.others.lock();
        let is_primary = stream.cu_stream() == self.primary.cu_stream()
            && stream.context() == self.primary.context()
            && self.is_primary_thread();
        let prepared = self.with_cudarc(stream.context(), || {
            if self.access.is_some() {
                self.prepare(&mut others, stream)?;
                if !is_primary {
                    stream.join(&self.primary)?;
                }
            }
            if is_primary || is_capturing(stream)? {
                return Ok(None);
            }
            let event = CrossStreamUse::event_for(stream)?;
            match &event {
                Some(event) => others.uses.push(CrossStreamUse::Call(Arc::clone(event))),
                None => others.note_unrecorded(stream.context()),
            }
            Ok(event)
        });
        prepared.unwrap_or_else(|error| {
            // The call cannot be stopped, so it is ordered the slow way. cudarc's next call fails.
            others.note_unrecorded(stream.context());
            self.wait_for_unrecorded(&others.unrecorded);
            stream.context().record_err::<()>(Err(error));
            None
        })
    }

    /// Gives `address` to a kernel launch.
    ///
    /// # Safety
    ///
    /// This value outlives the launch, and [`forget_uses`](Self::forget_uses) is not called meanwhile.
    pub(super) unsafe fn push<'a>(&self, launch: &mut LaunchArgs<'a>, address: &'a u64) {
        let (mut others, context) = (self.others.lock(), self.primary.context());
        let stand_in = self.with_cudarc(context, || {
            if self.access.is_some() {
                self.prepare(&mut others, &self.primary)?;
            }
            if self.access.is_some() && context.is_managing_stream_synchronization() {
                return StandIn::new(&self.primary, *address).map(Some);
            }
            if !self.is_primary_thread() {
                others.note_unrecorded(context);
            }
            Ok(None)
        });
        if let Ok(Some(stand_in)) = stand_in {
            // SAFETY: nothing else refers to the new slice, which stays among the uses.
            launch.arg(unsafe { &mut *stand_in.as_ptr() });
            others.uses.push(CrossStreamUse::Launch(stand_in));
        } else {
            // cudarc looks for a recorded error first, so a refused launch does not run.
            context.record_err(stand_in);
            launch.arg(address);
        }
    }

    /// Makes the primary stream wait for all work so far, which can then be forgotten.
    ///
    /// # Safety
    ///
    /// Nothing refers to a use's event or stand-in any more.
    pub(super) unsafe fn forget_uses(&self) {
        let mut others = self.others.lock();
        if self.access.is_some() && !self.is_capturing() {
            self.join_uses(&mut others);
            self.wait_for_unrecorded(&others.unrecorded);
            *others = OtherStreams::default();
        }
    }

    /// Refuses a capture, and makes the primary stream wait for all that a new use of tracked memory must follow.
    fn prepare(&self, others: &mut OtherStreams, stream: &CudaStream) -> Result<(), DriverError> {
        if is_capturing(stream)? {
            // This invalidates the capture, so that no graph comes of it that uses tracked memory.
            let _ = stream.synchronize();
            return Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
        }
        if self.access == Some(Access::Write) {
            others.uses.iter().try_for_each(|other| other.order_before(&self.primary))?;
            self.wait_for_unrecorded(&others.unrecorded);
        }
        if !self.is_primary_thread() {
            self.primary.context().synchronize()?;
        }
        Ok(())
    }

    fn join_from_any_thread(&self, others: &mut OtherStreams) {
        self.join_uses(others);
        if !self.is_primary_thread() {
            others.note_unrecorded(self.primary.context());
        }
    }

    /// Makes the primary stream wait for the uses. Those for which that fails count as unrecorded.
    fn join_uses(&self, others: &mut OtherStreams) {
        let unjoined = others.uses.iter().filter(|other| {
            let join = || other.order_before(&self.primary).map(|()| !other.is_unrecorded());
            self.with_cudarc(self.primary.context(), join) != Ok(true)
        });
        let contexts: Vec<_> =
            unjoined.map(|other| Arc::clone(other.context(&self.primary))).collect();
        contexts.iter().for_each(|context| others.note_unrecorded(context));
    }

    fn wait_for_unrecorded(&self, contexts: &[Arc<CudaContext>]) {
        if !contexts.is_empty() {
            for context in contexts.iter().chain([self.primary.context()]) {
                context.record_err(self.with_cudarc(context, || context.synchronize()));
            }
        }
    }

    fn is_primary_thread(&self) -> bool {
        self.thread.is_none_or(|thread| thread == thread::current().id())
    }

    /// Calls cudarc, and then puts back the thread's current context. An error that cudarc holds for
    /// its next caller would fail these calls instead, so it is set aside meanwhile.
    fn with_cudarc<R>(
        &self,
        context: &CudaContext,
        calls: impl FnOnce() -> Result<R, DriverError>,
    ) -> Result<R, DriverError> {
        let held = context.check_err();
        let answer = self.timeline.queue().with_context(calls);
        context.record_err(held);
        answer.unwrap_or(Err(DriverError(CUresult::CUDA_ERROR_INVALID_CONTEXT)))
    }
}

impl ExternalWork for CudarcWork {
    fn is_capturing(&self) -> bool {
        interop::is_capturing(&self.timeline)
    }

    fn fence(&self) -> Fence {
        let mut others = self.others.lock();
        self.join_from_any_thread(&mut others);
        let unrecorded = others.unrecorded.clone();
        drop(others);
        if !unrecorded.is_empty() {
            tracing::debug!("no event follows cudarc's work; waiting for its whole context");
            self.wait_for_unrecorded(&unrecorded);
        }
        self.timeline.fence()
    }

    fn try_fence(&self) -> Option<Fence> {
        // The holder of the lock may be waiting for a whole context.
        let mut others = self.others.try_lock()?;
        self.join_from_any_thread(&mut others);
        let is_all_recorded = others.unrecorded.is_empty();
        drop(others);
        if is_all_recorded { self.timeline.try_fence() } else { None }
    }
}

impl Drop for CudarcWork {
    fn drop(&mut self) {
        let others = std::mem::take(self.others.get_mut());
        if fork::is_child() {
            std::mem::forget((others, Arc::clone(&self.primary)));
        } else if !others.uses.is_empty() {
            let _ = self.with_cudarc(self.primary.context(), || {
                drop(others);
                Ok(())
            });
        }
    }
}

pub(super) fn is_capturing(stream: &CudaStream) -> Result<bool, DriverError> {
    Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}
