//! Command queues.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use hal::{Buffer, Capabilities, Error, Event as _, Memcpy, Piece, Place, Result, Rows, Timing};
use opencl3::command_queue as cl;
use opencl3::error_codes::{CL_INVALID_VALUE, CL_MEM_COPY_OVERLAP};
use opencl3::types::cl_command_queue;

use crate::buffer::{BufferOffset, DeviceBuffer};
use crate::command::{Command, enqueue};
use crate::context::Context;
use crate::copy::CopyPlan;
use crate::driver::{call, lock, query};
use crate::event::{CommandLog, Event};
use crate::handle::{ClQueue, Handle};
use crate::{kernels, staging};

/// The longest pattern that `clEnqueueFillBuffer` takes.
const LONGEST_PATTERN: usize = 128;

/// Beyond this offset a driver's own fill and 2D copy are not used: NVIDIA's fill faults there.
const MAX_TRUSTED_OFFSET: usize = i32::MAX as usize;

/// The most bytes that one launch fills, so that work-items are numbered in 32 bits.
const LONGEST_LAUNCH: usize = 1 << 30;

pub(crate) struct Queue {
    /// The newest command. Its lock keeps the log in the queue's own order.
    newest: Mutex<Option<Event>>,
    /// True once other code has the handle, and so may enqueue work that is not in the log.
    is_shared: AtomicBool,
    /// A second queue, made for the first timed event. Profiling on the main one would slow every
    /// command: NVIDIA's driver takes twice as long for a small copy.
    profiling_queue: Mutex<Option<Handle<ClQueue>>>,
    handle: Handle<ClQueue>,
    log: Arc<CommandLog>,
}

impl Queue {
    pub(crate) fn create(context: &Arc<Context>) -> Result<Self> {
        Ok(Self::new(context, context.create_queue(0)?))
    }

