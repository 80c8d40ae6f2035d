//! A stream, ours or another library's.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUstream, CUstream_flags, CUstream_st};
use hal::{Priority, Result, Timing};

use crate::abi::Handle;
use crate::context::{Context, ContextGuard};
use crate::driver::Driver;
use crate::event::CudaEvent;
use crate::sync::lock;

/// The handle that stands for the calling thread's own default stream.
const PER_THREAD: usize = 2;

pub(crate) type HostFunction = Box<dyn FnOnce() + Send>;

pub(crate) struct Stream {
    context: Arc<Context>,
    handle: Handle<CUstream_st>,
    origin: Origin,
}

enum Origin {
    Owned,
    Borrowed,
    /// The per-thread default stream, which is a different stream on each thread. To make one
    /// in-order queue of them, each call waits for the event that the previous call stored here.
    PerThread(Mutex<Option<CudaEvent>>),
}

/// A stream whose context is current.
#[derive(Clone, Copy)]
pub(crate) struct BoundStream<'a> {
    pub(crate) driver: &'a Driver,
    pub(crate) handle: CUstream,
}

impl Stream {
    pub(crate) fn create(context: &Arc<Context>, priority: Priority) -> Result<Self> {
        let (mut handle, flags) = (ptr::null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        let driver = context.enter()?;
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: each call writes only the values that it is pointed to.
        unsafe {
            // The default priority is the least.
            if priority == Priority::High && driver.cuStreamCreateWithPriority.is_some() {
                driver.cuCtxGetStreamPriorityRange(&mut least, &mut greatest).check()?;
                driver.cuStreamCreateWithPriority(&mut handle, flags, greatest).check()?;
            } else {
                driver.cuStreamCreate(&mut handle, flags).check()?;
            }
        }
        Ok(Self { context: Arc::clone(context), handle: Handle(handle), origin: Origin::Owned })
    }

    /// Wraps another library's stream.
    ///
    /// `handle` is a stream of `context` that outlives the result, or one of the default streams.
    pub(crate) fn wrap(context: &Arc<Context>, handle: CUstream) -> Self {
        let per_thread = handle.addr() == PER_THREAD;
        let origin =
            if per_thread { Origin::PerThread(Mutex::default()) } else { Origin::Borrowed };
        Self { context: Arc::clone(context), handle: Handle(handle), origin }
    }

    pub(crate) fn handle(&self) -> CUstream {
        self.handle.0
    }

    /// Runs `work` with the context current, ordered after all earlier work of this queue.
    #[inline]
    pub(crate) fn submit<T>(&self, work: impl FnOnce(BoundStream<'_>) -> Result<T>) -> Result<T> {
        self.submit_in(self.context.enter()?, work)
    }

    #[inline]
    pub(crate) fn record(&self, timing: Timing) -> Result<CudaEvent> {
        self.submit_in(self.context.make_current()?, |stream| {
            // SAFETY: the stream is of this context, which is current.
            unsafe { CudaEvent::record(&self.context, stream.handle, timing) }
        })
    }

    #[inline]
    pub(crate) fn record_again(&self, event: &CudaEvent) -> Result<()> {
        // SAFETY: the stream is of this context, which is current.
        self.submit_in(self.context.make_current()?, |stream| unsafe {
            event.record_on(stream.handle)
        })
    }

    #[inline]
    fn submit_in<T>(
        &self,
        driver: ContextGuard<'_>,
        work: impl FnOnce(BoundStream<'_>) -> Result<T>,
    ) -> Result<T> {
        let stream = BoundStream { driver: &driver, handle: self.handle() };
        match &self.origin {
            Origin::PerThread(last) if !stream.is_capturing()? => {
                self.wait_and_record(stream, last)?;
                let result = work(stream);
                self.wait_and_record(stream, last).and(result)
            }
            _ => work(stream),
        }
    }

    /// Orders what this thread queues by the raw handle after the work of other threads.
    pub(crate) fn wait_for_other_threads(&self) -> Result<()> {
        if matches!(self.origin, Origin::PerThread(_)) { self.submit(|_| Ok(())) } else { Ok(()) }
    }

    /// Makes this thread's stream wait for `last`, and records a new `last` on it.
    fn wait_and_record(
        &self,
        stream: BoundStream<'_>,
        last: &Mutex<Option<CudaEvent>>,
    ) -> Result<()> {
        let mut last = lock(last);
        if let Some(event) = &*last {
            stream.wait(event)?;
        }
        // SAFETY: `stream` is this stream, bound.
        *last = Some(unsafe { CudaEvent::record(&self.context, stream.handle, Timing::Untimed) }?);
        Ok(())
    }
}

impl BoundStream<'_> {
    pub(crate) fn wait(self, event: &CudaEvent) -> Result<()> {
        // SAFETY: both are alive. The event may be of another context.
        unsafe { self.driver.cuStreamWaitEvent(self.handle, event.handle(), 0) }.check()
    }

    pub(crate) fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { self.driver.cuStreamSynchronize(self.handle) }.check()
    }

    pub(crate) fn is_capturing(self) -> Result<bool> {
        let mut status = 0;
        if self.driver.cuStreamIsCapturing.is_some() {
            // SAFETY: the stream is alive, and it writes one status.
            unsafe { self.driver.cuStreamIsCapturing(self.handle, &mut status) }.check()?;
        }
        Ok(status != 0)
    }

    /// Whether all its work has ended. A capturing stream is never idle.
    pub(crate) fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is alive, and may be queried since it is not capturing.
        Ok(!self.is_capturing()? && unsafe { self.driver.cuStreamQuery(self.handle) }.is_ready()?)
    }

    /// Queues `function`, which the driver runs once on a thread of its own. The stream is not capturing.
    pub(crate) fn call(self, function: HostFunction) -> Result<()> {
        unsafe extern "system" fn run(function: *mut c_void) {
            // SAFETY: it is the box made below, and the driver calls this at most once.
            let function = unsafe { Box::from_raw(function.cast::<HostFunction>()) };
            function();
        }
        let function = Box::into_raw(Box::new(function));
        // SAFETY: `run` takes the box. If the driver refuses, it never runs, and we take it back.
        unsafe {
            let status = self.driver.cuLaunchHostFunc(self.handle, run, function.cast());
            status.check().inspect_err(|_| drop(Box::from_raw(function)))
        }
    }

    /// Whether it is the legacy default stream, under either of its handles.
    pub(crate) fn is_legacy(self) -> bool {
        self.handle.addr() < PER_THREAD
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Owned) {
            // SAFETY: the stream is ours. Its work ends first, as the context may go with it.
            self.context.clean_up(|driver| unsafe {
                driver.cuStreamSynchronize(self.handle()).log();
                driver.cuStreamDestroy(self.handle())
            });
        }
    }
}
