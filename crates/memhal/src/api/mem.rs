//! Owned memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use bytemuck::Pod;
#[cfg(doc)]
use hal::ErrorKind::*;
use hal::{Access, Advice, Kind, Piece, Result, Rows};

use super::view::describe;
use super::{Device, DevicePtr, View, ViewMut};
use crate::storage::{Region, Span};
use crate::transfer::Route;

/// An owned buffer of `T`, in any [`Kind`] of memory, on any device.
///
/// ```
/// use memhal::{Device, Kind};
///
/// let device = Device::best()?;
/// let (producer, consumer) = (device.stream()?, device.stream()?);
/// let mut scores = device.alloc::<f32>(1024, Kind::Device)?;
/// let mut results = device.alloc::<f32>(1024, Kind::Pinned)?;
///
/// producer.fill(&mut scores, 0.5)?; // queued
/// consumer.copy(&mut results, &scores)?; // queued behind the fill, with no event of yours
/// drop(scores); // reused only after the copy
/// assert_eq!(results.read()?[0], 0.5); // waits for the copy
/// # Ok::<(), memhal::Error>(())
/// ```
///
/// # Ordering
///
/// A `Mem` remembers its last write and the reads since, on every stream. Work that conflicts with
/// them waits, and nothing else does. Rust's borrows say which is which: work that writes takes
/// `&mut Mem`, and work that reads takes `&Mem`.
///
/// | New work | Waits for | Where |
/// |---|---|---|
/// | A queued read | The last write | On the device |
/// | A queued write | The last write, and the reads since | On the device |
/// | [`read`](Self::read), or a blocking copy from it | The last write | On the calling thread |
/// | [`write`](Self::write), or a blocking copy into it | The last write, and the reads since | On the calling thread |
/// | Dropping it | Nothing | The memory is released when its work has ended |
///
/// # Layout
///
/// The elements are contiguous, and start on a multiple of the device's
/// [alignment](crate::DeviceInfo::alignment). Most are a block of a larger buffer that the pool keeps.
/// A [`View`] borrows a range, and [`split_off`](Self::split_off) makes a part that is ordered apart.
///
/// ```text
///  the pool's buffer   | another block |  Mem        |  Mem, split off  | free      |
///                                         |  View  |
/// ```
///
/// # Failures
///
/// A call that is refused writes nothing. If a driver fails in the middle of a blocking copy, the range
/// written holds old and new bytes. After a queued write has failed, every use but overwriting the
/// whole buffer gives that failure. If a lost device's driver cannot confirm that its work has stopped,
/// whatever would conflict with that work is refused, and the memory is never freed.
#[doc(alias = "CudaSlice", alias = "DeviceBuffer", alias = "cudaFree", alias = "aclrtFree")]
pub struct Mem<T> {
    pub(crate) region: Region,
    elements: PhantomData<T>,
}

impl<T: Pod> Mem<T> {
    /// The region holds whole, aligned elements.
    #[inline]
    pub(crate) fn new(region: Region) -> Self {
        Self { region, elements: PhantomData }
    }