    /// Retains an application's queue.
    ///
    /// # Safety
    ///
    /// `raw` is null, or a live queue of the loaded library.
    pub(crate) unsafe fn adopt(context: &Arc<Context>, raw: cl_command_queue) -> Result<Self> {
        let driver = context.driver();
        let handle = NonNull::new(raw).ok_or_else(|| Error::invalid("it is null"))?;
        // SAFETY: the queue is live.
        let (owner, device, properties): (*mut c_void, *mut c_void, u64) = unsafe {
            (
                query!(driver, clGetCommandQueueInfo(raw, cl::CL_QUEUE_CONTEXT))?,
                query!(driver, clGetCommandQueueInfo(raw, cl::CL_QUEUE_DEVICE))?,
                query!(driver, clGetCommandQueueInfo(raw, cl::CL_QUEUE_PROPERTIES))?,
            )
        };
        if (owner, device) != (context.raw(), context.adapter.device) {
            return Err(Error::invalid("it belongs to another context or device"));
        }
        if properties & cl::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(Error::invalid("it runs out of order, and a stream must run in order"));
        }
        // SAFETY: the queue is live, and retaining it makes a reference that is ours.
        let handle = unsafe {
            call!(driver, clRetainCommandQueue(raw))?;
            Handle::new(driver, handle)
        };
        let queue = Self::new(context, handle);
        queue.is_shared.store(true, Ordering::Release);
        Ok(queue)
    }

    fn new(context: &Arc<Context>, handle: Handle<ClQueue>) -> Self {
        Self {
            newest: Mutex::default(),
            is_shared: AtomicBool::new(false),
            profiling_queue: Mutex::default(),
            handle,
            log: CommandLog::new(context),
        }
    }

    fn context(&self) -> &Arc<Context> {
        &self.log.context
    }

    /// Logs the command that `enqueue` makes, which counts as failed if its `dependency` fails.
    fn push(
        &self,
        dependency: Option<Event>,
        enqueue: impl FnOnce() -> Result<Command>,
    ) -> Result<Event> {
        let _driver_lock = self.handle.driver.lock_if_needed();
        let mut newest = lock(&self.newest);
        let event = self.log.push(enqueue()?, dependency);
        *newest = Some(event.clone());
        Ok(event)
    }

    /// Logs the command that `enqueue` makes, and starts it.
    fn submit(&self, enqueue: impl FnOnce() -> Result<Command>) -> Result<()> {
        self.push(None, enqueue)?;
        flush(&self.handle)
    }

    fn push_marker(&self) -> Result<Event> {
        self.push(None, || barrier(&self.handle, None))
    }

    /// # Safety
    ///
    /// The [terms of use](Memcpy#terms-of-use), and the plan is of this queue's context.
    unsafe fn push_copy(&self, plan: CopyPlan<'_>, size: usize) -> Result<Event> {
        // SAFETY: the terms are the caller's.
        self.push(None, || unsafe { plan.enqueue(self.context(), &self.handle, size) })
    }

    /// # Safety
    ///
    /// As for [`Self::push_copy`].
    unsafe fn copy_staged(
        &self,
        plan: CopyPlan<'_>,
        pieces: impl Iterator<Item = Piece> + Clone,
    ) -> Result<()> {
        // SAFETY: the terms are the caller's, and `staging` keeps them for the copies that it asks for.
        unsafe {
            staging::copy(self.context(), plan, pieces, |plan, size| {
                let event = self.push_copy(plan, size)?;
                flush(&self.handle).map(|()| event)
            })
        }
    }

    /// The point after all work so far. Where the newest command's own event will do, it is free.
    fn record_untimed(&self) -> Result<Event> {
        let mut reusable = None;
        if !self.is_shared.load(Ordering::Acquire) {
            reusable = lock(&self.newest).clone().filter(|event| !event.has_failed());
        }
        let event = match reusable {
            Some(event) if event.is_resolved() => return Ok(event),
            Some(event) => event,
            None => self.push_marker()?,
        };
        flush(&self.handle)?;
        Ok(event)
    }

    /// The same point, with its time: the profiling queue waits for this one, takes a timestamp, and
    /// is waited for in turn.
    fn record_timed(&self) -> Result<Event> {
        if !self.context().adapter.info.has(Capabilities::TIMED_EVENTS) {
            return Err(Error::unsupported("this driver has no timer"));
        }
        let _driver_lock = self.handle.driver.lock_if_needed();
        let mut profiling = lock(&self.profiling_queue);
        let profiling = match &mut *profiling {
            Some(queue) => queue,
            none => none.insert(self.context().create_queue(cl::CL_QUEUE_PROFILING_ENABLE)?),
        };
        barrier(profiling, Some(self.record_untimed()?.command()))?;
        let timestamp = barrier(profiling, None)?;
        flush(profiling)?;
        let mut event = self.push(None, || barrier(&self.handle, Some(&timestamp)))?;
        flush(&self.handle)?;
        event.timestamp = Some(Arc::new(timestamp));
        Ok(event)
    }
}

/// Starts what has been enqueued. Until then a driver may hold it back for good.
fn flush(queue: &Handle<ClQueue>) -> Result<()> {
    // SAFETY: the queue is live.
    unsafe { call!(queue.driver, clFlush(queue.raw())) }
}

/// Enqueues a command that does nothing, after a flushed one of the same context if one is given.
fn barrier(queue: &Handle<ClQueue>, after: Option<&Command>) -> Result<Command> {
    // SAFETY: the queue is live, and so is the one event of the list.
    unsafe {
        match after.and_then(Command::event_to_wait_for) {
            Some(event) => enqueue!(queue, clEnqueueBarrierWithWaitList(), after 1, &event),
            None => enqueue!(queue, clEnqueueMarkerWithWaitList()),
        }
    }
}

