//! Queued work.

use std::alloc::Layout;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Error, Kind, Location, Piece, Result, Rows};

use super::{AllocOptions, Device, Mem, Refused, StreamOptions, View, ViewMut};
use crate::driver::OwnedQueue;
use crate::order::{Timeline, Use};
use crate::storage::{Contents, Region, layout_of};
use crate::sys::fork;
use crate::transfer::{self, Blocking, Op, Route, StreamContext, Target};

/// A queue of work that a device runs in order, behind the caller.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let device = Device::best()?;
/// let (first, second) = (device.stream()?, device.stream()?);
/// let mut on_device = device.alloc::<u32>(1 << 16, Kind::Device)?;
/// let mut on_host = device.alloc::<u32>(1 << 16, Kind::Pinned)?;
///
/// first.fill(&mut on_device, 7)?;
/// second.copy(&mut on_host, &on_device)?; // waits for the fill, on the device
/// assert_eq!(on_host.read()?[0], 7); // waits for the copy
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Ordering
///
/// A stream is a non-blocking `CUstream`, an in-order `cl_command_queue`, an `aclrtStream`, or on the
/// host a thread. memhal records an event after each piece of work, and leaves it with the [`Mem`]s
/// that the work used. Work that conflicts with work on another stream waits for that event on the
/// device; the rest overlaps. So an [`Event`](crate::Event) of your own is needed only to time or await
/// work, or to order work that shares no memory.
///
/// Memory may be dropped while work on it is queued, and so may the stream, which goes once its work
/// has ended. Several threads may use one stream.
///
/// # Failures
///
/// Queued work can fail after its call has returned. Drivers do not say which work failed, so all that
/// was pending on the stream counts as failed. [`synchronize`](Self::synchronize) reports that once, and
/// each buffer that the work wrote reports it until it has been overwritten.
#[doc(
    alias = "cudaStream_t",
    alias = "CUstream",
    alias = "cl_command_queue",
    alias = "aclrtStream"
)]
pub struct Stream {
    pub(crate) context: StreamContext,
}

// A panic leaves none of its state half-changed, and nor does it a backend's.
impl std::panic::UnwindSafe for Stream {}
impl std::panic::RefUnwindSafe for Stream {}

impl Device {
    /// Makes a stream that is ordered against no other.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`] if the driver has no more streams.
    #[doc(alias = "cudaStreamCreate", alias = "aclrtCreateStream", alias = "clCreateCommandQueue")]
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(StreamOptions::new())
    }

    /// Wraps another library's `CUstream`, `cl_command_queue` or `aclrtStream`.
    ///
    /// `owner` is whatever keeps it alive. It is dropped after the last work that memhal queued,
    /// perhaps on another thread.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] if the device wraps no streams, and [`InvalidArgument`] if it can tell that `raw`
    /// is not one that it can use. The owner is given back.
    ///
    /// # Safety
    ///
    /// `raw` is an in-order stream of this device's [context](Self::raw_context), which lives as
    /// long as `owner`. CUDA's per-thread stream is accepted, as one queue across all threads.
    pub unsafe fn adopt_stream<O: Send + 'static>(
        &self,
        raw: *mut c_void,
        owner: O,
    ) -> Result<Stream, Refused<O>> {
        // SAFETY: the terms are the caller's.
        let queue =
            unsafe { OwnedQueue::adopt(self.raw(), raw, owner) }.map_err(|(error, owner)| {
                Refused::new(error.context(format_args!("cannot adopt a stream on {self}")), owner)
            })?;
        let context = StreamContext::new(self.pool(), queue, Blocking::Wait);
        context.timeline.expose();
        Ok(Stream { context })
    }
}

impl Stream {
    /// Returns the device that runs the stream.
    #[inline]
    pub fn device(&self) -> &Device {
        Device::of(self.context.pool.pool())
    }

