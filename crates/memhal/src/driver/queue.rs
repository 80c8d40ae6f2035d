//! A backend's in-order queue.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use hal::{Error, ErrorKind, Location, Memcpy, Place, QueueOptions, Result, Timing};

use super::deferred::Deferred;
use super::{Owner, RawBuffer, RawDevice, RawEvent};
use crate::shape::Shape;
use crate::sys::fork::ParentOnly;

/// A queue that belongs to one stream. The free thread destroys it, since that may block.
pub(crate) struct OwnedQueue {
    parts: Deferred<(Box<dyn Memcpy>, Option<Owner>)>,
    device: Arc<RawDevice>,
}

impl OwnedQueue {
    pub(crate) fn create(device: &Arc<RawDevice>, options: QueueOptions) -> Result<Self> {
        device.frees().throttle();
        Ok(Self::new(device, device.create_queue(options)?, None))
    }

    /// Wraps another library's queue. On failure, `owner` comes back with the error.
    ///
    /// # Safety
    ///
    /// `raw` is an in-order queue of the device's context, which lives as long as `owner`.
    pub(crate) unsafe fn adopt<O: Send + 'static>(
        device: &Arc<RawDevice>,
        raw: *mut c_void,
        owner: O,
    ) -> Result<Self, (Error, O)> {
        device.frees().throttle();
        // SAFETY: the caller vouches for the queue, and its owner is dropped after the wrapper.
        match device.call(|device| unsafe { device.adopt_queue(raw) }) {
            Ok(backend) => Ok(Self::new(device, backend, Some(Owner::new(device.frees(), owner)))),
            Err(error) => Err((error, owner)),
        }
    }

    fn new(device: &Arc<RawDevice>, backend: Box<dyn Memcpy>, owner: Option<Owner>) -> Self {
        Self { parts: Deferred::new(device.frees(), (backend, owner)), device: Arc::clone(device) }
    }

    #[inline]
    pub(crate) fn device(&self) -> &Arc<RawDevice> {
        &self.device
    }

    #[inline]
    pub(crate) fn get(&self) -> Queue<'_> {
        Queue { device: &self.device, backend: &*self.parts.0 }
    }
}

/// How [draining](Queue::drain) a queue ended.
pub(crate) enum Drained {
    /// All its work has ended well.
    Clean,
    /// All its work has ended, and some failed. The driver has now forgotten that.
    AfterFailure(Error),
    /// Its work may still be running, and the device is lost for this reason.
    Unproven(Error),
}

impl Drained {
    pub(crate) fn into_result(self) -> Result<()> {
        match self {
            Drained::Clean => Ok(()),
            Drained::AfterFailure(error) | Drained::Unproven(error) => Err(error),
        }
    }
}

/// A borrowed queue: a stream's, or an internal one.
///
/// The unsafe methods have the [terms of use](Memcpy#terms-of-use) of the contract.
#[derive(Clone, Copy)]
pub(crate) struct Queue<'a> {
    pub(super) device: &'a RawDevice,
    pub(super) backend: &'a dyn Memcpy,
}

impl Queue<'_> {
    /// Queues a copy in one call if the backend has one for the shape, and otherwise run by run.
    ///
    /// # Safety
    ///
    /// The terms of use hold, and the shape is not empty.
    #[inline]
    pub(crate) unsafe fn copy(
        self,
        dst: Place<'_>,
        src: Place<'_>,
        shape: &Shape<'_>,
    ) -> Result<()> {
        let queue = self.backend;
        // SAFETY: the caller's terms cover the shape, and so each of its runs.
        self.device.call(|_| unsafe {
            let in_one_call = match shape {
                Shape::Flat(size) => return queue.copy(dst, src, *size),
                Shape::Rows(rows) => queue.copy_rows(dst, src, *rows),
                Shape::Pieces(pieces) => queue.copy_pieces(dst, src, pieces),
            };
            match in_one_call {
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    shape.runs().try_for_each(|run| {
                        queue.copy(dst.advance(run.dst), src.advance(run.src), run.len)
                    })
                }
                answer => answer,
            }
        })
    }

    /// # Safety
    ///
    /// The terms of use hold, and the range is a whole number of patterns.
    pub(crate) unsafe fn fill(
        self,
        dst: &RawBuffer,
        range: Range<usize>,
        pattern: &[u8],
    ) -> Result<()> {
        // SAFETY: the caller's terms.
        self.device.call(|_| unsafe { self.backend.fill(dst.backend(), range, pattern) })
    }

    /// # Safety
    ///
    /// The terms of use hold.
    pub(crate) unsafe fn prefetch(
        self,
        buffer: &RawBuffer,
        range: Range<usize>,
        to: Location,
    ) -> Result<()> {
        // SAFETY: the caller's terms.
        self.device.call(|_| unsafe { self.backend.prefetch(buffer.backend(), range, to) })
    }

    #[inline]
    pub(crate) fn record(self, timing: Timing) -> Result<RawEvent> {
        self.device.frees().activity().note_use();
        let event = self.device.call_to_create(|_| self.backend.record(timing))?;
        let is_reusable = timing == Timing::Untimed && event.is_reusable();
        Ok(RawEvent { backend: ParentOnly::new(event), is_reusable })
    }

    /// `event` is reusable and of this queue, and its work has ended.
    #[inline]
    pub(crate) fn record_again(self, event: &mut RawEvent) -> Result<()> {
        self.device.frees().activity().note_use();
        self.device.call(|_| self.backend.record_again(&mut **event.backend))
    }

    /// Holds later work until `event` completes, without blocking.
    pub(crate) fn wait(self, event: &RawEvent) -> Result<()> {
        self.device.call(|_| self.backend.wait(&**event.backend))
    }

    /// `function` does not unwind.
    pub(crate) fn launch_host_function(self, function: Box<dyn FnOnce() + Send>) -> Result<()> {
        self.device.call(|_| self.backend.call(function))
    }

    /// Runs `body` with the queue's context current on this thread.
    pub(crate) fn with_context<R>(self, body: impl FnOnce() -> R) -> Result<R> {
        let mut body = Some(body);
        let mut result = None;
        let mut run = || result = body.take().map(|body| body());
        self.device.call_to_clean_up(|| self.backend.with_context(&mut run))?;
        result.ok_or_else(|| Error::new(ErrorKind::Driver, "the backend did not enter its context"))
    }

    pub(crate) fn is_capturing(self) -> Result<bool> {
        self.device.call(|_| self.backend.is_capturing())
    }

    pub(crate) fn native(self) -> *mut c_void {
        self.backend.native()
    }

    /// Blocks until all work queued so far has ended, if the driver will confirm that.
    ///
    /// A driver reports a failure once, and may return at once when it does. So only a later success
    /// proves that the queue touches no more memory.
    pub(crate) fn drain(self) -> Drained {
        const RETRIES: usize = 4;
        let synchronize = || self.device.call_to_clean_up(|| self.backend.synchronize());
        match synchronize() {
            Ok(()) => Drained::Clean,
            Err(error) if (0..RETRIES).any(|_| synchronize().is_ok()) => {
                Drained::AfterFailure(error)
            }
            Err(error) => Drained::Unproven(self.device.health.mark_unproven(&error)),
        }
    }
}