/// Returns true if the driver refused a 2D copy for its shape. OpenCL refuses unequal pitches within
/// one buffer, which two blocks of a pool often share, and drivers differ on rows that interleave or
/// that end the buffer.
fn is_shape_refusal(error: &Error) -> bool {
    [CL_INVALID_VALUE, CL_MEM_COPY_OVERLAP]
        .iter()
        .any(|&status| error.code() == Some(status.into()))
}

// SAFETY: the queue runs in order, and each command names only the caller's bytes.
unsafe impl Memcpy for Queue {
    unsafe fn copy(&self, dst: Place<'_>, src: Place<'_>, size: usize) -> Result<()> {
        let plan = CopyPlan::require(self.context(), dst, src)?;
        if plan.needs_staging() {
            let whole = Piece { dst: 0, src: 0, len: size };
            // SAFETY: the terms are the caller's.
            return unsafe { self.copy_staged(plan, std::iter::once(whole)) };
        }
        // SAFETY: the terms are the caller's.
        let event = unsafe { self.push_copy(plan, size) }?;
        // Resolved now, it needs no flush and no wait, which cost a small copy a quarter of its time.
        if plan.blocks(size) && matches!(event.is_complete(), Ok(true)) {
            return Ok(());
        }
        flush(&self.handle)
    }