    /// Returns the number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        View::from(self).len()
    }

    /// Returns true if there is no element.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the kind of memory.
    pub fn kind(&self) -> Kind {
        self.region.allocation().kind
    }

    /// Returns the device that the memory was allocated on.
    pub fn device(&self) -> &Device {
        Device::of(self.region.allocation().pool())
    }

    /// Borrows a range of the elements for reading.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    #[inline]
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).view(range)
    }

    /// Borrows a range of the elements for writing.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the range is out of bounds.
    #[inline]
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        Span::of(&self.region).narrow::<T>(range).map(ViewMut::new)
    }

    /// Borrows the elements as a slice, after waiting for queued writes to them. It never copies.
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let stream = Device::best()?.stream()?;
    /// let mut counts = stream.alloc::<u32>(3, Kind::Pinned)?;
    /// stream.fill(&mut counts, 7)?;
    /// assert_eq!(counts.read()?, [7; 3]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for [`Kind::Device`], and for memory that is protected or released. After a
    /// queued write has [failed](Self#failures), that failure.
    #[doc(alias = "as_slice", alias = "clEnqueueMapBuffer")]
    #[inline]
    pub fn read(&self) -> Result<&[T]> {
        View::from(self).read()
    }

    /// Borrows the elements as a mutable slice, after waiting for all work on them. It never copies.
    ///
    /// ```
    /// use memhal::{Device, Kind};
    ///
    /// let mut tokens = Device::best()?.alloc::<u32>(3, Kind::Pinned)?;
    /// tokens.write()?[1] = 9;
    /// assert_eq!(tokens.to_vec()?, [0, 9, 0]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), and [`InvalidArgument`] for read-only memory.
    #[doc(alias = "as_mut_slice")]
    #[inline]
    pub fn write(&mut self) -> Result<&mut [T]> {
        ViewMut::from(self).write()
    }

    /// Returns true if all work that conflicts with `access` has ended. It never waits.
    ///
    /// This is the polling form of [`read`](Self::read) and [`write`](Self::write). For a dma-buf, the
    /// work includes that of other drivers that have put a fence on it.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that is protected or released, or lent to a stream that captures a
    /// graph. After a queued write has [failed](Self#failures), that failure.
    pub fn is_ready(&self, access: Access) -> Result<bool> {
        let allocation = self.region.allocation();
        // Asking about writes is how to learn that read-only memory is idle, and can be released.
        allocation.check(if access == Access::Write { allocation.max_access() } else { access })?;
        let has_ended = self.region.tracker.poll(access)?;
        match allocation.buffer() {
            Some(buffer) if has_ended => buffer.poll_implicit_fences(access),
            _ => Ok(has_ended),
        }
    }
}

