//! Lending memory to the caller's own kernels.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Capabilities, Error, Native, Result};

use super::{Arg, ArgMut, Stream, View, ViewMut};
use crate::order::Queued;
use crate::storage::Span;
use crate::sys::{fork, host_function};
use crate::transfer::{self, Submission};

/// # Your own kernels
impl Stream {
    /// Runs `body`, which queues the caller's own work on this stream, ordered like a copy.
    ///
    /// `body` declares each buffer as [read](Launch::read) or [written](Launch::write), and gets
    /// what its kernel takes. The stream waits for earlier work that conflicts, and later work
    /// waits for all that `body` queued, even if `body` fails or panics. The device's context is
    /// current while it runs. A graph capture that `body` begins after a grant must end within it.
    ///
    /// ```
    /// let device = memhal::Device::open("host")?;
    /// let input = device.upload(&[20u32])?;
    /// let mut output = device.upload(&[0u32])?;
    ///
    /// device.stream()?.launch(|launch| {
    ///     let (from, to) = (launch.read(&input)?.ptr()?, launch.write(&mut output)?.ptr()?);
    ///     // On a GPU, this is where a kernel is queued on `launch.raw_stream()`.
    ///     // SAFETY: the host device's pointers are the CPU's, and both have been declared.
    ///     launch.call(move || unsafe { *to.as_ptr() = *from.as_ptr() + 1 })
    /// })?;
    /// assert_eq!(output.to_vec()?, [21]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// What `body` returns. An error of another library's can be returned inside `Ok`.
    #[doc(alias = "cudaLaunchKernel", alias = "cuLaunchKernel", alias = "clEnqueueNDRangeKernel")]
    pub fn launch<'env, R>(
        &'env self,
        body: impl FnOnce(&mut Launch<'env>) -> Result<R>,
    ) -> Result<R> {
        let device = self.context.device();
        device.check()?;
        host_function::check()?;
        let mut launch =
            Launch { stream: self, submission: Submission::begin(&self.context), env: PhantomData };
        let result = self.timeline().queue().with_context(|| body(&mut launch));
        drop(launch);
        let value = result??;
        device.check().map(|()| value)
    }
}

/// Grants memory to the work that a [`Stream::launch`] queues.
pub struct Launch<'env> {
    stream: &'env Stream,
    submission: Submission<'env>,
    /// Invariant, so that a grant cannot take a borrow that ends before the launch does. And not
    /// `Send`, since the context is current on one thread only.
    env: PhantomData<*mut &'env ()>,
}

// A panic leaves none of its state half-changed.
impl<'env> std::panic::UnwindSafe for Launch<'env> {}
impl<'env> std::panic::RefUnwindSafe for Launch<'env> {}

impl<'env> Launch<'env> {
    /// Grants memory that the work only reads.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the device's kernels cannot reach the memory, or if it is tracked and the
    /// stream captures a graph. After a queued write to it has failed, that failure.
    pub fn read<T: Pod>(&mut self, mem: impl Into<View<'env, T>>) -> Result<Arg<T>> {
        self.grant(mem.into().span, Access::Read)
    }

    /// Grants memory that the work writes, and may read.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), and [`InvalidArgument`] for read-only memory.
    pub fn write<T: Pod>(&mut self, mem: impl Into<ViewMut<'env, T>>) -> Result<ArgMut<T>> {
        self.grant(mem.into().span, Access::Write).map(ArgMut)
    }

    /// Returns the stream whose launch this is.
    pub fn stream(&self) -> &'env Stream {
        self.stream
    }

    /// Returns the driver's stream, to queue the work on. See [`Stream::as_raw`].
    pub fn raw_stream(&self) -> *mut c_void {
        self.stream.as_raw()
    }

    /// Queues `function`, to run on another thread when the stream gets there.
    ///
    /// Later work waits for it. It must not call the driver, and a call of memhal's that would wait for
    /// work or use a device fails there. A panic in it goes no further, and counts as a
    /// [failure](Stream#failures) of the stream.
    ///
    /// On the host device, this is how a kernel is launched.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] without [host functions](Capabilities::HOST_FUNCTIONS), and [`InvalidArgument`]
    /// while the stream captures a graph.
    #[doc(alias = "cudaLaunchHostFunc", alias = "cuLaunchHostFunc")]
    pub fn call(&self, function: impl FnOnce() + Send + 'static) -> Result<()> {
        if self.stream.timeline().is_capturing()? {
            return Err(Error::invalid("a function runs once, so a graph cannot capture it"));
        }
        self.stream.timeline().launch_host_function(function)
    }

    fn grant<T>(&mut self, span: Span<'env>, access: Access) -> Result<Arg<T>> {
        let device = self.stream.context.device();
        span.check(access)?;
        if span.size() == 0 {
            let has_pointers = device.info().has(Capabilities::POINTERS);
            let null = if has_pointers { Native::Address(0) } else { Native::Handle(0) };
            return Ok(Arg::new(null, 0, 0));
        }
        let buffer = span.native_on(device)?;
        // The body itself may have begun a capture.
        if self.stream.timeline().is_capturing()? {
            Submission::check_capturable(span)?;
        }
        self.submission.acquire(span, access.into())?;
        transfer::end_cpu_access(span, access)?;
        Ok(Arg::new(buffer, span.offset(), span.len::<T>()))
    }
}

/// Only `Stream::launch` owns one, so this always runs, on a panic too.
impl Drop for Launch<'_> {
    fn drop(&mut self) {
        // CUDA's legacy stream answers with an error while another stream captures, and recording an
        // event on it would invalidate that capture. So after an error, only granted memory gets one.
        let skips_event =
            self.stream.timeline().is_capturing().unwrap_or(self.submission.is_empty());
        if !fork::is_child() && !skips_event {
            self.submission.release(Queued::All);
        }
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("stream", self.stream).finish_non_exhaustive()
    }
}