    unsafe fn copy_rows(&self, dst: Place<'_>, src: Place<'_>, rows: Rows) -> Result<()> {
        let Rows { width, height, dst_pitch, src_pitch } = rows;
        let is_far = |start: BufferOffset<'_>, pitch: usize| {
            start.offset.saturating_add(pitch.saturating_mul(height)) > MAX_TRUSTED_OFFSET
        };
        let plan = match CopyPlan::require(self.context(), dst, src)? {
            plan if plan.needs_staging() => {
                let row = |row| Piece { dst: row * dst_pitch, src: row * src_pitch, len: width };
                // SAFETY: the terms are the caller's.
                return unsafe { self.copy_staged(plan, (0..height).map(row)) };
            }
            CopyPlan::Copy(dst, src) if is_far(dst, dst_pitch) || is_far(src, src_pitch) => {
                CopyPlan::Kernel(dst, src)
            }
            CopyPlan::Read(..) | CopyPlan::Write(..)
                if dst_pitch.max(src_pitch) > MAX_TRUSTED_OFFSET =>
            {
                return Err(Error::unsupported("copy engines take pitches of 31 bits"));
            }
            plan => plan,
        };
        let submit = |plan: CopyPlan<'_>| {
            // SAFETY: the terms are the caller's.
            self.submit(|| unsafe { plan.enqueue_rows(self.context(), &self.handle, rows) })
        };
        match submit(plan) {
            Err(error) if is_shape_refusal(&error) => match plan {
                CopyPlan::Copy(dst, src) => submit(CopyPlan::Kernel(dst, src)),
                _ => Err(Error::unsupported("the driver refuses rows of this shape")),
            },
            result => result,
        }
    }

    unsafe fn copy_pieces(&self, dst: Place<'_>, src: Place<'_>, pieces: &[Piece]) -> Result<()> {
        let plan = CopyPlan::require(self.context(), dst, src)?;
        if plan.needs_staging() || (plan.uses_borrowed_memory() && staging::is_worthwhile(pieces)) {
            // SAFETY: the terms are the caller's.
            return unsafe { self.copy_staged(plan, pieces.iter().copied()) };
        }
        let queued = pieces.iter().try_for_each(|piece| {
            let (dst, src) = (dst.advance(piece.dst), src.advance(piece.src));
            let plan = CopyPlan::require(self.context(), dst, src)?;
            // SAFETY: the terms are the caller's.
            unsafe { self.push_copy(plan, piece.len) }.map(drop)
        });
        queued.and(flush(&self.handle))
    }

    unsafe fn fill(&self, dst: &dyn Buffer, range: Range<usize>, pattern: &[u8]) -> Result<()> {
        let dst = DeviceBuffer::of(self.context(), dst)
            .ok_or_else(|| Error::unsupported("OpenCL fills only a cl_mem of its own context"))?;
        if dst.restrictions.kernels_only || range.end > MAX_TRUSTED_OFFSET {
            return range.clone().step_by(LONGEST_LAUNCH).try_for_each(|start| {
                let part = start..range.end.min(start + LONGEST_LAUNCH);
                // SAFETY: the terms are the caller's, and each part starts on a whole pattern.
                self.submit(|| unsafe {
                    kernels::fill(self.context(), &self.handle, dst, part, pattern)
                })
            });
        }
        let (unit, bytes) = (pattern.len(), pattern.as_ptr().cast());
        if !unit.is_power_of_two() || unit > LONGEST_PATTERN || !range.start.is_multiple_of(unit) {
            return Err(Error::unsupported("OpenCL fills with aligned powers of two up to 128"));
        }
        // SAFETY: the terms are the caller's, and the driver copies the pattern.
        self.submit(|| unsafe {
            enqueue!(
                self.handle,
                clEnqueueFillBuffer(dst.raw(), bytes, unit, range.start, range.len())
            )
        })
    }

    fn record(&self, timing: Timing) -> Result<Box<dyn hal::Event>> {
        Ok(Box::new(match timing {
            Timing::Untimed => self.record_untimed()?,
            Timing::Timed => self.record_timed()?,
        }))
    }

    fn wait(&self, event: &dyn hal::Event) -> Result<()> {
        let event = event
            .downcast_ref::<Event>()
            .filter(|event| event.log.context.raw() == self.context().raw())
            .ok_or_else(|| Error::unsupported("a queue waits only for events of its context"))?;
        if matches!(event.is_complete(), Ok(true)) {
            return Ok(());
        }
        self.push(Some(event.clone()), || barrier(&self.handle, Some(event.command())))?;
        flush(&self.handle)
    }

    /// The queue is proved idle when the driver has reported the end of every command in the log, and
    /// the log holds all of the queue's work or ends with a marker. Failing that, `clFinish` decides.
    /// It is the last resort because rusticl's overlooks work that has been flushed.
    fn synchronize(&self) -> Result<()> {
        let needs_marker = self.is_shared.load(Ordering::Acquire) || !self.log.is_confirmed();
        let mut is_covered = !needs_marker || self.push_marker().is_ok();
        let mut failure = None;
        let newest = lock(&self.newest).clone();
        if let Some(newest) = newest {
            if !newest.is_resolved() {
                // The wait reports a queue that is broken.
                _ = flush(&self.handle);
            }
            failure = newest.synchronize().err();
            if newest.has_failed() {
                failure = self.log.take_failure();
                // Another thread has reported it. A marker that fails may end ahead of earlier work.
                if failure.is_none() && needs_marker {
                    is_covered = false;
                }
            }
        }
        let mut finished = Ok(());
        if !is_covered || !self.log.is_confirmed() {
            // SAFETY: the queue is live.
            finished = unsafe { call!(self.handle.driver, clFinish(self.handle.raw())) };
        }
        failure.map_or(finished, Err)
    }

    fn with_context(&self, body: &mut dyn FnMut()) -> Result<()> {
        body();
        // The body has run, so this must not fail. The next event reports a queue that is broken.
        _ = flush(&self.handle);
        Ok(())
    }

    fn native(&self) -> *mut c_void {
        self.is_shared.store(true, Ordering::Release);
        self.handle.raw()
    }
}

impl Drop for Queue {
    /// Empties the log. Its entries may refer to other logs that refer back, which would leak both.
    fn drop(&mut self) {
        let newest = lock(&self.newest).take();
        if let Some(Err(error)) = newest.map(|event| event.synchronize()) {
            tracing::debug!(%error, "a dropped OpenCL queue had failed");
        }
    }
}