/// # Blocking copies
///
/// Each returns when the bytes have arrived. [`Stream`](crate::Stream) has the queued forms.
impl<T: Pod> Mem<T> {
    /// Copies a source of the same length, of any kind and on any device.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the lengths differ, the ends overlap, or one may not be used in that way.
    /// After a queued write to the source has [failed](Self#failures), that failure.
    #[doc(alias = "cudaMemcpy", alias = "cuMemcpy", alias = "cudaMemcpyPeer")]
    #[doc(alias = "aclrtMemcpy", alias = "clEnqueueCopyBuffer")]
    #[inline]
    pub fn copy_from<'s>(&mut self, src: impl Into<View<'s, T>>) -> Result<()> {
        ViewMut::from(self).copy_from(src)
    }

    /// Copies a slice of the same length.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from).
    #[doc(alias = "clEnqueueWriteBuffer")]
    #[inline]
    pub fn copy_from_slice(&mut self, src: &[T]) -> Result<()> {
        self.copy_from(src)
    }

    /// Copies the elements into a slice of the same length.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from).
    #[doc(alias = "cuMemcpyDtoH", alias = "clEnqueueReadBuffer")]
    #[inline]
    pub fn copy_to_slice(&self, dst: &mut [T]) -> Result<()> {
        View::from(self).copy_to_slice(dst)
    }

    /// Copies the elements into a new vector.
    ///
    /// # Errors
    ///
    /// As for [`copy_from`](Self::copy_from), and [`OutOfMemory`] if the host has no room.
    #[doc(alias = "download", alias = "clone_dtoh")]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        View::from(self).to_vec()
    }

    /// Copies rows: a 2D copy.
    ///
    /// The first row starts at the first element on each side, so pass views to start elsewhere.
    /// Widths and pitches count elements, and not bytes as CUDA's do.
    ///
    /// ```
    /// use memhal::{Device, Kind, Rows};
    ///
    /// let mut padded = Device::best()?.alloc::<u8>(6, Kind::Device)?;
    /// let rows = Rows { width: 2, height: 2, dst_pitch: 3, src_pitch: 2 };
    /// padded.copy_rows_from(&[1, 2, 3, 4], rows)?;
    /// assert_eq!(padded.to_vec()?, [1, 2, 0, 3, 4, 0]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if a pitch is less than the width or the rows are out of bounds, and
    /// [`TooLarge`] if their size overflows. Otherwise as for [`copy_from`](Self::copy_from).
    #[doc(alias = "cudaMemcpy2D", alias = "aclrtMemcpy2d", alias = "clEnqueueCopyBufferRect")]
    pub fn copy_rows_from<'s>(&mut self, src: impl Into<View<'s, T>>, rows: Rows) -> Result<()> {
        ViewMut::from(self).copy_rows_from(src, rows)
    }

    /// Copies many ranges at once: a batched copy.
    ///
    /// ```
    /// use memhal::{Device, Kind, Piece};
    ///
    /// let mut cache = Device::best()?.alloc::<u8>(4, Kind::Device)?;
    /// let pieces = [Piece { dst: 3, src: 0, len: 1 }, Piece { dst: 0, src: 1, len: 2 }];
    /// cache.copy_pieces_from(&[1, 2, 3], &pieces)?;
    /// assert_eq!(cache.to_vec()?, [2, 3, 0, 1]);
    /// # Ok::<(), memhal::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if a piece is out of bounds, or two write the same element. All are checked
    /// before any is copied. Otherwise as for [`copy_from`](Self::copy_from).
    #[doc(alias = "gather", alias = "scatter", alias = "aclrtMemcpyBatch")]
    pub fn copy_pieces_from<'s>(
        &mut self,
        src: impl Into<View<'s, T>>,
        pieces: &[Piece],
    ) -> Result<()> {
        ViewMut::from(self).copy_pieces_from(src, pieces)
    }

    /// Copies ranges to other places in the same memory.
    ///
    /// # Errors
    ///
    /// As for [`copy_pieces_from`](Self::copy_pieces_from), and [`InvalidArgument`] if an element is
    /// both read and written.
    pub fn copy_pieces_within(&mut self, pieces: &[Piece]) -> Result<()> {
        ViewMut::from(self).copy_pieces_within(pieces)
    }

    /// Sets every element to `value`.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that is read-only, protected or released.
    #[doc(alias = "cudaMemset", alias = "cuMemsetD32", alias = "aclrtMemset")]
    pub fn fill(&mut self, value: T) -> Result<()> {
        ViewMut::from(self).fill(value)
    }

    /// Returns how [`copy_from`](Self::copy_from) would travel.
    ///
    /// Asking about two devices enables peer access between them, as the copy would.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for memory that is protected or released.
    pub fn route_from<'s>(&self, src: impl Into<View<'s, T>>) -> Result<Route> {
        View::from(self).route_from(src)
    }
}

/// # Addresses and advice
impl<T: Pod> Mem<T> {
    /// Tells the driver how this [`Kind::Managed`] memory will be used.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] for any other kind.
    #[doc(alias = "cudaMemAdvise", alias = "cuMemAdvise")]
    pub fn advise(&self, advice: Advice) -> Result<()> {
        View::from(self).advise(advice)
    }

    /// Returns the address at which its device's kernels find the memory, for life. Null if it is empty.
    ///
    /// memhal does not see work that uses the address, so declare that work with
    /// [`Stream::launch`](crate::Stream::launch). On memory that has never been used, this call
    /// waits for any work of its earlier owner, and writes the zeros.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`] if the kernels cannot reach this kind, and [`Unsupported`] on a device
    /// without [pointers](crate::Capabilities::POINTERS).
    #[doc(alias = "cudaHostGetDevicePointer", alias = "CUdeviceptr")]
    pub fn device_ptr(&self) -> Result<DevicePtr<T>> {
        View::from(self).device_ptr()
    }

    /// Returns the address at which the CPU finds the memory, for life.
    ///
    /// It waits for no queued work, except as [`device_ptr`](Self::device_ptr) does on unused memory.
    ///
    /// # Errors
    ///
    /// [`Unsupported`] for [`Kind::Device`], and where the address may change.
    pub fn host_ptr(&self) -> Result<NonNull<T>> {
        View::from(self).host_ptr()
    }
}

impl<T: Pod> fmt::Debug for Mem<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe::<T>("Mem", Span::of(&self.region), f)
    }
}