    /// Returns the driver's handle: a `CUstream`, a `cl_command_queue` or an `aclrtStream`.
    ///
    /// It is valid while this stream lives, and null on the host. Its holder could begin a graph capture,
    /// so from now on each operation on the stream asks the driver about that.
    #[doc(alias = "raw_stream")]
    pub fn as_raw(&self) -> *mut c_void {
        self.timeline().expose();
        self.timeline().queue().native()
    }

    /// Allocates `len` zeroed elements that this stream will use first.
    ///
    /// Unlike [`Device::alloc`], it reuses at once the memory that this stream's queued work is still
    /// using.
    ///
    /// # Errors
    ///
    /// As for [`Device::alloc`].
    #[doc(alias = "cudaMallocAsync", alias = "cuMemAllocAsync")]
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize, options: impl Into<AllocOptions>) -> Result<Mem<T>> {
        self.alloc_layout(layout_of::<T>(len)?, options.into(), Contents::Zeros)
    }

    /// Allocates `len` elements that this stream will use first, without zeroing them.
    ///
    /// # Errors
    ///
    /// As for [`Device::alloc`].
    ///
    /// # Safety
    ///
    /// No element is read, or borrowed by the CPU, before it has been written.
    #[inline]
    pub unsafe fn alloc_uninit<T: Pod>(
        &self,
        len: usize,
        options: impl Into<AllocOptions>,
    ) -> Result<Mem<T>> {
        self.alloc_layout(layout_of::<T>(len)?, options.into(), Contents::Anything)
    }

    /// Queues a copy from a source of the same length, of any kind and on any device.
    ///
    /// On a direct or a peer [route](Self::route) it returns at once, unless it needs pending work
    /// that the device cannot wait for: another backend's, or on Ascend another device's. On any
    /// other route it waits for the stream and then copies. Either way it is done with a plain
    /// slice on return. To queue a slice without waiting, use [`upload_into`](Self::upload_into).
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let stream = Device::best()?.stream()?;
    /// let mut staged = stream.alloc::<u32>(3, Kind::Pinned)?;
    /// let mut tokens = stream.alloc::<u32>(3, Kind::Device)?;
    /// staged.write()?.copy_from_slice(&[1, 2, 3]);
    /// stream.copy(&mut tokens, &staged)?;
    /// assert_eq!(tokens.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Mem::copy_from`]. While the stream captures a graph, [`InvalidArgument`] unless the copy
    /// is queued and both ends are [`Untracked`](crate::Untracked).
    #[doc(alias = "cudaMemcpyAsync", alias = "cuMemcpyAsync", alias = "cudaMemcpyPeerAsync")]
    #[doc(alias = "aclrtMemcpyAsync")]
    pub fn copy<'d, 's, T: Pod>(
        &self,
        dst: impl Into<ViewMut<'d, T>>,
        src: impl Into<View<'s, T>>,
    ) -> Result<()> {
        self.execute(&Op::flat::<T>(dst.into().span, src.into().span)?)
    }

    /// Queues a copy of rows, as [`Mem::copy_rows_from`] makes, ordered like [`copy`](Self::copy).
    ///
    /// # Errors
    ///
    /// As for both of those.
    #[doc(alias = "cudaMemcpy2DAsync", alias = "aclrtMemcpy2dAsync")]
    pub fn copy_rows<'d, 's, T: Pod>(
        &self,
        dst: impl Into<ViewMut<'d, T>>,
        src: impl Into<View<'s, T>>,
        rows: Rows,
    ) -> Result<()> {
        self.execute(&Op::rows::<T>(dst.into().span, src.into().span, rows)?)
    }

    /// Queues a copy of many ranges, as [`Mem::copy_pieces_from`] makes, ordered like [`copy`](Self::copy).
    ///
    /// # Errors
    ///
    /// As for both of those.
    #[doc(alias = "cudaMemcpyBatchAsync", alias = "cuMemcpyBatchAsync")]
    pub fn copy_pieces<'d, 's, T: Pod>(
        &self,
        dst: impl Into<ViewMut<'d, T>>,
        src: impl Into<View<'s, T>>,
        pieces: &[Piece],
    ) -> Result<()> {
        self.execute(&Op::pieces::<T>(dst.into().span, src.into().span, pieces)?)
    }

    /// Queues a copy of ranges within one buffer, as [`Mem::copy_pieces_within`] makes, ordered like
    /// [`copy`](Self::copy).
    ///
    /// # Errors
    ///
    /// As for both of those.
    pub fn copy_pieces_within<'d, T: Pod>(
        &self,
        mem: impl Into<ViewMut<'d, T>>,
        pieces: &[Piece],
    ) -> Result<()> {
        self.execute(&Op::within::<T>(mem.into().span, pieces)?)
    }

    /// Queues a fill of every element with `value`. It blocks only where the device cannot queue that.
    ///
    /// # Errors
    ///
    /// As for [`Mem::fill`], and during a graph capture as for [`copy`](Self::copy).
    #[doc(alias = "cudaMemsetAsync", alias = "aclrtMemsetAsync", alias = "clEnqueueFillBuffer")]
    pub fn fill<'d, T: Pod>(&self, dst: impl Into<ViewMut<'d, T>>, value: T) -> Result<()> {
        self.execute(&Op::fill(dst.into().span, bytemuck::bytes_of(&value))?)
    }

    /// Migrates this device's [managed](crate::Kind::Managed) memory ahead of its use.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for another kind, or another device's memory.
    #[doc(alias = "cudaMemPrefetchAsync", alias = "cuMemPrefetchAsync")]
    pub fn prefetch<'s, T: Pod>(&self, mem: impl Into<View<'s, T>>, to: Location) -> Result<()> {
        let view = mem.into();
        let (span, device) = (view.span, self.context.device());
        device.check()?;
        view.check_managed()?;
        if !span.is_on(device) {
            return Err(Error::invalid(format!("{device} cannot prefetch {view:?}")));
        }
        match span.buffer_on(device) {
            Some(buffer) if !view.is_empty() => {
                // SAFETY: a span is within its buffer, and `submit` leaves it a fence.
                transfer::submit(&self.context, &[(span, Use::Read)], || unsafe {
                    self.timeline().queue().prefetch(buffer, span.range(), to)
                })
            }
            _ => Ok(()),
        }
    }

    /// Returns how [`copy`](Self::copy) would travel.
    ///
    /// Asking about two devices enables peer access between them, as the copy would.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that is protected or released.
    pub fn route<'d, 's, T: Pod>(
        &self,
        dst: impl Into<View<'d, T>>,
        src: impl Into<View<'s, T>>,
    ) -> Result<Route> {
        transfer::route(dst.into().span, src.into().span, Target::Stream(&self.context))
    }

    /// Blocks until all work queued so far has ended.
    ///
    /// To poll or await instead, [`record`](Self::record) an event.
    ///
    /// # Errors
    ///
    /// The first [failure](Self#failures) of queued work since this was last called.
    /// [`InvalidArgument`] while the stream captures a graph.
    #[doc(alias = "cudaStreamSynchronize", alias = "aclrtSynchronizeStream", alias = "clFinish")]
    pub fn synchronize(&self) -> Result<()> {
        self.timeline().wait_until_idle()?;
        self.timeline().take_failure()
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.context.timeline
    }

    pub(crate) fn execute(&self, op: &Op<'_>) -> Result<()> {
        transfer::execute(op, Target::Stream(&self.context))
    }

    #[inline(always)]
    fn alloc_layout<T: Pod>(
        &self,
        layout: Layout,
        options: AllocOptions,
        contents: Contents,
    ) -> Result<Mem<T>> {
        let is_host = options.raw.kind == Kind::Host;
        let handle = if is_host { self.device().host_handle()? } else { self.context.pool.clone() };
        Region::allocate(handle, Some(self.timeline()), layout, options.raw, contents).map(Mem::new)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !fork::is_child() {
            self.context.pool.close_cache();
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream").field("device", &self.device().info().id).finish_non_exhaustive()
    }
}
